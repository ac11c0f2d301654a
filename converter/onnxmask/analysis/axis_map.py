"""For each operator, how input axes map to output axes. An unregistered operator is assumed to mix all axes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from onnxmask.analysis.data_propagation import get_slices
from onnxmask.analysis.dims import get_static_size
from onnxmask.analysis.matching import get_axes
from onnxmask.analysis.value_info import get_constant, get_rank, get_shape, get_value_info
from onnxmask.graph.nodes import (
    UnknownError,
    get_attribute,
    get_axis,
    get_inputs,
    get_operator,
    get_optional_input,
    get_present_inputs,
)
from onnxmask.graph.op_types import ELEMENTWISE_OPS, REDUCTION_OPS


class AxisMapping(NamedTuple):
    """The index of one axis in each input and each output of a node, or None where the tensor lacks that axis."""

    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]


@dataclass(frozen=True)
class AxisMap:
    """The kept and the reduced axes of a node.

    Along a kept axis, index i of the outputs depends only on index i of the inputs, after broadcasting.
    """

    kept: Sequence[AxisMapping] = ()
    reduced: Sequence[AxisMapping] = ()
    is_reshape: bool = False  # the first input's elements keep their order, and its axes are merged or split

    def find_by_input(self, index: int, axis: int) -> AxisMapping | None:
        """Return the kept mapping that contains `axis` of the input at `index`, or None."""
        return next((mapping for mapping in self.kept if mapping.inputs[index] == axis), None)

    def find_by_output(self, index: int, axis: int) -> AxisMapping | None:
        """Return the kept mapping that contains `axis` of the output at `index`, or None."""
        return next((mapping for mapping in self.kept if mapping.outputs[index] == axis), None)


type AxisMapFunction = Callable[[ir.Node, int], AxisMap]  # takes the node and the opset
AXIS_MAP_FUNCTIONS: dict[str, AxisMapFunction] = {}


def get_axis_map(node: ir.Node, opset: int) -> AxisMap:
    """Return the axis map of `node` at `opset`. It is empty if a required rank or constant is unknown."""
    try:
        return AXIS_MAP_FUNCTIONS.get(get_operator(node), map_no_axes)(node, opset)
    except UnknownError:
        return AxisMap()


def _register_axis_map(*op_types: str) -> Callable[[AxisMapFunction], AxisMapFunction]:
    def register_function(function: AxisMapFunction) -> AxisMapFunction:
        AXIS_MAP_FUNCTIONS.update(dict.fromkeys(op_types, function))
        return function

    return register_function


def get_axis_from_end(value: ir.Value | None, offset: int) -> int | None:
    """Return the index of axis -`offset` of `value`, or None if `value` is None or has too few axes."""
    return None if value is None or get_rank(value) < offset else get_rank(value) - offset


def _make_mapping(node: ir.Node, inputs: Sequence[int | None], output: int | None) -> AxisMapping:
    """Map the axes `inputs` of the leading inputs of `node` to the axis `output` of every output."""
    return AxisMapping((*inputs, *[None] * (len(node.inputs) - len(inputs))), (output,) * len(node.outputs))


def _get_first_input_rank(node: ir.Node) -> int:
    return get_rank(get_inputs(node, 1)[0])


def _keep_axes_except(node: ir.Node, mixed_axes: Iterable[int], input_count: int = 1) -> AxisMap:
    """Keep every axis except `mixed_axes`. The first `input_count` inputs and the outputs have the same rank."""
    rank = _get_first_input_rank(node)
    excluded = {axis % max(rank, 1) for axis in mixed_axes}
    return AxisMap([_make_mapping(node, [axis] * input_count, axis) for axis in range(rank) if axis not in excluded])


def map_no_axes(node: ir.Node, opset: int) -> AxisMap:
    """Return the empty axis map, for any `node` and `opset`: every output element may depend on every input element."""
    return AxisMap()


@_register_axis_map(
    *ELEMENTWISE_OPS, "PRelu", *(f"com.microsoft::{name}Gelu" for name in ("", "Bias", "Fast", "Quick"))
)
def map_elementwise(node: ir.Node, opset: int) -> AxisMap:
    """Keep every axis of the broadcast inputs of `node`, at any `opset`."""
    rank = max(map(get_rank, get_present_inputs(node)))
    return AxisMap(
        [
            _make_mapping(node, [get_axis_from_end(value, rank - axis) for value in node.inputs], axis)
            for axis in range(rank)
        ]
    )


@_register_axis_map("CastLike")
def _map_cast_like(node: ir.Node, opset: int) -> AxisMap:
    return _keep_axes_except(node, ())


@_register_axis_map("Dropout")
def _map_dropout(node: ir.Node, opset: int) -> AxisMap:
    training = get_optional_input(node, 2)
    return AxisMap() if training is not None and get_constant(training).any() else _keep_axes_except(node, ())


@_register_axis_map(
    "QuantizeLinear", "DequantizeLinear", "com.microsoft::QuantizeLinear", "com.microsoft::DequantizeLinear"
)
def _map_quantize(node: ir.Node, opset: int) -> AxisMap:
    scale = get_shape(get_inputs(node, 2)[1])
    if get_attribute(node, "block_size"):
        return AxisMap()
    return _keep_axes_except(node, () if scale in ((), (1,)) else [get_attribute(node, "axis", 1)])


@_register_axis_map("Transpose")
def _map_transpose(node: ir.Node, opset: int) -> AxisMap:
    perm = get_attribute(node, "perm", range(_get_first_input_rank(node))[::-1])
    return AxisMap([_make_mapping(node, [input_axis], output_axis) for output_axis, input_axis in enumerate(perm)])


@_register_axis_map("Reshape", "Flatten")
def _map_reshape(node: ir.Node, opset: int) -> AxisMap:
    return AxisMap(is_reshape=True)


@_register_axis_map("Squeeze", "Unsqueeze")
def _map_squeeze(node: ir.Node, opset: int) -> AxisMap:
    ranks, axes = (_get_first_input_rank(node), get_rank(node.outputs[0])), get_axes(node)
    if not axes:  # without `axes`, the removed axes depend on the runtime shape
        return AxisMap()
    kept_axes = [axis for axis in range(max(ranks)) if axis not in axes and axis - max(ranks) not in axes]
    if node.op_type == "Squeeze":
        return AxisMap(
            [_make_mapping(node, [input_axis], output_axis) for output_axis, input_axis in enumerate(kept_axes)]
        )
    return AxisMap([_make_mapping(node, [input_axis], output_axis) for input_axis, output_axis in enumerate(kept_axes)])


@_register_axis_map("Expand")
def map_expand(node: ir.Node, opset: int) -> AxisMap:
    """Keep every output axis of the Expand `node`, aligned with its first input from the end, at any `opset`."""
    x, rank = get_inputs(node, 1)[0], get_rank(node.outputs[0])
    return AxisMap([_make_mapping(node, [get_axis_from_end(x, rank - axis)], axis) for axis in range(rank)])


@_register_axis_map("ConstantOfShape")
def map_fill(node: ir.Node, opset: int) -> AxisMap:
    """Keep every output axis of the fill `node`, at any `opset`. No input has those axes."""
    return AxisMap([_make_mapping(node, [], axis) for axis in range(get_rank(node.outputs[0]))])


@_register_axis_map("Tile")
def _map_tile(node: ir.Node, opset: int) -> AxisMap:
    return _keep_axes_except(
        node, [axis for axis, repeat_count in enumerate(get_constant(get_inputs(node, 2)[1])) if repeat_count != 1]
    )


@_register_axis_map("Concat")
def _map_concat(node: ir.Node, opset: int) -> AxisMap:
    return _keep_axes_except(node, [get_attribute(node, "axis")] if len(node.inputs) > 1 else [], len(node.inputs))


@_register_axis_map("Split")
def _map_split(node: ir.Node, opset: int) -> AxisMap:
    return _keep_axes_except(node, [get_attribute(node, "axis", 0)])


@_register_axis_map("Slice")
def _map_slice(node: ir.Node, opset: int) -> AxisMap:
    def is_full_slice(bounds: slice | None) -> bool:
        return bounds is not None and (bounds.start, bounds.step) == (0, 1) and bounds.stop >= 2**62

    return _keep_axes_except(node, [axis for axis, bounds in get_slices(node).items() if not is_full_slice(bounds)])


@_register_axis_map("Trilu")
def _map_trilu(node: ir.Node, opset: int) -> AxisMap:
    return _keep_axes_except(node, [-2, -1])


@_register_axis_map("Softmax", "LogSoftmax", "Hardmax")
def _map_softmax(node: ir.Node, opset: int) -> AxisMap:
    if opset >= 13:
        return _keep_axes_except(node, [get_attribute(node, "axis", -1)])
    return _keep_axes_except(
        node, range(get_attribute(node, "axis", 1) % _get_first_input_rank(node), _get_first_input_rank(node))
    )


@_register_axis_map("TopK", "LpNormalization")
def _map_single_axis_op(node: ir.Node, opset: int) -> AxisMap:
    return _keep_axes_except(node, [get_attribute(node, "axis", -1)])


@_register_axis_map("CumSum")
def _map_cumsum(node: ir.Node, opset: int) -> AxisMap:
    return _keep_axes_except(node, get_constant(get_inputs(node, 2)[1]).flat)


@_register_axis_map("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def _map_normalization(node: ir.Node, opset: int) -> AxisMap:
    first_normalized_axis = get_attribute(node, "axis", -1) % _get_first_input_rank(node)
    return AxisMap(map_elementwise(node, opset).kept[:first_normalized_axis])


@_register_axis_map("com.microsoft::SkipLayerNormalization", "com.microsoft::SkipSimplifiedLayerNormalization")
def _map_skip_normalization(node: ir.Node, opset: int) -> AxisMap:
    return AxisMap(map_elementwise(node, opset).kept[:-1])


@_register_axis_map(*REDUCTION_OPS, "ArgMax", "ArgMin")
def _map_reduction(node: ir.Node, opset: int) -> AxisMap:
    rank = _get_first_input_rank(node)
    axes = get_axes(node) if node.op_type in REDUCTION_OPS else [get_attribute(node, "axis", 0)]
    if not axes:
        axes = [] if get_attribute(node, "noop_with_empty_axes") else list(range(rank))
    reduced = sorted({axis % max(rank, 1) for axis in axes})
    kept_axes = [axis for axis in range(rank) if axis not in reduced]
    output_axes = kept_axes if get_attribute(node, "keepdims", 1) else range(len(kept_axes))
    kept = [
        _make_mapping(node, [input_axis], output_axis)
        for input_axis, output_axis in zip(kept_axes, output_axes, strict=True)
    ]
    return AxisMap(kept, [_make_mapping(node, [axis], None) for axis in reduced])


@_register_axis_map("Gather", "com.microsoft::GatherBlockQuantized")
def _map_gather(node: ir.Node, opset: int) -> AxisMap:
    rank, indices_rank = map(get_rank, get_inputs(node, 2))
    gather_axis = get_attribute(node, "gather_axis" if node.domain else "axis", 0) % rank
    leading = [_make_mapping(node, [axis], axis) for axis in range(gather_axis)]
    trailing = [_make_mapping(node, [axis], axis + indices_rank - 1) for axis in range(gather_axis + 1, rank)]
    return AxisMap(
        [*leading, *(_make_mapping(node, [None, axis], gather_axis + axis) for axis in range(indices_rank)), *trailing]
    )


@_register_axis_map("GatherND")
def _map_gather_nd(node: ir.Node, opset: int) -> AxisMap:
    x, indices = get_inputs(node, 2)
    (*index_dims, depth), batch_rank = get_shape(indices), get_attribute(node, "batch_dims", 0)
    if not isinstance(depth, int):
        return AxisMap()
    leading = [
        _make_mapping(node, [axis if axis < batch_rank else None, axis], axis) for axis in range(len(index_dims))
    ]
    trailing = enumerate(range(batch_rank + depth, get_rank(x)), len(index_dims))
    return AxisMap(
        [*leading, *(_make_mapping(node, [input_axis], output_axis) for output_axis, input_axis in trailing)]
    )


@_register_axis_map("GatherElements")
def _map_gather_elements(node: ir.Node, opset: int) -> AxisMap:
    gather_axis = get_attribute(node, "axis", 0) % _get_first_input_rank(node)
    return AxisMap(
        [*_keep_axes_except(node, [gather_axis], 2).kept, _make_mapping(node, [None, gather_axis], gather_axis)]
    )


@_register_axis_map("MatMul", "MatMulInteger", "QLinearMatMul")
def _map_matmul(node: ir.Node, opset: int) -> AxisMap:
    """Map the axes of a matrix product. Quantization scales and zero points may be per column, but not per row."""
    inputs, right_index = get_present_inputs(node), 3 if node.op_type == "QLinearMatMul" else 1
    left, right = inputs[0], inputs[right_index]
    per_column_indices = {4, 5} if right_index == 3 else {3}
    for index, value in enumerate(node.inputs):
        is_non_scalar = value is not None and index not in (0, right_index) and get_static_size(get_shape(value)) != 1
        if value is not None and is_non_scalar and (index not in per_column_indices or get_rank(value) > 1):
            return AxisMap()

    def make_mapping(left_axis: int | None, right_axis: int | None, output: int | None) -> AxisMapping:
        return _make_mapping(node, [left_axis, *[None] * (right_index - 1), right_axis], output)

    batch_rank = max(get_rank(left), get_rank(right), 2) - 2
    kept = [
        make_mapping(
            get_axis_from_end(left, batch_rank + 2 - axis), get_axis_from_end(right, batch_rank + 2 - axis), axis
        )
        for axis in range(batch_rank)
    ]
    if get_rank(left) > 1:
        kept.append(make_mapping(get_axis_from_end(left, 2), None, len(kept)))
    if get_rank(right) > 1 and all(get_static_size(get_shape(value)) == 1 for value in inputs[right_index + 1 :]):
        kept.append(make_mapping(None, get_axis_from_end(right, 1), len(kept)))
    return AxisMap(kept, [make_mapping(get_axis_from_end(left, 1), max(get_rank(right) - 2, 0), None)])


@_register_axis_map("Einsum")
def _map_einsum(node: ir.Node, opset: int) -> AxisMap:
    input_labels, arrow, output_labels = get_attribute(node, "equation").replace(" ", "").partition("->")
    terms = input_labels.split(",")
    if not arrow or "." in input_labels or any(len(set(term)) < len(term) for term in terms):
        return AxisMap()

    def make_mapping(label: str) -> AxisMapping:
        *inputs, output = (labels.index(label) if label in labels else None for labels in (*terms, output_labels))
        return _make_mapping(node, inputs, output)

    return AxisMap(
        list(map(make_mapping, output_labels)),
        list(map(make_mapping, sorted(set("".join(terms)) - set(output_labels)))),
    )


@_register_axis_map("Gemm", "com.microsoft::FusedGemm")
def _map_gemm(node: ir.Node, opset: int) -> AxisMap:
    row, column, biases = get_attribute(node, "transA", 0), 1 - get_attribute(node, "transB", 0), node.inputs[2:]
    rows = _make_mapping(node, [row, None, *(get_axis_from_end(bias, 2) for bias in biases)], 0)
    columns = _make_mapping(node, [None, column, *(get_axis_from_end(bias, 1) for bias in biases)], 1)
    return AxisMap([rows, columns], [_make_mapping(node, [1 - row, 1 - column], None)])


@_register_axis_map("com.microsoft::MatMulNBits", "com.microsoft::MatMulBnb4")
def _map_quantized_matmul(node: ir.Node, opset: int) -> AxisMap:
    return _keep_axes_except(node, [-1])


@_register_axis_map("com.microsoft::QGemm")
def _map_quantized_gemm(node: ir.Node, opset: int) -> AxisMap:
    bias = get_optional_input(node, 6)
    return (
        AxisMap() if get_attribute(node, "transA") or (bias and get_rank(bias) > 1) else _keep_axes_except(node, [-1])
    )


@_register_axis_map("Conv")
def _map_conv(node: ir.Node, opset: int) -> AxisMap:
    """Keep the batch axis, and also the spatial axes of a pointwise convolution."""
    weight_shape = get_value_info(get_inputs(node, 2)[1]).shape
    kernel_dims_and_strides = {*(weight_shape[2:] if weight_shape else [None]), *get_attribute(node, "strides", ())}
    return (
        _keep_axes_except(node, [1])
        if kernel_dims_and_strides == {1} and not any(get_attribute(node, "pads", ()))
        else _map_batch_axis(node, opset)
    )


@_register_axis_map(
    "ConvTranspose", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "BatchNormalization"
)
def _map_batch_axis(node: ir.Node, opset: int) -> AxisMap:
    return AxisMap() if get_attribute(node, "training_mode") else AxisMap([_make_mapping(node, [0], 0)])


@_register_axis_map("RotaryEmbedding")
def _map_rotary_embedding(node: ir.Node, opset: int) -> AxisMap:
    def make_mapping(input_axis: int, table_axis: int) -> AxisMapping:
        has_position_ids = get_optional_input(node, 3) is not None
        return _make_mapping(
            node,
            [input_axis, None, None, table_axis] if has_position_ids else [input_axis, table_axis, table_axis],
            input_axis,
        )

    return AxisMap([make_mapping(0, 0), make_mapping(_get_first_input_rank(node) - 2, 1)])


@_register_axis_map("OneHot")
def _map_one_hot(node: ir.Node, opset: int) -> AxisMap:
    rank = _get_first_input_rank(node)
    new_axis = get_axis(node, rank + 1, -1)
    return AxisMap([_make_mapping(node, [axis], axis + (axis >= new_axis)) for axis in range(rank)])


@_register_axis_map("Pad")
def _map_pad(node: ir.Node, opset: int) -> AxisMap:
    rank, axes_input = _get_first_input_rank(node), get_optional_input(node, 3)
    pads = get_attribute(node, "pads") or get_constant(get_inputs(node, 2)[1]).tolist()
    axes = range(rank) if axes_input is None else get_constant(axes_input).tolist()
    padded = {axis % rank for index, axis in enumerate(axes) if pads[index] or pads[index + len(axes)]}
    return AxisMap([_make_mapping(node, [axis], axis) for axis in range(rank) if axis not in padded])


@_register_axis_map("RoiAlign")
def _map_roi_align(node: ir.Node, opset: int) -> AxisMap:
    return AxisMap([AxisMapping((None, 0, 0), (0,)), AxisMapping((1, None, None), (1,))])
