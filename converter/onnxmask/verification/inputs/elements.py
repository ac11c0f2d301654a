"""Generates the elements of inputs: masks, token ids, lengths and other numbers."""

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.value_info import Array, get_declared_dtype
from onnxmask.graph.dtypes import FLOAT_TYPES, NUMERIC_TYPES, T
from onnxmask.verification.inputs.dependencies import is_mask_input
from onnxmask.verification.inputs.hints import InputHints, get_table_size, is_divisor
from onnxmask.verification.inputs.shapes import CannotGenerateError

_LENGTH = re.compile(r"len(gth)?s?($|[^a-z])", re.IGNORECASE)
_SCALE = re.compile(r"scale|temperature|speed", re.IGNORECASE)
_VOICE = re.compile(r"style|speaker|voice", re.IGNORECASE)  # a vocoder overflows on an embedding of unit variance
_STRINGS = np.array(["", "a", "b", "ab", "mask", "ü"], object)
_SPECIAL_FLOATS = [np.nan, np.inf, -np.inf, -0.0, 0.0, 1e-300, 1.0, 1.0]
_MAX_SIZE_VALUE = 64
_MAX_FLOAT16_SCALE = 32  # so that a square does not overflow

MIXED, ALL_TRUE, ALL_FALSE = MASK_STYLES = ("mixed", "all true", "all false")
RIGHT_PADDED, LEFT_PADDED, SCATTERED, FULLY_MASKED = range(4)


class InputSpec(NamedTuple):
    """The shapes and the kinds of value of one generated input set."""

    sizes: tuple[int, ...]  # the size of a dynamic dim by its axis; the last applies to all later axes
    mask_style: str = MIXED
    row_patterns: tuple[int, ...] = (SCATTERED,)  # the patterns of the first rows of a mixed mask
    has_non_finite: bool = False  # includes NaN, infinities and -0.0
    has_thresholds: bool = False  # includes the constants that the model compares with, and their neighbors
    scale: float = 1
    is_long: bool = False  # has more tokens than one sequence may have, and only its last token is padding


def generate_mixed_mask(
    random: np.random.Generator, shape: tuple[int, ...], row_patterns: tuple[int, ...] = (SCATTERED,)
) -> Array:
    """Return a bool array of `shape` drawn from `random`, with both values. Its first rows follow `row_patterns`."""
    mask = np.asarray(random.random(shape, np.float32) < 0.5)
    if mask.size > 1:
        mask.flat[random.permutation(min(mask.size, 64))[:2]] = [True, False]
    if mask.ndim > 1 and mask.size and shape[-1] > 2:
        position, token_count = np.arange(shape[-1]), shape[-1] // 3
        rows_by_pattern = {
            RIGHT_PADDED: position < token_count,
            LEFT_PADDED: position >= shape[-1] - token_count,
            FULLY_MASKED: position < 0,
        }
        for row, pattern in zip(mask.reshape(-1, shape[-1]), row_patterns, strict=False):
            row[:] = rows_by_pattern.get(pattern, row)
    return mask


def list_boundary_values(constants: list[float], dtype: np.dtype[Any]) -> Array:
    """Return each of `constants` twice, and the floats of `dtype` just below and above it."""
    with np.errstate(over="ignore"):
        exact = np.array(constants, np.float64).astype(dtype)
        neighbors = [np.nextafter(exact[exact != 0], np.array(end, dtype)) for end in (-np.inf, np.inf)]
    pool = np.concatenate([exact, exact, *neighbors])
    return np.asarray(pool[np.isfinite(pool)])


def inject_values(random: np.random.Generator, data: Array, pool: Array) -> Array:
    """Return `data` with a `random` half of its elements taken from `pool`, which is exhausted before it repeats."""
    if not pool.size:
        return data
    is_replaced = generate_mixed_mask(random, data.shape)
    data = data.astype(np.result_type(data, pool))
    data[is_replaced] = np.resize(random.permutation(pool), np.count_nonzero(is_replaced))
    return data


def can_scale(value: ir.Value, hints: InputHints) -> bool:
    """Return whether the input `value` may take large values, judging by its name, its type and `hints`."""
    name, dtype = str(value.name), get_declared_dtype(value)
    if dtype not in NUMERIC_TYPES or is_mask_input(value) or name in hints.size_inputs:
        return False
    return not _SCALE.search(name) if dtype in FLOAT_TYPES else not (_LENGTH.search(name) or get_table_size(value))


@dataclass
class ElementGenerator:
    """Generates the elements of each input of one input set."""

    random: np.random.Generator
    spec: InputSpec
    hints: InputHints
    sequence_length: int
    is_conservative: bool  # only small positive values, which most models accept

    def __call__(self, value: ir.Value, shape: tuple[int, ...]) -> Array:
        """Return an array of `shape` for the graph input `value`."""
        name, dtype = str(value.name), get_declared_dtype(value)
        if dtype == T.STRING:
            return np.array(self.random.choice(_STRINGS, shape), object)
        if dtype is None or dtype not in NUMERIC_TYPES:
            raise CannotGenerateError(
                f"input {name!r} is a {value.type}, which is not generated. Give it with --inputs."
            )
        if is_mask_input(value):
            data = self._generate_mask(shape)
        elif dtype in FLOAT_TYPES:
            data = self._generate_floats(value, dtype, shape)
        elif _LENGTH.search(name) and len(shape) <= 1:
            data = self.random.integers(1, self.sequence_length + 1, math.prod(shape))
            data[: None if self.spec.is_long else 1] = self.sequence_length
            data[-1:] -= self.spec.is_long
        else:
            data = self._generate_integers(value, dtype, shape)
            if self.spec.is_long and data.ndim > 1 and get_table_size(value):
                data.flat[-1:] = 0  # the usual padding id
        with np.errstate(over="ignore"):
            return np.asarray(data).astype(dtype.numpy()).reshape(shape)

    def _generate_mask(self, shape: tuple[int, ...]) -> Array:
        if self.spec.mask_style == MIXED:
            return generate_mixed_mask(self.random, shape, self.spec.row_patterns)
        mask = np.full(shape, self.spec.mask_style == ALL_TRUE)
        if self.spec.is_long and mask.size > 1:  # an unpadded model packs only a batch that has padding
            mask.flat[-1] = not mask.flat[-1]
        return mask

    def _get_scale(self, value: ir.Value) -> float:
        return self.spec.scale if can_scale(value, self.hints) and not self.is_conservative else 1

    def _generate_floats(self, value: ir.Value, dtype: ir.DataType, shape: tuple[int, ...]) -> Array:
        random, spec = self.random, self.spec
        if self.is_conservative or _SCALE.search(str(value.name)):
            return np.asarray(0.5 + random.random(shape, np.float32) / 2)
        data: Array = np.asarray(random.standard_normal(shape, np.float64 if dtype == T.DOUBLE else np.float32))
        data *= min(self._get_scale(value), _MAX_FLOAT16_SCALE if dtype == T.FLOAT16 else math.inf)
        if _VOICE.search(str(value.name)):
            data /= 10
        if spec.has_non_finite:
            return inject_values(random, data, np.array(_SPECIAL_FLOATS))
        if spec.mask_style != MIXED:  # so that masks such as x > 0 are uniform too
            return np.asarray(np.abs(data) if spec.mask_style == ALL_TRUE else -np.abs(data))
        if not spec.has_thresholds:
            return data
        return inject_values(
            random, data, list_boundary_values(self._list_thresholds(value), dtype.numpy()).astype(data.dtype)
        )

    def _generate_integers(self, value: ir.Value, dtype: ir.DataType, shape: tuple[int, ...]) -> Array:
        low, row_count = int(is_divisor(value)), get_table_size(value)
        high = max(row_count or (2 if self.is_conservative else 6), low + 1)
        if (scale := self._get_scale(value)) > 1:
            high = int(high * scale)
            low = low or max(-high, int(dtype.min))
        if self.spec.mask_style == ALL_FALSE:
            return np.full(shape, low)
        data = np.asarray(self.random.integers(low, min(high, int(dtype.max)), shape)).astype(dtype.numpy())
        if self.spec.mask_style == ALL_TRUE:
            return np.asarray(np.maximum(data, min(high - 1, 1)))
        if self.is_conservative or not self.spec.has_thresholds:
            return data
        minimum, maximum = (-row_count, row_count - 1) if row_count else (dtype.min, dtype.max)
        neighbors = [int(constant) + offset for constant in self._list_thresholds(value) for offset in (-1, 0, 0, 1)]
        pool = [constant for constant in neighbors if max(minimum, dtype.min) <= constant <= min(maximum, dtype.max)]
        if is_divisor(value):
            pool = [constant for constant in pool if constant > 0]
        return inject_values(self.random, data, np.array(pool, dtype.numpy()))

    def _list_thresholds(self, value: ir.Value) -> list[float]:
        """Return the constants that `value` is compared with. Floats include 0, since NonZero has no such operand."""
        name = str(value.name)
        thresholds = self.hints.constants[name] | ({0} if get_declared_dtype(value) in FLOAT_TYPES else set())
        is_size = name in self.hints.size_inputs and not get_table_size(value)
        return sorted(constant for constant in thresholds if abs(constant) <= _MAX_SIZE_VALUE or not is_size)
