"""Detection of masks and shapes in which tracing froze a size that the model declares dynamic."""

import itertools
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxmask.analysis import dims
from onnxmask.analysis.dims import Dim, Symbol
from onnxmask.analysis.mask_values import CERTAIN_MASK_MAGNITUDE
from onnxmask.analysis.matching import get_producer
from onnxmask.analysis.shape_inference import OWNER_KEY
from onnxmask.analysis.value_info import MAX_CONSTANT_SIZE, get_shape, get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import get_attribute, get_inputs, get_operator, get_optional_input, get_present_inputs
from onnxmask.graph.op_types import COMPARISON_OPS, ELEMENTWISE_OPS, RESHAPE_OPS
from onnxmask.rewriter.builder import TargetConfig
from onnxmask_ops.operators import MASKED_FILL

_MASK_APPLYING_OPS = frozenset(
    ["Where", "Mul", "Add", "And", "Or", "aten::masked_fill", "aten::where", MASKED_FILL.op_type]
)
_MASK_PRESERVING_OPS = (ELEMENTWISE_OPS - COMPARISON_OPS) | RESHAPE_OPS | {"Expand", "Transpose", "Slice"}
_AXIS_RESIZING_OPS = frozenset(["Conv", "ConvTranspose", "MaxPool", "AveragePool", "Pad"])
_MAX_MASK_SEARCH_VISITS = 16
_MAX_DIM_SEARCH_STEPS = 2000
_MAX_STORED_MASK_SIZE = 1 << 22  # elements


def _get_input_dim_name(dim: Dim) -> str | None:
    """Return the name of the graph input dim that `dim` is, or that it is a broadcast or a sum of."""
    if not isinstance(dim, Symbol):
        return None
    names = (symbol.name for symbol in (dim, *dim.broadcast_of, *dim.terms) if isinstance(symbol, Symbol))
    return min(filter(None, names), default=None)


def _trace_to_input_dim(value: ir.Value, dim: Dim) -> str | None:
    """Return the name of the graph input dim that `dim` of `value` derives from, through convolutions and pooling."""
    for _ in range(_MAX_DIM_SEARCH_STEPS):
        node = value.producer()
        if isinstance(dim, int) or node is None or _get_input_dim_name(dim):
            break
        inputs, shape = get_present_inputs(node), get_value_info(value).shape or ()
        if source := next((operand for operand in inputs if dim in (get_value_info(operand).shape or ())), None):
            value = source
        elif node.op_type in _AXIS_RESIZING_OPS and len(input_shape := get_value_info(inputs[0]).shape or ()) == len(
            shape
        ):
            value, dim = inputs[0], input_shape[shape.index(dim)]
        else:
            break
    return _get_input_dim_name(dim)


def _get_stored_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    node = value.producer()
    tensor = get_attribute(node, "value") if node is not None and node.op_type == "Constant" else value.const_value
    return None if value.is_graph_input() else tensor


def _is_stored_mask(tensor: ir.TensorProtocol) -> bool:
    """Return whether `tensor` looks like a padding or causal mask, which changes at most once along a row.

    A constant selection of features does not have that pattern.
    """
    if (
        tensor.size > (MAX_CONSTANT_SIZE if isinstance(tensor, ir.ExternalTensor) else _MAX_STORED_MASK_SIZE)
        or not tensor.shape.dims
    ):
        return False
    if tensor.dtype != T.BOOL and not tensor.dtype.is_floating_point():
        return False
    array = tensor.numpy()
    is_masked = array if tensor.dtype == T.BOOL else array <= -CERTAIN_MASK_MAGNITUDE
    if tensor.dtype != T.BOOL and (not is_masked.any() or array[~is_masked].any()):
        return False
    return bool((np.diff(is_masked).sum(-1) <= 1).all())


def _derives_from_mask(start: ir.Value, length: int) -> bool:
    """Return whether the axis of size `length` in `start` comes from a mask."""
    pending = [start]
    for _ in range(_MAX_MASK_SEARCH_VISITS):
        if not pending:
            break
        value = pending.pop()
        node = value.producer()
        if (tensor := _get_stored_tensor(value)) is not None:
            if _is_stored_mask(tensor):
                return True
        elif node is not None and node.op_type in _MASK_PRESERVING_OPS and not _is_scalar_expand(node):
            pending += [
                operand for operand in get_present_inputs(node) if length in (get_value_info(operand).shape or ())
            ]
        elif _is_mask_source(value):
            return True
    return False


def _is_mask_source(value: ir.Value) -> bool:
    node = value.producer()
    if get_value_info(value).dtype == T.BOOL:
        return True
    return "mask" in str(value.name).lower() if node is None else node.op_type == "Trilu"


def _is_scalar_expand(node: ir.Node) -> bool:
    return node.op_type == "Expand" and get_value_info(get_present_inputs(node)[0]).shape in ((), (1,))


def _iter_aligned_dims(node: ir.Node) -> Iterator[dict[ir.Value, Dim]]:
    """Yield, for each axis along which `node` may apply a mask, the dim of each operand on that axis."""
    if get_operator(node) in _MASK_APPLYING_OPS:
        shapes = {value: (get_value_info(value).shape or ())[::-1] for value in get_present_inputs(node)}
    elif get_operator(node) in ("GatherND", "ScatterND") and (
        transpose := get_producer(get_optional_input(node, 1), "Transpose")
    ):
        nonzero = get_producer(get_optional_input(transpose, 0), "NonZero")
        data_and_mask = [*get_present_inputs(node)[:1], *get_present_inputs(nonzero)] if nonzero else []
        shapes = {value: get_value_info(value).shape or () for value in data_and_mask}
    else:
        return
    for axis in range(max(map(len, shapes.values()), default=0)):
        yield {value: shape[axis] for value, shape in shapes.items() if axis < len(shape)}


def describe_frozen_mask(node: ir.Node) -> str | None:
    """Describe the fault if `node` applies a mask of static length along a dynamic axis."""
    for sizes in _iter_aligned_dims(node):
        static_sizes = {value: size for value, size in sizes.items() if isinstance(size, int) and size > 1}
        if not static_sizes or all(isinstance(size, int) for size in sizes.values()):
            continue
        length = next((size for value, size in static_sizes.items() if _derives_from_mask(value, size)), None)
        if length and (name := next(filter(None, itertools.starmap(_trace_to_input_dim, sizes.items())), None)):
            return f"its mask has the fixed length {length} on the dynamic axis {name!r}, and suits no other length"
    return None


def describe_frozen_reshape(node: ir.Node, config: TargetConfig) -> str | None:
    """Describe the hazard if `node` is a Reshape with no -1 that forces dynamic axes to one size. `config` is unused.

    Nodes in subgraphs are skipped, since a subgraph may run only at that size.
    """
    if get_operator(node) != "Reshape" or node.graph is None or OWNER_KEY in node.graph.meta:
        return None
    x, shape = get_inputs(node, 2)
    shape_elements, input_shape = get_value_info(shape).symbolic_value or (None,), get_shape(x)
    target = [
        input_shape[axis] if dim == 0 and axis < len(input_shape) else dim
        for axis, dim in enumerate(shape_elements)
        if dim is not None and dim != -1
    ]
    if len(target) < len(shape_elements):
        return None
    (input_factor, input_symbols), (target_factor, target_symbols) = map(dims.factorize_dims, (input_shape, target))
    frozen_symbols = list((input_symbols - target_symbols).elements())
    if target_symbols - input_symbols or not (input_factor and target_factor) or target_factor % input_factor:
        return None
    names = [_trace_to_input_dim(x, symbol) for symbol in frozen_symbols]
    if not names or None in names:
        return None
    axes = f"axis {names[0]!r}" if len(names) == 1 else f"axes {' * '.join(map(repr, names))}"
    is_direct = all(symbol.name for symbol in frozen_symbols)
    subject = f"the dynamic {axes}" if is_direct else f"a size that depends on the dynamic {axes}"
    return f"its shape fixes {subject} at {target_factor // input_factor}, so it fails at any other size"
