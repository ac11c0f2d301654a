"""Finds the softmax nodes whose mask may have overflowed or was quantized, without consulting any rule."""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.value_info import Array, get_value_info
from onnxmask.graph.dtypes import FLOAT_TYPES, T
from onnxmask.graph.nodes import get_attribute, get_present_inputs
from onnxmask.graph.op_types import RESHAPE_OPS

_UNARY = {*RESHAPE_OPS, "Expand", "onnxmask_Expand", "Gather", "Slice", "Tile", "Transpose", "Neg", "Log"}
_UNARY |= {"Cast", "CastLike", "QuantizeLinear", "DequantizeLinear"}
_SELECTIONS = {"Where", "QLinearWhere", "onnxmask_Where", "onnxmask_MaskedFill", "Trilu", "Concat", "Pad", "ScatterND"}
_PRODUCTS = {"Mul", "QLinearMul"}
TRACED_OPS = {*_UNARY, *_SELECTIONS, *_PRODUCTS, "Add", "QLinearAdd", "Sub", "Sum", "Div", "Min", "Max", "Clip"}
TRACED_OPS |= {"onnxmask_Fill"}
_QUANTIZED_OPERANDS = {"DequantizeLinear": (0,), "QLinearSoftmax": (0,), "QLinearWhere": (1, 4)}
_QUANTIZED_OPERANDS |= dict.fromkeys(("QLinearAdd", "QLinearMul"), (0, 3))
_LOGITS_INDEX = {"Softmax": 0, "QLinearSoftmax": 0, "Attention": 3}
_MAX_VALUE_COUNT = 256
_MIN_MASK_MAGNITUDE = 900
_TYPICAL_MASK_MAGNITUDE = 1e4


def list_ancestors(values: list[ir.Value]) -> list[ir.Value]:
    """Return `values` and the values that they are computed from through TRACED_OPS, nearest first."""
    ancestors = list(values)
    for value in ancestors:
        if (node := value.producer()) and node.op_type in TRACED_OPS and len(ancestors) < _MAX_VALUE_COUNT:
            ancestors += [operand for operand in dict.fromkeys(get_present_inputs(node)) if operand not in ancestors]
    return ancestors


def is_coarse(step: Array | float, bit_width: int) -> bool:
    """Return whether a quantization scale `step` at `bit_width` bits is NaN or too large for softmax logits."""
    return not (np.all(step < 0.1) or np.all(np.float64(step) * 2.0**bit_width < _MIN_MASK_MAGNITUDE))


def _read_constant(value: ir.Value | None) -> Array | None:
    if value is None or not get_value_info(value).foldable or get_value_info(value).dtype == T.STRING:
        return None
    node = value.producer()
    tensor = get_attribute(node, "value") if node and node.op_type == "ConstantOfShape" else None
    tensor = ir.convenience.get_const_tensor(value) if tensor is None else tensor
    return None if tensor is None else tensor.numpy().astype(np.float64)


def _read_float_operand(value: ir.Value) -> Array | None:
    """Return the constant `value`, or None. A float32 or float64 infinity is deliberate, so it counts as finite."""
    constant = _read_constant(value) if get_value_info(value).dtype in FLOAT_TYPES else None
    dtype = get_value_info(value).dtype
    if constant is None or dtype not in (T.FLOAT, T.DOUBLE):
        return constant
    return np.asarray(np.nan_to_num(constant, posinf=_TYPICAL_MASK_MAGNITUDE, neginf=-_TYPICAL_MASK_MAGNITUDE))


def _list_operands(node: ir.Node) -> Iterator[ir.Value | Array]:
    """Yield the operands that hold the data of `node`. A constant is yielded as its float values."""
    if node.op_type in _QUANTIZED_OPERANDS:
        for index in _QUANTIZED_OPERANDS[node.op_type]:
            codes, scale, zero_point = map(_read_constant, (*node.inputs, None)[index : index + 3])
            if codes is None or scale is None or scale.size != 1:
                yield from filter(None, node.inputs[index : index + 1])
            else:
                yield np.asarray((codes - (0 if zero_point is None else zero_point)) * scale)
    elif node.op_type in TRACED_OPS:
        for value in get_present_inputs(node)[: 1 if node.op_type in _UNARY else None]:
            if get_value_info(value).dtype in FLOAT_TYPES or node.op_type in _UNARY:
                constant = _read_float_operand(value)
                yield value if constant is None else constant


class _Logits:
    """The nodes that compute one tensor of logits."""

    def __init__(self, logits: ir.Value) -> None:
        self.operands: dict[ir.Node, list[ir.Value | Array]] = {}
        self._bounds: dict[ir.Node, float] = {}
        pending = [logits]
        for value in pending:
            node = value.producer()
            if node and node.op_type in TRACED_OPS and node not in self.operands and len(pending) < _MAX_VALUE_COUNT:
                self.operands[node] = list(_list_operands(node))
                pending += [operand for operand in self.operands[node] if isinstance(operand, ir.Value)]

    def get_bound(self, operand: ir.Value | Array) -> float:
        """Return the largest magnitude that constants can give `operand`, if all other data lies within [-1, 1]."""
        if not isinstance(operand, ir.Value):
            return float(np.fmax.reduce(np.abs(operand), axis=None, initial=0))
        node = operand.producer()
        if node is None or node not in self.operands:
            return 1.0
        if node not in self._bounds:
            bounds = list(map(self.get_bound, self.operands[node]))
            if node.op_type in _PRODUCTS:
                self._bounds[node] = math.prod(bounds)
            elif node.op_type == "Div" and len(bounds) == 2:
                self._bounds[node] = bounds[0] / (bounds[1] or 1)
            else:
                self._bounds[node] = _TYPICAL_MASK_MAGNITUDE if node.op_type == "Log" else max(bounds, default=1.0)
        return self._bounds[node]

    def _depends_on_scores(self, operand: ir.Value | Array) -> bool:
        """Check whether `operand` is computed from a matrix product, and so holds no flags."""
        ancestors = list_ancestors([operand]) if isinstance(operand, ir.Value) else []
        producers = (value.producer() for value in ancestors if get_value_info(value).dtype != T.BOOL)
        return any(node is not None and node.op_type.endswith(("MatMul", "Gemm", "Conv")) for node in producers)

    def has_mask(self) -> bool:
        """Return whether a mask contributes to the logits."""
        has_sum = any(node.op_type in ("Add", "QLinearAdd", "Sub", "Sum") for node in self.operands)
        for node, operands in self.operands.items():
            is_large = self.get_bound(node.outputs[0]) >= _MIN_MASK_MAGNITUDE
            scales_flags = has_sum and node.op_type in _PRODUCTS and not any(map(self._depends_on_scores, operands))
            if is_large and (node.op_type in (*_SELECTIONS, "Log") or scales_flags):
                return True
            if any(_is_stored_mask(operand) for operand in operands if not isinstance(operand, ir.Value)):
                return True
        return False

    def may_overflow(self) -> bool:
        """Return whether a product or a cast can make a mask constant infinite."""
        for node in self.operands:
            dtype, bound = get_value_info(node.outputs[0]).dtype, self.get_bound(node.outputs[0])
            if node.op_type in _PRODUCTS and np.isinf(np.float32(bound)):
                return True
            if node.op_type.startswith("Cast") and dtype in (T.FLOAT16, T.BFLOAT16) and bound > float(dtype.max):
                return True
        return False


def _is_stored_mask(constant: Array) -> bool:
    """Return whether `constant` has masked and unmasked elements, and none between the two groups."""
    magnitudes = np.abs(constant)
    peak = min(float(magnitudes.max(initial=0)), _TYPICAL_MASK_MAGNITUDE)
    is_masked = magnitudes >= 0.9 * peak
    return peak >= _MIN_MASK_MAGNITUDE and not is_masked.all() and bool((magnitudes[~is_masked] < peak / 4).all())


def _cache_for_softmax(predicate: Callable[[ir.Node, ir.Value], bool]) -> Callable[[ir.Node], bool]:
    """Wrap `predicate` to take only a node and to cache its result. It is false for a node without a softmax."""

    @functools.wraps(predicate)
    def get_result(node: ir.Node) -> bool:
        index = _LOGITS_INDEX.get(node.op_type, len(node.inputs))
        logits = node.inputs[index] if index < len(node.inputs) else None
        if logits is None or (node.op_type == "Attention" and node.domain):
            return False
        if predicate.__name__ not in node.meta:
            with np.errstate(all="ignore"):
                node.meta[predicate.__name__] = predicate(node, logits)
        return bool(node.meta[predicate.__name__])

    return get_result


@_cache_for_softmax
def may_overflow(node: ir.Node, logits: ir.Value) -> bool:
    """Check whether a mask constant may be infinite in the type in which it reaches `logits`, an input of `node`."""
    return node.op_type != "QLinearSoftmax" and _Logits(logits).may_overflow()


@_cache_for_softmax
def has_quantized_mask(node: ir.Node, logits: ir.Value) -> bool:
    """Check whether the `logits` of `node` pass through a coarse quantization together with a mask."""
    if node.op_type == "Attention":
        return False
    for consumer in (node, *_Logits(logits).operands):
        if consumer.op_type in ("DequantizeLinear", "QLinearSoftmax"):
            codes, scale = get_present_inputs(consumer)[:2]
            step, dtype = _read_constant(scale), get_value_info(get_present_inputs(consumer)[-1]).dtype
            bit_width = (get_value_info(codes).dtype or dtype or T.UINT8).bitwidth
            if step is not None and is_coarse(step, bit_width) and _Logits(codes).has_mask():
                return True
    return False
