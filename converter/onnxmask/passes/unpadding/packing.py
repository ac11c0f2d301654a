"""Converts token tensors between three forms.
- padded: the shape in the source model.
- packed: the same axes, with a batch of 1 whose sequence holds every included token.
- rows: a matrix with one row for each included token, and the features in the order of the layout.
"""

import math
from collections.abc import Sequence

import onnx_ir as ir

from onnxmask.analysis.value_info import get_dtype, get_rank, get_shape
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import get_present_inputs
from onnxmask.operators.common import masks
from onnxmask.operators.fill import build_fill
from onnxmask.operators.packed_attention import broadcast_index
from onnxmask.passes.unpadding.liveness import Liveness
from onnxmask.passes.unpadding.regions import match_token_lookup
from onnxmask.passes.unpadding.token_layout import (
    Factor,
    Factors,
    Layout,
    Role,
    flatten_layout,
    get_axis_size,
    get_feature_dims,
)
from onnxmask.rewriter.builder import Builder


def get_feature_sizes(layout: Layout) -> list[int]:
    """Return the static sizes of the feature factors of `layout`."""
    return [size for size in get_feature_dims(layout) if isinstance(size, int)]


def get_packed_dims(layout: Layout) -> list[int]:
    """Return the shape of the packed form of `layout`, with -1 for the token axis."""
    return [-1 if any(factor.is_token for factor in axis) else math.prod(get_feature_sizes((axis,))) for axis in layout]


def _get_roles_first_perm(factors: Sequence[Factor]) -> list[int]:
    """Return the perm that orders `factors` as batch, tokens, features."""
    return sorted(range(len(factors)), key=lambda index: factors[index].role or math.inf)


def _invert_perm(perm: Sequence[int]) -> list[int]:
    return sorted(range(len(perm)), key=perm.__getitem__)


def _drop_batch_factor(layout: Layout) -> Factors:
    return tuple(factor for factor in flatten_layout(layout) if factor.role != Role.BATCH)


def reshape_to_rows(builder: Builder, packed: ir.Value, layout: Layout) -> ir.Value:
    """Convert `packed`, which has `layout`, to rows, using `builder`."""
    factors = _drop_batch_factor(layout)
    if not factors[0].is_token:
        split = builder.Reshape(packed, get_packed_dims(tuple((factor,) for factor in factors)))
        packed = builder.transpose(split, _get_roles_first_perm(factors))
    return builder.Reshape(packed, [-1, math.prod(get_feature_sizes(layout))])


def reshape_from_rows(builder: Builder, rows: ir.Value, layout: Layout) -> ir.Value:
    """Convert `rows` to the packed form of `layout`, using `builder`."""
    factors = _drop_batch_factor(layout)
    if not factors[0].is_token:
        rows = builder.transpose(
            builder.Reshape(rows, [-1, *get_feature_sizes(layout)]), _invert_perm(_get_roles_first_perm(factors))
        )
    return builder.Reshape(rows, get_packed_dims(layout))


class Packing:
    """A subset of the tokens in row-major order, with the indices that gather and scatter them."""

    def __init__(self, liveness: Liveness, is_included: ir.Value) -> None:
        builder = self.builder = liveness.builder
        self.region, self.liveness = liveness.region, liveness
        nonzero_indices = builder.NonZero(is_included)
        self.batch_indices = builder.Gather(nonzero_indices, 0)
        self.token_positions = builder.Gather(nonzero_indices, 1)
        self.coordinates = builder.Transpose(nonzero_indices, perm=[1, 0])
        prefix_counts = builder.Concat([0], masks.count_cumulative(builder, builder.flatten(is_included)), axis=0)
        self.row_indices = builder.Where(
            is_included, builder.Gather(prefix_counts, liveness.token_indices), -1
        )  # -1 if excluded
        sequence_boundaries = builder.Mul(
            builder.Range(0, builder.Add(liveness.batch_size, 1), 1), liveness.sequence_length
        )
        self.sequence_offsets = builder.Gather(prefix_counts, sequence_boundaries)
        self._packed_operands: dict[tuple[ir.Value, int | None, int], ir.Value] = {}

    def pack(self, padded: ir.Value, layout: Layout) -> ir.Value:
        """Gather the included tokens of `padded`, which has `layout`, as rows."""
        builder, factors = self.builder, flatten_layout(layout)
        if any(len(axis) > 1 for axis in layout):
            padded = self.region.sizes.build_reshape(builder, padded, [factor.size for factor in factors])
        elif unit_axes := [index for index, axis in enumerate(layout) if not axis]:
            padded = builder.Squeeze(padded, axes=unit_axes)
        padded = builder.transpose(padded, _get_roles_first_perm(factors))
        rows = (
            builder.Gather(padded, self.token_positions)
            if self.region.batch_size == 1
            else builder.GatherND(padded, self.coordinates)
        )
        return builder.Reshape(rows, [-1, math.prod(get_feature_sizes(layout))])

    def unpack(self, rows: ir.Value, layout: Layout, is_kept: ir.Value | None = None) -> ir.Value:
        """Convert `rows` to the padded form of `layout`, with zeros at excluded tokens and where `is_kept` is false."""
        builder, factors, sizes = self.builder, flatten_layout(layout), get_feature_sizes(layout)
        zeros = build_fill(builder, builder.constant([1, *sizes], T.INT64), builder.make_zero(get_dtype(rows)))
        row_indices = self.row_indices if is_kept is None else builder.Where(is_kept, self.row_indices, -1)
        row_indices = builder.Squeeze(row_indices, axes=[0]) if self.region.batch_size == 1 else row_indices
        padded = builder.Gather(builder.Concat(builder.Reshape(rows, [-1, *sizes]), zeros, axis=0), row_indices)
        padded = builder.transpose(padded, _invert_perm(_get_roles_first_perm(factors)))
        if any(len(axis) > 1 for axis in layout):
            return self.region.sizes.build_reshape(builder, padded, list(map(get_axis_size, layout)))
        return builder.unsqueeze(padded, [index for index, axis in enumerate(layout) if not axis])

    def select_rows(self, rows: ir.Value, superset: "Packing") -> ir.Value:
        """Select this packing's tokens from `rows`, which holds those of `superset`."""
        return self.builder.Gather(rows, self.builder.GatherND(superset.row_indices, self.coordinates))

    def pack_broadcast_operand(self, x: ir.Value, batch_axis: int | None, token_axis: int) -> ir.Value:
        """Pack `x`, which broadcasts against the tokens along `batch_axis` and `token_axis`, as positions do."""
        key = (x, batch_axis, token_axis)
        if key not in self._packed_operands:
            self._packed_operands[key] = self._gather_operand(x, batch_axis, token_axis)
        return self._packed_operands[key]

    def _build_gather_index(self, x: ir.Value, axis: int, role: Role) -> ir.Value:
        """Return each token's index along `axis` of `x`, with a run-time check that the axis broadcasts."""
        builder, region = self.builder, self.region
        index, full_size = (
            (self.batch_indices, region.batch_size)
            if role == Role.BATCH
            else (self.token_positions, region.sequence_length)
        )
        if x is region.origin or (isinstance(full_size, int) and get_shape(x)[axis] == full_size):
            return index
        size = builder.gather_dim(x, axis)
        is_mismatch = builder.Not(
            builder.Or(builder.Equal(size, 1), builder.Equal(size, region.sizes.build_scalar(builder, full_size)))
        )
        return builder.add_runtime_check(
            broadcast_index(builder, index, size), is_mismatch, f"{x.name!r} does not have the tokens' shape"
        )

    def _gather_operand(self, x: ir.Value, batch_axis: int | None, token_axis: int) -> ir.Value:
        builder, node = self.builder, x.producer()
        if node is not None and (lookup := match_token_lookup(x, [batch_axis, token_axis], self.region.opset)):
            index, (input_batch_axis, input_token_axis) = lookup
            assert input_token_axis is not None
            inputs = list(node.inputs)
            inputs[index] = self.pack_broadcast_operand(
                get_present_inputs(node)[index], input_batch_axis, input_token_axis
            )
            return builder.copy_node(node, inputs)[0]
        token_positions = self._build_gather_index(x, token_axis, Role.TOKEN)
        if batch_axis is None or get_shape(x)[batch_axis] == 1:
            return builder.Gather(x, token_positions, axis=token_axis)
        perm = [batch_axis, token_axis, *(axis for axis in range(get_rank(x)) if axis not in (batch_axis, token_axis))]
        pairs = (
            builder.unsqueeze(indices, [1])
            for indices in (self._build_gather_index(x, batch_axis, Role.BATCH), token_positions)
        )
        rows = builder.GatherND(builder.transpose(x, perm), builder.concat(*pairs, axis=1))
        return builder.transpose(builder.unsqueeze(rows, [0]), _invert_perm(perm))
