"""Tests of conversion for CUDA, which needs no GPU. Those marked `cuda` need onnxruntime's CUDA provider."""

import json

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

import onnxmask
from onnxmask import ops
from scripts import update_cuda_kernels
from tests.converter.random_graphs import generate_random_case
from tests.support import (
    BFLOAT16,
    MODELS,
    assert_equal,
    compute_unique,
    list_op_types,
    parse_model,
    run_cli,
    run_model,
    sample_array,
)

CUDA = "CUDAExecutionProvider"
HAS_CUDA = CUDA in ort.get_available_providers()
requires_cuda = pytest.mark.skipif(not HAS_CUDA, reason="this onnxruntime has no CUDA provider")
requires_no_cuda = pytest.mark.skipif(HAS_CUDA, reason="this onnxruntime has the CUDA provider")


def find_off_gpu_nodes(model):
    return [
        finding for finding in onnxmask.check(model, "cuda") if finding.kind in ("runs on the CPU", "fails to load")
    ]


@pytest.mark.parametrize("seed", range(60))
def test_no_numeric_node_is_left_off_the_gpu(seed):
    model, runs = generate_random_case(seed)
    result = onnxmask.convert(model, "fast", "cuda", verify=False)
    assert not any(name.startswith("onnxmask_") for name in list_op_types(result))
    if runs[0][1][0].dtype != object:
        assert {finding.operator for finding in find_off_gpu_nodes(result.model)} <= {
            finding.operator for finding in find_off_gpu_nodes(model) if not finding.fixed
        }


def test_check_reports_nodes_without_a_cuda_kernel():
    model = parse_model("g (float[3, 3] x, int32[n] i) => (float y, int32[?] u) { y = Det(x)  u = Unique(i) }")
    assert [(finding.operator, finding.fixed) for finding in find_off_gpu_nodes(model)] == [
        ("Det", False),
        ("Unique", True),
    ]


def test_undocumented_cuda_kernel_is_in_the_table():
    text = "g (float[1,n,4] boxes, float[1,1,n] scores) => (int64[?,3] y) { y = NonMaxSuppression(boxes, scores) }"
    assert not find_off_gpu_nodes(parse_model(text))


def test_unique_avoids_the_quadratic_cuda_cumsum():
    x = ir.val("x", ir.DataType.FLOAT, ["n", 5])
    names = list_op_types(onnxmask.convert(ops.model([x], {"y": ops.unique(x, axis=0)}), provider="cuda"))
    assert not {"Unique", "CumSum", "Loop"} & set(names)


@pytest.mark.parametrize("dtype", ["i8", "u8", "f4", "f8"])
def test_topk_keys_avoid_the_extremes_that_cuda_mishandles(dtype):
    data = sample_array(np.random.default_rng(0), dtype, 200)
    x = ir.val("x", ir.DataType.from_numpy(data.dtype), ["n"])
    model = onnxmask.convert(ops.model([x], {"y": ops.unique(x)}), provider="cuda").model
    model.graph.outputs[:] = [node.inputs[0] for node in model.graph if node.op_type == "TopK"]
    for keys in run_model(model, {"x": data}):
        limits = np.iinfo(np.int64) if keys.dtype == np.int64 else np.finfo(np.float64)
        assert keys.max() < limits.max
        assert keys.dtype != np.int64 or keys.min() > limits.min


def test_kernel_table_is_parsed_from_onnxruntime_markdown():
    document = """## Operators implemented by CUDAExecutionProvider
|**Operator Domain:** *ai.onnx*||||
|Pick|*in* X:**T**|16+|**B** = tensor(bool)<br/> **T** = seq(tensor(int8)), tensor(float), tensor(int32)|
|||[9, 15]|**T** = tensor(float)|
|||8|**T** = tensor(double)|
|**Operator Domain:** *com.microsoft*||||
|Other|*in* X:**T**|1+|**T** = tensor(float)|

## Operators implemented by DmlExecutionProvider
|Late|*in* X:**T**|1+|**T** = tensor(float)|
"""
    assert update_cuda_kernels.parse_kernel_table(document) == {
        "Pick": [(16, None, {"B": "bool", "T": "float int32"}), (9, 15, {"T": "float"}), (8, 8, {"T": "double"})],
        "com.microsoft::Other": [(1, None, {"T": "float"})],
    }


@requires_no_cuda
@pytest.mark.parametrize("providers", [[CUDA], [(CUDA, {"device_id": 0})]])
def test_cuda_alone_never_falls_back(providers):
    with pytest.raises(onnxmask.UsageError, match="onnxruntime-gpu"):
        onnxmask.InferenceSession(MODELS / "attention.onnx", providers=providers)


@requires_no_cuda
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_is_listed_but_does_not_start_is_an_error(monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CUDA])
    with pytest.raises(onnxmask.UsageError, match="could not start"):
        onnxmask.InferenceSession(MODELS / "attention.onnx", providers=[CUDA])


@requires_no_cuda
@pytest.mark.parametrize(
    "command", [["run"], ["bench"], ["verify", MODELS / "attention.onnx"]], ids=lambda command: command[0]
)
def test_commands_name_the_package_to_install(command):
    process = run_cli(*command, MODELS / "attention.onnx", "--provider", "cuda")
    assert (process.returncode, process.stderr.count("\n"), "onnxruntime-gpu" in process.stderr) == (2, 1, True)


def run_and_find_cpu_operators(model, feeds, tmp_path):
    """Return the outputs, and the operators that ran on the CPU with an output larger than a shape tensor."""
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = onnxmask.InferenceSession(model, options, [CUDA])
    outputs = session.run(None, feeds)
    with open(session.end_profiling(), encoding="utf-8") as file:
        nodes = [event["args"] for event in json.load(file) if event["name"].endswith("_kernel_time")]
    assert any(node["provider"] == CUDA for node in nodes)
    return outputs, {node["op_name"] for node in nodes if node["provider"] != CUDA and int(node["output_size"]) > 512}


@requires_cuda
@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["?", "i2", "i8", "u8", "f2", "f4", "f8"])
@pytest.mark.parametrize(("ordered", "axis"), [(True, None), (False, None), (True, 0), (False, 1)])
def test_unique_on_the_gpu(dtype, ordered, axis, tmp_path):
    data = sample_array(np.random.default_rng(0), dtype, (3000, 3), 40)
    x = ir.val("x", ir.DataType.from_numpy(data.dtype), ["n", "k"])
    model = ops.model([x], dict(zip("abcd", ops.unique(x, ordered, True, True, True, axis), strict=True)))
    outputs, on_cpu = run_and_find_cpu_operators(model, {"x": data}, tmp_path)
    assert_equal(outputs, compute_unique(data, ordered, axis))
    assert not on_cpu


@requires_cuda
@pytest.mark.cuda
@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_on_the_gpu(seed, tmp_path):
    model, runs = generate_random_case(seed)
    if runs[0][1][0].dtype in (object, BFLOAT16):
        pytest.skip("strings stay on the CPU, and NumPy cannot pass bfloat16")
    for feeds, expected in runs:
        outputs, on_cpu = run_and_find_cpu_operators(model, feeds, tmp_path)
        assert_equal(outputs, expected)
        assert on_cpu <= {finding.operator for finding in find_off_gpu_nodes(model) if not finding.fixed}
