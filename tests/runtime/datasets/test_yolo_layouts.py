"""YOLO data sets as Ultralytics, Roboflow, CVAT and Label Studio write them."""

import json

import numpy as np
import pytest

from tallyrt.datasets import read_dataset
from tallyrt.errors import DataError
from tests.support.label_writers import read_counts, write_blank_image, write_text

BOX_ROW = "0 0.5 0.5 0.25 0.25"
EXPECTED_BOX = [24, 18, 40, 30]
NAMES = "\nnames: {0: coin}"
IMAGE_LISTS = {"train.txt": "./images/a.png\n", "val.txt": "\ufeff.\\images\\b.png\r\n\r\n"}


def write_dataset(root, image_paths, text_files, rows=BOX_ROW):
    """Write `text_files` by name, and each of `image_paths` with a label file of `rows`."""
    for image_path in image_paths:
        write_blank_image(root / image_path)
        write_text((root / image_path.replace("images/", "labels/")).with_suffix(".txt"), rows)
    for name, text in text_files.items():
        write_text(root / name, text)


@pytest.mark.parametrize(
    ("train_directory", "val_directory", "text_files"),
    [
        ("images", "images", {"data.yaml": "train: train.txt\nval: val.txt\ntest:" + NAMES, **IMAGE_LISTS}),
        ("images", "images", {"data.yaml": "path: .\nTrain: train.txt\nValidation: val.txt" + NAMES, **IMAGE_LISTS}),
        ("images", "images", {"classes.txt": "coin", **IMAGE_LISTS}),
        ("data/x/images", "data/y/images", {"coins.yaml": "path: data\ntrain: x/images\nval: [y/images]" + NAMES}),
        ("images/val", "images/train", {"data.yaml": "path: ../gone\ntrain: images/val\nval: images/train" + NAMES}),
        ("train/images", "valid/images", {"data.yaml": "train: ../train/images\nval: ../valid/images" + NAMES}),
        ("images/x", "images/y", {"data.yaml": "train: /other/set/images/x\nval: C:\\set\\images\\y" + NAMES}),
        ("../x/images", "../y/images", {"data.yaml": "path: ..\ntrain: x/images\nvalidation: y/images" + NAMES}),
        ("train", "valid", {"train/_darknet.labels": "coin", "valid/_darknet.labels": "coin", "README.txt": "Coins"}),
        (
            "obj_Train_data",
            "obj_Validation_data/site 1",
            {
                "obj.data": "classes = 1\nTrain = data/t.txt\nValidation = data/v.txt\nnames = data/obj.names\n",
                "obj.names": "coin\n",
                "t.txt": "data/obj_Train_data/a.PNG\n",
                "v.txt": "data/obj_Validation_data/site 1/b.png\n",
            },
        ),
    ],
)
def test_yolo_reader_keeps_each_image_in_its_split(train_directory, val_directory, text_files, tmp_path, caplog):
    root = tmp_path / "set"
    root.mkdir()
    write_dataset(root, [f"{train_directory}/a.png", f"{val_directory}/b.png"], text_files)
    assert read_counts(root, "train") == [("a.png", "coin", 1)]
    assert read_counts(root, "val") == [("b.png", "coin", 1)]
    assert caplog.messages == []


def test_yolo_reader_joins_entries_and_accepts_a_configuration_file(tmp_path):
    configs = {"x.yaml": "train: [images/p, images/q, images/p/a.png]\nnc: 1", "y.yaml": "train: images/q\nnc: 1"}
    write_dataset(tmp_path, ["images/p/a.png", "images/q/a.png", "images/r/a.png"], configs)
    assert [sample.path.parent.name for sample in read_dataset(tmp_path / "x.yaml", "train")] == ["p", "q"]
    with pytest.raises(DataError, match=r"name one of x\.yaml, y\.yaml"):
        read_dataset(tmp_path, "train")


@pytest.mark.parametrize("entry", ["../valid/images", "holdout/images", "images/val", "val.txt", "other.txt"])
def test_yolo_reader_rejects_missing_paths(entry, tmp_path):
    text_files = {"data.yaml": f"train: images\nval: {entry}{NAMES}", "other.txt": "val/images/a.png"}
    write_dataset(tmp_path, ["images/a.png"], text_files)
    assert read_counts(tmp_path, "all") == [("a.png", "coin", 1)]
    with pytest.raises(DataError, match="is not in"):
        read_dataset(tmp_path, "val")


def test_yolo_reader_skips_listed_label_without_image(tmp_path, caplog):
    write_dataset(tmp_path, ["images/a.png"], {"train.txt": "images/a.png\nimages/b.png", "labels/b.txt": BOX_ROW})
    assert read_counts(tmp_path, "train") == [("a.png", "0", 1)]
    assert caplog.messages == [f"skipped {tmp_path / 'labels/b.txt'}: its image is missing"]
    (tmp_path / "labels/a.txt").unlink()
    with pytest.raises(DataError, match=r"no image in .* has a label file"):
        read_dataset(tmp_path, "train")


@pytest.mark.parametrize(
    ("config", "row"),
    [
        ("kpt_shape: [1, 2]", BOX_ROW + " 0.9 0.1"),
        ("kpt_shape: [2, 3]\npath: .", BOX_ROW + " 0.5 0.5 1 0 0 0 17"),
        ("", BOX_ROW + " 0.5 0.5 2 0.0 0.0 0"),
        ("path: .", BOX_ROW + " 17"),
        ("", "0 0.5 0.375 0.625 0.5 0.5 0.625 0.375 0.5"),
        ("", "0 0.375 0.375 0.625 0.375 0.5 0.625"),
    ],
)
def test_yolo_reader_reads_pose_track_oriented_and_polygon_rows(config, row, tmp_path):
    write_dataset(tmp_path, ["images/a.png"], {"data.yaml": config + NAMES}, row)
    assert read_dataset(tmp_path, "all")[0].boxes.tolist() == [EXPECTED_BOX]


def test_yolo_reader_requires_declared_keypoint_count(tmp_path):
    write_dataset(tmp_path, ["images/a.png"], {"data.yaml": "kpt_shape: [2, 3]" + NAMES}, BOX_ROW + " 0.1 0.1")
    with pytest.raises(DataError, match="kpt_shape requires 10 values"):
        read_dataset(tmp_path, "all")


@pytest.mark.parametrize("extra_count", [2, 4, 6, 10])
def test_yolo_reader_distinguishes_polygons_from_boxes_with_extra_columns(extra_count, tmp_path):
    random = np.random.default_rng(extra_count)
    centers = random.uniform(0.1, 0.9, (20, 2))
    polygons = centers[:, None] + random.uniform(-0.08, 0.08, (20, 2 + extra_count // 2, 2))
    boxes = np.hstack([centers, random.uniform(0.02, 0.2, (20, 2)), random.uniform(0, 1, (20, extra_count))])

    def read_rows(rows):
        write_dataset(tmp_path, ["images/a.png"], {}, "\n".join(f"0 {' '.join(map(str, row.ravel()))}" for row in rows))
        return read_dataset(tmp_path, "all")[0].boxes

    np.testing.assert_allclose(read_rows(polygons), np.hstack([polygons.min(1), polygons.max(1)]) * [64, 48, 64, 48])
    with pytest.raises(DataError, match=f"a box with {extra_count} extra columns"):
        read_rows(boxes)
    write_text(tmp_path / "data.yaml", "task: segment" + NAMES)
    assert len(read_rows(boxes)) == 20


def test_yolo_reader_uses_label_studio_category_ids(tmp_path):
    notes = {"categories": [{"id": 3, "name": "medal"}, {"id": 0, "name": "coin"}]}
    write_dataset(tmp_path, ["images/a.png"], {"classes.txt": "medal\ncoin\n", "notes.json": json.dumps(notes)})
    assert read_counts(tmp_path, "all") == [("a.png", "coin", 1)]
