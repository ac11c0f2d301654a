"""Computes which tokens are live, at run time, from the same masks that the model's attentions apply.

A token is real if some query may attend to it. It is live if it is real, or if an output reads it. All other tokens are
dead. If every key of a live query is masked, that query attends to all keys, so its whole sequence is live. A sequence
is also live if any of its queries becomes NaN, which a weight of zero does not remove. The contents of the mask
therefore never change a result, only the amount of computation that is saved.
"""

import functools
import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import onnx_ir as ir

from onnxmask.analysis.attention import GROUP_QUERY_ATTENTION, ScoreStep, has_nan_guard, is_constant_scalar
from onnxmask.analysis.mask_values import CERTAIN_MASK_MAGNITUDE, MASKED_FRACTION, UNMASKED_THRESHOLD, iter_mask_addends
from onnxmask.analysis.matching import get_producer
from onnxmask.analysis.selects import match_select
from onnxmask.analysis.value_info import ValueInfo, get_dtype, get_rank, get_shape, get_value_info, set_value_info
from onnxmask.graph.dtypes import FLOAT_TYPES, T
from onnxmask.graph.nodes import get_operator, get_present_inputs, serialize_attributes
from onnxmask.operators.common import masks
from onnxmask.passes.unpadding.attention_masks import (
    AttentionMatch,
    build_length_bias,
    get_mask_terms,
    reshape_to_heads,
    split_scores,
)
from onnxmask.passes.unpadding.range_analysis import RangeAnalysis
from onnxmask.passes.unpadding.regions import MaskedPooling, PackedRegion
from onnxmask.passes.unpadding.token_layout import Role, get_axis_size, get_token_axes
from onnxmask.rewriter.builder import SLICE_END, Builder
from onnxmask.rules.patterns.attention_operator import build_attention_bias


class SafetyMargins(NamedTuple):
    """The conditions under which a masked token may be skipped."""

    mask_magnitude: float  # the smallest magnitude that is treated as masking a key
    guarded_values: tuple[ir.Value, ...] = ()  # no token is skipped where one of these is NaN or reaches `limit`
    limit: float = math.inf
    may_overflow: bool = False  # whether adding a score to a finite mask value may give minus infinity


DEFAULT_MARGINS = SafetyMargins(mask_magnitude=CERTAIN_MASK_MAGNITUDE)


class Liveness:
    """Builds the boolean [batch, tokens] tensors that classify the tokens of a region."""

    def __init__(self, builder: Builder, region: PackedRegion, margins: SafetyMargins) -> None:
        self.builder, self.region, self.margins = builder, region, margins
        self.batch_size, self.sequence_length = (
            region.sizes.build_scalar(builder, size) for size in (region.batch_size, region.sequence_length)
        )
        starts = builder.unsqueeze(builder.Mul(builder.Range(0, self.batch_size, 1), self.sequence_length), [1])
        self.token_indices = self._set_token_shape(builder.Add(starts, builder.Range(0, self.sequence_length, 1)))
        self._ranges = RangeAnalysis(region.opset)
        self._attention_masks: dict[Hashable, ir.Value] = {}
        self._masks = list(self._build_distinct_masks())
        self.key_flags = [self._build_unmasked_keys(attention, mask) for attention, mask in self._masks]
        self.is_real = self._build_union(iter(self.key_flags))

    def _set_token_shape(self, x: ir.Value) -> ir.Value:
        set_value_info(x, ValueInfo(get_dtype(x), (self.region.batch_size, self.region.sequence_length)))
        return x

    def _build_union(self, flags: Iterator[ir.Value]) -> ir.Value:
        """Return the elementwise Or of `flags`. It fails at run time if a mask is larger than [batch, tokens]."""
        builder = self.builder
        union = builder.Or(builder.Less(self.token_indices, 0), functools.reduce(builder.Or, flags))
        return self._set_token_shape(builder.Reshape(union, builder.Shape(self.token_indices)))

    def _reduce_axes(self, x: ir.Value, axes: list[int], reduction: str = "ReduceMax") -> ir.Value:
        """Return the `reduction` of `x` over `axes`, as float32, with those axes removed."""
        reduced_axes = [axis for axis in axes if get_shape(x)[axis] != 1]
        x = self.builder.cast(x, T.FLOAT)
        x = self.builder.add_node(reduction, x, axes=reduced_axes) if reduced_axes else x
        return self.builder.Squeeze(x, axes=axes) if axes else x

    def _build_greater(self, x: ir.Value, threshold: float) -> ir.Value:
        return self.builder.Greater(x, self.builder.constant(threshold, T.FLOAT))

    def _align_term(self, term: ir.Value, step: ScoreStep) -> ir.Value:
        """Reshape `term`, an input of `step`, to broadcast against [batch, heads, queries, keys]."""
        return (
            term
            if get_value_info(term).shape == ()
            else reshape_to_heads(
                self.builder, term, self.region.layouts[step.node.outputs[0]], self.region.batch_size, self.region.sizes
            )
        )

    def _replay_step(self, step: ScoreStep, mask: ir.Value | None) -> ir.Value | None:
        """Apply `step` to `mask`, the additive bias so far. None means a zero bias."""
        builder, node = self.builder, step.node
        other_inputs = [value for value in get_present_inputs(node) if value not in self.region.layouts]
        if node.op_type == "Add":
            terms = [self._align_term(addend, step) for term in other_inputs for addend in iter_mask_addends(term)]
            return functools.reduce(builder.Add, [mask, *terms] if mask else terms) if terms else mask
        if node.op_type == "Reshape" or (mask is None and node.op_type != "Sub" and not match_select(node)):
            return mask
        mask = mask or builder.make_zero(get_dtype(step.scores))
        new_inputs = {
            value: self._align_term(value, step) for value in other_inputs if not is_constant_scalar(value)
        } | {step.scores: mask}
        inputs = [value and new_inputs.get(value, value) for value in node.inputs]
        return builder.copy_node(node, inputs)[0]

    def _get_step_key(self, node: ir.Node) -> Hashable:
        """Return a key that is equal for nodes which apply the same operation to their scores."""

        def get_operand_key(value: ir.Value | None) -> Hashable:
            array = None if value is None else get_value_info(value).array
            if array is not None:
                return array.dtype, array.shape, array.tobytes()
            return None if value in self.region.layouts else value

        return node.op_type, serialize_attributes(node), *map(get_operand_key, node.inputs)

    def _build_distinct_masks(self) -> Iterator[tuple[AttentionMatch, ir.Value]]:
        """Yield each attention with its total bias, as [batch, heads, queries, keys]. Layers usually share one."""
        visited_keys: set[Hashable] = set()
        for attention in self.region.attentions:
            if get_operator(attention.node) == GROUP_QUERY_ATTENTION:
                (seqlens,) = get_mask_terms(attention, self.region.layouts)
                if seqlens not in visited_keys:
                    visited_keys.add(seqlens)
                    yield attention, build_length_bias(self.builder, seqlens, self.sequence_length)
                continue
            nodes = [step.node for step in attention.steps] or [attention.node]
            key = (attention.layout, has_nan_guard(attention.node), *map(self._get_step_key, nodes))
            if key in visited_keys:
                continue
            visited_keys.add(key)
            mask = self.build_attention_mask(attention) if attention.scores is None else None
            for step in attention.steps:
                mask = self._replay_step(step, mask)
            assert mask is not None  # an attention with no mask is declined
            yield attention, self.replace_nan(self.builder.unsqueeze(mask, range(4 - get_rank(mask))))

    def replace_nan(self, mask: ir.Value) -> ir.Value:
        """Replace NaN in `mask` with infinity, which also makes a softmax NaN but which ReduceMax always propagates."""
        if not self._ranges.get_interval(mask).may_be_nan:
            return mask
        builder, mask = self.builder, self.builder.cast(mask, T.FLOAT)
        return builder.Where(builder.IsNaN(mask), builder.constant(math.inf, T.FLOAT), mask)

    def build_attention_mask(self, attention: AttentionMatch) -> ir.Value:
        """Return the additive bias of `attention`, a standard Attention node, at rank 4."""
        key = (
            attention.layout,
            serialize_attributes(attention.node),
            get_dtype(get_present_inputs(attention.node)[0]),
            *attention.node.inputs[3:],
        )
        if key not in self._attention_masks:
            query_count, key_count = (
                self.region.sizes.build_scalar(self.builder, get_axis_size(axis)) for axis in attention.layout[2:]
            )
            bias = build_attention_bias(self.builder, attention.node, query_count, key_count)
            assert bias is not None
            self._attention_masks[key] = self.builder.unsqueeze(bias, range(4 - get_rank(bias)))
        return self._attention_masks[key]

    def may_produce_nan(self, mask: ir.Value) -> bool:
        """Return whether a softmax under `mask` may be NaN in a row that has an unmasked key."""
        interval = self._ranges.get_interval(mask)
        return bool(self.margins.guarded_values) or interval.may_be_nan or interval.high == math.inf

    def _build_unmasked_keys(self, attention: AttentionMatch, mask: ir.Value) -> ir.Value:
        """Flag the tokens that `mask` leaves unmasked for some query, excluding any cached keys."""
        builder = self.builder
        is_unmasked = self._build_greater(
            self._reduce_axes(mask, [1, 2]), -MASKED_FRACTION * self.margins.mask_magnitude
        )
        if get_axis_size(attention.layout[-1]) == self.region.sequence_length:
            return is_unmasked
        cache_length = builder.unsqueeze(builder.Sub(builder.gather_dim(is_unmasked, 1), self.sequence_length), [0])
        return builder.Slice(is_unmasked, cache_length, [SLICE_END], [1])

    def _reduce_any(self, flags: ir.Value, axes: list[int]) -> ir.Value:
        """Return whether any of `flags` is true along `axes`, which are kept with size 1."""
        axes = [axis for axis in axes if get_shape(flags)[axis] != 1]
        return (
            self._build_greater(self.builder.ReduceMax(self.builder.cast(flags, T.FLOAT), axes=axes), 0)
            if axes
            else flags
        )

    def _build_needs_full_sequence(self, attention: AttentionMatch, mask: ir.Value, is_needed: ir.Value) -> ir.Value:
        """Flag, as [batch, 1], the sequences in which a needed query has no unmasked key or any query becomes NaN."""
        builder, interval = self.builder, self._ranges.get_interval(mask)
        row_maximum = self._reduce_axes(mask, [3])
        needs_sequence = builder.Less(
            self._reduce_axes(row_maximum, [1], "ReduceMin"), builder.constant(UNMASKED_THRESHOLD, T.FLOAT)
        )
        if get_token_axes(split_scores(attention.layout)[:-1]):
            needs_sequence = needs_sequence if self.margins.may_overflow else builder.And(needs_sequence, is_needed)
            # A NaN guard covers both infinities, and the Attention operator only the negative one.
            if interval.low == -math.inf and not has_nan_guard(attention.node):
                is_infinite = builder.IsInf(row_maximum)
            elif interval.high == math.inf and (attention.scores is None or not has_nan_guard(attention.node)):
                is_infinite = builder.IsInf(row_maximum, detect_negative=0)
            else:
                return self._reduce_any(needs_sequence, [1])
            needs_sequence = builder.Or(needs_sequence, builder.Squeeze(self._reduce_any(is_infinite, [1]), axes=[1]))
        return self._reduce_any(needs_sequence, [1])

    def _build_exceeds_limit(self, x: ir.Value) -> ir.Value:
        """Return whether `x` holds NaN or reaches the limit: as [batch, 1] for the root, and otherwise as [1]."""
        builder = self.builder
        exceeds = builder.Not(
            builder.Less(builder.Abs(builder.cast(x, T.FLOAT)), builder.constant(self.margins.limit, T.FLOAT))
        )
        if x is not self.region.root:
            return self._reduce_any(builder.flatten(exceeds), [0])
        token_axis = get_token_axes(self.region.layouts[x])[0]
        return builder.Squeeze(self._reduce_any(exceeds, [token_axis, 2]), axes=[token_axis])

    def _build_pooled_tokens(self, pooling: MaskedPooling) -> ir.Value:
        """Flag the tokens that `pooling` reads."""
        builder, mask = self.builder, pooling.mask
        role_axes = {
            axis[0].role: mask_axis for axis, mask_axis in zip(pooling.layout, pooling.mask_axes, strict=True) if axis
        }
        negative_axes = [
            None if (mask_axis := role_axes.get(role)) is None else mask_axis - get_rank(mask)
            for role in (Role.BATCH, Role.TOKEN)
        ]
        rank = get_rank(mask)
        while (node := get_producer(mask, "Expand", "Cast")) and (
            node.op_type == "Expand"
            or (get_dtype(mask) in FLOAT_TYPES and get_dtype(get_present_inputs(node)[0]) not in FLOAT_TYPES)
        ):
            mask = get_present_inputs(node)[0]
        flags = masks.cast_to_bool(builder, mask) if pooling.reads_where_true else builder.Not(mask)
        flags = builder.unsqueeze(flags, range(rank - get_rank(flags)))
        kept_axes = [negative_axis + rank for negative_axis in negative_axes if negative_axis is not None]
        is_read = self._build_greater(
            self._reduce_axes(flags, [axis for axis in range(rank) if axis not in kept_axes]), 0
        )
        return builder.transpose(is_read, [1, 0]) if kept_axes != sorted(kept_axes) else is_read

    def build_selected_indices(self, selection: ir.Node) -> ir.Value:
        """Return the flat indices of the tokens that `selection` selects, by applying it to the token indices."""
        builder, x = self.builder, get_present_inputs(selection)[0]
        leading = self.region.layouts[x][:-1]
        roles = [factor.role for axis in leading for factor in axis]
        indices = (
            builder.transpose(self.token_indices, [1, 0]) if roles == [Role.TOKEN, Role.BATCH] else self.token_indices
        )
        indices = self.region.sizes.build_reshape(builder, indices, [*map(get_axis_size, leading), 1])
        selected = builder.copy_node(selection, [indices, *selection.inputs[1:]])[0]
        selected = builder.Squeeze(selected, axes=[get_rank(selection.outputs[0]) - 1])
        if (consumers := self.region.recurrent_consumers.get(selection)) is None:
            return selected
        # The positions that the recurrent layers ignore repeat the first token of their sequence.
        positions = builder.unsqueeze(builder.Range(0, self.sequence_length, 1), [consumers.batch_axis])
        lengths = builder.unsqueeze(builder.cast(consumers.lengths, T.INT64), [1 - consumers.batch_axis])
        return builder.Sub(selected, builder.Where(builder.Less(positions, lengths), 0, positions))

    @functools.cached_property
    def is_selected(self) -> ir.Value:
        """Flag the tokens that any token selection reads."""
        builder = self.builder
        indices = builder.concat(
            *(builder.flatten(self.build_selected_indices(selection)) for selection in self.region.token_selections)
        )
        scattered = builder.ScatterElements(
            builder.Mul(builder.flatten(self.token_indices), 0), indices, builder.Add(indices, 1), axis=0
        )
        return self._set_token_shape(builder.Greater(builder.Gather(scattered, self.token_indices), 0))

    def build_live_mask(self) -> ir.Value:
        """Flag the tokens that must be computed."""
        builder, region = self.builder, self.region
        read_masks = [self.is_real, *map(self._build_pooled_tokens, region.poolings.values())]
        is_needed = functools.reduce(
            builder.Or, [*read_masks, self.is_selected] if region.token_selections else read_masks
        )
        sequence_masks = [
            self._build_needs_full_sequence(attention, mask, is_needed) for attention, mask in self._masks
        ]
        sequence_masks += map(self._build_exceeds_limit, self.margins.guarded_values)
        is_live = self._build_union(iter([is_needed, *sequence_masks]))
        # Not every kernel takes an empty input, so the first sequence is computed if no token is live.
        is_fallback = builder.And(
            builder.Less(self.token_indices, self.sequence_length), builder.Equal(masks.count_true(builder, is_live), 0)
        )
        return self._set_token_shape(builder.Or(is_live, is_fallback))
