"""PackedAttention: MaskedAttention within each sequence of packed tokens.

The decomposition puts the short sequences in one batch and the long ones in another, and pads each batch to its longest
sequence.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxmask.analysis import axis_map, shape_functions
from onnxmask.analysis.value_info import ValueInfo, get_dtype, get_shape
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import UnknownError, get_inputs, get_optional_input
from onnxmask.operators.common import masks
from onnxmask.operators.definition import OpDefinition, register_operator
from onnxmask.operators.fill import build_zero_slice
from onnxmask.operators.masked_softmax import build_masked_softmax
from onnxmask.rewriter.builder import SLICE_END, Builder
from onnxmask_ops.operators import PACKED_ATTENTION


class _Batch(NamedTuple):
    """The indices that gather packed tokens into a padded batch. The last three are [sequences, 1, max length]."""

    sequences: ir.Value
    starts: ir.Value
    tokens: ir.Value  # padding repeats a valid token index
    is_valid: ir.Value  # false for padding
    columns: ir.Value


def _compute_lengths(builder: Builder, bounds: ir.Value) -> ir.Value:
    return builder.Sub(builder.Slice(bounds, [1], [SLICE_END]), builder.Slice(bounds, [0], [-1]))


def _partition_by_length(builder: Builder, lengths: ir.Value) -> list[ir.Value]:
    """Return the indices of the short and the long sequences, split at the length that minimizes the score count."""
    sorted_lengths = masks.sort_ascending(builder, builder.Concat([0], lengths, axis=0))[0]
    squares = builder.Mul(sorted_lengths, sorted_lengths)
    saved_score_counts = builder.Mul(
        builder.make_axis_range(sorted_lengths), builder.Sub(builder.Gather(squares, -1), squares)
    )
    is_short = builder.Not(
        builder.Greater(
            lengths, builder.Gather(sorted_lengths, builder.ArgMax(builder.cast(saved_score_counts, T.FLOAT)))
        )
    )
    return [builder.flatten(builder.NonZero(mask)) for mask in (is_short, builder.Not(is_short))]


def _build_batch(builder: Builder, sequences: ir.Value, bounds: ir.Value, columns: ir.Value) -> _Batch:
    starts, lengths = builder.Gather(bounds, sequences), builder.Gather(_compute_lengths(builder, bounds), sequences)
    positions = builder.Range(0, builder.reshape_to_scalar(builder.ReduceMax(builder.Concat(lengths, [0], axis=0))), 1)
    lengths = builder.unsqueeze(lengths, [1, 2])
    is_valid = builder.Less(positions, lengths)
    # Padding repeats the sequence's own last token, so that a NaN in another sequence cannot affect it.
    tokens = builder.Add(builder.unsqueeze(starts, [1, 2]), builder.Where(is_valid, positions, builder.Sub(lengths, 1)))
    return _Batch(sequences, starts, tokens, is_valid, builder.Gather(columns, tokens))


def _get_head_dims(x: ir.Value) -> tuple[int, int]:
    _, head_count, head_size = get_shape(x)
    if not (isinstance(head_count, int) and isinstance(head_size, int)):
        raise UnknownError(f"the number or the size of the heads in {x.name!r} is unknown")
    return head_count, head_size


def _gather_heads(builder: Builder, x: ir.Value, tokens: ir.Value, head_count: int) -> ir.Value:
    """Gather `tokens` of `x` as [sequences, `head_count`, max length, head size], repeating any grouped heads.

    A single Gather does both, so the data is copied once.
    """
    input_head_count, head_size = _get_head_dims(x)
    head_indices = builder.constant(np.arange(head_count)[:, None] // (head_count // input_head_count), T.INT64)
    return builder.Gather(
        builder.Reshape(x, [-1, head_size]), builder.Add(builder.Mul(tokens, input_head_count), head_indices)
    )


def broadcast_index(builder: Builder, index: ir.Value, size: ir.Value) -> ir.Value:
    """Return `index` for an axis whose runtime `size` is above 1, and 0 for an axis that is broadcast."""
    return builder.Mul(index, builder.cast(builder.Greater(size, 1), T.INT64))


def _gather_term(builder: Builder, term: ir.Value, queries: _Batch, keys: _Batch) -> ir.Value:
    """Gather the bias, mask or offset `term` at the original columns of `queries` and `keys`."""
    coordinates = [
        builder.unsqueeze(keys.sequences, [1, 2, 3]),
        builder.unsqueeze(builder.make_axis_range(term, 1), [1, 2]),
        builder.unsqueeze(queries.columns, [3]),
        builder.unsqueeze(keys.columns, [2]),
    ]
    index = builder.constant([[[[0]]]], T.INT64)
    for axis, dim in enumerate(get_shape(term)):
        if dim != 1:
            size = builder.gather_dim(term, axis)
            index = builder.Add(builder.Mul(index, size), broadcast_index(builder, coordinates[axis], size))
    return builder.Gather(builder.flatten(term), index)


def _build_batch_attention(builder: Builder, node: ir.Node, value: ir.Value, queries: _Batch, keys: _Batch) -> ir.Value:
    """Compute one batch's attention as [sequences, heads, max length, head size]. The last row of `value` is zero."""
    query, key = get_inputs(node, 2)
    head_count, dtype = _get_head_dims(query)[0], get_dtype(query)
    bias, mask, offset = (
        term and _gather_term(builder, term, queries, keys)
        for term in (get_optional_input(node, index) for index in (7, 8, 9))
    )
    # Position 0 is always unmasked, so a sequence with no keys gets the value of that padding: zeros.
    is_unmasked = builder.unsqueeze(
        builder.Or(keys.is_valid, builder.Equal(builder.make_axis_range(keys.is_valid, 2), 0)), [2]
    )
    zero, negative_infinity = builder.make_zero(dtype), builder.constant(-np.inf, dtype)
    if mask is None and offset is None:
        bias = builder.Where(is_unmasked, bias or zero, negative_infinity)
    else:
        offset = builder.Where(is_unmasked, offset or zero, negative_infinity)

    transposed = builder.Transpose(_gather_heads(builder, key, keys.tokens, head_count), perm=[0, 1, 3, 2])
    scores = builder.MatMul(_gather_heads(builder, query, queries.tokens, head_count), transposed)
    # Padding reads the zero row, since a zero weight times a repeated infinity would be NaN.
    values = _gather_heads(builder, value, builder.Where(keys.is_valid, keys.tokens, -1), head_count)
    return builder.MatMul(build_masked_softmax(builder, node, scores, [bias, mask, offset]), values)


def _compute_result_rows(builder: Builder, queries: _Batch, head_count: int) -> tuple[ir.Value, ir.Value]:
    """Return the packed index of each query in `queries`, and the row of each of its heads in the batch's result."""
    valid_indices = builder.NonZero(queries.is_valid)
    sequence, position = builder.Gather(valid_indices, 0), builder.Gather(valid_indices, 2)
    head_indices = builder.Add(builder.unsqueeze(builder.Mul(sequence, head_count), [1]), list(range(head_count)))
    rows = builder.Add(
        builder.Mul(head_indices, builder.gather_dim(queries.is_valid, 2)), builder.unsqueeze(position, [1])
    )
    return builder.Add(builder.Gather(queries.starts, sequence), position), rows


def _decompose(node: ir.Node, builder: Builder) -> ir.Value:
    query, _, value, query_bounds, key_bounds, query_columns, key_columns = get_inputs(node, 7)
    head_count, head_size = _get_head_dims(query)[0], _get_head_dims(value)[1]
    value, results, result_rows = builder.Concat(value, build_zero_slice(builder, value, 0), axis=0), [], []
    for sequences in _partition_by_length(builder, _compute_lengths(builder, key_bounds)):
        queries = keys = _build_batch(builder, sequences, key_bounds, key_columns)
        if (query_bounds, query_columns) != (key_bounds, key_columns):
            queries = _build_batch(builder, sequences, query_bounds, query_columns)
        results.append(builder.Reshape(_build_batch_attention(builder, node, value, queries, keys), [-1, head_size]))
        result_rows.append(_compute_result_rows(builder, queries, head_count))
    (short_tokens, short_rows), (long_tokens, long_rows) = result_rows
    tokens = builder.Concat(short_tokens, long_tokens, axis=0)
    rows = builder.Concat(short_rows, builder.Add(long_rows, builder.gather_dim(results[0])), axis=0)
    sorted_rows = builder.Gather(rows, masks.unsort_vector(builder, builder.make_axis_range(tokens), tokens))
    return builder.Gather(builder.Concat(*results, axis=0), sorted_rows)


def _infer_output(node: ir.Node) -> ValueInfo:
    query, _, value = get_inputs(node, 3)
    return shape_functions.make_info_like(query, (*get_shape(query)[:2], get_shape(value)[2]))


register_operator(
    OpDefinition(
        PACKED_ATTENTION,
        standard_op=None,
        validate=None,
        infer=_infer_output,
        decompose=_decompose,
        bit_exact=False,
        map_axes=axis_map.map_no_axes,
        data_dependent_outputs=None,
    )
)
