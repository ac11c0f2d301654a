"""One module for each onnxmask operator: its validation, shape function, decomposition and axis map."""

from onnxmask.operators import (
    attention,
    cached_attention,
    contrib,
    expand,
    fill,
    masked_attention,
    masked_fill,
    masked_select,
    masked_softmax,
    nonzero,
    packed_attention,
    unique,
    where,
)
from onnxmask.operators.definition import OP_DEFINITIONS

__all__ = [
    "OP_DEFINITIONS",
    "attention",
    "cached_attention",
    "contrib",
    "expand",
    "fill",
    "masked_attention",
    "masked_fill",
    "masked_select",
    "masked_softmax",
    "nonzero",
    "packed_attention",
    "unique",
    "where",
]
