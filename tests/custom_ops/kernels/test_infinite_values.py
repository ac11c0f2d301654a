"""An infinite value gives infinity if its weight is tiny and NaN if it is zero, as in the exported graph."""

import numpy as np
import pytest

from tests.custom_ops.support import run_kernel
from tests.support import parse_model, run_model

SOURCE = parse_model("""g (float[n, d] query, float[d, k] key, float[k, w] value, float[n, k] bias) => (float[n, w] y) {
    scores = MatMul(query, key)  logits = Add(scores, bias)  weights = Softmax(logits)  y = MatMul(weights, value) }""")
# Here onnxruntime's own weights depend on the processor: denormal with AVX-512, and zero with AVX2 or on Arm.
DENORMAL_RANGE = 87.6, 104
PATHS = {"by rows": (2, 300), "by blocks": (30, 40), "by tiles": (30, 300)}


def assert_matches_exported_graph(query, key, value, bias):
    """Compare both kernels with the exported graph on `query`, `key`, `value` and `bias`, and return its output."""
    (expected,) = run_model(SOURCE, {"query": query, "key": key.T.copy(), "value": value, "bias": bias})
    (weights,) = run_kernel("MaskedSoftmax", query @ key.T, bias)
    with np.errstate(all="ignore"):
        outputs = [run_kernel("MaskedAttention", query, key, value, bias)[0], weights @ value]
    logits = query @ key.T + bias
    differences = logits.max(-1, keepdims=True) - logits
    is_ambiguous = ((differences > DENORMAL_RANGE[0]) & (differences < DENORMAL_RANGE[1])) @ np.isinf(value)
    for actual in outputs:
        np.testing.assert_allclose(actual[~is_ambiguous], expected[~is_ambiguous], rtol=1e-4, atol=1e-5)
        assert not np.isfinite(actual[is_ambiguous]).any()
    return expected


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("unmasked_count", [1, 20])
def test_weights_underflow_as_in_onnxruntime(path, unmasked_count):
    queries, keys = PATHS[path]
    query, key = np.zeros((queries, 8), np.float32), np.zeros((keys, 8), np.float32)
    value = np.random.default_rng(0).standard_normal((keys, 20), np.float32)
    value[-3, [1, 18]] = np.inf, -np.inf
    for logit_difference in (50, 87.5, 90, 100, 103, 105, 1e4, np.inf):
        bias = np.full((queries, keys), -logit_difference, np.float32)
        bias[:, :unmasked_count] = 0
        assert_matches_exported_graph(query, key, value, bias)


@pytest.mark.parametrize("path", PATHS)
def test_peaked_scores_with_scattered_infinities(path):
    (queries, keys), rng, infinity_count, nan_count = PATHS[path], np.random.default_rng(1), 0, 0
    for _ in range(10):
        query, key = (rng.integers(-6, 7, (count, 4)).astype(np.float32) for count in (queries, keys))
        value = rng.standard_normal((keys, 20), np.float32)
        value[rng.integers(keys, size=20), np.arange(20)] = rng.choice([np.inf, -np.inf, 1], 20)
        bias = np.where(np.arange(keys) < rng.integers(keys // 2, keys), 0, -np.inf).astype(np.float32)
        expected = assert_matches_exported_graph(query, key, value, np.tile(bias, (queries, 1)))
        infinity_count, nan_count = infinity_count + np.isinf(expected).sum(), nan_count + np.isnan(expected).sum()
    assert infinity_count > 20 and nan_count > 20


def test_large_values_do_not_overflow_against_an_infinity():
    value = np.full((300, 1), -3e38, np.float32)
    value[-1] = np.inf
    query, key, bias = (np.zeros(shape, np.float32) for shape in ((30, 8), (300, 8), (30, 300)))
    assert np.isposinf(assert_matches_exported_graph(query, key, value, bias)).all()
