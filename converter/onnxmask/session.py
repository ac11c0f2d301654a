"""An onnxruntime session that converts its model first."""

import functools
import itertools
import os
import tempfile
import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime as ort

import onnxmask_ops
from onnxmask import pipeline
from onnxmask.analysis.dims import is_static
from onnxmask.analysis.value_info import MAX_CONSTANT_SIZE, get_value_info
from onnxmask.errors import FileError, InternalError, ModelError
from onnxmask.fallback import retry_without_optional_rewrites
from onnxmask.logs import logger
from onnxmask.model import external_data, map_types, saving
from onnxmask.model.loading import ModelSource, load_model
from onnxmask.options import DEFAULT_RUN_TARGET, Options, document_options
from onnxmask.report import FindingKind, Report
from onnxmask.rewriter.builder import BUILT_KEY
from onnxmask.runtime import runner
from onnxmask.runtime.failures import parse_ort_error
from onnxmask.runtime.providers import describe_kernel_table, startup
from onnxmask.runtime.session_options import SessionOptionsInfo, get_data_directory, inspect_session_options
from onnxmask.terminal import summarize_names


def _adapt_to_providers(options: Options, started_providers: list[str], has_other_providers: bool) -> Options:
    """Return `options` for `started_providers`. `has_other_providers` is set if the session options hold providers."""
    if startup.CUDA in started_providers:
        return replace(options, provider="cuda")
    if has_other_providers or not startup.CPU_ONLY_PROVIDERS.issuperset(started_providers):
        return replace(options, target="standard")  # our CPU kernels would partition another provider's graph
    return options


def _convert_with_overrides(model: ir.Model, options: Options, overridden_names: set[str]) -> pipeline.Conversion:
    """Convert `model`, treating the initializers in `overridden_names` as inputs so that no rule reads their values."""
    graph = model.graph
    if overridden_names and (model.ir_version < 4 or overridden_names - graph.initializers.keys()):
        raise ModelError("the session options override initializers that cannot be distinguished from constants")
    added_names = {name for name in overridden_names if not graph.initializers[name].is_graph_input()}
    graph.inputs.extend(graph.initializers[name] for name in sorted(added_names))
    conversion = pipeline.convert(model, options)
    graph.inputs[:] = [value for value in graph.inputs if value.name not in added_names]

    def can_stay_constant(value: ir.Value) -> bool:
        # onnxruntime prepacks a constant for speed, but may fold the stored value into a new node that reads it.
        is_large = value.const_value is not None and value.const_value.size > MAX_CONSTANT_SIZE
        return value.name in added_names and is_large and not any(BUILT_KEY in node.meta for node in value.consumers())

    inputs = conversion.model.graph.inputs
    inputs[:] = [value for value in inputs if not can_stay_constant(value)]
    return conversion


def _check_padding(conversion: pipeline.Conversion, pad_to: int) -> None:
    """Raise ModelError if a selection stays dynamic, and warn if a dynamic output has no selection to pad."""
    report = conversion.report
    for problem in report.problems:
        if problem.kind == FindingKind.SHAPE:
            raise ModelError(f"pad_to={pad_to} cannot make the model static: {problem}")
    outputs = conversion.model.graph.outputs
    dynamic_names = [str(value.name) for value in outputs if not is_static(get_value_info(value).shape)]
    if dynamic_names and "pad_to" not in report.applied:
        note = f"pad_to={pad_to} padded nothing, so output {summarize_names(dynamic_names)} keeps its dynamic shape"
        report.notes.append(note)
        warnings.warn(note, stacklevel=4)


def _convert_to_path_or_bytes(source: ModelSource) -> Any:
    if isinstance(source, str | os.PathLike):
        return source
    if isinstance(source, ir.Model):
        return map_types.to_proto(source).SerializeToString()
    return source.SerializeToString() if isinstance(source, onnx.ModelProto) else bytes(source)


class InferenceSession(ort.InferenceSession):  # type: ignore[misc]
    """An `onnxruntime.InferenceSession` that first converts its model in memory, without verifying it.

    `report` says what changed. A model that cannot be converted runs unchanged, and `report.notes` says why.
    """

    report: Report

    @document_options
    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        *,
        target: str = DEFAULT_RUN_TARGET,
        pad_to: int | None = Options.pad_to,
        skip: Collection[str] = Options.skip,
        only: Collection[str] = Options.only,
        unpad: bool = Options.unpad,
        mask_value: float | None = Options.mask_value,
        **kwargs: Any,
    ) -> None:
        """Convert a model for the providers that start, and load it.

        Args:
            path_or_bytes: A path, bytes, an `onnx.ModelProto` or an `onnx_ir.Model`. It is never modified.
            sess_options: An `onnxruntime.SessionOptions`, on which onnxmask's operators are registered.
            providers: The execution providers in order of preference, as onnxruntime takes them.
            provider_options: A dict of options for each of `providers`.
            target, pad_to, skip, only, unpad, mask_value: See `Options`.
            **kwargs: Passed to `onnxruntime.InferenceSession`.
        """
        if isinstance(provider_options, str):
            raise TypeError(f"the fourth argument is provider_options. Write target={provider_options!r}.")
        options = Options.from_arguments(locals())
        pipeline.check_rule_names(options)
        started_providers = startup.probe_providers(providers or [], provider_options)
        has_other_providers = not providers and bool(sess_options and sess_options.has_providers())
        options = _adapt_to_providers(options, started_providers, has_other_providers)
        notes = []
        if options.target == "fast" and options.provider == "cpu" and (reason := onnxmask_ops.why_no_kernels()):
            notes.append(f"{reason}, so the session runs the standard form")
            warnings.warn(notes[0], stacklevel=2)
            options = replace(options, target="standard")
        needs_cuda = startup.CUDA in started_providers and startup.CPU not in started_providers
        if needs_cuda:
            kwargs["enable_fallback"] = False
        if providers:
            is_started = [startup.get_provider_name(provider) in started_providers for provider in providers]
            kwargs["providers"] = list(itertools.compress(providers, is_started)) or [startup.CPU]
            if provider_options is not None and any(is_started):
                kwargs["provider_options"] = list(itertools.compress(provider_options, is_started))

        self._user_options = sess_options
        try:
            self._convert_and_load(path_or_bytes, options, kwargs)
        except (FileError, ModelError, InternalError) as error:
            if options.changes_outputs or isinstance(error, external_data.DataLocationError):
                raise
            self._load_unconverted(path_or_bytes, error, kwargs)
            runtime = describe_kernel_table(options.provider)
            self.report = Report("none", options.provider, runtime, (0, 0), {}, {}, {}, [], [], [])
            notes = [f"the model runs as it is, without conversion: {error}"]
            logger.info("%s", notes[0])
            if isinstance(error, InternalError):
                warnings.warn(notes[0], RuntimeWarning, stacklevel=2)
        self.report.notes += notes
        if needs_cuda:
            startup.require_cuda(self.get_providers())

    def get_session_options(self) -> Any:
        """Return the caller's options. The session's copy names its data directory, so it is not safe to reuse."""
        return self._user_options or ort.SessionOptions()

    def _convert_and_load(self, source: ModelSource, options: Options, kwargs: dict[str, Any]) -> None:
        user_options = self._user_options
        model = load_model(source, user_options and get_data_directory(user_options))
        options_info = (
            inspect_session_options(user_options, model)
            if user_options
            else SessionOptionsInfo(set(), ort.SessionOptions())
        )
        convert = functools.partial(
            _convert_with_overrides, model, overridden_names=options_info.overridden_initializers
        )

        def get_load_error(conversion: pipeline.Conversion) -> str | None:
            try:
                self._load_conversion(conversion, options_info.copy, kwargs)
            except ModelError as error:
                return str(error)
            return None

        conversion = convert(options)
        try:
            self._load_conversion(conversion, options_info.copy, kwargs)
        except ModelError:
            retried = retry_without_optional_rewrites(conversion, options, convert, get_load_error)
            if retried is None:
                raise
            conversion = retried[0]
            self._load_conversion(conversion, options_info.copy, kwargs)
        if options.pad_to is not None:
            _check_padding(conversion, options.pad_to)
        if problem := conversion.report.get_unpad_problem():  # not an error: the session returns the source's values
            warnings.warn(str(problem), stacklevel=3)

    def _load_conversion(self, conversion: pipeline.Conversion, options_copy: Any, kwargs: dict[str, Any]) -> None:
        self.report = conversion.report
        path_or_bytes, session_options = self._serialize_model(conversion.model, options_copy)
        runner.register_operators(conversion.model, session_options)
        try:
            super().__init__(path_or_bytes, session_options, **kwargs)
        except (TypeError, ValueError):  # an invalid argument
            raise
        except Exception as error:  # onnxruntime's errors share no base class
            problems = (problem for problem in self.report.problems if problem.kind == FindingKind.LOAD)
            known_errors = (ModelError(str(problem)) for problem in problems)
            raise next(known_errors, parse_ort_error(error, loading=True)) from error

    def _serialize_model(self, model: ir.Model, options_copy: Any) -> tuple[bytes | Path, Any]:
        """Return `model` and the session options for onnxruntime. Only `options_copy` may name the data directory."""
        user_options = self._user_options
        options = user_options or options_copy
        if not external_data.get_data_files(model):
            return runner.to_session_proto(model, options).SerializeToString(), options
        needs_original = user_options and (user_options.has_providers() or runner.needs_third_party_operators(model))
        if options_copy and not needs_original:
            return runner.to_session_proto(model, options_copy).SerializeToString(), options_copy
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="onnxmask-", ignore_cleanup_errors=True)
        saving.save_model(model, path := Path(self._temporary_directory.name, "model.onnx"))
        return path, options

    def _load_unconverted(self, source: ModelSource, conversion_error: Exception, kwargs: dict[str, Any]) -> None:
        """Load `source` unchanged. If onnxruntime rejects it too, raise `conversion_error`, which is clearer."""
        try:
            super().__init__(_convert_to_path_or_bytes(source), self._user_options, **kwargs)
        except Exception as error:
            raise conversion_error from error
