import itertools

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxmask
from onnxmask import ops
from tests.support import (
    ALL_DTYPES,
    CONFIGS,
    assert_equal,
    compute_unique,
    create_converted_sessions,
    create_session,
    list_op_types,
    run_model,
    run_session,
    sample_array,
    to_proto,
)

T = ir.DataType
every_type = pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
every_config = pytest.mark.parametrize("config", CONFIGS, ids=str)


def make_input(name, dtype, rank):
    return ir.val(
        name,
        T.STRING if dtype == np.dtype(object) else T.from_numpy(np.dtype(dtype)),
        [f"{name}{i}" for i in range(rank)],
    )


def name_outputs(values):
    return {f"out{index}": value for index, value in enumerate(values)}


def is_nonzero(x):
    return x != ("" if x.dtype == object else 0)


@every_config
@every_type
def test_masked_fill_where_fill_and_nonzero_equal_numpy(dtype, config):
    x, y, value, mask = (
        make_input("x", dtype, 2),
        make_input("y", dtype, 1),
        make_input("value", dtype, 0),
        make_input("mask", bool, 2),
    )
    results = [ops.masked_fill(x, mask, value), ops.where(mask, x, y), ops.full_like(x, value), ops.nonzero(x)]
    sessions, random = (
        create_converted_sessions(ops.model([x, y, value, mask], name_outputs(results)), **config),
        np.random.default_rng(0),
    )
    for rows, columns in [(0, 3), (3, 0), (1, 1), (5, 7)]:
        shapes = {"x": (rows, columns), "y": columns, "value": ()}
        feeds = {name: sample_array(random, dtype, shape) for name, shape in shapes.items()} | {
            "mask": sample_array(random, bool, (rows, 1))
        }
        expected = [
            np.where(feeds["mask"], feeds["value"], feeds["x"]),
            np.where(feeds["mask"], feeds["x"], feeds["y"]),
            np.full((rows, columns), feeds["value"]),
        ]
        for session in sessions:
            assert_equal(run_session(session, feeds), [*expected, np.array(np.nonzero(is_nonzero(feeds["x"])))])


SHAPES = [(0, 2, 3), (4, 0, 2), (1, 1, 1), (9, 2, 1), (3, 7, 5)]


@every_config
@every_type
def test_unique_equals_numpy(dtype, config):
    x, random = make_input("x", dtype, 3), np.random.default_rng(1)
    for ordered, axis in itertools.product([True, False], [None, 0, -2]):
        sessions = create_converted_sessions(
            ops.model([x], name_outputs(ops.unique(x, ordered, True, True, True, axis))), **config
        )
        for shape in SHAPES * 2:
            data = sample_array(random, dtype, shape, 2)
            data = np.take(data, random.integers(0, max(shape[axis or 0], 1), shape[axis or 0]), axis or 0)
            for session in sessions:
                assert_equal(run_session(session, {"x": data}), compute_unique(data, ordered, axis))


def pad_to_size(array, size, axis=0):
    kept = np.take(array, np.arange(min(size, array.shape[axis])), axis)
    zeros = np.zeros(
        [size - kept.shape[axis] if a == axis % array.ndim else d for a, d in enumerate(array.shape)], array.dtype
    )
    return np.concatenate([kept, zeros], axis)


@pytest.mark.parametrize("dtype", ALL_DTYPES[:-1], ids=str)
@pytest.mark.parametrize("axis", [None, 1])
def test_a_size_pads_and_gives_the_true_count(dtype, axis):
    x, random = make_input("x", dtype, 3), np.random.default_rng(2)
    for ordered in (True, False):
        model = ops.model(
            [x], name_outputs([*ops.unique(x, ordered, True, True, True, axis, size=4), *ops.nonzero(x, size=4)])
        )
        assert not {"NonZero", "Compress", "Unique"} & {name.removeprefix("onnxmask_") for name in list_op_types(model)}
        onnx.checker.check_model(to_proto(model), full_check=True)
        session = create_session(model)
        for shape in SHAPES:
            data = sample_array(random, dtype, shape, 2)
            (values, index, inverse, counts), indices = (
                compute_unique(data, ordered, axis),
                np.array(np.nonzero(data != 0)),
            )
            expected = [
                pad_to_size(values, 4, axis or 0),
                pad_to_size(index, 4),
                inverse,
                pad_to_size(counts, 4),
                len(index),
            ]
            assert_equal(run_session(session, {"x": data}), [*expected, pad_to_size(indices, 4, 1), indices.shape[1]])


def test_padded_results_have_static_shapes():
    x = ir.val("x", T.FLOAT, ["n", 3])
    results = [*ops.nonzero(x, size=5), *ops.unique(x, return_index=True, return_counts=True, axis=0, size=5)]
    assert [list(value.shape) for value in results] == [[2, 5], [], [5, 3], [5], [5], []]


def test_masked_fill_lowers_to_one_where_and_a_constant_fill_to_constant_of_shape():
    x, mask, dims, value = (
        make_input("x", "f4", 2),
        make_input("mask", bool, 2),
        ir.val("dims", T.INT64, [2]),
        make_input("value", "f4", 0),
    )
    for inputs, result, expected in [
        ([x, mask], ops.masked_fill(x, mask, -np.inf), ["Where"]),
        ([dims], ops.fill(dims, 1.5), ["ConstantOfShape"]),
        ([dims, value], ops.fill(dims, value), ["Expand"]),
        ([], ops.fill([1000, 1000], 7), ["ConstantOfShape"]),
    ]:
        converted = onnxmask.convert(ops.model(inputs, {"y": result}))
        assert list_op_types(converted) == expected
        assert to_proto(converted).ByteSize() < 1000


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("i1", 128), ("u1", -1), ("i4", np.inf), ("i8", 1e19), ("f2", -1e9), ("f4", 1e300), ("f4", "a")],
)
def test_a_constant_that_the_type_cannot_hold_is_rejected(dtype, value):
    with pytest.raises(ValueError, match="cannot"):
        ops.masked_fill(make_input("x", dtype, 1), make_input("mask", bool, 1), value)


def test_a_float_constant_is_truncated_into_an_integer_tensor():
    x, mask = make_input("x", "i4", 1), make_input("mask", bool, 1)
    model = ops.model([x, mask], {"y": ops.masked_fill(x, mask, 2.7)})
    assert run_model(model, {"x": np.array([5, 6], np.int32), "mask": [True, False]})[0].tolist() == [2, 6]


def test_bounds_are_checked_when_the_dims_are_known():
    with pytest.raises(ValueError, match="dim 1 is 6, above its upper bound of 5"):
        ops.fill([2, 6], 0.0, upper_bounds=[2, 5])


def test_a_condition_must_be_a_tensor():
    with pytest.raises(TypeError, match="condition must be a tensor"):
        ops.where(np.array([True]), make_input("x", "f4", 1), 0)


def test_ops_mix_with_other_nodes_and_values_are_reusable_across_models():
    x, rows = make_input("x", "f4", 1), make_input("rows", "i4", 0)
    limit = ir.val("limit", const_value=ir.tensor(np.float32(1)))
    clipped = ops.masked_fill(x, ir.node("Greater", [x, limit]).outputs[0], 0)
    feeds = {"x": np.array([1, 2], np.float32), "rows": np.array(2, np.int32)}
    first = ops.model([x, rows], {"a": clipped, "again": clipped, "same": x, "b": ops.fill([rows, 1], "text")})
    assert [output.tolist() for output in run_model(first, feeds)] == [[1, 0], [1, 0], [1, 2], [["text"], ["text"]]]
    assert run_model(ops.model([x], {"y": ops.nonzero(clipped)}), {"x": feeds["x"]})[0].tolist() == [[0]]


def test_a_missing_input_is_named():
    x = make_input("x", "f4", 1)
    with pytest.raises(ValueError, match="'mask', which is not among the inputs"):
        ops.model([x], {"y": ops.masked_fill(x, make_input("mask", bool, 1), 0)})


def test_ops_exports_only_the_documented_names():
    assert ops.__all__ == ["fill", "full_like", "masked_fill", "model", "nonzero", "unique", "where"]
