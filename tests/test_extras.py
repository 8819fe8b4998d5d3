"""The requirements of the extras in pyproject.toml."""

import tomllib
from collections import defaultdict

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tests.support.paths import ROOT

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
NVRTC_PACKAGES = {12: "nvidia-cuda-nvrtc-cu12", 13: "nvidia-cuda-nvrtc"}


def collect_specifiers(extra):
    """Map each package that `extra` requires, directly or through another extra, to its version specifier."""
    specifiers, pending = defaultdict(SpecifierSet), list(EXTRAS[extra])
    while pending:
        requirement = Requirement(pending.pop())
        if requirement.name == "tallyrt":
            pending += [line for name in requirement.extras for line in EXTRAS[name]]
        else:
            specifiers[requirement.name] &= requirement.specifier
    return dict(specifiers)


@pytest.mark.parametrize(
    ("extra", "cuda_major"),
    [("cuda", 13), ("tensorrt-cu13", 13), ("onnxruntime-gpu", 13), ("cuda-cu12", 12), ("tensorrt-cu12", 12)],
)
def test_gpu_extra_requires_bindings_and_nvrtc_of_one_cuda_version(extra, cuda_major):
    specifiers = collect_specifiers(extra)
    assert specifiers.keys() & NVRTC_PACKAGES.values() == {NVRTC_PACKAGES[cuda_major]}
    for package in ("cuda-bindings", NVRTC_PACKAGES[cuda_major]):
        assert [major for major in range(11, 15) if f"{major}.9" in specifiers[package]] == [cuda_major]
    assert "torch" not in specifiers


@pytest.mark.parametrize("extra", ["tensorrt-cu12", "tensorrt-cu13"])
def test_tensorrt_extra_accepts_10_13_to_11(extra):
    versions = ["10.12", "10.13", "11.4", "12.0"]
    assert list(collect_specifiers(extra)[extra].filter(versions)) == ["10.13", "11.4"]
