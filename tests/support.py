"""Shared test helpers. They run models directly on onnxruntime, not through onnxmask's own runner."""

import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
import onnxruntime as ort
from onnx import TensorProto, helper

import onnxmask
import onnxmask_ops
from onnxmask.report import DeclineKind

ROOT = Path(__file__).parent.parent
MODELS = ROOT / "models"
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
NUMERIC_DTYPES = [*map(np.dtype, ["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]), BFLOAT16]
ALL_DTYPES = [*NUMERIC_DTYPES, np.dtype(object)]
CONFIGS = [{"target": "standard"}, {"target": "fast"}, {"provider": "cuda"}]
_DOMAINS = [
    "ai.onnx.contrib",
    "org.pytorch.aten",
    "org.pytorch.prim",
    "ai.onnx.converters.tensorflow",
    "local",
    "com.microsoft",
]


def parse_model(text, opset=18, functions="", producer=""):
    """Parse the graph `text` and the `functions` as a model with the given `opset` and `producer` name.

    In `text`, the prefixes `aten.`, `prim.`, `tf.` and `ours.` abbreviate their domains.
    """
    for prefix, domain in zip(["ours.", "aten.", "prim.", "tf."], _DOMAINS, strict=False):
        text = text.replace(f"= {prefix}", f"= {domain}." + "onnxmask_" * (prefix == "ours."))
    imports = ", ".join(
        [f'"" : {opset}', *(f'"{domain}" : 1' for domain in _DOMAINS if f"{domain}." in text + functions)]
    )
    header = f'<ir_version: 10, opset_import: [{imports}], producer_name: "{producer}">'
    return onnx.parser.parse_model(f"{header} {text} {functions}")


def to_proto(model):
    """Return a new ModelProto from `model`: a path, a conversion result, an ir.Model or a ModelProto."""
    if isinstance(model, Path):
        return onnx.load(model)
    model = getattr(model, "model", model)
    return ir.to_proto(model) if isinstance(model, ir.Model) else onnx.load_from_string(model.SerializeToString())


def list_op_types(model):
    """List the op types in the main graph of `model` and its subgraphs, except Constant."""
    return [node.op_type for node in ir.from_proto(to_proto(model)).graph.all_nodes() if node.op_type != "Constant"]


def to_onnx_dtype(dtype):
    """Return the TensorProto element type for the NumPy `dtype`."""
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def make_model(nodes, inputs, outputs, opset=18, dynamic=True):
    """Create a model from `nodes` at `opset`. `inputs` and `outputs` map names to example arrays.

    Output dims are unknown, and so are input dims if `dynamic`.
    """

    def make_value_info(name, array, is_static):
        return helper.make_tensor_value_info(
            name, to_onnx_dtype(array.dtype), array.shape if is_static else [None] * array.ndim
        )

    graph = helper.make_graph(
        nodes,
        "g",
        [make_value_info(*item, not dynamic) for item in inputs.items()],
        [make_value_info(*item, False) for item in outputs.items()],
    )
    imports = [helper.make_opsetid(domain, 1) for domain in {node.domain for node in nodes} - {""}]
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset), *imports])


def create_session(model, kernels=False, threads=1, profile=None):
    """Create a CPU session for `model` with `threads` threads, and with the custom-op library if `kernels`.

    bfloat16 inputs and outputs are exposed as float32. `profile` is the file prefix for an optional profile.
    """
    model = to_proto(model)
    for values, is_input in ((model.graph.input, True), (model.graph.output, False)):
        for value in values:
            if value.type.tensor_type.elem_type == TensorProto.BFLOAT16:
                original_name, value.name, value.type.tensor_type.elem_type = (
                    value.name,
                    f"{value.name}:f",
                    TensorProto.FLOAT,
                )
                cast_inputs_and_outputs = (
                    ([value.name], [original_name]) if is_input else ([original_name], [value.name])
                )
                cast = helper.make_node(
                    "Cast", *cast_inputs_and_outputs, to=TensorProto.BFLOAT16 if is_input else TensorProto.FLOAT
                )
                model.graph.node.insert(0 if is_input else len(model.graph.node), cast)
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    if kernels:
        onnxmask_ops.register(options)
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def run_session(session, feeds):
    """Run a `session` from `create_session` on `feeds`, converting bfloat16 inputs and outputs."""
    feeds = {name: np.asarray(array) for name, array in feeds.items()}
    session_feeds = dict(
        (f"{name}:f", x.astype(np.float32)) if x.dtype == BFLOAT16 else (name, x) for name, x in feeds.items()
    )
    results = zip(session.get_outputs(), session.run(None, session_feeds), strict=True)
    return [result.astype(BFLOAT16) if output.name.endswith(":f") else result for output, result in results]


def run_model(model, feeds, kernels=False, threads=1):
    """Run `model` once on `feeds`. `kernels` and `threads` are as for `create_session`."""
    return run_session(create_session(model, kernels, threads), feeds)


def assert_equal(actual, expected, bits=False):
    """Assert that the arrays in `actual` and `expected` have equal types, shapes and elements.

    NaN equals NaN, and 0.0 equals -0.0. With `bits`, the bit patterns are compared instead.
    """
    assert len(actual) == len(expected)
    for a, b in zip(actual, map(np.asarray, expected), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if bits:
            a, b = (x.view(f"u{x.itemsize}") for x in (a, b))
        np.testing.assert_array_equal(*(x.astype(np.float32) if x.dtype == BFLOAT16 else x for x in (a, b)))


def create_converted_sessions(model, **options):
    """Convert `model` with `options`, and return a session on stock onnxruntime and, if it applies, on our kernels."""
    result = onnxmask.convert(model, verify=False, **options)
    assert result.report.problems in ([], [result.report.get_unpad_problem()])
    failure_kinds = (DeclineKind.MALFORMED_NODE, DeclineKind.INTERNAL_ERROR)
    assert not [decline for decline in result.report.declined if decline.kind in failure_kinds]
    onnx.checker.check_model(to_proto(result), full_check=True)
    if options.get("provider") == "cuda":
        result = onnxmask.convert(result.model, verify=False)
    has_custom_ops = any(name.startswith("onnxmask_") for name in list_op_types(result))
    assert not has_custom_ops or options.get("target") == "fast"
    return [create_session(result, kernels) for kernels in {False, has_custom_ops}]


def assert_converts(model, feeds, expected, configs=CONFIGS):
    """Assert that `model`, converted with each of `configs`, returns `expected` for `feeds`."""
    for config in configs:
        for session in create_converted_sessions(model, **config):
            assert_equal(run_session(session, feeds), expected)


def sample_array(rng, dtype, shape, distinct=12):
    """Sample an array of `dtype` and `shape` with the generator `rng`, from a small pool of values.

    A numeric pool holds `distinct` random values, zero, the type's limits, and any NaN, infinities and -0.0.
    """
    dtype = np.dtype(dtype)
    if dtype.kind == "O":
        pool = np.array(["", "a", "b", "ab", "ü"], object)
    elif dtype.kind == "b":
        pool = np.array([False, True])
    elif dtype.kind in "iu":
        limits = np.iinfo(dtype)
        random_values = rng.integers(limits.min, limits.max, distinct, dtype, endpoint=True)
        pool = np.concatenate([np.array([0, 1, limits.min, limits.max, limits.max - 1], dtype), random_values])
    else:
        limits = ml_dtypes.finfo(dtype)
        special = np.array([0, -0.0, np.nan, np.inf, -np.inf, limits.max, limits.min, limits.tiny], dtype)
        pool = np.concatenate([special, rng.normal(size=distinct).astype(dtype)])
    return np.asarray(pool[rng.integers(0, len(pool), shape)], dtype)


def compute_unique(x, is_sorted=True, axis=None):
    """Compute the expected values, index, flat inverse and counts of Unique on `x`, along `axis` or flattened.

    Each value is taken from its first occurrence. Unless `is_sorted`, values are in order of first occurrence.
    """
    keys = x.astype(np.float32) if x.dtype in (BFLOAT16, np.float16) else x
    if axis is not None and x.dtype == object:
        keys = x.astype(str)
    if axis is not None and x.size == 0 and x.shape[axis]:
        first_indices, inverse, counts = np.array([0]), np.zeros(x.shape[axis], np.int64), np.array([x.shape[axis]])
    else:
        _, first_indices, inverse, counts = np.unique(keys, True, True, True, axis=None if x.ndim == 1 else axis)
    if not is_sorted:
        order = np.argsort(first_indices)
        first_indices, inverse, counts = first_indices[order], np.argsort(order)[inverse], counts[order]
    return [np.take(x, first_indices, axis), first_indices, inverse.ravel(), counts]


def run_python(code, *arguments, **options):
    """Run `code` with `arguments` in a new Python process. `options` are passed to subprocess.run."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=options.pop("cwd", ROOT), timeout=500, **options)


def run_cli(*arguments, **options):
    """Run the onnxmask command with `arguments` in a new process. `options` are passed to subprocess.run."""
    return run_python("from onnxmask.cli import main; main()", *arguments, **options)
