"""The proven type, shape and elements of a value. Declared dims are trusted only on model inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from onnxmask.analysis.dims import Dim, Shape, Symbol
from onnxmask.graph.nodes import UnknownError

type Array = npt.NDArray[Any]
type SymbolicValue = tuple[Dim | None, ...]

MAX_CONSTANT_SIZE = 64  # larger tensors are never read, so weights stay on disk
_KEY = "onnxmask.value_info"


@dataclass(frozen=True, eq=False)
class ValueInfo:
    """The result of shape inference for one value. A field is None if it is unknown."""

    dtype: ir.DataType | None = None
    shape: Shape | None = None
    array: Array | None = None  # a small constant
    symbolic_value: SymbolicValue | None = None  # the elements of a small integer or bool tensor, where some are known
    foldable: bool = False  # onnxruntime constant-folds the value when it loads the model
    sequence_dtype: ir.DataType | None = None  # the element type of a sequence's tensors

    @property
    def rank(self) -> int | None:
        """Return the number of axes, or None if it is unknown."""
        return None if self.shape is None else len(self.shape)


_UNKNOWN_INFO = ValueInfo()


def get_value_info(value: ir.Value) -> ValueInfo:
    """Return the value info of `value`. Every field is unknown if none has been set."""
    value_info: ValueInfo = value.meta.data.get(_KEY, _UNKNOWN_INFO)  # the plain dict is several times faster
    return value_info


def has_value_info(value: ir.Value) -> bool:
    """Check whether value info has been set for `value`."""
    return _KEY in value.meta


def set_value_info(value: ir.Value, value_info: ValueInfo) -> None:
    """Attach `value_info` to `value`. The caller guarantees that it holds in every run."""
    value.meta[_KEY] = value_info


def get_dtype(value: ir.Value) -> ir.DataType:
    """Return the element type of `value`. Raise UnknownError if it is unknown."""
    dtype = get_value_info(value).dtype
    if dtype is None:
        raise UnknownError(f"the element type of {value.name!r} is unknown")
    return dtype


def get_shape(value: ir.Value) -> Shape:
    """Return the shape of `value`, whose dims may be symbolic. Raise UnknownError if its rank is unknown."""
    shape = get_value_info(value).shape
    if shape is None:
        raise UnknownError(f"the rank of {value.name!r} is unknown")
    return shape


def get_rank(value: ir.Value) -> int:
    """Return the rank of `value`. Raise UnknownError if it is unknown."""
    return len(get_shape(value))


def get_constant(value: ir.Value) -> Array:
    """Return `value` as an array. Raise UnknownError unless it is a constant within `MAX_CONSTANT_SIZE` elements."""
    array = get_value_info(value).array
    if array is None:
        raise UnknownError(f"{value.name!r} is not a constant")
    return array


def make_array_info(array: Array, dtype: ir.DataType) -> ValueInfo:
    """Create the value info of the constant `array`, whose element type is `dtype`."""
    is_small = array.size <= MAX_CONSTANT_SIZE
    has_symbolic_value = is_small and array.dtype.kind in "iub"
    return ValueInfo(
        dtype,
        array.shape,
        array if is_small else None,
        tuple(map(int, array.flat)) if has_symbolic_value else None,
        True,
    )


def make_tensor_info(tensor: ir.TensorProtocol) -> ValueInfo:
    """Create the value info of the constant `tensor`, reading its data only if it is small."""
    shape = tuple(dim for dim in tensor.shape.dims if isinstance(dim, int))
    if tensor.size > MAX_CONSTANT_SIZE:
        return ValueInfo(tensor.dtype, shape, foldable=True)
    return make_array_info(np.array(tensor.numpy()), tensor.dtype)


def get_declared_dtype(value: ir.Value) -> ir.DataType | None:
    """Return the element type that the model declares for `value`, or None if it is not declared as a tensor."""
    return (value.dtype or None) if isinstance(value.type, ir.TensorType) else None


def _make_declared_info(value: ir.Value, convert_dim: Callable[[int | ir.SymbolicDim], Dim]) -> ValueInfo:
    if isinstance(value.type, ir.SequenceType):
        return ValueInfo(sequence_dtype=value.dtype or None)
    dtype = get_declared_dtype(value)
    return ValueInfo(dtype, None if value.shape is None or dtype is None else tuple(map(convert_dim, value.shape)))


def make_input_info(value: ir.Value, symbols: dict[str, Symbol]) -> ValueInfo:
    """Create the value info of the model input `value` from its declared type and shape.

    Dims with the same name share one entry of `symbols`, which is updated. See `dim_aliasing` for the limits of that
    equality.
    """

    def convert_dim(dim: int | ir.SymbolicDim) -> Dim:
        if isinstance(dim, int):
            return dim if dim >= 0 else Symbol()
        is_named = dim.value is not None and any(map(str.isalpha, dim.value)) and dim.value != "None"
        return symbols.setdefault(str(dim.value), Symbol(dim.value)) if is_named else Symbol()

    return _make_declared_info(value, convert_dim)


def make_declared_rank_info(value: ir.Value) -> ValueInfo:
    """Create value info from only the declared type and rank of `value`, for use where inference fails."""
    return _make_declared_info(value, lambda _: Symbol())
