"""The CUDA kernels as PyTorch operators, for inference. They work under torch.compile and in CUDA graphs."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tallyrt.errors import BackendError
from tallyrt.gpu.driver import select_device
from tallyrt.gpu.kernel_limits import compute_reading_sides
from tallyrt.gpu.kernel_module import KernelModule, load_kernel_module
from tallyrt.gpu.kernels import FP16, FP32, NCHW, NHWC, Gaussian, Nms

KERNEL_DTYPES = {torch.float32: FP32, torch.float16: FP16}


def load_kernels(device_index: int) -> KernelModule:
    """Compile and load the kernels for a GPU, as the first operator would. Raises `BackendError` without NVRTC."""
    return load_kernel_module(select_device(device_index))


def get_launch_target(first: Tensor, *others: Tensor) -> tuple[KernelModule, int]:
    """Return the kernels on the tensors' device, and PyTorch's current stream there."""
    if not first.is_cuda or any(tensor.device != first.device for tensor in others):
        devices = ", ".join(str(tensor.device) for tensor in (first, *others))
        raise BackendError(f"all inputs must be on one CUDA device, got {devices}")
    return load_kernels(first.device.index), torch.cuda.current_stream(first.device).cuda_stream


def _get_kernel_dtype(tensor: Tensor) -> int:
    if tensor.dtype not in KERNEL_DTYPES:
        raise BackendError(f"dtype must be float32 or float16, got {tensor.dtype}")
    return KERNEL_DTYPES[tensor.dtype]


def _allocate_peaks(scores: Tensor, threshold: Tensor, skip: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    if scores.ndim < 2 or threshold.numel() != 1 or skip.numel() != 1 or capacity < 1:
        raise BackendError(
            "scores must be [..., height, width], threshold and skip one value, and capacity above 0; got shapes "
            f"{list(scores.shape)}, {list(threshold.shape)} and {list(skip.shape)}, and capacity {capacity}"
        )
    batch_shape = scores.shape[:-2]
    peaks = scores.new_empty(*batch_shape, capacity, dtype=torch.int32)
    return peaks, scores.new_empty(batch_shape or 1, dtype=torch.int32)


@torch.library.custom_op("tallyrt::local_max_nms", mutates_args=())
def local_max_nms(scores: Tensor, threshold: Tensor, skip: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    """Return the peaks' flat indices and their count, as `ops/local_max_nms.py` defines them.

    `scores` [..., height, width] may have batch axes. The outputs are then [..., capacity] and [...].
    """
    peaks, count = _allocate_peaks(scores, threshold, skip, capacity)
    problem = Nms(_get_kernel_dtype(scores), _get_kernel_dtype(threshold), count.numel(), *scores.shape[-2:], capacity)
    kernels, stream = get_launch_target(scores, threshold, skip)
    workspace = scores.new_empty(kernels.nms_workspace(problem), dtype=torch.uint8)
    scores, skip = scores.contiguous(), skip.int()
    input_pointers = (scores.data_ptr(), threshold.data_ptr(), skip.data_ptr())
    kernels.local_max_nms(problem, *input_pointers, peaks.data_ptr(), count.data_ptr(), workspace.data_ptr(), stream)
    return peaks, count


def _get_memory_format(tensor: Tensor) -> torch.memory_format:
    return torch.channels_last if tensor.shape[1] > 1 and tensor.stride(1) == 1 else torch.contiguous_format


def _allocate_readings(
    x: Tensor, blur: Tensor, offsets: Tensor, window: Sequence[int], pads: Sequence[int], strides: Sequence[int]
) -> Tensor:
    ranks = (x.ndim, blur.ndim, offsets.ndim)
    if ranks != (4, 2, 3) or blur.shape[0] != blur.shape[1] or offsets.shape[::2] != (x.shape[1], 2):
        raise BackendError(
            "x must be [batch, in, height, width], blur [side, side] and offsets [in, K, 2]; "
            f"got {list(x.shape)}, {list(blur.shape)} and {list(offsets.shape)}"
        )
    if (len(window), len(pads), len(strides)) != (2, 4, 2) or min(strides) < 1:
        raise BackendError(
            f"window must hold 2 values, pads 4, and strides 2 above 0; got {window}, {pads} and {strides}"
        )
    sides = compute_reading_sides(x.shape[2:], blur.shape[0], window, pads, strides)
    if any(side < 1 for side in sides):
        raise BackendError(
            f"x of shape {list(x.shape)} with pads {pads} is smaller than window {window} "
            f"with a blur of side {blur.shape[0]}"
        )
    shape = (x.shape[0], x.shape[1] * offsets.shape[1], *sides)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=_get_memory_format(x))


@torch.library.custom_op("tallyrt::gaussian_readings", mutates_args=())
def gaussian_readings(
    x: Tensor, blur: Tensor, offsets: Tensor, window: Sequence[int], pads: Sequence[int], strides: Sequence[int]
) -> Tensor:
    """Blur `x` and sample it at `offsets`, as `ops/gaussian_conv.py` defines it. Return [batch, in * K, rows, columns].

    `pads` is (top, left, bottom, right). The readings are channels-last if `x` is.
    """
    readings = _allocate_readings(x, blur, offsets, window, pads, strides)
    memory_format = _get_memory_format(x)
    layout = NHWC if memory_format == torch.channels_last else NCHW
    problem = Gaussian(
        _get_kernel_dtype(x), layout, *x.shape, offsets.shape[1], len(blur), (*window,), (*pads,), (*strides,)
    )
    kernels, stream = get_launch_target(x, blur, offsets)
    x, blur, offsets = (
        x.contiguous(memory_format=memory_format),
        blur.float().contiguous(),
        offsets.float().contiguous(),
    )
    input_pointers = (x.data_ptr(), blur.data_ptr(), offsets.data_ptr())
    kernels.gaussian_readings(problem, *input_pointers, readings.data_ptr(), stream)
    return readings


local_max_nms.register_fake(_allocate_peaks)
gaussian_readings.register_fake(_allocate_readings)
