"""PyTorch's boolean indexing, with a mask that may start at any axis."""

import onnx_ir as ir

from onnxmask.analysis.dim_aliasing import has_unproven_equality
from onnxmask.analysis.value_info import get_rank, get_shape, get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.operators.common import masks
from onnxmask.operators.nonzero import build_padded_nonzero
from onnxmask.rewriter.builder import Builder
from onnxmask_ops.operators import MASKED_FILL, MASKED_SELECT, NONZERO, WHERE


def broadcast_pair(builder: Builder, x: ir.Value, y: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Expand `x` and `y` to their common broadcast shape."""
    if (
        get_value_info(x).shape is not None
        and get_value_info(x).shape == get_value_info(y).shape
        and not has_unproven_equality(x, y)
    ):
        return x, y
    x = builder.Expand(x, builder.shape(y))
    return x, builder.Expand(y, builder.shape(x))


def build_masked_select(builder: Builder, x: ir.Value, mask: ir.Value) -> ir.Value:
    """Build torch.masked_select, which broadcasts `x` and `mask`."""
    x, mask = broadcast_pair(builder, x, builder.cast(mask, T.BOOL))
    return builder.canonical(MASKED_SELECT, builder.flatten(x), builder.flatten(mask))[0]


def build_argwhere(builder: Builder, x: ir.Value) -> ir.Value:
    """Build the indices of the nonzero elements of `x`, with shape [count, rank]."""
    indices = builder.Transpose(builder.canonical(NONZERO, x)[0], perm=[1, 0])
    return builder.Slice(indices, [0], [0], [1]) if get_value_info(x).shape == () else indices


def build_nonzero_static(builder: Builder, x: ir.Value, size: ir.Value, padding: ir.Value) -> ir.Value:
    """Build torch.nonzero_static: the nonzero indices of `x`, truncated or padded with `padding` to [`size`, rank]."""
    padded_indices = build_padded_nonzero(
        builder, x, builder.flatten(builder.cast(size, T.INT64)), builder.cast(padding, T.INT64)
    )[0]
    indices = builder.Transpose(padded_indices, perm=[1, 0])
    return indices if get_rank(x) else builder.Slice(indices, [0], [0], [1])


def build_index(builder: Builder, x: ir.Value, mask: ir.Value, axis: int) -> ir.Value:
    """Build `x[:, ..., mask]`, where `mask` indexes the axes of `x` from `axis` on."""
    mask, rank = builder.cast(mask, T.BOOL), get_rank(mask)
    if rank == 0:
        return build_index(builder, builder.unsqueeze(x, [axis]), builder.flatten(mask), axis)
    transposed = builder.transpose(x, [*range(axis, axis + rank), *range(axis), *range(axis + rank, get_rank(x))])
    selected = builder.canonical(MASKED_SELECT, transposed, mask)[0]
    return builder.transpose(selected, [*range(1, axis + 1), 0, *range(axis + 1, get_rank(x) - rank + 1)])


def build_index_put(
    builder: Builder, x: ir.Value, mask: ir.Value, axis: int, values: ir.Value, accumulate: bool
) -> ir.Value:
    """Build `x[:, ..., mask] = values`, or += if `accumulate`, where `mask` indexes the axes of `x` from `axis` on."""
    mask, values = masks.resize_mask(builder, builder.cast(mask, T.BOOL), x, axis), builder.cast_like(values, x)
    rank, aligned_mask = get_rank(x) - get_rank(mask) + 1, masks.align_mask(builder, mask, x, axis)
    if get_rank(values) > rank:
        values = builder.Squeeze(values, axes=list(range(get_rank(values) - rank)))
    if get_rank(values) == 0 and not accumulate:
        return builder.canonical(MASKED_FILL, x, aligned_mask, values)[0]
    values = builder.unsqueeze(values, range(rank - get_rank(values)))
    if get_shape(values)[axis] == 1:
        updates = builder.unsqueeze(builder.Squeeze(values, axes=[axis]), range(axis, axis + get_rank(mask)))
    else:
        updates = masks.build_masked_scatter(builder, x, mask, values, axis, repeat=True)
        if not accumulate:
            return updates
    if accumulate:
        updates = builder.Or(x, updates) if get_value_info(x).dtype == T.BOOL else builder.Add(x, updates)
    return builder.canonical(WHERE, aligned_mask, updates, x)[0]
