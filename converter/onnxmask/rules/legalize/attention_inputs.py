"""Repairs inputs that the standard Attention operator allows but onnxruntime rejects.

The LEGALIZE rules apply only to the nodes that the fast target has not replaced with a kernel.
"""

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.dims import add_dims
from onnxmask.analysis.value_info import get_dtype, get_rank, get_shape, get_value_info
from onnxmask.graph.dtypes import FLOAT_TYPES, T, format_dtype
from onnxmask.graph.nodes import get_attribute, get_inputs, get_optional_input
from onnxmask.report import FindingKind
from onnxmask.rewriter.builder import Builder, TargetConfig
from onnxmask.rewriter.registry import Phase, RuleResult, rule
from onnxmask.rules.faults import register_fault
from onnxmask.rules.patterns.attention_operator import MIN_SHORT_MASK_OPSET, uses_native_kernel
from onnxmask.rules.patterns.operand_types import InputTypes, cast_inputs, has_kernel_for_types
from onnxmask.runtime.providers import cpu, has_kernel

_MASK_INDEX, _PAST_KEY_INDEX, _LENGTHS_INDEX = 3, 4, 6


def _copy_with_mask(builder: Builder, node: ir.Node, mask: ir.Value) -> RuleResult:
    return builder.copy_node(node, [*node.inputs[:_MASK_INDEX], mask, *node.inputs[_MASK_INDEX + 1 :]])


def _get_key_inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in (get_inputs(node, 2)[1], get_optional_input(node, _PAST_KEY_INDEX)) if value is not None]


def _build_sequence_length(builder: Builder, x: ir.Value) -> ir.Value:
    """Return the token count of `x` as a vector. It is the second-to-last dim at both rank 3 and rank 4."""
    return builder.shape(x, -2, -1)


def _lacks_columns(node: ir.Node, mask: ir.Value, config: TargetConfig) -> bool:
    column_count, key_count = get_shape(mask)[-1], add_dims(get_shape(value)[-2] for value in _get_key_inputs(node))
    is_short = isinstance(column_count, int) and isinstance(key_count, int) and column_count < key_count
    return column_count == 1 != key_count or (is_short and config.opset >= MIN_SHORT_MASK_OPSET)


@register_fault(FindingKind.RUN, "Attention")
def diagnose_missing_mask_columns(node: ir.Node, config: TargetConfig) -> str | None:
    """Report a mask of `node` whose rank or column count onnxruntime rejects at the opset of `config`."""
    mask = get_optional_input(node, _MASK_INDEX)
    if mask is None:
        return None
    if not uses_native_kernel(node, config.opset):
        is_broadcast = config.opset < MIN_SHORT_MASK_OPSET and (
            get_dtype(mask) == T.BOOL or get_attribute(node, "is_causal")
        )
        return None if get_rank(mask) or is_broadcast else "onnxruntime rejects a mask of rank 0"
    if get_rank(mask) < 2:
        return f"onnxruntime rejects a mask of rank {get_rank(mask)}"
    return "onnxruntime needs a column of the mask for each key" if _lacks_columns(node, mask, config) else None


@rule(name="attention_mask_for_each_key", phase=Phase.RECOGNIZE, op_types=["Attention"])
def expand_attention_mask_columns(node: ir.Node, builder: Builder) -> RuleResult:
    """Expand Attention's mask to at least two axes, with a column for each key."""
    mask = get_optional_input(node, _MASK_INDEX)
    if mask is None or not diagnose_missing_mask_columns(node, builder.config):
        return None
    broadcasts = builder.config.opset < MIN_SHORT_MASK_OPSET or get_rank(mask) == 0  # a scalar has no last axis to pad
    mask = builder.unsqueeze(mask, range(2 - get_rank(mask)))
    if not _lacks_columns(node, mask, builder.config):
        return _copy_with_mask(builder, node, mask)
    lengths = [_build_sequence_length(builder, value) for value in _get_key_inputs(node)]
    key_count = builder.Add(*lengths) if len(lengths) == 2 else lengths[0]
    if broadcasts:
        return _copy_with_mask(builder, node, builder.Expand(mask, key_count))
    mask_value = builder.constant(-np.inf if get_dtype(mask) in FLOAT_TYPES else 0, get_dtype(mask))
    pads = builder.concat([0], builder.Sub(key_count, builder.shape(mask, -1)))
    return _copy_with_mask(builder, node, builder.Pad(mask, pads, mask_value, [-1]))


@register_fault(FindingKind.RUN, "Attention")
def diagnose_missing_mask_rows(node: ir.Node, config: TargetConfig) -> str | None:
    """Report a mask of `node` that has one row for all queries, if onnxruntime rejects that under `config`."""
    mask = get_optional_input(node, _MASK_INDEX)
    if mask is None or not uses_native_kernel(node, config.opset):
        return None
    if get_shape(mask)[-2:-1] == (1,) and get_shape(get_inputs(node, 1)[0])[-2] != 1:
        return "onnxruntime needs a row of the mask for each query"
    return None


@rule(name="attention_mask_for_each_query", phase=Phase.LEGALIZE, op_types=["Attention"])
def expand_attention_mask_rows(node: ir.Node, builder: Builder) -> RuleResult:
    """Repeat the single row of Attention's mask for each query."""
    mask = get_optional_input(node, _MASK_INDEX)
    if mask is None or not diagnose_missing_mask_rows(node, builder.config):
        return None
    return _copy_with_mask(
        builder,
        node,
        builder.Expand(mask, builder.concat(_build_sequence_length(builder, get_inputs(node, 1)[0]), [1])),
    )


def _get_float32_casts(node: ir.Node) -> InputTypes:
    dtypes = (value and get_value_info(value).dtype for value in node.inputs[:_LENGTHS_INDEX])
    return {index: T.FLOAT for index, dtype in enumerate(dtypes) if dtype in (T.FLOAT16, T.BFLOAT16)}


@register_fault(FindingKind.LOAD, "Attention")
def diagnose_missing_attention_kernel(node: ir.Node, config: TargetConfig) -> str | None:
    """Report a 16-bit `node` that runs under `config` only after a cast to float32."""
    types = _get_float32_casts(node)
    if (
        not types
        or has_kernel(node, config)
        or cpu.has_kernel(node, config.opset)
        or not has_kernel_for_types(node, types, config)
    ):
        return None
    return f"onnxruntime has no kernel for {format_dtype(get_dtype(get_inputs(node, 1)[0]))}"


@rule(name="attention_in_float32", phase=Phase.LEGALIZE, op_types=["Attention"])
def cast_attention_to_float32(node: ir.Node, builder: Builder) -> RuleResult:
    """Run Attention in float32 if its own type has no kernel."""
    if not diagnose_missing_attention_kernel(node, builder.config):
        return None
    query, _, value = get_inputs(node, 3)
    outputs = builder.copy_node(node, cast_inputs(builder, node, _get_float32_casts(node)))
    return [
        builder.cast_like(output, reference)
        for output, reference in zip(outputs, (query, query, value, query), strict=False)
    ]
