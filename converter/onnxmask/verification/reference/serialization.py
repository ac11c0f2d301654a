"""Serializes nodes and types without their names, so that equal nodes can share a session."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir


def create_type_proto(data: Any) -> onnx.TypeProto:
    """Return the ONNX type of `data`, a tensor or a sequence, without a shape."""
    if isinstance(data, list):
        return onnx.helper.make_sequence_type_proto(create_type_proto(data[0] if data else np.zeros(0, np.float32)))
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(data.dtype), None)


def get_type_key(data: Any) -> Hashable:
    """Return a hashable key for `data` that is equal whenever `create_type_proto` is."""
    return tuple(map(get_type_key, data[:1])) if isinstance(data, list) else data.dtype


def _rename_inputs(node: onnx.NodeProto, names: dict[str, str]) -> None:
    node.input[:] = [names.get(name, name) for name in node.input]
    for attribute in node.attribute:
        for inner in attribute.g.node:
            _rename_inputs(inner, names)


def serialize_anonymized(node: ir.Node, names: dict[str, str]) -> onnx.NodeProto:
    """Serialize `node` without its name, renaming its inputs by `names`. Add its new output names to `names`."""
    proto: onnx.NodeProto = ir.serde.serialize_node(node)
    for field in ("name", "doc_string", "metadata_props"):
        proto.ClearField(field)
    _rename_inputs(proto, names)
    proto.output[:] = [name and names.setdefault(name, f"result:{len(names)}") for name in proto.output]
    return proto
