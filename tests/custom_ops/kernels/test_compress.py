import numpy as np
import pytest

from tests.custom_ops.support import create_kernel_runner, generate_shape, run_kernel
from tests.support import NUMERIC_DTYPES, assert_equal, sample_array

DENSITIES = [0, 0.001, 0.02, 0.1, 0.5, 0.999, 1]


@pytest.mark.parametrize("dtype", NUMERIC_DTYPES, ids=str)
def test_nonzero_and_masked_select_equal_numpy(dtype):
    rng, scalar = np.random.default_rng(4), np.zeros((), dtype)
    nonzero = create_kernel_runner("NonZero", [scalar])
    select = create_kernel_runner("MaskedSelect", [scalar, np.zeros((), bool)])
    for _ in range(120):
        shape, density = generate_shape(rng), rng.choice(DENSITIES)
        x = sample_array(rng, dtype, shape)
        sparse = np.where(rng.random(shape) < density, x, scalar)
        assert_equal(nonzero(sparse), [np.array(np.nonzero(np.atleast_1d(sparse) != 0))])
        if shape:
            mask = rng.random(shape[: rng.integers(1, len(shape) + 1)]) < density
            assert_equal(select(x, mask), [x[mask]], bits=True)


@pytest.mark.parametrize("density", DENSITIES)
def test_nonzero_over_many_blocks(density):
    mask = np.random.default_rng(5).random((3, 1001, 7, 101)) < density
    assert_equal(run_kernel("NonZero", mask), [np.array(np.nonzero(mask))])
    assert_equal(run_kernel("NonZero", mask.ravel()), [np.array(np.nonzero(mask.ravel()))])


def test_mask_with_different_shape_selects_by_coordinates():
    x = np.arange(24.0).reshape(3, 4, 2)
    assert_equal(run_kernel("MaskedSelect", x, np.eye(2, 6, 1, bool)), [x[[0, 1], [1, 2]]])
