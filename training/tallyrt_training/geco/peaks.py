"""Peak extraction (section 3.3)."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor


def is_peak(scores: Tensor, threshold: Tensor | float) -> Tensor:
    """Return a mask of the cells of `scores` [height, width] that equal their 3 x 3 maximum and exceed `threshold`."""
    local_max = F.max_pool2d(scores[None, None], 3, stride=1, padding=1)[0, 0]
    return (scores == local_max) & (scores > threshold)


def find_local_maxima(scores: Tensor, threshold: Tensor | float) -> Tensor:
    """Return the flat indices of the peaks of `scores` above `threshold`, in ascending order."""
    return is_peak(scores, threshold).flatten().nonzero()[:, 0]
