"""Tracks which values each mask has taken."""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxmask.verification.arrays import to_bool


class MaskCoverage:
    """The values that each mask has taken in the runs so far."""

    def __init__(self) -> None:
        self._true: set[ir.Value] = set()
        self._false: set[ir.Value] = set()
        self._uniform: dict[ir.Value, bool] = {}  # true if no run of several elements has held both values

    def record(self, mask: ir.Value, data: Any) -> None:
        """Record that `mask` held the array `data` in one run."""
        true_count = np.count_nonzero(to_bool(data))
        if true_count:
            self._true.add(mask)
        if true_count < data.size:
            self._false.add(mask)
        if data.size > 1:
            self._uniform[mask] = self._uniform.get(mask, True) and true_count in (0, data.size)

    def has_seen(self, mask: ir.Value, value: bool) -> bool:
        """Return whether an element of `mask` has ever equaled `value`."""
        return mask in (self._true if value else self._false)

    def has_seen_both_values(self, mask: ir.Value) -> bool:
        """Return whether `mask` has held both true and false, in one run or in different runs."""
        return mask in self._true and mask in self._false

    def has_seen_mixed(self, mask: ir.Value) -> bool:
        """Return whether `mask` has held both values, and in a single run if it has several elements."""
        return self.has_seen_both_values(mask) and not self._uniform.get(mask)

    def describe_missing_value(self, mask: ir.Value) -> str:
        """Return a message that names the value which `mask` has never held."""
        return f"its mask {mask.name!r} was never {'false' if mask in self._true else 'true'}"
