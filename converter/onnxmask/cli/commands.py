"""The handler of each command. A handler takes the options and the other arguments, and returns the exit status."""

import contextlib
import dataclasses
import json
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
from rich.console import RenderableType
from rich.text import Text

import onnxmask_ops
from onnxmask import api, pipeline, terminal
from onnxmask.cli import benchmark, formatting, interrupts
from onnxmask.cli.library import write_library
from onnxmask.errors import FileError, MismatchError, ModelError, OnnxmaskError, sanitize_text
from onnxmask.graph.op_types import MASK_AND_FILL_OPS
from onnxmask.model import atomic, directories, saving
from onnxmask.model.input_files import list_input_files
from onnxmask.model.loading import load_model
from onnxmask.model.output_files import check_output_format, save_arrays
from onnxmask.options import Options
from onnxmask.passes import PASSES
from onnxmask.report import COUNT_SUFFIX, FindingKind, Report
from onnxmask.rewriter import Phase
from onnxmask.rules import RULES
from onnxmask.runtime import runner
from onnxmask.runtime.providers import startup
from onnxmask.terminal import show_progress
from onnxmask.verification.inputs import generation

_MAX_PRINTED_PROBLEMS = 20


def _print_line(text: str) -> None:
    terminal.create_console().print(Text(sanitize_text(text)))


def _print_result(as_json: bool, data: Any, renderable: RenderableType) -> None:
    if as_json:
        print(json.dumps(data, indent=2))
    else:
        terminal.create_console().print(renderable)


def _get_inputs_path(options: Options) -> Path | None:
    return options.inputs if isinstance(options.inputs, Path) else None


@contextlib.contextmanager
def _save_mismatch_inputs(model_path: Path, options: Options, as_json: bool) -> Iterator[None]:
    """Save the inputs of a MismatchError beside `model_path`, so that the mismatch can be replayed."""
    try:
        yield
    except MismatchError as mismatch:
        interrupts.exit_if_interrupted()
        message, path = str(mismatch).rstrip("."), model_path.with_name(f"{model_path.name}.mismatch.npz")
        try:
            if mismatch.inputs:
                if not atomic.is_same_file_as_any(path, filter(None, [_get_inputs_path(options)])):
                    save_arrays(path, mismatch.inputs)
                message += f". Replay it with --inputs {path}"
        except FileError as error:
            message += f". The inputs could not be kept: {error}"
        if as_json:
            print(json.dumps({"verified": False, "detail": message, "rule": mismatch.rule}, indent=2))
        raise MismatchError(f"mismatch: {message}") from None


def _print_problems(report: Report, prefix: str = "") -> int:
    """Print `report.problems` on stderr, each after `prefix`, and return the exit status."""
    console = terminal.create_console(stderr=True)
    for problem in report.problems[:_MAX_PRINTED_PROBLEMS]:
        console.print(Text(sanitize_text(f"error: {prefix}{problem}")))
    if (omitted_count := len(report.problems) - _MAX_PRINTED_PROBLEMS) > 0:
        console.print(Text(f"error: and {omitted_count} more nodes, which --json lists"))
    return bool(report.problems)


def _warn_of_string_nodes(report: Report) -> None:
    """Warn of mask nodes on strings. They are not in `report.problems`, since no conversion can move them to a GPU."""
    problem_nodes = {problem.node for problem in report.problems}
    names = [
        finding.node
        for finding in report.findings
        if finding.kind == FindingKind.OFF_GPU and not finding.fixed
        if finding.operator in MASK_AND_FILL_OPS and finding.node not in problem_nodes
    ]
    if names:
        nodes = terminal.summarize_names(names)
        warnings.warn(f"node {nodes} stays on the CPU, where strings always run", stacklevel=1)


def _check_output_is_not_input(output: Path, options: Options) -> None:
    inputs_path = _get_inputs_path(options)
    atomic.check_destination(output, list_input_files(inputs_path) if inputs_path else (), "the inputs")


def _convert_file(options: Options, model: Path, output: Path, print_mismatch_json: bool) -> Report:
    _check_output_is_not_input(output, options)
    with _save_mismatch_inputs(output, options, print_mismatch_json), show_progress("converting"):
        result = api.convert(model, **options.to_arguments(api.convert))
    with show_progress("saving") as set_progress:
        result.save(output, lambda written, total: set_progress(f"{written / 2**20:,.0f} of {total / 2**20:,.0f} MiB"))
    return result.report


def _convert_directory(options: Options, source: Path, output: Path, as_json: bool) -> int:
    """Convert each model under `source` into `output`, continuing after a failure. Return the highest exit status."""
    model_paths, copied_paths = directories.prepare_output_directory(source, output)
    reports: dict[Path, Report] = {}
    entries: dict[str, dict[str, Any]] = {}
    status = 0
    for path in model_paths:
        try:
            reports[path] = _convert_file(options, source / path, output / path, print_mismatch_json=False)
        except OnnxmaskError as error:
            interrupts.exit_if_interrupted()
            is_copied = directories.copy_model_if_missing(source / path, output / path)
            outcome = "copied without conversion" if is_copied else "the existing output is unchanged"
            terminal.create_console(stderr=True).print(Text(sanitize_text(f"error: {path}: {error} ({outcome})")))
            entries[path.as_posix()] = {"error": str(error), "copied": is_copied}
            status = max(status, error.exit_status)
            continue
        if not as_json:
            _print_line(f"{path}:")
            terminal.create_console().print(reports[path])
            _print_line(f"wrote {output / path}")
        _warn_of_string_nodes(reports[path])
    is_any_unpadded = any("unpad" in report.applied for report in reports.values())
    for path, report in reports.items():
        if is_any_unpadded and (problem := report.get_unpad_problem()):  # such as an image encoder beside a text one
            report.problems.remove(problem)
        entries[path.as_posix()] = {**report.to_dict(), "output": str(output / path)}
        status = max(status, _print_problems(report, f"{path}: "))
    if as_json:
        copied = [path.as_posix() for path in copied_paths]
        print(json.dumps({"models": entries, "copied": copied, "output": str(output)}, indent=2))
    else:
        model_count = terminal.format_count(len(model_paths), "model")
        file_count = terminal.format_count(len(copied_paths), "other file")
        _print_line(f"converted {len(reports)} of {model_count}; copied {file_count}")
    return status


def _convert_model(options: Options, model: Path, output: Path, as_json: bool) -> int:
    if os.path.isdir(model):
        return _convert_directory(options, model, output, as_json)
    report = _convert_file(options, model, output, as_json)
    _print_result(as_json, {**report.to_dict(), "output": str(output)}, report)
    if not as_json:
        _print_line(f"wrote {output}")
    _warn_of_string_nodes(report)
    return _print_problems(report)


def _check_model(options: Options, model: Path, as_json: bool) -> int:
    with show_progress("checking"):
        findings = api.check(model, **options.to_arguments(api.check))
    _print_result(as_json, {"findings": list(map(dataclasses.asdict, findings))}, formatting.format_findings(findings))
    return bool(findings)


def _verify_models(options: Options, model: Path, converted: Path, as_json: bool) -> int:
    with _save_mismatch_inputs(converted, options, as_json), show_progress("verifying"):
        verification = api.verify(model, converted, **options.to_arguments(api.verify))
    _print_result(as_json, dataclasses.asdict(verification), Text(str(verification)))
    return not verification.verified


def _describe_truncation(source: ir.Model, outputs: dict[str, Any], pad_to: int | None) -> Iterator[str]:
    """Yield a note for each output whose row count exceeds `pad_to`."""
    names = [str(value.name) for value in source.graph.outputs]
    for name in dict.fromkeys(names):
        count_name = name + COUNT_SUFFIX
        if pad_to is not None and count_name not in names and (row_count := outputs.get(count_name, 0)) > pad_to:
            yield (
                f"output {name!r} was truncated: --pad-to {pad_to} cut {row_count - pad_to} of its {row_count} rows. "
                f"--pad-to {row_count} keeps them all"
            )


def _run_model(options: Options, model: Path, output: Path | None, as_json: bool) -> int:
    if options.provider == "cuda":
        startup.require_cuda()
    if options.target == "fast" and (reason := onnxmask_ops.why_no_kernels()):
        warnings.warn(f"{reason}, so the standard form runs", stacklevel=1)
        options = dataclasses.replace(options, target="standard")
    source = load_model(model)
    if output is not None:
        _check_output_is_not_input(output, options)
        atomic.check_destination(output, [model], "the model")
        saving.check_destination(source, output)
        check_output_format(output, source.graph.outputs)
    feeds = generation.load_or_generate_inputs(source, api.create_verification_config(options))
    with _save_mismatch_inputs(output or model, options, as_json), show_progress("running"):
        feed_options = dataclasses.replace(options, inputs=feeds, input_shapes=None, seed=Options.seed)
        result = api.convert(source, **feed_options.to_arguments(api.convert))
        report = result.report
        if any(problem.kind == FindingKind.LOAD for problem in report.problems):
            return _print_problems(report)
        try:
            outputs = runner.Runner(result.model, runner.create_quiet_options(), options.provider)(feeds)
        except ModelError as error:
            raise ModelError(f"the model fails: {error}") from None
    if output is not None:
        save_arrays(output, outputs)
    rows = [
        (name, str(getattr(array, "dtype", "sequence")), list(getattr(array, "shape", ())))
        for name, array in outputs.items()
    ]
    notes = [*report.notes, *_describe_truncation(source, outputs, options.pad_to)]
    data = {
        "outputs": {name: {"type": dtype, "shape": shape} for name, dtype, shape in rows},
        "notes": notes,
        "verification": dataclasses.asdict(report.verification),
    }
    _print_result(as_json, data, terminal.build_table(["output", "type", "shape"], rows))
    if not as_json:
        for note in notes:
            _print_line(f"note: {note}")
        _print_line(str(report.verification))
    return _print_problems(report)


def _benchmark_model(options: Options, model: Path, thread_count: int, as_json: bool) -> int:
    if options.provider == "cuda":
        startup.require_cuda()
    source = load_model(model)
    with show_progress("benchmarking"):
        feeds, timings = benchmark.benchmark_variants(source, options, thread_count)
    shapes = {name: list(getattr(array, "shape", ())) for name, array in feeds.items()}
    if not as_json:
        _print_line("inputs: " + ", ".join(f"{name} {shape}" for name, shape in shapes.items()))
    data = {"inputs": shapes, "timings": list(map(dataclasses.asdict, timings))}
    _print_result(as_json, data, formatting.format_timings(timings))
    return 0


def _copy_library(options: Options, models: Sequence[Path], output: Path, as_json: bool) -> int:
    with show_progress("writing the library"):
        report = write_library(models, output, options)
    _print_result(as_json, dataclasses.asdict(report), report)
    return 0


def _list_rules(options: Options, as_json: bool) -> int:
    rows = [(rule.name, phase.value, rule.summary) for phase in Phase for rule in RULES.values() if rule.phase == phase]
    rows += [(graph_pass.name, "pass", graph_pass.summary) for graph_pass in PASSES.values()]
    headings = ["name", "phase", "summary"]
    data = [dict(zip(headings, row, strict=True)) for row in rows]
    _print_result(as_json, data, terminal.build_table(headings, rows))
    return 0


HANDLERS: dict[str, Callable[..., int]] = {
    "bench": _benchmark_model,
    "check": _check_model,
    "convert": _convert_model,
    "library": _copy_library,
    "rules": _list_rules,
    "run": _run_model,
    "verify": _verify_models,
}


def run_command(name: str, options: Options, arguments: dict[str, Any]) -> int:
    """Call the handler of the command `name` with `options` and the other `arguments`, and return the exit status."""
    pipeline.check_rule_names(options)
    status = HANDLERS[name](options, **arguments)
    if conflict := startup.describe_package_conflict():
        warnings.warn(conflict, stacklevel=1)
    return int(status)
