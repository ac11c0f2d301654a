"""Recognizes the mask with which a mixture-of-experts router sends tokens to one expert."""

from typing import NamedTuple

import onnx_ir as ir

from onnxmask.analysis.axis_map import get_axis_map
from onnxmask.analysis.value_info import get_rank, get_shape, get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import get_axis, get_operator, get_present_inputs

_COPY_OPS = {"Identity", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Split"}


class Router(NamedTuple):
    """The sizes of a top-k router."""

    experts_per_token: int
    expert_count: int  # 0 if unknown


def _trace_axis(value: ir.Value, axis: int, opset: int, as_bool: bool) -> tuple[ir.Node | None, ir.Value, int]:
    """Trace `axis` of `value` back through the nodes that copy it, and return the producer, value and axis there.

    With `as_bool`, only whether an element is nonzero must be preserved, so any Cast counts as a copy.
    """
    while (node := value.producer()) is not None and get_present_inputs(node):
        data, op_type = get_present_inputs(node)[0], get_operator(node)
        is_exact = get_value_info(value).dtype == T.INT64 and get_value_info(data).dtype == T.INT64
        if not (op_type in _COPY_OPS or op_type == "Gather" or (op_type == "Cast" and (as_bool or is_exact))):
            break
        mapping = get_axis_map(node, opset).find_by_output(node.outputs.index(value), axis)
        if mapping is None or mapping.inputs[0] is None:
            break
        value, axis = data, mapping.inputs[0]
    return value.producer(), value, axis


def _match_comparison(node: ir.Node, axis: int) -> tuple[ir.Value, int] | None:
    """Match a OneHot or Equal that compares a tensor with one number along `axis`. Return the tensor and its axis."""
    rank, inputs = get_rank(node.outputs[0]), get_present_inputs(node)
    if get_operator(node) == "OneHot":
        values, new_axis = get_value_info(inputs[2]).array, get_axis(node, rank, -1)
        if values is not None and (not values[0]) and (axis != new_axis):
            return (inputs[0], axis - (axis > new_axis))
        return None
    if get_operator(node) != "Equal":
        return None
    varying = [
        operand for operand in inputs if get_rank(operand) >= rank - axis and get_shape(operand)[axis - rank] != 1
    ]
    return (varying[0], axis - rank + get_rank(varying[0])) if len(varying) == 1 else None


def match_router(mask: ir.Value, opset: int) -> Router | None:
    """Match a `mask` that compares the indices of a TopK with a number, in a graph at `opset`.

    The indices are distinct, so such a mask is true at most once along the TopK axis.
    """
    for axis, experts_per_token in enumerate(get_shape(mask)):
        node, _, source_axis = _trace_axis(mask, axis, opset, as_bool=True)
        compared = (
            None
            if node is None or get_value_info(node.outputs[0]).shape is None
            else _match_comparison(node, source_axis)
        )
        if compared is None or not isinstance(experts_per_token, int) or not experts_per_token:
            continue
        node, indices, source_axis = _trace_axis(*compared, opset, as_bool=False)
        if node is None or get_operator(node) != "TopK" or indices is not node.outputs[1]:
            continue
        if get_axis(node, get_rank(indices), -1) == source_axis:
            expert_count = get_shape(get_present_inputs(node)[0])[source_axis]
            return Router(experts_per_token, expert_count if isinstance(expert_count, int) else 0)
    return None
