"""Computes attention whose mask overflowed or was quantized, with the mask and the sum in full precision."""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.nan_propagation import find_nan_absorber
from onnxmask.analysis.value_info import Array
from onnxmask.graph.nodes import get_attribute, get_present_inputs
from onnxmask.verification.arrays import to_native
from onnxmask.verification.reference.override_registry import ValueGetter
from onnxmask.verification.reference.overrides.evaluation import evaluate_node, get_input_arrays
from onnxmask.verification.reference.overrides.mask_origins import (
    TRACED_OPS,
    has_quantized_mask,
    is_coarse,
    list_ancestors,
    may_overflow,
)

_QLINEAR_FUNCTIONS: dict[str, Any] = {"QLinearAdd": np.add, "QLinearMul": np.multiply, "QLinearWhere": np.where}


def list_mask_ancestors(node: ir.Node, model: ir.Model) -> list[ir.Value]:
    """Return the earlier values of `model` that the overrides of this module read for `node`."""
    return list_ancestors(get_present_inputs(node)) if may_overflow(node) or has_quantized_mask(node) else []


def _is_float(x: Any) -> bool:
    return x is not None and to_native(x).dtype.kind == "f"


def _widen(x: Array) -> Array:
    return x.astype(np.promote_types(to_native(x).dtype, np.float32)) if _is_float(x) else x


class _FullPrecisionEvaluator:
    """Recomputes the ancestors of a softmax's logits in at least float32, without coarse quantization."""

    def __init__(self, node: ir.Node, get_value: ValueGetter, model: ir.Model) -> None:
        self._get_value, self._model, self._readable = get_value, model, set(list_mask_ancestors(node, model))
        self._cache: dict[ir.Value, Array] = {}

    def __call__(self, value: ir.Value) -> Array:
        if value not in self._cache:
            self._cache[value] = self._compute(value)
        return self._cache[value]

    def _is_traced(self, node: ir.Node | None) -> bool:
        return node is not None and node.op_type in TRACED_OPS and self._readable.issuperset(get_present_inputs(node))

    def _compute(self, value: ir.Value) -> Array:
        node, rounded = value.producer(), self._get_value(value)
        if node is None or not _is_float(rounded) or not self._is_traced(node):
            return _widen(rounded)
        if node.op_type == "DequantizeLinear":
            return self.dequantize(*get_present_inputs(node)) if "axis" not in node.attributes else _widen(rounded)
        inputs = [operand and self(operand) for operand in node.inputs]
        if node.op_type in ("Cast", "CastLike"):
            return np.asarray(self._cast(inputs[0], rounded), _widen(rounded).dtype)
        if node.op_type == "Mul":  # an infinite factor of a 0/1 mask stands for the largest finite value
            inputs = [np.asarray(np.nan_to_num(x)) if np.size(x) == 1 else x for x in inputs]  # type: ignore[arg-type, type-var]
        return np.asarray(evaluate_node(node, inputs, self._model)[0])

    @staticmethod
    def _cast(x: Any, template: Array) -> Array:
        """Round `x` to the type of `template`, except where that would overflow."""
        narrow = _widen(x.astype(template.dtype))
        return np.where(np.isinf(narrow), x, narrow)

    def dequantize(self, codes: ir.Value, scale: ir.Value, zero_point: ir.Value | None = None) -> Array:
        """Return the float values of `codes`: from before a coarse quantization, or by `scale` and `zero_point`."""
        node, code_array, step = codes.producer(), self._get_value(codes), self._get_value(scale)
        if node is None or not is_coarse(step, 8 * code_array.itemsize) or not self._is_traced(node):
            offset = 0 if zero_point is None else self._get_value(zero_point)
            return np.asarray((code_array.astype(np.int64) - offset).astype(np.float32) * step)
        inputs = get_present_inputs(node)
        if node.op_type == "QuantizeLinear":
            return self(inputs[0])
        if node.op_type in _QLINEAR_FUNCTIONS:
            condition = [self._get_value(inputs.pop(0))] if node.op_type == "QLinearWhere" else []
            operands = (self.dequantize(*inputs[start : start + 3]) for start in (0, 3))
            return np.asarray(_QLINEAR_FUNCTIONS[node.op_type](*condition, *operands))
        arrays = [self.dequantize(inputs[0], scale, zero_point), *get_input_arrays(node, self._get_value)[1:]]
        return np.asarray(evaluate_node(node, arrays, self._model)[0])


def compute_overflowed_mask(node: ir.Node, get_value: ValueGetter, model: ir.Model) -> Any:
    """Replace each NaN that an overflowed mask causes in `node` of `model` by the value in full precision.

    All other values stay. `get_value` reads the inputs and their ancestors.
    """
    if not may_overflow(node) or has_quantized_mask(node):
        return None
    arrays, index = get_input_arrays(node, get_value), 3 if node.op_type == "Attention" else 0
    as_written = arrays[index] if index else evaluate_node(node, arrays, model)[0]
    is_nan = np.isnan(to_native(as_written))
    if not is_nan.any() or any(map(find_nan_absorber, node.outputs)):
        return None
    logits = _FullPrecisionEvaluator(node, get_value, model)(node.inputs[index])  # type: ignore[arg-type]
    exact = logits if index else evaluate_node(node, [logits], model)[0]
    arrays[index] = np.where(is_nan, exact.astype(as_written.dtype), as_written)
    return evaluate_node(node, arrays, model) if index else arrays[0]


def compute_unquantized_mask(node: ir.Node, get_value: ValueGetter, model: ir.Model) -> Any:
    """Compute a softmax `node` of `model` from the float sum of its scores and mask, if that was coarsely quantized.

    `get_value` reads the inputs and their ancestors.
    """
    if not has_quantized_mask(node):
        return None
    evaluator = _FullPrecisionEvaluator(node, get_value, model)
    arrays = get_input_arrays(node, get_value)
    inputs = get_present_inputs(node)
    if node.op_type == "Softmax":
        return evaluate_node(node, [evaluator(inputs[0])], model)[0].astype(arrays[0].dtype)
    softmax = ir.node("Softmax", [None], {"axis": get_attribute(node, "axis", -1)}, outputs=[ir.Value(name="weights")])
    weights = evaluate_node(softmax, [evaluator.dequantize(*inputs[:3])], model)[0]
    codes, weights = np.iinfo(arrays[0].dtype), np.nan_to_num(weights)  # no code stands for NaN
    return np.clip(np.rint(weights / arrays[3]) + arrays[4], codes.min, codes.max).astype(arrays[0].dtype)
