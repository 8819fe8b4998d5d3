"""Images in device memory. Tests that use `create_device_array` also run on a real GPU, if there is one."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tallyrt import DeviceImage
from tallyrt.core.images import read_host_or_device_image, read_image
from tallyrt.core.protocols import get_protocol
from tallyrt.core.settings import GeCoSettings
from tallyrt.core.tiling import Tile, crop_tile
from tallyrt.counters.geco.scaled_image import ScaledImage
from tallyrt.errors import ImageError
from tests.support.fake_gpu import PRIMARY_CONTEXT, cuda

IMAGE = np.random.default_rng(0).integers(0, 256, (70, 93, 3), np.uint8)
reuse_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=20)


@pytest.mark.parametrize(
    "stream_source", ["none", "in the array", "__cuda_stream__", "cuda_stream", "ptr", "handle", "as int"]
)
def test_read_image_waits_for_the_stream_that_writes_it(gpu, stream_source):
    handle = gpu.cuStreamCreate(1)
    array = gpu.create_array(IMAGE, handle)
    if stream_source == "in the array":
        array.__cuda_array_interface__["stream"] = handle
    elif stream_source != "none":
        value = (lambda: (0, handle)) if stream_source == "__cuda_stream__" else handle
        array = DeviceImage(array, handle if stream_source == "as int" else SimpleNamespace(**{stream_source: value}))
    np.testing.assert_array_equal(read_image(array), IMAGE)
    assert ("cuCtxSynchronize" in gpu.calls) == (stream_source == "none")


@reuse_fixtures
@given(st.integers(0, 60), st.integers(0, 60), st.integers(1, 90), st.integers(1, 90), st.floats(0.15, 3))
def test_device_image_tiles_match_host_tiles(create_device_array, executors, x, y, width, height, scale):
    crop = create_device_array(IMAGE, shape=(64, 80, 3), strides=IMAGE.strides)
    host_pixels, device_pixels, tile = (
        IMAGE[:64, :80],
        read_host_or_device_image(crop),
        Tile((x, y), (width, height), (0, 0, 0, 0)),
    )
    for pixels in (device_pixels, device_pixels.copy()):
        tile_pixels = crop_tile(pixels, tile)
        for actual in (np.asarray(tile_pixels), executors.download(executors.run("image", {"x": tile_pixels})["y"])):
            np.testing.assert_array_equal(actual, crop_tile(host_pixels, tile))
    for protocol in ("tiled", "release"):
        images = [
            ScaledImage(get_protocol(GeCoSettings(protocol, 0, 0, 0)), pixels, scale)
            for pixels in (host_pixels, device_pixels)
        ]
        expected, actual = (image.build_encoder_inputs(image.tiles[0])["pixels"] for image in images)
        np.testing.assert_array_equal(np.asarray(actual), expected)
        assert scale <= 0.5 or not isinstance(actual, np.ndarray)


@pytest.mark.parametrize("content", [IMAGE[..., 0].copy(), IMAGE / np.float32(255), np.dstack([IMAGE, IMAGE[..., 0]])])
def test_read_image_converts_gray_float_and_rgba_device_images(create_device_array, content):
    np.testing.assert_array_equal(read_image(create_device_array(content)), read_image(content))


@pytest.mark.parametrize(
    ("interface", "pointer_attributes", "message"),
    [
        ({"shape": (3, 70, 93)}, [0, PRIMARY_CONTEXT], r"not \(3, 70, 93\)"),
        ({"shape": (0, 93, 3)}, [0, PRIMARY_CONTEXT], "must be"),
        ({"strides": (93, 1, 6510)}, [0, PRIMARY_CONTEXT], "contiguous"),
        ({"strides": (-279, 3, 1)}, [0, PRIMARY_CONTEXT], "contiguous"),
        ({}, [0, cuda.CUcontext(5)], "autoprimaryctx"),
        ({}, [-2, 0], "not on a GPU"),
    ],
)
def test_read_image_rejects_an_invalid_layout_or_context(gpu, interface, pointer_attributes, message):
    array = gpu.create_array(IMAGE, **interface)
    gpu.pointer_attributes[array.address] = pointer_attributes
    with pytest.raises(ImageError, match=message):
        read_image(array)


def test_read_image_rejects_an_invalid_array_or_stream(create_device_array):
    with pytest.raises(ImageError, match="not ndarray"):
        read_image(DeviceImage(IMAGE))
    with pytest.raises(ImageError, match="a stream must be"):
        read_image(DeviceImage(create_device_array(IMAGE), "fast"))
