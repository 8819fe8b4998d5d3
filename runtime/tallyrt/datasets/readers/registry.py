"""The table of the supported label formats."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tallyrt.datasets.classes import ClassFilter, validate_classes
from tallyrt.datasets.label_files import match_file_start
from tallyrt.datasets.labeled_image import LabeledImage

from . import (
    coco,
    csv_points,
    cvat,
    fsc147,
    fscd,
    jhu_crowd,
    label_studio,
    labelme,
    mtc,
    shanghaitech,
    trancos,
    ucf,
    voc,
    yolo,
)

type DatasetReader = Callable[[Path, str, ClassFilter], list[LabeledImage]]
"""Takes the data set's root, the split and the classes to keep. Raises `DataError` for bad labels."""


@dataclass(frozen=True)
class DatasetFormat:
    """How a label format is detected and read."""

    name: str
    marker_patterns: tuple[str, ...]
    """Glob patterns relative to the root. A directory that matches any of them is in this format."""
    read: DatasetReader
    file_suffixes: tuple[str, ...] = ()
    """The suffixes of the label files that may be given instead of a directory."""
    content_pattern: bytes | None = None
    """A regular expression that the start of a marker file must contain, if its name does not identify the format."""
    is_fallback: bool = False
    """Whether it is tried only after every other format has failed, on the root and on its subdirectories."""

    def matches_content(self, path: Path) -> bool:
        """Return whether the marker at `path` satisfies `content_pattern`."""
        return self.content_pattern is None or match_file_start(path, self.content_pattern)


def _add_class_filter(read: Callable[[Path, str], list[LabeledImage]]) -> DatasetReader:
    """Adapt the reader of a format that labels one class per image.

    Such an image may show other classes unlabeled, so it is dropped when its own class is not selected.
    """

    def read_selected_classes(root: Path, split: str, classes: ClassFilter) -> list[LabeledImage]:
        samples = read(root, split)
        validate_classes(root / split, classes, {sample.category for sample in samples})
        return [sample for sample in samples if classes is None or sample.category in classes]

    return read_selected_classes


DATASET_FORMATS = (  # the first match wins
    DatasetFormat("FSC147", fsc147.MARKER_PATTERNS, _add_class_filter(fscd.read_fscd147)),
    DatasetFormat("ShanghaiTech", shanghaitech.MARKER_PATTERNS, _add_class_filter(shanghaitech.read_shanghaitech)),
    DatasetFormat("UCF_CC_50", ucf.CC_50_MARKER_PATTERNS, _add_class_filter(ucf.read_ucf_cc_50)),
    DatasetFormat("UCF-QNRF", ucf.QNRF_MARKER_PATTERNS, _add_class_filter(ucf.read_ucf_qnrf)),
    DatasetFormat("JHU-CROWD++", jhu_crowd.MARKER_PATTERNS, _add_class_filter(jhu_crowd.read_jhu_crowd)),
    DatasetFormat("TRANCOS", trancos.MARKER_PATTERNS, _add_class_filter(trancos.read_trancos)),
    DatasetFormat("MTC", mtc.MARKER_PATTERNS, _add_class_filter(mtc.read_mtc)),
    DatasetFormat("FSCD-LVIS", fscd.LVIS_MARKER_PATTERNS, _add_class_filter(fscd.read_fscd_lvis)),
    DatasetFormat("COCO", coco.MARKER_PATTERNS, coco.read_coco, content_pattern=coco.CONTENT_PATTERN),
    DatasetFormat("CVAT", cvat.MARKER_PATTERNS, cvat.read_cvat, (".xml",), cvat.CONTENT_PATTERN),
    DatasetFormat("Pascal VOC", voc.MARKER_PATTERNS, voc.read_voc, content_pattern=voc.CONTENT_PATTERN),
    DatasetFormat("YOLO", yolo.MARKER_PATTERNS, yolo.read_yolo, (".yaml", ".yml", ".data")),
    # Fallbacks, so that a file with a generic name does not hide a data set in a subdirectory.
    DatasetFormat(
        "Label Studio",
        label_studio.MARKER_PATTERNS,
        label_studio.read_label_studio,
        (".json",),
        label_studio.CONTENT_PATTERN,
        is_fallback=True,
    ),
    DatasetFormat(
        "LabelMe", labelme.MARKER_PATTERNS, labelme.read_labelme, (".json",), labelme.CONTENT_PATTERN, is_fallback=True
    ),
    DatasetFormat("CSV", csv_points.MARKER_PATTERNS, csv_points.read_csv_points, (".csv",), is_fallback=True),
    DatasetFormat("COCO", (coco.LABEL_STUDIO_FILE_NAME,), coco.read_coco, (".json",), is_fallback=True),
    DatasetFormat("YOLO", yolo.CONFIG_PATTERNS, yolo.read_yolo, content_pattern=yolo.CONFIG_CONTENT, is_fallback=True),
)
