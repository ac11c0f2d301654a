"""MaskedAttention."""

from typing import Any

import numpy as np

from onnxmask_ops.kernels.attention.heads import attend_heads
from onnxmask_ops.kernels.attention.operands import prepare_attention, read_permuted
from onnxmask_ops.kernels.attention.scores import (
    build_mask_params,
    read_mask_inputs,
)
from onnxmask_ops.native.calls import Call, get_attribute
from onnxmask_ops.operators import MASKED_ATTENTION

_QUERY_PERM = MASKED_ATTENTION.get_attribute_index("query_perm")


def masked_attention(call: Call, element: Any) -> None:
    """Run MaskedAttention for `call`. `element` is unused, since the operator takes only float32."""
    query = read_permuted(call, 0, get_attribute(call, _QUERY_PERM, np.int64))
    key = read_permuted(call, 1, get_attribute(call, _QUERY_PERM + 1, np.int64))
    value = read_permuted(call, 2, get_attribute(call, _QUERY_PERM + 2, np.int64))
    mask_inputs = read_mask_inputs(call, 3)
    tensors, sizes, shape, is_empty = prepare_attention(call, query, key, value, mask_inputs, 0)
    if not is_empty:
        attend_heads(call, tensors, sizes, build_mask_params(call, mask_inputs, shape))
