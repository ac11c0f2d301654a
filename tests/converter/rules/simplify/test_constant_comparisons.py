"""After conversion, onnxruntime folds a constant mask when it loads the model."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxmask
from tests.support import assert_equal, list_op_types, parse_model, run_model, to_onnx_dtype, to_proto


@pytest.mark.parametrize("opset", [12, 15])
@pytest.mark.parametrize("dtype", ["int64", "int32", "uint8", "float32", "float64"])
@pytest.mark.parametrize(("name", "compare"), [("GreaterOrEqual", np.greater_equal), ("LessOrEqual", np.less_equal)])
def test_constant_mask_is_folded(name, compare, dtype, opset, tmp_path):
    steps = np.array([0, 1, 2, np.nan if "float" in dtype else 1], dtype)
    model = parse_model(
        f"""g (float[4, 4] x) => (float[4, 4] y) {{ columns = Cast <to = {to_onnx_dtype(dtype)}> (steps)
        keep = {name}(rows, columns)  bias = Cast <to = 1> (keep)  y = Add(x, bias) }}""",
        opset,
    )
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (steps, steps[:, None]), ("steps", "rows")))
    converted, options = onnxmask.convert(model, verify=False), ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    ort.InferenceSession(to_proto(converted).SerializeToString(), options)
    assert list_op_types(tmp_path / "optimized.onnx") == ["Add"]
    assert_equal(
        run_model(converted, {"x": np.zeros((4, 4), np.float32)}), [np.float32(compare(steps[:, None], steps))]
    )
