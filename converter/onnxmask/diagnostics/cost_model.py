"""A rough estimate of each node's work from its inferred shapes, which ranks the slow findings."""

import math

import onnx_ir as ir

from onnxmask.analysis.value_info import get_value_info

_DYNAMIC_DIM_SIZE = 256
_MAX_DYNAMIC_DIM_COUNT = 2  # queries and keys, or height and width; further dynamic dims count as 1
_MULTIPLY_ADDS_PER_ELEMENT = 16  # a matrix product does about this many in the time of one elementwise result
_INDEXING_COST = 20  # for each element, relative to an elementwise operator
_INDEXING_OPS = ("NonZero", "Compress", "Unique", "GatherND", "ScatterND")
_METADATA_OPS = ("Constant", "Shape", "Size", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity")
_REDUCING_PREFIXES = ("Reduce", "Arg", "Global")
_SCORE_PASS_COUNT = 3  # scale, mask and softmax


def _estimate_shape(value: ir.Value | None) -> list[int] | None:
    """Return the shape of `value` with a size assumed for each dynamic dim, or None if its rank is unknown."""
    shape = None if value is None else get_value_info(value).shape
    if shape is None:
        return None
    dynamic_axes = [axis for axis, dim in enumerate(shape) if not isinstance(dim, int) and (axis or len(shape) < 3)]
    sized_axes = dynamic_axes[-_MAX_DYNAMIC_DIM_COUNT:]
    return [
        dim if isinstance(dim, int) else _DYNAMIC_DIM_SIZE if axis in sized_axes else 1
        for axis, dim in enumerate(shape)
    ]


def estimate_cost(node: ir.Node) -> tuple[float, float] | None:
    """Return the cost of `node`, and the cost that a rewrite of it addresses, in elementwise results.

    Return None if a shape is unknown, or if the node is an attention operator, whose scores have no inferred shape.
    """
    costs = _estimate_own_cost(node)
    producer = node.inputs[0].producer() if node.inputs and node.inputs[0] is not None else None
    if costs is None or producer is None or producer.op_type not in (*_INDEXING_OPS, "Transpose"):
        return costs
    producer_costs = _estimate_own_cost(producer)  # a masked reduction or count also replaces its selection
    return producer_costs and (costs[0], costs[1] + producer_costs[1])


def _estimate_own_cost(node: ir.Node) -> tuple[float, float] | None:
    if node.op_type in _METADATA_OPS:
        return 0, 0
    output_shape = _estimate_shape(node.outputs[0]) if node.outputs else None
    if output_shape is None or "Attention" in node.op_type:
        return None
    size = math.prod(output_shape)
    if node.op_type in ("MatMul", "MatMulInteger", *_INDEXING_OPS) or node.op_type.startswith(_REDUCING_PREFIXES):
        input_shape = _estimate_shape(node.inputs[0]) if node.inputs else None
        if input_shape is None:
            return None
        if node.op_type.startswith("MatMul"):  # fused attention replaces the product whose first input is the scores
            multiply_add_count = size * math.prod(input_shape[-1:])
            return multiply_add_count / _MULTIPLY_ADDS_PER_ELEMENT, _SCORE_PASS_COUNT * math.prod(input_shape)
        cost = max(size, math.prod(input_shape)) * (_INDEXING_COST if node.op_type in _INDEXING_OPS else 1)
        return cost, cost
    return size, size * (_SCORE_PASS_COUNT if node.op_type == "Softmax" else 1)
