"""Compares two models from their inputs to their outputs, running the converted model as its users will."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.value_info import get_value_info
from onnxmask.errors import MismatchError, ModelError
from onnxmask.graph.nodes import iter_nodes
from onnxmask.model import external_data
from onnxmask.runtime.runner import Feeds
from onnxmask.verification.arrays import is_empty
from onnxmask.verification.compare.comparator import Comparator, Outputs
from onnxmask.verification.compare.error_stats import ErrorStats, compute_error_stats
from onnxmask.verification.compare.subgraph_runner import CannotLoadError
from onnxmask.verification.inputs.elements import InputSpec
from onnxmask.verification.inputs.generation import EMPTY_SPECS
from onnxmask.verification.reference import engines, rounding
from onnxmask.verification.reference.real_tokens import select_element_masks, zero_masked_elements
from onnxmask.verification.reference.runner import ReferenceRun, ReferenceRunner

_MIN_BATCH_BYTES = 1 << 25


def _count_bytes(data: Any) -> int:
    return sum(map(_count_bytes, data)) if isinstance(data, list) else getattr(data, "nbytes", 0)


def batch_runs(runs: Iterable[ReferenceRun], model: ir.Model) -> Iterator[list[ReferenceRun]]:
    """Group `runs` into batches whose size is comparable to the weights of `model`.

    Most verifications need one batch, and then only one session is open at a time.
    """
    max_bytes = max(_MIN_BATCH_BYTES, sum(tensor.nbytes for tensor in external_data.list_tensors(model)) // 2)
    batch, batch_bytes = [], 0
    for run in runs:
        batch.append(run)
        batch_bytes += _count_bytes([*run.feeds.values(), *run.outputs.values()])
        if batch_bytes > max_bytes:
            yield batch
            batch, batch_bytes = [], 0
    if batch:
        yield batch


def find_difference(
    comparator: Comparator, run: ReferenceRun, actual: Outputs, alternatives: Iterable[Outputs]
) -> str | None:
    """Return how `actual` differs from the outputs of `run` and from `alternatives`, according to `comparator`.

    The expected outputs are first zeroed at masked positions where --unpad requires it.
    """
    masks = select_element_masks(run.outputs, actual, run.token_masks)
    zeroed_alternatives = (zero_masked_elements(outputs, masks) for outputs in alternatives)
    return comparator.find_difference(zero_masked_elements(run.outputs, masks), actual, zeroed_alternatives)


def _find_fixed_axes(model: ir.Model) -> dict[str, set[int]]:
    """Return the axes of each output that --pad-to must not pad: those of a constant size or of an input's size."""
    input_dims = {dim for value in model.graph.inputs for dim in get_value_info(value).shape or ()}
    shapes = {str(value.name): get_value_info(value).shape or () for value in model.graph.outputs}
    return {
        name: {axis for axis, dim in enumerate(shape) if isinstance(dim, int) or dim in input_dims}
        for name, shape in shapes.items()
    }


class _OutputMismatchError(MismatchError):
    """Both models ran, and an output differs."""


class EndToEndComparison:
    """Compares the outputs of the converted model with those of the reference."""

    def __init__(
        self, reference: ReferenceRunner, converted: ir.Model, modes: dict[str, bool], provider: str, pad_to: int | None
    ) -> None:
        """Prepare to run `converted` on `provider`, against `reference`.

        `modes` maps a message suffix to whether that way of running uses onnxmask's kernels. `pad_to` is the size of
        padded outputs.
        """
        self.reference, self.converted, self.modes, self.provider = reference, converted, modes, provider
        self.notes: dict[str, str] = {}  # by subject
        self.unrepaired_failures: dict[InputSpec | None, ModelError] = {}  # by input set
        self.shared_failures: list[str] = []  # errors of both optimized models on valid inputs
        tolerances, tolerance = rounding.compute_output_tolerances(reference.model), reference.config.tolerance
        if tolerance is not None:
            tolerances = {str(value.name): tolerance for value in reference.model.graph.outputs}
        self.comparator = Comparator(tolerances, tolerance is None, pad_to, _find_fixed_axes(reference.model))

    def _load(self, create_options: Callable[[], Any], kernels: bool = True) -> engines.Engine:
        try:
            return engines.create_engine(self.converted, create_options, self.provider, kernels)
        except ModelError as error:
            raise CannotLoadError(str(error)) from None

    def _run_converted(self, engine: engines.Engine, run: ReferenceRun, mode: str) -> Outputs | None:
        """Return the outputs for `run`, or None for a failure that the conversion did not cause."""
        try:
            return engine(run.feeds)
        except ModelError as error:
            if self.reference.uses_onnxruntime and self.reference.fails_when_optimized(run.feeds):
                if not any(map(is_empty, run.feeds.values())):
                    self.shared_failures.append(str(error))
                return None
            if run.spec in EMPTY_SPECS:  # the optimizer may put -1 in a Reshape, which is ambiguous for an empty tensor
                with contextlib.suppress(ModelError):
                    actual = self._load(engines.create_unoptimized_options, self.modes[mode])(run.feeds)
                    note = f"on an empty input it runs only with onnxruntime's optimizations off ({error})"
                    self.notes["empty input"] = note
                    return actual
            if self.reference.unrepaired.find_causes(error):
                self.unrepaired_failures[run.spec] = error
                return None
            text = f"the converted model fails where the source runs: {error}"
            raise MismatchError(text + mode, dict(run.feeds)) from None

    def _compare(
        self,
        engine: engines.Engine,
        runs: Iterable[tuple[ReferenceRun, Iterable[Outputs]]],
        comparator: Comparator,
        mode: str,
    ) -> None:
        for run, alternatives in runs:
            actual = self._run_converted(engine, run, mode)
            if actual is not None and (difference := find_difference(comparator, run, actual, alternatives)):
                raise _OutputMismatchError(f"output {difference}{mode}", dict(run.feeds))

    def compare(
        self, runs: Sequence[ReferenceRun], run_unrounded: Callable[[Feeds], Iterable[Any]] = lambda _: ()
    ) -> None:
        """Raise MismatchError unless the converted model agrees with `runs`.

        `run_unrounded` yields further valid outputs for a set of feeds.
        """
        try:
            self._compare_modes(runs, run_unrounded)
        except _OutputMismatchError:
            if not self._may_fuse_differently():
                raise
            self.reference.create_optimized_options = engines.create_unfused_options
            self._compare_modes(runs, run_unrounded)
            self.notes["fusion"] = "run with session.disable_quant_qdq=1, since fused integer kernels add an error"

    def _may_fuse_differently(self) -> bool:
        """Return whether onnxruntime may use integer kernels, which can saturate, only in the converted model."""
        reference = self.reference
        is_fused = reference.create_optimized_options is engines.create_optimized_options
        has_pairs = any(node.op_type == "QuantizeLinear" for node in reference.model.graph)
        return is_fused and has_pairs and (reference.is_unpadded or not reference.uses_onnxruntime)

    def _compare_modes(self, runs: Sequence[ReferenceRun], run_unrounded: Callable[[Feeds], Iterable[Any]]) -> None:
        alternatives = [
            itertools.tee(
                self.reference.generate_alternative_outputs(run.feeds, run_unrounded(run.feeds)), len(self.modes)
            )
            for run in runs
        ]
        for index, (mode, kernels) in enumerate(self.modes.items()):
            paired = [(run, copies[index]) for run, copies in zip(runs, alternatives, strict=True)]
            # An output counts as compared only on the kernels, not on the function bodies.
            comparator = (
                self.comparator if kernels else dataclasses.replace(self.comparator, compared=set(), unstable_errors={})
            )
            self._compare(self._load(self.reference.create_optimized_options, kernels), paired, comparator, mode)
            self.comparator.worst, self.comparator.drift = comparator.worst, comparator.drift

    def fails_on(self, feeds: Feeds) -> bool:
        """Return whether the converted model fails on `feeds`, with onnxruntime's optimizations on or off."""
        try:
            for create_options in (engines.create_optimized_options, engines.create_unoptimized_options):
                self._load(create_options)(feeds)
        except ModelError:
            return True
        return False

    def check_loads(self) -> None:
        """Raise CannotLoadError if onnxruntime cannot load the converted model."""
        self._load(engines.create_unoptimized_options)  # the optimizer might constant-fold a huge tensor

    def compare_strictly(self, runs: Sequence[ReferenceRun]) -> None:
        """Compare on `runs` without accepting drift, for models whose intermediate values differ beyond rounding."""
        unchanged = (
            set(map(rounding.get_connectivity, iter_nodes(self.converted.graph)))
            if self.reference.uses_onnxruntime
            else set()
        )
        comparator = Comparator(
            rounding.compute_output_tolerances(self.reference.model, unchanged),
            False,
            self.comparator.pad_to,
            self.comparator.fixed_axes,
        )
        self._compare(self._load(engines.create_unoptimized_options), [(run, ()) for run in runs], comparator, "")


class OptionEffect:
    """Measures how much an option changes the source's outputs."""

    def __init__(self, option: str, baseline: ReferenceRunner) -> None:
        """Compare with `baseline`, the reference without the command-line option named `option`."""
        self.option, self._engine = option, baseline.create_engine()
        self._errors: dict[str, ErrorStats] = {}

    def measure(self, runs: Sequence[ReferenceRun]) -> None:
        """Record the difference between the outputs of `runs` and the baseline's."""
        for run in runs:
            try:
                before = self._engine(run.feeds)
            except ModelError:
                continue
            for name, after in run.outputs.items():
                self._errors[name] = self._errors.get(name, ErrorStats()).merge(
                    compute_error_stats(before[name], after)
                )

    def __str__(self) -> str:
        name, change = max(self._errors.items(), key=lambda item: item[1], default=("", ErrorStats()))
        if not change.max_error:
            return f"{self.option} changed no output"
        if np.isinf(change.max_error):
            return f"{self.option} changed output {name!r} in a NaN, an infinity, an integer or its shape"
        return f"{self.option} changed output {name!r} by up to {change.max_error:.1g} of its scale"
