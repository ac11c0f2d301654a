"""Repairs of masks used as indices, of -1 in Expand, and of misaligned row masks."""

import io
import itertools

import numpy as np
import onnx
import pytest
import torch

import onnxmask
from tests.support import (
    CONFIGS,
    assert_converts,
    assert_equal,
    create_converted_sessions,
    create_session,
    parse_model,
    run_session,
)

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(4, 6, 2)).astype(np.float32)


def make_masks(shape):
    return [RANDOM.random(shape) < density for density in (0, 0.5, 1)]


def assert_repairs(source, runs):
    assert any(str(finding.kind).startswith("fails") and finding.fixed for finding in onnxmask.check(source))
    assert onnxmask.convert(source, inputs=runs[-1][0]).report.verification.verified
    for feeds, expected in runs:
        assert_converts(source, feeds, [expected])


@pytest.mark.parametrize(
    ("node", "dims", "axis"),
    [("Gather", "a", 0), ("Gather <axis = -2>", "b", 1), ("Gather <axis = 1>", "b, 2", 1), ("GatherND", "a, b", 0)],
)
def test_gather_by_mask_is_repaired(node, dims, axis):
    rank = dims.count(",") + 1
    traced_shape = ", ".join("3" * (4 - rank))  # the sizes recorded during tracing
    source = parse_model(f"g (float[a, b, 2] x, bool[{dims}] m) => (float[{traced_shape}] y) {{ y = {node} (x, m) }}")
    runs = [({"x": X, "m": m}, X[*[slice(None)] * axis, m]) for m in make_masks(X.shape[axis : axis + rank])]
    assert_repairs(source, runs)


def assign_masked(mask, values):
    result = X.copy()
    result[mask] = values
    return result


@pytest.mark.parametrize("indices", ["i = Identity(m)", "i = Unsqueeze(m, last)"])
@pytest.mark.parametrize(
    ("values", "get_expected"),
    [
        ("v = Identity(seven)", lambda m: assign_masked(m, 7)),
        ("s = Shape(x)  e = Expand(seven, s)  v = Reshape(e, s)", lambda m: assign_masked(m, 7)),
        ("v = Identity(pair)", lambda m: assign_masked(m, [1, 2])),
        ("r = GatherND(x, m)  v = Neg(r)", lambda m: assign_masked(m, -X[m])),
        ("v = Neg(x)", lambda m: assign_masked(m, -X[m])),
    ],
    ids=["a scalar", "a broadcast scalar", "a row", "one row per index", "a full tensor"],
)
def test_scatter_by_mask_is_repaired(indices, values, get_expected):
    source = parse_model(f"""g (float[a, b, 2] x, bool[a, b] m) => (float[a, b, 2] y)
        <float seven = {{7}}, float[2] pair = {{1, 2}}, int64[1] last = {{-1}}>
        {{ {indices}  {values}  y = ScatterND(x, i, v) }}""")
    assert_repairs(source, [({"x": X, "m": m}, get_expected(m)) for m in make_masks((4, 6))])


def test_scatter_by_mask_accumulates():
    source = parse_model("""g (float[a, b, 2] x, bool[a] m) => (float[a, b, 2] y) <float seven = {7}>
        { y = ScatterND <reduction = "add"> (x, m, seven) }""")
    assert_repairs(source, [({"x": X, "m": m}, assign_masked(m, X[m] + 7)) for m in make_masks(4)])


@pytest.mark.parametrize(
    "shape",
    ["d = Constant <value_ints = [3, -1, 6, -1]> ()", "s = Shape <end = 1> (k)  d = Concat <axis = 0> (s, rest)"],
)
def test_minus_one_keeps_a_size(shape):
    source = parse_model(f"""g (float[a, 1, 2] x, bool[n] k) => (float[?, ?, ?, ?] y) <int64[3] rest = {{-1, 6, -1}}>
        {{ {shape}  y = Expand(x, d) }}""")
    assert_repairs(source, [({"x": X[:, :1], "k": np.ones(3, bool)}, np.broadcast_to(X[:, :1], (3, 4, 6, 2)))])


def test_minus_one_for_a_new_axis_is_reported_and_not_repaired():
    source = parse_model("g (float[3] x) => (float[?, 3] y) <int64[2] d = {-1, 3}> { y = Expand(x, d) }")
    assert "no size to keep" in onnxmask.convert(source, verify=False).report.problems[0].why_not


def build_where_model(x, mask, producer="pytorch"):
    text = f"g (float[{x}] x, bool[{mask}] m) => (float[?, ?, ?] y) <float seven = {{7}}> {{ y = Where(m, seven, x) }}"
    return parse_model(text, producer=producer)


@pytest.mark.parametrize(("x", "mask"), [("4, 6, 2", "4"), ("4, 6, 2", "4, 6"), ("a, b, 2", "a, b"), ("?, 6, 2", "4")])
def test_a_row_mask_is_aligned(x, mask):
    runs = [({"x": X, "m": m}, assign_masked(m, 7)) for m in make_masks(X.shape[: mask.count(",") + 1])]
    assert_repairs(build_where_model(x, mask), runs)


@pytest.mark.parametrize(("x", "mask"), [("a, 3, 4", "a"), ("a, b, c", "a"), ("a, b, 4", "a, b"), ("a, b, c", "a, b")])
@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_dim_names_change_no_run_that_succeeds(x, mask, config):
    """Check that runs which succeed keep their values, and that runs which fail on a row mask fill the rows."""
    source, rank = build_where_model(x, mask), mask.count(",") + 1
    stock, (converted, *_) = create_session(source), create_converted_sessions(source, **config)
    sizes = [[int(dim)] if dim.isdigit() else [0, 1, 2, 4] for dim in x.split(", ")]
    outcomes = set()
    for shape in itertools.product(*sizes):
        for mask_shape in (shape[:rank], shape[-rank:], (1,) * rank):
            feeds = {"x": RANDOM.normal(size=shape).astype(np.float32), "m": RANDOM.random(mask_shape) < 0.5}
            try:
                (expected,) = run_session(stock, feeds)
                outcomes.add("kept")
            except Exception:
                if not feeds["x"].size:
                    continue
                expected = feeds["x"].copy()
                expected[feeds["m"]] = 7
                outcomes.add("repaired")
            assert_equal(run_session(converted, feeds), [expected])
    assert outcomes == {"kept", "repaired"}


def test_the_report_says_that_a_mask_which_broadcasts_selects_columns():
    report = onnxmask.convert(build_where_model("a, 3, 4", "a")).report
    assert report.verification.verified
    assert "only at sizes where the source fails" in str(report.notes)


def test_verification_refuses_a_transposed_column_mask():
    transposed = parse_model("""g (float[a, 3, 4] x, bool[a] m) => (float[?, ?, ?] y)
        <float seven = {7}, int64[2] axes = {1, 2}> { rows = Unsqueeze(m, axes)  y = Where(rows, seven, x) }""")
    feeds = {"x": np.zeros((4, 3, 4), np.float32), "m": np.array([True, False, False, True])}
    with pytest.raises(onnxmask.MismatchError):
        onnxmask.verify(build_where_model("a, 3, 4", "a"), transposed, inputs=feeds)


@pytest.mark.parametrize(
    "arguments", [("2, 6, 2", "2"), ("a, b, b", "a, b"), ("a, b, ?", "a"), ("a, b, 1", "a"), ("4, 6, 2", "4", "other")]
)
def test_a_possible_column_mask_is_not_rewritten(arguments):
    assert not onnxmask.convert(build_where_model(*arguments), verify=False).report.applied


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("value", [7.0, np.arange(12.0).reshape(6, 2)], ids=["a scalar", "a row"])
def test_row_writes_from_the_legacy_exporter_are_repaired(value):
    class Write(torch.nn.Module):
        def forward(self, x, m):
            return x.index_put((m,), torch.tensor(value, dtype=torch.float32))

    arguments, file = (torch.tensor(X), torch.tensor([True, False, True, False])), io.BytesIO()
    axes = {"x": {0: "rows"}, "m": {0: "rows"}}
    torch.onnx.export(Write(), arguments, file, input_names=["x", "m"], dynamic_axes=axes, dynamo=False)
    assert_repairs(
        onnx.load_from_string(file.getvalue()), [({"x": X, "m": m}, assign_masked(m, value)) for m in make_masks(4)]
    )
