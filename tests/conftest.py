import gc
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

import tallyrt
from tallyrt.core.boxes import get_box_centers
from tallyrt.gpu.kernels import Kernels
from tallyrt.samples import COINS
from tallyrt.verification import geco as geco_verification
from tallyrt_export.export import export_bundle
from tallyrt_training.checkpoints.checkpoint import Checkpoint
from tallyrt_training.checkpoints.hub import clamp_hub_timeouts
from tallyrt_training.checkpoints.resolve import open_checkpoint
from tallyrt_training.checkpoints.upstream import convert_upstream_state
from tallyrt_training.geco.config import PRESETS
from tallyrt_training.geco.model import GeCo
from tests.support import fake_gpu, seeded
from tests.support.cpu_kernels import build_cpu_kernels
from tests.support.fsc147_writer import write_fsc147
from tests.support.paths import require_shared_directory

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
clamp_hub_timeouts()  # some tests download through transformers


@pytest.fixture(scope="session")
def reference():
    return require_shared_directory("reference/geco", "the outputs of the GeCo authors' code")


@pytest.fixture(scope="session")
def fsc147():
    return require_shared_directory("data/fsc147", "FSC147")


@pytest.fixture(scope="session")
def shanghaitech():
    return require_shared_directory("data/shanghaitech", "ShanghaiTech part A")


@pytest.fixture(scope="session")
def exported_once(tmp_path_factory):
    """Return a function that exports a bundle once for all test workers. `TALLYRT_TEST_BUNDLES` persists them."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    root = Path(os.environ.get("TALLYRT_TEST_BUNDLES", root))

    def get_or_export_bundle(name, checkpoint, precision="auto"):
        with FileLock(root / f"{name}.lock"):
            return root / name if (root / name).exists() else export_bundle(checkpoint, root / name, precision).path

    return get_or_export_bundle


@pytest.fixture(scope="session")
def crowd_bundle(exported_once):
    """The shipped GauNet, as `make export` builds it."""
    return exported_once("gaunet", open_checkpoint("gaunet-resnet50"))


@pytest.fixture(scope="session")
def crowd_counter(crowd_bundle):
    return tallyrt.load(crowd_bundle)


@pytest.fixture(scope="session")
def bundle(exported_once):
    """The default bundle, as `make export` builds it."""
    return exported_once("geco", open_checkpoint("geco-tiny"))


@pytest.fixture(scope="session")
def counter(bundle):
    return tallyrt.load(bundle, precision="fp32")


@pytest.fixture(scope="session")
def coins(counter):
    """The coins image, encoded by `counter`."""
    return counter.encode(COINS.path)


@pytest.fixture(scope="session")
def coin_prompt(counter, coins):
    return counter.prompt(coins, COINS.exemplars)


@pytest.fixture(scope="session")
def release_checkpoint(reference):
    """The paper's head with the reference's seeded weights, few-shot and zero-shot, on a small random SAM."""
    config = replace(PRESETS["geco-b"], vit=seeded.SMALL_VIT)
    state = seeded.generate_upstream_head(reference, "few_shot") | seeded.generate_upstream_head(reference, "zero_shot")
    name = "backbone.compress_vit_feat.0.weight"
    state[name] = state[name][: config.vit.width]
    torch.manual_seed(0)
    frozen = seeded.randomize_position_tables(GeCo(config)).state_dict()
    return Checkpoint(config, frozen | convert_upstream_state(state, "seeded", config).tensors)


@pytest.fixture(scope="session")
def release_bundle(release_checkpoint, exported_once):
    """The export verifies one sample. The other needs the 1536-pixel input, which the reference tests cover."""
    with patch.dict(geco_verification.SAMPLES, {COINS.path.name: COINS}, clear=True):
        return exported_once("release", release_checkpoint, "fp32")


@pytest.fixture
def gpu(monkeypatch):
    """A fake CUDA driver. Its finalizers can outlive the test, so it is never installed over a real driver."""
    if fake_gpu.has_driver():
        pytest.skip("the fake driver cannot be installed on a machine with a real one")
    driver = fake_gpu.FakeDriver()
    driver.install(monkeypatch)
    yield driver
    gc.collect()  # run finalizers while the fake is still installed


@pytest.fixture(scope="session")
def cpu_kernels(tmp_path_factory):
    """The kernels' C interface, compiled for the CPU."""
    if not shutil.which("g++"):
        pytest.skip("g++ is not installed")
    return Kernels(build_cpu_kernels(tmp_path_factory.mktemp("cpu") / "kernels.so", ["-fPIC", "-shared"]))


@pytest.fixture
def cli(tmp_path):
    """Return a function that runs the command in a subprocess, in an empty directory."""

    def run_cli(*arguments):
        command = [sys.executable, "-m", "tallyrt", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=False)

    return run_cli


@pytest.fixture
def dataset(counter, coins, tmp_path):
    """A data set whose points are model-labeled: the centers of the default bundle's boxes."""
    return write_fsc147(tmp_path / "data", get_box_centers(counter.count(coins, COINS.exemplars).xyxy))
