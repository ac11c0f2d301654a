"""Unpadding is advised and applied only where it skips tokens."""

import numpy as np
import onnx
import pytest

import onnxmask
from tests.converter.passes.unpadding.support import assert_matches_source
from tests.converter.passes.unpadding.test_families import count_matmul_rows
from tests.converter.passes.unpadding.test_search import build_layer, get_decline_reasons, make_batches
from tests.support import CONFIGS

_PAIRS = "rows = Unsqueeze(mask, third)  same = Equal(rows, keys) "
_POSITIONS = """dims = Shape(mask)  step = Squeeze(second)  length = Gather(dims, step)
    range = Range(zero, length, step)  column = Unsqueeze(range, second) """
_SELECT = " masked = Where(keep, scores, low)"
UNMASKED_DIAGONALS = {
    "select": _PAIRS + "masked = Where(same, scores, low)",
    "additive": _PAIRS
    + "f = Cast <to = 1> (same)  hide = Sub(one, f)  bias = Mul(hide, low)  masked = Add(scores, bias)",
    "negated": _PAIRS + "other = Not(same)  masked = Where(other, low, scores)",
    "causal": _PAIRS + _POSITIONS + "causal = LessOrEqual(range, column)  keep = And(same, causal)" + _SELECT,
    "triangle": _PAIRS + "keep = Trilu <upper = 0> (same)" + _SELECT,
    "difference": "rows = Transpose <perm = [0, 2, 1]> (keys)  gap = Sub(rows, keys)  keep = Equal(gap, zero)"
    + _SELECT,
    "cumulative ids": """axis = Squeeze(second)  segments = CumSum(mask, axis)  rows = Unsqueeze(segments, third)
        columns = Unsqueeze(segments, second)  keep = Equal(rows, columns)"""
    + _SELECT,
    "padding or identity": _POSITIONS
    + "eye = Equal(range, column)  real = Cast <to = 9> (keys)  keep = Or(real, eye)"
    + _SELECT,
}
MASKED_DIAGONALS = {
    "segment 0 is padding": _PAIRS + "real = Cast <to = 9> (keys)  keep = And(same, real)" + _SELECT,
    "strictly causal": _PAIRS + _POSITIONS + "causal = Less(range, column)  keep = And(same, causal)" + _SELECT,
    "two inputs": "rows = Unsqueeze(ids, third)  keep = Equal(rows, keys)" + _SELECT,
}
_SORT = """counts = ReduceSum <keepdims = 0> (mask, second)  size = Shape(counts)
    sorted_counts, order = TopK(counts, size)  lengths = Cast <to = 6> (sorted_counts) """
_BATCH_FIRST = "sorted = Gather(h, order)  steps = Transpose <perm = [1, 0, 2]> (sorted) "
_TIME_FIRST = "swapped = Transpose <perm = [1, 0, 2]> (h)  steps = Gather <axis = 1> (swapped, order) "
_GATE_COUNTS = {"LSTM": 4, "GRU": 3, "RNN": 1}


def is_advised(model):
    return any("--unpad" in str(finding) for finding in onnxmask.check(model))


def build_recurrent_model(op_type, reorder=_BATCH_FIRST, lengths="lengths"):
    ending = f"""{_SORT} {reorder} shape = Shape(steps)  batch_size = Gather(shape, second)
        width = Constant <value_ints = [8]> ()  state_shape = Concat <axis = 0> (third, batch_size, width)
        state = Expand(one, state_shape)
        states, last = {op_type} <hidden_size = 8, direction = "bidirectional"> (steps, W, R, "", {lengths}, state)
        total = ReduceSum <keepdims = 0> (states, start)  both = Add(total, last)
        y = ReduceSum <keepdims = 0> (both, start)"""
    model, rng = build_layer(ending), np.random.default_rng(0)
    for name in "WR":
        weights = rng.normal(0, 0.3, (2, 8 * _GATE_COUNTS[op_type], 8)).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model


@pytest.mark.parametrize("masking", UNMASKED_DIAGONALS)
def test_mask_without_padding_is_declined(masking):
    model = build_layer(masking=UNMASKED_DIAGONALS[masking])
    assert not is_advised(model)
    assert "lets every token attend to itself" in get_decline_reasons(model, unpad=True)


@pytest.mark.parametrize("masking", MASKED_DIAGONALS)
def test_segment_mask_that_may_have_padding_is_advised(masking):
    assert is_advised(build_layer(masking=MASKED_DIAGONALS[masking]))


@pytest.mark.parametrize(
    "reorder",
    [
        "sorted = Gather(h, order)",
        "pairs = Unsqueeze(order, second)  sorted = GatherND(h, pairs)",
        "swapped = Transpose <perm = [1, 0, 2]> (h)  steps = Gather <axis = 1> (swapped, order) "
        "sorted = Transpose <perm = [1, 0, 2]> (steps)",
    ],
)
def test_sorted_batch_whose_padding_is_read_is_declined(reorder):
    model = build_layer(f"{_SORT} {reorder}  y = ReduceMax <keepdims = 0> (sorted, second)")
    assert not is_advised(model)
    assert "gathers whole sequences" in get_decline_reasons(model, unpad=True)


def test_recurrent_layer_without_lengths_is_declined():
    assert "gathers whole sequences" in get_decline_reasons(build_recurrent_model("GRU", lengths='""'), unpad=True)


@pytest.mark.parametrize(("op_type", "reorder"), [("LSTM", _BATCH_FIRST), ("GRU", _TIME_FIRST), ("RNN", _BATCH_FIRST)])
def test_layers_before_packed_recurrent_layer_skip_padding(op_type, reorder, tmp_path):
    model = build_recurrent_model(op_type, reorder)
    result = onnxmask.convert(model, unpad=True)
    assert (is_advised(model), result.report.verification.verified) == (True, True)
    feeds = {"ids": np.full((3, 20), 5), "mask": (np.arange(20) < np.array([[4], [20], [6]])).astype(np.int64)}
    assert set(count_matmul_rows(result, feeds, tmp_path)) == {30}
    for config in CONFIGS:
        assert_matches_source(model, [feeds, make_batches()[0]], False, 1e-4, unpad=True, **config)
