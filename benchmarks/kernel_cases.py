"""The benchmark cases of each kernel, at any size, with the equivalent calls in other libraries."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx
import pandas as pd
import torch

from benchmarks.measure import Workload, parse_model


@dataclass
class Case:
    """A model with its inputs, a function that computes the expected outputs, and baseline workloads by library."""

    model: onnx.ModelProto
    feeds: dict[str, np.ndarray]
    compute_expected: Callable[[], list[np.ndarray]]
    baselines: dict[str, Workload] = field(default_factory=dict)


def _create_rng() -> np.random.Generator:
    return np.random.default_rng(0)


def _format_dynamic_shape(array: np.ndarray) -> str:
    return f"[{', '.join('?' * array.ndim)}]"


def _get_scores_shape(size: int) -> tuple[int, ...]:
    """Return a shape of attention scores with about `size` elements: 1x12x512x512 for 3.1 million."""
    head_count = 12 if size > 1000 else 1
    return 1, head_count, *[round(math.sqrt(size / head_count))] * 2


def make_masked_fill_case(size: int, pattern: str) -> Case:
    """Return a masked fill of `size` elements, whose mask follows `pattern`."""
    shapes = {"rows of 3": (size // 3, 3), "padding, rows of 301": (max(size // 301, 1), 301)}
    shape = shapes.get(pattern, _get_scores_shape(size))
    x, column = _create_rng().random(shape, np.float32), np.arange(shape[-1])
    mask = {
        "causal": lambda: column > column[:, None],
        "padding": lambda: column > len(column) // 2,
        "random": lambda: _create_rng().random(shape, np.float32) < 0.5,
        "rows of 3": lambda: _create_rng().random((shape[0], 1)) < 0.5,
    }[pattern.partition(",")[0]]()
    feeds, value, tensors = {"x": x, "m": mask}, np.float32(-np.inf), (torch.from_numpy(x), torch.from_numpy(mask))
    model = parse_model(
        "v = Constant <value = float {-inf}> ()  y = Where(m, v, x)", feeds, f"float{_format_dynamic_shape(x)} y"
    )
    baselines = {
        "NumPy": lambda: np.where(mask, value, x),
        "PyTorch": lambda: tensors[0].masked_fill(tensors[1], -np.inf),
    }
    return Case(model, feeds, lambda: [baselines["NumPy"]()], baselines)


def make_where_case(size: int, dtype: str) -> Case:
    """Return a Where on `size` elements of `dtype`, with a random condition."""
    feeds = {
        "m": _create_rng().random(size, np.float32) < 0.5,
        "a": np.arange(size).astype(dtype),
        "b": np.ones(size, dtype),
    }
    tensors = list(map(torch.from_numpy, feeds.values()))
    baselines = {"NumPy": lambda: np.where(*feeds.values()), "PyTorch": lambda: torch.where(*tensors)}
    return Case(
        parse_model("y = Where(m, a, b)", feeds, f"{dtype}[?] y"), feeds, lambda: [baselines["NumPy"]()], baselines
    )


def make_fill_case(size: int) -> Case:
    """Return a constant fill of `size` elements."""
    feeds = {"d": np.array([size])}
    model = parse_model("y = ConstantOfShape <value = float[1] {1.5}> (d)", feeds, "float[?] y")
    baselines = {"NumPy": lambda: np.full(size, 1.5, np.float32), "PyTorch": lambda: torch.full([size], 1.5)}
    return Case(model, feeds, lambda: [baselines["NumPy"]()], baselines)


def make_expand_case(size: int, repeat_count: int) -> Case:
    """Return an Expand to `size` elements that repeats each input element `repeat_count` times."""
    x = _create_rng().random((max(size // repeat_count, 1), 1), np.float32)
    feeds, tensor = {"x": x, "d": np.array([1, repeat_count])}, torch.from_numpy(x)
    baselines = {
        "NumPy": lambda: np.repeat(x, repeat_count, 1),
        "PyTorch": lambda: tensor.expand(-1, repeat_count).contiguous(),
    }
    return Case(
        parse_model("y = Expand(x, d)", feeds, "float[?, ?] y"), feeds, lambda: [baselines["NumPy"]()], baselines
    )


def _make_random_mask(size: int, rank: int, density: float) -> np.ndarray:
    dim = max(round(size ** (1 / rank)), 2)
    return _create_rng().random((max(size // dim ** (rank - 1), 1), *[dim] * (rank - 1)), np.float32) < density


def make_nonzero_case(size: int, rank: int, density: float) -> Case:
    """Return a NonZero of a mask with `size` elements and `rank` axes, of which the fraction `density` is true."""
    feeds = {"m": (mask := _make_random_mask(size, rank, density))}
    baselines = {"NumPy": mask.nonzero, "PyTorch": torch.from_numpy(mask).nonzero}
    return Case(
        parse_model("y = NonZero(m)", feeds, f"int64[{rank}, ?] y"),
        feeds,
        lambda: [np.array(mask.nonzero())],
        baselines,
    )


def make_masked_select_case(size: int, rank: int, density: float) -> Case:
    """Return x[mask] on `size` elements and `rank` axes, where the fraction `density` of the mask is true."""
    mask = _make_random_mask(size, rank, density)
    feeds = {"x": (x := _create_rng().standard_normal(mask.shape, np.float32)), "m": mask}
    tensors = list(map(torch.from_numpy, feeds.values()))
    model = parse_model("z = NonZero(m)  i = Transpose(z)  y = GatherND(x, i)", feeds, "float[?] y")
    return Case(
        model, feeds, lambda: [x[mask]], {"NumPy": lambda: x[mask], "PyTorch": lambda: torch.masked_select(*tensors)}
    )


def _sample_full_range(count: int) -> np.ndarray:
    return _create_rng().integers(-(2**63), 2**63 - 1, count)


_KEY_GENERATORS: dict[str, Callable[[int], np.ndarray]] = {
    "10 values": lambda size: _create_rng().integers(0, 10, size),
    "ids below 50,000": lambda size: _create_rng().integers(0, 50_000, size),
    "skewed ids": lambda size: _create_rng().zipf(1.2, size),
    "1,000 full-range": lambda size: _sample_full_range(1000)[_create_rng().integers(0, 1000, size)],
    "50,000 full-range": lambda size: _sample_full_range(50_000)[_create_rng().integers(0, 50_000, size)],
    "all distinct": _sample_full_range,
    "sorted": lambda size: np.arange(size) * 7919,
    "all equal": lambda size: np.full(size, 7),
    "multiples of 2^40": lambda size: _create_rng().integers(0, 1 << 20, size) << 40,
    "float32": lambda size: _create_rng().standard_normal(size, np.float32),
    "float64": lambda size: _create_rng().standard_normal(size),
    "rows of 3": lambda size: _create_rng().integers(0, 20, (size // 3, 3)),
}


def make_unique_case(size: int, distribution: str, form: str) -> Case:
    """Return a Unique of `size` elements from `distribution`. `form` selects the outputs and the order.

    The baselines compute only the same outputs: pandas sorts only if the model does.
    """
    x = _KEY_GENERATORS[distribution](size)
    axis, tensor, is_sorted = 0 if x.ndim > 1 else None, torch.from_numpy(x), form != "unsorted, inverse"
    type_name = {"float32": "float", "float64": "double"}.get(x.dtype.name, "int64")
    attributes = f"sorted = {int(is_sorted)}" + ", axis = 0" * (axis == 0)
    outputs, extra_declarations = ("y", "") if form == "values" else ('y, "", i', ", int64[?] i")
    model = parse_model(
        f"{outputs} = Unique <{attributes}> (x)",
        {"x": x},
        f"{type_name}{_format_dynamic_shape(x)} y{extra_declarations}",
    )
    has_inverse = form != "values"
    baselines: dict[str, Workload] = {
        "NumPy": lambda: np.unique(x, return_inverse=has_inverse, axis=axis),
        "PyTorch": lambda: torch.unique(tensor, is_sorted, has_inverse, dim=axis),
    }
    if axis is None:
        baselines["pandas"] = (
            (lambda: pd.factorize(x, sort=is_sorted)) if has_inverse else lambda: np.sort(pd.unique(x))
        )
    else:
        baselines["pandas"] = lambda: getattr(
            pd.DataFrame(x).groupby([0, 1, 2], sort=is_sorted), "ngroup" if has_inverse else "size"
        )()
    if axis is not None and size > 5_000_000:  # they would take minutes
        del baselines["NumPy"], baselines["PyTorch"]

    def compute_expected() -> list[np.ndarray]:
        flat = x if axis is None else x @ [400, 20, 1]
        inverse_indices, unique_keys = pd.factorize(flat, sort=is_sorted)
        values = unique_keys if axis is None else np.stack(np.unravel_index(unique_keys, (20, 20, 20)), 1)
        return [values, inverse_indices][: 1 + has_inverse]

    return Case(model, {"x": x}, compute_expected, baselines)


def _format_density(density: float) -> str:
    return f"{100 * density:g}% set"


CASES: dict[str, Callable[[int], Case]] = {
    **{
        f"masked_fill, {pattern}": functools.partial(make_masked_fill_case, pattern=pattern)
        for pattern in ("causal", "padding", "padding, rows of 301", "random", "rows of 3")
    },
    **{f"where, {dtype}": functools.partial(make_where_case, dtype=dtype) for dtype in ("uint8", "int64")},
    "fill": make_fill_case,
    **{f"expand, {count} copies": functools.partial(make_expand_case, repeat_count=count) for count in (3, 100)},
    **{
        f"{name}, rank {rank}, {_format_density(density)}": functools.partial(make_case, rank=rank, density=density)
        for name, make_case in (("nonzero", make_nonzero_case), ("masked_select", make_masked_select_case))
        for rank, density in ((1, 0.001), (1, 0.5), (1, 1), (2, 0.01), (2, 0.5), (4, 0.1), (4, 1))
    },
    **{
        f"unique, {keys}: {form}": functools.partial(make_unique_case, distribution=keys, form=form)
        for form in ("values", "inverse", "unsorted, inverse")
        for keys in _KEY_GENERATORS
    },
}
