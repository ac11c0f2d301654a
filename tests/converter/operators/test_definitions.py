from onnxmask.operators import OP_DEFINITIONS
from onnxmask.verification.reference.definitions import DEFINITIONS
from onnxmask_ops import OPERATORS


def test_every_operator_has_a_definition_and_a_reference_implementation():
    assert OP_DEFINITIONS.keys() == OPERATORS.keys()
    assert OPERATORS.keys() <= DEFINITIONS.keys()
