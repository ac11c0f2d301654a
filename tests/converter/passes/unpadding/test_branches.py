"""Layers inside an If, with their weights in the outer graph, as in optimum's merged decoders."""

import numpy as np
import onnx
import pytest
from onnx import helper

import onnxmask
from tests.converter.passes.unpadding.support import assert_matches_source
from tests.converter.passes.unpadding.test_search import ENDINGS, build_layer, get_decline_reasons, make_batches
from tests.support import list_op_types, to_proto


def make_branch(model, prefix, outer_node_count):
    """Return the nodes of `model` after the first `outer_node_count` as a graph, with `prefix` before its values."""
    graph = onnx.GraphProto(name=prefix, node=model.graph.node[outer_node_count:], output=model.graph.output)
    local_names = {name for node in graph.node for name in node.output}
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [prefix + name if name in local_names else name for name in names]
        for attribute in node.attribute:
            for inner in attribute.g.node:
                inner.input[:] = [prefix + name if name in local_names else name for name in inner.input]
    graph.output[0].name = prefix + "y"
    return graph


def merge_models(first, second, outer_node_count=0, ending=None, condition="use_first"):
    """Return a model that runs `first` or `second` in an If, followed by the operator `ending`."""
    branches = {
        name: make_branch(model, f"{condition}/{name}/", outer_node_count)
        for name, model in (("then_branch", first), ("else_branch", second))
    }
    nodes = [helper.make_node("If", [condition], ["result" if ending else "y"], **branches)]
    nodes += [helper.make_node(ending, ["result"], ["y"])] if ending else []
    merged = onnx.ModelProto.FromString(first.SerializeToString())
    del merged.graph.node[outer_node_count:]
    merged.graph.node.extend(nodes)
    merged.graph.input.append(helper.make_tensor_value_info(condition, onnx.TensorProto.BOOL, [1]))
    return merged


def add_conditions(batches, values=(True, False), name="use_first"):
    return [feeds | {name: np.array([value])} for feeds in batches for value in values]


@pytest.mark.parametrize(("outer_node_count", "ending"), [(0, None), (1, "Identity"), (2, None)])
def test_both_branches_are_unpadded(outer_node_count, ending):
    model = merge_models(build_layer(), build_layer(), outer_node_count, ending)
    result = onnxmask.convert(model, unpad=True)
    assert (result.report.applied["unpad"], result.report.zeroed_outputs) == (2, ["y"])
    assert result.report.verification.verified
    assert len(to_proto(result).graph.initializer) <= len(model.graph.initializer)
    assert any("--unpad would skip the padded tokens, and 'y'" in str(finding) for finding in onnxmask.check(model))
    for target in ("standard", "fast"):
        assert_matches_source(model, add_conditions(make_batches()), True, unpad=True, target=target)


def test_nested_branch_is_unpadded():
    inner = merge_models(build_layer(), build_layer())
    model = merge_models(inner, build_layer(), condition="use_inner")
    assert onnxmask.convert(model, unpad=True).report.applied["unpad"] == 3
    assert_matches_source(model, add_conditions(add_conditions(make_batches()[:1]), name="use_inner"), True, unpad=True)


def test_declined_branch_keeps_its_values():
    declined = build_layer()
    declined.graph.node[-1].CopyFrom(helper.make_node("Softmax", ["h"], ["y"], axis=0))
    model = merge_models(build_layer(), declined)
    report = onnxmask.convert(model, unpad=True).report
    assert (report.applied["unpad"], report.verification.verified) == (1, True)
    assert any("(Softmax) reads padded tokens" in entry.reason for entry in report.declined)
    assert_matches_source(model, add_conditions(make_batches()[:1], [False]), False, unpad=True)


def test_fast_target_unpads_pooled_branches_by_default():
    model = merge_models(build_layer(ENDINGS["first token"]), build_layer(ENDINGS["masked sum"]))
    result = onnxmask.convert(model, "fast")
    assert list_op_types(result).count("onnxmask_PackedAttention") == 2
    assert_matches_source(model, add_conditions(make_batches()[:2]), False, 1e-4, target="fast")


def test_consumer_after_the_if_is_declined():
    model = merge_models(build_layer(), build_layer(), ending="Hardmax")
    assert "node 'y' (Hardmax) reads the tokens" in get_decline_reasons(model, unpad=True)


def test_zeros_at_real_tokens_of_a_branch_are_a_mismatch():
    model = merge_models(build_layer(), build_layer())
    faulty = to_proto(onnxmask.convert(model, unpad=True, verify=False))
    for graph in (attribute.g for node in faulty.graph.node for attribute in node.attribute if attribute.g.node):
        for node in graph.node:
            node.input[:] = ["ids" if name == "mask" else name for name in node.input]
    with pytest.raises(onnxmask.MismatchError):
        onnxmask.verify(model, faulty, unpad=True)
