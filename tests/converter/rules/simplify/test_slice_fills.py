"""A fill of a slice becomes a Where that gives NumPy's result, at every size."""

import numpy as np
import pytest
import torch

import onnxmask
from tests.converter.exporting import export_function
from tests.support import assert_converts, assert_equal, list_op_types, parse_model, run_model

DYNAMIC_AXES = {"x": {0: "batch", 1: "length", 2: "width"}}
STANDARD = [{"target": "standard"}]


def export_fill(index, value=0, dtype=torch.float32, **options):
    def fill(x):
        x = x.clone()
        x[index] = value
        return x

    return export_function(fill, (torch.ones(4, 9, 12, dtype=dtype),), **options)


def assert_fills(model, index, shapes, value=0, dtype=np.float32, configs=STANDARD):
    assert not [name for name in list_op_types(onnxmask.convert(model, verify=False)) if name.startswith("Scatter")]
    for shape in shapes:
        x = np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype)
        expected = x.copy()
        expected[index] = value
        assert_converts(model, {"x": x}, [expected], configs)


def sample_slice(random):
    """Return a random slice that is not empty on the traced axes, since the exporter fails on an empty one."""
    while True:
        start, stop = (None if random.random() < 0.3 else int(random.integers(-6, 7)) for _ in range(2))
        index = slice(start, stop, int(random.choice([1, 1, 2, 3])))
        if all(range(size)[index] for size in (4, 9, 12)):
            return index


@pytest.mark.parametrize("seed", range(12))
def test_random_slices_from_the_legacy_exporter(seed):
    random = np.random.default_rng(seed)
    index = tuple(sample_slice(random) for _ in range(1 + seed % 3))
    is_static = seed % 4 == 3
    model = export_fill(index, 1.5, dynamic_axes=None if is_static else DYNAMIC_AXES, opset=(11, 13, 17)[seed // 4])
    assert_fills(model, index, [(4, 9, 12)] if is_static else [(4, 9, 12), (7, 2, 5), (1, 1, 1), (2, 0, 3)], 1.5)


@pytest.mark.parametrize("dynamic_axes", [DYNAMIC_AXES, None])
@pytest.mark.parametrize("index", [np.s_[..., 2:-3], np.s_[1:, ::2, -5:]])
def test_slices_from_the_dynamo_exporter(index, dynamic_axes):
    model = export_fill(index, dynamic_axes=dynamic_axes, dynamo=True)
    assert_fills(model, index, [(4, 9, 12), (3, 2, 7)][: 2 if dynamic_axes else 1])


@pytest.mark.parametrize(("dtype", "value"), [("bool", False), ("int64", -7), ("float16", -np.inf)])
def test_dtypes_and_providers(dtype, value):
    index = np.s_[-2, 1:5, -1]
    model = export_fill(index, value, getattr(torch, dtype), dynamic_axes=DYNAMIC_AXES)
    assert_fills(model, index, [(3, 4, 2)], value, dtype, [*STANDARD, {"provider": "cuda"}])


def test_bounds_and_value_from_inputs():
    def fill(x, bounds, value):
        x = x.clone()
        x[:, bounds[0] : bounds[1] : 2] = value
        return x

    model = export_function(
        fill, (torch.ones(2, 9), torch.tensor([1, 5]), torch.tensor(3.0)), {"x": {0: "batch", 1: "length"}}
    )
    converted = onnxmask.convert(model)
    assert converted.report.verification.verified
    assert "ScatterND" not in list_op_types(converted)
    for start, stop in [(0, 3), (1, 99), (-3, 7), (-99, -1), (-8, 6), (4, 2), (7, 9)]:
        x = np.zeros((3, 7), np.float32)
        feeds = {"x": x.copy(), "a": np.array([start, stop]), "b": np.float32(5)}
        x[:, start:stop:2] = 5
        assert_equal(run_model(converted, feeds), [x])


def test_range_of_another_input_with_the_same_dim_name():
    model = parse_model("""g (float[n] x, float[n] other) => (float[n] y) <int64 zero = {0}, int64 one = {1},
        int64[1] last = {-1}, float value = {7}> { sizes = Shape(other)  size = Gather(sizes, zero)
        rows = Range(zero, size, one)  indices = Unsqueeze(rows, last)  updates = Expand(value, sizes)
        y = ScatterND(x, indices, updates) }""")
    feeds = {"x": np.zeros(4, np.float32), "other": np.zeros(2, np.float32)}
    assert_converts(model, feeds, [np.float32([7, 7, 0, 0])], STANDARD)


@pytest.mark.parametrize("rows", [[0, 1, 2, 5, 8], [-1, -3, 0], [3, 3], [8, 1]])
def test_constant_rows(rows):
    model = parse_model(f"""g (float[n] x) => (float[n] y) <int64[{len(rows)}, 1] indices = {{{str(rows)[1:-1]}}},
        float[{len(rows)}] updates = {{{str([0] * len(rows))[1:-1]}}}> {{ y = ScatterND(x, indices, updates) }}""")
    expected = np.ones(10, np.float32)
    expected[rows] = 0
    assert_converts(model, {"x": np.ones(10, np.float32)}, [expected], STANDARD)


def test_a_diagonal_is_not_a_slice():
    def fill(x):
        x, steps = x.clone(), torch.arange(x.shape[0])
        x[steps, steps] = 0
        return x

    model = export_function(fill, (torch.ones(3, 3),), {"x": {0: "size", 1: "size"}})
    assert_converts(model, {"x": np.ones((4, 4), np.float32)}, [1 - np.eye(4, dtype=np.float32)], STANDARD)
