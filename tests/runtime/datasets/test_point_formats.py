"""The published point formats."""

import shutil

import numpy as np
import pytest
from scipy.io import savemat

from tallyrt.datasets import read_dataset
from tallyrt.errors import DataError
from tests.support.label_writers import write_blank_image, write_text
from tests.support.paths import require_shared_directory

POINTS = np.array([[10.5, 20], [30, 5], [55, 40]])
POINTS_TEXT = "10.5 20\n30 5\n55 40\n"
LEFT_REGION = np.tile(np.arange(64) < 40, (48, 1))

FORMATS = {  # an image's path, its label file's path, and that file's content
    "ShanghaiTech": (
        "test_data/images/IMG_1.jpg",
        "test_data/ground_truth/GT_IMG_1.mat",
        {"image_info": {"location": POINTS}},
    ),
    "UCF_CC_50": ("1.jpg", "1_ann.mat", {"annPoints": POINTS}),
    "UCF-QNRF": ("Test/img_0001.jpg", "Test/img_0001_ann.mat", {"annPoints": POINTS}),
    "JHU-CROWD++": ("test/images/0001.jpg", "test/gt/0001.txt", POINTS_TEXT.replace("\n", " 8 9 1 0\n")),
    "TRANCOS": ("images/image-1.jpg", "images/image-1.txt", POINTS_TEXT),
    "MTC": ("Taian/Images/a.jpg", "Taian/Annotations/a.mat", {"annotation": {"bndbox": POINTS}}),
}


def write_label_file(path, content):
    """Write a dict as a MATLAB file, or a string as text, and return `path`."""
    if isinstance(content, str):
        return write_text(path, content)
    path.parent.mkdir(parents=True, exist_ok=True)
    savemat(path, content)
    return path


def write_point_dataset(root, format_name):
    """Write a data set of two images. Return the name of its split, and the first image's label file."""
    first_image, label_file, content = FORMATS[format_name]
    second_image, second_label_file = (
        path.replace("1.", "2.").replace("1_ann", "2_ann").replace("/a.", "/b.") for path in (first_image, label_file)
    )
    for image_path, label_path in ((first_image, label_file), (second_image, second_label_file)):
        write_blank_image(root / image_path, "white")
        write_label_file(root / label_path, content)
    if format_name == "TRANCOS":
        write_label_file(root / "image_sets/test.txt", "image-1.jpg\r\nimage-2.jpg\r\n\r\n")
        for number in (1, 2):
            write_label_file(root / f"images/image-{number}mask.mat", {"BW": np.ones((48, 64), bool)})
    if format_name == "MTC":
        write_label_file(root / "test.txt", "Taian/Images/a.jpg\tTaian/Annotations/a.mat\nTaian\\Images\\b.jpg\n")
    return "all" if format_name == "UCF_CC_50" else "test", root / label_file


@pytest.mark.parametrize("format_name", FORMATS)
def test_point_readers_read_labels_and_name_corrupt_files(format_name, tmp_path):
    root = tmp_path / "set"
    split, label_file = write_point_dataset(root, format_name)
    write_label_file(label_file.with_name(f"._{label_file.name}"), "left by macOS")
    for directory in (root, tmp_path) if format_name != "UCF_CC_50" else (root,):
        samples = read_dataset(directory, split)
        assert [sample.points.tolist() for sample in samples] == [POINTS.tolist()] * 2
        assert samples[0].read_pixels().shape == (48, 64, 3)
    with pytest.raises(DataError, match="has no split 'other'; it has: "):
        read_dataset(root, "other")

    for content in (label_file.read_bytes()[:-5] + b"?", b"1 2 3\n", b"nan 4\n", b"\xff\xfe\xfd"):
        label_file.write_bytes(content)
        with pytest.raises(DataError, match=label_file.name):
            read_dataset(root, split)
    label_file.unlink()
    with pytest.raises(DataError, match=f"{label_file.name} is missing"):
        read_dataset(root, split)


@pytest.mark.parametrize(
    "content", [{"other": POINTS}, {"annPoints": POINTS.T}, {"annPoints": "text"}, {"annPoints": [[1, np.nan]]}]
)
def test_mat_reader_rejects_unexpected_content(tmp_path, content):
    split, label_file = write_point_dataset(tmp_path, "UCF-QNRF")
    write_label_file(label_file, content)
    with pytest.raises(DataError, match=f"{label_file.name}.*annPoints"):
        read_dataset(tmp_path, split)


@pytest.mark.parametrize("count", [0, 1, 2])
def test_mat_reader_keeps_zero_one_or_two_points(tmp_path, count):
    split, label_file = write_point_dataset(tmp_path, "ShanghaiTech")
    write_label_file(label_file, {"image_info": {"location": POINTS[:count]}})
    assert read_dataset(tmp_path, split)[0].points.tolist() == POINTS[:count].tolist()


@pytest.mark.parametrize("text", ["\ufeff10.5\t20\r\n30\t5\r\n\r\n55\t40", '"10.5";"20"\n30,5\n 55  40 \n;\n'])
def test_text_reader_accepts_common_delimiters_and_line_endings(tmp_path, text):
    split, label_file = write_point_dataset(tmp_path, "JHU-CROWD++")
    write_label_file(label_file, text)
    assert read_dataset(tmp_path, split)[0].points.tolist() == POINTS.tolist()


@pytest.mark.parametrize("format_name", FORMATS)
def test_point_readers_report_and_skip_orphan_labels(format_name, tmp_path, caplog):
    split, label_file = write_point_dataset(tmp_path, format_name)
    (tmp_path / FORMATS[format_name][0]).unlink()
    assert len(read_dataset(tmp_path, split)) == 1
    assert caplog.messages == [f"skipped {label_file}: its image is missing"]


def test_trancos_reader_applies_region_mask(tmp_path):
    write_point_dataset(tmp_path, "TRANCOS")
    mask = write_label_file(tmp_path / "images/image-1mask.mat", {"BW": LEFT_REGION})
    sample = read_dataset(tmp_path, "test")[0]
    assert sample.points.tolist() == POINTS[:2].tolist() and (sample.read_pixels().any(axis=2) == LEFT_REGION).all()
    mask.unlink()
    with pytest.raises(DataError, match=f"{mask.name} is missing"):
        read_dataset(tmp_path, "test")


def test_ucf_cc_50_folds_partition_the_dataset(tmp_path):
    for number in range(1, 11):
        write_blank_image(tmp_path / f"{number}.jpg")
        write_label_file(tmp_path / f"{number}_ann.mat", {"annPoints": POINTS})

    def read_image_numbers(split):
        return [int(sample.path.stem) for sample in read_dataset(tmp_path, split)]

    test_folds = [read_image_numbers(f"test{fold}") for fold in range(1, 6)]
    train_folds = [read_image_numbers(f"train{fold}") for fold in range(1, 6)]
    assert test_folds == [[1, 2], [3, 4], [5, 6], [7, 8], [9, 10]]
    assert all(sorted(test + train) == list(range(1, 11)) for test, train in zip(test_folds, train_folds, strict=True))
    (tmp_path / "1.jpg").unlink()
    assert [read_image_numbers(f"test{fold}") for fold in range(1, 6)] == [[2], *test_folds[1:]]


def test_read_dataset_rejects_directory_of_two_datasets(tmp_path):
    for part in ("part_A", "part_B"):
        write_point_dataset(tmp_path / part, "ShanghaiTech")
    with pytest.raises(DataError, match="name one of part_A, part_B"):
        read_dataset(tmp_path, "test")


@pytest.mark.parametrize(
    ("format_name", "file", "count"),
    [
        ("ShanghaiTech", "shanghaitech_b/test_data/ground-truth/GT_IMG_1.mat", 23),
        ("UCF_CC_50", "ucf_cc_50/1_ann.mat", 4633),
        ("UCF-QNRF", "ucf_qnrf/img_0001_ann.mat", 977),
        ("JHU-CROWD++", "jhu_crowd/test/gt/0303.txt", 15),
        ("TRANCOS", "trancos/image-1-000001.txt", 36),
    ],
)
def test_point_readers_read_published_label_files(tmp_path, format_name, file, count):
    split, label_file = write_point_dataset(tmp_path, format_name)
    shutil.copyfile(require_shared_directory("data/formats", "real label files") / file, label_file)
    assert len(read_dataset(tmp_path, split)[0].points) == count


def test_shanghaitech_reader_matches_published_size(shanghaitech):
    counts = {
        split: [len(sample.points) for sample in read_dataset(shanghaitech, split)] for split in ("train", "test")
    }
    assert (len(counts["train"]), len(counts["test"]), min(counts["train"])) == (300, 182, 33)
    part_b = require_shared_directory("data/formats", "real label files") / "shanghaitech_b"  # has "ground-truth"
    assert [sample.path.name for sample in read_dataset(part_b, "train")] == ["IMG_1.jpg", "IMG_2.jpg"]
