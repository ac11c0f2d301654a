"""Decoders as onnxruntime's model builder writes them: GroupQueryAttention, with lengths summed from the mask."""

import numpy as np
import onnx
import pytest

import onnxmask
from tests.converter.passes.unpadding.test_search import get_decline_reasons
from tests.support import create_converted_sessions, create_session, parse_model, run_session

OPERANDS = {
    "separate": "q$ = MatMul(IN, wq)  k$ = MatMul(IN, wk)  v$ = MatMul(IN, wv) | q$, k$, v$",
    "packed": 'qkv$ = MatMul(IN, wqkv) | qkv$, "", ""',
}
WEIGHT_SHAPES = {"table": (20, 32), "wq": (32, 32), "wk": (32, 16), "wv": (32, 16), "wqkv": (32, 64), "wo": (32, 32)}
WEIGHT_SHAPES |= {"gain": (32,), "cos": (160, 8), "sin": (160, 8)}


def build_decoder(operands="separate", attributes="", ending="y = MatMul(normal2, wo)", output="float[b, t, 32] y"):
    projections, inputs = OPERANDS[operands].split("|")
    layers = "".join(
        f"""{projections}  context$, key$, value$ = com.microsoft.GroupQueryAttention
            <num_heads = 2, kv_num_heads = 1, do_rotary = 1 {attributes}>
            ({inputs}, past_key$, past_value$, seqlens, total, cos, sin)
        out$ = MatMul(context$, wo)
        normal{index + 1}, "", "", sum{index + 1} = com.microsoft.SkipSimplifiedLayerNormalization(sum$, out$, gain)
        """.replace("IN", "normal$").replace("$", str(index))
        for index in range(2)
    )
    caches = ", ".join(f"float[b, 1, LENGTH, 16] PREFIX{name}{index}" for index in "01" for name in ("key", "value"))
    pasts = caches.replace("LENGTH", "past").replace("PREFIX", "past_")
    presents = caches.replace("LENGTH", "present").replace("PREFIX", "")
    text = f"""g (int64[b, t] input_ids, int64[b, total] attention_mask, {pasts}) => ({output}, {presents})
        <int64[1] axis = {{1}}, int64 one = {{1}}, int64 last = {{-1}}> {{
        counts = ReduceSum(attention_mask, axis)  ends = Sub(counts, one)  seqlens = Cast <to = 6> (ends)
        dims = Shape(attention_mask)  width = Gather(dims, one)  total = Cast <to = 6> (width)
        sum0 = Gather(table, input_ids)  normal0 = Mul(sum0, gain)
        {layers}  {ending}
    }}"""
    model, rng = parse_model(text), np.random.default_rng(0)
    for name, shape in WEIGHT_SHAPES.items():
        if any(name in node.input for node in model.graph.node):
            model.graph.initializer.append(onnx.numpy_helper.from_array(rng.normal(0, 0.3, shape).astype("f"), name))
    return model


def make_feeds(lengths, sequence_length, total_length, cache_length):
    rng, batch_size = np.random.default_rng(0), len(lengths)
    feeds = {
        f"past_{name}{index}": rng.normal(size=(batch_size, 1, cache_length, 16)).astype("f")
        for index in "01"
        for name in ("key", "value")
    }
    mask = (np.arange(total_length) < np.array(lengths)[:, None]).astype(np.int64)
    return feeds | {"input_ids": rng.integers(0, 20, (batch_size, sequence_length)), "attention_mask": mask}


@pytest.mark.parametrize(("operands", "attributes"), [("separate", ""), ("packed", ", local_window_size = 3")])
def test_prompt_and_decoding_steps_match_source(operands, attributes):
    model = build_decoder(operands, attributes)
    report = onnxmask.convert(model, unpad=True).report
    assert report.verification.verified, report.verification
    assert report.zeroed_outputs == ["y", "key0", "value0", "key1", "value1"]
    assert any("--unpad would skip" in str(finding) for finding in onnxmask.check(model))
    source = create_session(model)
    sessions = [
        session
        for target in ("standard", "fast")
        for session in create_converted_sessions(model, unpad=True, target=target)
    ]
    # First prompts, with an empty and a preallocated cache; then a decoding step, and a second prompt.
    for sizes in (([9, 2, 1], 9, 9, 0), ([4, 7], 7, 7, 12), ([10, 3], 1, 10, 9), ([8], 3, 8, 5)):
        feeds, is_padding = make_feeds(*sizes), np.arange(sizes[1]) >= np.array(sizes[0])[:, None]
        expected_outputs = run_session(source, feeds)
        expected_outputs[0][is_padding] = 0
        for cache in expected_outputs[1:]:
            cache[:, 0, : sizes[1]][is_padding] = 0
        for session in sessions:
            for actual, expected in zip(run_session(session, feeds), expected_outputs, strict=True):
                np.testing.assert_allclose(actual, expected, atol=2e-5, strict=True)


def test_cache_that_is_not_zero_at_padding_is_a_mismatch():
    with pytest.raises(onnxmask.MismatchError):
        onnxmask.verify(build_decoder(), build_decoder(), unpad=True)


def test_selection_of_a_padded_token_is_declined():
    model = build_decoder(ending="y = Gather <axis = 1> (normal2, last)", output="float[b, 32] y")
    assert "node 'y' (Gather) may select padded tokens" in get_decline_reasons(model, unpad=True)


def test_consumer_of_the_cache_is_declined():
    model = build_decoder(ending="y = ReduceSum(key1, axis)", output="float[b, 1, n, 16] y")
    assert "its cache is not traced into node 'y' (ReduceSum)" in get_decline_reasons(model, unpad=True)
