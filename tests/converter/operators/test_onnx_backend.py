"""Each of ONNX's own node tests that stock onnxruntime passes must still pass after conversion."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import onnxmask
from onnxmask.rules.patterns import cost_model
from onnxmask.runtime.providers.cpu import get_max_opset
from tests.support import create_session


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


def to_runtime_value(value):
    return (
        onnx.numpy_helper.to_array(value)
        if isinstance(value, onnx.TensorProto)
        else value
        if isinstance(value, list | None)
        else np.asarray(value)
    )


def assert_case_passes(case, model, kernels):
    session = create_session(model, kernels)
    for inputs, outputs in case.data_sets:
        feeds = {
            value.name: to_runtime_value(data) for value, data in zip(case.model.graph.input, inputs, strict=False)
        }
        for actual, expected in zip(session.run(None, feeds), map(to_runtime_value, outputs), strict=True):
            for a, b in zip(actual, expected, strict=True) if isinstance(expected, list) else [(actual, expected)]:
                assert np.shape(a) == np.shape(b)
                if np.asarray(b).dtype.kind == "f":
                    np.testing.assert_allclose(a, b, case.rtol, max(case.atol, 1e-6))
                else:
                    np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize("target", ["standard", "fast", "fast at any size"])
def test_node_tests_pass_after_conversion(cases, target, monkeypatch):
    if target == "fast at any size":
        monkeypatch.setattr(cost_model, "MIN_KERNEL_ELEMENT_COUNT", 0)
    pass_count, failures = 0, {}
    for case in cases:
        if max((opset.version for opset in case.model.opset_import if not opset.domain), default=0) > get_max_opset():
            continue
        case.model.ir_version = min(case.model.ir_version, 10)
        try:
            assert_case_passes(case, case.model, kernels=False)
        except Exception:
            continue
        try:
            result = onnxmask.convert(case.model, target.split()[0], verify=False)
            assert not result.report.problems
            for kernels in {False, bool(result.model.functions)}:
                assert_case_passes(case, result, kernels)
            pass_count += 1
        except Exception as error:
            failures[case.name] = repr(error)[:200]
    assert not failures
    assert pass_count > 1000
