import json

import numpy as np
import onnxruntime as ort
import pytest
import torch

import onnxmask
from models.export import ScoreFilter, build_attention
from tests.support import MODELS, create_session, list_op_types, parse_model, run_cli, run_model, run_session


def list_profiled_op_types(session):
    with open(session.end_profiling(), encoding="utf-8") as file:
        return {event["args"]["op_name"] for event in json.load(file) if event["cat"] == "Node"}


def test_exported_attention_runs_on_our_kernel_and_gives_pytorchs_numbers(tmp_path):
    process = run_cli("convert", MODELS / "attention.onnx", "-o", tmp_path / "fast.onnx", "--target", "fast")
    assert process.returncode == 0
    x = torch.randn(2, 150, 32, generator=torch.Generator().manual_seed(0))
    for use_kernels in (True, False):
        session = create_session(tmp_path / "fast.onnx", use_kernels, profile=tmp_path / "profile")
        np.testing.assert_allclose(run_session(session, {"x": x.numpy()})[0], build_attention()(x).detach(), atol=1e-5)
        assert ("onnxmask_MaskedAttention" in list_profiled_op_types(session)) == use_kernels


def test_inference_session_is_onnxruntimes_and_uses_our_kernels(tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = onnxmask.InferenceSession(MODELS / "token_cleaner.onnx", options)
    feeds = {
        "ids": np.array([[4, 0, 4]], np.int32),
        "scores": np.array([[1, 2, 4]], np.float32),
        "mask": np.ones((1, 3), bool),
    }
    assert isinstance(session, ort.InferenceSession)
    assert [output.tolist() for output in session.run(None, feeds)] == [[[1, -1, 4]], 5, [0, 4]]
    assert {"onnxmask_MaskedFill", "onnxmask_Unique"} <= list_profiled_op_types(session)
    assert len(list(tmp_path.iterdir())) == 1


def test_inference_session_names_a_node_that_cannot_run():
    with pytest.raises(onnxmask.ModelError, match="no complex kernels"):
        onnxmask.InferenceSession(
            parse_model("g (bool[2] m, complex64[2] x) => (complex64[2] y) { y = Where(m, x, x) }")
        )


@pytest.mark.parametrize("detection_count", [0, 3, 8, 40])
@pytest.mark.parametrize("provider", ["cpu", "cuda"])
def test_a_padded_score_filter_matches_pytorch(detection_count, provider):
    random = np.random.default_rng(detection_count)
    feeds = {
        "logits": random.normal(size=(100, 92)),
        "pred_boxes": random.random((100, 4)),
        "size": np.array([640, 480]),
    }
    feeds = {name: array.astype(np.float32) for name, array in feeds.items()}
    feeds["logits"][random.permutation(100)[:detection_count], random.integers(0, 91, detection_count)] = 20
    result = onnxmask.convert(MODELS / "score_filter.onnx", provider=provider, pad_to=8, inputs=feeds)
    assert not {"NonZero", "Compress", "Unique"} & set(list_op_types(result))
    assert [(value.name, list(value.shape)) for value in result.model.graph.outputs] == [
        *[("boxes", [8, 4]), ("scores", [8]), ("labels", [8])],
        *[("boxes_count", []), ("scores_count", []), ("labels_count", [])],
    ]
    outputs = run_model(result, feeds)
    for actual, count, expected in zip(
        outputs[:3], outputs[3:], ScoreFilter()(*map(torch.tensor, feeds.values())), strict=True
    ):
        assert count == detection_count == len(expected)
        np.testing.assert_allclose(actual[:detection_count], expected[:8], rtol=1e-5, atol=1e-4)
        assert not actual[detection_count:].any()
