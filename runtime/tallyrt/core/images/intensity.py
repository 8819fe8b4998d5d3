"""The rule that maps samples of any numeric type and range to 8 bits.

No-data values and hot pixels do not affect the range. If the other values are rescaled 8-bit levels, those levels are
restored. If they fill a standard range, that range is used. Otherwise the lowest is black and the highest is white.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallyrt.errors import ImageError

type ValueRange = tuple[float, float]  # the values that map to black and to white

_STANDARD_WHITE_LEVELS = tuple(2**bits - 1 for bits in (1, 8, 10, 12, 14, 16))
_COMMON_SENTINELS = (-999, -9999, -99999, -32767, -32768, 32767, 65535)
_MIN_HUGE_SENTINEL = 1e30  # float32's extremes, and netCDF's fill value
_MAX_SENTINEL_COUNT = 4
_MIN_SENTINEL_GAP = 1 / 16  # as a fraction of the span of the other values
_MIN_AREA_PIXELS = 16  # fewer extreme values are hot or dead pixels, and not a no-data area or a spot
_MAX_OUTLIER_FRACTION = 0.001  # at each end of the range
_MAX_SEPARATED_FRACTION = 0.01  # of outliers that a gap separates from the other values, such as a hot column
_MIN_FLATTENING_RATIO = 3  # the span with outliers, divided by the span without them
_MAX_NOISE_SPAN = 10  # in interquartile ranges
_TEXTURE_LAGS = (2, 16)  # in pixels; demosaicing correlates the noise at lag 1
_MIN_TEXTURE_RATIO = 1.5
_TEXTURE_LINE_COUNT = 128
_MIN_DIFFERENCE_COUNT = 100
_FLOAT_OVERSHOOT = 0.3  # resampling and sharpening push a few float values out of range
_LEVEL_TOLERANCE = 0.3  # in 8-bit levels: the rounding error of integer and float16 samples
_SAMPLE_SIZE = 2**14


def scale_to_uint8(
    samples: NDArray[Any], no_data_value: float | None = None, is_inverted: bool = False
) -> NDArray[np.uint8]:
    """Map [height, width, channels] `samples` to 0..255, or to 255..0 if `is_inverted`. uint8 is not rescaled.

    Masked samples, NaN and `no_data_value` become black. Raises `ImageError` if no sample is valid.
    """
    values = np.asarray(samples)
    if values.dtype == np.uint8:
        return 255 - values if is_inverted else values
    is_missing = np.ma.getmask(samples)
    if no_data_value is not None:
        is_missing = is_missing | (values == no_data_value)
    values = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
    if is_missing.any():
        values = np.where(is_missing, np.nan, values)
    black, white = _find_channel_ranges(values, is_float=samples.dtype.kind == "f")
    return _map_range(values, white, black) if is_inverted else _map_range(values, black, white)


def scale_alpha(alpha: NDArray[Any]) -> NDArray[np.uint8]:
    """Map `alpha` to 0..255 from the smallest standard range that holds it."""
    alpha = np.asarray(alpha)
    if alpha.dtype == np.uint8:
        return alpha
    highest = float(np.fmax.reduce(alpha, axis=None))
    opaque = _get_standard_white(highest, alpha.dtype.kind == "f") or highest
    return _map_range(alpha.astype(np.float32), 0, opaque)


def _map_range(values: NDArray[Any], black: Any, white: Any) -> NDArray[np.uint8]:
    with np.errstate(over="ignore", invalid="ignore"):  # a sentinel may overflow, and is then clipped
        levels = values - np.asarray(black, values.dtype)
        levels *= np.asarray(255 / (white - black), values.dtype)
    levels += 0.5
    np.fmax(levels, 0, out=levels)  # also replaces NaN
    return np.minimum(levels, 255, out=levels).astype(np.uint8, order="C")


def _find_channel_ranges(values: NDArray[Any], is_float: bool) -> tuple[Any, Any]:
    """Return the black and white values: one pair, or arrays by channel if the image is standardized."""
    sample = _take_sample(values, values.min(), values.max())
    if standard_range := _find_exact_standard_range(sample):
        return standard_range
    finite, valid = (sample, sample) if _has_contiguous_extremes(sample) else _sort_values(values)
    if level_range := _find_level_range(finite) or _find_level_range(valid):
        return level_range
    if standard_range := _find_filled_standard_range(valid, is_float):
        return standard_range
    is_standardized = is_float and -valid[0] > _FLOAT_OVERSHOOT * valid[-1] > 0
    if is_standardized and values.shape[2] > 1:  # each channel has its own mean and standard deviation
        ranges = [_find_full_range(_sort_values(channel)[1]) for channel in np.dsplit(values, values.shape[2])]
        return tuple(np.transpose(ranges))
    return _find_full_range(valid)


def _find_full_range(valid: NDArray[Any]) -> ValueRange:
    """Return the extremes of the sorted `valid` values, or for a uniform image, the standard range that holds it."""
    low, high = float(valid[0]), float(valid[-1])
    if low < high:
        return low, high
    return 0, _get_standard_white(high) or high


def _get_standard_white(highest: float, may_overshoot: bool = False) -> int | None:
    tolerance = 1 + _FLOAT_OVERSHOOT * may_overshoot
    return next((white for white in _STANDARD_WHITE_LEVELS if highest <= white * tolerance), None)


def _take_sample(values: NDArray[Any], low: float, high: float) -> NDArray[np.float64]:
    """Return a sorted regular sample of `values` that includes its extremes `low` and `high`."""
    stride = values.size // _SAMPLE_SIZE | 1
    return np.sort(np.append(values.flat[::stride].astype(np.float64), [low, high]))


def _has_contiguous_extremes(sample: NDArray[Any]) -> bool:
    """Return whether no gap separates the extremes of the sorted `sample`, so that it may represent the image."""
    inner = _slice_between(sample, sample[0], sample[-1])
    if inner.size <= 2 * _MIN_AREA_PIXELS or not np.isfinite(sample).all():
        return False
    has_gap = max(inner[0] - sample[0], sample[-1] - inner[-1]) > _MIN_SENTINEL_GAP * (inner[-1] - inner[0])
    is_flattened = _get_span(sample) > _MIN_FLATTENING_RATIO * _get_span(
        _trim_extremes(sample, sample.size, _MAX_SEPARATED_FRACTION)
    )
    return not (has_gap or is_flattened) and _trim_extremes(sample, _MIN_AREA_PIXELS).size == sample.size


def _are_multiples(levels: NDArray[np.float64], step: float) -> bool:
    """Return whether the sorted `levels` are distinct multiples of `step`."""
    multiples = np.rint(levels / step)
    return bool(np.all(np.abs(levels / step - multiples) < _LEVEL_TOLERANCE) and np.all(np.diff(multiples) > 0))


def _find_exact_standard_range(sample: NDArray[Any]) -> ValueRange | None:
    """Return the range if the sorted `sample` holds 8-bit levels that were scaled or shifted to a standard range."""
    if sample[0] >= 0 and (white := _get_standard_white(sample[-1])):
        levels = np.unique(sample)
        for step in (white / 255, (white + 1) / 256):
            if _are_multiples(levels, step):
                return 0, 255 * step
    return None


def _find_level_range(valid: NDArray[Any]) -> ValueRange | None:
    """Return the range if the sorted `valid` values are 8-bit levels under any scale and offset."""
    low, high = float(valid[0]), float(valid[-1])
    levels = np.unique(_take_sample(valid, low, high))
    if standard_range := _find_exact_standard_range(levels):
        return standard_range
    if not 64 <= len(levels) <= 256:
        return None
    gaps = np.diff(levels)
    step_count = np.rint(gaps / np.median(gaps)).sum()
    step = (high - low) / step_count
    if not (128 <= step_count <= 255 and _are_multiples(levels - low, step)):
        return None
    return (0, 255 * step) if low >= 0 and high < 255.5 * step else (low, high)


def _find_filled_standard_range(valid: NDArray[Any], is_float: bool) -> ValueRange | None:
    """Return the standard range that holds the sorted `valid` values, if they reach half of it and span a quarter."""
    low, high = float(valid[0]), float(valid[-1])
    white = _get_standard_white(high, is_float)
    if white is None or high < white / 2 or high - low < white / 4:
        return None
    margin = valid.size // 50
    is_bulk_inside = valid[margin] >= -0.02 * white and valid[-1 - margin] <= 1.02 * white
    return (0, white) if is_bulk_inside and low >= -_FLOAT_OVERSHOOT * white else None


def _sort_values(values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the sorted finite `values`, and the valid ones among them: without sentinels and hot or dead pixels."""
    finite = valid = _slice_between(np.sort(values, axis=None), -_MIN_HUGE_SENTINEL, _MIN_HUGE_SENTINEL)
    if valid.size == 0:
        raise ImageError("the image has no valid pixel: every value is NaN, infinite or no-data")
    for _ in range(_MAX_SENTINEL_COUNT):
        previous_size = valid.size
        valid = _remove_sentinels(_remove_outliers(valid, values), values)
        if valid.size == previous_size:
            break
    return finite, valid


def _slice_between(ordered: NDArray[Any], low: float, high: float) -> NDArray[Any]:
    """Return the sorted values that lie strictly between `low` and `high`."""
    as_dtype = ordered.dtype.type  # a key of another type would make searchsorted convert the array
    return ordered[ordered.searchsorted(as_dtype(low), "right") : ordered.searchsorted(as_dtype(high))]


def _trim_extremes(valid: NDArray[Any], max_count: int, max_fraction: float = _MAX_OUTLIER_FRACTION) -> NDArray[Any]:
    """Remove up to `max_count` of the sorted `valid` values at each end, if they lie half a span beyond the others."""
    outlier_count = min(max_count, int(valid.size * max_fraction))
    low, high = float(valid[outlier_count]), float(valid[-1 - outlier_count])
    margin = (high - low) / 2
    inliers = _slice_between(valid, low - margin, high + margin)
    return inliers if inliers.size >= valid.size - 2 * outlier_count else valid


def _remove_outliers(valid: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
    """Remove the outliers of the sorted `valid` values, unless they are the only signal above the noise."""
    inliers = _trim_extremes(valid, valid.size, _MAX_SEPARATED_FRACTION)
    span = _get_span(inliers)
    if _slice_between(valid, float(inliers[0]) - span, float(inliers[-1]) + span).size != inliers.size:  # no gap
        inliers = _trim_extremes(valid, valid.size)
    if _get_span(valid) > _MIN_FLATTENING_RATIO * _get_span(inliers) and _has_texture(values, inliers):
        return inliers
    inliers = _trim_extremes(valid, _MIN_AREA_PIXELS)
    if inliers.size == valid.size:
        return valid
    quartile_index = inliers.size // 4
    has_spots = _get_span(inliers) > _MAX_NOISE_SPAN * _get_span(inliers[quartile_index : -quartile_index or None])
    return inliers if has_spots or _has_texture(values, inliers) else valid


def _get_span(ordered: NDArray[Any]) -> float:
    return float(ordered[-1]) - float(ordered[0])


def _has_texture(values: NDArray[Any], inliers: NDArray[Any]) -> bool:
    """Return whether the `values` within the range of the sorted `inliers` hold more than noise and shading.

    Second differences cancel smooth shading, and those of noise do not grow with the lag.
    """
    for image in (values, values.swapaxes(0, 1)):
        lines = image[:: len(image) // _TEXTURE_LINE_COUNT | 1].astype(np.float64)
        lines[(lines <= inliers[0]) | (lines >= inliers[-1])] = np.nan
        fine, coarse = (_measure_second_difference(lines, lag) for lag in _TEXTURE_LAGS)
        if coarse > _MIN_TEXTURE_RATIO * fine:
            return True
    return False


def _measure_second_difference(lines: NDArray[np.float64], lag: int) -> float:
    """Return the mean absolute second difference at `lag` along axis 1, or NaN if too few are finite."""
    differences = np.abs(lines[:, : -2 * lag] - 2 * lines[:, lag:-lag] + lines[:, 2 * lag :])
    differences = differences[np.isfinite(differences)]
    return float(differences.mean()) if differences.size >= _MIN_DIFFERENCE_COUNT else np.nan


def _remove_sentinels(valid: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
    """Remove the lowest and the highest of the sorted `valid` values, if they mark no-data or saturated areas."""
    inner = _slice_between(valid, valid[0], valid[-1])
    if inner.size == 0 or inner[0] == inner[-1]:
        return valid
    min_gap = _MIN_SENTINEL_GAP * (inner[-1] - inner[0])
    has_low_sentinel = inner[0] - valid[0] > min_gap and _is_sentinel(valid[0], values, inner)
    has_high_sentinel = valid[-1] - inner[-1] > min_gap and _is_sentinel(valid[-1], values, inner)
    return _slice_between(valid, valid[0] if has_low_sentinel else -np.inf, valid[-1] if has_high_sentinel else np.inf)


def _is_sentinel(value: float, values: NDArray[Any], inner: NDArray[Any]) -> bool:
    """Return whether `value`, which is separated from the sorted `inner` values, is neither background nor objects.

    It is a sentinel if it is conventional, borders one area, or fills under half of `values`: in one area, or in any
    layout if the remainder has texture.
    """
    if value in _COMMON_SENTINELS or abs(value) >= 2**31 - 1:
        return True
    is_value = (values == value).any(axis=2)
    is_minority = _MIN_AREA_PIXELS <= np.count_nonzero(is_value) < is_value.size / 2
    if is_minority and (_is_solid(is_value) or _has_texture(values, inner)):
        return True
    covers_edge = any(edge.mean() > 0.5 for edge in (is_value[0], is_value[-1], is_value[:, 0], is_value[:, -1]))
    return covers_edge and _is_solid(~is_value & np.isfinite(values[..., 0]))


def _is_solid(mask: NDArray[np.bool_]) -> bool:
    """Return whether `mask` is one area of several pixels, with few holes, that fills a third of its bounding box."""
    rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    if rows.size == 0:
        return False
    box = mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    row_extents = box.shape[1] - box.argmax(axis=1) - box[:, ::-1].argmax(axis=1)  # an empty row counts in full
    return bool(np.count_nonzero(box) >= max(0.8 * row_extents.sum(), box.size / 3, _MIN_AREA_PIXELS))
