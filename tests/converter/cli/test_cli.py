import json
import os
import sys

import numpy as np
import onnx
import pytest
from rich.status import Status

from onnxmask import terminal
from onnxmask.cli.parser import cli as group
from onnxmask.model.output_files import save_arrays
from onnxmask.passes import PASSES
from onnxmask.rules import RULES
from tests.support import MODELS, list_op_types, parse_model, run_cli, run_python

CLEANER = MODELS / "token_cleaner.onnx"
TOKENS = {
    "ids": [[4, 0, 4]],
    "scores": [[1.0, 2.0, 4.0]],
    "mask": [[1, 1, 1]],
}  # int64 and float64, as NumPy saves them
PADDED_ATTENTION = """g (float[b,s,4] x, bool[b,s] mask) => (float[b,s,4] y)
    <float[4,4] w = {1,0,0,0, 0,1,0,0, 0,0,1,0, 0,0,0,1}, float low = {-1e9}, int64[1] one = {1}> {
    q = MatMul(x, w)  k = Transpose<perm=[0,2,1]>(q)  scores = MatMul(q, k)  keep = Unsqueeze(mask, one)
    masked = Where(keep, scores, low)  p = Softmax(masked)  o = MatMul(p, q)  y = MatMul(o, w) }"""


def save_model(tmp_path, text, name="model.onnx"):
    onnx.save(parse_model(text) if isinstance(text, str) else text, tmp_path / name)
    return tmp_path / name


def test_help_imports_no_slow_package():
    report = "atexit.register(lambda: print({'onnx', 'numpy', 'numba', 'rich'} & set(sys.modules)))"
    process = run_python(f"import atexit, sys, onnxmask.cli; {report}; onnxmask.cli.main()", "convert", "--help")
    assert "--pad-to" in process.stdout
    assert process.stdout.endswith("set()\n")


def test_convert_prints_a_table_and_check_agrees(tmp_path):
    check_process = run_cli("check", CLEANER)
    assert check_process.returncode == 1
    assert "onnxruntime has no kernel for bool (convert fixes it)" in check_process.stdout
    process = run_cli("convert", CLEANER, "-o", tmp_path / "out.onnx")
    assert (process.returncode, process.stderr) == (0, "")
    assert ["ScatterND", "|", "1", "|", "0"] in [line.split() for line in process.stdout.splitlines()]
    assert "\nverified: " in process.stdout
    findings = json.loads(run_cli("check", tmp_path / "out.onnx", "--json").stdout)["findings"]
    assert [(finding["kind"], finding["operator"]) for finding in findings] == [("data-dependent shape", "Unique")]
    assert run_cli("verify", CLEANER, tmp_path / "out.onnx").returncode == 0


def test_a_node_that_cannot_run_is_named_and_the_rest_is_written(tmp_path):
    text = """g (bool[2] m, complex64[2] x) => (complex64[2] y, bool[2] z, bool[2] other) {
        y = Where(m, x, x)  z = Where(m, m, m)  other = local.Mine(m)
    }"""
    process = run_cli("convert", save_model(tmp_path, text), "-o", tmp_path / "out.onnx", "--json")
    assert (process.returncode, process.stderr) == (1, "error: node 'y' (Where): onnxruntime has no complex kernels\n")
    assert json.loads(process.stdout)["applied"] == {"wider_type": 1}
    assert list_op_types(tmp_path / "out.onnx")[-1] == "Mine"


def test_another_frameworks_operator_passes_through(tmp_path):
    model = save_model(tmp_path, "g (float[2] x) => (float[2] y) { y = aten.digamma(x) }")
    process = run_cli("convert", model, "-o", tmp_path / "out.onnx")
    assert (process.returncode, "not verified" in process.stdout) == (0, True)


def test_thousands_of_findings_fit_on_a_screen(tmp_path):
    body = " ".join(f"v{index + 1} = Where(v0, v{index}, v0)" for index in range(4000))
    process = run_cli("check", save_model(tmp_path, f"g (bool[2] v0) => (bool[2] v4000) {{ {body} }}"))
    assert "Where 'v1' and 3999 more" in process.stdout
    assert len(process.stdout.splitlines()) == 3


def test_names_stay_plain_text(tmp_path):
    model = parse_model("g (bool[2] m, complex64[2] x) => (complex64[2] y) { y = Where(m, x, x) }")
    model.graph.node[0].name = "[bold]:smile:\x1b[2J\n[/x]"
    path = save_model(tmp_path, model)
    for process in (run_cli("check", path), run_cli("convert", path, "-o", tmp_path / "out.onnx")):
        assert r"[bold]:smile:\x1b[2J\n[/x]" in process.stdout + process.stderr
        assert "\x1b" not in process.stdout + process.stderr


def test_run_saves_the_outputs(tmp_path):
    np.savez_compressed(tmp_path / "in.npz", **TOKENS)
    process = run_cli("run", CLEANER, "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz")
    assert (process.returncode, "verified: " in process.stdout) == (0, True)
    with np.load(tmp_path / "out.npz") as outputs:
        assert {name: array.tolist() for name, array in outputs.items()} == {
            "cleaned": [[1, -1, 4]],
            "total": 5,
            "vocabulary": [0, 4],
        }


def test_run_names_the_outputs_that_pad_to_truncates(tmp_path):
    model = save_model(tmp_path, "g (int64[n] x) => (int64[1, ?] y, int64[?] z) { y = NonZero(x)  z = Unique(x) }")
    np.savez(tmp_path / "in.npz", x=np.array([1, 2, 1, 2, 1]))
    process = run_cli("run", model, "--inputs", tmp_path / "in.npz", "--pad-to", 2)
    assert "note: output 'y' was truncated: --pad-to 2 cut 3 of its 5 rows" in process.stdout
    assert "output 'z'" not in process.stdout


def test_run_accepts_strings_and_bfloat16(tmp_path):
    model = save_model(
        tmp_path,
        "g (string[n] file, bfloat16[n] x) => (string[?] y, bfloat16[?] z) { y = Unique(file)  z = Unique(x) }",
    )
    save_arrays(tmp_path / "in.npz", {"file": np.array(["b", "ü", "b"]), "x": np.array([2, 1, 2.0])})
    assert run_cli("run", model, "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz").returncode == 0
    assert [array.tolist() for array in dict(np.load(tmp_path / "out.npz")).values()] == [["b", "ü"], [1, 2]]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": [1]}, "has no input 'arr_0'"),
        ({"ids": [[1]]}, "lack 'scores', 'mask'"),
        (TOKENS | {"ids": [1, 2]}, "cannot be [2]"),
        (TOKENS | {"ids": [[0.5, 1, 2]]}, "do not fit"),
        (TOKENS | {"ids": [[2**40, 1, 2]]}, "do not fit"),
        (TOKENS | {"ids": [[1, 2]]}, "fails on the inputs given"),
        (TOKENS | {"ids": np.array([[{}]])}, "pickled"),
        (None, "holds one array"),
    ],
)
def test_a_wrong_npz_gets_one_line(arrays, message, tmp_path):
    with (tmp_path / "in.npz").open("wb") as file:
        np.save(file, [1]) if arrays is None else np.savez(file, **arrays)
    process = run_cli("run", CLEANER, "--inputs", tmp_path / "in.npz", "--target", "standard")
    assert (process.returncode, process.stderr.count("\n")) == (2, 1)
    assert message in process.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--target", "quick"], "'quick' is not one of"),
        (["--skip", "nothing"], "no rule 'nothing'"),
        (["--pad-to", "0"], "from 1 to"),
        (["--seed", "-1"], "from 0 up"),
        (["--input-shape", "ids"], "NAME=1,128"),
        (["--input-shape", "nothing=1"], "no input 'nothing'"),
        (["--input-shape", "ids=1000000,1000000"], "at most 268,435,456"),
        (["-o", "no/such/directory/out.onnx"], "directory does not exist"),
        (["-o", "."], "not a regular file"),
    ],
)
def test_bad_usage_gets_one_line(options, message, tmp_path):
    process = run_cli("convert", CLEANER, "-o", "out.onnx", *options, cwd=tmp_path)
    assert (process.returncode, process.stderr.count("\n"), os.listdir(tmp_path)) == (2, 1, [])
    assert message in process.stderr


def test_verify_exits_1_on_a_mismatch_and_keeps_the_inputs(tmp_path):
    first, second = (
        save_model(tmp_path, f"g (float[n] x) => (float[n] y) {{ y = {op}(x) }}", f"{op}.onnx") for op in ("Neg", "Abs")
    )
    process = run_cli("verify", first, second, "--json")
    assert (process.returncode, json.loads(process.stdout)["verified"]) == (1, False)
    assert (tmp_path / "Abs.onnx.mismatch.npz").exists()


def test_bench_times_what_runs():
    timings = json.loads(run_cli("bench", CLEANER, "--input-shape", "ids=8,64", "--json").stdout)["timings"]
    assert [(timing["variant"], timing["milliseconds"] is None) for timing in timings] == [
        ("as it is", True),
        ("standard", False),
        ("fast", False),
    ]
    assert "cannot load" in timings[0]["note"]
    assert 0 < timings[2]["mask_share"] <= 1


def test_rules_lists_every_rule():
    assert {rule["name"] for rule in json.loads(run_cli("rules", "--json").stdout)} == RULES.keys() | PASSES.keys()


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_shows_progress(tmp_path):
    spawn = "import pty, sys; pty.spawn([sys.executable, '-m', 'onnxmask', *sys.argv[1:]])"
    process = run_python(
        spawn, "convert", CLEANER, "-o", tmp_path / "out.onnx", env=os.environ | {"TERM": "xterm"}, input=""
    )
    assert "converting" in process.stdout


def test_steps_nest_on_a_terminal_and_are_silent_elsewhere(monkeypatch, capsys):
    with terminal.track_step("alone") as set_progress:
        set_progress("unseen")
    assert capsys.readouterr() == ("", "")
    updates = []
    monkeypatch.setattr(Status, "update", lambda _, text: updates.append(str(text)))
    with terminal.show_progress("converting"), terminal.track_step("verifying") as set_progress:
        set_progress("1 of 2")
    assert updates[1:4] == ["converting: verifying", "converting: verifying, 1 of 2", "converting"]


@pytest.mark.parametrize(
    ("option", "commands"),
    [
        ("--unpad", "bench check convert library run verify"),
        ("--mask-value", "bench check convert library run verify"),
        ("--tolerance", "convert run verify"),
        ("-v", "bench check convert library rules run verify"),
    ],
)
def test_an_option_is_on_every_command_that_it_applies_to(option, commands):
    names = [
        name
        for name, command in group.commands.items()
        if any(option in parameter.opts for parameter in command.params)
    ]
    assert sorted(names) == commands.split()


def test_tolerance_overrides_the_measured_one(tmp_path):
    text = "g (float[n] x) => (float[n] y) <float k = {%s}> { y = Mul(x, k) }"
    pair = [save_model(tmp_path, text % factor, f"{factor}.onnx") for factor in ("1.0", "1.01")]
    assert [run_cli("verify", *pair, "--tolerance", tolerance).returncode for tolerance in ("0.001", "0.1")] == [1, 0]


def test_unpadding_is_advised_and_timed(tmp_path):
    model = save_model(tmp_path, PADDED_ATTENTION)
    (finding,) = json.loads(run_cli("check", model, "--json").stdout)["findings"]
    assert (finding["kind"], finding["fixed"], finding["reason"][:13]) == ("slow", False, "--unpad would")
    assert "\nadvice: --unpad would" in run_cli("convert", model, "-o", tmp_path / "out.onnx", "--no-verify").stdout
    last = json.loads(run_cli("bench", model, "--json", "--threads", "1").stdout)["timings"][-1]
    assert (last["variant"], last["milliseconds"] > 0, "mixed lengths" in last["note"]) == (
        "fast, unpadded",
        True,
        True,
    )


def test_run_without_kernels_says_so():
    setup_code = "import onnxmask_ops; onnxmask_ops.why_no_kernels = lambda: 'no symbol'"
    process = run_python(f"{setup_code}; from onnxmask.cli import main; main()", "run", CLEANER, "--no-verify")
    assert (process.returncode, process.stderr) == (0, "warning: no symbol, so the standard form runs\n")
