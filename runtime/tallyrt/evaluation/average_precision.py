"""COCO's average precision, with no limit on the number of detections."""

import io
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallyrt.core.boxes import Boxes, get_box_sizes

type _ScoredBoxes = tuple[Boxes, NDArray[Any]]


class AveragePrecision:
    """Pools queries, each an image and a class, into one precision-recall curve for each IoU threshold."""

    def __init__(self) -> None:
        # From the `eval` extra. Imported here, so that a missing package is reported before any image is counted.
        from pycocotools import coco, cocoeval

        self._coco_type, self._evaluator_type = coco.COCO, cocoeval.COCOeval
        self._ground_truth: list[_ScoredBoxes] = []
        self._detections: list[_ScoredBoxes] = []

    def add_query(self, true_boxes: Boxes, detected_boxes: Boxes, confidence: NDArray[Any]) -> None:
        """Add the boxes (x1, y1, x2, y2) of one image and class. `confidence` scores `detected_boxes`."""
        self._ground_truth.append((true_boxes, np.ones(len(true_boxes))))
        self._detections.append((detected_boxes, confidence))

    def compute_metrics(self) -> dict[str, float]:
        """Return `ap` (over IoUs from 0.5 to 0.95) and `ap50`, both from 0 to 1, or {} if there are no true boxes."""
        if not any(len(boxes) for boxes, _ in self._ground_truth):
            return {}
        with redirect_stdout(io.StringIO()):
            ground_truth, detections = self._build_index(self._ground_truth), self._build_index(self._detections)
            evaluator = self._evaluator_type(ground_truth, detections, "bbox")
            evaluator.params.maxDets = [max(1, *(len(boxes) for boxes, _ in self._detections))]
            evaluator.params.areaRng, evaluator.params.areaRngLbl = [[0, np.inf]], ["all"]
            evaluator.evaluate()
            evaluator.accumulate()
        precision = evaluator.eval["precision"]  # axis 0 is the IoU; `summarize` would assume 100 detections at most
        return {"ap": float(precision.mean()), "ap50": float(precision[0].mean())}

    def _build_index(self, queries: list[_ScoredBoxes]) -> Any:
        """Return a `COCO` object in which each query is an image, and every box has the same category."""
        annotations: list[dict[str, Any]] = []
        for image_id, (boxes, scores) in enumerate(queries):
            xywh_boxes = np.hstack([boxes[:, :2], get_box_sizes(boxes)])
            for box, score in zip(xywh_boxes.tolist(), scores.tolist(), strict=True):
                ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": 1}  # id 0 would mean unmatched
                annotations.append({**ids, "bbox": box, "area": box[2] * box[3], "score": score, "iscrowd": 0})
        index = self._coco_type()
        images = [{"id": image_id} for image_id in range(len(queries))]
        index.dataset = {"images": images, "categories": [{"id": 1}], "annotations": annotations}
        index.createIndex()
        return index
