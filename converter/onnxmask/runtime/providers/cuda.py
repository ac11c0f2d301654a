"""The CUDA provider's kernels, from the table that scripts/update_cuda_kernels.py generates."""

import functools
import json
from importlib import resources
from typing import Any

import onnx_ir as ir

from onnxmask.analysis.shape_inference import get_schema
from onnxmask.analysis.value_info import get_value_info


@functools.cache
def _load_kernel_table() -> Any:
    return json.loads(resources.files(__package__).joinpath("cuda_kernels.json").read_bytes())


def get_ort_version() -> str:
    """Return the onnxruntime version that the kernel table describes."""
    return str(_load_kernel_table()["onnxruntime"])


def has_kernel(node: ir.Node, opset: int) -> bool:
    """Return whether the CUDA provider has a kernel for `node` at `opset`. Unknown types are assumed to match."""
    if node.domain:
        return f"{node.domain}::{node.op_type}" in _load_kernel_table()["kernels"]
    schema = get_schema(node.op_type, opset)
    if schema is None:
        return node.op_type in _load_kernel_table()["kernels"]
    has_function_body = schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
    if node.op_type == "Constant" or (has_function_body and node.op_type not in _load_kernel_table()["kernels"]):
        return True
    type_bindings = [
        (formals[min(index, len(formals) - 1)].type_str, dtype.name.lower())
        for formals, values in ((schema.inputs, node.inputs), (schema.outputs, node.outputs))
        for index, value in enumerate(values)
        if formals and value is not None and (dtype := get_value_info(value).dtype)
    ]
    allowed_types = {constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints}
    if any(f"tensor({name})" not in allowed_types.get(parameter, [parameter]) for parameter, name in type_bindings):
        return False
    # onnxruntime matches an open range of opsets by its start alone: a newer operator may need a newer kernel.
    return any(
        first_opset <= schema.since_version <= (last_opset or first_opset)
        and all(name in types.get(parameter, name).split() for parameter, name in type_bindings)
        for first_opset, last_opset, types in _load_kernel_table()["kernels"].get(node.op_type, ())
    )
