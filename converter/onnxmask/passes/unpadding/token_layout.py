"""Describes which axes of a tensor hold the batch and the tokens, even after axes are merged or split."""

import enum
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxmask.analysis import dims
from onnxmask.analysis.dims import Dim, Symbol
from onnxmask.analysis.value_info import get_shape
from onnxmask.graph.dtypes import T
from onnxmask.rewriter.builder import Builder
from onnxmask.rules.patterns.heads import build_reshape


class Role(enum.IntEnum):
    """What a factor of an axis enumerates. A factor without a role enumerates features."""

    BATCH = 1
    TOKEN = 2  # correct at live tokens, and arbitrary at dead ones
    WEIGHT = 3  # like TOKEN, but exactly zero at dead tokens, as attention weights are


class Factor(NamedTuple):
    """One factor of an axis's size. A token factor that follows a cache includes the cache, with the tokens last."""

    size: Dim
    role: Role | None = None

    @property
    def is_token(self) -> bool:
        return self.role in (Role.TOKEN, Role.WEIGHT)


type Factors = tuple[Factor, ...]  # of one axis, outermost first; none if its size is 1
type Layout = tuple[Factors, ...]


def make_feature_axis(size: Dim) -> Factors:
    """Return an axis of `size` that holds neither the batch nor the tokens."""
    return () if size == 1 else (Factor(size),)


def flatten_layout(layout: Layout) -> list[Factor]:
    """Return the factors of all axes of `layout`, outermost first."""
    return [factor for axis in layout for factor in axis]


def has_role(axis: Factors) -> bool:
    """Return whether `axis` holds the batch or the tokens."""
    return any(factor.role for factor in axis)


def get_token_axes(layout: Layout) -> list[int]:
    """Return the indices of the axes of `layout` that hold tokens."""
    return [index for index, axis in enumerate(layout) if any(factor.is_token for factor in axis)]


def get_feature_dims(layout: Layout) -> list[Dim]:
    """Return the sizes of the factors of `layout` that have no role, in order."""
    return [factor.size for factor in flatten_layout(layout) if not factor.role]


def get_axis_size(axis: Iterable[Factor]) -> Dim:
    """Return the product of the factors of `axis`."""
    return dims.multiply_dims(factor.size for factor in axis)


def _factorize(size: Dim) -> tuple[int, Counter[Symbol]]:
    """Split `size` into an integer coefficient and a multiset of symbols."""
    factors = size.factors if isinstance(size, Symbol) and size.factors else (size,)
    coefficient = next((factor for factor in factors if isinstance(factor, int)), 1)
    return coefficient, Counter(factor for factor in factors if isinstance(factor, Symbol))


class DimResolver:
    """Tracks which symbolic dims are equal, and computes each at run time without using the tensors that are packed."""

    def __init__(self) -> None:
        self._aliases: dict[Symbol, Dim] = {}
        self._dim_builders: dict[Symbol, Callable[[Builder], ir.Value]] = {}
        self._built_dims: dict[Dim, ir.Value] = {}
        self._frozen_sizes: dict[Symbol, int] = {}

    def resolve(self, size: Dim | None) -> Dim | None:
        """Return `size` in terms of integers and registered dims, or None if that is impossible."""
        if size is None or isinstance(size, int) or size in self._dim_builders:
            return size
        if size in self._aliases:
            return self._aliases[size]
        factors = [self.resolve(factor) for factor in size.factors]
        return dims.multiply_dims(filter(None, factors)) if factors and all(factors) else None

    def equate(self, size: Dim, axis: Factors) -> None:
        """Record that `size` equals the size of `axis`, unless it is already resolved."""
        if isinstance(size, Symbol) and self.resolve(size) is None:
            self._aliases[size] = get_axis_size(axis)

    def register_dim(self, size: Dim, build_dim: Callable[[Builder], ir.Value]) -> Dim:
        """Resolve `size`, registering `build_dim` to compute it if it is not resolved yet."""
        resolved = self.resolve(size)
        if resolved is None and isinstance(size, Symbol):
            resolved = self._aliases[size] = Symbol()
            self._dim_builders[resolved] = build_dim
        return size if resolved is None else resolved

    def register_axis(self, value: ir.Value, axis: int) -> Dim:
        """Resolve the size of `axis` of `value`, reading it from that tensor if it is not resolved yet."""
        return self.register_dim(get_shape(value)[axis], lambda builder: builder.gather_dim(value, axis))

    def build_scalar(self, builder: Builder, size: Dim) -> ir.Value:
        """Return the resolved dim `size` as a scalar. Results are cached, so always pass the same `builder`."""
        if isinstance(size, int):
            return builder.constant(size, T.INT64)
        if size not in self._built_dims and size in self._dim_builders:
            self._built_dims[size] = self._dim_builders[size](builder)
        elif size not in self._built_dims:
            self._built_dims[size] = builder.Mul(
                self.build_scalar(builder, size.factors[-1]),
                self.build_scalar(builder, dims.multiply_dims(size.factors[:-1])),
            )
        return self._built_dims[size]

    def build_vector(self, builder: Builder, sizes: Sequence[Dim]) -> ir.Value:
        """Return the resolved dims `sizes` as a vector, using `builder`."""
        if dims.is_static(tuple(sizes)):
            return builder.constant(sizes, T.INT64)
        elements = (
            [size] if isinstance(size, int) else builder.unsqueeze(self.build_scalar(builder, size), [0])
            for size in sizes
        )
        return builder.concat(*elements)

    def build_reshape(self, builder: Builder, x: ir.Value, sizes: Sequence[Dim], trailing_count: int = 0) -> ir.Value:
        """Reshape `x` to `sizes` followed by its own last `trailing_count` dims, using `builder`."""
        target_shape = self.build_vector(builder, sizes)
        target_shape = (
            builder.concat(target_shape, builder.shape(x, -trailing_count)) if trailing_count else target_shape
        )
        return build_reshape(builder, x, target_shape)

    def reshape_layout(self, layout: Layout, target_shape: Sequence[Dim | None]) -> Layout | None:
        """Return `layout` after a Reshape to `target_shape`, in which one dim may be None and is then inferred."""
        sizes = [size for size in target_shape if size is not None]
        if len(sizes) < len(target_shape) - 1 or 0 in sizes:
            return None
        if len(sizes) == len(target_shape):
            self._record_frozen_size(get_axis_size(flatten_layout(layout)), dims.multiply_dims(sizes))
        remaining = _merge_static_factors(flatten_layout(layout))
        inferred_axis = target_shape.index(None) if None in target_shape else len(target_shape)
        leading = [self._pop_factors(remaining, size) for size in sizes[:inferred_axis]]
        remaining.reverse()
        trailing = [self._pop_factors(remaining, size) for size in sizes[inferred_axis:][::-1]]
        if None in leading or None in trailing or (remaining and inferred_axis == len(target_shape)):
            return None
        middle = [] if inferred_axis == len(target_shape) else [tuple(remaining[::-1])]
        return (*(axis or () for axis in leading), *middle, *((axis or ())[::-1] for axis in trailing[::-1]))

    def _record_frozen_size(self, input_size: Dim, output_size: Dim) -> None:
        """Record a dynamic dim that a tracer wrote as a constant. The model then runs only at that size."""
        (input_coefficient, input_symbols) = self._factorize_with_frozen_sizes(input_size)
        (output_coefficient, output_symbols) = self._factorize_with_frozen_sizes(output_size)
        if (
            (input_symbols - output_symbols).total() == 1
            and not output_symbols - input_symbols
            and output_coefficient % input_coefficient == 0
        ):
            self._frozen_sizes[next(iter(input_symbols - output_symbols))] = output_coefficient // input_coefficient

    def _factorize_with_frozen_sizes(self, size: Dim) -> tuple[int, Counter[Symbol]]:
        coefficient, symbols = _factorize(size)
        return _factorize(
            dims.multiply_dims(
                [coefficient, *(self._frozen_sizes.get(symbol, symbol) for symbol in symbols.elements())]
            )
        )

    def _pop_factors(self, factors: list[Factor], size: Dim) -> Factors | None:
        """Pop the leading `factors` whose product is `size`, splitting the last if it is a static feature factor."""
        (coefficient, symbols), popped = self._factorize_with_frozen_sizes(size), []
        while coefficient > 1 or symbols:
            if not factors:
                return None
            factor_coefficient, factor_symbols = self._factorize_with_frozen_sizes(factors[0].size)
            if factor_coefficient and coefficient % factor_coefficient == 0 and not factor_symbols - symbols:
                coefficient, symbols = coefficient // factor_coefficient, symbols - factor_symbols
                popped.append(factors.pop(0))
            elif not (factors[0].role or symbols or factor_symbols or factor_coefficient % coefficient):
                factors[0] = Factor(factor_coefficient // coefficient)
                return (*popped, Factor(coefficient))
            else:
                return None
        return tuple(popped)


def _merge_static_factors(factors: Sequence[Factor]) -> list[Factor]:
    """Merge adjacent `factors` that are static and have no role."""
    merged: list[Factor] = []
    for factor in factors:
        if merged and not has_role((merged[-1], factor)) and dims.is_static((merged[-1].size, factor.size)):
            factor = Factor(get_axis_size((merged.pop(), factor)))
        merged.append(factor)
    return merged
