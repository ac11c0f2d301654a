"""Execution of a model on onnxruntime."""

import os
import threading
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

import onnxmask_ops
from onnxmask.errors import ModelError
from onnxmask.graph.nodes import get_canonical_name, iter_model_graphs
from onnxmask.model import external_data, map_types, saving
from onnxmask.runtime.failures import parse_ort_error
from onnxmask.runtime.providers import PROVIDER_NAMES
from onnxmask.runtime.providers.startup import require_cuda
from onnxmask_ops import extensions

Feeds = Mapping[str, Any]

DATA_DIRECTORY_KEY = "session.model_external_initializers_file_folder_path"
_ORT_DOMAINS = frozenset(["", "ai.onnx", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc", "com.ms.internal.nhwc"])


def has_unknown_domain(node: ir.Node, model: ir.Model) -> bool:
    """Return whether `node`, a node of `model`, needs a third-party custom-op library."""
    is_known = node.domain in _ORT_DOMAINS or node.op_identifier() in model.functions
    return not is_known and not get_canonical_name(node.domain, node.op_type)


def needs_third_party_operators(model: ir.Model) -> bool:
    """Return whether any node of `model` needs a third-party custom-op library."""
    return any(has_unknown_domain(node, model) for graph in iter_model_graphs(model) for node in graph)


def uses_kernels(model: ir.Model) -> bool:
    """Return whether `model` has a node of one of our operators."""
    return any(get_canonical_name(node.domain, node.op_type) for graph in iter_model_graphs(model) for node in graph)


def uses_extensions(model: ir.Model) -> bool:
    """Return whether `model` has a node that needs onnxruntime-extensions."""
    nodes = (node for graph in iter_model_graphs(model) for node in graph)
    return any(node.domain in extensions.DOMAINS and has_unknown_domain(node, model) for node in nodes)


def register_operators(model: ir.Model, options: Any, use_kernels: bool = True) -> None:
    """Register on `options` the available libraries that `model` needs; ours only if `use_kernels` is true."""
    if use_kernels and uses_kernels(model) and not onnxmask_ops.why_no_kernels():
        onnxmask_ops.register(options)
    elif uses_extensions(model):
        extensions.register_extensions(options)


def to_session_proto(model: ir.Model, options: Any) -> onnx.ModelProto:
    """Convert `model` to a proto for a session, and set its external data directory on the SessionOptions `options`."""
    tensors = external_data.list_tensors(model)
    directories = {os.fspath(tensor.base_dir) for tensor in tensors if isinstance(tensor, ir.ExternalTensor)}
    if sum(tensor.nbytes for tensor in tensors if not isinstance(tensor, ir.ExternalTensor)) > saving.MAX_INLINE_BYTES:
        raise ModelError("it holds over 2 GB of weights in memory. Save it, and give its path.")
    if directories:
        root = os.path.commonpath(list(directories))
        options.add_session_config_entry(DATA_DIRECTORY_KEY, os.fsencode(root))  # a str must be UTF-8
        model = model.clone()
        external_data.replace_tensors(
            model,
            lambda tensor: (
                external_data.relocate_tensor(tensor, os.path.relpath(tensor.path, root), tensor.offset)
                if isinstance(tensor, ir.ExternalTensor)
                else tensor
            ),
        )
    return map_types.to_proto(model)


def _cast_bfloat16_io(graph: onnx.GraphProto) -> dict[str, str]:
    """Expose bfloat16 inputs and outputs, which NumPy cannot pass, as float32. Return the new names by old name."""
    float32_names, initializer_names = {}, {tensor.name for tensor in graph.initializer}
    for values, is_input in ((graph.input, True), (graph.output, False)):
        for value in values:
            if value.type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16 and not (
                is_input and value.name in initializer_names
            ):
                name, float32_name = value.name, f"{value.name}:float32"
                value.name, value.type.tensor_type.elem_type = float32_name, onnx.TensorProto.FLOAT
                if is_input:
                    graph.node.insert(
                        0, onnx.helper.make_node("Cast", [float32_name], [name], to=onnx.TensorProto.BFLOAT16)
                    )
                elif name not in float32_names:
                    graph.node.append(onnx.helper.make_node("Cast", [name], [float32_name], to=onnx.TensorProto.FLOAT))
                float32_names[name] = float32_name
    return float32_names


def _name_unnamed_nodes(graph: onnx.GraphProto) -> None:
    """Name each unnamed node after its output, as reports do, so that onnxruntime's errors identify it."""
    used_names = {node.name for node in graph.node}
    for node in graph.node:
        name = next(filter(None, node.output), "")
        if not node.name and name not in used_names:
            node.name = name
            used_names.add(name)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _name_unnamed_nodes(attribute.g)


def create_quiet_options(optimize: bool = True) -> Any:
    """Create SessionOptions that log only fatal errors. Graph optimizations are disabled unless `optimize` is true."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


class Runner:
    """An onnxruntime session that maps named inputs to named outputs, supports bfloat16, and raises OrtError."""

    def __init__(
        self, model: ir.Model | onnx.ModelProto, options: Any, provider: str = "cpu", use_kernels: bool = True
    ) -> None:
        """Load a model.

        Args:
            model: The model. A proto is modified in place.
            options: The SessionOptions. For an IR model, they receive its custom-op libraries and data directory.
            provider: "cpu" or "cuda".
            use_kernels: Whether onnxmask's operators run on its kernels instead of their function bodies.
        """
        if isinstance(model, ir.Model):
            register_operators(model, options, use_kernels)
            model = to_session_proto(model, options)
        self._output_names = [value.name for value in model.graph.output]
        self._float32_names = _cast_bfloat16_io(model.graph)
        _name_unnamed_nodes(model.graph)
        try:
            self.session = ort.InferenceSession(
                model.SerializeToString(), options, [PROVIDER_NAMES[provider]], enable_fallback=False
            )
        except Exception as error:  # onnxruntime's errors share no base class
            raise parse_ort_error(error, loading=True) from None
        if provider == "cuda":
            require_cuda(self.session.get_providers())

    def __call__(self, feeds: Feeds, timeout_seconds: float | None = None) -> dict[str, Any]:
        """Run the model on `feeds`. After `timeout_seconds`, stop at the end of the current node and raise OrtError."""
        session_feeds = {
            self._float32_names.get(name, name): array.astype(np.float32) if name in self._float32_names else array
            for name, array in feeds.items()
        }
        try:
            results = (
                self.session.run(None, session_feeds)
                if timeout_seconds is None
                else self._run_with_timeout(session_feeds, timeout_seconds)
            )
        except Exception as error:
            raise parse_ort_error(error) from None
        pairs = zip(self._output_names, results, strict=True)
        return {
            name: result.astype(ml_dtypes.bfloat16) if name in self._float32_names else result for name, result in pairs
        }

    def _run_with_timeout(self, feeds: Feeds, timeout_seconds: float) -> Any:
        options = ort.RunOptions()
        options.log_severity_level = 4
        timer = threading.Timer(timeout_seconds, setattr, [options, "terminate", True])
        timer.start()
        try:
            return self.session.run(None, feeds, options)
        finally:
            timer.cancel()
