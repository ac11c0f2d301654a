"""Kernel availability for each execution provider."""

import onnx_ir as ir

from onnxmask.analysis.value_info import get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.rewriter.builder import TargetConfig
from onnxmask.runtime.providers import cpu, cuda

PROVIDER_NAMES = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}


def has_kernel(node: ir.Node, config: TargetConfig) -> bool:
    """Return whether the provider in `config` has a kernel for `node`. A node with strings always runs on the CPU."""
    has_strings = any(
        get_value_info(value).dtype == T.STRING for value in (*node.inputs, *node.outputs) if value is not None
    )
    return (cuda.has_kernel if config.provider == "cuda" and not has_strings else cpu.has_kernel)(node, config.opset)


def describe_kernel_table(provider: str) -> str:
    """Return the onnxruntime version and provider name that the kernel table of `provider` comes from."""
    version = cuda.get_ort_version() if provider == "cuda" else cpu.get_ort_version()
    return f"onnxruntime {version}, {PROVIDER_NAMES[provider]}"
