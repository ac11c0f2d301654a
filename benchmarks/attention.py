"""Benchmarks of the fused operators against the exported graph, onnxruntime's Attention and PyTorch's SDPA."""

import functools
import sys

import numpy as np
import torch

from benchmarks import measure
from benchmarks.measure import format_ratio, parse_model

_MASKED_SOFTMAX_NODES = "low = Constant <value = float {-inf}> ()  w = Where(m, s, low)  p = Softmax(w) "
_SCORE_NODES = (
    "t = Transpose <perm = [0, 1, 3, 2]> (k)  r = MatMul(q, t)  c = Constant <value = float {%r}> ()  s = Mul(r, c) "
)
_RANK4_TYPE = "float[?, ?, ?, ?] "

# (mask pattern, batch size, query count, key count, head size)
SHAPES = [
    *(("causal", 1, length, length, head_size) for length in (384, 1024, 2048) for head_size in (32, 64, 128)),
    ("right padding", 8, 512, 512, 32),
    ("left padding", 8, 512, 512, 32),
    ("window", 1, 1024, 1024, 64),
    ("packed", 1, 1024, 1024, 64),
    ("nothing masked", 1, 1024, 1024, 64),
    *(("causal", 1, length, length, 64) for length in (8, 32, 128)),
    *(("nothing masked", 1, 1, key_count, 64) for key_count in (32, 1024)),
]


def make_mask(pattern: str, batch_size: int, query_count: int, key_count: int) -> np.ndarray:
    """Return a bool mask of shape [`batch_size`, 1, `query_count`, `key_count`] that is true at unmasked keys.

    Every `pattern` except "nothing masked" masks about half the keys.
    """
    row, column = np.arange(key_count - query_count, key_count)[:, None], np.arange(key_count)
    lengths = np.linspace(key_count // 16, key_count, batch_size).reshape(-1, 1, 1, 1)
    mask = {
        "causal": lambda: column <= row,
        "right padding": lambda: column < lengths,
        "left padding": lambda: column >= key_count - lengths,
        "window": lambda: abs(column - row) < 0.29 * key_count,
        "packed": lambda: (2 * column >= key_count - 9) == (2 * row >= key_count - 9),
        "random": lambda: np.random.default_rng(0).random((query_count, key_count)) < 0.5,
        "nothing masked": lambda: (column <= row) | True,
    }[pattern]()
    return np.broadcast_to(mask, (batch_size, 1, query_count, key_count)).copy()


def build_softmax_table(threads: int) -> str:
    """Time MaskedSoftmax with `threads` threads, and return the Markdown section."""
    rows = []
    for pattern in ("causal", "right padding", "random"):
        feeds = {
            "s": np.random.default_rng(0).standard_normal((1, 12, 512, 512), np.float32),
            "m": make_mask(pattern, 2, 512, 512)[:1],
        }
        model, softmax_only = (
            parse_model(_MASKED_SOFTMAX_NODES, feeds, _RANK4_TYPE + "p"),
            parse_model("p = Softmax(s)", feeds, _RANK4_TYPE + "p"),
        )
        workloads = {
            "ours": measure.make_onnxmask_workload(model, feeds, threads),
            "stock": measure.make_stock_workload(model, feeds, threads),
        }
        np.testing.assert_allclose(workloads["ours"]()[0], workloads["stock"]()[0], atol=1e-6)
        best = measure.time_workloads(workloads | {"alone": measure.make_stock_workload(softmax_only, feeds, threads)})
        rows.append(
            [
                pattern,
                measure.format_milliseconds(best["ours"]),
                *(format_ratio(best[baseline] / best["ours"]) for baseline in ("stock", "alone")),
            ]
        )
    headings = ["mask", "ours, ms", "Where and Softmax / ours", "Softmax alone / ours"]
    return "On 1x12x512x512 scores, against onnxruntime's nodes.\n\n" + measure.format_table(headings, rows)


def build_attention_table(threads: int) -> str:
    """Time fused attention on each of SHAPES with `threads` threads, and return the Markdown section."""
    rows, rng = [], np.random.default_rng(0)
    for pattern, batch_size, query_count, key_count, head_size in SHAPES:
        feeds = {
            name: rng.standard_normal((batch_size, 12, length, head_size), np.float32)
            for name, length in zip("qkv", (query_count, key_count, key_count), strict=True)
        }
        feeds["m"] = make_mask(pattern, batch_size, query_count, key_count)
        model = parse_model(
            _SCORE_NODES % head_size**-0.5 + _MASKED_SOFTMAX_NODES + "y = MatMul(p, v)", feeds, _RANK4_TYPE + "y"
        )
        standard = parse_model(
            f"y = Attention <scale = {head_size**-0.5!r}> (q, k, v, m)", feeds, _RANK4_TYPE + "y", 23
        )
        workloads = {
            "ours": measure.make_onnxmask_workload(model, feeds, threads),
            "exported": measure.make_stock_workload(model, feeds, threads),
            "Attention": measure.make_stock_workload(standard, feeds, threads),
            "converted": measure.make_onnxmask_workload(standard, feeds, threads),
            "SDPA": functools.partial(
                torch.nn.functional.scaled_dot_product_attention, *map(torch.from_numpy, feeds.values())
            ),
        }
        for name in ("ours", "converted"):
            np.testing.assert_allclose(workloads[name]()[0], workloads["exported"]()[0], atol=1e-5)
        best = measure.time_workloads(workloads, 3, skip_slow=False)
        speedups = [best[baseline] / best["ours"] for baseline in ("exported", "Attention", "SDPA")] + [
            best["Attention"] / best["converted"]
        ]
        rows.append(
            [
                pattern,
                f"{batch_size}x12x{query_count}x{key_count}x{head_size}",
                measure.format_milliseconds(best["ours"]),
                *map(format_ratio, speedups),
            ]
        )
        print(*rows[-1], file=sys.stderr)
    headings = [
        "mask",
        "batch, heads, queries, keys, size",
        "ours, ms",
        "exported graph / ours",
        "`Attention` / ours",
        "PyTorch SDPA / ours",
        "`Attention` / itself converted",
    ]
    description = (
        '"Ours" is the exported graph of MatMul, Where, Softmax and MatMul, converted for the fast target. '
        "`Attention` is the standard operator on onnxruntime. Masks hide about half the keys."
    )
    return f"{description}\n\n{measure.format_table(headings, rows)}"
