"""Real models from Hugging Face, for the tests and the benchmark. They are downloaded or exported on demand."""

import warnings
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download

_CLASSES = {
    "distilgpt2": ("distilbert/distilgpt2", transformers.AutoModelForCausalLM),
    "distilbert": ("distilbert/distilbert-base-uncased", transformers.AutoModel),
    "t5-small": ("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM),
}


def download_minilm() -> Path:
    """Return the path of all-MiniLM-L6-v2 in the Hugging Face cache."""
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def download_minilm_int8() -> Path:
    """Return the path of the dynamically quantized all-MiniLM-L6-v2 in the Hugging Face cache."""
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))


def download_piper() -> Path:
    """Return the path of a Piper text-to-speech voice in the Hugging Face cache."""
    return Path(hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"))


class TextModel(torch.nn.Module):
    """Wraps a Transformers model to take token ids and a mask, and return its first output."""

    def __init__(self, name: str, attention: str = "sdpa") -> None:
        super().__init__()
        repository, loader = _CLASSES[name]
        self.name, self.model = name, loader.from_pretrained(repository, attn_implementation=attention).eval()

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        extra = {} if self.name == "distilbert" else {"use_cache": False}
        if self.name == "t5-small":
            extra["decoder_input_ids"] = input_ids
        return self.model(input_ids=input_ids, attention_mask=attention_mask, **extra)[0]


class CachedDecoder(TextModel):
    """A decoder that takes and returns its key-value cache."""

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, *past: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.model(
            input_ids=input_ids, attention_mask=attention_mask, past_key_values=cache, use_cache=True
        ).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def make_token_feeds(lengths: list[int], left: bool = False, past: int = 0) -> dict[str, np.ndarray]:
    """Return a padded batch of sequences with `lengths`, padded on the left if `left` is true.

    If `past` is not zero, the feeds include distilgpt2's key-value cache of that length.
    """
    rng, padded_length = np.random.default_rng(0), max(lengths)
    mask = np.arange(past + padded_length) < past + np.array(lengths)[:, None]
    feeds = {
        "input_ids": rng.integers(1000, 20000, (len(lengths), padded_length)),
        "attention_mask": (mask[:, ::-1] if left else mask).astype(np.int64),
    }
    shape = (len(lengths), 12, past, 64)
    return feeds | {f"past_{index}": rng.standard_normal(shape, np.float32) for index in range(12 if past else 0)}


def export_model(module: TextModel, path: Path, dynamo: bool) -> Path:
    """Export `module` to `path` with dynamic axes, and return `path`. `dynamo` selects the dynamo exporter."""
    has_cache = isinstance(module, CachedDecoder)
    feeds = make_token_feeds([9, 6], past=5 * has_cache)
    axes = {name: {0: "batch", 2: "past"} if name.startswith("past") else {0: "batch", 1: "tokens"} for name in feeds}
    if has_cache:
        axes["attention_mask"] = {0: "batch", 1: "total"}
    shapes = [
        dict.fromkeys(input_axes, torch.export.Dim.DYNAMIC) if has_cache else input_axes for input_axes in axes.values()
    ]
    outputs = ["logits", *(f"present_{index}" for index in range(12 * has_cache))]
    dynamic_arguments = (
        {"dynamic_shapes": (*shapes[:2], tuple(shapes[2:])) if has_cache else shapes}
        if dynamo
        else {"dynamic_axes": axes}
    )
    with warnings.catch_warnings(action="ignore"):
        arguments = tuple(map(torch.tensor, feeds.values()))
        torch.onnx.export(
            module.eval(),
            arguments,
            path,
            input_names=list(feeds),
            output_names=outputs,
            dynamo=dynamo,
            verbose=False,
            **dynamic_arguments,
        )
    return path
