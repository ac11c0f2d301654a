"""Rules that replace a node whose element type has no kernel on the provider, without changing its values."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnxmask.analysis.shape_inference import get_schema
from onnxmask.analysis.value_info import get_dtype, get_rank, get_value_info
from onnxmask.graph.dtypes import COMPLEX_TYPES, T, format_dtype
from onnxmask.graph.nodes import get_attribute, get_inputs, get_operator, get_present_inputs
from onnxmask.graph.op_types import DATA_MOVEMENT_OPS, MASK_AND_FILL_OPS
from onnxmask.operators.common import masks
from onnxmask.operators.common.promotion import NO_COMPLEX_MESSAGE
from onnxmask.rewriter.builder import BUILT_KEY, Builder, TargetConfig
from onnxmask.rewriter.registry import ANY_OP_TYPE, Declined, Phase, RuleResult, rule
from onnxmask.rules.patterns.fill_select import match_fill
from onnxmask.runtime.providers import cpu, has_kernel

# For each type, the types that represent all of its values, in order of preference.
_WIDER_TYPES = {
    T.BOOL: (T.UINT8, T.INT32, T.INT64),
    **dict.fromkeys((T.INT8, T.UINT8, T.INT16, T.UINT16), (T.INT32, T.INT64, T.FLOAT)),
    **dict.fromkeys((T.INT32, T.UINT32), (T.INT64, T.DOUBLE)),
    **dict.fromkeys((T.FLOAT16, T.BFLOAT16), (T.FLOAT,)),
    T.FLOAT: (T.DOUBLE,),
}
# A cast from uint64 to int64 preserves the bits but not the order, so it is valid only for these operators.
_ORDER_INDEPENDENT_OPS = (DATA_MOVEMENT_OPS | {"Equal", "Add"}) - {"TopK", "Unique"}
_ALWAYS_SUPPORTED_OPS = ("Constant", "Cast", "Shape", "Loop", "If")


def _lacks_kernel(node: ir.Node, config: TargetConfig) -> bool:
    """Return whether `node` has no kernel for `config`, and is a mask or fill operator or was built by a rule."""
    name = get_operator(node)
    is_in_scope = name in MASK_AND_FILL_OPS or (
        BUILT_KEY in node.meta and not node.domain and name not in _ALWAYS_SUPPORTED_OPS
    )
    return is_in_scope and not _is_supported(node, config)


def _is_supported(node: ir.Node, config: TargetConfig) -> bool:
    """Return whether `node` has a kernel on the target provider and can also be made to run on the CPU.

    A later conversion for the CPU legalizes only mask and fill operators, so any other operator needs a CPU kernel now.
    """
    return has_kernel(node, config) and (node.op_type in MASK_AND_FILL_OPS or cpu.has_kernel(node, config.opset))


def _build_with_wide_dtype(node: ir.Node, builder: Builder, dtype: ir.DataType, wide_dtype: ir.DataType) -> RuleResult:
    """Rebuild `node` with its data cast from `dtype` to `wide_dtype` and back. Return None if that has no kernel."""
    schema = get_schema(node.op_type, builder.config.opset)
    assert schema is not None
    type_parameter = schema.inputs[node.op_type == "Where"].type_str

    def is_data(formals: Sequence[Any], index: int) -> bool:
        return bool(formals[min(index, len(formals) - 1)].type_str == type_parameter)

    inputs = [
        value and (builder.cast(value, wide_dtype) if is_data(schema.inputs, index) else value)
        for index, value in enumerate(node.inputs)
    ]
    outputs = builder.copy_node(node, inputs)
    if not _is_supported(builder.nodes[-1], builder.config):
        return None
    return [
        builder.cast(value, dtype) if is_data(schema.outputs, index) else value for index, value in enumerate(outputs)
    ]


@rule(name="nonzero_of_bool", phase=Phase.LEGALIZE, op_types=["NonZero"])
def rewrite_nonzero_as_bool(node: ir.Node, builder: Builder) -> RuleResult:
    """Rewrite NonZero(x) as NonZero(x != 0) if the type of x has no kernel."""
    (x,) = get_inputs(node, 1)
    if not _lacks_kernel(node, builder.config) or get_dtype(x) in {*COMPLEX_TYPES, T.BOOL}:
        return None
    return builder.NonZero(masks.cast_to_bool(builder, x))


@rule(name="fill_by_expand", phase=Phase.LEGALIZE, op_types=["ConstantOfShape"])
def rewrite_fill_as_expand(node: ir.Node, builder: Builder) -> RuleResult:
    """Rewrite ConstantOfShape as Expand if its type has no kernel."""
    fill = match_fill(builder, node.outputs[0]) if _lacks_kernel(node, builder.config) else None
    return fill and builder.Expand(fill.value, fill.dims)


@rule(name="trilu_by_where", phase=Phase.LEGALIZE, op_types=["Trilu"])
def rewrite_trilu_as_where(node: ir.Node, builder: Builder) -> RuleResult:
    """Rewrite Trilu(x) on strings as Where(Trilu(true), x, "")."""
    x, *other_inputs = get_present_inputs(node)
    if get_value_info(x).dtype != T.STRING or not _lacks_kernel(node, builder.config):
        return None
    all_true = builder.ConstantOfShape(builder.shape(x, -2), value=ir.tensor([True]))
    return builder.Where(builder.copy_node(node, [all_true, *other_inputs])[0], x, builder.make_zero(T.STRING))


@rule(name="gather_of_strings", phase=Phase.LEGALIZE, op_types=["Gather"])
def rewrite_string_gather(node: ir.Node, builder: Builder) -> RuleResult:
    """Transpose strings so that Gather reads along their last axis.

    On any other axis, onnxruntime copies only the first string of each slice.
    """
    if BUILT_KEY not in node.meta or get_value_info(node.outputs[0]).dtype != T.STRING:
        return None
    x, indices = get_inputs(node, 2)
    axis, rank, indices_rank = get_attribute(node, "axis", 0) % get_rank(x), get_rank(x), get_rank(indices)
    if axis == rank - 1:
        return None
    gathered = builder.Gather(
        builder.transpose(x, [*range(axis), *range(axis + 1, rank), axis]), indices, axis=rank - 1
    )
    return builder.transpose(
        gathered, [*range(axis), *range(rank - 1, rank - 1 + indices_rank), *range(axis, rank - 1)]
    )


@rule(name="wider_type", phase=Phase.LEGALIZE, op_types=[ANY_OP_TYPE])
def widen_element_type(node: ir.Node, builder: Builder) -> RuleResult:
    """Run a node in a wider element type if its own type has no kernel."""
    if not _lacks_kernel(node, builder.config) or node.op_type in ("Unique", "ConstantOfShape"):
        return None
    data = get_inputs(node, 1 + (node.op_type == "Where"))[-1]
    dtype = get_dtype(data)
    if dtype in COMPLEX_TYPES:
        return Declined(NO_COMPLEX_MESSAGE)
    wide_dtypes = (
        (T.INT64,) if dtype == T.UINT64 and node.op_type in _ORDER_INDEPENDENT_OPS else _WIDER_TYPES.get(dtype, ())
    )
    if get_schema(node.op_type, builder.config.opset) is None or get_attribute(node, "reduction", "none") != "none":
        wide_dtypes = ()
    for wide_dtype in wide_dtypes:
        if outputs := _build_with_wide_dtype(node, builder, dtype, wide_dtype):
            return outputs
    if node.op_type == "Compress":
        return _decompose_compress(node, builder)
    return Declined(f"no type that represents every {format_dtype(dtype)} value has a kernel")


def _decompose_compress(node: ir.Node, builder: Builder) -> RuleResult:
    """Rewrite a Compress `node` as Gather and NonZero."""
    x, condition = get_inputs(node, 2)
    axis = get_attribute(node, "axis")
    data = builder.flatten(x) if axis is None else x
    return builder.Gather(data, builder.flatten(builder.NonZero(condition)), axis=axis or 0)
