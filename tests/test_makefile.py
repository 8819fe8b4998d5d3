"""The Makefile's choice of Python and TensorRT, in a copy whose PATH has only stubs and basic utilities."""

import os
import shutil
import subprocess

import pytest

from tests.support.paths import ROOT

UTILITIES = ("make", "cat", "cp", "find", "grep", "head", "mkdir", "rm", "sed", "sort", "tail", "touch")
CPU_EXPORTS = [
    ".venv/bin/tallyrt export geco-tiny --out bundles/geco --sample bundles",
    ".venv/bin/tallyrt export gaunet-resnet50 --out bundles/gaunet --sample bundles",
]
PYTHON_STUB = """
case $1 in
    -m) mkdir -p "$3/bin" && cp "$0" "$3/bin/python" &&
        for name in pip tallyrt pytest; do cp "$STUB" "$3/bin/$name"; done ;;
    -c) case $2 in
            *sys.executable*) case $2 in *"'{version}'"*) echo "$0" ;; *) exit 1 ;; esac ;;
            *) echo {version} ;;
        esac ;;
esac
"""
# The stub for pip, tallyrt and pytest.
COMMAND_STUB = """
echo "$0 $*" >> commands.log
case $* in *"${FAILING_ARGUMENT-no argument}"*) printf 'Traceback\\nURLError\\n' >&2; exit 1 ;; esac
[ "$3" != --out ] || mkdir -p "$4"
"""


class Checkout:
    """The build files, on an x86-64 machine with no Python and no NVIDIA driver."""

    def __init__(self, directory):
        self.root, self.bin_directory = directory / "checkout", directory / "bin"
        shutil.copytree(ROOT / "scripts", self.root / "scripts")
        for name in ("Makefile", ".python-version", "pyproject.toml", "constraints.txt"):
            shutil.copy2(ROOT / name, self.root)
        self.bin_directory.mkdir()
        for name in UTILITIES:
            (self.bin_directory / name).symlink_to(shutil.which(name))
        self.environment = {"PATH": str(self.bin_directory), "STUB": str(self.add_program("stub", COMMAND_STUB))}
        self.set_platform("x86_64")

    def add_program(self, name, script):
        path = self.bin_directory / name
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return path

    def add_python(self, version, name=None):
        return self.add_program(name or f"python{version}", PYTHON_STUB.format(version=version))

    def add_shim(self, name, version, condition):
        """Add a program that, like a pyenv shim, runs an interpreter only if the shell `condition` holds."""
        self.add_program(name, f'{condition} || exit 127\nexec {self.add_python(version, "interpreter")} "$@"')

    def add_driver(self, cuda_version="13.0", capabilities="8.6"):
        header = f"| NVIDIA-SMI 580.95   Driver Version: 580.95   CUDA Version: {cuda_version}  |"
        self.add_program("nvidia-smi", f"if [ $# = 0 ]; then echo '{header}'; else printf '%s\\n' {capabilities}; fi")

    def set_platform(self, machine, kernel="6.8.0-generic"):
        self.add_program("uname", f'if [ "$1" = -m ]; then echo {machine}; else echo {kernel}; fi')

    def run_make(self, *arguments, **variables):
        """Run make, and add the stubs' `commands` and the `messages` on stderr that are not make's own."""
        (log := self.root / "commands.log").write_text("")
        environment = self.environment | variables
        result = subprocess.run(["make", *arguments], cwd=self.root, env=environment, capture_output=True, text=True)
        result.commands = log.read_text().splitlines()
        result.messages = [line for line in result.stderr.splitlines() if not line.startswith("make: ***")]
        return result

    def get_venv_version(self):
        return subprocess.check_output([self.root / ".venv/bin/python", "-c", ""], text=True).strip()


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


@pytest.fixture
def gpu_checkout(checkout):
    checkout.add_python("3.14")
    checkout.add_driver()
    return checkout


def get_tensorrt_installs(result):
    return [command for command in result.commands if "tensorrt" in command]


def assert_cpu_export(result, expected_message):
    assert result.returncode == 0 and result.commands[-2:] == CPU_EXPORTS
    assert len(result.messages) == 1 and expected_message in result.messages[0]


def assert_error(result, expected_message):
    assert result.returncode != 0 and not result.commands
    assert len(result.messages) == 1 and expected_message in result.messages[0]


@pytest.mark.parametrize(
    ("installed", "expected"),
    [("3.12 3.13 3.14", "3.14"), ("3.12 3.13", "3.13"), ("3.11 3.12", "3.12"), ("3.11", "3.15")],
)
def test_make_prefers_a_python_with_tensorrt_wheels(checkout, installed, expected):
    checkout.add_python("3.15", "python3")
    for version in installed.split():
        checkout.add_python(version)
    assert checkout.run_make("export").returncode == 0
    assert checkout.get_venv_version() == expected


def test_make_skips_a_failing_shim_and_selects_a_pyenv_version(checkout):
    checkout.add_program("python3.14", "echo 'pyenv: python3.14: command not found' >&2; exit 127")
    checkout.add_shim("python3.13", "3.13", '[ "$PYENV_VERSION" = 3.13 ]')
    assert not checkout.run_make("test").messages
    assert checkout.get_venv_version() == "3.13"


def test_make_uses_a_shim_that_the_python_version_file_breaks(checkout):
    checkout.add_shim("python3", "3.12", "[ ! -e .python-version ]")
    assert checkout.run_make("create-venv").returncode == 0
    assert checkout.get_venv_version() == "3.12"


def test_make_uses_an_explicit_python(gpu_checkout):
    gpu_checkout.add_python("3.12")
    assert gpu_checkout.run_make("test", "PYTHON=python3.12").returncode == 0
    assert gpu_checkout.run_make("test").returncode == 0
    assert gpu_checkout.get_venv_version() == "3.12"
    assert_error(gpu_checkout.run_make("test", "PYTHON=python3.14"), "is 3.14, and .venv has 3.12: remove .venv")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ([], "needs Python 3.12 or newer, and PATH has none"),
        (["PYTHON=python3"], "needs Python 3.12 or newer, and PYTHON=python3 is 3.9"),
        (["PYTHON=absent"], "PYTHON=absent does not run"),
    ],
)
def test_make_rejects_an_unsupported_python(checkout, arguments, expected_message):
    checkout.add_python("3.9", "python3")
    assert_error(checkout.run_make("export", *arguments), expected_message)
    assert not (checkout.root / ".venv").exists()


def test_make_rejects_an_outdated_or_broken_venv(gpu_checkout):
    venv = gpu_checkout.root / ".venv"
    subprocess.run([gpu_checkout.add_python("3.11"), "-m", "venv", venv], env=gpu_checkout.environment, check=True)
    assert_error(gpu_checkout.run_make("export"), "needs Python 3.12 or newer, and .venv has 3.11: remove .venv")
    (venv / "bin/python").unlink()
    assert_error(gpu_checkout.run_make("export"), ".venv has no working Python and pip: remove .venv")


def test_export_builds_cpu_bundles_on_python_3_15(checkout):
    checkout.add_python("3.15", "python3")
    checkout.add_driver()
    result = checkout.run_make("export")
    assert_cpu_export(result, "TensorRT needs Python 3.14, and .venv has 3.15")
    assert not get_tensorrt_installs(result)


@pytest.mark.parametrize("target", ["test", "lint", "bench"])
def test_make_rejects_python_3_15_for_targets_that_need_onnxruntime(checkout, target):
    checkout.add_python("3.15", "python3")
    assert_error(checkout.run_make(target), "needs Python 3.14, and .venv has 3.15")


@pytest.mark.parametrize(
    ("configure", "expected_message"),
    [
        (lambda checkout: (checkout.bin_directory / "nvidia-smi").unlink(), "needs an NVIDIA driver"),
        (lambda checkout: checkout.add_program("nvidia-smi", "echo NVIDIA-SMI has failed; exit 9"), "does not answer"),
        (lambda checkout: checkout.add_driver("11.8"), "CUDA 12 or later, and nvidia-smi reports CUDA 11:"),
        (lambda checkout: checkout.add_driver("N/A"), "reports no CUDA version"),
        (lambda checkout: checkout.add_driver(capabilities="6.1 7.0"), "7.5 (Turing) or later, and this GPU has 7.0"),
        (lambda checkout: checkout.set_platform("aarch64", "6.8.12-tegra"), "JetPack's TensorRT"),
        (lambda checkout: (checkout.set_platform("aarch64"), checkout.add_driver("12.8")), "on ARM needs a driver"),
        (lambda checkout: checkout.environment.update(CUDA=""), "CUDA='' selects no TensorRT"),
    ],
)
def test_export_skips_tensorrt_with_one_line(gpu_checkout, configure, expected_message):
    configure(gpu_checkout)
    result = gpu_checkout.run_make("export")
    assert_cpu_export(result, expected_message)
    assert not get_tensorrt_installs(result)


@pytest.mark.parametrize(
    ("machine", "cuda_version", "capabilities"),
    [("x86_64", "13.0", "7.5"), ("x86_64", "14.1", "12.0 6.1"), ("aarch64", "13.2", "9.0"), ("x86_64", "13.0", "N/A")],
)
def test_export_installs_tensorrt_for_cuda_13(gpu_checkout, machine, cuda_version, capabilities):
    gpu_checkout.set_platform(machine)
    gpu_checkout.add_driver(cuda_version, capabilities)
    result = gpu_checkout.run_make("export")
    install = ".venv/bin/pip install --constraint constraints.txt --editable .[export,tensorrt-cu13]"
    assert result.commands[1:] == [install, *CPU_EXPORTS]
    assert "gigabytes" in result.stdout and not result.messages


def test_export_reinstalls_only_after_the_requirements_change(gpu_checkout):
    gpu_checkout.run_make("export")
    assert gpu_checkout.run_make("export").commands == CPU_EXPORTS
    for stamp in (".venv/.export", ".venv/.tensorrt"):
        os.utime(gpu_checkout.root / stamp, (1, 1))
    assert len(gpu_checkout.run_make("export").commands) == 2 + len(CPU_EXPORTS)


@pytest.mark.parametrize(("cuda_version", "arguments"), [("12.8", []), ("13.0", ["CUDA=12"])])
def test_export_builds_cuda_12_engines_in_an_environment_without_torch(gpu_checkout, cuda_version, arguments):
    gpu_checkout.add_driver(cuda_version)
    result = gpu_checkout.run_make("export", *arguments)
    assert result.commands[1:] == [
        ".venv/cuda12/bin/pip install --constraint constraints.txt --editable .[tensorrt-cu12]",
        *CPU_EXPORTS,
        ".venv/cuda12/bin/tallyrt doctor --model bundles/geco",
        ".venv/cuda12/bin/tallyrt doctor --model bundles/gaunet",
    ]
    assert result.stdout.endswith("count on the GPU with .venv/cuda12/bin/tallyrt\n")
    gpu_checkout.add_driver("13.0")
    assert gpu_checkout.run_make("export").commands[-2:] == CPU_EXPORTS


@pytest.mark.parametrize("cuda_version", ["12.8", "13.0"])
def test_export_continues_after_a_failed_tensorrt_download_and_retries(gpu_checkout, cuda_version):
    gpu_checkout.add_driver(cuda_version)
    assert_cpu_export(gpu_checkout.run_make("export", FAILING_ARGUMENT="tensorrt"), "TensorRT could not be installed")
    assert "URLError" in (gpu_checkout.root / ".venv/tensorrt-install.log").read_text()
    retry = gpu_checkout.run_make("export")
    assert len(get_tensorrt_installs(retry)) == 1 and not retry.messages
