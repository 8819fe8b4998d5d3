import pytest

from tallyrt.verification import gaunet
from tests.support.fake_gpu import FakeTensorRT, link_bundle


@pytest.fixture
def fake_tensorrt(gpu, monkeypatch):
    """A fake `tensorrt` module. A first load verifies it on one small image."""
    monkeypatch.setattr(gaunet, "SAMPLES", {"a crowd": ((96, 64), 10)})
    return FakeTensorRT(gpu, monkeypatch)


@pytest.fixture
def uncached_bundle(crowd_bundle, tmp_path):
    """The GauNet bundle, with an empty engine cache."""
    return link_bundle(crowd_bundle, tmp_path)
