"""The references for --unpad and --pad-to, quantized models, and failures that both models share."""

import numpy as np
import onnx
import pytest

import onnxmask
from onnxmask.model.loading import load_model
from onnxmask.verification.inputs import length_limits
from onnxmask.verification.inspection import inspect_model
from onnxmask.verification.reference.real_tokens import select_element_masks
from onnxmask.verification.reference.unrounding import remove_rounding
from tests.converter.verification.encoders import MASKED_SUM, add_random_weights, build_encoder, quantize_model
from tests.support import parse_model, run_cli, run_model, to_proto

LAYOUTS = {
    "tokens first": "y = Transpose <perm = [1, 0, 2]> (hidden)",
    "features first": "y = Transpose <perm = [0, 2, 1]> (hidden)",
    "batch and tokens merged": "y = Reshape(hidden, rows)",
    "one value for each token": "y = ReduceSum <keepdims = 0> (hidden, axis_2)",
    "zeros at real tokens": "y = Relu(hidden)",
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_zeroed_output_is_verified_in_each_layout(layout):
    report = onnxmask.convert(build_encoder(LAYOUTS[layout], layer_count=1), unpad=True).report
    assert (report.zeroed_outputs, report.verification.verified) == (["y"], True)


@pytest.mark.parametrize("seed", range(20))
def test_element_mask_matches_numpy_in_random_layouts(seed):
    random = np.random.default_rng(seed)
    sizes = random.integers(1, 6, 3)
    is_real = random.random(sizes[:2]) < 0.5
    permutation, split = random.permutation(3), random.integers(0, 3)
    is_kept = np.broadcast_to(is_real[..., None], sizes).transpose(permutation)
    is_kept = is_kept.reshape(*is_kept.shape[:split], -1)
    expected = random.uniform(1, 2, is_kept.shape)
    masks = select_element_masks({"y": expected}, {"y": expected * is_kept}, {"y": [is_real]})
    np.testing.assert_array_equal(masks["y"], is_kept)


def test_report_names_zeroed_outputs_without_verification(tmp_path):
    model = build_encoder(MASKED_SUM)
    model.graph.output.extend(value for value in model.graph.value_info if value.name in ("x1", "hidden"))
    line = "zero at masked positions: 'x1', 'hidden'."
    assert line in str(onnxmask.InferenceSession(model, unpad=True).report)
    onnx.save(model, tmp_path / "model.onnx")
    assert (
        line
        in run_cli("convert", tmp_path / "model.onnx", "-o", tmp_path / "out.onnx", "--unpad", "--no-verify").stdout
    )
    assert "masked positions" not in str(onnxmask.convert(build_encoder(MASKED_SUM), verify=False, unpad=True).report)


def test_verify_accepts_a_model_that_unpad_declined():
    model = build_encoder(mask_value=-20)
    assert onnxmask.verify(model, model, unpad=True).verified


@pytest.mark.parametrize(
    ("operator", "mask"),
    [
        ("Attention <num_heads = 2> (x, w_qkv, b_qkv, index)", "Cast <to = 6> (mask)"),
        ("Attention <num_heads = 2> (x, w_qkv, b_qkv, index)", "ReduceSum <keepdims = 0> (flags, axis_1)"),
        ("MultiHeadAttention <num_heads = 2> (q, x, x, , index)", "Cast <to = 6> (mask)"),
    ],
)
def test_unpadding_of_fused_attention_is_verified(operator, mask):
    model = parse_model(f"""g (int64[b, t] ids, int64[b, t] mask) => (float[b, t, 16] y) <int64[1] axis_1 = {{1}}> {{
        x = Gather(table, ids)  q = MatMul(x, wo)  flags = Cast <to = 6> (mask)  index = {mask}
        context = com.microsoft.{operator}  projected = MatMul(context, wo)  y = Add(projected, q)
    }}""")
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    add_random_weights(model, table=(50, 16), w_qkv=(16, 48), b_qkv=(48,), wo=(16, 16))
    report = onnxmask.convert(model, unpad=True).report
    assert (report.zeroed_outputs, report.verification.verified) == (["y"], True)


def test_decoder_output_may_not_be_zeroed_by_the_encoder_mask():
    text = """g (int64[b, t] ids, bool[b, t] mask, int64[b, t] targets, bool[b, t] target_mask) => (float[b, t, 16] y)
        <float low = {-1e9}, float zero = {0}, int64[1] axis_1 = {1}, int64[1] axis_2 = {2}> {
        memory = Gather(table, ids)  x = Gather(table, targets)  q = MatMul(x, wq)
        k = Transpose <perm = [0, 2, 1]> (x)  s = MatMul(q, k)  keep = Unsqueeze(target_mask, axis_1)
        masked = Where(keep, s, low)  p = Softmax(masked)  h = MatMul(p, x)
        memory_k = Transpose <perm = [0, 2, 1]> (memory)  cross_s = MatMul(h, memory_k)
        cross_keep = Unsqueeze(mask, axis_1)  cross_masked = Where(cross_keep, cross_s, low)
        cross_p = Softmax(cross_masked)  context = MatMul(cross_p, memory)  out = MatMul(context, wq)  %s
    }"""

    def build_model(mask_name=None):
        ending = (
            f"shown = Unsqueeze({mask_name}, axis_2)  y = Where(shown, out, zero)" if mask_name else "y = Identity(out)"
        )
        return add_random_weights(parse_model(text % ending), table=(50, 16), wq=(16, 16))

    assert onnxmask.verify(build_model(), build_model("target_mask"), unpad=True).verified
    with pytest.raises(onnxmask.MismatchError):
        onnxmask.verify(build_model(), build_model("mask"), unpad=True)


@pytest.mark.parametrize(
    ("node", "shape", "expected"),
    [
        ("RotaryEmbedding <num_heads = 2> (x, table, table, ids)", (300, 4), [300]),
        ("Gather(table, position_ids)", (300, 4), [300]),
        ("Gather(table, ids)", (300, 4), []),
        ("Slice(table, start, length)", (300,), [300]),
    ],
)
def test_length_limits_are_the_sizes_of_position_tables(node, shape, expected):
    model = parse_model(
        f"""g (float[b, t, 16] x, int64[b, t] ids, int64[b, t] position_ids) => (float[] y) <int64[1] start = {{0}}> {{
        length = Shape <start = 1> (ids)  y = {node} }}""",
        23,
    )
    assert (
        length_limits.find_length_limits(inspect_model(load_model(add_random_weights(model, table=shape))).model)
        == expected
    )


def test_limit_beyond_the_token_budget_is_reported(monkeypatch):
    monkeypatch.setattr(length_limits, "get_token_budget", lambda model: 100)
    detail = onnxmask.convert(build_encoder(layer_count=1), unpad=True).report.verification.detail
    assert "no batch had more tokens than the 200 rows" in detail


@pytest.mark.parametrize("scheme", ["dynamic", "dynamic attention", "QDQ", "QOperator"])
def test_unrounded_model_is_closer_to_the_float_model_and_has_no_rounding(scheme, tmp_path):
    model = build_encoder(layer_count=1)
    quantized = quantize_model(model, tmp_path, scheme, ["MatMul"], "QUInt8")
    unrounded = remove_rounding(load_model(quantized))
    assert not unrounded.unsupported_operators
    assert {"MatMulInteger", "QLinearMatMul"}.isdisjoint(node.op_type for node in unrounded.model.graph)
    feeds = {"ids": np.random.default_rng(0).integers(0, 50, (1, 12)), "mask": np.ones((1, 12), np.int64)}
    expected, rounded, actual = (
        run_model(variant, feeds)[0] for variant in (model, quantized, to_proto(unrounded.model))
    )
    assert np.linalg.norm(actual - expected) < np.linalg.norm(rounded - expected)


def test_error_smaller_than_the_quantization_error_is_caught(tmp_path):
    source = quantize_model(build_encoder(), tmp_path, "dynamic")
    wrong = to_proto(onnxmask.convert(source, verify=False, unpad=True))
    gain = next(tensor for tensor in wrong.graph.initializer if tensor.name == "gain")
    gain.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(gain) * np.float32(1.001), "gain"))
    with pytest.raises(onnxmask.MismatchError, match="rounding of quantized activations removed"):
        onnxmask.verify(source, wrong, unpad=True)


@pytest.mark.parametrize(("scheme", "dtype"), [("QDQ", "QInt8"), ("QOperator", "QUInt8")])
@pytest.mark.parametrize("options", [{}, {"unpad": True}, {"target": "fast"}], ids=str)
def test_repair_of_statically_quantized_mask_is_verified(scheme, dtype, options, tmp_path):
    source = quantize_model(build_encoder(width=32, mask_value=-1e9), tmp_path, scheme, dtype=dtype)
    report = onnxmask.convert(source, **options).report
    assert ("unquantized_mask" in report.applied, report.verification.verified) == (True, True)


SELECTION = "g (float[n, 4] x, bool[n] m) => (float[?, ?] y %s) { rows = Compress <axis = 0> (x, m)  %s }"
PADDED = """zeros = Constant <value = float[2, 4] {0, 0, 0, 0, 0, 0, 0, 0}> ()  long = Concat <axis = 0> (rows, zeros)
    start = Constant <value_ints = [0]> ()  end = Constant <value_ints = [%d]> ()  y = Slice(long, start, end)
    shape = Shape(rows)  first = Constant <value_int = 0> ()  y_count = Gather(shape, first)"""


def verify_padded(body, **options):
    source = parse_model(SELECTION % ("", "y = Identity(rows)"))
    return onnxmask.verify(source, parse_model(SELECTION % (", int64 y_count", body)), **options)


def test_padded_output_without_rows_is_a_mismatch():
    with pytest.raises(onnxmask.MismatchError, match=r"is float32\[0, 4\], not float32\[1, 4\]"):
        verify_padded(PADDED % 0)


def test_padded_output_must_have_the_rows_that_pad_to_gives():
    assert "padded outputs have 2 rows" in verify_padded(PADDED % 2).detail
    assert verify_padded(PADDED % 2, pad_to=2).verified
    with pytest.raises(onnxmask.MismatchError, match=r"is float32\[1, 4\], not float32\[2, 4\]"):
        verify_padded(PADDED % 1, pad_to=2)


def test_truncated_static_axis_is_a_mismatch_despite_a_count():
    body = """start = Constant <value_ints = [0]> ()  one = Constant <value_ints = [1]> ()
        y = Slice(rows, start, one, one)  y_count = Constant <value_int = 4> ()"""
    with pytest.raises(onnxmask.MismatchError):
        verify_padded(body)


def test_padded_outputs_must_have_one_size():
    source = parse_model("g (float[n] x, bool[n] m) => (float[?] y, float[?] z) { y = Compress(x, m)  z = Neg(y) }")
    wrong = to_proto(onnxmask.convert(source, pad_to=4, verify=False))
    next(node for node in wrong.graph.node if "z" in node.output).output[0] = "long"
    wrong.graph.node.extend(
        parse_model("g () => (float[2] z) { i = Constant <value_ints = [0, 1]> ()  z = Gather(long, i) }").graph.node
    )
    wrong.graph.output[1].type.tensor_type.shape.dim[0].dim_value = 2
    with pytest.raises(onnxmask.MismatchError, match=r"'z' is float32\[2\], not float32\[4\]"):
        onnxmask.verify(source, wrong)


def test_unrepaired_reshape_of_an_empty_selection_is_a_mismatch():
    body = "shape = Constant <value_ints = [0, -1, 2]> ()  cube = Reshape(rows, shape)  y = Flatten(cube)"
    model = parse_model(SELECTION % ("", body))
    with pytest.raises(onnxmask.MismatchError, match=r"shape \[0,4\] cannot be reshaped"):
        onnxmask.verify(model, model)


def test_failure_of_both_models_on_an_empty_selection_is_not_verified():
    body = 'pads = Constant <value_ints = [1, 0, 1, 0]> ()  y = Pad <mode = "edge"> (rows, pads)'
    model = parse_model(SELECTION % ("", body))
    verification = onnxmask.verify(model, model)
    assert not verification.verified
    assert "both models fail when a selection is empty" in str(verification)


def test_first_row_of_an_empty_selection_is_a_rejected_input():
    model = parse_model(SELECTION % ("", "first = Constant <value_ints = [0]> ()  y = Gather(rows, first)"))
    verification = onnxmask.verify(model, model)
    assert (verification.verified, verification.rejected > 0) == (True, True)
