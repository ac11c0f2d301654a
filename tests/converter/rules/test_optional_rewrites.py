"""An optional rewrite never makes a conversion fail, and the standard target stays small and portable."""

import cProfile
import pstats

import numpy as np
import onnx_ir as ir
import onnxslim
import pytest

import onnxmask
from onnxmask.analysis.matching import get_axes
from onnxmask.analysis.value_info import get_dtype
from onnxmask.graph.op_types import REDUCTION_OPS
from onnxmask.rewriter.builder import Builder
from onnxmask.rewriter.registry import PASSES, RULES, Pass, Phase, Region, Rule
from onnxmask_ops.operators import MASKED_SELECT
from tests.converter.rules.model_text import MASK_INDICES, MASKED_READ, X_AND_MASK
from tests.support import CONFIGS, assert_converts, list_op_types, parse_model, run_model, to_proto

FEEDS = {"x": np.arange(6, dtype=np.float32).reshape(2, 3), "m": np.eye(2, 3, dtype=bool)}
CONSTANTS = "<float step = {0.25}, int8 origin = {0}, float low = {-1e9}>"
WEIGHTS = "t = Transpose(x)  s = MatMul(x, t)  c = Greater(s, step)  w = Where(c, s, low)  p = Softmax(w) "
QUANTIZE = "q = QuantizeLinear(x, step, origin)  d = DequantizeLinear(q, step, origin) "


@pytest.mark.parametrize(
    "body",
    [
        "w = Where(m, low, d)  y = Softmax(w)",
        WEIGHTS + "y = MatMul(p, d)",
    ],
)
def test_a_quantized_model_is_not_rewritten_back_and_forth(body):
    model = parse_model(f"g ({X_AND_MASK}) => (float[?, ?] y) {CONSTANTS} {{ {QUANTIZE} {body} }}")
    assert "lower" not in onnxmask.convert(model, "fast", verify=False).report.applied
    np.testing.assert_allclose(
        onnxmask.InferenceSession(model).run(None, FEEDS)[0], run_model(model, FEEDS)[0], atol=1e-6
    )


@pytest.mark.parametrize("opset", [7, 9, 10, 11, 12])
@pytest.mark.parametrize("config", CONFIGS[:2], ids=str)
def test_a_valid_model_keeps_its_opset(opset, config):
    model = parse_model(
        """g (float[a, b] x, float[a, b] bias) => (float[?, ?] y) { w = Add(x, bias)  y = Softmax(w) }"""
        if opset < 9
        else """g (float[a] x, bool[b] m) => (float[1] y) { s = Compress(x, m)  y = ReduceMean(s) }""",
        opset,
    )
    assert onnxmask.convert(model, **config).report.opset == (opset, opset)


@pytest.mark.parametrize(
    ("rewrite", "reason"),
    [
        (lambda node, builder: builder.Trilu(*node.inputs), "opset 9 lacks"),
        (
            lambda node, builder: builder.canonical(MASKED_SELECT, node.inputs[0], builder.IsNaN(node.inputs[0])),
            "opset 9 lacks",
        ),
        (lambda node, builder: builder.Sin(builder.cast(node.inputs[0], ir.DataType.UINT64)), "no kernel"),
    ],
)
def test_an_optional_rule_that_would_break_the_model_is_declined(rewrite, reason, monkeypatch):
    monkeypatch.setitem(RULES, "eager", Rule("eager", "", Phase.SIMPLIFY, ("Neg",), rewrite))
    result = onnxmask.convert(parse_model("g (float[n, k] x) => (float[?, ?] y) { y = Neg(x) }", 9), verify=False)
    assert (list_op_types(result), result.report.opset) == (["Neg"], (9, 9))
    assert [reason in declined.reason for declined in result.report.declined] == [True]


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda builder, x: builder.CumSum(x, 0), "that opset 9 lacks"),
        (lambda builder, x: x.shape[7], "internal error"),
    ],
)
def test_a_failing_unrequested_pass_does_not_fail_the_conversion(step, reason, monkeypatch):
    def find_regions(graph, config):
        builder = Builder(config)
        yield Region(graph[0], builder, {graph.outputs[0]: step(builder, builder.Abs(graph.inputs[0]))})

    monkeypatch.setitem(PASSES, "eager", Pass("eager", "", lambda config: False, find_regions))
    result = onnxmask.convert(parse_model("g (float[n, k] x) => (float[?, ?] y) { y = Neg(x) }", 9))
    assert (list_op_types(result), result.report.opset) == (["Neg"], (9, 9))
    assert [reason in declined.reason for declined in result.report.declined] == [True]


def test_raising_the_opset_keeps_the_type_of_a_clip():
    text = (
        "g (double[n, k] x) => (double[?, ?] y) { c = Clip <min = 1.0, max = 3.0> (x)  y = ours.Unique <axis = 0> (c) }"
    )
    assert_converts(parse_model(text, 9), {"x": np.array([[0.0], [1], [9]])}, [np.array([[1.0], [3]])])


def test_raising_the_opset_keeps_a_softmax_of_no_elements():
    body = "y = Softmax <axis = 0> (x)  u = ours.Unique <axis = 0> (x)"
    model = parse_model(f"g (float[n, k] x) => (float[?, ?] y, float[?, ?] u) {{ {body} }}", 9)
    empty = np.zeros((0, 3), np.float32)
    assert_converts(model, {"x": empty}, [empty, empty])


def test_nodes_with_different_output_counts_are_not_merged():
    body = "a, b = Split(x)  c, d, e = Split(x)  p = NonZero(a)  q = NonZero(c)  y = Concat <axis = 1> (p, q)"
    model = parse_model(f"g (float[n] x) => (int64[1, ?] y) {{ {body} }}", 13)
    assert "repeated_kernel" not in onnxmask.convert(model, "fast", verify=False).report.applied


REPEATED = {
    "sums": (MASK_INDICES, "s{0} = GatherND(x, i)  t{0} = ReduceSum(s{0})  v{1} = Add(v{0}, t{0})"),
    "writes": (MASK_INDICES, "s{0} = GatherND(v{0}, i)  u{0} = Neg(s{0})  v{1} = ScatterND(v{0}, i, u{0})"),
    "a chain": ("", "v{1} = Where(m, v{0}, x)"),
    "duplicates": ("", "w{0} = Where(m, x, v0)  v{1} = Add(v{0}, w{0})"),
}


@pytest.mark.parametrize("target", ["standard", "fast"])
@pytest.mark.parametrize(("prefix", "step"), REPEATED.values(), ids=REPEATED)
def test_call_count_is_linear_for_repeated_patterns(prefix, step, target):
    def count_calls(count):
        body = " ".join(step.format(index, index + 1) for index in range(count))
        model = parse_model(f"g ({X_AND_MASK}, float[n, k] v0) => (float[n, k] v{count}) {{ {prefix} {body} }}")
        with cProfile.Profile() as profile:
            onnxmask.convert(model, target, verify=False)
        return pstats.Stats(profile).total_calls

    count_calls(2)  # fills the caches
    assert count_calls(80) < 4.4 * count_calls(20)


VALID_PATTERNS = {
    "a read": MASKED_READ + "y = Neg(s)",
    "reads that share their indices": MASKED_READ + "r = GatherND(other, i)  y = Add(s, r)",
    "a write whose indices stay": MASKED_READ + "u = Softmax(s)  w = ScatterND(other, i, u)  y = Reshape(w, flat)",
    "an Expand": "d = Shape <end = 1> (x)  y = Expand(one, d)",
}


@pytest.mark.parametrize("provider", ["cpu", "cuda"])
@pytest.mark.parametrize("body", VALID_PATTERNS.values(), ids=VALID_PATTERNS)
def test_the_standard_target_does_not_rewrite_a_valid_pattern(body, provider):
    inputs, constants = "float[a, b] x, float[c, d] other, bool[e, f] m", "float one = {1}, int64[1] flat = {-1}"
    model = parse_model(f"g ({inputs}) => (float[?] y) <{constants}> {{ {body} }}")
    assert not onnxmask.convert(model, provider=provider, verify=False).report.applied


REDUCTION_BODIES = [
    MASKED_READ + "y = ReduceMean(s)",
    MASKED_READ + "y = ReduceMax(s)",
    MASKED_READ + "c = Shape(s)  y = Cast <to = 1> (c)",
    "y = aten.masked_select(x, m)",
    "c = aten.count_nonzero(x, first)  y = Cast <to = 1> (c)",
    "u = Unique <axis = 0> (x)  y = Reshape(u, flat)",
]


@pytest.mark.parametrize("body", REDUCTION_BODIES)
def test_cuda_output_has_no_compress_and_its_reductions_keep_their_dims(body):
    """On CUDA, a reduction with keepdims=0 fails on an empty axis."""
    constants = "int64[1] first = {0}, int64[1] flat = {-1}"
    model = parse_model(f"g (float[a, b] x, bool[c, d] m) => (float[?] y) <{constants}> {{ {body} }}")
    result = onnxmask.convert(model, provider="cuda", verify=False).model
    assert "Compress" not in list_op_types(result)
    reductions = [node for node in result.graph if node.op_type in REDUCTION_OPS]
    assert all(node.attributes.get_int("keepdims", 1) for node in reductions)
    for node in reductions:
        node.outputs[0].type = ir.TensorType(get_dtype(node.outputs[0]))
    result.graph.outputs[:] = [*result.graph.outputs, *(node.outputs[0] for node in reductions)]
    empty = {"x": np.zeros((0, 0), np.float32), "m": np.zeros((0, 0), bool)}
    for node, reduced in zip(reductions, run_model(onnxmask.convert(result, verify=False), empty)[1:], strict=True):
        axes = get_axes(node) or range(reduced.ndim)
        assert all(reduced.shape[axis] == 1 for axis in axes)


@pytest.mark.parametrize(
    "body",
    [
        "w = Where(m, low, x)  y = Softmax(w)",
        "w = Where(m, low, x)  u = Add(w, x)  y = Softmax(u)",
        WEIGHTS + "u = Where(m, x, x)  y = MatMul(p, u)",
        "d = Shape(x)  f = Expand(low, d)  u, i, j, c = Unique(f)  y = Where(m, u, x)",
    ],
)
def test_a_fast_model_still_runs_after_onnxslim(body):
    model = parse_model(f"g ({X_AND_MASK}) => (float[?, ?] y) {CONSTANTS} {{ {body} }}")
    fast = onnxmask.convert(model, "fast", verify=False)
    assert fast.model.functions
    slim = onnxslim.slim(to_proto(fast))
    for kernels in (False, True):
        np.testing.assert_allclose(run_model(slim, FEEDS, kernels)[0], run_model(model, FEEDS)[0], atol=1e-6)
