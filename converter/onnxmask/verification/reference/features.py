"""Dependency analysis that separates token features, such as attention scores, from masks and biases."""

import onnx_ir as ir

from onnxmask.analysis.value_info import get_value_info
from onnxmask.graph.dtypes import FLOAT_TYPES, T
from onnxmask.graph.nodes import get_optional_input, get_present_inputs, get_subgraphs, iter_nodes
from onnxmask.verification.inputs.dependencies import is_mask_input
from onnxmask.verification.inputs.user_inputs import get_required_inputs

type Embeddings = frozenset[ir.Value]

# The indices of the inputs that supply the rows and the columns of a product, or the queries and the keys.
_PRODUCT_OPERANDS = {
    **dict.fromkeys(("MatMul", "Gemm", "Einsum", "Conv", "MatMulInteger", "FusedMatMul", "MatMulNBits"), (0, 1)),
    **dict.fromkeys(("MatMulIntegerToFloat", "DynamicQuantizeMatMul", "Attention", "MultiHeadAttention"), (0, 1)),
    **dict.fromkeys(("QLinearMatMul", "QGemm"), (0, 3)),
}


class FeatureAnalysis:
    """Tracks the embeddings of each value: the first float tensors that are computed from inputs other than masks.

    Two values hold the same token sequence if they share an embedding. A product takes the embeddings of its rows, so
    cross-attention does not merge the encoder's sequence with the decoder's.
    """

    def __init__(self, model: ir.Model) -> None:
        """Analyze `model`, which must be inlined and have value info."""
        self.input_dependent = set(get_required_inputs(model))  # on the elements of an input, not only on its shape
        self._non_masks = {value for value in self.input_dependent if not is_mask_input(value)}
        self.features: set[ir.Value] = set()  # values that depend on a matrix product of embeddings
        self._rows = {value: frozenset([value]) for value in model.graph.inputs if self._is_embedding(value)}
        self._columns: dict[ir.Value, Embeddings] = {}
        for node in iter_nodes(model.graph):
            if node.op_type not in ("Shape", "Size"):
                self._propagate(node)

    def get_embeddings(self, value: ir.Value | None) -> Embeddings:
        """Return the embeddings that `value` is computed from."""
        return frozenset() if value is None else self._rows.get(value, frozenset())

    def get_key_embeddings(self, value: ir.Value) -> Embeddings:
        """Return the embeddings of the columns of the last product before `value`."""
        return self._columns.get(value) or self.get_embeddings(value)

    def _is_embedding(self, value: ir.Value) -> bool:
        return get_value_info(value).dtype in FLOAT_TYPES | {None} and value in self._non_masks

    def _propagate(self, node: ir.Node) -> None:
        inputs = get_present_inputs(node)[: 1 if node.op_type == "CastLike" else None]
        if not self.input_dependent.isdisjoint(inputs) or get_subgraphs(node):
            self.input_dependent.update(node.outputs)
        if not self._non_masks.isdisjoint(inputs) or get_subgraphs(node):
            self._non_masks.update(value for value in node.outputs if get_value_info(value).dtype != T.BOOL)
        rows = frozenset[ir.Value]().union(*map(self.get_embeddings, inputs))
        columns = frozenset[ir.Value]().union(*(self._columns.get(value, ()) for value in inputs))
        is_product = node.op_type in _PRODUCT_OPERANDS and len(inputs) > 1
        if is_product:
            left, right = (
                self.get_embeddings(get_optional_input(node, index)) for index in _PRODUCT_OPERANDS[node.op_type]
            )
            rows, columns = left or rows, right
        for value in node.outputs:
            if get_value_info(value).dtype == T.BOOL or not (rows or self._is_embedding(value)):
                continue
            self._rows[value], self._columns[value] = rows or frozenset([value]), columns
            if is_product or not self.features.isdisjoint(inputs):
                self.features.add(value)
