"""Equivalent forms of attention unpad alike: Sum for Add, Identity nodes, and onnxruntime's own operators."""

import itertools

import numpy as np
import onnx
import pytest
from onnxruntime.transformers import float16

import onnxmask
from tests.converter.passes.unpadding.encoders import MASKINGS, Transformer
from tests.converter.passes.unpadding.support import assert_matches_source, make_edge_case_masks
from tests.converter.passes.unpadding.test_search import ADDITIVE_MASKING, build_layer, make_batches
from tests.support import list_op_types, parse_model, run_model, to_proto

BIAS = ADDITIVE_MASKING.removesuffix("masked = Add(scores, bias)")


def assert_unpads(model, batches, tolerance=2e-5):
    """Check that --unpad is advised, applies with a fused attention, is verified, and matches the source."""
    assert any("--unpad would skip" in str(finding) for finding in onnxmask.check(model))
    result = onnxmask.convert(model, "fast", unpad=True)
    assert ("onnxmask_PackedAttention" in list_op_types(result), result.report.verification.verified) == (True, True)
    assert_matches_source(model, batches, True, tolerance, unpad=True)


def insert_identities(model, count):
    """Put `count` Identity nodes before every input of every node of `model`."""
    nodes, names = [], (f"copy{index}" for index in itertools.count())
    for node in model.graph.node:
        for index, _ in itertools.product(range(len(node.input)), range(count)):
            nodes.append(onnx.helper.make_node("Identity", [node.input[index]], [next(names)]))
            node.input[index] = nodes[-1].output[0]
        nodes.append(node)
    graph = onnx.helper.make_graph(nodes, "g", model.graph.input, model.graph.output, model.graph.initializer)
    model.graph.CopyFrom(graph)
    return model


def build_contrib_model(body, extra_inputs="", **extra_shapes):
    text = f"""g (int64[b, t] ids, int64[b, t] mask {extra_inputs}) => (float[b, t, 8] y) {{
        x = Gather(table, ids)  flags = Cast <to = 6> (mask)  q = MatMul(x, w1)  k = MatMul(x, w2)
        {body}  y = MatMul(context, w2)
    }}"""
    model, rng = parse_model(text), np.random.default_rng(0)
    for name, shape in ({"table": (20, 8), "w1": (8, 8), "w2": (8, 8)} | extra_shapes).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.normal(0, 0.4, shape).astype("f"), name))
    return model


@pytest.mark.parametrize(
    "masking",
    [
        "masked = Sum(scores, bias)",
        "masked = Sum(bias, one, scores)",
        "masked = Sum(scores, one, bias)",
        "total = Sum(bias, one)  added = Add(scores, total)  masked = Sum(added)",
    ],
)
def test_sum_is_unpadded(masking):
    assert_unpads(build_layer(masking=BIAS + masking), make_batches())


def test_search_terminates_on_layers_with_unused_outputs():
    model = build_layer(ending="y = Gather <axis = 1> (q, zero)")
    assert onnxmask.convert(model, unpad=True).report.verification.verified


def test_advice_does_not_change_the_model():
    result = onnxmask.convert(build_layer(masking=BIAS + "masked = Sum(scores, bias)"), verify=False)
    assert (result.report.applied, "Sum" in list_op_types(result)) == ({}, True)


@pytest.mark.parametrize(("masking", "count"), [*((masking, 1) for masking in MASKINGS), ("guarded", 14)])
def test_identity_nodes_are_skipped(masking, count):
    transformer = Transformer(masking=masking, pooling="none", pattern="causal", mask_value=-1e9)
    feeds = transformer.make_feeds(make_edge_case_masks(9, np.random.default_rng(0))[[0, 4, 5]])
    assert_unpads(insert_identities(transformer.build(), count), [feeds])


def build_image_encoder(values):
    """Return a layer like DETR's: its mask is resized and flattened, and only queries and keys get positions."""
    model = parse_model(f"""g (float[b, 8, h, w] pixels, int64[b, h, w] mask) => (float[b, n, 8] y)
        <float low = {{-1e9}}, float zero = {{0}}, int64[1] one = {{1}}, int64[3] flat = {{0, 0, -1}}> {{
        features = MaxPool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1> (pixels)
        columns = Reshape(features, flat)  x = Transpose <perm = [0, 2, 1]> (columns)
        wide = Unsqueeze(mask, one)  flags = Cast <to = 1> (wide)
        front = Shape <end = 2> (flags)  back = Shape <start = 2> (features)  size = Concat <axis = 0> (front, back)
        small = Resize <mode = "nearest"> (flags, "", "", size)  keys = Reshape(small, flat)
        axis = Constant <value_int = 2> ()  counts = CumSum(keys, axis)  angles = Transpose <perm = [0, 2, 1]> (counts)
        scaled = Mul(angles, frequencies)  positions = Sin(scaled)  placed = Add(x, positions)
        q = MatMul(placed, w1)  k = Transpose <perm = [0, 2, 1]> (placed)  v = MatMul({values}, w2)
        scores = MatMul(q, k)  keep = Cast <to = 9> (keys)  bias = Where(keep, zero, low)  masked = Add(scores, bias)
        p = Softmax(masked)  context = MatMul(p, v)  y = MatMul(context, w2)
    }}""")
    rng = np.random.default_rng(0)
    for name, shape in {"frequencies": (8,), "w1": (8, 8), "w2": (8, 8)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.normal(0, 0.4, shape).astype("f"), name))
    return model


@pytest.mark.parametrize("values", ["x", "placed"])
def test_mask_over_two_axes_is_unpadded(values):
    model, mask = build_image_encoder(values), np.zeros((2, 8, 12), np.int64)
    mask[0, :4, :6] = mask[1] = 1
    feeds = {"pixels": np.random.default_rng(0).normal(size=(2, 8, 8, 12)).astype("f"), "mask": mask}
    result = onnxmask.convert(model, "fast", unpad=True)
    assert ("onnxmask_PackedAttention" in list_op_types(result), result.report.verification.verified) == (True, True)
    expected = run_model(model, feeds)[0] * mask[:, ::2, ::2].reshape(2, -1, 1)
    np.testing.assert_allclose(run_model(to_proto(result), feeds, kernels=True)[0], expected, atol=2e-5)


def test_fused_matmul_is_unpadded():
    model = build_layer()
    model.opset_import.add(domain="com.microsoft", version=1)
    node = next(node for node in model.graph.node if node.output[0] == "scores")
    attributes = {"domain": "com.microsoft", "alpha": 0.3, "transB": 1}
    node.CopyFrom(onnx.helper.make_node("FusedMatMul", ["q", "x"], ["scores"], **attributes))
    model.graph.node.remove(next(node for node in model.graph.node if node.output[0] == "k"))
    assert_unpads(model, make_batches()[:3])


@pytest.mark.parametrize("flags", list(itertools.product((0, 1), repeat=4)), ids=str)
def test_fused_matmul_decomposition_matches_onnxruntime(flags):
    attributes = "transA = {}, transB = {}, transBatchA = {}, transBatchB = {}".format(*flags)
    model = parse_model(f"""g (float[3, 3, 3, 3] a, float[3, 3, 3, 3] b) => (float[3, 3, 3, 3] y) {{
        y = com.microsoft.FusedMatMul <alpha = 0.5, {attributes}> (a, b) }}""")
    feeds = dict(zip("ab", np.random.default_rng(0).normal(size=(2, 3, 3, 3, 3)).astype("f"), strict=True))
    converted = to_proto(onnxmask.convert(model, unpad=True, verify=False))
    assert "FusedMatMul" not in list_op_types(converted)
    np.testing.assert_allclose(run_model(converted, feeds)[0], run_model(model, feeds)[0], atol=1e-5)


@pytest.mark.parametrize("is_float16", [False, True])
@pytest.mark.parametrize(
    "node",
    [
        "Attention <num_heads = 2> (x, packed, bias, flags)",
        "MultiHeadAttention <num_heads = 2, mask_filter_value = -3e38> (q, k, x, bias, flags)",
    ],
)
def test_onnxruntime_attention_is_unpadded(node, is_float16):
    shapes = {"bias": (24,)} | ({"packed": (8, 24)} if "packed" in node else {})
    model = build_contrib_model(f"context = com.microsoft.{node}", **shapes)
    model = float16.convert_float_to_float16(model, keep_io_types=True) if is_float16 else model
    assert_unpads(model, make_batches()[:2], 5e-3 if is_float16 else 2e-5)


def test_unpad_is_not_advised_for_onnxruntime_attention_without_mask():
    assert not onnxmask.check(
        build_contrib_model("context = com.microsoft.MultiHeadAttention <num_heads = 2> (q, k, x)")
    )


@pytest.mark.parametrize(
    ("attributes", "pair_count", "positions"),
    [
        ("interleaved = 0", 2, "ids"),
        ("num_heads = 2, rotary_embedding_dim = 2", 1, "ids"),
        ("interleaved = 1, num_heads = 1, rotary_embedding_dim = 6", 3, "offset"),
    ],
)
def test_onnxruntime_rotary_embedding_is_unpadded(attributes, pair_count, positions):
    rotate = f"com.microsoft.RotaryEmbedding <{attributes}> (%s, {positions}, cos, sin)"
    body = f"""offset = Constant <value_ints = [3]> ()  query = {rotate % "q"}  key = {rotate % "k"}
        context = com.microsoft.MultiHeadAttention <num_heads = 2> (query, key, x, "", flags)"""
    model = build_contrib_model(body, cos=(20, pair_count), sin=(20, pair_count))
    assert_unpads(model, make_batches([(6, 9), (6, 17)]))
