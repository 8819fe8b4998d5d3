"""The box formats and CSV, on generated data sets."""

import json
import logging
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from tallyrt.datasets import merge_classes, read_dataset
from tallyrt.errors import DataError
from tests.support.fsc147_writer import write_fsc147
from tests.support.label_writers import (
    CLASS_NAMES,
    convert_to_xywh,
    read_counts,
    write_coco,
    write_csv_points,
    write_cvat,
    write_label_studio,
    write_labelme,
    write_text,
    write_voc,
    write_yolo,
)
from tests.support.paths import require_shared_directory

LABELS = {
    "a.png": [("no", (4, 6, 20, 18)), ("red cell", (30, 10, 41, 30)), ("no", (8, 24, 24, 42))],
    "b.png": [("red cell", (2, 2, 12, 12))],
    "c.png": [],
}
EXPECTED_COUNTS = [("a.png", "no", 2), ("a.png", "red cell", 1), ("b.png", "red cell", 1), ("c.png", "", 0)]
WRITERS = [write_coco, write_voc, write_yolo, write_csv_points, write_cvat, write_labelme, write_label_studio]


def generate_intervals(length):
    """Return a strategy of [start, end] within `length`, in steps of half a pixel."""
    return st.lists(st.integers(0, 2 * length).map(lambda halves: halves / 2), min_size=2, max_size=2).map(sorted)


BOXES = st.builds(lambda x, y: (x[0], y[0], x[1], y[1]), generate_intervals(64), generate_intervals(48))


@settings(max_examples=20, derandomize=True)
@given(st.lists(st.lists(st.tuples(st.sampled_from(CLASS_NAMES), BOXES), max_size=8), min_size=1, max_size=3))
def test_read_dataset_returns_equal_labels_from_every_format(tmp_path_factory, images):
    labels = {f"{index}.png": objects for index, objects in enumerate(images)}
    expected = [
        (name, class_name, np.reshape([box for box_class, box in objects if box_class == class_name], (-1, 4)))
        for name, objects in labels.items()
        for class_name in sorted({class_name for class_name, _ in objects}) or [""]
    ]
    exemplars = {}
    for write in (*WRITERS, partial(write_yolo, polygons=True)):
        root = tmp_path_factory.mktemp("dataset")
        write(root, labels)
        for sample, (name, class_name, expected_boxes) in zip(read_dataset(root, "all"), expected, strict=True):
            assert (sample.path.name, sample.category) == (name, class_name)
            np.testing.assert_allclose(sample.points, (expected_boxes[:, :2] + expected_boxes[:, 2:]) / 2, atol=1e-3)
            if write is write_csv_points:
                assert sample.boxes is None and len(sample.exemplars) == 0
            else:
                np.testing.assert_allclose(sample.boxes, expected_boxes, atol=1e-3)
                first_format_exemplars = exemplars.setdefault((name, class_name), sample.exemplars)
                np.testing.assert_allclose(sample.exemplars, first_format_exemplars, atol=1e-3)


@pytest.mark.parametrize("write", WRITERS)
def test_read_dataset_selects_and_merges_classes(write, tmp_path):
    write(tmp_path / "wrapped", LABELS)
    assert read_counts(tmp_path, "all") == read_counts(tmp_path, "train") == EXPECTED_COUNTS
    assert read_counts(tmp_path, "all", ["no"]) == [("a.png", "no", 2), ("b.png", "", 0), ("c.png", "", 0)]
    merged = merge_classes(read_dataset(tmp_path, "all"))
    assert merged[0].points.round(2).tolist() == [[12, 12], [16, 33], [35.5, 20]]
    assert [len(sample.points if write is write_csv_points else sample.boxes) for sample in merged] == [3, 1, 0]
    with pytest.raises(DataError, match="no class 'cat'; it has: no, red cell"):
        read_dataset(tmp_path, "all", ["no", "cat"])
    with pytest.raises(DataError, match=r"no split 'val'; it has: all, train$"):
        read_dataset(tmp_path, "val")


@pytest.mark.parametrize(
    ("write", "image_path", "label_path"),
    [
        (write_coco, "{}2017", "annotations/instances_{}2017.json"),
        (write_coco, "images/{}", "annotations/instances_{}.json"),
        (write_coco, "{}", "{}/_annotations.coco.json"),
        (write_voc, "{}", "{}"),
        (write_voc, "JPEGImages/{}", "Annotations/{}"),
        (write_labelme, "{}", "{}"),
        (write_labelme, "{}/images", "{}/json"),
        (write_yolo, "{}", "{}"),
        (write_yolo, "obj_{}_data", "obj_{}_data"),
        (write_yolo, "images/{}", "labels/{}"),
        (write_yolo, "{}/images", "{}/labels"),
    ],
)
def test_read_dataset_finds_splits_in_directories(write, image_path, label_path, tmp_path):
    write(tmp_path, {"t.png": [("épi", (1, 1, 5, 5))]}, image_path.format("train"), label_path.format("train"))
    write(tmp_path, LABELS, image_path.format("valid"), label_path.format("valid"))
    assert read_counts(tmp_path, "val") == EXPECTED_COUNTS and read_counts(tmp_path, "train") == [("t.png", "épi", 1)]
    assert read_counts(tmp_path, "train", ["no"]) == [("t.png", "", 0)]


def test_read_dataset_accepts_voc_lists_flat_directories_and_single_files(tmp_path):
    write_voc(tmp_path / "voc", LABELS)
    for name, text in {"val": "\ufeffb\r\n\r\nJPEGImages\\c.png\r\n", "no_val": "b -1\n", "test": "a\nd\n"}.items():
        write_text(tmp_path / f"voc/ImageSets/Main/{name}.txt", text)
    assert read_counts(tmp_path / "voc", "val") == EXPECTED_COUNTS[2:]
    for split, message in {"test": r"test\.txt, line 2: .* no image 'd'", "all": "it has: test, val$"}.items():
        with pytest.raises(DataError, match=message):
            read_dataset(tmp_path / "voc", split)

    write_voc(tmp_path / "labelimg", LABELS, ".", ".")
    write_yolo(tmp_path / "yolo", LABELS, ".", ".")
    (tmp_path / "yolo/data.yaml").unlink()
    (tmp_path / "yolo/c.txt").unlink()
    write_text(tmp_path / "yolo/classes.txt", "\r\n".join(CLASS_NAMES))
    files = write_coco(tmp_path / "coco", LABELS, ".", "mine.json"), write_csv_points(tmp_path / "csv", LABELS)
    for path in (tmp_path / "labelimg", tmp_path / "yolo", *files):
        assert read_counts(path, "all") == EXPECTED_COUNTS


@pytest.mark.parametrize(
    ("write", "old", "new", "message"),
    [
        (write_coco, "[4, 6, 16, 12]", "[4, 6, -1, 12]", r"annotations\[1\]: the box has a negative"),
        (write_coco, "[4, 6, 16, 12]", "[4, 6, NaN, 12]", r"annotations\[1\]: nan is not a number"),
        (write_coco, '"category_id": 8', '"category_id": 1', r"annotations\[2\]: its category_id, 1, is not listed"),
        (write_coco, "b.png", "a.png", r"images\[1\]: an earlier image"),
        (write_coco, "b.png", "z.png", r"images\[1\]: the image 'z.png' is not in"),
        (write_coco, '"width": 64', '"width": 128', "128 x 48 pixels, but a.png is 64 x 48"),
        (write_voc, "<xmin>30</xmin>", "", "object 2: missing 'xmin'"),
        (write_voc, "</annotation>", "", "line 5"),
        (write_yolo, "\n1 ", "\n3 ", "line 2: 3 is not the index of one of the 3 classes"),
        (write_yolo, "0.187500", "12", "line 1: coordinates must be fractions"),
        (write_yolo, "\n", " 0.9\n", "line 1: expected a class"),
        (write_cvat, 'xtl="30"', "", "image 'a.png', shape 3: missing 'xtl'"),
        (write_cvat, "<tag", "<star", "<star> is not a supported shape"),
        (write_cvat, "<image", "<track/><image", "holds tracks"),
        (write_cvat, 'width="64"', 'width="48"', "48 x 48 pixels"),
        (write_labelme, '"no"', "null", "the class has no name"),
        (write_labelme, "rectangle", "star", r"shapes\[0\]: 'star' is not a supported"),
        (write_labelme, '"imageWidth": 64', '"imageWidth": 48', "48 x 48 pixels"),
        (write_label_studio, '"original_width": 64', '"original_width": 48', "48 x 48 pixels"),
        (write_label_studio, '[{"result"', '[{"result": []}, {"result"', r"tasks\[0\]: it has 2 annotations"),
        (write_label_studio, '"x"', '"rle"', "is not a rectangle, polygon, ellipse or keypoint"),
        (write_csv_points, "12.0,12.0", "12.0,", "line 2: its y is empty"),
        (write_csv_points, "12.0,12.0", "12,0,12,0", "line 2: it has 6 cells"),
        (write_csv_points, "12.0,12.0", '"1,200",12', "line 2: the comma in '1,200'"),
        (write_csv_points, "b.png", "z.png", "line 5: the image 'z.png'"),
        (write_csv_points, "image,", "file,", "no header"),
    ],
)
def test_read_dataset_error_names_file_and_entry(write, old, new, message, tmp_path):
    file = write(tmp_path, LABELS)
    write_text(file, file.read_text().replace(old, new, 1))
    with pytest.raises(DataError, match=f"{file.name}.*{message}"):
        read_dataset(tmp_path, "all")


@pytest.mark.parametrize("write", [write_voc, write_yolo, write_labelme])
def test_read_dataset_reports_and_skips_orphan_labels(write, tmp_path, caplog):
    label_file = write(tmp_path, LABELS)
    next(tmp_path.rglob("a.png")).unlink()
    assert read_counts(tmp_path, "all") == EXPECTED_COUNTS[2:]
    assert caplog.record_tuples == [("tallyrt", logging.WARNING, f"skipped {label_file}: its image is missing")]


def test_csv_reader_accepts_column_aliases(tmp_path):
    write_text(write_csv_points(tmp_path, LABELS), "image_path,x,y,label\na.png,1,2,tree\n")
    assert read_counts(tmp_path, "train") == [("a.png", "tree", 1)]
    write_text(tmp_path / "points.csv", "filename,image,x,y,label,class\nz,a.png,1,2,7,tree\n")
    assert read_counts(tmp_path, "train") == [("a.png", "tree", 1)]


@pytest.mark.parametrize("row", ["a.png,3,4,val", "a.png,3,4,train.", "images/a.png,3,4,val"])
def test_csv_reader_rejects_image_divided_between_splits(row, tmp_path):
    write_text(write_csv_points(tmp_path, LABELS), f"image,x,y,split\na.png,1,2,train\n{row}\n")
    with pytest.raises(DataError, match=r"a\.png has rows in the splits 'train' and"):
        read_dataset(tmp_path, "train")


def test_csv_reader_accepts_spreadsheet_exports(tmp_path):
    text = '\ufeffCounts\r\nY; Split ;note;"Image";X\r\n2,5;Val;"a;b";C:\\me\\images\\a.png;1,125\r\n;;;;\r\n'
    write_text(
        write_csv_points(tmp_path, LABELS), text + "4;val;;images\\a.png;3\r\n;val;;c.png\r\n1;train;;b.png;1\r\n"
    )
    assert [sample.points.tolist() for sample in read_dataset(tmp_path, "val")] == [[[1.125, 2.5], [3, 4]], []]


def test_read_dataset_normalizes_class_names(tmp_path):
    write_voc(tmp_path, {"a.png": [(name, (1, 1, 5, 5)) for name in ("un épi", " un\xa0e\u0301pi")]})
    assert read_counts(tmp_path, "all") == [("a.png", "un épi", 2)]


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_yolo_reader_uses_upright_image_size(suffix, tmp_path):
    write_text(tmp_path / "labels/a.txt", "0 0,5 0,5 1 1\n")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (64, 48)).save(tmp_path / f"a{suffix}", exif=exif)
    (sample,) = read_dataset(tmp_path, "all")
    assert sample.boxes.tolist() == [[0, 0, 48, 64]] and sample.read_pixels().shape == (64, 48, 3)


def test_exemplar_selection_prefers_whole_boxes_of_median_area(tmp_path):
    at_edge, zero_area, huge = (0, 5, 10, 15), (9, 9, 9, 9), (2, 2, 60, 40)
    typical = [(20, 5, 30, 15), (5, 20, 16, 30), (40, 20, 48, 30)]
    write_voc(
        tmp_path,
        {
            "a.png": [("no", box) for box in (at_edge, zero_area, huge, *typical)],
            "b.png": [("no", zero_area), ("no", at_edge)],
        },
    )
    assert [list(map(tuple, sample.exemplars)) for sample in read_dataset(tmp_path, "all")] == [typical, [at_edge]]


def test_fscd147_reader_uses_boxes_of_splits_that_have_them(tmp_path):
    write_fsc147(tmp_path, [[1, 2]] * 9)
    point_samples = read_dataset(tmp_path, "val")
    write_coco(tmp_path, {"d.png": LABELS["b.png"], "c.png": LABELS["a.png"]}, "images_384_VarV2", "instances_val.json")
    assert read_counts(tmp_path, "val") == [("c.png", "discs", 3), ("d.png", "discs", 1)]
    box_sample = read_dataset(tmp_path, "val")[1]
    assert box_sample.boxes.tolist() == [[2, 2, 12, 12]]
    assert (box_sample.exemplars == point_samples[1].exemplars[:3]).all()
    assert read_counts(tmp_path, "train", ["medals"]) == [("b.png", "medals", 9)]


def test_fscd_lvis_reader_uses_given_exemplars(tmp_path):
    objects = [("no", (x, 5, x + 8, 15)) for x in (0, 10, 20, 30, 40)]
    write_coco(tmp_path, {"a.png": objects}, "images/all_images", "annotations/unseen_instances_test.json")
    exemplar_labels = {"annotations": [{"image_id": 0, "boxes": [convert_to_xywh(box) for _, box in objects]}]}
    write_text(tmp_path / "annotations/unseen_count_test.json", json.dumps(exemplar_labels))
    (sample,) = read_dataset(tmp_path, "unseen_test")
    assert (sample.category, len(sample.boxes), sample.exemplars[:, 0].tolist()) == ("no", 5, [0, 10, 20])


@pytest.mark.parametrize(("name", "image_count", "object_count"), [("nwpu", 19, 408), ("bccd", 40, 784)])
def test_read_dataset_reads_published_box_labels(name, image_count, object_count):
    merged = merge_classes(read_dataset(require_shared_directory(f"data/{name}", "real boxes"), "all"))
    assert (len(merged), sum(len(sample.boxes) for sample in merged)) == (image_count, object_count)
