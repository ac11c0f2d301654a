"""Stub models for the smoke test: copies without large weights and without the nodes that onnxruntime cannot load."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxmask.analysis.value_info import Array, get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import get_node_label, is_used, iter_all_inputs, iter_nodes
from onnxmask.model import external_data
from onnxmask.passes import functions
from onnxmask.runtime.runner import has_unknown_domain

_MAX_SMALL_TENSOR_BYTES = 1 << 12  # shapes, axes and scales, which determine a node's behavior, are smaller
_MAX_INLINE_BYTES = 1 << 25  # inline weights up to this total stay in the stub
_MAX_RESIDENT_BYTES = 1 << 28  # of weights that a run may load into memory
_ZERO_COPY_OPS = frozenset(["MatMul", "Gemm", "Conv", "Gather", "MatMulInteger"])


@dataclass(frozen=True)
class StubModel:
    """A model that loads and fails like the original, with its large weights turned into inputs."""

    model: ir.Model
    weights: dict[str, ir.TensorProtocol]  # the initializers that became graph inputs
    is_complete: bool  # no node was removed

    def fits_memory_limit(self) -> bool:
        """Return whether a run keeps at most _MAX_RESIDENT_BYTES of weights in memory.

        A weight counts if it is still stored in the model, or if a node copies it, as onnxruntime does to widen
        float16.
        """
        copied = [
            self.weights[value.name]
            for value in self.model.graph.inputs
            if value.name in self.weights
            and (
                value.dtype in (T.FLOAT16, T.BFLOAT16) or {node.op_type for node in value.consumers()} - _ZERO_COPY_OPS
            )
        ]
        return (
            sum(tensor.nbytes for tensor in (*copied, *external_data.list_tensors(self.model))) <= _MAX_RESIDENT_BYTES
        )

    def make_zero_weights(self) -> dict[str, Array]:
        """Return zeros to feed for the weights. They share one buffer that is never written, so it is not resident."""
        sizes = {name: tensor.size * tensor.dtype.numpy().itemsize for name, tensor in self.weights.items()}
        buffer = np.zeros(max(sizes.values(), default=0), np.uint8)
        return {
            name: buffer[: sizes[name]].view(tensor.dtype.numpy()).reshape(tensor.shape.numpy())
            for name, tensor in self.weights.items()
        }


def _find_large_weights(model: ir.Model) -> dict[str, ir.TensorProtocol]:
    """Return the large external initializers, and the large inline ones too if they exceed _MAX_INLINE_BYTES."""
    tensors = {
        name: value.const_value for name, value in model.graph.initializers.items() if value.const_value is not None
    }
    large = {
        name: tensor
        for name, tensor in tensors.items()
        if tensor.dtype != T.STRING and tensor.nbytes > _MAX_SMALL_TENSOR_BYTES
    }
    external: dict[str, ir.TensorProtocol] = {
        name: tensor for name, tensor in large.items() if isinstance(tensor, ir.ExternalTensor)
    }
    inline_bytes = sum(tensor.nbytes for name, tensor in large.items() if name not in external)
    return external if inline_bytes <= _MAX_INLINE_BYTES else large


def _remove_nodes(model: ir.Model, labels: Collection[str]) -> None:
    """Remove the nodes that have one of `labels` or an unknown domain, and turn their outputs into graph inputs.

    If an output's type is unknown, its consumers are removed too.
    """
    graph, untyped_values, removed_nodes = model.graph, set[ir.Value](), []
    for node in graph:
        nested_nodes = iter_nodes([node])
        is_excluded = any(get_node_label(inner) in labels or has_unknown_domain(inner, model) for inner in nested_nodes)
        if not is_excluded and untyped_values.isdisjoint(iter_all_inputs(node)):
            continue
        removed_nodes.append(node)
        for value in filter(is_used, node.outputs):
            dtype = get_value_info(value).dtype
            value_type = ir.TensorType(dtype) if dtype else value.type
            if value_type is None:
                untyped_values.add(value)
            else:
                graph.inputs.append(new_input := ir.Value(name=value.name, type=value_type))
                value.replace_all_uses_with(new_input, replace_graph_outputs=True)
    graph.outputs[:] = [value for value in graph.outputs if value not in untyped_values]
    graph.remove(removed_nodes)


def build_stub_model(model: ir.Model, excluded_labels: Collection[str] = ()) -> StubModel:
    """Build the stub of `model`, without the nodes of unknown domains and those whose label is in `excluded_labels`."""
    large_weights = _find_large_weights(model)
    has_unknown_in_functions = any(
        has_unknown_domain(node, model) for function in model.functions.values() for node in iter_nodes(function.graph)
    )
    needs_removal = (
        bool(excluded_labels)
        or has_unknown_in_functions
        or any(has_unknown_domain(node, model) for node in iter_nodes(model.graph))
    )
    if not large_weights and not needs_removal:
        return StubModel(model, {}, True)
    model = model.clone()
    if has_unknown_in_functions:
        functions.inline_functions(model, None)
    if needs_removal:
        _remove_nodes(model, excluded_labels)
    for name, tensor in large_weights.items():
        value = model.graph.initializers.pop(name)
        value.const_value, value.type, value.shape = None, ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
        if not value.is_graph_input():
            model.graph.inputs.append(value)
    return StubModel(model, large_weights, not needs_removal)
