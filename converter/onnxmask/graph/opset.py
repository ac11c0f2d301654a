"""The version of the standard domain that a model imports."""

import onnx_ir as ir

DEFAULT_OPSET = 14  # for a model that does not import the standard domain


def get_opset(model: ir.Model) -> int:
    """Return the version of the standard domain that `model` imports, or `DEFAULT_OPSET`."""
    return model.opset_imports.get("") or model.opset_imports.get("ai.onnx") or DEFAULT_OPSET
