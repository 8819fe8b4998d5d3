"""Validates a kernel's problem against the limits in `sizes.h`, and computes its output and workspace sizes."""

from collections.abc import Sequence

from tallyrt.errors import BackendError

from .kernel_sources import get_kernel_constant
from .kernels import FP16, FP32, NCHW, NHWC8, Gaussian, Nms


def compute_reading_sides(
    image_sides: Sequence[int], blur_side: int, window: Sequence[int], pads: Sequence[int], strides: Sequence[int]
) -> tuple[int, int]:
    """Return the rows and columns of GaussianConv's output. A side below 1 means that no window fits the image."""
    rows, columns = (
        (image_sides[axis] + pads[axis] + pads[axis + 2] + 1 - blur_side - window[axis]) // strides[axis] + 1
        for axis in (0, 1)
    )
    return rows, columns


def compute_gaussian_output_sides(problem: Gaussian) -> tuple[int, int]:
    """Return the rows and columns of the readings. Raises `BackendError` if `problem` exceeds a limit."""
    _check_types(problem.type)
    if not NCHW <= problem.layout <= NHWC8:
        raise BackendError(f"the layout must be NCHW, NHWC or NHWC8, got {problem.layout}")
    if problem.blur_side not in (3, 5):
        raise BackendError(f"the blur must be 3 x 3 or 5 x 5, got a side of {problem.blur_side}")
    _check_range("the number of offsets a channel", 1, "kMaxKernels", problem.kernels)
    _check_range("batch", 0, "kMaxBatch", problem.batch)
    _check_range("channels", 1, "kMaxChannels", problem.channels)
    _check_range("window", 2, "kMaxWindow", *problem.window)
    _check_range("strides", 1, "kMaxStride", *problem.strides)
    _check_range("pads", 0, "kMaxPad", *problem.pads)
    _check_range("height and width", 1, "kMaxSide", *(sides := (problem.height, problem.width)))
    rows, columns = compute_reading_sides(sides, problem.blur_side, problem.window, problem.pads, problem.strides)
    if min(rows, columns) < 1:
        raise BackendError(f"the padded image of {sides[0]} x {sides[1]} is smaller than the blurred window")
    multiple = 8 if problem.layout == NHWC8 else 1
    for channels, area in (
        (problem.channels, sides[0] * sides[1]),
        (problem.channels * problem.kernels, rows * columns),
    ):
        stored_channels = channels + -channels % multiple
        _check_range("the number of values in an image or its readings", 1, "kMaxImageValues", stored_channels * area)
    return rows, columns


def compute_nms_workspace_bytes(problem: Nms) -> int:
    """Return the size of the workspace in bytes. Raises `BackendError` if `problem` exceeds a limit."""
    _check_types(problem.type, problem.threshold_type)
    _check_range("capacity", 1, "kMaxCapacity", problem.capacity)
    _check_range("batch", 0, "kMaxBatch", problem.batch)
    cell_count: int = max(problem.height, 0) * problem.width
    _check_range("the number of cells in a map", 1, "kMaxCells", cell_count)
    chunk_count: int = problem.batch * -(-cell_count // get_kernel_constant("kChunkCells"))
    return chunk_count * get_kernel_constant("kChunkBytes")


def _check_types(*types: int) -> None:
    if not set(types) <= {FP32, FP16}:
        raise BackendError(f"types must be fp32 or fp16 ({FP32} or {FP16}), got {', '.join(map(str, types))}")


def _check_range(quantity: str, minimum: int, maximum_name: str, *values: int) -> None:
    maximum = get_kernel_constant(maximum_name)
    if min(values) < minimum or max(values) > maximum:
        raise BackendError(f"{quantity} must be {minimum} to {maximum}, got {', '.join(map(str, values))}")
