"""`onnxmask bench`: times a source model and its standard, fast and unpadded conversions."""

import json
import math
import statistics
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxmask import api, pipeline, terminal
from onnxmask.errors import ModelError
from onnxmask.graph.nodes import get_canonical_name
from onnxmask.graph.op_types import MASK_AND_FILL_OPS
from onnxmask.options import TARGETS, Options
from onnxmask.report import DeclineKind, FindingKind
from onnxmask.runtime.runner import Feeds, Runner, create_quiet_options
from onnxmask.verification.inputs import generation
from onnxmask.verification.inputs.dependencies import is_mask_input
from onnxmask_ops.operators import DOMAIN

_ROUND_COUNT = 7
_ROUND_SECONDS = 0.05
_PROFILED_RUN_COUNT = 3
_SOURCE, _UNPADDED = "as it is", "fast, unpadded"


@dataclass
class Timing:
    """The measurements of one variant of the model. They are None if it does not run."""

    variant: str
    milliseconds: float | None = None
    speedup: float | None = None  # over the first variant that runs
    mask_share: float | None = None  # the time in mask operators, as a fraction of the time in all operators
    note: str = ""


def _create_session_options(thread_count: int) -> Any:
    options = create_quiet_options()
    options.intra_op_num_threads = thread_count
    # Idle threads of one session would otherwise spin on the cores that the next one needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _profile_mask_share(
    model: ir.Model, provider: str, thread_count: int, feeds: Feeds, use_kernels: bool
) -> float | None:
    """Return the fraction of the operator time of `model` that is spent in mask operators, after one warm-up run."""
    with tempfile.TemporaryDirectory() as directory:
        options = _create_session_options(thread_count)
        options.enable_profiling, options.profile_file_prefix = True, str(Path(directory, "profile"))
        runner = Runner(model, options, provider, use_kernels)
        for _ in range(_PROFILED_RUN_COUNT + 1):
            runner(feeds)
        events = json.loads(Path(runner.session.end_profiling()).read_bytes(), strict=False)
    warmup_end = min(event["ts"] + event["dur"] for event in events if event["name"] == "model_run")
    durations = [
        (event["args"]["op_name"], event["dur"])
        for event in events
        if event["name"].endswith("_kernel_time") and event["ts"] >= warmup_end
    ]
    total_time = sum(duration for name, duration in durations if name not in ("If", "Loop", "Scan"))
    mask_time = sum(
        duration for name, duration in durations if name in MASK_AND_FILL_OPS or get_canonical_name(DOMAIN, name)
    )
    return mask_time / total_time if total_time else None


def _measure_seconds(runner: Runner, feeds: Feeds, repeat_count: int) -> float:
    start_time = time.perf_counter()
    for _ in range(repeat_count):
        runner(feeds)
    return (time.perf_counter() - start_time) / repeat_count


def _convert_variants(model: ir.Model, options: Options) -> dict[str, pipeline.Conversion]:
    """Convert `model` for each target. Only the last variant is unpadded, so that the table shows what that gains."""
    conversions = {target: pipeline.convert(model, replace(options, target=target, unpad=False)) for target in TARGETS}
    if options.unpad or any(declined.kind == DeclineKind.ADVICE for declined in conversions["fast"].report.declined):
        conversions[_UNPADDED] = pipeline.convert(model, replace(options, target="fast", unpad=True))
    return conversions


def _make_mixed_length_feeds(model: ir.Model, feeds: Feeds) -> Feeds:
    """Return `feeds` with padding masks whose sequence lengths are evenly spread, so that half the batch is padding."""
    new_feeds = dict(feeds)
    for value in model.graph.inputs:
        mask = feeds.get(str(value.name))
        if mask is not None and is_mask_input(value) and mask.ndim == 2 and mask.size:
            batch_size, sequence_length = mask.shape
            lengths = np.ceil(np.linspace(sequence_length, 0, batch_size + 2)[1:-1])
            is_token = np.arange(sequence_length) < lengths[:, None]
            # As in PyTorch, `key_padding_mask` marks the padding, and `attention_mask` the tokens.
            marks_padding = "pad" in str(value.name).lower()
            new_feeds[str(value.name)] = (~is_token if marks_padding else is_token).astype(mask.dtype)
    return new_feeds


def _time_interleaved(runners: list[tuple[Timing, Runner]], feeds: Feeds) -> None:
    """Store each runner's median time in its `Timing`. Interleaving makes system load affect all alike."""
    schedule = [(runner, math.ceil(_ROUND_SECONDS / _measure_seconds(runner, feeds, 1))) for _, runner in runners]
    rounds = []
    with terminal.track_step("timing") as set_progress:
        for index in range(_ROUND_COUNT):
            set_progress(f"round {index + 1} of {_ROUND_COUNT}")
            rounds.append([_measure_seconds(runner, feeds, repeat_count) for runner, repeat_count in schedule])
    medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
    for (timing, _), seconds in zip(runners, medians, strict=True):
        timing.milliseconds, timing.speedup = 1000 * seconds, medians[0] / seconds


def benchmark_variants(model: ir.Model, options: Options, thread_count: int) -> tuple[Feeds, list[Timing]]:
    """Time `model` and its conversions with `options` on `thread_count` threads. Return the inputs and the timings."""
    config = api.create_verification_config(options)
    feeds: Feeds = generation.load_or_generate_inputs(model, config, generation.LARGE_SPEC)
    with terminal.track_step("converting"):
        conversions = _convert_variants(model, options)
    variants = {_SOURCE: model, **{name: conversion.model for name, conversion in conversions.items()}}
    timings = {name: Timing(name) for name in variants}
    if _UNPADDED in variants and "unpad" not in conversions[_UNPADDED].report.applied:
        reasons = (declined.reason for declined in conversions[_UNPADDED].report.declined if declined.rule == "unpad")
        timings[_UNPADDED].note = next(reasons, "no padding mask was found")
        del variants[_UNPADDED]
    elif _UNPADDED in variants and options.inputs is None:
        feeds = _make_mixed_length_feeds(model, feeds)
        timings[_UNPADDED].note = "as with --unpad. All ran on one batch of mixed lengths, half of it padding."
    if any(finding.kind == FindingKind.WRONG for finding in conversions["standard"].report.findings):
        timings[_SOURCE].note = "may give wrong numbers"
        if any(array.size == 0 for array in feeds.values() if hasattr(array, "size")):  # it may abort the process
            del variants[_SOURCE]
    runners = []
    for name, variant in variants.items():
        use_kernels = name in ("fast", _UNPADDED)
        with terminal.track_step(f"profiling {name!r}"):
            try:
                runner = Runner(variant, _create_session_options(thread_count), options.provider, use_kernels)
                runner(feeds)
            except ModelError as error:
                timings[name].note = str(error)
                continue
            timings[name].mask_share = _profile_mask_share(variant, options.provider, thread_count, feeds, use_kernels)
        runners.append((timings[name], runner))
    if not runners:
        reason = timings["fast"].note
        raise ModelError(f"the model does not run on these inputs: {reason}. Try --inputs or --input-shape.")
    _time_interleaved(runners, feeds)
    return feeds, list(timings.values())
