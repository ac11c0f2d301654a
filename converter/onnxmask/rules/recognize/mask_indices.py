"""Repairs of indexing by a mask, and of `expand`, where exporters write invalid ONNX."""

import onnx_ir as ir

from onnxmask.analysis.dims import Dim, Symbol
from onnxmask.analysis.matching import get_producer
from onnxmask.analysis.value_info import get_dtype, get_rank, get_shape, get_value_info
from onnxmask.graph.dtypes import T, format_dtype
from onnxmask.graph.nodes import get_attribute, get_axis, get_inputs, get_node_label, get_present_inputs
from onnxmask.graph.op_types import RESHAPE_OPS
from onnxmask.operators.common import indexing, masks
from onnxmask.report import FindingKind
from onnxmask.rewriter.builder import Builder, TargetConfig
from onnxmask.rewriter.registry import Declined, Phase, RuleResult, rule
from onnxmask.rules.faults import register_fault
from onnxmask.rules.patterns.fill_select import build_select, has_one_element, match_fill


@register_fault(FindingKind.LOAD, "Gather", "GatherND", "ScatterND")
def describe_mask_as_indices(node: ir.Node, config: TargetConfig) -> str | None:
    """Report that the indices of `node` are a mask: bool, or uint8 if `config.producer` is PyTorch."""
    dtype = get_dtype(get_inputs(node, 2)[1])
    if dtype == T.BOOL or (dtype == T.UINT8 and config.producer == "pytorch"):  # old PyTorch uses uint8 masks
        return f"its indices are a {format_dtype(dtype)} mask, and must be integers"
    return None


@rule(name="gather_by_mask", phase=Phase.RECOGNIZE, op_types=["Gather", "GatherND"])
def repair_gather_by_mask(node: ir.Node, builder: Builder) -> RuleResult:
    """Rewrite a Gather or GatherND whose indices are a mask as x[mask]."""
    if not describe_mask_as_indices(node, builder.config):
        return None
    x, mask = get_inputs(node, 2)
    axis = get_axis(node, get_rank(x))
    if get_attribute(node, "batch_dims") or axis + get_rank(mask) > get_rank(x):
        return Declined(f"the mask {mask.name!r} does not fit the axes of {x.name!r} from axis {axis}")
    return indexing.build_index(builder, x, mask, axis)


def _match_broadcast_scalar(builder: Builder, updates: ir.Value) -> ir.Value | None:
    """Return the scalar that an exporter broadcast to produce `updates`, if there is one."""
    while node := get_producer(updates, *RESHAPE_OPS):
        updates = get_present_inputs(node)[0]
    if fill := match_fill(builder, updates):
        return fill.value
    return builder.reshape_to_scalar(updates) if has_one_element(updates) else None


@rule(name="scatter_by_mask", phase=Phase.RECOGNIZE, op_types=["ScatterND"])
def repair_scatter_by_mask(node: ir.Node, builder: Builder) -> RuleResult:
    """Rewrite a ScatterND whose indices are a mask as x[mask] = values."""
    if not describe_mask_as_indices(node, builder.config):
        return None
    x, mask, updates = get_inputs(node, 3)
    reduction, rank = get_attribute(node, "reduction", "none"), get_rank(mask)
    if get_shape(mask)[-1:] == (1,) and get_shape(x)[rank - 1 : rank] != (1,):
        # Remove the coordinate axis that the exporter appended as if the mask were indices.
        mask, rank = builder.Squeeze(mask, axes=[rank - 1]), rank - 1
    if reduction not in ("none", "add"):
        return Declined(f"a masked write does not support the reduction {reduction!r}")
    if not 0 < rank <= get_rank(x):
        return Declined(f"the mask has rank {rank}, but must have a rank from 1 to {get_rank(x)}")
    values = _match_broadcast_scalar(builder, updates) or updates
    if get_shape(values) == get_shape(x):  # one value for each element of x, selected or not
        condition = masks.align_mask(builder, masks.resize_mask(builder, masks.cast_to_bool(builder, mask), x), x)
        values = builder.cast_like(values, x)
        return build_select(builder, condition, builder.Add(x, values) if reduction == "add" else values, x)
    if get_rank(values) > get_rank(x) - rank + 1:
        return Declined(f"the updates have rank {get_rank(values)}, but x[mask] has rank {get_rank(x) - rank + 1}")
    return indexing.build_index_put(builder, x, mask, 0, values, accumulate=reduction == "add")


@register_fault(FindingKind.RUN, "Expand")
def describe_negative_expand_dim(node: ir.Node, config: TargetConfig) -> str | None:
    """Report an Expand `node` whose shape contains -1. `config` is unused."""
    if -1 in (get_value_info(get_inputs(node, 2)[1]).symbolic_value or ()):
        return "its shape holds -1, which keeps a size in PyTorch but is not valid in ONNX"
    return None


@rule(name="expand_keeping_size", phase=Phase.RECOGNIZE, op_types=["Expand"])
def repair_negative_expand_dim(node: ir.Node, builder: Builder) -> RuleResult:
    """Rewrite Expand(x, [-1, n]) as Expand(x, [1, n]), since -1 keeps a dim in PyTorch."""
    if not describe_negative_expand_dim(node, builder.config):
        return None
    x, shape = get_inputs(node, 2)
    sizes, rank = get_value_info(shape).symbolic_value or (), len(get_value_info(x).shape or ())
    if get_value_info(x).shape is not None and -1 in sizes[: max(len(sizes) - rank, 0)]:
        return Declined("the shape has -1 for a new axis, which has no size to keep")
    if (array := get_value_info(shape).array) is not None:
        return builder.Expand(x, [1 if size == -1 else size for size in array.tolist()])
    return builder.Expand(x, builder.Mul(shape, [-1 if size == -1 else 1 for size in sizes]))


def _are_incompatible(a: Dim, b: Dim) -> bool:
    """Return whether the dims `a` and `b` are static and cannot be broadcast together."""
    return isinstance(a, int) and isinstance(b, int) and a != b and 1 not in (a, b)


def _is_declared(dim: Dim) -> bool:
    """Return whether `dim` is a named input dim, or a static dim other than 1."""
    return dim.name is not None if isinstance(dim, Symbol) else dim != 1


def _never_broadcasts(mask: ir.Value, x: ir.Value) -> bool:
    return any(map(_are_incompatible, reversed(get_shape(mask)), reversed(get_shape(x))))


@register_fault(FindingKind.RUN, "Where")
def describe_misaligned_row_mask(node: ir.Node, config: TargetConfig) -> str | None:
    """Report a Where `node` whose mask matches the leading axes of its data, if `config.producer` is PyTorch.

    The legacy exporter writes x[rows] = scalar as masked_fill, which aligns the mask with the trailing axes.
    """
    if config.producer != "pytorch":
        return None
    mask, value, x = get_inputs(node, 3)
    shape, rank = get_shape(mask), get_rank(mask)
    if get_shape(value) != () or not 0 < rank < get_rank(x):
        return None
    leading_pairs, trailing_pairs = (
        list(zip(shape, sizes, strict=False)) for sizes in (get_shape(x), get_shape(x)[-rank:])
    )
    reason = "its mask has the sizes of the tensor's first axes, but Where aligns it with the last axes"
    if _never_broadcasts(mask, x) and not any(_are_incompatible(a, b) or a == 1 != b for a, b in leading_pairs):
        return reason
    if all(a == b for a, b in leading_pairs) and all(
        a != b and _is_declared(a) and _is_declared(b) for a, b in trailing_pairs
    ):
        return f"by the dim names, {reason}; at sizes that broadcast it runs, and selects along the last axes"
    return None


def _align_unless_it_broadcasts(builder: Builder, mask: ir.Value, x: ir.Value) -> ir.Value:
    """Align `mask` with the first axes of `x`, only in runs where it does not broadcast against the last axes."""
    extra_rank = get_rank(x) - get_rank(mask)
    sizes, last_sizes = builder.shape(mask), builder.shape(x, extra_rank)
    # The product is 0 exactly where the sizes are equal or one of them is 1.
    conflicts = builder.Mul(
        builder.Sub(sizes, last_sizes), builder.Mul(builder.Sub(sizes, 1), builder.Sub(last_sizes, 1))
    )
    fails = builder.cast(masks.count_true(builder, builder.cast(conflicts, T.BOOL)), T.BOOL)
    as_written = builder.unsqueeze(mask, range(extra_rank))
    # In Reshape, a size of 0 copies the input's dim, so an empty axis that moves is inferred instead.
    row_sizes = builder.concat(builder.Where(builder.cast(sizes, T.BOOL), sizes, -1), [1] * extra_rank)
    return builder.Reshape(as_written, builder.Where(fails, row_sizes, builder.shape(as_written)))


@rule(name="where_on_rows", phase=Phase.RECOGNIZE, op_types=["Where"])
def align_row_mask(node: ir.Node, builder: Builder) -> RuleResult:
    """Align a row mask with the leading axes, as x[rows] = scalar requires, at sizes where the Where would fail."""
    if not describe_misaligned_row_mask(node, builder.config):
        return None
    mask, value, x = get_inputs(node, 3)
    if _never_broadcasts(mask, x):
        return builder.Where(masks.align_mask(builder, mask, x), value, x)
    builder.notes.append(
        f"the mask of Where {get_node_label(node)!r} selects rows only at sizes where the source fails. "
        "At sizes where it broadcasts against the last axes, it selects along those, as in the source. "
        "To always select rows, export with dynamo=True"
    )
    return builder.Where(_align_unless_it_broadcasts(builder, mask, x), value, x)
