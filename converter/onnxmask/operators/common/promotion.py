"""Type promotion, and range-checked conversion of constants."""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.value_info import Array, get_dtype, get_value_info
from onnxmask.graph.dtypes import (
    COMPLEX_TYPES,
    FLOAT_TYPES,
    NUMERIC_TYPES,
    SIGNED_TYPES,
    UNSIGNED_TYPES,
    T,
    format_dtype,
)

_MANTISSA_BITS = {T.BFLOAT16: 7, T.FLOAT16: 10, T.FLOAT: 23, T.DOUBLE: 52}
NO_COMPLEX_MESSAGE = "onnxruntime has no complex kernels"


def check_type(dtype: ir.DataType) -> None:
    """Raise TypeError unless `dtype` is in `NUMERIC_TYPES` or is string."""
    if dtype not in NUMERIC_TYPES and dtype != T.STRING:
        raise TypeError(
            f"{format_dtype(dtype)} is not supported" + (f": {NO_COMPLEX_MESSAGE}" if dtype in COMPLEX_TYPES else "")
        )


def _get_kind_order(dtype: ir.DataType) -> int:
    return 0 if dtype == T.BOOL else 1 if dtype in UNSIGNED_TYPES else 2 if dtype in SIGNED_TYPES else 3


def _get_bit_width(dtype: ir.DataType) -> int:
    return 1 if dtype == T.BOOL else dtype.bitwidth


def promote_safely(a: ir.DataType, b: ir.DataType) -> ir.DataType:
    """Promote `a` and `b` as Modular MAX does: to the higher kind, if that type is strictly wider.

    Kinds rank as bool < unsigned < signed < float. Raise ValueError if there is no safe common type.
    """
    if a == b:
        return a
    if {a, b} <= NUMERIC_TYPES:
        low, high = sorted((a, b), key=lambda dtype: (_get_kind_order(dtype), _get_bit_width(dtype)))
        if _get_bit_width(high) > _get_bit_width(low):
            return high
    raise ValueError(f"{format_dtype(a)} and {format_dtype(b)} have no safe common type. Cast one of them.")


def _get_pytorch_category(dtype: ir.DataType) -> int:
    return 0 if dtype == T.BOOL else 1 if dtype in SIGNED_TYPES | UNSIGNED_TYPES else 2


def get_pytorch_dtype(value: ir.Value) -> ir.DataType:
    """Return PyTorch's type for `value`. A Python float is exported as a float64 constant, but acts as float32."""
    return T.FLOAT if get_dtype(value) == T.DOUBLE and _get_promotion_priority(value) == 0 else get_dtype(value)


def _get_promotion_priority(value: ir.Value) -> int:
    """Return 2 if `value` has axes, 1 if it is a tensor of rank 0, and 0 if it is a Python scalar."""
    value_info = get_value_info(value)
    return (
        2
        if value_info.shape != ()
        else int(value_info.array is None or value_info.dtype not in (T.BOOL, T.INT64, T.DOUBLE))
    )


def promote_as_pytorch(x: ir.Value, y: ir.Value) -> ir.DataType:
    """Return torch.result_type(`x`, `y`)."""
    weak, strong = sorted((x, y), key=_get_promotion_priority)
    a, b = get_pytorch_dtype(weak), get_pytorch_dtype(strong)
    if a == b or _get_pytorch_category(a) != _get_pytorch_category(b):
        return max(a, b, key=_get_pytorch_category)
    if _get_promotion_priority(weak) != _get_promotion_priority(strong):
        return b
    if {a, b} == {T.FLOAT16, T.BFLOAT16}:
        return T.FLOAT
    if a in FLOAT_TYPES:
        return max(a, b, key=_get_bit_width)
    return T.from_numpy(np.promote_types(a.numpy(), b.numpy()))


def round_to_dtype(numbers: Any, dtype: ir.DataType) -> Array:
    """Round `numbers` to the nearest values of the float type `dtype`, without double rounding."""
    with np.errstate(all="ignore"):
        exact = np.asarray(numbers, np.float64)
        if dtype == T.BFLOAT16:  # ml_dtypes would round to float32 first
            step = 2.0 ** (np.maximum(np.frexp(exact)[1], -125) - 8)
            exact = np.asarray(np.rint(exact / step) * step)
        return exact.astype(dtype.numpy())


def _get_exact_integer_range(dtype: ir.DataType) -> tuple[int, int]:
    if dtype in FLOAT_TYPES:
        limit = 2 ** (_MANTISSA_BITS[dtype] + 1)
        return -limit, limit
    return (0, 1) if dtype == T.BOOL else (int(dtype.min), int(dtype.max))


def _classify_data(data: Any, dtype: ir.DataType) -> tuple[Array, str]:
    """Return `data` as an array, and its kind: "text", "integers" or "floats". Raise if that does not suit `dtype`."""
    array = np.asarray(data)
    if array.dtype.kind == "c":
        raise TypeError(f"complex values are not supported: {NO_COMPLEX_MESSAGE}")
    if array.dtype.kind in "biu" or (
        array.dtype.kind == "O" and all(isinstance(element, int) for element in array.flat)
    ):
        kind = "integers"
    elif array.dtype.kind in "OSUT":
        if not all(isinstance(element, str | bytes) for element in array.flat):
            raise TypeError(f"expected a tensor, a number or an array, not {type(data).__name__}")
        kind = "text"
    else:
        kind = "floats"
    if (kind == "text") != (dtype == T.STRING):
        raise ValueError(f"{kind} cannot be used as {format_dtype(dtype)}")
    return array, kind


def convert_where_operand(data: Any, dtype: ir.DataType) -> Array:
    """Convert the Python scalar or NumPy array `data` to `dtype` for `where`. Raise ValueError if that is unsafe."""
    array, kind = _classify_data(data, dtype)
    if kind == "floats":
        if dtype not in FLOAT_TYPES:
            raise ValueError(f"a float cannot safely be used as {format_dtype(dtype)}")
        return round_to_dtype(array, dtype)
    if kind == "integers" and array.size:
        low, high = _get_exact_integer_range(dtype)
        for number in (int(np.min(array)), int(np.max(array))):
            if not low <= number <= high:
                raise ValueError(
                    f"{number} cannot safely be used as {format_dtype(dtype)}, which holds {low} to {high}"
                )
    return array.astype(dtype.numpy())


def convert_fill_value(scalar: Any, dtype: ir.DataType) -> Array:
    """Cast the constant `scalar` to `dtype` for `masked_fill`. Raise ValueError if it is out of range."""
    array, kind = _classify_data(scalar, dtype)
    if array.ndim:
        raise ValueError(f"the value must have rank 0, but it has shape {list(array.shape)}")
    if kind == "text" or dtype == T.BOOL:
        return array.astype(dtype.numpy())
    number = int(array) if kind == "integers" else float(array)
    if dtype in FLOAT_TYPES:
        rounded = round_to_dtype(number, dtype)
        if np.isfinite(rounded) or not np.isfinite(float(number)):
            return rounded
    elif (kind == "integers" or np.isfinite(number)) and dtype.min <= int(number) <= dtype.max:
        return np.array(int(number), dtype.numpy())
    raise ValueError(f"{format_dtype(dtype)} cannot hold the value {number}")
