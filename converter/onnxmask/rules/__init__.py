"""Every rule, by phase. Those of one operator are tried in the order in which they are defined."""

from onnxmask.graph.rule import RULES
from onnxmask.rules import (
    accelerate,
    attention_inputs,
    bool_kernels,
    legalise,
    lower,
    quantized_views,
    recognise,
    simplify,
    tensorrt,
)

__all__ = [
    "RULES",
    "accelerate",
    "attention_inputs",
    "bool_kernels",
    "legalise",
    "lower",
    "quantized_views",
    "recognise",
    "simplify",
    "tensorrt",
]
