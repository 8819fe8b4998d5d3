"""The verification of a GPU back end against the CPU on its first load, on the fake driver."""

import numpy as np
import pytest

import tallyrt
from tallyrt.errors import MismatchError


def test_load_builds_and_verifies_engines_only_once(fake_tensorrt, uncached_bundle, caplog):
    counter = tallyrt.load(uncached_bundle)
    assert (counter.backend, counter.precision, len(fake_tensorrt.build_configs)) == ("tensorrt", "fp16", 2)
    assert "checking tensorrt in fp16" in caplog.text and "in place of" not in caplog.text
    assert [config.plugins for config in fake_tensorrt.build_configs] == [True, True]
    caplog.clear()
    tallyrt.load(uncached_bundle)
    assert len(fake_tensorrt.build_configs) == 2 and "checking" not in caplog.text


@pytest.mark.parametrize(("factor", "message"), [(1.1, "count on a crowd"), (np.nan, "non-finite")])
def test_verification_rejects_an_incorrect_fp16_engine(fake_tensorrt, uncached_bundle, caplog, factor, message):
    fake_tensorrt.corrupt_outputs = lambda graph, outputs: {
        name: output * factor if "fp16" in graph else output for name, output in outputs.items()
    }
    assert tallyrt.load(uncached_bundle).precision == "fp32" and "using fp32" in caplog.text
    with pytest.raises(MismatchError, match=message):
        tallyrt.load(uncached_bundle, "tensorrt", precision="fp16")


def test_verification_rejects_an_incorrect_cuda_graph(fake_tensorrt, gpu, uncached_bundle, monkeypatch):
    monkeypatch.setattr(gpu, "cuGraphLaunch", lambda *_: None)
    with pytest.raises(MismatchError, match="tensorrt in fp32 differs from the CPU"):
        tallyrt.load(uncached_bundle, "tensorrt", precision="fp32")
