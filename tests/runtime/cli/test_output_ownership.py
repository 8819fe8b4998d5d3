"""No command replaces a file that tallyrt did not write, or skips one because of its name."""

import io
import json
import os
from pathlib import Path

import numpy as np
import pytest

from tallyrt import Result
from tallyrt.cli import main
from tallyrt.errors import Error, ExportError
from tallyrt.utils.files import write_atomically
from tallyrt_export.atomic_directory import replace_directory_atomically
from tallyrt_export.sample_overlay import write_sample_overlay
from tests.support.fake_counter import FakeCounter, make_test_image, write_image, write_video


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


@pytest.mark.parametrize("overlay_directory", ["in", "other"])
def test_overlays_keep_and_count_user_files_with_overlay_names(run_count, tmp_path, overlay_directory):
    for directory in {"in", overlay_directory}:
        for name in ("site.png", "site-overlay.png", "roads-overlay.png"):
            write_image(tmp_path / directory / name, 1)
        for name in ("belt.mp4", "belt-overlay.mp4"):
            write_video(tmp_path / directory / name, [make_test_image(2)])
    user_files = read_files(tmp_path / overlay_directory)
    status, stdout, _ = run_count(f"in --overlay {overlay_directory}")
    assert status == 0 and len(stdout.splitlines()) == 5 and "in/roads-overlay.png: 1" in stdout
    files = read_files(tmp_path / overlay_directory)
    assert user_files.items() <= files.items() and {"site-overlay-2.png", "belt-overlay-2.mp4"} <= files.keys()

    assert run_count(f"in --overlay {overlay_directory}")[:2] == (0, stdout)  # it skips and replaces its own overlays
    assert read_files(tmp_path / overlay_directory).keys() == files.keys()


def test_overlay_path_skips_a_directory_a_dangling_link_and_an_empty_file(run_count, tmp_path):
    write_image(tmp_path / "a.png", 1)
    Path("a-overlay.png").mkdir()
    Path("a-overlay-2.png").symlink_to("unmounted.png")
    Path("a-overlay-3.png").touch()
    assert run_count("a.png --overlay .")[0] == 0
    assert Path("a-overlay-2.png").is_symlink() and Path("a-overlay-3.png").read_bytes() == b""
    assert Path("a-overlay-4.png").is_file()


def create_numpy_archive():
    np.savez(file := io.BytesIO(), format_version=1, weights=np.ones(3))
    return file.getvalue()


@pytest.mark.parametrize(
    ("arguments", "name", "content"),
    [
        ("count a.png --box 0,0,9,9 --save-prompt x", "x", create_numpy_archive()),
        ("count a.png --out x", "x.resume", b'notes on {"tallyrt": 1}'),
        ("eval --data . --split all --out x", "x", json.dumps({"mae": 3.5, "rmse": 4}, indent=1).encode()),
    ],
    ids=["prompt", "journal", "report"],
)
def test_command_rejects_a_user_file_that_resembles_its_output(tmp_path, monkeypatch, capsys, arguments, name, content):
    monkeypatch.chdir(tmp_path)
    Path(name).write_bytes(content)
    assert main([*arguments.split(), "--model", "."]) == 1
    assert "that tallyrt wrote" in capsys.readouterr().err and read_files(tmp_path) == {name: content}


def test_count_rejects_a_prompt_at_the_journal_path(run_count):
    assert "names the same file" in run_count("a.png --box 0,0,9,9 --out x --save-prompt x.resume")[2]


def test_resume_does_not_count_its_own_output_that_a_glob_matches(run_count, tmp_path):
    write_image(tmp_path / "a.png", 1)
    assert [run_count("* --out o.txt --resume")[0] for _ in range(2)] == [0, 0]
    assert Path("o.txt").read_text() == "a.png: 1\n"


def test_write_atomically_does_not_replace_a_fifo(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(Error, match="not a regular file"), write_atomically(tmp_path / "fifo") as temporary_path:
        temporary_path.touch()
    assert (tmp_path / "fifo").is_fifo()


def test_sample_overlay_replaces_only_an_earlier_overlay(tmp_path):
    counter = FakeCounter()
    counter.produces_density = counter.supports_exemplars = False
    counter.count = lambda *_, **__: Result(np.empty((0, 4), np.float32), np.empty(0, np.float32), None, (384, 303), {})
    (tmp_path / "coins-overlay.png").write_text("mine")
    assert [write_sample_overlay(counter, tmp_path)[1].name for _ in range(2)] == ["coins-overlay-2.png"] * 2
    assert (tmp_path / "coins-overlay.png").read_text() == "mine"


def test_export_does_not_replace_a_user_file_with_a_new_bundle_file(tmp_path):
    (tmp_path / "bundle").mkdir()
    (tmp_path / "bundle/manifest.json").write_text('{"weights_hash": "0", "files": {}}')
    (tmp_path / "bundle/encoder.int8.onnx").write_text("mine")
    with (
        pytest.raises(ExportError, match="not part of the bundle"),
        replace_directory_atomically(tmp_path / "bundle") as staging,
    ):
        (staging / "encoder.int8.onnx").write_text("exported")
    assert (tmp_path / "bundle/encoder.int8.onnx").read_text() == "mine"
