"""The FSC147 reader."""

import pytest

from tallyrt.datasets.readers.fsc147 import read_fsc147
from tallyrt.errors import DataError


def test_read_fsc147_names_label_errors(dataset):
    with pytest.raises(DataError, match="no images for split 'test'; it has: train, val"):
        read_fsc147(dataset, "test")
    (dataset / "ImageClasses_FSC147.txt").write_text('"a.png";"old coins"\r\nb.png,medals,shiny\r\n\r\nc.png\tdiscs')
    assert [sample.category for sample in read_fsc147(dataset, "train")] == ["old coins", "medals"]
    with pytest.raises(DataError, match=r"no class for d\.png"):
        read_fsc147(dataset, "val")
    (dataset / "ImageClasses_FSC147.txt").unlink()
    labels = dataset / "annotation_FSC147_384.json"
    labels.write_text(labels.read_text().replace("points", "dots", 1), encoding="utf-8-sig")
    assert len(read_fsc147(dataset, "val")) == 2
    with pytest.raises(DataError, match=r"bad labels for a\.png: missing 'points'"):
        read_fsc147(dataset, "train")
