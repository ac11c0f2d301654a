"""Runs one kernel on onnxruntime, with nothing converted and no shape declared."""

import sys

import numpy as np
import onnx
import pytest
from onnx import helper

from tests import support

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc, limits or ELF")


def create_kernel_runner(name, inputs, outputs=1, threads=2, **attributes):
    """Return a function that runs one node of operator `name`, with `attributes`, on `threads` threads.

    `inputs` are example arrays, or None for an absent input. `outputs` is a count, or a flag for each output.
    """
    input_names = ["" if array is None else f"i{index}" for index, array in enumerate(inputs)]
    output_names = [
        f"o{index}" * is_requested
        for index, is_requested in enumerate([1] * outputs if isinstance(outputs, int) else outputs)
    ]
    node = helper.make_node(f"onnxmask_{name}", input_names, output_names, domain="ai.onnx.contrib", **attributes)
    infos = [
        helper.make_tensor_value_info(input_name, support.to_onnx_dtype(x.dtype), None)
        for input_name, x in zip(input_names, inputs, strict=True)
        if input_name
    ]
    declared = [onnx.ValueInfoProto(name=result) for result in output_names if result]
    if output_names[0] and name != "NonZero" and any(x is not None and x.dtype == support.BFLOAT16 for x in inputs):
        declared[0].type.tensor_type.elem_type = onnx.TensorProto.BFLOAT16
    imports = [helper.make_opsetid("", 18), helper.make_opsetid("ai.onnx.contrib", 1)]
    model = helper.make_model(helper.make_graph([node], "g", infos, declared), ir_version=10, opset_imports=imports)
    session = support.create_session(model, kernels=True, threads=threads)
    return lambda *arrays: support.run_session(
        session, {input_name: x for input_name, x in zip(input_names, arrays, strict=True) if input_name}
    )


def run_kernel(name, *inputs, **options):
    """Run one node of operator `name` on `inputs`. `options` are passed to `create_kernel_runner`."""
    return create_kernel_runner(name, inputs, **options)(*inputs)


def generate_shape(rng, rank=None):
    """Draw from `rng` a shape of `rank`, with short, odd and long axes and enough elements for a few tasks at most."""
    while True:
        dims = rng.choice(
            [0, 1, 2, 3, 5, 8, 17, 64, 130, 2049, 70001],
            rng.integers(6) if rank is None else rank,
            p=_DIM_PROBABILITIES,
        )
        if np.prod(np.maximum(dims, 1), dtype=float) < 400_000:
            return tuple(map(int, dims))


_DIM_PROBABILITIES = np.array([1, 6, 8, 8, 6, 4, 4, 3, 3, 3, 2]) / 48


def generate_broadcastable_shape(rng, shape):
    """Draw from `rng` a shape that broadcasts to `shape`."""
    return tuple(
        dim if rng.random() < 0.6 else 1 for dim in shape[rng.integers(len(shape) + 1) * (rng.random() < 0.3) :]
    )


PRELUDE = """
import numpy as np, onnx.parser, onnxruntime as ort, onnxmask_ops
def build_model(body, extra=""):
    head = '<ir_version: 10, opset_import: ["" : 18, "ai.onnx.contrib" : 1]>'
    return onnx.parser.parse_model(f"{head} g (int64[n] x) => (int64[?, ?] y {extra}) {{ {body} }}").SerializeToString()
def open_session(data=build_model("y = ai.onnx.contrib.onnxmask_NonZero(x)"), options=None):
    options = options or ort.SessionOptions()
    options.log_severity_level = 4
    onnxmask_ops.register(options)
    return ort.InferenceSession(data, options)
def run_nonzero(_=None):
    return open_session().run(None, {"x": np.array([0, 4])})[0].tolist()
"""


def run_script(code, **options):
    """Run `code` after `PRELUDE` in a subprocess with `options`, assert that it succeeds, and return its output."""
    process = support.run_python(PRELUDE + code, **options)
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout.strip()
