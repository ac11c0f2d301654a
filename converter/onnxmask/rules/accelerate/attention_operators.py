"""Rewrites single-node attention: the standard operator, and those that onnxruntime's optimizer emits."""

import itertools

import numpy as np
import onnx_ir as ir

from onnxmask.analysis import dims
from onnxmask.analysis.dims import Symbol
from onnxmask.analysis.mask_values import DEFAULT_MASK_FILTER_VALUE
from onnxmask.analysis.value_info import get_dtype, get_rank, get_shape
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import (
    UnknownError,
    get_attribute,
    get_inputs,
    get_optional_input,
    get_present_inputs,
    is_used,
)
from onnxmask.rewriter.builder import Builder
from onnxmask.rewriter.registry import Declined, Phase, RuleResult, rule
from onnxmask.rules.patterns.attention_operator import (
    MIN_SHORT_MASK_OPSET,
    build_attention_bias,
    describe_unsupported_feature,
    get_attention_scale,
    needs_explicit_bias,
    normalize_mask,
    uses_native_kernel,
)
from onnxmask.rules.patterns.cost_model import get_outputs_if_kernel, is_kernel_profitable
from onnxmask.rules.patterns.heads import SLOW_ATTENTION_REASON, merge_heads, prepare_attention_operands, split_heads
from onnxmask_ops.operators import ATTENTION

ONNXRUNTIME_ATTENTION_OPS = ("com.microsoft::Attention", "com.microsoft::MultiHeadAttention")


def _is_rejected_by_onnxruntime(node: ir.Node, builder: Builder) -> bool:
    """Return whether `node` has a scale of 0 or a short mask. Such a node is converted regardless of its size."""
    key, mask, past_key = node.inputs[1], get_optional_input(node, 3), get_optional_input(node, 4)
    if not uses_native_kernel(node, builder.config.opset):
        return False
    if get_attribute(node, "scale") == 0:
        return True
    if mask is None or builder.config.opset < MIN_SHORT_MASK_OPSET:
        return False
    column_count = get_shape(mask)[-1]
    key_count = dims.add_dims(get_shape(tensor)[-2] for tensor in (key, past_key) if tensor)
    return isinstance(column_count, int) and isinstance(key_count, int) and column_count < key_count


@rule(name="standard_attention", phase=Phase.ACCELERATE, op_types=["Attention"], slow=SLOW_ATTENTION_REASON)
def rewrite_standard_attention(node: ir.Node, builder: Builder) -> RuleResult:
    """Replace the standard Attention operator with the Attention kernel."""
    query, key, value = get_inputs(node, 3)
    past_key, past_value = get_optional_input(node, 4), get_optional_input(node, 5)
    is_required = _is_rejected_by_onnxruntime(node, builder)
    if not (is_required or is_kernel_profitable(node)):
        return None
    if reason := describe_unsupported_feature(node):
        return Declined(reason)
    if {get_dtype(tensor) for tensor in get_present_inputs(node)} - {T.BOOL} != {T.FLOAT}:
        return Declined("the kernel takes float32 only")
    is_rank_3 = get_rank(query) == 3
    if is_rank_3:
        head_counts = (get_attribute(node, f"{name}_num_heads", 1) for name in ("q", "kv", "kv"))
        query, key, value = (
            split_heads(builder, x, head_count) for x, head_count in zip((query, key, value), head_counts, strict=True)
        )
    if past_key is not None and past_value is not None:
        key, value = builder.Concat(past_key, key, axis=2), builder.Concat(past_value, value, axis=2)
    (_, head_count, _, head_size), key_head_count = get_shape(query), get_shape(key)[1]
    if head_count != key_head_count and not dims.is_static((head_count, key_head_count)):
        return Declined("the head count is unknown")
    if (scale := get_attention_scale(node, head_size)) < 0:
        return Declined("the operator takes the square root of its scale, which is negative")

    is_causal = get_attribute(node, "is_causal", 0)
    if (is_causal and past_key) or needs_explicit_bias(node, builder, get_shape(key)[2]):
        mask = build_attention_bias(builder, node, builder.gather_dim(query, 2), builder.gather_dim(key, 2))
        is_causal = 0
    else:
        mask = normalize_mask(builder, node)
    terms = [None, mask] if mask and get_dtype(mask) == T.BOOL else [mask]
    operands = prepare_attention_operands(
        builder,
        (query, key, value),
        terms,
        group_count=key_head_count
        if isinstance(key_head_count, int) and key_head_count not in (1, head_count)
        else None,
    )
    (output,) = builder.canonical(
        ATTENTION, *operands.tensors, *operands.terms, scale=scale, causal=is_causal, **operands.perms
    )
    if not (is_required or get_outputs_if_kernel(output)):
        return None
    result = operands.merge_head_groups(builder, output)
    return merge_heads(builder, result) if is_rank_3 else result, key, value


def _build_key_bias(node: ir.Node, builder: Builder, mask: ir.Value, key: ir.Value) -> ir.Value | None:
    """Convert the `mask` of an onnxruntime operator to an additive bias. A vector holds each sequence's length.

    com.microsoft::Attention ignores a mask of shape [batch, 1] or [1, 1].
    """
    column_count = get_shape(mask)[1] if node.op_type == "Attention" and get_rank(mask) == 2 else None
    if column_count == 1:
        return None
    if get_rank(mask) == 1:
        if get_shape(mask)[0] != get_shape(key)[0]:
            raise UnknownError(f"{mask.name!r} may hold more than each sequence's length")
        is_unmasked = builder.Less(
            builder.make_axis_range(key, 1), builder.unsqueeze(builder.cast(mask, T.INT64), [1, 2, 3])
        )
    elif get_rank(mask) in (2, 3):
        is_unmasked = builder.Greater(mask, builder.make_zero(get_dtype(mask)))
        if isinstance(column_count, Symbol):
            is_unmasked = builder.Or(is_unmasked, builder.Equal(builder.gather_dim(mask, 1), 1))
        is_unmasked = builder.unsqueeze(is_unmasked, range(1, 5 - get_rank(mask)))
    else:
        raise UnknownError(f"the mask {mask.name!r} has rank {get_rank(mask)}")
    return builder.Where(
        is_unmasked,
        builder.make_zero(T.FLOAT),
        builder.constant(get_attribute(node, "mask_filter_value", DEFAULT_MASK_FILTER_VALUE), T.FLOAT),
    )


def _build_projections(node: ir.Node, builder: Builder) -> list[ir.Value]:
    """Return the query, key and value as [batch, tokens, hidden]. onnxruntime folds the weight slices at load time."""
    if node.op_type == "Attention":
        x, weights = get_inputs(node, 2)
        sizes = get_attribute(node, "qkv_hidden_sizes") or [dims.divide_exactly(get_shape(weights)[1], 3)] * 3
    else:
        tensors = get_inputs(node, 3)
        sizes = [get_shape(tensor)[-1] if get_rank(tensor) == 3 else None for tensor in tensors]
    if not all(isinstance(size, int) for size in sizes):
        raise UnknownError("its head size is unknown, or its query, key and value are packed into one tensor")
    spans = [([start], [end], [-1]) for start, end in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
    if node.op_type == "Attention":
        tensors = [builder.MatMul(x, builder.Slice(weights, *span)) for span in spans]
    bias = get_optional_input(node, 2 if node.op_type == "Attention" else 3)
    return [
        tensor if bias is None else builder.Add(tensor, builder.Slice(bias, *span))
        for tensor, span in zip(tensors, spans, strict=True)
    ]


def describe_undecomposable_attention(node: ir.Node) -> str | None:
    """Return the feature that keeps `node`, one of `ONNXRUNTIME_ATTENTION_OPS`, from being decomposed."""
    cache_indices = [4, 6] if node.op_type == "Attention" else [6, 7, 8, 9]
    if any(get_optional_input(node, index) for index in cache_indices) or any(map(is_used, node.outputs[1:])):
        return "it uses onnxruntime's own key-value cache format"
    return "it has do_rotary=1" if get_attribute(node, "do_rotary") else None


@rule(name="onnxruntime_attention", phase=Phase.FUSE, op_types=ONNXRUNTIME_ATTENTION_OPS, slow=SLOW_ATTENTION_REASON)
def decompose_onnxruntime_attention(node: ir.Node, builder: Builder) -> RuleResult:
    """Decompose onnxruntime's Attention and MultiHeadAttention, so that they can be unpadded or fused."""
    if not (builder.config.unpad or (builder.config.uses_kernels and is_kernel_profitable(node))):
        return None
    if reason := describe_undecomposable_attention(node):
        return Declined(reason)
    mask, dtype = get_optional_input(node, 3 if node.op_type == "Attention" else 4), get_dtype(get_inputs(node, 1)[0])
    if dtype != T.FLOAT and not builder.config.unpad:
        return Declined("the kernel takes float32 only")
    # The scores are float32 for every input type, since float16 holds neither them nor every mask_filter_value.
    projected = [builder.cast(x, T.FLOAT) for x in _build_projections(node, builder)]
    query, key, value = (split_heads(builder, x, get_attribute(node, "num_heads")) for x in projected)
    is_causal, head_size, term = get_attribute(node, "unidirectional"), get_shape(query)[3], get_optional_input(node, 5)
    if not isinstance(head_size, int) or (is_causal and (term or get_shape(query)[2] != get_shape(key)[2])):
        return Declined("it is causal, and has a bias or different numbers of queries and keys")
    bias = mask and _build_key_bias(node, builder, mask, projected[1])
    if is_causal:
        is_future = builder.Greater(
            builder.make_axis_range(key, 2), builder.unsqueeze(builder.make_axis_range(query, 2), [1])
        )
        bias = builder.Where(
            is_future, builder.constant(np.finfo(np.float32).min, T.FLOAT), bias or builder.make_zero(T.FLOAT)
        )
    scale = builder.constant(get_attribute(node, "scale") or head_size**-0.5, T.FLOAT)
    scores = builder.Mul(builder.MatMul(query, builder.Transpose(key, perm=[0, 1, 3, 2])), scale)
    for addend in filter(None, (term and builder.cast(term, T.FLOAT), bias)):
        scores = builder.Add(scores, addend)
    return builder.cast(merge_heads(builder, builder.MatMul(builder.Softmax(scores, axis=3), value)), dtype)
