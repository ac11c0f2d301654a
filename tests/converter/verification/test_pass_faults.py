"""Faults in the code of a rule or a pass do not reach the reference, so verification catches each."""

import numpy as np
import pytest

import onnxmask
from onnxmask.operators.common import masks
from onnxmask.passes.static_shapes import rewrite as padding
from onnxmask.passes.static_shapes.rows import PaddedAxis
from onnxmask.rules.recognize import mask_values
from tests.converter.verification import pass_faults
from tests.converter.verification.encoders import MASKED_SUM, POSITION_COUNT, build_encoder, quantize_model
from tests.converter.verification.pass_faults import patch_result
from tests.support import parse_model

VALUE_FAULTS = [
    pass_faults.swap_two_rows,
    pass_faults.drop_attention_mask,
    pass_faults.shift_token_indices,
    pass_faults.merge_sequences,
]
TOKEN_FAULTS = [
    pass_faults.mask_every_token,
    pass_faults.mask_one_real_token,
    pass_faults.invert_real_tokens,
    pass_faults.keep_masked_tokens,
    pass_faults.omit_zeroed_outputs_from_report,
]


def assert_fault_is_caught(model, match=None, **options):
    with pytest.raises(onnxmask.MismatchError, match=match) as raised:
        onnxmask.convert(model, **options)
    return raised.value


@pytest.mark.parametrize("inject_fault", [*VALUE_FAULTS, *TOKEN_FAULTS])
def test_unpad_fault_is_caught_and_attributed(inject_fault, monkeypatch):
    inject_fault(monkeypatch)
    assert assert_fault_is_caught(build_encoder(), unpad=True).rule == "unpad"


@pytest.mark.parametrize("inject_fault", [pass_faults.mask_every_token, pass_faults.mask_one_real_token])
def test_verify_catches_unpad_fault_that_is_still_in_the_pass(inject_fault, monkeypatch):
    inject_fault(monkeypatch)
    result = onnxmask.convert(build_encoder(), verify=False, unpad=True)
    with pytest.raises(onnxmask.MismatchError, match=r"it is 0\.0, not"):
        onnxmask.verify(build_encoder(), result.model, unpad=True)


@pytest.mark.parametrize("inject_fault", [*VALUE_FAULTS, pass_faults.mask_one_real_token])
def test_fault_in_default_unpadding_is_caught(inject_fault, monkeypatch):
    model = build_encoder("last = Neg(step)  y = Gather <axis = 1> (hidden, last)")
    inject_fault(monkeypatch)
    assert assert_fault_is_caught(model, target="fast").rule == "unpad"


@pytest.fixture(scope="module", params=["dynamic", "dynamic attention", "QDQ"])
def quantized_encoder(request, tmp_path_factory):
    return quantize_model(build_encoder(), tmp_path_factory.mktemp("quantized"), request.param, ["MatMul"])


def test_quantized_model_is_verified_within_float_tolerance(quantized_encoder):
    report = onnxmask.convert(quantized_encoder, unpad=True).report
    assert (report.zeroed_outputs, report.verification.verified) == (["y"], True)
    assert report.verification.allowance <= 1e-4


@pytest.mark.parametrize("inject_fault", [pass_faults.swap_two_rows, pass_faults.mask_one_real_token])
def test_unpad_fault_in_quantized_model_is_caught(inject_fault, quantized_encoder, monkeypatch):
    inject_fault(monkeypatch)
    assert_fault_is_caught(quantized_encoder, unpad=True)


@pytest.mark.parametrize("options", [{"unpad": True}, {"target": "fast"}], ids=str)
def test_limit_on_packed_length_is_exceeded(options, monkeypatch):
    model = build_encoder(MASKED_SUM)
    pass_faults.limit_packed_length(monkeypatch, POSITION_COUNT)
    error = assert_fault_is_caught(model, "where the source runs|though the source.s can", **options)
    assert error.inputs["mask"].shape[1] <= POSITION_COUNT < error.inputs["mask"].sum()


MASKINGS = [
    "logits = Where(keep, scores, mask_value)",
    "bias = Where(keep, zero, mask_value)  logits = Add(scores, bias)",
    "hide = Not(keep)  flags = Cast <to = 1> (hide)  bias = Mul(flags, mask_value)  logits = Add(scores, bias)",
]


def build_attention(masking):
    return parse_model(f"""g (float[b, t, 4] x, bool[b, 1, t] keep) => (float[b, t, 4] y)
        <float mask_value = {{-1e9}}, float zero = {{0}}> {{
        keys = Transpose <perm = [0, 2, 1]> (x)  scores = MatMul(x, keys)  {masking}
        weights = Softmax(logits)  y = MatMul(weights, x)
    }}""")


@pytest.mark.parametrize("masking", MASKINGS)
@pytest.mark.parametrize(("factor", "target"), [(0.01, "standard"), (0.01, "fast"), (0, "fast"), (10, "standard")])
def test_wrong_mask_value_is_caught(masking, factor, target, monkeypatch):
    options = {"mask_value": -30, "target": target}
    assert onnxmask.convert(build_attention(masking), **options).report.verification.verified
    clamp = mask_values._MaskValueCloner.clamp_mask_value
    monkeypatch.setattr(
        mask_values._MaskValueCloner, "clamp_mask_value", lambda *args, **kwargs: clamp(*args, **kwargs) * factor
    )
    assert_fault_is_caught(build_attention(masking), **options)


def test_mask_that_keeps_its_old_value_is_caught(monkeypatch):
    monkeypatch.setattr(mask_values, "find_masked_elements", lambda array: np.zeros(array.shape, bool))
    assert_fault_is_caught(build_attention(MASKINGS[1]), mask_value=-30)


def test_scale_that_is_taken_for_a_mask_is_caught(monkeypatch):
    model = build_attention("factor = Constant <value_float = -25.0> ()  logits = Mul(scores, factor)")
    monkeypatch.setattr(mask_values.paths, "is_indicator", lambda *_: True)
    assert_fault_is_caught(model, mask_value=-2)


def swap_padded_rows(monkeypatch):
    patch_result(
        monkeypatch, PaddedAxis, "find_first_rows", lambda indices, self, _: self.builder.Gather(indices, [1, 0, 2, 3])
    )


def drop_last_padded_row(monkeypatch):
    patch_result(
        monkeypatch, PaddedAxis, "find_first_rows", lambda indices, self, _: self.builder.Gather(indices, [0, 1, 2])
    )


def pad_with_ones(monkeypatch):
    patch_result(monkeypatch, masks, "build_zero_slice", lambda zeros, builder, *_: builder.Exp(zeros))


def clamp_row_count(monkeypatch):
    patch_result(
        monkeypatch, padding, "_build_padded_output", lambda pair, state, *_: (pair[0], state.builder.Min(pair[1], 4))
    )


def zero_padded_output(monkeypatch):
    def subtract_itself(pair, state, *_):
        return state.builder.Sub(pair[0], pair[0]), pair[1]

    patch_result(monkeypatch, padding, "_build_padded_output", subtract_itself)


@pytest.mark.parametrize(
    "inject_fault", [swap_padded_rows, drop_last_padded_row, pad_with_ones, clamp_row_count, zero_padded_output]
)
def test_pad_to_fault_is_caught(inject_fault, monkeypatch):
    model = parse_model(
        "g (float[n, 3] x, bool[n] m) => (float[?, 3] y) { rows = Compress <axis = 0> (x, m)  y = Neg(rows) }"
    )
    assert onnxmask.convert(model, pad_to=4).report.verification.verified
    inject_fault(monkeypatch)
    assert assert_fault_is_caught(model, pad_to=4).rule == "pad_to"
