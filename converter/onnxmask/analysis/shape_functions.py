"""Shape functions for the operators where ONNX's own inference loses symbols or infers nothing."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnxmask.analysis import dims
from onnxmask.analysis.data_propagation import get_slices, get_true_count
from onnxmask.analysis.dims import Dim, Shape, Symbol, broadcast_shapes
from onnxmask.analysis.value_info import (
    SymbolicValue,
    ValueInfo,
    get_shape,
    get_value_info,
    make_array_info,
    make_tensor_info,
)
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import (
    UnknownError,
    get_attribute,
    get_inputs,
    get_optional_input,
    get_present_inputs,
    get_subgraphs,
)
from onnxmask.graph.op_types import ELEMENTWISE_OPS, PREDICATE_OPS

type ShapeFunction = Callable[[ir.Node], ValueInfo | Sequence[ValueInfo]]
SHAPE_FUNCTIONS: dict[str, ShapeFunction] = {}


def _register_shape_function(*op_types: str) -> Callable[[ShapeFunction], ShapeFunction]:
    def register_function(function: ShapeFunction) -> ShapeFunction:
        SHAPE_FUNCTIONS.update(dict.fromkeys(op_types, function))
        return function

    return register_function


def make_info_like(value: ir.Value, shape: Sequence[Dim] | None) -> ValueInfo:
    """Create value info with the element type of `value` and the given `shape`."""
    return ValueInfo(get_value_info(value).dtype, None if shape is None else tuple(shape))


def broadcast_input_shapes(node: ir.Node) -> Shape | None:
    """Return the broadcast of the input shapes of `node`, or None if any is unknown."""
    return broadcast_shapes(*(get_value_info(value).shape for value in get_present_inputs(node)))


def _read_dims(vector: ir.Value) -> SymbolicValue:
    """Return the elements of the shape tensor `vector`, with None for those that are unknown."""
    length = dims.get_static_size(get_shape(vector))
    if length is None or length > 64:
        raise UnknownError
    return get_value_info(vector).symbolic_value or (None,) * length


def read_shape_tensor(vector: ir.Value) -> Shape | None:
    """Return the shape that the tensor `vector` holds, or None if its length is unknown or above 64.

    Each unknown or negative element becomes a new symbol.
    """
    try:
        return tuple(
            Symbol() if dim is None or (isinstance(dim, int) and dim < 0) else dim for dim in _read_dims(vector)
        )
    except UnknownError:
        return None


@_register_shape_function("Constant")
def _infer_constant(node: ir.Node) -> ValueInfo:
    ((name, attribute),) = node.attributes.items()
    if name == "value":
        return make_tensor_info(attribute.value)
    dtype = {"value_int": T.INT64, "value_float": T.FLOAT, "value_string": T.STRING}[name.removesuffix("s")]
    return make_array_info(np.array(attribute.value, dtype.numpy()), dtype)


def infer_broadcast(node: ir.Node) -> ValueInfo:
    """Infer an output with the type of the first input of `node` and the broadcast shape of all its inputs."""
    return make_info_like(get_present_inputs(node)[0], broadcast_input_shapes(node))


@_register_shape_function(*ELEMENTWISE_OPS - {"Where"})
def _infer_elementwise(node: ir.Node) -> ValueInfo:
    if node.op_type == "Identity":
        return get_value_info(get_present_inputs(node)[0])
    if node.op_type == "Cast":
        return ValueInfo(T(get_attribute(node, "to")), broadcast_input_shapes(node))
    return ValueInfo(T.BOOL, broadcast_input_shapes(node)) if node.op_type in PREDICATE_OPS else infer_broadcast(node)


@_register_shape_function("Shape")
def _infer_shape(node: ir.Node) -> ValueInfo:
    shape = get_value_info(get_present_inputs(node)[0]).shape
    return ValueInfo(
        T.INT64,
        (Symbol() if shape is None else len(shape[get_attribute(node, "start", 0) : get_attribute(node, "end")]),),
    )


def _resolve_zero_dim(dim: Dim | None, axis: int, input_shape: Shape | None) -> Dim | None:
    """Apply Reshape's rule that a target `dim` of 0 copies `input_shape[axis]`.

    A symbol is unchanged if it can be 0 only when the input is empty.
    """
    if dim is None or (isinstance(dim, int) and dim != 0):
        return dim
    if input_shape is None:
        return None
    if isinstance(dim, int):
        return input_shape[axis]
    return (
        dim
        if axis >= len(input_shape) or dims.zero_implies_empty(dim, input_shape)
        else dims.replace_zero_dim(dim, input_shape[axis])
    )


@_register_shape_function("Reshape")
def _infer_reshape(node: ir.Node) -> ValueInfo:
    x, target = get_inputs(node, 2)
    input_shape, target_dims = get_value_info(x).shape, list(_read_dims(target))
    if not get_attribute(node, "allowzero"):
        target_dims = [_resolve_zero_dim(dim, axis, input_shape) for axis, dim in enumerate(target_dims)]
    shape = [Symbol() if dim is None else dim for dim in target_dims]
    if -1 in shape:
        shape[shape.index(-1)] = (
            Symbol() if input_shape is None else dims.divide_dims(input_shape, [d for d in shape if d != -1])
        )
    return make_info_like(x, shape)


@_register_shape_function("Flatten")
def _infer_flatten(node: ir.Node) -> ValueInfo:
    (x,), axis = get_inputs(node, 1), get_attribute(node, "axis", 1)
    return make_info_like(x, [dims.multiply_dims(get_shape(x)[:axis]), dims.multiply_dims(get_shape(x)[axis:])])


@_register_shape_function("ConstantOfShape")
def _infer_constant_of_shape(node: ir.Node) -> ValueInfo:
    return ValueInfo(
        get_attribute(node, "value").dtype if "value" in node.attributes else T.FLOAT,
        read_shape_tensor(get_present_inputs(node)[0]),
    )


@_register_shape_function("Range")
def _infer_range(node: ir.Node) -> ValueInfo:
    start, limit, step = ((get_value_info(value).symbolic_value or [None])[0] for value in get_inputs(node, 3))
    if isinstance(start, int) and isinstance(limit, int) and isinstance(step, int):
        return make_info_like(get_present_inputs(node)[0], [len(range(start, limit, step))])
    return make_info_like(
        get_present_inputs(node)[0], [limit if (start, step) == (0, 1) and isinstance(limit, Symbol) else Symbol()]
    )


@_register_shape_function("Concat")
def _infer_concat(node: ir.Node) -> ValueInfo:
    columns = list(zip(*map(get_shape, get_present_inputs(node)), strict=True))
    shape = [next((dim for dim in column if isinstance(dim, int)), column[0]) for column in columns]
    shape[get_attribute(node, "axis")] = dims.add_dims(columns[get_attribute(node, "axis")])
    return make_info_like(get_present_inputs(node)[0], shape)


@_register_shape_function("Tile")
def _infer_tile(node: ir.Node) -> ValueInfo:
    x, repeats = get_inputs(node, 2)
    return make_info_like(
        x, list(map(dims.multiply_dims, zip(get_shape(x), read_shape_tensor(repeats) or (), strict=True)))
    )


def _get_symbolic_end(node: ir.Node, slice_index: int) -> Symbol | None:
    """Return the end at `slice_index` of the Slice `node` if it is a symbol, the start is 0 and the step is 1."""

    def get_argument(index: int) -> Dim | None:
        vector = get_optional_input(node, index)
        if vector is None:
            return 1  # the default step
        elements = get_value_info(vector).symbolic_value
        return elements[slice_index] if elements else None

    end = get_argument(2)
    return end if (get_argument(1), get_argument(4)) == (0, 1) and isinstance(end, Symbol) else None


@_register_shape_function("Slice")
def _infer_slice(node: ir.Node) -> ValueInfo:
    shape = list(get_shape(get_present_inputs(node)[0]))
    for slice_index, (axis, bounds) in enumerate(get_slices(node).items()):
        size = shape[axis]
        end = _get_symbolic_end(node, slice_index) if bounds is None else None
        if end is not None and isinstance(size, int):
            shape[axis] = dims.clamp_dim(end, size)
        elif end is not None:
            shape[axis] = size if end == size else Symbol()
        elif bounds is not None and isinstance(size, int) and bounds.step > 0:
            shape[axis] = len(range(size)[bounds])
        elif bounds is None or (bounds.start, bounds.step) != (0, 1) or bounds.stop < 2**62:
            shape[axis] = Symbol()
    return make_info_like(get_present_inputs(node)[0], shape)


@_register_shape_function("MatMul")
def _infer_matmul(node: ir.Node) -> ValueInfo:
    left, right = map(get_shape, get_inputs(node, 2))
    batch = broadcast_shapes(left[:-2], right[:-2]) or ()
    return make_info_like(get_present_inputs(node)[0], batch + left[-2:-1] + (right[-1:] if len(right) > 1 else ()))


@_register_shape_function("Compress")
def _infer_compress(node: ir.Node) -> ValueInfo:
    x, condition = get_inputs(node, 2)
    axis = get_attribute(node, "axis")
    shape = [dims.multiply_dims(get_shape(x))] if axis is None else list(get_shape(x))
    shape[axis or 0] = get_true_count(condition) if (shape[axis or 0],) == get_value_info(condition).shape else Symbol()
    return make_info_like(x, shape)


@_register_shape_function("SequenceConstruct", "SplitToSequence", "SequenceInsert", "SequenceErase", "SequenceEmpty")
def _infer_sequence(node: ir.Node) -> ValueInfo:
    first = (
        get_value_info(get_present_inputs(node)[0])
        if node.inputs
        else ValueInfo(T(get_attribute(node, "dtype", T.FLOAT)))
    )
    return ValueInfo(sequence_dtype=first.sequence_dtype or first.dtype)


@_register_shape_function("SequenceAt", "ConcatFromSequence", "SequenceLength")
def _infer_sequence_read(node: ir.Node) -> ValueInfo:
    return (
        ValueInfo(T.INT64, ())
        if node.op_type == "SequenceLength"
        else ValueInfo(get_value_info(get_present_inputs(node)[0]).sequence_dtype)
    )


@_register_shape_function("If")
def _infer_if(node: ir.Node) -> list[ValueInfo]:
    def merge_infos(a: ValueInfo, b: ValueInfo) -> ValueInfo:
        if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
            return ValueInfo(a.dtype or b.dtype, sequence_dtype=a.sequence_dtype or b.sequence_dtype)
        return ValueInfo(
            a.dtype or b.dtype, tuple(x if x == y else Symbol() for x, y in zip(a.shape, b.shape, strict=True))
        )

    first, second = get_subgraphs(node)
    return [
        merge_infos(get_value_info(a), get_value_info(b)) for a, b in zip(first.outputs, second.outputs, strict=True)
    ]


@_register_shape_function("Loop")
def _infer_loop(node: ir.Node) -> list[ValueInfo]:
    def infer_output(body_output: ValueInfo, initial_value: ir.Value | None) -> ValueInfo:
        if body_output.shape is None or (
            initial_value is not None and get_value_info(initial_value).rank != body_output.rank
        ):
            return ValueInfo(body_output.dtype, sequence_dtype=body_output.sequence_dtype)
        return ValueInfo(
            body_output.dtype, tuple(Symbol() for _ in range(len(body_output.shape) + (initial_value is None)))
        )

    initial_values = [*node.inputs[2:], *[None] * len(node.outputs)]
    return [
        infer_output(get_value_info(body_output), initial_value)
        for body_output, initial_value in zip(get_attribute(node, "body").outputs[1:], initial_values, strict=False)
    ]


@_register_shape_function("Scan")
def _infer_scan(node: ir.Node) -> list[ValueInfo]:
    return [make_info_like(value, None) for value in get_attribute(node, "body").outputs]
