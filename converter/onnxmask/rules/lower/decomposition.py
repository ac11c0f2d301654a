"""The rule that decomposes onnxmask operators into standard nodes."""

import onnx_ir as ir

from onnxmask.analysis.value_info import get_value_info
from onnxmask.graph.dtypes import COMPLEX_TYPES
from onnxmask.graph.nodes import get_present_inputs
from onnxmask.operators import OP_DEFINITIONS
from onnxmask.operators.common.promotion import NO_COMPLEX_MESSAGE
from onnxmask.rewriter.builder import Builder
from onnxmask.rewriter.registry import Declined, Phase, RuleResult, rule
from onnxmask.rules.patterns.cost_model import runs_as_kernel


@rule(name="lower", phase=Phase.LOWER, op_types=OP_DEFINITIONS)
def decompose_operator(node: ir.Node, builder: Builder) -> RuleResult:
    """Decompose an onnxmask operator into standard nodes, unless it runs as a kernel."""
    if any(get_value_info(value).dtype in COMPLEX_TYPES for value in get_present_inputs(node)):
        return Declined(NO_COMPLEX_MESSAGE)
    # Decompose first: a node that runs as a kernel also needs a decomposition, as its function body.
    decomposition = OP_DEFINITIONS[node.op_type].decompose(node, builder)
    if builder.config.uses_kernels and runs_as_kernel(node, ignore_cost=builder.config.authoring):
        return None
    return decomposition
