"""Applies rules and passes. They only build new nodes; the rewriter inserts those and removes the old ones."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxmask.analysis.shape_inference import infer_node, init_subgraph_info
from onnxmask.analysis.value_info import get_value_info, set_value_info
from onnxmask.errors import InternalError, ModelError
from onnxmask.graph.nodes import (
    UnknownError,
    detach_nodes,
    get_node_label,
    get_operator,
    get_subgraphs,
    is_used,
    iter_all_inputs,
    iter_graphs,
    list_values,
)
from onnxmask.logs import get_elapsed_ms, logger
from onnxmask.report import Declined
from onnxmask.rewriter.builder import BUILT_KEY, Builder, OpsetTooOldError, TargetConfig
from onnxmask.rewriter.failures import UNEXPECTED_ERRORS, MalformedNodeError, classify_error, decline_failure
from onnxmask.rewriter.registry import ANY_OP_TYPE, LINEAGE_KEY, Pass, Region, Rule, get_lineage


class RewriteStep(NamedTuple):
    """One applied rewrite, and the node that it replaced."""

    rule: Rule | Pass
    node: ir.Node


class OptionalPassError(Exception):
    """A pass that no option requested could not finish. The graph may be partly rewritten."""

    def __init__(self, declined: Declined) -> None:
        self.declined = declined


class GraphRewriter:
    """Rewrites one graph in place, keeps its value info up to date, and records each rewrite and decline."""

    def __init__(self, graph: ir.Graph, config: TargetConfig, max_steps: int | None = None) -> None:
        """Prepare to apply at most `max_steps` rewrites for `config` to `graph`, whose inputs must have value info."""
        self.graph, self.config, self.max_steps = graph, config, max_steps
        self.steps: list[RewriteStep] = []
        self.declined: dict[tuple[ir.Node, str], Declined] = {}  # by node and rule name
        self.notes: list[str] = []
        self.zeroed_outputs: list[str] = []
        self._cache: dict[Any, Any] = {}
        self._origins: dict[ir.Node, tuple[ir.Node, ...]] = {}
        self._auxiliary_nodes: set[ir.Node] = set()  # added by passes; optional rules' declines there are not reported
        self._rules = _index_rules(())  # by operator, in the order in which they are tried
        self._needs_retry = False
        self._on_visit: Callable[[ir.Node], None] | None = None
        self._inferred: dict[ir.Node, str] = {}  # the operator of each node whose value info is up to date
        self._initialized_subgraphs: set[ir.Graph] = set()
        self._name_counts: dict[str | None, int] = {}
        for scope in iter_graphs(graph):
            self._mark_inferred(node for node in scope if BUILT_KEY in node.meta)
            self._name_counts.update(dict.fromkeys((item.name for item in (*list_values(scope), *scope)), 1))

    def get_origins(self, node: ir.Node) -> tuple[ir.Node, ...]:
        """Return the source nodes that `node` derives from, starting with the one that it replaced."""
        return self._origins.get(node, (node,))

    def apply_rules(self, rules: Iterable[Rule], on_visit: Callable[[ir.Node], None] | None = None) -> None:
        """Apply `rules` until none fires. `on_visit` receives each node after shape inference and before any rule."""
        self._rules, self._on_visit = _index_rules(rules), on_visit
        step_count, is_first_sweep = None, True
        while step_count != len(self.steps):
            step_count, self._cache, self._needs_retry = len(self.steps), {}, False
            self._sweep_graph(self.graph)
            if is_first_sweep and self._needs_retry:
                step_count = None
            is_first_sweep = False

    def apply_pass(self, graph_pass: Pass) -> None:
        """Apply `graph_pass`. Call this after `apply_rules`, which leaves the value info up to date.

        Raises:
            OptionalPassError: The pass failed, and no option requested it.
        """
        try:
            try:
                self._apply_regions(graph_pass)
            except UNEXPECTED_ERRORS as error:
                raise classify_error(error, self.graph, self.config.opset, graph_pass.name) from error
        except (MalformedNodeError, InternalError, OpsetTooOldError) as error:
            if graph_pass.is_requested(self.config):
                raise
            if isinstance(error, OpsetTooOldError):
                declined = Declined(error.format_reason(self.config.opset))
            else:
                declined = decline_failure(error)
            declined = dataclasses.replace(declined, rule=graph_pass.name, node=self.graph.name or "")
            raise OptionalPassError(declined) from error

    def invalidate_assumptions(self) -> None:
        """Schedule shape inference for every new node, since rules may set value info that inference cannot derive."""
        for node in self._origins:
            self._inferred.pop(node, None)

    def _sweep_graph(self, graph: ir.Graph) -> None:
        for node in list(graph):
            self._visit_node(node)

    def _visit_node(self, node: ir.Node) -> None:
        """Apply the first rule that fires on `node`, and visit the nodes that replace it."""
        if node.graph is None:
            return
        operator = self._inferred.get(node) or self._infer_node(node)
        if self._on_visit:
            try:
                self._on_visit(node)
            except UNEXPECTED_ERRORS as error:
                raise classify_error(error, node, self.config.opset, None) from error
        for rule in self._rules.get(operator) or self._rules[ANY_OP_TYPE]:
            if node.inputs or operator in rule.op_types:
                new_nodes = self._apply_rule(rule, node)
                if new_nodes is not None:
                    for new_node in new_nodes:
                        self._visit_node(new_node)
                    return

    def _infer_node(self, node: ir.Node) -> str:
        """Rewrite the subgraphs of `node`, update the value info of its outputs, and return its operator."""
        subgraphs = get_subgraphs(node)
        for graph in subgraphs:
            if graph not in self._initialized_subgraphs:
                self._initialized_subgraphs.add(graph)
                init_subgraph_info(graph, node, self.config.opset)
            self._sweep_graph(graph)
        old_infos = [get_value_info(value) for value in node.outputs]
        infer_node(node, self.config.opset)
        for value, old in zip(node.outputs, old_infos, strict=True):
            new = get_value_info(value)
            if (old.dtype, old.shape, old.symbolic_value) != (new.dtype, new.shape, new.symbolic_value):
                self._invalidate_consumers(value)
        operator = get_operator(node)
        if not subgraphs:
            self._inferred[node] = operator
        return operator

    def _mark_inferred(self, nodes: Iterable[ir.Node]) -> None:
        self._inferred.update({node: get_operator(node) for node in nodes if not get_subgraphs(node)})

    def _invalidate_consumers(self, value: ir.Value) -> None:
        for node, _ in value.uses():
            self._inferred.pop(node, None)

    def _record_step(self, rule: Rule | Pass, node: ir.Node, start_time: float) -> None:
        self.steps.append(RewriteStep(rule, node))
        label, elapsed_ms = get_node_label(node), get_elapsed_ms(start_time)
        logger.debug("applied %s at %r (%s) in %.2f ms", rule.name, label, node.op_type, elapsed_ms)

    def _record_decline(self, rule_name: str, node: ir.Node, declined: Declined, start_time: float) -> None:
        if self.declined.get((node, rule_name)) != declined:  # later sweeps usually repeat it
            label, elapsed_ms = get_node_label(node), get_elapsed_ms(start_time)
            logger.debug(
                "declined %s at %r (%s) in %.2f ms: %s", rule_name, label, node.op_type, elapsed_ms, declined.reason
            )
        self.declined[node, rule_name] = declined

    def _apply_rule(self, rule: Rule, node: ir.Node) -> list[ir.Node] | None:
        """Try `rule` on `node`, and return the new nodes if it fired.

        A rule is never tried on a node that derives from its own result, so rules cannot undo each other forever.
        """
        if len(self.steps) == self.max_steps or (not rule.phase.is_lowering and rule in get_lineage(node)):
            return None
        builder, start_time = Builder(self.config, self._cache), time.perf_counter()
        result = _call_rule(rule, node, builder)
        if result is None or isinstance(result, Declined):
            detach_nodes(builder.nodes)
            if result is not None and not (rule.phase.is_optional and node in self._auxiliary_nodes):
                self._record_decline(rule.name, node, result, start_time)
                self._needs_retry |= result.retry
            return None
        if any(map(is_used, node.outputs[len(result) :])):
            label = get_node_label(node)
            raise ModelError(f"node {label!r}: {get_operator(node)} has {len(result)} outputs, not {len(node.outputs)}")
        self._record_step(rule, node, start_time)
        self.notes += builder.notes
        for new_node in builder.nodes:
            new_node.meta[LINEAGE_KEY] = (*get_lineage(node), rule)
        pairs = zip(node.outputs, result, strict=False)
        return self._replace_node(node, {old: new for old, new in pairs if new is not None and is_used(old)}, builder)

    def _apply_regions(self, graph_pass: Pass) -> None:
        start_time = time.perf_counter()
        for result in graph_pass.find_regions(self.graph, self.config):
            if isinstance(result, Declined):
                if result.ir_node is None:
                    raise TypeError("a pass must yield Declined(reason, ir_node=node)")
                self._record_decline(graph_pass.name, result.ir_node, result, start_time)
            elif len(self.steps) == self.max_steps:
                detach_nodes(result.builder.nodes)
                return  # a pass may yield the same region until it is replaced
            else:
                self._record_step(graph_pass, result.node, start_time)
                if result.note:
                    self.notes.append(result.note)
                self.zeroed_outputs += result.zeroed_outputs
                self._replace_region(result)
                self.apply_rules(())  # updates the value info
            start_time = time.perf_counter()

    def _replace_uses(self, replacements: Mapping[ir.Value, ir.Value], builder: Builder) -> list[ir.Value]:
        """Move the name and the uses of each old value in `replacements` to its new value. Return the new values."""
        unclaimed, new_values = {value for node in builder.nodes for value in node.outputs}, []
        for old, new in replacements.items():
            if new not in unclaimed and old.is_graph_output():
                new = builder.Identity(new)
                unclaimed.add(new)
            if new in unclaimed:
                unclaimed.remove(new)
                _copy_value_metadata(old, new)
            self._invalidate_consumers(old)
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            new_values.append(new)
        return new_values

    def _replace_node(
        self, node: ir.Node, replacements: Mapping[ir.Value, ir.Value], builder: Builder
    ) -> list[ir.Node]:
        """Replace `node` with the used nodes of `builder`, and return those."""
        assert node.graph is not None
        new_values = self._replace_uses(replacements, builder)
        new_nodes = _prune_unused_nodes(builder.nodes)
        root = next((value.producer() for value in new_values if value.producer() in new_nodes), None)
        if root is not None and root.name is None and node.name:
            _copy_node_metadata(node, root)
        unnamed_nodes = [new_node for new_node in new_nodes if new_node is not root or new_node.name != node.name]
        self._assign_names(unnamed_nodes, new_nodes, get_node_label(node))
        node.graph.insert_before(node, new_nodes)
        removed_nodes = self._remove_dead_nodes(node)
        origins = tuple(dict.fromkeys(origin for removed in removed_nodes for origin in self.get_origins(removed)))
        self._mark_inferred(new_nodes)
        self._origins.update(dict.fromkeys(new_nodes, origins))
        return new_nodes

    def _replace_region(self, region: Region) -> None:
        for name, value in region.outputs.items():
            if name in self._name_counts:
                raise ModelError(f"cannot add the output {name!r}: the model already uses that name")
            self._name_counts[name], value.name = 1, name
            self.graph.outputs.append(value)
        self._replace_uses({old: new for old, new in region.values.items() if is_used(old)}, region.builder)
        new_nodes, originals = _prune_unused_nodes(region.builder.nodes), region.builder.copies
        self._assign_names(new_nodes, new_nodes, get_node_label(region.node))
        (self.graph if region.graph is None else region.graph).extend(new_nodes)
        for node in filter(None, (*(old.producer() for old in region.values), *originals.values())):
            self._remove_dead_nodes(node, keep_subgraphs=False)
        self.graph.sort()
        copies = {original: copy for copy, original in originals.items() if copy.graph is not None}
        for node in new_nodes:
            self._origins[node] = self.get_origins(originals.get(node, region.node))
        self._auxiliary_nodes.update(node for node in new_nodes if node not in originals and not node.domain)
        for original, copy in copies.items():
            if original.graph is None and original.name:
                _copy_node_metadata(original, copy)

    def _assign_names(self, unnamed_nodes: Sequence[ir.Node], new_nodes: Sequence[ir.Node], prefix: str) -> None:
        """Give unique names that start with `prefix` to `unnamed_nodes`, and to the values of `new_nodes`."""
        for node in unnamed_nodes:
            node.name = self._make_unique_name(f"{prefix}: {node.name}" if node.name else f"{prefix}/{node.op_type}")
        for node in new_nodes:
            for value in node.outputs:
                value.name = value.name or self._make_unique_name(f"{prefix}/{node.op_type}_output")
            for body in get_subgraphs(node):
                # The names that onnx-ir generates in a subgraph may collide with those of the outer scopes.
                for item in (*list_values(body), *body):
                    item.name = self._make_unique_name(f"{prefix}/body")

    def _make_unique_name(self, base_name: str) -> str:
        name = base_name
        while name in self._name_counts:
            self._name_counts[base_name] += 1
            name = f"{base_name}_{self._name_counts[base_name]}"
        self._name_counts[name] = 1
        return name

    def _remove_dead_nodes(self, root: ir.Node, keep_subgraphs: bool = True) -> list[ir.Node]:
        """Remove `root` if it is unused, and the nodes and initializers that only it used. Return the removed nodes."""
        removed_nodes, pending = [], [root]
        while pending:
            node = pending.pop()
            if node.graph is None or any(map(is_used, node.outputs)):
                continue
            inputs = list(iter_all_inputs(node))
            if node is root and keep_subgraphs and get_subgraphs(node):
                detach_nodes([node])  # the replacement may reuse its subgraphs
            else:
                detach_nodes([node, *(inner for graph in get_subgraphs(node) for inner in graph.all_nodes())])
            node.graph.remove(node)
            removed_nodes.append(node)
            for value in inputs:
                if (producer := value.producer()) is not None:
                    pending.append(producer)
                elif value.is_initializer() and not (is_used(value) or value.is_graph_input()):
                    del value.graph.initializers[value.name]  # type: ignore[union-attr, arg-type]
        return removed_nodes


def _index_rules(rules: Iterable[Rule]) -> dict[str, list[Rule]]:
    """Return the `rules` to try for each operator: its own, then those for any operator, with extensions' last."""
    rules_by_operator = defaultdict(list)
    for rule in rules:
        for operator in rule.op_types:
            rules_by_operator[operator].append(rule)
    wildcard_rules = rules_by_operator.pop(ANY_OP_TYPE, [])
    return {
        operator: sorted([*operator_rules, *wildcard_rules], key=lambda rule: rule.is_extension)
        for operator, operator_rules in {**rules_by_operator, ANY_OP_TYPE: []}.items()
    }


def _call_rule(rule: Rule, node: ir.Node, builder: Builder) -> list[ir.Value | None] | Declined | None:
    """Return the result of `rule` on `node`. An exception becomes a `Declined`, since the graph is still unchanged."""
    try:
        result = rule.rewrite(node, builder)
        if result is None or isinstance(result, Declined):
            return result
        return [result] if isinstance(result, ir.Value) else list(result)
    except UnknownError as error:
        return Declined(str(error))
    except OpsetTooOldError as error:
        if rule.phase.is_optional:
            return Declined(error.format_reason(builder.config.opset))
        error.node = error.node or node
        raise
    except UNEXPECTED_ERRORS as error:
        failure = classify_error(error, node, builder.config.opset, rule.name)
        if isinstance(failure, MalformedNodeError | InternalError):
            return decline_failure(failure)
        raise


def _prune_unused_nodes(nodes: Sequence[ir.Node]) -> list[ir.Node]:
    """Detach the `nodes` whose outputs are unused, and return the others."""
    used_nodes = []
    for node in reversed(nodes):
        if any(map(is_used, node.outputs)):
            used_nodes.append(node)
        else:
            detach_nodes([node])
    return used_nodes[::-1]


def _copy_node_metadata(old: ir.Node, new: ir.Node) -> None:
    new.name, new.doc_string = old.name, old.doc_string
    new.metadata_props.update(old.metadata_props)


def _copy_value_metadata(old: ir.Value, new: ir.Value) -> None:
    """Copy the name, type and metadata of `old` to `new`, and its shape unless `new` has one."""
    new.name, new.type, new.doc_string = old.name, old.type, old.doc_string
    new.shape = old.shape if new.shape is None else new.shape
    new.metadata_props.update(old.metadata_props)
    old_info, new_info = get_value_info(old), get_value_info(new)
    if new_info.shape is None:
        set_value_info(new, dataclasses.replace(new_info, shape=old_info.shape, dtype=new_info.dtype or old_info.dtype))
