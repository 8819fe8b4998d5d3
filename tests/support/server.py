"""A test server on a free loopback port, requests to it, and images to upload."""

import io
import time
from contextlib import contextmanager

import httpx2 as httpx
import pytest
from PIL import ExifTags, Image
from prometheus_client.parser import text_string_to_metric_families

from tallyrt.samples import COINS
from tallyrt.server.lifecycle import Server
from tallyrt.server.limits import Limits

COINS_CROP = Image.open(COINS.path).convert("RGB").crop((256, 96, 384, 224))
COINS_CROP_BOXES = [[61, 10, 100, 49]]

_TRANSPOSE_BY_EXIF_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def encode_image(image=COINS_CROP, image_format="PNG", orientation=1, **save_options):
    """Return the bytes of a file that shows `image` once its EXIF `orientation` is applied."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored_image = image.transpose(_TRANSPOSE_BY_EXIF_ORIENTATION[orientation]) if orientation > 1 else image
    file = io.BytesIO()
    stored_image.save(file, image_format, exif=exif, **save_options)
    return file.getvalue()


@contextmanager
def start_server(counter, token=None, **limits):
    """Serve `counter`, and yield an HTTP client for that server."""
    with Server(token=token, limits=Limits(**limits)) as server:
        server.attach_counter(counter)
        with httpx.Client(base_url=server.url, trust_env=False, timeout=120) as client:
            yield client


def post_form(client, path="/count", *, file_name="a.png", headers=None, **fields):
    """Post a multipart form, with each bytes value as a file, and return the response."""
    files = {name: (file_name, value) for name, value in fields.items() if isinstance(value, bytes)}
    text_fields = {name: (None, str(value)) for name, value in fields.items() if name not in files}
    return client.post(path, files=files | text_fields, headers=headers)


def wait_until(condition):
    """Poll `condition` until it is true, and fail the test after 30 seconds."""
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("the condition was still false after 30 seconds")


def get_metric(client, name, **labels):
    """Return the sum of the samples of `tallyrt_<name>` that have `labels`."""
    return sum(
        sample.value
        for family in text_string_to_metric_families(client.get("/metrics").text)
        for sample in family.samples
        if sample.name == f"tallyrt_{name}" and labels.items() <= sample.labels.items()
    )


@contextmanager
def record_encoder_runs(counter):
    """Yield a list that grows by one item each time the back end runs the encoder."""
    encoder_runs, run_stage = [], counter._backend.run

    def run_and_record(stage, inputs):
        if stage == "encoder":
            encoder_runs.append(stage)
        return run_stage(stage, inputs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(counter._backend, "run", run_and_record)
        yield encoder_runs
