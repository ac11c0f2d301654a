"""Validates the user's inputs and input shapes against the model."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.value_info import Array, get_declared_dtype
from onnxmask.errors import UsageError
from onnxmask.graph.dtypes import FLOAT_TYPES, T, format_dtype
from onnxmask.model.input_files import filter_required_inputs, load_inputs


def get_required_inputs(model: ir.Model) -> list[ir.Value]:
    """Return the graph inputs of `model` that have no default value."""
    return filter_required_inputs(model.graph.inputs)


def _get_input(model: ir.Model, name: str) -> ir.Value:
    for value in model.graph.inputs:
        if value.name == name:
            return value
    raise UsageError(
        f"the model has no input {name!r}. Its inputs are {[value.name for value in get_required_inputs(model)]}."
    )


def check_shape(model: ir.Model, name: str, shape: Sequence[int]) -> None:
    """Raise UsageError unless `model` has an input `name` that accepts `shape`."""
    declared = _get_input(model, name).shape
    if min(shape, default=0) < 0:
        raise UsageError(f"the shape of input {name!r} cannot be {list(shape)}")
    if declared is not None and (
        len(declared) != len(shape)
        or any(isinstance(dim, int) and 0 <= dim != size for dim, size in zip(declared, shape, strict=True))
    ):
        raise UsageError(f"input {name!r} has shape {declared} in the model, so it cannot be {list(shape)}")


def _cast_to_declared_type(array: Array, value: ir.Value) -> Array:
    """Cast `array` to the type of `value`. Floats may round, since NumPy defaults to float64; others must be exact."""
    dtype = get_declared_dtype(value)
    if dtype is None or array.dtype == dtype.numpy():
        return array
    if (dtype == T.STRING) == (array.dtype.kind in "SUT"):
        if dtype == T.STRING:
            return array.astype(str).astype(object)
        if array.dtype.kind in "biuf":
            with np.errstate(all="ignore"):
                converted = array.astype(dtype.numpy())
            if (
                np.array_equal(np.isfinite(converted), np.isfinite(array))
                if dtype in FLOAT_TYPES
                else np.array_equal(converted, array)
            ):
                return converted
    raise UsageError(
        f"input {value.name!r} is {format_dtype(dtype)}, and the {array.dtype} values given do not fit that type"
    )


def read_inputs(model: ir.Model, inputs: Mapping[str, Any] | str | os.PathLike[str]) -> dict[str, Any]:
    """Return validated feeds for `model` from `inputs`, a mapping of arrays or the path of an input file."""
    user_inputs = dict(inputs) if isinstance(inputs, Mapping) else load_inputs(inputs, model.graph.inputs)
    feeds: dict[str, Any] = {}
    for name, data in user_inputs.items():
        value = _get_input(model, name)
        if isinstance(value.type, ir.SequenceType):
            feeds[name] = list(data)
        else:
            check_shape(model, name, np.shape(data))
            feeds[name] = _cast_to_declared_type(np.asarray(data), value)
    if missing := [value.name for value in get_required_inputs(model) if value.name not in feeds]:
        raise UsageError(f"the inputs given lack {', '.join(map(repr, missing))}")
    return feeds
