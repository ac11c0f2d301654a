"""Accessors for the arguments of ATen nodes. Every argument is an input, and an empty input name means None."""

import onnx_ir as ir

from onnxmask.analysis.matching import get_producer
from onnxmask.analysis.value_info import get_constant, get_declared_dtype
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import UnknownError, get_attribute, get_optional_input, get_present_inputs
from onnxmask.rewriter.builder import Builder

# c10::ScalarType
_SCALAR_TYPES = {
    **dict(enumerate([T.UINT8, T.INT8, T.INT16, T.INT32, T.INT64, T.FLOAT16, T.FLOAT, T.DOUBLE])),
    9: T.COMPLEX64,
    10: T.COMPLEX128,
    11: T.BOOL,
    15: T.BFLOAT16,
    27: T.UINT16,
    28: T.UINT32,
    29: T.UINT64,
}


def _resolve_none(value: ir.Value | None) -> ir.Value | None:
    """Return None if `value` is a prim::Constant or an Optional with no value, or else `value`."""
    producer = get_producer(value, "prim::Constant", "Optional")
    return None if producer and get_attribute(producer, "value") is None and not get_present_inputs(producer) else value


def get_argument(node: ir.Node, index: int) -> ir.Value | None:
    """Return the argument of `node` at `index`, or None if it is omitted or None."""
    return _resolve_none(get_optional_input(node, index))


def get_int_argument(node: ir.Node, index: int) -> int | None:
    """Return the constant integer argument of `node` at `index`, or None if it is omitted or None."""
    value = get_argument(node, index)
    if value is not None and get_constant(value).size != 1:
        raise UnknownError(f"{value.name!r} must have exactly one element")
    return None if value is None else int(get_constant(value).item())


def get_list_items(value: ir.Value) -> list[ir.Value | None] | None:
    """Return the items of `value`, or None if it is not a list."""
    producer = get_producer(value, "SequenceConstruct", "prim::ListConstruct")
    return None if producer is None else list(map(_resolve_none, producer.inputs))


def build_size_vector(builder: Builder, value: ir.Value) -> ir.Value:
    """Convert `value`, a list or a tensor of sizes, to an int64 vector in `builder`."""
    items = get_list_items(value)
    vectors = [
        builder.flatten(builder.cast(item, T.INT64))
        for item in ([value] if items is None else items)
        if item is not None
    ]
    return builder.concat(*vectors) if vectors else builder.constant([], T.INT64)


def get_result_dtype(node: ir.Node, index: int, default: ir.DataType) -> ir.DataType:
    """Return the type in the dtype argument of `node` at `index`, or else its declared type, or else `default`."""
    code = get_int_argument(node, index)
    if code is not None and code not in _SCALAR_TYPES:
        raise UnknownError(f"PyTorch's dtype number {code} is not supported")
    return get_declared_dtype(node.outputs[0]) or default if code is None else _SCALAR_TYPES[code]
