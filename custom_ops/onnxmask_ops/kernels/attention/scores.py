"""Computes softmax(where(masked, fill, scores * scale + bias) + offset), one row at a time."""

from typing import Any, NamedTuple

import numpy as np

from onnxmask_ops.kernels.broadcast import BroadcastPlan, broadcast_dims, build_plan, compute_offset
from onnxmask_ops.kernels.memory import prefetch_ahead
from onnxmask_ops.kernels.sizes import round_up
from onnxmask_ops.native import simd
from onnxmask_ops.native.calls import Call, get_attribute
from onnxmask_ops.native.jit import Array, always_inline, inline, jit
from onnxmask_ops.native.simd import LANES
from onnxmask_ops.native.tensors import Tensor, read_input
from onnxmask_ops.operators import MASKED_SOFTMAX

_SCALE, _FILL, _MASK_KEEPS, _NAN_TO_ZERO = map(
    MASKED_SOFTMAX.get_attribute_index, ("scale", "fill", "mask_keeps", "nan_to_zero")
)
_ROUNDING_BIAS = 1.5 * 2**23 + 127  # adding it rounds to an integer, and leaves a biased exponent in the low bits
_LN2_HIGH = 0.693359375  # few enough bits that its multiples are exact
_LN2_LOW = float(np.log(2)) - _LN2_HIGH
_LOG2_E = float(np.log2(np.e))
_EXPONENT_SHIFT = 32  # scales the series down and the power of two up, so both are normal for any nonzero result
_SERIES_SCALE = 2.0**-_EXPONENT_SHIFT
EXP_UNDERFLOW = np.float32(104)  # exp(-104) is zero in float32


class BroadcastMatrices(NamedTuple):
    """An operand as a broadcast batch of matrices. It has no data if it is absent."""

    data: Array
    batch_plan: BroadcastPlan  # in units of matrices
    size: int
    row_stride: int
    column_stride: int


class MaskParams(NamedTuple):
    """The operands and attributes that turn scores into logits."""

    bias: BroadcastMatrices
    mask: BroadcastMatrices
    offset: BroadcastMatrices
    scale: np.float32
    fill: np.float32
    mask_keeps: bool
    nan_to_zero: bool


class MaskInputs(NamedTuple):
    """The optional bias, mask and offset inputs."""

    bias: Tensor
    mask: Tensor
    offset: Tensor


@inline
def read_mask_inputs(call: Call, first_index: int) -> MaskInputs:
    """Read the bias, the mask and the offset of `call`, which start at input `first_index`."""
    return MaskInputs(
        read_input(call, first_index, np.float32),
        read_input(call, first_index + 1, np.uint8),
        read_input(call, first_index + 2, np.float32),
    )


@jit
def broadcast_mask_inputs(call: Call, dims: Array, rank: int, mask_inputs: MaskInputs) -> int:
    """Broadcast the first `rank` entries of `dims` with the shapes of `mask_inputs`, and return the new rank.

    Abort `call` if the shapes are incompatible.
    """
    for shape in (mask_inputs.bias.shape, mask_inputs.mask.shape, mask_inputs.offset.shape):
        rank = broadcast_dims(call, dims, rank, shape)
    return rank


@jit
def _build_matrices(data: Array, shape: Array, batch_plan: BroadcastPlan) -> BroadcastMatrices:
    rows, columns = shape[-2] if len(shape) > 1 else 1, shape[-1] if len(shape) else 1
    return BroadcastMatrices(data, batch_plan, rows * columns, columns * (rows != 1), int(columns != 1))


@inline
def view_as_matrices(tensor: Tensor, shape: Array) -> BroadcastMatrices:
    """View `tensor` as a batch of matrices, broadcast to `shape`."""
    return _build_matrices(tensor.data, tensor.shape, build_plan(tensor.shape[:-2], shape[:-2]))


@jit
def _read_mask_attributes(
    call: Call, bias: BroadcastMatrices, mask: BroadcastMatrices, offset: BroadcastMatrices
) -> MaskParams:
    scale, fill = get_attribute(call, _SCALE, np.float64)[0], get_attribute(call, _FILL, np.float64)[0]
    mask_keeps = get_attribute(call, _MASK_KEEPS, np.int64)[0]
    nan_to_zero = get_attribute(call, _NAN_TO_ZERO, np.int64)[0]
    return MaskParams(bias, mask, offset, np.float32(scale), np.float32(fill), mask_keeps != 0, nan_to_zero != 0)


@inline
def build_mask_params(call: Call, mask_inputs: MaskInputs, shape: Array) -> MaskParams:
    """Combine `mask_inputs` with the attributes of the node of `call`, for scores of `shape`."""
    return _read_mask_attributes(
        call,
        view_as_matrices(mask_inputs.bias, shape),
        view_as_matrices(mask_inputs.mask, shape),
        view_as_matrices(mask_inputs.offset, shape),
    )


@jit
def compute_mask_offsets(params: MaskParams, batch: int) -> tuple[int, int, int]:
    """Return the start of matrix `batch` in the bias, the mask and the offset of `params`."""
    bias, mask, offset = params.bias, params.mask, params.offset
    return (
        compute_offset(bias.batch_plan, batch) * bias.size,
        compute_offset(mask.batch_plan, batch) * mask.size,
        compute_offset(offset.batch_plan, batch) * offset.size,
    )


@always_inline
def load_row(data: Array, start: int, stride: int, column: int, count: int) -> Any:
    """Load a vector at `column` of the row at `start` in `data`, reading at most `count` elements.

    With a `stride` of 0, one element is broadcast.
    """
    vector = simd.zeros(data, LANES)
    if stride == 0:
        return simd.splat(data[np.uint64(start)], vector)
    if count >= LANES:
        return simd.load(data, start + column, vector)
    return simd.load_partial(data, start + column, count, vector)


@always_inline
def store_row(data: Array, start: int, count: int, vector: Any) -> None:
    """Store at most `count` lanes of `vector` to `data` at `start`."""
    if count >= LANES:
        simd.store(data, start, vector)
    else:
        simd.store_partial(data, start, count, vector)


@always_inline
def compute_logits(
    out: Array, scores: Array, stride: int, params: MaskParams, mask_offsets: Any, row: int, column: int
) -> Any:
    """Write the logits of `scores` to `out`, and return their lanewise maximum.

    `scores` has element stride `stride`, and starts at `row` and `column` of the matrix that `mask_offsets` locates in
    `params`.
    """
    bias, mask, offset = params.bias, params.mask, params.offset
    bias_start = mask_offsets[0] + row * bias.row_stride + column * bias.column_stride
    mask_start = mask_offsets[1] + row * mask.row_stride + column * mask.column_stride
    offset_start = mask_offsets[2] + row * offset.row_stride + column * offset.column_stride
    running_max = simd.splat(-np.inf, simd.zeros(out, LANES))
    for i in range(0, len(out), LANES):
        count = len(out) - i
        logit = load_row(scores, 0, stride, i, count) * params.scale
        if len(bias.data):
            logit = logit + load_row(bias.data, bias_start, bias.column_stride, i, count)
        if len(mask.data):
            flags = load_row(mask.data, mask_start, mask.column_stride, i, count) != 0
            logit = simd.select(flags != params.mask_keeps, params.fill, logit)
        if len(offset.data):
            logit = logit + load_row(offset.data, offset_start, offset.column_stride, i, count)
        store_row(out, i, count, logit)
        running_max = simd.maximum(
            logit if count >= LANES else simd.select(simd.mask_first(count, running_max), logit, running_max),
            running_max,
        )
    return running_max


@always_inline
def exp(x: Any, flush: bool) -> Any:
    """Compute e to the power `x`, for `x` <= 0 or NaN, within an ulp or two.

    With `flush`, denormal results become zero. Later products are then faster, but zero times an infinity is NaN.
    """
    bias, scale, cutoff = (
        (_ROUNDING_BIAS, 1.0, -87.3)
        if flush
        else (_ROUNDING_BIAS + _EXPONENT_SHIFT, _SERIES_SCALE, -float(EXP_UNDERFLOW))
    )
    rounded = simd.fma(x, _LOG2_E, bias)
    power = rounded - bias
    remainder = simd.fma(power, -_LN2_LOW, simd.fma(power, -_LN2_HIGH, x))
    series = simd.fma(remainder, scale / 720, scale / 120)
    for coefficient in (1 / 24, 1 / 6, 0.5, 1.0, 1.0):
        series = simd.fma(series, remainder, scale * coefficient)
    return simd.select(x < cutoff, 0.0, series * simd.shift_left(rounded, 23))


@always_inline
def exponentiate_row(row: Array, row_max: np.float32, prefetch_source: Array, flush: bool) -> np.float32:
    """Replace `row` by exp(`row` - `row_max`), and return its sum.

    `flush` is passed to `exp`. The loop is compute-bound, so it prefetches the memory after `row` and
    `prefetch_source`, unless the latter is empty.
    """
    total, vector_end = simd.zeros(row, LANES), len(row) - len(row) % LANES
    for i in range(0, vector_end, LANES):
        if len(prefetch_source):
            prefetch_ahead(prefetch_source, i)
            prefetch_ahead(row, i)
        weight = exp(simd.load(row, i, total) - row_max, flush)
        simd.store(row, i, weight)
        total = total + weight
    tail_count = len(row) - vector_end
    if tail_count:
        weight = exp(simd.load_partial(row, vector_end, tail_count, total) - row_max, flush)
        simd.store_partial(row, vector_end, tail_count, weight)
        total = total + simd.select(simd.mask_first(tail_count, total), weight, 0.0)
    return simd.reduce_add(total)  # type: ignore[no-any-return]


@always_inline
def _normalize_row(row: Array, total: np.float32, nan_to_zero: bool) -> None:
    factor, is_zeroed = np.float32(1) / total, nan_to_zero and np.isnan(total)
    for i in range(0, len(row), LANES):
        weights = load_row(row, 0, 1, i, len(row) - i)
        store_row(row, i, len(row) - i, simd.zeros(row, LANES) if is_zeroed else weights * factor)


@always_inline
def compute_softmax_row(
    out: Array, scores: Array, stride: int, params: MaskParams, mask_offsets: Any, row: int
) -> None:
    """Write the masked softmax of `scores`, with element stride `stride`, to `out`, which may be the same array.

    The scores are row `row` of the matrix that `mask_offsets` locates in `params`.
    """
    total = exponentiate_row(
        out, simd.reduce_max(compute_logits(out, scores, stride, params, mask_offsets, row, 0)), scores, False
    )
    _normalize_row(out, total, params.nan_to_zero)


@jit
def compute_softmax_block(
    block: Array, row_stats: Array, key_count: int, params: MaskParams, mask_offsets: Any, first_row: int
) -> None:
    """Apply the masked softmax in place to `block`, whose rows hold `key_count` scores padded to full vectors.

    The block starts at `first_row` of the matrix that `mask_offsets` locates in `params`. `row_stats` is scratch space
    of one float per row. Each step runs on all rows before the next, since a load stalls after a partial store to the
    same address.
    """
    width, zero = round_up(key_count, LANES), simd.zeros(block, LANES)
    valid_lanes = simd.mask_first(key_count - width + LANES, zero)
    for row in range(len(row_stats)):
        scores = block[row * width : row * width + key_count]
        row_stats[row] = simd.reduce_max(compute_logits(scores, scores, 1, params, mask_offsets, first_row + row, 0))
    for offset in range(width - LANES, len(row_stats) * width, width):
        simd.store(block, offset, simd.select(valid_lanes, simd.load(block, offset, zero), -np.inf))
    for row in range(len(row_stats)):
        row_stats[row] = exponentiate_row(block[row * width : (row + 1) * width], row_stats[row], block[:0], False)
    for row in range(len(row_stats)):
        _normalize_row(block[row * width : (row + 1) * width], row_stats[row], params.nan_to_zero)
