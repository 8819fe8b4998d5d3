import csv
import json
import shutil
import subprocess
import sys

import pytest
from PIL import Image
from pycocotools.coco import COCO

from tallyrt.cli import main
from tallyrt.samples import COINS
from tallyrt_export.profiling.profile import format_report
from tallyrt_export.profiling.scenes import render_profile_scene

BOX_ARGUMENTS = [part for box in COINS.exemplars for part in ("--box", ",".join(map(str, box)))]


def test_count_with_saved_prompt_gives_the_same_result_in_a_new_process(cli, bundle, coin_prompt, tmp_path):
    Image.new("RGB", (640, 480), "grey").save(tmp_path / "blank.png")
    common_arguments = ["--model", bundle, "--format", "jsonl"]
    coin_prompt.save(tmp_path / "coins.prompt")  # an earlier prompt may be replaced
    first = cli("count", COINS.path, *common_arguments, *BOX_ARGUMENTS, "--save-prompt", "coins.prompt")
    second = cli("count", COINS.path, "blank.png", *common_arguments, "--prompt", "coins.prompt")
    (original,), (reused, blank) = (
        [json.loads(line) for line in process.stdout.splitlines()] for process in (first, second)
    )
    assert original == reused and original["count"] == pytest.approx(24, abs=1)
    assert (blank["source"], blank["count"]) == ("blank.png", 0)
    assert "counted with openvino" in second.stderr


def test_count_continues_after_an_unreadable_image(cli, bundle, tmp_path):
    for name in ("=1+1.png", "other/=1+1.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(COINS.path, tmp_path / name)
    sources = ["=1+1.png", "absent.png", "other/=1+1.png"]
    process = cli("count", *sources, "--model", bundle, *BOX_ARGUMENTS, "--format", "csv", "--masks", "--overlay", ".")
    assert process.returncode == 1 and "cannot read absent.png" in process.stderr
    assert [row["source"] for row in csv.DictReader(process.stdout.splitlines())] == ["./=1+1.png", "other/=1+1.png"]
    for name in ("=1+1-overlay.png", "=1+1-overlay-2.png"):
        with Image.open(tmp_path / name) as overlay:
            red, green, blue = overlay.getpixel((335, 44))  # the middle of a gray coin
            assert overlay.size == (384, 303) and not red == green == blue


@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_count_coco_output_opens_in_pycocotools(cli, bundle, tmp_path):
    (tmp_path / "out.json").write_text(
        cli("count", COINS.path, "--model", bundle, *BOX_ARGUMENTS, "--masks", "--format", "coco").stdout
    )
    coco = COCO(tmp_path / "out.json")
    assert len(coco.anns) == pytest.approx(24, abs=1)
    assert all(coco.annToMask(entry).sum() == entry["area"] > 500 for entry in coco.anns.values())


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("count notes.txt --model BUNDLE", "cannot read notes.txt: not an image"),
        ("count COINS --model BUNDLE --box 10,10,10,40", "box 10,10,10,40 is empty"),
        ("count COINS --model BUNDLE --box 500,10,540,40", "outside the 384 x 303 image"),
        ("count COINS --model BUNDLE --box 1,2,3", "not four numbers"),
        ("count COINS --model BUNDLE --prompt notes.txt", "notes.txt is not a saved prompt"),
        ("count COINS --model BUNDLE --save-prompt x", "needs at least one --box"),
        ("count COINS --model BUNDLE --box 1,1,40,40 --save-prompt notes.txt", "exists and is not a prompt"),
        ("count COINS --model BUNDLE --box -50,1,10,40", "box -50,1,10,40 lies outside"),
        ("eval --model BUNDLE --data . --split val --out notes.txt", "exists and is not a report"),
        ("export geco-tiny --out .", "cannot be run from inside it"),
        ("count COINS --model BUNDLE --backend cuda", "unknown back end 'cuda'"),
        ("count COINS --model .", "is not a bundle"),
        ("export notes.txt --out new", "notes.txt"),
        ("export geco-h --out new", "no trained geco-h is shipped"),
        ("eval --model BUNDLE --data . --split val", "is in no layout that tallyrt knows: FSC147"),
        ("train geco-tiny --data . --out run --samples-per-step 0", "samples-per-step must be"),
    ],
)
def test_cli_reports_each_user_error_in_one_line(cli, bundle, tmp_path, arguments, expected_message):
    (tmp_path / "notes.txt").write_text("hello")
    process = cli(*({"BUNDLE": bundle, "COINS": COINS.path}.get(argument, argument) for argument in arguments.split()))
    assert process.returncode != 0 and process.stdout == ""
    assert len(process.stderr.splitlines()) == 1 and expected_message in process.stderr


def test_help_does_not_import_numpy():
    code = "import sys; sys.modules['numpy'] = None; from tallyrt.cli import main; main(['--help'])"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode == 0 and "COMMAND" in process.stdout, process.stderr


def test_cli_names_the_missing_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tallyrt_training.checkpoints.resolve", None)
    assert main(["export", "geco-tiny", "--out", "unused"]) == 1
    assert "install tallyrt's `export` extra" in capsys.readouterr().err


def test_eval_writes_per_image_errors_and_its_settings(cli, bundle, dataset, tmp_path):
    (tmp_path / "eval-val.json").write_text("an earlier report")
    process = cli("eval", "--model", bundle, "--data", dataset, "--split", "val", "--precision", "fp32")
    assert "MAE 3.00  RMSE 4.24" in process.stdout
    report = json.loads((tmp_path / "eval-val-2.json").read_text())
    assert [(row["image"], row["error"]) for row in report["images"]] == [("d.png", 6), ("c.png", 0)]
    assert {"weights_hash", "floor", "shots", "backend", "precision", "machine"} <= report["settings"].keys()


def test_cli_redacts_a_url_password_in_a_usage_error(cli):
    process = cli("doctor", "rtsp://admin:secret@127.0.0.1/main")
    assert "rtsp://127.0.0.1/main" in process.stderr and "secret" not in process.stderr


def test_doctor_runs_the_bundle(cli, bundle):
    process = cli("doctor", "--model", bundle)
    assert process.returncode == 0 and "back end onnxruntime: runs it in fp32" in process.stdout


def test_profile_reports_bundle_and_eager_baseline(cli, bundle):
    report = json.loads(
        cli("profile", "--model", bundle, "--image", COINS.path, *BOX_ARGUMENTS, "--runs", 2, "--format", "json").stdout
    )
    for target in (report["bundle"], report["eager"]):
        assert list(target["ms"]) == ["encoder", "prototypes", "decoder", "selection", "refiner", "total"]
        assert target["count"] == pytest.approx(report["objects"], abs=1) and target["peak_memory_mb"] > 100
    assert report["agreement"]["mask_iou"] > 0.9 and report["eager"]["refine"] == "full"
    assert report["machine"]["cpu"] in format_report(report)


def test_profile_scene_has_the_published_boxes():
    _, _, boxes = render_profile_scene()
    sides = boxes[:, 2:] - boxes[:, :2]
    assert (len(boxes), sides.min(), sides.max()) == (100, 20, 120)
