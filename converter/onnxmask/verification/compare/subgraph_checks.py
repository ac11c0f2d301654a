"""Checks each rewritten subgraph in isolation, on the source's intermediate values and on overridden masks."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxmask.errors import ModelError
from onnxmask.graph.nodes import get_node_label, get_operator, get_present_inputs, iter_nodes
from onnxmask.verification.arrays import ValueMap, is_empty, is_informative
from onnxmask.verification.compare import partitioning
from onnxmask.verification.compare.comparator import Comparator
from onnxmask.verification.compare.input_overrides import MAX_SEARCH_NODE_COUNT, InputOverride, generate_overrides
from onnxmask.verification.compare.partitioning import Partitioner, SubgraphPair
from onnxmask.verification.compare.subgraph_runner import CannotLoadError, SubgraphRunner
from onnxmask.verification.graph_queries import is_constant, list_consumed_values
from onnxmask.verification.inputs.coverage import MaskCoverage
from onnxmask.verification.inputs.dependencies import is_controllable
from onnxmask.verification.reference import rounding
from onnxmask.verification.reference.override_registry import list_override_dependencies
from onnxmask.verification.reference.perturbation import Perturbation, create_perturbations
from onnxmask.verification.reference.runner import ReferenceRunner
from onnxmask_ops.operators import OPERATORS

_MIN_OVERRIDE_SIZE = 8  # elements needed to mix a mask, or to reach a threshold from both sides


class SubgraphMismatch(NamedTuple):
    """A difference between the two subgraphs of a pair."""

    text: str
    values: ValueMap  # the inputs of the pair
    override_description: str | None  # None if the inputs were not overridden


@dataclass
class SubgraphCheck:
    """Compares the two subgraphs of one pair, and tracks whether the runs have exercised them."""

    pair: SubgraphPair
    reference: ReferenceRunner
    source: Partitioner
    engines: dict[str, SubgraphRunner]  # by message suffix
    comparator: Comparator
    is_isolated: bool  # if false, only the end-to-end comparison covers the pair

    def __post_init__(self) -> None:
        subgraph, dependencies = self.pair.source, self.reference.dependencies
        self._source_nodes = list(iter_nodes(subgraph.nodes))
        self._produced = {value for node in self._source_nodes for value in node.outputs}
        override_inputs = [
            value for node in self._source_nodes for value in list_override_dependencies(node, self.reference.model)
        ]
        converted_inputs = [
            self.source.values[str(value.name)] for value in self.pair.converted.inputs if not is_constant(value)
        ]
        self._inputs = [
            value
            for value in dict.fromkeys([*subgraph.inputs, *override_inputs, *converted_inputs])
            if value.graph is self.reference.model.graph
        ]
        signatures = {partitioning.compute_signature(node) for node in iter_nodes(self.pair.converted.nodes)}
        changed = [node for node in self._source_nodes if partitioning.compute_signature(node) not in signatures]
        self._unexecuted = {
            node for node in changed if node not in self.source.order and get_operator(node) != "Constant"
        }
        consumed = [value for node in changed for value in get_present_inputs(node)]
        self.masks = [
            mask for mask in dependencies.find_upstream_masks(consumed, MAX_SEARCH_NODE_COUNT) if is_controllable(mask)
        ]
        masks = dependencies.find_upstream_masks([*consumed, *self._inputs], MAX_SEARCH_NODE_COUNT)
        self._overrides = (
            list(generate_overrides(self.pair, self._inputs, masks, dependencies, self.source))
            if self.is_isolated
            else []
        )
        self._overridden_values = [value for override in self._overrides for value in override.transforms]
        self._coverage = MaskCoverage()
        self._has_arithmetic = any(map(rounding.is_arithmetic, subgraph.nodes))
        self._has_compared = self._has_overridden = False

    @property
    def taps(self) -> list[ir.Value]:
        """Return the intermediate values of the source that `run` needs."""
        if not self.is_isolated:
            return []
        masks = [mask for mask in self.masks if mask not in self._produced and mask.graph is self.reference.model.graph]
        recomputed_inputs = (
            value
            for override in self._overrides
            for node in override.recomputed_nodes
            for value in list_consumed_values(node)
        )
        return [*self._inputs, *masks, *self._overridden_values, *recomputed_inputs]

    def _run_source(
        self, inputs: ValueMap, perturbation: Perturbation | None = None, observed: list[Any] | None = None
    ) -> dict[str, Any]:
        values = ValueMap(inputs)

        def observe(node: ir.Node, results: ValueMap) -> None:
            if observed is not None:
                observed.extend(
                    (node, value, results[value]) for value in node.outputs if self._is_observed(node, value)
                )

        self.reference.interpreter.run(self.pair.source.nodes, values, perturbation, observe)
        return {str(value.name): values[value] for value in self.pair.source.outputs}

    def _is_observed(self, node: ir.Node, value: ir.Value) -> bool:
        return value in self.masks or (node in self._unexecuted and value is node.outputs[0])

    def generate_alternative_outputs(self, values: ValueMap) -> Iterator[dict[str, Any]]:
        """Yield the outputs of the source's subgraph for `values` under each perturbation."""
        for perturbation in (
            create_perturbations() if self.comparator.allows_drift and self.comparator.tolerances else ()
        ):
            with contextlib.suppress(ModelError):
                yield self._run_source(values, perturbation)

    def compute_expected(self, values: ValueMap) -> dict[str, Any]:
        """Return the outputs of the source's subgraph for `values`."""
        return self._run_source(values)

    def _find_difference(self, values: ValueMap, expected: dict[str, Any]) -> str | None:
        constants = ValueMap()
        data = [
            constants[value] if is_constant(value) else values[self.source.values[str(value.name)]]
            for value in self.pair.converted.inputs
        ]
        for mode, engine in self.engines.items():
            try:
                actual = engine(self.pair.converted, data, expected)
            except CannotLoadError:
                self.is_isolated = False
                return None
            except ModelError as error:
                if self.reference.unrepaired.includes_any(self._source_nodes):
                    self.is_isolated = False  # the end-to-end comparison reports the failure
                    return None
                cause = getattr(error, "cause", error)
                return f"{next(iter(expected))!r} cannot be computed, though the source's can: {cause}{mode}"
            if text := self.comparator.find_difference(expected, actual, self.generate_alternative_outputs(values)):
                return text + mode
        return None

    def _compare(self, values: ValueMap, override: InputOverride | None) -> SubgraphMismatch | None:
        observed: list[tuple[ir.Node, ir.Value, Any]] = []
        try:
            if override:
                values = ValueMap(
                    values | {value: transform(values[value]) for value, transform in override.transforms.items()}
                )
                self.reference.interpreter.run(override.recomputed_nodes, values)
            expected = self._run_source(values, observed=observed)
        except ModelError:
            return None
        if text := self._find_difference(values, expected):
            return SubgraphMismatch(text, values, override.description if override else None)
        for node, value, data in observed:
            if value in self.masks:
                self._coverage.record(value, data)
            if not is_empty(data):
                self._unexecuted.discard(node)
        for mask in self.masks:
            if mask in values and mask not in self._produced:
                self._coverage.record(mask, values[mask])
        # A fill of NaN is worth comparing, but arithmetic that gave only NaN is not.
        has_data = is_informative if self._has_arithmetic else lambda data: not is_empty(data)
        self._has_compared |= (
            all(map(has_data, expected.values())) and self.comparator.unstable <= self.comparator.compared
        )
        return None

    def run(self, values: ValueMap) -> SubgraphMismatch | None:
        """Compare the pair on the source's `values`, and return the first mismatch.

        The overrides are applied too, until they have run on large enough tensors and the pair is exercised.
        """
        if not self.is_isolated:
            return None
        overrides = [] if self._has_overridden and self.describe_missing_coverage() is None else self._overrides
        self._has_overridden |= all(
            values[value].size >= _MIN_OVERRIDE_SIZE or not values[value].ndim for value in self._overridden_values
        )
        return next(filter(None, (self._compare(values, override) for override in (None, *overrides))), None)

    def describe_missing_coverage(self) -> str | None:
        """Return why the pair was not exercised, or None if it was."""
        if self.is_isolated and not self._has_compared:
            return "it gave no values to compare"
        unexecuted = (
            self._unexecuted
            if self.is_isolated
            else self._unexecuted & self.reference.find_unexecuted_nodes(self.pair.source.nodes)
        )
        for node in filter(unexecuted.__contains__, self._source_nodes):
            return f"node {get_node_label(node)!r} in its subgraph never ran on any values"
        if self.is_isolated:
            uncovered = [mask for mask in self.masks if not self._coverage.has_seen_both_values(mask)]
            coverage = self._coverage
        else:
            uncovered, coverage = self.reference.list_uncovered_masks(self.masks), self.reference.coverage
        return coverage.describe_missing_value(uncovered[0]) if uncovered else None


def create_checks(
    reference: ReferenceRunner, converted: ir.Model, modes: dict[str, bool], pad_to: int | None, can_isolate: bool
) -> list[SubgraphCheck]:
    """Return a check for each subgraph that differs between the model of `reference` and `converted`.

    `modes` maps a message suffix to whether that way of running uses onnxmask's kernels. `pad_to` is the size of padded
    outputs. Subgraphs run in isolation only if `can_isolate` is true.
    """
    source = Partitioner(reference.model.graph)
    engines = {mode: SubgraphRunner(converted, kernels) for mode, kernels in modes.items()}
    source_nodes = list(iter_nodes(source.order))
    # The reference bypasses these values, so the converted model may hold other data in them.
    bypassed = {value for node in source_nodes for value in list_override_dependencies(node, reference.model)}
    checks = []
    for pair in partitioning.find_differing_pairs(source, Partitioner(converted.graph)):
        nodes = list(iter_nodes(pair.source.nodes))
        value_tolerances, tolerance = rounding.compute_tolerances(nodes), reference.config.tolerance
        tolerances = {
            str(value.name): value_tolerances[value] for value in pair.source.outputs if value in value_tolerances
        }
        if tolerance is not None:
            tolerances = dict.fromkeys(tolerances, tolerance)
        is_too_large = len(nodes) > max(4 * MAX_SEARCH_NODE_COUNT, len(source_nodes) // 2)
        is_isolated = can_isolate and not is_too_large and bypassed.isdisjoint(pair.source.outputs)
        has_kernels = any(get_operator(node) in OPERATORS for node in iter_nodes(pair.converted.nodes))
        pair_engines = {mode: engine for mode, engine in engines.items() if has_kernels or engine.kernels}
        checks.append(
            SubgraphCheck(
                pair, reference, source, pair_engines, Comparator(tolerances, tolerance is None, pad_to), is_isolated
            )
        )
    return checks
