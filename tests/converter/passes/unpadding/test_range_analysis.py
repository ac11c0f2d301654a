"""The inferred bounds contain what onnxruntime computes."""

import itertools

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnxmask.analysis.shape_inference import init_model_info
from onnxmask.passes.unpadding.attention_fusion import HeadOperand
from onnxmask.passes.unpadding.head_norms import bound_head_norm
from onnxmask.passes.unpadding.range_analysis import RangeAnalysis
from onnxmask.rewriter.builder import TargetConfig
from onnxmask.rewriter.graph_rewriter import GraphRewriter
from tests.support import create_session, parse_model, run_session

OPSET = 23
UNARY = """Abs Atan Ceil Cos Elu Erf Exp Floor Gelu HardSwish LeakyRelu Log Mish Neg Reciprocal Relu Round Sigmoid Sign
    Sin Softmax Softplus Sqrt Tanh Trilu ReduceL1 ReduceL2 ReduceMean ReduceSum"""
BINARY = "Add Sub Mul Div Max Min Mean PRelu MatMul Gemm LayerNormalization RMSNormalization"
EXPRESSIONS = [
    *(f"y = {name}(a)" for name in UNARY.split()),
    *(f"y = {name}(a, b)" for name in BINARY.split()),
    "y = Mul(a, a)",
    "y = Pow(a, two)",
    "n = Neg(two)  y = Pow(a, n)",
    "y = Clip(a, two)",
    "p = Softmax(a)  y = MatMul(p, b)",
    "p = Softmax <axis = 0> (a)  y = MatMul(p, b)",
    "h = Cast <to = 10> (a)  y = Cast <to = 1> (h)",
    "i = Cast <to = 3> (a)  s = Add(i, i)  y = Cast <to = 1> (s)",
]
VALUE_POOLS = [[-3, -0.5], [0, 2], [0.25, 100], [-1, 0, 1e5], [0, -np.inf], [1, np.inf], [-3e38, 3e38], [1, np.nan]]


def analyze_model(text, arrays):
    """Return the model, a range analysis of it, and its output."""
    model = parse_model(text, OPSET)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array, np.float32), name) for name, array in arrays.items()
    )
    graph_model = ir.from_proto(model)
    init_model_info(graph_model)
    GraphRewriter(graph_model.graph, TargetConfig(OPSET)).apply_rules(())
    return model, RangeAnalysis(OPSET), graph_model.graph.outputs[0]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_interval_contains_the_result(expression):
    rng, bounded_count = np.random.default_rng(0), 0
    pool_pairs = list(itertools.product(VALUE_POOLS, repeat=2))
    for pools in pool_pairs[:: 3 if "b)" in expression else len(VALUE_POOLS) + 1]:
        a, b = (rng.choice(pool, (4, 4)) for pool in pools)
        b = b[0] if "Normalization" in expression else b
        model, ranges, output = analyze_model(f"g () => (float[?, ?] y) {{ {expression} }}", {"a": a, "b": b, "two": 2})
        interval, (result,) = ranges.get_interval(output), run_session(create_session(model), {})
        assert interval.may_be_nan or not np.isnan(result).any(), pools
        numbers = result[~np.isnan(result)].astype(float)
        with np.errstate(invalid="ignore"):
            tolerance = np.nan_to_num(1e-3 * np.abs(numbers) + 1e-6, posinf=0)
        assert ((numbers + tolerance >= interval.low) & (numbers - tolerance <= interval.high)).all(), pools
        bounded_count += interval.is_finite
    assert bounded_count


@pytest.mark.parametrize(
    "projection",
    [
        "p = MatMul(n, w)  y = Add(p, bias)",
        "y = Gemm(n, w, bias)",
        "p = MatMul(n, wide)  unused, y = Split <axis = 1, num_outputs = 2> (p)",
    ],
)
def test_head_norm_bound_is_nearly_attained(projection):
    rng = np.random.default_rng(0)
    arrays = {"gain": rng.normal(1, 0.5, 4), "shift": rng.normal(0, 0.1, 4), "bias": rng.normal(0, 0.1, 4)}
    arrays |= {"w": rng.normal(size=(4, 4)), "wide": rng.normal(size=(4, 8)) * np.repeat([1, 10], 4)}
    text = f"g (float[n, 4] x) => (float[n, 4] y) {{ r = RMSNormalization(x, gain)  n = Add(r, shift)  {projection} }}"
    model, ranges, output = analyze_model(text, arrays)
    (result,) = run_session(create_session(model), {"x": rng.normal(size=(5000, 4)).astype(np.float32)})
    largest_norm = np.linalg.norm(result.reshape(-1, 2), axis=1).max()
    assert largest_norm <= bound_head_norm(HeadOperand(output, 1.0, 2, 2), ranges) < 1.2 * largest_norm
