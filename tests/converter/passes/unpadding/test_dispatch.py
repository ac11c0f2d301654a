"""The If that runs the dense layers on a batch with no padding."""

import json
from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxmask
from onnxmask.passes.unpadding.dispatch import is_dispatch
from tests.converter.passes.unpadding import test_group_query_attention as decoders
from tests.converter.passes.unpadding.encoders import MASKINGS, Transformer
from tests.converter.passes.unpadding.support import assert_matches_source
from tests.converter.passes.unpadding.test_branches import add_conditions, merge_models
from tests.converter.passes.unpadding.test_search import ENDINGS, build_layer, make_batches
from tests.support import CONFIGS, create_session, list_op_types, run_session, to_proto


def count_executed_ops(model, feeds, directory):
    session = create_session(model, kernels=True, profile=directory / "profile")
    run_session(session, feeds)
    with open(session.end_profiling(), encoding="utf-8") as file:
        return Counter(event["args"]["op_name"] for event in json.load(file) if event["name"].endswith("_kernel_time"))


def make_full_batch(batch_size, sequence_length):
    shape = (batch_size, sequence_length)
    return {"ids": np.random.default_rng(0).integers(0, 20, shape), "mask": np.ones(shape, np.int64)}


@pytest.mark.parametrize("target", ["standard", "fast"])
@pytest.mark.parametrize("masking", ["added", "selected", "guarded"])
def test_query_without_padding_runs_few_extra_nodes(masking, target, tmp_path):
    encoder = Transformer(masking=masking, pooling="none", layer_count=2)
    model, mask = encoder.build(), np.ones((1, 10), np.int64)
    result = onnxmask.convert(model, target, verify=False, unpad=True)
    source_ops, ops = (count_executed_ops(x, encoder.make_feeds(mask), tmp_path) for x in (model, result))
    assert "CumSum" not in ops
    assert ops.total() <= source_ops.total() + 12
    mask[0, -1] = 0
    assert "CumSum" in count_executed_ops(result, encoder.make_feeds(mask), tmp_path)


@pytest.mark.parametrize("masking", MASKINGS)
def test_both_branches_match_source(masking):
    encoder = Transformer(masking=masking, pattern="causal", pooling="none")
    masks = np.ones((1, 10), np.int64), np.ones((3, 4), np.int64), np.tri(4, dtype=np.int64)
    for config in CONFIGS:
        assert_matches_source(encoder.build(), list(map(encoder.make_feeds, masks)), True, unpad=True, **config)


def test_branches_share_the_initializers():
    model = build_layer()
    converted = to_proto(onnxmask.convert(model, verify=False, unpad=True))
    onnx.checker.check_model(converted, full_check=True)
    (dispatch,) = (node for node in converted.graph.node if node.op_type == "If")
    assert {tensor.name for tensor in converted.graph.initializer} <= {x.name for x in model.graph.initializer}
    for branch in dispatch.attribute:
        assert not branch.g.initializer
        assert {"w1", "w2"} <= {name for node in branch.g.node for name in node.input}
    assert converted.graph.output == model.graph.output


def test_nodes_around_the_layers_are_not_duplicated():
    start = """e = Gather(table, ids)  t0 = Transpose <perm = [0, 2, 1]> (e)
        c = Conv <pads = [1, 1]> (t0, filter)  x = Transpose <perm = [0, 2, 1]> (c)"""
    model = build_layer("first = Gather <axis = 1> (h, zero)  y = Softsign(first)", start=start)
    op_types = list_op_types(onnxmask.convert(model, unpad=True))
    assert [op_types.count(op_type) for op_type in ("If", "Conv", "Softsign")] == [1, 1, 1]
    assert_matches_source(model, [make_full_batch(1, 10), *make_batches()[:2]], False, 1e-4, unpad=True)


@pytest.mark.parametrize(("sequence_length", "is_packed"), [(16, False), (200, True)])
def test_long_classifier_input_stays_packed(sequence_length, is_packed, tmp_path):
    result = onnxmask.convert(build_layer(ENDINGS["first token"]), "fast", verify=False)
    assert ("CumSum" in count_executed_ops(result, make_full_batch(1, sequence_length), tmp_path)) == is_packed


@pytest.mark.parametrize("target", ["standard", "fast"])
def test_dense_branch_is_not_unpadded_again(target):
    result = onnxmask.convert(build_layer(), target, verify=False, unpad=True)
    assert not onnxmask.convert(to_proto(result), target, verify=False, unpad=True).report.applied
    assert not [finding for finding in onnxmask.check(to_proto(result)) if "--unpad" in str(finding)]


def test_cuda_model_has_no_dispatch():
    result = onnxmask.convert(build_layer(), provider="cuda", verify=False, unpad=True)
    assert "unpad" in result.report.applied
    assert not any(map(is_dispatch, result.model.graph))


@pytest.mark.parametrize("branch", ["then_branch", "else_branch"])
def test_verification_detects_fault_in_either_branch(branch):
    model = build_layer()
    result = onnxmask.convert(model, verify=False, unpad=True)
    (dispatch,) = filter(is_dispatch, result.model.graph)
    next(node for node in dispatch.attributes[branch].value if node.op_type == "Tanh").op_type = "Softsign"
    with pytest.raises(onnxmask.MismatchError):
        onnxmask.verify(model, result.model, unpad=True)


def test_transposed_weights_are_computed_outside_the_branches():
    model = build_layer(ending=None, start="e = Gather(table, ids)  tied = Transpose(w1)  x = MatMul(e, tied)")
    graph = onnxmask.convert(model, unpad=True).model.graph
    assert sum(node.inputs[:1] == (graph.initializers["w1"],) for node in graph.all_nodes()) == 1
    assert "tied" in {node.outputs[0].name for node in graph}


def test_mask_that_reads_the_shape_of_the_tokens_is_computed_once():
    masking = """dims = Shape(x)  length = Gather(dims, second)  limit = Squeeze(length)  step = Squeeze(second)
        range = Range(zero, limit, step)  count = ReduceSum(keys, third)  keep = Less(range, count)
        masked = Where(keep, scores, low)"""
    model = build_layer(masking=masking)
    (dispatch,) = filter(is_dispatch, onnxmask.convert(model, verify=False, unpad=True).model.graph)
    assert "Range" not in {node.op_type for node in dispatch.attributes["else_branch"].value}
    full_batch = make_full_batch(2, 5)
    assert_matches_source(model, [full_batch, full_batch | {"mask": np.tri(2, 5, dtype=np.int64)}], True, unpad=True)


@pytest.mark.parametrize("target", ["standard", "fast"])
def test_each_branch_of_a_merged_model_has_dense_layers(target, tmp_path):
    model, batches = merge_models(build_layer(), build_layer()), add_conditions([make_full_batch(1, 10)])
    result = onnxmask.convert(model, target, verify=False, unpad=True)
    assert not any("CumSum" in count_executed_ops(result, feeds, tmp_path) for feeds in batches)
    assert_matches_source(model, batches, True, unpad=True, target=target)


@pytest.mark.parametrize("sizes", [([6], 1, 6, 12), ([4, 7], 7, 7, 12)], ids=["dense", "packed"])
def test_cache_is_updated_in_place_within_a_branch(sizes):
    def run_in_place(model):
        session, feeds = create_session(model), decoders.make_feeds(*sizes)
        binding = session.io_binding()
        values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in feeds.items()}
        binding.bind_output("y")
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
            if name.startswith("past_"):
                binding.bind_ortvalue_output(name.removeprefix("past_"), value)
        session.run_with_iobinding(binding)
        return values["past_key1"].numpy()[0, :, : sizes[0][0]].copy()

    model = decoders.build_decoder()
    converted = onnxmask.convert(model, verify=False, unpad=True)
    assert any(map(is_dispatch, converted.model.graph))
    np.testing.assert_allclose(run_in_place(converted), run_in_place(model), atol=1e-4)
