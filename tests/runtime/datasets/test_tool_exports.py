"""The shapes and layouts that CVAT, Label Studio and LabelMe export."""

import json

import numpy as np
import pytest
from PIL import ExifTags, Image

from tallyrt.datasets import read_dataset
from tallyrt.errors import DataError
from tests.support.label_writers import (
    create_label_studio_result,
    read_counts,
    write_blank_image,
    write_coco,
    write_cvat,
    write_label_studio,
    write_labelme,
    write_text,
    write_voc,
)

LABELS = {"a.png": [("no", (20, 20, 44, 28))]}
MASK = {"bbox": [1, 2, 3, 4], "iscrowd": 1, "segmentation": {"size": [48, 64], "counts": [50, 4, 3018]}}


def replace_text(path, old, new):
    """Replace the first occurrence of `old` in a file."""
    write_text(path, path.read_text().replace(old, new, 1))


def write_coco_annotations(label_file, annotations, file_name="a.png"):
    """Write a COCO file of one class and one 64 x 48 image."""
    content = {
        "images": [{"id": 0, "file_name": file_name, "width": 64, "height": 48}],
        "categories": [{"id": 0, "name": "no"}],
        "annotations": [{"image_id": 0, "category_id": 0, **annotation} for annotation in annotations],
    }
    write_text(label_file, json.dumps(content))


def read_boxes(root):
    """Return the rounded boxes of the only sample in `root`."""
    (sample,) = read_dataset(root, "all")
    return sample.boxes.round(3).tolist()


@pytest.mark.parametrize("degrees", [90, *np.random.default_rng(0).uniform(-360, 360, 4).tolist()])
def test_rotated_box_has_the_same_bounds_in_every_format(degrees, tmp_path):
    factor = np.exp(1j * np.radians(degrees))
    corners = 32 + 24j + np.array([-12 - 4j, 12 - 4j, 12 + 4j, -12 + 4j]) * factor
    attribute = f"<attributes><attribute><name>rotation</name><value>{degrees}</value></attribute></attributes>"
    replace_text(write_voc(tmp_path / "voc", LABELS), "</object>", f"{attribute}</object>")
    replace_text(write_cvat(tmp_path / "cvat", LABELS), "<box", f'<box rotation="{degrees}"')
    replace_text(write_coco(tmp_path / "coco", LABELS), "24, 8]", f'24, 8], "attributes": {{"rotation": {degrees}}}')
    label_file = write_label_studio(tmp_path / "label_studio", LABELS)
    tasks = json.loads(label_file.read_text())
    pivot = {"x": corners[0].real / 0.64, "y": corners[0].imag / 0.48}
    tasks[0]["annotations"][0]["result"][0]["value"].update(pivot, rotation=degrees)
    write_text(label_file, json.dumps(tasks))
    expected = [corners.real.min(), corners.imag.min(), corners.real.max(), corners.imag.max()]
    for root in tmp_path.iterdir():
        np.testing.assert_allclose(read_boxes(root), [expected], atol=1e-3, err_msg=root.name)


def test_coco_reader_counts_cvat_masks_but_not_crowd_regions(tmp_path, caplog):
    write_blank_image(tmp_path / "images/default/a.png")
    label_file = tmp_path / "annotations/instances_default.json"
    cvat_mask = {**MASK, "attributes": {"occluded": False, "rotation": 90}}
    write_coco_annotations(label_file, [cvat_mask, cvat_mask, MASK, {"segmentation": [[5, 6, 9, 6, 7, 8]]}])
    assert read_boxes(tmp_path) == [[1, 2, 4, 6], [1, 2, 4, 6], [5, 6, 9, 8]]
    assert caplog.messages == [f"{label_file}: 1 crowd regions are not counted"]
    for annotations in ([MASK], [MASK, MASK, {"bbox": [1, 2, 3, 4]}]):
        write_coco_annotations(label_file, annotations)
        with pytest.raises(DataError, match="masks have iscrowd=1, but may be single objects"):
            read_dataset(tmp_path, "all")


@pytest.mark.parametrize(
    "file_name",
    ["images\\1/a b.png", "../../media/upload/1/0a1b2c3d-a b.png", "/data/local-files/?d=x/a%20b.png"],
)
def test_coco_reader_finds_label_studio_images(file_name, tmp_path):
    write_blank_image(tmp_path / "images/a b.png")
    write_coco_annotations(tmp_path / "result.json", [{"bbox": [1, 2, 3, 4]}], file_name)
    assert read_counts(tmp_path, "all") == [("a b.png", "no", 1)]


def test_coco_reader_accepts_size_before_exif_rotation_only_from_label_studio(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (64, 48)).save(tmp_path / "a.jpg", exif=exif)
    polygon = {"bbox": [32, 24, 32, 24], "segmentation": [[32, 24, 64, 24, 64, 48]]}
    write_coco_annotations(tmp_path / "result.json", [{"bbox": [24, 32, 24, 32], "segmentation": []}, polygon], "a.jpg")
    assert read_boxes(tmp_path) == [[24, 32, 48, 64]] * 2
    for name, message in {"result.json": "the box is outside", "annotations.json": "48 x 64 when upright"}.items():
        write_coco_annotations(tmp_path / name, [{"bbox": [50, 2, 9, 9]}], "a.jpg")
        with pytest.raises(DataError, match=message):
            read_dataset(tmp_path, "all")


def test_voc_reader_accepts_cvat_default_subset_with_subdirectories(tmp_path):
    for directory in ("site 1", "site 2"):
        write_voc(tmp_path, LABELS, f"JPEGImages/{directory}", f"Annotations/{directory}")
    write_text(tmp_path / "ImageSets/Main/default.txt", "site 1/a\nsite 2/a\n")
    write_text(tmp_path / "ImageSets/Main/no_default.txt", "site 1/a  1\n")
    assert read_counts(tmp_path, "all") == read_counts(tmp_path, "train") == [("a.png", "no", 1)] * 2


def test_voc_reader_allows_missing_label_file_only_from_label_studio(tmp_path):
    label_file = write_voc(tmp_path, LABELS, "images")
    write_blank_image(tmp_path / "images/b.png")
    with pytest.raises(DataError, match=r"b\.xml is missing"):
        read_dataset(tmp_path, "all")
    replace_text(label_file, "<size>", "<owner><name>Label Studio</name></owner><size>")
    assert read_counts(tmp_path, "all") == [("a.png", "no", 1), ("b.png", "", 0)]


def test_cvat_reader_bounds_every_shape(tmp_path):
    cuboid = " ".join(
        f'x{corner}{face}="{face}" y{corner}{face}="{3 * face}"'
        for corner in ("tl", "tr", "bl", "br")
        for face in (1, 2)
    )
    shapes = f"""
        <polygon label="no" points="1,2;5,2;3,7" group_id="4"/>
        <mask label="no" rle="0, 4" left="8" top="1" width="2" height="2" group_id="4"/>
        <ellipse label="no" cx="20" cy="20" rx="8" ry="2" rotation="90"/>
        <polyline label="no" points="1,9;4,3"/>
        <cuboid label="no" {cuboid}/>
        <skeleton label="no">
            <points points="1,1"/><points points="3,4"/><points points="60,40" outside="1"/>
        </skeleton>
        <points label="seed" points="1,2;3,4"/>"""
    replace_text(write_cvat(tmp_path, {"a.png": []}), "</image>", f"{shapes}</image>")
    box_sample, point_sample = read_dataset(tmp_path, "all")
    assert box_sample.boxes.round(3).tolist() == [
        [1, 1, 10, 7],
        [18, 12, 22, 28],
        [1, 3, 4, 9],
        [1, 3, 2, 6],
        [1, 1, 3, 4],
    ]
    assert point_sample.points.tolist() == [[1, 2], [3, 4]] and point_sample.boxes is None


def test_cvat_reader_selects_subsets(tmp_path):
    write_blank_image(tmp_path / "images/Validation/b.png")
    label_file = write_cvat(tmp_path, {**LABELS, "b.png": []}, "images/Train")
    replace_text(label_file, 'name="a.png"', 'name="a" subset="Train"')
    replace_text(label_file, 'name="b.png"', 'name="b.png" subset="Validation"')
    assert read_counts(tmp_path, "train") == [("a.png", "no", 1)]
    assert [sample.path for sample in read_dataset(label_file, "val")] == [tmp_path / "images/Validation/b.png"]


@pytest.mark.parametrize("write", [write_cvat, write_label_studio])
def test_read_dataset_selects_among_separately_exported_splits(write, tmp_path):
    write(tmp_path / "train", LABELS)
    write(tmp_path / "valid", {"b.png": []})
    assert (read_counts(tmp_path, "train"), read_counts(tmp_path, "val")) == ([("a.png", "no", 1)], [("b.png", "", 0)])


def test_labelme_reader_bounds_every_shape(tmp_path, caplog):
    shapes = [
        ("no", "polygon", [[1, 2], [5, 2], [3, 7]], 0),
        ("no", None, [[8, 1], [10, 1], [9, 3]], 0),
        ("no", "circle", [[20, 20], [23, 24]], None),
        ("no", "rectangle", [[1, 1], [2, 2]], 1),
        ("no", "oriented_rectangle", [[2, 0], [4, 2], [2, 4], [0, 2]], 1),
        ("seed", "point", [[1, 2]], None),
    ]
    shapes = [dict(zip(("label", "shape_type", "points", "group_id"), shape, strict=True)) for shape in shapes]
    write_text(write_labelme(tmp_path, LABELS), json.dumps({"shapes": shapes, "imagePath": "unlabeled.png"}))
    write_blank_image(tmp_path / "unlabeled.png")
    write_text(tmp_path / "settings.json", "{}")
    box_sample, point_sample = read_dataset(tmp_path, "all")
    assert box_sample.boxes.tolist() == [[1, 1, 10, 7], [15, 15, 25, 25], [1, 1, 2, 2], [0, 0, 4, 4]]
    assert (point_sample.path.name, point_sample.points.tolist(), point_sample.boxes) == ("a.png", [[1, 2]], None)
    assert caplog.messages == [f"{tmp_path}: skipped 1 unlabeled images, such as unlabeled.png"]


@pytest.mark.parametrize("region_id", ["repeated", None, ""])
def test_label_studio_reader_separates_regions_without_unique_ids(tmp_path, region_id):
    regions = [{"x": 0, "y": y, "width": 25, "height": 25, "rectanglelabels": ["no"]} for y in (0, 50)]
    results = [create_label_studio_result(region_id, "rectanglelabels", **region) for region in regions]
    label_file = write_label_studio(tmp_path, LABELS)
    full_task = {"annotations": [{"result": results}], "data": {"image": "a.png"}}
    for task in (full_task, {"image": "a.png", "annotation_id": 1, "label": regions}):
        assert read_boxes(write_text(label_file, json.dumps([task]))) == [[0, 0, 16, 12], [0, 24, 16, 36]]


def test_label_studio_reader_bounds_every_region(tmp_path, caplog):
    rectangle = {"x": 0, "y": 0, "width": 25, "height": 25}
    results = [
        create_label_studio_result("a", "rectangle", **rectangle),
        create_label_studio_result("a", "labels", labels=["no"], **rectangle),
        create_label_studio_result("b", "polygonlabels", polygonlabels=["no"], points=[[50, 50], [100, 50], [75, 75]]),
        create_label_studio_result("c", "ellipselabels", ellipselabels=["no"], x=50, y=50, radiusX=25, radiusY=25),
        create_label_studio_result("d", "keypointlabels", keypointlabels=["seed"], x=50, y=25, width=0.2),
        create_label_studio_result("e", "keypointlabels", keypointlabels=["seed"], x=5, y=5) | {"parentID": "a"},
        create_label_studio_result("f", "choices", choices=["blurred"]),
        {"type": "relation", "from_id": "a", "to_id": "b"},
    ]
    cancelled = {"result": [], "was_cancelled": True}
    tasks = [
        {"annotations": [cancelled, {"result": results}], "data": {"photo": "s3://bucket/a.png"}},
        {"annotations": [cancelled], "predictions": [{"result": results}], "data": {"photo": "b.png"}},
    ]
    label_file = write_text(write_label_studio(tmp_path, LABELS), json.dumps(tasks))
    box_sample, point_sample = read_dataset(tmp_path, "all")
    assert box_sample.boxes.tolist() == [[0, 0, 16, 12], [32, 24, 64, 36], [16, 12, 48, 36]]
    assert point_sample.points.tolist() == [[32, 12]]
    assert caplog.messages == [f"{label_file}: skipped 1 unlabeled images, such as b.png"]

    minimal_task = {"image": "a.png", "label": [{**rectangle, "rectanglelabels": ["no"], "original_width": 64}]}
    assert read_boxes(write_text(label_file, json.dumps([minimal_task]))) == [[0, 0, 16, 12]]
    with pytest.raises(DataError, match=r"a\.png has two sets of labels"):
        read_dataset(write_text(label_file, json.dumps([minimal_task] * 2)), "all")
