"""Lifting of an elementwise function over a masked read: f(x[mask]) = f(x)[mask].

This is valid only if f cannot fail on the elements that the mask does not select.
"""

import onnx_ir as ir

from onnxmask.analysis.matching import skip_no_ops
from onnxmask.analysis.selects import SELECT_OPS
from onnxmask.analysis.value_info import get_rank, get_shape, get_value_info
from onnxmask.graph.dtypes import FLOAT_TYPES, T
from onnxmask.graph.nodes import UnknownError, get_node_label, get_operator, get_present_inputs
from onnxmask.graph.op_types import ELEMENTWISE_OPS
from onnxmask.operators.common import masks
from onnxmask.rewriter.builder import Builder
from onnxmask.rules.patterns.fill_select import match_fill
from onnxmask.rules.patterns.selections import MaskedRead, is_same_mask, match_masked_read

_MAX_DEPTH = 64


def is_elementwise(node: ir.Node) -> bool:
    """Return whether `node` is an elementwise operator or a select."""
    return get_operator(node) in ELEMENTWISE_OPS or get_operator(node) in SELECT_OPS


def can_fail(node: ir.Node) -> bool:
    """Return whether the elementwise `node` fails on some values: integer division by 0 or -1, or a Cast of strings."""
    if node.op_type in ("Div", "Mod") and get_value_info(node.outputs[0]).dtype not in FLOAT_TYPES:
        divisors = get_value_info(get_present_inputs(node)[1]).symbolic_value
        return not divisors or not all(isinstance(divisor, int) and divisor not in (0, -1) for divisor in divisors)
    return node.op_type == "Cast" and get_value_info(get_present_inputs(node)[0]).dtype == T.STRING


def find_masked_read(value: ir.Value, visited: set[ir.Value] | None = None) -> MaskedRead | None:
    """Return the first masked read in the elementwise expression `value`, skipping the values in `visited`."""
    value, visited = skip_no_ops(value), set() if visited is None else visited
    read, node = match_masked_read(value), value.producer()
    if read or node is None or not is_elementwise(node) or value in visited or len(visited) > _MAX_DEPTH:
        return read
    visited.add(value)
    return next(filter(None, (find_masked_read(operand, visited) for operand in get_present_inputs(node))), None)


class ElementwiseLifter:
    """A rewriter of elementwise expressions over x[mask] into the same expressions over the full tensors."""

    def __init__(self, builder: Builder, mask: ir.Value, reference: ir.Value, rank: int) -> None:
        """Create a lifter.

        Args:
            builder: The builder that receives the new nodes.
            mask: The mask that every read in the expression must use.
            reference: The tensor to whose leading dims the full tensors are resized.
            rank: The rank of the selected values: one axis for the mask, plus the axes that it does not index.
        """
        self.builder, self.mask, self.reference, self.rank = builder, mask, reference, rank
        self._lifted: dict[ir.Value, ir.Value] = {}

    def lift(self, value: ir.Value, depth: int = 0) -> ir.Value:
        """Return `value` computed on the full tensors, or raise UnknownError. `depth` is the recursion depth."""
        value = skip_no_ops(value)
        if value not in self._lifted:
            self._lifted[value] = self._lift_uncached(value, depth)
        return self._lifted[value]

    def _lift_uncached(self, value: ir.Value, depth: int) -> ir.Value:
        builder, node, shape = self.builder, value.producer(), get_shape(value)
        if len(shape) < self.rank or shape[0] == 1:
            return value if len(shape) < self.rank else builder.Squeeze(value, axes=[0])
        if len(shape) == self.rank and node is not None and depth < _MAX_DEPTH:
            read = match_masked_read(value)
            if read and is_same_mask(read.mask, self.mask):
                return masks.resize_like(builder, read.x, self.reference, get_rank(self.mask))
            if self.rank == 1 and (fill := match_fill(builder, value)):
                return fill.value
            if get_operator(node) == "Expand" and get_shape(get_present_inputs(node)[0]) == shape:
                return self.lift(get_present_inputs(node)[0], depth + 1)
            if is_elementwise(node):
                if can_fail(node):
                    raise UnknownError(f"node {get_node_label(node)!r} could fail on unselected elements")
                return builder.copy_node(node, [operand and self.lift(operand, depth + 1) for operand in node.inputs])[
                    0
                ]
        raise UnknownError(f"{value.name!r} is not an elementwise function of the selected elements")
