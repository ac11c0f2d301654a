"""Run models on OpenVINO before and after conversion, and fail if a passing model fails after conversion.

    python scripts/openvino_cases.py DIRECTORY [--only TEXT]

Each case is a directory in the ONNX backend-test layout.
"""

import argparse
import io
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

import onnxmask

sys.modules["openvino.tools.ovc"] = None  # it is not needed, and importing it sends usage statistics
import openvino  # noqa: E402

_COMPILE_CONFIG = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}


def load_tensors(directory: Path, prefix: str) -> list[np.ndarray]:
    """Load the files `prefix`_N.pb in `directory`, in numeric order."""
    files = sorted(directory.glob(f"{prefix}_*.pb"), key=lambda file: int(file.stem.split("_")[1]))
    return [onnx.numpy_helper.to_array(onnx.load_tensor(file)).copy() for file in files]


def find_failures(core: openvino.Core, model: onnx.ModelProto, case_directory: Path) -> dict[str, str]:
    """Run `model` on `core` with each data set in `case_directory`. Return the error of each one that fails."""
    failures, compiled = {}, None
    for data_set in sorted(case_directory.glob("test_data_set_*")):
        try:
            compiled = compiled or core.compile_model(
                core.read_model(io.BytesIO(model.SerializeToString())), "CPU", _COMPILE_CONFIG
            )
            results = compiled(load_tensors(data_set, "input")).to_tuple()
            for actual, expected in zip(results, load_tensors(data_set, "output"), strict=True):
                np.testing.assert_equal(actual.shape, expected.shape)
                if expected.dtype.kind == "f":
                    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
                else:
                    np.testing.assert_array_equal(actual, expected)
        except Exception as error:  # OpenVINO raises several exception types
            failures[data_set.name] = " ".join(str(error).split())[-200:]
    return failures


def main() -> int:
    """Run the cases, and return the exit status."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=Path)
    parser.add_argument("--only", default="", help="run the cases whose name contains this text")
    arguments = parser.parse_args()
    core, paths = openvino.Core(), sorted(arguments.cases.glob(f"*{arguments.only}*/model.onnx"))
    passed_before, passed_after, regression_count = 0, 0, 0
    for path in paths:
        source = onnx.load(path)
        result = onnxmask.convert(path, verify=False)
        source_failures = find_failures(core, source, path.parent)
        converted_failures = (
            find_failures(core, ir.to_proto(result.model), path.parent) if result.report.applied else source_failures
        )
        passed_before, passed_after = passed_before + (not source_failures), passed_after + (not converted_failures)
        if converted_failures and not source_failures:
            regression_count += 1
            print(f"{path.parent.name}: {converted_failures}", flush=True)
    print(
        f"OpenVINO passes {passed_before} of {len(paths)} cases before conversion and {passed_after} after; "
        f"{regression_count} regressed"
    )
    return 1 if regression_count or not passed_before else 0


if __name__ == "__main__":
    sys.exit(main())
