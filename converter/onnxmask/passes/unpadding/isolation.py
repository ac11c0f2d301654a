"""Proves that masked tokens cannot change an output, which unpadding requires unless the user requests it.

A masked token leaks if its score outweighs the mask value, or if it holds NaN or infinity, which a weight of zero does
not remove. Range analysis excludes both. An input that has no bound is assumed to be within a limit, and the unpadded
model computes the masked tokens too whenever it is not.
"""

import math
from collections.abc import Mapping

import onnx_ir as ir

from onnxmask.analysis.attention import ScoreStep
from onnxmask.analysis.mask_values import (
    CERTAIN_MASK_MAGNITUDE,
    MASKED_FRACTION,
    MAX_IGNORED_BIAS,
    MAX_SCORE,
    SAFE_MASK_MAGNITUDE,
    UNDERFLOW_GAP,
    UNMASKED_THRESHOLD,
)
from onnxmask.analysis.matching import get_producer
from onnxmask.analysis.value_info import get_dtype, get_rank, get_shape, get_value_info
from onnxmask.graph.dtypes import FLOAT_TYPES, T
from onnxmask.graph.nodes import get_attribute, get_inputs, get_node_label, get_optional_input, get_present_inputs
from onnxmask.passes.unpadding.attention_fusion import AttentionFusion
from onnxmask.passes.unpadding.attention_masks import AttentionMatch
from onnxmask.passes.unpadding.head_norms import bound_head_norm
from onnxmask.passes.unpadding.intervals import ZERO, Interval
from onnxmask.passes.unpadding.liveness import SafetyMargins
from onnxmask.passes.unpadding.range_analysis import RangeAnalysis
from onnxmask.passes.unpadding.regions import PackedRegion
from onnxmask.rules.patterns.attention_operator import get_attention_scale

_INPUT_LIMITS = (None, 1e3, 1e2, 1e1)  # tried in order; None adds no guard
_MAX_GUARD_COUNT = 8


class _RegionRanges(RangeAnalysis):
    """Assumes that the unbounded values which enter `region` are within `limit`, and lists them in `guarded`."""

    def __init__(self, region: PackedRegion, limit: float | None, constants: dict[ir.Value, Interval]) -> None:
        super().__init__(region.opset, constants)
        self.region, self.limit = region, limit
        self._attention_nodes = {attention.node for attention in region.attentions}
        self._score_nodes = {
            get_producer(attention.scores, "MatMul") if attention.scores else attention.node
            for attention in region.attentions
        }

    def _assume_bounded(self, value: ir.Value, interval: Interval) -> Interval:
        if (
            self.limit is None
            or get_value_info(value).foldable
            or (interval.is_finite and interval.magnitude <= self.limit)
        ):
            return interval
        return self.guarded.setdefault(value, Interval(-self.limit, self.limit))

    def _infer(self, value: ir.Value) -> Interval:
        interval = super()._infer(value)
        if value is self.region.root:
            return self._assume_bounded(value, interval)
        node = value.producer()
        if node in self._attention_nodes and node.op_type == "Softmax":
            return Interval(0, 1)  # `Liveness` computes every token of a sequence whose mask makes a row NaN
        return interval

    def get_input_interval(self, node: ir.Node, value: ir.Value) -> Interval:
        """Return the interval of `value` as an input of `node`, guarding it if it enters the region unbounded."""
        interval, region = self.get_interval(value), self.region
        if (
            value in region.layouts
            or node not in region.nodes
            or node in region.masking_nodes
            or node in region.poolings
        ):
            return interval
        if node in self._attention_nodes and value is get_optional_input(node, 3):
            return ZERO  # the mask of an Attention node
        if node in self._score_nodes and value is node.inputs[0]:
            interval = Interval(interval.low, interval.high)  # a NaN query of another sequence is NaN at every key
        can_guard = value not in region.downstream_values and get_value_info(value).dtype in FLOAT_TYPES
        return self._assume_bounded(value, interval) if can_guard else interval


def _bound_after_step(step: ScoreStep, bound: float, ranges: _RegionRanges) -> float:
    """Bound the distance of the result of `step` from the mask that `Liveness` replays, given `bound` before it."""
    node, other_inputs = step.node, get_present_inputs(step.node)
    other_inputs.remove(step.scores)
    if node.op_type == "Add":
        token_bounds = [
            ranges.get_interval(value).magnitude for value in other_inputs if value in ranges.region.layouts
        ]
        return bound + sum(token_bounds) + MAX_IGNORED_BIAS
    if node.op_type in ("Mul", "DequantizeLinear"):
        return bound * ranges.get_interval(other_inputs[0]).magnitude
    if node.op_type in ("Div", "QuantizeLinear"):
        return bound * ranges.get_interval(other_inputs[0]).get_reciprocal().magnitude + 1
    if node.op_type in ("Max", "Clip"):
        return bound + ranges.get_interval(node.outputs[0]).get_absolute().low
    return bound + (node.op_type == "Cast")


def _bound_scores(attention: AttentionMatch, ranges: _RegionRanges, fusion: AttentionFusion | None) -> float:
    """Bound what the tokens add to the mask of `attention`. With a `fusion`, the bound is tighter but slower."""
    norms = (bound_head_norm(operand, ranges) for operand in (fusion.query, fusion.key)) if fusion else [math.inf]
    bound = math.prod(norms)
    if attention.scores is None:
        node, past_key = attention.node, get_optional_input(attention.node, 4)
        query, key = get_inputs(node, 2)
        width = get_shape(query)[-1]
        if not isinstance(width, int):
            return math.inf
        head_size = width // get_attribute(node, "q_num_heads") if get_rank(query) == 3 else width
        keys = ranges.get_interval(key) | (ranges.get_input_interval(node, past_key) if past_key else ZERO)
        product = (ranges.get_input_interval(node, query) * keys).sum_terms(head_size)
        return min(product.magnitude, bound) * abs(get_attention_scale(node, head_size))
    bound = min(ranges.get_interval(attention.scores).magnitude, bound)
    for step in attention.steps:
        bound = _bound_after_step(step, bound, ranges)
    return bound


def _get_required_magnitude(score_bound: float) -> float:
    """Return the mask magnitude that gives a masked key a weight of zero, with a margin of 1% for rounding."""
    if not score_bound < MAX_SCORE:
        return math.inf
    return max(1.01 * (2 * score_bound - UNMASKED_THRESHOLD + UNDERFLOW_GAP) / MASKED_FRACTION, CERTAIN_MASK_MAGNITUDE)


def _prove_with_ranges(
    ranges: _RegionRanges, fusions: Mapping[ir.Node, AttentionFusion], mask_magnitude: float
) -> SafetyMargins | str:
    region, required = ranges.region, CERTAIN_MASK_MAGNITUDE
    for value in region.layouts:
        if value.producer() not in region.masking_nodes and not ranges.get_interval(value).is_finite:
            return f"{value.name!r} could be NaN or infinite there, which the mask does not remove"
    # A caller's mask value may be only -10,000, and only tokens below the threshold are skipped.
    preferred, available = (
        (CERTAIN_MASK_MAGNITUDE, SAFE_MASK_MAGNITUDE) if mask_magnitude == math.inf else (mask_magnitude,) * 2
    )
    for attention in region.attentions:
        magnitude = _get_required_magnitude(_bound_scores(attention, ranges, None))
        if magnitude > preferred and attention.node in fusions:
            magnitude = _get_required_magnitude(_bound_scores(attention, ranges, fusions[attention.node]))
        if magnitude > max(available, CERTAIN_MASK_MAGNITUDE):
            return f"large values there could outweigh the mask value of node {get_node_label(attention.node)!r}"
        required = max(required, magnitude)
    if len(ranges.guarded) > _MAX_GUARD_COUNT:
        return f"{len(ranges.guarded)} of its operands have no bound, and large values could outweigh the mask"
    score_types = {get_dtype(step.scores) for attention in region.attentions for step in attention.steps}
    return SafetyMargins(required, tuple(ranges.guarded), ranges.limit or math.inf, T.FLOAT16 in score_types)


def prove_isolation(
    region: PackedRegion, fusions: Mapping[ir.Node, AttentionFusion], mask_magnitude: float
) -> SafetyMargins | str:
    """Return the margins under which unpadding preserves every value, or else a description of what could leak.

    Args:
        region: The region to unpad.
        fusions: Its fused attentions, whose queries and keys give tighter bounds.
        mask_magnitude: The smallest magnitude among its mask values, or infinity if they are not constants.
    """
    constants: dict[ir.Value, Interval] = {}
    fusions_by_attention = {fusion.attention.node: fusion for fusion in fusions.values()}
    for limit in _INPUT_LIMITS:
        result = _prove_with_ranges(_RegionRanges(region, limit, constants), fusions_by_attention, mask_magnitude)
        if isinstance(result, SafetyMargins):
            break
    return result
