"""Padded axes, which represent data-dependent axes at a static size, and the tensors that have them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import onnx_ir as ir

from onnxmask.analysis.dims import Dim, Symbol
from onnxmask.analysis.value_info import get_dtype, get_rank, get_shape, get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.operators.common import masks
from onnxmask.passes.static_shapes.routing import Router
from onnxmask.rewriter.builder import Builder

ALL_ROWS = 2**62  # a row count that no tensor exceeds


def clamp_size(builder: Builder, size: ir.Value, bound: int) -> ir.Value:
    """Build min(`size`, `bound`) with `builder`. The result is a constant if the scalar `size` is constant."""
    constant = get_value_info(size).array
    if constant is not None:
        return builder.constant(min(int(constant), bound), T.INT64)
    return size if bound >= ALL_ROWS else builder.Min(size, bound)


def ensure_nonempty(builder: Builder, x: ir.Value, axis: int) -> ir.Value:
    """Use `builder` to append a slice of zeros to `x` if `axis` is empty, so that index 0 exists."""
    dim = get_shape(x)[axis]
    return x if isinstance(dim, int) and dim else masks.pad_axis(builder, x, axis, builder.constant([1], T.INT64))


class PaddedAxis:
    """A static axis whose valid rows are the source's rows, in the source's order.

    An invalid row may hold any value. A *padded index* addresses a row of this axis, and a *source index* addresses a
    row in the source model. Each cached property adds its nodes when it is first read.
    """

    def __init__(self, builder: Builder, valid: ir.Value, count: ir.Value | None = None) -> None:
        """Create an axis from the bool vector `valid`, whose properties add nodes to `builder`.

        Pass `count` only if the valid rows come first.
        """
        self.builder, self.valid, self._count = builder, valid, count
        self.is_packed = count is not None
        self.all_valid = False  # true if the axis is static in the source too
        self.min_count = 0  # a lower bound on the count
        # A truncated axis holds the first `row_limit` rows of `untruncated`, and has the count of all of them.
        self.untruncated, self.row_limit = self, ALL_ROWS
        # (outer size, axis, inner size), if a Reshape merged those three axes into this one.
        self.merged_from: tuple[int, PaddedAxis, int] | None = None
        self._first_rows_cache: dict[ir.Value, ir.Value] = {}
        self.count_symbol = Symbol()
        self.router: Router | None = None  # set if the rows are the tokens routed to one expert

    @classmethod
    def from_count(cls, builder: Builder, count: ir.Value, capacity: ir.Value) -> "PaddedAxis":
        """Build, with `builder`, an axis of `capacity` rows whose first `count` are valid."""
        return cls(builder, builder.Less(builder.Range(0, capacity, 1), count), count)

    @classmethod
    def from_size(cls, builder: Builder, size: ir.Value) -> "PaddedAxis":
        """Build, with `builder`, an axis of `size` rows that are all valid."""
        rows, constant = cls.from_count(builder, size, size), get_value_info(size).array
        rows.all_valid, rows.min_count = True, 0 if constant is None else int(constant)
        return rows

    @property
    def size(self) -> Dim:
        """Return the number of padded rows, as a dim."""
        return get_shape(self.valid)[0]

    @cached_property
    def capacity(self) -> ir.Value:
        """Return the number of padded rows, as an int64 scalar."""
        return self.builder.gather_dim(self.valid)

    @cached_property
    def count(self) -> ir.Value:
        """Return the number of rows in the source, as an int64 scalar."""
        return masks.count_true(self.builder, self.valid) if self._count is None else self._count

    @cached_property
    def padded_indices(self) -> ir.Value:
        """Return the vector 0, 1, ..., capacity - 1."""
        return self.builder.Range(0, self.capacity, 1)

    @cached_property
    def source_indices(self) -> ir.Value:
        """Return the source index of each padded row. It is meaningful only for valid rows."""
        if self.is_packed:
            return self.padded_indices
        return self.builder.Sub(masks.count_cumulative(self.builder, self.valid), 1)

    def is_source_indices(self, value: ir.Value) -> bool:
        """Return whether `value` is this axis's `source_indices`, without building them."""
        return value is vars(self).get("padded_indices" if self.is_packed else "source_indices")

    def find_first_rows(self, length: ir.Value) -> ir.Value:
        """Return the padded indices of the first `length` valid rows. Entries beyond the count hold the capacity."""
        builder = self.builder
        if self.is_packed:
            indices = builder.Range(0, length, 1)
            return builder.Where(builder.Less(indices, self.count), indices, self.capacity)
        if length not in self._first_rows_cache:
            self._first_rows_cache[length] = masks.find_true_indices(
                builder, self.valid, builder.unsqueeze(length, [0])
            )
        return self._first_rows_cache[length]

    @cached_property
    def _valid_indices(self) -> ir.Value:
        return self.find_first_rows(self.builder.Add(self.capacity, 1))

    def to_padded_indices(self, source_indices: ir.Value) -> ir.Value:
        """Convert `source_indices` to padded indices. One that is out of range gives the nearest valid row, or 0."""
        builder = self.builder
        clamped = builder.Max(builder.Min(source_indices, builder.Sub(self.count, 1)), 0)
        if self.is_packed:
            return clamped
        return builder.Where(builder.Greater(self.count, 0), builder.Gather(self._valid_indices, clamped), 0)


class SizeElement(NamedTuple):
    """One element of a small integer tensor in the source, such as a shape or the ends of a Slice."""

    dim: Dim
    value: ir.Value  # its value in the source, as an int64 scalar
    rows: PaddedAxis | None = None  # an axis with this count, if it depends on a count and has an upper bound
    depends_on_count: bool = False
    may_be_negative: bool = False
    sub_operands: tuple["SizeElement", ...] = ()  # (a, b), if it is a - b


@dataclass(frozen=True)
class PaddedTensor:
    """The replacement of a source value. With no padded axes, it equals that value."""

    value: ir.Value
    padded_axes: Mapping[int, PaddedAxis] = field(default_factory=dict)

    def treat_as_static(self, axes: Sequence[int]) -> "PaddedTensor":
        """Return the same tensor, with `axes` no longer marked as padded."""
        return PaddedTensor(self.value, {axis: rows for axis, rows in self.padded_axes.items() if axis not in axes})

    def build_valid_mask(self, builder: Builder, axes: Sequence[int] | None = None) -> ir.Value | None:
        """Build, with `builder`, a broadcastable mask of the elements that are valid along `axes` (default: all).

        Returns None if none of those axes is padded.
        """
        mask = None
        for axis, rows in self.padded_axes.items():
            if axes is None or axis in axes:
                valid = builder.unsqueeze(rows.valid, range(1, get_rank(self.value) - axis))
                mask = valid if mask is None else builder.And(mask, valid)
        return mask

    def fill_invalid_rows(self, builder: Builder, fill_value: object, axes: Sequence[int] | None = None) -> ir.Value:
        """Build, with `builder`, the tensor with `fill_value` in the invalid rows of `axes` (default: all)."""
        mask = self.build_valid_mask(builder, axes)
        if mask is None:
            return self.value
        return builder.Where(mask, self.value, builder.constant(fill_value, get_dtype(self.value)))

    def gather_rows(self, builder: Builder, axis: int, source_indices: ir.Value, rows: PaddedAxis) -> "PaddedTensor":
        """Gather the rows at `source_indices` along `axis`, with `builder`. `rows` is that axis of the result.

        Indices that are out of range are clamped, as in `PaddedAxis.to_padded_indices`.
        """
        input_rows = self.padded_axes.get(axis) or PaddedAxis.from_size(builder, builder.gather_dim(self.value, axis))
        value = builder.Gather(
            ensure_nonempty(builder, self.value, axis), input_rows.to_padded_indices(source_indices), axis=axis
        )
        other_axes = self.treat_as_static([axis]).padded_axes
        return PaddedTensor(value, other_axes if rows.all_valid else {**other_axes, axis: rows})

    def gather_first_rows(self, builder: Builder, axis: int, rows: PaddedAxis) -> "PaddedTensor":
        """Gather the first valid rows along `axis` into the shorter axis `rows`, with `builder`."""
        input_rows = self.padded_axes[axis]
        indices = builder.Min(input_rows.find_first_rows(rows.capacity), builder.Sub(input_rows.capacity, 1))
        return PaddedTensor(builder.Gather(self.value, indices, axis=axis), {**self.padded_axes, axis: rows})

    def align_to(self, builder: Builder, axis: int, rows: PaddedAxis) -> "PaddedTensor":
        """Move the valid rows along `axis` to the valid indices of `rows`, with `builder`.

        If `rows` has a greater count, the last row repeats, as in a broadcast.
        """
        if self.padded_axes.get(axis) is rows or (rows.all_valid and axis not in self.padded_axes):
            return self
        return self.gather_rows(builder, axis, rows.source_indices, rows)
