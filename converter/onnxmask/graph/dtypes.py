"""Sets of element types."""

import onnx_ir as ir

T = ir.DataType


FLOAT_TYPES = frozenset([T.FLOAT16, T.BFLOAT16, T.FLOAT, T.DOUBLE])
SIGNED_TYPES = frozenset([T.INT8, T.INT16, T.INT32, T.INT64])
UNSIGNED_TYPES = frozenset([T.UINT8, T.UINT16, T.UINT32, T.UINT64])
COMPLEX_TYPES = frozenset([T.COMPLEX64, T.COMPLEX128])
NUMERIC_TYPES = FLOAT_TYPES | SIGNED_TYPES | UNSIGNED_TYPES | {T.BOOL}


def format_dtype(dtype: ir.DataType | None) -> str:
    """Return NumPy's name for `dtype`, "string" for strings, or "unknown" for None."""
    return "unknown" if dtype is None else "string" if dtype == T.STRING else str(dtype.numpy().name)
