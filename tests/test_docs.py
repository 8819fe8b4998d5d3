"""The README and the manual: their Python examples, their links, and the reference's command-line flags."""

import ast
import contextlib
import re
import shutil

import av
import numpy as np
import pytest
from PIL import Image

import tallyrt
from tallyrt.cli import main
from tallyrt.samples import COINS, render_crowd_scene
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = (ROOT / "docs/reference.md").read_text()
GPU_MARKER = "# Requires a GPU.\n"
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
FLAG = re.compile(r"--[a-z][a-z-]*")


def list_code_blocks(page, language):
    return [code for block_language, code in CODE_BLOCK.findall(page.read_text()) if block_language == language]


def list_examples(requires_gpu):
    return [
        pytest.param(code, id=f"{page.stem}-{index}")
        for page in PAGES
        for index, code in enumerate(list_code_blocks(page, "python"))
        if code.startswith(GPU_MARKER) == requires_gpu
    ]


def read_prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def get_help(capsys, *command):
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
    return capsys.readouterr().out


def write_video(path, pixels, frame_count):
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", rate=10, height=pixels.shape[0], width=pixels.shape[1])
        for _ in range(frame_count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.array(pixels), format="rgb24")))
        container.mux(stream.encode())


@pytest.fixture
def example_directory(bundle, crowd_bundle, tmp_path, monkeypatch):
    """Change to a directory that holds the files that the examples name."""
    (tmp_path / "bundles").mkdir()
    (tmp_path / "bundles/geco").symlink_to(bundle)
    (tmp_path / "bundles/gaunet").symlink_to(crowd_bundle)
    for name in ("coins.png", "more-coins.png"):
        shutil.copy(COINS.path, tmp_path / name)
    crowd = render_crowd_scene((320, 256), 30)
    Image.fromarray(crowd).save(tmp_path / "square.jpg")
    write_video(tmp_path / "square.mp4", crowd, frame_count=2)
    [regions] = list_code_blocks(ROOT / "docs/streams.md", "json")
    (tmp_path / "gates.json").write_text(regions)
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("example_directory")
@pytest.mark.parametrize("code", list_examples(requires_gpu=False))
def test_example_runs(code):
    namespace = {}
    exec(code, namespace)
    assert all(value.error is None for value in namespace.values() if isinstance(value, tallyrt.Frame))


@pytest.mark.parametrize("code", list_examples(requires_gpu=True))
def test_gpu_example_compiles_and_its_imports_resolve(code):
    compile(code, "<example>", "exec")
    namespace, nodes = {}, list(ast.walk(ast.parse(code)))
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            exec(ast.unparse(node), namespace)
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in namespace:
            assert hasattr(namespace[node.value.id], node.attr), ast.unparse(node)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_relative_links_and_anchors_resolve(page):
    for link in re.findall(r"\]\((?!https?://)([^)]+)\)", read_prose(page)):
        relative_path, _, anchor = link.partition("#")
        target = page.parent / relative_path if relative_path else page
        assert target.exists(), link
        assert not anchor or anchor in list_anchors(target), link


def test_reference_lists_exactly_the_flags_of_each_command(capsys):
    top_level_help = get_help(capsys)
    commands = re.findall(r"^    (\w+) ", top_level_help, re.MULTILINE)
    rows = dict(re.findall(r"^\| \[?`(\w+)(.*)", REFERENCE.partition("## Commands")[2].split("###")[0], re.MULTILINE))
    assert sorted(rows) == sorted(commands)
    shared_text = REFERENCE.partition("## Commands")[2].partition("|")[0]
    top_level_flags = set(FLAG.findall(top_level_help))
    assert top_level_flags <= set(FLAG.findall(shared_text))
    for command in commands:
        usage = get_help(capsys, command).partition("\n\n")[0]
        documented_text = rows[command] + (shared_text if f"`{command}`" in shared_text else "")
        assert set(FLAG.findall(documented_text)) - top_level_flags == set(FLAG.findall(usage)), command


def test_reference_names_every_top_level_export():
    assert [name for name in tallyrt.__all__ if not re.search(rf"`(tallyrt\.)?{name}\b", REFERENCE)] == []
