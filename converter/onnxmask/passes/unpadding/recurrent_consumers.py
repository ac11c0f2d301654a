"""Matches a Gather that reorders the batch for a recurrent layer, as `pack_padded_sequence` is exported.

The recurrent layer ignores the positions beyond its `sequence_lens`, so the Gather need not read those tokens.
"""

from typing import NamedTuple

import onnx_ir as ir

from onnxmask.analysis.value_info import get_value_info
from onnxmask.graph.nodes import get_attribute, get_operator, get_optional_input, get_present_inputs, get_uses

_RECURRENT_OPS = ("LSTM", "GRU", "RNN")
_LENGTHS_INPUT = 4


class RecurrentConsumers(NamedTuple):
    """The nodes that read a reordered batch, up to the recurrent layers."""

    lengths: ir.Value  # of the sequences, in their new order
    batch_axis: int  # of the Gather's output
    nodes: list[ir.Node]  # each after its producer


def match_recurrent_consumers(gather: ir.Node) -> RecurrentConsumers | None:
    """Return the consumers of `gather`, which reorders the batch, if they read each sequence only up to its length."""
    output = gather.outputs[0]
    if get_operator(gather) != "Gather" or get_value_info(output).rank != 3:
        return None
    if get_value_info(get_present_inputs(gather)[1]).rank != 1:
        return None
    batch_axis = get_attribute(gather, "axis", 0) % 3
    pending, nodes, lengths = [(output, batch_axis)], [], set()
    for value, axis in pending:
        if value.is_graph_output():
            return None
        for node, index in get_uses(value):
            op_type = get_operator(node) if node.graph is gather.graph else None
            if op_type == "Transpose" and (perm := list(get_attribute(node, "perm", ())))[2:] == [2]:
                pending.append((node.outputs[0], perm.index(axis)))
            elif op_type in _RECURRENT_OPS and index == 0 and axis == 1 - get_attribute(node, "layout", 0):
                lengths.add(get_optional_input(node, _LENGTHS_INPUT))
            elif op_type != "Shape":
                return None
            nodes.append(node)
    if len(lengths) != 1 or (length := lengths.pop()) is None:
        return None
    return RecurrentConsumers(length, batch_axis, nodes)
