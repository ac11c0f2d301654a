import itertools

import numpy as np
import pytest

from tests.custom_ops.support import create_kernel_runner, run_kernel
from tests.support import NUMERIC_DTYPES, assert_equal, compute_unique, sample_array

SIZE = 300_007


@pytest.mark.parametrize("ordered", [0, 1])
@pytest.mark.parametrize("dtype", NUMERIC_DTYPES, ids=str)
def test_flat_unique_equals_numpy_bit_for_bit(dtype, ordered):
    rng, scalar = np.random.default_rng(6), np.zeros((), dtype)
    unique, values = (create_kernel_runner("Unique", [scalar], count, sorted=ordered) for count in (4, 1))
    for size, distinct in itertools.product([0, 1, 2, 9, 40, 1000, 2048, 9000, 70_001, SIZE], [1, 300, 20_000, 10**6]):
        x = sample_array(rng, dtype, size, min(distinct, 4 * size))
        expected = compute_unique(x, ordered)
        assert_equal(unique(x), expected, bits=True)
        assert_equal(values(x), expected[:1], bits=True)


DISTRIBUTIONS = {
    "ascending": lambda rng: np.arange(SIZE),
    "descending": lambda rng: np.arange(SIZE)[::-1] * 7919,
    "all equal": lambda rng: np.full(SIZE, -5),
    "multiples of a power of two": lambda rng: rng.integers(-3000, 3000, SIZE) << 45,
    "small ids": lambda rng: rng.integers(0, 40_000, SIZE),
    "skewed": lambda rng: rng.zipf(1.1, SIZE),
    "one outlier": lambda rng: np.append(rng.permutation(SIZE), 2**62),
    "powers of two": lambda rng: (1 << rng.integers(0, 63, SIZE)) + rng.integers(0, 2000, SIZE),
    "few values, then many": lambda rng: np.append(np.zeros(SIZE, int), rng.integers(0, 2**60, SIZE)),
    "many values, then few": lambda rng: np.append(rng.integers(0, 2**60, SIZE // 20), np.zeros(SIZE, int)),
}


@pytest.mark.parametrize("generate", DISTRIBUTIONS.values(), ids=DISTRIBUTIONS)
@pytest.mark.parametrize("threads", [1, 4])
def test_edge_case_distributions(generate, threads):
    x = generate(np.random.default_rng(7))
    for is_sorted in (0, 1):
        assert_equal(
            run_kernel("Unique", x, outputs=4, threads=threads, sorted=is_sorted), compute_unique(x, is_sorted)
        )


@pytest.mark.parametrize("ordered", [0, 1])
@pytest.mark.parametrize("distinct", [50, SIZE])
def test_any_subset_of_the_outputs(ordered, distinct):
    x = sample_array(np.random.default_rng(8), np.float32, SIZE, distinct)
    expected = compute_unique(x, ordered)
    for flags in list(itertools.product([0, 1], repeat=4))[1:]:
        assert_equal(
            run_kernel("Unique", x, outputs=flags, sorted=ordered), list(itertools.compress(expected, flags)), bits=True
        )


@pytest.mark.parametrize("dtype", NUMERIC_DTYPES, ids=str)
def test_unique_slices_equal_numpy_bit_for_bit(dtype):
    rng = np.random.default_rng(9)
    shapes = [(7,), (0, 3), (3, 0), (1, 1), (50, 1), (60, 3), (5, 40, 2), (40_000, 2), (30, 1500)]
    for axis, is_sorted in itertools.product([0, 1, -1], [0, 1]):
        unique = create_kernel_runner("Unique", [np.zeros((), dtype)], 4, sorted=is_sorted, axis=axis)
        for shape in (dims for dims in shapes if axis < len(dims)):
            x = sample_array(rng, dtype, shape, 3)
            x = np.take(x, rng.integers(0, max(shape[axis], 1), shape[axis]), axis)
            for data in (x, np.where(x != x, np.zeros_like(x), x)):
                assert_equal(unique(data), compute_unique(data, is_sorted, axis), bits=True)
