"""Tests each operator that can follow a selection, with static and dynamic inputs, and zero, some and too many rows."""

import numpy as np
import onnxruntime.capi.onnxruntime_pybind11_state as errors
import pytest

from tests.converter.passes.static_shapes.support import assert_padded, convert_padded, create_cpu_session, run_by_name
from tests.support import create_session, list_op_types, parse_model

SIZE, ROW_COUNT = 3, 8
GRAPH_TEMPLATE = """g (float[%s, 4] x, float[%s] v, int64[%s] ids, bool[%s] m, bool[%s] m2, float[5, 4] table) => (%s)
<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] four = {4}, int64[1] last = {-1},
 int64[1] far = {9223372036854775807}, int64[1] before = {-9223372036854775807}, int64 i0 = {0}, int64 i1 = {1},
 int64 i2 = {2}, float f0 = {0}, float[1] half = {0.5}> {
    z = NonZero(m)  i = Squeeze(z, zero)  s = Gather(x, i)  w = Gather(v, i)  c = Gather(ids, i)  n = Shape(w)
    z2 = NonZero(m2)  j = Squeeze(z2, zero)  s2 = Gather(x, j)  w2 = Gather(v, j)  %s
}"""
MATRIX, VECTOR, INDICES = "float[?, ?] y", "float[?] y", "int64[?] y"
VALUES_AND_INDICES = "float[?] y, int64[?] p"
ANY = "any = Greater(n, zero)  "
BOXES = "b = Unsqueeze(s, zero)  u = Unsqueeze(w, zero)  q = Unsqueeze(u, zero)  "
TABLE = "int64[?, 3] y"
CASES = {
    # A second selection
    "a selection of a selection": (MATRIX, "g = Greater(w, f0)  y = Compress <axis = 0> (s, g)"),
    "positions within a selection": ("int64[?, ?] y", "g = Greater(s, f0)  y = NonZero(g)"),
    "elements of a selection": (VECTOR, "g = Greater(s, f0)  k = NonZero(g)  t = Transpose(k)  y = GatherND(s, t)"),
    "a condition of another length": (MATRIX, "g = Greater(w2, f0)  y = Compress <axis = 0> (s, g)"),
    "a static condition": (MATRIX, "y = Compress <axis = 0> (s, m2)"),
    "a selected condition": (MATRIX, "g = Greater(w, f0)  y = Compress <axis = 0> (x, g)"),
    "unique": ("int64[?] y, int64[?] a, int64[?] b, int64[?] d", "y, a, b, d = Unique(c)"),
    "unsorted unique": ("int64[?] y, int64[?] a, int64[?] b, int64[?] d", "y, a, b, d = Unique <sorted = 0> (c)"),
    "unique rows": ("int64[?, 1] y, int64[?] d", "u = Unsqueeze(c, one)  y, a, b, d = Unique <axis = 0> (u)"),
    # Concat
    "concat": (MATRIX, "y = Concat <axis = 0> (s, table, s2)"),
    "concat, then a prefix": (MATRIX, "t = Concat <axis = 0> (s, table)  y = Slice(t, zero, four)"),
    "concats of equal length": (VECTOR, "a = Concat <axis = 0> (w, w2)  b = Concat <axis = 0> (w2, w)  y = Sub(a, b)"),
    # Reductions
    **{
        name: ("float[1, 4] y, float[?, 4] s", f"y = {name}(s, zero)")
        for name in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL2", "ReduceLogSumExp")
    },
    "argmax": ("int64[1] y", "y = ArgMax(w)"),
    "last argmin": ("int64[1] y", "y = ArgMin <select_last_index = 1> (w)"),
    "softmax": (MATRIX, "y = Softmax <axis = 0> (s)"),
    "log softmax": (MATRIX, "y = LogSoftmax <axis = 0> (s)"),
    "cumsum": (MATRIX, "y = CumSum <reverse = 1, exclusive = 1> (s, i0)"),
    "a product over the rows": (MATRIX, "t = Transpose(s)  y = MatMul(t, s)"),
    "an einsum that may broadcast one row": (MATRIX, 'y = Einsum <equation = "ni,nj->ij"> (s, table)'),
    "einsum": (MATRIX, 'y = Einsum <equation = "ni,nj->ij"> (s, s)'),
    "attention among the rows": (MATRIX, "t = Transpose(s2)  a = MatMul(s, t)  p = Softmax(a)  y = MatMul(p, s2)"),
    # Ranking
    "a sort": (VALUES_AND_INDICES, "y, p = TopK <largest = 0> (w, n)"),
    "a sort of integers": ("int64[?] y, int64[?] p", "y, p = TopK(c, n)"),
    "a computed k": (f"{VALUES_AND_INDICES}, float[?, 4] r", "k = Min(n, four)  y, p = TopK(w, k)  r = Gather(s, p)"),
    "a constant k": (VALUES_AND_INDICES, "y, p = TopK(w, two)"),
    "top-k of each column": (
        "int64[?, 4] p, float[?, 4] r",
        "y, p = TopK <axis = 0> (s, n)  r = GatherElements(s, p)",
    ),
    "top-k of a static tensor": (VALUES_AND_INDICES, "y, p = TopK(v, n)"),
    "above a threshold": (
        VALUES_AND_INDICES,
        "g = Greater(v, f0)  a = Compress(v, g)  k = Shape(a)  y, p = TopK(a, k)",
    ),
    "suppression": (TABLE, BOXES + "y = NonMaxSuppression(b, q, far, half)"),
    "suppression with a threshold": (TABLE, BOXES + "y = NonMaxSuppression(b, q, two, half, half)"),
    "suppression with a computed limit": (
        TABLE,
        BOXES + "o = Concat <axis = 1> (q, q)  k = Shape(w2)  y = NonMaxSuppression(b, o, k, half)",
    ),
    "the first that are not suppressed": (
        MATRIX,
        BOXES + "t = NonMaxSuppression(b, q, far, half)  k = Gather <axis = 1> (t, i2)  f = Slice(k, zero, two)"
        "  y = Gather(s, f)",
    ),
    "suppression of a static tensor": (
        TABLE,
        "b = Unsqueeze(x, zero)  u = Unsqueeze(v, zero)  q = Unsqueeze(u, zero)"
        "  y = NonMaxSuppression(b, q, far, half)",
    ),
    # Scatters
    "a scatter": (MATRIX, "t = Transpose(z)  e = Exp(s)  y = ScatterND(x, t, e)"),
    "a scatter that adds": (MATRIX, 't = Unsqueeze(c, one)  y = ScatterND <reduction = "add"> (table, t, s)'),
    "a scatter of elements": (VECTOR, 'y = ScatterElements <reduction = "max"> (v, c, w)'),
    "a scatter of entire rows": (
        MATRIX,
        "t = Transpose(z)  d = Shape(s)  k = Expand(t, d)  e = Exp(s)  a = ScatterElements(x, k, e)"
        "  o = Neg(s)  y = ScatterElements(a, k, o)",
    ),
    "a scatter into a selection": (VECTOR, "a, p = TopK(w, n)  y = ScatterElements(w, p, w)"),
    "a masked scatter": (VECTOR, "t = Transpose(z)  a = Slice(v, zero, n)  y = ScatterND(v, t, a)"),
    # Counts
    "the count": ("int64[2] y, int64 p, float[?, 4] s", "y = Shape(s)  p = Size(s)"),
    "a range": (INDICES, "k = Squeeze(n, zero)  r = Range(i0, k, i1)  y = Add(r, c)"),
    "a fill": (VECTOR, "f = ConstantOfShape <value = float[1] {2}> (n)  y = Concat <axis = 0> (f, w)"),
    "a tile": (MATRIX, "k = Concat <axis = 0> (n, one)  r = Slice(table, zero, one)  t = Tile(r, k)  y = Add(t, s)"),
    "a sum of the mask": (
        VECTOR,
        "f = Cast <to = 7> (m)  k = ReduceSum(f)  o = ConstantOfShape(k)  y = Concat <axis = 0> (o, w)",
    ),
    "a range from one": (INDICES, "k = Squeeze(n, zero)  e = Add(k, i1)  r = Range(i1, e, i1)  y = Mul(r, c)"),
    "a fill of the remaining length": (
        VECTOR,
        "k = Sub(four, n)  f = ConstantOfShape(k)  y = Concat <axis = 0> (f, w)",
    ),
    "a fill twice as long": (VECTOR, "k = Mul(two, n)  y = Expand(half, k)"),
    "padded to a length": (VECTOR, "k = Sub(four, n)  d = Concat <axis = 0> (zero, k)  y = Pad(w, d)"),
    "padded at both ends": (MATRIX, "d = Concat <axis = 0> (two, one, last, zero)  y = Pad(s, d)"),
    # Branches
    "if there are rows": (
        "float y, float[?, 4] s",
        ANY
        + """y = If(any) <then_branch = a () => (float r) { r = ReduceMax <keepdims = 0> (s) },
            else_branch = b () => (float e) { e = Identity(f0) }>""",
    ),
    "rows, or a placeholder": (
        MATRIX,
        ANY
        + """y = If(any) <then_branch = a () => (float[?, 4] r) { r = Neg(s) },
            else_branch = b () => (float[?, 4] e) { e = Identity(table) }>""",
    ),
    "a branch that would fail on no rows": (
        "int64[1] y, float[1, 4] p",
        ANY
        + """y, p = If(any) <then_branch = a () => (int64[1] r, float[1, 4] t) {
                r = Div(four, n)  o, k = TopK(w, one)  t = Gather(s, k) },
            else_branch = b () => (int64[1] e, float[1, 4] f) { e = Identity(last)  f = Slice(table, zero, one) }>""",
    ),
    "a selection in a branch": (
        VECTOR,
        """f = Cast <to = 7> (m)  k = ReduceMax(f)  any = Greater(k, zero)
        y = If(any) <then_branch = a () => (float[?] r) { r = Compress(v, m2) },
            else_branch = b () => (float[?] e) <float[1] own = {7}> { e = Neg(own) }>""",
    ),
    "if a static tensor is empty": (
        TABLE,
        """k = Size(v)  none = Equal(k, i0)  y = If(none) <
            then_branch = a () => (int64[0, 3] r) { r = Constant <value = int64[0, 3] {}> () },
            else_branch = e () => (int64[?, 3] t) { b = Unsqueeze(x, zero)  u = Unsqueeze(v, zero)
                q = Unsqueeze(u, zero)  t = NonMaxSuppression(b, q, far, half) }>""",
    ),
    # Rows by position, and in other shapes
    "a prefix": (MATRIX, "y = Slice(s, zero, four)"),
    "a suffix": (MATRIX, "k = Neg(two)  y = Slice(s, k, far)"),
    "a reversal": (MATRIX, "y = Slice(s, last, before, zero, last)"),
    "a step of 2": (MATRIX, "y = Slice(s, one, last, zero, two)"),
    "the last row": (MATRIX, "y = Gather(s, last)"),
    "a lookup by selected indices": (MATRIX, "y = Gather(s2, c)"),
    "split by counts": (
        "float[?] y, float[?] p",
        "a = Concat <axis = 0> (w, w2)  k = Shape(w2)  d = Concat <axis = 0> (k, n)  y, p = Split(a, d)",
    ),
    "merged with a later axis": (VECTOR, "y = Reshape(s, last)"),
    "merged with an earlier axis": (VECTOR, "t = Transpose(s)  y = Reshape(t, last)"),
    "merged and split": (MATRIX, "f = Reshape(s, last)  d = Shape(s)  y = Reshape(f, d)"),
    "regrouped across rows": (MATRIX, "d = Concat <axis = 0> (two, last)  y = Reshape(s, d)"),
    "a broadcast of two selections": (VECTOR, "y = Add(w, w2)"),
    "a broadcast with a static tensor": (MATRIX, "y = Add(s, table)"),
    "an integer division": (INDICES, "y = Div(i, c)"),
}
TRUE_COUNTS = [(0, 0), (0, 3), (1, 5), (2, 2), (3, 1), (5, 5), (8, 6)]


def make_feeds(random, row_count, true_count, second_true_count):
    """Make inputs with tied and infinite scores. Unselected rows hold NaN, zero divisors and out-of-range indices."""
    m, m2 = random.permutation(row_count) < true_count, random.permutation(row_count) < second_true_count
    x = random.integers(-2, 3, (row_count, 4)).astype("f")
    v = random.choice([-np.inf, -1, 1, 1, 2], row_count).astype("f")
    x[~m & ~m2] = np.nan
    ids = np.where(m, random.choice([-2, -1, 1, 2], row_count), random.choice([0, 999], row_count))
    return {"x": x, "v": v, "ids": ids, "m": m, "m2": m2, "table": random.normal(size=(5, 4)).astype("f")}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.parametrize(("rows", "provider"), [(ROW_COUNT, "cuda"), ("rows", "cpu")])
def test_padded_model_matches_source_wherever_source_runs(case, rows, provider):
    model = parse_model(GRAPH_TEMPLATE % (*[rows] * 5, *case))
    result = convert_padded(model, SIZE, provider=provider)
    assert "If" not in list_op_types(result)
    source, static, random, shapes = create_session(model), create_cpu_session(result), np.random.default_rng(0), []
    for length, counts in [*((ROW_COUNT, pair) for pair in TRUE_COUNTS * 3), *[(0, (0, 0))] * (rows != ROW_COUNT)]:
        feeds = make_feeds(random, length, *counts)
        try:
            expected = run_by_name(source, feeds)
        except (errors.Fail, errors.InvalidArgument, errors.RuntimeException):
            continue
        actual = run_by_name(static, feeds)
        assert_padded(actual, expected, SIZE)
        if length:
            shapes.append([output.shape for output in actual.values()])
    assert len(shapes) > 2
    assert all(shape == shapes[0] for shape in shapes)
