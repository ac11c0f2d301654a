"""Shape inference: computes the value info of a node's outputs from that of its inputs, one node at a time."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir

from onnxmask.analysis import dim_aliasing
from onnxmask.analysis.data_propagation import propagate_data
from onnxmask.analysis.dims import Shape, Symbol
from onnxmask.analysis.shape_functions import SHAPE_FUNCTIONS
from onnxmask.analysis.validation import MALFORMED_NODE_ERRORS
from onnxmask.analysis.value_info import (
    ValueInfo,
    get_value_info,
    make_declared_rank_info,
    make_input_info,
    make_tensor_info,
    set_value_info,
)
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import (
    get_operator,
    get_optional_input,
    get_present_inputs,
    get_subgraphs,
    is_foreign,
    serialize_attributes,
)
from onnxmask.graph.op_types import RANDOM_OPS
from onnxmask.graph.single_node import make_single_node
from onnxmask_ops.operators import MASKED_ATTENTION, MASKED_SELECT, MASKED_SOFTMAX, UNIQUE

OWNER_KEY = "onnxmask.owner"  # subgraph metadata: the node that contains the subgraph
_CHANGES_RANK_KEY = "onnxmask.changes_rank"
_RANK_DEPENDENT_OPS = {operator.op_type for operator in (MASKED_ATTENTION, MASKED_SELECT, MASKED_SOFTMAX, UNIQUE)}


@functools.cache
def get_schema(op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    """Return the schema of the standard operator `op_type` at `opset`, or None if it does not exist there."""
    return onnx.defs.get_schema(op_type, opset) if onnx.defs.has(op_type, opset) else None


def init_model_info(model: ir.Model) -> None:
    """Set the value info of the inputs and initializers of the main graph of `model`."""
    symbols: dict[str, Symbol] = {}
    _init_initializer_info(model.graph)
    for value in model.graph.inputs:
        # From IR version 4, an initializer that is also an input is only a default.
        if value.const_value is None or model.ir_version >= 4:
            set_value_info(value, make_input_info(value, symbols))
    dim_aliasing.record_aliased_dims(model.graph.inputs)


def init_subgraph_info(graph: ir.Graph, node: ir.Node, opset: int) -> None:
    """Set the value info of the inputs and initializers of `graph`, a subgraph of `node`, at `opset`."""
    graph.meta[OWNER_KEY] = node
    _init_initializer_info(graph)
    while True:
        for index, value in enumerate(graph.inputs):
            set_value_info(value, _infer_subgraph_input(value, node, index))
        if node.op_type != "Loop" or not _mark_changing_ranks(graph, opset):
            return


def _infer_subgraph_input(value: ir.Value, node: ir.Node, index: int) -> ValueInfo:
    declared, argument = make_declared_rank_info(value), get_optional_input(node, index)
    argument_info = get_value_info(argument) if argument else ValueInfo()
    if node.op_type == "Loop" and index < 2:
        return ValueInfo((T.INT64, T.BOOL)[index], declared.shape)
    shape: Shape | None = None
    if node.op_type == "Loop" and argument_info.shape is not None and _CHANGES_RANK_KEY not in value.meta:
        shape = tuple(Symbol() for _ in argument_info.shape)
    elif (node.op_type == "Scan" and argument_info.shape is not None) or _requires_rank(value):
        shape = declared.shape
    return ValueInfo(
        declared.dtype or argument_info.dtype,
        shape,
        sequence_dtype=declared.sequence_dtype or argument_info.sequence_dtype,
    )


def _mark_changing_ranks(body: ir.Graph, opset: int) -> bool:
    """Mark each loop-carried input of `body` whose rank may change. Return whether any was newly marked."""
    _infer_graph(body, opset)
    changing = [
        body_input
        for body_input, body_output in zip(body.inputs[2:], body.outputs[1:], strict=False)
        if get_value_info(body_input).rank not in (None, get_value_info(body_output).rank)
        and _CHANGES_RANK_KEY not in body_input.meta
    ]
    for value in changing:
        value.meta[_CHANGES_RANK_KEY] = True
    return bool(changing)


def _infer_graph(graph: ir.Graph, opset: int) -> None:
    for node in graph:
        for subgraph in get_subgraphs(node):
            init_subgraph_info(subgraph, node, opset)
            if node.op_type != "Loop":  # init_subgraph_info has already inferred a Loop body
                _infer_graph(subgraph, opset)
        infer_node(node, opset)


def _requires_rank(value: ir.Value) -> bool:
    """Check whether `value` has a consumer that no runtime implements and whose decomposition depends on its rank."""
    return any(is_foreign(node) or get_operator(node) in _RANK_DEPENDENT_OPS for node in value.consumers())


def _merge_declared_info(value: ir.Value, inferred: ValueInfo, rank_is_fixed: bool) -> ValueInfo:
    """Fill in the unknown fields of `inferred` from the declared type and rank of `value`.

    A tracer declares the rank that it observed, so that rank is used only if `rank_is_fixed` or a consumer requires
    one.
    """
    declared, shape = make_declared_rank_info(value), inferred.shape
    if shape is None and declared.shape is not None and (rank_is_fixed or _requires_rank(value)):
        shape = declared.shape
    return ValueInfo(
        inferred.dtype or declared.dtype, shape, sequence_dtype=inferred.sequence_dtype or declared.sequence_dtype
    )


def _init_initializer_info(graph: ir.Graph) -> None:
    for value in graph.initializers.values():
        if value.const_value is not None:
            set_value_info(value, make_tensor_info(value.const_value))


def infer_node(node: ir.Node, opset: int) -> None:
    """Set the value info of the outputs of `node` at `opset`. The outputs of a malformed node stay unknown."""
    name, input_infos = get_operator(node), [get_value_info(value) for value in get_present_inputs(node)]
    is_standard = "::" not in name and not node.domain
    output_infos: Sequence[ValueInfo] = ()
    with contextlib.suppress(*MALFORMED_NODE_ERRORS):
        if name in SHAPE_FUNCTIONS:
            inferred = SHAPE_FUNCTIONS[name](node)
            output_infos = [inferred] if isinstance(inferred, ValueInfo) else inferred
    if is_standard and not output_infos:
        output_infos = _infer_with_onnx(node, opset)
    foldable = (
        is_standard
        and name not in RANDOM_OPS
        and name not in ("If", "Loop")
        and all(info.foldable for info in input_infos)
    )
    for index, value in enumerate(node.outputs):
        output_info = output_infos[index] if index < len(output_infos) else ValueInfo()
        if output_info.dtype is None or output_info.shape is None:
            # For Scan and for operators outside the standard domain, the input ranks determine the output ranks.
            has_derived_rank = name == "Scan" or bool(node.domain)
            output_info = _merge_declared_info(
                value, output_info, has_derived_rank and all(info.shape is not None for info in input_infos)
            )
        if foldable and not output_info.foldable:
            output_info = dataclasses.replace(output_info, foldable=True)
        if is_standard and output_info.array is None and len(node.outputs) == 1:
            with contextlib.suppress(*MALFORMED_NODE_ERRORS):
                output_info = propagate_data(node, output_info)
        set_value_info(value, output_info)
    subgraph_outputs = (value for graph in get_subgraphs(node) for value in graph.outputs)
    dim_aliasing.propagate_aliased_dims(node.outputs, (*get_present_inputs(node), *subgraph_outputs))


def _infer_with_onnx(node: ir.Node, opset: int) -> list[ValueInfo]:
    """Run ONNX's shape inference on `node`. Symbols are numbered in order, so similar nodes share a cache entry."""
    if get_subgraphs(node):
        return []
    symbol_names: dict[Symbol, str] = {}

    def make_cache_key(value: ir.Value) -> tuple[Any, ...]:
        info = get_value_info(value)
        named_dims = (
            d if isinstance(d, int) else symbol_names.setdefault(d, f"d{len(symbol_names)}") for d in info.shape or ()
        )
        shape = None if info.shape is None else tuple(named_dims)
        return info.dtype, shape, info.symbolic_value if info.array is not None else None

    inputs = tuple(None if value is None else make_cache_key(value) for value in node.inputs)
    attributes = serialize_attributes(node)
    inferred = _run_onnx_inference(node.op_type, opset, inputs, attributes, len(node.outputs))
    if not inferred:  # retry without shapes, since the element types may still be inferable
        inferred = _run_onnx_inference(
            node.op_type, opset, tuple(info and (info[0], None, None) for info in inputs), attributes, len(node.outputs)
        )
    symbols = {name: symbol for symbol, name in symbol_names.items()}
    return [
        ValueInfo(
            dtype, shape and tuple(dim if isinstance(dim, int) else symbols.get(dim) or Symbol() for dim in shape)
        )
        for dtype, shape in inferred
    ]


@functools.lru_cache(maxsize=4096)
def _run_onnx_inference(
    op_type: str, opset: int, inputs: Any, attributes: tuple[bytes, ...], output_count: int
) -> list[tuple[Any, Any]]:
    schema = get_schema(op_type, opset)
    if schema is None or any(info and info[0] is None for info in inputs):
        return []
    node = make_single_node(op_type, inputs, attributes, output_count)
    present_inputs: list[Any] = [(name, *info) for name, info in zip(node.input, inputs, strict=True) if info]
    types = {name: onnx.helper.make_tensor_type_proto(dtype, shape) for name, dtype, shape, _ in present_inputs}
    data = {
        name: onnx.helper.make_tensor(name, dtype, shape, values)
        for name, dtype, shape, values in present_inputs
        if values is not None
    }
    try:
        output_types = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, *MALFORMED_NODE_ERRORS):
        return []
    results = []
    for name in node.output:
        tensor = output_types.get(name, onnx.TypeProto()).tensor_type
        shape = tuple(dim.dim_value if dim.HasField("dim_value") else dim.dim_param for dim in tensor.shape.dim)
        results.append((T(tensor.elem_type) or None, shape if tensor.HasField("shape") else None))
    return results
