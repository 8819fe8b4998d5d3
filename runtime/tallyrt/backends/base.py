"""The interface of every back end."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallyrt.core.encoded import Tensors
from tallyrt.core.images import HostOrDevicePixels
from tallyrt.errors import MismatchError


class Backend(ABC):
    """Runs a stage: named tensors in, named tensors out. It must be safe to call from several threads."""

    name: str
    precision: str = "fp32"
    on_gpu = False
    device_index: int | None = None
    """The index of its GPU."""
    identity = ""
    """On a GPU: the device, the libraries and the engines. Each identity is checked against the CPU once."""

    @abstractmethod
    def run(self, stage: str, inputs: Tensors) -> Tensors:
        """Run `stage` and return its outputs, which may stay on the device. Unused `inputs` are ignored."""

    def prepare_image(self, pixels: HostOrDevicePixels) -> HostOrDevicePixels:
        """Return `pixels` in memory that `run` can read."""
        return np.asarray(pixels)

    def to_host(self, tensor: Any) -> NDArray[Any]:
        """Return an output of `run` as a NumPy array."""
        return np.asarray(tensor)

    def read_outputs(self, outputs: Tensors, *names: str) -> list[NDArray[Any]]:
        """Return the outputs `names` as NumPy arrays.

        Raises `MismatchError` for non-finite values, since an overflow would otherwise look like an empty scene.
        """
        arrays = [self.to_host(outputs[name]) for name in names]
        for name, array in zip(names, arrays, strict=True):
            if not np.isfinite(array).all():
                raise MismatchError(f"{self.name} in {self.precision} gave non-finite values for {name!r}")
        return arrays
