"""The options of a count, apart from the image and what to count in it."""

from dataclasses import dataclass

from tallyrt.errors import PromptError

REFINEMENTS = ("window", "full", "none")


@dataclass(frozen=True, kw_only=True)
class CountOptions:
    """The keyword arguments of `Counter.count`. Raises `PromptError` for a value that no model accepts."""

    masks: bool = False
    threshold: float | None = None
    refine: str = "window"
    scale: float | None = None

    def __post_init__(self) -> None:
        if self.refine not in REFINEMENTS:
            raise PromptError(f"unknown refinement {self.refine!r}; choose from: {', '.join(REFINEMENTS)}")
        if self.threshold is not None and not 0 < self.threshold <= 1:
            raise PromptError(f"threshold must be above 0 and at most 1, got {self.threshold}")
