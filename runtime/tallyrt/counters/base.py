"""The interface of every counter."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

from numpy.typing import ArrayLike

from tallyrt.backends.base import Backend
from tallyrt.core.bundle import Bundle
from tallyrt.core.count_options import CountOptions
from tallyrt.core.encoded import Encoded
from tallyrt.core.images import ImageSource, read_host_or_device_image
from tallyrt.core.prompt import Prompt
from tallyrt.core.result import Result
from tallyrt.errors import Error, PromptError


class Counter(ABC):
    """Counts objects; `tallyrt.load` makes one. It keeps no per-image state, and may be called from several threads.

    It pickles as its bundle's path and load options. Unpickling raises `BundleError` if the weights have changed.
    """

    loader: Callable[..., "Counter"] | None = None
    """A picklable function that loads this counter again: `loading.reload_counter` with its arguments bound."""

    def __init__(self, bundle: Bundle, backend: Backend) -> None:
        self.bundle, self._backend = bundle, backend

    def __reduce__(self) -> tuple[Any, ...]:
        return self.get_loader(), ()

    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))  # by default, `copy` would call the loader
        vars(duplicate).update(vars(self))
        return duplicate

    def get_loader(self) -> Callable[..., "Counter"]:
        """Return `loader`. Raises `Error` if there is none."""
        if self.loader is None:
            raise Error("only a counter that tallyrt.load returned can be pickled or sent to another process")
        return self.loader

    @property
    def backend(self) -> str:
        """The name of the back end."""
        return self._backend.name

    @property
    def precision(self) -> str:
        """The precision that the back end runs in."""
        return self._backend.precision

    @property
    def on_gpu(self) -> bool:
        """Whether the back end is one for GPUs."""
        return self._backend.on_gpu

    @property
    def device(self) -> int | None:
        """The index of the GPU that it runs on, or None on the CPU."""
        return self._backend.device_index

    @property
    def supports_exemplars(self) -> bool:
        """Whether `count` takes exemplar boxes and prompts."""
        return self.bundle.supports_exemplars

    @property
    def supports_zero_shot(self) -> bool:
        """Whether `count` can choose what to count by itself. GauNet cannot: it counts what it was trained on."""
        return self.bundle.supports_zero_shot

    @property
    def produces_density(self) -> bool:
        """Whether results have a density map and points, instead of boxes and masks."""
        return self.bundle.produces_density

    def encode(self, image: ImageSource | Encoded) -> Encoded:
        """Copy an image for several prompts or thresholds: each scale that they need is then encoded only once."""
        return image if isinstance(image, Encoded) else Encoded(read_host_or_device_image(image).copy())

    @abstractmethod
    def prompt(self, image: ImageSource | Encoded, boxes: ArrayLike) -> Prompt:
        """Return a prompt for other images, from 1 to 32 exemplar boxes (x1, y1, x2, y2) in this one."""

    @abstractmethod
    def adopt(self, prompt: Prompt, size: tuple[int, int]) -> Prompt:
        """Rebuild a prompt of other weights from its crops, for images of about `size`. `count` does so if it must."""

    def count(
        self,
        image: ImageSource | Encoded,
        boxes: ArrayLike | None = None,
        *,
        prompt: Prompt | None = None,
        masks: bool = False,
        threshold: float | None = None,
        refine: str = "window",
        scale: float | None = None,
    ) -> Result:
        """Count the objects in an image.

        GeCo counts what `boxes` or `prompt` show or, with neither, the most frequent kind of object. GauNet counts what
        it was trained on.

        Args:
            image: A path, bytes, a PIL image, an RGB array on the host or a GPU, or the result of `encode`.
            boxes: 1 to 32 exemplars (x1, y1, x2, y2), in pixels of the upright image.
            prompt: Exemplars from another image, instead of `boxes`.
            masks: Whether GeCo also segments each object.
            threshold: Keeps the boxes or points whose confidence exceeds it, instead of the model's own rule.
            refine: Runs SAM's decoder in a "window" around each box, on the "full" tile, or ("none") not at all.
            scale: The factor by which GauNet first resizes the image.

        Raises:
            ImageError: The image is unreadable, or needs too many tile pixels at its scale.
            PromptError: The boxes, the prompt or an option is invalid for this model.
            BackendError: The back end failed.
        """
        options = CountOptions(masks=masks, threshold=threshold, refine=refine, scale=scale)
        return self.count_with_options(image, options, boxes, prompt)

    def count_with_options(
        self,
        image: ImageSource | Encoded,
        options: CountOptions,
        boxes: ArrayLike | None = None,
        prompt: Prompt | None = None,
    ) -> Result:
        """Count as `count` does, with its keyword arguments in `options`."""
        self.validate_options(options, has_exemplars=boxes is not None or prompt is not None)
        if boxes is not None and prompt is not None:
            raise PromptError("give either boxes or a prompt, not both")
        return self._count_objects(image, options, boxes, prompt)

    @abstractmethod
    def validate_options(self, options: CountOptions, has_exemplars: bool) -> None:
        """Raise `PromptError` if this model cannot count with `options`, whatever the image."""

    @abstractmethod
    def _count_objects(
        self, image: ImageSource | Encoded, options: CountOptions, boxes: ArrayLike | None, prompt: Prompt | None
    ) -> Result:
        """Count with validated arguments."""


def wrap_for_single_use(image: ImageSource | Encoded) -> Encoded:
    """Return `image` if it is encoded. Otherwise wrap it, with no copy and no retention of its features."""
    return image if isinstance(image, Encoded) else Encoded(read_host_or_device_image(image), retains_features=False)
