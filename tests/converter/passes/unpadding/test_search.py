"""When the unpadding pass applies and when it declines, on a single layer in ONNX text."""

import dataclasses
import itertools

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnxruntime.transformers import float16

import onnxmask
from onnxmask import pipeline
from onnxmask.passes import PASSES
from onnxmask.rewriter.registry import Region
from tests.converter.passes.unpadding.support import assert_matches_source, make_edge_case_masks
from tests.support import CONFIGS, create_converted_sessions, list_op_types, parse_model, run_session

ADDITIVE_MASKING = "f = Cast <to = 1> (keys)  hide = Sub(one, f)  bias = Mul(hide, low)  masked = Add(scores, bias)"
SELECT_MASKING = "open = Cast <to = 9> (keys)  masked = Where(open, scores, low)"
WEIGHTS = "wide = Unsqueeze(mask, third)  weights = Cast <to = 1> (wide) "
ENDINGS = {
    "first token": "y = Gather <axis = 1> (h, zero)",
    "last column": "last = Constant <value_int = -1> ()  y = Gather <axis = 1> (h, last)",
    "two tokens": "s = Slice(h, start, third, second)  y = ReduceSum <keepdims = 0> (s, second)",
    "masked sum": WEIGHTS + "kept = Mul(h, weights)  y = ReduceSum <keepdims = 0> (kept, second)",
    "masked product": WEIGHTS
    + "row = Transpose <perm = [0, 2, 1]> (weights)  s = MatMul(row, h)  y = Squeeze(s, second)",
    "masked maximum": WEIGHTS
    + "real = Cast <to = 9> (wide)  kept = Where(real, h, low)  y = ReduceMax <keepdims = 0> (kept, second)",
    "attention from a fixed number of queries": "t = Transpose <perm = [0, 2, 1]> (h)  s = MatMul(w1, t) "
    + "on = Cast <to = 9> (keys)  w = Where(on, s, low)  u = Softmax(w)  a = MatMul(u, h) "
    + "y = ReduceSum <keepdims = 0> (a, second)",
    "sum of the padding": WEIGHTS
    + "hidden = Sub(one, weights)  kept = Mul(h, hidden)  y = ReduceSum <keepdims = 0> (kept, second)",
}
PADDING_CONSUMERS = {
    "ReduceMean": "y = ReduceMean <keepdims = 0> (h, second)",
    "CumSum": "c = CumSum(h, second)  y = Gather <axis = 1> (c, zero)",
    "Softmax": "p0 = Softmax <axis = 0> (h)  y = Gather <axis = 1> (p0, zero)",
    "Slice": "s = Slice(h, second, end, second)  y = ReduceMax <keepdims = 0> (s, second)",
}


def build_layer(
    ending=None,
    masking=ADDITIVE_MASKING,
    mask_value=-3e38,
    start="x = Gather(table, ids)",
    first_input="int64[b, t] ids",
    opset=18,
):
    text = f"""g ({first_input}, int64[b, t] mask) => ({"float[b, 8]" if ending else "float[b, t, 8]"} y)
        <float one = {{1}}, float low = {{{mask_value}}}, int64 zero = {{0}},
        int64[1] second = {{1}}, int64[1] third = {{2}}, int64[1] start = {{0}}, int64[1] end = {{1000}}> {{
        {start}  keys = Unsqueeze(mask, second)
        q = MatMul(x, w1)  v = MatMul(x, w2)  k = Transpose <perm = [0, 2, 1]> (x)  scores = MatMul(q, k)
        {masking}  p = Softmax(masked)  mixed = MatMul(p, v)  sum = Add(mixed, x)  h = MatMul(sum, w2)
        {ending or "y = Tanh(h)"}
    }}"""
    model, rng = parse_model(text, opset), np.random.default_rng(0)
    for name, shape in {"table": (20, 8), "w1": (8, 8), "w2": (8, 8), "filter": (8, 8, 3)}.items():
        if name in text:
            model.graph.initializer.append(onnx.numpy_helper.from_array(rng.normal(0, 0.4, shape).astype("f"), name))
    return model


def make_batches(sizes=((6, 9), (6, 140), (1, 1), (0, 4))):
    rng = np.random.default_rng(1)
    return [{"ids": rng.integers(0, 20, size), "mask": make_edge_case_masks(size[1], rng)[: size[0]]} for size in sizes]


def get_decline_reasons(model, **options):
    report = onnxmask.convert(model, verify=False, **options).report
    assert "unpad" not in report.applied
    return " ".join(declined.reason for declined in report.declined if declined.rule == "unpad")


@pytest.mark.parametrize("masking", [ADDITIVE_MASKING, SELECT_MASKING])
@pytest.mark.parametrize("mask_value", [-1e4, -3e38])
def test_real_tokens_keep_their_values_and_padding_is_zero(masking, mask_value):
    model = build_layer(masking=masking, mask_value=mask_value)
    for config in CONFIGS:
        assert_matches_source(model, make_batches(), True, unpad=True, **config)
    assert onnxmask.convert(model, unpad=True).report.verification.verified
    assert (
        get_decline_reasons(model, target="fast") == "--unpad would skip the padded tokens, and 'y' would be zero there"
    )


@pytest.mark.parametrize("ending", ENDINGS)
def test_fast_target_unpads_by_default_if_no_output_changes(ending):
    model = build_layer(ENDINGS[ending])
    assert "onnxmask_PackedAttention" in list_op_types(onnxmask.convert(model, "fast"))
    assert_matches_source(model, make_batches()[:2], False, 1e-4, target="fast")
    assert get_decline_reasons(model).endswith("with the same outputs")
    assert not get_decline_reasons(model, target="fast", skip=["unpad"])


@pytest.mark.parametrize("ending", ["masked sum", "masked product"])
def test_nan_from_fully_masked_sequence_is_preserved(ending):
    model = build_layer(ENDINGS[ending], SELECT_MASKING, mask_value=-np.inf)
    report = onnxmask.convert(model, "fast").report
    assert ("unpad" in report.applied, report.verification.verified) == (True, True)
    assert_matches_source(model, make_batches()[:2], False, 1e-4, target="fast")


@pytest.mark.parametrize("options", [{"target": "fast"}, {"unpad": True}], ids=str)
def test_nan_before_the_layers_is_preserved(options):
    start = """e = Gather(table, ids)  column = Unsqueeze(mask, third)  flags = Cast <to = 1> (column)
        count = ReduceSum(flags, second)  scaled = Div(e, count)  axis = Squeeze(second)  x = CumSum(scaled, axis)"""
    model = build_layer(ENDINGS["masked sum"], start=start)
    assert "unpad" in onnxmask.convert(model, **options).report.applied
    assert_matches_source(model, make_batches()[:1], False, 1e-4, **options)


def test_non_binary_mask_matches_source():
    model, feeds = build_layer(ENDINGS["masked sum"], mask_value=-1e4), make_batches()[0]
    feeds["mask"] = np.random.default_rng(0).integers(-1, 3, (6, 9))
    assert_matches_source(model, [feeds], False, 1e-2, target="fast")


@pytest.mark.parametrize("op_type", PADDING_CONSUMERS)
def test_decline_names_consumer_of_padded_tokens(op_type):
    assert f"({op_type}) reads padded tokens: it " in get_decline_reasons(
        build_layer(PADDING_CONSUMERS[op_type]), unpad=True
    )


def test_nodes_before_convolution_stay_padded():
    start = """e = Gather(table, ids)  m = MatMul(e, w1)  t0 = Transpose <perm = [0, 2, 1]> (m)
        c = Conv <pads = [1, 1]> (t0, filter)  t1 = Transpose <perm = [0, 2, 1]> (c)  x = Add(m, t1)"""
    assert_matches_source(build_layer(start=start), make_batches()[:3], True, unpad=True)


@pytest.mark.parametrize("slice_inputs", ["start, second, second", "start, second, start", "minus, end, second"])
@pytest.mark.parametrize("options", [{"target": "fast"}, {"unpad": True}], ids=str)
def test_broadcast_slice_is_not_used_as_root(slice_inputs, options):
    start = f"""e = Gather(table, ids)  minus = Constant <value_ints = [-1]> ()  part = Slice(e, {slice_inputs})
        m = MatMul(part, w1)  mean = ReduceMean(e, second)  centred = Sub(e, mean)  x = Add(centred, m)"""
    model = build_layer(ENDINGS["first token"], start=start)
    assert "unpad" in onnxmask.convert(model, verify=False, **options).report.applied
    assert_matches_source(model, make_batches()[:3], False, 1e-4, **options)


def test_broadcast_input_is_not_used_as_root():
    start, first_input = "e = Gather(table, ids)  x = Add(style, e)", "float[b, n, 8] style, int64[b, t] ids"
    model, feeds = build_layer(ENDINGS["first token"], start=start, first_input=first_input), make_batches()[0]
    assert_matches_source(model, [feeds | {"style": np.ones((6, 1, 8), np.float32)}], False, 1e-4, target="fast")


def test_report_omits_nodes_created_by_the_pass():
    assert not onnxmask.convert(build_layer(ENDINGS["first token"]), "fast", verify=False).report.declined


def test_small_mask_magnitude_is_declined():
    assert "is above -10,000" in get_decline_reasons(build_layer(mask_value=-20), unpad=True)


def test_attention_with_no_mask_is_declined():
    assert "no graph input masks the keys of node 'p' (Softmax)" in get_decline_reasons(
        build_layer(masking="masked = Identity(scores)"), unpad=True
    )


def test_decline_names_attention_inside_loop():
    model = parse_model("""g (int64 count, float[b, t] x) => (float[n, b, t] y) {
        y = Loop(count, "") <body = body (int64 index, bool before) => (bool after, float[b, t] weights) {
            after = Identity(before)  weights = Softmax(x) }>
    }""")
    reasons = get_decline_reasons(model, unpad=True)
    assert reasons.startswith("node 'weights' (Softmax) is inside node 'y' (Loop), whose body is not analyzed")


def test_weights_as_an_output_are_declined():
    model = build_layer()
    model.graph.output.append(onnx.helper.make_tensor_value_info("p", 1, ["b", "t", "t"]))
    assert "'p' holds attention's" in get_decline_reasons(model, unpad=True)


@pytest.mark.parametrize("padding", [np.nan, np.inf, 1e30, 3.0])
def test_default_unpadding_preserves_effect_of_padding_values(padding):
    float_inputs = {"start": "x = Identity(features)", "first_input": "float[b, t, 8] features"}
    model, mask = build_layer(ENDINGS["first token"], mask_value=-1e9, **float_inputs), make_batches()[0]["mask"]
    features = np.where(mask[..., None], np.random.default_rng(0).normal(size=(6, 9, 8)), padding).astype(np.float32)
    assert "unpad" in onnxmask.convert(model, "fast", verify=False).report.applied
    assert_matches_source(model, [{"features": features, "mask": mask}], False, 1e-4, target="fast")
    small_mask_model = build_layer(ENDINGS["first token"], mask_value=-1e4, **float_inputs)
    assert_matches_source(small_mask_model, [{"features": features, "mask": mask}], False, 2e-3, target="fast")


def test_mask_with_larger_batch_matches_source_or_raises():
    model, feeds = build_layer(ENDINGS["first token"]), make_batches()[0]
    feeds["ids"] = feeds["ids"][:1]
    for session in create_converted_sessions(model, target="fast"):
        with pytest.raises(Exception, match="Reshape"):
            run_session(session, feeds)
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "other"
    assert_matches_source(model, [feeds], False, target="fast")


def test_a_result_that_is_not_zero_at_padding_is_a_mismatch():
    with pytest.raises(onnxmask.MismatchError):
        onnxmask.verify(build_layer(), build_layer(), unpad=True)


def test_bisection_names_faulty_unpadding(monkeypatch):
    unpadding = PASSES["unpad"]

    def find_regions(graph, config):
        for count, region in enumerate(
            result for result in unpadding.find_regions(graph, config) if isinstance(result, Region)
        ):
            assert count == 0, "the search continued although its region was not replaced"
            negated = {old: region.builder.Neg(new) for old, new in region.values.items() if old.is_graph_output()}
            yield dataclasses.replace(region, values={**region.values, **negated})

    monkeypatch.setitem(PASSES, "unpad", dataclasses.replace(unpadding, find_regions=find_regions))
    with pytest.raises(onnxmask.MismatchError) as caught:
        onnxmask.convert(build_layer(ENDINGS["first token"]), "fast")
    assert caught.value.rule == "unpad"


def test_replay_that_stops_before_the_pass_requests_one_region(monkeypatch):
    unpadding, yielded = PASSES["unpad"], []

    def find_regions(graph, config):
        for result in itertools.islice(unpadding.find_regions(graph, config), 3):
            yielded.append(result)
            yield result

    monkeypatch.setitem(PASSES, "unpad", dataclasses.replace(unpadding, find_regions=find_regions))
    replay = pipeline.convert_inlined(ir.from_proto(build_layer()), pipeline.Options(unpad=True, max_steps=0))
    assert (len(yielded), replay.report.applied) == (1, {})


def test_einsum_attention_matches_source():
    model = build_layer()
    for node in model.graph.node:
        if equation := {"scores": "bqd,bdk->bqk", "mixed": "bqk,bkd->bqd", "v": "btd,de->bte"}.get(node.output[0]):
            node.op_type = "Einsum"
            node.attribute.append(onnx.helper.make_attribute("equation", equation))
    assert_matches_source(model, make_batches()[:3], True, unpad=True)


def test_float16_matches_source():
    model = float16.convert_float_to_float16(build_layer(mask_value=-1e4), keep_io_types=True)
    for config in CONFIGS:
        assert_matches_source(model, make_batches()[:3], True, 2e-2, unpad=True, **config)


def test_mask_computed_from_ids_matches_source():
    model = build_layer(ENDINGS["first token"], start="x = Gather(table, ids)  mask = Sign(ids)")
    del model.graph.input[1]
    assert "unpad" in onnxmask.convert(model, "fast").report.applied
    assert_matches_source(
        model, [{"ids": feeds["ids"] * feeds["mask"]} for feeds in make_batches()], False, target="fast"
    )
