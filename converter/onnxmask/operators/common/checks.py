"""Input validation. Each check raises TypeError or ValueError with the cause and, where there is one, the remedy."""

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.dims import Shape
from onnxmask.analysis.value_info import get_dtype, get_value_info
from onnxmask.graph.dtypes import T, format_dtype


def format_shape(shape: Shape) -> str:
    """Format `shape` for a message, with "?" for each symbolic dim."""
    return f"[{', '.join(str(dim) if isinstance(dim, int) else '?' for dim in shape)}]"


def check_broadcast(*values: ir.Value) -> None:
    """Raise ValueError if the static dims of `values` do not broadcast."""
    shapes = [shape for value in values if (shape := get_value_info(value).shape) is not None]
    try:
        np.broadcast_shapes(*(tuple(dim if isinstance(dim, int) else 1 for dim in shape) for shape in shapes))
    except ValueError:
        raise ValueError(f"the shapes {' and '.join(map(format_shape, shapes))} do not broadcast") from None


def check_scalar(value: ir.Value) -> None:
    """Raise ValueError if `value` is known to have a rank above 0."""
    if shape := get_value_info(value).shape:
        raise ValueError(
            f"the value must have rank 0, but {value.name or 'it'!r} has shape {format_shape(shape)}. Reshape it to []."
        )


def check_mask(mask: ir.Value, error_type: type[Exception], role: str = "mask") -> None:
    """Raise `error_type` unless `mask` is bool. The message refers to the input as `role`."""
    if get_dtype(mask) != T.BOOL:
        raise error_type(
            f"the {role} must be bool, not {format_dtype(get_dtype(mask))}. Cast it, or compare it with 0."
        )
