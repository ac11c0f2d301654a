"""Tests that onnxruntime's errors are reported, unless the generated inputs may have caused them."""

import sys

import numpy as np
import onnx
import pytest

import onnxmask
from onnxmask.diagnostics import smoke_test, stub_model
from tests.support import parse_model, run_cli, run_python

MISMATCHED_MATMUL = "g (float[2,3] x, float[4,5] w) => (float[2,5] y) { y = MatMul(x, w) }"


def list_failures(model, **options):
    findings = onnxmask.check(parse_model(model) if isinstance(model, str) else model, **options)
    return [
        (str(finding.kind), finding.node, finding.operator, finding.fixed)
        for finding in findings
        if finding.kind in smoke_test.FAILURE_KINDS
    ]


@pytest.mark.parametrize(
    ("text", "operator", "cause"),
    [
        (MISMATCHED_MATMUL, "MatMul", "incompatible dimensions"),
        ("g (float[n] x) => (float[n] y) { y = Nope(x) }", "Nope", "opset 18 has no Nope"),
        ("g (float[n] x) => (float[n] y) { y = Relu<fast=1>(x) }", "Relu", "unrecognized attribute"),
        ("g (float[n] x) => (string[n] y) { y = Relu(x) }", "Relu", "declared as string"),
        ("g (double[1,1,4] x) => (double[1,1,1] y) { y = GlobalMaxPool(x) }", "GlobalMaxPool", "no kernel"),
    ],
)
@pytest.mark.parametrize("verify", [False, True])
def test_load_failure_is_reported(text, operator, cause, verify):
    assert list_failures(text) == [("fails to load", "y", operator, False)]
    (problem,) = onnxmask.convert(parse_model(text), verify=verify).report.problems
    assert (problem.node, cause in problem.reason) == ("y", True)


def test_check_and_convert_exit_1_on_a_load_failure(tmp_path):
    onnx.save(parse_model(MISMATCHED_MATMUL), tmp_path / "m.onnx")
    assert run_cli("check", "m.onnx", cwd=tmp_path).returncode == 1
    process = run_cli("convert", "m.onnx", "-o", "out.onnx", cwd=tmp_path)
    assert process.returncode == 1
    assert process.stderr == "error: node 'y' (MatMul): incompatible dimensions for matrix multiplication\n"


def test_failure_without_a_node_is_reported_on_the_graph():
    model = parse_model("g (float[n] x) => (float[n] y) { y = Neg(x) }")
    model.ir_version = 99
    (finding,) = onnxmask.check(model)
    assert (finding.operator, "IR version" in finding.reason) == ("graph", True)


def test_one_failure_does_not_hide_the_next():
    text = "g (float[2,3] x, float[4,5] w) => (float[2,5] y, float[2,3] z) { y = MatMul(x, w)  z = Add(x, w) }"
    assert sorted(node for _, node, _, _ in list_failures(text)) == ["y", "z"]


def test_failure_in_a_subgraph_reports_its_scope():
    (finding,) = onnxmask.check(
        parse_model("""g (float[4] x, float[3] w, bool c) => (float[?] y) { y = If(c) <
            then_branch = t () => (float[?] o) { o = Add(x, w) },
            else_branch = e () => (float[?] p) { p = Neg(x) }> }""")
    )
    assert (finding.node, finding.where) == ("o", "If 'y'")


@pytest.mark.parametrize(
    "text",
    [
        "g (float[3] x) => (float[1] y) <int64[1] i = {7}> { y = Gather(x, i) }",
        "g (float[n,3] x) => (float[n,1] y) <int64[1] i = {7}> { y = Gather<axis=1>(x, i) }",
        "g (float[n,3] x) => (float[?,?] y) <int64[2] s = {5, 7}> { y = Reshape(x, s) }",
        "g (float[4] x, float[2] v) => (float[4] y) <int64[1,1] i = {0}> { y = ScatterND(x, i, v) }",
        "g (float[n] x, int64[k,2] i, float[k] v) => (float[n] y) { y = ScatterND(x, i, v) }",
        "g (int32[2] x) => (int32[2] y) <int64[2] i = {0, 5}> { y = ScatterElements(x, i, x) }",
    ],
)
def test_input_independent_run_failure_is_reported(text):
    assert [(node, fixed) for _, node, _, fixed in list_failures(text)] == [("y", False)]
    assert [problem.node for problem in onnxmask.convert(parse_model(text)).report.problems] == ["y"]


@pytest.mark.parametrize(
    "text",
    [
        "g (float[n] x) => (float[1] y) <int64[1] i = {70000}> { y = Gather(x, i) }",
        "g (float[n] x) => (float[?,?] y) <int64[2] s = {-1, 997}> { y = Reshape(x, s) }",
        "g (float[n,3] x) => (float[?,?] y) <int64[2] s = {997, 3}> { y = Reshape(x, s) }",
        "g (float[6] x, int64[2] s) => (float[?,?] y) <int64 k = {7}> { t = Mul(s, k)  y = Reshape(x, t) }",
        "g (float[3] x, int64[1] i) => (float[1] y) <int64 k = {100}> { j = Sub(i, k)  y = Gather(x, j) }",
        "g (float[3] x, float[1] f) => (float[1] y) <float k = {9}> { h = Sub(f,k) j = Cast<to=7>(h) y = Gather(x,j) }",
        "g (int32[2] x) => (int32[2] y) <int32 k = {100}> { d = Div(x, k)  y = Mod(x, d) }",
        "g (float[1,1,n] x, float[1,1,400] w) => (float[1,1,?] y) { y = Conv(x, w) }",
        "g (float[n] x, float[997] w) => (float[?] y) { c = Concat<axis=0>(x, x)  y = Add(c, w) }",
        "g (seq(float[n]) s) => (int64 y) { y = SequenceLength(s) }",
    ],
)
def test_input_dependent_failure_is_not_reported(text):
    assert not list_failures(text)
    assert not onnxmask.convert(parse_model(text), verify=False).report.problems


def test_infinite_loop_times_out(monkeypatch):
    monkeypatch.setattr(smoke_test, "_RUN_TIMEOUT_SECONDS", 0.1)
    assert not list_failures("""g (float x) => (float y) <bool go = {1}> { y = Loop("", go, x) <
        body = b (int64 i, bool c, float v) => (bool d, float w) { d = Identity(c)  w = Neg(v) }> }""")


@pytest.mark.parametrize("declared", ["", "<float[2,3] a>"])
def test_unknown_domain_is_skipped_without_hiding_other_failures(declared):
    text = f"g (float[2,3] x, float[4,5] w) => (float[2,3] z, float[?,?] y) {declared}"
    text += "{ a = local.Mine(x)  z = Neg(a)  y = MatMul(x, w) }"
    assert list_failures(text) == [("fails to load", "y", "MatMul", False)]
    assert not list_failures(text.replace("MatMul(x, w)", "Neg(w)"))


def test_unknown_domain_in_a_function_is_not_a_problem():
    function = '<domain: "local", opset_import: ["" : 18, "local" : 1]> f (x) => (y) { y = local.Mine(x) }'
    model = parse_model("g (float[2] x) => (float[2] y) { y = local.f(x) }", functions=function)
    assert not onnxmask.convert(model).report.problems


def test_missing_cpu_kernel_is_not_reported_for_cuda():
    text = "g (double[1,1,4] x) => (double[1,1,1] y) { y = GlobalMaxPool(x) }"
    assert not list_failures(text, provider="cuda")
    assert list_failures(MISMATCHED_MATMUL, provider="cuda")


def test_unpredicted_source_failure_is_reported_as_fixed(monkeypatch):
    monkeypatch.setattr("onnxmask.diagnostics.inspection.diagnose_node", lambda *_: ())
    assert list_failures("g (bool[n] m) => (bool[n] y) { y = Where(m, m, m) }") == [
        ("fails to load", "y", "Where", True)
    ]


def test_stubbed_weights_do_not_hide_a_run_failure(monkeypatch):
    monkeypatch.setattr(stub_model, "_MAX_INLINE_BYTES", 0)
    model = parse_model(
        "g (float[n,64] x) => (float[n,1] y) <int64[1] i = {64}> { h = MatMul(x, w)  y = Gather<axis=1>(h, i) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((64, 64), np.float32), "w"))
    assert list_failures(model) == [("fails to run", "y", "Gather", False)]


def test_stubbed_weights_do_not_hide_a_type_error_on_a_value_named_constant(monkeypatch):
    monkeypatch.setattr(stub_model, "_MAX_INLINE_BYTES", 0)
    model = parse_model("""g (int64[n] constant, float[n,64] x) => (int64[n] y, float[n,64] z) {
        y = Sin(constant)  z = MatMul(x, w) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((64, 64), np.float32), "w"))
    assert list_failures(model) == [("fails to load", "y", "Sin", False)]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's peak memory")
@pytest.mark.parametrize("product", ["MatMul(v{0}, w{0})", "Transpose(w{0})  v{1} = MatMul(v{0}, t{1})"])
def test_check_uses_little_memory_on_gigabytes_of_weights(product, tmp_path):
    size, count = 4096, 48
    target = "v{1} = " if product.startswith("MatMul") else "t{1} = "
    body = " ".join((target + product).format(index, index + 1) for index in range(count))
    model = parse_model(f"g (float[1,{size}] v0) => (float[1,{size}] v{count}) {{ {body} }}")
    for index in range(count):
        tensor = model.graph.initializer.add(name=f"w{index}", data_type=1, dims=[size, size], data_location=1)
        tensor.external_data.add(key="location", value="w.bin")
        tensor.external_data.add(key="offset", value=str(index * size * size * 4))
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with (tmp_path / "w.bin").open("wb") as file:
        for index in range(count):  # distinct leading values, so that the tensor is not a candidate fill
            file.seek(index * size * size * 4)
            file.write(np.arange(1024, dtype=np.float32).tobytes())
        file.truncate(count * size * size * 4)
    peak = "open('/proc/self/status').read().split('VmHWM:')[1].split()[0]"
    process = run_python(f"import onnxmask; print(len(onnxmask.check('m.onnx')), {peak})", cwd=tmp_path)
    findings, kilobytes = map(int, process.stdout.split())
    assert (findings, kilobytes < 300_000) == (0, True)


def test_session_skips_the_smoke_test(monkeypatch):
    monkeypatch.setattr(smoke_test, "_iter_findings", None)
    assert (
        onnxmask.InferenceSession(parse_model("g (float[n] x) => (float[n] y) { y = Neg(x) }")).report.target == "fast"
    )


@pytest.mark.parametrize("verify", [False, True])
def test_failure_that_needs_the_optimizer_is_reported(verify):
    """Check a Reshape whose 0 copies an axis that `x` lacks, which onnxruntime detects after folding the shape."""
    model = parse_model("""g (float[0] x) => (float[?,?] y) <int64[1] one = {1}> {
        d = Shape(x)  e = Concat<axis=0>(one, d)  f = Cast<to=6>(e)  s = Cast<to=7>(f)  y = Reshape(x, s) }""")
    assert [problem.node for problem in onnxmask.convert(model, verify=verify).report.problems] == ["y"]
