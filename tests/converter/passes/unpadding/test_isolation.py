"""Unpadding by default preserves every value, even where masked tokens leak in the source."""

import dataclasses
import os

import numpy as np
import pytest

import onnxmask
from tests.converter.passes.unpadding import encoders
from tests.converter.passes.unpadding.encoders import FLOAT32_MIN, MAX_LENGTH, Transformer
from tests.converter.passes.unpadding.support import make_edge_case_masks
from tests.converter.passes.unpadding.test_families import count_matmul_rows
from tests.support import CONFIGS, create_converted_sessions, create_session, list_op_types, run_session

CASE_COUNT = int(os.environ.get("ONNXMASK_RANDOM_GRAPHS", "40"))
RIGHT_PADDED = (np.arange(MAX_LENGTH) < np.array([[12], [9], [14], [3]])).astype(np.int64)


def assert_session_matches_stock(model, feeds_list):
    stock, converted = create_session(model), onnxmask.InferenceSession(model)
    for feeds in feeds_list:
        (expected,), (actual,) = run_session(stock, feeds), converted.run(None, feeds)
        if "standard_attention" in converted.report.applied:
            # The specification gives a fully masked row zeros. Stock multiplies zero weights by NaN values.
            is_exempt = np.isnan(expected).reshape(len(expected), -1).any(1) & ~feeds["mask"].all(1)
            expected, actual = expected[~is_exempt], actual[~is_exempt]
        # A float32 score that is added to -1e4 keeps three decimals.
        scale = np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max(-1, keepdims=True, initial=1)
        np.testing.assert_allclose(actual / scale, expected / scale, atol=3e-3, strict=True)


def get_decline_reason(model):
    report = onnxmask.convert(model, "fast", verify=False).report
    return next((declined.reason for declined in report.declined if declined.rule == "unpad"), None)


def make_unusual_mask(rng, batch_size, length, mask_type):
    mask = rng.permutation(make_edge_case_masks(length, rng))[:batch_size].astype(float)
    values = {"float": [np.nan, np.inf, 0.5, 0.05, 2, -1], "int64": [2, 3, -1], "bool": [1]}[mask_type]
    mask[0] = np.where(rng.random(length) < 0.2, rng.choice(values), mask[0])
    return mask


@pytest.mark.parametrize("seed", range(CASE_COUNT))
def test_session_matches_stock_on_random_transformers(seed):
    rng = np.random.default_rng(seed)
    choices = {
        "embedding": list(encoders.EMBEDDINGS),
        "normalization": ["layer", "rms", "none", *encoders.NORMALIZATIONS],
        "masking": ["added", *encoders.MASKINGS],
        "pattern": list(encoders.PATTERNS),
        "rotation": ["none", *encoders.ROTATIONS],
        "pooling": ["first token", "masked sum", *encoders.POOLINGS],
        "mask_type": ["int64", "float", "bool"],
        "mask_value": [-1e4, -1e4, -1e9, FLOAT32_MIN, -np.inf],
        "layer_count": [1, 2],
        "opset": [23, 24, 25],
        "padding_row": [None, None, None, 0.0, np.nan, np.inf, 1e5],
    }
    transformer = Transformer(**{name: values[rng.integers(len(values))] for name, values in choices.items()})
    if (transformer.masking, transformer.opset, transformer.mask_value) == ("operator", 25, -np.inf):
        # Stock reduces a mask row of NaN and -inf with ReduceMax, whose result then depends on their order.
        transformer = dataclasses.replace(transformer, opset=24)
    feeds_list = [
        transformer.make_feeds(make_unusual_mask(rng, *shape, transformer.mask_type), padding, seed)
        for shape in [(6, MAX_LENGTH), (3, 5), (1, 7), (2, 1)]
        for padding in (0.0, rng.choice([np.nan, np.inf, -9999, 50]))
    ]
    assert_session_matches_stock(transformer.build(seed), feeds_list)


GUARDED_LEAKS = {
    "integer features": (Transformer("integer features", "none"), -9999),
    "float features": (Transformer("float features", "none"), -9999),
    "NaN in a second input": (Transformer("ids and features"), np.nan),
    "infinity in an input of rank 2": (Transformer("ids and gains", mask_value=FLOAT32_MIN), np.inf),
    "NaN in the table": (Transformer(padding_row=np.nan), 0),
    "infinity in the table": (Transformer(padding_row=np.inf, masking="boolean operator"), 0),
    "large row in the table": (Transformer(normalization="none", padding_row=-1e5), 0),
    "NaN in the position embeddings": (Transformer("ids and positions", padding_row=np.nan), 0),
}


@pytest.mark.parametrize("name", GUARDED_LEAKS)
def test_guard_keeps_a_leak_and_still_skips_ordinary_padding(name, tmp_path):
    transformer, padding = GUARDED_LEAKS[name]
    model, feeds = transformer.build(), transformer.make_feeds(RIGHT_PADDED, padding)
    clean_feeds = transformer.make_feeds(RIGHT_PADDED[:, :-1])
    if "ids" in clean_feeds:
        clean_feeds["ids"] = clean_feeds["ids"].clip(1)
    stock = create_session(model)
    assert not np.allclose(run_session(stock, feeds)[0], run_session(stock, clean_feeds)[0], atol=0.1)
    assert_session_matches_stock(model, [feeds, clean_feeds])
    result = onnxmask.convert(model, "fast", verify=False)
    assert max(count_matmul_rows(result, clean_feeds, tmp_path)) == RIGHT_PADDED.sum()


@pytest.mark.parametrize("masking", ["added", "selected", "operator"])
def test_scores_that_can_outweigh_the_mask_value_are_declined(masking):
    transformer = Transformer(masking=masking, weight_scale=100)
    assert "could outweigh the mask value" in get_decline_reason(transformer.build())
    assert_session_matches_stock(transformer.build(), [transformer.make_feeds(RIGHT_PADDED)])
    assert get_decline_reason(Transformer(masking=masking, weight_scale=100, mask_value=-1e9).build()) is None


def test_mask_between_the_scores_and_the_mask_value_keeps_its_key():
    """A mask of 0.99998 adds -20,000, which the scores outweigh."""
    transformer = Transformer(mask_type="float", weight_scale=100, mask_value=-1e9)
    assert get_decline_reason(transformer.build()) is None
    assert_session_matches_stock(transformer.build(), [transformer.make_feeds(np.where(RIGHT_PADDED, 1, 0.99998))])


@pytest.mark.parametrize("normalization", ["l2", "layer without epsilon"])
def test_layer_that_turns_zero_padding_into_nan_is_declined(normalization):
    transformer = Transformer(normalization=normalization, padding_row=0.0, mask_value=FLOAT32_MIN)
    model, feeds = transformer.build(), transformer.make_feeds(RIGHT_PADDED)
    assert np.isnan(run_session(create_session(model), feeds)[0]).all()
    assert "could be NaN or infinite" in get_decline_reason(model)
    assert_session_matches_stock(model, [feeds])


@pytest.mark.parametrize("normalization", ["layer", "rms"])
def test_proved_model_has_no_guard(normalization):
    """Intervals alone cannot prove these weights safe."""
    model = Transformer(normalization=normalization, layer_count=2, weight_scale=1.5).build()
    unrequested, requested = (onnxmask.convert(model, "fast", verify=False, unpad=unpad) for unpad in (False, True))
    assert "unpad" in unrequested.report.applied
    assert list_op_types(unrequested) == list_op_types(requested)


@pytest.mark.parametrize("masking", ["added", "operator"])
@pytest.mark.parametrize(("mask_value", "replacement"), [(-np.inf, 1), (-1e4, np.nan), (FLOAT32_MIN, np.inf)])
def test_nan_in_the_mask_does_not_zero_real_tokens(masking, mask_value, replacement):
    """The first case is (1 - mask) * -inf, which is NaN at every real token."""
    transformer = Transformer(masking=masking, pooling="none", mask_type="float", mask_value=mask_value)
    mask = RIGHT_PADDED.astype(float)
    mask[1, 2] = replacement
    model, feeds = transformer.build(), transformer.make_feeds(mask)
    (expected,) = run_session(create_session(model), feeds)
    assert np.isnan(expected[1]).all()
    for config in CONFIGS:
        for runner in create_converted_sessions(model, unpad=True, **config):
            np.testing.assert_allclose(run_session(runner, feeds)[0], np.where(mask[..., None], expected, 0), atol=1e-5)


@pytest.mark.parametrize("rotation", ["rank 3", "rank 4"])
def test_packed_batch_may_be_longer_than_the_rotary_cache(rotation):
    transformer = Transformer(rotation=rotation, layer_count=2, mask_value=FLOAT32_MIN)
    model, feeds = transformer.build(), transformer.make_feeds(RIGHT_PADDED)
    assert RIGHT_PADDED.sum() > MAX_LENGTH
    assert get_decline_reason(model) is None
    assert_session_matches_stock(model, [feeds])
    for runner in create_converted_sessions(model, unpad=True):
        np.testing.assert_allclose(
            run_session(runner, feeds)[0], run_session(create_session(model), feeds)[0], atol=1e-5
        )
