"""Transformers of many families, pretrained or small with random weights, and their export to ONNX."""

import warnings
from pathlib import Path

import torch
import transformers

VOCABULARY_SIZE = 99
_ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
_DECODER = _ENCODER | {"num_key_value_heads": 2}
_BART = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in [("layers", 2), ("attention_heads", 4), ("ffn_dim", 48)]
}
_TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
CONFIGS = {
    "bert": _ENCODER,
    "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48},
    "roberta": _ENCODER,
    "mpnet": _ENCODER,
    "deberta-v2": _ENCODER
    | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 16, "pooler_hidden_size": 32},
    "modernbert": _ENCODER
    | _TOKEN_IDS
    | {"local_attention": 8, "global_attn_every_n_layers": 2, "cls_token_id": 1, "sep_token_id": 2},
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4},
    "bart": _BART | {"d_model": 32},
    "gpt2": _TOKEN_IDS | {"n_embd": 32, "n_layer": 2, "n_head": 4},
    "llama": _DECODER | _TOKEN_IDS,
    "albert": _ENCODER | {"embedding_size": 16},
    "roformer": _ENCODER,
    "gpt_neox": _ENCODER | _TOKEN_IDS,
    "opt": _ENCODER | {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "squeezebert": _ENCODER | {"embedding_size": 32},
    "convbert": _ENCODER | {"embedding_size": 32},
}


def _get_auto_class(head: str) -> type:
    return transformers.AutoModelForSequenceClassification if head == "classifier" else transformers.AutoModel


class Transformer(torch.nn.Module):
    """Wraps a Transformers model to take token ids and a mask.

    `head` selects the outputs: "tokens" (hidden states), "mean" (masked mean pooling), "classifier" (logits), "cache"
    (also outputs the key-value cache) or "past" (also takes the cache as inputs).
    """

    def __init__(self, model: transformers.PreTrainedModel, head: str) -> None:
        super().__init__()
        self.model, self.head = model, head

    @classmethod
    def from_config(cls, family: str, head: str, attention: str, **overrides: object) -> "Transformer":
        """Build a small model with random weights.

        Args:
            family: A key of CONFIGS.
            head: The outputs, as described on the class.
            attention: The attention implementation, "eager" or "sdpa".
            **overrides: Config fields that replace the family's.
        """
        torch.manual_seed(0)
        overrides = {"vocab_size": VOCABULARY_SIZE, "initializer_range": 0.2} | CONFIGS[family] | overrides
        config = transformers.AutoConfig.for_model(family, **overrides)
        return cls(_get_auto_class(head).from_config(config, attn_implementation=attention), head)

    @classmethod
    def from_pretrained(cls, repository: str, head: str, attention: str) -> "Transformer":
        """Load the Hugging Face model `repository`, with the outputs `head` and the implementation `attention`."""
        return cls(
            _get_auto_class(head).from_pretrained(repository, attn_implementation=attention, dtype=torch.float32), head
        )

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, *past: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if self.model.config.is_encoder_decoder:
            return (self.model(ids, mask, decoder_input_ids=ids[:, :2] * 0 + 3, use_cache=False)[0],)
        if self.head in ("cache", "past"):
            cache = transformers.DynamicCache()
            for layer in range(len(past) // 2):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            result = self.model(ids, attention_mask=mask, past_key_values=cache, use_cache=True)[0]
            return result, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))
        self.model.config.use_cache = False
        result = self.model(ids, attention_mask=mask)[0]
        if self.head == "mean":
            weights = mask.unsqueeze(-1).expand(result.size()).float()
            result = (result * weights).sum(1) / weights.sum(1).clamp(min=1e-9)
        return (result,)


class TorchEncoder(torch.nn.Module):
    """nn.TransformerEncoder, whose mask is true at padding."""

    head = "tokens"

    def __init__(self, batch_first: bool) -> None:
        super().__init__()
        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(32, 4, 48, batch_first=batch_first)
        self.batch_first, self.embedding = batch_first, torch.nn.Embedding(VOCABULARY_SIZE, 32)
        self.layers = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor]:
        if self.batch_first:
            return (self.layers(self.embedding(ids), src_key_padding_mask=mask == 0),)
        return (self.layers(self.embedding(ids.T), src_key_padding_mask=mask == 0).transpose(0, 1),)


def export_model(
    module: Transformer | TorchEncoder, path: Path, dynamo: bool, opset: int = 18, fixed: tuple[int, int] | None = None
) -> Path:
    """Export a module to ONNX, and return the path.

    Args:
        module: The module.
        path: The output file.
        dynamo: Whether to use the dynamo exporter instead of the legacy one.
        opset: The version of the standard domain.
        fixed: A static (batch size, sequence length). By default both axes are dynamic.
    """
    batch_size, sequence_length = fixed or (3, 7)
    feeds = {"ids": torch.randint(3, VOCABULARY_SIZE, (batch_size, sequence_length))}
    axes = {"ids": {0: "batch", 1: "tokens"}, "mask": {0: "batch", 1: "tokens"}}
    past_length = 5 if module.head == "past" else 0
    feeds["mask"] = (
        torch.arange(past_length + sequence_length) < past_length + sequence_length - torch.arange(batch_size)[:, None]
    ).long()
    if past_length:
        config = module.model.config
        head_count = getattr(config, "num_key_value_heads", config.num_attention_heads)
        names = [f"past_{index}" for index in range(2 * config.num_hidden_layers)]
        feeds |= {
            name: torch.randn(batch_size, head_count, past_length, config.hidden_size // config.num_attention_heads)
            for name in names
        }
        axes |= {"mask": {0: "batch", 1: "total"}} | {name: {0: "batch", 2: "past"} for name in names}
    shapes = [
        dict.fromkeys(input_axes, torch.export.Dim.DYNAMIC) if past_length else input_axes
        for input_axes in axes.values()
    ]
    dynamic_arguments = (
        {"dynamic_shapes": (*shapes[:2], tuple(shapes[2:])) if past_length else shapes}
        if dynamo
        else {"dynamic_axes": axes}
    )
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            tuple(feeds.values()),
            path,
            input_names=list(feeds),
            opset_version=opset,
            dynamo=dynamo,
            external_data=False,
            verbose=False,
            **({} if fixed else dynamic_arguments),
        )
    return path
