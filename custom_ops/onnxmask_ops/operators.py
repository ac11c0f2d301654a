"""The operator table: the signature of each operator. `kernels/registry.py` maps each to its kernel."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

DOMAIN = "ai.onnx.contrib"
VERSION = 1
# onnxruntime-extensions shares the domain, and has a "MaskedFill" of its own.
PREFIX = "onnxmask_"
# The stored format has one function body for each name. Nodes that need another body use the names
# onnxmask_Where_2, onnxmask_Where_3 and so on, up to this.
MAX_VARIANT_COUNT = 12


class ElementType(NamedTuple):
    """An element type, with the properties that kernels need to operate on its bit patterns."""

    code: int  # in TensorProto.DataType
    width: int  # in bytes
    signed: bool = False
    infinity: int = 0  # its bit pattern; 0 for integers


BOOL = ElementType(9, 1)
INT32 = ElementType(6, 4, True)
INT64 = ElementType(7, 8, True)
FLOAT32 = ElementType(1, 4, True, 0x7F800000)
ELEMENT_TYPES = (
    BOOL,
    ElementType(2, 1),
    ElementType(4, 2),
    ElementType(12, 4),
    ElementType(13, 8),
    ElementType(3, 1, True),
    ElementType(5, 2, True),
    INT32,
    INT64,
    ElementType(10, 2, True, 0x7C00),
    ElementType(16, 2, True, 0x7F80),
    FLOAT32,
    ElementType(11, 8, True, 0x7FF0000000000000),
)


class Port(NamedTuple):
    """An input or output. If `types` is empty, it has the operator's element type."""

    name: str
    types: tuple[ElementType, ...] = ()
    optional: bool = False


class Attribute(NamedTuple):
    """An attribute's name, type and default value."""

    name: str
    kind: Literal["int", "ints", "float"]
    default: int | float | None = None


@dataclass(frozen=True)
class Operator:
    """The signature of an operator. `elements` lists the element types that its kernel supports."""

    name: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    attributes: tuple[Attribute, ...] = ()
    element_types: tuple[ElementType, ...] = ELEMENT_TYPES

    @property
    def op_type(self) -> str:
        """Return the operator's name in a model, with the prefix."""
        return PREFIX + self.name

    def get_variant_op_type(self, number: int) -> str:
        """Return the op type of variant `number`, counted from 1."""
        return self.op_type if number == 1 else f"{self.op_type}_{number}"

    def get_attribute_index(self, name: str) -> int:
        """Return the index by which a kernel reads the attribute called `name`."""
        return [attribute.name for attribute in self.attributes].index(name)


_X, _Y, _MASK = Port("x"), Port("y"), Port("mask", (BOOL,))
_SCORE_INPUTS = (Port("bias", optional=True), Port("mask", (BOOL,), optional=True), Port("offset", optional=True))
_SCORE_ATTRIBUTES = (
    Attribute("scale", "float", 1.0),
    Attribute("fill", "float", float("-inf")),
    Attribute("mask_keeps", "int", 0),
    Attribute("nan_to_zero", "int", 0),
)
_ATTENTION_INPUTS = (Port("query"), Port("key"), Port("value"))
_PERM_ATTRIBUTES = tuple(Attribute(f"{port.name}_perm", "ints") for port in _ATTENTION_INPUTS)

MASKED_FILL = Operator("MaskedFill", (_X, _MASK, Port("value")), (_Y,))
WHERE = Operator("Where", (Port("condition", (BOOL,)), _X, _Y), (Port("out"),))
FILL = Operator("Fill", (Port("dims", (INT32, INT64)), Port("value")), (_Y,), (Attribute("upper_bounds", "ints"),))
EXPAND = Operator("Expand", (_X, Port("shape", (INT64,))), (_Y,))
NONZERO = Operator("NonZero", (_X,), (Port("indices", (INT64,)),))
MASKED_SELECT = Operator("MaskedSelect", (_X, _MASK), (_Y,))
UNIQUE = Operator(
    "Unique",
    (_X,),
    (Port("values", optional=True), *(Port(name, (INT64,), True) for name in ("index", "inverse", "counts"))),
    (Attribute("sorted", "int", 1), Attribute("axis", "int")),
)
MASKED_SOFTMAX = Operator("MaskedSoftmax", (_X, *_SCORE_INPUTS), (_Y,), _SCORE_ATTRIBUTES, (FLOAT32,))
MASKED_ATTENTION = Operator(
    "MaskedAttention",
    (*_ATTENTION_INPUTS, *_SCORE_INPUTS),
    (_Y,),
    (*_SCORE_ATTRIBUTES, *_PERM_ATTRIBUTES),
    (FLOAT32,),
)
CACHED_ATTENTION = Operator(
    "CachedAttention",
    (*_ATTENTION_INPUTS, Port("past_key"), Port("past_value"), *_SCORE_INPUTS),
    (_Y,),
    _SCORE_ATTRIBUTES,
    (FLOAT32,),
)
ATTENTION = Operator(
    "Attention",
    (*_ATTENTION_INPUTS, *_SCORE_INPUTS[:2]),
    (_Y,),
    (Attribute("scale", "float", 1.0), Attribute("causal", "int", 0), *_PERM_ATTRIBUTES),
    (FLOAT32,),
)
PACKED_ATTENTION = Operator(
    "PackedAttention",
    (
        *_ATTENTION_INPUTS,
        *(Port(name, (INT64,)) for name in ("query_bounds", "key_bounds", "query_columns", "key_columns")),
        *_SCORE_INPUTS,
    ),
    (_Y,),
    _SCORE_ATTRIBUTES,
    (FLOAT32,),
)

OPERATORS = {
    operator.op_type: operator
    for operator in (
        *(MASKED_FILL, WHERE, FILL, EXPAND, NONZERO, MASKED_SELECT, UNIQUE),
        *(MASKED_SOFTMAX, MASKED_ATTENTION, CACHED_ATTENTION, ATTENTION, PACKED_ATTENTION),
    )
}
