"""The committed project, installed as a user would install it, outside the checkout."""

import subprocess
import sys

import pytest
from PIL import Image

from tallyrt.samples import COINS, render_crowd_scene
from tests.support.paths import ROOT

pytestmark = pytest.mark.install


def run_command(directory, *command):
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def wheel_url(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("wheel")
    run_command(output_directory, sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT)
    return next(output_directory.glob("*.whl")).as_uri()


def create_environment(directory, version):
    search = subprocess.run([ROOT / "scripts/find_python.sh", version], capture_output=True, text=True)
    if search.returncode:
        pytest.skip(f"needs Python {version} on PATH")
    run_command(directory, search.stdout.strip(), "-m", "venv", "env")
    assert run_command(directory, "env/bin/python", "--version").startswith(f"Python {version}.")


def count_coins(directory, bundle):
    output = run_command(
        directory, "env/bin/tallyrt", "count", COINS.path, "--model", bundle, "--box", "305,16,365,72", "--masks"
    )
    return int(output.split()[-1])


@pytest.mark.parametrize("version", ["3.12", "3.14", "3.15"])
def test_base_wheel_installs_and_counts(version, wheel_url, bundle, crowd_bundle, tmp_path):
    create_environment(tmp_path, version)
    run_command(tmp_path, "env/bin/pip", "install", f"tallyrt @ {wheel_url}")
    assert "torch" not in run_command(tmp_path, "env/bin/pip", "list")
    assert sum(file.lstat().st_size for file in (tmp_path / "env").rglob("*")) < 400e6
    assert count_coins(tmp_path, bundle) == pytest.approx(24, abs=1)
    Image.fromarray(render_crowd_scene()).save(tmp_path / "crowd.png")
    output = run_command(tmp_path, "env/bin/tallyrt", "count", "crowd.png", "--model", crowd_bundle, "--overlay", ".")
    assert float(output.split()[-1]) == pytest.approx(400, rel=0.25)


@pytest.mark.parametrize(("source", "version"), [("git", "3.14"), ("wheel", "3.15")])
def test_export_extra_builds_the_default_bundles(source, version, wheel_url, tmp_path):
    create_environment(tmp_path, version)
    url = f"git+file://localhost{ROOT}" if source == "git" else wheel_url  # older pip versions require a host
    # Without constraints, pip installs the newest torch.
    constraint_arguments = ["--constraint", ROOT / "constraints.txt"] if source == "git" else []
    run_command(tmp_path, "env/bin/pip", "install", *constraint_arguments, f"tallyrt[export] @ {url}")
    run_command(tmp_path, "env/bin/tallyrt", "export", "geco-tiny", "--out", "geco")
    assert count_coins(tmp_path, "geco") == pytest.approx(24, abs=1)
    assert "matches PyTorch" in run_command(tmp_path, "env/bin/tallyrt", "export", "gaunet-resnet50", "--sample", ".")
    assert (tmp_path / "bundles/gaunet/manifest.json").is_file() and (tmp_path / "crowd-overlay.png").is_file()
