"""Measures which keys each attention of the source attends to, from the tensors of a run of the source."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.value_info import Array
from onnxmask.graph.nodes import (
    get_attribute,
    get_operator,
    get_optional_input,
    get_present_inputs,
    get_subgraphs,
    is_used,
)
from onnxmask.graph.op_types import ELEMENTWISE_OPS, RESHAPE_OPS
from onnxmask.graph.opset import get_opset
from onnxmask.verification.arrays import ValueMap, to_native
from onnxmask.verification.reference.features import Embeddings, FeatureAnalysis
from onnxmask.verification.reference.interpreter import Interpreter

_MASKED_BIAS = -9e3  # beside an unmasked key, a key with this bias or a lower one has a weight of exactly 0
_MAX_PATH_LENGTH = 64  # nodes between a product and its Softmax
_SCORE_OPERATORS = {
    *(ELEMENTWISE_OPS | RESHAPE_OPS),
    *("CastLike", "Expand", "Transpose", "QuantizeLinear", "DequantizeLinear", "QLinearAdd", "QLinearWhere"),
    *("onnxmask_MaskedFill", "onnxmask_Where", "masked_fill", "where", "ATen", "Select", "SelectV2"),
}
_GROUP_QUERY_ATTENTION = "com.microsoft::GroupQueryAttention"
_SOFTMAXES = ("Softmax", "com.microsoft::QLinearSoftmax")


class _FusedInputs(NamedTuple):
    """Input indices of a fused attention operator."""

    key: int
    past_key: int
    mask: int | None  # an integer mask
    bias: int


_FUSED_INPUTS = {
    "Attention": _FusedInputs(1, 4, None, 3),
    "com.microsoft::Attention": _FusedInputs(0, 4, 3, 5),
    "com.microsoft::MultiHeadAttention": _FusedInputs(1, 6, 4, 5),
}


class KeyMask(NamedTuple):
    """The keys that at least one query of an attention attends to."""

    is_attended: Array  # bool [N, keys], where N is the batch size or a multiple of it
    query_count: int
    cache_length: int = 0  # of an output cache that starts with these keys


class AttentionProbe:
    """Evaluates the logits of one attention node with all query-key products set to zero."""

    def __init__(self, node: ir.Node, analysis: FeatureAnalysis) -> None:
        """Find the values that the logits of `node` need. `analysis` tells the scores from the masks."""
        self.node, self._features = node, analysis.features
        self._path: list[ir.Node] = []  # from the scores to the logits, in topological order
        self.taps: dict[ir.Value, None] = {}
        if get_operator(node) == _GROUP_QUERY_ATTENTION:
            self.key_embeddings: Embeddings = analysis.get_embeddings(node.inputs[0])
            terms: list[ir.Value | None] = [get_optional_input(node, 5)]
            self.taps = dict.fromkeys(filter(None, (node.inputs[0], *terms, *filter(is_used, node.outputs[1:3]))))
        elif indices := _FUSED_INPUTS.get(get_operator(node)):
            self.key_embeddings = analysis.get_embeddings(node.inputs[indices.key])
            terms = [get_optional_input(node, index) for index in (indices.mask, indices.bias) if index]
            operands = [get_optional_input(node, index) for index in (0, indices.key, indices.past_key)]
            self.taps = dict.fromkeys(filter(None, (*operands, *terms)))
        else:
            self.key_embeddings = analysis.get_key_embeddings(get_present_inputs(node)[0])
            for value in get_present_inputs(node)[:3]:
                self._trace_scores(value, _MAX_PATH_LENGTH)
            terms = [value for value in self.taps if value not in self._features]
        self.is_masked = not analysis.input_dependent.isdisjoint(terms)

    def _trace_scores(self, value: ir.Value, depth: int) -> None:
        producer = value.producer()
        if producer in self._path:
            return
        if producer is None or not depth or value not in self._features or not self._transforms_scores(producer):
            self.taps[value] = None
            return
        for operand in get_present_inputs(producer):
            self._trace_scores(operand, depth - 1)
        self._path.append(producer)

    def _transforms_scores(self, node: ir.Node) -> bool:
        """Return whether `node` can be replayed on zero scores. A division by features would give NaN."""
        divides_by_features = node.op_type in ("Div", "Reciprocal", "Pow", "Log") and node.inputs[-1] in self._features
        return node.op_type in _SCORE_OPERATORS and not divides_by_features

    def measure_key_mask(self, values: ValueMap, interpreter: Interpreter) -> KeyMask | None:
        """Compute the key mask with `interpreter` from `values`, which holds the taps of one run.

        Return None for a Softmax that is not over the last axis.
        """
        if get_operator(self.node) == _GROUP_QUERY_ATTENTION:
            query, last_indices, *caches = (values[tap] for tap in self.taps)
            is_attended = np.arange(query.shape[1]) <= last_indices.reshape(-1, 1)
            return KeyMask(is_attended, query.shape[1], caches[0].shape[2] if caches else 0)
        if get_operator(self.node) in _FUSED_INPUTS:
            logits = self._compute_fused_logits(values)
        else:
            logits = self._compute_softmax_logits(values, interpreter)
            axis = get_attribute(self.node, "axis", -1 if self.node.domain or get_opset(interpreter.model) >= 13 else 1)
            if axis not in (-1, logits.ndim - 1):
                return None
        logits = np.atleast_2d(logits)
        is_masked = (logits <= _MASKED_BIAS).all(tuple(range(1, logits.ndim - 1)))  # NaN does not mask
        return KeyMask(~is_masked, logits.shape[-2])

    def _compute_softmax_logits(self, values: ValueMap, interpreter: Interpreter) -> Array:
        zeroed = ValueMap(
            {tap: np.zeros_like(values[tap]) if tap in self._features else values[tap] for tap in self.taps}
        )
        interpreter.run(self._path, zeroed)
        logits, *parameters = (to_native(zeroed[value]) for value in get_present_inputs(self.node)[:3])
        if not parameters:
            return logits
        scale, zero_point = parameters[0], parameters[1] if parameters[1:] else 0
        return np.asarray((logits.astype(np.float64) - zero_point) * scale)

    def _compute_fused_logits(self, values: ValueMap) -> Array:
        node, indices = self.node, _FUSED_INPUTS[get_operator(self.node)]

        def get_input(index: int | None) -> Any:
            value = None if index is None else get_optional_input(node, index)
            return None if value is None else to_native(values[value])

        query, key, past_key, mask, bias = map(get_input, (0, *indices))
        past_length = 0 if past_key is None else past_key.shape[-2]
        query_count, key_count = query.shape[-2], past_length + (query if key is None else key).shape[-2]
        logits = np.zeros((len(query), 1, query_count, key_count))
        if mask is not None and not (
            node.op_type == "Attention" and mask.shape[1:] == (1,)
        ):  # that operator ignores such a mask
            is_kept = _decode_mask_index(mask, len(query), key_count)
            logits = logits + np.where(is_kept, 0, get_attribute(node, "mask_filter_value", -1e4))
        if bias is not None:
            bias = np.atleast_1d(np.where(bias, 0, -np.inf) if bias.dtype == bool else bias)
            if bias.shape[-1] > 1 or (node.graph and node.graph.opset_imports.get("", 0) >= 24):
                widths = [(0, 0)] * (bias.ndim - 1) + [(0, key_count - bias.shape[-1])]
                bias = np.pad(bias, widths, constant_values=-np.inf)
            logits = logits + bias
        if get_attribute(node, "is_causal") or get_attribute(node, "unidirectional"):
            logits = np.where(np.tri(query_count, key_count, past_length, bool), logits, -np.inf)
        return np.asarray(logits)


def _decode_mask_index(mask: Array, batch_size: int, key_count: int) -> Array:
    """Return the integer mask of a com.microsoft attention as bools that broadcast to [batch, heads, queries, keys]."""
    if mask.ndim > 1:
        return np.expand_dims(mask > 0, tuple(range(1, 5 - mask.ndim)))
    key_index, bounds = np.arange(key_count), mask.reshape(-1, 1, 1, 1)
    starts = bounds[batch_size:] if len(mask) == 2 * batch_size else 0
    return np.asarray((starts <= key_index) & (key_index < bounds[:batch_size]))


def find_masked_attention(graph: ir.Graph, analysis: FeatureAnalysis) -> Iterator[AttentionProbe]:
    """Yield a probe for each attention in `graph` and its If branches whose mask depends on an input in `analysis`."""
    for node in graph:
        for branch in get_subgraphs(node) if get_operator(node) == "If" else ():
            yield from find_masked_attention(branch, analysis)
        if (
            get_operator(node) in (*_SOFTMAXES, *_FUSED_INPUTS, _GROUP_QUERY_ATTENTION)
            and (probe := AttentionProbe(node, analysis)).is_masked
        ):
            yield probe
