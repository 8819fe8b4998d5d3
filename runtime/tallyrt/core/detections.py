"""The objects that GeCo found, before they become a `Result`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .boxes import Boxes
from .result import Mask


@dataclass(frozen=True)
class Detections:
    """Objects in network pixels of the whole image. `proposals` are the decoder's boxes, and `boxes` the final ones."""

    proposals: Boxes
    boxes: Boxes
    scores: NDArray[Any]
    masks: list[Mask | None]

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join the detections of several tiles, in order."""
        return cls(
            np.concatenate([part.proposals for part in parts]),
            np.concatenate([part.boxes for part in parts]),
            np.concatenate([part.scores for part in parts]),
            [mask for part in parts for mask in part.masks],
        )

    def __getitem__(self, indices: NDArray[Any]) -> Self:
        masks = [self.masks[index] for index in indices]
        return type(self)(self.proposals[indices], self.boxes[indices], self.scores[indices], masks)
