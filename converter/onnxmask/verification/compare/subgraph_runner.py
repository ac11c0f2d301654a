"""Runs a subgraph on onnxruntime as a model of its own."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxmask.errors import ModelError
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import iter_nodes
from onnxmask.graph.single_node import IR_VERSION
from onnxmask.verification.compare.partitioning import Subgraph
from onnxmask.verification.reference import engines
from onnxmask.verification.reference.serialization import create_type_proto, get_type_key, serialize_anonymized


class CannotLoadError(ModelError):
    """onnxruntime cannot load the converted model or one of its subgraphs."""


class SubgraphRunner:
    """Runs subgraphs of one model on onnxruntime. Subgraphs that differ only in names share a session."""

    def __init__(self, model: ir.Model, kernels: bool) -> None:
        self.model, self.kernels = model, kernels
        self._engines_by_proto: dict[bytes, engines.Engine] = {}
        self._engines_by_subgraph: dict[Hashable, engines.Engine] = {}

    def _build_model_proto(self, subgraph: Subgraph, data: list[Any], expected: Mapping[str, Any]) -> onnx.ModelProto:
        names = {str(value.name): f"input:{index}" for index, value in enumerate(subgraph.inputs)}
        inputs = list(map(onnx.helper.make_value_info, names.values(), map(create_type_proto, data)))
        nodes = [serialize_anonymized(node, names) for node in subgraph.nodes]
        outputs = [onnx.ValueInfoProto(name=names[str(value.name)]) for value in subgraph.outputs]
        for output, value in zip(outputs, subgraph.outputs, strict=True):
            if str(getattr(expected.get(str(value.name)), "dtype", "")) == "bfloat16":
                output.type.tensor_type.elem_type = T.BFLOAT16
        called = dict.fromkeys(node.op_identifier() for node in iter_nodes(subgraph.nodes))
        return onnx.helper.make_model(
            onnx.helper.make_graph(nodes, "subgraph", inputs, outputs),
            ir_version=max(IR_VERSION, self.model.ir_version),
            opset_imports=[onnx.helper.make_opsetid(*opset) for opset in self.model.opset_imports.items()],
            functions=[
                ir.serde.serialize_function(self.model.functions[key]) for key in called if key in self.model.functions
            ],
        )

    def _get_engine(self, subgraph: Subgraph, data: list[Any], expected: Mapping[str, Any]) -> engines.Engine:
        proto = self._build_model_proto(subgraph, data, expected)
        serialized = proto.SerializeToString()
        if serialized not in self._engines_by_proto:
            model = ir.from_proto(proto)
            self._engines_by_proto[serialized] = engines.create_engine(
                model, engines.create_single_thread_options, kernels=self.kernels
            )
        return self._engines_by_proto[serialized]

    def __call__(self, subgraph: Subgraph, data: list[Any], expected: Mapping[str, Any]) -> dict[str, Any]:
        """Run `subgraph` on `data`, and return its outputs by name. `expected` shows which of them are bfloat16."""
        if not all(isinstance(item, np.ndarray | list) for item in (*data, *expected.values())):
            raise CannotLoadError("it reads an optional value or a map")
        key = (id(subgraph), *map(get_type_key, data))
        if key not in self._engines_by_subgraph:
            try:
                self._engines_by_subgraph[key] = self._get_engine(subgraph, data, expected)
            except ModelError as error:
                raise CannotLoadError(str(error)) from None
        results = self._engines_by_subgraph[key]({f"input:{index}": item for index, item in enumerate(data)})
        return dict(zip((str(value.name) for value in subgraph.outputs), results.values(), strict=True))
