"""GeCo's counter: chooses the scale and the prototypes, and runs the pipeline."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tallyrt.backends.base import Backend
from tallyrt.core.boxes import Boxes, clip_boxes, get_box_sizes, normalize_exemplars
from tallyrt.core.bundle import Bundle
from tallyrt.core.count_options import CountOptions
from tallyrt.core.encoded import Encoded, FeatureCache
from tallyrt.core.images import ImageSource
from tallyrt.core.prompt import Prompt, build_crop_atlas
from tallyrt.core.protocols import get_protocol
from tallyrt.core.result import Result
from tallyrt.core.settings import GeCoSettings
from tallyrt.core.tiling import Size, compute_scaled_size
from tallyrt.counters.base import Counter, wrap_for_single_use
from tallyrt.errors import PromptError
from tallyrt.utils.timing import Timings, record_time

from .pipeline import PeakThreshold, Pipeline


class GeCoCounter(Counter):
    """Counts what a few exemplars show, with boxes and masks."""

    def __init__(self, bundle: Bundle, backend: Backend, pipeline_type: type[Pipeline] = Pipeline) -> None:
        super().__init__(bundle, backend)
        assert isinstance(bundle.settings, GeCoSettings)
        self.settings, self.protocol, self.pipeline_type = bundle.settings, get_protocol(bundle.settings), pipeline_type

    def derive_counter(
        self, *, settings: GeCoSettings | None = None, pipeline_type: type[Pipeline] | None = None
    ) -> GeCoCounter:
        """Return a counter on the same back end, with other thresholds or with a subclass of the pipeline."""
        bundle = replace(self.bundle, settings=settings or self.settings)
        return GeCoCounter(bundle, self._backend, pipeline_type or self.pipeline_type)

    def prompt(self, image: ImageSource | Encoded, boxes: ArrayLike) -> Prompt:
        self._require_exemplar_support()
        encoded = wrap_for_single_use(image)
        exemplars = normalize_exemplars(boxes, encoded.size)
        pipeline = self.create_pipeline(encoded, exemplars, max_tile_count=len(exemplars))
        prototypes = pipeline.compute_prototypes(exemplars * pipeline.image.scale)
        atlas = build_crop_atlas(np.asarray(encoded.pixels), exemplars)
        return Prompt(prototypes, get_box_sizes(exemplars), pipeline.image.scale, self.bundle.weights_hash, *atlas)

    def adopt(self, prompt: Prompt, size: tuple[int, int]) -> Prompt:
        scale = self._select_prompt_scale(prompt, size)
        if prompt.weights_hash == self.bundle.weights_hash:
            return prompt
        prototypes = self._compute_sheet_prototypes(prompt, Encoded(prompt.sheet), scale)
        return replace(prompt, prototypes=prototypes, scale=scale, weights_hash=self.bundle.weights_hash)

    def validate_options(self, options: CountOptions, has_exemplars: bool) -> None:
        if options.masks and options.refine == "none":
            raise PromptError("masks come from refinement, so they cannot go with refine 'none'")
        if options.scale is not None:
            raise PromptError(
                f"scale must be None for {self.bundle.model}, got {options.scale}: "
                "GeCo derives it from the exemplar sizes"
            )
        if has_exemplars:
            self._require_exemplar_support()
        elif not self.supports_zero_shot:
            raise PromptError(f"the weights in {self.bundle.path} count few-shot only: give boxes or a prompt")

    def create_pipeline(
        self,
        encoded: Encoded,
        exemplars: Boxes | None = None,
        *,
        scale: float | None = None,
        timings: Timings | None = None,
        max_tile_count: int | None = None,
    ) -> Pipeline:
        """Return the stages for an image at `scale`, which by default suits `exemplars` or zero-shot's first pass.

        Raises `WorkLimitError` if the pass is too large. `max_tile_count` is for a pass that encodes only some tiles.
        """
        if scale is None:
            scale = self.protocol.select_scale(encoded.size, None if exemplars is None else get_box_sizes(exemplars))
        scale = self.protocol.limit_scale(encoded.size, scale)
        tile_count, tile_area = self.protocol.measure_tiles(compute_scaled_size(encoded.size, scale))
        encoded.begin_pass(min(tile_count, max_tile_count or tile_count) * tile_area, scale)
        return self.pipeline_type(self._backend, self.protocol, encoded, scale, {} if timings is None else timings)

    def _select_prompt_scale(self, prompt: Prompt, size: Size) -> float:
        """Return the scale at which these weights count `prompt` in an image of `size`."""
        if not isinstance(prompt, Prompt):
            raise PromptError(f"prompt must come from Counter.prompt or Prompt.load, got a {type(prompt).__name__}")
        if prompt.weights_hash == self.bundle.weights_hash:
            return prompt.scale
        self._require_exemplar_support()
        return self.protocol.select_scale(size, prompt.exemplar_sizes)

    def _compute_sheet_prototypes(self, prompt: Prompt, sheet: Encoded, scale: float) -> NDArray[np.float32]:
        """Return the prototypes for images at `scale`, from `sheet`, which holds the crops of `prompt`."""
        pipeline = self.create_pipeline(sheet, scale=scale / prompt.sheet_scale, max_tile_count=len(prompt.sheet_boxes))
        return pipeline.compute_prototypes(prompt.sheet_boxes * pipeline.image.scale)

    def _require_exemplar_support(self) -> None:
        if not self.supports_exemplars:
            raise PromptError(f"the weights in {self.bundle.path} count zero-shot only: give no boxes or prompt")

    def _count_objects(
        self, image: ImageSource | Encoded, options: CountOptions, boxes: ArrayLike | None, prompt: Prompt | None
    ) -> Result:
        timings = Timings()
        with record_time(timings, "total"):
            with record_time(timings, "read"):
                encoded = wrap_for_single_use(image)
            pipeline, prototypes = self._prepare_pipeline(encoded, boxes, prompt, timings)
            threshold = self._get_peak_threshold(options.threshold, is_zero_shot=boxes is None and prompt is None)
            detections = pipeline.detect_objects(prototypes, threshold, options)
            xyxy = clip_boxes(detections.boxes / pipeline.image.scale, encoded.size).astype(np.float32)
            masks = [mask for mask in detections.masks if mask is not None] if options.masks else None
        return Result(xyxy, detections.scores.astype(np.float32), masks, encoded.size, timings)

    def _get_peak_threshold(self, threshold: float | None, is_zero_shot: bool) -> PeakThreshold:
        if threshold is not None:
            return PeakThreshold(threshold, 0.0)
        return PeakThreshold(
            self.settings.floor, self.settings.zero_shot_ratio if is_zero_shot else self.settings.ratio
        )

    def _prepare_pipeline(
        self, encoded: Encoded, boxes: ArrayLike | None, prompt: Prompt | None, timings: Timings
    ) -> tuple[Pipeline, NDArray[Any] | None]:
        """Return the pipeline of the final pass, and its prototypes. None means each tile's zero-shot prototype."""
        if prompt is not None:
            prompt_scale = self._select_prompt_scale(prompt, encoded.size)
            pipeline = self.create_pipeline(encoded, scale=prompt_scale, timings=timings)
            if prompt.weights_hash == self.bundle.weights_hash:
                return pipeline, prompt.prototypes
            sheet = replace(encoded, pixels=prompt.sheet, cache=FeatureCache())  # with the image's limit and callbacks
            return pipeline, self._compute_sheet_prototypes(prompt, sheet, prompt_scale)
        if boxes is None:
            scale, exemplars = self._run_zero_shot_pass(encoded, timings)
        else:
            scale, exemplars = None, normalize_exemplars(boxes, encoded.size)
        pipeline = self.create_pipeline(encoded, exemplars, scale=scale, timings=timings)
        return pipeline, None if exemplars is None else pipeline.compute_prototypes(exemplars * pipeline.image.scale)

    def _run_zero_shot_pass(self, encoded: Encoded, timings: Timings) -> tuple[float | None, Boxes | None]:
        """Zero-shot runs twice, first to learn the objects' size. Return the second pass's scale and exemplars."""
        # The second pass may have the same scale, and then reuses the features.
        pipeline = self.create_pipeline(replace(encoded, retains_features=True), timings=timings)
        detections = pipeline.detect_objects(None, self._get_peak_threshold(None, is_zero_shot=True), CountOptions())
        detections = detections[np.flatnonzero((get_box_sizes(detections.boxes) >= 1).all(axis=1))]
        if len(detections.boxes) == 0:
            return pipeline.image.scale, None
        return self.protocol.plan_second_pass(detections, pipeline.image.scale, encoded.size)
