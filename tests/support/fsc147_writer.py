"""A tiny data set in FSC147's layout, made of the sample photograph."""

import json

import numpy as np
from PIL import Image

from tallyrt.samples import COINS


def write_fsc147(root, points):
    """Write four copies of the coins with `points` as labels, and return `root`. `d.png` lacks the first six points."""
    (root / "images_384_VarV2").mkdir(parents=True)
    corners = [[[x1, y1], [x1, y2], [x2, y2], [x2, y1]] for x1, y1, x2, y2 in COINS.exemplars]
    labels, points = {}, np.asarray(points).tolist()
    for name in ("a.png", "b.png", "c.png", "d.png"):
        with Image.open(COINS.path) as image:
            image.save(root / "images_384_VarV2" / name)
        labels[name] = {
            "points": points[6:] if name == "d.png" else points,
            "box_examples_coordinates": corners,
            "H": 303,
        }
    (root / "annotation_FSC147_384.json").write_text(json.dumps(labels))
    (root / "Train_Test_Val_FSC_147.json").write_text('{"train": ["a.png", "b.png"], "val": ["c.png", "d.png"]}')
    (root / "ImageClasses_FSC147.txt").write_text("a.png\told coins\nb.png\tmedals\nc.png\tdiscs\nd.png\tdiscs\n")
    return root
