"""Support for values whose type contains a map, such as ZipMap's output, which onnx-ir cannot represent.

In onnx-ir such a value has no type. Its type is kept in the value's metadata and restored on serialization.
"""

from collections.abc import Iterator

import onnx
import onnx_ir as ir

_MAP_TYPE_KEY = "onnxmask.map_type"


def iter_graph_protos(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield `graph` and all its subgraphs, recursively."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from iter_graph_protos(attribute.g)


def _iter_value_infos(model: onnx.ModelProto) -> Iterator[onnx.ValueInfoProto]:
    for graph in iter_graph_protos(model.graph):
        yield from (*graph.input, *graph.output, *graph.value_info)
    for function in model.functions:
        yield from function.value_info


def _contains_map(type_proto: onnx.TypeProto) -> bool:
    field_name = type_proto.WhichOneof("value")
    if field_name in ("sequence_type", "optional_type"):
        return _contains_map(getattr(type_proto, field_name).elem_type)
    return bool(type_proto.HasField("map_type"))


def from_proto(model: onnx.ModelProto) -> ir.Model:
    """Convert `model` to onnx-ir. Its map types are first moved to metadata, which modifies the proto."""
    for value in _iter_value_infos(model):
        if _contains_map(value.type):
            value.metadata_props.add(key=_MAP_TYPE_KEY, value=value.type.SerializeToString().hex())
            value.ClearField("type")
    return ir.from_proto(model)


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """Convert `model` to a proto, and restore its map types from the metadata."""
    proto = ir.to_proto(model)
    for value in _iter_value_infos(proto):
        for entry in [entry for entry in value.metadata_props if entry.key == _MAP_TYPE_KEY]:
            value.type.ParseFromString(bytes.fromhex(entry.value))
            value.metadata_props.remove(entry)
    return proto
