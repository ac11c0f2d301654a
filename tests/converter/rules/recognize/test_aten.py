"""Compare each ATen node with PyTorch, both after conversion and in the reference implementation."""

import numpy as np
import pytest
import torch
from onnx import helper, numpy_helper

import onnxmask
from tests.support import assert_converts, make_model

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(3, 4, 2)).astype(np.float32)
MASK, IDS = X > 0, np.array([[2, 2, 1], [2, 2, 1], [0, 1, 1], [2, 2, 1]])
ROWS, COLUMNS, ALL_FALSE = np.array([True, False, True]), np.array([False, True, True, True]), np.zeros((3, 4, 2), bool)

# Arrays become inputs, and Python values become constants. A tuple is a list of tensors.
CALLS = [
    ("masked_fill", X, MASK[0], -np.inf),
    ("masked_fill_", IDS.astype(np.int16), IDS > 1, 2.7),
    ("masked_fill", MASK, MASK[:, :1], np.array(0.0)),
    ("fill_", X.astype(np.float16), 0.1),
    ("zero_", IDS),
    ("full", [2, 0], 3.0),
    ("full", [2], True),
    ("full", [2], 7, {"dtype": (torch.uint8, 0)}),
    ("zeros", [2, 1]),
    ("full_like", IDS, 2.5),
    ("full_like", IDS, 0.1, {"dtype": (torch.float64, 7)}),
    ("ones_like", MASK),
    ("zeros_like", X, {"dtype": (torch.int32, 3)}),
    ("new_full", IDS, [1, 2], 5),
    ("new_ones", X, [3]),
    ("fill_diagonal_", np.zeros((7, 3), np.float32), 1.0, True),
    ("fill_diagonal_", np.zeros((7, 3), np.float32), 1.0, False),
    ("fill_diagonal_", np.zeros((2, 5), np.uint8), 1, True),
    ("fill_diagonal_", np.zeros((3, 3, 3), bool), True, False),
    ("index_fill", X, -2, np.array([3, -4, 3]), -1.0),
    ("index_fill", X, 0, np.array(1), 5),
    ("index_fill", np.array(3.0), 0, np.array([0]), 5),
    ("where", MASK, X, 0.5),
    ("where", MASK, 1.0, 0),
    ("where", IDS > 1, IDS, 0.5),
    ("where", IDS > 1, IDS.astype(np.uint8), IDS.astype(np.int8)),
    ("where", IDS > 1, IDS.astype(np.float16), np.array(0.1)),
    ("where", MASK),
    ("nonzero_numpy", X * MASK),
    ("nonzero", np.array(2.0)),
    ("argwhere", (X * MASK).astype(np.float64) * 1e-300),
    ("nonzero_static", MASK, {"size": (30, 30), "fill_value": (-7, -7)}),
    ("nonzero_static", MASK, {"size": (2, 2)}),
    ("nonzero_static", MASK[:0], {"size": (2, 2)}),
    ("count_nonzero", X * MASK),
    ("count_nonzero", MASK, [0, -1]),
    ("masked_select", X[0], MASK[:, :, :1]),
    ("masked_select", X, ALL_FALSE),
    ("masked_scatter", X, MASK[0], np.arange(30, dtype=np.float32).reshape(5, 6)),
    ("masked_scatter", X, ALL_FALSE, X[:0]),
    ("index", X, (MASK[..., 0],)),
    ("index", X, (None, COLUMNS)),
    ("index", X, (None, MASK[0])),
    ("index_put", X, (MASK,), np.array(2, np.float32), False),
    ("index_put", X, (MASK,), X[MASK] * 2, True),
    ("index_put", X, (ROWS,), X[0], False),
    ("index_put_", X, (ROWS,), X[:2], False),
    ("index_put", X, (None, COLUMNS), X[:1, :3], False),
    ("index_put", X, (None, COLUMNS), X[:, :1], True),
    ("index_put", X, (ALL_FALSE,), X[ALL_FALSE], False),
    ("_unique2", IDS.astype(np.int32), False, True, True),
    ("unique_dim", IDS, -1, True, True, True),
    ("unique_consecutive", IDS, True, True, None),
    ("unique_consecutive", IDS.astype(np.int16), True, True, 0),
    ("unique_consecutive", np.array([np.nan, np.nan, 1, 1]), True, True, None),
    ("unique_consecutive", np.array([2**31 - 1, 2**31 - 1, 0]), True, True, 0),
    ("unique_consecutive", IDS[:0], True, True, None),
    ("clone", X),
    ("size", X, -2),
    ("eq", X.astype(np.float16), float(X.astype(np.float16).flat[0])),
    ("ne", np.array([np.nan, 1]), np.array([np.nan, 1])),
    ("lt", IDS, 1.5),
    ("ge", MASK, MASK[0]),
    ("le", IDS.astype(np.uint8), IDS.astype(np.int16).T[0, :3]),
    ("gt", X, 0),
    ("bitwise_not", MASK),
    ("bitwise_not", IDS.astype(np.int8)),
    ("logical_and", X * MASK, IDS[:, :2]),
    ("__or__", MASK, MASK[0]),
]


def run_eager(name, arguments, keywords):
    def to_torch(argument):
        return (
            torch.tensor(argument)
            if isinstance(argument, np.ndarray)
            else list(map(to_torch, argument))
            if isinstance(argument, tuple)
            else argument
        )

    result = getattr(torch.ops.aten, name)(
        *map(to_torch, arguments), **{key: pair[0] for key, pair in keywords.items()}
    )
    return [np.asarray(output) for output in (result if isinstance(result, tuple | list) else [result])]


def build_aten_model(name, arguments, expected, form, opset):
    nodes, feeds = [], {}

    def add_operand(argument):
        if argument is None:
            return ""
        items = list(map(add_operand, argument)) if isinstance(argument, tuple) else []
        label = f"v{len(nodes) + len(feeds)}"
        if isinstance(argument, np.ndarray):
            feeds[label] = argument
        elif items:
            nodes.append(helper.make_node("ListConstruct", items, [label], domain="org.pytorch.prim"))
        else:
            nodes.append(helper.make_node("Constant", [], [label], value=numpy_helper.from_array(np.array(argument))))
        return label

    inputs, outputs = list(map(add_operand, arguments)), {f"out{index}": array for index, array in enumerate(expected)}
    op_type, domain = form
    attributes = {"operator": name, "overload_name": ""} if op_type else {}
    nodes.append(
        helper.make_node(op_type or name, inputs, [f"inner{key}" for key in outputs], domain=domain, **attributes)
    )
    nodes += [helper.make_node("Identity", [f"inner{key}"], [key]) for key in outputs]  # so that no type is declared
    return make_model(nodes, feeds, outputs, opset), feeds


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0])
@pytest.mark.parametrize(
    ("form", "opset"), [(("ATen", "org.pytorch.aten"), 20), (("ATen", ""), 9), ((None, "org.pytorch.aten"), 13)]
)
def test_aten_nodes_match_pytorch(call, form, opset):
    name, *arguments = call
    keywords = arguments.pop() if isinstance(arguments[-1], dict) else {}
    expected = run_eager(name, arguments, keywords)
    model, feeds = build_aten_model(name, [*arguments, *(pair[1] for pair in keywords.values())], expected, form, opset)
    assert_converts(model, feeds, expected)
    assert onnxmask.convert(model, inputs=feeds).report.verification.runs  # a mismatch would raise
