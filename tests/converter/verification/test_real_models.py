"""Real models that amplify rounding or need long inputs verify with no options, and faults in them are detected."""

import os
import warnings

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from onnxruntime.transformers import fusion_options, optimizer

import onnxmask
from models import hub
from tests.converter.verification import pass_faults
from tests.converter.verification.fault_injection import FaultCounter

pytestmark = pytest.mark.real_models

# Piper takes several seconds for each fault.
FAULT_COUNT = int(os.environ.get("ONNXMASK_FAULTS", "3"))


def convert_and_verify(path, **options):
    report = onnxmask.convert(path, "fast", **options).report
    assert report.applied
    assert report.verification.verified, report.verification
    return report.verification


class LogitsWrapper(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return self.model(*inputs).logits


def export_model(model, feeds, path):
    axes = {name: {0: "batch", 1: "length"} for name in feeds}
    with warnings.catch_warnings(action="ignore"):
        arguments = tuple(map(torch.tensor, feeds.values()))
        torch.onnx.export(
            LogitsWrapper(model).eval(), arguments, path, input_names=list(feeds), dynamic_axes=axes, dynamo=False
        )
    return path


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, attn_implementation="eager")
    return export_model(model, hub.make_token_feeds([9, 6]), tmp_path_factory.mktemp("reranker") / "model.onnx")


class CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([hub.make_token_feeds([30, 12])])

    def get_next(self):
        return next(self.batches, None)


def test_int8_minilm_is_verified():
    assert convert_and_verify(hub.download_minilm_int8()).cosine > 0.95


def test_unpadded_int8_minilm_is_verified_within_float_tolerance():
    assert convert_and_verify(hub.download_minilm_int8(), unpad=True).allowance <= 1e-4


def test_swapped_rows_in_unpadded_int8_minilm_are_caught(monkeypatch):
    pass_faults.swap_two_rows(monkeypatch)
    result = onnxmask.convert(hub.download_minilm_int8(), verify=False, unpad=True)
    monkeypatch.undo()
    with pytest.raises(onnxmask.MismatchError):
        onnxmask.verify(hub.download_minilm_int8(), result.model, unpad=True, input_shapes={"input_ids": [3, 20]})


def test_unpadding_after_the_transformer_optimizer_is_verified():
    """Use the options of optimum's level O3."""
    options = fusion_options.FusionOptions("bert")
    options.enable_gelu_approximation, options.enable_embed_layer_norm = True, False
    model = optimizer.optimize_model(str(hub.download_minilm()), "bert", 12, 384, options, opt_level=2).model
    report = onnxmask.convert(model, unpad=True).report
    assert (report.zeroed_outputs, report.verification.verified) == (["last_hidden_state"], True)


def test_dynamically_quantized_reranker_is_verified(reranker, tmp_path):
    quantization.quantize_dynamic(reranker, tmp_path / "int8.onnx")
    assert convert_and_verify(tmp_path / "int8.onnx").cosine > 0.99


@pytest.mark.parametrize("operators", [["MatMul", "Gemm"], None], ids=["products", "everything"])
def test_statically_quantized_reranker_is_verified(reranker, operators, tmp_path):
    quantization.quantize_static(reranker, tmp_path / "int8.onnx", CalibrationReader(), op_types_to_quantize=operators)
    assert convert_and_verify(tmp_path / "int8.onnx").cosine > 0.99


def test_kokoro_is_verified():
    """Use one short input set, since the generated sets take over a minute."""
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256))
    feeds = {"input_ids": [[0, 50, 83, 54, 156, 57, 135, 0]], "style": style, "speed": [1]}
    convert_and_verify(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"), inputs=feeds)


def test_wav2vec2_is_verified(tmp_path):
    model = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h", num_hidden_layers=2)
    feeds = {"input_values": np.zeros((2, 4000), np.float32), "attention_mask": np.ones((2, 4000), np.int64)}
    assert convert_and_verify(export_model(model, feeds, tmp_path / "model.onnx")).runs == 6


@pytest.mark.parametrize("model", [hub.download_minilm, hub.download_minilm_int8])
def test_faults_in_minilm_are_detected(model):
    batches = [hub.make_token_feeds([40, 9], left) for left in (False, True)]
    samples = [feeds | {"token_type_ids": np.zeros_like(feeds["input_ids"])} for feeds in batches]
    counter = FaultCounter()
    counter.inject_faults(model.__name__, model(), "fast", samples, FAULT_COUNT)
    counter.assert_detected(min_count=1)


def test_faults_in_piper_are_detected():
    phonemes = np.random.default_rng(0).integers(1, 120, (2, 12))
    feeds = {"input": phonemes, "input_lengths": np.array([12, 7]), "scales": np.array([0, 1, 0], np.float32)}
    counter = FaultCounter()
    counter.inject_faults("piper", hub.download_piper(), "standard", [feeds], FAULT_COUNT)
    counter.assert_detected(min_count=1)
