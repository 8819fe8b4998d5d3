"""Muon (Jordan et al., 2024): momentum, with each matrix's update made nearly orthogonal.

`torch.optim.Muon` accepts no convolution kernels, and computes in bf16, which many CPUs only emulate.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.9
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_ITERATION_COUNT = 4
_UPDATE_RMS = 0.3  # about AdamW's, so that the two optimizers can share a learning rate


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix` with its singular values moved toward 1 by Newton-Schulz iteration.

    The iteration runs on the Gram matrix of the shorter side, which is cheaper.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-20)
    gram = matrix @ matrix.T
    gram_norm = gram.norm() + 1e-20
    gram = gram / gram_norm
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    product = identity = torch.eye(len(gram)).to(gram)
    for iteration in range(_ITERATION_COUNT):
        factor = a * identity + b * gram + c * gram @ gram
        product = factor @ product if iteration else factor
        if iteration < _ITERATION_COUNT - 1:
            gram = factor @ gram @ factor
    return product @ matrix / gram_norm.sqrt()


class Muon(torch.optim.Optimizer):
    """Muon with Nesterov momentum and decoupled weight decay. Each group must set `lr` and `weight_decay`."""

    def __init__(self, param_groups: list[dict[str, Any]]) -> None:
        super().__init__(param_groups, {})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                momentum.lerp_(weight.grad, 1 - _MOMENTUM)
                update = orthogonalize_matrix(weight.grad.lerp(momentum, _MOMENTUM).flatten(1))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.reshape(weight.shape), alpha=group["lr"] * _UPDATE_RMS * max(update.shape) ** 0.5)
