"""Replays results recorded from TVM, MAX and TensorFlow XLA, through `ops` and as nodes with no function body."""

import json

import numpy as np
import onnx_ir as ir
import pytest
from onnx import helper

import onnxmask
from onnxmask import ops
from tests.support import (
    BFLOAT16,
    CONFIGS,
    ROOT,
    assert_converts,
    assert_equal,
    create_converted_sessions,
    make_model,
    run_model,
    run_session,
)


def parametrize_recorded_cases(name):
    cases = json.loads((ROOT / "tests" / "recorded" / f"{name}.json").read_text(encoding="utf-8"))
    return pytest.mark.parametrize("case", cases, ids=[case["id"] for case in cases])


def decode_value(spec):
    if "scalar" in spec:
        return {"int": int, "float": float, "bool": bool}[spec["type"]](spec["scalar"])
    data = [
        complex(*item) if isinstance(item, list) else float(item) if isinstance(item, str) else item
        for item in spec["data"]
    ]
    return np.array(data, BFLOAT16 if spec["dtype"] == "bfloat16" else spec["dtype"]).reshape(spec["shape"])


def decode_case(case):
    return {name: decode_value(spec) for name, spec in case["inputs"].items()}, list(
        map(decode_value, case.get("outputs", []))
    )


def make_input_values(feeds, ranked=True):
    return {
        name: ir.val(name, ir.DataType.from_numpy(x.dtype), x.shape if ranked else None) for name, x in feeds.items()
    }


def assert_authored_outputs(inputs, outputs, feeds, expected):
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    model = ops.model(list(inputs.values()), {f"out{index}": value for index, value in enumerate(outputs)})
    assert_equal(run_model(model, feeds), expected)
    assert_equal(
        run_model(model, feeds, kernels=True), expected, bits=not any(np.any(array != array) for array in expected)
    )
    assert_converts(model, feeds, expected)


def make_single_op_model(name, feeds, expected, dynamic=True, **attributes):
    outputs = {f"out{index}": array for index, array in enumerate(expected) if array is not None}
    names = [f"out{index}" * (array is not None) for index, array in enumerate(expected)]
    node = helper.make_node(f"onnxmask_{name}", list(feeds), names, domain="ai.onnx.contrib", **attributes)
    return make_model([node], feeds, outputs, dynamic=dynamic)


def assert_conversion_fails(name, feeds, **attributes):
    with pytest.raises(onnxmask.ModelError, match="node 'out0'"):
        onnxmask.convert(make_single_op_model(name, feeds, [np.zeros(1, np.float32)], dynamic=False, **attributes))


@parametrize_recorded_cases("masked_fill")
def test_masked_fill_matches_recorded_results(case):
    feeds, expected = decode_case(case)
    inputs = make_input_values(feeds)
    if "error" in case:
        with pytest.raises({"TypeError": TypeError, "ValueError": ValueError}[case["error"]]):
            ops.masked_fill(**inputs)
        assert_conversion_fails("MaskedFill", feeds)
    elif "note" in case:
        with pytest.raises(ValueError, match="int32 cannot hold"):
            ops.masked_fill(inputs["x"], inputs["mask"], feeds["value"])
    else:
        assert_authored_outputs(inputs, ops.masked_fill(**inputs), feeds, expected)
        assert_converts(make_single_op_model("MaskedFill", feeds, expected), feeds, expected)


NEAREST_ROUNDED_VALUES = {
    "scalar-float16-float(1.0004882821813226)": 1 + 2**-10,
    "scalar-bfloat16-float(0.1)": 0.10009765625,
    "scalar-bfloat16-float(1.0039062509313226)": 1 + 2**-7,
    "scalar-bfloat16-float(1.01171875)": 1 + 2**-6,
}


@parametrize_recorded_cases("where")
def test_where_matches_recorded_results(case):
    arguments, expected = decode_case(case)
    weakly_typed_names = case["options"].get("weak_numpy_arrays", [])
    feeds = {name: x for name, x in arguments.items() if isinstance(x, np.ndarray) and name not in weakly_typed_names}
    inputs, name = make_input_values(feeds), case["id"].split("/")[1]
    if "error" in case or name == "ndarray-float-into-bool":
        with pytest.raises(TypeError if case.get("error") == "TypeError" else ValueError):
            ops.where(**arguments | inputs)
        if len(feeds) == 3:
            assert_conversion_fails("Where", feeds)
        return
    if "note" in case:
        expected = [
            np.where(arguments["condition"], arguments["x"], np.array(NEAREST_ROUNDED_VALUES[name], expected[0].dtype))
        ]
    assert_authored_outputs(inputs, ops.where(**arguments | inputs), feeds, expected)
    if len(feeds) == 3:
        assert_converts(make_single_op_model("Where", feeds, expected), feeds, expected)


@parametrize_recorded_cases("fill")
def test_fill_matches_recorded_results(case):
    feeds, expected = decode_case(case)
    ranked, bounds = case["options"].get("static_shapes_known", True), case["options"].get("upper_bounds")
    inputs, error = make_input_values(feeds, ranked), case.get("error")
    if feeds["value"].dtype.kind == "c":
        with pytest.raises(TypeError, match="no complex kernels"):
            ops.fill(**inputs)
        assert "no complex kernels" in str(
            onnxmask.convert(make_single_op_model("Fill", feeds, expected)).report.problems[0]
        )
    elif error == "InvalidArgumentError":
        with pytest.raises(ValueError, match=r"dims|rank 0"):
            ops.fill(feeds["dims"], feeds["value"])
        model = ops.model(list(inputs.values()), {"y": ops.fill(**inputs)})
        for config in CONFIGS[:2]:
            converted = onnxmask.convert(model, verify=False, **config)
            for kernels in (False, True):
                with pytest.raises(Exception, match="ONNXRuntimeError"):
                    run_model(converted, feeds, kernels)
    elif error:
        with pytest.raises({"TypeError": TypeError, "ValueError": ValueError}[error]):
            ops.fill(**inputs)
        assert_conversion_fails("Fill", feeds)
    else:
        assert_authored_outputs(inputs, ops.fill(**inputs, upper_bounds=bounds), feeds, expected)
        assert_authored_outputs({}, ops.fill(**feeds, upper_bounds=bounds), {}, expected)
        assert_converts(make_single_op_model("Fill", feeds, expected, upper_bounds=bounds), feeds, expected)
        if bounds:
            for session in create_converted_sessions(
                make_single_op_model("Fill", feeds, expected, upper_bounds=bounds), target="fast"
            ):
                with pytest.raises(Exception, match="upper bound"):
                    run_session(session, feeds | {"dims": np.array(bounds, np.int32) + 1})


@parametrize_recorded_cases("nonzero")
def test_nonzero_matches_recorded_results(case):
    feeds, expected = decode_case(case)
    inputs = make_input_values(feeds)
    assert_authored_outputs(inputs, ops.nonzero(**inputs), feeds, expected)
    assert_converts(make_single_op_model("NonZero", feeds, expected), feeds, expected)


MERGED_NAN_OUTPUTS = {
    True: [[-2, 0, 1.5, np.nan], [1, 5, 0, 3], [2, 0, 2, 3, 3, 1], [1, 1, 2, 2]],
    False: [[1.5, -2, np.nan, 0], [0, 1, 3, 5], [0, 1, 0, 2, 2, 3], [2, 1, 2, 1]],
}


@parametrize_recorded_cases("unique")
def test_unique_matches_recorded_results(case):
    feeds, expected = decode_case(case)
    inputs, options = make_input_values(feeds), case["options"]
    attributes = {"sorted": int(options["sorted"]), "axis": options["axis"]}
    if "error" in case:
        with pytest.raises(ValueError, match="axis"):
            ops.unique(**inputs, **options)
        assert_conversion_fails("Unique", feeds, **attributes)
        return
    if "bfloat16 NaNs" in case.get("note", ""):
        expected = [
            np.array(data, recorded.dtype)
            for data, recorded in zip(MERGED_NAN_OUTPUTS[options["sorted"]], expected, strict=True)
        ]
    elif "note" in case:
        expected = [array.ravel() for array in expected]
    assert_authored_outputs(inputs, ops.unique(**inputs, **options), feeds, expected)
    remaining = iter(expected)
    optional_outputs = [
        next(remaining) if options.get(f"return_{name}", True) else None
        for name in ("values", "index", "inverse", "counts")
    ]
    assert_converts(make_single_op_model("Unique", feeds, optional_outputs, **attributes), feeds, expected)
