"""The inner loops on ordinary arrays, with no onnxruntime."""

import numba
import numpy as np
import pytest

from onnxmask_ops.kernels.attention.scores import exponentiate_row
from onnxmask_ops.kernels.broadcast import BroadcastPlan, copy_broadcast
from onnxmask_ops.kernels.compress import list_set_bits
from onnxmask_ops.kernels.unique.sort import Pairs, sort_into
from onnxmask_ops.native import jit


def wrap_for_python(function):
    """Return a wrapper through which Python can call the compiled `function`."""

    @jit.intrinsic
    def call_function(_typingctx, arguments):
        compiled = jit.compile_function(lambda values: function(*values), (arguments,))

        def emit(context, builder, signature, args):
            # Numba links only direct callees, and our libraries do not contain their own callees.
            context.add_linking_libs(list(jit._iterate_dependencies(compiled.library, set())))
            return context.call_internal(builder, compiled.fndesc, compiled.signature, args)

        return compiled.signature, emit

    return numba.njit(lambda *arguments: call_function(arguments), _nrt=False)


def test_copy_broadcast_writes_only_its_range():
    out, plan = np.full(40, -1, np.int32), BroadcastPlan(np.array([3, 20, 0]), np.array([0, 1, 0]))
    wrap_for_python(copy_broadcast)(out[:31], np.arange(20, dtype=np.int32), plan, 4)
    assert out.tolist() == [*np.repeat(np.arange(20), 3)[4:35], *[-1] * 9]


def test_list_set_bits_of_sparse_and_dense_masks():
    for density in (0.01, 0.7):
        flags, positions = np.random.default_rng(0).random(2048) < density, np.zeros(2056, np.uint16)
        count = wrap_for_python(list_set_bits)(positions, np.packbits(flags, bitorder="little").view(np.int64))
        assert positions[:count].tolist() == np.flatnonzero(flags).tolist()


def test_sort_is_stable():
    keys = np.random.default_rng(0).zipf(1.3, 5000).astype(np.uint64)
    out = Pairs(np.zeros_like(keys), np.zeros(5000, np.uint32))
    wrap_for_python(sort_into)(out, Pairs(keys.copy(), np.arange(5000, dtype=np.uint32)), np.zeros(1252, np.uint32))
    assert out.tags.tolist() == np.argsort(keys, kind="stable").tolist()


@pytest.mark.parametrize(("flush", "error"), [(True, np.finfo(np.float32).tiny * 1.05), (False, 1.5e-45)])
def test_exp_is_within_a_few_ulps(flush, error):
    row = np.linspace(-120, 0, 100_003, dtype=np.float32)
    expected = np.exp(row.astype(np.float64))
    wrap_for_python(exponentiate_row)(row, np.float32(0), row[:0], flush)
    normal = expected > np.exp(-87)
    np.testing.assert_allclose(row[normal], expected[normal], rtol=3e-7)
    np.testing.assert_allclose(row, expected, rtol=3e-7, atol=error)
