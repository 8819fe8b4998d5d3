"""Reading images in every orientation, mode and bit depth."""

import io

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from tallyrt.core.images import read_image
from tallyrt.datasets import LabeledImage
from tallyrt.errors import ImageError
from tallyrt.samples import COINS, GALAXIES
from tallyrt_training.tasks.geco import augmentation

GRAY = read_image(COINS.path)[..., 0]
ORIENTATION_TRANSFORMS = {  # from the upright pixels to the stored ones, by EXIF orientation
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}
IMAGE_FACTORIES = {
    "gray.png": lambda: Image.fromarray(GRAY),
    "palette.png": lambda: Image.fromarray(GRAY).convert("P"),
    "gray-alpha.png": lambda: Image.fromarray(GRAY).convert("LA"),
    "alpha.png": lambda: Image.fromarray(GRAY).convert("RGBA"),
    "cmyk.tif": lambda: Image.fromarray(GRAY).convert("CMYK"),
    "16-bit.png": lambda: Image.fromarray(GRAY.astype(np.uint16) * 257),
    "16-bit-big-endian.tif": lambda: Image.fromarray((GRAY.astype(np.uint16) * 257).astype(">u2")),
    "12-in-16-bit.png": lambda: Image.fromarray(GRAY.astype(np.uint16) * 16),
    "12-in-16-bit.tif": lambda: Image.fromarray(GRAY.astype(np.uint16) * 16),
    "float.tif": lambda: Image.fromarray(GRAY.astype(np.float32) / 255),
}


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
@pytest.mark.parametrize("orientation", ORIENTATION_TRANSFORMS)
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_read_image_applies_orientation_for_every_source_type(tmp_path, orientation, suffix, mode):
    upright = read_image(GALAXIES.path)[:60, :90]
    path, exif = tmp_path / f"photo.{suffix}", Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    upright = np.asarray(Image.fromarray(upright).convert(mode).convert("RGB"))
    Image.fromarray(ORIENTATION_TRANSFORMS[orientation](upright)).convert(mode).save(path, exif=exif, lossless=True)
    with Image.open(path) as opened:
        for source in (path, str(path), path.read_bytes(), opened):
            np.testing.assert_array_equal(read_image(source), upright)
    sample = LabeledImage(path, np.empty((0, 2)), np.array([[1.0, 1, 20, 20]]), "galaxies")
    np.testing.assert_array_equal(augmentation.load_scene(sample).pixels, upright)


def test_count_uses_upright_coordinates_for_rotated_jpeg(counter, coins):
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(ORIENTATION_TRANSFORMS[6](GRAY)).save(file, "JPEG", exif=exif, quality=98)
    result = counter.count(file.getvalue(), COINS.exemplars)
    assert (result.size, result.count) == ((384, 303), counter.count(coins, COINS.exemplars).count)


@pytest.mark.parametrize("name", IMAGE_FACTORIES)
def test_count_is_equal_for_every_image_mode(counter, coins, tmp_path, name):
    IMAGE_FACTORIES[name]().save(tmp_path / name)
    np.testing.assert_allclose(read_image(tmp_path / name).astype(int), coins.pixels, atol=1)
    assert counter.count(tmp_path / name, COINS.exemplars).count == counter.count(coins, COINS.exemplars).count


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}, {"byteorder": ">"}, {"compression": "lzw"}])
@pytest.mark.parametrize("factor", [16, 257])
def test_read_image_converts_16_bit_color_to_8_bit(tmp_path, options, factor):
    expected = read_image(GALAXIES.path)
    tifffile.imwrite(tmp_path / "16-bit.tif", expected.astype(np.uint16) * factor, **options)
    with Image.open(tmp_path / "16-bit.tif") as opened:
        for source in (tmp_path / "16-bit.tif", opened):
            np.testing.assert_allclose(read_image(source).astype(int), expected, atol=1)


@pytest.mark.parametrize(
    ("image", "outlier"),
    [(GRAY / 255, 1.001), (GRAY / 255, -0.02), (GRAY * 1.0, 270), (GRAY.astype(np.uint16) * 16, 65535)],
    ids=["above 1", "below 0", "above 255", "hot pixel"],
)
def test_read_image_ignores_outliers_in_value_range(image, outlier):
    image = image.copy()
    image[0, : 1 if outlier == 65535 else None] = outlier
    np.testing.assert_allclose(read_image(image)[1:, :, 0].astype(int), GRAY[1:], atol=1)


def test_read_image_scales_alpha_separately(tmp_path):
    rgba = np.dstack([*[GRAY.astype(np.uint16) * 16] * 3, np.full(GRAY.shape, 65535, np.uint16)])
    tifffile.imwrite(tmp_path / "16-bit.tif", rgba, photometric="rgb", extrasamples=["unassalpha"])
    for source in (rgba, tmp_path / "16-bit.tif"):
        np.testing.assert_allclose(read_image(source)[..., 0].astype(int), GRAY, atol=1)


def test_read_image_rejects_closed_image():
    with Image.open(COINS.path) as image:
        pass
    with pytest.raises(ImageError, match="closed"):
        read_image(image)


def test_read_image_composites_transparency_on_white():
    assert read_image(np.array([[[9, 9, 9, 0], [9, 9, 9, 255]]], np.uint8)).tolist() == [[[255] * 3, [9] * 3]]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("absent.png", "absent.png: No such file"),
        (b"", "not an image"),
        (b"plain text", "not an image"),
        (GALAXIES.path.read_bytes()[:9000], "truncated"),
        (COINS.path.read_bytes()[:9000], "truncated"),
        (np.zeros((5, 64, 64), np.uint8), r"not \(5, 64, 64\)"),
        (np.dstack([GRAY.astype(np.uint16) * 16] * 4), "fourth channel"),
        (np.stack([GRAY] * 4), "fourth channel"),
        (np.zeros((4, 4), complex), "must hold numbers"),
        (np.zeros((0, 4, 3), np.uint8), "must be"),
        (np.full((4, 4), np.nan), "no valid pixel"),
        (None, "not NoneType"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_read_image_error_names_the_cause(source, message):
    with pytest.raises(ImageError, match=message):
        read_image(source)


@pytest.mark.parametrize("mode", ["RGB", "L", "P", "1", "CMYK"])
@pytest.mark.parametrize("shape", [(1001, 700), (2, 300_000)])
def test_large_pil_image_gives_the_pixels_of_its_rgb_conversion(mode, shape):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)).convert(mode)
    np.testing.assert_array_equal(read_image(image), np.asarray(image.convert("RGB")))
