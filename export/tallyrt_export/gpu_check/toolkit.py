"""The CUDA toolkit's programs, and a build of the C++ libraries with them. The runtime needs none of these."""

import os
import shutil
import subprocess
from pathlib import Path

from tallyrt.errors import BackendError
from tallyrt.gpu.kernel_sources import get_plugin_source_directory


def find_toolkit_program(name: str) -> str | None:
    """Return the path of a program of the CUDA toolkit: on PATH, or under $CUDA_HOME or /usr/local/cuda."""
    return shutil.which(name) or shutil.which(name, path=Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin"))


def can_build_libraries() -> bool:
    """Return whether nvcc and CMake are installed."""
    return bool(find_toolkit_program("nvcc") and shutil.which("cmake"))


def build_library(target: str, architecture: int, build_directory: Path) -> Path:
    """Build "tallyrt_kernels" or "tallyrt_plugins" for a GPU architecture such as 90, and return the library's path.

    The plugins need TensorRT's headers. Raises `BackendError` with the end of the log if the build fails.
    """
    options = {
        "CMAKE_CUDA_COMPILER": find_toolkit_program("nvcc"),
        "CMAKE_CUDA_ARCHITECTURES": architecture,
        "TALLYRT_PLUGINS": target == "tallyrt_plugins",
    }
    definitions = [f"-D{name}={value}" for name, value in options.items()]
    for arguments in (
        ["-S", str(get_plugin_source_directory()), "-B", str(build_directory), *definitions],
        ["--build", str(build_directory), "--target", target, "--parallel", "4"],
    ):
        process = subprocess.run(["cmake", *arguments], capture_output=True, text=True, errors="replace")
        if process.returncode:
            raise BackendError(f"cannot build {target}: {(process.stdout + process.stderr)[-2000:]}")
    return build_directory / f"lib{target}.so"
