"""Tests of the stored_fill pass, which replaces large uniform or banded constants with nodes that compute them."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxmask
from tests.support import (
    BFLOAT16,
    assert_equal,
    create_session,
    list_op_types,
    parse_model,
    run_model,
    to_onnx_dtype,
    to_proto,
)

SIZE = 192


def make_band(low, high, inside, outside, dtype=np.float32, shape=(SIZE, SIZE)):
    offsets = np.arange(shape[-1]) - np.arange(shape[-2])[:, None]
    return np.broadcast_to(np.where((low <= offsets) & (offsets <= high), inside, outside), shape).astype(dtype)


def make_model_with_initializer(array, opset=18):
    model = parse_model("g () => (y) { y = Identity(stored) }", opset)
    model.graph.initializer.append(onnx.numpy_helper.from_array(array, "stored"))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", to_onnx_dtype(array.dtype), array.shape))
    return model


def assert_computed(array, opset=18, max_bytes=2000):
    result = onnxmask.convert(make_model_with_initializer(array, opset))
    assert to_proto(result).ByteSize() < max_bytes
    onnx.checker.check_model(to_proto(result), full_check=True)
    assert_equal(run_model(result, {}), [array], bits=True)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int16, np.int64, np.float16, BFLOAT16, np.float64])
def test_fills_and_bands_are_computed_for_every_dtype(dtype):
    for array in (np.ones(SIZE * SIZE, dtype), make_band(-SIZE, 0, 1, 0, dtype), make_band(-2, 5, 0, 1, dtype)):
        assert_computed(array)


@pytest.mark.parametrize("seed", range(12))
def test_random_bands_keep_their_bits(seed):
    random = np.random.default_rng(seed)
    shape = (*random.integers(1, 3, random.integers(3)), *random.integers(70, 120, 2))
    low, high = sorted(random.integers(-130, 130, 2))
    inside, outside = random.choice([0.0, -0.0, 1, -np.inf, np.nan, -3.4e38], 2, replace=False)
    assert_computed(make_band(low, high, inside, outside, shape=shape))


def test_opset_without_range_is_not_upgraded():
    array = make_band(-SIZE, 0, 0, -1e4)
    assert_computed(array, opset=9, max_bytes=5000)
    assert onnxmask.convert(make_model_with_initializer(array, 9), verify=False).report.opset == (9, 9)


def replace_element(array, index):
    array = array.copy()
    array[index] = 5
    return array


CAUSAL = make_band(-SIZE, 0, 0, -1e4)
NEAR_MISSES = {
    "small": CAUSAL[:32, :32],
    "weights": np.random.default_rng(0).normal(size=(SIZE, SIZE)),
    "one different element": replace_element(CAUSAL, (100, 50)),
    "a different last element": replace_element(np.zeros(SIZE * SIZE), -1),
    "two bands": make_band(-9, -5, 1, 0) + make_band(5, 9, 1, 0),
    "three values": make_band(-SIZE, -9, 1, 0) + make_band(9, SIZE, 2, 0),
    "matrices that differ": np.stack([CAUSAL, CAUSAL.T]),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_other_constants_stay_stored(name):
    assert not onnxmask.convert(make_model_with_initializer(NEAR_MISSES[name]), verify=False).report.applied


def test_overridable_initializer_stays_stored():
    model = make_model_with_initializer(CAUSAL)
    model.graph.input.append(onnx.helper.make_tensor_value_info("stored", 1, CAUSAL.shape))
    assert not onnxmask.convert(model, verify=False).report.applied


def test_layers_and_branches_share_one_computation():
    branch = "t () => (float[?, ?] r%d) { r%d = Add(a, in_branch%d) }"
    model = parse_model(f"""g (float[{SIZE}, {SIZE}] x, bool c) => (float[?, ?] y) {{ a = Add(x, stored)
        y = If <then_branch = {branch % (0, 0, 0)}, else_branch = {branch % (1, 1, 1)}> (c) }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(CAUSAL, "stored"))
    first, second = (attribute.g for attribute in model.graph.node[1].attribute)
    first.initializer.append(onnx.numpy_helper.from_array(CAUSAL, "in_branch0"))
    second.node.insert(0, onnx.helper.make_node("Constant", [], ["in_branch1"], value=model.graph.initializer[0]))
    result = onnxmask.convert(model)
    assert result.report.verification.verified
    assert to_proto(result).ByteSize() < 2000
    assert list_op_types(result).count("Gather") == 1


def test_replaced_external_data_is_not_saved(tmp_path):
    onnx.save(make_model_with_initializer(CAUSAL), tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    onnxmask.convert(tmp_path / "m.onnx").save(tmp_path / "out.onnx")
    assert sum(path.stat().st_size for path in tmp_path.glob("out*")) < 2000


@pytest.mark.parametrize(("dtype", "opset"), [(np.float32, 9), (np.float32, 11), (np.float32, 13), (np.float16, 18)])
def test_onnxruntime_constant_folds_the_computation(dtype, opset, tmp_path):
    name = np.dtype(dtype).name.removesuffix("32")
    model = parse_model(f"g ({name}[{SIZE}, {SIZE}] x) => ({name}[{SIZE}, {SIZE}] y) {{ y = Add(x, stored) }}", opset)
    model.graph.initializer.append(onnx.numpy_helper.from_array(make_band(-9, 0, 0, -1e4, dtype), "stored"))
    kernel_counts = []
    for variant in (model, onnxmask.convert(model, verify=False)):
        session = create_session(variant, profile=tmp_path / str(len(kernel_counts)))
        session.run(None, {"x": CAUSAL.astype(dtype)})
        kernel_counts.append(Path(session.end_profiling()).read_text().count("_kernel_time"))
    assert 0 < kernel_counts[1] <= kernel_counts[0]


@pytest.mark.parametrize(
    ("masking", "mask"),
    [("m = Add(s, stored)", CAUSAL), ("m = Where(stored, s, low)", CAUSAL == 0)],
    ids=["added", "selected"],
)
def test_attention_still_fuses_and_takes_the_mask(masking, mask):
    model = parse_model(f"""g (float[b, {SIZE}, 8] x) => (float[b, {SIZE}, 8] y) <float low = {{-1e9}}> {{
        k = Transpose <perm = [0, 2, 1]> (x)  s = MatMul(x, k)  {masking}  p = Softmax(m)  y = MatMul(p, x) }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(mask, "stored"))
    result = onnxmask.convert(model, "fast")
    assert {"stored_fill", "masked_attention"} <= result.report.applied.keys()
    assert [name for name in list_op_types(result) if name.startswith("onnxmask")] == [list_op_types(result)[-1]]
