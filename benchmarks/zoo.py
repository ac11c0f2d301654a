"""The benchmarked models and their inputs. Exports are cached in a directory, so that later runs are faster."""

import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers import optimizer

from models import families, hub

Feeds = dict[str, np.ndarray]
_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MINILM_CONFIG = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}


class ModelSpec(NamedTuple):
    """How to create a model's file and its inputs."""

    write: Callable[[Path], object]  # creates the model file
    make_inputs: Callable[[Path], dict[str, Feeds]]  # a short and a long input, by name


class _FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model.eval()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)[0]


def _define_signal_model(
    build_module: Callable[[], torch.nn.Module], shapes: dict[str, tuple[int, ...]], dynamo: bool, opset: int
) -> ModelSpec:
    """Define a model with one float input, such as an image or a waveform."""
    first_shape, last_shape = next(iter(shapes.values())), list(shapes.values())[-1]
    axes = {
        axis: f"d{axis}" for axis, sizes in enumerate(zip(first_shape, last_shape, strict=True)) if len(set(sizes)) > 1
    }

    def write(path: Path) -> None:
        dynamic_arguments = {"dynamic_shapes": (axes,)} if dynamo else {"dynamic_axes": {"x": axes}}
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            torch.onnx.export(
                _FirstOutput(build_module()).eval(), (torch.randn(last_shape),), path, input_names=["x"],
                opset_version=opset, dynamo=dynamo, external_data=False, verbose=False, **dynamic_arguments,
            )  # fmt: skip

    rng = np.random.default_rng(0)
    return ModelSpec(
        write, lambda _: {name: {"x": rng.standard_normal(shape, np.float32)} for name, shape in shapes.items()}
    )


def make_text_feeds(path: Path, lengths: list[int], padded_length: int | None = None, past_length: int = 0) -> Feeds:
    """Return a right-padded batch for a text model.

    Args:
        path: The model file, which gives the input names.
        lengths: The number of real tokens in each sequence.
        padded_length: The padded sequence length. The default is the longest of `lengths`.
        past_length: The length of the key-value cache.
    """
    rng, padded_length = np.random.default_rng(0), padded_length or max(lengths)
    mask = (np.arange(past_length + padded_length) < past_length + np.array(lengths)[:, None]).astype(np.int64)
    feeds = {}
    for value in onnx.load(path, load_external_data=False).graph.input:
        if value.name.startswith("past"):
            _, head_count, _, head_size = (dim.dim_value for dim in value.type.tensor_type.shape.dim)
            feeds[value.name] = rng.standard_normal((len(lengths), head_count, past_length, head_size), np.float32)
        elif "mask" in value.name:
            feeds[value.name] = mask
        else:
            feeds[value.name] = rng.integers(1000, 20000, (len(lengths), padded_length)) * ("type" not in value.name)
    return feeds


def _make_sequence_inputs(path: Path) -> dict[str, Feeds]:
    return {f"{length} tokens": make_text_feeds(path, [length]) for length in (8, 384)}


def _make_decoder_inputs(path: Path) -> dict[str, Feeds]:
    return _make_sequence_inputs(path) | {"1 token after 512": make_text_feeds(path, [1], past_length=512)}


def _define_pretrained_model(repository: str, head: str, attention: str, dynamo: bool, opset: int) -> ModelSpec:
    def write(path: Path) -> None:
        families.export_model(families.Transformer.from_pretrained(repository, head, attention), path, dynamo, opset)

    return ModelSpec(write, _make_decoder_inputs if head == "past" else _make_sequence_inputs)


def _define_random_model(family: str, attention: str, dynamo: bool, **overrides: object) -> ModelSpec:
    def write(path: Path) -> None:
        config = _MINILM_CONFIG | {"vocab_size": 20000, "initializer_range": 0.02} | overrides
        families.export_model(families.Transformer.from_config(family, "tokens", attention, **config), path, dynamo)

    return ModelSpec(write, _make_sequence_inputs)


def _define_downloaded_model(
    download: Callable[[], Path], make_inputs: Callable[[Path], dict[str, Feeds]] = _make_sequence_inputs
) -> ModelSpec:
    return ModelSpec(lambda path: path.symlink_to(download()), make_inputs)


def run_transformers_optimizer(source: Path, path: Path) -> None:
    """Save to `path` the BERT model at `source`, after onnxruntime.transformers.optimizer."""
    logging.disable(logging.CRITICAL)
    optimizer.optimize_model(str(source), "bert", opt_level=0).save_model_to_file(str(path))


def _define_derived_model(name: str, derive: Callable[[Path, Path], object]) -> ModelSpec:
    return ModelSpec(lambda path: derive(get_model_path(name, path.parent), path), _make_sequence_inputs)


def _make_phoneme_inputs(_: Path) -> dict[str, Feeds]:
    scales = np.array([0, 1, 0], np.float32)
    ids = np.random.default_rng(0).integers(1, 100, (1, 120))
    return {
        f"{length} phonemes": {"input": ids[:, :length], "input_lengths": np.array([length]), "scales": scales}
        for length in (12, 120)
    }


def _build_detr() -> torch.nn.Module:
    backbone = transformers.ResNetConfig(out_features=["stage4"])
    return transformers.DetrForObjectDetection(transformers.DetrConfig(backbone_config=backbone))


def _make_hub_loader(repository: str) -> Callable[[], torch.nn.Module]:
    return lambda: transformers.AutoModel.from_pretrained(repository)


MINILM, MINILM_INT8, RERANKER = "MiniLM, opset 11", "MiniLM int8, opset 11", "reranker, legacy 18"
MODELS = {
    MINILM: _define_downloaded_model(hub.download_minilm),
    MINILM_INT8: _define_downloaded_model(hub.download_minilm_int8),
    "MiniLM, through onnxruntime's optimizer": _define_derived_model(MINILM, run_transformers_optimizer),
    RERANKER: _define_pretrained_model(_RERANKER, "classifier", "sdpa", False, 18),
    "reranker int8, legacy 18": _define_derived_model(RERANKER, quantize_dynamic),
    "reranker, dynamo 23": _define_pretrained_model(_RERANKER, "classifier", "sdpa", True, 23),
    "DistilBERT, dynamo 18": _define_pretrained_model("distilbert/distilbert-base-uncased", "tokens", "sdpa", True, 18),
    "MPNet, legacy 18": _define_pretrained_model(
        "sentence-transformers/all-mpnet-base-v2", "tokens", "eager", False, 18
    ),
    "RoFormer (random), legacy 18": _define_random_model("roformer", "eager", False, embedding_size=384),
    "DeBERTa-v2 (random), dynamo 18": _define_random_model("deberta-v2", "eager", True, position_buckets=256),
    "ModernBERT (random), dynamo 18": _define_random_model("modernbert", "sdpa", True, local_attention=128),
    "t5-small, dynamo 18": _define_pretrained_model("google-t5/t5-small", "tokens", "eager", True, 18),
    "distilgpt2, dynamo 18": _define_pretrained_model("distilbert/distilgpt2", "past", "sdpa", True, 18),
    "SmolLM2-135M, legacy 18": _define_pretrained_model(_SMOLLM, "past", "sdpa", False, 18),
    "whisper-tiny encoder, legacy 18": _define_signal_model(
        lambda: _make_hub_loader("openai/whisper-tiny")().encoder,
        {"1 clip": (1, 80, 3000), "2 clips": (2, 80, 3000)},
        False,
        18,
    ),
    "wav2vec2, legacy 18": _define_signal_model(
        _make_hub_loader("facebook/wav2vec2-base-960h"), {"0.5 s": (1, 8000), "8 s": (1, 128000)}, False, 18
    ),
    "ViT, dynamo 23": _define_signal_model(
        _make_hub_loader("google/vit-base-patch16-224"),
        {"1 image": (1, 3, 224, 224), "2 images": (2, 3, 224, 224)},
        True,
        23,
    ),
    "DETR (random), legacy 18": _define_signal_model(
        _build_detr, {"224x224": (1, 3, 224, 224), "640x640": (1, 3, 640, 640)}, False, 18
    ),
    "Piper": _define_downloaded_model(hub.download_piper, _make_phoneme_inputs),
}


def get_model_path(name: str, cache_directory: Path) -> Path:
    """Return the file of the model `name` in `cache_directory`, creating it if it is missing."""
    path = cache_directory / f"{''.join(filter(str.isalnum, name))}.onnx"
    if not path.exists():
        cache_directory.mkdir(parents=True, exist_ok=True)
        MODELS[name].write(path)
    return path
