"""NumPy definitions of the standard and canonical operators. They share no code with rules, lowerings or kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.value_info import Array, get_declared_dtype
from onnxmask.graph.nodes import get_attribute
from onnxmask.verification.arrays import to_bool, to_native

type Definition = Callable[..., Any]  # (node, *inputs) -> an output, or a tuple of them
DEFINITIONS: dict[str, Definition] = {}


def register_definition(*operators: str) -> Callable[[Definition], Definition]:
    """Return a decorator that registers a function as the definition of `operators`."""

    def register(function: Definition) -> Definition:
        DEFINITIONS.update(dict.fromkeys(operators, function))
        return function

    return register


def select_elements(condition: Array, x: Array, y: Array, dtype: Any) -> Array:
    """Return `x` where `condition` is nonzero and `y` elsewhere, as `dtype`."""
    return np.where(to_bool(condition), x.astype(dtype), y.astype(dtype))


def create_filled(dims: Any, value: Array, dtype: Any = None) -> Array:
    """Return an array of shape `dims` that holds the single element of `value`, as `dtype` if there is one."""
    return np.full([int(dim) for dim in dims], value.astype(dtype or value.dtype).reshape(()), dtype or value.dtype)


def get_declared_output_dtype(node: ir.Node) -> Any:
    """Return the NumPy type declared for the first output of `node`, or None."""
    dtype = get_declared_dtype(node.outputs[0])
    return dtype and dtype.numpy()


def promote_pytorch_types(node: ir.Node, x: Array, y: Array) -> Any:
    """Return PyTorch's result type for `x` and `y`, the last two inputs of `node`.

    The higher category (bool, integer, float) wins, then a tensor over a scalar, then the wider type.
    """
    ranked = []
    for array, value in zip((x, y), node.inputs[-2:], strict=True):
        producer = None if value is None else value.producer()
        is_constant = value is not None and (
            value.is_initializer() or (producer is not None and producer.op_type == "Constant")
        )
        is_python_scalar = is_constant and array.ndim == 0 and array.dtype.name in ("bool", "int64", "float64")
        dtype = np.dtype(np.float32) if is_python_scalar and array.dtype == np.float64 else array.dtype
        ranked.append(
            (
                "biuf".find(to_native(array).dtype.kind.replace("u", "i")),
                2 if array.ndim else 1 - is_python_scalar,
                dtype,
            )
        )
    if ranked[0][:2] != ranked[1][:2] or x.dtype == y.dtype:
        return max(ranked, key=lambda entry: entry[:2])[2]
    return np.promote_types(to_native(x).dtype, to_native(y).dtype)


def compute_unique(x: Array, is_sorted: bool, axis: int | None) -> tuple[Array, ...]:
    """Return the four outputs of Unique for `x` along `axis`, in order of first occurrence unless `is_sorted`."""
    if axis is None or x.ndim == 1:
        x, axis = x.ravel(), 0
        _, first, inverse, counts = np.unique(to_native(x), return_index=True, return_inverse=True, return_counts=True)
    else:
        ranks = np.unique(to_native(x).ravel(), return_inverse=True)[1].reshape(x.shape)
        slices = zip(np.moveaxis(ranks, axis, 0), np.moveaxis(to_native(x), axis, 0), strict=True)
        rows = [[*rank.flat, (index + 1) * bool(np.any(row != row))] for index, (rank, row) in enumerate(slices)]
        table = np.array(rows, np.int64).reshape(len(rows), -1 if rows else 1)
        _, first, inverse, counts = np.unique(table, return_index=True, return_inverse=True, return_counts=True, axis=0)
    if not is_sorted:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return np.take(x, first, axis), first, inverse.ravel(), counts


@register_definition("Where")
def _compute_where(node: ir.Node, condition: Array, x: Array, y: Array) -> Array:
    return select_elements(
        condition,
        x,
        y,
        x.dtype if x.dtype == y.dtype else get_declared_output_dtype(node) or promote_pytorch_types(node, x, y),
    )


@register_definition("onnxmask_Where")
def _compute_canonical_where(node: ir.Node, condition: Array, x: Array, y: Array) -> Array:
    return select_elements(
        condition, x, y, max(x.dtype, y.dtype, key=lambda dtype: 0 if dtype.kind == "b" else dtype.itemsize)
    )


@register_definition("onnxmask_MaskedFill", "aten::masked_fill")
def _compute_masked_fill(node: ir.Node, x: Array, mask: Array, value: Array) -> Array:
    return select_elements(mask, value.reshape(()), x, x.dtype)


@register_definition("onnxmask_Fill", "tf::Fill")
def _compute_fill(node: ir.Node, dims: Array, value: Array) -> Array:
    if np.any(dims > np.array(get_attribute(node, "upper_bounds", dims))):
        raise ValueError("a dim is above its upper bound")
    return create_filled(dims, value)


@register_definition("Expand", "onnxmask_Expand")
def _compute_expand(node: ir.Node, x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))).copy()


@register_definition("ConstantOfShape")
def _compute_constant_of_shape(node: ir.Node, dims: Array) -> Array:
    return create_filled(
        dims, get_attribute(node, "value").numpy() if "value" in node.attributes else np.zeros(1, np.float32)
    )


@register_definition("NonZero", "onnxmask_NonZero")
def _compute_nonzero(node: ir.Node, x: Array) -> Array:
    return np.array(np.nonzero(np.atleast_1d(to_bool(x))), np.int64)


@register_definition("onnxmask_MaskedSelect")
def _compute_masked_select(node: ir.Node, x: Array, mask: Array) -> Array:
    return x[np.nonzero(mask)]


@register_definition("Unique", "onnxmask_Unique")
def _compute_standard_unique(node: ir.Node, x: Array) -> tuple[Array, ...]:
    return compute_unique(x, get_attribute(node, "sorted", 1), get_attribute(node, "axis"))


@register_definition("Trilu")
def _compute_trilu(node: ir.Node, x: Array, k: Array | None = None) -> Array:
    offsets = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None] - (0 if k is None else k.item())
    return select_elements(
        offsets >= 0 if get_attribute(node, "upper", 1) else offsets <= 0,
        x,
        np.array("" if x.dtype == object else 0),
        x.dtype,
    )


@register_definition("SequenceConstruct", "prim::ListConstruct")
def _construct_sequence(node: ir.Node, *items: Any) -> list[Any]:
    return list(items)


@register_definition("Optional")
def _construct_optional(node: ir.Node, item: Any = None) -> Any:
    return item


@register_definition("onnxmask_MaskedSoftmax")
def _compute_masked_softmax(node: ir.Node, x: Array, bias: Any = None, mask: Any = None, offset: Any = None) -> Array:
    logits = x * x.dtype.type(get_attribute(node, "scale", 1)) + (0 if bias is None else bias)
    if mask is not None:
        logits = np.where(
            mask != bool(get_attribute(node, "mask_keeps")), x.dtype.type(get_attribute(node, "fill", -np.inf)), logits
        )
    logits = logits + (0 if offset is None else offset)
    weights = np.exp(logits - logits.max(-1, keepdims=True, initial=-np.inf))
    weights /= weights.sum(-1, keepdims=True)
    return np.nan_to_num(weights) if get_attribute(node, "nan_to_zero") else weights  # type: ignore[no-any-return]


@register_definition("onnxmask_MaskedAttention")
def _compute_masked_attention(node: ir.Node, *inputs: Array) -> Array:
    names = ("query_perm", "key_perm", "value_perm")
    query, key, value = (
        x.transpose(get_attribute(node, name, range(x.ndim))) for x, name in zip(inputs, names, strict=False)
    )
    return _compute_masked_softmax(node, query @ key.swapaxes(-1, -2), *inputs[3:]) @ value  # type: ignore[no-any-return]
