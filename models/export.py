"""Export the models in this directory from PyTorch: python models/export.py"""

import warnings
from pathlib import Path

import onnx_ir as ir
import torch
from torch import nn

MODELS_DIRECTORY = Path(__file__).parent


class Attention(nn.Module):
    """Causal self-attention, with the mask applied by masked_fill."""

    def __init__(self, width: int = 32, heads: int = 2) -> None:
        super().__init__()
        self.heads, self.project, self.mix = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = (
            projection.unflatten(-1, (self.heads, -1)).transpose(1, 2) for projection in self.project(x).chunk(3, -1)
        )
        position = torch.arange(x.shape[1])
        scores = (query @ key.transpose(-1, -2) * query.shape[-1] ** -0.5).masked_fill(
            position > position[:, None], -torch.inf
        )
        return self.mix((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))


class TokenCleaner(nn.Module):
    """Exports successfully but fails to load, since onnxruntime has no bool Where and no int32 Unique."""

    def forward(self, ids: torch.Tensor, scores: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, ...]:
        keep = mask.masked_fill(ids == 0, False)
        scores = scores.clone()
        scores[~keep] = -1.0
        return scores, scores[keep].sum(), torch.unique(ids)


class ScoreFilter(nn.Module):
    """DETR's post-processing for one image: the box, score and class of each query above a score threshold."""

    def forward(self, logits: torch.Tensor, pred_boxes: torch.Tensor, size: torch.Tensor) -> tuple[torch.Tensor, ...]:
        scores, labels = logits.softmax(-1)[:, :-1].max(-1)  # the last class is "no object"
        keep = scores > 0.5
        centres, extents = pred_boxes[keep].split(2, -1)
        return (
            torch.cat([centres - extents / 2, centres + extents / 2], -1) * size.repeat(2),
            scores[keep],
            labels[keep],
        )


def build_attention() -> Attention:
    """Return the Attention module with the weights of attention.onnx."""
    torch.manual_seed(0)
    return Attention().eval()


def export_model(
    module: nn.Module, name: str, inputs: dict[str, torch.Tensor], outputs: list[str], dims: dict[int, str]
) -> None:
    """Export a module with the dynamo exporter.

    Args:
        module: The module.
        name: The stem of the file in MODELS_DIRECTORY.
        inputs: Example inputs by name.
        outputs: The output names.
        dims: The names of the dynamic axes, which apply to every input.
    """
    program = torch.onnx.export(
        module.eval(),
        tuple(inputs.values()),
        output_names=outputs,
        dynamic_shapes=dict.fromkeys(inputs, dims) if dims else None,
        dynamo=True,
        verbose=False,
    )
    ir.passes.common.ClearMetadataAndDocStringPass()(program.model)  # stack traces name local paths
    program.save(MODELS_DIRECTORY / f"{name}.onnx")


def main() -> None:
    """Export all three models."""
    warnings.simplefilter("ignore")
    dynamic_dims = {0: "batch", 1: "tokens"}
    export_model(build_attention(), "attention", {"x": torch.randn(2, 9, 32)}, ["y"], dynamic_dims)
    token_inputs = {
        "ids": torch.ones(2, 9, dtype=torch.int32),
        "scores": torch.randn(2, 9),
        "mask": torch.ones(2, 9) > 0,
    }
    export_model(TokenCleaner(), "token_cleaner", token_inputs, ["cleaned", "total", "vocabulary"], dynamic_dims)
    detector_outputs = {
        "logits": torch.randn(100, 92),
        "pred_boxes": torch.rand(100, 4),
        "size": torch.tensor([640.0, 480.0]),
    }
    export_model(ScoreFilter(), "score_filter", detector_outputs, ["boxes", "scores", "labels"], {})


if __name__ == "__main__":
    main()
