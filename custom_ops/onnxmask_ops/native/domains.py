"""Shares our domain with onnxruntime-extensions.

This is the only module that reads the internals of onnxruntime's objects. onnxruntime rejects options that hold two
domains with one name, and has no API that lists them. Their vectors are therefore located by appending to them and
detecting the change, and are read through `safe_read`, which cannot fault. If that fails, nothing is shared, and
onnxruntime reports the name conflict.
"""

import numpy as np

from onnxmask_ops.native.abi import Api, CustomOp, Op
from onnxmask_ops.native.arrays import alloc_stack
from onnxmask_ops.native.ffi import (
    bind_libc,
    bind_string,
    bind_symbol,
    call_function,
    check_status,
    load_word,
    store_word,
)
from onnxmask_ops.native.jit import jit
from onnxmask_ops.native.layout import SYMBOL, Library
from onnxmask_ops.native.safe_read import try_copy, try_load_word
from onnxmask_ops.operators import DOMAIN

get_library_state, get_our_domain_name = bind_symbol(SYMBOL), bind_string(DOMAIN)
_strcmp, _memset = map(bind_libc, ("strcmp", "memset"))
_NAME_BYTES = len(DOMAIN) + 1
_MAX_WORD_COUNT = 1024  # in an object, or in a vector of domains
_FIRST_RETIRED_CHARACTER, _RETIRED_CHARACTER_COUNT = ord("A"), 26


@jit
def _is_same_string(left: int, right: int) -> bool:
    return bool(np.int32(_strcmp(left, right)) == 0)


@jit
def _find_vector_offset(api: int, container: int, append: int, item: int) -> int:
    """Return the word offset of the std::vector in `container`, or 0.

    Each call of the API function `append` advances the vector's end pointer by one word. Its start pointer is the word
    before that.
    """
    index = 0
    while index < _MAX_WORD_COUNT:
        before = try_load_word(container, index)
        if not check_status(api, call_function(load_word(api, append), container, item)):
            return 0
        delta = try_load_word(container, index) - before
        if delta == 8:
            return index - 1
        if delta == 0:  # any other change is a reallocation of the vector
            index += 1
    return 0


@jit
def find_vector_offsets(api: int) -> None:
    """Set `DOMAINS_OFFSET` and `OPS_OFFSET` by probing temporary objects, created through `api`."""
    options, domain = alloc_stack(1, np.int64), alloc_stack(1, np.int64)
    if load_word(get_library_state(), Library.DOMAINS_OFFSET) or not check_status(
        api, call_function(load_word(api, Api.CreateSessionOptions), options)
    ):
        return
    if check_status(api, call_function(load_word(api, Api.CreateCustomOpDomain), get_our_domain_name(), domain)):
        ops_offset = _find_vector_offset(
            api, domain[0], Api.CustomOpDomain_Add, load_word(load_word(get_library_state(), Library.OPS), 0)
        )
        if ops_offset:
            store_word(get_library_state(), Library.OPS_OFFSET, ops_offset)
            store_word(
                get_library_state(),
                Library.DOMAINS_OFFSET,
                _find_vector_offset(api, options[0], Api.AddCustomOpDomain, domain[0]),
            )
        call_function(load_word(api, Api.ReleaseCustomOpDomain), domain[0])
    call_function(load_word(api, Api.ReleaseSessionOptions), options[0])


@jit
def _read_vector(container: int, offset: int) -> tuple[int, int]:
    """Return the data address and the length of the vector at word `offset` of `container`."""
    start = try_load_word(container, offset) if offset else 0
    return start, (try_load_word(container, offset + 1) - start) // 8 if start else 0


@jit
def get_domain_ops(domain: int) -> tuple[int, int]:
    """Return the address and the length of the operator array of `domain`."""
    return _read_vector(domain, load_word(get_library_state(), Library.OPS_OFFSET))


@jit
def _get_domain_name(domain: int) -> int:
    """Return the address of a domain's name, which is its first member, a std::string.

    libstdc++'s strings start with that address. libc++ and MSVC store up to 15 characters in the string itself.
    """
    buffer, pointer = alloc_stack(1, np.int64), try_load_word(domain, 0)
    return pointer if try_copy(buffer.ctypes.data, pointer, 1) else domain


@jit
def _has_our_name(domain: int) -> bool:
    buffer = alloc_stack(_NAME_BYTES, np.uint8)
    text = buffer.ctypes.data
    return (
        try_copy(text, _get_domain_name(domain), _NAME_BYTES)
        and buffer[-1] == 0
        and _is_same_string(text, get_our_domain_name())
    )


@jit
def find_shared_domain(options: int) -> int:
    """Return the first domain in `options` that has the name of ours, or null."""
    start, count = _read_vector(options, load_word(get_library_state(), Library.DOMAINS_OFFSET))
    for index in range(count if count < _MAX_WORD_COUNT else 0):
        if _has_our_name(try_load_word(start, index)):
            return try_load_word(start, index)
    return 0


@jit
def _get_op_name(op: int) -> int:
    get_name = load_word(op, CustomOp.GetName)
    name: int = (
        load_word(op, Op.NAME)
        if get_name == load_word(get_library_state(), Library.GET_NAME_HOOK)
        else call_function(get_name, op)
    )
    return name


@jit
def add_missing_ops(api: int, domain: int, ops: int, count: int) -> int:
    """Add to `domain` those of the `count` operators at `ops` whose names it lacks. Return an OrtStatus from `api`."""
    start, existing_count = get_domain_ops(domain)
    for index in range(count):
        name, is_missing = _get_op_name(load_word(ops, index)), True
        for other in range(existing_count):
            is_missing &= not _is_same_string(name, _get_op_name(load_word(start, other)))
        if is_missing:
            status: int = call_function(load_word(api, Api.CustomOpDomain_Add), domain, load_word(ops, index))
            if status:
                return status
            start = get_domain_ops(domain)[0] if existing_count else 0  # the vector may have moved
    return 0


@jit
def _is_same_library(domain: int, other_domain: int) -> bool:
    """Return whether two distinct domains come from registering one library twice."""
    (ops, count), (other_ops, other_count) = get_domain_ops(domain), get_domain_ops(other_domain)
    if domain == other_domain or not count or not other_count or load_word(ops, 0) != load_word(other_ops, 0):
        return False
    return _is_same_string(_get_domain_name(domain), _get_domain_name(other_domain))


@jit
def merge_domains(api: int, options: int, own_domain: int) -> bool:
    """Resolve name clashes in `options`, from `own_domain` on, and return whether there were any.

    Our operators move into a later domain of the same name. So do those of a library that is registered twice, as
    onnxruntime-extensions is if a program registers it after `onnxmask_ops.register`. A domain cannot be removed from
    the options, so the earlier one gets a new first character. `api` is the OrtApi table.
    """
    start, count = _read_vector(options, load_word(get_library_state(), Library.DOMAINS_OFFSET))
    is_reached, is_merged = False, False
    for index in range(count if count < _MAX_WORD_COUNT else 0):
        domain = try_load_word(start, index)
        is_reached |= domain == own_domain
        for later_index in range(index + 1, count if is_reached else 0):
            later = try_load_word(start, later_index)
            is_ours = domain == own_domain != later and _has_our_name(domain) and _has_our_name(later)
            if is_ours or _is_same_library(domain, later):
                ops, op_count = get_domain_ops(domain)
                check_status(api, add_missing_ops(api, later, ops, op_count))
                _memset(_get_domain_name(domain), _FIRST_RETIRED_CHARACTER + index % _RETIRED_CHARACTER_COUNT, 1)
                is_merged = True
                break
    return is_merged
