"""NumPy definitions of the packed, cached and standard-form attention operators."""

import itertools
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.value_info import Array
from onnxmask.graph.nodes import get_attribute
from onnxmask.verification.reference.definitions import DEFINITIONS, register_definition


@register_definition("onnxmask_PackedAttention")
def _compute_packed_attention(node: ir.Node, query: Array, key: Array, value: Array, *rest: Any) -> Array:
    query_bounds, key_bounds, query_columns, key_columns, *terms = rest
    key, value = (np.repeat(x, query.shape[1] // key.shape[1], axis=1) for x in (key, value))
    result = np.zeros((*query.shape[:2], value.shape[2]), query.dtype)
    slices = (itertools.starmap(slice, itertools.pairwise(bounds)) for bounds in (query_bounds, key_bounds))
    for sequence, (queries, keys) in enumerate(zip(*slices, strict=True)):

        def slice_term(term: Array, sequence: int = sequence, queries: slice = queries, keys: slice = keys) -> Array:
            sliced = term[sequence if len(term) > 1 else 0]
            sliced = sliced[:, query_columns[queries]] if sliced.shape[1] != 1 else sliced
            return sliced[:, :, key_columns[keys]] if sliced.shape[2] != 1 else sliced  # type: ignore[no-any-return]

        scores = np.einsum("qhd,khd->hqk", query[queries], key[keys])
        weights = DEFINITIONS["onnxmask_MaskedSoftmax"](
            node, scores, *(None if term is None else slice_term(term) for term in terms)
        )
        result[queries] = np.einsum("hqk,khw->qhw", weights, value[keys])
    return result


@register_definition("onnxmask_CachedAttention")
def _compute_cached_attention(node: ir.Node, query: Array, key: Array, value: Array, *rest: Any) -> Any:
    past_key, past_value, *terms = rest
    key, value = np.concatenate([past_key, key], -2), np.concatenate([past_value, value], -2)
    return DEFINITIONS["onnxmask_MaskedAttention"](node, query, key, value, *terms)


@register_definition("onnxmask_Attention")
def _compute_attention(
    node: ir.Node, query: Array, key: Array, value: Array, bias: Any = None, mask: Any = None
) -> Any:
    query_count, key_count = (
        x.shape[get_attribute(node, name, range(x.ndim))[-2]] for x, name in ((query, "query_perm"), (key, "key_perm"))
    )
    is_attended = np.tri(query_count, key_count, dtype=bool) if get_attribute(node, "causal") else np.ones((1, 1), bool)
    total_bias = np.where(
        is_attended if mask is None else is_attended & mask, 0 if bias is None else bias, -np.inf
    ).astype(query.dtype)
    result = DEFINITIONS["onnxmask_MaskedAttention"](node, query, key, value, total_bias)
    return np.where(np.isneginf(total_bias).all(-1, keepdims=True), 0, result)
