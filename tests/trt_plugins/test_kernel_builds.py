"""Compiling the kernels with nvcc and CMake, which needs no GPU."""

import pytest

from tallyrt.errors import BackendError
from tallyrt.gpu.kernels import FP32, Kernels, Nms
from tallyrt_export.gpu_check import toolkit
from tests.support.cpu_kernels import (
    KERNEL_SOURCE,
    run_command,
)

needs_toolkit = pytest.mark.skipif(not toolkit.can_build_libraries(), reason="nvcc or CMake is not installed")


@needs_toolkit
def test_nvcc_compiles_the_kernels_from_turing_to_blackwell_without_warnings(tmp_path):
    """Our sources never ask for the architecture, so they become PTX once, and only ptxas runs for each."""
    assert not any("__CUDA_ARCH__" in file.read_text() for file in KERNEL_SOURCE.parent.iterdir())
    strict = ["-Werror=all-warnings", "-Xcompiler=-Wall,-Wextra,-Werror", "-Xptxas=-warn-spills,-warn-lmem-usage"]
    target = ["-arch=compute_75", "-code=sm_75,sm_90,sm_120"]
    nvcc = toolkit.find_toolkit_program("nvcc")
    assert not run_command(nvcc, "-std=c++17", *strict, *target, "-c", KERNEL_SOURCE, "-odir", tmp_path)


@needs_toolkit
def test_cmake_builds_the_c_library_without_tensorrt(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORRT_ROOT", str(tmp_path))
    library = toolkit.build_library("tallyrt_kernels", 90, tmp_path / "kernels")
    assert Kernels(library).nms_workspace(Nms(FP32, FP32, 1, 9, 9, 4)) == 516
    with pytest.raises(BackendError, match="libnvinfer-headers-dev"):
        toolkit.build_library("tallyrt_plugins", 90, tmp_path / "kernels")
    with pytest.raises(BackendError, match="cannot load"):
        Kernels(tmp_path / "absent.so")
