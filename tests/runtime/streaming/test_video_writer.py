import resource
import signal
import threading

import numpy as np
import pytest

import tallyrt
from tallyrt.streaming import video as video_module
from tallyrt.streaming.video import open_video_writer, read_video
from tests.support.fake_counter import FakeCounter, make_test_image


def read_counts(path):
    return [frame.result.count for frame in tallyrt.stream(FakeCounter(), path)]


@pytest.mark.parametrize("exception_type", [KeyboardInterrupt, SystemExit, OSError, tallyrt.Error])
def test_video_writer_keeps_every_frame_after_an_exception(tmp_path, exception_type):
    with pytest.raises(exception_type), open_video_writer(tmp_path / "a.mp4", (32, 24)) as write_frame:
        for index in range(15):
            write_frame(make_test_image(index), index / 10)
        raise exception_type
    assert read_counts(tmp_path / "a.mp4") == list(range(15))
    assert [path.name for path in tmp_path.iterdir()] == ["a.mp4"]


def test_video_writer_finishes_the_frame_that_a_signal_interrupts(tmp_path, monkeypatch):
    write_frame_uninterrupted = video_module._VideoWriter.write_frame

    def interrupt_and_write_frame(writer, pixels, time):
        if time == 2:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        write_frame_uninterrupted(writer, pixels, time)

    monkeypatch.setattr(video_module._VideoWriter, "write_frame", interrupt_and_write_frame)
    previous_handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), open_video_writer(tmp_path / "a.mp4", (32, 24)) as write_frame:
            for index in range(5):
                write_frame(make_test_image(index), index)
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert read_counts(tmp_path / "a.mp4") == [0, 1, 2]


def test_video_writer_without_frames_keeps_the_earlier_file(tmp_path):
    (tmp_path / "a.mp4").write_text("earlier")
    with pytest.raises(KeyboardInterrupt), open_video_writer(tmp_path / "a.mp4", (32, 24)):
        raise KeyboardInterrupt
    assert (tmp_path / "a.mp4").read_text() == "earlier"


@pytest.mark.parametrize(("max_file_bytes", "keeps_file"), [(100, False), (60_000, True)])
def test_video_writer_keeps_the_written_frames_after_a_failed_write(tmp_path, max_file_bytes, keeps_file):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(tallyrt.Error, match=r"cannot write .*a\.mp4: File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, limits[1]))
        try:
            with open_video_writer(tmp_path / "a.mp4", (64, 48)) as write_frame:
                for index, pixels in enumerate(np.random.default_rng(0).integers(0, 255, (90, 48, 64, 3), np.uint8)):
                    write_frame(pixels, index / 10)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in tmp_path.iterdir()] == ["a.mp4"] * keeps_file
    assert (sum(frame.error is None for frame in read_video(str(tmp_path / "a.mp4"))) > 10) == keeps_file


def test_video_writer_fits_frames_of_another_size(tmp_path):
    with open_video_writer(tmp_path / "a.mp4", (64, 32)) as write_frame:
        for size in ((64, 32), (128, 64), (17, 17)):
            write_frame(make_test_image(20, size), None)
    rows = [frame.image.pixels[16, :, 0] for frame in read_video(str(tmp_path / "a.mp4"))]
    assert [(row > 100).sum() for row in rows] == [64, 64, 32]
