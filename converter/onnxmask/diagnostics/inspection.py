"""Collection of findings: the faults of the source model, and whether the conversion repaired them."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from onnxmask.diagnostics.cost_model import estimate_cost
from onnxmask.diagnostics.faults import DATA_DEPENDENT_MESSAGE, diagnose_node, get_data_dtype, is_mask_node
from onnxmask.diagnostics.hazards import Hazard, find_hazard
from onnxmask.diagnostics.quantized_padding import find_padded_ranges, is_dynamic_quantizer
from onnxmask.errors import ModelError
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import get_node_label, get_operator, get_subgraphs, is_foreign, iter_nodes
from onnxmask.graph.op_types import MASK_AND_FILL_OPS
from onnxmask.passes.functions import INLINED_FROM_KEY
from onnxmask.passes.static_shapes import find_unpaddable_selection
from onnxmask.report import NOTHING_UNPADDED, Declined, DeclineKind, Finding, FindingKind
from onnxmask.rewriter.builder import BUILT_KEY
from onnxmask.rewriter.failures import UNEXPECTED_ERRORS
from onnxmask.rewriter.graph_rewriter import GraphRewriter
from onnxmask.rewriter.registry import PASSES, RULES, Rule
from onnxmask.rules.faults import find_faults
from onnxmask_ops.operators import OPERATORS

_PAD_TO_PASS = "pad_to"
_UNPAD_PASS = "unpad"
_FROZEN_MASK_REMEDY = "export it with the mask built from the input's size, not from a Python number"


def get_node_scopes(graph: ir.Graph, path: tuple[str, ...] = ()) -> dict[ir.Node, str]:
    """Map each node under `graph` to a description of its enclosing function or subgraphs.

    `path` describes the nodes that enclose `graph` itself.
    """
    scopes = {}
    for node in graph:
        function = node.metadata_props.get(INLINED_FROM_KEY)
        scopes[node] = f"function {function}" if function else " > ".join(path)
        for subgraph in get_subgraphs(node):
            scopes |= get_node_scopes(subgraph, (*path, f"{node.op_type} {get_node_label(node)!r}"))
    return scopes


def _find_unfixed_shape_indices(findings: list[Finding]) -> list[int]:
    return [index for index, finding in enumerate(findings) if finding.kind == FindingKind.SHAPE and not finding.fixed]


class _RemainingFault(NamedTuple):
    """A fault of a node in the converted model."""

    node: ir.Node
    kind: FindingKind
    reason: str
    why_not: str
    origins: list[ir.Node]  # the source nodes that it replaced and that had this kind of fault


class Inspector:
    """Records the faults of the source nodes during rewriting, and compares them with the faults that remain."""

    def __init__(
        self, rewriter: GraphRewriter, nodes_with_body: Collection[ir.Node], active_names: Collection[str]
    ) -> None:
        """Prepare to inspect a graph.

        Args:
            rewriter: The rewriter of the graph, before any rewrite.
            nodes_with_body: The source's onnxmask nodes that had a function body.
            active_names: The names of the enabled rules and passes.
        """
        self._rewriter, self._source_nodes_with_body, self._active_names = rewriter, nodes_with_body, active_names
        self._source_faults: dict[ir.Node, list[tuple[FindingKind, str]]] = {}
        self._hazards: dict[ir.Node, Hazard] = {}
        self._quantizers: list[ir.Node] = []
        self._costs: dict[ir.Node, tuple[float, float]] = {}
        self._scopes = get_node_scopes(rewriter.graph)

    def inspect_node(self, node: ir.Node) -> None:
        """Record the faults and hazards of `node`, if it is a source node that was not inspected yet."""
        if BUILT_KEY not in node.meta and node not in self._source_faults:
            self._source_faults[node] = list(
                diagnose_node(node, self._rewriter.config, node in self._source_nodes_with_body)
            )
            # Verification inspects a copy with `max_steps` set. A hazard does not make onnxruntime a bad reference.
            if self._rewriter.max_steps is None:
                if hazard := find_hazard(node, self._rewriter.config):
                    self._hazards[node] = hazard
                if is_dynamic_quantizer(node):
                    self._quantizers.append(node)
                with contextlib.suppress(*UNEXPECTED_ERRORS):  # a malformed node has no estimate
                    if cost := estimate_cost(node):
                        self._costs[node] = cost

    def collect_findings(self, nodes_with_body: Collection[ir.Node]) -> tuple[list[Finding], list[Finding]]:
        """Return the findings, and the problems that remain after conversion.

        `nodes_with_body` are the converted model's onnxmask nodes that have a function body.
        """
        remaining = list(self._iter_remaining_faults(nodes_with_body))
        findings = [
            *self._iter_source_findings(remaining),
            *self._iter_hazard_findings(),
            *self._iter_slow_findings(),
            *self._iter_introduced_findings(remaining),
        ]
        problems = list(self._iter_problems(remaining))
        self._add_pad_to_hints(findings, problems)
        if problem := self._find_unpad_problem():
            findings.append(problem)
            problems.append(problem)
        return findings, problems

    def _find_unpad_problem(self) -> Finding | None:
        """Return a finding with the reason for the first decline if --unpad was requested and rewrote nothing."""
        rewriter = self._rewriter
        is_requested = rewriter.config.unpad and _UNPAD_PASS in self._active_names and rewriter.max_steps is None
        if not is_requested or any(step.rule.name == _UNPAD_PASS for step in rewriter.steps):
            return None
        for (node, name), declined in rewriter.declined.items():
            if name == _UNPAD_PASS:
                return self._make_finding(node, FindingKind.SLOW, NOTHING_UNPADDED, False, declined.reason)
        return Finding(FindingKind.SLOW, rewriter.graph.name or "", "graph", NOTHING_UNPADDED)

    def _add_pad_to_hints(self, findings: list[Finding], problems: list[Finding]) -> None:
        """Suggest --pad-to if it would succeed. Otherwise report once why it declines."""
        rewriter = self._rewriter
        declines = (declined for (_, name), declined in rewriter.declined.items() if name == _PAD_TO_PASS)
        declined = next(declines, None)
        if declined and rewriter.config.pad_to is not None:
            for finding_list in (findings, problems):
                self._add_decline_reason(finding_list, declined)
        unfixed_indices = _find_unfixed_shape_indices(findings)
        if not unfixed_indices or rewriter.config.pad_to is not None or rewriter.max_steps is not None:
            return
        with contextlib.suppress(ModelError, *UNEXPECTED_ERRORS):  # a failed hint must not fail the conversion
            if declined := find_unpaddable_selection(rewriter.graph, rewriter.config):
                self._add_decline_reason(findings, declined)
                return
            for index in unfixed_indices:
                findings[index] = replace(findings[index], why_not="--pad-to N makes it static")

    def _add_decline_reason(self, findings: list[Finding], declined: Declined) -> None:
        """Attach the reason to the unfixed shape finding on its node, else to the first one, else to a new finding."""
        assert declined.ir_node is not None
        new_finding = self._make_finding(
            declined.ir_node, FindingKind.SHAPE, DATA_DEPENDENT_MESSAGE, False, declined.reason
        )
        unfixed_indices = _find_unfixed_shape_indices(findings)
        if unfixed_indices:
            index = next(
                (index for index in unfixed_indices if findings[index].node == new_finding.node), unfixed_indices[0]
            )
            findings[index] = replace(findings[index], why_not=declined.reason)
        else:
            findings.append(new_finding)

    def _make_finding(self, node: ir.Node, kind: FindingKind, reason: str, fixed: bool, why_not: str = "") -> Finding:
        origin = self._rewriter.get_origins(node)[0]
        return Finding(
            kind, get_node_label(origin), get_operator(origin), reason, self._scopes.get(origin, ""), fixed, why_not
        )

    def _iter_remaining_faults(self, nodes_with_body: Collection[ir.Node]) -> Iterator[_RemainingFault]:
        rewriter = self._rewriter
        decline_reasons: dict[ir.Node, list[str]] = defaultdict(list)
        for (node, name), declined in rewriter.declined.items():
            if name not in PASSES and declined.reason not in decline_reasons[node]:
                decline_reasons[node].append(declined.reason)
        for node in iter_nodes(rewriter.graph):
            for kind, reason in diagnose_node(node, rewriter.config, node in nodes_with_body):
                reasons = () if kind == FindingKind.SHAPE else decline_reasons.get(node, ())
                why_not = "; ".join(other for other in reasons if other != reason)
                origins = [
                    origin for origin in rewriter.get_origins(node) if kind in dict(self._source_faults.get(origin, ()))
                ]
                yield _RemainingFault(node, kind, reason, why_not, origins)

    def _iter_source_findings(self, remaining: list[_RemainingFault]) -> Iterator[Finding]:
        unfixed = {(origin, fault.kind): fault.why_not for fault in remaining for origin in fault.origins}
        for node, faults in self._source_faults.items():
            for kind, reason in faults:
                why_not = _FROZEN_MASK_REMEDY if kind == FindingKind.FROZEN else unfixed.get((node, kind))
                yield self._make_finding(node, kind, reason, why_not is None, why_not or "")

    def _iter_hazard_findings(self) -> Iterator[Finding]:
        for node, (kind, reason, remedy) in self._hazards.items():
            yield self._make_finding(node, kind, reason, False, remedy)
        if self._quantizers:
            for node, (kind, reason, remedy), is_fixed in find_padded_ranges(self._quantizers, self._rewriter):
                yield self._make_finding(node, kind, reason, is_fixed, remedy)

    def _iter_slow_findings(self) -> Iterator[Finding]:
        """Yield a finding for each node that a performance rule rewrote, or that an unrequested pass would speed up."""
        reasons: dict[ir.Node, str] = {}
        for rule, node in self._rewriter.steps:
            if isinstance(rule, Rule) and rule.slow:
                reasons.setdefault(self._rewriter.get_origins(node)[0], rule.slow)
        total_cost = sum(cost for cost, _ in self._costs.values())
        for node, reason in reasons.items():
            if not is_foreign(node):
                finding = self._make_finding(node, FindingKind.SLOW, reason, True)
                may_repeat = "Loop " in finding.where or "Scan " in finding.where  # the trip count is unknown
                if total_cost and node in self._costs and not may_repeat:
                    finding = replace(finding, work_share=min(1.0, self._costs[node][1] / total_cost))
                yield finding
        for (node, _), declined in self._rewriter.declined.items():
            if declined.kind == DeclineKind.ADVICE:
                yield self._make_finding(node, FindingKind.SLOW, declined.reason, False)

    def _iter_introduced_findings(self, remaining: list[_RemainingFault]) -> Iterator[Finding]:
        """Yield a finding for each fault that the source did not have."""
        for node, kind, reason, why_not, origins in remaining:
            if not origins and kind not in (FindingKind.SHAPE, FindingKind.FROZEN):
                yield self._make_finding(node, kind, f"after conversion: {reason}", False, why_not)

    def _iter_problems(self, remaining: list[_RemainingFault]) -> Iterator[Finding]:
        """Yield the remaining faults that onnxmask is responsible for."""
        skipped_operators = {
            name for rule in RULES.values() if rule.name not in self._active_names for name in rule.op_types
        }
        operators_in_scope = MASK_AND_FILL_OPS | OPERATORS.keys() | skipped_operators
        declined_nodes = {node for node, name in self._rewriter.declined if name not in PASSES}
        is_padded = self._rewriter.config.pad_to is not None and _PAD_TO_PASS in self._active_names
        for node, kind, reason, why_not, _ in remaining:
            if kind in (FindingKind.LOAD, FindingKind.RUN):
                is_registered = kind in dict(find_faults(node, self._rewriter.config))
                is_problem = (
                    is_registered
                    or get_operator(node) in operators_in_scope
                    or BUILT_KEY in node.meta
                    or node in declined_nodes
                )
            elif kind == FindingKind.OFF_GPU:
                is_problem = is_mask_node(node) and get_data_dtype(node) != T.STRING
            else:
                is_problem = kind == FindingKind.SHAPE and is_padded
            if is_problem:
                yield self._make_finding(node, kind, reason, False, why_not)
