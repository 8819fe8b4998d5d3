"""An image in any dtype, range, layout and no-data border gives the pixels of its 8-bit twin."""

import io

import numpy as np
import pytest
import tifffile

from tallyrt.core.images import read_image
from tallyrt.samples import COINS, GALAXIES

COINS_GRAY = read_image(COINS.path)[:96, :128, :1]
GALAXIES_RGB = read_image(GALAXIES.path)[130:226, :128]
ENCODINGS = [  # dtype, and the values of black and white
    ("u2", 0, 1023),
    ("u2", 0, 4080),
    (">u2", 0, 4095),
    ("u2", 0, 3060),
    ("u2", 0, 65535),
    ("u2", 27000, 31080),
    ("i1", -128, 127),
    ("i2", -1000, 3080),
    ("i2", 0, 10000),
    ("i2", -32768, 32767),
    ("u4", 0, 2**24 - 1),
    ("u4", 0, 2**32 - 1),
    ("i4", -(10**6), 10**6),
    ("i8", 0, 255),
    ("f2", 0, 1),
    ("f4", 0, 1),
    ("f4", 0, 1.2),
    ("f4", 0, 1.5),
    ("f4", 0, 1e-6),
    ("f4", -1, 1),
    ("f4", -80, -20),
    ("f4", 273, 310),
    ("f8", 1e9, 1e9 + 1),
]


def stretch_to_full_range(pixels):
    low, high = pixels.min(axis=(0, 1)), pixels.max(axis=(0, 1))
    return np.rint((pixels - low) / (high - low) * 255).astype(np.uint8)


def encode_levels(levels, dtype, black, white):
    values = black + levels / 255 * (white - black)
    return (values if np.dtype(dtype).kind == "f" else np.rint(values)).astype(dtype)


def list_sentinels(dtype, black, white):
    """Return the no-data values that `dtype` holds and that lie well outside `black`..`white`."""
    is_float = np.dtype(dtype).kind == "f"
    limits = np.finfo(dtype) if is_float else np.iinfo(dtype)
    margin = (white - black) / 4
    candidates = [float(limits.min), float(limits.max)] if is_float else [limits.min, limits.max]
    candidates += [value for value in (-9999, 0, 65535) if candidates[0] <= value <= candidates[1]]
    sentinels = [value for value in candidates if not black - margin < value < white + margin]
    return sentinels + [np.nan, np.inf, -np.inf] * is_float


def assert_pixels_close(actual, twin, tolerance):
    assert (actual.dtype, actual.shape) == (np.uint8, (*twin.shape[:2], 3))
    assert np.abs(actual.astype(int) - twin).max() <= tolerance


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("dtype", "black", "white"), ENCODINGS)
def test_read_image_gives_8_bit_twin_for_any_encoding_layout_and_border(dtype, black, white, seed):
    rng = np.random.default_rng([seed, ENCODINGS.index((dtype, black, white))])
    twin = stretch_to_full_range([COINS_GRAY, GALAXIES_RGB, rng.integers(0, 256, (40, 50, 3))][seed % 3])
    values = encode_levels(twin, dtype, black, white)
    sentinels = list_sentinels(dtype, black, white)
    top, bottom, left, right = rng.integers(1, 60, 4) * bool(sentinels)
    height, width, channel_count = values.shape
    shape, interior = (top + height + bottom, left + width + right), np.s_[top : top + height, left : left + width]
    bordered = np.full((*shape, channel_count), sentinels[rng.integers(len(sentinels))] if sentinels else 0, dtype)
    bordered[interior] = values
    planar, file = bordered.transpose(2, 0, 1), io.BytesIO()
    options = {"compression": [None, "lzw", "zlib", "packbits"][rng.integers(4)], "bigtiff": rng.random() < 0.3}
    if channel_count == 3:
        options |= {
            "photometric": rng.choice(["rgb", "minisblack"]),
            "planarconfig": rng.choice(["contig", "separate"]),
        }
    tifffile.imwrite(file, (planar if options.get("planarconfig") == "separate" else bordered).squeeze(), **options)
    for source in (bordered, planar, file.getvalue()):
        assert_pixels_close(read_image(source)[interior], twin, 1)


@pytest.mark.parametrize(("black", "white"), [(0, 1), (0, 1.5), (0, 40), (0, 4095), (-2, 3), (27000, 31000)])
@pytest.mark.parametrize("sentinel", [np.nan, -9999, 65535, -123456])
def test_read_image_scales_continuous_values_beside_no_data(black, white, sentinel):
    twin = stretch_to_full_range(COINS_GRAY)
    levels = np.clip(twin + np.random.default_rng(0).uniform(-0.5, 0.5, twin.shape), 0, 255)
    values = np.pad(encode_levels(levels, "f4", black, white), [(40, 0), (9, 0), (0, 0)], constant_values=sentinel)
    assert_pixels_close(read_image(values)[40:, 9:], twin, 1)


@pytest.mark.parametrize(("dtype", "white"), [("f4", 1), ("f8", 255), ("i8", 255)])
@pytest.mark.parametrize("twin", [COINS_GRAY // 8, COINS_GRAY // 8 + 200, COINS_GRAY // 32 * 32, COINS_GRAY * 0 + 90])
def test_read_image_does_not_stretch_dark_pale_or_uniform_8_bit_levels(dtype, white, twin):
    assert_pixels_close(read_image(encode_levels(twin, dtype, 0, white)), twin, 0)


def test_read_image_keeps_exposure_of_12_bit_sensor_data():
    twin = (COINS_GRAY * 0.7).astype(np.uint8)
    noise = np.random.default_rng(0).integers(0, 16, twin.shape, np.uint16)
    assert_pixels_close(read_image(twin.astype(np.uint16) * 16 + noise), twin, 1)


@pytest.mark.parametrize("pixels", [COINS_GRAY, GALAXIES_RGB])
def test_read_image_restores_standardized_array(pixels):
    twin = stretch_to_full_range(pixels)
    standardized = (twin / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    assert_pixels_close(read_image(standardized.astype(np.float32)), twin, 0)


def test_read_image_makes_saturated_areas_white_and_no_data_black():
    twin, values = COINS_GRAY.copy(), COINS_GRAY.astype(np.float32) * 16
    for region, value, level in [
        (np.s_[10:30, 10:40], 65535, 255),
        (np.s_[50:60, 70:99], 65535, 255),
        (np.s_[-9:], -9999, 0),
        (np.s_[:, :3], np.nan, 0),
    ]:
        values[region], twin[region] = value, level
    assert_pixels_close(read_image(values), twin, 0)


def test_read_image_ignores_masked_values():
    is_masked = np.random.default_rng(0).random(COINS_GRAY.shape) < 0.3
    values = np.ma.array(np.where(is_masked, 20000, COINS_GRAY.astype(np.uint16) * 16), mask=is_masked)
    assert_pixels_close(read_image(values), COINS_GRAY * ~is_masked, 0)


@pytest.mark.parametrize(("background", "foreground"), [((100, 140), (4000, 4001)), ((0, 1), (3900, 4000))])
def test_read_image_does_not_treat_uniform_objects_or_background_as_no_data(background, foreground):
    rng = np.random.default_rng(0)
    is_object = (np.indices((96, 96)) % 32 < 4).all(axis=0)
    values = np.where(is_object, rng.integers(*foreground, (96, 96)), rng.integers(*background, (96, 96)))
    pixels = read_image(values.astype(np.uint16))
    assert pixels[is_object].min() > 240 and pixels[~is_object].max() < 10


@pytest.mark.parametrize(
    "region",
    [np.s_[5:10, 5:10], tuple(np.random.default_rng(0).integers(0, 300, (2, 40))), np.s_[:, 7]],
    ids=["patch", "scattered", "column"],
)
def test_read_image_ignores_small_fraction_of_outliers_in_textured_image(region):
    values = read_image(COINS.path)[..., 0].astype(np.uint16) + 100
    expected, is_outlier = read_image(values), np.zeros(values.shape, bool)
    is_outlier[region] = True
    values[is_outlier] = np.linspace(40000, 60000, is_outlier.sum())
    assert_pixels_close(read_image(values), np.where(is_outlier[..., None], 255, expected), 1)


@pytest.mark.parametrize("spot_count", [1, 8])
@pytest.mark.parametrize("shading", [0, 100])
def test_read_image_keeps_background_of_sparse_spots_dark(spot_count, shading):
    rng = np.random.default_rng(0)
    values = rng.normal(300, 10, (300, 300)) + shading * np.sin(np.linspace(0, np.pi, 300))
    is_spot = np.zeros(values.shape, bool)
    for index in range(20, 20 + 30 * spot_count, 30):
        is_spot[index : index + 3, index : index + 3] = True
    values[is_spot] = rng.uniform(4500, 6000, is_spot.sum())
    pixels = read_image(values.astype(np.uint16))
    assert pixels[is_spot].min() > 150 and pixels[~is_spot].max() < 15


@pytest.mark.parametrize("regions", [[np.s_[:10, :10], np.s_[-10:, :10]], [np.s_[::8]]], ids=["corners", "stripes"])
@pytest.mark.parametrize(
    ("dtype", "black", "white", "sentinel"), [("u2", 30000, 30255, 0), ("f4", 293, 295.55, 0), ("u2", 300, 555, 4095)]
)
def test_read_image_ignores_disjoint_no_data_and_saturated_areas(regions, dtype, black, white, sentinel):
    values = encode_levels(COINS_GRAY, dtype, black, white)
    is_sentinel = np.zeros(values.shape, bool)
    for region in regions:
        is_sentinel[region] = True
    expected = np.where(is_sentinel, 255 * (sentinel > 0), read_image(np.ma.array(values, mask=is_sentinel)))
    values[is_sentinel] = sentinel
    assert_pixels_close(read_image(values), expected, 1)
