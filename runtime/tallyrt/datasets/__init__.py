"""Labeled images for evaluation and training. Each label format has a module in `readers`."""

from .classes import merge_classes
from .labeled_image import LabeledImage
from .reading import read_dataset

__all__ = ["LabeledImage", "merge_classes", "read_dataset"]
