"""NumPy helpers that the inputs, the reference and the comparison share."""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.value_info import Array
from onnxmask.graph.dtypes import T


def to_native(x: Array) -> Array:
    """Return `x`, with bfloat16 converted to float32 so that NumPy can sort and compare it."""
    return x.astype(np.float32) if x.dtype.name == "bfloat16" else x


def to_bool(x: Array) -> Array:
    """Return true where `x` is nonzero, or a nonempty string."""
    return np.asarray(x != "" if x.dtype == object else to_native(x) != 0)


def is_empty(data: Any) -> bool:
    """Return whether `data`, a tensor, sequence or optional, has no elements."""
    if isinstance(data, list):
        return all(map(is_empty, data))
    return data is None or (isinstance(data, np.ndarray) and data.size == 0)


def is_informative(data: Any) -> bool:
    """Return whether `data` has at least one element that is not NaN."""
    if isinstance(data, list):
        return any(map(is_informative, data))
    return bool((data == data).any()) if isinstance(data, np.ndarray) else data is not None


def to_array(tensor: ir.TensorProtocol) -> Any:
    """Return the elements of `tensor` as an array, with strings decoded."""
    array = tensor.numpy()
    if tensor.dtype != T.STRING:
        return array
    return np.array([bytes(item).decode() for item in array.flat], object).reshape(array.shape)


class ValueMap(dict[ir.Value, Any]):
    """The data of each value in one run. An initializer is loaded on first access, since loading copies it."""

    def __missing__(self, value: ir.Value) -> Any:
        if not value.is_initializer() or value.const_value is None:
            raise KeyError(value.name)
        return self.setdefault(value, to_array(value.const_value))
