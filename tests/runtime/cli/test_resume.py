"""A stopped count keeps its finished results, and `--resume` completes the uninterrupted run's file."""

import json
import os
import random
import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

import tallyrt
from tallyrt.errors import BackendError
from tallyrt.outputs import resumable_document, unbuffered_io
from tests.support.fake_counter import FakeCounter, make_test_image, write_image, write_video

OUTPUT_NAMES = ["o.txt", "o.csv", "o.jsonl", "o.json"]


def write_images(directory, image_count=4):
    for index in range(image_count):
        write_image(Path(directory, f"{index}.png"), index % 5 + 1)


def count_saved_frames(name):
    text = Path(name).read_text()
    if name.endswith(".json"):
        return len(json.loads(text)["images"])
    assert text.endswith("\n")
    return len(text.splitlines()) - name.endswith(".csv")


def create_signaling_counter(call_number, signal_number=signal.SIGTERM):
    return FakeCounter(lambda call_count: call_count == call_number and signal.raise_signal(signal_number))


def assert_resume_completes_the_output(run_count, name, expected_call_count):
    assert run_count(f"in --out {name} --resume", counter := FakeCounter())[0] == 0
    assert run_count(f"in --out whole-{name}")[0] == 0
    assert Path(name).read_bytes() == Path(f"whole-{name}").read_bytes() and counter.call_count == expected_call_count


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_sigterm_keeps_the_rows_and_the_overlay_video(run_count, tmp_path, name):
    (tmp_path / "in").mkdir()
    write_video(tmp_path / "in/v.mp4", [make_test_image(index) for index in range(5)])
    status, _, stderr = run_count(f"in --out {name} --overlay .", create_signaling_counter(4))
    assert (status, stderr) == (143, "tallyrt: error: terminated\n") and count_saved_frames(name) == 3
    assert len(list(tallyrt.stream(FakeCounter(), "v-overlay.mp4"))) == 3
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert_resume_completes_the_output(run_count, name, 2)


def test_sigterm_while_writing_the_coco_document_leaves_it_complete(run_count, monkeypatch):
    def write_and_signal(file, data):
        unbuffered_io.write_all(file, data)
        if data.strip():
            signal.raise_signal(signal.SIGTERM)

    write_images("in")
    monkeypatch.setattr(resumable_document, "write_all", write_and_signal)
    assert run_count("in --out o.json")[0] == 143 and count_saved_frames("o.json") == 4


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_failed_overlay_write_keeps_the_finished_rows(run_count, name):
    def replace_overlay_directory(call_count):
        if call_count == 3:
            shutil.rmtree("overlays")
            Path("overlays").touch()

    write_images("in")
    status, _, stderr = run_count(f"in --out {name} --overlay overlays", FakeCounter(replace_overlay_directory))
    assert status == 1 and "cannot write" in stderr and count_saved_frames(name) == 2
    assert_resume_completes_the_output(run_count, name, 2)


def test_backend_error_keeps_the_finished_coco_results_on_stdout(run_count):
    def fail_third_count(call_count):
        if call_count == 3:
            raise BackendError("the GPU failed")

    write_images("in")
    status, stdout, _ = run_count("in --format coco", FakeCounter(fail_third_count))
    assert status == 1 and [image["count"] for image in json.loads(stdout)["images"]] == [1, 2]


@contextmanager
def limit_file_size(byte_count):
    """Make the kernel accept part of a write and then fail, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_full_disk_leaves_a_valid_file_with_the_finished_results(run_count, name):
    write_images("in", 20)
    with limit_file_size(2500):
        status, _, stderr = run_count(f"in --out {name}", counter := FakeCounter())
    assert status == 1 and f"cannot write {name}: File too large" in stderr
    assert 0 < count_saved_frames(name) == counter.call_count - 1
    assert_resume_completes_the_output(run_count, name, 21 - counter.call_count)


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_run_killed_at_any_write_and_resumed_gives_the_uninterrupted_file(run_count, monkeypatch, name):
    """Each killed run's files are a snapshot, taken after a random part of a random write of the run before it."""
    write_images("in", 2)
    write_video(Path("in/0v.mp4"), [make_test_image(index) for index in range(3)])
    Path("in/0x.png").write_text("not an image")
    rng, paths, snapshots = random.Random(name), [Path(name), Path(f"{name}.resume")], []
    write_all = unbuffered_io.write_all

    def write_in_two_parts(file, data):
        offset = rng.choice([0, rng.randint(0, len(data)), data.find(b"\n") + 1, len(data)])
        offset = offset if data.strip() else len(data)  # a write of padding is within a page, and so is atomic
        write_all(file, data[:offset])
        snapshots.append([path.read_bytes() for path in paths])
        write_all(file, data[offset:])

    for module in (unbuffered_io, resumable_document):
        monkeypatch.setattr(module, "write_all", write_in_two_parts)
    arguments = f"in --out {name} --resume"
    assert run_count(arguments)[0] == 1
    expected = paths[0].read_bytes()
    for snapshot in rng.sample(snapshots, 8):
        for _ in range(2):  # the resumed run is killed too
            for path, content in zip(paths, snapshot, strict=True):
                path.write_bytes(content)
            snapshots[:] = [snapshot]
            status, _, stderr = run_count(arguments)
            assert status == 1 and "counted file" not in stderr and "has changed" not in stderr
            assert paths[0].read_bytes() == expected
            snapshot = rng.choice(snapshots)


@pytest.mark.parametrize("name", ["o.csv", "o.json"])
def test_resume_rejects_a_changed_source_of_equal_size_and_mtime(run_count, name):
    write_images("in")
    source = Path("in/1.png")
    assert run_count(f"in --out {name}")[0] == 0
    expected, content, status = Path(name).read_bytes(), source.read_bytes(), source.stat()
    source.write_bytes(content[:-1] + b"x")
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    exit_status, _, stderr = run_count(f"in --out {name} --resume")
    assert exit_status == 1 and "1 counted file(s) have changed" in stderr and "in/1.png" in stderr
    source.write_bytes(content)  # only its timestamps now differ
    assert run_count(f"in --out {name} --resume")[0] == 0 and Path(name).read_bytes() == expected


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_resume_retries_an_unreadable_source_once_it_has_changed(run_count, name):
    write_images("in")
    source = Path("in/1.png")
    content = source.read_bytes()
    source.write_bytes(content[:40])
    assert run_count(f"in --out {name}")[0] != 0
    assert run_count(f"in --out {name} --resume", counter := FakeCounter())[0] != 0 and counter.call_count == 0
    source.write_bytes(content)
    assert run_count(f"in --out {name} --resume", counter := FakeCounter())[0] == 0 and counter.call_count == 1
    expected = Path(name).read_bytes()
    assert run_count(f"in --out {name} --resume", counter := FakeCounter())[0] == 0 and counter.call_count == 0
    assert Path(name).read_bytes() == expected


def test_resume_rejects_an_edited_coco_file(run_count):
    write_images("in")
    run_count("in --out o.json")
    Path("o.json").write_text(edited := Path("o.json").read_text().replace('"object"', '"pill"'))
    assert "has changed since" in run_count("in --out o.json --resume")[2] and Path("o.json").read_text() == edited


@pytest.mark.parametrize(
    ("move", "old_path", "new_path", "source", "output"),
    [
        (shutil.move, "job", "new", "new/in", "new/o.txt"),
        (shutil.copytree, "job", "new", "new/in", "new/o.txt"),
        (shutil.move, "job/in", "new", "new", "job/o.txt"),
    ],
)
def test_resume_continues_in_a_moved_directory(run_count, move, old_path, new_path, source, output):
    write_images("job/in", 2)
    write_video(Path("job/in/v.mp4"), [make_test_image(index) for index in range(4)])
    assert run_count("job/in --out job/o.txt", create_signaling_counter(4))[0] == 143
    move(old_path, new_path)
    arguments = f"{source} --out {output} --resume"
    assert run_count(arguments, create_signaling_counter(2))[0] == 143
    assert run_count(arguments)[0] == 0
    assert [line.split(": ")[1] for line in Path(output).read_text().splitlines()] == list("120123")
    write_image(Path(source, "1.png"), 9)
    assert "have changed" in run_count(arguments)[2]


def test_resume_counts_a_copy_of_a_counted_file_as_a_new_source(run_count):
    for directory in ("day1", "day2"):
        write_images(directory, 1)
        assert run_count(f"{directory} --out o.txt --resume")[0] == 0
    assert Path("o.txt").read_text() == "day1/0.png: 1\nday2/0.png: 1\n"


def test_resume_accepts_a_journal_without_source_identities(run_count):
    write_images("in")
    run_count("in --out o.csv", create_signaling_counter(3))
    settings, *entries = Path("o.csv.resume").read_text().splitlines()
    old_entries = [json.dumps(json.loads(entry)[:5]) for entry in entries]
    Path("o.csv.resume").write_text("".join(f"{line}\n" for line in (settings, *old_entries)))
    Path("in").rename("moved")
    assert "may have moved" in run_count("moved --out o.csv --resume")[2]
    Path("moved").rename("in")
    assert_resume_completes_the_output(run_count, "o.csv", 2)
