"""Rules for fills that exporters write as several nodes."""

import itertools

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.dataflow import is_zero_sign_observable
from onnxmask.analysis.dims import broadcast_shapes
from onnxmask.analysis.matching import get_producer, is_used_only_by, skip_no_ops
from onnxmask.analysis.selects import SELECT_OPS, match_select
from onnxmask.analysis.value_info import get_dtype, get_shape, get_value_info
from onnxmask.graph.dtypes import FLOAT_TYPES, T
from onnxmask.graph.nodes import get_inputs, get_present_inputs
from onnxmask.operators.fill import fits_constant_of_shape
from onnxmask.rewriter.builder import Builder
from onnxmask.rewriter.registry import Declined, Phase, RuleResult, rule
from onnxmask.rules.patterns.fill_select import build_select, is_proven_shape_of, is_scalar_for_dims, match_fill
from onnxmask_ops.operators import FILL


def _is_shape_arithmetic(value: ir.Value) -> bool:
    """Return whether `value` is an int64 scalar or vector whose elements data propagation tracks."""
    value_info = get_value_info(value)
    return value_info.dtype == T.INT64 and value_info.symbolic_value is not None and len(value_info.shape or ()) <= 1


def _is_filled_with(builder: Builder, value: ir.Value, number: int) -> bool:
    """Return whether every element of `value` is known to equal `number`."""
    value_info, fill = get_value_info(value), match_fill(builder, value)
    if value_info.array is not None or fill is not None:
        array = value_info.array if fill is None else get_value_info(fill.value).array
        return array is not None and bool((array == number).all())
    product = get_producer(value, "Mul")
    return product is not None and any(
        _is_filled_with(builder, a, 1) and get_value_info(b).array is not None and _is_filled_with(builder, b, number)
        for a, b in itertools.permutations(get_present_inputs(product), 2)
    )


@rule(name="expand_shape", phase=Phase.SIMPLIFY, op_types=["Where"])
def simplify_expand_shape(node: ir.Node, builder: Builder) -> RuleResult:
    """Replace Where(shape == -1, 1, shape) with shape if no dim can be -1."""
    condition, ones, shape = get_inputs(node, 3)
    equal = get_producer(condition, "Equal")
    if equal is None or get_dtype(shape) != T.INT64 or len(get_value_info(shape).shape or ()) != 1:
        return None
    others = [value for value in get_present_inputs(equal) if skip_no_ops(value) is not skip_no_ops(shape)]
    if len(others) != 1 or not (_is_filled_with(builder, others[0], -1) and _is_filled_with(builder, ones, 1)):
        return None
    dims = get_value_info(shape).symbolic_value
    if get_value_info(node.outputs[0]).shape == get_value_info(shape).shape:
        if get_producer(shape, "Shape") or (dims and None not in dims and -1 not in dims):
            return shape
        if dims and all(dim is not None and not (isinstance(dim, int) and dim < -1) for dim in dims):
            return builder.Abs(shape)
    return Declined("a dim may be -1 when the model runs")


@rule(
    name="arithmetic_on_fill",
    phase=Phase.SIMPLIFY,
    op_types=["Add", "Mul"],
    slow="it fills a tensor only to add to it or multiply it",
)
def fold_arithmetic_into_fill(node: ir.Node, builder: Builder) -> RuleResult:
    """Rewrite fill(dims, 0) + v and fill(dims, 1) * v as fill(dims, v)."""
    for filled, operand in itertools.permutations(get_present_inputs(node), 2):
        fill = match_fill(builder, filled)
        if fill is None or not is_scalar_for_dims(operand, fill.dims) or get_dtype(operand) != get_dtype(filled):
            continue
        if _is_shape_arithmetic(filled) or (get_dtype(filled) == T.INT64 and _is_filled_with(builder, operand, -1)):
            return None  # part of `expand_shape`'s pattern
        if builder.config.target != "fast" and not is_used_only_by(filled, node):
            continue
        value, array = builder.reshape_to_scalar(operand), get_value_info(operand).array
        if not _is_filled_with(builder, fill.value, int(node.op_type == "Mul")):
            continue
        if node.op_type == "Add" and get_dtype(operand) in FLOAT_TYPES and (array is None or np.all(array == 0)):
            if array is None and builder.config.target != "fast":
                return Declined("preserving 0.0 + -0.0 = 0.0 would need as many nodes as the rewrite removes")
            wide_dtype = T.FLOAT if get_dtype(operand) == T.BFLOAT16 else get_dtype(operand)
            # Keep the addition on the scalars, because 0.0 + -0.0 is 0.0.
            total = builder.Add(builder.cast(fill.value, wide_dtype), builder.cast(value, wide_dtype))
            value = builder.cast_like(total, operand)
        return builder.canonical(FILL, fill.dims, value)
    return None


@rule(name="expand_of_constant", phase=Phase.FUSE, op_types=["Expand"])
def rewrite_expand_of_constant(node: ir.Node, builder: Builder) -> RuleResult:
    """Rewrite Expand(constant scalar, dims) as fill(dims, scalar), which onnxruntime runs faster."""
    fill = match_fill(builder, node.outputs[0]) if builder.config.target == "fast" else None
    if fill is None or _is_shape_arithmetic(node.outputs[0]) or not fits_constant_of_shape(builder, fill.value):
        return None
    return builder.canonical(FILL, *fill)


@rule(
    name="where_of_fill", phase=Phase.SIMPLIFY, op_types=SELECT_OPS, slow="it reads a full tensor that holds one value"
)
def rewrite_where_of_fill(node: ir.Node, builder: Builder) -> RuleResult:
    """Rewrite where(mask, fill(shape(x), value), x) as masked_fill(x, mask, value)."""
    select, declined = match_select(node), None
    if select is None or (
        get_value_info(node.outputs[0]).dtype == T.INT64
        and get_producer(select.condition, "Equal")
        and _is_shape_arithmetic(select.true_value)
    ):
        return None
    simplified = select
    for index in (1, 2):
        fill, others = match_fill(builder, select[index]), (select.condition, simplified[3 - index])
        if fill is None or (builder.config.target != "fast" and not is_used_only_by(select[index], node)):
            continue
        other_shape = broadcast_shapes(*map(get_shape, others))
        if broadcast_shapes(other_shape, get_shape(select[index])) == other_shape and is_proven_shape_of(
            fill.dims, *others
        ):
            simplified = simplified._replace(**{select._fields[index]: fill.value})
        else:
            declined = Declined("the fill may be larger than the other operands")
    if simplified is select:
        return declined
    if node.op_type == "Where" and is_zero_sign_observable(node.outputs[0], builder.cache):
        return Declined(
            "onnxruntime treats -0.0 differently with a scalar branch, and a later node depends on the sign"
        )
    return build_select(builder, *simplified)
