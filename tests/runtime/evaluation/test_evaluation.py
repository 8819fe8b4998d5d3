import json
import shutil

import numpy as np
import pytest
from PIL import Image

from tallyrt.cli import main
from tallyrt.core.result import Result
from tallyrt.datasets import LabeledImage, read_dataset
from tallyrt.evaluation.average_precision import AveragePrecision
from tallyrt.evaluation.contact_sheet import FILE_SIGNATURE, ContactSheet
from tallyrt.evaluation.evaluate import evaluate_counter
from tallyrt.samples import COINS
from tests.support.label_writers import write_blank_image, write_text, write_voc

BOXES = np.array([[x, 0, x + 10, 10] for x in range(0, 3000, 20)], dtype=float)


def compute_ap(*queries):
    precision = AveragePrecision()
    for true_boxes, detected_boxes in queries:
        precision.add_query(true_boxes, detected_boxes, np.linspace(1, 0.5, len(detected_boxes)))
    return precision.compute_metrics()


def test_average_precision_has_no_detection_limit_and_separates_queries():
    assert len(BOXES) > 100 and compute_ap((BOXES, BOXES)) == pytest.approx({"ap": 1, "ap50": 1})
    assert compute_ap((BOXES[:2], BOXES[:2] - [0, 0, 2.8, 0])) == pytest.approx({"ap": 0.5, "ap50": 1})  # IoU 0.72
    assert compute_ap((BOXES[:1], BOXES[1:2]), (BOXES[1:2], BOXES[:1]))["ap50"] == 0
    assert compute_ap((BOXES, BOXES[:0]))["ap"] == 0 and compute_ap((BOXES[:0], BOXES)) == {}


def test_contact_sheet_keeps_largest_errors():
    sheet, empty_result = ContactSheet(), Result(BOXES[:0], np.empty(0), None, (1, 1), {})
    for true_count in np.random.default_rng(0).permutation(30):
        sheet.add_result(LabeledImage(COINS.path, np.zeros((true_count, 2))), empty_result, None)
    assert [len(entry.sample.points) for entry in sheet.entries] == list(range(29, 17, -1))


def test_eval_command_reports_ap_and_preserves_unrelated_images(bundle, counter, coins, tmp_path, capsys, monkeypatch):
    """The boxes are model-labeled: they are the bundle's detections from other exemplars."""
    detected_boxes = counter.count(coins, COINS.exemplars).xyxy.tolist()
    other_class = [("épi", (5, 5, 20, 20))]
    label_file = write_voc(
        tmp_path / "set", {"a.png": [("no", box) for box in detected_boxes] + other_class, "b.png": other_class}
    )
    write_text(label_file, label_file.read_text("utf-8").replace("size>", "unused>"))  # the coins have another size
    shutil.copyfile(COINS.path, tmp_path / "set/JPEGImages/a.png")
    unrelated_image = write_blank_image(tmp_path / "report.png").read_bytes()
    write_text(tmp_path / "report-sheet.png", FILE_SIGNATURE.decode())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tallyrt.load", lambda *_, **__: counter)
    assert main(f"eval --model {bundle.name} --data set --split all --classes no --out report.json".split()) == 0
    report, stdout = json.loads((tmp_path / "report.json").read_text()), capsys.readouterr().out
    assert report["mae"] <= 1 and report["ap50"] > 0.9
    assert (report["left_out"], report["classes"]) == (["b.png"], ["no"])
    assert f"AP50 {100 * report['ap50']:.2f}" in stdout and "1 left out" in stdout
    assert (tmp_path / "report.png").read_bytes() == unrelated_image
    with Image.open(tmp_path / "report-sheet.png") as sheet:
        assert sheet.width > 500 and FILE_SIGNATURE in (tmp_path / "report-sheet.png").read_bytes()[:100]


def test_evaluate_counter_merges_classes_for_gaunet(crowd_counter, tmp_path):
    write_voc(tmp_path, {"a.png": [("no", (5, 5, 20, 20)), ("épi", (25, 5, 40, 20))], "b.png": []})
    report = evaluate_counter(crowd_counter, read_dataset(tmp_path, "all"))
    assert {row["image"]: row["truth"] for row in report["images"]} == {"a.png": 2, "b.png": 0}
    assert "ap" not in report and report["left_out"] == []
