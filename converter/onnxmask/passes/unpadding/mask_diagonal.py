"""Evaluates a mask symbolically where the query and the key are the same token.

If that diagonal is never masked, as in a block-diagonal mask of concatenated sequences, no token is padding.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.axis_map import get_axis_map
from onnxmask.analysis.mask_values import UNMASKED_THRESHOLD
from onnxmask.analysis.selects import match_select
from onnxmask.analysis.value_info import get_dtype, get_rank, get_shape, get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import (
    UnknownError,
    get_attribute,
    get_operator,
    get_optional_input,
    get_present_inputs,
    serialize_attributes,
)
from onnxmask.graph.op_types import ELEMENTWISE_OPS, RESHAPE_OPS
from onnxmask.passes.unpadding.attention_masks import AttentionMatch
from onnxmask.passes.unpadding.regions import PackedRegion
from onnxmask.passes.unpadding.token_layout import Factor, Role
from onnxmask_ops.operators import EXPAND, FILL

type Indices = tuple[str | None, ...]  # the index variable of each axis; None if its size is 1
type Element = Hashable  # a float if it is constant, and otherwise a key that is equal for equal elements

_TOKEN = "token"
_MAX_DEPTH = 64
_VIEW_OPS = ("Squeeze", "Unsqueeze", "Identity", "Transpose", "Expand", EXPAND.op_type)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Abs": np.abs,
    "Min": lambda *terms: min(terms),
    "Max": lambda *terms: max(terms),
    "Sum": lambda *terms: sum(terms),
    "Log": np.log,
    "Not": np.logical_not,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
    "Equal": np.equal,
    "Less": np.less,
    "Greater": np.greater,
    "LessOrEqual": np.less_equal,
    "GreaterOrEqual": np.greater_equal,
}
_ABSORBING_ELEMENTS = {"Or": 1.0, "And": 0.0, "Mul": 0.0}


def _apply_elementwise(node: ir.Node, operands: Sequence[Element]) -> Element:
    op_type, first = node.op_type, operands[0]
    if op_type in ("Cast", "CastLike") and isinstance(first, float):
        return float(np.array(first).astype(get_dtype(node.outputs[0]).numpy()))
    if op_type in _ABSORBING_ELEMENTS and _ABSORBING_ELEMENTS[op_type] in operands:
        return _ABSORBING_ELEMENTS[op_type]
    if op_type in ("Sub", "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual") and first == operands[1]:
        operands = [0.0, 0.0]
    if op_type in _FUNCTIONS and all(isinstance(operand, float) for operand in operands):
        return float(_FUNCTIONS[op_type](*operands))
    return op_type, serialize_attributes(node), *operands


class _DiagonalEvaluator:
    """Evaluates single elements of tensors, taking the scores of `attention` and other token values as zero."""

    def __init__(self, attention: AttentionMatch, region: PackedRegion) -> None:
        self._region, self._steps = region, {step.node for step in attention.steps}
        self._elements: dict[tuple[ir.Value, Indices], Element] = {}

    def evaluate_element(self, value: ir.Value, indices: Indices, depth: int = 0) -> Element:
        """Return the element of `value` at `indices`, which broadcast against it. `depth` limits the recursion."""
        shape = get_shape(value)
        aligned = ((None,) * len(shape) + indices)[len(indices) :]
        key = value, tuple(None if dim == 1 else index for dim, index in zip(shape, aligned, strict=True))
        if key not in self._elements:
            try:
                element = self._evaluate_producer(*key, depth + 1) if depth < _MAX_DEPTH else None
            except UnknownError:
                element = None
            self._elements[key] = (value, *filter(None, key[1])) if element is None else element
        return self._elements[key]

    def _evaluate_producer(self, value: ir.Value, indices: Indices, depth: int) -> Element | None:
        node, array = value.producer(), get_value_info(value).array
        if value in self._region.layouts and node not in self._steps:
            return 0.0
        if array is not None and array.size and array.dtype != object and (array == array.flat[0]).all():
            return float(array.flat[0])
        if node is None:
            return None
        op_type, inputs = get_operator(node), get_present_inputs(node)
        if select := match_select(node):
            condition, *branches = (self.evaluate_element(operand, indices, depth) for operand in select)
            return branches[not condition] if isinstance(condition, float) else ("Where", condition, *branches)
        if op_type in _VIEW_OPS or op_type in RESHAPE_OPS:
            input_indices = self._map_indices(node, indices)
            return None if input_indices is None else self.evaluate_element(inputs[0], input_indices, depth)
        if op_type in ELEMENTWISE_OPS or op_type == "CastLike":
            return _apply_elementwise(node, [self.evaluate_element(operand, indices, depth) for operand in inputs])
        if op_type == "ConstantOfShape":
            return float(fill.numpy().item()) if (fill := get_attribute(node, "value")) else 0.0
        if op_type == FILL.op_type:
            return self.evaluate_element(inputs[1], (), depth)
        if op_type == "Range":
            return op_type, *(self.evaluate_element(operand, (), depth) for operand in inputs[::2]), indices
        if op_type in ("Trilu", "EyeLike") and indices[-2:] == (_TOKEN, _TOKEN):
            return self._evaluate_triangle(node, indices, depth)
        return None

    def _evaluate_triangle(self, node: ir.Node, indices: Indices, depth: int) -> Element | None:
        if node.op_type == "EyeLike":
            return float(not get_attribute(node, "k"))
        x, *offsets = get_present_inputs(node)
        offset = self.evaluate_element(offsets[0], (), depth) if offsets else 0.0
        if not isinstance(offset, float):
            return None
        is_kept = offset <= 0 if get_attribute(node, "upper", 1) else offset >= 0
        return self.evaluate_element(x, indices, depth) if is_kept else 0.0

    def _map_indices(self, node: ir.Node, indices: Indices) -> Indices | None:
        """Return the indices into the input of the view `node`, or None if it merges or splits axes."""
        x, axis_map = get_present_inputs(node)[0], get_axis_map(node, self._region.opset)
        if axis_map.is_reshape:
            input_dims, output_dims = ([dim for dim in get_shape(value) if dim != 1] for value in (x, node.outputs[0]))
            remaining = (index for index, dim in zip(indices, get_shape(node.outputs[0]), strict=True) if dim != 1)
            if input_dims != output_dims:
                return None
            return tuple(None if dim == 1 else next(remaining) for dim in get_shape(x))
        if not axis_map.kept and get_rank(x):
            return None
        mappings = (axis_map.find_by_input(0, axis) for axis in range(get_rank(x)))
        return tuple(None if axis is None or axis.outputs[0] is None else indices[axis.outputs[0]] for axis in mappings)


def has_unmasked_diagonal(attention: AttentionMatch, region: PackedRegion) -> bool:
    """Return whether each token of `region` attends to itself in `attention`, whatever the inputs are."""
    if attention.layout[-2:] != ((Factor(region.sequence_length, Role.TOKEN),),) * 2:
        return False
    mask_index = {"Softmax": 0, "Attention": 3}.get(get_operator(attention.node))
    mask = None if mask_index is None else get_optional_input(attention.node, mask_index)
    if mask is None or get_value_info(mask).shape is None:
        return False
    indices = (*(f"axis {axis}" for axis in range(get_rank(mask) - 2)), _TOKEN, _TOKEN)
    try:
        with np.errstate(all="ignore"):
            element = _DiagonalEvaluator(attention, region).evaluate_element(mask, indices)
    except UnknownError:
        return False
    return isinstance(element, float) and element > (0 if get_dtype(mask) == T.BOOL else UNMASKED_THRESHOLD)
