"""Injects one fault at a time into a converted model, and counts the verdicts of `verify`.

To run it on a directory of models in the layout of ONNX's backend tests:

python -m tests.converter.verification.fault_injection DIRECTORY [TARGET...]
"""

import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

import onnxmask
from onnxmask.analysis.value_info import get_value_info
from onnxmask.graph.nodes import get_operator
from onnxmask.verification.inspection import inspect_model
from tests.support import create_session, run_session, to_proto

BOOL = ir.DataType.BOOL
SELECT_OPS = {"Where", "onnxmask_Where"}
MASK_CONSUMERS = {*SELECT_OPS, "Compress", "NonZero", "If", "Cast"}
FILL_INPUTS = {
    "Where": (1, 2),
    "onnxmask_Where": (1, 2),
    "onnxmask_MaskedFill": (2,),
    "onnxmask_Fill": (1,),
    "Expand": (0,),
}
ROW_AXES = {"NonZero": 1, "onnxmask_NonZero": 1, "onnxmask_MaskedSelect": 0, "GatherND": 0}
ROW_AXES |= dict.fromkeys(("Compress", "Unique", "onnxmask_Unique"))  # these have an axis attribute


def insert_before(node, op_type, *inputs, **attributes):
    """Insert an `op_type` node with `inputs` and `attributes` before `node`, and return its output."""
    new_node = ir.node(op_type, list(inputs), attributes)
    new_node.name = new_node.outputs[0].name = f"injected_{len(node.graph)}"
    node.graph.insert_before(node, new_node)
    return new_node.outputs[0]


def insert_constant(node, array):
    return insert_before(node, "Constant", value=ir.tensor(np.asarray(array)))


def negate_mask(node, index):
    node.replace_input_with(index, insert_before(node, "Not", node.inputs[index]))


def set_mask_true(node, index):
    node.replace_input_with(index, insert_before(node, "Or", node.inputs[index], insert_constant(node, True)))


def set_mask_false(node, index):
    node.replace_input_with(index, insert_before(node, "And", node.inputs[index], insert_constant(node, False)))


def negate_additive_mask(node, index):
    """Exchange the masked and unmasked elements of the additive mask at input `index` of `node`."""
    is_unmasked = insert_before(node, "Greater", node.inputs[index], insert_constant(node, np.float32(-1)))
    mask_value, zero = insert_constant(node, np.float32(-1e9)), insert_constant(node, np.float32(0))
    node.replace_input_with(index, insert_before(node, "Where", is_unmasked, mask_value, zero))


def drop_additive_mask(node, index):
    node.replace_input_with(index, insert_before(node, "Max", node.inputs[index], insert_constant(node, np.float32(0))))


def swap_branches(node, _):
    _, true_value, false_value = node.inputs
    node.replace_input_with(1, false_value)
    node.replace_input_with(2, true_value)


def invert_elements(array):
    """Return 1 where `array` is 0, and 0 elsewhere."""
    return (array == 0).astype(array.dtype)


def change_fill_value(node, index):
    if index is not None:
        node.replace_input_with(index, insert_constant(node, invert_elements(get_value_info(node.inputs[index]).array)))
    elif "fill" in node.attributes:
        node.attributes["fill"] = ir.AttrFloat32("fill", 0.0)
    else:
        node.attributes["value"] = ir.AttrTensor(
            "value", ir.tensor(invert_elements(node.attributes["value"].value.numpy()))
        )


def drop_last_row(node, _):
    axis = ROW_AXES[get_operator(node)] or node.attributes.get_int("axis", 0)
    bounds = [insert_constant(node, [bound]) for bound in (0, -1, axis)]
    rows = node.outputs[0]
    slice_node = ir.node("Slice", [None, *bounds], name="injected_cut")
    slice_node.outputs[0].name, slice_node.outputs[0].type, rows.name = rows.name, rows.type, "injected_rows"
    slice_node.outputs[0].shape = rows.shape
    rows.replace_all_uses_with(slice_node.outputs[0], replace_graph_outputs=True)
    slice_node.replace_input_with(0, rows)
    node.graph.insert_after(node, slice_node)


def list_faults(node):
    """Yield each injection function that applies to `node`, with the index of the input that it changes."""
    name = get_operator(node)
    for index, value in enumerate(node.inputs):
        if value is None:
            continue
        if get_value_info(value).dtype == BOOL and (name.startswith("onnxmask_") or name in MASK_CONSUMERS):
            yield from ((inject, index) for inject in (negate_mask, set_mask_true, set_mask_false))
        if (
            index in FILL_INPUTS.get(name, ())
            and get_value_info(value).array is not None
            and get_value_info(value).array.dtype.kind != "O"
        ):
            yield change_fill_value, index
    if name in ("onnxmask_MaskedAttention", "onnxmask_MaskedSoftmax"):
        first = 3 if "Attention" in name else 1
        terms = [index for index in (first, first + 2) if index < len(node.inputs) and node.inputs[index] is not None]
        yield from ((inject, index) for inject in (negate_additive_mask, drop_additive_mask) for index in terms)
    if name in SELECT_OPS:
        yield swap_branches, None
    if "fill" in node.attributes or (name == "ConstantOfShape" and "value" in node.attributes):
        yield change_fill_value, None
    if name in ROW_AXES:
        yield drop_last_row, None


def generate_faulty_models(model, max_count=None):
    """Yield a label and a copy of `model` for each fault, or for a seeded sample of `max_count` faults."""
    model = inspect_model(ir.from_proto(to_proto(model))).model
    faults = [
        (node_index, *fault) for node_index, node in enumerate(model.graph.all_nodes()) for fault in list_faults(node)
    ]
    for fault_index in sorted(np.random.default_rng(0).permutation(len(faults))[:max_count]):
        node_index, inject, index = faults[fault_index]
        copy = model.clone()
        node = list(copy.graph.all_nodes())[node_index]
        inject(node, index)
        yield f"{inject.__name__} at {node.name or node.outputs[0].name} ({node.op_type})", to_proto(copy)


def create_zero_inputs(model, size):
    """Return zeros of the declared types and shapes of the inputs of `model`, with each dynamic dim at `size`."""
    graph = ir.from_proto(to_proto(model)).graph
    return {
        value.name: np.zeros([dim if isinstance(dim, int) else size for dim in value.shape or ()], value.dtype.numpy())
        for value in graph.inputs
        if not value.is_initializer()
    }


def generate_variations(feeds, count=12):
    """Yield `feeds` and `count` random inputs of the same shapes, independently of the generator under test."""
    yield feeds
    random = np.random.default_rng(1)

    def randomize(x, scale):
        if x.dtype.kind == "b":
            return np.asarray(random.random(x.shape) < random.choice([0.1, 0.5, 0.5, 0.9]))
        if x.dtype.kind in "fV":
            return np.asarray(random.normal(0, scale, x.shape)).astype(x.dtype)
        if x.dtype.kind == "O" or x.any():
            return random.permutation(x.ravel()).reshape(x.shape)
        return np.asarray(random.integers(0, 4, x.shape)).astype(x.dtype)

    for index in range(count):
        yield {name: randomize(x, (1, 10)[index % 2]) for name, x in feeds.items()}


def try_run(session, feeds):
    try:
        return [np.asarray(output) for output in run_session(session, feeds)]
    except Exception:
        return None


def is_close(expected, actual):
    if expected.dtype.kind in "fV" and expected.shape == actual.shape:
        return np.allclose(actual.astype(float), expected.astype(float), rtol=1e-3, atol=1e-3, equal_nan=True)
    return np.array_equal(expected, actual)


def changes_any_output(correct_session, faulty_session, samples):
    for feeds in samples:
        expected = try_run(correct_session, feeds)
        if expected is not None and (
            (actual := try_run(faulty_session, feeds)) is None or not all(map(is_close, expected, actual))
        ):
            return True
    return False


class FaultCounter:
    """Counts the faults that change an output by their verdict, and the others as harmless."""

    def __init__(self):
        self.counts, self.undetected = Counter(), []

    def inject_faults(self, name, source, target, samples, max_count=None):
        """Convert `source` for `target`, and verify up to `max_count` faulty copies of the result.

        A fault is harmless if neither `verify` nor `samples` shows a difference. `name` labels the model.
        """
        converted = onnxmask.convert(source, target, verify=False).model
        correct_session = create_session(converted, kernels=True)
        for label, model in generate_faulty_models(converted, max_count):
            try:
                faulty_session = create_session(model, kernels=True)
            except Exception:
                continue  # a fault that prevents loading is trivial to detect
            try:
                verdict = "verified" if onnxmask.verify(source, model).verified else "unverified"
            except onnxmask.MismatchError:
                verdict = "mismatch"
            if verdict != "mismatch" and not changes_any_output(correct_session, faulty_session, samples):
                verdict = "harmless"
            self.counts[verdict] += 1
            if verdict not in ("mismatch", "harmless"):
                self.undetected.append(f"{name}, {target}: {label}: {verdict}")

    def inject_in_directory(self, directory, target):
        """Inject every fault into each model in `directory`, converted for `target`."""
        for path in sorted(Path(directory).glob("*/model.onnx")):
            names, samples = list(create_zero_inputs(path, 1)), []
            for data in sorted(path.parent.glob("test_data_set_*")):
                tensors = (onnx.load_tensor(data / f"input_{index}.pb") for index in range(len(names)))
                samples += generate_variations(dict(zip(names, map(onnx.numpy_helper.to_array, tensors), strict=True)))
            self.inject_faults(path.parent.name, path, target, samples)

    def assert_detected(self, min_count):
        """Assert that no harmful fault was verified, and that 99% and at least `min_count` were mismatches."""
        detected_count = self.counts["mismatch"]
        print(dict(self.counts), *self.undetected, sep="\n")
        assert self.counts["verified"] == 0, self.undetected
        assert detected_count >= max(min_count, 0.99 * (detected_count + len(self.undetected))), (
            self.counts,
            self.undetected,
        )


if __name__ == "__main__":
    counter = FaultCounter()
    for target in sys.argv[2:] or ("standard", "fast"):
        counter.inject_in_directory(sys.argv[1], target)
    print(*counter.undetected, dict(counter.counts), sep="\n")
