"""TIFF layouts, HEIC, and files that hold several images."""

import io
import os
import struct
import subprocess
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import ExifTags, Image, ImageSequence
from starlette.exceptions import HTTPException

from tallyrt.core.images import read_image, read_image_size
from tallyrt.errors import ImageError
from tallyrt.samples import COINS, GALAXIES
from tallyrt.server.images import decode_upload

RGB = read_image(GALAXIES.path)[130:194, :96]
GRAY = read_image(COINS.path)[:64, :96, 0]
GRAY_RGB = np.dstack([GRAY] * 3)
RGB_12_BIT, GRAY_12_BIT = RGB.astype(np.uint16) * 16, GRAY.astype(np.uint16) * 16
PLANES = RGB_12_BIT.transpose(2, 0, 1)
OPAQUE = np.full(GRAY.shape, 65535, np.uint16)
FRAMES = [Image.fromarray(RGB), Image.fromarray(GRAY_RGB)]


def encode_pages(*pages, **writer_options):
    """Return a TIFF file with one `(array, options)` for each call of the writer."""
    file = io.BytesIO()
    with tifffile.TiffWriter(file, **writer_options) as writer:
        for array, options in pages:
            writer.write(array, **options)
    return file.getvalue()


def encode_tiff(array, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, array, **options)
    return file.getvalue()


def encode_frames(frames, image_format, **options):
    file = io.BytesIO()
    if image_format == "HEIF":
        heif_file = pillow_heif.HeifFile()
        for frame in frames:
            heif_file.add_from_pillow(frame)
        heif_file.save(file, quality=-1, chroma=444, **options)
    else:
        frames[0].save(file, image_format, save_all=True, append_images=frames[1:], **options)
    return file.getvalue()


def encode_16_bit_png(samples, color_type):
    header = struct.pack(">IIBBBBB", samples.shape[1], samples.shape[0], 16, color_type, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples))
    chunks = [b"IHDR" + header, b"IDAT" + rows, b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


TIFF_LAYOUTS = {  # samples, options, expected pixels
    "planar": (PLANES, {"photometric": "rgb", "planarconfig": "separate"}, RGB),
    "interleaved": (RGB_12_BIT, {"photometric": "rgb", "byteorder": ">"}, RGB),
    "infrared": (np.dstack([RGB_12_BIT, GRAY_12_BIT]), {"photometric": "rgb", "extrasamples": [0]}, RGB),
    "premultiplied": (np.dstack([RGB_12_BIT, OPAQUE]), {"photometric": "rgb", "extrasamples": [1]}, RGB),
    "gray and alpha": (np.dstack([GRAY_12_BIT, OPAQUE]), {"photometric": "minisblack", "extrasamples": [2]}, GRAY_RGB),
    "8-bit bands": (RGB, {"photometric": "minisblack", "planarconfig": "contig"}, RGB),
    "16-bit bands": (RGB.astype(np.uint16) * 257, {"photometric": "minisblack", "planarconfig": "contig"}, RGB),
    "8-bit MinIsWhite": (255 - GRAY, {"photometric": "miniswhite"}, GRAY_RGB),
    "16-bit MinIsWhite": ((255 - GRAY).astype(np.uint16) * 257, {"photometric": "miniswhite"}, GRAY_RGB),
    "palette": (255 - GRAY, {"colormap": np.tile(np.arange(255, -1, -1, np.uint16) * 257, (3, 1))}, GRAY_RGB),
    "big-endian float": (GRAY / np.float32(255), {"byteorder": ">"}, GRAY_RGB),
    "float predictor": (GRAY / np.float32(255), {"predictor": True, "compression": "zlib"}, GRAY_RGB),
    "packed 12-bit": (GRAY_12_BIT, {"bitspersample": 12, "compression": None}, GRAY_RGB),
    "tiled BigTIFF": (RGB_12_BIT, {"bigtiff": True, "tile": (48, 48)}, RGB),
    "ImageJ composite": (PLANES, {"imagej": True, "metadata": {"axes": "CYX", "mode": "composite"}}, RGB),
    "dim channel": (np.stack([GRAY_12_BIT, GRAY]), {"imagej": True, "metadata": {"axes": "CYX"}}, GRAY_RGB),
    "empty first channel": (
        np.stack([GRAY * 0, GRAY, GRAY]),
        {"imagej": True, "metadata": {"axes": "CYX"}},
        np.dstack([GRAY * 0, GRAY, GRAY]),
    ),
    "OME channels": (PLANES, {"ome": True, "photometric": "minisblack", "metadata": {"axes": "CYX"}}, RGB),
}


@pytest.mark.parametrize("compression", [None, "lzw"])
@pytest.mark.parametrize("name", TIFF_LAYOUTS)
def test_read_image_decodes_tiff_layout(name, compression):
    samples, options, expected = TIFF_LAYOUTS[name]
    content = encode_tiff(samples, **{"compression": compression} | options)
    np.testing.assert_array_equal(read_image(content), expected)


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw", "tiff_adobe_deflate", "packbits", "jpeg", "group4"])
def test_read_image_matches_pillow_for_8_bit_tiff(compression):
    modes = {"jpeg": ["L", "RGB", "YCbCr"], "group4": ["1"]}.get(compression, ["1", "L", "LA", "P", "RGBA", "CMYK"])
    for mode in modes:
        image = Image.fromarray(np.dstack([RGB, GRAY]) if "A" in mode else RGB).convert(mode)
        content = encode_frames([image], "TIFF", compression=compression)
        np.testing.assert_array_equal(read_image(content), read_image(Image.open(io.BytesIO(content)).copy()))


@pytest.mark.parametrize("compression", [None, "lzw"])
def test_read_image_excludes_declared_no_data(compression):
    is_missing = np.random.default_rng(0).random(GRAY.shape) < 0.2
    samples = np.where(is_missing, np.uint16(30000), GRAY_12_BIT)
    content = encode_tiff(samples, compression=compression, extratags=[(42113, "s", 0, "30000")])
    np.testing.assert_array_equal(read_image(content)[..., 0], GRAY * ~is_missing)


@pytest.mark.parametrize(("samples", "color_type"), [([GRAY_12_BIT] * 3, 2), ([GRAY_12_BIT, OPAQUE], 4)])
def test_read_image_keeps_low_byte_of_16_bit_png(samples, color_type):
    np.testing.assert_array_equal(read_image(encode_16_bit_png(np.dstack(samples), color_type)), GRAY_RGB)


@pytest.mark.parametrize(
    "pages",
    [
        [(RGB, {"subifds": 1}), (RGB[::2, ::2], {"subfiletype": 1})],
        [(RGB, {}), (RGB[::2, ::2], {"subfiletype": 1}), (RGB[::4, ::4], {"subfiletype": 1})],
        [(RGB, {"tile": (16, 16)}), (RGB[::2, ::2], {"tile": (16, 16)})],
        [(RGB[::3, ::3], {"subfiletype": 1}), (RGB, {})],
        [(RGB, {}), (RGB[::8, ::8], {})],
        [(RGB, {}), (GRAY > 0, {"subfiletype": 4, "photometric": "mask"})],
    ],
    ids=["SubIFD", "overviews", "unflagged pyramid", "leading thumbnail", "unflagged thumbnail", "mask"],
)
@pytest.mark.parametrize("metadata", [None, {}])
def test_read_image_treats_reduced_copies_as_one_image(pages, metadata):
    content = encode_pages(*[(array, options | {"metadata": metadata}) for array, options in pages])
    np.testing.assert_array_equal(read_image(content), RGB)


MULTI_IMAGE_FILES = {
    "pages": (lambda: encode_frames(FRAMES, "TIFF"), "2 pages"),
    "pages of two sizes": (lambda: encode_frames([FRAMES[0], FRAMES[1].reduce(2)], "TIFF"), "2 pages"),
    "Z stack": (lambda: encode_tiff(PLANES, imagej=True, metadata={"axes": "ZYX"}), "3 pages"),
    "stack with one IFD": (
        lambda: encode_tiff(PLANES, imagej=True, truncate=True, metadata={"axes": "TYX"}),
        "3 pages",
    ),
    "OME series": (lambda: encode_pages((GRAY, {}), (GRAY, {}), ome=True), "2 pages"),
    "channels": (lambda: encode_tiff(np.stack([GRAY] * 5), imagej=True, metadata={"axes": "CYX"}), "5 channels"),
    "bands": (
        lambda: encode_tiff(np.dstack([GRAY] * 6), photometric="minisblack", planarconfig="contig"),
        "6 channels",
    ),
    **{name: (lambda name=name: encode_frames(FRAMES, name), "2 frames") for name in ("GIF", "PNG", "WEBP", "HEIF")},
}


@pytest.mark.parametrize("name", MULTI_IMAGE_FILES)
def test_read_image_and_upload_reject_file_with_several_images(name):
    encode_file, message = MULTI_IMAGE_FILES[name]
    content = encode_file()
    with pytest.raises(ImageError, match=message):
        read_image(content)
    with pytest.raises(ImageError, match=message):
        decode_upload(io.BytesIO(content), 1)


@pytest.mark.parametrize("image_format", ["TIFF", "PNG"])
def test_read_image_rejects_opened_stack_and_accepts_its_frames(image_format):
    with Image.open(io.BytesIO(encode_frames(FRAMES, image_format))) as stack:
        with pytest.raises(ImageError, match="not one image"):
            read_image(stack)
        np.testing.assert_array_equal([read_image(frame.copy()) for frame in ImageSequence.Iterator(stack)], FRAMES)


def test_read_image_reads_primary_image_of_mpo():
    content = encode_frames(FRAMES, "MPO")
    np.testing.assert_array_equal(read_image(content), Image.open(io.BytesIO(content)))


@pytest.mark.parametrize("image_format", ["HEIF", "TIFF"])
def test_read_image_and_its_size_apply_orientation(image_format, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path = tmp_path / "photo.jpg"
    path.write_bytes(encode_frames([Image.fromarray(np.rot90(RGB))], image_format, exif=exif.tobytes()))
    np.testing.assert_allclose(read_image(path).astype(int), RGB, atol=2)
    assert read_image_size(path) == (96, 64)


@pytest.mark.parametrize("image_format", ["HEIF", "TIFF"])
def test_decode_upload_checks_size_before_decoding(image_format):
    content = encode_frames(FRAMES[:1], image_format)
    assert decode_upload(io.BytesIO(content), 0.007).shape == RGB.shape
    with pytest.raises(HTTPException, match="413"):
        decode_upload(io.BytesIO(content[:-100] + bytes(100)), 0.006)


def test_decode_upload_counts_tile_padding():
    with pytest.raises(HTTPException, match="413"):
        decode_upload(io.BytesIO(encode_tiff(GRAY, tile=(1024, 1024), compression="zlib")), 0.1)


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}, {"imagej": True, "metadata": {"axes": "CYX"}}])
@pytest.mark.parametrize("fraction", [0.0002, 0.005, 0.5, 0.9])
def test_read_image_rejects_truncated_tiff(options, fraction):
    content = encode_tiff(PLANES if "imagej" in options else RGB_12_BIT, **options)
    with pytest.raises(ImageError, match="cannot read"):
        read_image(content[: int(len(content) * fraction)])


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_read_image_rejects_stack_truncated_after_first_page(compression):
    content = encode_pages(*[(GRAY, {"metadata": None, "compression": compression})] * 2)
    second_page_offset = tifffile.TiffFile(io.BytesIO(content)).pages[1].offset
    with pytest.raises(ImageError, match="truncated"):
        read_image(content[:second_page_offset])


def test_read_image_names_heic_when_it_is_damaged_or_plugin_is_missing(monkeypatch):
    content = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(64)
    with pytest.raises(ImageError, match="HEIC file is damaged"):
        read_image(content)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ImageError, match="`heic` extra"):
        read_image(content)


BASE_INSTALL_SCRIPT = """
import sys
from tallyrt.core.images import read_image
from tallyrt.errors import ImageError

read_image(sys.argv[1]), read_image(sys.argv[2])
print(sorted({"tifffile", "imagecodecs", "pillow_heif"} & set(sys.modules)))
sys.modules["imagecodecs"] = None
for path in sys.argv[3:]:
    try:
        print(read_image(path).sum())
    except ImageError as error:
        print(str(error).split("needs ")[-1])
"""


def test_libraries_are_imported_lazily_and_common_tiffs_need_no_extra(tmp_path):
    files = [
        (RGB, {"compression": "lzw"}, RGB.sum()),
        (RGB_12_BIT, {"compression": "lzw", "predictor": True}, RGB.sum()),
        (RGB_12_BIT, {"compression": "zlib", "predictor": True}, RGB.sum()),
        (RGB_12_BIT, {"compression": "packbits"}, RGB.sum()),
        (GRAY / np.float32(255), {"compression": "lzw", "predictor": True}, GRAY_RGB.sum()),
        (RGB / 255, {"compression": "lzw", "photometric": "rgb"}, "tallyrt's `tiff` extra"),
    ]
    paths = [tmp_path / f"{index}.tif" for index in range(len(files))]
    for path, (samples, options, _) in zip(paths, files, strict=True):
        tifffile.imwrite(path, samples, **options)
    command = [sys.executable, "-c", BASE_INSTALL_SCRIPT, COINS.path, GALAXIES.path, *paths]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.splitlines() == ["[]", *(str(expected) for *_, expected in files)]


def test_read_image_scales_12_bit_color_in_a_16_bit_ppm():
    expected = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)
    samples = np.round(expected * (4095 / 255)).astype(">u2")
    np.testing.assert_array_equal(read_image(b"P6 50 40 65535\n" + samples.tobytes()), expected)
    with pytest.raises(ImageError, match="cannot read"):
        read_image(b"P6 50 40 65535\n" + samples.tobytes()[:-6])


@pytest.mark.parametrize("codec_format", ["jp2", "j2k"])
def test_read_image_refuses_color_jpeg_2000_that_would_lose_its_low_bits(codec_format):
    imagecodecs = pytest.importorskip("imagecodecs")
    expected = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)
    for pixels, encoded in ((expected, expected * np.uint16(256)), (expected // 16, expected // 16)):
        np.testing.assert_array_equal(read_image(imagecodecs.jpeg2k_encode(encoded, codecformat=codec_format)), pixels)
    with pytest.raises(ImageError, match="16-bit color JPEG 2000 file uses under half of its range"):
        read_image(imagecodecs.jpeg2k_encode(expected * np.uint16(16), codecformat=codec_format))


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
def test_read_image_reads_a_pipe(image_format):
    expected = np.random.default_rng(0).integers(0, 256, (4, 5, 3), np.uint8)
    Image.fromarray(expected).save(content := io.BytesIO(), image_format)
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor, "rb"):
        with os.fdopen(write_descriptor, "wb") as writer:
            writer.write(content.getvalue())
        np.testing.assert_array_equal(read_image(f"/dev/fd/{read_descriptor}"), expected)


@pytest.mark.parametrize("compression", [None, "lzw"])
def test_read_image_rejects_deep_tiff_with_band_tagged_as_alpha(compression):
    with pytest.raises(ImageError, match="fourth channel varies like a band"):
        read_image(encode_tiff(np.dstack([RGB_12_BIT, GRAY_12_BIT]), compression=compression))
    np.testing.assert_array_equal(
        read_image(encode_tiff(np.dstack([RGB_12_BIT, OPAQUE]), compression=compression)), RGB
    )


@pytest.mark.parametrize("color", [RGB, RGB_12_BIT])
def test_read_image_ignores_all_zero_alpha_that_hides_content(color):
    samples = np.dstack([color, color[..., 0] * 0])
    for source in (samples, encode_tiff(samples), encode_tiff(samples, compression="lzw")):
        np.testing.assert_array_equal(read_image(source), RGB)
    assert read_image(samples * 0).min() == 255


@pytest.mark.parametrize("maxval", [1100, 4095, 16383])
def test_read_image_scales_deep_ppm_as_array(maxval):
    samples = np.random.default_rng(0).integers(0, 1101, (40, 50, 3), np.uint16)
    content = b"P6 50 40 %d\n" % maxval + samples.astype(">u2").tobytes()
    for source in (content, Image.open(io.BytesIO(content))):
        np.testing.assert_array_equal(read_image(source), read_image(samples))


@pytest.mark.parametrize("bit_depth", [10, 12])
def test_read_image_rejects_deep_avif_that_uses_under_half_of_its_range(bit_depth):
    imagecodecs = pytest.importorskip("imagecodecs")
    samples = GRAY_RGB[:32, :32].astype(np.uint16)
    content = imagecodecs.avif_encode(samples << bit_depth - 8, bitspersample=bit_depth, speed=10)
    np.testing.assert_allclose(read_image(content).astype(int), samples, atol=3)
    dark_8_bit = imagecodecs.avif_encode((samples // 8).astype(np.uint8), speed=10)
    np.testing.assert_allclose(read_image(dark_8_bit).astype(int), samples // 8, atol=3)
    with pytest.raises(ImageError, match=f"{bit_depth}-bit AVIF file uses under half of its range"):
        read_image(imagecodecs.avif_encode(samples, bitspersample=bit_depth, speed=10))
