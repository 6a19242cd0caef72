"""Loads, stores, fences and addresses."""

from typing import Any

import numpy as np

from harness.numerics import Array
from harness.ptx.flow import Flow
from harness.ptx.grid import grouped
from harness.ptx.layout import CONSTANT, GLOBAL, LOCAL, RANK_SHIFT, SHARED, WORKSPACE
from harness.ptx.memory import EARLIER_LAUNCHES
from harness.ptx.opcodes import Opcode, split
from harness.ptx.order import PLAIN
from harness.ptx.parser import Kernel, registers_in
from harness.ptx.shadow import READ, SPIN, STORE, STRONG_READ, STRONG_WRITE, WRITE, Access
from harness.ptx.state import ANY_TYPE, SCOPES, SPACES, State, operation, space_of, vector, vector_length

CACHE_HINTS = r"L[12]::\w+"
_ACCESS = rf"{SPACES}|{SCOPES}|{CACHE_HINTS}|v[248]|weak|volatile|relaxed|nc|ca|cg|cs|lu|cv|wb|wt"
_STRONG = {"volatile", "relaxed", "acquire", "release"}
_IDLE = (
    "ld",
    "setp",
    "and",
    "or",
    "xor",
    "not",
    "sub",
    "add",
    "mov",
    "cvt",
    "cvta",
    "shr",
    "bra",
    "nanosleep",
    "fence",
)
_FENCES = ("fence", "membar")


def _is_fence(op: Opcode) -> bool:
    return op.name in _FENCES and not op.modifiers & {"proxy", "mbarrier_init", "acquire"}


def releases_to_other_blocks(kernel: Kernel) -> bool:
    opcodes = list(map(split, {each.opcode for each in kernel.instructions}))
    writes = [op for op in opcodes if op.name in ("atom", "red") or (op.name == "st" and op.modifiers & _STRONG)]
    releases = [op for op in writes if op.modifiers & {"release", "acq_rel"}] + list(filter(_is_fence, opcodes))
    return bool(writes) and kernel.fact(_reads_flags) and any(not op.modifiers & {"cta", "cluster"} for op in releases)


def _reads_flags(kernel: Kernel) -> bool:
    flow = kernel.fact(Flow)
    readers = [
        at for at, op in enumerate(flow.ops) if op.name == "atom" or (op.name == "ld" and op.modifiers & _STRONG)
    ]
    return any(flow.readers[name] for at in readers for name in kernel.instructions[at].writes)


def _spins(kernel: Kernel) -> set[int]:
    """The loads in loops that only wait: a turn has no effect and hands nothing on, and the value steers no more."""
    flow, found = kernel.fact(Flow), set()
    for loop in flow.loops:
        written = {name: at for at in reversed(loop) for name in kernel.instructions[at].writes}
        is_idle = all(flow.ops[at].name in _IDLE for at in loop)
        is_fresh = all(written.get(name, -1) < at for at in loop for name in kernel.instructions[at].reads)
        if is_idle and is_fresh:
            found |= {
                at
                for at in loop
                if not any(each > loop.stop for name in kernel.instructions[at].writes for each in flow.readers[name])
            }
    return found


def _guesses(kernel: Kernel) -> set[int]:
    """The loads whose value a compare-and-swap checks. Such a loop is right whatever they return."""
    flow, found = kernel.fact(Flow), set[int]()
    wanted = [
        name for each in kernel.instructions if ".cas" in each.opcode for name in registers_in(each.operands[2:3])
    ]
    while wanted:
        for position in set(flow.writers[wanted.pop()]) - found:
            found.add(position)
            wanted += [] if flow.ops[position].name in ("ld", "atom") else kernel.instructions[position].reads
    return found


class Flags:
    """The clock that each place in memory hands from threads that release it to those that read it."""

    def __init__(self, state: State) -> None:
        self._state, self._clocks = state, dict[tuple[int, int], Array]()
        self.fenced, self.stored = np.zeros((2, state.batch.count), np.int64)

    def _by_place(self, addresses: Array, threads: Array) -> list[tuple[tuple[int, int], Array]]:
        places, domain = self._state.memory.identities(addresses, threads), self._state.setting.domain
        return [
            ((number, place), threads[members][within])
            for place, members in grouped(places)
            for number, within in grouped(threads[members] // domain)
        ]

    def exchange(self, op: Opcode, addresses: Array, *, acquires: bool, releases: bool) -> None:
        """Threads take their turns by number. One acquires also without a fence, as its code waits for the value."""
        order, active = self._state.order, self._state.active
        self._state.has_polled[active] |= acquires
        is_release = bool(op.modifiers & {"release", "acq_rel"})
        gives = releases and (is_release or bool(self.fenced.any()))
        if not self._state.setting.kernel.fact(_reads_flags) or not (self._clocks or gives):
            return
        for key, team in self._by_place(addresses, active):
            for threads in team[:, None] if acquires and gives else [team]:
                if acquires:
                    order.acquire(threads, self._clocks.get(key))
                if gives:
                    clock = order.release(threads) if is_release else self._behind_fences(threads)
                    self._clocks[key] = np.maximum(clock, order.widened(self._clocks.get(key)))
                    order.check_room(len(self._clocks), clock.size)

    def _behind_fences(self, threads: Array) -> Array:
        """What a write that is no release publishes: all that a fence of its own or of another thread has covered."""
        order, domain = self._state.order, self._state.setting.domain
        start, own = threads[0] - threads[0] % domain, threads[self.fenced[threads] > 0]
        clock = order.release(own)
        late = own[self.stored[own] > self.fenced[own]]
        clock[order.columns(PLAIN)[late]] = 0
        clock[:domain] = np.maximum(
            clock[:domain], np.minimum(order.release(threads)[:domain], self.fenced[start:][:domain])
        )
        return clock


@operation("ld ldu", f"{_ACCESS}|acquire", ANY_TYPE)
def _load(state: State, op: Opcode, target: Any, address: Any, policy: Any = None) -> None:
    targets, addresses = vector(target, vector_length(op)), state.addresses(address, space_of(op))
    is_strong = bool(op.modifiers & _STRONG) or state.position in state.setting.kernel.fact(_guesses)
    threads = state.active
    if CONSTANT <= addresses[0] < WORKSPACE and (addresses == addresses[0]).all():
        addresses, threads = addresses[:1], threads[:1]
    access, size = Access(STRONG_READ if is_strong else READ, state.position), op.type.bits // 8 * len(targets)
    if is_strong and state.position in state.setting.kernel.fact(_spins):
        access = access._replace(reduction=SPIN)
    values = state.memory.load(access, addresses, size, threads)
    if is_strong and threads is state.active:
        state.part(Flags).exchange(op, addresses, acquires=True, releases=False)
    state.registers.write_columns(targets, values.view(f"{'i' if op.type.name[0] == 's' else 'u'}{op.type.bits // 8}"))


@operation("st", f"{_ACCESS}|release", ANY_TYPE)
def _store(state: State, op: Opcode, address: Any, source: Any, policy: Any = None) -> None:
    values = state.registers.columns(vector(source, vector_length(op)), op.type)
    addresses, is_strong = state.addresses(address, space_of(op)), bool(op.modifiers & _STRONG)
    access = Access(STRONG_WRITE if is_strong else WRITE, state.position, reduction=STORE)
    state.memory.store(access, addresses, values, state.active)
    if is_strong:
        state.part(Flags).exchange(op, addresses, acquires=False, releases=True)
    elif Flags in state.parts:
        state.part(Flags).stored[state.active[addresses >= SHARED]] = state.order.now


@operation("fence membar", f"{SCOPES}|gl|sc|acq_rel|acquire|release")
def _fence(state: State, op: Opcode) -> None:
    if _is_fence(op):
        state.part(Flags).fenced[state.active] = state.order.now


@operation("fence.proxy.async", SPACES)
def _proxy_fence(state: State, op: Opcode) -> None:
    if "global" not in op:
        state.order.fence_proxy(state.active)


@operation("griddepcontrol.wait")
def _wait_for_earlier_launches(state: State, op: Opcode) -> None:
    state.order.hear(state.active, EARLIER_LAUNCHES)


@operation("cvta", f"to|{SPACES}", "u64")
def _to_or_from_generic(state: State, op: Opcode, target: Any, source: Any) -> None:
    """Each other space has generic addresses already."""
    offset = (-SHARED if "to" in op else SHARED) if space_of(op).startswith("shared") else 0
    state.registers.write(target, state.registers.bits(source, op.type).view(np.int64) + offset)


@operation("isspacep", r"global|local|shared(::cluster)?")
def _is_in_space(state: State, op: Opcode, target: Any, source: Any) -> None:
    windows = {"global": (GLOBAL, 2 * GLOBAL), "local": (LOCAL, CONSTANT)}
    low, high = windows.get(space_of(op), (SHARED, 2 * SHARED))
    addresses = state.registers.each(source, "s64")
    is_own = (addresses - SHARED >> RANK_SHIFT == state.batch.rank[state.active]) | (space_of(op) != "shared")
    state.registers.write(target, (low <= addresses) & (addresses < high) & is_own)


@operation("mapa", "shared::cluster", "u32|u64")
def _in_another_block(state: State, op: Opcode, target: Any, source: Any, rank: Any) -> None:
    kept = state.registers.each(source, op.type.name) & ~(0xFF << RANK_SHIFT)
    state.registers.write(target, kept | (state.registers.each(rank, "u32") & 0xFF) << RANK_SHIFT)
