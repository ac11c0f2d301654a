"""No model and no input may crash a kernel, and nothing may leak."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from onnxmask_ops.native import abi
from tests.custom_ops.support import PRELUDE, create_kernel_runner, linux_only, run_kernel, run_script
from tests.support import assert_equal


def create_floats(*shape):
    """Return float32 zeros of `shape`."""
    return np.zeros(shape, np.float32)


def create_mask(*shape):
    """Return an all-true mask of `shape`."""
    return np.ones(shape, bool)


INVALID_CASES = [
    ("Where", [create_mask(3), create_floats(2), create_floats(2)], {}, "axis -1 has sizes 3 and 2"),
    ("Where", [create_mask(0), create_floats(2), create_floats()], {}, "do not broadcast"),
    ("MaskedFill", [create_floats(2, 3), create_mask(3, 3), create_floats()], {}, "axis -2"),
    ("MaskedFill", [create_floats(2), create_mask(2), create_floats(0)], {}, "value must have rank 0"),
    ("MaskedFill", [create_floats(2), create_mask(2), np.zeros((), np.float64)], {}, "differ in type"),
    ("MaskedFill", [create_floats(2), create_floats(2), create_floats()], {}, "Type Error"),
    ("NonZero", [np.array(["a"], object)], {}, "x cannot have ONNX element type 8"),
    ("Fill", [np.array([2], np.int16), create_floats()], {}, "dims cannot have"),
    ("Fill", [np.array([2, -1]), create_floats()], {}, "dim 1 is -1"),
    ("Fill", [np.array([0, -1], np.int32), create_floats()], {}, "must not be negative"),
    ("Fill", [np.array([[2]]), create_floats()], {}, "must be a vector"),
    ("Fill", [np.array([2]), create_floats(1)], {}, "rank 0"),
    ("Fill", [np.array([2**62, 4]), create_floats()], {}, "too many elements"),
    ("Fill", [np.array([2**32] * 4), create_floats()], {}, "too many elements"),
    ("Fill", [np.array([2**50]), create_floats()], {}, "(?i)allocate"),
    ("Fill", [np.ones(65, np.int64), create_floats()], {}, "limit is 64"),
    ("Fill", [np.array([2, 6]), create_floats()], {"upper_bounds": [2, 5]}, "above its upper bound of 5"),
    ("Fill", [np.array([2]), create_floats()], {"upper_bounds": [2, 5]}, "1 dims but 2 upper bounds"),
    ("Expand", [create_floats(3), np.array([2])], {}, "do not broadcast"),
    ("MaskedSelect", [create_floats(3), create_mask(3, 1)], {}, "rank"),
    ("MaskedSelect", [create_floats(3), create_mask()], {}, "rank"),
    ("MaskedSelect", [create_floats(3), create_mask(4)], {}, "selects index 3"),
    ("MaskedSelect", [create_floats(0, 2), create_mask(1)], {}, "selects index 0"),
    ("Unique", [create_floats(3)], {"axis": 1}, "out of range"),
    ("Unique", [create_floats()], {"axis": -1}, "out of range"),
    ("Unique", [create_floats(2**33, 0)], {"axis": 0}, "at most 4294967295"),
    ("MaskedSoftmax", [create_floats()], {}, "rank 0"),
    ("MaskedSoftmax", [create_floats(2, 3), None, create_mask(2)], {}, "do not broadcast"),
    ("MaskedAttention", [create_floats(3), create_floats(3, 3), create_floats(3, 3)], {}, "rank 2 or more"),
    ("MaskedAttention", [create_floats(2, 3), create_floats(4, 2), create_floats(4, 2)], {}, "keys have size 2"),
    ("MaskedAttention", [create_floats(2, 3), create_floats(4, 3), create_floats(5, 2)], {}, "4 keys, but 5 values"),
    ("MaskedAttention", [create_floats(2, 2, 3), create_floats(3, 4, 3), create_floats(4, 2)], {}, "do not broadcast"),
    ("MaskedAttention", [*[create_floats(2, 2)] * 3, create_floats(3)], {}, "do not broadcast"),
    ("MaskedAttention", [create_floats(2, 2)] * 3, {"key_perm": [0, 0]}, "not a permutation"),
    ("MaskedAttention", [create_floats(2, 2)] * 3, {"key_perm": [0, 64]}, "not a permutation"),
    ("MaskedAttention", [create_floats(2, 2)] * 3, {"value_perm": [0]}, "has 1 entries"),
]


@pytest.mark.parametrize(("name", "inputs", "attributes", "message"), INVALID_CASES)
def test_bad_input_raises(name, inputs, attributes, message):
    with pytest.raises(Exception, match=message):
        run_kernel(name, *inputs, **attributes)


def test_session_works_after_an_error():
    where = create_kernel_runner("Where", [create_mask(), create_floats(), create_floats()])
    with pytest.raises(Exception, match="broadcast"):
        where(create_mask(2), create_floats(3), create_floats(3))
    assert_equal(where(create_mask(3), create_floats(3) + 1, create_floats(3)), [create_floats(3) + 1])


def test_empty_tensors_with_huge_dims():
    assert run_kernel("Fill", np.array([0, 2**33]), create_floats())[0].shape == (0, 2**33)
    assert run_kernel("NonZero", create_floats(2**40, 0))[0].shape == (2, 0)
    assert run_kernel("MaskedSelect", create_floats(3, 2**40, 0), create_mask(3))[0].shape == (3, 2**40, 0)
    assert run_kernel("Unique", create_floats(2**40, 0), axis=1)[0].shape == (2**40, 0)
    assert run_kernel("Unique", create_floats(2**40, 3, 0), axis=1)[0].shape == (2**40, 1, 0)


def test_more_than_two_billion_elements():
    size = 2**31 + 77
    x, last = np.zeros(size, np.uint8), [5, size - 2]
    x[last] = 1
    assert run_kernel("NonZero", x)[0].tolist() == [last]
    assert run_kernel("MaskedSelect", x, x.view(bool))[0].tolist() == [1, 1]
    assert [output.tolist() for output in run_kernel("Unique", x, outputs=[1, 1, 0, 1])] == [
        [0, 1],
        [0, 5],
        [size - 2, 2],
    ]
    filled = run_kernel("MaskedFill", x, x.view(bool), np.array(9, np.uint8))[0]
    assert (filled[last].tolist(), np.count_nonzero(filled)) == ([9, 9], 2)


def test_eight_threads_share_a_session():
    unique = create_kernel_runner("Unique", [np.zeros(0, np.int64)], 4)

    def check_unique(seed):
        x = np.random.default_rng(seed).integers(0, 10 ** (seed % 7), 100_000)
        assert_equal(unique(x), np.unique(x, True, True, True))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check_unique, range(64)))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing(method, tmp_path):
    script = tmp_path / "pool.py"
    script.write_text(
        f"{PRELUDE}\nif __name__ == '__main__':\n    import multiprocessing\n    run_nonzero()\n"
        f"    with multiprocessing.get_context({method!r}).Pool(2) as pool: print(pool.map(run_nonzero, range(3)))"
    )
    assert run_script(
        f"import subprocess, sys; subprocess.run([sys.executable, '-W', 'ignore', {str(script)!r}], check=True)"
    ) == str([[[1]]] * 3)


def test_session_may_outlive_the_interpreter():
    assert (
        run_script("import builtins; builtins.kept = loop = [open_session()]; loop.append(loop); print(run_nonzero())")
        == "[[1]]"
    )


@linux_only
def test_nothing_leaks():
    code = """
import gc
def get_resident_bytes():
    gc.collect()
    return int(open("/proc/self/statm").read().split()[1]) * 4096
data = build_model(
    "v, i, n = ai.onnx.contrib.onnxmask_Unique(x)  w = ai.onnx.contrib.onnxmask_Fill(v, x)  y = Identity(w)"
)
unique = open_session(
    build_model("v, i, n = ai.onnx.contrib.onnxmask_Unique(x)  y = ai.onnx.contrib.onnxmask_NonZero(n)")
)
failing, feeds = open_session(data), {"x": np.arange(50) % 7}
options = ort.SessionOptions()  # onnxruntime-extensions, if installed, keeps 2.5 KB at each registration
def run_workload(sessions, runs):
    for _ in range(sessions):
        open_session(options=options).run(None, feeds)
    for index in range(runs):
        unique.run(None, feeds)
        if index % 10 == 0:
            try:
                failing.run(None, feeds)
            except Exception:
                continue
            raise SystemExit("it should have failed")
run_workload(500, 20_000)
def measure_growth(sessions, runs):
    before = get_resident_bytes()
    run_workload(sessions, runs)
    return get_resident_bytes() - before
# A leak shows in every round. Growth of the allocator's pools does not.
print(min(measure_growth(0, 25_000) for _ in range(4)), min(measure_growth(250, 0) for _ in range(4)))
"""
    by_runs, by_sessions = map(int, run_script(code).split())
    assert by_runs < 250_000
    assert by_sessions < 250_000


@linux_only
def test_failed_scratch_allocation_raises():
    code = """
import resource
options = ort.SessionOptions()
options.enable_cpu_mem_arena, options.intra_op_num_threads = False, 1
unique = open_session(
    build_model("v = ai.onnx.contrib.onnxmask_Unique(x)  y = ai.onnx.contrib.onnxmask_NonZero(v)"), options
)
x = np.arange(30_000_000) * 1_000_003
used = int(open("/proc/self/statm").read().split()[0]) * 4096
resource.setrlimit(resource.RLIMIT_AS, (used + 100_000_000,) * 2)
try:
    unique.run(None, {"x": x})
except Exception:
    print("raised", unique.run(None, {"x": x[:3]})[0].tolist())
"""
    assert run_script(code) == "raised [[1, 2]]"


def _parse_struct_members(header, struct):
    body = re.search(rf"^struct {struct} {{$(.*?)^}};", header, re.MULTILINE | re.DOTALL)[1]
    declarations = re.sub(r"/\*.*?\*/|//[^\n]*", "", body, flags=re.DOTALL).split(";")[:-1]
    patterns = r"ORT_API2_STATUS\(\s*(\w+)|ORT_CLASS_(RELEASE)\((\w+)|ORT_API_CALL\s*\*\s*(\w+)"
    patterns += r"|ORT_API_T\([^,]+,\s*(\w+)|uint32_t (\w+)"
    return [
        "".join(filter(None, re.search(patterns, declaration).groups())).replace("RELEASE", "Release")
        for declaration in declarations
    ]


@pytest.mark.skipif(
    "ONNXRUNTIME_C_API" not in os.environ, reason="set ONNXRUNTIME_C_API to the path of onnxruntime_c_api.h"
)
def test_layouts_match_the_header():
    header = Path(os.environ["ONNXRUNTIME_C_API"]).read_text(encoding="utf-8")
    for struct, positions in (("OrtApi", abi.Api), ("OrtCustomOp", abi.CustomOp)):
        members = _parse_struct_members(header, struct)
        assert {member.name: members.index(member.name) for member in positions} == {
            member.name: member.value for member in positions
        }
    assert len(_parse_struct_members(header, "OrtCustomOp")) <= abi.CUSTOM_OP_WORD_COUNT
