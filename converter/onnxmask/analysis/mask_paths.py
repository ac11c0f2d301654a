"""Traces the data flow by which a mask value reaches a softmax."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.value_info import Array, get_value_info
from onnxmask.graph.dtypes import FLOAT_TYPES, T
from onnxmask.graph.nodes import get_attribute, get_operator, get_optional_input, get_present_inputs
from onnxmask.graph.op_types import RESHAPE_OPS
from onnxmask_ops.operators import EXPAND, FILL, MASKED_FILL, WHERE

CAST_OPS = ("Cast", "CastLike")
QUANTIZE_OPS, DEQUANTIZE_OPS = (
    (op_type, f"com.microsoft::{op_type}") for op_type in ("QuantizeLinear", "DequantizeLinear")
)
VIEW_OPS = frozenset([*RESHAPE_OPS, "Expand", EXPAND.op_type, "Gather", "Slice", "Tile", "Transpose"])
COPY_OPS = VIEW_OPS | {*CAST_OPS, *QUANTIZE_OPS, *DEQUANTIZE_OPS}  # these copy their first input, up to rounding
CLAMP_OPS = ("Max", "Clip")
_SCORE_PRODUCT_OPS = ("MatMul", "Einsum", "Gemm", "com.microsoft::FusedMatMul", "QLinearMatMul", "MatMulInteger")
_DATA_INPUT_SLICES = {
    **dict.fromkeys((*COPY_OPS, "Neg", "Trilu"), slice(1)),
    **dict.fromkeys(("Add", "Sub", "Sum", "Mul", "Div", "Min", "Concat", *CLAMP_OPS), slice(None)),
    **dict.fromkeys(("Where", WHERE.op_type, FILL.op_type), slice(1, None)),
    **dict.fromkeys((MASKED_FILL.op_type, "Pad", "ScatterND"), slice(0, None, 2)),
}
_SCALAR_PRESERVING_OPS = {*CAST_OPS, *RESHAPE_OPS, *QUANTIZE_OPS, *DEQUANTIZE_OPS}
_INDICATOR_PRESERVING_OPS = COPY_OPS | {"Sub", "Mul", "Neg", "Trilu", "Where", "Concat", "Pad", "Min", "Max"}
MAX_PATH_NODE_COUNT = 128  # exporters compute a mask in a few dozen nodes


def get_data_inputs(node: ir.Node | None) -> dict[int, ir.Value]:
    """Return, by index, the inputs of `node` whose elements reach its output. Shapes and conditions are excluded."""
    if node is None:
        return {}
    return {
        index: value
        for index, value in list(enumerate(node.inputs))[_DATA_INPUT_SLICES.get(get_operator(node), slice(0))]
        if value
    }


def iter_data_sources(value: ir.Value) -> Iterator[ir.Value]:
    """Yield `value` and the values whose elements reach it, in breadth-first order."""
    sources = [value]
    for source in sources:
        yield source
        if len(sources) < MAX_PATH_NODE_COUNT:
            sources += [operand for operand in get_data_inputs(source.producer()).values() if operand not in sources]


def get_producer_op(value: ir.Value) -> str | None:
    """Return the operator that produces `value`, or None if no node does."""
    node = value.producer()
    return None if node is None else get_operator(node)


def get_producer_input(value: ir.Value) -> ir.Value:
    """Return the first input of the node that produces `value`."""
    node = value.producer()
    assert node is not None
    return get_present_inputs(node)[0]


def strip_copies(value: ir.Value) -> ir.Value:
    """Return `value` as it was before it was reshaped, cast or quantized."""
    while get_producer_op(value) in COPY_OPS:
        value = get_producer_input(value)
    return value


def contains_scores(value: ir.Value) -> bool:
    """Return whether the output of a matrix product reaches `value`."""
    return any(get_producer_op(source) in _SCORE_PRODUCT_OPS for source in iter_data_sources(value))


def read_float_constant(value: ir.Value) -> Array | None:
    """Return the elements of `value` if it is a float constant of any size, or the element of a ConstantOfShape."""
    node, value_info = value.producer(), get_value_info(value)
    if value_info.dtype not in FLOAT_TYPES:
        return None
    if node is None:
        tensor = value.const_value if value_info.foldable else None
    elif get_operator(node) in ("Constant", "ConstantOfShape"):
        tensor = get_attribute(node, "value")
    else:
        return None
    return value_info.array if tensor is None else np.asarray(tensor.numpy())


def read_source_scalar(value: ir.Value) -> float | None:
    """Return the element of `value` if it is a one-element constant, before any cast or quantization rounded it."""
    while (op_type := get_producer_op(value)) in _SCALAR_PRESERVING_OPS:
        node, value = value.producer(), get_producer_input(value)
        if node is not None and op_type in DEQUANTIZE_OPS and get_producer_op(value) not in QUANTIZE_OPS:
            x, scale, zero_point = (
                0.0 if operand is None else _read_element(operand) for operand in (*node.inputs, None)[:3]
            )
            with np.errstate(over="ignore"):
                return (
                    None
                    if x is None or scale is None or zero_point is None
                    else float(np.float32((x - zero_point) * scale))
                )
    return _read_element(value)


def _read_element(value: ir.Value) -> float | None:
    array = get_value_info(value).array
    return float(array.item()) if array is not None and array.size == 1 and array.dtype != object else None


def is_indicator(value: ir.Value, trust_inputs: bool = False) -> bool:
    """Return whether `value` can be shown to hold only 0, 1 and -1.

    An integer graph input is assumed to. So is a float graph input in `1 - input`, or anywhere with `trust_inputs`.
    """
    pending = [(value, trust_inputs)]
    for current, is_trusted in pending:
        node, value_info, array = current.producer(), get_value_info(current), read_float_constant(current)
        if value_info.dtype == T.BOOL or (
            get_producer_op(current) in DEQUANTIZE_OPS and read_source_scalar(current) in (-1, 0, 1)
        ):
            continue
        if array is not None or value_info.array is not None:
            if not np.isin(value_info.array if array is None else array, (-1, 0, 1)).all():  # type: ignore[arg-type]
                return False
        elif node is None:
            if value_info.dtype in FLOAT_TYPES and not is_trusted:
                return False
        elif len(pending) < MAX_PATH_NODE_COUNT and get_operator(node) == "com.microsoft::QLinearMul":
            pending += [(operand, is_trusted) for operand in node.inputs[:4:3] if operand]
        elif len(pending) < MAX_PATH_NODE_COUNT and _preserves_indicator(node):
            inputs = list(get_data_inputs(node).values()) or get_present_inputs(node)
            is_complement = get_operator(node) in ("Add", "Sub") and not {-1, 1}.isdisjoint(
                map(read_source_scalar, inputs)
            )
            pending += [(operand, is_trusted or is_complement) for operand in inputs]
        else:
            return False
    return True


def _preserves_indicator(node: ir.Node) -> bool:
    op_type = get_operator(node)
    if op_type == "Einsum":  # a transpose, if it keeps every axis
        input_labels, _, output_labels = get_attribute(node, "equation").partition("->")
        return sorted(input_labels) == sorted(output_labels)
    return (
        -1 in map(read_source_scalar, get_present_inputs(node))
        if op_type == "Add"
        else op_type in _INDICATOR_PRESERVING_OPS
    )


def get_lower_bound(node: ir.Node) -> float | None:
    """Return the constant lower bound that `node` applies, if it is a Max or a Clip."""
    if get_operator(node) == "Clip":
        low = get_optional_input(node, 1)
        return get_attribute(node, "min") if low is None else read_source_scalar(low)
    bounds = map(read_source_scalar, get_present_inputs(node)) if get_operator(node) == "Max" else ()
    return max((bound for bound in bounds if bound is not None), default=None)
