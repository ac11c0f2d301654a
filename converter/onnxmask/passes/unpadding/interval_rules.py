"""The interval of each operator's output, from the intervals of its inputs. Unlisted operators are unbounded."""

import functools
import math
from collections.abc import Callable
from operator import add, mul, or_
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.attention import is_softmax_weights
from onnxmask.analysis.axis_map import get_axis_map
from onnxmask.analysis.dims import Dim
from onnxmask.analysis.matching import skip_no_ops
from onnxmask.analysis.selects import SELECT_OPS, match_select
from onnxmask.analysis.value_info import get_rank, get_shape, get_value_info
from onnxmask.graph.dtypes import FLOAT_TYPES
from onnxmask.graph.nodes import (
    get_attribute,
    get_inputs,
    get_operator,
    get_optional_input,
    get_present_inputs,
)
from onnxmask.graph.op_types import RESHAPE_OPS
from onnxmask.passes.unpadding.intervals import ONE, UNBOUNDED, ZERO, Interval
from onnxmask.passes.unpadding.normalization import Normalization
from onnxmask_ops.operators import EXPAND, FILL

_MAX_DIM = 2**31  # the assumed bound of a dynamic dim
_MAX_NORMALIZED_NORM = 1e19  # the square of a larger L2 norm overflows float32
_MONOTONIC_FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "Atan": np.arctan,
    "Ceil": np.ceil,
    "Erf": np.vectorize(math.erf),
    "Exp": np.exp,
    "Floor": np.floor,
    "Log": np.log,
    "Neg": np.negative,
    "Relu": lambda x: np.maximum(x, 0),
    "Round": np.round,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sign": np.sign,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Sqrt": np.sqrt,
    "Tanh": np.tanh,
}


class InputIntervals:
    """The intervals of a node's inputs, by index or by value. An absent input is zero."""

    def __init__(self, node: ir.Node, opset: int, get_interval: Callable[[ir.Value], Interval]) -> None:
        self.node, self.opset, self.get_interval = node, opset, get_interval

    def __getitem__(self, index: int) -> Interval:
        return self.get_optional(index, ZERO)

    def get_optional(self, index: int, default: Interval) -> Interval:
        """Return the interval of input `index`, or `default` if that input is absent."""
        value = self.node.inputs[index] if index < len(self.node.inputs) else None
        return default if value is None else self.get_interval(value)

    def get_attribute(self, name: str, default: float) -> Interval:
        """Return the attribute `name`, or `default`, as an interval of one point."""
        return Interval.from_values(get_attribute(self.node, name, default))

    def fold(self, function: Callable[[Interval, Interval], Interval]) -> Interval:
        """Reduce the intervals of all inputs with `function`."""
        return functools.reduce(function, map(self.get_interval, get_present_inputs(self.node)))


type IntervalRule = Callable[[InputIntervals], Interval]  # of the first output, or of every output of a Split
INTERVAL_RULES: dict[str, IntervalRule] = {}


def _register(*operators: str) -> Callable[[IntervalRule], IntervalRule]:
    def register(function: IntervalRule) -> IntervalRule:
        INTERVAL_RULES.update(dict.fromkeys(operators, function))
        return function

    return register


def _combine_bounds(function: Callable[[float, float], float], a: Interval, b: Interval) -> Interval:
    return Interval(function(a.low, b.low), function(a.high, b.high), a.may_be_nan or b.may_be_nan)


def _bound_dim(dim: Dim) -> int:
    return max(dim, 1) if isinstance(dim, int) else _MAX_DIM


def _count_summed_terms(x: InputIntervals) -> float:
    reduced = get_axis_map(x.node, x.opset).reduced
    if not reduced:
        return math.pow(_MAX_DIM, get_rank(get_present_inputs(x.node)[0]))
    pairs = (zip(x.node.inputs, axis.inputs, strict=True) for axis in reduced)
    sizes = (
        [get_shape(value)[axis] for value, axis in axis_pairs if value and axis is not None] for axis_pairs in pairs
    )
    return math.prod(min((_bound_dim(size) for size in axis_pairs if size != 1), default=1) for axis_pairs in sizes)


@_register(*_MONOTONIC_FUNCTIONS)
def _bound_monotonic(x: InputIntervals) -> Interval:
    return x[0].map_monotonic(_MONOTONIC_FUNCTIONS[x.node.op_type])


@_register(
    "Gelu", "HardSwish", "Mish", "Swish", *(f"com.microsoft::{name}Gelu" for name in ("", "Bias", "Fast", "Quick"))
)
def _bound_gated_activation(x: InputIntervals) -> Interval:
    return (x[0] + x[1]) * Interval(0, 1)


@_register(*SELECT_OPS)
def _bound_select(x: InputIntervals) -> Interval:
    select = match_select(x.node)
    return x.get_interval(select.true_value) | x.get_interval(select.false_value) if select else UNBOUNDED


@_register("Clip")
def _bound_clip(x: InputIntervals) -> Interval:
    low = x.get_optional(1, x.get_attribute("min", -math.inf))
    high = x.get_optional(2, x.get_attribute("max", math.inf))
    return _combine_bounds(min, _combine_bounds(max, x[0], low), high)


@_register("Mul")
def _bound_mul(x: InputIntervals) -> Interval:
    left, right = map(skip_no_ops, get_inputs(x.node, 2))
    return x[0].get_absolute().map_monotonic(np.square) if left is right else x[0] * x[1]


@_register("Pow")
def _bound_pow(x: InputIntervals) -> Interval:
    exponent = x[1].low
    if not x[1].is_finite or exponent != x[1].high or (exponent < 0 and x[0].low <= 0):
        return UNBOUNDED
    return (x[0].get_absolute() if exponent % 2 == 0 else x[0]).map_monotonic(lambda base: base**exponent)


@_register("MatMul", "Einsum")
def _bound_product(x: InputIntervals) -> Interval:
    is_average = get_operator(x.node) == "MatMul" and is_softmax_weights(get_inputs(x.node, 1)[0])
    return x.fold(mul).sum_terms(1 if is_average else _count_summed_terms(x))


@_register("Gemm")
def _bound_gemm(x: InputIntervals) -> Interval:
    product = (x[0] * x[1]).sum_terms(_count_summed_terms(x))
    return product * x.get_attribute("alpha", 1) + x[2] * x.get_attribute("beta", 1)


@_register("Conv")
def _bound_conv(x: InputIntervals) -> Interval:
    return (x[0] * x[1]).sum_terms(math.prod(map(_bound_dim, get_shape(get_inputs(x.node, 2)[1])[1:]))) + x[2]


def _bound_quantized_weights(x: InputIntervals) -> Interval:
    """Bound `(code - zero_point) * scale` of a block-quantized operator."""
    levels = 2 ** get_attribute(x.node, "bits", 4)
    is_float = (zero_points := get_optional_input(x.node, 3)) is not None and get_value_info(
        zero_points
    ).dtype in FLOAT_TYPES
    return (Interval(-levels, levels) + (-x[3] if is_float else ZERO)) * x[2]


@_register("com.microsoft::MatMulNBits", "com.microsoft::MatMulBnb4")
def _bound_quantized_product(x: InputIntervals) -> Interval:
    return (x[0] * _bound_quantized_weights(x)).sum_terms(get_attribute(x.node, "K")) + x[5]


@_register("com.microsoft::QGemm")
def _bound_quantized_gemm(x: InputIntervals) -> Interval:
    """Bound a float output by its int32 accumulator. A quantized output has the range of its type."""
    is_float = get_value_info(x.node.outputs[0]).dtype in FLOAT_TYPES
    return Interval(-(2**31), 2**31) * x[1] * x[4] * x.get_attribute("alpha", 1) if is_float else UNBOUNDED


@_register("Attention")
def _bound_attention(x: InputIntervals) -> Interval:
    values = x[2] | x[5] | ZERO
    is_finite = (x[0] * (x[1] | x[4])).is_finite and values.is_finite and x[3].high < math.inf and not x[3].may_be_nan
    return Interval(values.low, values.high, not is_finite)


@_register("ConstantOfShape")
def _bound_constant_of_shape(x: InputIntervals) -> Interval:
    tensor = get_attribute(x.node, "value")
    return ZERO if tensor is None else Interval.from_values(float(tensor.numpy().item()))


def bound_normalization(normalization: Normalization, get_interval: Callable[[ir.Value], Interval]) -> Interval:
    """Return the interval of the output of `normalization`, given `get_interval` for its inputs.

    Integer terms are the indices of embeddings, and are ignored.
    """
    terms, radius, has_epsilon, scale, bias = normalization
    total = functools.reduce(
        add, (get_interval(term) for term in terms if get_value_info(term).dtype in FLOAT_TYPES), ZERO
    )
    is_finite = has_epsilon and total.is_finite and total.magnitude * radius < _MAX_NORMALIZED_NORM
    scaled = Interval(-radius, radius, not is_finite) * (get_interval(scale) if scale else ONE)
    return scaled + (get_interval(bias) if bias else ZERO)


_RANGE_PRESERVING_OPS = """Cast CastLike Compress Expand Gather GatherElements GatherND GlobalAveragePool GlobalMaxPool
    MaxPool ReduceMax ReduceMin Slice Split Tile TopK Transpose"""
_register(*RESHAPE_OPS, EXPAND.op_type, *_RANGE_PRESERVING_OPS.split())(lambda x: x[0])
_register("Dropout")(lambda x: x[0] if x[2].magnitude == 0 else UNBOUNDED)
_register(FILL.op_type)(lambda x: x[1])
_register("Concat")(lambda x: x.fold(or_))
_register("Mean")(lambda x: x.fold(or_).average_terms(len(x.node.inputs)))
_register("Trilu", "AveragePool")(lambda x: x[0] | ZERO)
_register("Pad")(lambda x: x[0] | x.get_optional(2, x.get_attribute("value", 0)))
_register("Add", "Sum")(lambda x: x.fold(add))
_register("Sub")(lambda x: x[0] + -x[1])
_register("Div")(lambda x: x[0] * x[1].get_reciprocal())
_register("Reciprocal")(lambda x: x[0].get_reciprocal())
_register("Abs")(lambda x: x[0].get_absolute())
_register("Max")(lambda x: x.fold(functools.partial(_combine_bounds, max)))
_register("Min")(lambda x: x.fold(functools.partial(_combine_bounds, min)))
_register("Sin", "Cos")(lambda x: Interval(-1, 1, not x[0].is_finite))
_register("Softmax")(lambda x: Interval(0, 1, not x[0].is_finite))
_register("LeakyRelu", "Elu")(lambda x: x[0] * (Interval(0, 1) | x.get_attribute("alpha", 1)))
_register("PRelu")(lambda x: x[0] * (ONE | x[1]))
_register("ReduceMean")(lambda x: x[0].average_terms(_count_summed_terms(x)))
_register("ReduceSum")(lambda x: x[0].sum_terms(_count_summed_terms(x)))
_register("ReduceL1", "ReduceL2")(lambda x: ((x[0] * x[0]).get_absolute() | ONE).sum_terms(_count_summed_terms(x)))
_register("CumSum")(lambda x: x[0].sum_terms(_MAX_DIM))
_register("Range")(lambda x: x[0] | x[1])
_register("RotaryEmbedding")(lambda x: x[0] * (ONE | x[1] + (x[2] | -x[2])))
_register("DequantizeLinear", "com.microsoft::DequantizeLinear")(lambda x: (x[0] + -x[2]) * x[1])
_register("com.microsoft::GatherBlockQuantized")(_bound_quantized_weights)
