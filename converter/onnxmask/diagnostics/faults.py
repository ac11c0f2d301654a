"""Static detection of the faults of a single node."""

from collections.abc import Iterator

import onnx_ir as ir

from onnxmask.analysis.value_info import get_value_info
from onnxmask.diagnostics.frozen_dims import describe_frozen_mask
from onnxmask.graph.dtypes import COMPLEX_TYPES, FLOAT_TYPES, T, format_dtype
from onnxmask.graph.nodes import get_operator, get_present_inputs, is_foreign
from onnxmask.graph.op_types import MASK_AND_FILL_OPS
from onnxmask.operators.common.promotion import NO_COMPLEX_MESSAGE
from onnxmask.operators.data_dependent import has_data_dependent_shape
from onnxmask.report import FindingKind
from onnxmask.rewriter.builder import TargetConfig
from onnxmask.rules.faults import find_faults
from onnxmask.rules.recognize.repairs import describe_unique_fault, is_invalid_where
from onnxmask.rules.recognize.tensorflow import match_arithmetic_where
from onnxmask.runtime import providers
from onnxmask_ops.operators import FILL, OPERATORS, WHERE

DATA_DEPENDENT_MESSAGE = "the size of its result depends on the data"
_OUTPUT_TYPED_OPS = {"Where", "ConstantOfShape", WHERE.op_type, FILL.op_type}


def get_data_dtype(node: ir.Node) -> ir.DataType | None:
    """Return the element type of the data that `node` processes, as opposed to that of its condition or shape."""
    inputs = get_present_inputs(node)
    data = node.outputs[0] if get_operator(node) in _OUTPUT_TYPED_OPS or not inputs else inputs[0]
    return get_value_info(data).dtype


def is_mask_node(node: ir.Node) -> bool:
    """Return whether `node` is a mask or fill operator, or has a bool input or output."""
    values = (*get_present_inputs(node), *node.outputs)
    return get_operator(node) in MASK_AND_FILL_OPS or any(get_value_info(value).dtype == T.BOOL for value in values)


def diagnose_node(node: ir.Node, config: TargetConfig, has_body: bool) -> Iterator[tuple[FindingKind, str]]:
    """Yield the kind and reason of each fault of `node`, at most one per kind.

    A fault that a rule registered takes precedence, since its reason is more specific.

    Args:
        node: The node, with its value info inferred.
        config: The provider and opset to check against.
        has_body: Whether the model has a function body for the node, if it is an onnxmask operator.
    """
    reasons: dict[FindingKind, str] = {}
    if node.outputs and get_operator(node) != "Constant":
        for kind, reason in (*find_faults(node, config), *_find_generic_faults(node, config, has_body)):
            reasons.setdefault(kind, reason)
    yield from reasons.items()


def _find_generic_faults(node: ir.Node, config: TargetConfig, has_body: bool) -> Iterator[tuple[FindingKind, str]]:
    operator = get_operator(node)
    dtype = get_data_dtype(node)
    is_in_scope = operator in MASK_AND_FILL_OPS or operator in OPERATORS
    if is_foreign(node):
        yield FindingKind.LOAD, "onnxruntime does not have this operator"
    elif is_in_scope and dtype in COMPLEX_TYPES:
        yield FindingKind.LOAD, NO_COMPLEX_MESSAGE
    elif operator in OPERATORS:
        if not has_body:
            yield FindingKind.LOAD, "it has no function body, so stock onnxruntime cannot run it"
    elif operator == "Where" and is_invalid_where(node):
        input_types = ", ".join(format_dtype(get_value_info(value).dtype) for value in get_present_inputs(node))
        yield FindingKind.LOAD, f"Where is not valid on {input_types}"
    elif config.provider == "cuda" and not providers.cuda.has_kernel(node, config.opset):
        if is_in_scope and not providers.cpu.has_kernel(node, config.opset):
            yield FindingKind.LOAD, f"onnxruntime has no kernel for {format_dtype(dtype)}"
        else:
            yield FindingKind.OFF_GPU, f"CUDA has no kernel for {format_dtype(dtype)} at opset {config.opset}"
    elif is_in_scope and not providers.has_kernel(node, config):
        yield FindingKind.LOAD, f"onnxruntime has no kernel for {format_dtype(dtype)}"
    if operator == "Unique" and (fault := describe_unique_fault(node)):
        yield FindingKind.WRONG, fault
    if operator == "Add" and dtype in FLOAT_TYPES and match_arithmetic_where(node):
        yield FindingKind.WRONG, "c * a + !c * b lets a NaN or an infinity that was not chosen into the result"
    if reason := describe_frozen_mask(node):
        yield FindingKind.FROZEN, reason
    if has_data_dependent_shape(node):
        yield FindingKind.SHAPE, DATA_DEPENDENT_MESSAGE
