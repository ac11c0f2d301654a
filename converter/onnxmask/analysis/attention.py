"""Matches decomposed attention: the chain of nodes from query @ key, through the softmax, to weights @ value.

A step is a node of that chain. `_trace_scores` does every backward traversal and `_trace_consumers` every forward one.
Their callers differ only in which steps they accept.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxmask.analysis import dims
from onnxmask.analysis.matching import get_producer, is_no_op, is_used_only_by, skip_no_ops
from onnxmask.analysis.selects import SELECT_OPS, match_nan_guard, match_select
from onnxmask.analysis.value_info import get_rank, get_shape, get_value_info
from onnxmask.graph.nodes import (
    get_attribute,
    get_axis,
    get_inputs,
    get_operator,
    get_optional_input,
    get_present_inputs,
)

PRODUCT_OPS = ("MatMul", "MatMulInteger", "QLinearMatMul", "Einsum")
GROUP_QUERY_ATTENTION = "com.microsoft::GroupQueryAttention"
SEQLENS_INDEX = 5  # of its input that holds the length of each sequence, minus one
_STEP_OPS = ("Reshape", "Softmax", "Add", "Mul", "Div", *SELECT_OPS)
# These are steps only if their other inputs are constant scalars.
_SCALAR_STEP_OPS = ("Mul", "Div", "Max", "Clip", "Cast", "QuantizeLinear", "DequantizeLinear")
_MAX_CHAIN_LENGTH = 12  # in nodes, including both products
_MAX_VALUE_DISTANCE = 10  # in nodes, from the softmax to weights @ value
_MIN_SCALE, _MAX_SCALE = 1e-12, 1e12  # a factor outside this range is not folded into attention's scale

# For each value that depends on the tokens, a description of each axis. Equal descriptions mean the same axis.
type AxisLabels = Mapping[ir.Value, Sequence[object]]


class ScoreStep(NamedTuple):
    """A node that scales, shifts, masks, reshapes or normalizes attention scores."""

    node: ir.Node
    scores: ir.Value  # the input that holds the scores

    @property
    def operand(self) -> ir.Value:
        """Return the other input of a binary node."""
        return get_present_inputs(self.node)[self.node.inputs[0] is self.scores]


class ScoreChain(NamedTuple):
    """Consecutive steps, in execution order."""

    scores: ir.Value  # the input of the first step
    steps: list[ScoreStep]


class FusableScores(NamedTuple):
    """A softmax's input as (where(mask, fill, scores * scale + bias) + offset) * outer_scale."""

    scores: ir.Value
    consumer: ir.Node  # the node that consumes `scores`
    scale: float
    bias: ir.Value | None
    mask: ir.Value | None
    offset: ir.Value | None
    outer_scale: float
    mask_attributes: dict[str, Any]  # `fill` and `mask_keeps`, if there is a mask


class ScoreFormula(NamedTuple):
    """A whole chain as where(mask, fill, scores * scale + bias) + offset."""

    terms: dict[str, tuple[ir.Value, ScoreStep]]  # `bias`, `mask` and `offset`, each with the step that applies it
    attributes: dict[str, Any]  # `scale`, and `fill` and `mask_keeps` if there is a mask


def get_constant_scalar(value: ir.Value, broadcast_with: ir.Value | None = None) -> float | None:
    """Return the element of `value`, if it is a one-element constant whose rank does not exceed `broadcast_with`'s."""
    array = get_value_info(value).array
    if array is None or array.size != 1:
        return None
    if broadcast_with is not None and array.ndim > len(get_value_info(broadcast_with).shape or ()):
        return None
    return float(array.item())


def is_constant_scalar(value: ir.Value) -> bool:
    """Return whether `value` has one element and can be constant-folded, even if that element is unknown."""
    value_info = get_value_info(value)
    return value_info.foldable and dims.get_static_size(value_info.shape) == 1


def get_exclusive_producer(value: ir.Value, consumer: ir.Node, *op_types: str) -> ir.Node | None:
    """Return the producer of `value`, if it has one of `op_types` and only `consumer` uses its output."""
    node = get_producer(value, *op_types)
    return node if node is not None and is_used_only_by(value, consumer) else None


def is_last_axis_softmax(softmax: ir.Node, opset: int) -> bool:
    """Return whether `softmax` normalizes only its last axis. The default axis depends on `opset`."""
    axis = get_attribute(softmax, "axis", -1 if opset >= 13 else 1)
    return bool(axis == -1 or axis == get_rank(get_inputs(softmax, 1)[0]) - 1)


def _trace_scores(
    value: ir.Value,
    match_step: Callable[[ir.Value], ScoreStep | None],
    consumer: ir.Node | None = None,
    max_step_count: float = math.inf,
) -> ScoreChain:
    """Collect the steps that produce `value`, for as long as `match_step` accepts them.

    If the `consumer` of `value` is given, stop at the first step whose output is also used outside the chain.
    """
    steps: list[ScoreStep] = []
    while len(steps) < max_step_count and (consumer is None or is_used_only_by(value, consumer)):
        if (step := match_step(value)) is None:
            break
        steps.append(step)
        value, consumer = step.scores, None if consumer is None else step.node
    return ScoreChain(value, steps[::-1])


def _iter_consumers(value: ir.Value) -> Iterator[ir.Node]:
    """Yield the consumers of `value`, with each no-op replaced by its own consumers unless it is a graph output."""
    for node in value.consumers():
        is_skipped = is_no_op(node) and node.inputs[0] is value and not node.outputs[0].is_graph_output()
        yield from _iter_consumers(node.outputs[0]) if is_skipped else [node]


def _trace_consumers(value: ir.Value, *ignored_ops: str) -> Iterator[tuple[ir.Value, list[ir.Node]]]:
    """Yield `value` with its consumers other than `ignored_ops` and no-ops, and continue from the first consumer."""
    while consumers := [node for node in _iter_consumers(value) if node.op_type not in ignored_ops]:
        yield value, consumers
        value = consumers[0].outputs[0]


def _estimate_score_likelihood(value: ir.Value, max_depth: int = 4) -> float:
    """Rank `value` by how likely it is to be the scores and not a mask. A wrong choice does not change any result."""
    node = get_producer(value, "MatMul", "Reshape", "Mul", "Div", "Add", *SELECT_OPS)
    if node is not None and node.op_type == "MatMul":
        return math.inf
    value_info = get_value_info(value)
    size = dims.get_static_size(value_info.shape) or 0
    likelihood = sum(dim != 1 for dim in value_info.shape or ()) + size / (size + 1) - value_info.foldable
    inputs = get_present_inputs(node) if node and max_depth else ()
    return max([likelihood, *(_estimate_score_likelihood(operand, max_depth - 1) for operand in inputs)])


def _match_step(value: ir.Value) -> ScoreStep | None:
    """Match any of `_STEP_OPS`, taking the likeliest operand as the scores."""
    node = get_producer(value, *_STEP_OPS)
    if node is None:
        return None
    if select := match_select(node):
        return ScoreStep(node, max(select[1:], key=_estimate_score_likelihood))
    if node.op_type in ("Add", "Mul"):
        return ScoreStep(node, max(get_inputs(node, 2), key=_estimate_score_likelihood))
    return ScoreStep(node, get_inputs(node, 1)[0])


def _match_addition(value: ir.Value) -> ScoreStep | None:
    return _match_step(value) if get_producer(value, "Add") else None


def _match_masked_fill(value: ir.Value) -> ScoreStep | None:
    """Match a select between the scores and a constant scalar."""
    node = get_producer(value, *SELECT_OPS)
    if node is not None and (select := match_select(node)):
        for fill, scores in itertools.permutations(select[1:]):
            if get_constant_scalar(fill, scores) is not None:
                return ScoreStep(node, scores)
    return None


def _get_mask_attributes(step: ScoreStep) -> tuple[ir.Value, dict[str, Any]] | None:
    """Return the condition of `step` and the kernel attributes for it, if it selects a constant scalar."""
    select = match_select(step.node)
    if select is None:
        return None
    mask_keeps = select.false_value is not step.scores
    fill = get_constant_scalar(select.false_value if mask_keeps else select.true_value)
    return None if fill is None else (select.condition, {"fill": fill, "mask_keeps": int(mask_keeps)})


def _get_scale_constant(step: ScoreStep, broadcast_with: ir.Value | None = None) -> float | None:
    """Return c, if `step` is scores * c or scores / c."""
    if step.node.op_type != "Mul" and (step.node.op_type != "Div" or step.node.inputs[0] is not step.scores):
        return None
    constant = get_constant_scalar(step.operand, broadcast_with)
    return constant if constant is not None and _MIN_SCALE < abs(constant) < _MAX_SCALE else None


def get_scale_factor(step: ScoreStep) -> float | None:
    """Return the constant by which `step` multiplies its scores, if that is all it does."""
    constant = _get_scale_constant(step)
    return 1 / constant if constant and step.node.op_type == "Div" else constant


def _match_scaling(value: ir.Value) -> ScoreStep | None:
    node = get_producer(value, "Mul", "Div")
    steps = [ScoreStep(node, operand) for operand in get_inputs(node, 2)] if node else []
    return next((step for step in steps if _get_scale_constant(step, step.scores)), None)


def strip_scaling(value: ir.Value, consumer: ir.Node) -> tuple[ir.Value, ir.Node, float]:
    """Skip the multiplications and divisions by constants that produce `value` for `consumer` alone.

    Returns:
        The unscaled value, the node that consumes it, and the combined factor.
    """
    unscaled, steps = _trace_scores(value, _match_scaling, consumer)
    scale = 1.0
    for step in reversed(steps):
        constant = _get_scale_constant(step) or 1.0
        scale = scale * constant if step.node.op_type == "Mul" else scale / constant
    return unscaled, steps[0].node if steps else consumer, scale


def match_fusable_scores(softmax: ir.Node) -> FusableScores:
    """Match the steps before `softmax` that one kernel can replace. Any of them may be absent."""
    scores, consumer, outer_scale = strip_scaling(get_inputs(softmax, 1)[0], softmax)
    matches: list[ScoreStep | None] = []
    for match_step in (_match_addition, _match_masked_fill, _match_addition):
        scores, steps = _trace_scores(scores, match_step, consumer, max_step_count=1)
        consumer = steps[0].node if steps else consumer
        matches.append(steps[0] if steps else None)
    offset_step, mask_step, bias_step = matches
    bias, offset = (step.operand if step else None for step in (bias_step, offset_step))
    mask, mask_attributes = (mask_step and _get_mask_attributes(mask_step)) or (None, {})
    return FusableScores(*strip_scaling(scores, consumer), bias, mask, offset, outer_scale, mask_attributes)


def match_score_formula(steps: Sequence[ScoreStep]) -> ScoreFormula | None:
    """Express all of `steps` as the inputs and attributes of one kernel, or return None if that is impossible."""
    terms: dict[str, tuple[ir.Value, ScoreStep]] = {}
    attributes: dict[str, Any] = {"scale": 1.0}
    for step in steps:
        node = step.node
        if node.op_type == "Reshape" or is_no_op(node):
            continue
        if not terms and (factor := get_scale_factor(step)):
            attributes["scale"] *= factor
        elif node.op_type == "Add" and "offset" not in terms and node.inputs[0] is not node.inputs[1]:
            terms["offset" if terms else "bias"] = step.operand, step
        elif not terms.keys() & {"mask", "offset"} and (masking := _get_mask_attributes(step)):
            terms["mask"] = masking[0], step
            attributes |= masking[1]
        else:
            return None
    return ScoreFormula(terms, attributes)


def match_exclusive_chain(value_product: ir.Node) -> tuple[ir.Node, list[ScoreStep]] | None:
    """Return the query @ key node and the steps from it to `value_product`, if no other node uses their outputs."""
    weights = get_inputs(value_product, 1)[0]
    scores, steps = _trace_scores(weights, _match_step, value_product, _MAX_CHAIN_LENGTH - 2)
    score_product = get_exclusive_producer(scores, steps[0].node if steps else value_product, "MatMul")
    return None if score_product is None else (score_product, steps)


def find_score_product(value: ir.Value) -> ir.Node | None:
    """Return the query @ key node, if `value` lies on a chain that leads from it to a softmax."""
    product = get_producer(_trace_scores(value, _match_step, max_step_count=_MAX_CHAIN_LENGTH).scores, "MatMul")
    if product is None:
        return None
    for _, (node, *other_nodes) in itertools.islice(_trace_consumers(product.outputs[0], "Shape"), _MAX_CHAIN_LENGTH):
        if other_nodes or not (get_operator(node) in _STEP_OPS or is_no_op(node)):
            break
        if node.op_type == "Softmax":
            return product
    return None


def reaches_softmax(value: ir.Value) -> bool:
    """Return whether a short chain of nodes that scale, shift, mask or reshape `value` leads to a Softmax."""
    for _, (node, *_) in itertools.islice(_trace_consumers(value, "Shape"), _MAX_CHAIN_LENGTH):
        if get_operator(node) == "Softmax":
            return True
        if get_operator(node) not in (*_STEP_OPS, *_SCALAR_STEP_OPS, "Sum", "Sub"):
            break
    return False


def is_attention_weights(softmax: ir.Node) -> bool:
    """Return whether the output of `softmax` is used only as the left operand of a MatMul, after any selects."""
    for weights, (node, *other_nodes) in _trace_consumers(softmax.outputs[0], "IsNaN"):
        if other_nodes or weights.is_graph_output():
            break
        if node.op_type == "MatMul":
            return skip_no_ops(get_inputs(node, 1)[0]) is skip_no_ops(weights)
        if not (is_no_op(node) or match_select(node)):
            break
    return False


def find_attention_values(node: ir.Node) -> ir.Value | None:
    """Return the tensor that is averaged under the weights of `node`, a Softmax or an attention operator."""
    if get_operator(node) == "Attention":
        return node.inputs[2]
    if get_operator(node) == GROUP_QUERY_ATTENTION:  # its first input may hold the query, the key and the value
        return get_optional_input(node, 2) or node.inputs[0]
    chain = _trace_consumers(node.outputs[0], "Shape", "IsNaN")
    for weights, (consumer, *_) in itertools.islice(chain, _MAX_VALUE_DISTANCE):
        if consumer.op_type in PRODUCT_OPS:
            operands = (
                value for value in get_present_inputs(consumer) if skip_no_ops(value) is not skip_no_ops(weights)
            )
            return next((value for value in operands if get_value_info(value).shape), None)
    return None


def has_nan_guard(node: ir.Node) -> bool:
    """Return whether `node`, a Softmax or an Attention, yields zeros and not NaN for a row of minus infinity."""
    consumers = (
        consumer for consumer in _iter_consumers(node.outputs[0]) if consumer.op_type not in ("Shape", "IsNaN")
    )
    return node.op_type == "Attention" or all(map(match_nan_guard, consumers))


def is_softmax_weights(value: ir.Value) -> bool:
    """Return whether `value` is nonnegative and sums to at most 1 along its last axis."""

    def match_step(weights: ir.Value) -> ScoreStep | None:
        node = get_producer(weights, "Reshape", *SELECT_OPS)
        if node is None:
            return None
        branches = select[1:] if (select := match_select(node)) else get_present_inputs(node)[:1]
        nonzero = [branch for branch in branches if (array := get_value_info(branch).array) is None or array.any()]
        keeps_rows = len(nonzero) == 1 and get_shape(nonzero[0])[-1:] == get_shape(weights)[-1:]
        return ScoreStep(node, nonzero[0]) if keeps_rows else None

    weights = _trace_scores(value, match_step).scores
    softmax = get_producer(weights, "Softmax")
    return softmax is not None and get_axis(softmax, get_rank(weights), -1) == get_rank(weights) - 1


def _get_product_proximity(value: ir.Value, axis_labels: AxisLabels, max_depth: int = 6) -> int:
    """Return `max_depth` minus the distance from `value` back to a MatMul, or 0 if there is none that near."""
    node = skip_no_ops(value).producer()
    if node is None or not max_depth:
        return 0
    if node.op_type == "MatMul":
        return max_depth
    inputs = [] if node.op_type == "GatherElements" else get_present_inputs(node)
    return max((_get_product_proximity(x, axis_labels, max_depth - 1) for x in inputs if x in axis_labels), default=0)


def _find_token_scores(node: ir.Node, axis_labels: AxisLabels) -> ir.Value | None:
    """Return the input that holds the scores, if `node` only masks, shifts, scales or reshapes them."""
    inputs, op_type = get_present_inputs(node), get_operator(node)
    token_inputs = [value for value in inputs if value in axis_labels]
    if not token_inputs or len(axis_labels[node.outputs[0]]) < 2:
        return None
    scores = token_inputs[0]
    if op_type in SELECT_OPS:
        select = match_select(node)
        return scores if select and len(token_inputs) == 1 and select.condition not in axis_labels else None
    if op_type == "Add":
        return max(token_inputs, key=lambda value: _get_product_proximity(value, axis_labels))
    if token_inputs != inputs[:1] and (op_type != "Mul" or len(token_inputs) > 1):
        return None
    if op_type == "Reshape":
        return scores if axis_labels[scores][-2:] == axis_labels[node.outputs[0]][-2:] else None
    is_scalar_step = op_type in _SCALAR_STEP_OPS and all(map(is_constant_scalar, set(inputs) - {scores}))
    return scores if op_type == "Sub" or is_no_op(node) or is_scalar_step else None


def trace_token_scores(softmax: ir.Node, axis_labels: AxisLabels) -> ScoreChain:
    """Collect every step before `softmax`, including no-ops. The scores are the values that are in `axis_labels`."""

    def match_step(value: ir.Value) -> ScoreStep | None:
        node = value.producer()
        scores = None if node is None else _find_token_scores(node, axis_labels)
        return None if node is None or scores is None else ScoreStep(node, scores)

    return _trace_scores(get_inputs(softmax, 1)[0], match_step)


def find_weights_producer(weights: ir.Value, axis_labels: AxisLabels) -> tuple[ir.Node | None, bool]:
    """Return the producer of `weights`, and whether a NaN guard follows it.

    NaN guards are skipped, and so are Reshapes that keep the last two of `axis_labels`.
    """

    def match_step(value: ir.Value) -> ScoreStep | None:
        node = get_producer(value, "Reshape", *SELECT_OPS)
        if node is None:
            return None
        if unguarded := match_nan_guard(node):
            return ScoreStep(node, unguarded)
        x = get_present_inputs(node)[0]
        keeps_rows = node.op_type == "Reshape" and axis_labels.get(x, ())[-2:] == axis_labels[value][-2:]
        return ScoreStep(node, x) if keeps_rows else None

    source, steps = _trace_scores(weights, match_step)
    return skip_no_ops(source).producer(), any(step.node.op_type != "Reshape" for step in steps)
