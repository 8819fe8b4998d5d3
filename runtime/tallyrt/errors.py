"""The errors that a user can cause. The CLI prints each as one line."""

import re


class Error(Exception):
    """Base of every error that bad input, a bad file or a missing dependency can cause."""


class ImageError(Error):
    """An image is missing, unreadable or of an unusable shape."""


class WorkLimitError(ImageError):
    """An image at its scale needs more tile pixels than the limit, or has too long a side."""


class PromptError(Error):
    """Exemplar boxes, a saved prompt or a counting option cannot be used."""


class BundleError(Error):
    """A bundle is missing, damaged or from a newer release."""


class BackendError(Error):
    """A back end is unknown, is unavailable on this machine, or failed."""


class OutOfMemoryError(BackendError):
    """The GPU's memory is full."""


class MismatchError(BackendError):
    """A back end ran, and gave non-finite output or differs from its reference."""


class CheckpointError(Error):
    """A weights file is unreadable or does not fit the model."""


class DataError(Error):
    """A data set is missing or malformed."""


class ExportError(Error):
    """A bundle could not be written, or does not match PyTorch."""


def create_gpu_error(operation: str, message: str) -> BackendError:
    """Return the error for a failed GPU `operation`: `OutOfMemoryError` if the library's `message` indicates it.

    TensorRT and ONNX Runtime report exhausted memory only in their messages.
    """
    if re.search(r"out.?of.?memory|failed to allocate|alloc_failed", message, re.IGNORECASE):
        return OutOfMemoryError(f"the GPU is out of memory: {operation}: {message}")
    return BackendError(f"{operation}: {message}")


def format_exception_message(error: BaseException) -> str:
    """Return the message of `error` as one line of at most 300 characters, or its type's name if it has none."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return " ".join(text.split())[:300] or type(error).__name__
