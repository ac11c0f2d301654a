"""Single-node models, used to query onnx or onnxruntime about one node."""

from collections.abc import Iterable, Mapping, Sequence

import onnx

IR_VERSION = 10


def make_single_node(
    op_type: str, inputs: Sequence[object], attributes: Iterable[bytes], output_count: int
) -> onnx.NodeProto:
    """Create an `op_type` node with inputs named i0, i1, ... and `output_count` outputs named o0, o1, ...

    An input is omitted where `inputs` holds None. `attributes` holds serialized AttributeProtos.
    """
    names = ["" if operand is None else f"i{index}" for index, operand in enumerate(inputs)]
    node = onnx.helper.make_node(op_type, names, [f"o{index}" for index in range(output_count)])
    node.attribute.extend(map(onnx.AttributeProto.FromString, attributes))
    return node


def make_single_node_model(
    node: onnx.NodeProto, types: Mapping[str, onnx.TypeProto], opsets: Mapping[str, int]
) -> onnx.ModelProto:
    """Wrap `node` in a model. `types` maps input names to types, and `opsets` maps domains to versions."""
    inputs = [onnx.helper.make_value_info(name, type_proto) for name, type_proto in types.items()]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    imports = [onnx.helper.make_opsetid(*opset) for opset in opsets.items()]
    graph = onnx.helper.make_graph([node], "node", inputs, outputs)
    return onnx.helper.make_model(graph, ir_version=IR_VERSION, opset_imports=imports)
