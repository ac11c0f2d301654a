"""The magnitude of a mask value, and every threshold that it is compared with.

The magnitude has three definitions, because each caller must err in a different direction:
- `get_finite_magnitude` follows the arithmetic on finite constants, to find a cast that overflows.
- `get_proven_magnitude` counts only what is certainly a mask, before a repair changes quantized scores.
- `get_source_magnitude` counts every constant and ignores scaling, since unpadding tests the mask again at run time.
"""

import math
from collections.abc import Callable, Collection, Iterator

import numpy as np
import onnx_ir as ir

from onnxmask.analysis import mask_paths as paths
from onnxmask.analysis.matching import get_producer, skip_no_ops
from onnxmask.analysis.value_info import Array, get_value_info
from onnxmask.graph.dtypes import FLOAT_TYPES, T
from onnxmask.graph.nodes import get_attribute, get_operator, get_present_inputs
from onnxmask_ops.operators import MASKED_FILL, WHERE

# Recognizing a mask
MIN_MASK_MAGNITUDE = 20.0  # a smaller constant is a bias or a scale
CERTAIN_MASK_MAGNITUDE = 1e4  # a constant this far below zero is a mask value, whatever the other elements are
MASKED_FRACTION = 0.9  # a key is masked if its bias reaches this fraction of the mask value
DEFAULT_MASK_FILTER_VALUE = -1e4  # the default of the attribute of that name in onnxruntime's attention operators

# Comparing a mask with the scores
UNMASKED_THRESHOLD = -1e3  # a query ignores its masked keys if the bias of some key is above this
SAFE_MASK_MAGNITUDE = 1e9  # far beyond the scores of a trained model
UNDERFLOW_GAP = 1e3  # exp(-gap) is zero even in float64
MAX_SCORE = 1e30  # adding a smaller score to the lowest float32 does not overflow
MAX_FLOAT16_SCORE_RANGE = 2 * float(T.FLOAT16.max)  # float16 scores cannot outweigh a mask of larger magnitude
_MAX_BIAS_MAGNITUDE = 100  # a smaller bias can neither mask nor unmask a key
_MAX_SUM_DEPTH = 3
MAX_IGNORED_BIAS = (_MAX_SUM_DEPTH + 1) * _MAX_BIAS_MAGNITUDE  # the total of the terms that `iter_mask_addends` omits

# Scores that were quantized together with a mask
MIN_COARSE_STEP = 0.1  # rounding to this step changes a weight by up to 5%
MIN_COARSE_RANGE = 900.0
SUSPICIOUS_SCORE_RANGE = 9e3  # attention scores rarely span this range without a mask
MAX_RANGE_PER_MAGNITUDE = 10  # symmetric quantization, a reduced range and a second mask each double the range

# onnxruntime's quantized operators: the float operator, and the index of each quantized operand.
QUANTIZED_OPERATORS = {
    "com.microsoft::QLinearAdd": ("Add", (0, 3)),
    "com.microsoft::QLinearMul": ("Mul", (0, 3)),
    "com.microsoft::QLinearWhere": ("Where", (1, 4)),
}
_SELECTING_OPS = {"Where", WHERE.op_type, MASKED_FILL.op_type, "Trilu", "Pad", "Concat", "ScatterND"}
# The largest constants that are read, in elements
_MAX_BIAS_TABLE_SIZE = 1 << 16
_MAX_TERM_SIZE = 1 << 24
_MAX_CONSTANT_SIZE = 1 << 26


def is_below_magnitude(magnitude: float, threshold: float) -> bool:
    """Return whether `magnitude` is below `threshold` by more than the rounding error of a 16-bit float."""
    return magnitude < 0.99 * threshold


def may_be_mask(term: ir.Value) -> bool:
    """Return whether `term`, which is added to scores, is computed or is a constant that reaches a mask value."""
    producer = get_producer(term, "Constant")
    tensor = get_attribute(producer, "value") if producer else skip_no_ops(term).const_value
    return tensor is None or (0 < tensor.size <= _MAX_TERM_SIZE and tensor.numpy().min() <= -CERTAIN_MASK_MAGNITUDE)


def find_masked_elements(array: Array) -> Array:
    """Flag the elements of `array` that mask a key: those far below all others. A gradual bias has none."""
    lowest = max(float(array.min(initial=0)), -CERTAIN_MASK_MAGNITUDE)
    is_low = array <= MASKED_FRACTION * lowest
    other_elements = array[~is_low]
    is_separated = (
        (other_elements > lowest / 4).all() if lowest == -CERTAIN_MASK_MAGNITUDE else not other_elements.any()
    )
    return np.asarray(is_low & (is_separated and lowest <= -MIN_MASK_MAGNITUDE))


def match_scaled_indicator(node: ir.Node) -> tuple[int, float] | None:
    """Return the index and the value of the constant, if `node` is indicator * constant with a mask's magnitude."""
    if get_operator(node) == "Mul" and len(inputs := get_present_inputs(node)) == 2:
        for index, value in enumerate(inputs):
            factor = paths.read_source_scalar(value) or 0.0
            if abs(factor) >= MIN_MASK_MAGNITUDE and paths.is_indicator(
                inputs[1 - index], factor <= -CERTAIN_MASK_MAGNITUDE
            ):
                return index, factor
    return None


def get_finite_magnitude(value: ir.Value, cache: dict[ir.Value, float] | None = None) -> float:
    """Return the largest magnitude that finite mask constants can give `value`. `cache` holds the visited values."""
    cache = {} if cache is None else cache
    if value not in cache:
        cache[value] = 0.0
        if len(cache) < paths.MAX_PATH_NODE_COUNT:
            cache[value] = _compute_finite_magnitude(value, lambda operand: get_finite_magnitude(operand, cache))
    return cache[value]


def _compute_finite_magnitude(value: ir.Value, get_magnitude: Callable[[ir.Value], float]) -> float:
    node, array = value.producer(), paths.read_float_constant(value)
    if array is not None:
        return float(np.max(np.abs(array), where=np.isfinite(array), initial=0))
    if node is None:
        return 0.0
    if match := match_scaled_indicator(node):
        return abs(match[1]) if np.isfinite(match[1]) else 0.0
    inputs, lower_bound = list(paths.get_data_inputs(node).values()), paths.get_lower_bound(node)
    if get_operator(node) not in ("Mul", "Div", *paths.CLAMP_OPS):
        return max(map(get_magnitude, inputs), default=0.0)
    magnitude = max(
        (get_magnitude(operand) for operand in inputs if paths.read_source_scalar(operand) is None), default=0.0
    )
    if get_operator(node) in paths.CLAMP_OPS:
        return magnitude if lower_bound is None else min(magnitude, abs(lower_bound))
    factor = abs(next(filter(None, map(paths.read_source_scalar, inputs)), 1.0))
    return magnitude * factor if get_operator(node) == "Mul" else magnitude / factor


def _strip_views(term: ir.Value) -> ir.Value:
    while node := get_producer(term, "Unsqueeze", "Reshape", "Expand", "Slice"):
        term = get_present_inputs(node)[0]
    return skip_no_ops(term)


def get_source_magnitude(terms: Collection[ir.Value]) -> float:
    """Return the largest magnitude among the constants from which `terms` are computed.

    An infinite constant counts as the largest float64. The result is infinity if no constant sets the mask value: for a
    logarithm, or for a graph input that is itself a term.
    """
    magnitude, pending, visited = 0.0, list(terms), set(terms)
    while pending:
        value = pending.pop()
        value_info, node = get_value_info(value), value.producer()
        if value_info.dtype not in FLOAT_TYPES and not get_producer(value, "QuantizeLinear"):
            continue
        if value_info.array is not None:
            magnitude = max(magnitude, float(np.abs(np.nan_to_num(value_info.array.astype(np.float64))).max(initial=0)))
        elif node is None:
            if value.is_graph_input() and skip_no_ops(value) in map(_strip_views, terms):
                return np.inf
        elif node.op_type == "Log":
            return np.inf
        elif node.op_type == "ConstantOfShape" and "value" in node.attributes:
            magnitude = max(magnitude, abs(float(get_attribute(node, "value").numpy().item())))
        else:
            pending += [operand for operand in get_present_inputs(node) if operand not in visited]
            visited.update(get_present_inputs(node))
    return magnitude


def _is_small_bias(term: ir.Value) -> bool:
    """Return whether `term` is looked up in a small table of small constants, as a position bias is."""
    while node := get_producer(term, "Transpose", "Unsqueeze", "Reshape", "Expand", "Slice", "Gather"):
        term = get_present_inputs(node)[0]
    table = skip_no_ops(term).const_value
    if table is None or not get_value_info(term).foldable or table.size > _MAX_BIAS_TABLE_SIZE:
        return False
    return bool(np.abs(table.numpy().astype(np.float32)).max(initial=0) < _MAX_BIAS_MAGNITUDE)


def iter_mask_addends(term: ir.Value, max_depth: int = _MAX_SUM_DEPTH) -> Iterator[ir.Value]:
    """Yield the addends of `term` that may mask a key, looking through at most `max_depth` nested sums."""
    node = get_producer(term, "Add")
    if node is not None and max_depth and any(map(_is_small_bias, get_present_inputs(node))):
        for operand in get_present_inputs(node):
            yield from iter_mask_addends(operand, max_depth - 1)
    elif not _is_small_bias(term):
        yield term


def _get_float_operator(node: ir.Node) -> str:
    return QUANTIZED_OPERATORS.get(get_operator(node), (get_operator(node),))[0]


def _dequantize(codes: ir.Value, scale: ir.Value, zero_point: ir.Value | None = None) -> Array | None:
    """Return the values of stored `codes`, or None if they are computed or are not quantized per tensor."""
    tensor = ir.convenience.get_const_tensor(codes) if get_value_info(codes).foldable else None
    step, offset = paths.read_source_scalar(scale), 0.0 if zero_point is None else paths.read_source_scalar(zero_point)
    if tensor is None or step is None or offset is None or tensor.size > _MAX_CONSTANT_SIZE:
        return None
    with np.errstate(invalid="ignore"):
        return (tensor.numpy().astype(np.float64) - offset) * step


def _get_constant(value: ir.Value) -> Array | None:
    node = value.producer()
    if node is not None and get_operator(node) in paths.DEQUANTIZE_OPS:
        array = _dequantize(*get_present_inputs(node))
        if array is not None:
            return array
    scalar = paths.read_source_scalar(value) if get_value_info(paths.strip_copies(value)).dtype in FLOAT_TYPES else None
    return paths.read_float_constant(value) if scalar is None else np.array(scalar)


def _get_operands(node: ir.Node) -> list[tuple[ir.Value, Array | None]]:
    """Return each operand whose values reach the result of `node`, with its values if it is a constant."""
    if get_operator(node) not in QUANTIZED_OPERATORS:
        return [(value, _get_constant(value)) for value in paths.get_data_inputs(node).values()]
    triples = (node.inputs[index : index + 3] for index in QUANTIZED_OPERATORS[get_operator(node)][1])
    operands = []
    for codes, scale, zero_point in triples:
        if codes is not None and scale is not None:
            array = _dequantize(codes, scale, zero_point)
            operands.append((codes, _get_constant(codes) if array is None else array))
    return operands


def _get_constant_magnitude(array: Array, is_selected: bool) -> float:
    """Return the magnitude of the masked elements of `array`. A uniform constant counts only if `is_selected`."""
    masked = find_masked_elements(array)
    return -float(array.min()) if masked.any() and (is_selected or not masked.all()) else 0.0


def _get_product_magnitude(indicator: ir.Value, factor: float) -> float:
    """Return the magnitude of `indicator * factor`, if `factor` is negative or `indicator` may be `keep - 1`."""
    producer = paths.strip_copies(indicator).producer()
    may_be_negative = producer is not None and _get_float_operator(producer) in ("Sub", "Add", "Neg")
    is_mask = (factor < 0 or may_be_negative) and paths.is_indicator(indicator, factor <= -CERTAIN_MASK_MAGNITUDE)
    return abs(factor) if is_mask else 0.0


def get_proven_magnitude(logits: ir.Value) -> float:
    """Return the largest amount by which a mask lowers `logits`, or 0 if the graph does not prove a mask."""
    magnitude, pending = 0.0, [(logits, 1.0, False, False)]
    for value, gain, is_selected, is_added in pending:
        node = value.producer()
        if node is None or len(pending) > paths.MAX_PATH_NODE_COUNT:
            continue
        op_type, operands = _get_float_operator(node), _get_operands(node)
        if (
            op_type == "Log"
            and get_value_info(paths.strip_copies(get_present_inputs(node)[0])).dtype not in FLOAT_TYPES
        ):
            return math.inf
        if op_type in ("Mul", "Div"):
            scalars = [index for index, (_, array) in enumerate(operands) if array is not None and array.size == 1]
            if len(scalars) != 1 or (op_type == "Div" and scalars != [1]):
                continue
            factor, operand = np.asarray(operands[scalars[0]][1]).item(), operands[1 - scalars[0]]
            gain *= factor if op_type == "Mul" or not factor else 1 / factor
            operands = [operand]
            if is_added:  # otherwise the factor scales the scores themselves
                magnitude = max(magnitude, _get_product_magnitude(operand[0], gain))
        is_added |= op_type in ("Add", "Sub", "Sum")
        is_selected |= op_type in _SELECTING_OPS
        for index, (operand_value, array) in enumerate(operands):
            operand_gain = -gain if (op_type, index) in (("Neg", 0), ("Sub", 1)) else gain
            if array is None:
                if (state := (operand_value, operand_gain, is_selected, is_added)) not in pending:
                    pending.append(state)
            elif op_type not in paths.CLAMP_OPS:
                with np.errstate(all="ignore"):
                    magnitude = max(
                        magnitude, _get_constant_magnitude(operand_gain * array.astype(np.float64), is_selected)
                    )
    return magnitude


def adds_input_to_scores(logits: ir.Value) -> bool:
    """Return whether `logits` is the sum of a matrix product and a graph input, which may be a mask or a bias."""
    node = paths.strip_copies(logits).producer()
    if node is None or _get_float_operator(node) not in ("Add", "Sum"):
        return False
    terms = [value for value, _ in _get_operands(node)]
    return any(map(paths.contains_scores, terms)) and any(paths.strip_copies(term).is_graph_input() for term in terms)
