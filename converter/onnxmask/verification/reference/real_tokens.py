"""The reference for --unpad: the source's outputs, with zeros at the tokens that no query of the source attends to.

The source does not declare which axes of an output are the batch and the tokens, nor which attention layers were
unpadded. Every choice that fits the shapes is a candidate, and the result must match one of them in full.
"""

import contextlib
import itertools
import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.matching import get_producer, skip_no_ops
from onnxmask.analysis.value_info import Array
from onnxmask.errors import ModelError
from onnxmask.graph.nodes import get_subgraphs, iter_all_inputs, iter_nodes
from onnxmask.verification.arrays import ValueMap
from onnxmask.verification.reference.features import FeatureAnalysis
from onnxmask.verification.reference.interpreter import Interpreter
from onnxmask.verification.reference.key_masks import KeyMask, find_masked_attention

type TokenMasks = Mapping[
    str, Sequence[Array]
]  # by output name, the candidates for its real tokens as bool [batch, tokens]


class RealTokenFinder:
    """Measures the real tokens of each output in runs of the source."""

    def __init__(self, model: ir.Model, output_names: Collection[str]) -> None:
        """Analyze `model`. `output_names` are the outputs that the report declares zero at masked positions."""
        analysis = FeatureAnalysis(model)
        probes = list(find_masked_attention(model.graph, analysis))
        self._inputs = list(model.graph.inputs)
        self._probes = {
            str(output.name): [
                probe
                for probe in probes
                if any(probe.key_embeddings & analysis.get_embeddings(value) for value in _iter_branch_results(output))
            ]
            for output in model.graph.outputs
            if output.name in output_names
        }
        self._conditional_names = {
            str(output.name) for output in model.graph.outputs if get_producer(output, "If") is not None
        }
        # onnxruntime cannot output the values of a branch, so an If with probes is run again from its inputs.
        probed_nodes = {probe.node for probe in probes}
        self._if_nodes = [
            node
            for node in model.graph
            if any(not probed_nodes.isdisjoint(iter_nodes(branch)) for branch in get_subgraphs(node))
        ]
        taps = (
            *(tap for probe in probes for tap in probe.taps),
            *itertools.chain(*map(iter_all_inputs, self._if_nodes)),
        )
        self.taps = [tap for tap in dict.fromkeys(taps) if tap.graph is model.graph]

    def find_token_masks(self, values: ValueMap, interpreter: Interpreter) -> TokenMasks:
        """Return each output's candidate masks, which `interpreter` computes from the inputs and taps in `values`."""
        key_masks, probes = {}, dict.fromkeys(itertools.chain(*self._probes.values()))
        executed_nodes: set[ir.Node] = set()
        if self._if_nodes:
            values = ValueMap(values)
            with contextlib.suppress(ModelError):
                interpreter.run(self._if_nodes, values, callback=lambda node, _: executed_nodes.add(node))
        for probe in probes:
            if probe.node.graph is not interpreter.model.graph and probe.node not in executed_nodes:
                continue
            with contextlib.suppress(ModelError, ValueError):  # an unmeasured mask justifies no zeros
                key_masks[probe] = probe.measure_key_mask(values, interpreter)
        input_sizes = {size for value in self._inputs for size in getattr(values.get(value), "shape", ())[:2]}
        # An output of an If keeps all its values if the branch that ran was not unpadded.
        return {
            name: _merge_layers([mask for probe in output_probes if (mask := key_masks.get(probe))], input_sizes)
            + [np.ones((1, 1), bool)] * (name in self._conditional_names)
            for name, output_probes in self._probes.items()
        }


def _iter_branch_results(value: ir.Value) -> Iterator[ir.Value]:
    """Yield `value`, or the matching output of each branch if an If produces it."""
    if node := get_producer(value, "If"):
        for branch in get_subgraphs(node):
            yield from _iter_branch_results(branch.outputs[node.outputs.index(skip_no_ops(value))])
    else:
        yield value


def _list_token_masks(key_mask: KeyMask, input_sizes: Collection[int]) -> Iterator[tuple[Hashable, Array]]:
    """Yield the tokens of one attention for each possible batch size and cache length, with a key for that choice."""
    row_count, key_count = key_mask.is_attended.shape
    if not row_count * key_count:
        return
    for batch_size in {row_count, *(size for size in input_sizes if size and row_count % size == 0)}:
        is_real = np.asarray(key_mask.is_attended.reshape(batch_size, -1, key_count).any(1))
        yield is_real.shape, is_real
        if key_mask.cache_length > key_count:
            widths = [(0, 0), (0, key_mask.cache_length - key_count)]
            yield (batch_size, key_mask.cache_length), np.pad(is_real, widths, constant_values=True)
        if 0 < (past_length := key_count - key_mask.query_count) < key_count:
            yield (batch_size, key_mask.query_count), is_real[:, past_length:]
            # The cache of earlier tokens passes through unchanged.
            yield (*is_real.shape, past_length), is_real | (np.arange(key_count) < past_length)


def _merge_layers(key_masks: Sequence[KeyMask], input_sizes: Collection[int]) -> list[Array]:
    """Return the distinct token masks of each range of consecutive layers. One layer suffices to make a token real."""
    layers = [list(_list_token_masks(key_mask, input_sizes)) for key_mask in key_masks]
    candidates: dict[Hashable, Array] = {}
    for start in range(len(layers)):
        unions: dict[Hashable, Array] = {}
        for key, is_real in itertools.chain(*layers[start:]):
            union = unions[key] = is_real | unions.get(key, False)
            candidates[union.shape, union.tobytes()] = union
    return list(candidates.values())


def _list_strides(shape: Sequence[int], size: int, other_size: int) -> list[int]:
    """Return the strides, in elements, at which a factor of `size` may lie. An axis may merge several factors."""
    strides = []
    for axis in sorted(range(len(shape)), key=lambda axis: shape[axis] != size):
        stride, remainder = math.prod(shape[axis + 1 :]), shape[axis] // size
        if shape[axis] % size == 0:
            inner_sizes = [1, remainder, *([other_size, remainder // other_size] * (remainder % other_size == 0))]
            strides += [stride * inner_size for inner_size in inner_sizes]
    return list(dict.fromkeys(strides))


def _broadcast_token_mask(is_real: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    """Yield `is_real`, of shape [batch, tokens], expanded to `shape` in each possible layout."""
    for mask in (is_real, is_real.T):
        outer_size, inner_size = mask.shape
        outer_strides = _list_strides(shape, outer_size, inner_size) if outer_size > 1 else [math.prod(shape)]
        inner_strides = _list_strides(shape, inner_size, outer_size) if inner_size > 1 else [1]
        for outer_stride, inner_stride in itertools.product(outer_strides, inner_strides):
            middle_size, remainder = divmod(outer_stride, inner_size * inner_stride)
            if not remainder:
                leading_size = math.prod(shape) // (outer_size * outer_stride)
                factors = (leading_size, outer_size, middle_size, inner_size, inner_stride)
                yield np.broadcast_to(mask[:, None, :, None], factors).reshape(shape)


def _select_element_mask(expected: Array, actual: Array, candidates: Sequence[Array]) -> Array | None:
    """Return the candidate that best explains the zeros of `actual`, or None if none fits its shape."""
    expected_nonzero, actual_nonzero = expected != 0, actual != 0
    best_mask, best_count = None, math.inf
    for is_real in candidates:
        for is_kept in _broadcast_token_mask(is_real, expected.shape):
            if (count := int(np.count_nonzero((is_kept & expected_nonzero) != actual_nonzero))) < best_count:
                best_mask, best_count = is_kept, count
            if not best_count:
                return best_mask
    return best_mask


def select_element_masks(
    expected: Mapping[str, Any], actual: Mapping[str, Any], token_masks: TokenMasks
) -> dict[str, Array]:
    """Return, by output name, a bool array that is true at the elements of real tokens.

    It is the candidate in `token_masks` that best explains where `actual` is zero and `expected` is not.
    """
    element_masks = {}
    for name, candidates in token_masks.items():
        pair = expected[name], actual[name]
        is_comparable = all(isinstance(array, np.ndarray) for array in pair) and pair[0].shape == pair[1].shape
        if is_comparable and pair[0].size and (mask := _select_element_mask(*pair, candidates)) is not None:
            element_masks[name] = mask
    return element_masks


def zero_masked_elements(outputs: Mapping[str, Any], element_masks: Mapping[str, Array]) -> dict[str, Any]:
    """Return `outputs`, with zeros where `element_masks` is false."""
    zeroed = dict(outputs)
    for name, is_kept in element_masks.items():
        if outputs[name].shape == is_kept.shape:
            zeroed[name] = np.where(is_kept, outputs[name], np.zeros((), outputs[name].dtype))
    return zeroed
