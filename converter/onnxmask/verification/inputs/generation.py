"""Defines the seeded input sets, and the fallbacks to try when a model rejects one."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.value_info import Array, get_declared_dtype
from onnxmask.errors import UsageError
from onnxmask.graph.dtypes import FLOAT_TYPES
from onnxmask.graph.nodes import iter_model_graphs
from onnxmask.verification.inputs.elements import (
    ALL_FALSE,
    ALL_TRUE,
    FULLY_MASKED,
    LEFT_PADDED,
    MASK_STYLES,
    RIGHT_PADDED,
    SCATTERED,
    ElementGenerator,
    InputSpec,
)
from onnxmask.verification.inputs.hints import InputHints
from onnxmask.verification.inputs.shapes import CannotGenerateError as CannotGenerateError
from onnxmask.verification.inputs.shapes import choose_shapes
from onnxmask.verification.inputs.user_inputs import check_shape, get_required_inputs, read_inputs

MAX_ELEMENT_COUNT = 1 << 28  # in all inputs of one run together
_MAX_SHORT_ROW_SIZE = 8
_WINDOWED_OPS = {"Conv", "ConvInteger", "QLinearConv", "FusedConv", "MaxPool", "AveragePool", "STFT", "DFT"}


@dataclass(frozen=True)
class VerificationConfig:
    """The options that choose verification's inputs and its tolerance."""

    inputs: Mapping[str, Any] | str | os.PathLike[str] | None
    shapes: Mapping[str, Sequence[int]]
    seed: int = 0
    tolerance: float | None = None


BASIC_SPEC = InputSpec((2, 5, 3, 4))
LARGE_SPEC = InputSpec(
    (3, 130, 32, 32, 2), row_patterns=(RIGHT_PADDED, LEFT_PADDED)
)  # several tiles of attention, or a small image
_MEDIUM_SIZES = (5, 9, 2, 5)
REGULAR_SPECS = (
    BASIC_SPEC,
    InputSpec((3, 7, 4, 2), ALL_TRUE),
    InputSpec((2, 4, 6, 3), ALL_FALSE),
    InputSpec((1,)),
    LARGE_SPEC,
    InputSpec(_MEDIUM_SIZES, row_patterns=(LEFT_PADDED, RIGHT_PADDED, SCATTERED, FULLY_MASKED), has_thresholds=True),
)
NON_FINITE_SPECS = tuple(InputSpec((7, 9, 2, 5), style, has_non_finite=True) for style in MASK_STYLES)
EMPTY_SPECS = (InputSpec((0, 5, 3, 4)), InputSpec((2, 0, 3, 4)), InputSpec((2, 5, 0, 4)))
SCALED_SPECS = (
    *(InputSpec(_MEDIUM_SIZES, has_thresholds=True, scale=scale) for scale in (4, 32, 1 / 32)),
    *(InputSpec(_MEDIUM_SIZES, style, scale=32) for style in (ALL_TRUE, ALL_FALSE)),
    *(InputSpec(_MEDIUM_SIZES, has_thresholds=True, scale=scale) for scale in (1024, 1 / 1024, 2**20)),
)
ALL_SPECS = (*REGULAR_SPECS, *NON_FINITE_SPECS, *EMPTY_SPECS, *SCALED_SPECS)


class Attempt(NamedTuple):
    """One way to generate an input set, among those that are tried until the model accepts one."""

    sizes: tuple[int, ...]
    is_conservative: bool = False
    is_signal: bool = False


def _list_signal_sizes(model: ir.Model, spec: InputSpec) -> list[tuple[int, ...]]:
    """Return sizes of audio or images that exceed the sliding windows of `model`, or none if it has no windows."""
    ranks = [len(value.shape or ()) for value in get_required_inputs(model) if get_declared_dtype(value) in FLOAT_TYPES]
    if not ranks or not any(node.op_type in _WINDOWED_OPS for graph in iter_model_graphs(model) for node in graph):
        return []
    batch_size, is_large = min(spec.sizes[0], 2), spec == LARGE_SPEC
    if max(ranks) > 3:
        side = 128 if is_large else 64
        return [(batch_size, 3, side), (batch_size, side, side, 3), (1, 3, 224), (1, 224, 224, 3)]
    leading = (batch_size, 1)[: max(max(ranks) - 1, 0)]
    return [(*leading, length) for length in ((16000, 3000) if is_large else (3000, 16000))]


def _has_short_rows(model: ir.Model) -> bool:
    """Return whether axis 0 lists elements or detections, not a batch. It must then be long enough for varied data."""
    rows = (list(value.shape or ())[1:] for value in get_required_inputs(model))
    sizes = ([dim if isinstance(dim, int) and dim >= 0 else math.inf for dim in row] for row in rows)
    return all(math.prod(row) <= _MAX_SHORT_ROW_SIZE for row in sizes)


def list_attempts(model: ir.Model, spec: InputSpec) -> list[Attempt]:
    """Return the attempts at `spec` for `model`: as specified, then equal sizes, conservative values and signals."""
    if spec in EMPTY_SPECS:
        return [Attempt(spec.sizes)]
    # GroupQueryAttention takes a padded batch only as a first prompt, whose cache is empty.
    has_prompts = any(node.op_type == "GroupQueryAttention" for graph in iter_model_graphs(model) for node in graph)
    prompts = [Attempt((*spec.sizes[:2], 0, *spec.sizes[3:]))] if has_prompts and spec.sizes[2:] else []
    if spec.is_long:
        sequence_first = (spec.sizes[1], spec.sizes[0], *spec.sizes[2:])
        return [*prompts, Attempt(spec.sizes), Attempt(spec.sizes, True), Attempt(sequence_first)]
    equal_size = min(max(spec.sizes), 32)
    attempts = [Attempt(spec.sizes), Attempt((equal_size,)), Attempt(spec.sizes, True), Attempt((1, equal_size), True)]
    if spec != BASIC_SPEC and _has_short_rows(model):
        attempts.insert(0, Attempt((math.prod(spec.sizes[:2]),)))
    all_attempts = prompts + attempts + [Attempt(sizes, is_signal=True) for sizes in _list_signal_sizes(model, spec)]
    return [attempt for attempt in all_attempts if not (attempt.is_conservative and spec in SCALED_SPECS)]


def generate_inputs(
    model: ir.Model, config: VerificationConfig, spec: InputSpec, attempt: Attempt, hints: InputHints
) -> dict[str, Array]:
    """Return the feeds of `model` for one `attempt` at `spec`, using `hints` and the shapes and seed of `config`."""
    for name, shape in config.shapes.items():
        check_shape(model, name, shape)
    shapes = choose_shapes(get_required_inputs(model), attempt.sizes, config.shapes)
    if (element_count := sum(map(math.prod, shapes.values()))) > MAX_ELEMENT_COUNT:
        message = (
            f"the inputs would have {element_count:,} elements, and at most {MAX_ELEMENT_COUNT:,} are generated. "
            "Use --inputs."
        )
        raise UsageError(message) if config.shapes else CannotGenerateError(message)
    random = np.random.default_rng([config.seed, len(ALL_SPECS) if spec.is_long else ALL_SPECS.index(spec)])
    sequence_length = max(next((shape[1] for shape in shapes.values() if len(shape) > 1), 3), 1)
    generate_elements = ElementGenerator(random, spec, hints, sequence_length, attempt.is_conservative)
    return {str(value.name): generate_elements(value, tuple(shape)) for value, shape in shapes.items()}


def generate_candidates(
    model: ir.Model, config: VerificationConfig, spec: InputSpec = BASIC_SPEC
) -> Iterator[dict[str, Array]]:
    """Yield the feeds of each attempt at `spec` under `config`, to be tried until `model` accepts one."""
    return (generate_inputs(model, config, spec, attempt, InputHints()) for attempt in list_attempts(model, spec))


def load_or_generate_inputs(
    model: ir.Model, config: VerificationConfig, spec: InputSpec = BASIC_SPEC
) -> dict[str, Any]:
    """Return the user's inputs from `config`, or else the first feeds that `spec` generates for `model`."""
    try:
        return (
            next(generate_candidates(model, config, spec))
            if config.inputs is None
            else read_inputs(model, config.inputs)
        )
    except CannotGenerateError as error:
        raise UsageError(str(error)) from None
