import itertools

import numpy as np
import pytest

from tests.custom_ops.support import generate_broadcastable_shape, run_kernel

LOWEST = np.finfo(np.float32).min
FILLS = [-np.inf, LOWEST, -1e4, -3.0]


def compute_softmax(x, bias=None, mask=None, offset=None, scale=1, fill=-np.inf, mask_keeps=0, nan_to_zero=0):
    """Compute MaskedSoftmax of `x`, `bias`, `mask` and `offset` in NumPy.

    `scale`, `fill`, `mask_keeps` and `nan_to_zero` are its attributes. The logits are float32, as in the exported
    graph, so a large fill absorbs the score that is added to it.
    """
    with np.errstate(all="ignore"):
        logits = x * np.float32(scale) + (0 if bias is None else bias)
        logits = logits if mask is None else np.where(mask != mask_keeps, np.float32(fill), logits)
        logits = (logits + (0 if offset is None else offset)).astype(np.float64)
        weights = np.exp(logits - logits.max(-1, keepdims=True, initial=-np.inf))
        weights /= weights.sum(-1, keepdims=True)
    return np.nan_to_num(weights) if nan_to_zero else weights


def assert_attention_matches(query, key, value, *mask_inputs, tolerance=2e-5, **attributes):
    """Compare the kernel with NumPy on `query`, `key`, `value`, `mask_inputs` and `attributes`, within `tolerance`."""
    with np.errstate(all="ignore"):
        expected = compute_softmax(query @ key.swapaxes(-1, -2), *mask_inputs, **attributes) @ value
    (actual,) = run_kernel("MaskedAttention", query, key, value, *mask_inputs, **attributes)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def generate_normal(rng, *shapes):
    """Draw from `rng` a standard normal float32 array for each of `shapes`."""
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def build_mask_patterns(size):
    """Return common attention masks for `size` tokens, by name."""
    row, column = np.arange(size)[:, None], np.arange(size)
    return {
        "causal": column <= row,
        "right padding": column < size // 3,
        "left padding, causal": (column <= row) & (column >= size // 2),
        "window": abs(column - row) < 20,
        "packed": column // 70 == row // 70,
        "nothing": column < 0,
        "everything": column >= 0,
    }


def iterate_mask_encodings(keep, fill):
    """Yield the inputs and attributes for each way to mask with `fill` where `keep` is false."""
    bias = np.where(keep, 0, fill).astype(np.float32)
    yield (None, keep), {"fill": fill, "mask_keeps": 1}
    yield (None, ~keep), {"fill": fill, "nan_to_zero": 1}
    yield (bias,), {}
    yield (None, None, bias), {"nan_to_zero": 1}


def test_masked_softmax_equals_numpy():
    rng = np.random.default_rng(10)
    for _ in range(300):
        shape = tuple(rng.choice([1, 2, 3, 16, 37, 130], rng.integers(1, 4)))
        x, bias, offset = generate_normal(
            rng,
            (*generate_broadcastable_shape(rng, shape[:-1]), rng.choice([1, shape[-1]])),
            generate_broadcastable_shape(rng, shape),
            shape,
        )
        x.flat[0] = rng.choice([0, 0, np.nan, np.inf, -np.inf, 1e30])
        mask_inputs = [
            term if rng.random() < 0.6 else None
            for term in (bias, rng.random(generate_broadcastable_shape(rng, shape)) < 0.5, offset)
        ]
        flags = {name: int(rng.integers(2)) for name in ("mask_keeps", "nan_to_zero")}
        attributes = {"scale": float(rng.choice([1, 0.3, -20])), "fill": float(rng.choice(FILLS)), **flags}
        (actual,) = run_kernel("MaskedSoftmax", x, *mask_inputs, **attributes)
        np.testing.assert_allclose(actual, compute_softmax(x, *mask_inputs, **attributes), rtol=2e-5, atol=1e-30)


@pytest.mark.parametrize("pattern", build_mask_patterns(1))
@pytest.mark.parametrize("fill", FILLS)
def test_every_mask_pattern_in_every_encoding(pattern, fill):
    query, key, value = generate_normal(np.random.default_rng(11), *[(2, 2, 203, 20)] * 3)
    for mask_inputs, attributes in iterate_mask_encodings(build_mask_patterns(203)[pattern], float(fill)):
        # Added to -1e4, a float32 score keeps only three decimals.
        assert_attention_matches(
            query, key, value, *mask_inputs, tolerance=2e-3 if fill == -1e4 else 2e-5, scale=0.2, **attributes
        )


@pytest.mark.parametrize("pattern", build_mask_patterns(1))
def test_position_bias_separate_from_or_merged_with_mask(pattern):
    query, key, value, bias = generate_normal(np.random.default_rng(15), *[(2, 3, 203, 20)] * 3, (3, 203, 203))
    bias[1, 5, 70] = 300  # at an index that sampling the first element of each tile misses
    keep = build_mask_patterns(203)[pattern]
    additive_mask = np.where(keep, 0, LOWEST).astype(np.float32)
    for mask_inputs in [(bias, keep), (bias, None, additive_mask), (bias + additive_mask,)]:
        assert_attention_matches(query, key, value, *mask_inputs, scale=0.2, fill=float(LOWEST), mask_keeps=1)


@pytest.mark.parametrize(("input_index", "special_value"), list(itertools.product(range(3), [np.nan, np.inf, -np.inf])))
def test_masked_nan_and_infinity_propagate(input_index, special_value):
    inputs = generate_normal(np.random.default_rng(12), *[(200, 8)] * 3)
    inputs[input_index][190, 3] = special_value
    for fill, pattern in itertools.product([-np.inf, float(LOWEST)], ["causal", "right padding"]):
        for mask_inputs, attributes in iterate_mask_encodings(build_mask_patterns(200)[pattern], fill):
            assert_attention_matches(*inputs, *mask_inputs, **attributes)


def test_scores_that_reach_a_finite_fill_are_not_skipped():
    query = np.ones((30, 1), np.float32)
    key = np.zeros((200, 1), np.float32)
    value = np.arange(200, dtype=np.float32)[:, None]
    keep = np.arange(200) < 64
    key[150] = 10_004  # masked, and still the largest logit
    assert_attention_matches(query, key, value, np.where(keep, 0, -1e4).astype(np.float32))
    key[:64] = -10_002  # unmasked, and below the fill
    assert_attention_matches(query, key, value, None, keep, fill=-1e4, mask_keeps=1)


def test_random_sizes_and_broadcasts():
    rng = np.random.default_rng(13)
    for _ in range(200):
        batch = tuple(rng.integers(1, 4, rng.integers(3)))
        query_count, key_count, depth, width = rng.choice(
            [0, 1, 3, 5, 16, 25, 64, 70, 130], 4, p=[0.02, *[0.98 / 8] * 8]
        )
        query, key, value = (
            generate_normal(rng, (*generate_broadcastable_shape(rng, batch), *matrix_shape))[0]
            for matrix_shape in [(query_count, depth), (key_count, depth), (key_count, width)]
        )
        bias, offset = generate_normal(
            rng, *(generate_broadcastable_shape(rng, (*batch, query_count, key_count)) for _ in range(2))
        )
        mask = np.asarray(
            rng.random(generate_broadcastable_shape(rng, (*batch, query_count, key_count))) < rng.choice([0, 0.5, 1])
        )
        mask_inputs = [term if rng.random() < 0.5 else None for term in (bias, mask, offset)]
        assert_attention_matches(query, key, value, *mask_inputs, scale=0.1, fill=float(rng.choice([-np.inf, -2])))


@pytest.mark.parametrize("queries", [1, 9, 40])
def test_perm_attributes_transpose_inputs(queries):
    rng = np.random.default_rng(14)
    inputs = generate_normal(rng, (2, 3, queries, 33), (2, 3, 70, 33), (2, 3, 70, 18))
    expected = compute_softmax(inputs[0] @ inputs[1].swapaxes(-1, -2), scale=0.2) @ inputs[2]
    for _ in range(30):
        perms = {f"{name}_perm": rng.permutation(4).tolist() for name in ("query", "key", "value")}
        stored = [
            np.ascontiguousarray(x.transpose(np.argsort(perm))) for x, perm in zip(inputs, perms.values(), strict=True)
        ]
        np.testing.assert_allclose(run_kernel("MaskedAttention", *stored, scale=0.2, **perms)[0], expected, atol=1e-5)
