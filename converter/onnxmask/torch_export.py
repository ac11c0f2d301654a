"""Translations for what `torch.onnx.export(dynamo=True)` cannot export, or gets wrong. Needs the `torch` extra.

torch.onnx.export(module, arguments, dynamo=True, custom_translation_table=translation_table())
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import onnxscript
import torch
from onnxscript.function_libs.torch_lib.ops.core import aten_index_put
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention

from onnxmask.analysis.value_info import get_dtype, get_rank, get_shape, make_input_info, set_value_info
from onnxmask.graph.dtypes import T
from onnxmask.operators.common import indexing, masks
from onnxmask.operators.unique import build_unique_consecutive
from onnxmask.rewriter.builder import Builder, TargetConfig
from onnxmask.rewriter.graph_rewriter import GraphRewriter
from onnxmask.rules import RULES

__all__ = ["translation_table"]

_CONFIG = TargetConfig(18)  # the exporter builds at this opset, then converts to the requested one
_ATTENTION_OPSET = 23


def _emit_nodes(build_nodes: Callable[..., Any], *arguments: Any) -> Any:
    """Call `build_nodes` on placeholders for `arguments`, lower the result, and replay its nodes into the export."""
    builder = Builder(_CONFIG)
    symbols: dict[str, Any] = {}
    values: dict[ir.Value | None, Any] = {None: None}

    def make_placeholder(argument: Any) -> Any:
        if not isinstance(argument, ir.Value):
            return argument
        value = ir.Value(name=f"input_{len(values)}")
        set_value_info(value, make_input_info(argument, symbols))
        values[value] = argument
        return value

    results = build_nodes(builder, *map(make_placeholder, arguments))
    outputs = list(results) if isinstance(results, tuple) else [results]
    graph = ir.Graph([value for value in values if value is not None], outputs, nodes=builder.nodes)
    GraphRewriter(graph, _CONFIG).apply_rules(rule for rule in RULES.values() if rule.phase.is_lowering)
    for node in graph:
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        replayed = getattr(onnxscript.opset18, node.op_type)(*(values[value] for value in node.inputs), **attributes)
        values.update(zip(node.outputs, replayed if isinstance(replayed, Sequence) else [replayed], strict=False))
    return tuple(values[value] for value in graph.outputs) if isinstance(results, tuple) else values[graph.outputs[0]]


def _translate_masked_select(self: Any, mask: Any) -> Any:
    return _emit_nodes(indexing.build_masked_select, self, mask)


def _translate_masked_fill(self: Any, mask: Any, value: Any) -> Any:
    """Translate masked_fill, and so `x[mask] = scalar`, also for types that onnxruntime's Where has no kernel for."""

    def build_nodes(builder: Builder, x: ir.Value, condition: ir.Value, fill_value: Any) -> ir.Value:
        convert = builder.cast if isinstance(fill_value, ir.Value) else builder.constant
        return builder.Where(condition, convert(fill_value, get_dtype(x)), x)

    return _emit_nodes(build_nodes, self, mask, value)


def _translate_nonzero_static(self: Any, size: Any, fill_value: int = -1) -> Any:
    def build_nodes(builder: Builder, x: ir.Value, count: Any) -> ir.Value:
        count = count if isinstance(count, ir.Value) else builder.constant(count, T.INT64)
        return indexing.build_nonzero_static(builder, x, count, builder.constant(fill_value, T.INT64))

    return _emit_nodes(build_nodes, self, size)


def _translate_unique_consecutive(
    self: Any, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    return _emit_nodes(build_unique_consecutive, self, dim)


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype == T.BOOL


def _build_index_vectors(builder: Builder, *indices: ir.Value) -> tuple[ir.Value, ...]:
    """Convert each mask in `indices` to one index vector per axis, and broadcast all the indices together."""
    vectors = []
    for index in indices:
        if get_dtype(index) == T.BOOL:
            coordinates = builder.NonZero(index)
            vectors += [builder.Gather(coordinates, axis) for axis in range(get_rank(index))]
        else:
            vectors.append(builder.cast(index, T.INT64))
    shape = builder.Shape(functools.reduce(builder.Add, vectors))
    return tuple(builder.Expand(vector, shape) for vector in vectors)


def _convert_masks_to_indices(indices: Sequence[Any]) -> list[Any]:
    present_indices = [index for index in indices if index is not None]
    rank = max(1 if _is_mask(index) else len(index.shape) for index in present_indices)
    positions = list(_emit_nodes(_build_index_vectors, *present_indices))
    for vector in positions:  # the exporter's own translation needs the type and the rank
        vector.dtype, vector.shape = T.INT64, ir.Shape([None] * rank)
    integers: list[Any] = []
    for index in indices:
        axis_count = len(index.shape) if _is_mask(index) else 1
        integers += [None] if index is None else [positions.pop(0) for _ in range(axis_count)]
    return integers


def _translate_index_put(self: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    indexed_axes = [(index, axis) for axis, index in enumerate(indices) if index is not None]
    if len(indexed_axes) == 1 and _is_mask(indexed_axes[0][0]):
        return _emit_nodes(indexing.build_index_put, self, *indexed_axes[0], values, accumulate)
    return aten_index_put(
        self, _convert_masks_to_indices(indices) if any(map(_is_mask, indices)) else indices, values, accumulate
    )


def _zero_fully_masked_rows(builder: Builder, result: ir.Value, mask: ir.Value) -> ir.Value:
    if get_dtype(mask) != T.BOOL:
        mask = builder.Not(builder.IsInf(builder.cast(mask, T.FLOAT), detect_positive=0))
    has_unmasked_key = builder.unsqueeze(masks.reduce_any(builder, mask, [-1]), [-1])
    return builder.Where(has_unmasked_key, result, builder.make_zero(get_dtype(result)))


def _translate_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Translate attention so that a fully masked row gives zeros. The exporter's gives the mean value, or NaN."""
    if onnxscript.evaluator.default().opset.version >= _ATTENTION_OPSET and not dropout_p:
        mask = None if attn_mask is None else _emit_nodes(_expand_mask_to_scores, attn_mask, query, key)
        result = onnxscript.opset23.Attention(query, key, value, mask, scale=scale, is_causal=int(is_causal))[0]
    else:
        result = aten_scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
        )
    if attn_mask is None:
        return result
    result.dtype = query.dtype
    return _emit_nodes(_zero_fully_masked_rows, result, attn_mask)


def _expand_mask_to_scores(builder: Builder, mask: ir.Value, query: ir.Value, key: ir.Value) -> ir.Value:
    """Expand the last two axes of `mask`, which onnxruntime's Attention does not broadcast."""
    if get_shape(mask)[-2:] == (get_shape(query)[-2], get_shape(key)[-2]):
        return mask
    return builder.Expand(mask, builder.concat(builder.shape(query, -2, -1), builder.shape(key, -2, -1)))


def translation_table() -> dict[Any, Callable[..., Any]]:
    """Return translations of the masking operators that the dynamo exporter gets wrong, keyed by ATen overload."""
    aten = torch.ops.aten
    return {
        aten.masked_fill.Scalar: _translate_masked_fill,
        aten.masked_fill.Tensor: _translate_masked_fill,
        aten.masked_select.default: _translate_masked_select,
        aten.nonzero_static.default: _translate_nonzero_static,
        aten.unique_consecutive.default: _translate_unique_consecutive,
        aten.index_put.default: _translate_index_put,
        aten.scaled_dot_product_attention.default: _translate_attention,
    }
