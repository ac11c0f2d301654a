"""The semantics of the standard Attention operator's mask and attributes."""

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.dims import Dim, Symbol
from onnxmask.analysis.value_info import ValueInfo, get_dtype, get_shape, get_value_info, set_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import UnknownError, get_attribute, get_inputs, get_optional_input, is_used
from onnxmask.rewriter.builder import Builder

MIN_SHORT_MASK_OPSET = 24  # from this opset, a mask with too few columns masks the remaining keys
_LAST_NATIVE_OPSET = 24  # onnxruntime expands later versions into the specification's function body


def uses_native_kernel(node: ir.Node, opset: int) -> bool:
    """Return whether onnxruntime runs `node` on its Attention kernel at `opset`, bfloat16 after a cast to float32.

    Unlike the function body, the kernel broadcasts a mask over batch and heads only, and treats the lowest float in it
    as minus infinity.
    """
    dtype, mask = get_dtype(get_inputs(node, 1)[0]), get_optional_input(node, 3)
    return opset <= _LAST_NATIVE_OPSET and dtype != T.DOUBLE and (mask is None or get_dtype(mask) in (T.BOOL, dtype))


def normalize_mask(builder: Builder, node: ir.Node) -> ir.Value | None:
    """Return the mask of `node`, using `builder` to write -inf wherever onnxruntime treats a value as -inf."""
    mask = get_optional_input(node, 3)
    if (
        mask is None
        or get_dtype(mask) not in (T.FLOAT, T.FLOAT16)
        or not uses_native_kernel(node, builder.config.opset)
    ):
        return mask
    lowest, minus_infinity = (builder.constant(bound, get_dtype(mask)) for bound in (get_dtype(mask).min, -np.inf))
    return builder.Where(builder.Equal(mask, lowest), minus_infinity, mask)


def describe_unsupported_feature(node: ir.Node) -> str | None:
    """Describe the feature of `node` that the attention kernels lack, if it uses one."""
    if get_attribute(node, "softcap") or get_optional_input(node, 6) or any(map(is_used, node.outputs[3:])):
        return "it has a softcap, nonpad_kv_seqlen or a qk_matmul_output"
    dtype = get_dtype(get_inputs(node, 1)[0])
    return (
        None
        if get_attribute(node, "softmax_precision", dtype) == dtype
        else "its softmax_precision differs from the type of its inputs"
    )


def get_attention_scale(node: ir.Node, head_size: Dim | None) -> float:
    """Return the `scale` attribute of `node`, or else the default for `head_size`."""
    if (scale := get_attribute(node, "scale")) is not None:
        return float(scale)
    if not (isinstance(head_size, int) and head_size):
        raise UnknownError("the head size is unknown, and the default scale depends on it")
    return float(head_size**-0.5)


def _may_be_short(mask: ir.Value | None, builder: Builder, key_count: Dim | None) -> bool:
    """Return whether `mask` may have fewer than `key_count` columns, and so need padding."""
    if mask is None or builder.config.opset < MIN_SHORT_MASK_OPSET or not get_shape(mask):
        return False
    # Equal dim names prove nothing, and the function body pads a mask that turns out to be shorter.
    return get_shape(mask)[-1] != key_count or (
        builder.config.opset > _LAST_NATIVE_OPSET and isinstance(key_count, Symbol)
    )


def needs_explicit_bias(node: ir.Node, builder: Builder, key_count: Dim) -> bool:
    """Return whether `node` has a window, or a mask that may be shorter than `key_count` at `builder`'s opset."""
    has_window = max(get_attribute(node, "left_window_size", -1), get_attribute(node, "right_window_size", -1)) >= 0
    return has_window or _may_be_short(get_optional_input(node, 3), builder, key_count)


def build_attention_bias(
    builder: Builder, node: ir.Node, query_count: ir.Value, key_count: ir.Value
) -> ir.Value | None:
    """Combine the mask, `is_causal` and any window into one additive bias. Return None if nothing is masked.

    Args:
        builder: Receives the new nodes.
        node: The Attention node.
        query_count: The number of queries, as a scalar.
        key_count: The number of keys, including cached ones, as a scalar.
    """
    bias = normalize_mask(builder, node)
    past_key = get_optional_input(node, 4)
    dtype = get_dtype(get_inputs(node, 1)[0])
    zero, minus_infinity = builder.make_zero(dtype), builder.constant(-np.inf, dtype)
    if bias is not None:
        key_dim = (get_value_info(key_count).symbolic_value or [None])[0]
        is_short = _may_be_short(bias, builder, key_dim)
        bias = builder.Where(bias, zero, minus_infinity) if get_dtype(bias) == T.BOOL else builder.cast(bias, dtype)
        if is_short:
            missing_count = builder.unsqueeze(builder.Sub(key_count, builder.gather_dim(bias, -1)), [0])
            leading_dims = get_shape(bias)[:-1]
            bias = builder.Pad(bias, builder.concat([0], builder.maximum(missing_count, 0)), minus_infinity, [-1])
            set_value_info(bias, ValueInfo(dtype, (*leading_dims, key_dim or Symbol())))
    left_window = get_attribute(node, "left_window_size", -1)
    right_window = 0 if get_attribute(node, "is_causal") else get_attribute(node, "right_window_size", -1)
    query_positions = builder.unsqueeze(builder.Range(0, query_count, 1), [1])
    distances = builder.Sub(
        builder.Range(0, key_count, 1),
        query_positions if past_key is None else builder.Add(query_positions, builder.gather_dim(past_key, 2)),
    )
    if right_window >= 0:
        bias = builder.Where(builder.Greater(distances, right_window), minus_infinity, bias or zero)
    if left_window >= 0:
        bias = builder.Where(builder.Less(distances, -left_window), minus_infinity, bias or zero)
    return bias
