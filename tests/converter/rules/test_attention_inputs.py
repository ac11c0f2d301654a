"""Inputs that the Attention specification allows but onnxruntime rejects."""

import numpy as np
import pytest

import onnxmask
from tests.support import BFLOAT16, CONFIGS, create_converted_sessions, list_op_types, parse_model, run_session

RNG = np.random.default_rng(0)
Q, PAST = RNG.normal(size=(2, 2, 2, 20, 8)).astype(np.float32)
SIZES = {"b": 2, "s": 20, "t": 40}


def compute_attention(keys, mask):
    mask = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    weights = np.exp(Q @ keys.swapaxes(2, 3) / 8**0.5 + mask)
    return weights / weights.sum(-1, keepdims=True) @ keys


def make_mask(dims, dtype):
    mask = RNG.normal(size=[SIZES.get(dim) or int(dim) for dim in dims.split(", ") if dim])
    if dtype == "float":
        return np.asarray(mask, np.float32)
    return np.asarray((mask > 0) | (np.arange(mask.shape[-1]) == 0))


def assert_repaired(source, feeds, expected, tolerance=1e-5):
    assert any(str(finding.kind).startswith("fails") and finding.fixed for finding in onnxmask.check(source))
    assert onnxmask.convert(source, inputs=feeds).report.verification.verified
    for config in CONFIGS:
        for session in create_converted_sessions(source, **config):
            np.testing.assert_allclose(run_session(session, feeds)[0].astype(float), expected, atol=tolerance)


@pytest.mark.parametrize("dtype", ["float", "bool"])
@pytest.mark.parametrize("dims", ["b, 2, 1, s", "1, s", "s", "b, 1, s, 1", "1"])
def test_broadcast_mask_is_expanded(dims, dtype):
    source = parse_model(
        f"g (float[b, 2, s, 8] q, {dtype}[{dims}] m) => (float[b, 2, s, 8] y) {{ y = Attention(q, q, q, m) }}", 23
    )
    mask = make_mask(dims, dtype)
    assert_repaired(source, {"q": Q, "m": mask}, compute_attention(Q, mask))


@pytest.mark.parametrize("dims", ["b, 1, 1, t", "s, 1"])
def test_mask_is_expanded_for_rank_3_inputs_with_past_keys(dims):
    source = parse_model(
        f"""g (float[b, s, 16] q, float[b, 2, p, 8] past, float[{dims}] m) => (float[b, s, 16] y) {{
            y, keys, values = Attention <q_num_heads = 2, kv_num_heads = 2> (q, q, q, m, past, past) }}""",
        23,
    )
    mask = make_mask(dims, "float")
    merged_query, expected = (
        x.swapaxes(1, 2).reshape(2, 20, 16) for x in (Q, compute_attention(np.concatenate([PAST, Q], 2), mask))
    )
    assert_repaired(source, {"q": merged_query, "past": PAST, "m": mask}, expected)


@pytest.mark.parametrize("dtype", ["float", "bool"])
def test_short_mask_masks_remaining_keys(dtype):
    text = f"g (float[2, 2, 20, 8] q, {dtype}[20, 5] m) => (float[2, 2, 20, 8] y) {{ y = Attention(q, q, q, m) }}"
    mask = make_mask("s, 5", dtype)
    assert_repaired(parse_model(text, 24), {"q": Q, "m": mask}, compute_attention(Q[:, :, :5], mask))


def test_bfloat16_runs_in_float32():
    text = "g (bfloat16[b, 2, s, 8] q, bfloat16[1, s] m) => (bfloat16[b, 2, s, 8] y) { y = Attention(q, q, q, m) }"
    mask = make_mask("1, s", "float")
    assert_repaired(
        parse_model(text, 23), {"q": Q.astype(BFLOAT16), "m": mask.astype(BFLOAT16)}, compute_attention(Q, mask), 0.08
    )


def test_fast_target_does_not_expand_mask_rows():
    text = "g (float[b, 2, s, 8] q, float[b, 1, 1, s] m) => (float[b, 2, s, 8] y) { y = Attention(q, q, q, m) }"
    op_types = list_op_types(onnxmask.convert(parse_model(text, 23), "fast", verify=False))
    assert any(name.startswith("onnxmask") for name in op_types)
    assert not any("Expand" in name for name in op_types)
