"""Authoring: mask and fill operators on onnx-ir values, and `model`, which builds a model from them."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from onnxmask import pipeline
from onnxmask.analysis.shape_inference import infer_node
from onnxmask.analysis.value_info import (
    ValueInfo,
    get_dtype,
    get_rank,
    get_value_info,
    has_value_info,
    make_input_info,
    make_tensor_info,
    set_value_info,
)
from onnxmask.errors import ModelError
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import UnknownError, get_present_inputs, get_subgraphs, iter_all_inputs
from onnxmask.operators.common import promotion
from onnxmask.operators.fill import build_checked_fill
from onnxmask.operators.masked_fill import build_checked_masked_fill, cast_fill_value
from onnxmask.operators.nonzero import build_checked_nonzero, build_padded_nonzero
from onnxmask.operators.unique import build_checked_unique, build_unique
from onnxmask.operators.where import build_checked_where
from onnxmask.options import MAX_PAD_SIZE, Options
from onnxmask.passes.functions import declare_value_info
from onnxmask.rewriter.builder import Builder, TargetConfig
from onnxmask_ops.operators import DOMAIN, VERSION

__all__ = ["fill", "full_like", "masked_fill", "model", "nonzero", "unique", "where"]

OPSET = 18
_IR_VERSION = 10
# Padded operators are decomposed immediately, so they must suit the most restrictive provider.
_CONFIG = TargetConfig(OPSET, provider="cuda")


def _collect_ancestors(
    values: Sequence[ir.Value], is_root: Callable[[ir.Value], bool]
) -> tuple[list[ir.Node], list[ir.Value]]:
    """Return the nodes that compute `values`, in topological order, and the root values that they start from."""
    nodes: dict[ir.Node, None] = {}
    roots: dict[ir.Value, None] = {}
    pending: list[ir.Value | ir.Node] = [*reversed(values)]
    visited: set[ir.Node] = set()
    while pending:
        item = pending.pop()
        if isinstance(item, ir.Node):
            nodes[item] = None
        elif is_root(item) or (producer := item.producer()) is None:
            roots[item] = None
        elif producer not in visited:
            visited.add(producer)
            captured = (
                [value for value in iter_all_inputs(producer) if value.graph is None] if get_subgraphs(producer) else []
            )
            pending += [producer, *captured, *get_present_inputs(producer)[::-1]]
    return list(nodes), list(roots)


def _infer_tensor(value: Any, argument_name: str) -> ir.Value:
    """Check that `value` is a tensor with an element type, infer its value info, and return it."""
    if not isinstance(value, ir.Value):
        raise TypeError(f"{argument_name} must be a tensor (an onnx_ir.Value), not {type(value).__name__}")
    nodes, roots = _collect_ancestors([value], has_value_info)
    for root in roots:
        if not has_value_info(root):
            tensor = root.const_value
            set_value_info(root, make_input_info(root, {}) if tensor is None else make_tensor_info(tensor))
    for node in nodes:
        infer_node(node, OPSET)
    if get_value_info(value).dtype is None:
        raise TypeError(f"{argument_name} has no element type. Make it with onnx_ir.val(name, dtype, shape).")
    return value


def _declare_type(value: ir.Value) -> ir.Value:
    declare_value_info(value, get_value_info(value))
    return value


def _convert_scalar(builder: Builder, value: Any, dtype: ir.DataType) -> ir.Value:
    """Return `value` if it is a tensor, and otherwise a constant of `dtype`, which must be able to hold it."""
    if isinstance(value, ir.Value):
        return _infer_tensor(value, "value")
    promotion.check_type(dtype)
    return builder.constant(promotion.convert_fill_value(value, dtype), dtype)


def masked_fill(x: ir.Value, mask: ir.Value, value: Any) -> ir.Value:
    """Return `value` where the bool `mask` is true, and `x` elsewhere. `value` is a scalar, cast to the type of `x`."""
    builder, x = Builder(_CONFIG), _infer_tensor(x, "x")
    return _declare_type(
        build_checked_masked_fill(
            builder, x, _infer_tensor(mask, "mask"), _convert_scalar(builder, value, get_dtype(x))
        )
    )


def where(condition: ir.Value, x: Any, y: Any) -> ir.Value:
    """Return `x` where `condition` is true, and `y` elsewhere. One of them may be a Python scalar or a NumPy array."""
    builder, condition = Builder(_CONFIG), _infer_tensor(condition, "condition")
    tensors = [_infer_tensor(operand, "x and y") for operand in (x, y) if isinstance(operand, ir.Value)]
    if not tensors:
        raise TypeError("at least one of x and y must be a tensor, to give the result its type")
    dtype = get_dtype(tensors[0])
    promotion.check_type(dtype)
    x, y = (
        operand
        if isinstance(operand, ir.Value)
        else builder.constant(promotion.convert_where_operand(operand, dtype), dtype)
        for operand in (x, y)
    )
    return _declare_type(build_checked_where(builder, condition, x, y))


def _convert_dims(builder: Builder, dims: Any) -> ir.Value:
    if isinstance(dims, ir.Value):
        return _infer_tensor(dims, "dims")
    if isinstance(dims, list | tuple) and any(isinstance(dim, ir.Value) for dim in dims):
        dim_values = [_convert_dims(builder, dim) for dim in dims]
        if any(get_dtype(dim_value) not in (T.INT32, T.INT64) for dim_value in dim_values):
            raise TypeError("dims must be int32 or int64")
        return builder.concat(*(builder.flatten(builder.cast(dim_value, T.INT64)) for dim_value in dim_values))
    array = np.asarray(dims, np.int64 if isinstance(dims, list | tuple) and not dims else None)
    return builder.constant(array, T.from_numpy(array.dtype))


def fill(dims: Any, value: Any, upper_bounds: Sequence[int] | None = None) -> ir.Value:
    """Return a tensor of shape `dims` that is filled with `value`.

    Args:
        dims: An int32 or int64 vector, or a list of numbers and scalar tensors.
        value: A scalar. A Python float gives float32, and a Python int gives int64.
        upper_bounds: The maximum of each dim. A larger dim is an error.
    """
    builder = Builder(_CONFIG)
    default_dtype = (
        T.FLOAT if isinstance(value, ir.Value) or type(value) is float else T.from_numpy(np.asarray(value).dtype)
    )
    bounds = None if upper_bounds is None else list(map(operator.index, upper_bounds))
    return _declare_type(
        build_checked_fill(
            builder, _convert_dims(builder, dims), _convert_scalar(builder, value, default_dtype), bounds
        )
    )


def full_like(x: ir.Value, value: Any) -> ir.Value:
    """Return a tensor with the shape and type of `x`, filled with `value`, which is cast as in `masked_fill`."""
    builder, x = Builder(_CONFIG), _infer_tensor(x, "x")
    return _declare_type(
        build_checked_fill(
            builder, builder.Shape(x), cast_fill_value(builder, _convert_scalar(builder, value, get_dtype(x)), x)
        )
    )


def _validate_size(size: int, x: ir.Value) -> int:
    if not 0 <= operator.index(size) <= MAX_PAD_SIZE:
        raise ValueError(f"size must be from 0 to {MAX_PAD_SIZE}, not {size}")
    if get_value_info(x).shape is None:
        raise ValueError("size= needs the rank of x. Give x a shape.")
    return operator.index(size)


def nonzero(x: ir.Value, size: int | None = None) -> Any:
    """Return the int64 indices of the nonzero elements of `x`, with shape [rank, count].

    With `size`, return a pair: the indices, truncated or padded with zeros to [rank, size], and the true count.
    """
    builder, x = Builder(_CONFIG), _infer_tensor(x, "x")
    if size is None:
        return _declare_type(build_checked_nonzero(builder, x))
    promotion.check_type(get_dtype(x))
    indices, count = build_padded_nonzero(builder, x, builder.constant([_validate_size(size, x)], T.INT64))
    set_value_info(indices, ValueInfo(T.INT64, (max(get_rank(x), 1), size)))
    return _declare_type(indices), _declare_type(count)


def unique(
    x: ir.Value,
    sorted: bool = True,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    size: int | None = None,
) -> Any:
    """Return the distinct elements of `x`: alone, or in a tuple with the requested outputs, in NumPy's order.

    Args:
        x: The input tensor.
        sorted: Sort the result. Otherwise it is in order of first occurrence.
        return_index: Also return the index in `x` of each element's first occurrence.
        return_inverse: Also return the index in the result of each element of `x`.
        return_counts: Also return the number of occurrences of each element.
        axis: Compare the slices along this axis, instead of the elements of the flattened tensor.
        size: Truncate or zero-pad every output but the inverse to this length, and return the true count last.
    """
    builder, x = Builder(_CONFIG), _infer_tensor(x, "x")
    results = build_checked_unique(builder, x, sorted, axis)
    if size is not None:
        try:
            results = build_unique(builder, x, sorted, axis, _validate_size(size, x))
        except UnknownError as error:
            raise ValueError(str(error)) from None
    output_flags = (True, return_index, return_inverse, return_counts, True)
    outputs = tuple(
        _declare_type(value) for value, is_requested in zip(results, output_flags, strict=False) if is_requested
    )
    return outputs if len(outputs) > 1 else outputs[0]


def model(inputs: Sequence[ir.Value], outputs: Mapping[str, ir.Value]) -> ir.Model:
    """Build a model that computes the named `outputs` from `inputs`.

    It has opset 18 and runs on stock onnxruntime, or on onnxmask's kernels once they are registered.
    """
    builder = Builder(_CONFIG)
    results = [builder.Identity(_infer_tensor(value, f"output {name!r}")) for name, value in outputs.items()]
    nodes, roots = _collect_ancestors(results, inputs.__contains__)
    for root in roots:
        if root not in inputs and root.const_value is None:
            raise ValueError(f"the outputs depend on {root.name!r}, which is not among the inputs")
    constants = [root for root in roots if root not in inputs]
    for index, root in enumerate(constants):
        root.name = root.name or f"constant_{index}"
    if duplicate_names := {value.name for value in inputs} & set(outputs):
        raise ValueError(f"{duplicate_names.pop()!r} names both an input and an output")

    # A graph owns its nodes and values. This one is cloned and then emptied, so that other models can reuse them.
    opsets = {"": OPSET, DOMAIN: VERSION}
    temporary_graph = ir.Graph(
        inputs,
        list(map(_declare_type, results)),
        nodes=nodes,
        initializers=constants,
        opset_imports=opsets,
        name="main",
    )
    graph = temporary_graph.clone()
    for container in (temporary_graph.inputs, temporary_graph.outputs, temporary_graph.initializers):
        container.clear()
    temporary_graph.remove(nodes)

    for index, name in enumerate(outputs):
        output, identity = graph.outputs[index], graph.outputs[index].producer()
        assert identity is not None
        (result,) = get_present_inputs(identity)
        if result.producer() is not None and not result.is_graph_output():
            result.type, result.shape, graph.outputs[index], output = output.type, output.shape, result, result
            graph.remove(identity, safe=True)
        output.name = name
    authored_model = ir.Model(graph, ir_version=_IR_VERSION, producer_name="onnxmask")
    NameFixPass()(authored_model)
    conversion = pipeline.convert(authored_model, Options("fast", only=["canonical_operands"], authoring=True))
    for problem in conversion.report.problems:
        raise ModelError(str(problem))
    return conversion.model
