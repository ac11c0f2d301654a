"""The state of one traversal of the graph, and the registry of operator handlers."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxmask.analysis.dims import Dim, Symbol
from onnxmask.analysis.value_info import ValueInfo, get_dtype, get_shape, get_value_info, set_value_info
from onnxmask.passes.static_shapes.rows import ALL_ROWS, PaddedAxis, PaddedTensor, SizeElement, clamp_size
from onnxmask.rewriter.builder import Builder


class RowRequirement(NamedTuple):
    """How much of a value's data-dependent axis its consumers need."""

    row_count: int = ALL_ROWS  # the number of leading rows
    needs_count: bool = True


class PaddingState:
    """Maps the values of the source graph to their padded replacements."""

    def __init__(self, builder: Builder, opset: int, required_rows: Mapping[ir.Value, RowRequirement]) -> None:
        """Start a traversal that adds nodes to `builder`.

        `opset` is that of the source nodes. Values missing from `required_rows` keep all their rows.
        """
        self.builder, self.opset, self.required_rows = builder, opset, required_rows
        self.padded_tensors: dict[ir.Value, PaddedTensor] = {}
        self.count_dependent: set[ir.Value] = set()  # static source tensors computed from a count
        self.axes_by_symbol: dict[Dim, PaddedAxis] = {}  # the axis that each source symbol counts
        self.static_dims: dict[Dim, Dim] = {}  # symbols that are not counts, each with its best known dim
        self.size_elements: dict[ir.Value, list[SizeElement]] = {}
        self.branch_condition: ir.Value | None = None  # true if the source runs the branch being inlined
        # Nodes whose first output rows need only their first input rows, each with the maximum number that it reads.
        self.rowwise_nodes: dict[ir.Node, int] = {}
        self.fully_read_inputs: set[tuple[ir.Node, int]] = set()  # the exceptions, as (node, input index)
        self._axis_cache: dict[Hashable, PaddedAxis] = {}

    def __getitem__(self, old: ir.Value) -> PaddedTensor:
        return self.padded_tensors.get(old) or PaddedTensor(old)

    def get_inputs(self, node: ir.Node) -> list[PaddedTensor | None]:
        """Return the padded replacement of each input of `node`, or None for an absent input."""
        return [None if value is None else self[value] for value in node.inputs]

    def set_padded(self, old: ir.Value, new: PaddedTensor) -> None:
        """Record `new` as the replacement of `old`, and derive its value info from that of `old`."""
        self.padded_tensors[old], old_shape = new, get_value_info(old).shape
        if old_shape is None:
            return
        new_shape = get_value_info(new.value).shape
        if new_shape is None or len(new_shape) != len(old_shape):
            new_shape = old_shape
        shape = [
            new_dim if isinstance(new_dim, int) else dim for dim, new_dim in zip(old_shape, new_shape, strict=True)
        ]
        for axis, rows in new.padded_axes.items():
            shape[axis], dim = rows.size, old_shape[axis]
            if isinstance(dim, Symbol):
                self.axes_by_symbol.setdefault(dim, rows.untruncated)
        value_info = get_value_info(new.value)
        if new.value.graph is None and value_info.symbolic_value is None and value_info.array is None:
            set_value_info(new.value, ValueInfo(value_info.dtype or get_dtype(old), tuple(shape)))

    def intern_axis(self, key: Hashable, build_axis: Callable[[], PaddedAxis]) -> PaddedAxis:
        """Return the axis cached under `key`, calling `build_axis` on the first use.

        Tensors whose rows are derived in the same way thus share one `PaddedAxis`, and need no realignment.
        """
        if key not in self._axis_cache:
            self._axis_cache[key] = build_axis()
        return self._axis_cache[key]

    def get_rows(self, x: PaddedTensor, axis: int) -> PaddedAxis:
        """Return the `PaddedAxis` for `axis` of `x`. For a static axis, all its rows are valid."""
        if axis in x.padded_axes:
            return x.padded_axes[axis]
        size = get_shape(x.value)[axis]
        return self.intern_axis(
            ("static", size), lambda: PaddedAxis.from_size(self.builder, self.builder.gather_dim(x.value, axis))
        )

    def pack_axis(self, rows: PaddedAxis) -> PaddedAxis:
        """Return an axis with the capacity and count of `rows`, whose valid rows come first."""
        if rows.is_packed:
            return rows
        return self.intern_axis(
            ("packed", rows), lambda: PaddedAxis.from_count(self.builder, rows.count, rows.capacity)
        )

    def concat_axes(self, operands: Sequence[PaddedAxis]) -> PaddedAxis:
        """Return the concatenation of the axes in `operands`."""

        def build_axis() -> PaddedAxis:
            rows = PaddedAxis(self.builder, self.builder.Concat(*(operand.valid for operand in operands), axis=0))
            rows.min_count = sum(operand.min_count for operand in operands)
            return rows

        return self.intern_axis(("concat", *operands), build_axis)

    def broadcast_axes(self, operands: Sequence[PaddedAxis]) -> PaddedAxis:
        """Return the broadcast of the axes in `operands`, any of which may have a count of 1 at run time."""
        distinct = tuple(dict.fromkeys(operands))
        for rows in distinct:
            if len(distinct) == 1 or (rows.all_valid and isinstance(rows.size, int)):
                return rows

        def build_axis() -> PaddedAxis:
            builder, count = self.builder, distinct[0].count
            for rows in distinct[1:]:
                count = builder.Where(builder.Equal(count, 1), rows.count, count)
            sizes = [rows.size for rows in distinct if isinstance(rows.size, int)]
            if len(sizes) == len(distinct):
                return PaddedAxis.from_count(builder, count, builder.constant(max(sizes), get_dtype(count)))
            return PaddedAxis.from_count(builder, count, builder.Max(*(rows.capacity for rows in distinct)))

        return self.intern_axis(("broadcast", frozenset(distinct)), build_axis)

    def truncate_axis(self, rows: PaddedAxis, limit: int) -> PaddedAxis:
        """Return an axis for the first `limit` of `rows`. Its count still includes the rows that are dropped."""
        if limit >= rows.row_limit or (isinstance(rows.size, int) and rows.size <= limit):
            return rows

        def build_axis() -> PaddedAxis:
            truncated = PaddedAxis.from_count(
                self.builder, rows.count, clamp_size(self.builder, rows.untruncated.capacity, limit)
            )
            truncated.untruncated, truncated.row_limit = rows.untruncated, limit
            return truncated

        return self.intern_axis(("truncated", rows.untruncated, limit), build_axis)

    def truncate_tensor(self, x: PaddedTensor, axis: int, limit: int) -> PaddedTensor:
        """Return `x` with only the first `limit` valid rows along `axis`."""
        builder, rows = self.builder, x.padded_axes[axis]
        truncated = self.truncate_axis(rows, limit)
        if truncated is rows:
            return x
        if rows.is_packed:
            return PaddedTensor(builder.Slice(x.value, [0], [limit], [axis]), {**x.padded_axes, axis: truncated})
        return x.gather_first_rows(builder, axis, truncated)

    def get_required_row_count(self, node: ir.Node) -> int:
        """Return how many rows of the outputs of `node` are used, and at least 1."""
        return max(1, *(self.required_rows.get(value, RowRequirement()).row_count for value in node.outputs))

    def mask_invalid_rows(self, x: PaddedTensor, fill_value: object, like: PaddedTensor | None = None) -> ir.Value:
        """Return `x` with `fill_value` wherever the source does not compute `like`, which defaults to `x`.

        That covers the invalid rows, and every row in a branch that the source does not take.
        """
        builder, valid = self.builder, (like or x).build_valid_mask(self.builder)
        if self.branch_condition is not None:
            valid = self.branch_condition if valid is None else builder.And(valid, self.branch_condition)
        if valid is None:
            return x.value
        return builder.Where(valid, x.value, builder.constant(fill_value, get_dtype(x.value)))


type Handler = Callable[[PaddingState, ir.Node], Sequence[PaddedTensor]]
HANDLERS: dict[str, Handler] = {}  # for the operators that need more than their axis map


def register_handler(*op_types: str) -> Callable[[Handler], Handler]:
    """Return a decorator that registers a function as the handler of `op_types`."""

    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(op_types, handler))
        return handler

    return register
