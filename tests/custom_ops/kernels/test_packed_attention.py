"""The kernel and the decomposition of PackedAttention, against attention on the padded batch."""

import numpy as np
import pytest
from onnx import helper

from tests.custom_ops.support import run_kernel
from tests.support import create_converted_sessions, make_model, run_session


def generate_case(seed):
    """Return random inputs and the expected output for `seed`."""
    rng = np.random.default_rng(seed)
    batch_size, sequence_length = rng.integers(1, 5), rng.choice([1, 3, 20, 70, 200])
    key_heads, group, depth, width = rng.choice([1, 2, 3]), rng.choice([1, 2]), *rng.choice([1, 8, 20, 32], 2)
    heads = key_heads * group
    key_mask = rng.random((batch_size, sequence_length)) < rng.choice([0, 0.5, 0.9, 1], (batch_size, 1))
    query_mask = key_mask if rng.random() < 0.5 else rng.random((batch_size, sequence_length)) < 0.3
    query, key, value = (
        rng.standard_normal((batch_size, sequence_length, *shape), np.float32)
        for shape in ((heads, depth), (key_heads, depth), (key_heads, width))
    )

    def generate_mask_input():
        shape = [size if rng.random() < 0.6 else 1 for size in (batch_size, heads, sequence_length, sequence_length)]
        return rng.standard_normal(shape, np.float32) if rng.random() < 0.6 else None

    bias, mask, offset = generate_mask_input(), generate_mask_input(), generate_mask_input()
    mask = None if mask is None else mask > 0
    logits = np.einsum("bqhd,bkhd->bhqk", query, np.repeat(key, group, 2)) * 0.3 + (0 if bias is None else bias)
    logits = (logits if mask is None else np.where(mask, -30, logits)) + (0 if offset is None else offset)
    weights = np.exp(logits.astype(float)) * key_mask[:, None, None]
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    expected = np.einsum("bhqk,bkhw->bqhw", weights, np.repeat(value, group, 2))[query_mask].astype(np.float32)
    bounds = [np.concatenate([[0], token_mask.sum(1).cumsum()]) for token_mask in (query_mask, key_mask)]
    columns = [np.nonzero(token_mask)[1] for token_mask in (query_mask, key_mask)]
    return [query[query_mask], key[key_mask], value[key_mask], *bounds, *columns, bias, mask, offset], expected


@pytest.mark.parametrize("seed", range(60))
def test_kernel_and_decomposition_match_padded_attention(seed):
    inputs, expected = generate_case(seed)
    np.testing.assert_allclose(
        run_kernel("PackedAttention", *inputs, scale=0.3, fill=-30.0)[0], expected, atol=2e-5, strict=True
    )
    names = ["" if x is None else f"i{index}" for index, x in enumerate(inputs)]
    feeds = {name: x for name, x in zip(names, inputs, strict=True) if name}
    node = helper.make_node("onnxmask_PackedAttention", names, ["y"], domain="ai.onnx.contrib", scale=0.3, fill=-30.0)
    (session,) = create_converted_sessions(make_model([node], feeds, {"y": expected}, dynamic=False))
    np.testing.assert_allclose(run_session(session, feeds)[0], expected, atol=2e-5, strict=True)


@pytest.mark.parametrize("swapped", [5, 6])
def test_permuted_columns_index_the_bias(swapped):
    rng = np.random.default_rng(0)
    x, bias = rng.standard_normal((4, 1, 8), np.float32), rng.standard_normal((1, 1, 4, 4), np.float32)
    inputs = [x, x, x, np.array([0, 4]), np.array([0, 4]), np.arange(4), np.arange(4), bias]
    inputs[swapped] = np.array([0, 2, 1, 3])
    weights = np.exp(x[:, 0] @ x[:, 0].T + bias[0, 0][np.ix_(inputs[5], inputs[6])])
    expected = weights / weights.sum(-1, keepdims=True) @ x[:, 0]
    np.testing.assert_allclose(run_kernel("PackedAttention", *inputs)[0][:, 0], expected, atol=2e-5)


X, BOUNDS, COLUMNS = np.ones((3, 2, 4), np.float32), np.array([0, 2, 3]), np.array([0, 1, 0])


@pytest.mark.parametrize(
    ("index", "bad", "message"),
    [
        (0, X[0], r"\[tokens, heads, size\]"),
        (0, X[:, :, :3], "queries have size 3"),
        (0, np.ones((3, 3, 4), np.float32), "cannot share"),
        (2, X[:2], "3 keys of 2 heads, but 2 values"),
        (3, np.array([0, 2, 4]), "must run from 0"),
        (3, np.array([0, 9, 3]), "must not decrease"),
        (3, np.array([0, 3]), "2 bounds, but the keys have 3"),
        (5, COLUMNS[:2], "a column for each"),
        (6, COLUMNS - 1, "cannot be -1"),
        (7, np.ones((2, 2), np.float32), "rank 4"),
        (7, np.ones((3, 1, 1, 1), np.float32), "does not fit"),
        (6, COLUMNS + 1, "lies outside"),
    ],
)
def test_bad_shapes_are_errors(index, bad, message):
    inputs = [X, X, X, BOUNDS, BOUNDS, COLUMNS, COLUMNS, np.ones((1, 1, 2, 2), np.float32)]
    inputs[index] = bad
    with pytest.raises(Exception, match=message):
        run_kernel("PackedAttention", *inputs)
