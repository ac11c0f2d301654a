"""Converts a copy of a model by running the phases and passes in order."""

import dataclasses
import functools
import itertools
import time
import warnings
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass

import onnx_ir as ir

from onnxmask.analysis.shape_inference import init_model_info
from onnxmask.diagnostics.inspection import Inspector
from onnxmask.errors import ModelError, UsageError
from onnxmask.graph import garbage_collection
from onnxmask.graph.nodes import get_node_label, get_operator, is_foreign, iter_model_graphs, iter_nodes, list_values
from onnxmask.graph.opset import get_opset
from onnxmask.logs import get_elapsed_ms, logger
from onnxmask.options import Options
from onnxmask.passes import PASSES, declared_shapes, functions, opsets, repaired_values
from onnxmask.passes.unpadding import dispatch
from onnxmask.report import Declined, DeclineKind, Report, describe_value_changes
from onnxmask.rewriter.builder import OpsetTooOldError, TargetConfig
from onnxmask.rewriter.graph_rewriter import GraphRewriter, OptionalPassError
from onnxmask.rewriter.registry import Phase, get_lineage
from onnxmask.rules import RULES
from onnxmask.runtime import providers
from onnxmask.terminal import format_count
from onnxmask_ops.operators import DOMAIN, OPERATORS, VERSION


@dataclass
class Conversion:
    """A converted model, its report, and the rewriter that holds the history of its rewrites."""

    model: ir.Model
    report: Report
    rewriter: GraphRewriter


def check_rule_names(options: Options) -> None:
    """Raise UsageError if `options.skip` or `options.only` names no registered rule or pass."""
    for name in (*options.skip, *options.only):
        if name not in RULES and name not in PASSES:
            raise UsageError(f"there is no rule {name!r}. `onnxmask rules` lists them.")


def create_target_config(model: ir.Model, options: Options) -> TargetConfig:
    """Return what rules need to know about `model` and `options`."""
    return TargetConfig(
        opset=get_opset(model),
        target=options.target,
        provider=options.provider,
        producer=model.producer_name or "",
        authoring=options.authoring,
        pad_to=options.pad_to,
        unpad=options.unpad,
        mask_value=options.mask_value,
    )


def _get_enabled_names(options: Options, config: TargetConfig) -> set[str]:
    """Return the names of the rules and passes to run. `only` does not disable lowering or what an option requests."""
    lowering = {rule.name for rule in RULES.values() if rule.phase.is_lowering}
    requested = {graph_pass.name for graph_pass in PASSES.values() if graph_pass.is_requested(config)}
    if config.mask_value is not None:
        requested.add("mask_value")
    return {*(options.only or [*RULES, *PASSES]), *lowering, *requested} - set(options.skip)


def _clone_model(model: ir.Model) -> ir.Model:
    """Return a clone that shares only tensors with `model`, and has no analysis results in its metadata."""
    clone = model.clone()
    for graph in iter_model_graphs(clone):
        graph.meta.clear()
        for node in graph:
            node.meta.clear()
        for value in list_values(graph):
            value.meta.clear()
    return clone


def _count_operators(model: ir.Model) -> dict[str, int]:
    bodies = [function.graph for key, function in model.functions.items() if not functions.is_custom_op(key)]
    return dict(Counter(get_operator(node) for graph in (model.graph, *bodies) for node in iter_nodes(graph)))


def _run_logged(rewriter: GraphRewriter, description: str, apply: Callable[..., None], *arguments: object) -> None:
    """Call `apply(*arguments)`, and log its rewrite count and duration under `description`."""
    step_count, start_time = len(rewriter.steps), time.perf_counter()
    apply(*arguments)
    if rewriter.max_steps != 0:  # verification runs the phases with no rewrites, only to inspect the source
        rewrites = format_count(len(rewriter.steps) - step_count, "rewrite")
        logger.info("%s: %s in %.1f ms", description, rewrites, get_elapsed_ms(start_time))


def _run_phases(rewriter: GraphRewriter, enabled_names: Collection[str], inspector: Inspector) -> None:
    """Repeat the phases until no rule fires, so that converting the result changes nothing. Passes run only once."""
    phases = [phase for phase in Phase if phase != Phase.ACCELERATE or rewriter.config.uses_kernels]
    for iteration in itertools.count(1):
        step_count = len(rewriter.steps)
        for phase in phases:
            rules = [rule for rule in RULES.values() if rule.phase == phase and rule.name in enabled_names]
            on_visit = inspector.inspect_node if iteration == 1 and phase == Phase.RECOGNIZE else None
            _run_logged(rewriter, f"phase {phase.value}, iteration {iteration}", rewriter.apply_rules, rules, on_visit)
            if iteration == 1 and phase == Phase.FUSE:
                for graph_pass in PASSES.values():
                    if graph_pass.name in enabled_names:
                        _run_logged(rewriter, f"pass {graph_pass.name}", rewriter.apply_pass, graph_pass)
        if len(rewriter.steps) == step_count:
            return
        rewriter.invalidate_assumptions()


def _check_domain_version(model: ir.Model) -> None:
    version = model.opset_imports.get(DOMAIN, VERSION)
    if version != VERSION and any(get_operator(node) in OPERATORS for node in iter_nodes(model.graph)):
        raise ModelError(f"its onnxmask operators are version {version}, and only {VERSION} is known")


def _update_opset_imports(model: ir.Model, source_domains: set[str], opset: int) -> None:
    """Drop the `source_domains` that the conversion emptied. onnx-ir's own pass would drop every unused domain."""
    used_domains = {node.domain for graph in iter_model_graphs(model) for node in graph}
    for domain in source_domains - used_domains - {""}:
        model.opset_imports.pop(domain, None)
    if "" in used_domains and "ai.onnx" not in model.opset_imports:
        model.opset_imports.setdefault("", opset)


def _build_report(source: ir.Model, model: ir.Model, rewriter: GraphRewriter, inspector: Inspector) -> Report:
    config = rewriter.config
    function_calls = {node for node in iter_nodes(model.graph) if node.op_identifier() in model.functions}
    findings, problems = inspector.collect_findings(function_calls)
    return Report(
        target=config.target,
        provider=config.provider,
        runtime=providers.describe_kernel_table(config.provider),
        opset=(get_opset(source), config.opset),
        before=_count_operators(source),
        after=_count_operators(model),
        applied=dict(Counter(step.rule.name for step in rewriter.steps)),
        declined=[
            Declined(declined.reason, kind=declined.kind, rule=name, node=get_node_label(node))
            for (node, name), declined in rewriter.declined.items()
            if node.graph is not None or name in PASSES or declined.kind == DeclineKind.INTERNAL_ERROR
        ],
        findings=findings,
        problems=problems,
        zeroed_outputs=list(dict.fromkeys(rewriter.zeroed_outputs)),
        notes=[*rewriter.notes, *describe_value_changes(findings)],
    )


def _rewrite_graph(model: ir.Model, options: Options) -> tuple[GraphRewriter, Inspector]:
    """Run the phases that `options` enables on `model`, in place."""
    config = create_target_config(model, options)
    rewriter = GraphRewriter(model.graph, config, options.max_steps)
    enabled_names = _get_enabled_names(options, config)
    inspector = Inspector(rewriter, functions.remove_bodies(model), enabled_names)
    traced_names = declared_shapes.find_traced_value_names(model.graph)
    init_model_info(model)
    _run_phases(rewriter, enabled_names, inspector)
    repaired_values.redeclare_repaired_values(model.graph, rewriter.steps)
    if rewriter.steps:
        has_foreign_nodes = any(is_foreign(step.node) for step in rewriter.steps)
        declared_shapes.clear_unproven_shapes(model.graph, traced_names if has_foreign_nodes else ())
    return rewriter, inspector


def _add_dense_branch(rewriter: GraphRewriter, copy_source: Callable[[], ir.Model], options: Options) -> None:
    """If `rewriter` unpadded its graph, add the layers of `copy_source()` for the batches that have no padding."""
    key_flags = dispatch.group_key_flags(rewriter.steps)
    if not key_flags or options.provider != "cpu" or options.max_steps is not None:
        return
    logger.info("converting again without unpadding, for batches that have no padding")
    dense = _rewrite_graph(copy_source(), dataclasses.replace(options, skip=(*options.skip, "unpad")))[0]
    if not any(node.graph and name in RULES and RULES[name].phase.is_lowering for node, name in dense.declined):
        dispatch.add_dispatches(key_flags, dense.graph, rewriter.config)


def _rewrite_model(
    source: ir.Model, model: ir.Model, copy_source: Callable[[], ir.Model], options: Options
) -> Conversion:
    """Convert `model` in place. It is a copy of `source`, and `copy_source` returns another."""
    _check_domain_version(model)
    source_domains = {node.domain for node in iter_nodes(model.graph)}
    rewriter, inspector = _rewrite_graph(model, options)
    config = rewriter.config
    _add_dense_branch(rewriter, copy_source, options)
    functions.attach_bodies(model, config, {node for node, name in rewriter.declined if name == "lower"})
    _update_opset_imports(model, source_domains, config.opset)
    return Conversion(model, _build_report(source, model, rewriter, inspector), rewriter)


def _decline_last_optional_rule(node: ir.Node | None, reason: str) -> Declined | None:
    """Return a `Declined` with `reason` for the last optional rule that led to `node`, if there is one."""
    names = [rule.name for rule in get_lineage(node) if rule.phase.is_optional] if node else []
    return Declined(reason, rule=names[-1], node=get_node_label(node)) if node and names else None


def _find_rule_without_kernel(conversion: Conversion) -> Declined | None:
    """Return a `Declined` for an optional rule that led to a node which has no kernel and cannot be lowered."""
    opset = conversion.rewriter.config.opset
    for node, name in conversion.rewriter.declined:
        if node.graph is not None and name in RULES and RULES[name].phase.is_lowering:
            declined = _decline_last_optional_rule(node, f"its {node.op_type} would have no kernel")
            if declined and (node.domain or not providers.cpu.has_kernel(node, opset)):
                return declined
    return None


def _rewrite_with_restarts(source: ir.Model, copy_source: Callable[[], ir.Model], options: Options) -> Conversion:
    """Rewrite `copy_source()`. Restart without any optional rewrite that fails or needs a newer opset or a kernel."""
    disabled: list[Declined] = []
    while True:
        model = copy_source()
        try:
            conversion = _rewrite_model(source, model, copy_source, options)
            declined = _find_rule_without_kernel(conversion)
        except OptionalPassError as error:
            declined = error.declined
        except OpsetTooOldError as error:
            declined = _decline_last_optional_rule(error.node, error.format_reason(get_opset(model)))
            if declined is None:
                raise
        if declined is None:
            conversion.report.declined += disabled
            _warn_of_internal_errors(conversion.report)
            return conversion
        logger.info("restarting without %s: %s", declined.rule, declined.reason)
        disabled.append(declined)
        options = dataclasses.replace(options, skip=(*options.skip, declined.rule))


def _warn_of_internal_errors(report: Report) -> None:
    """Warn once for each rule that has a bug, since `check` and sessions do not print `report.declined`."""
    reasons = {entry.rule: entry.reason for entry in report.declined if entry.kind == DeclineKind.INTERNAL_ERROR}
    for reason in reasons.values():
        warnings.warn(reason, RuntimeWarning, stacklevel=1)


@garbage_collection.pause_gc()
def convert_inlined(
    source: ir.Model, options: Options, opset: int | None = None, mark_functions: bool = True
) -> Conversion:
    """Convert a copy of a model with every function inlined.

    Args:
        source: The model, which is not modified.
        options: The conversion options.
        opset: The lowest opset to try; by default the model's. It is raised until it has what the rules need.
        mark_functions: Whether each inlined node records its function in its metadata.
    """
    min_opset = opset or get_opset(source)

    def copy_source(opset: int) -> ir.Model:
        model = _clone_model(source)
        names = None if mark_functions else [functions.format_function_name(key) for key in model.functions]
        functions.inline_functions(model, names)
        if opset != get_opset(source):
            logger.info("upgrading to opset %d", opset)
            opsets.upgrade_opset(model, opset)
        return model

    for candidate in (min_opset, *(newer for newer in opsets.UPGRADE_OPSETS if newer > min_opset)):
        try:
            return _rewrite_with_restarts(source, functools.partial(copy_source, candidate), options)
        except OpsetTooOldError as error:
            missing_operator = error
    raise ModelError(f"the conversion needs a {missing_operator} that opset {candidate} lacks")


def _convert_keeping_functions(source: ir.Model, options: Options, inlined: Conversion) -> Conversion | None:
    """Convert `source`, inlining only the functions that `inlined` rewrote. Return None if the result is worse."""
    if inlined.report.opset[0] != inlined.report.opset[1]:
        return None

    def copy_source() -> ir.Model:
        model = _clone_model(source)
        functions.inline_functions(model, functions.find_rewritten_functions(inlined.rewriter))
        if inlined.rewriter.steps:
            functions.declare_call_outputs(model, inlined.model)
        return model

    conversion = _rewrite_with_restarts(source, copy_source, options)
    report = conversion.report
    if len(report.problems) > len(inlined.report.problems) or report.applied != inlined.report.applied:
        return None
    report.findings, report.problems = inlined.report.findings, inlined.report.problems
    return conversion


def convert(source: ir.Model, options: Options) -> Conversion:
    """Convert a copy of `source` with `options`.

    A function may be called with several types, so it is inlined to be rewritten. One that no rule changes is kept.
    """
    inlined = convert_inlined(source, options)
    if all(map(functions.is_custom_op, source.functions)):
        return inlined
    logger.info("converting again, to keep the functions that no rule changed")
    conversion = _convert_keeping_functions(source, options, inlined)
    return conversion or convert_inlined(source, options, inlined.report.opset[1], mark_functions=False)
