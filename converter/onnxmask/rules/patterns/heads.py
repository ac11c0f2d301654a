"""Splits, merges and groups attention heads, and finds the tensors that a kernel can read without a copy."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxmask.analysis import dims
from onnxmask.analysis.matching import get_producer
from onnxmask.analysis.value_info import get_rank, get_shape, get_value_info
from onnxmask.graph.nodes import UnknownError, get_attribute, get_present_inputs
from onnxmask.rewriter.builder import Builder
from onnxmask_ops.operators import EXPAND

SLOW_ATTENTION_REASON = "it stores every score, and takes several passes over them"
_HEADS_FIRST_PERM = [0, 2, 1, 3]


def split_heads(builder: Builder, x: ir.Value, head_count: int) -> ir.Value:
    """Reshape `x` from [batch, tokens, hidden] to [batch, `head_count`, tokens, head size], using `builder`.

    A static head size is written out, because Reshape cannot infer a -1 for an empty tensor.
    """
    hidden_size = get_shape(x)[2]
    head_size = hidden_size // head_count if isinstance(hidden_size, int) else -1
    return builder.transpose(builder.Reshape(x, [0, 0, head_count, head_size]), _HEADS_FIRST_PERM)


def merge_heads(builder: Builder, x: ir.Value) -> ir.Value:
    """Reshape `x` from [batch, heads, tokens, head size] to [batch, tokens, hidden], using `builder`."""
    hidden_size = dims.get_static_size(get_shape(x)[1::2])
    return builder.Reshape(builder.transpose(x, _HEADS_FIRST_PERM), [0, 0, hidden_size or -1])


def _match_reshape_round_trip(value: ir.Value) -> ir.Value | None:
    """Return x, if `value` is Reshape(Reshape(x)) and has the shape of x."""
    outer = get_producer(value, "Reshape")
    inner = outer and get_producer(get_present_inputs(outer)[0], "Reshape")
    x = inner and get_present_inputs(inner)[0]
    return x if x and get_value_info(x).shape == get_shape(value) else None


def _match_reshaped_transpose(value: ir.Value) -> ir.Value | None:
    """Return x, if `value` is Reshape(Transpose(Reshape(x))), PyTorch's SDPA export of swapping the last two axes."""
    outer = get_producer(value, "Reshape")
    middle = outer and get_producer(get_present_inputs(outer)[0], "Transpose")
    inner = middle and get_producer(get_present_inputs(middle)[0], "Reshape")
    if not (middle and inner) or list(get_attribute(middle, "perm", ())) != [0, 2, 1]:
        return None
    x = get_present_inputs(inner)[0]
    shape = get_value_info(x).shape or ()
    is_swapped = get_value_info(value).shape == (*shape[:-2], *shape[:-3:-1])
    return (
        x
        if len(shape) > 2 and is_swapped and (get_value_info(inner.outputs[0]).shape or ())[1:] == shape[-2:]
        else None
    )


def _strip_transposes(value: ir.Value, swap_last_axes: bool) -> tuple[ir.Value, list[int] | None]:
    """Return the tensor before any transposes, and the perm that turns it into `value`, or None for the identity.

    With `swap_last_axes`, the perm also swaps the last two axes of `value`.
    """
    rank = get_rank(value)
    if rank < 2:
        raise UnknownError(f"{value.name!r} is not a matrix")
    swap_perm = [*range(rank - 2), rank - 1, rank - 2]
    perm = swap_perm if swap_last_axes else list(range(rank))
    while True:
        if node := get_producer(value, "Transpose"):
            value, step_perm = get_present_inputs(node)[0], get_attribute(node, "perm", range(rank)[::-1])
        elif (inner := _match_reshaped_transpose(value)) is not None:
            value, step_perm = inner, swap_perm
        elif (inner := _match_reshape_round_trip(value)) is not None:
            value, step_perm = inner, range(rank)
        else:
            return value, None if perm == sorted(perm) else perm
        perm = [step_perm[axis] for axis in perm]


def match_repeated_heads(x: ir.Value, perm: list[int] | None = None) -> ir.Value | None:
    """Return the [batch, groups, tokens, head size] tensor whose heads `x` repeats, as in grouped-query attention.

    Nothing matches if `x` is read through a `perm`.
    """
    reshape = get_producer(x, "Reshape")
    expand = reshape and get_producer(get_present_inputs(reshape)[0], "Expand", EXPAND.op_type)
    unsqueeze = expand and get_producer(get_present_inputs(expand)[0], "Unsqueeze")
    if perm or not (expand and unsqueeze):
        return None
    inner, shape = get_present_inputs(unsqueeze)[0], get_value_info(expand.outputs[0]).shape or ()
    if len(shape) != 5 or get_value_info(unsqueeze.outputs[0]).shape != (*shape[:2], 1, *shape[3:]):
        return None
    is_match = get_value_info(inner).shape == (*shape[:2], *shape[3:]) and dims.is_static(shape[1:3])
    return (
        inner
        if is_match and get_value_info(x).shape == (shape[0], dims.multiply_dims(shape[1:3]), *shape[3:])
        else None
    )


def split_head_groups(builder: Builder, x: ir.Value, group_count: int) -> ir.Value:
    """Reshape `x` from [batch, heads, ...] to [batch, `group_count`, heads per group, ...], using `builder`.

    A single head is left to broadcast over both axes.
    """
    x = builder.unsqueeze(x, range(4 - get_rank(x)))
    head_count = get_shape(x)[1]
    if not isinstance(head_count, int):
        raise UnknownError(f"the number of heads in {x.name!r} is unknown")
    if head_count in (1, group_count):
        return builder.unsqueeze(x, [2])
    return build_reshape(
        builder,
        x,
        builder.concat(builder.shape(x, 0, 1), [group_count, head_count // group_count], builder.shape(x, 2)),
    )


def build_reshape(builder: Builder, x: ir.Value, target_shape: ir.Value) -> ir.Value:
    """Reshape `x` to `target_shape`, using `builder`.

    Before opset 14, a 0 in `target_shape` copies a dim, so onnxruntime may then reject an empty `x`.
    """
    return builder.reshape(x, target_shape) if builder.config.opset >= 14 else builder.Reshape(x, target_shape)


def _can_group(term: ir.Value | None) -> bool:
    shape = () if term is None else get_value_info(term).shape
    return shape is not None and len(shape) <= 4 and dims.is_static(shape[-3:-2])


class AttentionOperands(NamedTuple):
    """The inputs of an attention kernel, with the perms through which it reads them."""

    tensors: list[ir.Value]  # the query, the key and the value
    perms: dict[str, list[int] | None]
    terms: list[ir.Value | None]
    group_count: int | None  # set if the head axis was split into [groups, heads per group]
    ungrouped_tensors: list[ir.Value]  # `tensors` before that split

    def merge_head_groups(self, builder: Builder, output: ir.Value) -> ir.Value:
        """Merge the group axis of the kernel's `output` back into its head axis, using `builder`."""
        if self.group_count is None:
            return output
        head_count = builder.shape(self.ungrouped_tensors[0], 1, 2)
        return build_reshape(
            builder, output, builder.concat(builder.shape(output, 0, 1), head_count, builder.shape(output, 3))
        )


def prepare_attention_operands(
    builder: Builder,
    tensors: Sequence[ir.Value],
    terms: Sequence[ir.Value | None],
    transposed_key: bool = False,
    group_count: int | None = None,
) -> AttentionOperands:
    """Skip the transposes and head repetitions that an attention kernel can do without a copy.

    Args:
        builder: Receives the new nodes.
        tensors: The query, the key and the value.
        terms: The biases and masks, which are grouped along with the heads.
        transposed_key: Whether the last two axes of the key are swapped, as in query @ key.
        group_count: The number of key and value heads, if it is known to be less than that of query heads.
    """
    query, key, value = tensors
    sources = [_strip_transposes(query, False), _strip_transposes(key, transposed_key), _strip_transposes(value, False)]
    key_heads, value_heads = (match_repeated_heads(*source) for source in sources[1:])
    if key_heads and value_heads and get_rank(query) == 4 and all(map(_can_group, (query, *terms))):
        key_head_count = get_shape(key_heads)[1]
        if (
            isinstance(key_head_count, int)
            and key_head_count == get_shape(value_heads)[1]
            and get_shape(query)[1] == get_shape(value)[1]
        ):
            key, value, group_count = key_heads, value_heads, key_head_count
    ungrouped_tensors = [x for x, _ in sources] if group_count is None else [query, key, value]
    if group_count is not None:
        sources = [(split_head_groups(builder, source, group_count), None) for source in ungrouped_tensors]
        terms = [term and split_head_groups(builder, term, group_count) for term in terms]
    perms = dict(zip(("query_perm", "key_perm", "value_perm"), (perm for _, perm in sources), strict=True))
    return AttentionOperands([x for x, _ in sources], perms, list(terms), group_count, ungrouped_tensors)
