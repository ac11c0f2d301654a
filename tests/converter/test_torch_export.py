import numpy as np
import onnxruntime as ort
import pytest
import torch

from onnxmask.torch_export import translation_table
from tests.support import assert_equal

pytestmark = pytest.mark.filterwarnings("ignore")


def make_index_put(index, values, accumulate=False):
    def write(x, mask):
        x = x.clone()
        if accumulate:
            return x.index_put_((mask,), values(x), accumulate=True)
        x[index(mask)] = values(x)
        return x

    return write


FUNCTIONS = {
    "masked_select": lambda x, mask: x.masked_select(mask[0]),
    "masked_fill of floats": lambda x, mask: x.masked_fill(mask[0], float("-inf")),
    "masked_fill of int16 by a tensor": lambda x, mask: x.to(torch.int16).masked_fill(mask, mask.sum()),
    "masked_select of int16": lambda x, mask: x.to(torch.int16).masked_select(mask),
    "nonzero_static": lambda x, mask: torch.nonzero_static(mask, size=5),
    "nonzero_static of floats": lambda x, mask: torch.nonzero_static(x, size=40, fill_value=9),
    "unique_consecutive": lambda x, mask: torch.unique_consecutive(x, return_inverse=True, return_counts=True),
    "unique_consecutive of rows": lambda x, mask: torch.unique_consecutive(
        x > 0, return_inverse=True, return_counts=True, dim=0
    ),
    "columns = scalar": make_index_put(lambda mask: (slice(None), mask[0]), lambda x: -1.5),
    "columns = a column": make_index_put(lambda mask: (slice(None), mask[0]), lambda x: x[:, :1] * 2),
    "rows = a row": make_index_put(lambda mask: mask[:, 0], lambda x: x[0] + 1),
    "bools = scalar": lambda x, mask: make_index_put(lambda mask: mask, lambda x: True)(x > 1, mask),
    "accumulate": make_index_put(None, lambda x: x.sum(), accumulate=True),
    "integer indices": make_index_put(lambda mask: torch.tensor([1, 0]), lambda x: x[:2] * 2),
}


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, mask):
        return self.function(x, mask)


def make_inputs(rows, columns, density):
    random = np.random.default_rng(rows)
    return torch.tensor(random.integers(0, 3, (rows, columns)).astype(np.float32)), torch.tensor(
        random.random((rows, columns)) < density
    )


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_the_export_runs_on_stock_onnxruntime_as_eager_pytorch_does(function):
    shapes = [{0: "rows", 1: "columns"}] * 2
    table = translation_table()
    program = torch.onnx.export(
        Module(function).eval(),
        make_inputs(4, 5, 0.5),
        dynamic_shapes=shapes,
        custom_translation_table=table,
        verbose=False,
    )
    session = ort.InferenceSession(program.model_proto.SerializeToString())
    for x, mask in (make_inputs(4, 5, 0.5), make_inputs(9, 2, 0), make_inputs(2, 7, 1)):
        expected = function(x, mask)
        assert_equal(
            session.run(None, {"x": x.numpy(), "mask": mask.numpy()}),
            expected if isinstance(expected, tuple) else [expected],
        )


def export_module(module, arguments, **options):
    table = translation_table()
    program = torch.onnx.export(module.eval(), arguments, custom_translation_table=table, verbose=False, **options)
    session = ort.InferenceSession(program.model_proto.SerializeToString())
    names = [value.name for value in session.get_inputs()]
    return program.model_proto, lambda *arrays: session.run(
        None, dict(zip(names, map(np.asarray, arrays), strict=True))
    )


class IndexPut(torch.nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index = index

    def forward(self, x, a, b, value):
        y = x.clone()
        y[self.index(a, b)] = value
        return y


@pytest.mark.parametrize(
    ("index", "value"),
    [
        (lambda a, b: (a, b), 7.0),
        (lambda a, b: (a, b), [7.0, 8.0, 9.0]),
        (lambda a, b: (a, slice(None), b), 7.0),
        (lambda a, b: (a[:, None] & b, torch.tensor([-1])), 7.0),
    ],
    ids=["a scalar", "a row", "apart", "beside integers"],
)
def test_masks_of_several_axes_broadcast_together(index, value):
    module, x, value = IndexPut(index), torch.arange(27.0).reshape(3, 3, 3), torch.tensor(value)
    none, one, two = torch.tensor([[0, 0, 0], [0, 1, 0], [1, 0, 1]]).bool()
    _, run = export_module(module, (x, two.clone(), two.clone(), value))
    for a, b in [(two, two), (one, two), (two, one), (one, none), (none, one)]:
        assert_equal(run(x, a, b, value), [module(x, a, b, value)])


class Attention(torch.nn.Module):
    def forward(self, x, mask):
        return torch.nn.functional.scaled_dot_product_attention(x, x * 2, x + 1, mask)


@pytest.mark.parametrize(("opset", "rows", "additive"), [(18, 5, False), (18, 1, True), (23, 1, False), (23, 5, True)])
def test_a_fully_masked_row_of_attention_gives_zeros(opset, rows, additive):
    x = torch.randn(2, 2, 5, 4, generator=torch.Generator().manual_seed(0))
    mask = torch.ones(2, 1, 5, 5).tril(-1).bool()[:, :, -rows:].clone()
    mask[1, :, -1] = False
    mask = torch.zeros(mask.shape).masked_fill(~mask, -torch.inf) if additive else mask
    model, run = export_module(Attention(), (x, mask), opset_version=opset)
    (actual,) = run(x, mask)
    np.testing.assert_allclose(actual, Attention()(x, mask), atol=1e-5)
    assert not actual[1, :, -1].any()
    assert ("Attention" in [node.op_type for node in model.graph.node]) == (opset == 23)
