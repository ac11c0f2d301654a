"""Decides whether outputs agree. Copied data must be equal, and arithmetic may round or drift as the source does."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxmask.report import COUNT_SUFFIX
from onnxmask.verification.arrays import is_informative
from onnxmask.verification.compare.error_stats import ErrorStats, compute_error_stats, describe_difference, pad_to_size

type Outputs = Mapping[str, Any]

_DRIFT_FACTOR = 4  # the tolerance, in multiples of the source's own drift
_MAX_INFORMATIVE_ERROR = 0.7  # a norm error close to that of an output of zeros


@dataclass
class Comparator:
    """Compares the outputs of successive runs, and accumulates their errors.

    The drift of an output is its error between two equally valid runs of the source.
    """

    tolerances: Mapping[str, float]  # by output name; other outputs must be exact
    allows_drift: bool = True  # whether the source's own drift may increase the tolerances
    pad_to: int | None = None
    fixed_axes: Mapping[str, Collection[int]] = field(
        default_factory=dict
    )  # by output name, axes that cannot be padded
    worst: ErrorStats = field(default_factory=ErrorStats)
    drift: float = 0.0  # the largest drift that was needed to accept an error
    compared: set[str] = field(default_factory=set)  # outputs compared on data that is neither empty nor all NaN
    unstable: set[str] = field(default_factory=set)  # outputs whose drift was too large for a comparison in some run
    unstable_errors: dict[str, list[tuple[ErrorStats, ErrorStats]]] = field(
        default_factory=dict
    )  # their (error, drift) pairs
    inferred_pad_to: int | None = None  # without `pad_to`, the size of the first padded output

    @property
    def is_vacuous(self) -> bool:
        """Return whether an output of zeros would be within the tolerance."""
        return self.max_tolerance >= 1

    @property
    def max_tolerance(self) -> float:
        """Return the largest error that any output was allowed."""
        return max([_DRIFT_FACTOR * self.drift, *self.tolerances.values()])

    def _pad_expected(self, name: str, expected: Any, outputs: Outputs) -> Any:
        """Return the padded rows and the row count that `outputs` must hold for the output `name`."""
        actual, count = outputs[name], outputs[name + COUNT_SUFFIX]
        if (
            not all(isinstance(array, np.ndarray) for array in (expected, actual, count))
            or not 0 < expected.ndim == actual.ndim
        ):
            return [expected, np.array(-1)]
        axes = [axis for axis in range(expected.ndim) if axis not in self.fixed_axes.get(name, ())]
        if not axes:
            return [expected, count]
        # Where the sizes are equal, any axis gives the same rows.
        axis = max(
            axes, key=lambda axis: (expected.shape[axis] != actual.shape[axis], np.all(expected.shape[axis] == count))
        )
        size = self.pad_to or self.inferred_pad_to
        if size is None:
            size = self.inferred_pad_to = max(actual.shape[axis], 1)  # an output without rows holds nothing to compare
        return [pad_to_size(expected, axis, size), np.array(expected.shape[axis], np.int64)]

    def _get_operands(self, name: str, expected: Outputs, actual: Outputs) -> tuple[Any, Any]:
        count_name = name + COUNT_SUFFIX
        if count_name in actual and count_name not in expected:
            return self._pad_expected(name, expected[name], actual), [actual[name], actual[count_name]]
        return expected[name], actual[name]

    def _describe_difference(self, name: str, expected: Outputs, actual: Outputs, tolerance: float) -> str:
        expected_data, actual_data = self._get_operands(name, expected, actual)
        if actual_data is not actual[name] and compute_error_stats(expected_data[1], actual_data[1]).max_error:
            return (
                f"{name + COUNT_SUFFIX!r} is {actual_data[1]}, but {name!r} has shape {list(np.shape(expected[name]))}"
            )
        return f"{name!r} {describe_difference(expected_data, actual_data, tolerance)}"

    def _accept(self, name: str, expected: Any, error: ErrorStats) -> None:
        self.worst = self.worst.merge(error)
        if is_informative(expected):
            self.compared.add(name)

    def _accept_within_drift(self, name: str, expected: Any, error: ErrorStats, drift: ErrorStats) -> bool:
        """Return whether the source's `drift` explains `error`, and record the result if so."""
        if error.max_error > _DRIFT_FACTOR * drift.max_error or error.norm_error > _DRIFT_FACTOR * drift.norm_error:
            return False
        if error.norm_error > max(_MAX_INFORMATIVE_ERROR, 2 * drift.norm_error):
            return False
        # An output of zeros has an error of 1, so a tolerance close to 1 proves nothing.
        if _DRIFT_FACTOR * max(drift.norm_error, drift.reported_error) <= _MAX_INFORMATIVE_ERROR:
            self._accept(name, expected, error)
            self.drift = max(self.drift, drift.reported_error)
            return True
        self.unstable.add(name)
        if error.norm_error < math.inf and is_informative(expected):
            self.unstable_errors.setdefault(name, []).append((error, drift))
        return True

    def accept_unstable(self) -> None:
        """Count each output that only agreed within a large drift as compared."""
        for name in self.unstable_errors.keys() - self.compared:
            self.compared.add(name)
            for error, drift in self.unstable_errors[name]:
                self.worst = self.worst.merge(error)
                self.drift = max(
                    self.drift, drift.reported_error if drift.reported_error < math.inf else error.reported_error
                )

    def find_difference(self, expected: Outputs, actual: Outputs, alternatives: Iterable[Outputs] = ()) -> str | None:
        """Return a message for the first output of `actual` that differs from `expected`, or None.

        `alternatives` are equally valid outputs of the source. They are consumed only while a difference remains.
        """
        errors: dict[str, ErrorStats] = {}
        for name, data in expected.items():
            error = compute_error_stats(*self._get_operands(name, expected, actual))
            if error.max_error <= self.tolerances.get(name, 0):
                self._accept(name, data, error)
            else:
                errors[name] = error
        drifts = dict.fromkeys(errors, ErrorStats())
        for alternative in alternatives if errors else ():
            for name in list(errors):
                drifts[name] = drifts[name].merge(compute_error_stats(expected[name], alternative[name]))
                error = compute_error_stats(*self._get_operands(name, alternative, actual))
                may_drift = self.allows_drift and name in self.tolerances
                if error.max_error <= self.tolerances.get(name, 0):
                    self._accept(name, alternative[name], error)
                    del errors[name]
                elif may_drift and self._accept_within_drift(name, expected[name], errors[name], drifts[name]):
                    del errors[name]
            if not (self.allows_drift and errors.keys() & self.tolerances.keys()):
                break
        for name in errors:
            drift_tolerance = (
                _DRIFT_FACTOR * drifts[name].max_error if self.allows_drift and name in self.tolerances else 0
            )
            tolerance = max(
                self.tolerances.get(name, 0), drift_tolerance if drift_tolerance < errors[name].max_error else 0
            )
            return self._describe_difference(name, expected, actual, tolerance)
        return None
