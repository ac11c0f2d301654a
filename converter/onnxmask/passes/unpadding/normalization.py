"""Matches layer and RMS normalization, as one operator or decomposed."""

import math
from typing import NamedTuple

import onnx_ir as ir

from onnxmask.analysis.attention import get_constant_scalar
from onnxmask.analysis.matching import get_axes, get_producer, skip_no_ops
from onnxmask.analysis.value_info import get_rank, get_shape, get_value_info
from onnxmask.graph.nodes import get_attribute, get_axis, get_operator, get_optional_input, get_present_inputs

# The input indices of each operator's scale and bias. Its other inputs are added up and normalized.
_PARAMETER_INDICES = {
    "LayerNormalization": (1, 2),
    "RMSNormalization": (1, None),
    "SimplifiedLayerNormalization": (1, None),
    "com.microsoft::SkipLayerNormalization": (2, 3),
    "com.microsoft::SkipSimplifiedLayerNormalization": (2, None),
    "com.microsoft::EmbedLayerNormalization": (5, 6),
}


class Normalization(NamedTuple):
    """`z * scale + bias`, where `z` has an L2 norm of at most `radius` along the last axis, or holds NaN."""

    terms: list[ir.Value]  # their sum is normalized
    radius: float
    has_epsilon: bool  # if not, a row of zeros gives NaN
    scale: ir.Value | None = None
    bias: ir.Value | None = None


def _match_operator(node: ir.Node, size: int) -> Normalization | None:
    rank, indices = get_rank(node.outputs[0]), _PARAMETER_INDICES[get_operator(node)]
    if get_axis(node, rank, -1) != rank - 1:
        return None
    terms = [value for index, value in enumerate(node.inputs) if value is not None and index not in indices]
    scale, bias = (None if index is None else get_optional_input(node, index) for index in indices)
    # Every operator's default epsilon is positive.
    return Normalization(terms, math.sqrt(size), get_attribute(node, "epsilon", 1) > 0, scale, bias)


def _get_radicand(factor: ir.Value, is_inverse: bool) -> ir.Value | None:
    """Return `v` if `factor` is sqrt(v), or 1 / sqrt(v) where `is_inverse` is true."""
    node = get_producer(factor, "Sqrt", "Pow", "Reciprocal", "Div")
    if node is None:
        return None
    first, *_, last = get_present_inputs(node) * 2
    if node.op_type in ("Sqrt", "Pow"):
        exponent = 0.5 if node.op_type == "Sqrt" else get_constant_scalar(last, first)
        return first if exponent == (-0.5 if is_inverse else 0.5) else None
    is_reciprocal = node.op_type == "Reciprocal" or get_constant_scalar(first, last) == 1
    return _get_radicand(last, not is_inverse) if is_reciprocal else None


def _is_mean_square(mean: ir.Value, x: ir.Value) -> bool:
    """Return whether `mean` is the mean of `x ** 2` along the last axis, with that axis kept."""
    node = get_producer(mean, "ReduceMean")
    if node is None or get_axes(node) not in ([-1], [get_rank(x) - 1]) or not get_attribute(node, "keepdims", 1):
        return False
    square = get_producer(node.inputs[0], "Pow", "Mul")
    if square is None:
        return False
    base, other = map(skip_no_ops, get_present_inputs(square))
    return base is skip_no_ops(x) and (
        other is base if square.op_type == "Mul" else get_constant_scalar(other, base) == 2
    )


def _match_decomposition(node: ir.Node, size: int) -> Normalization | None:
    """Match `x / sqrt(mean(x ** 2) + epsilon)`."""
    inputs = get_present_inputs(node)
    for x, factor in (inputs, inputs[::-1]) if node.op_type == "Mul" else (inputs,):
        total = get_producer(_get_radicand(factor, node.op_type == "Mul"), "Add")
        terms = get_present_inputs(total) if total else []
        for mean, constant in zip(terms, terms[::-1], strict=True):
            epsilon = get_constant_scalar(constant, mean)
            if epsilon is not None and epsilon >= 0 and _is_mean_square(mean, x):
                return Normalization([x], math.sqrt(size), epsilon > 0)
    return None


def match_normalization(value: ir.Value) -> Normalization | None:
    """Return the normalization along the last axis that produces `value`, if there is one."""
    node = value.producer()
    if node is None or value is not node.outputs[0] or not get_value_info(value).shape:
        return None
    size = get_shape(value)[-1]
    if not isinstance(size, int):
        return None
    if get_operator(node) in _PARAMETER_INDICES:
        return _match_operator(node, size)
    return _match_decomposition(node, size) if get_operator(node) in ("Mul", "Div") else None
