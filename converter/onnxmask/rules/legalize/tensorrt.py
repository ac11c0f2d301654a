"""Fault checks for nodes that run on CUDA but not on TensorRT.

They have no repair, because TopK or Loop is sometimes the only way to express an operator.
"""

import onnx_ir as ir

from onnxmask.analysis.dims import Symbol
from onnxmask.analysis.value_info import get_value_info
from onnxmask.graph.nodes import get_attribute, get_optional_input, get_present_inputs
from onnxmask.report import FindingKind
from onnxmask.rewriter.builder import TargetConfig
from onnxmask.rules.faults import register_fault

MAX_TOP_K = 3840


@register_fault(FindingKind.TENSORRT, "Compress")
def describe_unsupported_compress(node: ir.Node, config: TargetConfig) -> str | None:
    """Report the Compress `node` if `config` targets CUDA."""
    return "TensorRT has no Compress" if config.provider == "cuda" else None


@register_fault(FindingKind.TENSORRT, "TopK")
def describe_top_k_limit(node: ir.Node, config: TargetConfig) -> str | None:
    """Report a TopK `node` whose k may exceed `MAX_TOP_K`, if `config` targets CUDA."""
    k_input, shape = get_optional_input(node, 1), get_value_info(get_present_inputs(node)[0]).shape
    k = get_attribute(node, "k") if k_input is None else (get_value_info(k_input).symbolic_value or [None])[0]
    length = shape[get_attribute(node, "axis", -1)] if shape else None
    if config.provider != "cuda" or any(isinstance(bound, int) and bound <= MAX_TOP_K for bound in (k, length)):
        return None
    description = f"is {k:,}" if isinstance(k, int) else "may be more"
    return f"TensorRT limits TopK's k to {MAX_TOP_K:,}, and here it {description}"


@register_fault(FindingKind.TENSORRT, "Loop")
def describe_loop_shape_change(node: ir.Node, config: TargetConfig) -> str | None:
    """Report a Loop `node` whose loop-carried values may change shape, if `config` targets CUDA."""
    body = get_attribute(node, "body")
    carried = zip(body.inputs[2:], body.outputs[1:], strict=False)
    if config.provider != "cuda" or not any(
        _may_change_shape(body_input, body_output) for body_input, body_output in carried
    ):
        return None
    return "TensorRT refuses a Loop whose carried values change shape, and here they may"


def _may_change_shape(body_input: ir.Value, body_output: ir.Value) -> bool:
    """Return whether a loop-carried value may change shape from `body_input` to `body_output`.

    A dim counts as unchanged if it is the input's dim, or the broadcast of that dim with another.
    """
    input_shape, output_shape = get_value_info(body_input).shape, get_value_info(body_output).shape
    if input_shape is None or output_shape is None or len(input_shape) != len(output_shape):
        return True
    pairs = zip(input_shape, output_shape, strict=True)
    return any(isinstance(new, Symbol) and new is not old and old not in new.broadcast_of for old, new in pairs)
