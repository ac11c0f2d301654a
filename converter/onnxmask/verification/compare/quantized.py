"""Compares two quantized models with the rounding of activations removed from both.

As quantized, a difference in the last bit flips a rounding, and later layers amplify it until it hides real faults.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx_ir as ir

from onnxmask.errors import MismatchError, ModelError
from onnxmask.runtime.runner import Feeds
from onnxmask.verification.compare.comparator import Comparator
from onnxmask.verification.compare.end_to_end import EndToEndComparison
from onnxmask.verification.compare.subgraph_runner import CannotLoadError
from onnxmask.verification.reference import engines
from onnxmask.verification.reference.runner import ReferenceRun, ReferenceRunner
from onnxmask.verification.reference.unrounding import is_quantizer, remove_rounding

UNROUNDED = "with the rounding of quantized activations removed from both models"


class UnroundedComparison:
    """Compares the unrounded models. It builds them on first use, since most verifications do not need them."""

    def __init__(
        self,
        comparison: EndToEndComparison,
        converted: ir.Model,
        create_reference: Callable[[ir.Model], ReferenceRunner],
    ) -> None:
        """Wrap `comparison` of the quantized models.

        `converted` is its converted model, inlined. `create_reference` makes the runner for the unrounded source.
        """
        self._quantized, self._converted, self._create_reference = comparison, converted, create_reference
        self.comparator: Comparator | None = None  # set once a comparison has run

    @functools.cached_property
    def _unrounded(self) -> tuple[EndToEndComparison, engines.Engine] | None:
        """Return the comparison and the source's engine, or None unless the same operators stay rounded in both."""
        comparison = self._quantized
        if comparison.reference.config.tolerance is not None or not any(
            map(is_quantizer, comparison.reference.model.graph)
        ):
            return None
        source, converted = remove_rounding(comparison.reference.model), remove_rounding(self._converted)
        if source.unsupported_operators != converted.unsupported_operators:
            return None
        reference = self._create_reference(source.model)
        reference.unrepaired = comparison.reference.unrepaired
        reference.create_optimized_options = engines.create_unfused_options  # or it quantizes activations again
        return EndToEndComparison(
            reference, converted.model, comparison.modes, comparison.provider, comparison.comparator.pad_to
        ), reference.create_engine()

    def run_source(self, feeds: Feeds) -> Iterator[dict[str, Any]]:
        """Yield the unrounded source's outputs for `feeds`, if any. They measure the source's quantization error."""
        if self._unrounded:
            with contextlib.suppress(ModelError):
                yield self._unrounded[1](feeds)

    def compare(self, runs: Sequence[ReferenceRun]) -> None:
        """Compare the unrounded models on the inputs of `runs`, and raise MismatchError if they differ."""
        if not self._unrounded:
            return
        comparison = self._unrounded[0]
        try:
            comparison.compare(
                [run._replace(outputs=outputs) for run in runs for outputs in self.run_source(run.feeds)]
            )
        except CannotLoadError:
            return
        except MismatchError as error:
            raise MismatchError(f"{error}, {UNROUNDED}", error.inputs) from None
        self.comparator = comparison.comparator
