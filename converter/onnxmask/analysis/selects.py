"""Matches an elementwise select, in standard or canonical operators."""

from typing import NamedTuple

import onnx_ir as ir

from onnxmask.analysis.matching import get_producer, skip_no_ops
from onnxmask.analysis.value_info import get_value_info
from onnxmask.graph.nodes import get_operator, get_present_inputs
from onnxmask_ops.operators import MASKED_FILL, WHERE

SELECT_OPS = ("Where", WHERE.op_type, MASKED_FILL.op_type)


class SelectMatch(NamedTuple):
    """The operands of where(condition, true_value, false_value)."""

    condition: ir.Value
    true_value: ir.Value
    false_value: ir.Value


def match_select(node: ir.Node | None) -> SelectMatch | None:
    """Return the operands of `node`, if it is a Where or a MaskedFill."""
    if node is None or get_operator(node) not in SELECT_OPS or len(get_present_inputs(node)) != 3:
        return None
    first, second, third = get_present_inputs(node)
    if node.op_type == MASKED_FILL.op_type:
        return SelectMatch(second, third, first)
    return SelectMatch(first, second, third)


def match_nan_guard(node: ir.Node) -> ir.Value | None:
    """Return x, if `node` is Where(IsNaN(x), 0, x)."""
    select = match_select(node)
    is_nan = select and get_producer(select.condition, "IsNaN")
    if not (select and is_nan and skip_no_ops(get_present_inputs(is_nan)[0]) is skip_no_ops(select.false_value)):
        return None
    fill = get_value_info(select.true_value).array
    return select.false_value if fill is not None and fill.size == 1 and not fill.any() else None
