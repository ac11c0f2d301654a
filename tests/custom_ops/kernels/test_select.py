import numpy as np
import pytest

from tests.custom_ops.support import create_kernel_runner, generate_broadcastable_shape, generate_shape
from tests.support import NUMERIC_DTYPES, assert_equal, sample_array

parametrize_dtype = pytest.mark.parametrize("dtype", NUMERIC_DTYPES, ids=str)


@parametrize_dtype
def test_where_and_masked_fill_equal_numpy_bit_for_bit(dtype):
    rng, scalar, flag = np.random.default_rng(1), np.zeros((), dtype), np.zeros((), bool)
    where = create_kernel_runner("Where", [flag, scalar, scalar])
    masked_fill = create_kernel_runner("MaskedFill", [scalar, flag, scalar])
    for _ in range(120):
        shape = generate_shape(rng)
        mask, x, y = (
            sample_array(rng, input_type, generate_broadcastable_shape(rng, shape))
            for input_type in (bool, dtype, dtype)
        )
        value = sample_array(rng, dtype, ())
        assert_equal(where(mask, x, y), [np.where(mask, x, y)], bits=True)
        assert_equal(masked_fill(x, mask, value), [np.where(mask, value, x)], bits=True)


@parametrize_dtype
def test_expand_and_fill_equal_numpy_bit_for_bit(dtype):
    rng, scalar = np.random.default_rng(2), np.zeros((), dtype)
    expand = create_kernel_runner("Expand", [scalar, np.zeros(0, np.int64)])
    fills = {index: create_kernel_runner("Fill", [np.zeros(0, index), scalar]) for index in (np.int32, np.int64)}
    for _ in range(120):
        shape = generate_shape(rng)
        x = sample_array(rng, dtype, generate_broadcastable_shape(rng, shape))
        value = sample_array(rng, dtype, ())
        target = generate_broadcastable_shape(rng, shape)
        expected = np.broadcast_to(x, np.broadcast_shapes(x.shape, target)).copy()
        assert_equal(expand(x, np.array(target, np.int64)), [expected], bits=True)
        for index, fill in fills.items():
            assert_equal(fill(np.array(shape, index), value), [np.full(shape, value)], bits=True)


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_outputs_larger_than_the_cache(dtype):
    rng = np.random.default_rng(3)
    x = sample_array(rng, dtype, (7, 10_000_019 // np.dtype(dtype).itemsize))
    mask, value, dims = rng.random(x.shape[1]) < 0.5, np.array(3, dtype), np.array(x.shape)
    assert_equal(
        create_kernel_runner("MaskedFill", [x, mask, value])(x, mask, value), [np.where(mask, value, x)], bits=True
    )
    assert_equal(create_kernel_runner("Expand", [x, dims])(x[0], dims), [np.tile(x[0], (7, 1))], bits=True)


@pytest.mark.parametrize("keys", [2, 7, 301, 2047, 2048, 2049])
@pytest.mark.parametrize("rows", [1, 3, 13, 700])
def test_padding_mask_broadcasts_over_rows(rows, keys):
    rng = np.random.default_rng(4)
    x, mask, value = sample_array(rng, "f4", (5, rows, keys)), rng.random((5, 1, keys)) < 0.5, np.array(3, "f4")
    assert_equal(
        create_kernel_runner("MaskedFill", [x, mask, value])(x, mask, value), [np.where(mask, value, x)], bits=True
    )
    assert_equal(
        create_kernel_runner("Where", [mask, x, x])(mask, x[:, :1], x[0, 0]),
        [np.where(mask, x[:, :1], x[0, 0])],
        bits=True,
    )
    assert_equal(
        create_kernel_runner("Where", [mask, x, x])(x > 0, x[:, :1], x), [np.where(x > 0, x[:, :1], x)], bits=True
    )
