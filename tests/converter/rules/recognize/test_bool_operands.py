"""Compare operators on bool operands with NumPy, using PyTorch's result types."""

import numpy as np
import onnx
import pytest

import onnxmask
from tests.support import assert_converts, assert_equal, list_op_types, parse_model, run_model, to_proto

RANDOM = np.random.default_rng(0)
A, B = RANDOM.random((2, 4, 6)) < 0.5
X, N = RANDOM.normal(size=(4, 6)).astype(np.float32), RANDOM.integers(1, 5, (4, 6))
FEEDS, FLOAT_A = {"a": A, "b": B, "x": X, "n": N}, A.astype(np.float32)
CONSTANTS = """<int32 one = {1}, int64[1] last = {1}, int64[1] three = {3}, bool yes = {1}, float half = {0.5},
    int64[2] twice = {1, 2}, int64[4] pads = {0, 1, 0, 0}, int64[4, 6] rows = {ZEROS}, int64[2] front = {0, 1},
    float[4] scales = {1, 1, 1, 2}, int64[1] start = {0}, bool[2] off_on = {0, 1}>""".replace(
    "ZEROS", ", ".join("0" * 24)
)


def build_model(nodes, output, opset=18, producer=""):
    inputs = "bool[4, 6] a, bool[4, 6] b, float[4, 6] x, int64[4, 6] n"
    return parse_model(f"g ({inputs}) => ({output} y) {CONSTANTS} {{ {nodes} }}", opset, producer=producer)


def build_exported_model(nodes, expected, **settings):
    """Build a model whose output is declared as bool, as an exporter does for a bool operand."""
    return build_model(nodes, f"bool{list(expected.shape) or ''}", **settings)


CASES = {
    "y = Add(a, b)": A | B,
    "y = Mul(a, b)": A & B,
    "y = Sub(yes, a)": ~A,
    "y = Max(a, b, a)": A | B,
    "y = Min(a, b)": A & B,
    "y = BitwiseXor(a, b)": A ^ B,
    "y = BitwiseNot(a)": ~A,
    "y = Clip(a, , yes)": A,
    "y = Abs(a)": A,
    "y = Less(a, b)": ~A & B,
    "y = GreaterOrEqual(a, b)": A | ~B,
    "y = IsNaN(a)": A & False,
    "t = Transpose(b)  y = MatMul(a, t)": A @ B.T,
    "y = ReduceMax <keepdims = 0> (a, last)": A.any(1),
    "y = ReduceMin <keepdims = 0> (a, last)": A.all(1),
    "e = Slice(a, start, start, last)  y = ReduceMax(e, last)": np.zeros((4, 1), bool),
    "e = Slice(a, start, start, last)  y = ReduceMin(e, last)": np.ones((4, 1), bool),
    "y = CumSum(a, one)": A.cumsum(1),
    "y = ReduceSum(a, last)": A.sum(1, keepdims=True),
    "y = ReduceProd <keepdims = 0> (a, last)": A.prod(1),
    "y = Sum(a, b, a)": 2 * A + B,
    "y = Pow(a, b)": A.astype(np.int64) ** B,
    "y = Pow(half, a)": np.float32(0.5) ** FLOAT_A,
    "y = Pow(a, half)": FLOAT_A,
    "y = Sqrt(a)": FLOAT_A,
    "y = Div(a, yes)": FLOAT_A,
    "s = Slice(a, start, last, last)  y = ReduceMean(s, last)": FLOAT_A[:, :1],
    "y = Add(a, x)": A + X,
    "y = Mul(n, a)": N * A,
    "y = Concat <axis = 0> (a, x)": np.concatenate([FLOAT_A, X]),
    "y = Equal(a, n)": A == N,
    "y = And(a, n)": A,
    "y, i = TopK(a, three)": -np.sort(-FLOAT_A)[:, :3] > 0,
    "y = EyeLike <k = 1> (a)": np.eye(4, 6, 1, bool),
    "y = EyeLike <dtype = 9> (x)": np.eye(4, 6, dtype=bool),
    "y = Tile(a, twice)": np.tile(A, 2),
    "y = Pad(a, pads, yes)": np.pad(A, [(0, 0), (1, 0)], constant_values=True),
    "y = OneHot(last, three, off_on)": np.array([[False, True, False]]),
    'y = ScatterElements <reduction = "max"> (a, rows, b)': np.vstack([A[:1] | B.any(0), A[1:]]),
    "u = Unsqueeze(a, front)  y = Resize(u, , scales)": A.repeat(2, 1)[None, None],
    "u = Unsqueeze(a, front)  y = MaxPool <kernel_shape = [1, 2]> (u)": (A[:, 1:] | A[:, :-1])[None, None],
    "c = CumSum(a, one)  t = Transpose(c)  y = Identity(t)": A.cumsum(1).T,
    "c = CumSum(a, one)  y = Mul(c, b)": A.cumsum(1) * B,
    "c = CumSum(a, one)  y = Not(c)": A.cumsum(1) == 0,
    "p = ReduceSum(a)  q = ReduceSum(b)  y = Div(p, q)": np.float32([[A.sum()]]) / np.float32(B.sum()),
}


@pytest.mark.parametrize("nodes", CASES)
def test_bool_operands_follow_pytorch(nodes):
    source = build_exported_model(nodes, CASES[nodes])
    assert_converts(source, FEEDS, [CASES[nodes]])
    assert onnxmask.convert(source).report.verification.verified


@pytest.mark.parametrize("opset", [9, 11, 13, 21])
def test_bool_operands_convert_at_any_opset(opset):
    source = build_model(
        "s = Add(a, b)  r = ReduceMax(s)  l = Less(a, r)  y = ArgMax <axis = 1> (l)", "int64[4, 1]", opset
    )
    assert_converts(source, FEEDS, [(~A).argmax(1)[:, None]])


@pytest.mark.parametrize("count", ["c = ReduceSum(a)", "i = Cast <to = 7> (a)  c = ReduceSum(i)"])
def test_masked_mean_promotes_its_count(count):
    source = build_model(f"p = Mul(x, a)  s = ReduceSum(p)  {count}  y = Div(s, c)", "float[1, 1]")
    np.testing.assert_allclose(run_model(onnxmask.convert(source), FEEDS)[0], X[A].mean(), 1e-6)


def test_a_quotient_declared_as_integer_uses_integer_division():
    assert_converts(build_model("c = CumSum(a, one)  y = Div(c, n)", "int64[4, 6]"), FEEDS, [A.cumsum(1) // N])


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("s = Add(yes, a)  y = Log(s)", np.log1p(FLOAT_A)),
        ("s = Div(a, b)  y = Atan(s)", np.arctan2(FLOAT_A, B.astype(np.float32))),
        ("e = Equal(a, b)  d = Sub(a, b)  t = Add(yes, b)  l = LessOrEqual(d, t)  y = Or(e, l)", A == B),
    ],
    ids=["log1p", "atan2", "isclose"],
)
def test_functions_decomposed_in_bool_keep_their_meaning(nodes, expected):
    result = onnxmask.convert(build_exported_model(nodes, expected, producer="pytorch"))
    np.testing.assert_allclose(run_model(result, FEEDS)[0], expected, 1e-6, strict=True)


def test_bool_operands_convert_inside_a_subgraph():
    branch = "t () => (bool[4, 6] r%d) { r%d = CumSum(%s, one) }"
    nodes = f"y = If <then_branch = {branch % (1, 1, 'a')}, else_branch = {branch % (2, 2, 'b')}> (yes)"
    assert_converts(build_model(nodes, "bool[4, 6]"), FEEDS, [A.cumsum(1)])


def test_check_names_the_operator_and_the_type():
    (finding,) = onnxmask.check(build_model("y = CumSum(a, one)", "int64[4, 6]"))
    assert (str(finding.kind), finding.reason, finding.fixed) == ("fails to load", "CumSum is not valid on bool", True)


def test_a_type_mismatch_without_a_mask_is_not_repaired():
    report = onnxmask.convert(build_model("y = Add(x, n)", "float[4, 6]")).report
    assert not report.applied
    assert not report.verification.verified


def test_tile_keeps_its_bools_on_the_cpu_and_stays_on_the_gpu():
    source = build_model("y = Tile(a, twice)", "bool[4, 12]")
    assert list_op_types(onnxmask.convert(source)) == ["Tile"]
    result = onnxmask.convert(source, provider="cuda")
    assert result.report.applied
    assert not onnxmask.check(to_proto(result), provider="cuda")


def is_unary(schema):
    return not (schema.domain or schema.deprecated) and (schema.max_input, schema.max_output) == (1, 1)


UNARY_OPS = sorted(
    {
        schema.name
        for schema in onnx.defs.get_all_schemas_with_history()
        if is_unary(schema) and 7 <= schema.since_version <= 18 and schema.outputs[0].type_str == "T"
        and not any(attribute.required for attribute in schema.attributes.values())
    }
    - {"Det", "ConstantOfShape", "Not", "BitwiseNot", "MeanVarianceNormalization"}
)  # fmt: skip


@pytest.mark.parametrize("op_type", UNARY_OPS)
def test_every_unary_operator_treats_bools_as_zero_and_one(op_type):
    text = "g (%s[4, 6] a) => (y) { y = %s(a) }"
    expected = run_model(parse_model(text % ("float", op_type)), {"a": FLOAT_A})[0]
    (actual,) = run_model(onnxmask.convert(parse_model(text % ("bool", op_type)), verify=False), {"a": A})
    assert_equal([actual.astype(np.float32)], [expected if actual.dtype != bool else np.float32(expected != 0)])
