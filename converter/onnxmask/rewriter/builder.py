"""Builds nodes for one opset, and infers their value info."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxmask.analysis import dims
from onnxmask.analysis.shape_inference import get_schema, infer_node
from onnxmask.analysis.value_info import Array, ValueInfo, get_dtype, get_value_info, set_value_info
from onnxmask.graph.dtypes import FLOAT_TYPES, NUMERIC_TYPES, T
from onnxmask_ops.operators import DOMAIN, Operator

SLICE_END = 2**63 - 1
BUILT_KEY = "onnxmask.built"  # marks the nodes that a Builder made
# The first opset in which each operator accepts the inputs and element types that rules give it.
_MIN_OPSETS = {"Slice": 10, "TopK": 11, "Equal": 11, "Loop": 11, "Min": 12, "Max": 12, "Pad": 11}


@dataclass(frozen=True)
class TargetConfig:
    """The options and model properties that rules and passes may read. `Options` describes the options."""

    opset: int
    target: str = "standard"
    provider: str = "cpu"
    producer: str = ""  # the model's producer_name
    authoring: bool = False  # keep onnxmask's operators at any tensor size
    pad_to: int | None = None
    unpad: bool = False
    mask_value: float | None = None

    @property
    def uses_kernels(self) -> bool:
        """Whether the converted model will run on onnxmask's kernels."""
        return self.target == "fast" and self.provider == "cpu"


class OpsetTooOldError(Exception):
    """The model's opset lacks an operator that the conversion needs."""

    node: ir.Node | None = None  # the node whose rewrite needs the operator

    def format_reason(self, opset: int) -> str:
        """Return why a rewrite that raised this error is declined at `opset`."""
        return f"it needs a {self} that opset {opset} lacks"


class Builder:
    """Collects the new nodes of one rewrite.

    `builder.Where(mask, 0, x)` adds a standard node. Numbers and lists among the inputs become int64 constants.
    """

    def __init__(self, config: TargetConfig, cache: dict[Any, Any] | None = None) -> None:
        """Start a rewrite for `config`. Rules share analysis results in `cache` until the rewriter's next sweep."""
        self.config = config
        self.cache = {} if cache is None else cache
        self.nodes: list[ir.Node] = []
        self.copies: dict[ir.Node, ir.Node] = {}  # the original of each node that `copy_node` made
        self.notes: list[str] = []  # added to the report if the rule fires
        self._shapes: dict[ir.Value, ir.Value] = {}
        self._constants: dict[Any, ir.Value] = {}

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return functools.partial(self.add_node, op_type)

    def add_node(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Add a standard `op_type` node with `inputs` and `attributes`, and return its one output."""
        return self.add_multi_output_node(op_type, 1, *inputs, **attributes)[0]

    def add_multi_output_node(
        self, op_type: str, output_count: int, *inputs: Any, **attributes: Any
    ) -> Sequence[ir.Value]:
        """Add a standard `op_type` node with `inputs` and `attributes`, and return its `output_count` outputs.

        An `axes` attribute becomes an input in the opsets where it is one. Attributes that are None are omitted.
        """
        schema = get_schema(op_type, self.config.opset)
        if schema is None or self.config.opset < _MIN_OPSETS.get(op_type, 0):
            raise OpsetTooOldError(op_type)
        if attributes.get("axes") is not None and "axes" not in schema.attributes:
            inputs = (*inputs, attributes.pop("axes"))
        if any(value is not None and name not in schema.attributes for name, value in attributes.items()):
            raise OpsetTooOldError(op_type)
        return self._append_node("", op_type, inputs, attributes, output_count)

    def canonical(self, operator: Operator, *inputs: Any, **attributes: Any) -> Sequence[ir.Value]:
        """Add a node of onnxmask's `operator` with `inputs` and `attributes`, and return its outputs."""
        return self._append_node(DOMAIN, operator.op_type, inputs, attributes, len(operator.outputs))

    def copy_node(self, node: ir.Node, inputs: Sequence[ir.Value | None]) -> Sequence[ir.Value]:
        """Add a copy of `node` that reads `inputs`, and return its outputs."""
        outputs = self._append_node(node.domain, node.op_type, inputs, dict(node.attributes), len(node.outputs))
        self.copies[self.nodes[-1]] = node
        return outputs

    def _append_node(
        self, domain: str, op_type: str, inputs: Sequence[Any], attributes: dict[str, Any], output_count: int
    ) -> Sequence[ir.Value]:
        values = [
            value if value is None or isinstance(value, ir.Value) else self.constant(value, T.INT64) for value in inputs
        ]
        while values and values[-1] is None:
            values.pop()
        present_attributes = {name: value for name, value in attributes.items() if value is not None}
        node = ir.Node(
            domain, op_type, values, ir.convenience.convert_attributes(present_attributes), num_outputs=output_count
        )
        node.meta[BUILT_KEY] = True
        infer_node(node, self.config.opset)
        self.nodes.append(node)
        return node.outputs

    def constant(self, data: Any, dtype: ir.DataType) -> ir.Value:
        """Return a Constant that holds `data` as `dtype`. Equal constants share one node."""
        array: Array = np.array(data, dtype.numpy())
        key = (dtype, array.shape, tuple(array.flat) if dtype == T.STRING else array.tobytes())
        if key not in self._constants:
            if dtype == T.STRING:
                texts = [text if isinstance(text, bytes) else text.encode() for text in array.flat]
                tensor: Any = ir.StringTensor(texts, shape=ir.Shape(array.shape))
            else:
                tensor = ir.Tensor(array, dtype)
            self._constants[key] = self._append_node("", "Constant", (), {"value": tensor}, 1)[0]
        return self._constants[key]

    def make_zero(self, dtype: ir.DataType) -> ir.Value:
        """Return a scalar zero of `dtype`, or an empty string for the string type."""
        return self.constant("" if dtype == T.STRING else 0, dtype)

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        """Cast `value` to `dtype`. A constant is folded unless the result of the conversion depends on the runtime."""
        value_info = get_value_info(value)
        if value_info.dtype == dtype:
            return value
        if value_info.array is not None and value_info.dtype in NUMERIC_TYPES and dtype in NUMERIC_TYPES:
            with np.errstate(all="ignore"):
                converted = value_info.array.astype(dtype.numpy())
                if (
                    value_info.dtype not in FLOAT_TYPES
                    or dtype in FLOAT_TYPES | {T.BOOL}
                    or (converted == np.trunc(value_info.array)).all()
                ):
                    return self.constant(converted, dtype)
        if T.BFLOAT16 in (dtype, value_info.dtype) and self.config.opset < 13:
            raise OpsetTooOldError("Cast")
        return self.Cast(value, to=int(dtype))

    def cast_like(self, value: ir.Value, reference: ir.Value) -> ir.Value:
        """Cast `value` to the element type of `reference`."""
        return self.cast(value, get_dtype(reference))

    def shape(self, x: ir.Value, start: int = 0, stop: int = SLICE_END) -> ir.Value:
        """Return the dims `start` to `stop` of `x` as an int64 vector, which is constant if they are static."""
        shape = get_value_info(x).shape
        if shape is not None and dims.is_static(shape[start:stop]):
            return self.constant(shape[start:stop], T.INT64)
        is_full_range = start == 0 and stop >= (SLICE_END if shape is None else len(shape))
        if x not in self._shapes:
            self._shapes[x] = self.Shape(x)
        return self._shapes[x] if is_full_range else self.Slice(self._shapes[x], [start], [stop])

    def gather_dim(self, x: ir.Value, axis: int = 0) -> ir.Value:
        """Return the size of `x` along `axis` as an int64 scalar."""
        shape = get_value_info(x).shape
        if shape is not None and isinstance(shape[axis], int):
            return self.constant(shape[axis], T.INT64)
        return self.Gather(self.Shape(x), axis if shape is None else axis % len(shape))

    def make_axis_range(self, x: ir.Value, axis: int = 0) -> ir.Value:
        """Return the int64 vector 0, 1, ..., n - 1, where n is the size of `x` along `axis`."""
        return self.Range(0, self.gather_dim(x, axis), 1)

    def flatten(self, x: ir.Value) -> ir.Value:
        """Reshape `x` to a vector."""
        return x if len(get_value_info(x).shape or ()) == 1 else self.Reshape(x, [-1])

    def reshape_to_scalar(self, x: ir.Value) -> ir.Value:
        """Reshape `x`, which has one element, to rank 0."""
        value_info = get_value_info(x)
        if value_info.array is not None and value_info.array.size == 1 and value_info.shape:
            return self.constant(value_info.array.reshape(()), get_dtype(x))
        return x if value_info.shape == () else self.Reshape(x, [])

    def reshape(self, x: ir.Value, shape: ir.Value) -> ir.Value:
        """Reshape `x` to `shape`, in which 0 means an empty axis and not a copy of the input's dim."""
        array = get_value_info(shape).array
        return self.Reshape(x, shape, allowzero=None if array is not None and array.all() else 1)

    def unsqueeze(self, x: ir.Value, axes: Sequence[int]) -> ir.Value:
        """Insert axes of size 1 into `x` at `axes`."""
        return self.Unsqueeze(x, axes=list(axes)) if axes else x

    def transpose(self, x: ir.Value, perm: Sequence[int] | None) -> ir.Value:
        """Transpose `x` by `perm`. None means the identity permutation."""
        return x if not perm or list(perm) == sorted(perm) else self.Transpose(x, perm=list(perm))

    def concat(self, *inputs: Any, axis: int = 0) -> ir.Value:
        """Concatenate `inputs` along `axis`, omitting vectors that are known to be empty."""
        nonempty = [x for x in inputs if not isinstance(x, ir.Value) or get_value_info(x).shape != (0,)] or inputs[:1]
        if len(nonempty) == 1 and isinstance(nonempty[0], ir.Value):
            return nonempty[0]
        return self.Concat(*nonempty, axis=axis)

    def maximum(self, a: ir.Value, b: ir.Value | int) -> ir.Value:
        """Return the elementwise maximum of the integers `a` and `b`, at any opset."""
        return self.Max(a, b) if self.config.opset >= _MIN_OPSETS["Max"] else self.Where(self.Less(a, b), b, a)

    def minimum(self, a: ir.Value, b: ir.Value | int) -> ir.Value:
        """Return the elementwise minimum of the integers `a` and `b`, at any opset."""
        return self.Min(a, b) if self.config.opset >= _MIN_OPSETS["Min"] else self.Where(self.Less(a, b), a, b)

    def reduce(self, op_type: str, x: ir.Value, axes: Sequence[int] | None = None) -> ir.Value:
        """Apply the reduction `op_type` to `x` over `axes` (by default all), and remove those axes.

        The axes are removed by a Squeeze, because CUDA rejects `keepdims=0` on an empty axis.
        """
        if axes is None or len(axes) == get_value_info(x).rank:
            x, axes = self.flatten(x), [0]
        return self.Squeeze(self.add_node(op_type, x, axes=list(axes), keepdims=1), axes=list(axes))

    def add_runtime_check(self, value: ir.Value, failures: ir.Value, message: str) -> ir.Value:
        """Return the int64 `value`, or fail at run time with `message` if any element of `failures` is true.

        ONNX has no assertion. A Reshape to the wrong size fails on every provider, and the error quotes its name.
        """
        count = self.ReduceSum(self.Concat(self.cast(self.flatten(failures), T.INT64), [1], axis=0))
        zero = self.Reshape([0], count)
        self.nodes[-1].name = message
        checked = self.Add(value, self.Gather(zero, 0))  # onnxruntime would merge a second Reshape with the first
        value_info = get_value_info(value)
        set_value_info(checked, ValueInfo(T.INT64, value_info.shape, None, value_info.symbolic_value))
        return checked
