"""Tracks input dims that share a name. ONNX specifies that they are equal, but no runtime checks it.

Such dims share a symbol. A rewrite whose result would change if they differed calls `has_unproven_equality`, and then
either declines or adds a runtime check.
"""

from collections import Counter
from collections.abc import Iterable

import onnx_ir as ir

from onnxmask.analysis.dims import Symbol
from onnxmask.analysis.value_info import get_value_info

_KEY = "onnxmask.aliased_dims"
# Maps each aliased symbol to the (input, axis) that a value depends on, or to None if it depends on several.
type _Origins = dict[Symbol, tuple[ir.Value, int] | None]


def _merge_origins(all_origins: Iterable[_Origins]) -> _Origins:
    merged: _Origins = {}
    for origins in all_origins:
        for symbol, origin in origins.items():
            merged[symbol] = origin if merged.get(symbol, origin) == origin else None
    return merged


def record_aliased_dims(inputs: Iterable[ir.Value]) -> None:
    """Record which dims of the model `inputs` share a name with another input dim."""
    shapes = {value: get_value_info(value).shape or () for value in inputs}
    dim_counts = Counter(dim for shape in shapes.values() for dim in shape)
    for value, shape in shapes.items():
        aliased_dims = (
            (dim, axis) for axis, dim in enumerate(shape) if isinstance(dim, Symbol) and dim_counts[dim] > 1
        )
        value.meta[_KEY] = _merge_origins({dim: (value, axis)} for dim, axis in aliased_dims)


def propagate_aliased_dims(outputs: Iterable[ir.Value], inputs: Iterable[ir.Value]) -> None:
    """Record that `outputs` depend on all the aliased dims that `inputs` depend on."""
    if origins := _merge_origins(value.meta.data.get(_KEY, {}) for value in inputs):
        for value in outputs:
            value.meta[_KEY] = origins


def has_unproven_equality(*values: ir.Value) -> bool:
    """Check whether dims of `values` may compare equal only because two input dims share a name."""
    has_symbolic_dim = any(isinstance(dim, Symbol) for value in values for dim in get_value_info(value).shape or ())
    return has_symbolic_dim and None in _merge_origins(value.meta.get(_KEY, {}) for value in values).values()
