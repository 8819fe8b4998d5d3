"""Compiling the kernels with NVRTC from its wheel, and launching them on the fake driver."""

import ctypes
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tallyrt.errors import BackendError
from tallyrt.gpu import kernel_module, nvrtc
from tallyrt.gpu.driver import get_current_device
from tallyrt.gpu.kernels import FP16, FP32, NHWC8, Gaussian, Nms

ARCHITECTURES = (75, 80, 86, 87, 89, 90, 100, 120)
FAKE_KERNELS = nvrtc.CompiledKernels(b"cubin", {name: name for name in nvrtc.KERNEL_NAMES})


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_nvrtc_compiles_every_kernel_from_turing_to_blackwell_without_a_toolkit(tmp_path, monkeypatch):
    for name in ("PATH", "CUDA_HOME", "CUDA_PATH"):
        monkeypatch.setenv(name, str(tmp_path))
    strict = [f"--ptxas-options=--{name}" for name in ("warning-as-error", "warn-on-spills")]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda architecture: nvrtc.compile_kernels(architecture, *strict), ARCHITECTURES))
    assert len({result.cubin for result in results}) == len(ARCHITECTURES)
    for result in results:
        assert result.cubin.startswith(b"\x7fELF") and len(set(result.symbols.values())) == 11
        assert all(f".text.{symbol}\0".encode() in result.cubin for symbol in result.symbols.values())


def test_compiled_kernels_are_cached_by_architecture_and_source(cache_directory, monkeypatch):
    compiled = []
    monkeypatch.setattr(nvrtc, "compile_kernels", lambda architecture: compiled.append(architecture) or FAKE_KERNELS)
    assert [nvrtc.get_compiled_kernels(architecture) for architecture in (90, 90, 87)] == [FAKE_KERNELS] * 3
    next(cache_directory.rglob("sm90-*.cubin")).write_bytes(b"damaged")
    assert nvrtc.get_compiled_kernels(90) == FAKE_KERNELS
    monkeypatch.setattr(nvrtc, "read_kernel_headers", lambda: {"sizes.h": b"changed"})
    nvrtc.get_compiled_kernels(90)
    assert compiled == [90, 87, 90, 90]


def test_compiled_kernels_need_no_writable_cache(cache_directory, monkeypatch):
    cache_directory.write_text("a file where the directory should be")
    monkeypatch.setattr(nvrtc, "compile_kernels", lambda architecture: FAKE_KERNELS)
    assert nvrtc.get_compiled_kernels(90) == FAKE_KERNELS


def test_compile_kernels_names_an_unsupported_architecture_and_the_first_error(monkeypatch):
    with pytest.raises(BackendError, match=r"^NVRTC \d+\.\d+ does not support this GPU's sm_999: it compiles for sm_"):
        nvrtc.compile_kernels(999)
    headers = {
        "gaussian_readings.cuh": b"__device__ int a = first_error;",
        "local_max_nms.cuh": b"__device__ int b = second_error;",
    }
    monkeypatch.setattr(nvrtc, "read_kernel_headers", lambda: headers)
    with pytest.raises(BackendError, match=r"^NVRTC cannot compile the kernels: .*first_error.*$"):
        nvrtc.compile_kernels(90)


def test_get_compiled_kernels_reports_missing_nvrtc_in_one_line():
    program = """
import cuda.pathfinder as pathfinder

def raise_not_found(name):
    raise pathfinder.DynamicLibNotFoundError(f"Failure finding {name}:\\n  No such file")

pathfinder.load_nvidia_dynamic_lib = raise_not_found
from tallyrt.errors import BackendError
from tallyrt.gpu.nvrtc import get_compiled_kernels
try:
    get_compiled_kernels(90)
except BackendError as error:
    print(error)
"""
    (line,) = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert line.startswith("NVRTC is missing: install nvidia-cuda-nvrtc")


def test_kernel_module_launches_the_instance_for_the_problem(gpu, monkeypatch):
    monkeypatch.setattr(kernel_module, "get_compiled_kernels", lambda architecture: FAKE_KERNELS)
    kernels = kernel_module.KernelModule(get_current_device())
    layer, peaks = Gaussian(FP16, NHWC8, 1, 4, 9, 9, 4, 5, (3, 3), (0, 0, 0, 0), (1, 1)), Nms(FP32, FP16, 1, 9, 9, 4)
    kernels.gaussian_readings(layer, 1, 2, 3, 4, stream=7)
    kernels.local_max_nms(peaks, 1, 2, 3, 4, 5, 6, stream=7)
    assert [(name, *values) for name, *_, (values, _), _ in gpu.launches] == [
        ("tallyrt::gaussian_readings<tallyrt::Half, true, 5>", layer, 1, 2, 3, 4),
        ("tallyrt::mark_peaks<float>", peaks, 1, 2, 6),
        ("tallyrt::list_peaks", peaks, 3, 4, 5, 6),
    ]
    for _, *configuration, (_, types), _ in gpu.launches:
        assert configuration == [1024, 1, 1, 256, 1, 1, 0, 7] and set(types[1:]) == {ctypes.c_void_p}
    layer.kernels = 257
    with pytest.raises(BackendError, match="offsets a channel must be 1 to 256, got 257"):
        kernels.gaussian_readings(layer, 1, 2, 3, 4, stream=7)
    assert len(gpu.launches) == 3
