"""The repair of sizes in an integer type narrower than int64, which PyTorch's legacy exporter does not cast."""

import onnx_ir as ir

from onnxmask.analysis.value_info import get_value_info
from onnxmask.graph.dtypes import SIGNED_TYPES, UNSIGNED_TYPES, T, format_dtype
from onnxmask.graph.nodes import get_operator, get_present_inputs
from onnxmask.report import FindingKind
from onnxmask.rewriter.builder import Builder, TargetConfig
from onnxmask.rewriter.registry import ANY_OP_TYPE, Phase, RuleResult, rule
from onnxmask.rules.faults import register_fault
from onnxmask.rules.patterns.operand_types import TypeGroup, cast_inputs, get_type_groups

_NARROW_INTEGERS = (SIGNED_TYPES | UNSIGNED_TYPES) - {T.INT64, T.UINT64}


def _combines_sizes(node: ir.Node, group: TypeGroup) -> bool:
    """Decide whether `group` holds the parts of a shape vector, or the bounds of a Slice or a Range."""
    if node.op_type == "Concat":
        return any(get_value_info(value).rank == 1 for value in get_present_inputs(node))
    return node.op_type == "Range" or (node.op_type == "Slice" and 0 not in group.inputs)


def _find_narrow_inputs(node: ir.Node, config: TargetConfig) -> list[ir.Value]:
    """Return the inputs of `node` that have a narrow integer type where only int64 is valid."""
    has_narrow_input = any(get_value_info(value).dtype in _NARROW_INTEGERS for value in get_present_inputs(node))
    if not has_narrow_input or "::" in get_operator(node):
        return []
    return [
        value
        for group in get_type_groups(node, config.opset)
        if group.actual <= _NARROW_INTEGERS | {T.INT64}
        and (group.allowed == {T.INT64} or (T.INT64 in group.actual and _combines_sizes(node, group)))
        for index in group.inputs
        if (value := node.inputs[index]) is not None and get_value_info(value).dtype != T.INT64
    ]


@register_fault(FindingKind.LOAD, ANY_OP_TYPE)
def describe_narrow_size(node: ir.Node, config: TargetConfig) -> str | None:
    """Report an input of `node` that has a narrow integer type where the opset of `config` requires int64."""
    for value in _find_narrow_inputs(node, config):
        return f"its input {value.name!r} is {format_dtype(get_value_info(value).dtype)}, and needs a Cast to int64"
    return None


@rule(name="int64_size", phase=Phase.RECOGNIZE, op_types=[ANY_OP_TYPE])
def cast_sizes_to_int64(node: ir.Node, builder: Builder) -> RuleResult:
    """Cast a size, a count or an axis to int64 if the operator accepts no other integer type."""
    narrow_inputs = _find_narrow_inputs(node, builder.config)
    if not narrow_inputs:
        return None
    types = {index: T.INT64 for index, value in enumerate(node.inputs) if value in narrow_inputs}
    return builder.copy_node(node, cast_inputs(builder, node, types))
