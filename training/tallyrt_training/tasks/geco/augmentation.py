"""Augmented scenes. Cached features cannot be flipped or rescaled, so these augmentations work on pixels."""

from __future__ import annotations

import io
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageEnhance, ImageOps
from scipy.spatial import KDTree

from tallyrt.core.boxes import Boxes, clip_boxes, get_box_centers, get_box_sizes, normalize_exemplars, shift_boxes
from tallyrt.core.images import Pixels, read_image
from tallyrt.core.protocols import SAM_INPUT_SIDE, get_protocol
from tallyrt.core.settings import MAX_EXEMPLARS, GeCoSettings
from tallyrt.datasets import LabeledImage
from tallyrt.errors import DataError, PromptError

# In network pixels.
_CROP_SIDE = 448
_DENSE_CROP_SIDE = 384
_TARGET_POINT_SPACING = 64


@dataclass(frozen=True)
class Scene:
    """An image and its labels, in image pixels, and the `scale` at which the network is to see it.

    `exemplar_sizes` includes the exemplars that a crop has removed. `object_sizes` has a (width, height) for each point
    if the labels are boxes, and is None otherwise.
    """

    pixels: Pixels
    scale: float
    points: NDArray[Any]
    exemplars: Boxes
    exemplar_sizes: NDArray[Any]
    object_sizes: NDArray[Any] | None = None


def load_scene(sample: LabeledImage) -> Scene:
    """Read the image of `sample`, and clip its labels to it. Raises `DataError` for an invalid exemplar."""
    pixels = sample.read_pixels()
    size = (pixels.shape[1], pixels.shape[0])
    exemplars = sample.exemplars
    if len(exemplars):
        try:
            exemplars = normalize_exemplars(exemplars[:MAX_EXEMPLARS], size)
        except PromptError as error:
            raise DataError(f"{sample.path}: {error}") from error
    points, object_sizes = sample.points, None
    if sample.boxes is not None:
        boxes = clip_boxes(sample.boxes, size)
        points, object_sizes = get_box_centers(boxes), get_box_sizes(boxes)
    points = np.clip(points, 0, np.array(size) - 0.5)
    return Scene(pixels, 1.0, points, exemplars, get_box_sizes(exemplars), object_sizes)


def sample_plain_scene(scene: Scene, settings: GeCoSettings, rng: np.random.Generator) -> Scene:
    """Return a randomly flipped and color-jittered crop of `scene`, near the scale that inference would select."""
    exemplar_sizes = scene.exemplar_sizes if len(scene.exemplar_sizes) else None
    inference_scale = get_protocol(settings).select_scale(scene.pixels.shape[1::-1], exemplar_sizes)
    scale = inference_scale * math.exp(rng.uniform(-0.35, 0.25))
    if rng.random() < 0.5:
        scene = _flip_scene(scene, axis=0)
    scene = _jitter_color(scene, rng)
    if rng.random() < 0.15:
        scene = _transpose_scene(scene)
    return _crop_scene(scene, scale, _get_crop_side(settings, _CROP_SIDE), rng)


def sample_dense_scene(scene: Scene, settings: GeCoSettings, rng: np.random.Generator) -> Scene:
    """Return a crop of `scene` downscaled and tiled, which has many small and blurred objects.

    Such scenes are rare in training sets and common in use.
    """
    scene = _jitter_color(scene, rng)
    target_object_side = math.exp(rng.uniform(math.log(5), math.log(22)))
    scene = _downscale_scene(scene, min(1.0, target_object_side / _compute_mean_exemplar_side(scene)), rng)
    scale = min(rng.uniform(16, 32) / _compute_mean_exemplar_side(scene), 4.5)
    crop_side = _get_crop_side(settings, _DENSE_CROP_SIDE)
    for axis in (0, 1):
        while scene.pixels.shape[1 - axis] * scale < crop_side:
            scene = _append_flipped_copy(scene, axis)
    if rng.random() < 0.3:
        scene = _transpose_scene(scene)
    return _crop_scene(scene, scale, crop_side, rng)


def crop_by_point_spacing(scene: Scene, settings: GeCoSettings, rng: np.random.Generator) -> Scene:
    """Return a crop of a scene with no exemplar, at a scale that gives its points a typical spacing."""
    min_scale = _CROP_SIDE / max(scene.pixels.shape[:2])  # fits the whole image
    spacing = compute_point_spacing(scene.points, default=_TARGET_POINT_SPACING / min_scale)
    scale = float(np.clip(_TARGET_POINT_SPACING / spacing, min_scale, max(min_scale, 4)))
    return _crop_scene(scene, scale, _get_crop_side(settings, _CROP_SIDE), rng)


def compute_point_spacing(points: NDArray[Any], default: float) -> float:
    """Return the median distance to the nearest neighbor, at least 1, or `default` for fewer than two `points`."""
    if len(points) < 2:
        return default
    distances, _ = KDTree(points).query(points, k=2)
    return max(float(np.median(distances[:, 1])), 1.0)


def generate_blank_scene(rng: np.random.Generator) -> Scene:
    """Return a scene with no objects: one color, with an optional gradient and optional sensor noise."""
    height, width = rng.integers(100, 400, size=2)
    color = rng.choice([0, 255, int(rng.integers(256))]) if rng.random() < 0.6 else rng.integers(256, size=3)
    gradient = np.linspace(0, rng.choice([0, 0, 40]), width)[:, None]
    noise = rng.normal(0, rng.choice([0, 0, 2, 8]), (height, width, 3))
    pixels = np.clip(color + gradient + noise, 0, 255).astype(np.uint8)
    return Scene(pixels, 1.0, np.empty((0, 2)), np.empty((0, 4)), np.empty((0, 2)))


def _get_crop_side(settings: GeCoSettings, tiled_side: int) -> int:
    return tiled_side if settings.protocol == "tiled" else SAM_INPUT_SIDE


def _compute_mean_exemplar_side(scene: Scene) -> float:
    return float(np.sqrt(scene.exemplar_sizes.prod(axis=1)).mean())


def _flip_scene(scene: Scene, axis: int) -> Scene:
    """Flip along `axis`, which is 0 for x and 1 for y."""
    length = scene.pixels.shape[1 - axis]
    points, exemplars = scene.points.copy(), scene.exemplars.copy()
    points[:, axis] = length - points[:, axis]
    exemplars[:, [axis, axis + 2]] = length - exemplars[:, [axis + 2, axis]]
    return replace(scene, pixels=np.flip(scene.pixels, 1 - axis), points=points, exemplars=exemplars)


def _transpose_scene(scene: Scene) -> Scene:
    pixels, exemplars = scene.pixels.swapaxes(0, 1), scene.exemplars[:, [1, 0, 3, 2]]
    object_sizes = None if scene.object_sizes is None else scene.object_sizes[:, ::-1]
    return Scene(pixels, scene.scale, scene.points[:, ::-1], exemplars, scene.exemplar_sizes[:, ::-1], object_sizes)


def _append_flipped_copy(scene: Scene, axis: int) -> Scene:
    """Double `scene` along `axis` (0 for x, 1 for y) with a copy that is flipped along the other axis."""
    flipped = _flip_scene(scene, 1 - axis)
    offset = np.eye(2)[axis] * scene.pixels.shape[1 - axis]
    return Scene(
        np.concatenate([scene.pixels, flipped.pixels], axis=1 - axis),
        scene.scale,
        np.concatenate([scene.points, flipped.points + offset]),
        np.concatenate([scene.exemplars, shift_boxes(flipped.exemplars, offset)]),
        scene.exemplar_sizes,
        None if scene.object_sizes is None else np.tile(scene.object_sizes, (2, 1)),
    )


def _jitter_color(scene: Scene, rng: np.random.Generator) -> Scene:
    image = Image.fromarray(scene.pixels[..., rng.permutation(3)] if rng.random() < 0.25 else scene.pixels)
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhancer(image).enhance(rng.uniform(0.75, 1.2))
    if rng.random() < 0.08:
        image = ImageOps.grayscale(image).convert("RGB")
    return replace(scene, pixels=np.asarray(image))


def _downscale_scene(scene: Scene, factor: float, rng: np.random.Generator) -> Scene:
    """Resize by `factor`, and add the artifacts of JPEG compression at a random quality."""
    original_size = np.array(scene.pixels.shape[1::-1])
    width, height = np.maximum(np.round(original_size * factor), 1).astype(int).tolist()
    jpeg = io.BytesIO()
    Image.fromarray(scene.pixels).resize((width, height)).save(jpeg, "JPEG", quality=int(rng.integers(65, 96)))
    pixels = read_image(jpeg.getvalue())
    ratio = (width, height) / original_size
    exemplars = scene.exemplars * np.tile(ratio, 2)
    object_sizes = None if scene.object_sizes is None else scene.object_sizes * ratio
    return Scene(pixels, 1.0, scene.points * ratio, exemplars, scene.exemplar_sizes * ratio, object_sizes)


def _crop_scene(scene: Scene, scale: float, max_side: int, rng: np.random.Generator) -> Scene:
    """Crop around a random object, to at most `max_side` network pixels on each axis at `scale`."""
    image_size = np.array(scene.pixels.shape[1::-1])
    crop_size = np.minimum(image_size, int(max_side / scale))
    anchor = rng.choice(scene.points) if len(scene.points) else image_size / 2
    x, y = corner = np.clip(anchor - crop_size * rng.uniform(0.1, 0.9, size=2), 0, image_size - crop_size).astype(int)
    pixels = np.ascontiguousarray(scene.pixels[y : y + crop_size[1], x : x + crop_size[0]])

    exemplars = shift_boxes(scene.exemplars, -corner)
    clipped = clip_boxes(exemplars, (crop_size[0], crop_size[1]))
    is_visible = get_box_sizes(clipped).prod(axis=1) > 0.8 * get_box_sizes(exemplars).prod(axis=1)
    is_visible &= (get_box_centers(clipped) > 0).all(axis=1)

    points = scene.points - corner
    is_inside = ((points >= 0) & (points < crop_size)).all(axis=1)
    object_sizes = None if scene.object_sizes is None else scene.object_sizes[is_inside]
    return Scene(pixels, scale, points[is_inside], clipped[is_visible], scene.exemplar_sizes, object_sizes)
