"""Random graphs of mask and fill idioms and their near misses, each built together with its NumPy result."""

from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper

from onnxmask.runtime.providers.cpu import get_max_opset
from tests.support import ALL_DTYPES, compute_unique, sample_array, to_onnx_dtype

RUN_COUNT = 4  # input sets: mixed, all true, all false, and with an empty axis
ARITHMETIC_DTYPES = [np.dtype(name) for name in ("f4", "f8", "i4", "i8")]


@dataclass
class Value:
    """A value of the graph, with its expected array for each input set."""

    name: str
    runs: list

    @property
    def dtype(self):
        return self.runs[0].dtype


def compute_value(name, function, *inputs):
    """Return the value `name`, whose arrays are `function` applied to those of `inputs`."""
    with np.errstate(all="ignore"):
        results = [function(*arrays) for arrays in zip(*(value.runs for value in inputs), strict=True)]
    return Value(
        name, [np.array(result, object) if isinstance(result, str) else np.asarray(result) for result in results]
    )


class RandomGraph:
    def __init__(self, seed):
        self.random = random = np.random.default_rng(seed)
        self.nodes, self.inputs, self.feeds = [], [], {}
        self.dtype = self.choose(ALL_DTYPES if random.random() < 0.6 else ARITHMETIC_DTYPES)
        self.opset, self.rank = min(self.choose([13, 15, 18, 20, 21, 24]), get_max_opset()), self.choose([1, 2, 2, 3])
        self.naming = self.choose(["static", "shared", "distinct"])
        self.shapes = [tuple(map(int, random.choice([1, 2, 3, 5, 13], self.rank))) for _ in range(RUN_COUNT)]
        if self.naming == "static":
            self.shapes = [(self.choose([0, 2, 3, 400]), *self.shapes[0][1:])] * RUN_COUNT
        else:
            self.shapes[-1] = tuple(np.roll((0, *self.shapes[-1][1:]), random.integers(self.rank)).tolist())

    def choose(self, choices):
        return choices[self.random.integers(len(choices))]

    def add_input(self, dtype, axes=slice(None), shorter=False):
        name, axes = f"in{len(self.inputs)}", list(range(self.rank)[axes])
        runs = [
            sample_array(self.random, dtype, [max(shape[axis] - shorter, 0) for axis in axes], 3)
            for shape in self.shapes
        ]
        if dtype is bool:
            runs[1][...], runs[2][...] = True, False
        dims = [f"d{axis}" if self.naming == "shared" and not shorter else f"{name}_{axis}" for axis in axes]
        self.inputs.append(
            helper.make_tensor_value_info(
                name, to_onnx_dtype(dtype), runs[0].shape if self.naming == "static" else dims
            )
        )
        self.feeds[name] = runs
        return Value(name, runs)

    def add_node(self, op_type, inputs, function=None, domain="", outputs=1, **attributes):
        """Add a node. With no `function`, its outputs have no NumPy result."""
        names = [f"v{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(
            helper.make_node(op_type, [value.name for value in inputs], names, domain=domain, **attributes)
        )
        values = [compute_value(name, function, *inputs) if function else Value(name, []) for name in names]
        return values[0] if outputs == 1 else values

    def add_constant(self, data, dtype=np.int64):
        array = np.array(data, dtype)
        return Value(self.add_node("Constant", [], value=numpy_helper.from_array(array)).name, [array] * RUN_COUNT)

    def add_scalar(self):
        if self.random.random() < 0.6:
            return self.add_constant(sample_array(self.random, self.dtype, ()), self.dtype)
        return self.add_input(self.dtype, slice(0))

    def add_mask(self, rank=None):
        """Add a mask input. It is sometimes smaller than the tensor, which indexing by NonZero allows."""
        return self.add_input(bool, slice(rank), shorter=self.dtype != object and self.random.random() < 0.2)

    def add_mask_indices(self, mask):
        table = self.add_node("Transpose", [self.add_node("NonZero", [mask])], perm=[1, 0])
        if self.random.random() < 0.7:
            return table
        one = self.add_constant([1])
        rank = mask.runs[0].ndim
        columns = [
            self.add_node("Slice", [table, self.add_constant([axis]), self.add_constant([axis + 1]), one])
            for axis in range(rank)
        ]
        return self.add_node(
            "Concat",
            [self.add_node("Unsqueeze", [self.add_node("Squeeze", [column, one]), one]) for column in columns],
            axis=-1,
        )

    def add_masked_read(self, x, mask, indices=None):
        return compute_value(
            self.add_node("GatherND", [x, indices or self.add_mask_indices(mask)]).name,
            lambda x, m: x[np.nonzero(m)],
            x,
            mask,
        )

    def add_masked_write(self, x, mask, indices, updates, combine=lambda old, new: new, **attributes):
        def scatter_updates(x, mask, updates):
            result = x.copy()
            result[np.nonzero(mask)] = combine(x[np.nonzero(mask)], updates)
            return result

        return compute_value(
            self.add_node("ScatterND", [x, indices, updates], **attributes).name, scatter_updates, x, mask, updates
        )

    def add_fill(self, like):
        """Add a fill in the shape of `like`, in one of the forms that exporters write."""
        value = self.add_scalar()
        dims = self.add_node("Shape", [like])
        form = self.choose(["Expand", "ours", "tf", "Add", "Mul"])
        if form in ("Add", "Mul") and self.dtype in ARITHMETIC_DTYPES:
            unit = numpy_helper.from_array(np.array([form == "Mul"], self.dtype))
            node = self.add_node(form, [self.add_node("ConstantOfShape", [dims], value=unit), value])
        elif form == "ours":
            node = self.add_node("onnxmask_Fill", [dims, value], domain="ai.onnx.contrib")
        else:
            node = self.add_node("Fill", [dims, value]) if form == "tf" else self.add_node("Expand", [value, dims])
        return compute_value(node.name, lambda like, value: np.full(like.shape, value), like, value)

    # A step takes a tensor of the graph's shape and type, and returns another.

    def add_where(self, x):
        other = self.choose(
            [self.add_scalar, lambda: self.add_fill(x), lambda: self.add_input(self.dtype, slice(-1, None))]
        )()
        mask = self.add_input(bool, slice(self.random.integers(self.rank + 1), None))
        if self.random.random() < 0.3:
            mask = self.add_node("Not", [mask], np.logical_not)
        return self.add_node("Where", [mask, *self.choose([(x, other), (other, x)])], np.where)

    def add_broadcasting_fill(self, x):
        return self.add_node("Where", [self.add_input(bool, slice(0)), self.add_fill(x), self.add_scalar()], np.where)

    def add_masked_fill(self, x):
        form = self.choose([("masked_fill", "org.pytorch.aten"), ("onnxmask_MaskedFill", "ai.onnx.contrib")])
        return self.add_node(
            form[0], [x, self.add_input(bool), self.add_scalar()], lambda x, m, v: np.where(m, v, x), domain=form[1]
        )

    def add_scalar_write(self, x):
        mask = self.add_mask(self.random.integers(1, self.rank + 1))
        if self.random.random() < 0.4:
            small = self.add_input(bool, slice(self.random.integers(self.rank), None))
            mask = compute_value(
                self.add_node("Expand", [small, self.add_node("Shape", [x])]).name,
                lambda m, x: np.broadcast_to(m, x.shape),
                small,
                x,
            )
        indices = self.add_mask_indices(mask)
        return self.add_masked_write(x, mask, indices, self.add_fill(self.add_masked_read(x, mask, indices)))

    def add_elementwise_write(self, x):
        mask = self.add_mask(self.random.integers(1, self.rank + 1))
        indices = self.add_mask_indices(mask)
        updates = self.add_masked_read(self.choose([x, self.add_input(self.dtype)]), mask, self.choose([indices, None]))
        if self.dtype in ARITHMETIC_DTYPES:
            name, function = self.choose([("Add", np.add), ("Mul", np.multiply), ("Sub", np.subtract)])
            updates = self.add_node(
                name, [updates, self.choose([self.add_scalar, lambda: self.add_masked_read(x, mask)])()], function
            )
        return self.add_masked_write(x, mask, indices, updates)

    def add_reversed_write(self, x):
        mask, minus_one = self.add_mask(self.random.integers(1, self.rank + 1)), self.add_constant([-1])
        slice_arguments = [minus_one, self.add_constant([-(2**63)]), self.add_constant([0]), minus_one]
        return self.add_masked_write(
            x,
            mask,
            self.add_mask_indices(mask),
            self.add_node("Slice", [self.add_masked_read(x, mask), *slice_arguments], lambda x, *_: x[::-1]),
        )

    def add_accumulating_write(self, x):
        if self.dtype not in ARITHMETIC_DTYPES or self.opset < 16:
            return x
        mask = self.add_mask()
        return self.add_masked_write(
            x, mask, self.add_mask_indices(mask), self.add_masked_read(x, mask), np.add, reduction="add"
        )

    def add_trilu(self, x):
        if self.rank < 2 or self.opset < 14:
            return x
        zero = np.array("" if self.dtype == object else 0, self.dtype)
        return self.add_node("Trilu", [x], lambda x: np.where(np.triu(np.ones(x.shape[-2:], bool)), x, zero))

    def add_if(self, x):
        if self.opset < 16:  # If supports bfloat16 from opset 16
            return x
        flag = self.add_input(bool, slice(0))
        outer = self.nodes
        self.nodes = [None] * (len(self.nodes) + 1000 * len(self.inputs))
        start = len(self.nodes)
        inner = self.choose([self.add_where, self.add_scalar_write, self.add_elementwise_write])(x)
        middle, same = len(self.nodes), self.add_node("Identity", [x])
        branches = [
            helper.make_graph(
                nodes, "branch", [], [helper.make_tensor_value_info(result.name, to_onnx_dtype(self.dtype), None)]
            )
            for nodes, result in ((self.nodes[start:middle], inner), (self.nodes[middle:], same))
        ]
        self.nodes = outer
        chosen = self.add_node("If", [flag], then_branch=branches[0], else_branch=branches[1])
        return compute_value(chosen.name, lambda flag, inner, x: inner if flag else x, flag, inner, x)

    # An ending returns the outputs.

    def add_read_output(self, x):
        return [self.add_masked_read(x, self.add_mask(self.random.integers(1, self.rank + 1)))]

    def add_nonzero_output(self, x):
        return [self.add_node("NonZero", [x], lambda x: np.array(np.nonzero(x != ("" if x.dtype == object else 0))))]

    def add_count_output(self, x):
        (read,) = self.add_read_output(x)
        return [
            self.add_node(*self.choose([("Size", [read], np.size), ("Shape", [read], lambda x: np.array(x.shape))]))
        ]

    def add_sum_output(self, x):
        if self.dtype not in ARITHMETIC_DTYPES:
            return [x]
        zero = self.add_constant(0, self.dtype)
        signs = self.add_node(
            "Cast",
            [self.add_node("Greater", [x, zero], np.greater)],
            lambda x: x.astype(self.dtype),
            to=to_onnx_dtype(self.dtype),
        )
        (read,), keep = self.add_read_output(signs), int(self.random.integers(2))
        return [
            self.add_node(
                "ReduceSum",
                [read, self.add_constant([0])],
                lambda x, _: x.sum(0, x.dtype, keepdims=keep),
                keepdims=keep,
            )
        ]

    def add_unique_outputs(self, x):
        ordered, axis = int(self.random.integers(2)), self.choose([None, *range(-self.rank, self.rank)])
        names = [output.name for output in self.add_node("Unique", [x], outputs=4, sorted=ordered, axis=axis)]
        values = [
            compute_value(name, lambda x, i=index: compute_unique(x, ordered, axis)[i], x)
            for index, name in enumerate(names)
        ]
        return [value for value in values if self.random.random() < 0.7] or values[2:3]


def generate_random_case(seed):
    """Return the model for `seed`, and a list of (inputs, expected outputs)."""
    graph = RandomGraph(seed)
    # The order of these lists determines the graph of each seed.
    steps = [
        graph.add_accumulating_write,
        graph.add_if,
        graph.add_broadcasting_fill,
        graph.add_masked_fill,
        graph.add_trilu,
        graph.add_where,
        graph.add_elementwise_write,
        graph.add_reversed_write,
        graph.add_scalar_write,
    ]
    endings = [
        graph.add_count_output,
        graph.add_nonzero_output,
        graph.add_read_output,
        graph.add_sum_output,
        graph.add_unique_outputs,
    ]
    x = graph.add_input(graph.dtype)
    for _ in range(graph.random.integers(4)):
        x = graph.choose(steps)(x)
    outputs = [graph.add_node("Identity", [value], lambda x: x) for value in [x, *graph.choose(endings)(x)]]
    declared = [
        helper.make_tensor_value_info(value.name, to_onnx_dtype(value.dtype), [None] * value.runs[0].ndim)
        for value in outputs
    ]
    imports = [
        helper.make_opsetid(*opset) for opset in [("", graph.opset), ("ai.onnx.contrib", 1), ("org.pytorch.aten", 1)]
    ]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "random", graph.inputs, declared), ir_version=10, opset_imports=imports
    )
    runs = [
        ({name: data[run] for name, data in graph.feeds.items()}, [value.runs[run] for value in outputs])
        for run in range(RUN_COUNT)
    ]
    return model, runs
