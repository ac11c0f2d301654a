"""Builds the `Verification` result: what was compared, and what was missed."""

from collections.abc import Sequence
from typing import NamedTuple

from onnxmask.report import Verification
from onnxmask.terminal import format_count, summarize_names
from onnxmask.verification.compare.comparator import Comparator
from onnxmask.verification.inputs.dependencies import is_mask_input
from onnxmask.verification.inputs.elements import InputSpec
from onnxmask.verification.inputs.generation import REGULAR_SPECS
from onnxmask.verification.inputs.user_inputs import get_required_inputs
from onnxmask.verification.reference.runner import ReferenceRunner

_MAX_LISTED_COUNT = 3


class ComparedInputs(NamedTuple):
    """A summary of one input set that the source accepted."""

    spec: InputSpec | None
    shapes: tuple[object, ...]


def _describe_agreement(comparator: Comparator) -> str:
    if not comparator.worst.max_error:
        return "are equal where they could be compared" if comparator.unstable else "are equal"
    basis = f", as the source drifts {comparator.drift:.1g} by itself" if comparator.drift else ""
    worst, tolerance = comparator.worst, comparator.max_tolerance
    return f"agree within {worst.reported_error:.1g} ({tolerance:.1g} allowed{basis}; cosine {worst.cosine:.6f})"


def _describe_inputs(reference: ReferenceRunner, compared: Sequence[ComparedInputs]) -> str:
    styles = dict.fromkeys(inputs.spec.mask_style for inputs in compared if inputs.spec)
    if not styles:
        return "the inputs given"
    description = format_count(len({inputs.shapes for inputs in compared}), "size")
    if any(map(is_mask_input, get_required_inputs(reference.model))):
        description += f"; masks {', '.join(styles)}"
    return f"{format_count(len(compared), 'seeded input set')} ({description})"


def list_missing_coverage(reference: ReferenceRunner, comparators: Sequence[Comparator]) -> list[str]:
    """Return a message for each gap in the runs of `reference`, and each output that no `comparators` compared."""
    missed = []
    if 2 * reference.rejected_regular_count > len(REGULAR_SPECS):
        accepted_count = len(REGULAR_SPECS) - reference.rejected_regular_count
        missed.append(f"the source ran on only {accepted_count} of the {len(REGULAR_SPECS)} main input sets")
    if not comparators[0].allows_drift and comparators[0].is_vacuous:
        missed.append(f"a tolerance of {comparators[0].max_tolerance:g} accepts even an output of zeros")
    for name in dict.fromkeys(str(value.name) for value in reference.model.graph.outputs):
        if any(name in comparator.compared for comparator in comparators):
            continue
        if any(name in comparator.unstable for comparator in comparators):
            missed.append(f"output {name!r} drifts too far in the source itself to be compared")
        else:
            missed.append(f"output {name!r} was always empty or all NaN")
    return missed


def create_verification(
    reference: ReferenceRunner,
    comparator: Comparator,
    compared: Sequence[ComparedInputs],
    missed: Sequence[str],
    notes: Sequence[str],
) -> Verification:
    """Summarize the runs of `reference` on the input sets `compared`, with the errors that `comparator` measured.

    Any entry in `missed` makes the result partly verified. `notes` are appended to its detail.
    """
    backend = "onnxruntime" if reference.uses_onnxruntime else "NumPy definitions of its operators"
    agreement, inputs = _describe_agreement(comparator), _describe_inputs(reference, compared)
    clauses = [f"outputs {agreement} on {inputs}, against the source on {backend}", *notes]
    if comparator.inferred_pad_to:
        clauses.append(
            f"padded outputs have {format_count(comparator.inferred_pad_to, 'row')}, which --pad-to N would check"
        )
    if reference.unexceeded_limits:
        clauses.append(f"no batch had more tokens than the {reference.unexceeded_limits[0]:,} rows of a lookup table")
    if comparator.allows_drift and comparator.is_vacuous:
        clauses.append("that tolerance accepts any output, so only the checks of the rewritten parts count")
    if unstable := sorted(comparator.unstable):
        clauses.append(
            f"the source drifts so far in output {summarize_names(unstable)} that some input sets are inconclusive"
        )
    if reference.rejections:
        clauses.append(
            f"the source rejected {format_count(len(reference.rejections), 'input set')} ({reference.rejections[0]})"
        )
    detail = "; ".join(clauses)
    if missed:
        listed = list(missed[:_MAX_LISTED_COUNT])
        if len(missed) > _MAX_LISTED_COUNT:
            listed.append(f"and {len(missed) - _MAX_LISTED_COUNT} more, which --json lists")
        detail = f"{'; '.join(listed)}. Use --inputs with data that reaches this. Otherwise, {detail}"
    counts = (len(compared), len(reference.rejections))
    return Verification(
        not missed,
        detail,
        *counts,
        tuple(missed),
        comparator.worst.reported_error,
        comparator.max_tolerance,
        comparator.worst.cosine,
    )
