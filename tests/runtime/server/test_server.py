"""The server with real bundles, over real sockets."""

import base64
import io
import json
import os
import re
import signal
import struct
import subprocess
import sys
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx2 as httpx
import numpy as np
import pytest
from PIL import Image

import tallyrt
from tallyrt.outputs.formats import result_to_json
from tallyrt.samples import COINS, render_crowd_scene
from tests.support.paths import ROOT
from tests.support.server import (
    COINS_CROP,
    COINS_CROP_BOXES,
    encode_image,
    get_metric,
    post_form,
    record_encoder_runs,
    start_server,
)

BOXES_FIELD = {"boxes": json.dumps(COINS_CROP_BOXES)}


@pytest.fixture(scope="module")
def client(counter):
    with start_server(counter, workers=2) as client:
        yield client


@pytest.fixture(scope="module")
def prompt(counter):
    return counter.prompt(COINS_CROP, COINS_CROP_BOXES)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_count_route_matches_python_in_every_exif_orientation(client, counter, orientation):
    upright = COINS_CROP.crop((0, 0, 128, 120))
    expected = result_to_json("a.png", counter.count(upright, COINS_CROP_BOXES, masks=True))
    assert expected["count"] >= 3
    assert (
        post_form(client, image=encode_image(upright, "PNG", orientation), masks=True, **BOXES_FIELD).json() == expected
    )


@pytest.mark.parametrize(
    ("image_format", "options"), [("JPEG", {}), ("TIFF", {}), ("TIFF", {"compression": "tiff_lzw"})]
)
def test_count_route_matches_python_for_jpeg_and_tiff(client, counter, image_format, options):
    content = encode_image(COINS_CROP, image_format, 6, **options)
    assert post_form(client, image=content, **BOXES_FIELD).json() == result_to_json(
        "a.png", counter.count(content, COINS_CROP_BOXES)
    )


def test_routes_exchange_prompts_with_python_and_count_zero_shot(client, counter, prompt, tmp_path):
    (tmp_path / "made").write_bytes(post_form(client, "/prompt", image=encode_image(), **BOXES_FIELD).content)
    assert np.array_equal(tallyrt.Prompt.load(tmp_path / "made").prototypes, prompt.prototypes)
    expected = result_to_json("a.png", counter.count(COINS_CROP, prompt=prompt, refine="none"))
    assert post_form(client, image=encode_image(), prompt=prompt.to_bytes(), refine="none").json() == expected
    assert post_form(client, image=encode_image()).json() == result_to_json("a.png", counter.count(COINS_CROP))


def test_cached_image_is_encoded_once_and_its_size_includes_features(client, counter):
    bytes_before, cached = get_metric(client, "cache_bytes"), post_form(client, "/images", image=encode_image()).json()
    with record_encoder_runs(counter) as runs:
        counts = [
            post_form(client, image_id=cached["image_id"], threshold=value, **BOXES_FIELD).json()["count"]
            for value in (0.2, 1)
        ]
    assert len(runs) == 1 and counts[0] > counts[1] == 0
    assert get_metric(client, "cache_bytes") - bytes_before > 40 * 128 * 128


def test_concurrent_requests_match_serial_responses(client):
    image_id = post_form(client, "/images", image=encode_image()).json()["image_id"]
    forms = [{"image": encode_image(COINS_CROP.rotate(3 * index))} for index in range(3)] + [{"image_id": image_id}]
    expected = [post_form(client, **form, **BOXES_FIELD).json() for form in forms]
    with ThreadPoolExecutor(8) as executor:
        assert (
            list(executor.map(lambda form: post_form(client, **form, **BOXES_FIELD).json(), forms * 2)) == expected * 2
        )
    assert expected[0]["count"] > 0 and expected[0] != expected[1]


def test_count_route_with_gaunet_matches_python_and_rejects_boxes(crowd_counter):
    content = encode_image(Image.fromarray(render_crowd_scene((160, 128), 20)))
    with start_server(crowd_counter) as client:
        body = post_form(client, image=content, overlay=True).json()
        assert Image.open(io.BytesIO(base64.b64decode(body.pop("overlay").split(",")[1]))).size == (160, 128)
        assert body == result_to_json("a.png", crowd_counter.count(content))
        assert "give no boxes" in post_form(client, image=content, **BOXES_FIELD).json()["detail"]


def make_png_header(width, height):
    """Return a PNG that declares this size and has no pixels, so that decoding it would give a different error."""
    content = bytearray(encode_image()[:200])
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


BAD_REQUESTS = [
    ({"image": b""}, 415, "not an image"),
    ({"image": encode_image(image_format="EPS")}, 415, "JPEG, PNG"),
    ({"image": encode_image()[:900]}, 422, "truncated"),
    ({"image": make_png_header(13380, 13380)}, 413, "178 megapixels"),
    ({"image": make_png_header(13350, 13350)}, 413, "178 megapixels"),
    ({"image": encode_image(Image.new("1", (4000, 3000))), "boxes": [[9, 9, 11, 11]]}, 413, "limit is 250"),
    ({"image": str(COINS.path)}, 422, "uploaded image file"),
    ({"prompt": "bolts.prompt"}, 422, "uploaded prompt file"),
    ({"prompt": b"junk"}, 422, "not a saved prompt"),
    ({"prompt": b"junk", **BOXES_FIELD}, 422, "not both"),
    ({"image_id": "0"}, 422, "either `image` or `image_id`"),
    ({"box": "[[1,1,9,9]]"}, 422, "unknown field 'box'"),
    *(({"boxes": boxes}, 422, "1 to 32 boxes") for boxes in ("", "[]", "null", "1,1,9,9", "[[1,2,3]]", "[" * 5000)),
    ({"boxes": COINS_CROP_BOXES * 33, "image": b"never decoded"}, 422, "1 to 32 boxes"),
    ({"boxes": "[[1,1,NaN,9]]"}, 422, "finite"),
    ({"boxes": [[500, 500, 600, 600]]}, 422, "outside"),
    ({"threshold": "nan"}, 422, "threshold"),
    ({"masks": "perhaps"}, 422, "true or false"),
    ({"refine": "more"}, 422, "window"),
    ({"scale": 2}, 422, "scale"),
]


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize(("fields", "status", "expected_message"), BAD_REQUESTS, ids=[case[2] for case in BAD_REQUESTS])
def test_count_route_rejects_bad_fields_with_their_cause(client, fields, status, expected_message):
    response = post_form(client, **{"image": encode_image(), **fields})
    assert response.status_code == status and expected_message in response.json()["detail"]


def test_count_route_rejects_malformed_requests(client):
    image = ("image", ("a.png", encode_image()))
    multipart = {"Content-Type": "multipart/form-data; boundary=x"}
    assert "more than once" in client.post("/count", files=[image, image]).json()["detail"]
    assert "not in the URL" in client.post("/count?threshold=0.5", files=[image]).json()["detail"]
    assert client.post("/count", content=encode_image()).status_code == 415
    assert client.post("/count", content=b"junk", headers=multipart).status_code == 400
    assert post_form(client, image_id="absent").status_code == 404
    assert get_metric(client, "requests_in_hand") == 0


def test_count_route_rejects_a_prompt_that_decompresses_beyond_the_limit(client, prompt, monkeypatch):
    monkeypatch.setattr("tallyrt.core.prompt.MAX_PROMPT_BYTES", 10**6)
    oversized_prompt = replace(prompt, sheet=np.zeros((700, 700, 3), np.uint8)).to_bytes()
    assert len(oversized_prompt) < 10**4
    assert "more than 1 MB" in post_form(client, image=encode_image(), prompt=oversized_prompt).json()["detail"]
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("sheet.npy", "0")
    assert "not compressed as" in post_form(client, image=encode_image(), prompt=file.getvalue()).json()["detail"]


def test_count_route_rejects_a_prompt_with_invalid_values(client, prompt):
    invalid_fields = [{"scale": 1e300}, {"scale": 1e-300}, {"sheet": prompt.sheet.astype(float)}]
    invalid_fields += [{"exemplar_sizes": 0 * prompt.exemplar_sizes}, {"sheet_boxes": np.nan * prompt.sheet_boxes}]
    for overrides in invalid_fields:
        response = post_form(
            client, image=encode_image(), prompt=replace(prompt, weights_hash="other", **overrides).to_bytes()
        )
        assert response.status_code == 422 and "damaged" in response.json()["detail"]


def test_routes_never_return_a_file_name_as_html(client):
    count_response, prompt_response = (
        post_form(client, path, file_name="<b>é.png", image=encode_image(), **BOXES_FIELD)
        for path in ("/count", "/prompt")
    )
    assert count_response.json()["source"] == "<b>é.png"
    assert count_response.headers["Content-Type"] == "application/json"
    assert count_response.headers["X-Content-Type-Options"] == "nosniff"
    assert prompt_response.status_code == 200 and "<b>" not in str(
        count_response.headers.raw + prompt_response.headers.raw
    )


def test_openapi_describes_the_fields_and_cdn_pages_are_absent(client):
    schema = client.get("/openapi.json").json()
    form = schema["paths"]["/count"]["post"]["requestBody"]["content"]["multipart/form-data"]["schema"]
    assert {"image", "boxes", "prompt", "threshold"} <= form["properties"].keys()
    assert schema["components"]["securitySchemes"]["token"]["scheme"] == "bearer"
    assert [client.get(path).status_code for path in ("/docs", "/redoc", "/page/..%2Froutes.py")] == [404] * 3


def test_serve_command_never_prints_its_token_and_exits_on_sigterm(bundle):
    token = "a-token-for-this-test"
    command = [sys.executable, "-m", "tallyrt", "serve", "--model", bundle, "--port", "0"]
    with subprocess.Popen(
        command, env=os.environ | {"TALLYRT_TOKEN": token}, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", first_line := process.stderr.readline())[0]
            with httpx.Client(base_url=url, trust_env=False, timeout=120) as client:
                assert client.get(f"/model?token={token}").status_code == 401
                response = post_form(
                    client, image=encode_image(), headers={"Authorization": f"Bearer {token}"}, **BOXES_FIELD
                )
        finally:
            process.send_signal(signal.SIGTERM)
        assert token not in first_line + process.stderr.read()
    assert response.json()["count"] >= 3 and process.returncode == 0


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--host", "0.0.0.0"], "needs a token"),
        (["--token", "secret"], "takes a file"),
        (["--workers", "0"], "positive"),
        (["--port", "0"], "not a bundle"),
    ],
)
def test_serve_command_reports_each_user_error_in_one_line(cli, monkeypatch, options, expected_message):
    monkeypatch.delenv("TALLYRT_TOKEN", raising=False)
    process = cli("serve", "--model", "absent", *options)
    assert process.returncode == 1 and expected_message in process.stderr and process.stderr.count("\n") == 1
    assert "secret" not in process.stderr


def test_serve_command_names_the_missing_extra():
    code = "import sys; sys.modules['uvicorn'] = None; from tallyrt.cli import main; main(['serve', '--model', 'x'])"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.stderr == "tallyrt: error: this command needs uvicorn: install tallyrt's `serve` extra\n"


def test_threaded_server_example_counts(bundle):
    command = [sys.executable, ROOT / "examples/threaded_server.py", bundle]
    counts = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert len(counts) == 2 and counts[0] == counts[1] == pytest.approx(24, abs=1)
