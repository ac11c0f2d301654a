"""Compares conversions of random traced graphs with stock onnxruntime.

For a long run, pass a range of seeds: python -m tests.converter.against_stock 0 20000
"""

import sys
from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort

import onnxmask
from tests.converter.traced_graphs import INPUT_SETS, TracedGraph
from tests.support import to_onnx_dtype, to_proto

PAD_TO = 4
MODES = ("fast", "standard", "cuda", "fast", "fast without kernels", "padded")


def _make_session_options(optimized=True):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def _create_stock_session(model, optimized=True):
    return ort.InferenceSession(model.SerializeToString(), _make_session_options(optimized), ["CPUExecutionProvider"])


def _run_by_name(session, feeds):
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds), strict=True))


def _try_run_by_name(session, feeds):
    try:
        return _run_by_name(session, feeds)
    except Exception:  # onnxruntime's errors share no base class
        return None


def _make_declared_model(graph, outputs, traced_values):
    """Build the model with traced sizes on its outputs or on every value, with ranks only, or with named dims."""
    style = graph.choose(["outputs", "everything", "ranks", "names"])

    def make_value_info(name):
        sizes = traced_values[name].shape
        shape = {"ranks": [None] * len(sizes), "names": [f"s{size}" for size in sizes]}.get(style, sizes)
        return onnx.helper.make_tensor_value_info(name, to_onnx_dtype(traced_values[name].dtype), shape)

    intermediates = [
        make_value_info(name) for name in traced_values if name not in outputs and style in ("everything", "names")
    ]
    return graph.make_model(list(map(make_value_info, outputs)), intermediates)


def _create_converted_session(model, mode):
    if mode in ("fast", "standard"):
        session = onnxmask.InferenceSession(model, _make_session_options(), target=mode)
        assert session.report.target == mode, session.report.notes
        return session
    options = {"cuda": {"provider": "cuda"}, "padded": {"pad_to": PAD_TO}}.get(mode, {"target": "fast"})
    result = onnxmask.convert(model, verify=False, **options)
    assert mode == "padded" or result.report.opset[0] == result.report.opset[1] or "Unique" in result.report.before
    assert result.report.after.get("Compress", 0) <= result.report.before.get("Compress", 0)
    return _create_stock_session(to_proto(onnxmask.convert(result.model, verify=False) if mode == "cuda" else result))


def _is_close(actual, expected):
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    if actual.dtype.kind == "f":
        return np.allclose(actual, expected, 0.0001, 1e-05, equal_nan=True)
    return np.array_equal(actual, expected)


def _pad_expected(expected, shape, count):
    """Truncate or zero-pad the source's output `expected` to `shape`, along the axis of length `count`."""
    resized = {(old, new) for old, new in zip(expected.shape, shape, strict=True) if old != new}
    assert count in expected.shape and resized <= {(count, PAD_TO)}, (
        f"{expected.shape} became {shape}, with count {count}"
    )
    truncated = expected[tuple(map(slice, shape))]
    return np.pad(truncated, [(0, new - old) for old, new in zip(truncated.shape, shape, strict=True)])


def compare_with_stock(seed):
    """Assert that converting the graph for `seed` preserves its results. Return the number of input sets compared."""
    graph = TracedGraph(seed)
    outputs = graph.generate()
    all_outputs = [onnx.ValueInfoProto(name=name) for node in graph.nodes for name in node.output]
    try:
        unoptimized = _create_stock_session(graph.make_model(all_outputs), optimized=False)
        model = _make_declared_model(graph, outputs, _run_by_name(unoptimized, graph.get_feeds("traced")))
        source = _create_stock_session(model)
    except Exception:  # onnxruntime does not run this source
        return 0
    converted, compared_count = _create_converted_session(model, MODES[seed % len(MODES)]), 0
    for input_set in INPUT_SETS:
        feeds = graph.get_feeds(input_set)
        expected_outputs, unoptimized_outputs = _try_run_by_name(source, feeds), _try_run_by_name(unoptimized, feeds)
        if not (
            expected_outputs
            and unoptimized_outputs
            and all(_is_close(expected_outputs[name], unoptimized_outputs[name]) for name in outputs)
        ):
            continue  # the source fails, or its stale declared sizes already change its results
        may_fail = input_set == "aliased dims differ"
        actual_outputs = _try_run_by_name(converted, feeds) if may_fail else _run_by_name(converted, feeds)
        for name, expected in expected_outputs.items() if actual_outputs else ():
            if f"{name}_count" in actual_outputs:
                expected = _pad_expected(expected, actual_outputs[name].shape, int(actual_outputs[f"{name}_count"]))
            assert _is_close(actual_outputs[name], expected), (
                f"{input_set}: {name} is {actual_outputs[name]!r}, not {expected!r}"
            )
        compared_count += bool(actual_outputs)
    return compared_count


def main(start, stop):
    """Compare the seeds from `start` up to `stop`, print the totals, and return whether any failed."""
    totals = Counter()
    for seed in range(start, stop):
        try:
            compared_count = compare_with_stock(seed)
            totals.update({"passed" if compared_count else "not run by stock": 1, "input sets": compared_count})
        except Exception as error:
            totals["failed"] += 1
            print(f"seed {seed} ({MODES[seed % len(MODES)]}): {' '.join(repr(error).split())[:300]}", flush=True)
        if (seed + 1) % 500 == 0 or seed + 1 == stop:
            print(f"seeds {start} to {seed}: {dict(totals)}", flush=True)
    return bool(totals["failed"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
