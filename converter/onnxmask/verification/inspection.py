"""Obtains value info, findings and declared outputs from the converter. Nothing here computes an expected value."""

import dataclasses

import onnx_ir as ir

from onnxmask import pipeline
from onnxmask.options import Options


def inspect_model(model: ir.Model) -> pipeline.Conversion:
    """Return an inlined copy of `model` with its value info and findings. No rule or pass is applied."""
    return pipeline.convert_inlined(model, Options(max_steps=0))


def list_zeroed_outputs(source: ir.Model, options: Options) -> list[str]:
    """Return the outputs that converting `source` with `options` declares zero at masked positions."""
    if not options.unpad:
        return []
    return pipeline.convert_inlined(source, dataclasses.replace(options, pad_to=None)).report.zeroed_outputs
