"""The functions `convert`, `check` and `verify`."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

import onnxmask_ops
from onnxmask import pipeline
from onnxmask.diagnostics import smoke_test
from onnxmask.errors import MismatchError
from onnxmask.fallback import retry_without_optional_rewrites
from onnxmask.model import external_data, saving
from onnxmask.model.loading import ModelSource, get_source_path, load_model
from onnxmask.options import Inputs, InputShapes, Options, document_options
from onnxmask.report import Finding, FindingKind, Report, Verification
from onnxmask.runtime import runner

# `verification` is imported on first use, so that a conversion without it starts faster.
if TYPE_CHECKING:
    from onnxmask.verification.inputs.generation import VerificationConfig


@dataclass
class Result:
    """A converted model and its report."""

    model: ir.Model
    report: Report
    source: Path | None = None  # the source model's file
    source_data: Collection[Path] = ()  # the source's external data files, which `model` may no longer use

    def save(self, path: str | os.PathLike[str], progress: saving.ProgressCallback | None = None) -> None:
        """Write the model, and its external data beside it, atomically.

        Args:
            path: The model file to write.
            progress: Called with the number of bytes written so far and the total.
        """
        saving.check_destination(self.model, Path(path), self.source_data)
        saving.save_model(self.model, Path(path), self.source, progress)


def create_verification_config(options: Options) -> "VerificationConfig":
    """Return the part of `options` that selects the inputs and the tolerance."""
    from onnxmask.verification.inputs.generation import VerificationConfig

    return VerificationConfig(options.inputs, options.input_shapes or {}, options.seed, options.tolerance)


def _generate_feeds(model: ir.Model) -> Iterator[dict[str, Any]]:
    from onnxmask.verification.inputs import generation

    with contextlib.suppress(generation.CannotGenerateError):
        yield from generation.generate_candidates(model, create_verification_config(Options()))


def _account_for_missing_kernels(verification: Verification, model: ir.Model) -> Verification:
    """Downgrade `verification` to partly verified if `model` uses kernels that cannot run in this process."""
    reason = verification.runs and runner.uses_kernels(model) and onnxmask_ops.why_no_kernels()
    if not reason:
        return verification
    missed = f"only the function bodies ran, not the kernels: {reason}"
    detail = f"{missed}; {verification.detail}"
    return dataclasses.replace(verification, verified=False, detail=detail, missed=(missed, *verification.missed))


def _convert_to_loadable(
    convert_source: Callable[[Options], pipeline.Conversion],
    options: Options,
    validate: Callable[[pipeline.Conversion, Options], None],
) -> pipeline.Conversion:
    """Convert and validate. If the result does not load, do both again without the optional rewrites at fault."""
    conversion, mismatch = convert_source(options), None
    try:
        validate(conversion, options)
    except MismatchError as error:
        mismatch = error
    if mismatch or any(problem.kind == FindingKind.LOAD for problem in conversion.report.problems):
        retried = retry_without_optional_rewrites(
            conversion, options, convert_source, lambda result: smoke_test.get_load_error(result.model, result.rewriter)
        )
        if retried:
            validate(*retried)
            return retried[0]
    if mismatch:
        raise mismatch
    return conversion


def _validate_conversion(source: ir.Model, conversion: pipeline.Conversion, options: Options) -> None:
    """Verify `conversion` against `source` if `options.verify`, and smoke-test it unless verification ran it."""
    if options.verify:
        from onnxmask.verification import verifier

        verification = verifier.verify_conversion(source, conversion, options, create_verification_config(options))
        conversion.report.verification = _account_for_missing_kernels(verification, conversion.model)
    if not conversion.report.verification.runs:
        generate_feeds = functools.partial(_generate_feeds, source) if options.verify else None
        smoke_test.smoke_test_converted(conversion.model, conversion.rewriter, conversion.report, generate_feeds)


@document_options
def convert(
    source: ModelSource,
    target: str = Options.target,
    provider: str = Options.provider,
    verify: bool = Options.verify,
    pad_to: int | None = Options.pad_to,
    *,
    skip: Collection[str] = Options.skip,
    only: Collection[str] = Options.only,
    unpad: bool = Options.unpad,
    mask_value: float | None = Options.mask_value,
    inputs: Inputs = Options.inputs,
    input_shapes: InputShapes = Options.input_shapes,
    seed: int = Options.seed,
    tolerance: float | None = Options.tolerance,
) -> Result:
    """Rewrite the masks and fills of a model.

    Args:
        source: A path, bytes, an `onnx.ModelProto` or an `onnx_ir.Model`. It is never modified.
        target, provider, verify, pad_to, skip, only, unpad, mask_value: See `Options`.
        inputs, input_shapes, seed, tolerance: See `Options`.

    `inputs` may also be a dict of arrays.

    Returns:
        The converted model and its report. `report.problems` lists the nodes that still cannot run.

    Raises:
        MismatchError: Verification found a difference.
    """
    options = Options.from_arguments(locals())
    pipeline.check_rule_names(options)
    model = load_model(source)
    conversion = _convert_to_loadable(
        functools.partial(pipeline.convert, model), options, functools.partial(_validate_conversion, model)
    )
    return Result(conversion.model, conversion.report, get_source_path(source), external_data.get_data_files(model))


@document_options
def check(
    source: ModelSource,
    provider: str = Options.provider,
    target: str = Options.target,
    pad_to: int | None = Options.pad_to,
    *,
    skip: Collection[str] = Options.skip,
    only: Collection[str] = Options.only,
    unpad: bool = Options.unpad,
    mask_value: float | None = Options.mask_value,
) -> list[Finding]:
    """List the nodes of a model that fail, give wrong values or are slow.

    Args:
        source: A path, bytes, an `onnx.ModelProto` or an `onnx_ir.Model`. It is never modified.
        provider, target, pad_to, skip, only, unpad, mask_value: See `Options`.

    Returns:
        The findings. Each says whether `convert` with the same options fixes it.
    """
    options = Options.from_arguments(locals())
    pipeline.check_rule_names(options)
    model = load_model(source)
    generate_feeds = functools.partial(_generate_feeds, model)
    conversion = _convert_to_loadable(
        functools.partial(pipeline.convert_inlined, model),
        options,
        lambda result, _: smoke_test.smoke_test_converted(result.model, result.rewriter, result.report, generate_feeds),
    )
    smoke_test.smoke_test_source(model, conversion.model, conversion.rewriter, conversion.report, generate_feeds)
    return conversion.report.findings


@document_options
def verify(
    source: ModelSource,
    converted: ModelSource,
    provider: str = Options.provider,
    *,
    pad_to: int | None = Options.pad_to,
    unpad: bool = Options.unpad,
    mask_value: float | None = Options.mask_value,
    inputs: Inputs = Options.inputs,
    input_shapes: InputShapes = Options.input_shapes,
    seed: int = Options.seed,
    tolerance: float | None = Options.tolerance,
) -> Verification:
    """Compare the outputs of two models.

    Args:
        source: The reference model: a path, bytes, an `onnx.ModelProto` or an `onnx_ir.Model`.
        converted: The model to compare with it, in any of those forms.
        provider, pad_to, unpad, mask_value, inputs, input_shapes, seed, tolerance: See `Options`.

    Pass the `pad_to`, `unpad` and `mask_value` that `converted` was made with. `inputs` may also be a dict of arrays.

    Raises:
        MismatchError: The outputs differ.
    """
    options = Options.from_arguments(locals())
    from onnxmask.verification import verifier

    source_model, converted_model = load_model(source), load_model(converted)
    verification = verifier.verify_pair(source_model, converted_model, options, create_verification_config(options))
    return _account_for_missing_kernels(verification, converted_model) if provider == "cpu" else verification
