"""Chooses a batch whose tokens, packed into one sequence, exceed the model's limits on the length of a sequence."""

from collections.abc import Iterator

import onnx_ir as ir

from onnxmask.analysis.value_info import get_declared_dtype, get_value_info
from onnxmask.graph.dtypes import FLOAT_TYPES, T
from onnxmask.graph.nodes import get_attribute, get_operator, get_optional_input, get_present_inputs, iter_nodes
from onnxmask.model import external_data
from onnxmask.verification.inputs.dependencies import strip_views
from onnxmask.verification.inputs.elements import ALL_FALSE, ALL_TRUE, InputSpec
from onnxmask.verification.inputs.user_inputs import get_required_inputs

_SEQUENCE_LENGTH = 16
_MIN_TOKEN_LIMIT, _MAX_TOKEN_LIMIT = 2048, 1 << 17
_MAX_MULTIPLICATIONS = 1 << 36  # estimated as tokens times weights
# The inputs that have one row for each position.
_POSITION_TABLES = {
    "RotaryEmbedding": (1, 2),
    "com.microsoft::RotaryEmbedding": (2, 3),
    "com.microsoft::EmbedLayerNormalization": (3,),
    "com.microsoft::GroupQueryAttention": (7, 8),
}


def _list_table_lengths(model: ir.Model) -> Iterator[object]:
    """Yield the dims of the constants of `model` that are indexed by position."""
    for node in iter_nodes(model.graph):
        inputs = get_present_inputs(node)
        indices = _POSITION_TABLES.get(get_operator(node), ())
        for table in filter(None, (get_optional_input(node, index) for index in indices)):
            yield from (get_value_info(table).shape or ())[-2:-1]
        if node.op_type not in ("Gather", "Slice") or len(inputs) < 2 or not get_value_info(inputs[0]).foldable:
            continue
        shape = get_value_info(inputs[0]).shape or ()
        if node.op_type == "Slice" and not all(get_value_info(bound).foldable for bound in inputs[1:]):
            yield from shape
        elif node.op_type == "Gather" and shape and not get_value_info(inputs[1]).foldable:
            index = strip_views(inputs[1])
            is_vocabulary = index.is_graph_input() and "pos" not in str(index.name).lower()
            if get_value_info(inputs[0]).dtype in FLOAT_TYPES | {T.INT8, T.UINT8} and not is_vocabulary:
                yield shape[get_attribute(node, "axis", 0) % len(shape)]


def find_length_limits(model: ir.Model) -> list[int]:
    """Return the distinct lengths of the position tables of `model`, in ascending order."""
    return sorted({length for length in _list_table_lengths(model) if isinstance(length, int) and length > 1})


def get_token_budget(model: ir.Model) -> int:
    """Return the largest length limit that a batch generated for `model` may exceed at acceptable cost."""
    weight_count = sum(tensor.size for tensor in external_data.list_tensors(model))
    return min(max(_MAX_MULTIPLICATIONS // max(weight_count, 1), _MIN_TOKEN_LIMIT), _MAX_TOKEN_LIMIT)


def _get_batch_shape(model: ir.Model) -> tuple[int | None, int | None]:
    """Return the static batch size and sequence length of the first input that has both axes."""
    shapes = (get_value_info(value).shape or () for value in get_required_inputs(model))
    batch_size, length = next((shape[:2] for shape in shapes if len(shape) > 1), (None, None))
    return batch_size if isinstance(batch_size, int) else None, length if isinstance(length, int) else None


def has_bounded_token_count(model: ir.Model) -> bool:
    """Return whether the batch of `model` has a static shape or is a single sequence."""
    batch_size, length = _get_batch_shape(model)
    return batch_size == 1 or None not in (batch_size, length)


def create_long_specs(model: ir.Model, limit: int, min_limit: int) -> list[InputSpec]:
    """Return specs for `model` with over `limit` unmasked tokens, in sequences of at most `min_limit` if dynamic."""
    inputs, (batch_size, length) = get_required_inputs(model), _get_batch_shape(model)
    limit += 1  # the last token is padding
    length = length or (limit // batch_size + 1 if batch_size else min(_SEQUENCE_LENGTH, min_limit))
    sizes = (batch_size or limit // length + 1, length)
    # A bool mask may be true at padding, as PyTorch's key_padding_mask is.
    styles = (ALL_TRUE, ALL_FALSE) if any(get_declared_dtype(value) == T.BOOL for value in inputs) else (ALL_TRUE,)
    return [InputSpec((*sizes, 4, 2), style, is_long=True) for style in styles]
