"""Repairs of nodes that are invalid as written, or that onnxruntime computes incorrectly."""

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.matching import get_producer, skip_no_ops
from onnxmask.analysis.value_info import get_dtype, get_value_info
from onnxmask.errors import ModelError
from onnxmask.graph.dtypes import COMPLEX_TYPES, FLOAT_TYPES, NUMERIC_TYPES, T
from onnxmask.graph.nodes import get_attribute, get_inputs, get_node_label, get_present_inputs
from onnxmask.graph.op_types import RESHAPE_OPS
from onnxmask.operators import OP_DEFINITIONS
from onnxmask.rewriter.builder import Builder
from onnxmask.rewriter.registry import Declined, Phase, RuleResult, rule
from onnxmask.rules.patterns.fill_select import build_pytorch_where
from onnxmask.runtime.providers import has_kernel
from onnxmask_ops.operators import UNIQUE


@rule(
    name="canonical_operands",
    phase=Phase.RECOGNIZE,
    op_types=(name for name, definition in OP_DEFINITIONS.items() if definition.validate),
)
def validate_canonical_inputs(node: ir.Node, builder: Builder) -> RuleResult:
    """Validate the inputs of an onnxmask node, and cast them as its definition requires."""
    definition = OP_DEFINITIONS[node.op_type]
    assert definition.validate is not None
    expected_count, actual_count = len(definition.signature.inputs), len(get_present_inputs(node))
    if actual_count != expected_count or len(node.inputs) != expected_count:
        raise ModelError(
            f"node {get_node_label(node)!r}: {node.op_type} takes {expected_count} inputs, but has {actual_count}"
        )
    if any(get_dtype(value) in COMPLEX_TYPES for value in get_present_inputs(node)):
        return None
    try:
        outputs = definition.validate(node, builder)
    except (TypeError, ValueError) as error:
        raise ModelError(f"node {get_node_label(node)!r}: {error}") from None
    return None if builder.nodes[-1].inputs == node.inputs else outputs


def is_invalid_where(node: ir.Node) -> bool:
    """Return whether the Where `node` has a condition that is not bool, or branches of different types."""
    if len(get_present_inputs(node)) != 3:
        return False
    condition, x, y = (get_value_info(value).dtype for value in get_present_inputs(node))
    return {condition, x, y} <= NUMERIC_TYPES | {T.STRING} and (condition != T.BOOL or x != y)


@rule(name="invalid_where", phase=Phase.RECOGNIZE, op_types=["Where"])
def repair_invalid_where(node: ir.Node, builder: Builder) -> RuleResult:
    """Cast the condition of an invalid Where to bool, and its branches to one type."""
    if not is_invalid_where(node):
        return None
    condition, x, y = get_inputs(node, 3)
    if get_dtype(condition) == T.STRING or (get_dtype(x) == T.STRING) != (get_dtype(y) == T.STRING):
        return None
    return build_pytorch_where(node, builder)


def _is_nan_free(value: ir.Value, depth: int = 8) -> bool:
    """Return whether `value` provably contains no NaN, searching at most `depth` producers back."""
    value_info = get_value_info(value)
    if value_info.dtype not in FLOAT_TYPES or value_info.array is not None:
        return value_info.dtype not in FLOAT_TYPES or not np.isnan(value_info.array).any()  # type: ignore[arg-type]
    node = get_producer(value, "Where", "Concat", "Cast", *RESHAPE_OPS)
    if node is None or depth == 0:
        return False
    inputs = get_present_inputs(node)
    if node.op_type == "Where":
        is_nan = get_producer(inputs[0], "IsNaN")
        inputs = (
            inputs[1:2]
            if is_nan and skip_no_ops(get_present_inputs(is_nan)[0]) is skip_no_ops(inputs[2])
            else inputs[1:]
        )
    elif node.op_type != "Concat":
        inputs = inputs[:1]
    return all(get_value_info(operand).dtype != T.STRING and _is_nan_free(operand, depth - 1) for operand in inputs)


def _has_nonempty_slices(x: ir.Value, axis: int) -> bool:
    """Return whether the slices of `x` along `axis` provably have elements."""
    shape, concat = get_value_info(x).shape, get_producer(x, "Concat")
    if concat and get_attribute(concat, "axis") != axis and _has_nonempty_slices(get_present_inputs(concat)[-1], axis):
        return True
    return bool(shape) and all(
        isinstance(dim, int) and dim
        for other_axis, dim in enumerate(shape or ())
        if other_axis != axis % len(shape or ())
    )


def describe_unique_fault(node: ir.Node) -> str | None:
    """Return the bug in onnxruntime's Unique that `node` may trigger, or None."""
    if not get_present_inputs(node):
        return None
    x, axis = get_present_inputs(node)[0], get_attribute(node, "axis")
    if not _is_nan_free(x):
        return "onnxruntime's Unique drops values around NaN"
    if axis is not None and not _has_nonempty_slices(x, axis):
        return "onnxruntime's Unique aborts the process on empty slices"
    return None


@rule(name="unreliable_unique", phase=Phase.RECOGNIZE, op_types=["Unique"])
def replace_unreliable_unique(node: ir.Node, builder: Builder) -> RuleResult:
    """Replace a Unique that has no kernel, or whose input may contain NaN or empty slices."""
    (x,) = get_inputs(node, 1)
    if get_dtype(x) in COMPLEX_TYPES or (has_kernel(node, builder.config) and not describe_unique_fault(node)):
        return None
    if "axis" in node.attributes and get_value_info(x).shape is None:
        return Declined(f"the rank of {x.name!r} is unknown")
    return builder.canonical(UNIQUE, x, sorted=get_attribute(node, "sorted", 1), axis=get_attribute(node, "axis"))
