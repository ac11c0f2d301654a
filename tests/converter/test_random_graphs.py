"""Tests conversion on random graphs. Set ONNXMASK_RANDOM_GRAPHS to a larger count for a long run."""

import os

import pytest

import onnxmask
from tests.converter import against_stock
from tests.converter.random_graphs import generate_random_case
from tests.support import CONFIGS, assert_equal, create_converted_sessions, run_session, to_proto

GRAPH_COUNT = int(os.environ.get("ONNXMASK_RANDOM_GRAPHS", "300"))
SEEDS_PER_TEST = 30


@pytest.mark.parametrize("first_seed", range(0, 2 * GRAPH_COUNT, SEEDS_PER_TEST))
def test_traced_graphs_equal_stock_onnxruntime(first_seed):
    compared_counts = []
    for seed in range(first_seed, first_seed + SEEDS_PER_TEST):
        try:
            compared_counts.append(against_stock.compare_with_stock(seed))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert sum(compared_counts) > 2 * SEEDS_PER_TEST


REGRESSION_SEEDS = {
    "a body's result before a Squeeze that is declared a scalar": 18094,
    "aliased dims on a mask's second axis": 19283,
    "one declared name for an input's dim and for a selection's": 35391,
    "a view of dequantized int8 that loses a consumer": 39319,
}


@pytest.mark.parametrize("seed", REGRESSION_SEEDS.values(), ids=REGRESSION_SEEDS)
def test_regression_seeds_equal_stock_onnxruntime(seed):
    assert against_stock.compare_with_stock(seed)


@pytest.mark.parametrize("seed", range(GRAPH_COUNT))
def test_conversion_matches_numpy_and_is_idempotent_for_every_config(seed):
    model, runs = generate_random_case(seed)
    for config in CONFIGS:
        for session in create_converted_sessions(model, **config):
            for feeds, expected in runs:
                assert_equal(run_session(session, feeds), expected)
        converted = to_proto(onnxmask.convert(model, verify=False, **config))
        assert to_proto(onnxmask.convert(converted, verify=False, **config)) == converted
