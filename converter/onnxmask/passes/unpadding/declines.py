"""Explains why a graph has no region to unpad."""

import itertools
from collections.abc import Callable, Collection, Iterator

import onnx_ir as ir

from onnxmask.analysis.attention import GROUP_QUERY_ATTENTION, PRODUCT_OPS, find_attention_values
from onnxmask.analysis.value_info import get_value_info
from onnxmask.graph.nodes import (
    get_node_label,
    get_operator,
    get_optional_input,
    get_present_inputs,
    get_subgraphs,
    iter_nodes,
)
from onnxmask.passes.unpadding.attention_masks import get_mask_input
from onnxmask.passes.unpadding.branches import GENERATED_GRAPH_PREFIX, iter_scopes
from onnxmask.rewriter.registry import Declined
from onnxmask.rules.accelerate.attention_operators import ONNXRUNTIME_ATTENTION_OPS, describe_undecomposable_attention
from onnxmask_ops.operators import OPERATORS

ATTENTION_OPS = ("Softmax", "Attention", GROUP_QUERY_ATTENTION)
_EXPORT_REMEDY = "Export the model with its attention mask as an input"


def format_node(node: ir.Node) -> str:
    """Return the name and the operator of `node`, for a message."""
    return f"node {get_node_label(node)!r} ({get_operator(node)})"


def _is_fused_attention(node: ir.Node) -> bool:
    return get_operator(node) not in (*ATTENTION_OPS, "LogSoftmax") and (
        "Attention" in node.op_type or "Softmax" in node.op_type
    )


def _explain_fused_attention(node: ir.Node) -> str:
    name = format_node(node)
    if get_operator(node) in OPERATORS:
        return f"{name} shows that the model is already converted for the fast target. Convert the source model"
    if get_operator(node) in ONNXRUNTIME_ATTENTION_OPS and (reason := describe_undecomposable_attention(node)):
        return f"{name} cannot be decomposed: {reason}. Unpad the model before onnxruntime's optimizer fuses it"
    return f"{name} is a fused operator that is not analyzed. Unpad the model before it is optimized or quantized"


def _iter_upstream_values(
    values: Collection[ir.Value], is_boundary: Callable[[ir.Node], bool] = lambda node: False
) -> Iterator[ir.Value]:
    """Yield `values` and their ancestors, nearest first, up to the nodes for which `is_boundary` holds."""
    pending, visited = list(values), set(values)
    for value in pending:
        yield value
        if (node := value.producer()) is not None and not is_boundary(node):
            pending += [operand for operand in get_present_inputs(node) if operand not in visited]
            visited.update(get_present_inputs(node))


def _ends_mask_path(node: ir.Node) -> bool:
    """Return whether `node` reads only a shape, or is a product. An Einsum of one input may transpose a mask."""
    return node.op_type in ("Shape", "Size") or (node.op_type in PRODUCT_OPS and len(node.inputs) > 1)


def may_have_input_mask(node: ir.Node, input_dependent: Collection[ir.Value]) -> bool:
    """Return whether an input in `input_dependent` reaches the scores of `node` other than through a product."""
    term = get_optional_input(node, 0) if node.op_type == "Softmax" else get_mask_input(node)
    upstream = _iter_upstream_values([term] if term else [], _ends_mask_path)
    return any(value.producer() is None and value in input_dependent for value in upstream)


def _explain_masked_attention(node: ir.Node, values: ir.Value, roots: Collection[ir.Value]) -> str:
    """Explain why no region contains `node`, which averages `values` and may have a mask."""
    name = format_node(node)
    if not roots:
        return (
            f"no tensor before {name} is known to be [batch, tokens, features] with a static feature size. "
            "Declare the rank and the feature size of the inputs"
        )
    if (get_value_info(values).shape or ())[-2:-1] == (1,):
        return f"{name} attends to one token per sequence, so there is no padding to skip"
    return f"no matrix product with weights runs on the tokens of {name}, so there is no work to skip"


def _find_unknown_rank_source(values: Collection[ir.Value]) -> ir.Value | None:
    """Return a value upstream of `values` whose rank is unknown although those of its producer's inputs are known."""
    for value in _iter_upstream_values(values):
        inputs = get_present_inputs(node) if (node := value.producer()) else []
        if get_value_info(value).shape is None and all(get_value_info(operand).shape is not None for operand in inputs):
            return value
    return None


def explain_missing_region(
    graph: ir.Graph, input_dependent: Collection[ir.Value], roots: Collection[ir.Value]
) -> Declined:
    """Name the node and the cause that leave the nonempty `graph` with no region.

    `input_dependent` holds the values that depend on an input, and `roots` the tensors that were tried as tokens.
    """
    if fused := next(filter(_is_fused_attention, iter_nodes(graph)), None):
        return Declined(_explain_fused_attention(fused), ir_node=fused)
    nodes = [node for scope in iter_scopes(graph) for node in scope]
    for node in nodes:
        if any((branch.name or "").startswith(GENERATED_GRAPH_PREFIX) for branch in get_subgraphs(node)):
            return Declined(f"{format_node(node)} shows that the model is already unpadded", ir_node=node)
        bodies = [] if get_operator(node) == "If" else get_subgraphs(node)
        nested_nodes = itertools.chain.from_iterable(map(iter_nodes, bodies))
        if nested := next((inner for inner in nested_nodes if get_operator(inner) in ATTENTION_OPS), None):
            reason = f"{format_node(nested)} is inside {format_node(node)}, whose body is not analyzed"
            return Declined(f"{reason}. Export the layers as a model of their own", ir_node=node)
    candidates = [node for node in nodes if get_operator(node) in ATTENTION_OPS]
    if not candidates:
        return Declined("the model has no attention: none of its nodes is a Softmax or an Attention", ir_node=graph[0])
    masked = [node for node in candidates if may_have_input_mask(node, input_dependent)]
    if masked and (value := _find_unknown_rank_source([node.outputs[0] for node in masked])):
        producer = value.producer()
        reason = (
            f"shape inference cannot derive the rank of {value.name!r}, the output of {format_node(producer)}"
            if producer
            else f"the input {value.name!r} has no declared rank. Declare its shape"
        )
        return Declined(reason, ir_node=producer or masked[0])
    attentions = {node: values for node in candidates if (values := find_attention_values(node))}
    if not attentions:
        reason = f"{format_node(candidates[0])} is not an attention: no matrix product consumes its weights"
        return Declined(reason, ir_node=candidates[0])
    for node in filter(attentions.__contains__, masked):
        return Declined(_explain_masked_attention(node, attentions[node], roots), ir_node=node)
    node = next(iter(attentions))
    reason = f"no graph input masks the keys of {format_node(node)}, so every token is real. {_EXPORT_REMEDY}"
    return Declined(reason, ir_node=node)
