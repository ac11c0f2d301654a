"""Unpadding of real architectures, with small sizes and random weights."""

import json

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import onnxmask
from models import families
from tests.converter.passes.unpadding.support import assert_matches_source, list_packed_nodes, make_edge_case_masks
from tests.support import CONFIGS, create_session, list_op_types, run_session, to_proto

LEGACY, DYNAMO, OPSET_23 = (False, 17), (True, 18), (True, 23)
EXPORTS = [
    *((name, "tokens", "eager", LEGACY) for name in families.CONFIGS if name != "convbert"),
    *((name, "tokens", "sdpa", LEGACY) for name in ("bert", "modernbert", "t5", "llama")),
    *((name, "classifier", "eager", LEGACY) for name in ("roberta", "deberta-v2", "gpt2")),
    *((name, head, "eager", LEGACY) for name in ("gpt2", "llama") for head in ("cache", "past")),
    ("mpnet", "mean", "eager", DYNAMO),
    ("deberta-v2", "tokens", "eager", DYNAMO),
    ("llama", "cache", "sdpa", DYNAMO),
    ("bert", "classifier", "sdpa", OPSET_23),
    ("bart", "tokens", "sdpa", OPSET_23),
]


def make_batches(model, sizes=((6, 19), (1, 1))):
    rng, caches = np.random.default_rng(0), to_proto(model).graph.input[2:]
    for batch_size, sequence_length in sizes:
        past_length = 3 if caches else 0
        feeds = {"ids": rng.integers(3, families.VOCABULARY_SIZE, (batch_size, sequence_length))}
        feeds["mask"] = make_edge_case_masks(past_length + sequence_length, rng)[-batch_size:]
        for cache in caches:
            head_count = cache.type.tensor_type.shape.dim[1].dim_value
            feeds[cache.name] = rng.standard_normal((batch_size, head_count, past_length, 8), np.float32)
        yield feeds


def count_matmul_rows(model, feeds, directory):
    """Return the row count of each MatMul with a weight matrix, from a profile that is written to `directory`."""
    session = create_session(model, kernels=True, profile=directory / "profile")
    run_session(session, feeds)
    with open(session.end_profiling(), encoding="utf-8") as file:
        nodes = [event["args"] for event in json.load(file) if event["name"].endswith("_kernel_time")]
    shapes = [
        [next(iter(entry.values())) for entry in node["input_type_shape"]]
        for node in nodes
        if node["op_name"] == "MatMul"
    ]
    return [int(np.prod(entry[0][:-1])) for entry in shapes if len(entry[-1]) == 2 or len(entry) == 1]


@pytest.mark.parametrize(("family", "head", "attention", "exporter"), EXPORTS, ids=str)
def test_family_matches_source(family, head, attention, exporter, tmp_path):
    path = families.export_model(
        families.Transformer.from_config(family, head, attention), tmp_path / "model.onnx", *exporter
    )
    is_zeroed = head in ("tokens", "cache", "past") and family not in ("t5", "bart")
    for config in CONFIGS:
        assert_matches_source(path, make_batches(path), is_zeroed, unpad=True, **config)
    result = onnxmask.convert(path, "fast", unpad=True)
    assert (result.report.applied["unpad"], result.report.verification.verified) == (1, True)
    assert sum("PackedAttention" in name for name in list_op_types(result)) == (0 if head == "past" else 2)
    assert not onnxmask.convert(result.model, "fast", verify=False, unpad=True).report.applied
    assert ("unpad" in onnxmask.convert(path, "fast", verify=False).report.applied) != is_zeroed


@pytest.mark.parametrize(
    ("batch_first", "exporter", "fixed_shape"),
    [(False, LEGACY, None), (True, LEGACY, (6, 7)), (True, DYNAMO, None), (True, OPSET_23, None)],
    ids=str,
)
def test_pytorch_transformer_encoder_matches_source(batch_first, exporter, fixed_shape, tmp_path):
    """The legacy exporter freezes its length at 7."""
    path = families.export_model(families.TorchEncoder(batch_first), tmp_path / "model.onnx", *exporter, fixed_shape)
    assert "unpad" in onnxmask.convert(path, verify=False, unpad=True).report.applied
    reference_model = families.export_model(families.TorchEncoder(batch_first), tmp_path / "like.onnx", *LEGACY, (6, 7))
    for config in CONFIGS:
        assert_matches_source(
            path, make_batches(path, [(6, 7)]), True, reference_model=reference_model, unpad=True, **config
        )


@pytest.mark.parametrize("shape", [(6, 8), (1, 12)])
@pytest.mark.parametrize("head", ["tokens", "classifier"])
def test_fixed_shapes_match_source(shape, head, tmp_path):
    path = families.export_model(
        families.Transformer.from_config("bert", head, "sdpa"), tmp_path / "model.onnx", *LEGACY, shape
    )
    assert "unpad" in onnxmask.convert(path, verify=False, unpad=True).report.applied
    (feeds,) = make_batches(path, [(6, shape[1])])
    sub_batches = [{name: x[start : start + shape[0]] for name, x in feeds.items()} for start in range(0, 6, shape[0])]
    assert_matches_source(path, sub_batches, head == "tokens", unpad=True, target="fast")


@pytest.mark.parametrize(("family", "attention"), [("t5", "eager"), ("bart", "sdpa")])
def test_encoder_is_unpadded_before_fixed_length_decoder(family, attention, tmp_path):
    module = families.Transformer.from_config(family, "tokens", attention)
    path = families.export_model(module, tmp_path / "model.onnx", *LEGACY, (6, 8))
    assert "unpad" in onnxmask.convert(path, "fast", verify=False).report.applied
    assert_matches_source(path, make_batches(path, [(6, 8)]), False, 1e-4, target="fast")


class PaddedEncoderDecoder(families.Transformer):
    def forward(self, ids, mask):
        return (self.model(ids, mask, decoder_input_ids=ids % 7, decoder_attention_mask=mask, use_cache=False)[0],)


def test_encoder_and_decoder_are_both_unpadded(tmp_path):
    path = families.export_model(
        PaddedEncoderDecoder.from_config("bart", "tokens", "sdpa"), tmp_path / "model.onnx", *LEGACY, (6, 8)
    )
    assert onnxmask.convert(path, unpad=True).report.applied["unpad"] == 2
    assert_matches_source(path, make_batches(path, [(6, 8)]), True, 1e-4, unpad=True)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    module = families.Transformer.from_config("bert", "classifier", "eager", initializer_range=0.05)
    return families.export_model(module, tmp_path_factory.mktemp("bert") / "model.onnx", *LEGACY)


def test_matmuls_get_real_tokens_and_last_layer_gets_selected_tokens(classifier, tmp_path):
    feeds = {"ids": np.full((3, 20), 5), "mask": (np.arange(20) < np.array([[20], [4], [6]])).astype(np.int64)}
    for target in ("standard", "fast"):
        rows = count_matmul_rows(onnxmask.convert(classifier, target, verify=False, unpad=True), feeds, tmp_path)
        assert sorted(rows) == [3] * 4 + [30] * 8


def test_decline_names_convolution_over_tokens(tmp_path):
    path = families.export_model(
        families.Transformer.from_config("convbert", "tokens", "eager"), tmp_path / "model.onnx", *LEGACY
    )
    report = onnxmask.convert(path, verify=False, unpad=True).report
    assert "unpad" not in report.applied
    assert any("(Conv) reads padded tokens" in declined.reason for declined in report.declined)


class CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, model):
        self.remaining = make_batches(model)

    def get_next(self):
        return next(self.remaining, None)


def quantize_model(source, path, kind):
    if kind == "dynamic":
        quantization.quantize_dynamic(source, path)
    elif kind == "dynamic, with attention":
        quantization.quantize_dynamic(source, path, extra_options={"MatMulConstBOnly": False})
    elif kind == "4 bits":
        quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=16, op_types_to_quantize=("MatMul", "Gather"))
        quantizer.process()
        onnx.save(quantizer.model.model, path)
    else:
        quant_format = quantization.QuantFormat[kind]
        quantization.quantize_static(source, path, CalibrationReader(source), quant_format, ["MatMul", "Gemm"])
    return path


@pytest.mark.parametrize("kind", ["dynamic", "dynamic, with attention", "4 bits", "QDQ", "QOperator"])
def test_quantized_model_matches_source(kind, classifier, tmp_path):
    path = quantize_model(classifier, tmp_path / "quantized.onnx", kind)
    for target in ("standard", "fast"):
        report = onnxmask.convert(path, target, unpad=True).report
        assert ("unpad" in report.applied, report.verification.verified) == (True, True)
        assert_matches_source(
            path, make_batches(path), False, 2e-5 if kind == "4 bits" else 5e-3, unpad=True, target=target
        )
    default_report = onnxmask.convert(path, "fast", verify=False).report
    assert ("unpad" in default_report.applied) != kind.startswith("dynamic")


def test_static_int8_is_unpadded_from_opset_21(tmp_path):
    module = families.Transformer.from_config("bert", "classifier", "sdpa", initializer_range=0.05)
    path = quantize_model(
        families.export_model(module, tmp_path / "model.onnx", *OPSET_23), tmp_path / "quantized.onnx", "QDQ"
    )
    assert "unpad" in onnxmask.convert(path, "fast").report.applied
    assert_matches_source(path, make_batches(path), False, 5e-3, target="fast")


def test_verification_allows_dynamic_requantization_but_detects_fault(tmp_path):
    source = families.export_model(
        families.Transformer.from_config("bert", "tokens", "eager"), tmp_path / "model.onnx", *LEGACY
    )
    path = quantize_model(source, tmp_path / "quantized.onnx", "dynamic")
    result = onnxmask.convert(path, unpad=True)
    assert result.report.verification.verified
    softmax = next(node for node in list_packed_nodes(result.model) if node.op_type == "Softmax")
    softmax.op_type = "Hardmax"
    with pytest.raises(onnxmask.MismatchError):
        onnxmask.verify(path, result.model, unpad=True)
