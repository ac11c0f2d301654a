import onnxmask
import onnxmask_ops


def test_the_public_names_are_these_and_all_exist():
    assert onnxmask.__all__ == [
        *("FileError", "Finding", "InferenceSession", "InternalError", "MismatchError", "ModelError"),
        *("OnnxmaskError", "Report", "Result", "UsageError", "Verification", "check", "convert", "ops", "verify"),
    ]
    for module in (onnxmask, onnxmask.ops, onnxmask_ops):
        assert all(getattr(module, name) for name in module.__all__)
