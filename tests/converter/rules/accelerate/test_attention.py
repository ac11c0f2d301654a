"""Attention fusion preserves the outputs, for every form of the mask."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch

import onnxmask
from models import families
from onnxmask.runtime.providers.cpu import get_max_opset
from tests.support import create_converted_sessions, create_session, list_op_types, parse_model, run_session

MODEL_TEMPLATE = """g (float[b, 2, n, 8] q, float[b, 2, k, 8] key, float[b, 2, k, 8] v,
    bool[b, 1, n, k] m, float[1, 2, n, k] pos) => (float[b, 2, n, 8] y) {
    zero = Constant <value = float {0}> ()  one = Constant <value = float {1}> ()
    root = Constant <value = float {2.83}> ()  low = Constant <value = float {%s}> ()
    t = Transpose <perm = [0, 1, 3, 2]> (key)  raw = MatMul(q, t)  s = Div(raw, root)
    %s  y = MatMul(p, v)
}"""
TERM = "term = Where(m, zero, low) "
FORMS = {
    "where": "n = Not(m)  w = Where(n, low, s)  p = Softmax(w)",
    "scaled after the mask": "w = Where(m, s, low)  u = Div(w, root)  p = Softmax(u)",
    "added": TERM + "w = Add(term, s)  p = Softmax(w)",
    "guarded": TERM + "w = Add(s, term)  u = Softmax(w)  bad = IsNaN(u)  p = Where(bad, zero, u)",
    "one minus mask": "f = Cast <to = 1> (m)  o = Sub(one, f)  term = Mul(o, low)  w = Add(s, term)  p = Softmax(w)",
    "in a position bias": TERM + "bias = Add(pos, term)  w = Add(s, bias)  p = Softmax(w)",
    "after a position bias": TERM + "u = Add(s, pos)  w = Add(u, term)  p = Softmax(w)",
    "no mask": "p = Softmax(s)",
    "where, then added": "u = Where(m, s, low)  w = Add(u, pos)  p = Softmax(w)",
}


def make_feeds(query_count, key_count):
    rng = np.random.default_rng(0)
    shapes = {
        "q": (2, 2, query_count, 8),
        "key": (2, 2, key_count, 8),
        "v": (2, 2, key_count, 8),
        "pos": (1, 2, query_count, key_count),
    }
    causal = np.arange(key_count) <= np.arange(key_count - query_count, key_count)[:, None]
    left_padding = np.arange(key_count) >= np.array([0, key_count // 2]).reshape(
        2, 1, 1, 1
    )  # its first rows are fully masked
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()} | {
        "m": causal & left_padding
    }


@pytest.mark.parametrize("fill", ["-inf", "-3.4028235e38", "-10000"])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_mask_form_matches_source(form, fill):
    model = parse_model(MODEL_TEMPLATE % (fill, form))
    assert "onnxmask_MaskedAttention" in list_op_types(onnxmask.convert(model, "fast", verify=False))
    source, converted = create_session(model), create_converted_sessions(model, target="fast")
    for (query_count, key_count), special_value in itertools.product(
        [(150, 150), (1, 70), (5, 5)], [0, np.nan, np.inf]
    ):
        feeds = make_feeds(query_count, key_count)
        feeds["key"][0, 0, -1, 0] += special_value
        feeds["v"][1, 1, 0, 3] += special_value
        for session in converted:
            np.testing.assert_allclose(
                run_session(session, feeds)[0], run_session(source, feeds)[0], atol=2e-3 if fill == "-10000" else 1e-5
            )


STANDARD_CASES = {
    "no mask": ("float[b, 2, n, 8] q, float[b, 2, k, 8] key", "y = Attention(q, key, key)"),
    "causal": (
        "float[b, 2, n, 8] q, float[b, 2, k, 8] key, float[b, 2, k, 8] v",
        "y = Attention <is_causal = 1> (q, key, v)",
    ),
    "bool mask": (
        "float[b, 2, n, 8] q, float[b, 2, k, 8] key, float[b, 2, k, 4] v, bool[b, 1, n, k] m",
        "y = Attention <scale = 0.3> (q, key, v, m)",
    ),
    "float mask": (
        "float[b, 2, n, 8] q, float[b, 1, k, 8] key, float[b, 1, k, 8] v, float[n, k] m",
        "y = Attention <is_causal = 1> (q, key, v, m)",
    ),
    "grouped heads": (
        "float[b, 6, n, 8] q, float[b, 2, k, 8] key, float[b, 2, k, 8] v, bool[b, 6, n, k] m",
        "y = Attention(q, key, v, m)",
    ),
    "rank 3": (
        "float[b, n, 32] q, float[b, k, 16] key, float[b, k, 16] v",
        "t = Attention <is_causal = 1, q_num_heads = 4, kv_num_heads = 2> (q, key, v)  y = Unsqueeze(t, axis)",
    ),
    "cache": (
        "float[b, 2, n, 8] q, float[b, 2, n, 8] key, float[b, 2, n, 8] v, float[b, 2, 9, 8] old",
        't, a, c = Attention <is_causal = 1> (q, key, v, "", old, old)  y = Concat <axis = 2> (t, a, c)',
    ),
}


@pytest.mark.skipif(get_max_opset() < 24, reason="this onnxruntime has no Attention")
@pytest.mark.parametrize("case", STANDARD_CASES.values(), ids=STANDARD_CASES)
def test_standard_operator_is_replaced(case):
    model = parse_model("g (%s) => (float[?, ?, ?, ?] y) { axis = Constant <value = int64[1] {0}> ()  %s }" % case, 24)  # noqa: UP031
    report = onnxmask.convert(model, "fast").report
    assert (report.applied["standard_attention"], report.verification.verified) == (1, True)


class ScaledDotProductAttention(torch.nn.Module):
    def forward(self, q, k, v, mask):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_pytorch_sdpa_is_fused(dynamo, tmp_path):
    feeds = dict(zip(["q", "k", "v", "mask"], map(make_feeds(90, 100).get, ["q", "key", "v", "m"]), strict=True))
    arguments = tuple(map(torch.tensor, feeds.values()))
    torch.onnx.export(
        ScaledDotProductAttention().eval(),
        arguments,
        tmp_path / "sdpa.onnx",
        input_names=list(feeds),
        dynamo=dynamo,
        verbose=False,
    )
    session = onnxmask.InferenceSession(tmp_path / "sdpa.onnx")
    assert not {"Softmax", "MatMul", "Transpose", "IsNaN"} & session.report.after.keys()
    np.testing.assert_allclose(
        session.run(None, feeds)[0], run_session(create_session(tmp_path / "sdpa.onnx"), feeds)[0], atol=1e-5
    )


def assert_fuses(model, feeds, operator, removed_ops=()):
    op_types = list_op_types(onnxmask.convert(model, "fast", verify=False))
    assert f"onnxmask_{operator}" in op_types
    assert not {name.removeprefix("onnxmask_") for name in op_types} & {"Softmax", *removed_ops}
    for session in create_converted_sessions(model, target="fast"):
        for actual, expected in zip(
            run_session(session, feeds), run_session(create_session(model), feeds), strict=True
        ):
            np.testing.assert_allclose(actual, expected, atol=2e-5, strict=True)


DECODER = """g (float[b, 6, n, 8] q, float[b, 2, n, 8] key, float[b, 2, n, 8] v, float[b, 2, p, 8] old_key,
    float[b, 2, p, 8] old_v, float[b, 1, n, k] bias) => (float[b, 6, n, 8] y %s)
    <int64[1] two = {2}, int64[5] thrice = {1, 1, 3, 1, 1}, int64[4] merged = {0, 6, -1, 8}> {
    keys = Concat <axis = 2> (old_key, key)  values = Concat <axis = -2> (old_v, v)
    k1 = Unsqueeze(keys, two)  k2 = Expand(k1, thrice)  k3 = Reshape(k2, merged)
    v1 = Unsqueeze(values, two)  v2 = Expand(v1, thrice)  v3 = Reshape(v2, merged)
    t = Transpose <perm = [0, 1, 3, 2]> (k3)  s = MatMul(q, t)  w = Add(s, bias)  p = Softmax(w)  y = MatMul(p, v3)
}"""


@pytest.mark.parametrize(("new", "past"), [(1, 130), (3, 1), (1, 0), (40, 100), (5, 0)])
def test_grouped_heads_and_a_cache_are_read_in_place(new, past):
    rng = np.random.default_rng(0)
    shapes = {"q": (6, new, 8), "bias": (1, new, past + new)}
    shapes |= {"key": (2, new, 8), "v": (2, new, 8), "old_key": (2, past, 8), "old_v": (2, past, 8)}
    feeds = {name: rng.standard_normal((2, *shape), np.float32) for name, shape in shapes.items()}
    assert_fuses(parse_model(DECODER % ""), feeds, "CachedAttention", ["Expand"])
    assert_fuses(parse_model(DECODER % ", float[b, 2, k, 8] keys"), feeds, "MaskedAttention", ["Expand"])


LENGTHS = np.array([70, 0, 31], np.int32)
CONTRIB_MASKS = {
    "int32[b] m": LENGTHS,
    "int32[b, n] m": (np.arange(70)[::-1] < LENGTHS[:, None]).astype(np.int32),
    "int32[b, n, n] m": np.random.default_rng(0).integers(0, 2, (3, 70, 70), np.int32),
}


@pytest.mark.parametrize("mask", CONTRIB_MASKS)
@pytest.mark.parametrize(
    "node",
    [
        "Attention <num_heads = 2, mask_filter_value = -30.0> (x, w, c, m)",
        "Attention <num_heads = 2, qkv_hidden_sizes = [4, 4, 16], scale = 0.2, mask_filter_value = -3e38> "
        '(x, w, c, m, "", pos)',
        "Attention <num_heads = 4, unidirectional = 1, mask_filter_value = -30.0> (x, w, c, m)",
        "MultiHeadAttention <num_heads = 2, mask_filter_value = -30.0> (x, z, z, c, m, pos)",
        'MultiHeadAttention <num_heads = 2, unidirectional = 1, mask_filter_value = -30.0> (x, z, z, "", m)',
    ],
)
def test_onnxruntime_operators_are_fused(node, mask):
    inputs = f"float[b, n, 8] x, float[b, n, 8] z, float[8, 24] w, float[24] c, float[1, 2, n, n] pos, {mask}"
    rng = np.random.default_rng(0)
    shapes = {"x": (3, 70, 8), "z": (3, 70, 8), "w": (8, 24), "c": (24,), "pos": (1, 2, 70, 70)}
    feeds = {name: rng.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()}
    model = parse_model(f"g ({inputs}) => (float[b, n, ?] y) {{ y = com.microsoft.{node} }}")
    assert_fuses(model, feeds | {"m": CONTRIB_MASKS[mask]}, "MaskedAttention", ["Attention", "MultiHeadAttention"])


@pytest.mark.parametrize("dynamo", [True, False])
def test_deberta_relative_bias_is_fused(dynamo, tmp_path):
    path = families.export_model(
        families.Transformer.from_config("deberta-v2", "tokens", "eager"), tmp_path / "m.onnx", dynamo
    )
    mask = (np.arange(110) < np.array([[110], [40]])).astype(np.int64)
    assert_fuses(path, {"ids": mask * 7 + np.arange(110) % 50, "mask": mask}, "MaskedAttention")


def test_onnxruntime_does_not_fuse_skip_normalization_in_fast_model(tmp_path):
    path = families.export_model(
        families.Transformer.from_config("bert", "tokens", "eager"), tmp_path / "m.onnx", False
    )
    feeds = {"ids": np.ones((1, 9), np.int64), "mask": np.ones((1, 9), np.int64)}
    session = create_session(onnxmask.convert(path, "fast", verify=False), kernels=True, profile=tmp_path / "profile")
    run_session(session, feeds)
    profile = Path(session.end_profiling()).read_text(encoding="utf-8")
    assert ('"LayerNormalization"' in profile, "SkipLayerNormalization" in profile) == (True, False)


@pytest.mark.parametrize(("scale", "is_fused"), [("<scale = 0.3>", True), ("", False)])
def test_unknown_head_size_requires_scale_attribute(scale, is_fused):
    model = parse_model(
        f"""g (float[b, h, n, d] q, float[b, h, k, d] key, float[b, h, k, d] v, bool[b, 1, n, k] m)
        => (float[b, h, n, d] y) {{ y = Attention {scale} (q, key, v, m) }}""",
        23,
    )
    converted = onnxmask.convert(model, "fast")
    assert ("Attention" not in list_op_types(converted)) == is_fused
    feeds = {name: x for name, x in make_feeds(5, 9).items() if name != "pos"} | {
        "m": np.tri(5, 9, dtype=bool)[None, None].repeat(2, 0)
    }
    np.testing.assert_allclose(
        create_session(converted.model).run(None, feeds)[0], create_session(model).run(None, feeds)[0], atol=1e-6
    )


def test_heads_merged_by_input_dims_run_on_empty_batch():
    sizes = "  ".join(
        f"i{n} = Constant <value = int64 {{{n}}}> ()  g{n} = Gather(s, i{n})  d{n} = Unsqueeze(g{n}, axes)"
        for n in range(3)
    )
    model = parse_model(
        """g (float[b, n, 16] x) => (float[b, n, 16] y) <int64[1] axes = {0}, int64[2] heads = {2, 8}> {
        s = Shape(x)  %s
        split = Concat <axis = 0> (d0, d1, heads)  r = Reshape(x, split)
        q = Transpose <perm = [0, 2, 1, 3]> (r)  k = Transpose <perm = [0, 2, 3, 1]> (r)
        scores = MatMul(q, k)  p = Softmax(scores)  o = MatMul(p, q)  t = Transpose <perm = [0, 2, 1, 3]> (o)
        joined = Concat <axis = 0> (d0, d1, d2)  y = Reshape(t, joined)
    }""".replace("%s", sizes)
    )
    converted = onnxmask.InferenceSession(model)
    assert "masked_attention" in converted.report.applied
    assert converted.run(None, {"x": np.zeros((0, 3, 16), np.float32)})[0].shape == (0, 3, 16)
