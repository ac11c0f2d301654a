"""Bounds the L2 norm of each head of a query or key, by the spectral norms of the weights that project it.

Intervals alone overestimate a BERT layer's scores by several orders of magnitude, too much for a mask value of -10,000.
"""

import math

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.data_propagation import get_slices
from onnxmask.analysis.matching import get_producer, skip_no_ops
from onnxmask.analysis.value_info import Array, get_rank, get_shape, get_value_info
from onnxmask.graph.nodes import get_attribute, get_axis, get_operator, get_present_inputs
from onnxmask.passes.unpadding.attention_fusion import HeadOperand
from onnxmask.passes.unpadding.normalization import match_normalization
from onnxmask.passes.unpadding.range_analysis import RangeAnalysis, read_constant

_MAX_DEPTH = 10


def _read_weights(value: ir.Value | None) -> Array | None:
    """Return a finite constant as float32, through any Slice or Transpose of it."""
    if value is None or not get_value_info(value).foldable:
        return None
    node = get_producer(value, "Slice", "Transpose")
    array = _read_weights(node.inputs[0]) if node else read_constant(skip_no_ops(value))
    if array is None or node is None:
        return array.astype(np.float32, copy=False) if array is not None and np.isfinite(array).all() else None
    if node.op_type == "Transpose":
        return array.transpose(get_attribute(node, "perm"))
    slices = {axis % array.ndim: axis_slice for axis, axis_slice in get_slices(node).items()}
    return (
        None if None in slices.values() else array[tuple(slices.get(axis, slice(None)) for axis in range(array.ndim))]
    )


def _read_vector(value: ir.Value | None, size: int) -> Array | None:
    """Return a constant that varies along the last axis only, with `size` elements."""
    array = _read_weights(value)
    is_vector = array is not None and (array.size == 1 or array.size == array.shape[-1] == size)
    return np.broadcast_to(array.ravel(), size) if array is not None and is_vector else None


def _is_plain_gemm(node: ir.Node) -> bool:
    defaults = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0}
    return all(get_attribute(node, op_type, default) == default for op_type, default in defaults.items())


def _get_split_selection(value: ir.Value) -> Array | None:
    """Return the matrix that selects `value`, an output of a Split along the last axis, from the Split's input."""
    node, rank = value.producer(), get_rank(value)
    assert node is not None
    sizes = [size for output in node.outputs if isinstance(size := get_shape(output)[-1], int)]
    if get_axis(node, rank) != rank - 1 or len(sizes) != len(node.outputs):
        return None
    index = node.outputs.index(value)
    return np.eye(sum(sizes), sizes[index], -sum(sizes[:index]), np.float32)


class _HeadNorms:
    """Bounds the norm of each head of `value @ matrix`. A `matrix` of None is the identity."""

    def __init__(self, operand: HeadOperand, ranges: RangeAnalysis) -> None:
        self.head_count, self.head_size, self.ranges = operand.head_count, operand.head_size, ranges

    def _bound_ball(self, radius: float, matrix: Array | None) -> Array:
        """Bound the image of the vectors whose norm is at most `radius`."""
        if matrix is None:
            return np.full(self.head_count, radius)
        heads = matrix.reshape(len(matrix), self.head_count, self.head_size).swapaxes(0, 1).astype(np.float64)
        norms: Array = radius * np.sqrt(np.linalg.eigvalsh(heads.swapaxes(1, 2) @ heads)[:, -1])
        return norms

    def _bound_structure(self, value: ir.Value, matrix: Array | None, size: int, max_depth: int) -> Array | None:
        """Bound the norms from the operator that produces `value`, or return None if it is not supported."""
        node = value.producer()
        if node is None or (get_value_info(value).shape or (1,))[-1] != size:
            return None
        op_type, inputs = get_operator(node), get_present_inputs(node)
        if matrix is not None and (normalization := match_normalization(value)):
            scale = _read_vector(normalization.scale, size) if normalization.scale else np.ones(size, np.float32)
            shift = self.bound_norms(normalization.bias, matrix, 0) if normalization.bias else 0
            return None if scale is None else self._bound_ball(normalization.radius, scale[:, None] * matrix) + shift
        if op_type == "Add":
            return np.add(*(self.bound_norms(operand, matrix, max_depth) for operand in inputs))
        if op_type == "MatMul" and (weights := _read_weights(inputs[1])) is not None and weights.ndim == 2:
            return self.bound_norms(inputs[0], weights if matrix is None else weights @ matrix, max_depth)
        if op_type == "Gemm" and (weights := _read_weights(inputs[1])) is not None and _is_plain_gemm(node):
            product = self.bound_norms(inputs[0], weights if matrix is None else weights @ matrix, max_depth)
            return product + self.bound_norms(inputs[2], matrix, max_depth) if inputs[2:] else product
        if op_type == "Reshape" and get_shape(inputs[0])[-1:] == (size,):
            return self.bound_norms(inputs[0], matrix, max_depth)
        if op_type == "Split" and (selection := _get_split_selection(value)) is not None:
            return self.bound_norms(inputs[0], selection if matrix is None else selection @ matrix, max_depth)
        if op_type == "Mul" and matrix is not None:
            for x, factor in (inputs, inputs[::-1]):
                if (scale := _read_vector(factor, size)) is not None:
                    return self.bound_norms(x, scale[:, None] * matrix, max_depth)
        is_lookup = op_type == "Gather" and get_attribute(node, "axis", 0) == 0 and get_rank(inputs[0]) == 2
        if is_lookup and (table := _read_weights(inputs[0])) is not None:
            return self._bound_ball(math.sqrt(np.einsum("ij,ij->i", table, table).max(initial=0)), matrix)
        return None

    def bound_norms(self, value: ir.Value, matrix: Array | None, max_depth: int) -> Array:
        """Bound the norm of each head of `value @ matrix`, looking through at most `max_depth` producers."""
        size = self.head_count * self.head_size if matrix is None else len(matrix)
        if (vector := _read_vector(value, size)) is not None:
            image = vector if matrix is None else vector @ matrix
            return np.linalg.norm(image.reshape(self.head_count, -1), axis=1)
        is_opaque = not max_depth or value in self.ranges.guarded or skip_no_ops(value) in self.ranges.guarded
        norms = None if is_opaque else self._bound_structure(skip_no_ops(value), matrix, size, max_depth - 1)
        if norms is not None and np.isfinite(norms).all():
            return norms
        radius = self.ranges.get_interval(value).magnitude * math.sqrt(self.head_size if matrix is None else size)
        return self._bound_ball(radius, matrix)


def bound_head_norm(operand: HeadOperand, ranges: RangeAnalysis) -> float:
    """Return an upper bound on the L2 norm of any head of any token of `operand`, with its scale applied.

    `ranges` supplies the intervals of values whose producers are not analyzed.
    """
    if (get_value_info(operand.tensor).shape or (1,))[-1] != operand.head_count * operand.head_size:
        return abs(operand.scale) * ranges.get_interval(operand.tensor).magnitude * math.sqrt(operand.head_size)
    with np.errstate(all="ignore"):
        return abs(operand.scale) * float(
            _HeadNorms(operand, ranges).bound_norms(operand.tensor, None, _MAX_DEPTH).max()
        )
