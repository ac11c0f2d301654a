"""Attributes a mismatch to a rule, by replaying prefixes of the conversion."""

import bisect
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnxmask import pipeline
from onnxmask.errors import ModelError
from onnxmask.graph.nodes import get_node_label, iter_nodes
from onnxmask.options import Options
from onnxmask.rewriter.graph_rewriter import RewriteStep
from onnxmask.runtime.runner import Feeds
from onnxmask.verification.arrays import ValueMap
from onnxmask.verification.compare.comparator import Comparator
from onnxmask.verification.compare.end_to_end import find_difference
from onnxmask.verification.compare.partitioning import Partitioner, SubgraphPair
from onnxmask.verification.compare.subgraph_checks import SubgraphCheck
from onnxmask.verification.reference import deterministic_random, rounding
from onnxmask.verification.reference.interpreter import Interpreter
from onnxmask.verification.reference.runner import ReferenceRunner


class ConversionHistory:
    """The rewrite steps of a conversion in which every function was inlined."""

    def __init__(self, source: ir.Model, options: Options, conversion: pipeline.Conversion) -> None:
        """Index the steps of `conversion`, which converted `source` with `options`."""
        self._source, self._options, self._opset = source, options, conversion.report.opset[1]
        self.steps = conversion.rewriter.steps
        self._indices_by_value: dict[str | None, list[int]] = defaultdict(list)
        for index, step in enumerate(self.steps):
            for value in conversion.rewriter.get_origins(step.node)[0].outputs:
                self._indices_by_value[value.name].append(index)

    def find_step_indices(self, pair: SubgraphPair) -> list[int]:
        """Return the indices of the steps that replaced the source nodes of `pair`, or their replacements."""
        names = (value.name for node in iter_nodes(pair.source.nodes) for value in node.outputs if value.name)
        return sorted({index for name in names for index in self._indices_by_value.get(name, ())})

    def _replay(self, step_count: int) -> pipeline.Conversion:
        return pipeline.convert_inlined(
            self._source, dataclasses.replace(self._options, max_steps=step_count), self._opset
        )

    def _find_first_wrong_step(
        self, indices: Sequence[int], is_wrong: Callable[[pipeline.Conversion], bool]
    ) -> RewriteStep:
        """Bisect the steps at `indices`, of which the last is known to be wrong."""
        position = bisect.bisect_left(indices[:-1], True, key=lambda index: is_wrong(self._replay(index + 1)))
        return self.steps[indices[position]]

    def bisect_subgraph(self, check: SubgraphCheck, inputs: ValueMap) -> RewriteStep | None:
        """Return the first step after which the subgraph of `check`, interpreted on `inputs`, is wrong."""
        boundary = {value.name: value for value in inputs if value not in check.pair.source.outputs}
        for node in check.pair.source.nodes:
            for value in node.outputs:
                boundary.pop(value.name, None)

        def is_wrong(replay: pipeline.Conversion) -> bool:
            partitioner = Partitioner(replay.model.graph)
            outputs = [partitioner.values.get(str(value.name)) for value in check.pair.converted.outputs]
            subgraph = partitioner.extract_subgraph(list(filter(None, outputs)), lambda value: value.name in boundary)
            values = ValueMap(
                {value: inputs[boundary[value.name]] for value in subgraph.inputs if value.name in boundary}
            )
            try:
                Interpreter(replay.model).run(subgraph.nodes, values)
                actual = {str(value.name): values[value] for value in subgraph.outputs}
                return (
                    check.comparator.find_difference(
                        check.compute_expected(inputs), actual, check.generate_alternative_outputs(inputs)
                    )
                    is not None
                )
            except (ModelError, KeyError):
                return True

        indices = self.find_step_indices(check.pair)
        return self._find_first_wrong_step(indices, is_wrong) if indices else None

    def bisect_model(
        self, reference: ReferenceRunner, feeds: Feeds, random_values: deterministic_random.RandomValues
    ) -> RewriteStep | None:
        """Return the first step after which the interpreted model differs from `reference` on `feeds`.

        `random_values` are replaced by tables, as they are in the reference.
        """
        try:
            run = reference.interpret(feeds)
        except ModelError:
            return None

        def is_wrong(replay: pipeline.Conversion) -> bool:
            deterministic_random.replace_with_tables(replay.model, random_values)
            token_masks = {name: run.token_masks.get(name, ()) for name in replay.report.zeroed_outputs}
            comparator = Comparator(rounding.compute_output_tolerances(reference.model), pad_to=self._options.pad_to)
            try:
                actual, alternatives = Interpreter(replay.model)(feeds), reference.generate_alternative_outputs(feeds)
                return (
                    find_difference(comparator, run._replace(token_masks=token_masks), actual, alternatives) is not None
                )
            except ModelError:
                return True

        if is_wrong(self._replay(0)) or not is_wrong(self._replay(len(self.steps))):
            return None
        return self._find_first_wrong_step(range(len(self.steps)), is_wrong)

    def describe_rewrite(self, pair: SubgraphPair) -> str | None:
        """Return the rule and the node of the first step that rewrote `pair`, or None."""
        for index in self.find_step_indices(pair):
            return f"{self.steps[index].rule.name} at {get_node_label(self.steps[index].node)!r}"
        return None
