"""Canonicalizes exported attention, so that the fusion rules match it."""

import onnx_ir as ir

from onnxmask.analysis.attention import find_score_product, is_last_axis_softmax, match_exclusive_chain, strip_scaling
from onnxmask.analysis.dims import Dim, Symbol
from onnxmask.analysis.matching import get_producer
from onnxmask.analysis.value_info import get_rank, get_shape, get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import UnknownError, get_attribute, get_inputs, get_present_inputs
from onnxmask.rewriter.builder import SLICE_END, Builder
from onnxmask.rewriter.registry import Declined, Phase, RuleResult, rule
from onnxmask.rules.patterns.heads import build_reshape, match_repeated_heads

_MAX_VIEW_DEPTH = 4


@rule(name="unflatten_heads", phase=Phase.FUSE, op_types=["MatMul"])
def unflatten_heads(node: ir.Node, builder: Builder) -> RuleResult:
    """Keep a head axis in attention that merges its heads into the batch and splits them again for the mask."""
    is_eligible = builder.config.uses_kernels and get_value_info(node.outputs[0]).dtype == T.FLOAT
    chain = match_exclusive_chain(node) if is_eligible else None
    if chain is None:
        return None
    product, steps = chain
    reshapes = [step.node for step in steps if step.node.op_type == "Reshape"]
    splits = [reshape for reshape in reshapes if get_value_info(reshape.outputs[0]).rank == 4]
    softmaxes = [step.node for step in steps if step.node.op_type == "Softmax"]
    if not splits or len(softmaxes) != 1 or get_rank(product.outputs[0]) != 3:
        return None
    flat_shape, split_shape = get_shape(product.outputs[0]), get_shape(splits[0].outputs[0])
    if not is_last_axis_softmax(softmaxes[0], builder.config.opset):
        return Declined("the softmax is not over the last axis")
    # Each step leaves the scores flat or split. Leading symbols may differ if a Reshape keeps the last two dims.
    for step in steps:
        input_shape, output_shape = get_shape(step.scores), get_shape(step.node.outputs[0])
        kept_axes = slice(-2, None) if step.node.op_type == "Reshape" else slice(-2)
        if len(output_shape) not in (3, 4) or input_shape[kept_axes] != output_shape[kept_axes]:
            return Declined("the shape of the scores changes in an axis other than the heads")
    if any(get_shape(split.outputs[0]) != split_shape for split in splits) or get_rank(steps[-1].node.outputs[0]) != 3:
        return None
    if any(get_shape(operand)[:-2] != flat_shape[:1] for operand in get_inputs(product, 2)):
        return Declined("the queries or the keys are shared between heads")
    batch_and_heads = builder.Slice(get_inputs(splits[0], 2)[1], [0], [2])

    def split_batch(x: ir.Value) -> ir.Value:
        if get_rank(x) != 3 or get_shape(x)[0] == 1:
            return x
        if get_shape(x)[0] != flat_shape[0]:
            raise UnknownError(f"{x.name!r} may not have as many heads as the scores")
        return builder.Reshape(x, builder.concat(batch_and_heads, builder.shape(x, 1)), **splits[0].attributes)

    (query, _, query_scale), (key, _, key_scale) = (strip_scaling(x, product) for x in get_inputs(product, 2))
    scores, value = builder.MatMul(split_batch(query), split_batch(key)), get_inputs(node, 2)[1]
    if query_scale * key_scale != 1:
        scores = builder.Mul(scores, builder.constant(query_scale * key_scale, T.FLOAT))
    for step in steps:
        if step.node.op_type == "Softmax":
            scores = builder.Softmax(scores, axis=3)
        elif step.node.op_type != "Reshape":
            inputs, is_flat = get_present_inputs(step.node), get_rank(step.node.outputs[0]) == 3
            new_inputs = {x: split_batch(x) for x in inputs if is_flat and x is not step.scores} | {step.scores: scores}
            scores = builder.copy_node(step.node, [new_inputs.get(x, x) for x in inputs])[0]
    result = builder.MatMul(scores, split_batch(value))
    return build_reshape(builder, result, builder.concat(builder.shape(query, 0, 1), builder.shape(result, 2)))


def _find_dim_sources(product: ir.Node) -> dict[Dim, tuple[ir.Value, int]]:
    """Map each dim to a value and an axis that have it, among the operands of `product` and the tensors they view."""
    dim_sources: dict[Dim, tuple[ir.Value, int]] = {}
    for value in get_inputs(product, 2):
        for _ in range(_MAX_VIEW_DEPTH):
            dim_sources |= {dim: (value, axis) for axis, dim in enumerate(get_value_info(value).shape or ())}
            view = get_producer(value, "Reshape", "Transpose")
            value = value if view is None else get_inputs(view, 1)[0]
    return dim_sources


@rule(name="shape_of_scores", phase=Phase.SIMPLIFY, op_types=["Shape"])
def rewrite_shape_of_scores(node: ir.Node, builder: Builder) -> RuleResult:
    """Compute the shape of attention scores from the queries and keys, so that the scores need not be stored."""
    if not builder.config.uses_kernels:
        return None
    (scores,) = get_inputs(node, 1)
    product = find_score_product(scores)
    if product is None:
        return None
    dim_sources = _find_dim_sources(product)
    shape = get_shape(scores)[get_attribute(node, "start", 0) : get_attribute(node, "end")]
    if not shape or any(isinstance(dim, Symbol) and dim not in dim_sources for dim in shape):
        return None
    sizes = (
        [dim] if isinstance(dim, int) else builder.unsqueeze(builder.gather_dim(*dim_sources[dim]), [0])
        for dim in shape
    )
    return builder.concat(*sizes)


@rule(name="shape_of_repeated_heads", phase=Phase.SIMPLIFY, op_types=["Shape"])
def rewrite_shape_of_repeated_heads(node: ir.Node, builder: Builder) -> RuleResult:
    """Take the shape of repeated heads from their Reshape's target, so that the copies need not be stored."""
    (heads,) = get_inputs(node, 1)
    reshape = get_producer(heads, "Reshape") if builder.config.uses_kernels else None
    if reshape is None or match_repeated_heads(heads) is None:
        return None
    target_shape = get_inputs(reshape, 2)[1]
    if get_value_info(target_shape).symbolic_value != get_shape(heads):
        return None
    start, end = get_attribute(node, "start", 0), get_attribute(node, "end", SLICE_END)
    return target_shape if (start, end) == (0, SLICE_END) else builder.Slice(target_shape, [start], [end])
