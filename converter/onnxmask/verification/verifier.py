"""Verifies a conversion, or compares any two models: each differing subgraph in isolation, and then end to end."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import onnx_ir as ir

from onnxmask import pipeline, terminal
from onnxmask.errors import MismatchError, UsageError
from onnxmask.graph.nodes import get_canonical_name, get_node_label, get_operator, iter_nodes
from onnxmask.options import Options
from onnxmask.report import Finding, FindingKind, Report, Verification
from onnxmask.rewriter.graph_rewriter import RewriteStep
from onnxmask.rewriter.registry import RULES, Pass, Phase, Rule
from onnxmask.runtime.providers.startup import require_cuda
from onnxmask.runtime.runner import Feeds
from onnxmask.verification.arrays import ValueMap
from onnxmask.verification.bisection import ConversionHistory
from onnxmask.verification.compare import subgraph_checks, summary
from onnxmask.verification.compare.end_to_end import EndToEndComparison, OptionEffect, batch_runs
from onnxmask.verification.compare.quantized import UNROUNDED, UnroundedComparison
from onnxmask.verification.compare.subgraph_checks import SubgraphCheck, SubgraphMismatch
from onnxmask.verification.compare.subgraph_runner import CannotLoadError
from onnxmask.verification.inputs.generation import CannotGenerateError, VerificationConfig
from onnxmask.verification.inputs.user_inputs import get_required_inputs
from onnxmask.verification.inspection import inspect_model, list_zeroed_outputs
from onnxmask.verification.reference import deterministic_random
from onnxmask.verification.reference.mask_value import set_mask_value, share_logit_names
from onnxmask.verification.reference.runner import ReferenceRun, ReferenceRunner
from onnxmask.verification.reference.unrepaired import UnrepairedFaults
from onnxmask_ops.operators import OPERATORS, PACKED_ATTENTION


def _list_run_modes(converted: ir.Model) -> dict[str, bool]:
    """Map a message suffix for each way to run `converted` to whether it uses onnxmask's kernels."""
    custom_nodes = [node for node in iter_nodes(converted.graph) if get_operator(node) in OPERATORS]
    if custom_nodes and all(node.op_identifier() in converted.functions for node in custom_nodes):
        return {"": True, " without onnxmask's kernels": False}
    return {"": True}


def _has_functions(model: ir.Model) -> bool:
    return not all(get_canonical_name(domain, name) for domain, name, _ in model.functions)


class _ConvertedModel(NamedTuple):
    model: ir.Model  # as the user receives it
    inlined: ir.Model
    provider: str
    is_unpadded: bool
    zeroed_outputs: Collection[str]  # the outputs that its report declares zero at masked positions


class _Comparison:
    """Compares any two models. A differing subgraph is not yet a mismatch, since a name may mean two things."""

    def __init__(
        self, source: ir.Model, converted: _ConvertedModel, options: Options, config: VerificationConfig
    ) -> None:
        self.changes_values = options.mask_value is not None or (options.unpad and converted.is_unpadded)
        original = inspection = inspect_model(source)
        self.source_findings = original.report.findings
        if options.mask_value is not None and "mask_value" not in options.skip:
            inspection = inspect_model(set_mask_value(original.model, options.mask_value))
            share_logit_names(inspection.model, original.model, converted.inlined)
        self.random_values = deterministic_random.find_shared_random_values(
            inspection.model, converted.model, converted.inlined
        )
        model, inlined = (
            deterministic_random.replace_with_tables(model.clone(), self.random_values) if self.random_values else model
            for model in (converted.model, converted.inlined)
        )
        deterministic_random.replace_with_tables(inspection.model, self.random_values)
        self.reference = ReferenceRunner(inspection, config, converted.is_unpadded, converted.zeroed_outputs)
        self.option_effects = []
        if inspection is not original:
            deterministic_random.replace_with_tables(original.model, self.random_values)
            self.option_effects.append(OptionEffect("--mask-value", ReferenceRunner(original, config)))
        modes = _list_run_modes(model)
        self.end_to_end = EndToEndComparison(self.reference, model, modes, converted.provider, options.pad_to)
        self.unrounded = UnroundedComparison(
            self.end_to_end, inlined, lambda model: ReferenceRunner(inspect_model(model), config, converted.is_unpadded)
        )
        self.checks = subgraph_checks.create_checks(
            self.reference, inlined, modes, options.pad_to, self._can_isolate_subgraphs()
        )
        self.compared_inputs: list[summary.ComparedInputs] = []
        self._mismatches: dict[int, SubgraphMismatch] = {}

    def _can_isolate_subgraphs(self) -> bool:
        return self.end_to_end.provider == "cpu" and not self.changes_values and self.reference.config.tolerance is None

    def _is_covered_by_subgraphs(self) -> bool:
        """Return whether the subgraph checks cover every difference. For arbitrary models they omit the weights."""
        return False

    def _handle_mismatch(self, check: SubgraphCheck, mismatch: SubgraphMismatch, run: ReferenceRun) -> None:
        previous = self._mismatches.get(id(check))
        if previous is None or previous.override_description:
            self._mismatches[id(check)] = mismatch._replace(values=ValueMap())

    def _list_missing_coverage(self) -> Iterator[str]:
        uncovered = self.reference.list_uncovered_masks(
            sorted(self.reference.dependencies.masks, key=lambda mask: str(mask.name))
        )
        for check in self.checks:
            name, mismatch = check.pair.source.outputs[0].name, self._mismatches.get(id(check))
            if mismatch and (mismatch.override_description or uncovered):
                suffix = f" {mismatch.override_description}" if mismatch.override_description else ""
                yield f"the models differ in {name!r}{suffix}, and no input propagated that to an output"
            elif not mismatch and (reason := check.describe_missing_coverage()):
                yield f"the models compute {name!r} in different ways, and {reason}"

    def _list_notes(self) -> Iterator[str]:
        if self.unrounded.comparator:
            comparator = self.end_to_end.comparator
            error = max(
                [
                    comparator.worst.reported_error,
                    *(stats.reported_error for pairs in comparator.unstable_errors.values() for stats, _ in pairs),
                ]
            )
            yield f"that is {UNROUNDED}" + (f", and as quantized they differ by {error:.1g}" if error else "")
        yield from self.end_to_end.notes.values()
        yield from map(str, self.option_effects)

    def _list_shared_failures(self) -> Iterator[str]:
        for failure in list(self.end_to_end.unrepaired_failures.values())[:1]:
            yield f"the model still fails to run on some inputs ({failure})"
        for feeds, error in self.reference.empty_selection_failures:
            if self.end_to_end.fails_on(feeds):
                yield f"both models fail when a selection is empty ({error})"
                break
        for error in self.end_to_end.shared_failures[:1]:
            yield f"both models fail on a valid input with onnxruntime's optimizations on ({error})"

    def _generate_checked_runs(self, show_status: Callable[[str], None]) -> Iterator[ReferenceRun]:
        """Yield each run of the reference, after running the subgraph checks on it."""
        taps = dict.fromkeys(value for check in self.checks for value in check.taps)
        try:
            for run, values in self.reference.generate_runs(taps):
                show_status(f"input set {len(self.compared_inputs) + 1}")
                for check in self.checks:
                    if mismatch := check.run(values):
                        self._handle_mismatch(check, mismatch, run)
                shapes = tuple(getattr(data, "shape", None) for data in run.feeds.values())
                self.compared_inputs.append(summary.ComparedInputs(run.spec, shapes))
                yield run
        except CannotGenerateError:
            if not self.compared_inputs:
                raise

    def _compare(self) -> None:
        with terminal.track_step("verifying") as show_status:
            for batch in batch_runs(self._generate_checked_runs(show_status), self.reference.model):
                show_status("end to end")
                self.end_to_end.compare(batch, self.unrounded.run_source)
                if self.end_to_end.comparator.unstable or (
                    self.end_to_end.comparator.drift and not self._is_covered_by_subgraphs()
                ):
                    self.unrounded.compare(batch)
                if any(mismatch.override_description is None for mismatch in self._mismatches.values()):
                    self.end_to_end.compare_strictly(batch)
                for effect in self.option_effects:
                    effect.measure(batch)

    def verify(self) -> Verification:
        """Run all comparisons, and return the result. Raise MismatchError if the models differ."""
        reference, generation_error = self.reference, None
        try:
            try:
                self._compare()
            except CannotGenerateError as error:
                generation_error = str(error)
            if not self.compared_inputs:
                self.end_to_end.check_loads()
        except CannotLoadError as error:
            if reference.uses_onnxruntime and not reference.fails_when_optimized():
                raise MismatchError(f"the source loads but the converted model does not: {error}") from None
            return Verification(False, f"{str(error).rstrip('.')}. No option allows a check until it loads.")
        failures = self.end_to_end.unrepaired_failures
        self.compared_inputs = [inputs for inputs in self.compared_inputs if inputs.spec not in failures]
        if failures and not self.compared_inputs:
            return Verification(False, f"the model still fails to run: {next(iter(failures.values()))}")
        if self.compared_inputs:
            if self._is_covered_by_subgraphs():
                self.end_to_end.comparator.accept_unstable()
            comparators = list(filter(None, (self.unrounded.comparator, self.end_to_end.comparator)))
            missed = [
                *self._list_shared_failures(),
                *summary.list_missing_coverage(reference, comparators),
                *self._list_missing_coverage(),
            ]
            return summary.create_verification(
                reference, comparators[0], self.compared_inputs, list(dict.fromkeys(missed)), list(self._list_notes())
            )
        if reference.config.inputs is not None:
            raise UsageError(f"the source fails on the inputs given: {reference.rejections[0]}")
        rejected_count = len(reference.rejections)
        cause = generation_error or (
            f"the source fails on all {rejected_count} generated input sets ({reference.rejections[0]}). "
            "Try --inputs or --input-shape."
        )
        return Verification(False, cause, rejected=rejected_count)


def _create_attributed_error(text: str, feeds: Feeds, step: RewriteStep) -> MismatchError:
    rule = step.rule.name
    cause = f"Rule {rule!r} caused this, at node {get_node_label(step.node)!r}; `--skip {rule}` disables it."
    return MismatchError(f"{text}. {cause}", dict(feeds), rule)


def _find_unrepaired_faults(source_findings: list[Finding], conversion: pipeline.Conversion) -> UnrepairedFaults:
    """Return the nodes that fail to run according to `source_findings`, and that `conversion` did not repair."""
    rewriter = conversion.rewriter
    # An optimization may hide a fault from the report without removing it, so only the other phases count as repairs.
    repaired = {
        get_node_label(node)
        for rule, node in rewriter.steps
        if isinstance(rule, Rule) and not rule.phase.is_optional and node in rewriter.get_origins(node)
    }
    repaired -= {
        finding.node for finding in conversion.report.findings if finding.kind == FindingKind.RUN and not finding.fixed
    }
    faulty = {finding.node for finding in source_findings if finding.kind == FindingKind.RUN} - repaired
    origins = {
        get_node_label(node): faulty.intersection(map(get_node_label, rewriter.get_origins(node)))
        for node in (iter_nodes(conversion.model.graph) if faulty else ())
    }
    return UnrepairedFaults(faulty, origins)


def _report_unrepaired_nodes(report: Report, labels: Collection[str]) -> None:
    """Turn the run failures that `report` counts as fixed into problems, for the source nodes in `labels`."""
    for index, finding in enumerate(report.findings):
        if finding.kind == FindingKind.RUN and finding.fixed and finding.node in labels:
            report.findings[index] = dataclasses.replace(finding, fixed=False)
            report.problems.append(report.findings[index])


class _ConversionComparison(_Comparison):
    """Verifies a conversion. A rewrite preserves the value of every name, so a differing subgraph is a mismatch."""

    def __init__(
        self, source: ir.Model, conversion: pipeline.Conversion, options: Options, config: VerificationConfig
    ) -> None:
        self._on_gpu, report = options.provider == "cuda", conversion.report
        model = inlined = self._legalize_for_cpu(conversion.model, options)
        if _has_functions(source):
            # If functions are inlined first, the values have the same names as in the inlined source.
            conversion = pipeline.convert_inlined(source, options, conversion.report.opset[1])
            inlined = self._legalize_for_cpu(conversion.model, options)
        self.history = ConversionHistory(source, options, conversion)
        super().__init__(
            source,
            _ConvertedModel(model, inlined, "cpu", "unpad" in report.applied, report.zeroed_outputs),
            options,
            config,
        )
        self.reference.avoid_crashing_inputs(finding for finding in conversion.report.findings if not finding.fixed)
        self.reference.unrepaired = _find_unrepaired_faults(self.source_findings, conversion)

    @staticmethod
    def _legalize_for_cpu(model: ir.Model, options: Options) -> ir.Model:
        if options.provider == "cpu":
            return model
        rule_names = [rule.name for rule in RULES.values() if rule.phase == Phase.LEGALIZE]
        return pipeline.convert(model, Options(only=rule_names)).model

    def _can_isolate_subgraphs(self) -> bool:
        """Return false after a pass under --unpad or --mask-value, which may change elements that no output reads."""
        return not (self.changes_values and any(isinstance(step.rule, Pass) for step in self.history.steps))

    def _is_covered_by_subgraphs(self) -> bool:
        return all(check.is_isolated for check in self.checks)

    def _handle_mismatch(self, check: SubgraphCheck, mismatch: SubgraphMismatch, run: ReferenceRun) -> None:
        text = f"value {mismatch.text}"
        if mismatch.override_description:
            text += f", {mismatch.override_description}"
        step = self.history.bisect_subgraph(check, mismatch.values)
        raise _create_attributed_error(text, run.feeds, step) if step else MismatchError(text, dict(run.feeds))

    def _list_missing_coverage(self) -> Iterator[str]:
        for check in self.checks:
            if reason := check.describe_missing_coverage():
                name = (
                    self.history.describe_rewrite(check.pair) or f"the rewrite of {check.pair.source.outputs[0].name!r}"
                )
                yield f"{name} was not exercised: {reason}"

    def _list_notes(self) -> Iterator[str]:
        if isolated_count := sum(check.is_isolated for check in self.checks):
            yield f"{terminal.format_count(isolated_count, 'rewritten part')} also checked alone"
        yield from super()._list_notes()
        if self.option_effects and all(step.rule.name != "mask_value" for step in self.history.steps):
            yield "--mask-value found no mask before a softmax"
        if self._on_gpu:
            yield "run on the CPU, not on a GPU"


def verify_conversion(
    source: ir.Model, conversion: pipeline.Conversion, options: Options, config: VerificationConfig
) -> Verification:
    """Verify `conversion`, which converted `source` with `options`, on the inputs that `config` selects.

    Raises MismatchError if a value differs, with the responsible rule if bisection finds one. A node that
    still fails to run is added to the problems in the report.
    """
    comparison = _ConversionComparison(source, conversion, options, config)
    try:
        verification = comparison.verify()
    except MismatchError as mismatch:
        if mismatch.rule:
            raise
        feeds = mismatch.inputs
        with contextlib.suppress(CannotGenerateError):
            feeds = feeds or next((dict(run.feeds) for run, _ in comparison.reference.generate_runs()), {})
        if feeds and (step := comparison.history.bisect_model(comparison.reference, feeds, comparison.random_values)):
            raise _create_attributed_error(str(mismatch), feeds, step) from None
        cause = f"No single rule caused this; the rules applied were {list(conversion.report.applied)}."
        raise MismatchError(f"{mismatch}. {cause}", feeds) from None
    for error in comparison.end_to_end.unrepaired_failures.values():
        _report_unrepaired_nodes(conversion.report, comparison.reference.unrepaired.find_causes(error))
    return verification


def verify_pair(source: ir.Model, converted: ir.Model, options: Options, config: VerificationConfig) -> Verification:
    """Compare `converted` with `source` on the inputs that `config` selects.

    `options` are those that `converted` was made with. Raises MismatchError if an output differs.
    """
    if options.provider == "cuda":
        require_cuda()
        converted = pipeline.convert(converted, Options(provider="cuda")).model
    inputs = [sorted(str(value.name) for value in get_required_inputs(model)) for model in (source, converted)]
    if inputs[0] != inputs[1]:
        raise MismatchError(f"the models take different inputs: {inputs[0]} and {inputs[1]}")
    for name in {value.name for value in source.graph.outputs} - {value.name for value in converted.graph.outputs}:
        raise MismatchError(f"the second model has no output {name!r}")
    inspection = inspect_model(converted)  # this also regenerates the bodies of onnxmask's operators
    inlined = inspection.model if _has_functions(converted) else converted
    is_unpadded = options.unpad or PACKED_ATTENTION.op_type in inspection.report.before
    candidate = _ConvertedModel(converted, inlined, options.provider, is_unpadded, list_zeroed_outputs(source, options))
    comparison = _Comparison(source, candidate, options, config)
    comparison.reference.adapt_inputs_to(inspection)
    return comparison.verify()
