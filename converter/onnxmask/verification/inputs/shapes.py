"""Chooses the shapes of generated inputs."""

import re
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxmask.verification.inputs import hints

_CACHE = re.compile(r"past|cache|kv", re.IGNORECASE)
_FORMULA = re.compile(r"(?!.*\*\*)[\w ()]+([-+*/]+[\w ()]+)+")


class CannotGenerateError(Exception):
    """No inputs can be generated for the model. The message names the option that would supply them."""


def choose_shapes(
    inputs: list[ir.Value], sizes: tuple[int, ...], user_shapes: Mapping[str, Sequence[int]]
) -> dict[ir.Value, list[int]]:
    """Return a shape for each of `inputs`.

    `sizes` gives the size of a dynamic dim by its axis, and its last entry applies to all later axes. `user_shapes`
    fixes the shapes of the inputs that it names.
    """
    symbol_sizes: dict[str, int] = {}
    channel_counts: dict[ir.Value, int] = {}
    for value in inputs:
        if value.name in user_shapes and value.shape is not None:
            pairs = zip(value.shape, user_shapes[str(value.name)], strict=True)
            symbol_sizes |= {dim.value: size for dim, size in pairs if isinstance(dim, ir.SymbolicDim) and dim.value}
        elif value.shape is not None and len(value.shape) > 1 and (count := hints.get_channel_count(value)):
            channel_counts[value] = count
    # Exporters often name equal dims differently, so a user's shape also sets the sizes by axis.
    sizes = next((tuple(shape) for shape in user_shapes.values() if len(shape)), sizes)

    def choose_size(dim: int | ir.SymbolicDim, axis: int) -> int:
        default = sizes[min(axis, len(sizes) - 1)]
        if isinstance(dim, int) or not dim.value or not any(map(str.isalpha, dim.value)):
            return dim if isinstance(dim, int) and dim >= 0 else default
        if dim.value not in symbol_sizes and _FORMULA.fullmatch(dim.value):
            try:
                result = dim.evaluate({name: symbol_sizes.setdefault(name, default) for name in dim.free_symbols()})
            except (ValueError, ArithmeticError, TypeError):
                result = default
            return result if isinstance(result, int) and result >= 0 else default
        return symbol_sizes.setdefault(dim.value, default)

    shapes = {}
    for value in sorted(inputs, key=lambda value: bool(_FORMULA.search(str(value.shape)))):
        if value.name not in user_shapes and value.shape is None:
            raise CannotGenerateError(
                f"input {value.name!r} has no declared shape. Give one with --input-shape, or use --inputs."
            )
        shapes[value] = (
            list(user_shapes[str(value.name)])
            if value.name in user_shapes
            else [choose_size(dim, axis) for axis, dim in enumerate(value.shape or ())]
        )
        if value in channel_counts:
            shapes[value][1] = channel_counts[value]
    _extend_masks_over_cache(shapes, user_shapes)
    return {value: shapes[value] for value in inputs}


def _extend_masks_over_cache(shapes: dict[ir.Value, list[int]], user_shapes: Mapping[str, Sequence[int]]) -> None:
    """Resize each attention mask in `shapes` to span both the key-value cache and the new tokens."""
    names = {value: str(value.name).lower() for value in shapes}
    cache = next(
        (
            value
            for value in shapes
            if _CACHE.search(names[value]) and len(shapes[value]) >= 3 and "encoder" not in names[value]
        ),
        None,
    )
    token_input = next(
        (value for value in shapes if re.search("ids|embeds|tokens", names[value]) and len(shapes[value]) >= 2), None
    )
    if cache is None or token_input is None:
        return
    for value, shape in shapes.items():
        if value.shape is None or token_input.shape is None or len(shape) < 2 or value.name in user_shapes:
            continue
        is_independent = not isinstance(value.shape[-1], int) and value.shape[-1] != token_input.shape[1]
        if is_independent and "mask" in names[value] and "encoder" not in names[value]:
            shape[-1] = shapes[cache][-2] + shapes[token_input][1]
