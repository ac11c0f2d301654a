"""The layout of the library's global state, in 64-bit words."""

from enum import IntEnum, auto

from onnxmask_ops.native import abi

SYMBOL = "onnxmask_library"


class Library(IntEnum):
    """Word offsets in the global variable named `SYMBOL`."""

    OPS = 0  # the address of an array
    OP_COUNT = auto()
    GET_NAME_HOOK = auto()  # the address of `entry.get_name_and_merge`
    TARGET = auto()  # the position in `Target.kernel_instruction_sets` of the code that runs
    TARGET_NAMES = auto()  # the address of an array with the name of each instruction set
    LOCK = auto()
    LAST_REGISTRATION = auto()
    DOMAINS_OFFSET = auto()  # the word offset of the domain vector in an OrtSessionOptions; 0 if unknown
    OPS_OFFSET = auto()  # the same, for the operators of an OrtCustomOpDomain


class Registration(IntEnum):
    """Word offsets of the fields that follow a copy of a domain's first operator."""

    PREVIOUS = abi.OP_WORD_COUNT
    API = auto()
    OPTIONS = auto()  # may have been freed since the registration
    DOMAIN = auto()
    MERGED = auto()


REGISTRATION_WORD_COUNT = max(Registration) + 1
