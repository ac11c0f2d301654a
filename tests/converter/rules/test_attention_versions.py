"""Compare each version of Attention, and onnxruntime's own attention operators, with stock onnxruntime."""

import os

import numpy as np
import onnx
import pytest

import onnxmask
from tests.support import create_converted_sessions, create_session, list_op_types, parse_model, run_session

CASE_COUNT = int(os.environ.get("ONNXMASK_RANDOM_GRAPHS", "45"))
BATCH_SIZE, QUERY_COUNT = 2, 6
TYPE_NAMES = {"float32": "float", "float16": "float16", "float64": "double", "bool": "bool", "int32": "int32"}


def choose(rng, *choices):
    return choices[rng.integers(len(choices))]


def build_model(node, feeds, opset, dynamic_names=()):
    """Declare each input from its feed. Those in `dynamic_names` get symbolic dims, named by their sizes."""

    def declare(name, array):
        dims = ", ".join(f"n{size}" if name in dynamic_names else str(size) for size in array.shape)
        return f"{TYPE_NAMES[array.dtype.name]}{f'[{dims}]' if dims else ''} {name}"

    query = next(iter(feeds.values()))
    output = f"{TYPE_NAMES[query.dtype.name]}[{', '.join('?' * query.ndim)}] y"
    return parse_model(f"g ({', '.join(map(declare, feeds, feeds.values()))}) => ({output}) {{ {node} }}", opset)


def run_stock(model, feeds):
    """Return None if onnxruntime rejects the model or the feeds."""
    try:
        return run_session(create_session(model), feeds)[0]
    except Exception:
        return None


def assert_sessions_match(model, feeds, expected, tolerance=1e-4):
    for target in ("standard", "fast"):
        for runner in create_converted_sessions(model, target=target):
            np.testing.assert_allclose(run_session(runner, feeds)[0], expected, atol=tolerance, strict=True)


def make_mask(rng, shape, dtype):
    """Mask random keys, and every key of the first row."""
    keep = rng.random(shape) < 0.7
    if len(shape) > 1 and shape[-2] > 1:
        keep[..., 0, :] = False
    if dtype is bool:
        return np.asarray(keep)
    fills = [np.finfo(dtype).min, -np.inf] if dtype != np.float16 else [-np.inf]
    return np.where(keep, rng.normal(size=shape), rng.choice(fills, choose(rng, shape, ()))).astype(dtype)


def expand_mask(mask, key_count, opset):
    """Apply the specification: pad the last axis from opset 24, and broadcast."""
    if opset >= 24 and mask.ndim:
        padding = [(0, 0)] * (mask.ndim - 1) + [(0, key_count - mask.shape[-1])]
        mask = np.pad(mask, padding, constant_values=False if mask.dtype == bool else -np.inf)
    return np.broadcast_to(mask, (*mask.shape[:-2], QUERY_COUNT, key_count)).copy()


@pytest.mark.parametrize("seed", range(CASE_COUNT))
def test_standard_attention_matches_stock(seed):
    rng = np.random.default_rng(seed)
    opset, dtype = 23 + seed % 3, choose(rng, *[np.float32] * 4, np.float16, np.float64)
    key_head_count, past_length = choose(rng, 4, 2, 1), choose(rng, 0, 0, 3)
    key_count = choose(rng, QUERY_COUNT, 9) + past_length
    shapes = {"q": (BATCH_SIZE, 4, QUERY_COUNT, 32), "k": (BATCH_SIZE, key_head_count, key_count - past_length, 32)}
    feeds = {name: rng.normal(size=shape).astype(dtype) for name, shape in shapes.items()}
    attributes = [f"is_causal = {choose(rng, 0, 0, 1)}", *choose(rng, [], [], ["scale = 0.3"], ["softcap = 2.0"])]
    if opset >= 25:
        attributes += choose(rng, [], ["left_window_size = 2"], ["right_window_size = 1"])
    if rng.random() < 0.3:
        feeds = {name: x.swapaxes(1, 2).reshape(BATCH_SIZE, x.shape[2], -1) for name, x in feeds.items()}
        attributes += ["q_num_heads = 4", f"kv_num_heads = {key_head_count}"]
    node = f"y = Attention <{', '.join(attributes)}> (q, k, k, mask)"
    if past_length:
        feeds["past"] = rng.normal(size=(BATCH_SIZE, key_head_count, past_length, 32)).astype(dtype)
        node = node.replace("y =", "y, keys, values =").replace("mask)", "mask, past, past)")
    column_count = choose(rng, key_count, key_count, 1, 4 if opset >= 24 else 1)
    shape = (choose(rng, BATCH_SIZE, 1), choose(rng, 4, 1), choose(rng, QUERY_COUNT, 1), column_count)
    feeds["mask"] = make_mask(rng, shape[choose(rng, 0, 0, 1, 2, 2, 3, 4) :], choose(rng, bool, dtype, dtype))

    model = build_model(node, feeds, opset)
    expected = run_stock(model, feeds)
    assert any(str(finding.kind).startswith("fails") for finding in onnxmask.check(model)) == (expected is None)
    if expected is None:
        expanded_feeds = feeds | {"mask": expand_mask(feeds["mask"], key_count, opset)}
        expected = run_session(create_session(build_model(node, expanded_feeds, opset)), expanded_feeds)[0]
    assert_sessions_match(model, feeds, expected, 2e-2 if dtype == np.float16 else 1e-4)


@pytest.mark.parametrize("opset", [23, 24, 25])
@pytest.mark.parametrize("is_causal", [0, 1])
def test_row_of_lowest_floats_is_zero_only_on_the_native_kernel(opset, is_causal):
    feeds = {"q": np.random.default_rng(0).normal(size=(1, 2, 32, 16)).astype("f"), "mask": np.zeros((32, 32), "f")}
    feeds["mask"][3, : 4 if is_causal else None] = np.finfo("f").min
    model = build_model(f"y = Attention <is_causal = {is_causal}> (q, q, q, mask)", feeds, opset)
    expected = run_stock(model, feeds)
    assert expected[:, :, 3].any() == (opset == 25)
    result = onnxmask.convert(model, "fast", inputs=feeds)
    assert ("onnxmask_Attention" in list_op_types(result), result.report.verification.verified) == (True, True)
    assert_sessions_match(model, feeds, expected)


@pytest.mark.parametrize("opset", [24, 25])
def test_mask_with_one_column_keeps_only_the_first_key(opset):
    feeds = {"q": np.random.default_rng(0).normal(size=(1, 2, 5, 8)).astype("f"), "mask": np.zeros((5, 1), "f")}
    model = build_model("y = Attention(q, q, q, mask)", feeds, opset)
    assert onnxmask.convert(model, "fast").report.verification.verified
    assert_sessions_match(model, feeds, feeds["q"][:, :, [0] * 5])


def test_mask_is_padded_although_its_dim_has_the_name_of_the_keys():
    inputs = "float[b, 2, s, 8] q, bool[s, s] mask"
    model = parse_model(f"g ({inputs}) => (float[b, 2, s, 8] y) {{ y = Attention(q, q, q, mask) }}", 25)
    feeds = {"q": np.random.default_rng(0).normal(size=(1, 2, 5, 8)).astype("f"), "mask": np.ones((5, 1), bool)}
    assert_sessions_match(model, feeds, feeds["q"][:, :, [0] * 5])


@pytest.mark.parametrize("seed", range(CASE_COUNT))
def test_contrib_attention_matches_stock(seed):
    rng = np.random.default_rng(seed)
    batch_size, length = choose(rng, 1, 3), choose(rng, 1, 40, 40)
    shapes = [(batch_size,), (batch_size, length), (batch_size, length, length)]
    shapes += [(batch_size, 1), (1, 1), (2 * batch_size,)] * (seed % 2)
    shape = choose(rng, *shapes)
    mask = rng.integers(*(0, length + 2) if len(shape) == 1 else (-1, 3), shape, np.int32)
    mask[0] *= choose(rng, 0, 1)
    feeds = {"x": rng.normal(size=(batch_size, length, 32)).astype("f"), "mask": mask}
    attributes = f"num_heads = 2, unidirectional = {choose(rng, 0, 0, 1)}, scale = {choose(rng, 0.0, 0.2)}"
    attributes += choose(rng, "", ", mask_filter_value = -3.0e38", ", mask_filter_value = -2.0")
    optional_inputs = choose(rng, "", "", ', "", term')
    if optional_inputs:
        feeds["term"] = rng.normal(size=(choose(rng, 1, batch_size), 2, length, length)).astype("f")
    if seed % 2:
        node = f"y = com.microsoft.Attention <{attributes}> (x, weights, bias, mask{optional_inputs})"
    else:
        optional_inputs = optional_inputs.replace(' "",', "")
        node = f"y = com.microsoft.MultiHeadAttention <{attributes}> (x, x, x, bias, mask{optional_inputs})"
    model = build_model(node, feeds, 18, choose(rng, (), ("mask",)))
    for name, size in (("weights", (32, 96)), ("bias", 96)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.normal(0, 0.2, size).astype("f"), name))
    # A float32 score that is added to -1e4 keeps three decimals.
    assert_sessions_match(model, feeds, run_session(create_session(model), feeds)[0], 3e-3)
