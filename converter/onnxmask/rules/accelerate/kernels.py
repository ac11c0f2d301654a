"""Replaces single standard nodes with faster kernels."""

from collections.abc import Hashable

import onnx_ir as ir

from onnxmask.analysis.dataflow import is_zero_sign_observable
from onnxmask.analysis.matching import get_producer, is_used_only_by
from onnxmask.analysis.value_info import get_rank, get_shape, get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import get_attribute, get_inputs, get_operator, get_present_inputs, serialize_attributes
from onnxmask.graph.op_types import DATA_MOVEMENT_OPS, ELEMENTWISE_OPS
from onnxmask.rewriter.builder import Builder
from onnxmask.rewriter.registry import Declined, Phase, RuleResult, rule
from onnxmask.rules.patterns.cost_model import get_outputs_if_kernel
from onnxmask.rules.patterns.fill_select import build_select, match_fill
from onnxmask.rules.patterns.selections import match_masked_read
from onnxmask_ops.operators import EXPAND, FILL, MASKED_FILL, MASKED_SELECT, NONZERO, OPERATORS, UNIQUE, WHERE

_DETERMINISTIC_OPS = (ELEMENTWISE_OPS | DATA_MOVEMENT_OPS | {"Shape", "Range"} | OPERATORS.keys()) - {"Constant"}
_SLOW_KERNEL_REASON = "onnxruntime's kernel is several times slower than onnxmask's"


def _get_value_number(value: ir.Value | None, cache: dict[Hashable, Hashable], max_depth: int = 48) -> Hashable:
    """Return a key that is equal for values which the same deterministic nodes compute from the same inputs."""
    if value is None or value in cache:
        return value and cache[value]
    node, array = value.producer(), get_value_info(value).array
    if array is not None and array.dtype != object:
        return array.dtype, array.shape, array.tobytes()
    if node is None or not max_depth or get_operator(node) not in _DETERMINISTIC_OPS:
        return value
    attributes = serialize_attributes(node)
    inputs = tuple(_get_value_number(operand, cache, max_depth - 1) for operand in node.inputs)
    cache[value] = cache.setdefault((node.op_type, len(node.outputs), value.index(), attributes, inputs), value)
    return cache[value]


@rule(
    name="repeated_kernel", phase=Phase.ACCELERATE, op_types=[MASKED_FILL, WHERE, FILL, EXPAND, NONZERO, MASKED_SELECT]
)
def deduplicate_kernel(node: ir.Node, builder: Builder) -> RuleResult:
    """Merge kernels that compute the same value, as onnxruntime does for standard nodes."""
    (output,) = node.outputs
    value_number = _get_value_number(output, builder.cache.setdefault(_get_value_number, {}))
    first_node = builder.cache.setdefault((node.graph, value_number), node)  # nodes are visited in order
    if first_node is node or first_node.graph is not node.graph or output.is_graph_output():
        return None
    return list(first_node.outputs)


@rule(name="fast_where", phase=Phase.ACCELERATE, op_types=["Where"], slow=_SLOW_KERNEL_REASON)
def rewrite_where_as_kernel(node: ir.Node, builder: Builder) -> RuleResult:
    """Replace Where with the MaskedFill or Where kernel."""
    condition, x, y = get_inputs(node, 3)
    if get_value_info(condition).dtype != T.BOOL or (
        get_producer(x, "ConstantOfShape") and get_producer(condition, "Equal") and get_value_info(x).dtype == T.INT64
    ):
        return None  # invalid, or PyTorch's `expand` of a shape
    if is_zero_sign_observable(node.outputs[0], builder.cache):
        return Declined(
            "the kernel keeps a -0.0 that onnxruntime's Where may not, and a later node depends on the sign"
        )
    if (negation := get_producer(condition, "Not")) and is_used_only_by(condition, node):
        condition, x, y = get_present_inputs(negation)[0], y, x
    return get_outputs_if_kernel(build_select(builder, condition, x, y))


@rule(name="fast_expand", phase=Phase.ACCELERATE, op_types=["Expand", "ConstantOfShape"], slow=_SLOW_KERNEL_REASON)
def rewrite_expand_as_kernel(node: ir.Node, builder: Builder) -> RuleResult:
    """Replace Expand and ConstantOfShape with the Expand or Fill kernel."""
    if fill := match_fill(builder, node.outputs[0]):
        return get_outputs_if_kernel(builder.canonical(FILL, *fill)[0])
    if get_operator(node) != "Expand" or get_rank(get_present_inputs(node)[1]) != 1:
        return None
    x, shape = get_inputs(node, 2)
    if get_value_info(x).shape is not None and get_value_info(x).shape == get_value_info(node.outputs[0]).shape:
        return None  # onnxruntime removes it
    return get_outputs_if_kernel(builder.canonical(EXPAND, x, shape)[0])


@rule(name="fast_nonzero", phase=Phase.ACCELERATE, op_types=["NonZero"], slow=_SLOW_KERNEL_REASON)
def rewrite_nonzero_as_kernel(node: ir.Node, builder: Builder) -> RuleResult:
    """Replace NonZero with the NonZero kernel."""
    return get_outputs_if_kernel(builder.canonical(NONZERO, *get_inputs(node, 1))[0])


@rule(name="fast_compress", phase=Phase.ACCELERATE, op_types=["Compress"], slow=_SLOW_KERNEL_REASON)
def rewrite_compress_as_kernel(node: ir.Node, builder: Builder) -> RuleResult:
    """Replace Compress with the MaskedSelect kernel."""
    x, condition = get_inputs(node, 2)
    if match_masked_read(node.outputs[0]) is None:
        axis = get_attribute(node, "axis")
        if axis is not None and axis % get_rank(x):
            return None
        x = builder.flatten(x) if axis is None else x
        if get_shape(condition) != get_shape(x)[:1]:  # Compress ignores the excess of a long condition
            condition = builder.Slice(condition, [0], builder.shape(x, 0, 1))
    return get_outputs_if_kernel(builder.canonical(MASKED_SELECT, x, condition)[0])


@rule(name="fast_unique", phase=Phase.ACCELERATE, op_types=["Unique"], slow=_SLOW_KERNEL_REASON)
def rewrite_unique_as_kernel(node: ir.Node, builder: Builder) -> RuleResult:
    """Replace Unique with the Unique kernel."""
    if "axis" in node.attributes and get_value_info(get_inputs(node, 1)[0]).shape is None:
        return None
    attributes = {name: get_attribute(node, name) for name in ("sorted", "axis")}
    return get_outputs_if_kernel(builder.canonical(UNIQUE, *get_inputs(node, 1), **attributes)[0])
