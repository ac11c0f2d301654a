"""Helpers for the tests of static shapes."""

import numpy as np
import onnx

import onnxmask
from tests.support import create_session, list_op_types, run_session, to_proto

DATA_DEPENDENT_OPS = {"NonZero", "Compress", "Unique", "MaskedSelect"}


def convert_padded(model, size, **options):
    """Convert `model` with pad_to=`size` and `options`. Assert that it is valid and has no data-dependent node."""
    result = onnxmask.convert(model, pad_to=size, **{"verify": False, **options})
    assert not result.report.problems, str(result.report.problems[0])
    decline_reasons = [declined.reason for declined in result.report.declined if declined.rule == "pad_to"]
    dynamic_ops = DATA_DEPENDENT_OPS & {name.removeprefix("onnxmask_") for name in list_op_types(result)}
    assert not (decline_reasons or dynamic_ops), (decline_reasons, dynamic_ops)
    onnx.checker.check_model(to_proto(result), full_check=True)
    return result


def create_cpu_session(result):
    """Create a CPU session for `result`. A CUDA model is converted again, since the CPU lacks some CUDA kernels."""
    if result.report.provider == "cuda":
        result = onnxmask.convert(result.model, verify=False)
    return create_session(result, kernels=result.report.target == "fast")


def run_by_name(session, feeds):
    """Run `session` on `feeds`, and return the outputs by name."""
    return dict(zip((output.name for output in session.get_outputs()), run_session(session, feeds), strict=True))


def assert_padded(actual_outputs, expected_outputs, size, tolerance=1e-5):
    """Assert that each of `actual_outputs` matches `expected_outputs` within `tolerance`.

    An output that has a count must hold the first `size` expected rows, padded with zeros, and the true count.
    """
    for name, expected in expected_outputs.items():
        actual = actual_outputs[name]
        if f"{name}_count" in actual_outputs:
            count = actual_outputs[f"{name}_count"]
            axes = [i for i, pair in enumerate(zip(expected.shape, actual.shape, strict=True)) if pair == (count, size)]
            assert axes, f"{name}: {expected.shape} became {actual.shape}, with the count {count}"
            axis = next((i for i in axes if expected.shape[i] != actual.shape[i]), axes[0])
            expected = np.take(expected, range(min(count, size)), axis)
            expected = np.pad(expected, [(0, size - n if i == axis else 0) for i, n in enumerate(expected.shape)])
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=name)
        else:
            np.testing.assert_array_equal(actual, expected, name)
