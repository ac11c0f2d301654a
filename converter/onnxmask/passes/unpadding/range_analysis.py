"""Bounds the elements of a graph's values for every input, from its weights and its operators."""

import math

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.value_info import Array, get_value_info
from onnxmask.graph.dtypes import FLOAT_TYPES, T
from onnxmask.graph.nodes import UnknownError, get_operator, get_present_inputs
from onnxmask.passes.unpadding.interval_rules import INTERVAL_RULES, InputIntervals, bound_normalization
from onnxmask.passes.unpadding.intervals import UNBOUNDED, ZERO, Interval
from onnxmask.passes.unpadding.normalization import match_normalization


def read_constant(value: ir.Value) -> Array | None:
    """Return the elements of `value` if it is constant, unless the caller may override it or it is quantized."""
    value_info = get_value_info(value)
    if value_info.array is not None or not value_info.foldable or value_info.dtype not in FLOAT_TYPES:
        return value_info.array
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def _measure_array(array: Array) -> Interval:
    if array.dtype.kind in "OSU":
        return UNBOUNDED
    array = array if array.dtype in (np.float32, np.float64) or array.dtype.kind in "iu" else array.astype(np.float32)
    return Interval.from_values(float(array.min()), float(array.max())) if array.size else ZERO


def _fit_to_type(interval: Interval, dtype: ir.DataType | None) -> Interval:
    """Account for `dtype`: a float overflows to infinity or underflows to zero, and an integer wraps around."""
    if dtype == T.BOOL:
        return Interval(0, 1)
    if dtype is None or not (dtype in FLOAT_TYPES or dtype.is_integer()):
        return UNBOUNDED
    low, high = float(dtype.min), float(dtype.max)
    if dtype in FLOAT_TYPES:
        low, high = (bound if abs(bound) <= high else bound * math.inf for bound in (interval.low, interval.high))
        result = Interval(low, high, interval.may_be_nan)
        return result | ZERO if result.get_absolute().low < float(dtype.tiny) else result
    if interval.may_be_nan or interval.low < low or interval.high > high:
        return Interval(low, high)
    return Interval(float(math.floor(interval.low)), float(math.ceil(interval.high)))


class RangeAnalysis:
    """Infers intervals on demand, and so reads only the weights that a queried value depends on."""

    def __init__(self, opset: int, constants: dict[ir.Value, Interval] | None = None) -> None:
        """Create an analysis for `opset`. `constants` caches the intervals of weights, and may be shared."""
        self.opset = opset
        self.guarded: dict[ir.Value, Interval] = {}  # values whose intervals are assumed, and checked at run time
        self._constants = {} if constants is None else constants
        self._intervals: dict[ir.Value, Interval] = {}

    def get_interval(self, value: ir.Value) -> Interval:
        """Return an interval that contains every element of `value`."""
        pending = [value]  # an explicit stack, since a model is deeper than the recursion limit
        while pending:
            current = pending[-1]
            if current in self._intervals:
                pending.pop()
            elif missing := [operand for operand in self._get_dependencies(current) if operand not in self._intervals]:
                pending += missing
            else:
                self._intervals[current] = self._infer(current)
        return self._intervals[value]

    def _get_dependencies(self, value: ir.Value) -> list[ir.Value]:
        node = value.producer()
        is_opaque = node is None or node.op_type in ("Shape", "Size") or get_value_info(value).dtype == T.BOOL
        return [] if node is None or is_opaque or get_value_info(value).array is not None else get_present_inputs(node)

    def get_input_interval(self, node: ir.Node, value: ir.Value) -> Interval:
        """Return the interval of `value` as an input of `node`."""
        return self.get_interval(value)

    def _infer(self, value: ir.Value) -> Interval:
        if value not in self._constants and (array := read_constant(value)) is not None:
            self._constants[value] = _measure_array(array)
        try:
            interval = self._constants.get(value) or self._apply_rule(value)
        except UnknownError:
            interval = UNBOUNDED
        return _fit_to_type(interval, get_value_info(value).dtype)

    def _apply_rule(self, value: ir.Value) -> Interval:
        node = value.producer()
        if node is None or get_value_info(value).dtype == T.BOOL:
            return UNBOUNDED
        operands = InputIntervals(node, self.opset, lambda operand: self.get_input_interval(node, operand))
        op_type = get_operator(node)
        if normalization := match_normalization(value):
            return bound_normalization(normalization, operands.get_interval)
        if op_type in ("Shape", "Size"):
            return Interval(0, 2.0**62)
        if op_type.startswith("com.microsoft::Skip") and value.index() == 3:  # the sum before its normalization
            return operands[0] + operands[1] + operands[3 if "Simplified" in op_type else 4]
        return (
            INTERVAL_RULES[op_type](operands)
            if op_type in INTERVAL_RULES and (op_type == "Split" or not value.index())
            else UNBOUNDED
        )
