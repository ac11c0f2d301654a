"""The repair of a Reshape that fails on an empty selection.

Without `allowzero`, a computed dim of 0 copies the input's dim instead of meaning 0.
"""

from typing import NamedTuple

import onnx_ir as ir

from onnxmask.analysis import dims
from onnxmask.analysis.dim_aliasing import has_unproven_equality
from onnxmask.analysis.dims import Shape
from onnxmask.analysis.selection_sizes import list_selection_sizes
from onnxmask.analysis.value_info import SymbolicValue, ValueInfo, get_shape, get_value_info, set_value_info
from onnxmask.graph.dtypes import T
from onnxmask.graph.nodes import get_attribute, get_inputs
from onnxmask.report import FindingKind
from onnxmask.rewriter.builder import Builder, TargetConfig
from onnxmask.rewriter.registry import Phase, RuleResult, rule
from onnxmask.rules.faults import register_fault

_INFERRED = -1
_INVALID_DIM = -2
_ALLOWZERO_OPSET = 14


class _InferredDim(NamedTuple):
    """The -1 of a Reshape: `factor` times the input's dims at `axes`, divided by `divisor`."""

    factor: int
    axes: list[int]
    divisor: int


def _solve_inferred_dim(input_shape: Shape, target: SymbolicValue) -> _InferredDim | None:
    """Cancel the other dims of `target` against `input_shape`. Return None if they do not cancel."""
    other_dims = [dim for dim in target if dim is not None and dim != _INFERRED]
    (factor, symbols), (divisor, cancelled) = dims.factorize_dims(input_shape), dims.factorize_dims(other_dims)
    remaining = list((symbols - cancelled).elements())
    if len(other_dims) != len(target) - 1 or divisor <= 0 or cancelled - symbols or set(remaining) - set(input_shape):
        return None
    return _InferredDim(factor, list(map(input_shape.index, remaining)), divisor)


class _FailingReshape(NamedTuple):
    input_shape: Shape
    target: SymbolicValue  # with each constant 0 replaced by the dim that it copies
    is_copied: list[bool]  # for each dim of `target`, whether it is a constant 0
    zero_axes: list[int]  # the dims of `target` that are 0 when the selection is empty
    inferred_dim: _InferredDim | None  # None if `target` has no -1


def _match_failing_reshape(node: ir.Node) -> _FailingReshape | None:
    """Match a Reshape that fails whenever a selection is empty and the other dims are not 0."""
    x, shape = get_inputs(node, 2)
    shape_dims, input_shape = get_value_info(shape).symbolic_value, get_shape(x)
    if get_attribute(node, "allowzero") or not shape_dims or 0 in shape_dims[len(input_shape) :]:
        return None
    is_copied = [dim == 0 for dim in shape_dims]
    target = tuple(input_shape[axis] if dim == 0 else dim for axis, dim in enumerate(shape_dims))
    for count in list_selection_sizes(target, x):
        zero_axes = [
            axis for axis, dim in enumerate(target) if dim is not None and dims.zero_implies_empty(count, (dim,))
        ]
        exceeds_rank = any(axis >= len(input_shape) for axis in zero_axes)
        copies_zero = dims.zero_implies_empty(
            count, tuple(input_shape[axis] for axis in zero_axes if axis < len(input_shape))
        )
        if _INFERRED in target:
            if (exceeds_rank or copies_zero) and (inferred_dim := _solve_inferred_dim(input_shape, target)):
                return _FailingReshape(input_shape, target, is_copied, zero_axes, inferred_dim)
        elif exceeds_rank or (dims.zero_implies_empty(count, input_shape) and not copies_zero):
            return _FailingReshape(input_shape, target, is_copied, zero_axes, None)
    return None


@register_fault(FindingKind.RUN, "Reshape")
def describe_empty_reshape(node: ir.Node, config: TargetConfig) -> str | None:
    """Report a Reshape `node` that fails when a selection is empty. `config` is unused."""
    if _match_failing_reshape(node):
        return "it can fail when a selection is empty, since a computed dim of 0 copies the input's dim"
    return None


def _build_literal_shape(builder: Builder, x: ir.Value, shape: ir.Value, match: _FailingReshape) -> ir.Value:
    """Return `shape` with its -1 computed from the input's other dims, since an empty input leaves it undefined."""
    if match.inferred_dim is None:
        return shape
    factor, axes, divisor = match.inferred_dim
    is_exact = not axes or factor % divisor == 0
    inferred = builder.constant([factor // divisor if is_exact else factor], T.INT64)
    for axis in axes:
        inferred = builder.Mul(inferred, builder.shape(x, axis, axis + 1))
    if not is_exact:
        inferred = builder.Div(inferred, divisor)
    return builder.Where(builder.constant([dim == _INFERRED for dim in match.target], T.BOOL), inferred, shape)


def _build_failure_test(
    builder: Builder, x: ir.Value, shape: ir.Value, match: _FailingReshape
) -> tuple[ir.Value, ir.Value]:
    """Return whether a 0 in `shape` makes the source's Reshape fail, and `shape` with each 0 replaced by its copy."""
    length = len(match.target)
    padding = [_INVALID_DIM] * max(length - len(match.input_shape), 0)
    input_dims = builder.concat(builder.shape(x, 0, length), builder.constant(padding, T.INT64))
    resolved = builder.Where(builder.Equal(shape, 0), input_dims, shape)
    if match.inferred_dim is not None:
        signs = [-1 if dim == _INFERRED else 1 for dim in match.target]
        return builder.Less(builder.ReduceMin(builder.Mul(resolved, signs)), 1), resolved
    has_wrong_size = builder.Not(builder.Equal(builder.ReduceProd(resolved), builder.Size(x)))
    fails = builder.Or(has_wrong_size, builder.Less(builder.ReduceMin(resolved), 0))
    # A dim of unknown value may be -1, so require the minimum to be exactly 0.
    return builder.And(fails, builder.Equal(builder.ReduceMin(shape), 0)), resolved


def _build_guarded_reshape(builder: Builder, x: ir.Value, shape: ir.Value, match: _FailingReshape) -> ir.Value:
    """Build a Reshape that keeps the source's result whenever that exists, and otherwise treats each 0 literally.

    The source can succeed on an empty input, for example if two dims are 0.
    """
    fails, resolved = _build_failure_test(builder, x, shape, match)
    literal = _build_literal_shape(builder, x, shape, match)
    if builder.config.opset < _ALLOWZERO_OPSET and len(match.zero_axes) == 1:  # -1 stands for the one dim of 0
        fails = builder.And(fails, builder.Equal(builder.Size(x), 0))
        is_count = [axis in match.zero_axes for axis in range(len(match.target))]
        return builder.Reshape(
            x, builder.Where(fails, builder.Where(builder.constant(is_count, T.BOOL), -1, literal), shape)
        )
    is_computed = builder.constant([not is_copied for is_copied in match.is_copied], T.BOOL)
    return builder.Reshape(x, builder.Where(builder.And(fails, is_computed), literal, resolved), allowzero=1)


@rule(name="empty_reshape", phase=Phase.RECOGNIZE, op_types=["Reshape"])
def repair_empty_reshape(node: ir.Node, builder: Builder) -> RuleResult:
    """Treat a computed dim of 0 literally if the Reshape of an empty selection would otherwise fail."""
    match = _match_failing_reshape(node)
    if match is None or builder.config.pad_to is not None:  # a padded selection is never empty
        return None
    (x, shape), input_shape, target = get_inputs(node, 2), match.input_shape, match.target
    computed_axes = [axis for axis, dim in enumerate(target) if not isinstance(dim, int)]
    copying_axes = [axis for axis in computed_axes if axis < len(input_shape)]
    if None not in target and not has_unproven_equality(x, shape):
        is_aligned = all(target[axis] == input_shape[axis] for axis in copying_axes)
        if is_aligned and copying_axes == computed_axes:
            return builder.Reshape(x, _build_literal_shape(builder, x, shape, match))
        # If only one dim can copy, the source either fails or gives the literal shape.
        has_one_copy = len(copying_axes) == 1 and _INFERRED not in target and _empties_input(match, copying_axes[0])
        if (is_aligned or has_one_copy) and not any(match.is_copied):
            if builder.config.opset >= _ALLOWZERO_OPSET:
                return builder.Reshape(x, _build_literal_shape(builder, x, shape, match), allowzero=1)
            if len(computed_axes) == 1 and _INFERRED not in target:
                return builder.Reshape(x, [dim if isinstance(dim, int) else _INFERRED for dim in target])
    result = _build_guarded_reshape(builder, x, shape, match)
    set_value_info(result, ValueInfo(get_value_info(x).dtype, get_value_info(node.outputs[0]).shape))
    return result


def _empties_input(match: _FailingReshape, axis: int) -> bool:
    """Decide whether the input is empty whenever the target's dim at `axis` is 0."""
    dim = match.target[axis]
    return dim is not None and dims.zero_implies_empty(dim, match.input_shape)
