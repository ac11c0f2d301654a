"""Detection of dynamic quantization of a padded batch.

One range covers the entire tensor, so the padding changes how real tokens are rounded.
"""

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from onnxmask.analysis.value_info import get_value_info
from onnxmask.diagnostics.hazards import Hazard
from onnxmask.graph.nodes import get_operator, get_optional_input
from onnxmask.report import DeclineKind, FindingKind
from onnxmask.rewriter.graph_rewriter import GraphRewriter

_QUANTIZER_OPS = ("DynamicQuantizeLinear", "com.microsoft::DynamicQuantizeMatMul")
_QATTENTION_MASK_INDEX = 5
_REASON = "its range includes the padded tokens, so padding changes the values of real tokens"


def is_dynamic_quantizer(node: ir.Node) -> bool:
    """Decide whether `node` measures a range over tokens. A pooled tensor, of shape [batch, features], has none."""
    x = get_optional_input(node, 0) if get_operator(node) in _QUANTIZER_OPS else None
    if x is None or get_value_info(x).foldable:
        return False
    shape = get_value_info(x).shape
    return shape is None or len(shape) > 2 or any(getattr(dim, "factors", ()) for dim in shape)


def _is_masked_fused_attention(node: ir.Node) -> bool:
    return (
        get_operator(node) == "com.microsoft::QAttention"
        and get_optional_input(node, _QATTENTION_MASK_INDEX) is not None
    )


def find_padded_ranges(
    quantizers: Iterable[ir.Node], rewriter: GraphRewriter
) -> Iterator[tuple[ir.Node, Hazard, bool]]:
    """Yield each of `quantizers` with its hazard and whether it is fixed.

    Nothing is yielded unless the steps or the graph of `rewriter` show that the model's attention masks padding.
    """
    was_unpadded = any(step.rule.name == "unpad" for step in rewriter.steps)
    if any(declined.kind == DeclineKind.ADVICE for declined in rewriter.declined.values()):
        remedy = "--unpad leaves them out"
    elif was_unpadded or any(map(_is_masked_fused_attention, rewriter.graph)):
        remedy = "batch sequences of one length, or quantize statically"
    else:
        return
    for node in quantizers:
        is_fixed = was_unpadded and node.graph is None
        yield node, Hazard(FindingKind.WRONG, _REASON, "" if is_fixed else remedy), is_fixed
