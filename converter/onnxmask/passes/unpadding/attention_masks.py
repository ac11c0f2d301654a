"""The attentions of a region, and the terms that mask their keys."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxmask.analysis import dims
from onnxmask.analysis.attention import (
    GROUP_QUERY_ATTENTION,
    SEQLENS_INDEX,
    ScoreStep,
    has_nan_guard,
    trace_token_scores,
)
from onnxmask.analysis.dims import Dim
from onnxmask.analysis.mask_values import get_source_magnitude
from onnxmask.analysis.value_info import get_rank, get_shape, get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import get_inputs, get_operator, get_optional_input, get_present_inputs
from onnxmask.passes.unpadding.layout_propagation import Layouts
from onnxmask.passes.unpadding.token_layout import (
    DimResolver,
    Layout,
    Role,
    flatten_layout,
    get_axis_size,
    get_feature_dims,
)
from onnxmask.rewriter.builder import Builder


class AttentionMatch(NamedTuple):
    """A Softmax over tokens, a standard Attention node, or a GroupQueryAttention node."""

    node: ir.Node
    layout: Layout  # of the scores, with the keys last
    steps: list[ScoreStep]  # in execution order
    scores: ir.Value | None  # the input of the first step; None for the two operators


def match_softmax(node: ir.Node, layouts: Layouts) -> AttentionMatch:
    """Describe the Softmax `node` as an attention, given the `layouts` of the values that depend on the tokens."""
    scores, steps = trace_token_scores(node, layouts)
    return AttentionMatch(node, layouts[get_inputs(node, 1)[0]], steps, scores)


def split_scores(layout: Layout) -> Layout:
    """Return the `layout` of scores with a query axis before the key axis, inserting one of size 1 if needed."""
    lacks_queries = len(layout) < 2 or any(factor.role == Role.BATCH for factor in layout[-2])
    return (*layout[:-1], (), layout[-1]) if lacks_queries else layout


def reshape_to_heads(builder: Builder, term: ir.Value, layout: Layout, batch_size: Dim, sizes: DimResolver) -> ir.Value:
    """Reshape a term of the scores so that it broadcasts against [batch, heads, queries, keys].

    Args:
        builder: Receives the new nodes.
        term: A bias or a mask that broadcasts against the scores.
        layout: The layout of the scores.
        batch_size: The region's batch size.
        sizes: Computes the dims of `layout` at run time.
    """
    term = builder.unsqueeze(term, range(len(layout) - get_rank(term)))
    if len(split_scores(layout)) > len(layout):
        term = builder.unsqueeze(term, [len(layout) - 1])
    leading_axes = split_scores(layout)[:-2]
    if len(leading_axes) <= 2 and get_axis_size(flatten_layout(leading_axes[:1])) == batch_size:
        return builder.unsqueeze(term, range(len(leading_axes), 2))
    if all(dim == 1 for dim in get_shape(term)[:-2]):
        return sizes.build_reshape(builder, term, [1, 1], trailing_count=2)
    expanded = builder.Expand(term, sizes.build_vector(builder, [*map(get_axis_size, leading_axes), 1, 1]))
    head_count = dims.multiply_dims(get_feature_dims(leading_axes))
    return sizes.build_reshape(builder, expanded, [batch_size, head_count], trailing_count=2)


def get_mask_input(node: ir.Node) -> ir.Value | None:
    """Return the input that masks the keys of `node`, an Attention or a GroupQueryAttention."""
    return get_optional_input(node, SEQLENS_INDEX if get_operator(node) == GROUP_QUERY_ATTENTION else 3)


def build_length_bias(builder: Builder, seqlens: ir.Value, sequence_length: ir.Value) -> ir.Value:
    """Return the [batch, 1, 1, `sequence_length`] bias of the new tokens of a GroupQueryAttention, using `builder`.

    `seqlens` is the index of each sequence's last key. Only a first prompt has tokens after that index.
    """
    last_indices = builder.Reshape(builder.cast(seqlens, T.INT64), [-1, 1, 1, 1])
    is_padding = builder.Greater(builder.Range(0, sequence_length, 1), last_indices)
    return builder.Where(is_padding, builder.constant(np.finfo(np.float32).min, T.FLOAT), builder.make_zero(T.FLOAT))


def get_mask_terms(attention: AttentionMatch, layouts: Layouts) -> list[ir.Value]:
    """Return the mask input of `attention`, or the inputs of its steps that are not in `layouts`."""
    if attention.scores is None:
        return list(filter(None, [get_mask_input(attention.node)]))
    return [value for step in attention.steps for value in get_present_inputs(step.node) if value not in layouts]


def may_mask_single_queries(attention: AttentionMatch, layouts: Layouts) -> bool:
    """Return whether the mask of `attention` varies by query and holds minus infinity, so that single rows may be NaN.

    `layouts` distinguishes the scores from the mask.
    """
    terms = get_mask_terms(attention, layouts)
    varies_by_query = any((get_value_info(term).shape or ())[-2:-1] not in ((), (1,)) for term in terms)
    if not varies_by_query or has_nan_guard(attention.node):
        return False
    return bool(get_source_magnitude(terms) == np.finfo(np.float64).max)
