"""Downloads through the hub's real client, from a loopback server."""

import errno
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save

from tallyrt.errors import CheckpointError
from tallyrt_training.checkpoints.hub import load_hub_weights

MODEL, REVISION = "owner/model", "a" * 40
PAYLOAD = save({"weight": torch.arange(4)})
DISCONNECT, TRUNCATE = "disconnect", "truncate"


class HubHandler(BaseHTTPRequestHandler):
    """Answers with the next of `server.failures[method]`, and with the weights once there are none."""

    def do_HEAD(self):
        self.server.methods.append(self.command)
        failures = self.server.failures.get(self.command)
        outcome = failures.pop(0) if failures else 200
        if outcome == DISCONNECT:
            return
        body = {200: PAYLOAD, TRUNCATE: PAYLOAD[:10]}.get(outcome, b"")
        self.send_response(200 if outcome == TRUNCATE else outcome)
        for name, value in {"X-Repo-Commit": REVISION, "ETag": "b" * 40, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.failures, server.methods, server.delays = {}, [], []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        overrides = {
            "HUGGINGFACE_CO_URL_TEMPLATE": constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint),
            "ENDPOINT": endpoint,
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_ETAG_TIMEOUT": 10,
            "HF_HUB_DOWNLOAD_TIMEOUT": 10,
        }
        for name, value in overrides.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(time, "sleep", server.delays.append)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def load_weight_values():
    return load_hub_weights(MODEL, REVISION)["weight"].tolist()


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize("failure", [503, 429, DISCONNECT])
def test_hub_weights_retries_a_transient_failure(hub, method, failure):
    hub.failures[method] = [failure] * 2
    assert load_weight_values() == [0, 1, 2, 3]
    assert hub.methods.count(method) == 3


def test_hub_weights_retries_a_truncated_file(hub):
    hub.failures["GET"] = [TRUNCATE]
    assert load_weight_values() == [0, 1, 2, 3]
    assert hub.methods.count("GET") == 2


@pytest.mark.parametrize(("method", "delays"), [("HEAD", [1, 2, 4, 8, 8]), ("GET", [1, 4, 16])])
def test_hub_weights_reports_a_persistent_failure_in_one_line(hub, caplog, method, delays):
    hub.failures[method] = [503] * 100
    with pytest.raises(CheckpointError, match=rf"\Acannot get {MODEL} from the model hub: .*503.*\Z"):
        load_weight_values()
    assert hub.delays == delays
    assert not caplog.records


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize("status", [401, 403, 404])
def test_hub_weights_does_not_retry_a_client_error(hub, method, status):
    hub.failures[method] = [status]
    with pytest.raises(CheckpointError, match=str(status)):
        load_weight_values()
    assert hub.methods.count(method) == 1 and not hub.delays


def test_hub_weights_does_not_retry_in_offline_mode(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match="offline mode"):
        load_weight_values()
    assert not hub.methods and not hub.delays


def test_hub_weights_does_not_retry_on_a_full_disk(hub, monkeypatch):
    def raise_disk_full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_disk_full)
    with pytest.raises(CheckpointError, match="No space left"):
        load_weight_values()
    assert not hub.delays


@pytest.mark.parametrize("setting", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_hub_weights_accepts_a_timeout_above_the_limit_of_epoll(hub, monkeypatch, setting):
    monkeypatch.setattr(constants, setting, 1_500_000_000)
    assert load_weight_values() == [0, 1, 2, 3]
    assert hub.methods == ["HEAD", "GET"]


def test_hub_weights_sends_no_request_once_cached(hub):
    assert load_weight_values() == load_weight_values()
    assert hub.methods == ["HEAD", "GET"]
