"""Dims that count the elements selected by a mask or NonMaxSuppression, and so can be 0 for non-empty inputs."""

from collections.abc import Iterable

import onnx_ir as ir

from onnxmask.analysis.dims import Dim, Symbol
from onnxmask.analysis.value_info import get_shape, get_value_info
from onnxmask.graph.nodes import get_operator, get_present_inputs
from onnxmask_ops.operators import MASKED_SELECT, NONZERO

_MAX_SEARCH_DEPTH = 64
_SELECTION_OPS = ("Compress", "NonMaxSuppression", "NonZero", MASKED_SELECT.op_type, NONZERO.op_type)


def _is_selection_size(dim: Dim | None, value: ir.Value, depth: int = _MAX_SEARCH_DEPTH) -> bool:
    """Decide whether `dim`, a dim of `value`, can be 0 because a mask or NonMaxSuppression selected nothing."""
    if not isinstance(dim, Symbol) or dim.name is not None:
        return False
    if dim.is_count:
        return True
    if dim.factors:
        return any(_is_selection_size(factor, value, depth) for factor in dim.factors)
    while depth and (node := value.producer()) is not None and dim in (shape := get_value_info(value).shape or ()):
        depth -= 1
        inputs = get_present_inputs(node)
        if source := next((operand for operand in inputs if dim in (get_value_info(operand).shape or ())), None):
            value = source
        elif get_operator(node) in ("Slice", "TopK") and get_value_info(inputs[0]).rank == len(shape):
            return _is_selection_size(get_shape(inputs[0])[shape.index(dim)], inputs[0], depth)
        else:
            return get_operator(node) in _SELECTION_OPS
    return False


def list_selection_sizes(sizes: Iterable[Dim | None], value: ir.Value) -> list[Symbol]:
    """Return the selection sizes among `sizes`, which are computed from the dims of `value`, and their factors."""
    factors = (factor for size in sizes if isinstance(size, Symbol) for factor in size.factors or (size,))
    return [
        factor for factor in dict.fromkeys(factors) if isinstance(factor, Symbol) and _is_selection_size(factor, value)
    ]
