"""Attention and CachedAttention, as kernels and as decompositions, against NumPy."""

import numpy as np
import pytest
from onnx import helper

from tests.custom_ops.support import run_kernel
from tests.support import create_converted_sessions, make_model, run_session


def compute_attention(query, key, value, bias):
    """Compute attention on `query`, `key` and `value` in NumPy, with a scale of 0.4 and the additive `bias`."""
    with np.errstate(invalid="ignore"):
        logits = query.astype(float) @ key.swapaxes(-1, -2) * 0.4 + bias
        weights = np.exp(logits - logits.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ value).astype(np.float32)


def assert_kernel_and_decomposition_match(name, inputs, expected, **attributes):
    """Assert that both implementations of operator `name` return `expected` for `inputs` and `attributes`."""
    np.testing.assert_allclose(run_kernel(name, *inputs, scale=0.4, **attributes)[0], expected, atol=2e-5, strict=True)
    names = ["" if x is None else f"i{index}" for index, x in enumerate(inputs)]
    feeds = {input_name: x for input_name, x in zip(names, inputs, strict=True) if input_name}
    node = helper.make_node(f"onnxmask_{name}", names, ["y"], domain="ai.onnx.contrib", scale=0.4, **attributes)
    (session,) = create_converted_sessions(make_model([node], feeds, {"y": expected}))
    np.testing.assert_allclose(run_session(session, feeds)[0], expected, atol=2e-5, strict=True)


def generate_inputs(rng, query_count, *lengths):
    """Draw from `rng` a query of `query_count` rows, and a key and a value for each of `lengths`."""
    depth, width, key_heads = rng.choice([1, 8, 20, 64]), rng.choice([1, 8, 20, 64]), rng.choice([1, 3])
    pairs = [(2, key_heads, length, size) for length in lengths for size in (depth, width)]
    return [rng.standard_normal(shape, np.float32) for shape in [(2, 3, query_count, depth), *pairs]]


@pytest.mark.parametrize("seed", range(40))
def test_attention(seed):
    rng = np.random.default_rng(seed)
    (queries, keys), causal, kind = rng.choice([1, 3, 30, 130], 2), int(rng.integers(2)), seed % 3
    query, key, value = generate_inputs(rng, queries, keys)
    shape = [size if rng.random() < 0.7 else 1 for size in (2, 3, queries, keys)][rng.integers(4) :]
    mask = rng.random(shape) < rng.choice([0.05, 0.8])
    bias = np.where(mask, rng.standard_normal(shape, np.float32), -np.inf)
    total_bias = np.atleast_2d([0.0, bias, np.where(mask, 0, -np.inf)][kind])
    total_bias = np.where(np.tri(queries, keys, dtype=bool), total_bias, -np.inf) if causal else total_bias
    query[0, 0, 0, 0] = np.nan
    expected = np.where(
        np.isneginf(total_bias).all(-1, keepdims=True), 0, compute_attention(query, key, value, total_bias)
    )
    inputs = [query.swapaxes(1, 2).copy(), key, value, *[[], [bias], [None, mask]][kind]]
    assert_kernel_and_decomposition_match("Attention", inputs, expected, causal=causal, query_perm=[0, 2, 1, 3])


@pytest.mark.parametrize("seed", range(40))
def test_cached_attention(seed):
    rng = np.random.default_rng(seed)
    queries, new, past = rng.choice([1, 2, 30]), rng.choice([1, 2, 30]), rng.choice([0, 1, 5, 200])
    query, key, value, past_key, past_value = generate_inputs(rng, queries, new, past)
    bias = rng.standard_normal((2, 1, queries, past + new), np.float32)
    expected = compute_attention(
        query, np.concatenate([past_key, key], 2), np.concatenate([past_value, value], 2), bias
    )
    assert_kernel_and_decomposition_match("CachedAttention", [query, key, value, past_key, past_value, bias], expected)


def test_bad_inputs_are_errors():
    x = np.ones((2, 3, 4), np.float32)
    with pytest.raises(Exception, match="a bias or a mask, not both"):
        run_kernel("Attention", x, x, x, x[..., :3], x[..., :3] > 0)
    for bad in (x[:1], x[:, :2], x[..., :3], x[0]):
        with pytest.raises(Exception, match="the cache must hold 3 tokens"):
            run_kernel("CachedAttention", x, x, x, x, bad)
