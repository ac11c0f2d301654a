"""Rules for x[mask] = ..., which exporters write with NonZero and ScatterND."""

from typing import NamedTuple

import onnx_ir as ir

from onnxmask.analysis import dims
from onnxmask.analysis.data_propagation import get_true_count
from onnxmask.analysis.dim_aliasing import has_unproven_equality
from onnxmask.analysis.matching import get_axes, get_producer, skip_no_ops
from onnxmask.analysis.value_info import get_dtype, get_rank, get_shape, get_value_info
from onnxmask.graph.dtypes import NUMERIC_TYPES, T
from onnxmask.graph.nodes import get_attribute, get_inputs, get_optional_input, get_present_inputs
from onnxmask.graph.op_types import RESHAPE_OPS
from onnxmask.operators.common import masks
from onnxmask.rewriter.builder import Builder
from onnxmask.rewriter.registry import Declined, Phase, RuleResult, rule
from onnxmask.rules.patterns import escape_analysis
from onnxmask.rules.patterns.fill_select import build_select, has_one_element, is_proven_shape_of, match_fill
from onnxmask.rules.patterns.index_grids import read_stored_array
from onnxmask.rules.patterns.lifting import ElementwiseLifter
from onnxmask.rules.patterns.selections import MaskSelection, get_leading_ranges, match_mask_selection

_SLOW_MESSAGE = "it lists every selected index, and then writes one element at a time"


def _match_masked_write(node: ir.Node, *reductions: str) -> MaskSelection | None:
    """Match the indices of the ScatterND `node` as a mask, if it has no reduction or one of `reductions`."""
    x, indices, _ = get_inputs(node, 3)
    return (
        match_mask_selection(indices, x) if get_attribute(node, "reduction", "none") in ("none", *reductions) else None
    )


def _accept_if_profitable(builder: Builder, selection: MaskSelection, result: ir.Value) -> RuleResult:
    """Return `result` if the rewrite is profitable, or else decline.

    Without kernels or `pad_to`, a valid write is rewritten only if that removes its indices or takes a single node.
    """
    is_single_node = sum(node.op_type != "Constant" for node in builder.nodes) == 1
    is_requested = builder.config.uses_kernels or builder.config.pad_to is not None
    if (
        is_single_node
        or is_requested
        or escape_analysis.has_only_uses(escape_analysis.WRITE_USES, selection.indices, builder)
    ):
        return result
    return Declined("the indices have other consumers")


def _build_resized_mask(builder: Builder, selection: MaskSelection, x: ir.Value) -> ir.Value:
    """Resize the mask of `selection` to the axes of `x` that it indexes.

    Add a run-time check for each leading axis that is not proven to be selected in full.
    """
    mask = masks.resize_mask(builder, masks.cast_to_bool(builder, selection.mask), x, selection.first_axis)
    for axis, positions in enumerate(get_leading_ranges(selection)):
        if has_unproven_equality(positions, x):
            covers_axis = builder.Equal(builder.Size(positions), builder.gather_dim(x, axis))
            mask = masks.build_assert(builder, mask, covers_axis, masks.ALIASED_DIMS_MESSAGE)
    return mask


def _match_expanded_mask(mask: ir.Value, x: ir.Value) -> ir.Value | None:
    """Return `m` if `mask` is Expand(m, Shape(x))."""
    node = get_producer(mask, "Expand")
    if (
        node is None
        or get_value_info(get_present_inputs(node)[1]).symbolic_value != get_shape(x)
        or get_rank(mask) != get_rank(x)
    ):
        return None
    return skip_no_ops(get_present_inputs(node)[0]) if is_proven_shape_of(get_present_inputs(node)[1], x) else None


def _build_condition(builder: Builder, selection: MaskSelection, x: ir.Value) -> ir.Value:
    """Build `selection` as a bool tensor that broadcasts to the shape of `x`."""
    compact_mask = _match_expanded_mask(selection.mask, x)
    if compact_mask is None:
        return masks.align_mask(builder, _build_resized_mask(builder, selection, x), x, selection.first_axis)
    return _require_broadcastable(builder, masks.cast_to_bool(builder, compact_mask), x)


def _require_broadcastable(builder: Builder, value: ir.Value, x: ir.Value) -> ir.Value:
    """Return `value` with a check that fails, as PyTorch does, if broadcasting would resize `x`. No data is copied."""
    if dims.broadcast_shapes(get_shape(value), get_shape(x)) == get_shape(x) and not has_unproven_equality(value, x):
        return value
    nonzero_dims = builder.maximum(builder.shape(value), 1)
    return builder.Reshape(value, builder.minimum(nonzero_dims, builder.shape(x, get_rank(x) - get_rank(value))))


def get_uniform_value(builder: Builder, updates: ir.Value) -> ir.Value | None:
    """Return the scalar that every element of `updates` equals, or None. New nodes are added to `builder`."""
    if has_one_element(updates):
        return builder.reshape_to_scalar(updates)
    array = read_stored_array(updates) if get_value_info(updates).dtype in NUMERIC_TYPES else None
    if array is not None and array.size and array.tobytes() == array.flat[:1].tobytes() * array.size:
        return builder.constant(array.flat[0], get_dtype(updates))
    if add := get_producer(updates, "Add"):  # the legacy exporter's fill with a tensor is zeros + value
        zeros, value = get_inputs(add, 2)
        if has_one_element(value) and (fill := match_fill(builder, zeros)):
            return builder.Add(fill.value, builder.reshape_to_scalar(value))
    fill, node = match_fill(builder, updates), get_producer(updates, "Slice", "Expand", "Transpose", *RESHAPE_OPS)
    return fill.value if fill else get_uniform_value(builder, get_present_inputs(node)[0]) if node else None


@rule(name="masked_write_of_scalar", phase=Phase.SIMPLIFY, op_types=["ScatterND"], slow=_SLOW_MESSAGE)
def rewrite_masked_write_of_scalar(node: ir.Node, builder: Builder) -> RuleResult:
    """Rewrite x[mask] = scalar as masked_fill(x, mask, scalar)."""
    selection, (x, _, updates) = _match_masked_write(node), get_inputs(node, 3)
    value = selection and get_uniform_value(builder, updates)
    if selection is None or value is None:
        return None
    return _accept_if_profitable(
        builder, selection, build_select(builder, _build_condition(builder, selection, x), value, x)
    )


def _find_row_mask(mask: ir.Value, x: ir.Value) -> ir.Value:
    """Return the mask over the leading axes of `x` that an exporter expanded to `mask`, or else `mask`."""
    compact_mask = _match_expanded_mask(mask, x)
    if compact_mask is None or get_rank(compact_mask) != get_rank(x):
        return mask
    while node := get_producer(compact_mask, "Unsqueeze"):
        inner = skip_no_ops(get_present_inputs(node)[0])
        new_axes = sorted(axis % get_rank(compact_mask) for axis in get_axes(node) or ())
        if new_axes != list(range(get_rank(inner), get_rank(compact_mask))):
            break
        compact_mask = inner
    return compact_mask


def _strip_flattening(updates: ir.Value, count: dims.Dim) -> ir.Value:
    """Return `updates` as they were before an exporter flattened them and sliced them to `count` elements."""
    slice_node = get_producer(updates, "Slice")
    if slice_node and len(get_present_inputs(slice_node)) > 2 and len(get_value_info(updates).shape or ()) == 1:
        steps = get_optional_input(slice_node, 4)
        bounds = [get_value_info(bound).symbolic_value for bound in get_present_inputs(slice_node)[1:3]]
        if bounds == [(0,), (count,)] and (steps is None or get_value_info(steps).symbolic_value == (1,)):
            updates = get_present_inputs(slice_node)[0]
    reshape = get_producer(updates, "Reshape")
    return skip_no_ops(get_present_inputs(reshape)[0] if reshape and get_rank(updates) == 1 else updates)


class _RowWrite(NamedTuple):
    """The operands of x[mask] = values before export."""

    mask: ir.Value
    values: ir.Value  # broadcastable to x[mask]
    rank: int  # the rank of x[mask]


def _match_row_write(updates: ir.Value, selection: MaskSelection, x: ir.Value) -> _RowWrite | None:
    """Recover the mask and the values of the assignment to `x` that was exported as `selection` and `updates`."""
    mask, values = _find_row_mask(selection.mask, x), _strip_flattening(updates, get_true_count(selection.mask))
    shape = (get_true_count(mask), *get_shape(x)[get_rank(mask) :])
    expand = get_producer(values, "Expand")
    if (
        expand
        and get_value_info(get_present_inputs(expand)[1]).symbolic_value == shape
        and get_rank(values) == len(shape)
    ):
        return _RowWrite(mask, get_present_inputs(expand)[0], len(shape))
    return _RowWrite(mask, values, len(shape)) if get_value_info(values).shape == shape else None


@rule(name="masked_write_of_function", phase=Phase.SIMPLIFY, op_types=["ScatterND"], slow=_SLOW_MESSAGE)
def rewrite_masked_write_of_function(node: ir.Node, builder: Builder) -> RuleResult:
    """Rewrite x[mask] = f(x[mask]) as where(mask, f(x), x) if f is elementwise and cannot fail."""
    allows_add = builder.config.provider == "cuda" and get_value_info(node.outputs[0]).dtype in NUMERIC_TYPES - {T.BOOL}
    selection = _match_masked_write(node, "add") if allows_add else _match_masked_write(node)
    x, _, updates = get_inputs(node, 3)
    if selection is None or selection.first_axis:
        return None
    write = _match_row_write(updates, selection, x)
    if write is None:
        return None
    lifted = ElementwiseLifter(builder, write.mask, x, write.rank).lift(write.values)
    lifted = _require_broadcastable(builder, lifted, x)
    if get_attribute(node, "reduction") == "add":
        lifted = builder.Add(x, lifted)
    return _accept_if_profitable(
        builder, selection, build_select(builder, _build_condition(builder, selection, x), lifted, x)
    )


@rule(name="masked_write_of_values", phase=Phase.SIMPLIFY, op_types=["ScatterND"])
def rewrite_masked_write_of_values(node: ir.Node, builder: Builder) -> RuleResult:
    """Rewrite x[mask] = values for CUDA as where(mask, values[cumulative count of mask], x), with static shapes."""
    selection, (x, _, updates) = _match_masked_write(node), get_inputs(node, 3)
    if selection is None:
        return None
    if builder.config.provider != "cuda":
        return Declined("on the CPU, the static form is slower than scattering the values")
    write = None if selection.first_axis else _match_row_write(updates, selection, x)
    if write is not None:
        mask = masks.resize_mask(builder, masks.cast_to_bool(builder, write.mask), x)
        values = builder.unsqueeze(write.values, range(write.rank - get_rank(write.values)))
        return _accept_if_profitable(
            builder, selection, masks.build_masked_scatter(builder, x, mask, values, repeat=True)
        )
    if get_rank(selection.mask) == get_rank(x):  # masked_scatter may be given more values than it needs
        updates = builder.flatten(_strip_flattening(updates, get_true_count(selection.mask)))
    mask = _build_resized_mask(builder, selection, x)
    return _accept_if_profitable(
        builder, selection, masks.build_masked_scatter(builder, x, mask, updates, selection.first_axis)
    )
