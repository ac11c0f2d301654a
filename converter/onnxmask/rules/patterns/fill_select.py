"""Patterns that match a fill or a select in any of its forms, whether standard or onnxmask nodes.

Matching does not canonicalize: a standard node stays in the graph until a rule gains by replacing it.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxmask.analysis import dims
from onnxmask.analysis.dim_aliasing import has_unproven_equality
from onnxmask.analysis.matching import get_producer, skip_no_ops
from onnxmask.analysis.value_info import get_declared_dtype, get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import get_attribute, get_inputs, get_present_inputs
from onnxmask.operators.common.promotion import promote_as_pytorch
from onnxmask.rewriter.builder import Builder
from onnxmask_ops.operators import EXPAND, FILL, MASKED_FILL, WHERE

FILL_OPS = ("ConstantOfShape", "Expand", FILL.op_type, EXPAND.op_type)


class FillMatch(NamedTuple):
    """A tensor of shape `dims` in which every element is `value`."""

    dims: ir.Value
    value: ir.Value  # a scalar


def has_one_element(value: ir.Value) -> bool:
    """Return whether `value` is known to have exactly one element."""
    return dims.get_static_size(get_value_info(value).shape) == 1


def match_fill(builder: Builder, value: ir.Value) -> FillMatch | None:
    """Match `value` as a fill, using `builder` to make its scalar.

    A Fill with `upper_bounds` does not match, because a rewrite would drop its bounds check.
    """
    node = get_producer(value, *FILL_OPS)
    if (
        node is None
        or "upper_bounds" in node.attributes
        or len(get_present_inputs(node)) != 2 - (node.op_type == "ConstantOfShape")
    ):
        return None
    inputs = get_present_inputs(node)
    if node.op_type == "ConstantOfShape":
        tensor = get_attribute(node, "value", ir.Tensor(np.zeros(1, np.float32), T.FLOAT))
        return (
            FillMatch(inputs[0], builder.constant(tensor.numpy().reshape(()), tensor.dtype))
            if tensor.size == 1
            else None
        )
    if node.op_type == FILL.op_type:
        return FillMatch(*inputs) if get_value_info(inputs[1]).shape == () else None
    return (
        FillMatch(inputs[1], builder.reshape_to_scalar(inputs[0])) if is_scalar_for_dims(inputs[0], inputs[1]) else None
    )


def is_scalar_for_dims(value: ir.Value, fill_dims: ir.Value) -> bool:
    """Return whether `value` has one element, and a rank no greater than the length of `fill_dims`."""
    return has_one_element(value) and len(get_value_info(value).shape or ()) <= (
        dims.get_static_size(get_value_info(fill_dims).shape) or 0
    )


def is_proven_shape_of(vector: ir.Value, *tensors: ir.Value) -> bool:
    """Return whether `vector`, whose symbolic dims match those of `tensors`, equals them at run time.

    The symbols alone do not prove it, because two input dims with one name may differ.
    """
    shape_node = get_producer(vector, "Shape")
    if shape_node and skip_no_ops(get_present_inputs(shape_node)[0]) in map(skip_no_ops, tensors):
        return True
    return not has_unproven_equality(vector, *tensors)


def build_select(builder: Builder, condition: ir.Value, true_value: ir.Value, false_value: ir.Value) -> ir.Value:
    """Add where(`condition`, `true_value`, `false_value`) to `builder`, as MaskedFill if `true_value` is a scalar."""
    if get_value_info(true_value).shape == ():
        return builder.canonical(MASKED_FILL, false_value, condition, true_value)[0]
    return builder.canonical(WHERE, condition, true_value, false_value)[0]


def build_pytorch_where(node: ir.Node, builder: Builder) -> ir.Value:
    """Add an onnxmask Where of the three inputs of `node` to `builder`.

    Its type is the declared type of `node`, or else the result of PyTorch's type promotion.
    """
    condition, x, y = get_inputs(node, 3)
    dtype = get_declared_dtype(node.outputs[0]) or promote_as_pytorch(x, y)
    return builder.canonical(WHERE, builder.cast(condition, T.BOOL), builder.cast(x, dtype), builder.cast(y, dtype))[0]
