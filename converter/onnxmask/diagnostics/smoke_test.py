"""Smoke test: loads and runs a model on onnxruntime, to report the failures that static checks miss."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import onnx_ir as ir

from onnxmask import terminal
from onnxmask.analysis import dims
from onnxmask.analysis.value_info import get_value_info
from onnxmask.diagnostics.failure_analysis import is_input_independent_failure
from onnxmask.diagnostics.inspection import get_node_scopes
from onnxmask.diagnostics.stub_model import StubModel, build_stub_model
from onnxmask.errors import ModelError, sanitize_text
from onnxmask.graph import garbage_collection
from onnxmask.graph.nodes import get_node_label, get_operator, iter_nodes
from onnxmask.graph.opset import get_opset
from onnxmask.report import Finding, FindingKind, Report
from onnxmask.rewriter.builder import TargetConfig
from onnxmask.rewriter.graph_rewriter import GraphRewriter
from onnxmask.runtime import providers
from onnxmask.runtime.failures import MISSING_EXTENSIONS_MESSAGE, ErrorCategory, OrtError, needs_missing_extensions
from onnxmask.runtime.runner import Feeds, Runner, create_quiet_options, has_unknown_domain

FeedsFactory = Callable[[], Iterable[Feeds]]  # returns input sets, the most likely to be valid first

FAILURE_KINDS = (FindingKind.LOAD, FindingKind.RUN)
_MAX_FAILURE_COUNT = 8  # onnxruntime reports only one per load
_MAX_RUN_COUNT = 4
_RUN_TIMEOUT_SECONDS = 5
_MAX_ELEMENT_COUNT = 1 << 26  # in one tensor, or in all constant fills together
_FILL_OPS = ("ConstantOfShape", "Expand")
_MAX_OPTIMIZED_NODES = 10_000  # onnxruntime's optimizer takes superlinear time
_MAX_OPTIMIZED_NODES_LOAD_ONLY = 1_000  # applies when verification is disabled
_GRAPH_OPERATOR = "graph"  # the `operator` of a finding that concerns no particular node


def _create_options(optimize: bool) -> Any:
    options = create_quiet_options(optimize)
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.disable_prepacking", "1")
    return options


@dataclasses.dataclass(frozen=True)
class _SmokeTest:
    config: TargetConfig
    feeds_factory: FeedsFactory | None  # if None, the model is only loaded
    may_optimize: bool

    def iter_failures(self, model: ir.Model) -> Iterator[OrtError]:
        """Yield the load and run errors of `model`. After a node fails to load, retry without that node."""
        failed_labels: list[str] = []
        while len(failed_labels) < _MAX_FAILURE_COUNT:
            stub = build_stub_model(model, failed_labels)
            if not stub.is_complete and not len(stub.model.graph):
                return
            try:
                runner = self._load_model(stub.model)
            except OrtError as failure:
                if failure.node in failed_labels or (failed_labels and not failure.node):
                    return
                # The stub itself may cause this error, since its weights are no longer constants.
                if not (stub.weights and ErrorCategory.NEEDS_CONSTANT in failure.category):
                    yield failure
                if not failure.node:
                    return
                failed_labels.append(failure.node)
            except ModelError:  # too large to serialize for onnxruntime
                return
            else:
                yield from self._run_model(stub, runner)
                return

    def _load_model(self, model: ir.Model) -> Runner:
        """Load `model` with the optimizer on, as users do, since it may remove a failing node or add one.

        A large model is loaded without the optimizer, which is faster.
        """
        if not self.may_optimize or (self.feeds_factory is None and len(model.graph) > _MAX_OPTIMIZED_NODES_LOAD_ONLY):
            try:
                return Runner(model, _create_options(False), use_kernels=False)
            except OrtError:
                if not self.may_optimize:
                    raise
        return Runner(model, _create_options(True), use_kernels=False)

    def _run_model(self, stub: StubModel, runner: Runner) -> Iterator[OrtError]:
        """Run `stub` on successive input sets until one succeeds. Yield an error only if it is input-independent."""
        if self.feeds_factory is None or not stub.is_complete or not stub.fits_memory_limit():
            return
        zero_weights = stub.make_zero_weights()
        for feeds in itertools.islice(self.feeds_factory(), _MAX_RUN_COUNT):
            try:
                runner({**zero_weights, **feeds}, _RUN_TIMEOUT_SECONDS)
            except OrtError as failure:
                if is_input_independent_failure(
                    stub.model, failure, dataclasses.replace(self.config, opset=get_opset(stub.model))
                ):
                    yield failure
                elif failure.node and ErrorCategory.TERMINATED not in failure.category:
                    continue
            return


def _is_cpu_only_failure(failure: OrtError, node: ir.Node | None, opset: int) -> bool:
    """Return whether `failure` is a missing kernel that CUDA may have. The smoke test always runs on the CPU."""
    lacks_kernel = bool(failure.node and ErrorCategory.NO_KERNEL in failure.category)
    return lacks_kernel and (node is None or providers.cuda.has_kernel(node, opset))


def _iter_findings(model: ir.Model, smoke_test: _SmokeTest, rewriter: GraphRewriter) -> Iterator[Finding]:
    """Yield a finding for each failure of `model`. A node that a rule created is reported as its source node."""
    for failure in smoke_test.iter_failures(model):
        kind = FindingKind.LOAD if failure.is_load_error else FindingKind.RUN
        scopes = get_node_scopes(model.graph)
        node = next((candidate for candidate in scopes if get_node_label(candidate) == failure.node), None)
        if smoke_test.config.provider == "cuda" and _is_cpu_only_failure(failure, node, smoke_test.config.opset):
            continue
        if node is None:
            yield Finding(
                kind, failure.node or model.graph.name or "", failure.operator or _GRAPH_OPERATOR, failure.cause
            )
        else:
            origin = rewriter.get_origins(node)[0]
            yield Finding(kind, get_node_label(origin), get_operator(origin), failure.cause, scopes[node])


def _is_same_failure(known: Finding, new: Finding) -> bool:
    return known.kind in FAILURE_KINDS and known.node == new.node


def _plan_smoke_test(converted: ir.Model, config: TargetConfig, feeds_factory: FeedsFactory | None) -> _SmokeTest:
    """Configure the smoke test. A model with huge tensors is not run, nor optimized, since that would fold them."""
    nodes = [node for node in iter_nodes(converted.graph) if node.outputs]
    sizes = {value: dims.get_static_size(get_value_info(value).shape) or 0 for node in nodes for value in node.outputs}
    fill_size = sum(
        sizes[node.outputs[0]]
        for node in nodes
        if get_operator(node) in _FILL_OPS and get_value_info(node.outputs[0]).foldable
    )
    if max([fill_size, *sizes.values()]) > _MAX_ELEMENT_COUNT:
        return _SmokeTest(config, None, False)
    return _SmokeTest(config, feeds_factory, len(nodes) <= _MAX_OPTIMIZED_NODES)


def get_load_error(converted: ir.Model, rewriter: GraphRewriter) -> str | None:
    """Return onnxruntime's first load error for `converted`, the result of `rewriter`, or None if it loads."""
    smoke_test = dataclasses.replace(
        _plan_smoke_test(converted, rewriter.config, None), feeds_factory=tuple
    )  # optimized, and never run
    return next(
        (
            str(finding)
            for finding in _iter_findings(converted, smoke_test, rewriter)
            if finding.kind == FindingKind.LOAD
        ),
        None,
    )


@garbage_collection.pause_gc()
def smoke_test_converted(
    converted: ir.Model, rewriter: GraphRewriter, report: Report, feeds_factory: FeedsFactory | None
) -> None:
    """Add onnxruntime's load and run errors for the converted model to the report.

    Args:
        converted: The converted model.
        rewriter: The rewriter that produced it.
        report: The report whose findings and problems are extended.
        feeds_factory: Returns the inputs to run on. If it is None, the model is only loaded.
    """
    for node in iter_nodes(converted.graph):
        if has_unknown_domain(node, converted) and needs_missing_extensions(node.domain, node.op_type):
            warnings.warn(
                sanitize_text(
                    f"node {get_node_label(node)!r} ({node.op_type}) was not tried: {MISSING_EXTENSIONS_MESSAGE}"
                ),
                stacklevel=1,
            )
            break
    with terminal.track_step("trying it on onnxruntime"):
        failures = list(
            _iter_findings(converted, _plan_smoke_test(converted, rewriter.config, feeds_factory), rewriter)
        )
    has_known_failure = any(finding.kind in FAILURE_KINDS for finding in report.problems)
    for failure in failures:
        if any(_is_same_failure(finding, failure) for finding in report.problems) or (
            has_known_failure and failure.operator == _GRAPH_OPERATOR
        ):
            continue
        unfixed = next(
            (finding for finding in report.findings if _is_same_failure(finding, failure) and not finding.fixed), None
        )
        if unfixed is None:  # this also replaces a finding that was wrongly marked as fixed
            report.findings[:] = [
                *(finding for finding in report.findings if not _is_same_failure(finding, failure)),
                failure,
            ]
        report.problems.append(unfixed or failure)


def smoke_test_source(
    source: ir.Model, converted: ir.Model, rewriter: GraphRewriter, report: Report, feeds_factory: FeedsFactory
) -> None:
    """Report, as fixed, the failures of the source that no static check predicted.

    Args:
        source: The source model.
        converted: The converted model, whose inferred sizes decide whether a run is affordable.
        rewriter: The rewriter that produced `converted`.
        report: The report whose findings are extended.
        feeds_factory: Returns the inputs to run on.
    """
    has_known_fault = any(finding.kind in (*FAILURE_KINDS, FindingKind.WRONG) for finding in report.findings)
    if rewriter.steps and not has_known_fault:
        with terminal.track_step("trying the source on onnxruntime"):
            failures = _iter_findings(source, _plan_smoke_test(converted, rewriter.config, feeds_factory), rewriter)
            report.findings += [dataclasses.replace(finding, fixed=True) for finding in failures]
