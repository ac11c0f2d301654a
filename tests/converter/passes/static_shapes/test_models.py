"""Tests on routed blocks, and on the detectors that models/detectors.py exported to $ONNXMASK_DETECTORS."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxmask
from tests.converter.passes.static_shapes import experts
from tests.converter.passes.static_shapes.support import assert_padded, convert_padded, create_cpu_session, run_by_name
from tests.support import create_session, list_op_types, to_proto

SIZE = 100


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize(("accumulate", "dynamic"), [("index_add", False), ("index_put", True)])
def test_routed_block_output_is_independent_of_pad_size(dynamo, accumulate, dynamic):
    model = experts.export_routed_block(dynamo, accumulate, dynamic)
    result = convert_padded(model, 2, provider="cuda", verify=True)
    assert [value.name for value in result.model.graph.outputs] == ["y"]
    assert dynamic or result.model.graph.outputs[0].shape.is_static()
    assert "Every expert runs on every token: 2.0x" in str(result.report).replace("\n", " ")
    x = np.random.default_rng(0).normal(size=(2, experts.SEQUENCE_LENGTH, experts.WIDTH)).astype("f")
    source, static = create_session(model), create_cpu_session(result)
    for tokens in (x, np.broadcast_to(x[0, 0], x.shape)):  # the second leaves two experts idle
        assert_padded(run_by_name(static, {"x": tokens}), run_by_name(source, {"x": tokens}), 2)


@pytest.mark.skipif("ONNXMASK_DETECTORS" not in os.environ, reason="needs the exports of models/detectors.py")
@pytest.mark.parametrize("name", ["retinanet", "ssd", "faster_rcnn"])
def test_detector_matches_with_zero_some_and_overflowing_detections(name):
    model = onnx.load(Path(os.environ["ONNXMASK_DETECTORS"], f"{name}.onnx"))
    result = convert_padded(model, SIZE, provider="cuda")
    assert [list(value.shape) for value in result.model.graph.outputs] == [[SIZE, 4], [SIZE], [SIZE], [], [], []]
    assert "If" not in list_op_types(result)
    for node in result.model.graph:
        if node.op_type == "NonMaxSuppression":
            producers = [value.producer() for value in node.inputs]
            assert [producer.op_type for producer in (producers[0].inputs[1].producer(), producers[2])] == [
                "Constant"
            ] * 2

    findings = [
        finding
        for finding in onnxmask.check(model, "cuda")
        if finding.kind == "data-dependent shape" and not finding.fixed
    ]
    assert {finding.why_not for finding in findings} == {"--pad-to N makes it static"}

    source, static, counts = create_session(model), create_session(to_proto(result)), []
    shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]
    noise = np.random.default_rng(0).random(shape, "f") - 0.5
    for amplitude in (0, 0.005, 0.01, 0.1, 0.2, 0.3, 1):
        feeds = {"image": 0.5 + amplitude * noise}
        actual = run_by_name(static, feeds)
        assert_padded(actual, run_by_name(source, feeds), SIZE, 1e-4)
        counts.append(int(actual["boxes_count"]))
    assert min(counts) == 0 and max(counts) > SIZE and any(0 < count < SIZE for count in counts), counts
