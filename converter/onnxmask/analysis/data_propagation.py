"""Data propagation: tracks the elements of small tensors, such as shapes, through the nodes that compute them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxmask.analysis import dims
from onnxmask.analysis.dims import Dim, Symbol
from onnxmask.analysis.matching import get_axes, get_producer, skip_no_ops
from onnxmask.analysis.value_info import (
    MAX_CONSTANT_SIZE,
    Array,
    ValueInfo,
    get_constant,
    get_shape,
    get_value_info,
    make_array_info,
)
from onnxmask.graph.dtypes import FLOAT_TYPES, NUMERIC_TYPES, T
from onnxmask.graph.nodes import get_attribute, get_optional_input, get_present_inputs
from onnxmask.graph.op_types import RESHAPE_OPS

_SCALAR_FOLDERS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Neg": np.negative,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
}


def get_true_count(mask: ir.Value) -> Symbol:
    """Return the symbol for the number of nonzero elements in `mask`. All views of one mask share that symbol."""
    while True:
        mask = skip_no_ops(mask)
        node = get_producer(mask, "Cast", "Transpose", *RESHAPE_OPS)
        if node is None or (
            node.op_type == "Cast"
            and T.BOOL not in (get_value_info(mask).dtype, get_value_info(get_present_inputs(node)[0]).dtype)
        ):
            symbol: Symbol = mask.meta.setdefault("onnxmask.count", Symbol(is_count=True))
            return symbol
        mask = get_present_inputs(node)[0]


def get_slices(node: ir.Node) -> dict[int, slice | None]:
    """Map each axis that the Slice `node` slices to its `slice`, or to None if the bounds are not constant."""
    rank = len(get_shape(get_present_inputs(node)[0]))
    arguments = [get_attribute(node, name) for name in ("starts", "ends", "axes", "steps")]
    for index, value in enumerate(node.inputs[1:]):
        if value is not None:
            array = get_constant(value) if index == 2 else get_value_info(value).array
            arguments[index] = False if array is None else array.tolist()
    starts, ends, axes, steps = arguments
    if axes is None:
        axes = range(len(starts if starts is not False else get_constant(get_present_inputs(node)[2])))
    if any(argument is False for argument in arguments):
        return {axis % rank: None for axis in axes}
    return {
        axis % rank: slice(*bounds) for axis, *bounds in zip(axes, starts, ends, steps or [1] * len(axes), strict=True)
    }


def _get_elements(value: ir.Value) -> Array:
    """Return the symbolic value of `value` as an object array, with None for unknown elements."""
    value_info = get_value_info(value)
    size = dims.get_static_size(value_info.shape)
    if size is None or size > MAX_CONSTANT_SIZE or not dims.is_static(value_info.shape):
        raise LookupError
    return np.array(value_info.symbolic_value or [None] * size, dtype=object).reshape(value_info.shape)  # type: ignore[arg-type]


def _is_non_negative(element: Dim | None) -> bool:
    return isinstance(element, Symbol) or (element is not None and element >= 0)


def _fold_equal(a: Dim | None, b: Dim | None) -> int | None:
    """Compare `a` with `b`. Equal symbols give None, since they may be input dims that only share a name."""
    if a is None or b is None:
        return None
    return (
        int(a == b)
        if (isinstance(a, int) and isinstance(b, int)) or _is_non_negative(a) != _is_non_negative(b)
        else None
    )


def _fold_div(a: Dim | None, b: Dim | None) -> Dim | None:
    if a is None or not _is_non_negative(a) or not isinstance(b, int) or b <= 0:
        return None
    return a // b if isinstance(a, int) else dims.divide_exactly(a, b)


def _fold_mod(a: Dim | None, b: Dim | None) -> int | None:
    return a % b if isinstance(a, int) and isinstance(b, int) and a >= 0 and b > 0 else None


def _make_binary_folder(fold_integers: Callable[[int, int], int], fold_dims: Callable[[list[Dim]], Dim] | None) -> Any:
    def fold_pair(a: Any, b: Any) -> Dim | None:
        if isinstance(a, int) and isinstance(b, int):
            return fold_integers(a, b)
        return fold_dims([a, b]) if fold_dims and _is_non_negative(a) and _is_non_negative(b) else None

    return np.frompyfunc(fold_pair, 2, 1)


_ELEMENTWISE_FOLDERS: dict[str, Any] = {
    "Add": _make_binary_folder(int.__add__, dims.add_dims),
    "Mul": _make_binary_folder(int.__mul__, dims.multiply_dims),
    "Sub": _make_binary_folder(int.__sub__, None),
    "Div": np.frompyfunc(_fold_div, 2, 1),
    "Mod": np.frompyfunc(_fold_mod, 2, 1),
    "Abs": np.frompyfunc(lambda a: abs(a) if isinstance(a, int) else a, 1, 1),
    "Equal": np.frompyfunc(_fold_equal, 2, 1),
    "Where": np.frompyfunc(lambda c, a, b: None if c is None else a if c else b, 3, 1),
}


def _match_true_count(addends: ir.Value) -> Symbol | None:
    """Return the true count that the sum of `addends` equals, if it is a mask cast to integers.

    The cast may be followed by a Reshape, and then by a Concat that appends one 0.
    """
    concat = get_producer(addends, "Concat")
    if concat and [get_value_info(value).symbolic_value for value in get_present_inputs(concat)[1:]] == [(0,)]:
        addends = get_present_inputs(concat)[0]
    if reshape := get_producer(addends, "Reshape"):
        addends = get_present_inputs(reshape)[0]
    cast = get_producer(addends, "Cast")
    return get_true_count(addends) if cast and get_value_info(get_present_inputs(cast)[0]).dtype == T.BOOL else None


def _fold_integers(node: ir.Node, output_info: ValueInfo) -> Any:
    """Return the symbolic elements of the integer or bool output of `node`, or None if they are unknown."""
    name, inputs = node.op_type, get_present_inputs(node)
    if name == "Shape":
        return list(get_shape(inputs[0]))[get_attribute(node, "start", 0) : get_attribute(node, "end")]
    if name == "Size":
        return dims.multiply_dims(get_shape(inputs[0]))
    if name == "ReduceSum" and dims.get_static_size(output_info.shape) == 1 and output_info.dtype == T.INT64:
        return (
            _match_true_count(inputs[0]) if get_axes(node) or not get_attribute(node, "noop_with_empty_axes") else None
        )
    if name == "ConstantOfShape":
        return np.full(output_info.shape, int(get_attribute(node, "value").numpy().item()), object)
    if not any(get_value_info(value).symbolic_value for value in inputs):
        return None
    if name in RESHAPE_OPS or (name == "Cast" and output_info.dtype in (T.INT32, T.INT64)):
        return _get_elements(inputs[0])
    if name == "Expand":
        return np.broadcast_to(_get_elements(inputs[0]), output_info.shape)  # type: ignore[arg-type]
    if name == "Concat":
        return np.concatenate([_get_elements(value) for value in inputs], get_attribute(node, "axis"))
    if name == "Gather":
        return np.take(_get_elements(inputs[0]), get_constant(inputs[1]), get_attribute(node, "axis", 0))
    if name == "Slice":
        slices, elements = get_slices(node), _get_elements(inputs[0])
        return (
            None
            if None in slices.values()
            else elements[tuple(slices.get(i, slice(None)) for i in range(elements.ndim))]
        )
    return _ELEMENTWISE_FOLDERS[name](*map(_get_elements, inputs)) if name in _ELEMENTWISE_FOLDERS else None


def _fold_scalar(node: ir.Node, output_info: ValueInfo) -> Any:
    """Return the single element of a constant output of `node`, such as a scale or a fill value, or else None."""
    name, first_input = node.op_type, get_optional_input(node, 0)
    if name == "ConstantOfShape":
        return get_attribute(node, "value").numpy() if "value" in node.attributes else 0
    if (
        first_input is None
        or get_value_info(first_input).array is None
        or get_value_info(first_input).dtype not in NUMERIC_TYPES
    ):
        return None
    if name in RESHAPE_OPS or (name in ("Cast", "CastLike") and output_info.dtype in FLOAT_TYPES):
        return get_constant(first_input)
    if (
        name in _SCALAR_FOLDERS
        and output_info.dtype in (T.FLOAT, T.DOUBLE)
        and all(get_value_info(value).array is not None for value in get_present_inputs(node))
    ):
        return _SCALAR_FOLDERS[name](*map(get_constant, get_present_inputs(node)))
    return None


def propagate_data(node: ir.Node, output_info: ValueInfo) -> ValueInfo:
    """Return `output_info` with any known elements added. `node` is a standard node with one output."""
    size, dtype = dims.get_static_size(output_info.shape), output_info.dtype
    if dtype is None or size is None or size > MAX_CONSTANT_SIZE or not dims.is_static(output_info.shape):
        return output_info
    if dtype in (T.INT32, T.INT64, T.BOOL) and (folded := _fold_integers(node, output_info)) is not None:
        elements = tuple(np.array(folded, dtype=object).flat)
        if not all(isinstance(element, int) for element in elements):
            return ValueInfo(dtype, output_info.shape, None, elements, output_info.foldable)
        return make_array_info(np.array(elements, dtype.numpy()).reshape(output_info.shape), dtype)  # type: ignore[arg-type]
    with np.errstate(all="ignore"):
        if size == 1 and dtype in NUMERIC_TYPES and (folded := _fold_scalar(node, output_info)) is not None:
            return make_array_info(np.asarray(folded).astype(dtype.numpy()).reshape(output_info.shape), dtype)  # type: ignore[arg-type]
    return output_info
