import csv
import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from pycocotools.coco import COCO

import tallyrt
from tallyrt.outputs.resumable_file import open_resumable_file
from tests.support import fake_counter
from tests.support.fake_counter import FakeCounter, make_test_image, write_image, write_video


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def create_interrupting_counter(call_number):
    def raise_interrupt(call_count):
        if call_count == call_number:
            raise KeyboardInterrupt

    return FakeCounter(raise_interrupt)


def test_count_writes_an_error_row_for_each_bad_file_and_counts_the_rest(run_count, tmp_path):
    bad_contents = {7: b"", 8: b"text", 500: None, 999: None}  # None truncates the file
    for index in range(1000):
        write_image(path := tmp_path / "in" / f"{index:03}.png", index % 9)
        if index in bad_contents:
            path.write_bytes(path.read_bytes()[:50] if bad_contents[index] is None else bad_contents[index])
    status, stdout, stderr = run_count("in --format csv")
    expected = [
        (f"in/{index:03}.png", "" if index in bad_contents else str(index % 9), index in bad_contents)
        for index in range(1000)
    ]
    assert [(row["source"], row["count"], row["source"] in row["error"]) for row in parse_csv(stdout)] == expected
    assert status == 1 and stderr.count("cannot read") == 4


def test_count_of_named_images_writes_two_csv_columns(run_count, tmp_path):
    write_image(tmp_path / "a.png", 2)
    assert run_count("a.png a.png --format csv")[:2] == (0, "source,count\na.png,2\na.png,2\n")


def test_csv_escapes_spreadsheet_formulas(run_count, coin_prompt, tmp_path):
    for name in ("=1+1.jpg", "a\r=2.jpg"):
        write_image(tmp_path / name, 3)
    coin_prompt.save("p")
    Path("r.json").write_text('{"@left": [[0, 0], [2, 0], [2, 9], [0, 9]]}')
    first, second = parse_csv(run_count(". --format csv --prompt=+x=p --regions r.json")[1])
    assert (first["source"], first["prompt"], first["count_@left"]) == ("./=1+1.jpg", "'+x", "2")
    assert second["source"] == "a\r=2.jpg"


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_resume_after_sigkill_counts_only_the_remaining_frames(run_count, tmp_path, name):
    for image in ("a.png", os.fsdecode(b"b\xff.png"), "z.png"):
        write_image(tmp_path / "in" / image, 2)
    write_video(tmp_path / "in" / "m.mp4", [make_test_image(index) for index in range(5)])
    assert run_count(f"in --out whole-{name}")[0] == 0
    expected = Path(f"whole-{name}").read_bytes()
    killed = subprocess.run([sys.executable, fake_counter.__file__, "5", "count", "in", "--model", ".", "--out", name])
    assert killed.returncode == -signal.SIGKILL
    assert Path(name).read_bytes() == b"".join(expected.splitlines(keepends=True)[:-4])
    # The last case is a partial write, as on a full disk.
    for truncated_bytes, expected_call_count in ((0, 4), (0, 0), (3, 1)):
        os.truncate(name, Path(name).stat().st_size - truncated_bytes)
        assert run_count(f"in --out {name} --resume", counter := FakeCounter())[0] == 0
        assert counter.call_count == expected_call_count and Path(name).read_bytes() == expected


def test_resume_reports_errors_of_earlier_runs(run_count, tmp_path):
    write_image(tmp_path / "a.png", 1)
    assert [run_count(f"{prefix}a.png absent.png --out o.jsonl --resume")[0] for prefix in ("", "./")] == [1, 1]
    assert [json.loads(line)["count"] for line in Path("o.jsonl").read_text().splitlines()] == [1, None]


@pytest.mark.parametrize(
    ("arguments", "edit", "expected_message"),
    [
        ("--out o.csv", None, "continue it with --resume"),
        ("--out o.csv --resume --threshold 0.5 --masks", None, "other settings (masks, threshold)"),
        ("--out o.csv --resume --format jsonl", None, "other settings (format)"),
        ("--out o.csv --resume", lambda text: text + "my note", "has changed"),
        ("--out o.csv --resume", lambda text: text.replace("png,1", "png,2"), "has changed"),
        ("--out o.csv --resume", lambda text: text.replace(",,,,", ""), "has changed"),
        ("--out a.png --resume", None, "choose another name"),
        ("--resume", None, "needs --out"),
        ("--workers 2", None, "needs --ray"),
        ("v.mp4 --ray", None, "v.mp4 is a video"),
    ],
)
def test_count_never_overwrites_or_mixes_output_files(run_count, tmp_path, arguments, edit, expected_message):
    write_image(tmp_path / "a.png", 1)
    run_count("a.png --out o.csv")
    if edit:
        Path("o.csv").write_text(edit(Path("o.csv").read_text()))
    contents_before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, stdout, stderr = run_count(f"a.png {arguments}")
    assert (status, stdout) == (1, "") and expected_message in stderr and len(stderr.splitlines()) == 1
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == contents_before


def test_count_rejects_a_second_writer_of_one_file(run_count):
    with open_resumable_file(Path("o.csv"), "", {}, resume=False):
        assert "another run is writing" in run_count("a.png --out o.csv --resume")[2]


@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_coco_has_a_category_for_each_prompt(run_count, coin_prompt, tmp_path):
    write_video(tmp_path / "v.mp4", [make_test_image(2), make_test_image(3)])
    coin_prompt.save("p")
    assert run_count("v.mp4 absent.png --prompt nuts=p --prompt bolts=p --masks --out o.json")[0] == 1
    coco = COCO("o.json")
    assert [(image["frame"], image["count"]["bolts"]) for image in coco.imgs.values()] == [(0, 2), (1, 3)]
    assert coco.cats[2]["name"] == "bolts" and len(coco.getAnnIds(2, 2)) == 3
    assert coco.annToMask(coco.anns[10]).sum() == 2 and coco.dataset["errors"][0]["source"] == "absent.png"


def test_overlays_survive_an_interrupt_and_are_not_counted_on_resume(run_count, tmp_path):
    for directory, object_count in (("a", 1), ("z", 2)):
        write_image(tmp_path / directory / "x.png", object_count)
    write_video(tmp_path / "m.mov", [make_test_image(index, (65, 49)) for index in range(6)], "png")
    Path("r.json").write_text('{"left": [[0, 0], [2, 0], [2, 9], [0, 9]]}')

    def read_overlay_frames():
        return [(round(frame.time, 2), frame.image.size) for frame in tallyrt.stream(FakeCounter(), "m-overlay.mp4")]

    arguments = ". --overlay . --regions r.json --out o.txt --resume"
    assert run_count(arguments, create_interrupting_counter(5))[0] == 130 and len(read_overlay_frames()) == 3
    assert run_count(arguments)[0] == 0 and read_overlay_frames() == [(index / 10, (66, 50)) for index in range(6)]
    frame_rows = [f"m.mov, frame {index}: {index} (left: {min(index, 2)})" for index in range(6)]
    assert Path("o.txt").read_text().splitlines() == ["a/x.png: 1 (left: 1)", *frame_rows, "z/x.png: 2 (left: 2)"]
    assert Path("x-overlay.png").read_bytes() != Path("x-overlay-2.png").read_bytes()
