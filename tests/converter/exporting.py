"""Exports a function with either PyTorch exporter."""

import io
import warnings

import onnx
import torch

INPUT_NAMES = ["x", "a", "b"]


def export_function(forward, arguments, dynamic_axes=None, dynamo=False, opset=17, modules=()):
    """Export `forward`, traced on `arguments`, with inputs named x, a and b, and an output named y.

    Args:
        forward: The function to export.
        arguments: Its example inputs.
        dynamic_axes: The dynamic axes, by input name.
        dynamo: Whether to use the dynamo exporter instead of TorchScript.
        opset: The opset for the TorchScript exporter.
        modules: The modules whose parameters `forward` uses.
    """

    class Wrapper(torch.nn.ModuleList):
        def forward(self, *inputs):
            return forward(*inputs)

    module, names = Wrapper(modules).eval(), INPUT_NAMES[: len(arguments)]
    options = {"input_names": names, "output_names": ["y"], "dynamo": dynamo}
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            shapes = tuple(
                dict.fromkeys((dynamic_axes or {}).get(name, ()), torch.export.Dim.DYNAMIC) for name in names
            )
            return torch.onnx.export(module, arguments, dynamic_shapes=(shapes,), verbose=False, **options).model_proto
        buffer = io.BytesIO()
        torch.onnx.export(module, arguments, buffer, dynamic_axes=dynamic_axes, opset_version=opset, **options)
    return onnx.load_from_string(buffer.getvalue())
