"""Unique. On the CPU, the standard Unique runs on keys that it handles correctly. CUDA has no kernel, so it sorts."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxmask.analysis import axis_map, dims, shape_functions
from onnxmask.analysis.dims import Dim, Symbol
from onnxmask.analysis.value_info import ValueInfo, get_dtype, get_rank, get_shape, get_value_info
from onnxmask.graph.dtypes import FLOAT_TYPES, T
from onnxmask.graph.nodes import get_attribute, get_inputs
from onnxmask.operators.common import masks
from onnxmask.operators.common.checks import format_shape
from onnxmask.operators.common.promotion import check_type
from onnxmask.operators.common.sort_keys import build_element_keys, build_slice_keys, mark_run_starts, rank_rows
from onnxmask.operators.definition import DataDependentOutputs, OpDefinition, register_operator
from onnxmask.rewriter.builder import SLICE_END, Builder
from onnxmask_ops.operators import UNIQUE


class UniqueOutputs(NamedTuple):
    values: ir.Value
    index: ir.Value  # type: ignore[assignment]
    inverse: ir.Value
    counts: ir.Value
    count: ir.Value  # type: ignore[assignment]


def group_by_sorting(
    builder: Builder, ranks: ir.Value, is_sorted: bool
) -> tuple[ir.Value, ir.Value, ir.Value, ir.Value]:
    """Group equal `ranks` by sorting, and return the index, inverse, counts and number of groups.

    Groups are in ascending order if `is_sorted`, and otherwise in order of first occurrence. The three vectors have the
    length of `ranks`. Past the last group, index holds that length and counts holds 0.
    """
    length, positions = builder.gather_dim(ranks), builder.make_axis_range(ranks)
    # The position breaks ties, so the result does not depend on whether a provider's TopK is stable.
    order = masks.sort_ascending(builder, builder.Add(builder.Mul(ranks, length), positions))[1]
    is_run_start = mark_run_starts(builder, builder.Gather(ranks, order))
    inverse = masks.unsort_vector(builder, builder.Sub(masks.count_cumulative(builder, is_run_start), 1), order)
    bounds = masks.find_true_indices(builder, is_run_start, builder.Add(builder.shape(ranks), 1))
    start_indices = builder.Slice(bounds, [0], [-1])
    counts = builder.Sub(builder.Slice(bounds, [1], [SLICE_END]), start_indices)
    index = builder.Gather(builder.Concat(order, builder.shape(ranks), axis=0), start_indices)
    if not is_sorted:
        index, order = masks.sort_ascending(builder, index)
        counts, inverse = (
            builder.Gather(counts, order),
            builder.Gather(masks.unsort_vector(builder, positions, order), inverse),
        )
    return index, inverse, counts, masks.count_true(builder, is_run_start)


def build_unique(
    builder: Builder, x: ir.Value, is_sorted: bool, axis: int | None, size: int | None = None
) -> UniqueOutputs:
    """Build Unique of `x` in standard nodes, along `axis` or flattened, in ascending order if `is_sorted`.

    If `size` is given, every output except `inverse` is truncated or zero-padded to that size, so that no shape depends
    on the data.
    """
    if axis is not None and get_rank(x) > 1:
        axis %= get_rank(x)
    else:
        x, axis = builder.flatten(x), None
    native = size is None and (builder.config.provider != "cuda" or (get_dtype(x) == T.STRING and axis is None))
    if axis is None:
        keys = x if native and get_dtype(x) in (T.STRING, T.INT8) else build_element_keys(builder, x, native)
    else:
        keys = build_slice_keys(builder, x, axis, native)

    if native:
        unique_keys, index, inverse, counts = builder.add_multi_output_node(
            "Unique", 4, keys, sorted=int(is_sorted), axis=None if axis is None else 0
        )
        values = unique_keys if keys is x else builder.Gather(x, index, axis=axis or 0)
        return UniqueOutputs(values, index, inverse, counts, builder.gather_dim(index))
    if axis is None:
        ranks = keys
    else:
        column_count = get_shape(keys)[1]
        ranks = rank_rows(builder, keys, column_count if isinstance(column_count, int) else None)
    index, inverse, counts, count = group_by_sorting(builder, ranks, is_sorted)
    if size is None:
        index, counts = (builder.Slice(vector, [0], builder.unsqueeze(count, [0])) for vector in (index, counts))
        return UniqueOutputs(builder.Gather(x, index, axis=axis or 0), index, inverse, counts, count)
    length, pad = builder.gather_dim(ranks), functools.partial(masks.pad_vector, builder)
    index, counts = pad(index, size, length), pad(counts, size, builder.make_zero(T.INT64))
    values = masks.gather_padded(builder, x, index, axis or 0)
    return UniqueOutputs(values, builder.Where(builder.Less(index, length), index, 0), inverse, counts, count)


def build_unique_consecutive(builder: Builder, x: ir.Value, axis: int | None) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Build torch.unique_consecutive of `x`, along `axis` or flattened. Return the values, inverse and counts."""
    rows, run_axis = (builder.flatten(x), 0) if axis is None else (x, axis % get_rank(x))
    is_run_start = mark_run_starts(builder, rows, run_axis)
    start_indices = builder.flatten(builder.NonZero(is_run_start))
    end_indices = builder.Slice(builder.Concat(start_indices, builder.shape(is_run_start), axis=0), [1], [SLICE_END])
    inverse = builder.Sub(masks.count_cumulative(builder, is_run_start), 1)
    if rows is not x:
        inverse = builder.reshape(inverse, builder.shape(x))
    return builder.Gather(rows, start_indices, axis=run_axis), inverse, builder.Sub(end_indices, start_indices)


def build_checked_unique(builder: Builder, x: ir.Value, is_sorted: bool, axis: int | None) -> Sequence[ir.Value]:
    """Build an onnxmask Unique node on `x`, along `axis` or flattened, in ascending order if `is_sorted`.

    Raise TypeError for an unsupported element type, and ValueError if `axis` is out of range.
    """
    check_type(get_dtype(x))
    shape = get_value_info(x).shape
    if axis is not None and shape is not None and not -len(shape) <= axis < len(shape):
        raise ValueError(f"axis {axis} is out of range for a tensor of shape {format_shape(shape)}")
    return builder.canonical(UNIQUE, x, sorted=int(is_sorted), axis=axis)


def build_unique_distinct_nans(builder: Builder, x: ir.Value, is_sorted: bool, axis: int | None) -> Sequence[ir.Value]:
    """Build Unique of `x` with every NaN distinct, as in PyTorch and TensorFlow.

    `is_sorted` and `axis` are as for `build_checked_unique`. Slices that contain NaN are all distinct, so each element
    of a flat input becomes a slice.
    """
    if get_dtype(x) not in FLOAT_TYPES or (axis is not None and get_rank(x) != 1) or axis not in (None, 0, -1):
        return build_checked_unique(builder, x, is_sorted, axis)
    values, *others = build_checked_unique(builder, builder.unsqueeze(builder.flatten(x), [1]), is_sorted, 0)
    return builder.Squeeze(values, axes=[1]), *others


def _get_arguments(node: ir.Node) -> tuple[ir.Value, bool, int | None]:
    return get_inputs(node, 1)[0], bool(get_attribute(node, "sorted", 1)), get_attribute(node, "axis")


def _infer_outputs(node: ir.Node) -> list[ValueInfo]:
    x, _, axis = _get_arguments(node)
    count, shape = Symbol(), get_value_info(x).shape
    values_shape: list[Dim] | None
    length: Dim
    if shape is None:
        values_shape, length = [count] if axis is None else None, Symbol()
    elif axis is None:
        values_shape, length = [count], dims.multiply_dims(shape)
    else:
        values_shape, length = list(shape), shape[axis]
        values_shape[axis] = count
    return [
        shape_functions.make_info_like(x, values_shape),
        *(ValueInfo(T.INT64, (size,)) for size in (count, length, count)),
    ]


register_operator(
    OpDefinition(
        UNIQUE,
        standard_op="Unique",
        validate=lambda node, builder: build_checked_unique(builder, *_get_arguments(node)),
        infer=_infer_outputs,
        decompose=lambda node, builder: build_unique(builder, *_get_arguments(node))[:4],
        bit_exact=True,
        map_axes=axis_map.map_no_axes,
        data_dependent_outputs=DataDependentOutputs(indices=(0, 1, 3)),
    )
)
