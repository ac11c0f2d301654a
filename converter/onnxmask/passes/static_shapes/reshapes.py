"""Handlers for Reshape and Flatten, which may keep a padded axis, merge it with other axes, or split it."""

from collections.abc import Sequence

import onnx_ir as ir

from onnxmask.analysis import dims
from onnxmask.analysis.dims import Dim, Symbol
from onnxmask.analysis.value_info import get_rank, get_shape
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import UnknownError, get_attribute, get_inputs
from onnxmask.passes.static_shapes.bounds import UNBOUNDED_REASON, fold_scalars, get_size_elements, stack_scalars
from onnxmask.passes.static_shapes.rows import ALL_ROWS, PaddedAxis, PaddedTensor, ensure_nonempty
from onnxmask.passes.static_shapes.rowwise import pad_rowwise, truncate_to_required_rows
from onnxmask.passes.static_shapes.state import PaddingState, register_handler

_INFERRED_DIM = -1


def _factorize_axis(rows: PaddedAxis) -> list[int | PaddedAxis]:
    """Return the static sizes and the padded axis that were merged into `rows`, outermost first."""
    if rows.merged_from is None:
        return [rows]
    outer_size, middle_rows, inner_size = rows.merged_from
    return [outer_size, *_factorize_axis(middle_rows), inner_size]


def _multiply_factors(factors: Sequence[Dim | PaddedAxis]) -> Dim:
    return dims.multiply_dims(factor.count_symbol if isinstance(factor, PaddedAxis) else factor for factor in factors)


def _get_symbolic_count(rows: PaddedAxis) -> Dim:
    return _multiply_factors(_factorize_axis(rows.untruncated))


def _merge_axes(state: PaddingState, outer_size: int, rows: PaddedAxis, inner_size: int) -> PaddedAxis:
    """Return the axis that results from flattening [outer_size, rows, inner_size]."""

    def build_axis() -> PaddedAxis:
        builder = state.builder
        valid = builder.flatten(builder.Expand(builder.unsqueeze(rows.valid, [1]), [outer_size, 1, inner_size]))
        merged = PaddedAxis(
            builder, valid, builder.Mul(rows.count, inner_size) if rows.is_packed and outer_size == 1 else None
        )
        merged.merged_from = (outer_size, rows, inner_size)
        return merged

    if outer_size == inner_size == 1:
        return rows
    return state.intern_axis(("merged", outer_size, rows, inner_size), build_axis)


def flatten_leading_axes(state: PaddingState, x: PaddedTensor, axis_count: int) -> PaddedTensor:
    """Merge the first `axis_count` axes of `x` into one, adding nodes to the builder of `state`."""
    builder = state.builder
    trailing_axes = {axis - axis_count + 1: rows for axis, rows in x.padded_axes.items() if axis >= axis_count}
    if axis_count == 1:
        return x
    value = builder.flatten(x.value) if axis_count == get_rank(x.value) else builder.Flatten(x.value, axis=axis_count)
    if get_rank(x.value) > axis_count + 1:
        value = builder.reshape(x.value, builder.concat(builder.shape(value, 0, 1), builder.shape(x.value, axis_count)))
    leading = tuple(x.padded_axes.get(axis, get_shape(x.value)[axis]) for axis in range(axis_count))
    offset = get_rank(x.value) - axis_count  # gives the mask the rank of the leading axes alone
    shifted_axes = {axis + offset: x.padded_axes[axis] for axis in range(axis_count) if axis in x.padded_axes}
    valid = PaddedTensor(x.value, shifted_axes).build_valid_mask(builder)
    if valid is None:
        return PaddedTensor(value, trailing_axes)
    flat_valid = builder.flatten(builder.Expand(valid, builder.shape(x.value, 0, axis_count)))
    return PaddedTensor(
        value, {0: state.intern_axis(("flat", leading), lambda: PaddedAxis(builder, flat_valid)), **trailing_axes}
    )


def _resolve_output_shape(
    state: PaddingState, node: ir.Node, x: PaddedTensor
) -> tuple[list[Dim], list[ir.Value | None]]:
    """Return the output dims, in terms of the count symbols of `x`, and the value of each dim that is static."""
    builder, old = state.builder, get_inputs(node, 1)[0]
    input_dims = [
        _get_symbolic_count(x.padded_axes[axis]) if axis in x.padded_axes else dim
        for axis, dim in enumerate(get_shape(x.value))
    ]
    if node.op_type == "Flatten":
        split = get_attribute(node, "axis", 1)
        halves = (range(len(input_dims))[:split], range(len(input_dims))[split:])
        flat_shape = builder.shape(builder.Flatten(x.value, axis=split))
        sizes = [
            None if x.padded_axes.keys() & set(half) else builder.Gather(flat_shape, i) for i, half in enumerate(halves)
        ]
        return [dims.multiply_dims(input_dims[:split]), dims.multiply_dims(input_dims[split:])], sizes
    counts = {get_shape(old)[axis]: input_dims[axis] for axis in x.padded_axes}
    output_dims: list[Dim] = []
    sizes = []
    for axis, element in enumerate(get_size_elements(state, get_inputs(node, 2)[1])):
        if element.dim == 0 and not get_attribute(node, "allowzero"):
            output_dims.append(input_dims[axis])
            sizes.append(None if axis in x.padded_axes else builder.gather_dim(x.value, axis))
        elif element.depends_on_count:
            output_dims.append(
                counts.get(element.dim) or (_get_symbolic_count(element.rows) if element.rows else Symbol())
            )
            sizes.append(None)
        else:
            output_dims.append(element.dim)
            sizes.append(None if element.dim == _INFERRED_DIM else element.value)
    if sizes.count(None) == 1 and output_dims[sizes.index(None)] not in counts.values():
        output_dims[sizes.index(None)] = _INFERRED_DIM  # in a valid run, the other dims determine it
    if _INFERRED_DIM in output_dims:
        output_dims[output_dims.index(_INFERRED_DIM)] = dims.divide_dims(
            input_dims, [dim for dim in output_dims if dim != _INFERRED_DIM]
        )
    return output_dims, sizes


def _match_direct_reshape(
    state: PaddingState, x: PaddedTensor, output_dims: Sequence[Dim]
) -> dict[int, PaddedAxis] | None:
    """Return the padded axes of the output, if reshaping the padded tensor directly gives the right result."""
    factors: list[Dim | PaddedAxis] = []
    for axis, dim in enumerate(get_shape(x.value)):
        factors += _factorize_axis(x.padded_axes[axis].untruncated) if axis in x.padded_axes else [dim]
    padded_axes: dict[int, PaddedAxis] = {}
    for index, rows in enumerate(factors):
        if not isinstance(rows, PaddedAxis):
            continue
        for axis, dim in enumerate(output_dims):
            outer = dims.divide_dims([_multiply_factors(factors[:index])], output_dims[:axis])
            inner = dims.divide_dims([dim], [outer, rows.count_symbol])
            if isinstance(outer, int) and isinstance(inner, int) and axis not in padded_axes:
                padded_axes[axis] = _merge_axes(state, outer, rows, inner)
                break
        else:
            return None
    return padded_axes


def _reshape_by_gather(state: PaddingState, x: PaddedTensor, sizes: Sequence[ir.Value | None]) -> PaddedTensor:
    """Build any Reshape with at most one data-dependent output dim, by gathering each element."""
    builder, flat = state.builder, flatten_leading_axes(state, x, get_rank(x.value))
    flat_rows, static_sizes = state.get_rows(flat, 0), [size for size in sizes if size is not None]
    if len(sizes) - len(static_sizes) > 1:
        raise UnknownError(UNBOUNDED_REASON)
    one = builder.constant(1, T.INT64)
    divisor = fold_scalars(builder, "Max", [fold_scalars(builder, "Mul", [one, *static_sizes]), one])
    rows = PaddedAxis.from_count(
        builder, builder.Div(flat_rows.count, divisor), builder.Div(flat_rows.capacity, divisor)
    )
    source_indices, stride = builder.constant(0, T.INT64), one
    for trailing_rank, output_size in enumerate(reversed(sizes)):
        steps = builder.Mul(rows.padded_indices if output_size is None else builder.Range(0, output_size, 1), stride)
        source_indices = builder.Add(source_indices, builder.unsqueeze(steps, range(1, trailing_rank + 1)))
        stride = builder.Mul(stride, rows.count if output_size is None else output_size)
    value = builder.Gather(ensure_nonempty(builder, flat.value, 0), flat_rows.to_padded_indices(source_indices))
    return PaddedTensor(value, {axis: rows for axis, size in enumerate(sizes) if size is None})


@register_handler("Reshape", "Flatten")
def _pad_reshape(state: PaddingState, node: ir.Node) -> list[PaddedTensor]:
    builder, x = state.builder, state[get_inputs(node, 1)[0]]
    if not x.padded_axes and state.count_dependent.isdisjoint(node.inputs[1:]):
        return pad_rowwise(state, node)
    output_dims, sizes = _resolve_output_shape(state, node, x)
    sizes = [
        builder.constant(dim, T.INT64) if isinstance(dim, int) else size
        for dim, size in zip(output_dims, sizes, strict=True)
    ]
    padded_axes = _match_direct_reshape(state, x, output_dims)
    if padded_axes is None or sum(size is None for axis, size in enumerate(sizes) if axis not in padded_axes) > 1:
        return [_reshape_by_gather(state, x, sizes)]
    if len(padded_axes) == 1 and list(padded_axes.values()) == [
        input_rows.untruncated for input_rows in x.padded_axes.values()
    ]:
        state.rowwise_nodes[node], x = ALL_ROWS, truncate_to_required_rows(state, node, x)
        padded_axes = dict(zip(padded_axes, x.padded_axes.values(), strict=True))
    if node.op_type == "Flatten":
        return [PaddedTensor(builder.copy_node(node, [x.value])[0], padded_axes)]
    inferred_dim = builder.constant(_INFERRED_DIM, T.INT64)
    padded_sizes = [
        padded_axes[axis].capacity if axis in padded_axes else size or inferred_dim for axis, size in enumerate(sizes)
    ]
    return [PaddedTensor(builder.reshape(x.value, stack_scalars(builder, padded_sizes)), padded_axes)]
