"""Replaces large uniform, triangular or banded constants with nodes that compute them.

Runtimes constant-fold those nodes once, when they load the model.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.value_info import Array
from onnxmask.graph.dtypes import NUMERIC_TYPES, T
from onnxmask.graph.nodes import get_attribute, get_operator, is_used, iter_graphs
from onnxmask.model import external_data
from onnxmask.operators.fill import build_fill
from onnxmask.rewriter.builder import Builder, TargetConfig
from onnxmask.rewriter.registry import Region, graph_pass

_MAX_STORED_BYTES = 16 * 1024  # constants up to this size stay stored
_MAX_EXTERNAL_BYTES = 1 << 26  # larger external tensors are not read, to limit memory use
_MAX_FOLDED_BYTES = 1 << 30  # onnxruntime would compute a larger tensor in every run
_SAMPLE_SIZE = 256  # leading elements, which rule out most weights without a full read
_MIN_OPSET = 9
_MIN_RANGE_OPSET = 11


class _Band(NamedTuple):
    """A tensor whose matrices hold one value where low <= column - row <= high, and another value elsewhere."""

    dtype: ir.DataType
    shape: tuple[int, ...]
    bits: tuple[int, ...]  # bit patterns: (outside, inside), or (value,) for a uniform tensor
    low: int | None = None
    high: int | None = None


def _match_band(tensor: ir.TensorProtocol) -> _Band | None:
    """Match `tensor` as uniform or banded. Elements are compared bitwise, so NaN and -0.0 are preserved."""
    bits: Array = external_data.memory_map_tensor(tensor).view(f"u{tensor.dtype.itemsize:.0f}")
    if len(np.unique(bits.flat[:_SAMPLE_SIZE])) > 2:
        return None
    if bits.min() == bits.max():
        return _Band(tensor.dtype, bits.shape, (int(bits.flat[0]),))
    if bits.ndim < 2 or 1 in bits.shape[-2:]:
        return None
    matrix = bits[(0,) * (bits.ndim - 2)]
    diagonals = np.concatenate([matrix[:0:-1, 0], matrix[0]])
    edges = np.flatnonzero(diagonals[1:] != diagonals[:-1]) + 1
    if not (len(edges) == 1 or (len(edges) == 2 and diagonals[0] == diagonals[-1])):
        return None
    if not ((matrix[1:, 1:] == matrix[:-1, :-1]).all() and (bits == matrix).all()):
        return None
    low, *upper_edges = (int(edge) - len(matrix) + 1 for edge in edges)
    values = int(diagonals[0]), int(diagonals[edges[0]])
    return _Band(tensor.dtype, bits.shape, values, low, upper_edges[0] - 1 if upper_edges else None)


def _build_range(builder: Builder, start: int, count: int) -> ir.Value:
    if builder.config.opset < _MIN_RANGE_OPSET:
        return builder.constant(np.arange(start, start + count), T.INT64)
    return builder.Range(start, start + count, 1)


def _build_band(builder: Builder, band: _Band) -> ir.Value:
    values = np.array(band.bits, f"u{band.dtype.itemsize:.0f}").view(band.dtype.numpy())
    if band.low is None:
        return build_fill(builder, builder.constant(band.shape, T.INT64), builder.constant(values[0], band.dtype))
    *leading, height, width = band.shape
    build_range = functools.cache(functools.partial(_build_range, builder))  # a causal mask needs only one range
    rows = builder.Reshape(build_range(0, height), [*(1 for _ in leading), height, 1])
    inside = builder.Less(rows, build_range(1 - band.low, width))
    if band.high is not None:
        inside = builder.And(inside, builder.Greater(rows, build_range(-1 - band.high, width)))
    if any(size != 1 for size in leading):
        inside = builder.Expand(inside, list(band.shape))
    if band.dtype == T.BOOL:
        return inside if values[1] else builder.Not(inside)
    # Gather supports every type and preserves -0.0, unlike onnxruntime's Where.
    return builder.Gather(builder.constant(values, band.dtype), builder.cast(inside, T.INT32))


def _iter_constants(graph: ir.Graph) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    """Yield each constant and its tensor, except initializers that are inputs, which the caller may override."""
    for subgraph in iter_graphs(graph):
        for value in subgraph.initializers.values():
            if value.const_value is not None and not value.is_graph_input():
                yield value, value.const_value
        for node in subgraph:
            if get_operator(node) == "Constant" and (tensor := get_attribute(node, "value")) is not None:
                yield node.outputs[0], tensor


def _is_candidate(tensor: ir.TensorProtocol) -> bool:
    if tensor.dtype not in NUMERIC_TYPES or (
        isinstance(tensor, ir.ExternalTensor) and tensor.nbytes > _MAX_EXTERNAL_BYTES
    ):
        return False
    return _MAX_STORED_BYTES < tensor.nbytes < _MAX_FOLDED_BYTES and tensor.size * T.INT32.itemsize < _MAX_FOLDED_BYTES


@graph_pass(name="stored_fill")
def compute_constant_fills(graph: ir.Graph, config: TargetConfig) -> Iterator[Region]:
    """Compute a large constant that is one value, a triangle or a band, instead of storing it

    Yields one region of `graph` for each distinct constant, built at the opset of `config`.
    """
    values_by_band: dict[_Band, list[ir.Value]] = defaultdict(list)
    for value, tensor in _iter_constants(graph) if config.opset >= _MIN_OPSET else ():
        if value.uses() and not value.is_graph_output() and _is_candidate(tensor) and (band := _match_band(tensor)):
            values_by_band[band].append(value)
    for band, values in values_by_band.items():
        builder = Builder(config)
        owners = [(value.graph, str(value.name), value) for value in values if value.is_initializer()]
        yield Region(values[0].consumers()[0], builder, dict.fromkeys(values, _build_band(builder, band)))
        for owner, name, value in owners:
            if isinstance(owner, ir.Graph) and not is_used(value):
                owner.initializers.pop(name, None)
