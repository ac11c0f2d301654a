"""Adds an If that runs the dense layers, which are those of the source, on a batch that has no padding.

Packing has a fixed cost, which a short query cannot recover. Both branches read the same initializers, and onnxruntime
stores equal prepacked weights once.
"""

import functools
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxmask.analysis.shape_inference import OWNER_KEY
from onnxmask.analysis.value_info import get_dtype, get_value_info, set_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import (
    detach_nodes,
    get_subgraphs,
    is_used,
    iter_all_inputs,
    iter_graphs,
    iter_nodes,
    list_values,
    serialize_attributes,
)
from onnxmask.passes.unpadding.branches import get_main_graph, iter_scopes
from onnxmask.rewriter.builder import BUILT_KEY, Builder, TargetConfig
from onnxmask.rewriter.graph_rewriter import RewriteStep

KEY_FLAGS_KEY = "onnxmask.key_flags"  # node metadata: the `KeyFlags` of the region that the node identifies
DISPATCH_NAME = "onnxmask.dispatch"
_MAX_LOCAL_CONSTANT_SIZE = 8  # in elements, as in onnxruntime's ConstantSharing
_MAX_DENSE_TOKEN_COUNT = 128  # above this, a last layer of only the selected tokens saves more than packing costs


class KeyFlags(NamedTuple):
    """The keys that the first mask of a region leaves unmasked. If those are all keys, every token is real."""

    is_unmasked: ir.Value
    selects_tokens: bool  # whether the region also skips real tokens, in its last layer


def is_dispatch(node: ir.Node) -> bool:
    """Return whether `node` is the If that `add_dispatches` creates."""
    return node.op_type == "If" and any(graph.name == f"{DISPATCH_NAME}/dense" for graph in get_subgraphs(node))


def group_key_flags(steps: Iterable[RewriteStep]) -> dict[ir.Graph, list[KeyFlags]]:
    """Return the flags that `steps` recorded by graph, or nothing if a rule removed any or those graphs are nested."""
    groups: dict[ir.Graph, list[KeyFlags]] = {}
    for flags in (step.node.meta[KEY_FLAGS_KEY] for step in steps if step.rule.name == "unpad"):
        if not isinstance(graph := flags.is_unmasked.graph, ir.Graph):
            return {}
        groups.setdefault(graph, []).append(flags)
    is_nested = any(inner in groups and inner is not graph for graph in groups for inner in iter_graphs(graph))
    return {} if is_nested else groups


def _get_scope_key(graph: ir.Graph) -> Hashable:
    """Return a key that is equal for `graph` and the same graph in another conversion of the model."""
    owner: ir.Node | None = graph.meta.get(OWNER_KEY)
    if owner is None or owner.graph is None:
        return None
    return _get_scope_key(owner.graph), tuple(value.name for value in owner.outputs), get_subgraphs(owner).index(graph)


def _map_outer_values(graph: ir.Graph, dense: ir.Graph) -> dict[ir.Value, ir.Value] | None:
    """Map the values that `dense` reads but does not compute to the inputs and initializers of the model of `graph`.

    Return None if `dense` is a subgraph that reads any other value.
    """
    main_graph, local_graphs = get_main_graph(graph), set(iter_graphs(dense))
    leaves = {value.name: value for value in main_graph.inputs} | {**main_graph.initializers, **graph.initializers}
    outer_values = {}
    for value in (value for node in dense for value in iter_all_inputs(node)):
        if value.graph not in local_graphs or (value.graph is dense and value.producer() is None):
            if value.name not in leaves and not value.is_initializer():
                return None
            outer_values[value] = leaves.get(value.name, value)
    return outer_values


def _list_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the values that `node` and its subgraphs read from the graph of `node`."""
    return [value for value in iter_all_inputs(node) if value.graph is node.graph]


def _replace_inputs(nodes: Iterable[ir.Node], replacements: Mapping[ir.Value, ir.Value]) -> None:
    for node in iter_nodes(nodes):
        for index, value in enumerate(node.inputs):
            if value is not None and value in replacements:
                node.replace_input_with(index, replacements[value])


def _get_signature(node: ir.Node) -> Hashable:
    inputs, outputs = (tuple(value and value.name for value in values) for values in (node.inputs, node.outputs))
    return node.domain, node.op_type, inputs, outputs, serialize_attributes(node)


def _find_ancestors(values: Iterable[ir.Value]) -> set[ir.Node]:
    ancestors, pending = set(), list(values)
    while pending:
        if (node := pending.pop().producer()) and node not in ancestors:
            ancestors.add(node)
            pending += _list_inputs(node)
    return ancestors


def _match_shape_nodes(mask_nodes: Iterable[ir.Node], dense: ir.Graph) -> dict[ir.Node, ir.Node]:
    """Map each of `mask_nodes` that replaced a Shape or Size of the tokens to that node in `dense`."""
    shape_nodes = {
        node.outputs[0].name: node for node in dense if node.op_type in ("Shape", "Size") and BUILT_KEY not in node.meta
    }
    return {node: shape_nodes[node.outputs[0].name] for node in mask_nodes if node.outputs[0].name in shape_nodes}


def _split_common_nodes(
    graph: ir.Graph, dense: ir.Graph, mask_nodes: Collection[ir.Node]
) -> tuple[dict[ir.Node, ir.Node], dict[ir.Node, ir.Node]]:
    """Return the nodes of `graph` that precede, and those that follow, every difference from `dense`.

    Each maps to its equal in `dense`. `mask_nodes` run before the If in any case.
    """
    dense_nodes = {_get_signature(node): node for node in dense}
    pairs = {node: match for node in graph if (match := dense_nodes.get(_get_signature(node)))}
    prefix = _match_shape_nodes(mask_nodes, dense)
    for node, match in pairs.items():
        producers = ([value.producer() for value in _list_inputs(item)] for item in (node, match))
        if all(
            producer is other or (other is not None and prefix.get(producer) is other)
            for producer, other in zip(*producers, strict=True)
        ):
            prefix[node] = match
    suffix = {node: match for node, match in pairs.items() if node not in prefix}
    while True:
        common = {*prefix, *prefix.values(), *suffix, *suffix.values()}
        upstream = _find_ancestors(value for node in (*graph, *dense) if node not in common for value in node.outputs)
        remaining = {node: match for node, match in suffix.items() if upstream.isdisjoint((node, match))}
        if len(remaining) == len(suffix):
            break
        suffix = remaining
    # onnxruntime fuses a weight's DequantizeLinear with its consumer only within one graph. Other constant nodes stay
    # outside the branches, or it would fold each into two copies.
    dequantizers: set[ir.Node] = set()
    for node in (node for node in graph if node in prefix and get_value_info(node.outputs[0]).foldable):
        is_dequantized = any(value.producer() in dequantizers for value in _list_inputs(node))
        if (node.op_type == "DequantizeLinear" or is_dequantized) and not node.outputs[0].is_graph_output():
            dequantizers.add(node)
    required = {*prefix, *suffix} - dequantizers
    required |= _find_ancestors(value for node in required for value in _list_inputs(node))
    return {node: match for node, match in prefix.items() if node in required}, suffix


def _build_condition(builder: Builder, key_flags: Sequence[KeyFlags]) -> ir.Value:
    """Return whether the packed layers are faster, given `key_flags`."""
    counts = (builder.ReduceSum(builder.cast(builder.Not(flags), T.FLOAT), keepdims=0) for flags, _ in key_flags)
    has_padding = builder.cast(functools.reduce(builder.Add, counts), T.BOOL)
    is_long = (
        builder.Greater(builder.Size(flags), _MAX_DENSE_TOKEN_COUNT)
        for flags, selects_tokens in key_flags
        if selects_tokens
    )
    return functools.reduce(builder.Or, is_long, has_padding)


class _NameScope:
    """Generates names that `graph` and its subgraphs do not use."""

    def __init__(self, graph: ir.Graph) -> None:
        self._names = {item.name for scope in iter_graphs(graph) for item in (*list_values(scope), *scope)}

    def make_name(self, name: str) -> str:
        """Return `name`, with a suffix if it is in use."""
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name


def _move_to_branch(graph: ir.Graph, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value], name: str) -> ir.Graph:
    graph.remove(nodes)
    for value in outputs:
        value.type, value.shape = ir.TensorType(get_dtype(value)), None
    return ir.Graph([], outputs, nodes=nodes, name=f"{DISPATCH_NAME}/{name}")


def _move_dense_nodes(
    graph: ir.Graph,
    dense: ir.Graph,
    outer_values: Mapping[ir.Value, ir.Value],
    common: dict[ir.Node, ir.Node],
    outputs: Sequence[ir.Value],
    names: _NameScope,
) -> ir.Graph:
    """Move the nodes of `dense` that are not in `common` to a branch with `outputs` that reads `outer_values`."""
    common_nodes, replacements = set(common.values()), dict(outer_values)
    nodes = [node for node in dense if node not in common_nodes]
    dense.outputs.clear()
    for value in (old for old, new in outer_values.items() if old is new):  # only `dense` reads these initializers
        replacements[value] = ir.Value(
            name=value.name, type=value.type, shape=value.shape, const_value=value.const_value
        )
        set_value_info(replacements[value], get_value_info(value))
        replacements[value].name = names.make_name(f"dense/{value.name}")
        graph.register_initializer(replacements[value])
    for node, match in common.items():
        replacements.update(zip(match.outputs, node.outputs, strict=True))
    detach_nodes(iter_nodes(common_nodes))
    _replace_inputs(nodes, replacements)
    branch = _move_to_branch(dense, nodes, outputs, "dense")
    for scope in iter_graphs(branch):
        for item in (*list_values(scope), *scope):
            item.name = item.name and names.make_name(f"dense/{item.name}")
    return branch


def _localize_constants(branch: ir.Graph, builder: Builder, names: _NameScope) -> None:
    """Give `branch` one Constant for each distinct small constant that it reads, and remove the unused originals.

    onnxruntime merges equal constants only in the main graph, and needs that to merge equal nodes. Its shape inference
    does not read the constants of an outer graph from within `branch`.
    """
    originals: dict[ir.Value, None] = {}
    for node in branch:
        for index, value in enumerate(node.inputs):
            if value is None or not (
                value.is_initializer() or getattr(value.producer(), "op_type", None) == "Constant"
            ):
                continue
            array = get_value_info(value).array
            if array is not None and array.size <= _MAX_LOCAL_CONSTANT_SIZE and not value.is_graph_input():
                node.replace_input_with(index, builder.constant(array, get_dtype(value)))
                originals[value] = None
    for index, node in enumerate(builder.nodes):
        node.name = node.outputs[0].name = names.make_name(f"{branch.name}/Constant_{index}")
    branch.insert_before(branch[0], builder.nodes)
    for value in (value for value in originals if not is_used(value)):
        if (producer := value.producer()) is None:
            del value.graph.initializers[value.name]  # type: ignore[union-attr, arg-type]
        elif producer.graph is not None:
            producer.graph.remove(producer)


def _list_results(graph: ir.Graph, suffix: Collection[ir.Node], branch_nodes: Collection[ir.Node]) -> list[ir.Value]:
    """Return the outputs of `branch_nodes` that `suffix` reads or that are outputs of `graph`."""
    consumed = (*graph.outputs, *(value for node in suffix for value in _list_inputs(node)))
    return [value for value in dict.fromkeys(consumed) if value.producer() in branch_nodes]


def _detach_results(
    graph: ir.Graph, results: Sequence[ir.Value], suffix: Iterable[ir.Node], names: _NameScope
) -> list[ir.Value]:
    """Return a new value for each of `results`, which takes its name and its uses by `suffix` and `graph.outputs`."""
    outputs = {}
    for value in results:
        output = outputs[value] = ir.Value(name=value.name, type=ir.TensorType(get_dtype(value)), shape=value.shape)
        set_value_info(output, get_value_info(value))
        output.doc_string = value.doc_string
        output.metadata_props.update(value.metadata_props)
        value.name = names.make_name(f"packed/{value.name}")
    _replace_inputs(suffix, outputs)
    for index, value in enumerate(list(graph.outputs)):
        graph.outputs[index] = outputs.get(value, value)
    return list(outputs.values())


def _add_dispatch(graph: ir.Graph, dense: ir.Graph, key_flags: Sequence[KeyFlags], config: TargetConfig) -> None:
    """Move the nodes in which two graphs differ into the branches of an If, unless their results do not correspond.

    Args:
        graph: The unpadded graph, which receives the If.
        dense: The same graph, converted without unpadding. Its nodes are moved out.
        key_flags: The unmasked keys of every region of `graph`. If no key is masked, both graphs compute the same.
        config: The target of both conversions.
    """
    if (outer_values := _map_outer_values(graph, dense)) is None:
        return
    mask_nodes = _find_ancestors(flags.is_unmasked for flags in key_flags)
    prefix, suffix = _split_common_nodes(graph, dense, mask_nodes)
    outer_nodes, dense_outer_nodes = {*prefix, *suffix}, {*prefix.values(), *suffix.values()}
    condition_nodes = mask_nodes - outer_nodes
    packed_nodes = dict.fromkeys(node for node in graph if node not in outer_nodes and node not in condition_nodes)
    results = _list_results(graph, suffix, packed_nodes)
    dense_results = _list_results(dense, suffix.values(), set(dense) - dense_outer_nodes)
    if (
        not results
        or [value.name for value in results] != [value.name for value in dense_results]
        or any(get_value_info(value).dtype is None for value in (*results, *dense_results))
        or any("NonZero" in node.op_type for node in condition_nodes)  # a mask depends on packed layers
    ):
        return
    builder, names = Builder(config), _NameScope(get_main_graph(graph))
    condition = _build_condition(builder, key_flags)
    for index, node in enumerate(builder.nodes):
        node.name = node.outputs[0].name = names.make_name(f"{DISPATCH_NAME}/{node.op_type}_{index}")
    outputs = _detach_results(graph, results, suffix, names)
    branches = {
        "then_branch": _move_to_branch(graph, list(packed_nodes), results, "packed"),
        "else_branch": _move_dense_nodes(graph, dense, outer_values, prefix | suffix, dense_results, names),
    }
    for branch in branches.values():
        _localize_constants(branch, Builder(config), names)
    attributes = ir.convenience.convert_attributes(branches)
    dispatch = ir.Node("", "If", [condition], attributes, outputs=outputs, name=names.make_name(DISPATCH_NAME))
    graph.extend([*builder.nodes, dispatch])
    graph.sort()


def add_dispatches(groups: Mapping[ir.Graph, Sequence[KeyFlags]], dense: ir.Graph, config: TargetConfig) -> None:
    """Add an If to each unpadded graph in `groups`. `dense` is the main graph as `config` converts it with padding."""
    dense_scopes = {_get_scope_key(scope): scope for scope in iter_scopes(dense)}
    for graph, key_flags in groups.items():
        if (dense_scope := dense_scopes.get(_get_scope_key(graph))) is not None:
            _add_dispatch(graph, dense_scope, key_flags, config)
