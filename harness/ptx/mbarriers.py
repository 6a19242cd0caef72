"""mbarriers: they count arrivals and bytes, and hand on a clock with each phase."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness.numerics import Array
from harness.ptx.errors import HazardError, UnmodelledError
from harness.ptx.grid import grouped
from harness.ptx.opcodes import Opcode
from harness.ptx.order import COPY, PLAIN
from harness.ptx.shadow import WRITE, Access
from harness.ptx.state import SCOPES, SPACES, State, operation, space_of

_COMMON = f"{SPACES}|{SCOPES}|relaxed|release|acquire"


# What its eight bytes hold, as long as nothing overwrites them.
_SEAL = 0x7265_6972_7261_626D


@dataclass
class Mbarrier:
    """`made` is the thread, step and instruction that initialised it. `column` stamps the copies that signal it.

    `stamps` are the arrivals and copies of this phase, and `asked` the last phase that each thread has asked in.
    """

    offset: int
    count: int
    pending: int
    made: tuple[int, int, int]
    column: int
    asked: Array
    phase: int = 0
    bytes_due: int = 0
    gathered: Array | None = None
    handed_on: Array | None = None
    stamps: list[tuple[Array, int]] = field(default_factory=list)
    last_stamps: list[tuple[Array, int]] = field(default_factory=list)

    def count_in(self, state: State, threads: Array, columns: Array) -> None:
        """Threads that need not come after the last phase could have been counted in it."""
        if self.last_stamps and (early := state.order.first_unaware(threads, self.last_stamps)) is not None:
            cause = f"nothing keeps the phases of the mbarrier at {state.memory.shared_place(self.offset)} apart"
            raise HazardError("raced", cause, state.who(early, "may count towards the last one"))
        self.stamps.append((columns, state.order.now))

    def settle(self) -> None:
        if self.pending == self.bytes_due == 0:
            self.phase, self.pending, self.handed_on = self.phase + 1, self.count, self.gathered
            self.stamps, self.last_stamps = [], self.stamps


class Mbarriers:
    def __init__(self, state: State) -> None:
        self._state, self._made = state, dict[int, Mbarrier]()

    def _grouped(self, addresses: Array, threads: Array) -> Iterator[tuple[int, Array]]:
        return grouped(self._state.memory.shared_offsets(self._state.position, addresses, 8, threads))

    def make(self, addresses: Array, counts: Array) -> None:
        state, cluster_threads = self._state, self._state.batch.grid.cluster_threads
        state.memory.store(Access(WRITE, state.position), addresses, np.full(addresses.size, _SEAL), state.active)
        for offset, members in self._grouped(addresses, state.active):
            block, place = divmod(offset, state.setting.layout.shared_bytes)
            column = state.order.named_column((block % (state.setting.domain // state.batch.grid.block_threads), place))
            count, made = int(counts[members[0]]), (int(state.active[members[0]]), state.order.now, state.position)
            self._made[offset] = Mbarrier(offset, count, count, made, column, np.zeros(cluster_threads, np.int32))

    def at(self, addresses: Array, threads: Array) -> Iterator[tuple[Mbarrier, Array]]:
        """Each, with the places among `threads` of those that use it."""
        state = self._state
        for offset, members in self._grouped(addresses, threads):
            barrier, users = self._made.get(offset), threads[members]
            if barrier is None or state.memory.shared_word(offset) != _SEAL:
                place = state.memory.shared_place(offset)
                raise HazardError("uninitialised", f"no mbarrier is at {place}", state.who(int(users[0]), "uses it"))
            maker, time, position = barrier.made
            if not (knows := state.order.knows(users, maker, time)).all():
                raise HazardError(
                    "raced",
                    f"nothing orders two accesses to the mbarrier at {state.memory.shared_place(offset)}",
                    state.memory.who(maker, "initialises it", position),
                    state.who(int(users[np.argmin(knows)]), "uses it"),
                )
            yield barrier, members

    def signal(self, addresses: Array, threads: Array, sizes: Array) -> Array:
        """Copies of these sizes are done. Gives the column that stamps the accesses of each."""
        order, columns = self._state.order, np.empty(threads.size, np.int32)
        for barrier, members in self.at(addresses, threads):
            # A copy ends after it was begun.
            barrier.gathered = order.release(threads[members], barrier.gathered)
            barrier.gathered[barrier.column], columns[members] = order.now + 1, barrier.column
            for member, size in zip(members, sizes[members].tolist(), strict=True):
                barrier.count_in(self._state, threads[member : member + 1], np.array([barrier.column]))
                barrier.bytes_due -= size
                barrier.settle()
        self._state.memory.changes += 1
        return columns


@operation("mbarrier.init", SPACES, "b64")
def _initialise(state: State, op: Opcode, address: Any, count: Any) -> None:
    state.part(Mbarriers).make(state.addresses(address, space_of(op)), state.registers.each(count, "u32"))


@operation("mbarrier.inval", SPACES, "b64")
def _invalidate(state: State, op: Opcode, address: Any) -> None:
    """Its memory is free for other uses anyway."""


@operation("mbarrier.expect_tx", _COMMON, "b64")
def _expect(state: State, op: Opcode, address: Any, size: Any) -> None:
    sizes = state.registers.each(size, "u32")
    for barrier, members in state.part(Mbarriers).at(state.addresses(address, space_of(op)), state.active):
        barrier.bytes_due += int(sizes[members].sum())
        barrier.settle()


def _count_down(state: State, barrier: Mbarrier, threads: Array, counts: Array, sizes: Array) -> Array:
    """The phase in which each arrived."""
    phases, start = np.empty(threads.size, np.int64), 0
    state.memory.changes += 1
    while start < threads.size:
        stop = start + int(np.searchsorted(np.cumsum(counts[start:]), barrier.pending, "right"))
        if stop == start:
            raise UnmodelledError("more threads arrive at an mbarrier than it waits for")
        part, start = slice(start, stop), stop
        barrier.count_in(state, threads[part], state.order.columns(PLAIN)[threads[part]])
        barrier.gathered, phases[part] = state.order.release(threads[part], barrier.gathered), barrier.phase
        barrier.pending -= int(counts[part].sum())
        barrier.bytes_due += int(sizes[part].sum())
        barrier.settle()
    return phases


@operation("mbarrier.arrive", f"{_COMMON}|expect_tx|noComplete", "b64")
def _arrive(state: State, op: Opcode, target: Any, address: Any, amount: Any = None) -> None:
    active, ones = state.active, np.ones(state.active.size, np.int64)
    amounts, phases = ones if amount is None else state.registers.each(amount, "u32"), ones.copy()
    counts, sizes = (ones, amounts) if "expect_tx" in op else (amounts, 0 * ones)
    for barrier, members in state.part(Mbarriers).at(state.addresses(address, space_of(op)), active):
        phases[members] = _count_down(state, barrier, active[members], counts[members], sizes[members])
    state.registers.write(target, phases)


@operation("cp.async.mbarrier.arrive", f"{SPACES}|noinc", "b64")
def _arrive_after_copies(state: State, op: Opcode, address: Any) -> None:
    order, columns = state.order, state.order.columns(COPY)
    for barrier, members in state.part(Mbarriers).at(state.addresses(address, space_of(op)), state.active):
        threads, barrier.gathered = state.active[members], order.widened(barrier.gathered)
        barrier.gathered[columns[threads]] = order.now
        if "noinc" in op:
            _count_down(state, barrier, threads, np.ones_like(threads), np.zeros_like(threads))


@operation("mbarrier.try_wait mbarrier.test_wait", f"{_COMMON}|parity", "b64")
def _test(state: State, op: Opcode, target: Any, address: Any, phase: Any, patience: Any = None) -> None:
    active, awaited = state.active, state.registers.each(phase, "u32") & 1
    is_over = np.empty(active.size, bool)
    for barrier, members in state.part(Mbarriers).at(state.addresses(address, space_of(op)), active):
        # Copies are done at once here. So that a single look cannot pass for a wait, each thread's first one fails.
        seats = active[members] % barrier.asked.size
        has_asked, barrier.asked[seats] = barrier.asked[seats] == barrier.phase, barrier.phase
        state.memory.changes += not has_asked.all()
        is_over[members] = passes = has_asked & (awaited[members] != barrier.phase & 1)
        if passes.any():
            state.order.acquire(active[members[passes]], barrier.handed_on)
    state.has_polled[active[~is_over]] = True
    state.registers.write(target, is_over)
