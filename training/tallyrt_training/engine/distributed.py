"""Data-parallel training in the processes that torchrun starts. Every function also works in a single process."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

# A machine whose features are cached may wait for another that has to compute them.
_PROCESS_GROUP_TIMEOUT = timedelta(hours=12)


def select_device() -> torch.device:
    """Return the GPU of this worker's local rank, or the CPU if CUDA is unavailable."""
    return torch.device("cuda", _get_local_rank()) if torch.cuda.is_available() else torch.device("cpu")


def get_rank() -> int:
    """Return this worker's global rank. Rank 0 writes the run's files."""
    return dist.get_rank() if dist.is_initialized() else 0


def _get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def get_local_shard() -> slice:
    """Return this worker's slice of a list that every machine must process in full."""
    return slice(_get_local_rank(), None, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


@contextmanager
def init_distributed() -> Iterator[None]:
    """Join torchrun's process group for the duration of the block, unless `WORLD_SIZE` is unset or 1."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    if (device := select_device()).type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PROCESS_GROUP_TIMEOUT)
    try:
        yield
    finally:
        dist.destroy_process_group()


def wait_for_workers() -> None:
    """Block until every worker has called this function."""
    if dist.is_initialized():
        dist.barrier()


def broadcast_from_rank_zero(serialize: Callable[[], bytes], device: torch.device) -> bytes | None:
    """Call `serialize` on rank 0, and return its result on every other rank. Rank 0 gets None.

    The machines therefore need no shared file system.
    """
    if not dist.is_initialized():
        return None
    is_sender = get_rank() == 0
    payload = bytearray(serialize() if is_sender else b"")
    byte_count = torch.tensor([len(payload)], device=device)
    dist.broadcast(byte_count, 0)
    buffer = torch.frombuffer(payload or bytearray(int(byte_count)), dtype=torch.uint8).to(device)
    dist.broadcast(buffer, 0)
    return None if is_sender else buffer.cpu().numpy().tobytes()


def average_gradients(parameters: list[Tensor], loss: float) -> float:
    """Replace the gradients of `parameters` by their means over the workers, and return the mean of `loss`."""
    if not dist.is_initialized():
        return loss
    gradients = [torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in parameters]
    buffer = torch.cat([gradient.flatten() for gradient in gradients] + [gradients[0].new_tensor([loss])])
    dist.all_reduce(buffer)
    buffer /= dist.get_world_size()
    mean_gradients = buffer[:-1].split([parameter.numel() for parameter in parameters])
    for parameter, mean_gradient in zip(parameters, mean_gradients, strict=True):
        parameter.grad = mean_gradient.view(parameter.shape)
    return float(buffer[-1])
