"""Shape functions for the onnxruntime operators that quantizers and optimizers emit, which ONNX cannot infer."""

import onnx_ir as ir

from onnxmask.analysis.dims import Shape, Symbol, divide_exactly
from onnxmask.analysis.shape_functions import SHAPE_FUNCTIONS, make_info_like
from onnxmask.analysis.value_info import ValueInfo, get_shape, get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import get_attribute, get_axis, get_inputs, get_optional_input, get_present_inputs


def _infer_same_shape(node: ir.Node) -> ValueInfo:
    x = get_present_inputs(node)[0]
    return make_info_like(x, get_value_info(x).shape)


def _infer_quantized_matmul(node: ir.Node) -> ValueInfo:
    x = get_present_inputs(node)[0]
    return make_info_like(x, (*get_shape(x)[:-1], get_attribute(node, "N")))


def _get_gemm_shape(node: ir.Node, left: ir.Value, right: ir.Value) -> Shape:
    return get_shape(left)[get_attribute(node, "transA", 0)], get_shape(right)[1 - get_attribute(node, "transB", 0)]


def _infer_quantized_gemm(node: ir.Node) -> ValueInfo:
    left, _, _, right = get_inputs(node, 4)
    zero_point = get_optional_input(node, 8)
    shape = _get_gemm_shape(node, left, right)
    return ValueInfo(T.FLOAT if zero_point is None else get_value_info(zero_point).dtype, shape)


def _infer_fused_gemm(node: ir.Node) -> ValueInfo:
    left, right = get_inputs(node, 2)
    return make_info_like(left, _get_gemm_shape(node, left, right))


def _infer_quantized_gather(node: ir.Node) -> ValueInfo:
    table, indices, scales = get_inputs(node, 3)
    shape = list(get_shape(table))
    axis = get_attribute(node, "gather_axis", 0) % len(shape)
    if get_value_info(table).dtype == T.UINT8:  # each byte holds several elements
        shape[-1] *= 8 // get_attribute(node, "bits", 4)
    return make_info_like(scales, (*shape[:axis], *get_shape(indices), *shape[axis + 1 :]))


def _infer_attention(node: ir.Node) -> ValueInfo:
    x, weights = get_inputs(node, 2)
    sizes = get_attribute(node, "qkv_hidden_sizes") or [divide_exactly(get_shape(weights)[1], 3)]
    return make_info_like(x, (*get_shape(x)[:2], sizes[-1] or Symbol()))


def _infer_multi_head_attention(node: ir.Node) -> ValueInfo:
    query, _, value = get_inputs(node, 3)
    hidden_size = get_shape(value)[2] if len(get_shape(value)) == 3 else Symbol()
    return make_info_like(query, (*get_shape(query)[:2], hidden_size))


def _infer_group_query_attention(node: ir.Node) -> ValueInfo:
    """Infer the first output. If there is no key, the first input packs the query, key and value."""
    query = get_inputs(node, 1)[0]
    if get_optional_input(node, 1) is not None:
        return _infer_same_shape(node)
    head_count, kv_head_count = get_attribute(node, "num_heads"), get_attribute(node, "kv_num_heads")
    head_size = divide_exactly(get_shape(query)[2], head_count + 2 * kv_head_count)
    return make_info_like(
        query, (*get_shape(query)[:2], head_count * head_size if isinstance(head_size, int) else Symbol())
    )


def _infer_layer_normalization(node: ir.Node) -> list[ValueInfo]:
    """Infer the output, mean and inverse standard deviation. onnxruntime accepts this operator at any opset."""
    x = get_present_inputs(node)[0]
    axis = get_axis(node, len(get_shape(x)), -1)
    statistic = ValueInfo(
        T(get_attribute(node, "stash_type", 1)), (*get_shape(x)[:axis], *[1] * (len(get_shape(x)) - axis))
    )
    return [make_info_like(x, get_shape(x)), statistic, statistic]


def _infer_skip_normalization(node: ir.Node) -> list[ValueInfo]:
    """Infer the output, and the sum before its normalization. The two statistics between them stay unknown."""
    return [_infer_same_shape(node), ValueInfo(), ValueInfo(), _infer_same_shape(node)]


def _infer_embed_layer_normalization(node: ir.Node) -> list[ValueInfo]:
    """Infer the embeddings and the vector of sequence lengths."""
    ids, table = get_inputs(node, 1)[0], get_present_inputs(node)[2 if get_optional_input(node, 1) else 1]
    return [make_info_like(table, (*get_shape(ids), get_shape(table)[1])), ValueInfo(T.INT32, get_shape(ids)[:1])]


_SHAPE_PRESERVING_OPS = (
    "Gelu",
    "BiasGelu",
    "FastGelu",
    "QuickGelu",
    "RotaryEmbedding",
)
SHAPE_FUNCTIONS.update({f"com.microsoft::{name}": _infer_same_shape for name in _SHAPE_PRESERVING_OPS})
SHAPE_FUNCTIONS.update(
    {
        "SimplifiedLayerNormalization": _infer_same_shape,
        "com.microsoft::MatMulNBits": _infer_quantized_matmul,
        "com.microsoft::MatMulBnb4": _infer_quantized_matmul,
        "com.microsoft::Attention": _infer_attention,
        "com.microsoft::MultiHeadAttention": _infer_multi_head_attention,
        "com.microsoft::GroupQueryAttention": _infer_group_query_attention,
        "com.microsoft::EmbedLayerNormalization": _infer_embed_layer_normalization,
        "com.microsoft::SkipLayerNormalization": _infer_skip_normalization,
        "com.microsoft::SkipSimplifiedLayerNormalization": _infer_skip_normalization,
        "LayerNormalization": _infer_layer_normalization,
        "com.microsoft::FusedGemm": _infer_fused_gemm,
        "com.microsoft::QGemm": _infer_quantized_gemm,
        "com.microsoft::GatherBlockQuantized": _infer_quantized_gather,
    }
)
