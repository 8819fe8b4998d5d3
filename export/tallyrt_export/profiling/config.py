"""What a benchmark compares: a bundle on a back end, and the baselines."""

from __future__ import annotations

from dataclasses import dataclass, replace

BASELINES = {"eager": "eager PyTorch", "tuned": "tuned PyTorch", "onnx": "plain ONNX export"}
"""The title of each baseline, by name."""


@dataclass(frozen=True)
class BenchmarkTarget:
    """One way to run a model.

    `name` is a back end that runs the bundle `model`, or one of `BASELINES` with its weights.
    `device` is the index of a GPU. With `on_gpu`, the PyTorch baselines take that GPU if they find one.
    """

    model: str
    name: str
    precision: str
    threads: int
    on_gpu: bool = False
    device: int | None = None

    @property
    def is_baseline(self) -> bool:
        """Whether it is one of `BASELINES`."""
        return self.name in BASELINES

    @property
    def label(self) -> str:
        """Its title in reports, such as "eager PyTorch fp32"."""
        return f"{BASELINES.get(self.name, self.name)} {self.precision}"


def get_baseline_target(target: BenchmarkTarget, name: str, has_bf16: bool) -> BenchmarkTarget:
    """Return the baseline `name` for `target`. Only the tuned one runs in 16 bits, where the hardware can."""
    tuned_precision = "fp16" if target.on_gpu else "bf16" if has_bf16 else "fp32"
    return replace(target, name=name, precision=tuned_precision if name == "tuned" else "fp32")
