"""The queue, the limits and access control, with a fake counter."""

import socket
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from itertools import islice
from types import SimpleNamespace

import httpx2 as httpx
import numpy as np
import pytest
from PIL import Image

import tallyrt
from tallyrt.core.tiling import Tile
from tallyrt.errors import OutOfMemoryError
from tallyrt.server.images import decode_upload
from tallyrt.server.lifecycle import Server
from tallyrt.server.limits import Limits
from tests.support.server import encode_image, get_metric, post_form, start_server, wait_until

IMAGE_BYTES, TOKEN = encode_image(), "a-token-for-these-tests"


class BlockingCounter(tallyrt.Counter):
    """Requests tile features repeatedly until `may_finish` is set. The features of each scale take 100 kB."""

    bundle = SimpleNamespace(stages={}, path="bundle", model="fake")
    prompt = adopt = None
    supports_exemplars = supports_zero_shot = False
    produces_density = True

    def __init__(self):
        self.may_finish, self.call_count, self.exception = threading.Event(), 0, None
        self.may_finish.set()

    def validate_options(self, *_, **__):
        pass

    def _count_objects(self, image, options, boxes, prompt):
        self.call_count += 1
        if self.exception:
            raise self.exception
        tile = Tile((0, 0), (32, 32), (0, 0, 32, 32))
        while True:
            image.get_features(options.scale, tile, lambda: {"features": np.zeros(100_000, np.uint8)})
            if self.may_finish.wait(0.01):
                break
        return tallyrt.Result(np.zeros((1, 4)), np.ones(1), None, image.size, {})


@pytest.fixture
def fake_counter():
    fake_counter = BlockingCounter()
    yield fake_counter
    fake_counter.may_finish.set()


def open_connection(client):
    return socket.create_connection((client.base_url.host, client.base_url.port), timeout=30)


@contextmanager
def send_raw_request(client, withheld_bytes=0):
    """Send a count request except for its last `withheld_bytes` bytes, and yield the open socket."""
    request = client.build_request("POST", "/count", files={"image": ("a.png", IMAGE_BYTES)})
    header_lines = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    content = f"POST /count HTTP/1.1\r\n{header_lines}\r\n".encode() + request.read()
    with open_connection(client) as connection:
        connection.sendall(content[: len(content) - withheld_bytes])
        yield connection


def test_server_is_ready_only_after_warm_up(fake_counter):
    fake_counter.may_finish.clear()
    with Server() as server, httpx.Client(base_url=server.url, trust_env=False) as client, ThreadPoolExecutor() as pool:
        warm_up_future = pool.submit(server.attach_counter, fake_counter)
        wait_until(lambda: fake_counter.call_count)
        early_responses = [client.get("/health"), client.get("/ready"), post_form(client, image=IMAGE_BYTES)]
        fake_counter.may_finish.set()
        warm_up_future.result()
        assert [response.status_code for response in early_responses] == [200, 503, 503] and client.get(
            "/ready"
        ).status_code == 200


def test_server_rejects_overload_immediately_and_recovers(fake_counter):
    with start_server(fake_counter, queue=2) as client, ThreadPoolExecutor(30) as pool:
        fake_counter.may_finish.clear()
        futures = as_completed([pool.submit(post_form, client, image=IMAGE_BYTES) for _ in range(30)])
        rejections = [future.result() for future in islice(futures, 27)]
        fake_counter.may_finish.set()
        assert {(response.status_code, response.headers["Retry-After"]) for response in rejections} == {(503, "1")}
        assert [future.result().status_code for future in futures] == [200] * 3
        assert post_form(client, image=IMAGE_BYTES).status_code == 200
        assert get_metric(client, "requests_total", route="/count", status="503") == 27
        assert get_metric(client, "queue_seconds_count") == get_metric(client, "compute_seconds_count") == 4


def test_client_disconnect_frees_its_slot_while_uploading_queued_or_running(fake_counter, caplog):
    with start_server(fake_counter) as client:
        fake_counter.may_finish.clear()
        with send_raw_request(client):
            wait_until(lambda: fake_counter.call_count == 2)
            with send_raw_request(client), send_raw_request(client, withheld_bytes=100):
                wait_until(lambda: get_metric(client, "requests_in_hand") == 3)
            wait_until(lambda: get_metric(client, "requests_in_hand") == 1)
        wait_until(lambda: get_metric(client, "requests_in_hand") == 0)
        assert fake_counter.call_count == 2 and get_metric(client, "requests_total", status="499") == 3
    assert not caplog.records


@pytest.mark.parametrize("sends_slowly", [False, True])
def test_stalled_or_slow_upload_times_out(fake_counter, sends_slowly):
    with (
        start_server(fake_counter, queue=0, stall_timeout_seconds=0.3) as client,
        send_raw_request(client, withheld_bytes=5000) as connection,
    ):
        wait_until(
            lambda: (sends_slowly and not connection.send(b"x")) or get_metric(client, "requests_total", status="408")
        )
        assert connection.recv(12) == b"HTTP/1.1 408"
        assert get_metric(client, "requests_in_hand") == 0


def test_shutdown_finishes_in_flight_requests_and_accepts_no_more(fake_counter):
    server = Server().__enter__()
    server.attach_counter(fake_counter)
    fake_counter.may_finish.clear()
    with httpx.Client(base_url=server.url, trust_env=False, timeout=60) as client, ThreadPoolExecutor() as pool:
        futures = [pool.submit(post_form, client, image=IMAGE_BYTES) for _ in range(2)]
        wait_until(lambda: get_metric(client, "requests_in_hand") == 2)
        pool.submit(server.__exit__)

        def is_closed():
            with suppress(ConnectionError), open_connection(client):
                return False
            return True

        wait_until(is_closed)
        fake_counter.may_finish.set()
        assert [future.result().json()["count"] for future in futures] == [1, 1]


def test_shutdown_timeout_returns_503_for_a_running_count(fake_counter):
    with ThreadPoolExecutor() as pool, httpx.Client(trust_env=False, timeout=60) as client:
        with Server(limits=Limits(shutdown_timeout_seconds=1)) as server:
            server.attach_counter(fake_counter)
            fake_counter.may_finish.clear()
            future = pool.submit(post_form, client, f"{server.url}/count", image=IMAGE_BYTES)
            wait_until(lambda: fake_counter.call_count == 2)
        assert future.result().status_code == 503


def test_image_cache_stays_within_its_byte_limit(fake_counter):
    with start_server(fake_counter, cache_mb=0.35) as client:
        first, second = (post_form(client, "/images", image=IMAGE_BYTES).json()["image_id"] for _ in range(2))
        for scale in range(1, 6):
            assert post_form(client, image_id=second, scale=scale).status_code == 200
            assert 0 < get_metric(client, "cache_bytes") <= 350_000
            assert scale != 1 or post_form(client, image_id=first).status_code == 200
        assert post_form(client, image_id=first).status_code == 404
        assert (
            "larger than the cache" in post_form(client, "/images", image=encode_image(Image.new("L", (400, 400)))).text
        )


def test_oversized_upload_is_rejected_with_or_without_content_length(fake_counter):
    with start_server(fake_counter, max_upload_mb=0.1) as client:
        request = client.build_request("POST", "/count", files={"image": ("a.png", bytes(8_000_000))})
        headers = {"Content-Type": request.headers["Content-Type"]}
        assert client.post("/count", content=iter([request.read()]), headers=headers).status_code == 413
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # sends the whole body before reading
        with pytest.raises(urllib.error.HTTPError, match="413") as exception_info:
            opener.open(urllib.request.Request(str(request.url), request.read(), headers))
        with exception_info.value as response:
            assert b"0.1 MB" in response.read() and fake_counter.call_count == 1


@pytest.mark.filterwarnings("ignore:Image size")
def test_server_accepts_a_hundred_megapixel_image(fake_counter):
    with start_server(fake_counter) as client:
        assert post_form(client, image=encode_image(Image.new("1", (12500, 8000)))).json()["width"] == 12500


def test_count_that_exceeds_the_timeout_returns_504_and_frees_its_slot(fake_counter):
    with start_server(fake_counter, count_timeout_seconds=0.05) as client:
        fake_counter.may_finish.clear()
        response = post_form(client, image=IMAGE_BYTES)
        assert response.status_code == 504 and "timeout of 0.05 s" in response.json()["detail"]
        assert get_metric(client, "requests_in_hand") == 0


def test_small_request_passes_long_requests_that_run_in_arrival_order():
    events, may_finish = [], threading.Event()

    class PlanningCounter(BlockingCounter):
        """Plans `scale` megapixels of tiles. A count with a scale blocks inside its first stage."""

        def _count_objects(self, image, options, boxes, prompt):
            events.append(("planned", options.scale))
            image.begin_pass(int(1e6 * (options.scale or 0.1)), 1.0)
            events.append(("started", options.scale))
            assert options.scale is None or may_finish.wait(30)
            return super()._count_objects(image, options, boxes, prompt)

    with start_server(PlanningCounter()) as client, ThreadPoolExecutor() as pool:
        events.clear()
        futures = []
        for scale, event in ((250, "started"), (200, "planned"), (100, "planned")):
            futures.append(pool.submit(post_form, client, image=IMAGE_BYTES, scale=scale))
            wait_until(lambda expected=(event, scale): expected in events)
        statuses = [post_form(client, image=IMAGE_BYTES, **fields).status_code for fields in ({"scale": 251}, {})]
        may_finish.set()
        assert statuses == [413, 200] and [future.result().status_code for future in futures] == [200] * 3
    assert [scale for event, scale in events if event == "started"] == [250, None, 200, 100]


@pytest.mark.parametrize("side", [1100, 4100])
def test_small_request_passes_the_decoding_of_a_large_upload(fake_counter, monkeypatch, side):
    is_decoding, may_finish = threading.Event(), threading.Event()

    def decode_and_block(file, max_megapixels):
        pixels = decode_upload(file, max_megapixels)
        if len(pixels) == side:
            is_decoding.set()
            assert may_finish.wait(30)
        return pixels

    monkeypatch.setattr("tallyrt.server.service.decode_upload", decode_and_block)
    with start_server(fake_counter) as client, ThreadPoolExecutor() as pool:
        future = pool.submit(post_form, client, image=encode_image(Image.new("1", (side, side))))
        assert is_decoding.wait(30)
        assert post_form(client, image=IMAGE_BYTES).status_code == 200 and not future.done()
        may_finish.set()
        assert future.result().json()["width"] == side


def test_out_of_memory_returns_retry_after(fake_counter):
    with start_server(fake_counter) as client:
        fake_counter.exception = OutOfMemoryError("full")
        assert "Retry-After" in post_form(client, image=IMAGE_BYTES).headers
        fake_counter.exception = None
        assert post_form(client, image=IMAGE_BYTES).status_code == 200


def test_server_without_token_rejects_foreign_host_and_origin(fake_counter):
    with start_server(fake_counter) as client:
        port = client.base_url.port
        foreign_headers = [{"Origin": origin} for origin in ("https://site.test", "null", "http://127.0.0.1:1")]
        foreign_headers += [
            {"Host": host, "Origin": f"http://{host}"} for host in (f"site.test:{port}", "127.0.0.1.site.test")
        ]
        assert {post_form(client, image=IMAGE_BYTES, headers=headers).status_code for headers in foreign_headers} == {
            403
        }
        assert client.get("/metrics", headers={"Host": "site.test"}).status_code == 403
        same_origin_headers = [
            {"Host": host, "Origin": f"http://{host}"} for host in (f"localhost:{port}", f"[::1]:{port}", "127.0.0.1")
        ]
        assert {
            post_form(client, image=IMAGE_BYTES, headers=headers).status_code for headers in same_origin_headers
        } == {200}


def test_token_is_required_except_for_the_page_and_probes(fake_counter):
    with start_server(fake_counter, TOKEN) as client:
        for authorization in (b"", b"Bearer", b"Bearer \xe9", f"Bearer {TOKEN}x", f"Basic {TOKEN}"):
            assert post_form(client, image=IMAGE_BYTES, headers={"Authorization": authorization}).status_code == 401
        assert {client.get(path).status_code for path in ("/metrics", "/model", "/images", "/prompt")} == {401}
        assert {client.get(path).status_code for path in ("/", "/page/page.js", "/health", "/ready")} == {200}
        proxied_headers = {"Authorization": f"Bearer {TOKEN}", "Host": "counter.test", "Origin": "https://counter.test"}
        assert post_form(client, image=IMAGE_BYTES, headers=proxied_headers).status_code == 200
    for weak_token in ("", "short"):
        with pytest.raises(tallyrt.Error, match="16 or more"):
            Server(token=weak_token)
