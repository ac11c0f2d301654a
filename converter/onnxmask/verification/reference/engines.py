"""Runs a model on onnxruntime, with the same random numbers in every run."""

from collections.abc import Callable, Collection
from typing import Any

import onnx_ir as ir

from onnxmask.analysis.value_info import get_value_info
from onnxmask.graph.dtypes import T
from onnxmask.runtime.runner import Feeds, Runner, create_quiet_options
from onnxmask.verification.reference import deterministic_random

type Engine = Callable[[Feeds], dict[str, Any]]


def _create_options(optimize: bool) -> Any:
    options = create_quiet_options(optimize)
    options.enable_cpu_mem_arena = False  # the arena holds the peak memory until the session closes
    return options


def create_optimized_options() -> Any:
    """Return session options with all optimizations on, which is how users run a model."""
    return _create_options(optimize=True)


def create_unfused_options() -> Any:
    """Return options with all optimizations but the fusion of QDQ pairs into integer kernels."""
    options = create_optimized_options()
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    return options


def create_unoptimized_options() -> Any:
    """Return session options that run each node as it is written."""
    return _create_options(optimize=False)


def create_single_thread_options() -> Any:
    """Return unoptimized options without a thread pool, for one of many small sessions."""
    options = create_unoptimized_options()
    options.intra_op_num_threads = 1
    return options


def create_engine(
    model: ir.Model, create_options: Callable[[], Any], provider: str = "cpu", kernels: bool = True
) -> Engine:
    """Load `model` on `provider` with `create_options()`, and with onnxmask's kernels if `kernels` is true.

    A model with random operators gets a new session for each run, which restarts their seeds.
    """
    if not deterministic_random.list_seedable_nodes(model):
        return Runner(model, create_options(), provider, kernels)
    model = model.clone()
    for node in deterministic_random.list_seedable_nodes(model):
        node.attributes["seed"] = deterministic_random.create_seed_attribute(node)

    def create_runner() -> Runner:
        return Runner(model, create_options(), provider, kernels)

    unused_runners = [create_runner()]
    return lambda feeds: (unused_runners.pop() if unused_runners else create_runner())(feeds)


def add_tap_outputs(model: ir.Model, taps: Collection[ir.Value]) -> ir.Model:
    """Return a copy of `model` that also outputs the intermediate values `taps`."""
    copy, dtypes = model.clone(), {value.name: get_value_info(value).dtype for value in taps}
    for node in copy.graph:
        for value in node.outputs:
            if value.name in dtypes and not value.is_graph_output():
                if dtypes[value.name] == T.BFLOAT16:
                    value.dtype = T.BFLOAT16
                copy.graph.outputs.append(value)
    return copy
