"""Parsing of onnxruntime's errors into a node, a one-sentence cause and a category.

The error text is not a stable interface. Unrecognized text is kept, without its C++ source locations and signatures.
"""

import enum
import re

from onnxmask.errors import ModelError, sanitize_text
from onnxmask_ops import extensions
from onnxmask_ops.operators import PREFIX

MISSING_EXTENSIONS_MESSAGE = "it needs onnxruntime-extensions, which is not installed (it has builds up to Python 3.13)"
_MAX_TEXT_LENGTH = 4000  # the patterns below take more than linear time
_MAX_CAUSE_LENGTH = 200

_STATUS_PATTERN = r"\[ONNXRuntimeError\] : \d+ : \w+ : "
# Each pattern matches the node, and the cause follows the match. A node in a subgraph is named after its parent node.
_NODE_PATTERNS = (
    r"while running (?P<operator>\S+) node\. Name:'(?P<node>.*?)' Status Message: ",
    r"Node \((?P<node>.*?)\) Op \((?P<operator>[\w.]+)\) (\[\w+Error\] )?",
    r'In Node, \("(?P<node>.*?)", (?P<operator>[\w.]+), ".*?\) , Error ',
)
_BOILERPLATE_PATTERNS = (
    _STATUS_PATTERN,
    # A C++ source location, followed by a function signature.
    r"\S+\.(h|cc|cpp|cu):\d+ (\S+ ){0,4}?[\w:<>, *&]*::[\w~]+(<.*?>)?(\(\))?"
    r"\((?:[^()]|\([^()]*\))*\)( const)?(::<lambda.*?>)?( \[with .*?\])? ",
    r"\S+\.(h|cc|cpp|cu):\d+ \S+ ",
    r"^.* was false\. (?=\S)",
    r"^(Exception during \w+: |This is an invalid model\. |Fatal error: |Type Error: |Error: )+",
    r" Please fix either the inputs.*",
    r" Stacktrace:.*",
)
_NO_KERNEL_PATTERN = (
    r"Could not find an implementation for (?P<operator>\w+)\((?P<version>\d+)\) node with name '(?P<node>.*)'"
)
_CAUSE_TEMPLATES = {
    r"Type 'tensor\((?P<type>\w+)\)' of input parameter \((?P<input>.*?)\) of operator \((?P<operator>\w+)\) "
    r"in node \((?P<node>.*)\) is invalid": "{operator} does not take {type}, the type of {input!r}",
    r"Type parameter \(\w+\) of Optype \((?P<operator>\w+)\) bound to different types \(tensor\((?P<first>\w+)\) and "
    r"tensor\((?P<second>\w+)\) in node \((?P<node>.*)\)": (
        "{operator} needs one type, and is given {first} and {second}"
    ),
    r"Type \(tensor\((?P<declared>\w+)\)\) of output arg \((?P<output>.*?)\) of node \((?P<node>.*)\) does not match "
    r"expected type \(tensor\((?P<type>\w+)\)\)": "{output!r} is declared as {declared}, but is {type}",
    _NO_KERNEL_PATTERN: "there is no kernel for version {version} of {operator} on these types",
    r"No Op registered for (?P<name>\S+) with domain_version of (?P<opset>\d+)": "opset {opset} has no {name}",
    r"(?P<domain>\S*):(?P<operator>[^\s:]+)\(-?\d+\) is not a registered function/op": (
        "the domain {domain!r} has no known operator {operator}"
    ),
    r"has (?P<side>\w+) size (?P<count>\d+) not in range \[min=(?P<minimum>\d+), max=(?P<maximum>\d+)\]": (
        "it has {count} {side}s, and takes from {minimum} to {maximum}"
    ),
    r"Attempting to broadcast an axis by a dimension other than 1\. (?P<first>\d+) by (?P<second>\d+)": (
        "axes of sizes {first} and {second} do not broadcast"
    ),
    r"cannot be reshaped to the requested shape\. Input shape:{(?P<old>.*?)}, requested shape:{(?P<new>.*?)}": (
        "shape [{old}] cannot be reshaped to [{new}]"
    ),
    r"Opset (?P<opset>\d+) is under development.* is till opset (?P<newest>\d+)": (
        "its opset is {opset}, and the newest that this onnxruntime knows is {newest}"
    ),
}


class ErrorCategory(enum.Flag):
    """What an onnxruntime error is about. An error may belong to several categories."""

    OTHER = 0
    NO_KERNEL = enum.auto()  # the provider does not implement the node
    UNSUPPORTED_TYPE = enum.auto()  # a kernel rejects an element type, whatever the values are
    NEEDS_CONSTANT = enum.auto()  # an input may have to be a constant or an initializer
    OUT_OF_MEMORY = enum.auto()
    TERMINATED = enum.auto()  # the run was canceled, as it is on a timeout


_CATEGORY_PATTERNS = {
    ErrorCategory.NO_KERNEL: r"(?i)no kernel|kernel not found|unsupported|not supported|not implemented",
    ErrorCategory.UNSUPPORTED_TYPE: r"(?i)^(?=.*type).*(unsupported|not (yet )?(supported|implemented))",
    # Case-sensitive within a sentence, so that names such as ConstantOfShape and /Constant_output_0 do not match.
    ErrorCategory.NEEDS_CONSTANT: r"constant|initializer|(^|[.;] )(Constant|Initializer)\b",
    ErrorCategory.OUT_OF_MEMORY: r"allocate",
    ErrorCategory.TERMINATED: r"terminate",
}


class OrtError(ModelError):
    """onnxruntime failed to load or run a model."""

    def __init__(
        self,
        cause: str,
        node: str = "",
        operator: str = "",
        is_load_error: bool = False,
        category: ErrorCategory = ErrorCategory.OTHER,
    ) -> None:
        """Store the parsed error.

        Args:
            cause: One sentence for the user. Code branches on `category`, never on this text.
            node: The name of the failing node, or "" if onnxruntime gave none.
            operator: The op type of that node, or "".
            is_load_error: Whether the error occurred when the session was created, rather than in a run.
            category: The classification of onnxruntime's text.
        """
        super().__init__(cause)
        self.cause, self.node, self.operator = cause, node, operator
        self.is_load_error, self.category = is_load_error, category

    def __str__(self) -> str:
        prefix = "onnxruntime cannot load it: " if self.is_load_error else ""
        if self.node and self.operator:
            return sanitize_text(f"{prefix}node {self.node!r} ({self.operator}): {self.cause}")
        if self.node:
            return sanitize_text(f"{prefix}node {self.node!r}: {self.cause}")
        return sanitize_text(prefix + self.cause)


def _strip_boilerplate(text: str) -> str:
    text = text[:_MAX_TEXT_LENGTH]
    for pattern in _BOILERPLATE_PATTERNS:
        text = re.sub(pattern, "", text)
    return text


def _classify_error(text: str) -> ErrorCategory:
    category = ErrorCategory.OTHER
    for candidate, pattern in _CATEGORY_PATTERNS.items():
        if re.search(pattern, text):
            category |= candidate
    return category


def _join_sentences(text: str) -> str:
    """Join the sentences of `text` with semicolons, and truncate the result to _MAX_CAUSE_LENGTH."""
    text = re.sub(r"\. (?=[A-Za-z])", "; ", text).rstrip(". ")
    text = re.sub(r"(^|(?<=; ))[A-Z](?=[a-z]*\b)", lambda initial: initial[0].lower(), text)
    return text if len(text) <= _MAX_CAUSE_LENGTH else text[:_MAX_CAUSE_LENGTH].rpartition(" ")[0] + "..."


def needs_missing_extensions(domain: str, op_type: str) -> bool:
    """Return whether the operator `op_type` of `domain` needs onnxruntime-extensions, and that is not installed."""
    return domain in extensions.DOMAINS and not op_type.startswith(PREFIX) and not extensions.find_library()


def parse_ort_error(error: Exception, loading: bool = False) -> OrtError:
    """Convert onnxruntime's `error` to an OrtError. `loading` is whether it was raised while creating a session."""
    text, fields = " ".join(str(error).split()), {}
    for pattern in _NODE_PATTERNS:
        while match := re.search(pattern, text):
            text, fields = text[match.end() :], match.groupdict()
    for pattern, template in _CAUSE_TEMPLATES.items():
        if match := re.search(pattern, text):
            fields |= match.groupdict()
            cause = template.format(**fields)
            if needs_missing_extensions(fields.get("domain", ""), fields.get("operator", "")):
                cause += f"; {MISSING_EXTENSIONS_MESSAGE}"
            category = ErrorCategory.NO_KERNEL if pattern == _NO_KERNEL_PATTERN else ErrorCategory.OTHER
            break
    else:
        text = _strip_boilerplate(text)
        cause, category = _join_sentences(text) or type(error).__name__, _classify_error(text)
    return OrtError(cause, fields.get("node", ""), fields.get("operator", ""), loading, category)
