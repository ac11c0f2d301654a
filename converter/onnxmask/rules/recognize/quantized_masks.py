"""Repairs scores that were quantized together with a mask value, whose range leaves the scores almost no precision."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from onnxmask.analysis import mask_paths as paths
from onnxmask.analysis.mask_paths import get_data_inputs, read_source_scalar
from onnxmask.analysis.mask_values import (
    MAX_RANGE_PER_MAGNITUDE,
    MIN_COARSE_RANGE,
    MIN_COARSE_STEP,
    QUANTIZED_OPERATORS,
    SUSPICIOUS_SCORE_RANGE,
    adds_input_to_scores,
    get_proven_magnitude,
)
from onnxmask.analysis.value_info import get_value_info
from onnxmask.graph.nodes import get_attribute, get_inputs, get_operator, get_present_inputs
from onnxmask.report import FindingKind
from onnxmask.rewriter.builder import Builder, TargetConfig
from onnxmask.rewriter.registry import Declined, Phase, RuleResult, rule
from onnxmask.rules.faults import register_fault
from onnxmask.rules.patterns.cloning import ProducerCloner

_QUANTIZED_SOFTMAX = "com.microsoft::QLinearSoftmax"


class _QuantizedTensor(NamedTuple):
    codes: ir.Value
    scale: ir.Value
    zero_point: ir.Value | None = None

    @property
    def step(self) -> float:
        step = read_source_scalar(self.scale)
        return 0.0 if step is None else step

    @property
    def range(self) -> float:
        dtype = get_value_info(self.zero_point or self.codes).dtype
        return float(self.step * 2 ** (dtype.bitwidth if dtype else 8))

    @property
    def is_coarse(self) -> bool:
        """Return whether the step is too large for scores, or is NaN, as a mask of -inf may make it."""
        return not (self.step < MIN_COARSE_STEP or self.range < MIN_COARSE_RANGE)


def _get_quantized_input(node: ir.Node, start: int = 0) -> _QuantizedTensor:
    return _QuantizedTensor(*node.inputs[start : start + 3])  # type: ignore[arg-type]


def _find_coarse_logits(node: ir.Node) -> Iterator[_QuantizedTensor]:
    """Yield each coarsely quantized tensor before the softmax that combines its scores with another operand."""
    (x,) = get_inputs(node, 1)
    candidates = [_get_quantized_input(node)] if get_operator(node) == _QUANTIZED_SOFTMAX else []
    for value in paths.iter_data_sources(x):
        producer = value.producer()
        dequantizes = (
            producer is not None
            and get_operator(producer) in paths.DEQUANTIZE_OPS
            and _get_quantized_input(producer).is_coarse
        )
        if (
            producer
            and dequantizes
            and (paths.strip_copies(value) is paths.strip_copies(x) or paths.contains_scores(value))
        ):
            candidates.append(_get_quantized_input(producer))
    for candidate in candidates:
        producer = paths.strip_copies(candidate.codes).producer()
        combines_operands = producer is not None and (
            len(get_data_inputs(producer)) > 1 or get_operator(producer) in QUANTIZED_OPERATORS
        )
        if combines_operands and candidate.is_coarse:
            yield candidate


def find_quantized_mask(node: ir.Node) -> _QuantizedTensor | None:
    """Return the quantized logits of the softmax `node`, if they contain a mask large enough to set their scale."""
    for logits in _find_coarse_logits(node):
        magnitude = get_proven_magnitude(logits.codes)
        if magnitude >= MIN_COARSE_RANGE and not magnitude * MAX_RANGE_PER_MAGNITUDE < logits.range < math.inf:
            return logits
    return None


@register_fault(FindingKind.WRONG, "Softmax", _QUANTIZED_SOFTMAX)
def diagnose_quantized_mask(node: ir.Node, config: TargetConfig) -> str | None:
    """Report a softmax `node` whose quantization scale was set by a mask value, under any `config`."""
    if masked_logits := find_quantized_mask(node):
        return f"a mask's value set the scale of its quantized scores, which round to steps of {masked_logits.step:.2g}"
    for logits in _find_coarse_logits(node):
        if not logits.range < SUSPICIOUS_SCORE_RANGE and adds_input_to_scores(logits.codes):
            return f"its quantized scores round to steps of {logits.step:.2g}, as if an added input were a mask"
    return None


class _FloatCloner(ProducerCloner):
    """Clones the nodes before a softmax without their coarse quantization."""

    def restore_value(self, value: ir.Value) -> ir.Value:
        """Return `value`, computed without the coarse quantization before it."""

        def clone_producer() -> ir.Value:
            node = value.producer()
            if node is not None and get_operator(node) in paths.DEQUANTIZE_OPS:
                return self.restore_tensor(_get_quantized_input(node)) or value
            return self.clone_with_inputs(
                value, {index: self.restore_value(operand) for index, operand in get_data_inputs(node).items()}
            )

        return self.get_or_create(value, None, clone_producer)

    def restore_tensor(self, tensor: _QuantizedTensor) -> ir.Value | None:
        """Return the float value that `tensor` was quantized from, or None unless that quantization was coarse."""
        node = tensor.codes.producer()
        if node is None or not tensor.is_coarse:
            return None
        name, first_input = get_operator(node), next(iter(get_present_inputs(node)), None)
        if first_input is not None and name in paths.QUANTIZE_OPS:
            return self.restore_value(first_input)
        if first_input is not None and name in paths.VIEW_OPS:
            inner = self.restore_tensor(tensor._replace(codes=first_input))
            return inner and self.clone_with_inputs(tensor.codes, {0: inner})
        if name not in QUANTIZED_OPERATORS:
            return None
        op_type, starts = QUANTIZED_OPERATORS[name]
        operands = [_get_quantized_input(node, start) for start in starts]
        inputs = [self.restore_tensor(operand) or self.builder.DequantizeLinear(*operand) for operand in operands]
        return self.builder.add_node(op_type, *node.inputs[: starts[0]], *inputs)


@rule(name="unquantized_mask", phase=Phase.RECOGNIZE, op_types=["Softmax", _QUANTIZED_SOFTMAX])
def dequantize_masked_scores(node: ir.Node, builder: Builder) -> RuleResult:
    """Combine scores and mask in float, if the mask value set the scale of their quantized sum."""
    if not diagnose_quantized_mask(node, builder.config):
        return None
    if not find_quantized_mask(node):
        return Declined("the input may be a bias. If it is a mask, use --mask-value before quantizing")
    cloner = _FloatCloner(builder, node, "unquantized")
    if get_operator(node) != _QUANTIZED_SOFTMAX:
        return builder.copy_node(node, [cloner.restore_value(*get_inputs(node, 1))])
    weights = builder.Softmax(cloner.restore_tensor(_get_quantized_input(node)), axis=get_attribute(node, "axis", -1))
    return builder.QuantizeLinear(weights, *node.inputs[3:])
