"""The request handlers, which run in the worker threads."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from tallyrt.core.count_options import CountOptions
from tallyrt.core.encoded import Encoded
from tallyrt.core.images import Pixels
from tallyrt.core.prompt import Prompt, measure_prompt_file
from tallyrt.core.settings import MAX_EXEMPLARS
from tallyrt.counters.base import Counter
from tallyrt.errors import PromptError
from tallyrt.outputs.formats import result_to_json
from tallyrt.outputs.overlay import draw_overlay
from tallyrt.samples import COINS

from .cache import ImageCache
from .forms import CacheImageForm, CountForm, ImageForm, PromptForm
from .images import decode_upload, encode_data_url
from .limits import Limits
from .scheduler import INPUT_PIXEL_LIMITS, Job

_MAX_FILE_BYTES_PER_PIXEL = 8  # 16-bit RGBA; a larger file is scheduled by its size
_IMAGE_PIXELS_PER_TILE_PIXEL = 32  # the approximate cost of reducing an image and drawing on it


def warm_up_counter(counter: Counter, refine: str) -> None:
    """Run every stage of `counter` once."""
    image = counter.encode(COINS.path)
    if counter.supports_exemplars:
        counter.count(image, COINS.exemplars, refine=refine)
    if counter.supports_zero_shot or counter.produces_density:
        counter.count(image, refine=refine)


def _read_prompt(upload: UploadFile, job: Job) -> Prompt:
    """Read an uploaded prompt, which is scheduled as an RGB image of its size."""
    job.reserve_input((upload.size or 0) / 3)
    job.reserve_input(measure_prompt_file(upload.file, "`prompt`") / 3)
    return Prompt.read(upload.file, "`prompt`")


@dataclass(frozen=True)
class Service:
    """Handles validated forms. Each handler reports its work to its `Job`, which schedules and cancels it."""

    counter: Counter
    default_refine: str
    limits: Limits
    cache: ImageCache

    def describe_model(self) -> dict[str, Any]:
        """Return the body of GET /model."""
        counter, bundle = self.counter, self.counter.bundle
        return {
            "model": bundle.model,
            "backend": counter.backend,
            "precision": counter.precision,
            "density": counter.produces_density,
            "zero_shot": counter.supports_zero_shot,
            "floor": bundle.settings.floor,
            "max_exemplars": MAX_EXEMPLARS if counter.supports_exemplars else 0,
            "max_megapixels": self.limits.max_megapixels,
            "max_tile_megapixels": self.limits.max_tile_megapixels,
            "count_timeout_seconds": self.limits.count_timeout_seconds,
            "max_upload_mb": self.limits.max_upload_mb,
        }

    def cache_image(self, form: CacheImageForm, job: Job) -> Response:
        """Handle POST /images."""
        pixels = self._decode_image(form.image, job)
        image_id = self.cache.add_image(form.image.filename or "", Encoded(pixels))
        body = {"image_id": image_id, "width": pixels.shape[1], "height": pixels.shape[0]}
        if form.preview:
            body["preview"] = encode_data_url(Image.fromarray(pixels))
        return JSONResponse(body)

    def count_objects(self, form: CountForm, job: Job) -> Response:
        """Handle POST /count."""
        if form.boxes and form.prompt:
            raise PromptError("give either boxes or a prompt, not both")
        options = CountOptions(
            masks=form.masks, threshold=form.threshold, refine=form.refine or self.default_refine, scale=form.scale
        )
        self.counter.validate_options(options, has_exemplars=bool(form.boxes or form.prompt))
        prompt = _read_prompt(form.prompt, job) if form.prompt else None
        with self._open_image(form, job) as (file_name, image):
            result = self.counter.count_with_options(image, options, form.boxes, prompt)
        body = result_to_json(file_name, result)
        if form.overlay:
            body["overlay"] = encode_data_url(draw_overlay(image, result, form.boxes))
        return JSONResponse(body)

    def create_prompt(self, form: PromptForm, job: Job) -> Response:
        """Handle POST /prompt."""
        with self._open_image(form, job) as (_, image):
            content = self.counter.prompt(image, form.boxes).to_bytes()
        headers = {"Content-Disposition": 'attachment; filename="exemplars.prompt"'}
        return Response(content, headers=headers, media_type="application/octet-stream")

    @contextmanager
    def _open_image(self, form: ImageForm, job: Job) -> Iterator[tuple[str, Encoded]]:
        """Yield the file name and the image that `form` uploads or refers to."""
        if form.image and form.image_id is None:
            uploaded_image = Encoded(self._decode_image(form.image, job), retains_features=False)
            yield form.image.filename or "", self._bind_to_job(uploaded_image, job)
        elif form.image_id and form.image is None:
            with self.cache.borrow_image(form.image_id) as (file_name, cached_image):
                job.reserve_input(math.prod(cached_image.size))  # after an eviction, only this request holds it
                yield file_name, self._bind_to_job(cached_image, job)
        else:
            raise HTTPException(422, "give either `image` or `image_id`")

    def _decode_image(self, upload: UploadFile, job: Job) -> Pixels:
        """Decode under ascending pixel limits, so that `job` waits in the queue for the image's size first.

        An image above a limit is rejected from its header, which costs no decoding.
        """
        job.reserve_input((upload.size or 0) / _MAX_FILE_BYTES_PER_PIXEL)
        for pixel_limit in INPUT_PIXEL_LIMITS:
            if pixel_limit >= self.limits.max_megapixels * 1e6:
                break
            try:
                return decode_upload(upload.file, pixel_limit / 1e6)
            except HTTPException as error:
                if error.status_code != 413:
                    raise
            upload.file.seek(0)
            job.reserve_input(pixel_limit + 1)
        return decode_upload(upload.file, self.limits.max_megapixels)

    def _bind_to_job(self, image: Encoded, job: Job) -> Encoded:
        """Return a view of `image`, with the same features, whose counts obey the budget and yield to `job`."""
        job.add_work(math.prod(image.size) // _IMAGE_PIXELS_PER_TILE_PIXEL)
        max_tile_pixels = self.limits.max_tile_megapixels * 1e6
        return replace(image, max_tile_pixels=max_tile_pixels, on_work=job.add_work, check_cancelled=job.yield_turn)
