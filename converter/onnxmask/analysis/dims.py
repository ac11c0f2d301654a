"""Arithmetic on symbolic dims. Two dims are provably equal if they compare equal."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass


@dataclass(eq=False)
class Symbol:
    """A non-negative size that is known only at run time."""

    name: str | None = None  # set for a named dim of a model input
    broadcast_of: frozenset["Symbol"] = frozenset()  # set for the broadcast of these symbols
    factors: tuple["Dim", ...] = ()  # set for a product
    terms: tuple["Dim", ...] = ()  # set for a sum
    clamped_from: "Symbol | None" = None  # set for the minimum of this symbol and a constant above 1
    is_count: bool = False  # the number of true elements in a mask


type Dim = int | Symbol
type Shape = tuple[Dim, ...]

_MAX_BROADCAST_OPERANDS = 32  # more would make a long chain of broadcasts take quadratic time
_derived_symbols: "weakref.WeakValueDictionary[Hashable, Symbol]" = weakref.WeakValueDictionary()


def _intern_symbol(key: Hashable, factory: Callable[[], Symbol]) -> Symbol:
    return _derived_symbols.get(key) or _derived_symbols.setdefault(key, factory())


def broadcast_dims(a: Dim, b: Dim) -> Dim:
    """Return the broadcast of the dims `a` and `b`, assuming that they are compatible."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    operands = (a.broadcast_of or frozenset([a])) | (b.broadcast_of or frozenset([b]))
    # A symbol and its clamped form broadcast only if they are equal.
    operands = frozenset(operand for operand in operands if operand.clamped_from not in operands)
    if len(operands) == 1:
        return next(iter(operands))
    if len(operands) > _MAX_BROADCAST_OPERANDS:
        return Symbol()
    return _intern_symbol(("broadcast", operands), lambda: Symbol(broadcast_of=operands))


def broadcast_shapes(*shapes: Shape | None) -> Shape | None:
    """Return the broadcast of `shapes`, or None if any of them is unknown."""
    result: Shape = ()
    for shape in shapes:
        if shape is None:
            return None
        rank = max(len(result), len(shape))
        result = tuple(map(broadcast_dims, (1,) * (rank - len(result)) + result, (1,) * (rank - len(shape)) + shape))
    return result


def factorize_dims(dims: Iterable[Dim]) -> tuple[int, Counter[Symbol]]:
    """Split the product of `dims` into a constant coefficient and a multiset of symbols."""
    factors = [factor for dim in dims for factor in (isinstance(dim, Symbol) and dim.factors) or (dim,)]
    return math.prod(f for f in factors if isinstance(f, int)), Counter(f for f in factors if isinstance(f, Symbol))


def multiply_dims(dims: Iterable[Dim]) -> Dim:
    """Return the product of `dims`."""
    coefficient, symbols = factorize_dims(dims)
    if coefficient == 0 or not symbols:
        return coefficient
    if coefficient == 1 and symbols.total() == 1:
        return next(iter(symbols))
    if symbols.total() > 64:
        return Symbol()
    return _intern_symbol(
        ("product", coefficient, frozenset(symbols.items())), lambda: Symbol(factors=(coefficient, *symbols.elements()))
    )


def divide_dims(dims: Iterable[Dim], divisors: Iterable[Dim]) -> Dim:
    """Divide the product of `dims` by that of `divisors`, as Reshape does for -1.

    Return a new symbol unless the division is provably exact.
    """
    (coefficient, symbols), (divisor, divisor_symbols) = factorize_dims(dims), factorize_dims(divisors)
    if divisor <= 0 or coefficient % divisor or divisor_symbols - symbols:
        return Symbol()
    return multiply_dims([coefficient // divisor, *(symbols - divisor_symbols).elements()])


def add_dims(dims: Iterable[Dim]) -> Dim:
    """Return the sum of `dims`."""
    terms = [dim for dim in dims if dim != 0]
    if all(isinstance(term, int) for term in terms):
        return sum(term for term in terms if isinstance(term, int))
    if len(terms) == 1:
        return terms[0]
    return _intern_symbol(("sum", frozenset(Counter(terms).items())), lambda: Symbol(terms=tuple(terms)))


def clamp_dim(dim: Symbol, limit: int) -> Symbol:
    """Return the symbol for min(`dim`, `limit`)."""
    return _intern_symbol(("clamp", dim, limit), lambda: Symbol(clamped_from=dim if limit > 1 else None))


def divide_exactly(dim: Dim, divisor: int) -> Dim | None:
    """Return `dim` / `divisor` if the division is provably exact, or else None."""
    return divide_dims([dim], [divisor]) if divisor > 0 and factorize_dims([dim])[0] % divisor == 0 else None


def _is_zero_when(dim: Dim, zero_dim: Symbol, depth: int = 4) -> bool:
    """Check whether `dim` is 0 whenever `zero_dim` is 0."""
    if isinstance(dim, int):
        return dim == 0
    return dim is zero_dim or (
        depth > 0 and any(_is_zero_when(operand, zero_dim, depth - 1) for operand in (*dim.broadcast_of, *dim.factors))
    )


def zero_implies_empty(dim: Dim, shape: Shape, depth: int = 4) -> bool:
    """Check whether a tensor of `shape` is empty whenever `dim` is 0, recursing at most `depth` levels."""
    if isinstance(dim, int):
        return dim != 0
    if any(_is_zero_when(other, dim) for other in shape):
        return True
    if depth == 0:
        return False
    if operands := (*dim.broadcast_of, *dim.factors):  # `dim` is 0 if any operand is 0
        return all(zero_implies_empty(other, shape, depth - 1) for other in operands)
    return any(zero_implies_empty(other, shape, depth - 1) for other in dim.terms)


def replace_zero_dim(dim: Symbol, replacement: Dim) -> Symbol:
    """Return a symbol that equals `dim` if that is nonzero, and `replacement` otherwise."""
    return _intern_symbol(("replace zero", dim, replacement), Symbol)


def get_static_size(shape: Shape | None) -> int | None:
    """Return the element count of `shape`, or None if it is not known statically."""
    static_dims = [dim for dim in shape or () if isinstance(dim, int)]
    return (
        math.prod(static_dims) if shape is not None and (len(static_dims) == len(shape) or 0 in static_dims) else None
    )


def is_static(shape: Shape | None) -> bool:
    """Check whether `shape` is known and has no symbolic dim."""
    return shape is not None and all(isinstance(dim, int) for dim in shape)
