"""Sizes of a narrow integer type, and Reshapes of an empty selection."""

import itertools

import numpy as np
import pytest
import torch

import onnxmask
from tests.converter.exporting import export_function
from tests.support import assert_converts, assert_equal, create_session, parse_model, run_session

STANDARD = [{"target": "standard"}]
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize(
    "forward",
    [
        lambda x, size: torch.full((size,), 2.0) + x[0, 1],
        lambda x, size: x.new_ones(size, 3) * x[1],
        lambda x, size: x.reshape(size, -1),
        lambda x, size: x.repeat(size, size),
        lambda x, size: x[:, :size],
        lambda x, size: torch.nn.functional.pad(x, (0, size)),
    ],
)
def test_exported_int32_size(forward):
    model = export_function(forward, (torch.tensor(X), torch.tensor(2, dtype=torch.int32)))
    assert onnxmask.convert(model).report.verification.verified
    assert_converts(model, {"x": X, "a": np.int32(3)}, [forward(torch.tensor(X), 3).numpy()], STANDARD)


@pytest.mark.parametrize("dtype", ["int32", "int16", "uint8"])
@pytest.mark.parametrize(
    ("node", "size", "expected"),
    [
        ("ConstantOfShape(size)", [2, 1], np.zeros((2, 1), np.float32)),
        ("Expand(x, size)", [2, 2, 3], np.stack([X, X])),
        ("Reshape(x, size)", [3, 2], X.reshape(3, 2)),
        ("Tile(x, size)", [1, 2], np.tile(X, (1, 2))),
        ("ReduceSum(x, size)", [1], X.sum(1, keepdims=True)),
    ],
)
def test_narrow_size_is_reported_and_cast(node, size, expected, dtype):
    output_shape = ", ".join("?" * expected.ndim)
    model = parse_model(f"g (float[2, 3] x, {dtype}[{len(size)}] size) => (float[{output_shape}] y) {{ y = {node} }}")
    (finding,) = onnxmask.check(model)
    assert (finding.kind, finding.fixed) == ("fails to load", True)
    assert f"'size' is {dtype}" in finding.reason
    feeds = {"x": X, "size": np.array(size, dtype)}
    assert onnxmask.convert(model, inputs=feeds).report.verification.verified
    assert_converts(model, feeds, [expected], [*STANDARD, {"provider": "cuda"}])


def write_selection(x):
    selected = x[:, x[0] > 0]
    result = torch.zeros_like(selected)[None].repeat(2, 1, 1)
    result[1] = selected
    return result


def split_selection(x):
    selected = x[x[:, 0] > 0]
    return selected.t().reshape(2, 2, selected.shape[0])


def flatten_selection(x):
    return x[x[:, 0] > 0][:3].unsqueeze(1).unsqueeze(3).flatten(1, 2)


@pytest.mark.parametrize("dynamic_axes", [None, {"x": {0: "rows"}}])
@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("forward", [write_selection, split_selection, flatten_selection])
def test_exported_reshape_of_empty_selection(forward, opset, dynamic_axes):
    model = export_function(forward, (torch.ones(6, 4),), dynamic_axes, opset=opset)
    result = onnxmask.convert(model)
    assert result.report.verification.verified
    assert [finding.fixed for finding in result.report.findings if finding.kind == "fails to run"] == [True]
    for x in (torch.ones(6, 4), -torch.ones(6, 4), torch.arange(-2.0, 22).reshape(6, 4)):
        assert_equal(run_session(create_session(result), {"x": x.numpy()}), [forward(x).numpy()])


def build_reshape(target, opset=18):
    """Build a model that reshapes a selection of shape [batch, count, 4] to the dims named in `target`."""
    return parse_model(
        f"""g (float[b, t, 4] x, bool[t] m) => (float[{", ".join("?" * len(target))}] y)
        <int64[1] two = {{2}}, int64[1] four = {{4}}, int64[1] one = {{1}}, int64[1] copy = {{0}},
        int64[1] rest = {{-1}}> {{ s = Compress <axis = 1> (x, m)  sizes = Shape(s)  batch = Slice(sizes, copy, one)
        count = Slice(sizes, one, two)  flat = Mul(count, four)  rows = Mul(batch, count)
        shape = Concat <axis = 0> ({", ".join(target)})  y = Reshape(s, shape) }}""",
        opset,
    )


TARGETS = [
    *itertools.permutations(["batch", "count", "four"]),
    *itertools.permutations(["batch", "count", "rest"]),
    *(["copy", "four", "count"], ["two", "batch", "two", "count"], ["one", "batch", "flat"], ["flat", "batch"]),
    *(["two", "two", "rows"], ["one", "count", "rest"], ["four", "rows"], ["batch", "count", "two", "rest"]),
    *(["rest", "rows"], ["copy", "copy", "rest"], ["batch", "flat", "rest"], ["copy", "two", "rest", "count"]),
]


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("target", TARGETS, ids="-".join)
def test_reshape_keeps_every_result_and_takes_an_empty_selection(target, opset):
    model = build_reshape(target, opset)
    result = onnxmask.convert(model, verify=opset == 18)
    assert (result.report.problems, result.report.opset) == ([], (opset, opset))
    source, converted = create_session(model), create_session(result)
    for batch_size, count in itertools.product([3, 1, 0], [2, 0]):
        feeds = {"x": np.ones((batch_size, 5, 4), np.float32), "m": np.arange(5) < count}
        try:
            expected = run_session(source, feeds)
        except Exception:
            if not batch_size:
                continue
            # A dim that grows with the count is 0, and any other is as it is for a selection that is not empty.
            small, large = (run_session(source, feeds | {"m": np.arange(5) < size})[0].shape for size in (2, 4))
            expected = [np.ones(np.where(np.equal(small, large), small, 0), np.float32)]
        assert_equal(run_session(converted, feeds), expected)


def test_reshape_of_no_detections():
    model = parse_model("""g (float[1, n, 4] boxes, float[1, 1, n] scores) => (int64[3, ?] y) <int64[1] limit = {9},
        float[1] overlap = {0.5}, float[1] threshold = {0.5}, int64[1] three = {3}> {
        kept = NonMaxSuppression(boxes, scores, limit, overlap, threshold)  count = Shape <end = 1> (kept)
        shape = Concat <axis = 0> (three, count)  y = Reshape(kept, shape) }""")
    feeds = {"boxes": np.ones((1, 2, 4), np.float32), "scores": np.zeros((1, 1, 2), np.float32)}
    assert_converts(model, feeds, [np.zeros((3, 0), np.int64)], STANDARD)
    assert onnxmask.convert(model).report.verification.verified
