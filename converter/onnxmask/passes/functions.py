"""Model-local functions: inlines those of the source model, and attaches bodies to custom op nodes."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnxmask.analysis.dataflow import SIGNED_ZEROS_KEY, is_zero_sign_observable
from onnxmask.analysis.dims import Symbol
from onnxmask.analysis.value_info import ValueInfo, get_value_info, set_value_info
from onnxmask.errors import ModelError
from onnxmask.graph.nodes import get_canonical_name, get_operator, is_used, iter_nodes, serialize_attributes
from onnxmask.rewriter.builder import SLICE_END, Builder, OpsetTooOldError, TargetConfig
from onnxmask.rewriter.graph_rewriter import GraphRewriter
from onnxmask.rewriter.registry import RULES, Phase
from onnxmask_ops.operators import DOMAIN, OPERATORS, VERSION

INLINED_FROM_KEY = "onnxmask.function"  # metadata key: the function that a node was inlined from
_MIN_IR_VERSION = 8  # the first that supports functions


def is_custom_op(identifier: ir.OperatorIdentifier) -> bool:
    """Return whether `identifier` names an onnxmask operator."""
    return get_canonical_name(*identifier[:2]) is not None


def remove_bodies(model: ir.Model) -> set[ir.Node]:
    """Remove the function bodies of custom ops from `model`, and return the nodes that had one.

    The bodies are redundant, since such a node is defined by its operator.
    """
    nodes = [node for node in iter_nodes(model.graph) if is_custom_op(node.op_identifier())]
    nodes_with_body = {node for node in nodes if node.op_identifier() in model.functions}
    for node in nodes:
        node.op_type, node.overload = get_operator(node), ""
    for identifier in list(filter(is_custom_op, model.functions)):
        del model.functions[identifier]
    return nodes_with_body


def format_function_name(identifier: ir.OperatorIdentifier) -> str:
    """Join the non-empty components of `identifier` as domain:name:overload."""
    return ":".join(filter(None, identifier))


def inline_functions(model: ir.Model, names: Collection[str] | None) -> None:
    """Inline functions of `model`, and every function that calls them.

    Args:
        model: The model to modify in place.
        names: The functions to inline. None inlines all, and records each node's function under `INLINED_FROM_KEY`.
    """
    functions = {key: function for key, function in model.functions.items() if not is_custom_op(key)}
    selected = {key for key in functions if names is None or format_function_name(key) in names}
    calls = {key: {node.op_identifier() for node in iter_nodes(function.graph)} for key, function in functions.items()}
    while callers := {key for key in functions if key not in selected and calls[key] & selected}:
        selected |= callers
    if not selected:
        return
    for key in selected:
        function = functions[key]
        for domain in function.opset_imports.keys() & model.opset_imports.keys():
            function.opset_imports[domain] = model.opset_imports[domain]
        for node in iter_nodes(function.graph):
            for value in node.outputs:
                value.name = value.name and f"{function.name}/{value.name}"
            if names is None:
                node.metadata_props[INLINED_FROM_KEY] = format_function_name(key)
    try:
        InlinePass(lambda function: function.identifier() in selected)(model)
    except (ValueError, RuntimeError, AttributeError) as error:
        raise ModelError(f"its functions cannot be inlined: {error.__cause__ or error}") from None
    for key in selected:
        model.functions.pop(key, None)


def _consume_absent_inputs(builder: Builder, x: ir.Value, absent_inputs: Sequence[ir.Value]) -> ir.Value:
    """Return `x` through no-op nodes that take `absent_inputs` as their own optional inputs.

    onnxslim removes the inputs that a body does not use, but does not update the calls. The no-op nodes cannot follow
    the body's output: onnxruntime would fuse their Reshape with a later Squeeze, using the shape declared there.
    """
    if not absent_inputs:
        return x
    dims = builder.Shape(x)
    for formal in absent_inputs:
        dims = builder.Slice(dims, [0], [SLICE_END], [0], formal)
    result = builder.Reshape(x, dims)
    set_value_info(result, get_value_info(x))
    return result


def _build_body(node: ir.Node, config: TargetConfig, signed_zeros: bool) -> ir.Function:
    """Build a function that holds the decomposition of `node`, for its input types and ranks."""
    signature, builder = OPERATORS[node.op_type], Builder(config)
    formals = [ir.Value(name=port.name) for port in signature.inputs[: len(node.inputs)]]
    for formal, actual in zip(formals, node.inputs, strict=True):
        if actual is not None:
            # Constant values are left out, so that more nodes share a body.
            set_value_info(formal, ValueInfo(get_value_info(actual).dtype, get_value_info(actual).shape))
    inputs = [actual and formal for formal, actual in zip(formals, node.inputs, strict=True)]
    inputs[0] = _consume_absent_inputs(builder, formals[0], [formal for formal in formals if formal not in inputs])
    results = list(builder.copy_node(node, inputs))
    if signed_zeros:
        results[0].meta[SIGNED_ZEROS_KEY] = True
    # onnxruntime would compute an unused output.
    used = [is_used(value) for value in node.outputs]
    while len(used) > 1 and not used[-1]:
        used.pop()
    outputs = [
        result if is_needed else builder.Constant(value=ir.tensor([0]))
        for is_needed, result in zip(used, results, strict=False)
    ]
    for port, value in zip(signature.outputs, outputs, strict=False):
        value.name = f"{port.name}_out"
    graph = ir.Graph(formals, outputs, nodes=builder.nodes, opset_imports={"": config.opset})
    rewriter = GraphRewriter(graph, config)
    rewriter.apply_rules([RULES["lower"]])
    rewriter.apply_rules(rule for rule in RULES.values() if rule.phase == Phase.LEGALIZE)
    attributes = [ir.Attr(attribute.name, ir.AttributeType.UNDEFINED, None) for attribute in signature.attributes]
    return ir.Function(DOMAIN, node.op_type, graph=graph, attributes=attributes)


def _make_body_key(node: ir.Node) -> Hashable:
    """Return a cache key of every property of `node` that its body depends on."""
    inputs = tuple(value and (get_value_info(value).dtype, get_value_info(value).shape) for value in node.inputs)
    return node.op_type, inputs, serialize_attributes(node), tuple(map(is_used, node.outputs))


def declare_value_info(value: ir.Value, value_info: ValueInfo, named: bool = True) -> None:
    """Set the type and shape of `value` from `value_info`, where the model declares none.

    Symbolic dims keep their names only if `named` is true.
    """
    if value.type is None and value_info.dtype is not None:
        value.type = ir.TensorType(value_info.dtype)
    if value.shape is None and value_info.shape is not None:
        names = {dim: dim.name if named else None for dim in value_info.shape if isinstance(dim, Symbol)}
        value.shape = ir.Shape([names[dim] if isinstance(dim, Symbol) else dim for dim in value_info.shape])


def attach_bodies(model: ir.Model, config: TargetConfig, unlowered: Collection[ir.Node] = ()) -> None:
    """Give each custom op node a function with its decomposition, for runtimes that lack the kernel.

    Args:
        model: The model to modify in place.
        config: The target of the conversion. The bodies use its opset and provider.
        unlowered: The nodes that get no body.
    """
    standard_config = dataclasses.replace(config, target="standard")
    variants: dict[str, dict[bytes, int]] = defaultdict(dict)
    names: dict[Hashable, str] = {}
    cache: dict[Any, Any] = {}
    for node in iter_nodes(model.graph):
        if get_operator(node) not in OPERATORS or node in unlowered:
            continue
        signed_zeros = is_zero_sign_observable(node.outputs[0], cache)
        key = _make_body_key(node), signed_zeros
        if key not in names:
            try:
                function = _build_body(node, standard_config, signed_zeros)
            except OpsetTooOldError as error:
                error.node = node
                raise
            variant_numbers = variants[node.op_type]
            number = variant_numbers.setdefault(
                ir.serde.serialize_function(function).SerializeToString(), len(variant_numbers) + 1
            )
            names[key] = function.name = OPERATORS[node.op_type].get_variant_op_type(number)
            model.functions.setdefault(function.identifier(), function)
        node.op_type = names[key]
        model.opset_imports.setdefault(DOMAIN, VERSION)
        for value in node.outputs:
            if is_used(value):
                # onnxruntime fuses later nodes only if it knows the shape. If it also knows the dim names, it puts
                # a -1 into later Reshapes, which then fail on an empty batch.
                declare_value_info(value, get_value_info(value), named=value.is_graph_output())
            elif any(map(is_used, node.outputs)):
                value.name = ""  # tells the kernel not to compute it
        if model.ir_version < 4:  # before version 4, an initializer is a constant although it is listed as an input
            model.graph.inputs[:] = [value for value in model.graph.inputs if not value.is_initializer()]
        model.ir_version = max(model.ir_version, _MIN_IR_VERSION)


def find_rewritten_functions(rewriter: GraphRewriter) -> set[str]:
    """Return the names of the functions whose inlined nodes `rewriter` changed, or that contain a custom op."""
    nodes = list(iter_nodes(rewriter.graph))
    changed = {origin for step in rewriter.steps for origin in rewriter.get_origins(step.node)}
    changed |= {origin for node in nodes for origin in rewriter.get_origins(node) if origin.graph is None}
    changed |= {node for node in nodes if get_operator(node) in OPERATORS}
    return {node.metadata_props.get(INLINED_FROM_KEY, "") for node in changed}


def declare_call_outputs(model: ir.Model, inlined: ir.Model) -> None:
    """Declare the types and shapes of the function call outputs in `model`.

    Shape inference does not enter a call, so they are taken from `inlined`, a copy with its functions inlined.
    """
    inlined_values = {value.name: value for node in iter_nodes(inlined.graph) for value in node.outputs}
    for node in iter_nodes(model.graph):
        for value in node.outputs:
            if node.op_identifier() in model.functions and value.name in inlined_values:
                declare_value_info(value, get_value_info(inlined_values[value.name]))
