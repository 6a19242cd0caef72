"""Atomic operations. Threads take their turns by number, and a result that depends on that is inexact."""

from typing import Any

import numpy as np
from numba import njit

from harness.numerics import FORMATS, Array, codes, convert, widen
from harness.ptx.accesses import CACHE_HINTS, Flags
from harness.ptx.errors import malformed
from harness.ptx.floats import finished
from harness.ptx.flow import Flow
from harness.ptx.layout import GLOBAL
from harness.ptx.opcodes import Opcode
from harness.ptx.order import PLAIN
from harness.ptx.parser import registers_in
from harness.ptx.shadow import STRONG_WRITE, Access
from harness.ptx.state import SCOPES, SPACES, State, operation, space_of, vector, vector_length
from harness.ptx.tensor_cores import rounded

_NAMES = ("add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas")
_ADD, _MIN, _MAX, _AND, _OR, _XOR, _INC, _DEC, _EXCH, _CAS = range(len(_NAMES))
_COMMON = f"{SPACES}|{SCOPES}|{CACHE_HINTS}|relaxed|acquire|release|acq_rel"


@njit(cache=True)  # type: ignore[untyped-decorator]
def _integer_turns(name: int, current: Array, slots: Array, given: Array, other: Array, flip: int) -> Array:
    """`flip` is the bit that makes a signed comparison an unsigned one."""
    before = np.empty_like(given)
    for turn in range(slots.size):
        a, b = current[slots[turn]], given[turn]
        is_less = np.uint64(a ^ flip) < np.uint64(b ^ flip)
        results = (
            a + b,
            a if is_less else b,
            b if is_less else a,
            a & b,
            a | b,
            a ^ b,
            a + 1 if is_less else 0,
            a - 1 if a and (is_less or a == b) else b,
            b,
            other[turn] if a == b else a,
        )
        before[turn], current[slots[turn]] = a, results[name]
    return before


@njit(cache=True)  # type: ignore[untyped-decorator]
def _float_turns(current: Array, slots: Array, given: Array, form: tuple[int, int, float], flushes: Array) -> Array:
    before = np.empty_like(given)
    for turn in range(slots.size):
        before[turn] = current[slots[turn]]
        a, b = before[turn], given[turn]
        least = 2.0 ** form[1] if flushes[turn] else 0.0
        total = rounded((a * 0 if abs(a) < least else a) + (b * 0 if abs(b) < least else b), *form, False)
        current[slots[turn]] = total * 0 if abs(total) < least else total
    return before


def reduce(
    state: State, op: Opcode, addresses: Array, given: Array, threads: Array, *, other: Array | None = None,
    is_blind: bool = True, stream: int = PLAIN,
) -> Array:  # fmt: skip
    """What each element of `given` found. `other` is what a compare-and-swap stores; `is_blind` that nobody looks."""
    names = [number for number, name in enumerate(_NAMES) if name in op]
    if len(names) != 1:
        raise op.unknown()
    memory, size, form = state.memory, given.itemsize, FORMATS[op.type.format]
    places = memory.identities(addresses, threads)
    _, first, slots = np.unique(places, return_index=True, return_inverse=True)
    current = memory.peek(state.position, addresses[first], size, threads[first]).view(given.dtype)[:, 0]
    if form.is_float:
        sums, terms = widen(current.view(form.dtype)), widen(given.view(form.dtype))
        if names != [_ADD]:
            raise op.unknown()
        flushes = (addresses >= GLOBAL) & (form.bits == 32)
        found = _float_turns(sums, slots, terms, (form.mantissa, form.min_exponent, float(form.max)), flushes)
        state.setting.sums.add(places, found, terms, form.mantissa)
        current, before = (codes(finished(op, convert(each, form))) for each in (sums, found))
    else:
        values = [each.astype(np.uint64).view(np.int64) for each in (current, given, given if other is None else other)]
        flip = int(np.uint64(form.signed << form.bits - 1).view(np.int64))
        before = _integer_turns(names[0], values[0], slots, values[1], values[2], flip).astype(given.dtype)
        current = values[0].astype(given.dtype)
    reduction = 1 + names[0] + len(_NAMES) * list(FORMATS).index(form.name) if is_blind and names[0] <= _XOR else 0
    memory.has_commuted = False
    memory.store(Access(STRONG_WRITE, state.position, stream, reduction), addresses, current[slots], threads)
    state.setting.sums.is_unordered |= form.is_float and memory.has_commuted
    return np.asarray(before)


@operation("atom.add", f"{_COMMON}|noftz|v[248]", "b?f16(x2)?|f32|f64")
@operation("atom", f"{_COMMON}|{'|'.join(_NAMES)}", "[bsu](16|32|64)")
def _atomic(state: State, op: Opcode, target: Any, address: Any, source: Any, *rest: Any) -> None:
    registers, count, lanes = state.registers, vector_length(op), op.type.lanes
    if len(rest) != ("cas" in op) + ("L2::cache_hint" in op):
        raise malformed(op.text)
    whole = registers.columns(vector(source, count), op.type)
    given, addresses = whole.view(f"u{whole.itemsize // lanes}"), state.addresses(address, space_of(op))
    if int(np.bitwise_or.reduce(addresses)) % given[0].nbytes:
        state.memory.peek(state.position, addresses, given[0].nbytes, state.active)
    is_blind = not any(state.setting.kernel.fact(Flow).readers[name] for name in registers_in(target))
    before = reduce(
        state,
        op,
        (addresses[:, None] + given.itemsize * np.arange(count * lanes)).reshape(-1),
        given.reshape(-1),
        np.repeat(state.active, count * lanes),
        other=registers.columns(rest[:1], op.type)[:, 0] if "cas" in op else None,
        is_blind=is_blind,
    )
    state.part(Flags).exchange(op, addresses, acquires=not is_blind, releases=True)
    if target is not None:
        registers.write_columns(vector(target, count), before.view(whole.dtype).reshape(whole.shape))


@operation("red.add", f"{_COMMON}|noftz|v[248]", "b?f16(x2)?|f32|f64")
@operation("red", f"{_COMMON}|{'|'.join(_NAMES[:_EXCH])}", "[bsu](32|64)")
def _reduction(state: State, op: Opcode, address: Any, source: Any, *rest: Any) -> None:
    _atomic(state, op, None, address, source, *rest)
