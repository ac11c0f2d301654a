"""Real models verify with no options, and give the source's outputs on real batches."""

import numpy as np
import onnxruntime as ort
import pytest
import torch

import onnxmask
from models import hub

pytestmark = pytest.mark.real_models


def assert_converts(path, batches, expected_rewrites, tolerance):
    source = ort.InferenceSession(path)
    expected_outputs = [source.run(None, feeds)[0] for feeds in batches]
    for target in ("standard", "fast"):
        report = onnxmask.convert(path, target).report
        assert (report.verification.verified, report.problems) == (True, [])
        session = onnxmask.InferenceSession(path, target=target)
        for feeds, expected in zip(batches, expected_outputs, strict=True):
            np.testing.assert_allclose(session.run(None, feeds)[0], expected, atol=tolerance)
    assert expected_rewrites.items() <= report.applied.items()
    cuda_result = onnxmask.convert(path, provider="cuda", verify=False)
    assert not cuda_result.report.problems
    assert not onnxmask.convert(cuda_result.model, provider="cuda", verify=False).report.applied
    return expected_outputs


def test_minilm_converts():
    batches = [hub.make_token_feeds([140, 9, 77], pad_left) for pad_left in (False, True)]
    batches = [feeds | {"token_type_ids": np.zeros_like(feeds["input_ids"])} for feeds in batches]
    assert_converts(hub.download_minilm(), batches, {"masked_attention": 6}, 1e-4)


@pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])
def test_distilgpt2_converts(dynamo, tmp_path):
    module, batches = (
        hub.TextModel("distilgpt2"),
        [hub.make_token_feeds([140, 9], pad_left) for pad_left in (False, True)],
    )
    expected_outputs = assert_converts(
        hub.export_model(module, tmp_path / "model.onnx", dynamo), batches, {"masked_attention": 6}, 2e-3
    )
    with torch.no_grad():
        np.testing.assert_allclose(expected_outputs[0], module(*map(torch.tensor, batches[0].values())), atol=2e-3)


def test_distilgpt2_with_a_cache_converts(tmp_path):
    path = hub.export_model(hub.CachedDecoder("distilgpt2"), tmp_path / "model.onnx", dynamo=True)
    assert_converts(
        path,
        [hub.make_token_feeds([1], past=200), hub.make_token_feeds([30, 8], past=70)],
        {"masked_attention": 6},
        2e-3,
    )


def test_piper_converts():
    phonemes = np.random.default_rng(0).integers(1, 120, (1, 60))
    feeds = {"input": phonemes, "input_lengths": np.array([60]), "scales": np.array([0, 1, 0], np.float32)}
    assert_converts(hub.download_piper(), [feeds], {"expand_shape": 60}, 1e-3)
