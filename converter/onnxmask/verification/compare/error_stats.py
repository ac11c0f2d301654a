"""Measures the error between two outputs. NaN equals NaN, and 0.0 equals -0.0."""

import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from onnxmask.analysis.value_info import Array
from onnxmask.verification.arrays import to_native

_MIN_MASK_MAGNITUDE = 1e4  # larger values are mask values, which say nothing about the scale of the others
_CHUNK_SIZE = 1 << 20


class ErrorStats(NamedTuple):
    """The error of an output. It is infinite for a difference in a shape, an integer, a NaN or an infinity."""

    max_error: float = 0.0  # relative to the output's scale
    norm_error: float = 0.0  # the norm of the errors, relative to the output's norm
    cosine: float = 1.0

    @property
    def reported_error(self) -> float:
        """Return `max_error`, or `norm_error` if that is infinite."""
        return self.max_error if self.max_error < math.inf else self.norm_error

    def merge(self, other: "ErrorStats") -> "ErrorStats":
        """Return the worse of each statistic between this and `other`."""
        return ErrorStats(
            max(self.max_error, other.max_error), max(self.norm_error, other.norm_error), min(self.cosine, other.cosine)
        )


_INCOMPARABLE = ErrorStats(math.inf, math.inf, 0.0)


def _compare_equal(a: Array, b: Array) -> Array:
    return np.asarray((a == b) | ((a != a) & (b != b)))


def _compute_scale(expected: Array) -> float:
    """Return the largest magnitude other than mask values, but at least the smallest normal number."""
    magnitudes = np.abs(to_native(expected))
    min_normal = float(ml_dtypes.finfo(expected.dtype).tiny)  # type: ignore[no-untyped-call]
    return float(np.max(magnitudes, where=magnitudes < _MIN_MASK_MAGNITUDE, initial=min_normal))


def _is_float(x: Array) -> bool:
    return to_native(x[:0] if x.ndim else x).dtype.kind == "f"


def _compute_relative_errors(a: Array, b: Array, scale: float) -> Array:
    errors = np.abs(a - b) / np.maximum(np.abs(a), scale)
    return np.where(_compare_equal(a, b), 0, np.nan_to_num(errors, nan=np.inf, posinf=np.inf))


def _compute_float_stats(expected: Array, actual: Array) -> ErrorStats:
    scale, max_error, non_finite_count, sums = _compute_scale(expected), 0.0, 0, np.zeros(4)
    for start in range(0, expected.size, _CHUNK_SIZE):
        a, b = (array[start : start + _CHUNK_SIZE].astype(np.float64) for array in (expected, actual))
        errors = _compute_relative_errors(a, b, scale)
        is_finite = np.isfinite(errors)
        max_error = max(max_error, float(errors.max()))
        non_finite_count = non_finite_count + int(np.count_nonzero(~is_finite))
        a, b = (np.where(is_finite & np.isfinite(a), array / np.maximum(np.abs(a), scale), 0) for array in (a, b))
        sums += [np.square(a - b).sum(), np.square(a).sum(), np.square(b).sum(), (a * b).sum()]
    squared_error, expected_squared, actual_squared, dot_product = map(float, sums)
    norm_error = math.sqrt(squared_error / max(expected_squared, 1)) + math.sqrt(non_finite_count / expected.size)
    return ErrorStats(
        max_error,
        norm_error,
        dot_product / math.sqrt(expected_squared * actual_squared)
        if expected_squared * actual_squared
        else float(expected_squared == actual_squared),
    )


def _are_equal_length_lists(expected: Any, actual: Any) -> bool:
    return isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual)


def compute_error_stats(expected: Any, actual: Any) -> ErrorStats:
    """Return the error of `actual` against `expected`, which may be tensors, sequences, maps or None."""
    if _are_equal_length_lists(expected, actual):
        total = ErrorStats()
        for item_stats in map(compute_error_stats, expected, actual):
            total = total.merge(item_stats)
        return total
    if isinstance(expected, dict) and isinstance(actual, dict) and expected.keys() == actual.keys():
        return compute_error_stats(np.array(list(expected.values())), np.array([actual[key] for key in expected]))
    if not (isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray)):
        return ErrorStats() if expected is None and actual is None else _INCOMPARABLE
    if (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
        return _INCOMPARABLE
    with np.errstate(all="ignore"):
        mismatch_count = expected.size - np.count_nonzero(_compare_equal(to_native(expected), to_native(actual)))
        if mismatch_count and _is_float(expected):
            return _compute_float_stats(expected.ravel(), actual.ravel())
    return ErrorStats(math.inf, math.sqrt(mismatch_count / expected.size)) if mismatch_count else ErrorStats()


def describe_difference(expected: Any, actual: Any, tolerance: float) -> str:
    """Return a message that says how `actual` differs from `expected` by more than `tolerance`."""
    if _are_equal_length_lists(expected, actual):
        return describe_difference(
            *max(zip(expected, actual, strict=True), key=lambda pair: compute_error_stats(*pair)), tolerance
        )
    if not (isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray)):
        return "differs in its type, its length or its entries"
    if (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
        return f"is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    a, b = to_native(expected), to_native(actual)
    with np.errstate(all="ignore"):
        errors = (
            _compute_relative_errors(a, b, _compute_scale(expected))
            if _is_float(expected)
            else np.where(_compare_equal(a, b), 0, np.inf)
        )
        count = np.count_nonzero(errors > tolerance) or np.count_nonzero(errors)
    worst_index = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
    text = f"differs in {count} of {a.size} elements: at {list(worst_index)} "
    text += f"it is {b.item(worst_index)!r}, not {a.item(worst_index)!r}"
    if tolerance and np.isfinite(errors.max()):
        text += f", an error of {errors.max():.1g} of its scale where {tolerance:.1g} is allowed"
    return text


def pad_to_size(array: Array, axis: int, size: int) -> Array:
    """Return the first `size` rows of `array` along `axis`, padded with zeros to that size."""
    rows = np.moveaxis(array, axis, 0)[:size]
    padded = np.full((size, *rows.shape[1:]), "" if array.dtype == object else 0, array.dtype)
    padded[: len(rows)] = rows
    return np.moveaxis(padded, 0, axis)
