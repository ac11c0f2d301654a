"""Computes the standard Attention operator for all masks and types that its specification allows."""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxmask.graph.nodes import get_operator
from onnxmask.graph.opset import get_opset
from onnxmask.verification.arrays import to_native
from onnxmask.verification.reference.override_registry import ValueGetter
from onnxmask.verification.reference.overrides.evaluation import evaluate_node, get_input_arrays


def compute_standard_attention(node: ir.Node, get_value: ValueGetter, model: ir.Model) -> Any:
    """Compute an Attention `node` of `model` with its mask broadcast and bfloat16 widened.

    `get_value` reads its inputs.
    """
    if get_operator(node) != "Attention":
        return None
    original_arrays = get_input_arrays(node, get_value)
    arrays = [None if x is None else to_native(x) for x in original_arrays]
    query, key, _, mask, past, *_ = (*arrays, None, None)
    assert query is not None and key is not None
    if mask is not None and (mask.dtype.kind in "bf" or mask.ndim == 0):
        score_shape = query.shape[-2], key.shape[-2] + (0 if past is None else past.shape[-2])
        if get_opset(model) >= 24 and mask.ndim and mask.shape[-1] < score_shape[1]:
            padding = np.full(
                (*mask.shape[:-1], score_shape[1] - mask.shape[-1]), mask.dtype != bool and -np.inf, mask.dtype
            )
            mask = np.concatenate([mask, padding], -1)
        if mask.shape[-2:] != score_shape or mask is not arrays[3]:
            arrays[3] = np.broadcast_to(mask, (*mask.shape[:-2], *score_shape)).copy()
    if all(new is old for new, old in zip(arrays, original_arrays, strict=True)):
        return None
    return tuple(None if x is None else x.astype(original_arrays[0].dtype) for x in evaluate_node(node, arrays, model))
