"""Repairs mask values that overflow to infinity before they reach a softmax."""

import enum
from itertools import chain

import numpy as np
import onnx_ir as ir

from onnxmask.analysis import mask_paths as paths
from onnxmask.analysis.mask_paths import get_data_inputs
from onnxmask.analysis.mask_values import MAX_FLOAT16_SCORE_RANGE, get_finite_magnitude, match_scaled_indicator
from onnxmask.analysis.nan_propagation import find_nan_absorber
from onnxmask.analysis.value_info import get_dtype, get_rank, get_value_info, has_value_info
from onnxmask.graph.dtypes import FLOAT_TYPES, T, format_dtype
from onnxmask.graph.nodes import get_node_label, get_operator, get_optional_input, get_present_inputs
from onnxmask.operators.common.promotion import round_to_dtype
from onnxmask.report import FindingKind
from onnxmask.rewriter.builder import Builder, TargetConfig
from onnxmask.rewriter.registry import Declined, Phase, RuleResult, rule
from onnxmask.rules.faults import register_fault
from onnxmask.rules.patterns.cloning import ProducerCloner, substitute_inputs
from onnxmask.rules.recognize.quantized_masks import find_quantized_mask

_MASKED_INPUT_INDICES = {"Softmax": 0, "Attention": 3}
_16_BIT_TYPES = (T.FLOAT16, T.BFLOAT16)


class _Overflow(enum.IntEnum):
    """The effect of an overflowed mask on a softmax, in increasing severity."""

    NONE = 0
    INFINITE = 1  # a fully masked row is NaN
    NAN = 2  # zero times infinity: every row is NaN


def _is_overflowing_cast(value: ir.Value) -> bool:
    """Return whether `value` is a mask that was cast to a type which cannot represent it."""
    dtype = get_value_info(value).dtype
    if dtype not in _16_BIT_TYPES or paths.get_producer_op(value) not in paths.CAST_OPS:
        return False
    source = paths.get_producer_input(value)
    return get_value_info(source).dtype != dtype and bool(np.isinf(round_to_dtype(get_finite_magnitude(source), dtype)))


def _match_overflowed_factor(node: ir.Node) -> tuple[int, float] | None:
    """Match indicator * infinity, where a 16-bit type or quantization may have made a finite mask value infinite."""
    match = match_scaled_indicator(node)
    if match is None or not np.isinf(match[1]):
        return None
    factor = paths.strip_copies(get_present_inputs(node)[match[0]])
    return None if get_value_info(factor).dtype in (T.FLOAT, T.DOUBLE) else match


@register_fault(FindingKind.WRONG, "Mul")
def diagnose_mask_times_infinity(node: ir.Node, config: TargetConfig) -> str | None:
    """Report a `node` that multiplies a mask by infinity, under any `config`.

    A float32 or float64 infinity is what the author wrote, so no rule repairs it.
    """
    match = match_scaled_indicator(node)
    if match is None or not np.isinf(match[1]) or _match_overflowed_factor(node):
        return None
    return "it multiplies a mask by infinity, which gives NaN for each zero"


def _classify_overflow(value: ir.Value, overflows: dict[ir.Value, _Overflow]) -> _Overflow:
    """Classify the overflow that reaches `value`, and record it for each visited value in `overflows`."""
    node = value.producer()
    if value in overflows or node is None or len(overflows) >= paths.MAX_PATH_NODE_COUNT:
        return overflows.get(value, _Overflow.NONE)
    overflows[value] = _Overflow.NONE
    inputs = list(get_data_inputs(node).values())
    overflow = max((_classify_overflow(operand, overflows) for operand in inputs), default=_Overflow.NONE)
    if _match_overflowed_factor(node) or (
        overflow and get_operator(node) == "Mul" and any(_has_zeros(operand) for operand in inputs)
    ):
        overflow = _Overflow.NAN
    elif overflow == _Overflow.INFINITE and np.isfinite(paths.get_lower_bound(node) or np.inf):
        overflow = _Overflow.NONE
    elif not overflow and _is_overflowing_cast(value):
        overflow = _Overflow.INFINITE
    overflows[value] = overflow
    return overflow


def _has_zeros(value: ir.Value) -> bool:
    return paths.read_source_scalar(value) is None and paths.is_indicator(value, trust_inputs=True)


def _replaces_nan_with_zero(node: ir.Node) -> bool:
    return node.op_type == "Attention" or any(consumer.op_type == "IsNaN" for consumer in node.outputs[0].consumers())


@register_fault(FindingKind.WRONG, *_MASKED_INPUT_INDICES)
def diagnose_infinite_mask(node: ir.Node, config: TargetConfig) -> str | None:
    """Report a Softmax or Attention `node` whose overflowed mask produces NaN, under any `config`."""
    term, overflows = get_optional_input(node, _MASKED_INPUT_INDICES[node.op_type]), dict[ir.Value, _Overflow]()
    overflow = _Overflow.NONE if term is None else _classify_overflow(term, overflows)
    if not overflow or (overflow == _Overflow.INFINITE and _replaces_nan_with_zero(node)):
        return None
    cast = next(filter(_is_overflowing_cast, overflows), None)
    cause = "its mask value is infinite"
    if cast is not None:
        cause = f"its mask value of {-get_finite_magnitude(cast):.2g} is infinite in {format_dtype(get_dtype(cast))}"
    effect = "multiplying it by zero" if overflow == _Overflow.NAN else "a fully masked row"
    return f"{cause}, so {effect} gives NaN"


class _WideningCloner(ProducerCloner):
    """Clones the nodes that carry an overflowed mask, in float32 or float64."""

    def __init__(self, builder: Builder, consumer: ir.Node, term: ir.Value) -> None:
        super().__init__(builder, consumer, "widened")
        self.dtype = T.DOUBLE if get_dtype(term) == T.DOUBLE else T.FLOAT
        self.overflows: dict[ir.Value, _Overflow] = {}
        _classify_overflow(term, self.overflows)

    def widen(self, value: ir.Value) -> ir.Value:
        """Return `value` in the wider type, computed without overflow."""
        return self.builder.cast(self.get_or_create(value, self.dtype, lambda: self._widen_producer(value)), self.dtype)

    def _widen_producer(self, value: ir.Value) -> ir.Value:
        node = value.producer()
        if node is None or not self.overflows.get(value):
            return self.builder.cast(value, self.dtype)
        if get_operator(node) in (*paths.CAST_OPS, *paths.QUANTIZE_OPS, *paths.DEQUANTIZE_OPS):
            return self.widen(get_present_inputs(node)[0])
        inputs = {index: self.widen(operand) for index, operand in get_data_inputs(node).items()}
        if match := _match_overflowed_factor(node):
            index, factor = match
            largest = np.full([1] * get_rank(inputs[index]), np.copysign(T.FLOAT.max, factor))
            inputs[index] = self.builder.constant(largest, self.dtype)
        return self.clone_with_inputs(value, inputs)


def _find_absorber(node: ir.Node, overflows: dict[ir.Value, _Overflow]) -> ir.Node | None:
    """Return a node that turns the overflow into ordinary numbers, before the softmax or after it."""
    saturated = (
        value for value, overflow in overflows.items() if overflow and get_value_info(value).dtype not in FLOAT_TYPES
    )
    absorbers = chain((value.producer() for value in saturated), map(find_nan_absorber, node.outputs))
    return next(filter(None, absorbers), None)


def _can_scores_outweigh_mask(overflows: dict[ir.Value, _Overflow]) -> bool:
    magnitudes = (get_finite_magnitude(value) for value in overflows if _is_overflowing_cast(value))
    return any(magnitude < MAX_FLOAT16_SCORE_RANGE for magnitude in magnitudes)


@rule(name="finite_mask", phase=Phase.RECOGNIZE, op_types=_MASKED_INPUT_INDICES)
def widen_overflowing_mask(node: ir.Node, builder: Builder) -> RuleResult:
    """Keep a mask in float32 up to its softmax, if its value would otherwise overflow."""
    index = _MASKED_INPUT_INDICES[node.op_type]
    term = get_optional_input(node, index)
    if (
        term is None
        or get_value_info(term).dtype not in FLOAT_TYPES
        or not diagnose_infinite_mask(node, builder.config)
    ):
        return None
    cloner = _WideningCloner(builder, node, term)
    # Quantization with a mask is a certain fault, whose repair changes values in any case.
    is_quantized = node.op_type == "Softmax" and find_quantized_mask(node)
    if not is_quantized and (absorber := _find_absorber(node, cloner.overflows)):
        return Declined(
            f"node {get_node_label(absorber)!r} ({get_operator(absorber)}) can turn the NaN into a number, "
            "which a repair would change. --mask-value sets a finite mask value",
            retry=not all(map(has_value_info, absorber.outputs)),
        )
    widened, dtype = cloner.widen(term), get_dtype(term)
    if node.op_type == "Attention":  # it returns zeros for a row of -inf, so each -inf must stay
        is_masked = builder.Less(term, builder.constant(dtype.min, dtype))
        mask = builder.Where(is_masked, builder.constant(-np.inf, dtype), builder.cast(widened, dtype))
        return builder.copy_node(node, substitute_inputs(node, {index: mask}))
    weights = builder.cast(builder.copy_node(node, [widened])[0], dtype)
    if cloner.overflows[term] == _Overflow.INFINITE and _can_scores_outweigh_mask(cloner.overflows):
        (original,) = builder.copy_node(node, [term])
        return builder.Where(builder.IsNaN(original), weights, original)
    return weights
