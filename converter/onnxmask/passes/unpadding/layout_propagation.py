"""Infers the layouts of a node's outputs from the layouts of its inputs and its axis map."""

from collections.abc import Mapping

import onnx_ir as ir

from onnxmask.analysis import dims
from onnxmask.analysis.attention import PRODUCT_OPS
from onnxmask.analysis.axis_map import AXIS_MAP_FUNCTIONS, AxisMap, AxisMapping
from onnxmask.analysis.dims import Dim, Symbol
from onnxmask.analysis.value_info import get_rank, get_shape, get_value_info
from onnxmask.graph.nodes import get_attribute, get_axis, get_inputs, get_operator, get_present_inputs, is_used
from onnxmask.graph.op_types import RESHAPE_OPS
from onnxmask.passes.unpadding.token_layout import (
    DimResolver,
    Factor,
    Factors,
    Layout,
    Role,
    flatten_layout,
    get_axis_size,
    has_role,
    make_feature_axis,
)
from onnxmask.rules.patterns.lifting import can_fail

type Layouts = Mapping[ir.Value, Layout]

VIEW_OPS = RESHAPE_OPS | {"Transpose"}
# A zero in the first input of these operators is a zero in the output.
_ZERO_PRESERVING_OPS = VIEW_OPS | {"Cast", "CastLike", "Dropout", "Expand", "QuantizeLinear", "DequantizeLinear"}


class TokenMixingError(Exception):
    """The node combines different tokens. The message says how."""

    verdict = "reads padded tokens"


class UnprovenLayoutError(TokenMixingError):
    """The node cannot be shown to keep tokens apart. The message says what is unknown or unsupported."""

    verdict = "cannot be analyzed"


def _preserves_zero(node: ir.Node, index: int) -> bool:
    """Return whether a zero in input `index` of `node` gives a zero in its output."""
    if node.op_type == "Where":
        other_branch = get_value_info(get_inputs(node, 3)[3 - index]).array if index else None
        return other_branch is not None and not other_branch.any()
    return node.op_type == "Mul" or (index == 0 and node.op_type in {*_ZERO_PRESERVING_OPS, "DynamicQuantizeLinear"})


def _resolve_shape_vector(vector: ir.Value, sizes: DimResolver) -> list[Dim | None]:
    length = dims.get_static_size(get_shape(vector))
    if length is None:
        raise UnprovenLayoutError(f"the length of its target shape {vector.name!r} is unknown")
    return [sizes.resolve(dim) for dim in get_value_info(vector).symbolic_value or [None] * length]


def _propagate_reshape(node: ir.Node, layout: Layout, sizes: DimResolver) -> Layout:
    if node.op_type == "Flatten":
        split = get_attribute(node, "axis", 1)
        return tuple(flatten_layout(layout[:split])), tuple(flatten_layout(layout[split:]))
    target_shape = [None if size == -1 else size for size in _resolve_shape_vector(get_inputs(node, 2)[1], sizes)]
    if not get_attribute(node, "allowzero"):
        target_shape = [get_axis_size(layout[axis]) if size == 0 else size for axis, size in enumerate(target_shape)]
    result = sizes.reshape_layout(layout, target_shape)
    if result is None:
        raise UnprovenLayoutError(
            "its target shape splits the batch or token axis, or has dims that are not traced to them"
        )
    return result


def _get_roles(axis: Factors) -> list[tuple[bool, bool]]:
    return [(factor.role == Role.BATCH, factor.is_token) for factor in axis]


def _propagate_token_axis(node: ir.Node, axis: AxisMapping, layouts: Layouts) -> Factors | None:
    """Return the factors of the kept `axis`, if it holds the batch or the tokens."""
    candidates = []
    for index, (value, axis_index) in enumerate(zip(node.inputs, axis.inputs, strict=True)):
        if value and value in layouts and axis_index is not None and has_role(factors := layouts[value][axis_index]):
            if not _preserves_zero(node, index):
                factors = tuple(Factor(factor.size, Role.TOKEN) if factor.is_token else factor for factor in factors)
            candidates.append(factors)
    if any(_get_roles(factors) != _get_roles(candidates[0]) for factors in candidates):
        raise TokenMixingError("it aligns the token axis of one input with the batch axis of another")
    return max(candidates, key=lambda factors: any(factor.role == Role.WEIGHT for factor in factors), default=None)


def _resolve_feature_axis(
    node: ir.Node, output: ir.Value, axis_index: int, axis: AxisMapping | None, layouts: Layouts, sizes: DimResolver
) -> Dim:
    """Return the size of an output axis that holds neither the batch nor the tokens."""
    resolved = sizes.resolve(get_shape(output)[axis_index])
    if resolved is not None:
        return resolved
    pairs = zip(node.inputs, axis.inputs, strict=True) if axis else ()
    sources = [(value, input_axis) for value, input_axis in pairs if value is not None and input_axis is not None]
    for value, input_axis in sources:
        if value in layouts and layouts[value][input_axis] and get_operator(node) != "GatherElements":
            return get_axis_size(layouts[value][input_axis])
    for value, input_axis in sources:
        if value not in layouts and get_shape(value)[input_axis] != 1:
            return sizes.register_axis(value, input_axis)
    raise UnprovenLayoutError(f"the size of axis {axis_index} of {output.name!r} is unknown")


def _find_weighted_sum_axes(node: ir.Node, axis_map: AxisMap, layouts: Layouts) -> tuple[int | None, ...]:
    """Return each input's index of a token axis that `node` sums under attention weights, which cancel dead tokens."""
    if node.op_type in (*PRODUCT_OPS, "ReduceSum"):
        for axis in axis_map.reduced:
            pairs = zip(node.inputs, axis.inputs, strict=True)
            summed = [
                layouts[value][axis_index]
                for value, axis_index in pairs
                if value and value in layouts and axis_index is not None
            ]
            roles = [[factor.role for factor in factors] for factors in summed]
            if [Role.WEIGHT] in roles and all(axis_roles in ([Role.WEIGHT], [Role.TOKEN]) for axis_roles in roles):
                return axis.inputs
    return (None,) * len(node.inputs)


def _explain_dropped_axis(
    node: ir.Node, axis_map: AxisMap, index: int, axis_index: int, factors: Factors
) -> TokenMixingError:
    """Return the error for `node`, which does not keep the axis `axis_index`, with `factors`, of its input `index`."""
    if get_operator(node) not in AXIS_MAP_FUNCTIONS:
        return UnprovenLayoutError("onnxmask has no axis map for that operator")
    if unknown := next((value for value in get_present_inputs(node) if get_value_info(value).shape is None), None):
        return UnprovenLayoutError(f"the rank of its input {unknown.name!r} is unknown")
    if not (axis_map.kept or axis_map.reduced):
        return UnprovenLayoutError("its axes are not constant, or its attributes have no axis map")
    has_tokens = any(factor.is_token for factor in factors)
    axis_name = f"the {'token' if has_tokens else 'batch'} axis"
    if has_tokens and any(axis.inputs[index] == axis_index for axis in axis_map.reduced):
        return TokenMixingError(f"it reduces {axis_name} without the mask. Multiply by the mask before that node")
    return TokenMixingError(f"it moves or combines elements along {axis_name}")


def _check_token_axes_kept(node: ir.Node, axis_map: AxisMap, layouts: Layouts, sizes: DimResolver) -> None:
    """Raise TokenMixingError unless `node` keeps every batch and token axis, or sums it under attention weights."""
    summed_axes = _find_weighted_sum_axes(node, axis_map, layouts)
    for index, value in enumerate(node.inputs):
        for axis_index, factors in enumerate(layouts.get(value, ()) if value else ()):
            if (
                has_role(factors)
                and axis_index != summed_axes[index]
                and axis_map.find_by_input(index, axis_index) is None
            ):
                raise _explain_dropped_axis(node, axis_map, index, axis_index, factors)
    if node.op_type == "GatherElements" and node.inputs[0] in layouts:  # short indices would drop tokens
        x, indices = get_inputs(node, 2)
        for factors, size in zip(layouts[x], get_shape(indices), strict=True):
            candidate_sizes = size.broadcast_of if isinstance(size, Symbol) and size.broadcast_of else {size}
            if has_role(factors) and get_axis_size(factors) not in map(sizes.resolve, candidate_sizes):
                raise UnprovenLayoutError(f"its indices {indices.name!r} may not cover every token")


def _propagate_cache_concat(node: ir.Node, layouts: Layouts, sizes: DimResolver) -> Layout | None:
    """Return the output layout, if `node` is Concat(cache, tokens)."""
    inputs = get_present_inputs(node)
    if get_operator(node) != "Concat" or len(inputs) != 2 or inputs[0] in layouts:
        return None
    axis, layout = get_axis(node, get_rank(inputs[1])), layouts[inputs[1]]
    if [factor.role for factor in layout[axis]] != [Role.TOKEN]:
        return None
    return prepend_cache(layout, inputs[0], get_shape(node.outputs[0])[axis], axis, sizes)


def prepend_cache(layout: Layout, cache: ir.Value, total_length: Dim, axis: int, sizes: DimResolver) -> Layout:
    """Return `layout` with `cache` prepended on `axis`. Its new size, `total_length`, is registered in `sizes`."""
    sequence_length = get_axis_size(layout[axis])
    size = sizes.register_dim(
        total_length,
        lambda builder: builder.Add(builder.gather_dim(cache, axis), sizes.build_scalar(builder, sequence_length)),
    )
    return (*layout[:axis], (Factor(size, Role.TOKEN),), *layout[axis + 1 :])


def propagate_layouts(node: ir.Node, axis_map: AxisMap, layouts: Layouts, sizes: DimResolver) -> dict[ir.Value, Layout]:
    """Return the layout of each used output of a node.

    Args:
        node: A node with at least one input in `layouts`.
        axis_map: How the axes of its inputs map to those of its outputs.
        layouts: The layouts that are known so far.
        sizes: Resolves and registers the dims of the outputs.

    Raises:
        TokenMixingError: The output at a live token may depend on a dead one.
    """
    if axis_map.is_reshape and node.inputs[0] in layouts:
        return {node.outputs[0]: _propagate_reshape(node, layouts[get_present_inputs(node)[0]], sizes)}
    if (cached := _propagate_cache_concat(node, layouts, sizes)) is not None:
        return {node.outputs[0]: cached}
    if can_fail(node):
        raise UnprovenLayoutError("it may fail on the zeros that replace padded tokens")
    _check_token_axes_kept(node, axis_map, layouts, sizes)
    results = {}
    for index, output in enumerate(node.outputs):
        if is_used(output) and any(axis.outputs[index] is not None for axis in axis_map.kept):
            layout = []
            for axis_index in range(get_rank(output)):
                axis = axis_map.find_by_output(index, axis_index)
                factors = axis and _propagate_token_axis(node, axis, layouts)
                layout.append(
                    factors or make_feature_axis(_resolve_feature_axis(node, output, axis_index, axis, layouts, sizes))
                )
            if sum(factor.role == Role.BATCH for factor in flatten_layout(tuple(layout))) > 1:
                raise TokenMixingError("it pairs each sequence of the batch with every other")
            results[output] = tuple(layout)
    return results
