"""Tests each kept axis: slicing the inputs along that axis must give the same slice of the outputs."""

import numpy as np
import onnx_ir as ir
import pytest

from onnxmask import pipeline
from onnxmask.analysis.axis_map import get_axis_map
from onnxmask.options import Options
from tests.support import parse_model, run_model

# (input shapes by name, graph body, number of kept axes). Input `i` is int64, `m` is bool and the others are float.
CASES = [
    ({"a": (2, 3, 4), "b": (3, 1)}, "y = Add(a, b)", 3),
    ({"a": (2, 3, 4)}, "y = Transpose <perm = [2, 0, 1]> (a)", 3),
    ({"a": (2, 3)}, "y = Unsqueeze(a, one)", 2),
    ({"a": (2, 3, 4), "b": (2, 5, 4)}, "y = Concat <axis = 1> (a, b)", 2),
    ({"a": (2, 3, 4)}, "y = Slice(a, zero, one, one)", 2),
    ({"a": (2, 3, 4)}, "y = Softmax <axis = 1> (a)", 2),
    ({"a": (2, 3, 4)}, "y = CumSum(a, one)", 2),
    ({"a": (2, 3, 4)}, "y = Trilu(a)", 1),
    ({"a": (2, 3, 4), "b": (3, 4)}, "y = LayerNormalization <axis = 1> (a, b)", 1),
    ({"a": (2, 3, 4)}, "y = ReduceSum <keepdims = 0> (a, one)", 2),
    ({"a": (2, 3, 4)}, "y = ArgMax <axis = -1> (a)", 2),
    ({"a": (2, 3, 4), "i": (5, 6)}, "y = Gather <axis = 1> (a, i)", 4),
    ({"a": (2, 3, 4), "i": (2, 5, 1)}, "y = GatherND <batch_dims = 1> (a, i)", 3),
    ({"a": (2, 3, 4), "i": (2, 5, 4)}, "y = GatherElements <axis = 1> (a, i)", 3),
    ({"a": (2, 3, 4), "b": (4, 5)}, "y = MatMul(a, b)", 3),
    ({"a": (4,), "b": (2, 4, 5)}, "y = MatMul(a, b)", 2),
    ({"a": (4, 3), "b": (5, 4), "c": (5,)}, "y = Gemm <transA = 1, transB = 1> (a, b, c)", 2),
    ({"a": (2, 3, 6), "b": (4, 3, 2)}, "y = Conv(a, b)", 1),
    ({"a": (2, 4, 6), "b": (4, 2, 1)}, "y = Conv <group = 2> (a, b)", 2),
    ({"a": (2, 3, 6), "b": (4, 3, 1)}, "y = Conv <strides = [2]> (a, b)", 1),
    ({"a": (2, 3, 6), "b": (4, 3, 1)}, "y = Conv <pads = [0, 1]> (a, b)", 1),
    ({"a": (2, 3, 4), "m": (2, 3)}, "y = ours.MaskedSelect(a, m)", 1),
    ({"a": (2, 3, 4), "b": (3, 4)}, "y = ours.MaskedSoftmax(a, b)", 2),
    (
        {"a": (3, 2, 4), "b": (2, 5, 4), "c": (3, 5)},
        "y = ours.MaskedAttention <query_perm = [1, 0, 2]> (a, b, b, c)",
        2,
    ),
    ({"a": (2, 3, 4), "b": (5, 2, 4)}, 'y = Einsum <equation = "bqd,kbd->bqk"> (a, b)', 3),
    ({"a": (3, 3)}, 'y = Einsum <equation = "ii->i"> (a)', 0),
]
INPUT_TYPES = {"i": ("int64", np.int64), "m": ("bool", bool)}


def make_test_model(feeds, body):
    inputs = ", ".join(f"{INPUT_TYPES.get(name, ['float'])[0]}{list(x.shape)} {name}" for name, x in feeds.items())
    model = parse_model(f"g ({inputs}) => (float[] y) <int64[1] zero = {{0}}, int64[1] one = {{1}}> {{ {body} }}")
    model.graph.output[0].ClearField("type")
    return model


def convert_and_run(feeds, body):
    conversion = pipeline.convert(ir.from_proto(make_test_model(feeds, body)), Options())
    return run_model(conversion.model, feeds)[0]


@pytest.mark.parametrize(("shapes", "body", "kept_count"), CASES, ids=[body for _, body, _ in CASES])
def test_kept_axes_are_independent(shapes, body, kept_count):
    rng = np.random.default_rng(0)
    feeds = {name: (2 * rng.random(shape) - (name == "m")).astype(np.float32) for name, shape in shapes.items()}
    feeds = {name: x > 0 if name == "m" else x.astype(np.int64) if name == "i" else x for name, x in feeds.items()}
    node = pipeline.convert(ir.from_proto(make_test_model(feeds, body)), Options(max_steps=0)).model.graph[-1]
    kept, full_output = get_axis_map(node, 18).kept, convert_and_run(feeds, body)
    assert len(kept) == kept_count
    for axis in kept:
        input_axes = {
            value.name: input_axis
            for value, input_axis in zip(node.inputs, axis.inputs, strict=True)
            if input_axis is not None
        }
        last_slices = {name: np.take(feeds[name], [-1], input_axis) for name, input_axis in input_axes.items()}
        np.testing.assert_allclose(
            convert_and_run(feeds | last_slices, body), np.take(full_output, [-1], axis.outputs[0]), rtol=1e-5
        )
