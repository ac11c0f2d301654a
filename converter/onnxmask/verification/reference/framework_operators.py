"""NumPy definitions of the PyTorch, TensorFlow and Caffe2 operators that exporters leave in a model."""

from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from onnxmask.analysis.matching import get_producer, skip_no_ops
from onnxmask.analysis.value_info import Array
from onnxmask.graph.nodes import get_attribute, get_operator, get_present_inputs
from onnxmask.verification.arrays import to_bool, to_native
from onnxmask.verification.reference.definitions import (
    compute_unique,
    create_filled,
    get_declared_output_dtype,
    promote_pytorch_types,
    register_definition,
    select_elements,
)

_TORCH_TYPES: dict[int, Any] = {
    **dict(enumerate(["u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8"])),
    11: "?",
    15: ml_dtypes.bfloat16,
    27: "u2",
    28: "u4",
    29: "u8",
}
_CAFFE2_TYPES = {1: "f4", 2: "i4", 5: "?", 6: "u1", 7: "i1", 8: "u2", 9: "i2", 10: "i8", 12: "f2", 13: "f8"}
_BINARY_FUNCTIONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    **{f"__{name}__": getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor")},
    **{f"bitwise_{name}": getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor")},
}


def _get_unqualified_name(node: ir.Node) -> str:
    return get_operator(node).partition("::")[2]


@register_definition("prim::Constant")
def _compute_constant(node: ir.Node) -> Any:
    value = get_attribute(node, "value")
    return value.numpy() if isinstance(value, ir.TensorProtocol) else value if value is None else np.array(value)


@register_definition("aten::clone", "aten::contiguous", "aten::detach")
def _compute_identity(node: ir.Node, x: Array, *_: Any) -> Array:
    return x


@register_definition("aten::size", "aten::sym_size")
def _compute_size(node: ir.Node, x: Array, dim: Array | None = None) -> Array:
    return np.array(x.shape if dim is None else x.shape[dim.item()], np.int64)


@register_definition(*(f"aten::{name}" for name in _BINARY_FUNCTIONS))
def _compute_binary(node: ir.Node, x: Array, y: Array) -> Any:
    dtype = promote_pytorch_types(node, x, y)
    return _BINARY_FUNCTIONS[_get_unqualified_name(node)](x.astype(dtype), y.astype(dtype))


@register_definition("aten::bitwise_not")
def _compute_bitwise_not(node: ir.Node, x: Array) -> Array:
    return ~x


@register_definition(*(f"aten::logical_{name}" for name in ("not", "and", "or", "xor")))
def _compute_logical(node: ir.Node, *inputs: Array) -> Any:
    return getattr(np, _get_unqualified_name(node))(*map(to_bool, inputs))


@register_definition("aten::fill", "aten::zero")
def _compute_fill(node: ir.Node, x: Array, value: Any = 0) -> Array:
    return create_filled(x.shape, np.asarray(value), x.dtype)


@register_definition(
    *(f"aten::{pattern % kind}" for pattern in ("%s", "%s_like", "new_%s") for kind in ("full", "zeros", "ones"))
)
def _compute_full(node: ir.Node, *inputs: Any) -> Array:
    name = _get_unqualified_name(node)
    arguments: list[Any] = [*inputs, None]
    template = arguments.pop(0) if "new" in name or "like" in name else None
    dims = template.shape if template is not None and "like" in name else np.ravel(arguments.pop(0))
    value = arguments.pop(0) if "full" in name else np.array(float("ones" in name))
    default_dtype = template.dtype if template is not None else np.float32 if value.dtype == np.float64 else value.dtype
    return create_filled(
        dims,
        value,
        get_declared_output_dtype(node) or default_dtype if arguments[0] is None else _TORCH_TYPES[arguments[0].item()],
    )


@register_definition("aten::fill_diagonal")
def _compute_fill_diagonal(node: ir.Node, x: Array, value: Array, wrap: Any = False) -> Array:
    result = x.copy()
    np.fill_diagonal(result, value.astype(x.dtype), bool(wrap))
    return result


@register_definition("aten::index_fill")
def _compute_index_fill(node: ir.Node, x: Array, dim: Array, index: Array, value: Array) -> Array:
    result = np.atleast_1d(x.copy())
    np.moveaxis(result, dim.item(), 0)[index] = value.astype(x.dtype)
    return result.reshape(x.shape)


@register_definition("aten::where", "aten::nonzero_numpy")
def _compute_where(node: ir.Node, condition: Array, *branches: Array) -> Any:
    if branches:
        return select_elements(
            condition,
            branches[0],
            branches[1],
            get_declared_output_dtype(node) or promote_pytorch_types(node, *branches),
        )
    rows = np.nonzero(np.atleast_1d(to_bool(condition)))
    return list(rows) if len(rows) != len(node.outputs) or isinstance(node.outputs[0].type, ir.SequenceType) else rows


@register_definition("aten::nonzero", "aten::argwhere", "tf::Where")
def _compute_argwhere(node: ir.Node, x: Array) -> Array:
    return np.argwhere(to_bool(x))


@register_definition("aten::nonzero_static")
def _compute_nonzero_static(node: ir.Node, x: Array, size: Array, padding: Array | None = None) -> Array:
    indices = np.argwhere(to_bool(x))[: size.item()]
    return np.concatenate(
        [indices, np.full((size.item() - len(indices), x.ndim), -1 if padding is None else padding, np.int64)]
    )


@register_definition("aten::count_nonzero")
def _compute_count_nonzero(node: ir.Node, x: Array, dims: Any = None) -> Any:
    return to_bool(x).sum(None if dims is None or not x.ndim else tuple(np.ravel(dims)) or None, np.int64)


@register_definition("aten::masked_select")
def _compute_masked_select(node: ir.Node, x: Array, mask: Array) -> Array:
    x, mask = np.broadcast_arrays(x, to_bool(mask))
    return x.ravel()[mask.ravel()]


@register_definition("aten::masked_scatter")
def _compute_masked_scatter(node: ir.Node, x: Array, mask: Array, values: Array) -> Array:
    result, mask = (array.copy() for array in np.broadcast_arrays(x, to_bool(mask)))
    result[mask] = values.ravel()[np.arange(mask.sum())]
    return result


def _to_numpy_index(indices: Any) -> tuple[Any, ...]:
    items = indices if isinstance(indices, list) else [indices]
    return tuple(slice(None) if item is None else item != 0 if item.dtype == np.uint8 else item for item in items)


@register_definition("aten::index")
def _compute_index(node: ir.Node, x: Array, indices: Any) -> Any:
    return x[_to_numpy_index(indices)]


@register_definition("aten::index_put", "aten::_index_put_impl")
def _compute_index_put(node: ir.Node, x: Array, indices: Any, values: Array, accumulate: Any = False, *_: Any) -> Array:
    result, index = x.copy(), _to_numpy_index(indices)
    values = values.astype(x.dtype).reshape(values.shape[max(values.ndim - x[index].ndim, 0) :])
    result[index] = x[index] + values if accumulate else values
    return result


def _compute_unique_with_distinct_nans(x: Array, is_sorted: bool, axis: int | None) -> tuple[Array, ...]:
    if axis is not None and x.ndim > 1:
        return compute_unique(x, is_sorted, axis)
    values, *others = compute_unique(x.reshape(x.size, 1), is_sorted, 0)
    return values.ravel(), *others


@register_definition("aten::_unique", "aten::_unique2", "aten::unique_dim")
def _compute_aten_unique(node: ir.Node, x: Array, dim: Array, *_: Any) -> tuple[Array, ...]:
    axis = dim.item() if _get_unqualified_name(node) == "unique_dim" else None
    values, _, inverse, counts = _compute_unique_with_distinct_nans(x, True, axis)  # type: ignore[assignment]
    return values, inverse if _get_unqualified_name(node) == "unique_dim" else inverse.reshape(x.shape), counts


@register_definition("aten::unique_consecutive", "aten::unique_dim_consecutive")
def _compute_unique_consecutive(node: ir.Node, x: Array, *arguments: Any) -> tuple[Array, ...]:
    dim = (*arguments, None, None, None)[0 if "_dim_" in _get_unqualified_name(node) else 2]
    data, axis = (x.ravel(), 0) if dim is None else (x, dim.item())
    rows = np.moveaxis(to_native(data), axis, 0)
    starts = np.array([index == 0 or np.any(rows[index] != rows[index - 1]) for index in range(len(rows))], bool)
    inverse = np.cumsum(starts) - 1
    return np.compress(starts, data, axis), inverse.reshape(x.shape if dim is None else -1), np.bincount(inverse)


@register_definition("tf::ZerosLike", "tf::OnesLike")
def _compute_tf_fill_like(node: ir.Node, x: Array) -> Array:
    return create_filled(
        x.shape, np.array("" if x.dtype == object else _get_unqualified_name(node) == "OnesLike"), x.dtype
    )


@register_definition("tf::Select", "tf::SelectV2")
def _compute_tf_select(node: ir.Node, condition: Array, x: Array, y: Array) -> Array:
    if _get_unqualified_name(node) == "Select" and condition.ndim == 1:
        return select_elements(condition, x.T, y.T, x.dtype).T
    return select_elements(condition, x, y, x.dtype)


@register_definition("tf::Unique", "tf::UniqueV2", "tf::UniqueWithCounts", "tf::UniqueWithCountsV2")
def _compute_tf_unique(node: ir.Node, x: Array, axis: Array | None = None) -> tuple[Array, ...]:
    values, _, inverse, counts = _compute_unique_with_distinct_nans(
        x, False, axis.item() if axis is not None and axis.size else None
    )
    dtype = ir.DataType(get_attribute(node, "out_idx") or node.outputs[1].dtype or ir.DataType.INT32).numpy()
    return values, inverse.astype(dtype), counts.astype(dtype)


@register_definition("caffe2::ConstantFill", "caffe2::GivenTensorFill")
def _compute_caffe2_fill(node: ir.Node, x: Array | None = None, fill_value: Array | None = None) -> Array:
    dims = get_attribute(node, "shape", ())
    if x is not None:
        dims = (*(x if get_attribute(node, "input_as_shape") else x.shape), *get_attribute(node, "extra_shape", ()))
    if _get_unqualified_name(node) == "GivenTensorFill":
        return np.array(get_attribute(node, "values", ()), np.float32).reshape(dims)
    number, dtype_code = get_attribute(node, "value", 0.0), get_attribute(node, "dtype")
    value = (
        np.array(number, np.int64 if isinstance(number, int) else np.float32)
        if fill_value is None
        else fill_value.reshape(())
    )
    if dtype_code is None:
        return create_filled(dims, value, value.dtype)
    return create_filled(dims, value, _CAFFE2_TYPES[dtype_code] if node.domain else ir.DataType(dtype_code).numpy())


def match_tf2onnx_select(node: ir.Node) -> tuple[ir.Value, ...] | None:
    """Return (c, a, b) if the Add `node` is c * a + !c * b, which is how tf2onnx writes where(c, a, b)."""
    terms = {}
    for product in filter(None, (get_producer(value, "Mul") for value in get_present_inputs(node))):
        for index, factor in enumerate(get_present_inputs(product)):
            if cast := get_producer(factor, "Cast"):
                terms[skip_no_ops(get_present_inputs(cast)[0])] = (product, get_present_inputs(product)[1 - index])
    for flag, (product, other) in terms.items():
        negation = get_producer(flag, "Not")
        if (
            negation
            and (condition := skip_no_ops(get_present_inputs(negation)[0])) in terms
            and terms[condition][0] is not product
        ):
            return condition, terms[condition][1], other
    return None
