"""Decomposes the operators around attention into those that the unpadding pass and the fusion rules analyze."""

import functools

import onnx_ir as ir

from onnxmask.analysis.attention import reaches_softmax
from onnxmask.analysis.value_info import get_dtype, get_rank, get_shape
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import get_attribute, get_inputs, get_present_inputs
from onnxmask.rewriter.builder import Builder
from onnxmask.rewriter.registry import Declined, Phase, RuleResult, rule
from onnxmask.rules.patterns.heads import merge_heads, split_heads


@rule(name="sum_of_scores", phase=Phase.SIMPLIFY, op_types=["Sum"])
def decompose_sum_of_scores(node: ir.Node, builder: Builder) -> RuleResult:
    """Replace a Sum of attention scores and masks with Add nodes, so that it can be unpadded or fused."""
    if not (builder.config.uses_kernels or builder.config.unpad) or not reaches_softmax(node.outputs[0]):
        return None
    return functools.reduce(builder.Add, get_present_inputs(node))


def _transpose_operand(node: ir.Node, builder: Builder, x: ir.Value, suffix: str) -> ir.Value:
    """Apply the attributes transBatch`suffix` and trans`suffix` of the FusedMatMul `node` to `x`."""
    perm = list(range(get_rank(x)))
    if get_attribute(node, f"transBatch{suffix}"):
        perm[:-1] = [*perm[1:-1], 0]
    if get_attribute(node, f"trans{suffix}"):
        perm[-2:] = perm[-2:][::-1]
    return builder.transpose(x, perm)


@rule(name="onnxruntime_matmul", phase=Phase.SIMPLIFY, op_types=["com.microsoft::FusedMatMul"])
def decompose_fused_matmul(node: ir.Node, builder: Builder) -> RuleResult:
    """Decompose onnxruntime's FusedMatMul, so that the attention around it can be unpadded or fused."""
    config, (left, right) = builder.config, get_inputs(node, 2)
    if not (config.unpad or (config.uses_kernels and reaches_softmax(node.outputs[0]) and get_dtype(left) == T.FLOAT)):
        return None
    left, right = _transpose_operand(node, builder, left, "A"), _transpose_operand(node, builder, right, "B")
    alpha, dtype = get_attribute(node, "alpha", 1.0), get_dtype(left)
    if alpha == 1:
        return builder.MatMul(left, right)
    if dtype == T.FLOAT16 and abs(alpha) < 1:  # the unscaled product may overflow
        return builder.MatMul(builder.Mul(left, builder.constant(alpha, dtype)), right)
    return builder.Mul(builder.MatMul(left, right), builder.constant(alpha, dtype))


def _rotate_heads(builder: Builder, x: ir.Value, cos: ir.Value, sin: ir.Value, is_interleaved: bool) -> ir.Value:
    """Rotate the leading features of `x`, which is [batch, heads, tokens, head size], in pairs by `cos` and `sin`."""
    pair_count, head_size = get_shape(cos)[-1], get_shape(x)[3]
    assert isinstance(pair_count, int)
    end = 2 * pair_count
    bounds = ((0, end, 2), (1, end, 2)) if is_interleaved else ((0, pair_count, 1), (pair_count, end, 1))
    first, second = (builder.Slice(x, [start], [stop], [3], [step]) for start, stop, step in bounds)
    rotated = builder.Concat(
        builder.Sub(builder.Mul(first, cos), builder.Mul(second, sin)),
        builder.Add(builder.Mul(second, cos), builder.Mul(first, sin)),
        axis=3,
    )
    if is_interleaved:
        rotated = builder.Gather(rotated, [index // 2 + index % 2 * pair_count for index in range(end)], axis=3)
    return rotated if end == head_size else builder.Concat(rotated, builder.Slice(x, [end], [head_size], [3]), axis=3)


@rule(name="onnxruntime_rotary_embedding", phase=Phase.SIMPLIFY, op_types=["com.microsoft::RotaryEmbedding"])
def decompose_rotary_embedding(node: ir.Node, builder: Builder) -> RuleResult:
    """Decompose onnxruntime's RotaryEmbedding, so that it can be unpadded."""
    if not builder.config.unpad:
        return None
    x, position_ids, cos_cache, sin_cache = get_inputs(node, 4)
    width, pair_count = get_shape(x)[-1], get_shape(cos_cache)[-1]
    if not (isinstance(width, int) and isinstance(pair_count, int)) or get_rank(x) not in (3, 4):
        return Declined("its head size, or the width of its caches, is unknown")
    is_rank_3 = get_rank(x) == 3
    head_count = (get_attribute(node, "num_heads") or width // (2 * pair_count)) if is_rank_3 else 1
    if not head_count or width % head_count:
        return Declined(f"its hidden size {width} is not a multiple of its head size")
    if (get_attribute(node, "rotary_embedding_dim") or width // head_count) != 2 * pair_count:
        return Declined("the width of its caches is not half of rotary_embedding_dim")
    heads = split_heads(builder, x, head_count) if is_rank_3 else x
    if get_rank(position_ids) < 2:  # the position of the first token
        position_ids = builder.unsqueeze(builder.Add(builder.make_axis_range(x, get_rank(x) - 2), position_ids), [0])
    cos, sin = (builder.unsqueeze(builder.Gather(cache, position_ids), [1]) for cache in (cos_cache, sin_cache))
    rotated = _rotate_heads(builder, heads, cos, sin, get_attribute(node, "interleaved") == 1)
    return merge_heads(builder, rotated) if is_rank_3 else rotated
