"""Computes the expected outputs: runs the source on each input set that it accepts."""

import contextlib
import functools
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import onnx_ir as ir

from onnxmask.analysis import dims
from onnxmask.analysis.value_info import get_value_info
from onnxmask.errors import ModelError
from onnxmask.graph.dtypes import FLOAT_TYPES
from onnxmask.graph.nodes import get_attribute, get_node_label, get_operator, get_present_inputs, is_foreign, iter_nodes
from onnxmask.graph.op_types import DATA_MOVEMENT_OPS, ELEMENTWISE_OPS, REDUCTION_OPS
from onnxmask.report import Finding, FindingKind, Report
from onnxmask.runtime.runner import Feeds
from onnxmask.verification.arrays import ValueMap, is_empty, is_informative
from onnxmask.verification.inputs import generation, length_limits
from onnxmask.verification.inputs.coverage import MaskCoverage
from onnxmask.verification.inputs.dependencies import DependencyAnalysis, is_controllable
from onnxmask.verification.inputs.elements import InputSpec, can_scale
from onnxmask.verification.inputs.generation import (
    EMPTY_SPECS,
    NON_FINITE_SPECS,
    REGULAR_SPECS,
    SCALED_SPECS,
    CannotGenerateError,
    VerificationConfig,
)
from onnxmask.verification.inputs.hints import InputHints, list_moderate_constants
from onnxmask.verification.inputs.user_inputs import get_required_inputs, read_inputs
from onnxmask.verification.reference import engines, rounding
from onnxmask.verification.reference.empty_selections import is_empty_selection_fault
from onnxmask.verification.reference.interpreter import Interpreter
from onnxmask.verification.reference.perturbation import create_perturbations
from onnxmask.verification.reference.real_tokens import RealTokenFinder, TokenMasks
from onnxmask.verification.reference.unrepaired import UnrepairedFaults
from onnxmask_ops.operators import OPERATORS

_MAX_TENSOR_SIZE = 4 * generation.MAX_ELEMENT_COUNT
_BRANCHES = {"then_branch": True, "else_branch": False}
# onnxruntime is known to handle an empty axis in these operators. Others may crash the process.
_EMPTY_SAFE_OPS = {
    *(ELEMENTWISE_OPS | DATA_MOVEMENT_OPS | REDUCTION_OPS | OPERATORS.keys()),
    *("Shape", "Size", "Range", "NonZero", "CumSum", "ArgMax", "ArgMin", "If", "Loop"),
    *("MatMul", "Gemm", "Softmax", "LogSoftmax", "LayerNormalization"),
}


class ReferenceRun(NamedTuple):
    """One input set, and the expected outputs for it."""

    spec: InputSpec | None  # None for the user's inputs
    feeds: Feeds
    outputs: dict[str, Any]
    token_masks: TokenMasks  # of the outputs that must be zero at masked positions


class InspectedModel(Protocol):
    """A model with the findings of `check`."""

    model: ir.Model  # inlined, with value info
    report: Report


def _has_faults(inspection: InspectedModel) -> bool:
    return any(
        finding.kind in (FindingKind.LOAD, FindingKind.RUN, FindingKind.WRONG) for finding in inspection.report.findings
    )


def _is_safe_when_empty(node: ir.Node) -> bool:
    return get_operator(node) in _EMPTY_SAFE_OPS or is_foreign(node)


class ReferenceRunner:
    """Chooses input sets and runs the source: on onnxruntime if that is reliable, and otherwise node by node."""

    def __init__(
        self,
        inspection: InspectedModel,
        config: VerificationConfig,
        is_unpadded: bool = False,
        zeroed_outputs: Collection[str] = (),
    ) -> None:
        """Prepare to run the model of `inspection` on the inputs that `config` selects.

        `is_unpadded` says that the converted model packs its tokens. `zeroed_outputs` are the outputs that its report
        declares zero at masked positions.
        """
        self.model, self.config = inspection.model, config
        self.is_unpadded = is_unpadded
        self.create_optimized_options = engines.create_optimized_options
        self.dependencies = DependencyAnalysis(self.model)
        self.interpreter = Interpreter(self.model)
        self.hints = InputHints()
        self.hints.collect(self.model, self.dependencies)
        self._tries_empty_axes = all(map(_is_safe_when_empty, iter_nodes(self.model.graph)))
        self.uses_onnxruntime = not _has_faults(inspection) and not OPERATORS.keys() & inspection.report.before.keys()
        self.coverage = MaskCoverage()
        self.unrepaired = UnrepairedFaults((), {})
        self.real_tokens = RealTokenFinder(self.model, zeroed_outputs) if zeroed_outputs else None
        self.rejections: list[str] = []
        self.empty_selection_failures: list[tuple[Feeds, str]] = []  # with the error of each
        self.unexceeded_limits: list[int] = []  # sequence length limits that no batch's token count exceeded
        self.rejected_regular_count = 0  # regular specs of which the source accepted no attempt
        self._thresholds = [node.outputs[0] for node in self.dependencies.comparisons]
        self._other_threshold_inputs: set[str | None] = set()  # inputs that reach a threshold only in the other model
        self._uninformative_outputs = {str(value.name) for value in self.model.graph.outputs}
        self._needs_signals = False

    def adapt_inputs_to(self, other: InspectedModel) -> None:
        """Make the inputs also cover the thresholds of `other`, a model that may not come from a conversion."""
        dependencies = DependencyAnalysis(other.model)
        source_comparisons = set(map(rounding.get_connectivity, self.dependencies.comparisons))
        self.hints.collect(other.model, dependencies)
        for node in dependencies.comparisons:
            is_new_float_comparison = (
                get_value_info(get_present_inputs(node)[0]).dtype in FLOAT_TYPES
                and rounding.get_connectivity(node) not in source_comparisons
            )
            if is_new_float_comparison and any(
                any(list_moderate_constants(value)) for value in get_present_inputs(node)
            ):
                self._other_threshold_inputs |= {root.name for root in dependencies.get_root_inputs(node.outputs[0])}
        self._tries_empty_axes &= all(map(_is_safe_when_empty, iter_nodes(other.model.graph)))
        self.avoid_crashing_inputs(other.report.findings)

    def avoid_crashing_inputs(self, findings: Iterable[Finding]) -> None:
        """Skip empty inputs if `findings` has an unrepaired Unique, which can crash onnxruntime on them."""
        self._tries_empty_axes &= not any(
            finding.kind == FindingKind.WRONG and finding.operator == "Unique" for finding in findings
        )

    def _generate_specs(self) -> Iterator[InputSpec]:
        inputs, nodes = get_required_inputs(self.model), list(iter_nodes(self.model.graph))
        if not inputs:
            yield generation.BASIC_SPEC
            return
        yield from REGULAR_SPECS
        if self.is_unpadded and not self.config.shapes:
            yield from self._generate_long_specs()
        # The result of arithmetic on NaN, such as an index or a maximum, is often undefined.
        if not any(map(rounding.is_arithmetic, nodes)):
            yield from NON_FINITE_SPECS
        if self._tries_empty_axes:
            yield from EMPTY_SPECS
        scalable = {value for value in inputs if can_scale(value, self.hints)}
        for spec in SCALED_SPECS if self.rejected_regular_count < len(REGULAR_SPECS) else ():
            uninformative = [value for value in self.model.graph.outputs if value.name in self._uninformative_outputs]
            uncovered = [value for value in self._thresholds if not self.coverage.has_seen_mixed(value)]
            reaches_other_threshold = any(value.name in self._other_threshold_inputs for value in scalable)
            if (
                any(scalable & self.dependencies.get_root_inputs(value) for value in uncovered)
                or (scalable and uninformative)
                or reaches_other_threshold
            ):
                yield spec

    def _generate_long_specs(self) -> Iterator[InputSpec]:
        if length_limits.has_bounded_token_count(self.model):
            return
        self.unexceeded_limits = length_limits.find_length_limits(self.model)
        budget = length_limits.get_token_budget(self.model)
        if limits := [limit for limit in self.unexceeded_limits if limit <= budget]:
            yield from length_limits.create_long_specs(self.model, limits[-1], limits[0])

    def list_uncovered_masks(self, masks: Collection[ir.Value]) -> list[ir.Value]:
        """Return those of `masks` that end-to-end runs could have shown to be both true and false, but have not."""
        visible = (mask for mask in masks if mask.graph is self.model.graph and is_controllable(mask))
        return [mask for mask in visible if not self.coverage.has_seen_both_values(mask)]

    def find_unexecuted_nodes(self, nodes: Iterable[ir.Node]) -> set[ir.Node]:
        """Return the nodes in those If branches of `nodes` that no end-to-end run has taken."""
        return {
            inner
            for node in nodes
            for name, condition in _BRANCHES.items()
            if get_operator(node) == "If" and not self.coverage.has_seen(get_present_inputs(node)[0], condition)
            for inner in iter_nodes(get_attribute(node, name))
        }

    def create_engine(self, taps: Collection[ir.Value] = ()) -> engines.Engine:
        """Return a function that runs the source as written, without optimizations, and also returns `taps`."""
        intermediates = dict.fromkeys(value for value in taps if value.producer())
        if self.uses_onnxruntime:
            with contextlib.suppress(ModelError):
                return engines.create_engine(
                    engines.add_tap_outputs(self.model, intermediates), engines.create_unoptimized_options
                )
        self.uses_onnxruntime = False
        return functools.partial(self.interpreter, taps=intermediates)

    def _generate_feeds(self, spec: InputSpec | None) -> Iterator[tuple[Feeds, bool]]:
        """Yield the feeds of each distinct attempt at `spec`, and whether they have the size of audio or an image."""
        if spec is None:
            assert self.config.inputs is not None
            yield read_inputs(self.model, self.config.inputs), False
            return
        attempts, seen_keys = generation.list_attempts(self.model, spec), set()
        if self._needs_signals and spec not in EMPTY_SPECS:
            attempts = [item for item in attempts if item.is_signal]
        for attempt in attempts:
            feeds = generation.generate_inputs(self.model, self.config, spec, attempt, self.hints)
            key = (attempt.is_conservative, *(item.shape for item in feeds.values()))
            if key not in seen_keys and (spec not in EMPTY_SPECS or any(map(is_empty, feeds.values()))):
                seen_keys.add(key)
                yield feeds, attempt.is_signal

    def _check_tensor_sizes(self) -> None:
        for node in iter_nodes(self.model.graph):
            if node.outputs and (dims.get_static_size(get_value_info(node.outputs[0]).shape) or 0) > _MAX_TENSOR_SIZE:
                raise CannotGenerateError(
                    f"node {get_node_label(node)!r} outputs over {_MAX_TENSOR_SIZE:,} elements. "
                    "Use --inputs to run it anyway."
                )

    def generate_runs(self, taps: Collection[ir.Value] = ()) -> Iterator[tuple[ReferenceRun, ValueMap]]:
        """Yield each run with the values of its inputs and of `taps`. Later input sets depend on earlier coverage."""
        graph = self.model.graph
        masks = [
            mask
            for mask in (*self.dependencies.masks, *self._thresholds)
            if mask.graph is graph and is_controllable(mask)
        ]
        masks += [get_present_inputs(node)[0] for node in graph if get_operator(node) == "If"]
        taps = [*taps, *(self.real_tokens.taps if self.real_tokens else ())]
        engine = self.create_engine([*taps, *masks])
        if self.config.inputs is None:
            self._check_tensor_sizes()
        for spec in self._generate_specs() if self.config.inputs is None else [None]:
            for feeds, is_signal in self._generate_feeds(spec):
                try:
                    arrays = {**feeds, **engine(feeds)}
                except ModelError as error:
                    self._record_failure(feeds, error)
                    continue
                self._needs_signals |= is_signal and spec == generation.BASIC_SPEC
                values = ValueMap(
                    {value: arrays[str(value.name)] for value in (*graph.inputs, *taps, *masks) if value.name in arrays}
                )
                for mask in masks:
                    self.coverage.record(mask, values[mask])
                run = self._create_run(spec, feeds, arrays, values)
                self._uninformative_outputs -= {name for name, data in run.outputs.items() if is_informative(data)}
                if spec and spec.is_long:
                    token_count = spec.sizes[0] * spec.sizes[1]
                    self.unexceeded_limits = [limit for limit in self.unexceeded_limits if limit >= token_count]
                yield run, values
                break
            else:
                self.rejected_regular_count += spec in REGULAR_SPECS

    def _record_failure(self, feeds: Feeds, error: ModelError) -> None:
        self.rejections.append(str(error))
        is_new = all(str(error) != message for _, message in self.empty_selection_failures)
        if is_new and is_empty_selection_fault(error, feeds, self.dependencies, self.interpreter):
            self.empty_selection_failures.append((feeds, str(error)))

    def _create_run(self, spec: InputSpec | None, feeds: Feeds, arrays: Feeds, values: ValueMap) -> ReferenceRun:
        outputs = {str(value.name): arrays[str(value.name)] for value in self.model.graph.outputs}
        token_masks = self.real_tokens.find_token_masks(values, self.interpreter) if self.real_tokens else {}
        return ReferenceRun(spec, feeds, outputs, token_masks)

    def interpret(self, feeds: Feeds) -> ReferenceRun:
        """Run the source on `feeds`, node by node."""
        taps = self.real_tokens.taps if self.real_tokens else []
        arrays = {**feeds, **self.interpreter(feeds, dict.fromkeys(tap for tap in taps if tap.producer()))}
        values = ValueMap(
            {value: arrays[str(value.name)] for value in (*self.model.graph.inputs, *taps) if value.name in arrays}
        )
        return self._create_run(None, feeds, arrays, values)

    @functools.cached_property
    def _optimized_engine(self) -> engines.Engine:
        return engines.create_engine(self.model, self.create_optimized_options)

    def fails_when_optimized(self, feeds: Feeds | None = None) -> bool:
        """Return whether the source fails to load with onnxruntime's optimizations on, or to run on `feeds`."""
        try:
            engine = self._optimized_engine
            if feeds is not None:
                engine(feeds)
        except ModelError:
            return True
        return False

    def generate_alternative_outputs(
        self, feeds: Feeds, unrounded: Iterable[dict[str, Any]] = ()
    ) -> Iterator[dict[str, Any]]:
        """Yield equally valid outputs for `feeds`: optimized by onnxruntime, perturbed, and those in `unrounded`."""
        if self.uses_onnxruntime:
            with contextlib.suppress(ModelError):
                yield self._optimized_engine(feeds)
        if self.is_unpadded:  # new dynamic ranges change every rounding, which perturbations imitate slowly
            yield from unrounded
        if self.config.tolerance is None and rounding.compute_output_tolerances(self.model):
            # Unpadding changes dynamic ranges, and what onnxruntime fuses. A source run node by node fuses nothing.
            for perturbation in create_perturbations(requantize=self.is_unpadded or not self.uses_onnxruntime):
                with contextlib.suppress(ModelError):
                    yield self.interpreter(feeds, perturbation=perturbation)
        if not self.is_unpadded:
            yield from unrounded
