import io
from fractions import Fraction

import av
import numpy as np
import pytest

import tallyrt
from tallyrt.core.images import read_image
from tallyrt.streaming.video import read_video
from tests.support.fake_counter import FakeCounter, make_test_image, write_video

NOISE_FRAMES = np.random.default_rng(0).integers(0, 255, (12, 48, 64, 3), np.uint8)
# The file name, the codec and the muxer's options.
CONTAINERS = [
    ("a.mp4", "libx264", {"movflags": "faststart"}),
    ("fragmented.mp4", "libx264", {"movflags": "frag_every_frame+empty_moov"}),
    ("a.mkv", "libx264", {}),
    ("streamed.mkv", "libx264", {"live": "1"}),
    ("a.avi", "mpeg4", {}),
    ("a.flv", "flv", {}),
    ("a.wmv", "wmv2", {}),
    ("a.ts", "libx264", {}),
    ("a.m2ts", "mpeg2video", {}),
    ("a.mpg", "mpeg2video", {}),
    ("a.ogv", "libvpx", {}),
    ("a.mxf", "mpeg2video", {}),
    ("a.mjpeg", "mjpeg", {}),
]
UNJOINABLE_CONTAINERS = [("a.y4m", "rawvideo", {})]


def add_video_stream(container, codec, pixels, aspect_ratio=None):
    stream = container.add_stream(codec, 25)
    context = stream.codec_context
    context.height, context.width = pixels.shape[:2]
    context.pix_fmt = {"png": "rgb24", "mjpeg": "yuvj420p"}.get(codec, "yuv420p")
    if aspect_ratio:
        context.sample_aspect_ratio = aspect_ratio
    return stream


def mux_frames(stream, frames):
    for pixels in frames:
        stream.container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
    stream.container.mux(stream.encode())


def encode_video(path, frames, codec="libx264", options=None, aspect_ratio=None):
    """Write `frames` at 25 per second, and return the file's bytes."""
    with av.open(str(path), "w", container_options=dict(options or {})) as container:
        mux_frames(add_video_stream(container, codec, frames[0], aspect_ratio), frames)
    return path.read_bytes()


def read_sizes(path):
    """Return the size, or else the error, of each frame."""
    return [frame.error or frame.image.size for frame in read_video(str(path))]


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize(("hflip", "vflip"), [(False, False), (True, False), (False, True)])
def test_read_video_applies_the_display_matrix(tmp_path, degrees, hflip, vflip):
    with av.open(str(tmp_path / "phone.mov"), "w") as container:
        stream = add_video_stream(container, "png", NOISE_FRAMES[0])
        stream.set_display_rotation(degrees, hflip=hflip, vflip=vflip)
        mux_frames(stream, NOISE_FRAMES[:2])
    expected = np.rot90(NOISE_FRAMES[:2], degrees // 90, (1, 2))[:, :: -1 if vflip else 1, :: -1 if hflip else 1]
    assert np.array_equal([frame.image.pixels for frame in read_video(str(tmp_path / "phone.mov"))], expected)


def test_read_video_applies_an_oblique_rotation(tmp_path):
    (frame,) = read_video(str(write_video(tmp_path / "a.mov", [make_test_image(9, (40, 40))], "png", 45)))
    assert frame.image.size == (58, 58) and frame.image.pixels[[0, 29], [0, 29], 0].tolist() == [0, 90]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
@pytest.mark.parametrize(
    ("aspect_ratio", "expected_size"), [("2", (128, 48)), ("3/4", (64, 64)), ("1281/1280", (64, 48))]
)
def test_read_video_stretches_to_square_pixels(tmp_path, name, aspect_ratio, expected_size):
    encode_video(tmp_path / name, NOISE_FRAMES[:3], aspect_ratio=Fraction(aspect_ratio))
    assert read_sizes(tmp_path / name) == [expected_size] * 3


def test_read_video_prefers_the_aspect_ratio_of_the_container(tmp_path):
    data = encode_video(tmp_path / "a.mp4", NOISE_FRAMES[:2], aspect_ratio=Fraction(2))
    (tmp_path / "a.mp4").write_bytes(data.replace(b"pasp\0\0\0\2", b"pasp\0\0\0\3"))
    assert read_sizes(tmp_path / "a.mp4") == [(192, 48)] * 2


def test_read_video_rejects_an_extreme_aspect_ratio(tmp_path):
    encode_video(tmp_path / "a.mp4", NOISE_FRAMES[:1], aspect_ratio=Fraction(40))
    (error,) = read_sizes(tmp_path / "a.mp4")
    assert "pixel aspect ratio 40" in error


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_read_video_skips_previews_and_thumbnails(tmp_path, name):
    tracks = [[make_test_image(1, size)] * length for size, length in (((16, 16), 5), ((96, 96), 1), ((64, 48), 5))]
    with av.open(str(tmp_path / name), "w") as container:
        streams = [add_video_stream(container, "libx264", frames[0]) for frames in tracks]
        streams[0].disposition = av.stream.Disposition.default
        for stream, frames in zip(streams, tracks, strict=True):
            mux_frames(stream, frames)
    assert read_sizes(tmp_path / name) == [(64, 48)] * 5


def test_read_video_does_not_count_cover_art(tmp_path):
    with av.open(str(tmp_path / "song.mp4"), "w") as container:
        audio_stream, cover = container.add_stream("aac", 8000), add_video_stream(container, "png", NOISE_FRAMES[0])
        cover.disposition = av.stream.Disposition.attached_pic
        silence = av.AudioFrame.from_ndarray(np.zeros((2, 2048), np.float32), "fltp", "stereo")
        silence.sample_rate = 8000
        container.mux([*audio_stream.encode(silence), *audio_stream.encode()])
        mux_frames(cover, NOISE_FRAMES[:1])
    (error,) = read_sizes(tmp_path / "song.mp4")
    assert "no video frames" in error


@pytest.mark.parametrize(("name", "codec", "options"), CONTAINERS)
def test_read_video_reads_concatenated_files(tmp_path, name, codec, options):
    path, small_frames = tmp_path / name, np.ascontiguousarray(NOISE_FRAMES[:5, :32, :48])
    path.write_bytes(b"".join(encode_video(path, frames, codec, options) for frames in (NOISE_FRAMES, small_frames)))
    assert read_sizes(path) == [(64, 48)] * 12 + [(48, 32)] * 5


@pytest.mark.parametrize("seed", range(4))
def test_read_video_reads_every_frame_of_joined_transport_streams(tmp_path, seed):
    generator, path, parts, expected_sizes = np.random.default_rng(seed), tmp_path / "a.ts", [], []
    for _ in range(6):
        width, frame_count, aspect_ratio = (int(generator.choice(values)) for values in ([48, 64], [4, 9], [0, 1, 2]))
        options = {
            "mpegts_start_pid": str(generator.choice([256, 256, 300])),
            "mpegts_service_id": str(generator.choice([1, 1, 7])),
        }
        codec = str(generator.choice(["libx264", "libx264", "mpeg4"]))
        frames = np.ascontiguousarray(NOISE_FRAMES[:frame_count, :, :width])
        parts.append(encode_video(path, frames, codec, options, Fraction(aspect_ratio)))
        expected_sizes += [(width * (aspect_ratio or 1), 48)] * frame_count
    path.write_bytes(b"".join(parts))
    assert read_sizes(path) == expected_sizes
    assert [(frame.index, round(frame.time * 25)) for frame in read_video(str(path))] == [
        (index, index) for index in range(len(expected_sizes))
    ]


def test_read_video_keeps_the_last_mpeg2_frame_before_a_size_change(tmp_path):
    path, small_frames = tmp_path / "a.ts", np.ascontiguousarray(NOISE_FRAMES[:5, :32, :48])
    first_part = encode_video(path, NOISE_FRAMES, "mpeg2video")
    path.write_bytes(first_part + encode_video(path, small_frames, "mpeg2video", {"output_ts_offset": "1"}))
    assert read_sizes(path) == [(64, 48)] * 12 + [(48, 32)] * 5


def test_read_video_continues_after_a_damaged_frame(tmp_path):
    video = write_video(tmp_path / "a.mov", [make_test_image(index) for index in range(3)], "png")
    parts = video.read_bytes().split(b"\x89PNG")
    video.write_bytes(b"\x89PNG".join(parts[:2]) + b"oops" + b"\x89PNG".join(parts[2:]))
    (tmp_path / "b.mp4").write_text("not a video")
    frames = list(tallyrt.stream(FakeCounter(), tmp_path))
    assert [(frame.index, frame.error is None) for frame in frames] == [(0, True), (1, False), (2, True), (None, False)]
    assert frames[2].result.count == 2 and "b.mp4: Invalid data" in frames[3].error


@pytest.mark.parametrize(("name", "codec", "options"), CONTAINERS + UNJOINABLE_CONTAINERS)
def test_read_video_reports_a_truncated_file(tmp_path, name, codec, options):
    path = tmp_path / name
    data = encode_video(path, NOISE_FRAMES, codec, options)
    assert read_sizes(path) == [(64, 48)] * 12
    for fraction in np.random.default_rng(0).uniform(0.5, 0.95, 4):
        path.write_bytes(data[: int(len(data) * fraction)])
        *frames, last_frame = read_video(str(path))
        assert last_frame.error and last_frame.index is None
        assert name == "a.ogv" or frames[0].error is None  # the frames are all in one Ogg page


def test_read_video_reports_a_file_truncated_between_frames(tmp_path):
    data = encode_video(tmp_path / "a.mp4", NOISE_FRAMES, options={"movflags": "faststart"})
    with av.open(io.BytesIO(data)) as container:
        last_offset = max(packet.pos for packet in container.demux() if packet.size)
    (tmp_path / "a.mp4").write_bytes(data[:last_offset])
    *sizes, error = read_sizes(tmp_path / "a.mp4")
    assert sizes == [(64, 48)] * 11 and "ends early" in error


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.avi", "mpeg4")])
@pytest.mark.parametrize("trailer", [bytes(999), b"camera telemetry"], ids=["padding", "text"])
def test_read_video_ignores_a_trailer(tmp_path, name, codec, trailer):
    (tmp_path / name).write_bytes(encode_video(tmp_path / name, NOISE_FRAMES[:3], codec) + trailer)
    assert read_sizes(tmp_path / name) == [(64, 48)] * 3


@pytest.mark.parametrize(("name", "codec", "options"), CONTAINERS)
@pytest.mark.parametrize("separator", [bytes(512), b"camera ftyp RIFF FLV\1 telemetry"], ids=["padding", "text"])
def test_read_video_reads_recordings_after_a_trailer(tmp_path, name, codec, options, separator):
    path = tmp_path / name
    path.write_bytes((encode_video(path, NOISE_FRAMES, codec, options) + separator) * 2)
    assert read_sizes(path) == [(64, 48)] * 24


@pytest.mark.parametrize(("name", "codec"), [("a.ts", "libx264"), ("a.m2ts", "mpeg2video"), ("a.wmv", "wmv2")])
def test_read_video_reports_an_incomplete_preallocated_copy(tmp_path, name, codec):
    data = encode_video(tmp_path / name, NOISE_FRAMES, codec)
    for copied_bytes in (len(data) // 2, len(data) * 4 // 5, len(data) // 376 * 188):
        (tmp_path / name).write_bytes(data[:copied_bytes].ljust(len(data), b"\0"))
        assert "ends early" in read_sizes(tmp_path / name)[-1]


@pytest.mark.parametrize(("name", "codec", "options"), CONTAINERS[:7])
def test_read_video_reports_a_truncated_recording_before_a_complete_one(tmp_path, name, codec, options):
    path = tmp_path / name
    data = encode_video(path, NOISE_FRAMES, codec, options)
    path.write_bytes(data[: len(data) * 3 // 5] + data)
    *frames, last_frame = read_video(str(path))
    times = [frame.time for frame in frames if not frame.error]
    assert "ends early" in last_frame.error and len(times) > 12 and times == sorted(times)


@pytest.mark.parametrize("codec", ["flv", "libx264"])
@pytest.mark.parametrize("frame_count", [1, 4])
def test_read_video_accepts_an_flv_with_a_low_frame_rate(tmp_path, codec, frame_count):
    with av.open(str(tmp_path / "a.flv"), "w") as container:
        mux_frames(container.add_stream(codec, Fraction(1, 2), width=64, height=48), NOISE_FRAMES[:frame_count])
    assert read_sizes(tmp_path / "a.flv") == [(64, 48)] * frame_count


@pytest.mark.parametrize(("pixel_format", "codec"), [("gray16le", "ffv1"), ("rgb48le", "ffv1"), ("rgb48be", "png")])
def test_read_video_scales_16_bit_frames_like_images(tmp_path, pixel_format, codec):
    samples = (NOISE_FRAMES[0, ..., 0] if pixel_format == "gray16le" else NOISE_FRAMES[0]).astype(np.uint16) * 16
    with av.open(str(tmp_path / "a.avi"), "w") as container:
        stream = container.add_stream(
            codec, 25, width=64, height=48, pix_fmt=pixel_format.replace("rgb48le", "gbrp16le")
        )
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(samples, pixel_format)), *stream.encode()])
    (frame,) = read_video(str(tmp_path / "a.avi"))
    assert np.array_equal(frame.image.pixels, read_image(samples)) and frame.image.pixels.max() > 200
