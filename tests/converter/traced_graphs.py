"""Random graphs that stock onnxruntime runs, for declaring with the sizes and ranks that a tracer would record."""

import itertools

import numpy as np
from onnx import helper, numpy_helper

from onnxmask.runtime.providers.cpu import get_max_opset
from tests.support import to_onnx_dtype

FLOAT = np.dtype("f4")
DTYPES = [FLOAT] * 5 + [np.dtype(name) for name in ("f8", "i4", "i8", "i8")]
SPECIAL_FLOATS = [0.0, -0.0, np.nan, np.inf, -np.inf]
LARGE_INTEGERS = {"i4": [2**31 - 9, -(2**31) + 9], "i8": [17 * 10**17, -(2**53) - 1]}
# The first input set is the one that is traced. In the last, dims that share a name may differ.
INPUT_SETS = ("traced", "mixed", "edge values", "all true", "all false", "empty", "aliased dims differ")


class TracedGraph:
    """A chain of steps that keep the graph's shape and type, followed by an ending that produces the outputs."""

    def __init__(self, seed):
        self.random = random = np.random.default_rng(seed)
        self.nodes, self.inputs, self.feeds, self.value_ids = [], [], {}, itertools.count()
        self.dtype, self.rank = self.choose(DTYPES), self.choose([1, 2, 2, 3])
        self.opset = min(self.choose([9, 10, 11, 11, 12, 13, 14, 17, 18, 21]), get_max_opset())
        self.naming = self.choose(["static", "shared", "shared", "distinct", "distinct"])
        self.shapes = {input_set: random.choice([1, 2, 3, 5], self.rank).tolist() for input_set in INPUT_SETS}
        self.shapes["empty"][random.integers(self.rank)] = 0
        if self.naming == "static":
            self.shapes = dict.fromkeys(INPUT_SETS, (self.choose([0, 1, 3, 1000]), *self.shapes["traced"][1:]))

    def choose(self, choices):
        return choices[self.random.integers(len(choices))]

    def flip_coin(self, probability):
        return self.random.random() < probability

    def sample_array(self, input_set, dtype, shape):
        if dtype.kind == "b":
            return np.asarray(self.random.random(shape) < {"all true": 1, "all false": 0}.get(input_set, 0.5))
        pool = [-3, -1, 0, 1, 2, 4]
        if input_set == "edge values":
            pool += SPECIAL_FLOATS if dtype.kind == "f" else LARGE_INTEGERS[dtype.str[1:]]
        return np.asarray(np.array(pool, dtype)[self.random.integers(len(pool), size=shape)])

    def add_input(self, dtype=bool, axes=slice(None), max_true_count=None):
        name, dtype, axes = f"in{len(self.inputs)}", np.dtype(dtype), list(range(self.rank)[axes])
        self.feeds[name] = {}
        for input_set in INPUT_SETS:
            shape = [self.shapes[input_set][axis] for axis in axes]
            if input_set == "aliased dims differ" and self.naming != "static" and self.flip_coin(0.4):
                shape = [self.choose([1, size, size + 1]) for size in shape]
            array = self.feeds[name][input_set] = self.sample_array(input_set, dtype, shape)
            if max_true_count is not None:
                array.flat[self.random.permutation(np.flatnonzero(array))[max_true_count:]] = False
        dims = [f"d{axis}" if self.naming == "shared" else f"{name}_{axis}" for axis in axes]
        declared = array.shape if self.naming == "static" else dims
        self.inputs.append(helper.make_tensor_value_info(name, to_onnx_dtype(dtype), declared))
        return name

    def add_node(self, op_type, *inputs, outputs=1, **attributes):
        names = [f"v{next(self.value_ids)}" for _ in range(outputs)]
        self.nodes.append(helper.make_node(op_type, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def add_node_with_axes(self, op_type, x, axes, input_since_opset=13, **attributes):
        """Add an operator whose `axes` are an attribute before `input_since_opset`, and an input from then on."""
        if self.opset >= input_since_opset:
            return self.add_node(op_type, x, self.add_constant(axes), **attributes)
        return self.add_node(op_type, x, axes=axes, **attributes)

    def add_constant(self, data, dtype=np.int64):
        return self.add_node("Constant", value=numpy_helper.from_array(np.array(data, dtype)))

    def add_scalar(self):
        if self.flip_coin(0.3):
            return self.add_input(self.dtype, slice(0))
        return self.add_constant(self.sample_array("edge values", self.dtype, ()), self.dtype)

    def add_mask(self, x):
        """Add a mask for the leading axes of `x`, and return it with its rank."""
        if self.flip_coin(0.3):
            return self.add_node("Greater", self.add_node("Cast", x, to=1), self.add_constant(0, FLOAT)), self.rank
        rank = 1 if self.opset < 11 else int(self.random.integers(1, self.rank + 1))
        return self.add_input(bool, slice(rank)), rank

    def add_mask_indices(self, mask):
        return self.add_node("Transpose", self.add_node("NonZero", mask), perm=[1, 0])

    def add_masked_read(self, x, mask, rank):
        if rank == 1 and (self.opset < 11 or self.flip_coin(0.3)):
            return self.add_node("Compress", x, mask, axis=0)
        if self.opset < 11:
            return self.add_node("Compress", x, self.add_node("Reshape", mask, self.add_constant([-1])))
        return self.add_node("GatherND", x, self.add_mask_indices(mask))

    def add_fill(self, dims):
        if self.flip_coin(0.5):
            return self.add_node("Expand", self.add_scalar(), dims)
        op_type = self.choose(["Add", "Mul"])
        unit = numpy_helper.from_array(np.array([op_type == "Mul"], self.dtype))
        return self.add_node(op_type, self.add_node("ConstantOfShape", dims, value=unit), self.add_scalar())

    def add_elementwise(self, x):
        return self.add_node(
            *self.choose([("Neg", x), ("Abs", x), ("Identity", x), ("Add", x, self.add_input(self.dtype))])
        )

    def add_where(self, x):
        like = x if self.flip_coin(0.6) else self.add_input(self.dtype)
        other = self.add_fill(self.add_node("Shape", like)) if self.flip_coin(0.6) else self.add_scalar()
        mask = self.add_input(bool, slice(self.random.integers(self.rank + 1), None))
        mask = self.add_node("Not", mask) if self.flip_coin(0.3) else mask
        return self.add_node("Where", mask, *self.choose([(x, other), (other, x)]))

    def add_scalar_write(self, x):
        if self.opset < 11:
            return x
        mask, _ = self.add_mask(x)
        if self.flip_coin(0.3):
            like = x if self.flip_coin(0.6) else self.add_input(self.dtype)
            mask = self.add_node("Expand", self.add_input(bool, slice(-1, None)), self.add_node("Shape", like))
        indices = self.add_mask_indices(mask)
        return self.add_node(
            "ScatterND", x, indices, self.add_fill(self.add_node("Shape", self.add_node("GatherND", x, indices)))
        )

    def add_elementwise_write(self, x):
        if self.opset < 11:
            return x
        mask, rank = self.add_mask(x)
        updates = self.add_masked_read(x if self.flip_coin(0.7) else self.add_input(self.dtype), mask, rank)
        if self.flip_coin(0.25):
            slice_arguments = [self.add_constant([argument]) for argument in (-1, -(2**63), 0, -1)]
            updates = self.add_node("Slice", updates, *slice_arguments)
        else:
            updates = self.add_node(*self.choose([("Neg", updates), ("Mul", updates, self.add_scalar())]))
        return self.add_node("ScatterND", x, self.add_mask_indices(mask), updates)

    def add_reshape(self, x):
        """Reshape `x` to the shape of another input, in which a 0 copies the dim of `x`."""
        return self.add_node("Reshape", x, self.add_node("Shape", self.add_input(self.dtype)))

    def add_masked_softmax(self, x):
        if self.dtype != FLOAT:
            return x
        low = self.add_constant(self.choose([-np.inf, -1e9, np.finfo(FLOAT).min]), FLOAT)
        mask, zero = self.add_input(bool, slice(self.random.integers(self.rank), None)), self.add_constant(0, FLOAT)
        if self.flip_coin(0.5):
            masked = self.add_node("Where", mask, low, self.add_node("Mul", x, self.add_constant(0.5, FLOAT)))
        else:
            masked = self.add_node("Add", x, self.add_node("Where", mask, low, zero))
        weights = self.add_node("Softmax", masked, axis=self.choose([0, self.rank - 1, self.rank - 1]))
        if self.flip_coin(0.4):
            return self.add_node("Where", self.add_node("IsNaN", weights), zero, weights)
        return weights

    def add_quantization(self, x):
        if self.dtype != FLOAT or self.opset < 10:
            return x
        grid = self.add_constant(0.0437, FLOAT), self.add_constant(*self.choose([(0, np.int8), (128, np.uint8)]))
        return self.add_node("DequantizeLinear", self.add_node("QuantizeLinear", x, *grid), *grid)

    def add_float16_clip(self, x):
        """Add a float16 Clip, which ONNX's version converter upgrades incorrectly."""
        if self.dtype != FLOAT or self.opset >= 11:
            return x
        return self.add_node("Cast", self.add_node("Clip", self.add_node("Cast", x, to=10), min=-2.0, max=6.0), to=1)

    def add_read_output(self, x):
        return [self.add_masked_read(x, *self.add_mask(x))]

    def add_count_output(self, x):
        mask, rank = self.add_mask(x)
        selected = self.add_masked_read(x, mask, rank) if self.flip_coin(0.6) else self.add_node("NonZero", mask)
        return [self.add_node(self.choose(["Size", "Shape"]), selected)]

    def add_sum_output(self, x):
        op_type = self.choose(["ReduceSum", "ReduceMean", "ReduceSumSquare", "ReduceL1"])
        (read,), keep = self.add_read_output(x), int(self.flip_coin(0.5))
        if self.flip_coin(0.5):
            return [self.add_node(op_type, read, keepdims=keep)]
        return [self.add_node_with_axes(op_type, read, [0], 13 if op_type == "ReduceSum" else 18, keepdims=keep)]

    def add_extremum_output(self, x):
        """Reduce at most 3 elements. Among more, a NaN can make onnxruntime miss the extremum of the others."""
        read = self.add_masked_read(x, self.add_input(max_true_count=3), self.rank)
        return [self.add_node(self.choose(["ReduceMax", "ReduceMin"]), read, keepdims=int(self.flip_coin(0.5)))]

    def add_squeezed_outputs(self, x):
        """Select from a tensor whose rank depends on the input sizes."""
        squeezed = self.add_node("Squeeze", x)
        mask = self.add_node("Greater", self.add_node("Cast", squeezed, to=1), self.add_constant(0, FLOAT))
        selected = (
            self.add_node("NonZero", mask)
            if self.opset < 11
            else self.add_node("GatherND", squeezed, self.add_mask_indices(mask))
        )
        return [squeezed, self.add_node(*self.choose([("Size", selected), ("ReduceSum", selected)]))]

    def add_reciprocal_output(self, x):
        """Add a Reciprocal, which distinguishes -0.0 from 0.0."""
        return [self.add_node("Reciprocal", x) if self.dtype.kind == "f" else x]

    def add_unique_outputs(self, x):
        if self.opset < 11:
            return [x]
        signs = self.add_node(
            "Cast", self.add_node("Greater", self.add_node("Cast", x, to=1), self.add_constant(0, FLOAT)), to=7
        )
        return self.add_node("Unique", signs, outputs=4, sorted=int(self.flip_coin(0.5)))[:: self.choose([1, 3])]

    def generate(self):
        """Add random steps and an ending, and return the names of the outputs."""
        # The order of these lists determines the graph of each seed.
        steps = [
            self.add_float16_clip,
            self.add_elementwise,
            self.add_quantization,
            self.add_reshape,
            self.add_masked_softmax,
            self.add_where,
            self.add_elementwise_write,
            self.add_scalar_write,
        ]
        endings = [
            self.add_count_output,
            self.add_extremum_output,
            self.add_read_output,
            self.add_reciprocal_output,
            self.add_squeezed_outputs,
            self.add_sum_output,
            self.add_unique_outputs,
        ]
        values = [self.add_node("Neg", self.add_input(self.dtype))]
        for _ in range(self.random.integers(4)):
            values.append(self.choose(steps)(values[-1]))
        intermediate_outputs = [value for value in values if self.flip_coin(0.3)]
        return list(dict.fromkeys([*intermediate_outputs, *self.choose(endings)(values[-1])]))

    def make_model(self, outputs, intermediates=()):
        graph = helper.make_graph(self.nodes, "traced", self.inputs, outputs, value_info=intermediates)
        return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", self.opset)])

    def get_feeds(self, input_set):
        return {name: arrays[input_set] for name, arrays in self.feeds.items()}
