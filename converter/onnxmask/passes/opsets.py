"""Upgrades a model's opset, for conversions that need operators which its own opset lacks."""

import onnx
import onnx_ir as ir

from onnxmask.analysis.shape_inference import get_schema, init_model_info
from onnxmask.analysis.value_info import get_value_info
from onnxmask.errors import ModelError
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import (
    get_node_label,
    get_operator,
    get_present_inputs,
    get_subgraphs,
    iter_nodes,
    serialize_attributes,
)
from onnxmask.graph.opset import DEFAULT_OPSET, get_opset
from onnxmask.graph.single_node import make_single_node, make_single_node_model
from onnxmask.rewriter.builder import BUILT_KEY, Builder, TargetConfig
from onnxmask.rewriter.graph_rewriter import GraphRewriter
from onnxmask.rewriter.registry import ANY_OP_TYPE, LINEAGE_KEY, Phase, Rule, RuleResult

UPGRADE_OPSETS = (9, 11, DEFAULT_OPSET)  # the last has every operator that a rule needs


def _extract_node_model(node: ir.Node, opset: int) -> onnx.ModelProto:
    """Return a model at `opset` that contains only `node`."""
    proto, types = make_single_node(node.op_type, node.inputs, serialize_attributes(node), len(node.outputs)), {}
    for name, value in zip(proto.input, node.inputs, strict=True):
        if value is not None:
            dtype, shape = get_value_info(value).dtype or T.FLOAT, get_value_info(value).shape
            sizes = None if shape is None else [dim if isinstance(dim, int) else None for dim in shape]
            types[name] = onnx.helper.make_tensor_type_proto(dtype, sizes)
    return make_single_node_model(proto, types, {"": opset})


def upgrade_opset(model: ir.Model, new_opset: int) -> None:
    """Upgrade `model` in place to `new_opset`.

    ONNX's version converter rejects a model with foreign nodes, so it is called on one node at a time.
    """
    old_opset = get_opset(model)

    def upgrade_node(node: ir.Node, builder: Builder) -> RuleResult:
        old_schema, new_schema = get_schema(get_operator(node), old_opset), get_schema(get_operator(node), new_opset)
        if (
            BUILT_KEY in node.meta
            or not (old_schema and new_schema)
            or old_schema.since_version == new_schema.since_version
        ):
            return None
        if node.op_type == "Constant" or (get_subgraphs(node) and (node.op_type != "Scan" or old_opset >= 9)):
            return None
        node_model = _extract_node_model(node, old_opset)
        try:
            converted = onnx.version_converter.convert_version(node_model, new_opset)
        except Exception as error:  # the converter's exceptions have no common base class
            raise ModelError(
                f"node {get_node_label(node)!r}: the conversion needs opset {new_opset}, and this {node.op_type} "
                f"cannot be upgraded from opset {old_opset} ({str(error).rpartition(': ')[2]}). "
                f"Export the model at opset {new_opset} or later."
            ) from None
        if list(converted.graph.node) == list(node_model.graph.node):
            return None
        graph = ir.from_proto(converted).graph
        values = {value: builder.Constant(value=value.const_value) for value in graph.initializers.values()}
        for value in graph.inputs:
            if value not in values:
                values[value] = node.inputs[int(str(value.name).removeprefix("i"))]  # type: ignore[assignment]
        for new_node in graph:
            inputs = [value and values[value] for value in new_node.inputs]
            if new_node.op_type == "Clip":  # the converter writes float32 bounds for every input type
                inputs = [value and builder.cast_like(value, get_present_inputs(node)[0]) for value in inputs]
            if new_node.op_type == "Reshape" and node.op_type != "Reshape":  # a 0 in its shape means size 0
                values[new_node.outputs[0]] = builder.reshape(*filter(None, inputs))
            else:
                values.update(zip(new_node.outputs, builder.copy_node(new_node, inputs), strict=True))
        return [values[value] for value in graph.outputs]

    model.opset_imports.pop("ai.onnx", None)
    model.opset_imports[""] = new_opset
    init_model_info(model)
    GraphRewriter(model.graph, TargetConfig(new_opset)).apply_rules(
        [Rule("raise_opset", "", Phase.RECOGNIZE, (ANY_OP_TYPE,), upgrade_node)]
    )
    for node in iter_nodes(model.graph):
        node.meta.pop(BUILT_KEY, None)
        node.meta.pop(LINEAGE_KEY, None)
