"""Interval arithmetic for tensors whose elements may be infinite or NaN."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Interval:
    """Bounds on every element that is not NaN. An infinite bound may be attained."""

    low: float
    high: float
    may_be_nan: bool = False

    @classmethod
    def from_values(cls, *values: float, may_be_nan: bool = False) -> Self:
        """Return the smallest interval that contains `values` and has `may_be_nan`. A NaN value makes it unbounded."""
        if any(map(math.isnan, values)):
            return cls(-math.inf, math.inf, True)
        return cls(min(values), max(values), may_be_nan)

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    @property
    def is_finite(self) -> bool:
        return self.magnitude < math.inf and not self.may_be_nan

    def __contains__(self, number: float) -> bool:
        return self.low <= number <= self.high

    def __neg__(self) -> "Interval":
        return Interval(-self.high, -self.low, self.may_be_nan)

    def __or__(self, other: "Interval") -> "Interval":
        return Interval(min(self.low, other.low), max(self.high, other.high), self.may_be_nan or other.may_be_nan)

    def __add__(self, other: "Interval") -> "Interval":
        cancels = math.isnan(self.low + other.high) or math.isnan(self.high + other.low)
        may_be_nan = self.may_be_nan or other.may_be_nan or cancels
        return Interval.from_values(self.low + other.low, self.high + other.high, may_be_nan=may_be_nan)

    def __mul__(self, other: "Interval") -> "Interval":
        zero_times_infinity = any(0 in a and b.magnitude == math.inf for a, b in ((self, other), (other, self)))
        products = (a * b for a in (self.low, self.high) for b in (other.low, other.high))
        return Interval.from_values(*products, may_be_nan=self.may_be_nan or other.may_be_nan or zero_times_infinity)

    def map_monotonic(self, function: Callable[[Any], Any]) -> "Interval":
        """Return the image under a monotonic NumPy `function`."""
        with np.errstate(all="ignore"):
            return Interval.from_values(
                *function(np.array([self.low, self.high], float)).tolist(), may_be_nan=self.may_be_nan
            )

    def get_absolute(self) -> "Interval":
        """Return the interval of the absolute values."""
        return Interval(max(self.low, -self.high, 0), self.magnitude, self.may_be_nan)

    def get_reciprocal(self) -> "Interval":
        """Return the interval of the reciprocals."""
        return Interval(-math.inf, math.inf, self.may_be_nan) if 0 in self else self.map_monotonic(np.reciprocal)

    def sum_terms(self, count: float) -> "Interval":
        """Return the interval of a sum of up to `count` such elements."""
        may_overflow = not self.magnitude * count < _FLOAT32_MAX  # partial sums may then be infinities of either sign
        return Interval(min(self.low, 0) * count, max(self.high, 0) * count, self.may_be_nan or may_overflow)

    def average_terms(self, count: float) -> "Interval":
        """Return the interval of a mean of up to `count` such elements, which is computed from their sum."""
        return self if self.sum_terms(count).is_finite else UNBOUNDED


UNBOUNDED = Interval(-math.inf, math.inf, True)
ZERO, ONE = Interval(0, 0), Interval(1, 1)
