import json
import subprocess
import sys
import threading
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tallyrt
from tallyrt.cli import main
from tallyrt.core.count_options import CountOptions
from tallyrt.core.images import read_image
from tallyrt.outputs.formats import FORMATS, result_to_json
from tallyrt.samples import COINS, render_crowd_scene
from tallyrt.streaming import frames as frames_module
from tests.support.fake_counter import FakeCounter, make_test_image, write_video
from tests.support.paths import ROOT

EXAMPLES_DIRECTORY = ROOT / "examples"
COINS_CORNER = np.ascontiguousarray(read_image(COINS.path)[:96, :192])  # three coins


def test_stream_prefetches_a_video_file_and_drops_no_frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "at12:30.mp4", [make_test_image(index) for index in range(20)])
    decoded, read_video = threading.Semaphore(0), frames_module.read_video
    monkeypatch.setattr(
        frames_module, "read_video", lambda file: (decoded.release() or frame for frame in read_video(file))
    )

    def wait_for_the_next_frame(call_count):
        assert call_count > 1 or all(decoded.acquire(timeout=60) for _ in range(2))

    frames = tallyrt.stream(FakeCounter(wait_for_the_next_frame), "at12:30.mp4")
    assert [(frame.index, round(frame.time, 3), frame.result.count) for frame in frames] == [
        (index, index / 10, index) for index in range(20)
    ]


def test_stream_stops_its_reader_thread_when_closed(tmp_path):
    thread_count = threading.active_count()
    for _ in tallyrt.stream(FakeCounter(), write_video(tmp_path / "a.mp4", [make_test_image(1)] * 20)):
        assert threading.active_count() == thread_count + 1
        break
    assert threading.active_count() == thread_count


def test_stream_runs_in_constant_memory(tmp_path):
    """Checks Python's allocations, including the COCO writer's, and the number of live decoded frames."""

    def measure_peak_bytes(frame_count):
        video = write_video(tmp_path / f"{frame_count}.mp4", [make_test_image(5)] * frame_count)
        output_format, live_references, max_live_count = FORMATS["coco"]([""], {}), [], 0
        tracemalloc.start()
        for frame in tallyrt.stream(FakeCounter(), video, masks=True):
            output_format.format_frame(frame)
            live_references = [reference for reference in live_references if reference() is not None] + [
                weakref.ref(frame.image.pixels)
            ]
            max_live_count = max(max_live_count, len(live_references))
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (
            len(json.loads("".join(output_format.generate_footer()))["annotations"]) == 5 * frame_count
            and max_live_count <= 2
        )
        return peak_bytes

    # The 360 additional frames have 830 kB of pixels, and 350 kB of JSON.
    assert measure_peak_bytes(400) < measure_peak_bytes(40) + 150_000


@pytest.mark.parametrize(("module", "extra"), [("av", "video"), ("ray", "ray")])
def test_stream_names_the_missing_extra(counter, monkeypatch, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(tallyrt.Error, match=f"`{extra}` extra"):
        list(tallyrt.stream(counter, "a.mp4") if module == "av" else tallyrt.stream_on_ray(counter, "a.png"))


def test_count_with_several_prompts_runs_the_encoder_once(counter, bundle, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(COINS_CORNER).save("a.png")
    image = counter.encode("a.png")
    prompts = {"=coins": counter.prompt(image, [(22, 34, 66, 74)]), "gaps": counter.prompt(image, [(66, 0, 110, 38)])}
    expected = {name: result_to_json("a.png", counter.count(image, prompt=prompt)) for name, prompt in prompts.items()}
    assert expected["=coins"] != expected["gaps"]
    prompts["=coins"].save("one.prompt")
    prompts["gaps"].save("gaps.prompt")
    stages, run_stage = [], counter._backend.run
    monkeypatch.setattr(counter._backend, "run", lambda stage, inputs: stages.append(stage) or run_stage(stage, inputs))
    monkeypatch.setattr("tallyrt.cli.count.load_counter", lambda _: counter)
    arguments = "count a.png --model . --prompt==coins=one.prompt --prompt gaps.prompt --format jsonl --overlay ."
    assert main(arguments.split()) == 0 and stages.count("encoder") == 1 and Path("a-overlay.png").exists()
    assert {row.pop("prompt"): row for row in map(json.loads, capsys.readouterr().out.splitlines())} == expected


def test_result_converts_to_supervision():
    options = CountOptions(masks=True)
    result = FakeCounter().count_with_options(tallyrt.Encoded(make_test_image(3)), options)
    result.masks[1] = tallyrt.Mask(32, 0, np.ones((2, 0), bool))  # a box that is clipped to zero width
    detections = result.to_supervision(class_id=2)
    assert np.array_equal(detections.xyxy, result.xyxy) and detections.class_id.tolist() == [2, 2, 2]
    assert np.array_equal(detections.mask, [mask.full(result.size) for mask in result.masks])
    empty_result = FakeCounter().count_with_options(tallyrt.Encoded(make_test_image(0)), options)
    assert len(empty_result.to_supervision()) == 0


def run_example(name, *arguments):
    command = [sys.executable, EXAMPLES_DIRECTORY / name, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()


def test_conveyor_example_prints_a_count_per_frame(bundle, coin_prompt, tmp_path):
    coin_prompt.save(tmp_path / "coins.prompt")
    video = write_video(tmp_path / "belt.mp4", [COINS_CORNER, np.zeros_like(COINS_CORNER)])
    assert run_example("conveyor.py", bundle, tmp_path / "coins.prompt", video) == ["frame 0: 3", "frame 1: 0"]


def test_crowd_example_prints_region_counts(crowd_bundle, tmp_path):
    (tmp_path / "regions.json").write_text('{"all": [[0, 0], [192, 0], [192, 128], [0, 128]]}')
    video = write_video(tmp_path / "square.mp4", [render_crowd_scene((192, 128), 20)])
    (line,) = run_example("crowd_video.py", crowd_bundle, video, tmp_path / "regions.json")
    _, _, total_count, _, region_count = line.replace(",", "").split()
    assert float(total_count) == float(region_count) > 1
