"""UCF_CC_50 and UCF-QNRF: points in a MATLAB file beside each image."""

from pathlib import Path

from tallyrt.datasets.directories import glob_visible
from tallyrt.datasets.label_files import read_mat_points
from tallyrt.datasets.labeled_image import LabeledImage
from tallyrt.datasets.point_labels import read_point_samples
from tallyrt.datasets.splits import select_split

CC_50_MARKER_PATTERNS = ("*_ann.mat",)
QNRF_MARKER_PATTERNS = ("*/*_ann.mat",)
_FOLD_COUNT = 5


def read_ucf_qnrf(root: Path, split: str) -> list[LabeledImage]:
    """Read the subdirectory that is named `split`."""
    directories = {path.parent.name.lower(): path.parent for path in root.glob("*/*_ann.mat")}
    return _read_directory(select_split(root, directories, split))


def read_ucf_cc_50(root: Path, split: str) -> list[LabeledImage]:
    """Read "all", or "trainN" or "testN" of cross-validation fold N.

    The data set defines no splits. The folds are consecutive fifths, in the numeric order of the file names.
    """
    # A label file without an image keeps its index, so that no other image changes its fold.
    stems = [path.name.removesuffix("_ann.mat") for path in glob_visible(root, *CC_50_MARKER_PATTERNS)]
    stems.sort(key=lambda stem: (len(stem), stem))
    splits = {"all": stems}
    for fold in range(1, _FOLD_COUNT + 1):
        start, end = len(stems) * (fold - 1) // _FOLD_COUNT, len(stems) * fold // _FOLD_COUNT
        splits |= {f"test{fold}": stems[start:end], f"train{fold}": stems[:start] + stems[end:]}
    samples = {sample.path.stem: sample for sample in _read_directory(root)}
    return [samples[stem] for stem in select_split(root, splits, split) if stem in samples]


def _read_directory(directory: Path) -> list[LabeledImage]:
    return read_point_samples(directory, directory, "{}_ann.mat", lambda path: read_mat_points(path, "annPoints"))
