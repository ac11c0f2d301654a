"""The compiled implementation of RegisterCustomOps and OnnxmaskGetInstructionSet."""

import numpy as np

from onnxmask_ops.native import abi
from onnxmask_ops.native.abi import Api, CustomOp, Op
from onnxmask_ops.native.arrays import alloc_stack
from onnxmask_ops.native.cpu_features import select_instruction_set
from onnxmask_ops.native.domains import (
    add_missing_ops,
    find_shared_domain,
    find_vector_offsets,
    get_domain_ops,
    get_library_state,
    get_our_domain_name,
    merge_domains,
)
from onnxmask_ops.native.ffi import (
    bind_libc,
    call_function,
    calloc,
    create_error,
    free,
    load_word,
    store_word,
    swap_word,
)
from onnxmask_ops.native.jit import jit
from onnxmask_ops.native.layout import REGISTRATION_WORD_COUNT, Library, Registration
from onnxmask_ops.native.targets import TARGET

_GET_API = 0  # in OrtApiBase
_yield_thread = bind_libc("SwitchToThread" if TARGET.system == "windows" else "sched_yield")


@jit
def _acquire_lock() -> None:
    while swap_word(get_library_state(), Library.LOCK, 1):
        _yield_thread()


@jit
def _release_lock() -> None:
    swap_word(get_library_state(), Library.LOCK, 0)


def get_name_and_merge(registration: int) -> int:
    """Implement GetName for `registration`, the first operator of a domain, and merge conflicting domains.

    This is the only callback that runs early enough during session creation. If a domain with the same name was added
    to the options after ours, our operators move into it.
    """
    _acquire_lock()
    api, own_domain = load_word(registration, Registration.API), load_word(registration, Registration.DOMAIN)
    if merge_domains(api, load_word(registration, Registration.OPTIONS), own_domain):
        store_word(registration, Registration.MERGED, 1)
    _release_lock()
    name: int = load_word(registration, Op.NAME)
    return name


@jit
def _find_reusable_domain(options: int) -> int:
    """Return a domain created for earlier options at the address `options`, or null.

    onnxruntime does not report when options are freed.
    """
    registration = load_word(get_library_state(), Library.LAST_REGISTRATION)
    while registration:
        domain: int = load_word(registration, Registration.DOMAIN)
        matches = load_word(registration, Registration.OPTIONS) == options and not load_word(
            registration, Registration.MERGED
        )
        if matches and get_domain_ops(domain)[1] <= load_word(
            get_library_state(), Library.OP_COUNT
        ):  # no other library has joined it
            return domain
        registration = load_word(registration, Registration.PREVIOUS)
    return 0


@jit
def _create_domain(api: int, options: int) -> tuple[int, int]:
    """Create a domain that holds our operators. Return it and an OrtStatus."""
    ops, domain = load_word(get_library_state(), Library.OPS), alloc_stack(1, np.int64)
    registration = calloc(REGISTRATION_WORD_COUNT, 8)
    if not registration:
        return 0, create_error(api, "out of memory")
    status = call_function(load_word(api, Api.CreateCustomOpDomain), get_our_domain_name(), domain)
    if status:
        free(registration)
        return 0, status
    for index in range(abi.OP_WORD_COUNT):
        store_word(registration, index, load_word(load_word(ops, 0), index))
    store_word(registration, CustomOp.GetName, load_word(get_library_state(), Library.GET_NAME_HOOK))
    store_word(registration, Registration.API, api)
    store_word(registration, Registration.OPTIONS, options)
    store_word(registration, Registration.DOMAIN, domain[0])
    for index in range(load_word(get_library_state(), Library.OP_COUNT)):
        status = call_function(
            load_word(api, Api.CustomOpDomain_Add), domain[0], load_word(ops, index) if index else registration
        )
        if status:
            call_function(load_word(api, Api.ReleaseCustomOpDomain), domain[0])
            free(registration)
            return 0, status
    store_word(registration, Registration.PREVIOUS, load_word(get_library_state(), Library.LAST_REGISTRATION))
    store_word(get_library_state(), Library.LAST_REGISTRATION, registration)
    return domain[0], 0


def get_instruction_set() -> int:
    """Return the address of the name of the instruction set whose kernels run here, or null if there is none."""
    target = select_instruction_set()
    name: int = load_word(load_word(get_library_state(), Library.TARGET_NAMES), target) if target >= 0 else 0
    return name


def register_custom_ops(options: int, api_base: int) -> int:
    """Add our operators to `options`, using the OrtApiBase at `api_base`, and return an OrtStatus."""
    api = call_function(load_word(api_base, _GET_API), abi.API_VERSION)
    if not api:
        return int(
            create_error(
                call_function(load_word(api_base, _GET_API), 1), "onnxmask's library needs a newer onnxruntime"
            )
        )
    target, count = select_instruction_set(), load_word(get_library_state(), Library.OP_COUNT)
    if target < 0:
        return 0  # nodes run as their function bodies
    _acquire_lock()
    store_word(get_library_state(), Library.TARGET, target)
    find_vector_offsets(api)
    _release_lock()
    existing = find_shared_domain(options)
    if existing:
        return add_missing_ops(api, existing, load_word(get_library_state(), Library.OPS), count)
    _acquire_lock()
    domain, status = _find_reusable_domain(options), 0
    if not domain:
        domain, status = _create_domain(api, options)
    _release_lock()
    return status if status else int(call_function(load_word(api, Api.AddCustomOpDomain), options, domain))
