"""A Mixtral-style mixture-of-experts block, written as in Transformers, for either of PyTorch's exporters."""

import io
import warnings

import onnx
import torch
from torch import nn
from torch.nn import functional

WIDTH, EXPERT_COUNT, EXPERTS_PER_TOKEN, SEQUENCE_LENGTH = 16, 4, 2, 6


class Expert(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate, self.up = nn.Linear(width, 2 * width, bias=False), nn.Linear(width, 2 * width, bias=False)
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, x):
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class RoutedBlock(nn.Module):
    def __init__(self, accumulate, width=WIDTH):
        super().__init__()
        self.accumulate, self.router = accumulate, nn.Linear(width, EXPERT_COUNT, bias=False)
        self.experts = nn.ModuleList(Expert(width) for _ in range(EXPERT_COUNT))

    def forward(self, x):
        batch_size, sequence_length, width = x.shape
        flat = x.view(-1, width)
        weights, expert_indices = self.router(flat).softmax(1).topk(EXPERTS_PER_TOKEN, dim=-1)
        weights = weights / weights.sum(-1, keepdim=True)
        total = torch.zeros(batch_size * sequence_length, width)
        routes = functional.one_hot(expert_indices, EXPERT_COUNT).permute(2, 1, 0)
        for expert_index, expert in enumerate(self.experts):
            choice, token = torch.where(routes[expert_index])
            result = expert(flat[None, token].reshape(-1, width)) * weights[token, choice, None]
            if self.accumulate == "index_add":
                total.index_add_(0, token, result)
            elif self.accumulate == "index_put":
                total.index_put_((token,), result, accumulate=True)
            else:
                total[token] += result
        return total.reshape(batch_size, sequence_length, width)


def export_routed_block(dynamo, accumulate="index_add", dynamic=False, width=WIDTH, sequence_length=SEQUENCE_LENGTH):
    """Export the block with the TorchScript exporter, or with torch.export if `dynamo` is true.

    `accumulate` names the operation that sums the experts' outputs. The input has the shape [2, `sequence_length`,
    `width`], whose first two dims are symbolic if `dynamic` is true.
    """
    torch.manual_seed(0)
    block, x = RoutedBlock(accumulate, width).eval(), torch.randn(2, sequence_length, width)
    names, sizes = {"input_names": ["x"], "output_names": ["y"]}, {0: "batch", 1: "tokens"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if dynamo:
            shapes = {"x": sizes} if dynamic else None
            return torch.onnx.export(
                block, (x,), dynamo=True, dynamic_shapes=shapes, verbose=False, **names
            ).model_proto
        file, axes = io.BytesIO(), {"x": sizes, "y": sizes} if dynamic else None
        torch.onnx.export(block, (x,), file, dynamo=False, opset_version=17, dynamic_axes=axes, **names)
    return onnx.load_from_string(file.getvalue())
