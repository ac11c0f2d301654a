"""Makes two models generate the same random numbers."""

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.shape_inference import get_schema
from onnxmask.analysis.value_info import get_value_info
from onnxmask.graph.nodes import get_attribute, get_operator, get_present_inputs, iter_model_graphs
from onnxmask.graph.op_types import RANDOM_OPS
from onnxmask.graph.opset import get_opset
from onnxmask.rewriter.builder import Builder, TargetConfig

_TABLE_SIZE = 8191  # a prime, so that the table's period matches no axis
_MIN_RANGE_OPSET = 11

type RandomValues = dict[str | None, ir.DataType]  # the element type of each random value, by name


def is_seedable(node: ir.Node, model: ir.Model) -> bool:
    """Return whether `node` is a random operator that takes a seed in the opset of `model`."""
    return get_operator(node) in RANDOM_OPS and "seed" in getattr(
        get_schema(node.op_type, get_opset(model)), "attributes", ()
    )


def list_seedable_nodes(model: ir.Model) -> list[ir.Node]:
    """Return the random nodes of `model` that take a seed."""
    return [node for graph in iter_model_graphs(model) for node in graph if is_seedable(node, model)]


def create_seed_attribute(node: ir.Node) -> ir.Attr:
    """Return a fixed `seed` attribute of the type that `node` requires."""
    return ir.AttrInt64("seed", 1) if node.op_type == "Dropout" else ir.AttrFloat32("seed", 1.0)


def _build_table_lookup(node: ir.Node, builder: Builder, dtype: ir.DataType, seed: int) -> ir.Value:
    random, (template,) = np.random.default_rng(seed), get_present_inputs(node)
    if node.op_type == "RandomNormalLike":
        table = random.normal(get_attribute(node, "mean", 0), abs(get_attribute(node, "scale", 1)), _TABLE_SIZE)
    else:
        low = get_attribute(node, "low", 0)
        table = low + (get_attribute(node, "high", 1) - low) * random.random(_TABLE_SIZE)
    indices = builder.Mod(builder.Range(0, builder.Size(template), 1), _TABLE_SIZE)
    return builder.Reshape(builder.Gather(builder.constant(table, dtype), indices), builder.Shape(template))


def _find_random_like_nodes(model: ir.Model) -> dict[str | None, ir.Node]:
    return {node.outputs[0].name: node for node in list_seedable_nodes(model) if node.op_type.endswith("Like")}


def find_shared_random_values(source: ir.Model, *others: ir.Model) -> RandomValues:
    """Return the random values of `source`, if each of `others` has the same ones and tables can replace them.

    `source` must have value info.
    """
    source_nodes = _find_random_like_nodes(source)
    if any(
        _find_random_like_nodes(model).keys() != source_nodes.keys() or get_opset(model) < _MIN_RANGE_OPSET
        for model in (source, *others)
    ):
        return {}
    return {name: dtype for name, node in source_nodes.items() if (dtype := get_value_info(node.outputs[0]).dtype)}


def replace_with_tables(model: ir.Model, random_values: RandomValues) -> ir.Model:
    """Make `model` read `random_values` from constant tables, so that each run needs no new session. Return it."""
    nodes = _find_random_like_nodes(model)
    for seed, (name, dtype) in enumerate(random_values.items()):
        node, builder = nodes[name], Builder(TargetConfig(get_opset(model)))
        replacement = _build_table_lookup(node, builder, dtype, seed)
        for index, new_node in enumerate(builder.nodes):
            new_node.name = new_node.outputs[0].name = f"{name}:random:{index}"
        assert node.graph is not None
        ir.convenience.replace_nodes_and_values(node.graph, node, [node], builder.nodes, node.outputs, [replacement])
    return model
