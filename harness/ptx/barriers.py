"""The numbered barriers of a block, and the barrier of a cluster."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness.core.errors import CrashedError
from harness.numerics import Array
from harness.ptx.errors import HazardError, malformed
from harness.ptx.grid import WARP, grouped
from harness.ptx.opcodes import Opcode
from harness.ptx.order import PLAIN
from harness.ptx.parser import Number
from harness.ptx.state import State, operation, uniform

_BARRIERS = 16


@dataclass
class _Arrivals:
    """`count` is in threads, with each warp as whole. 0 stands for all. `warps` holds the first thread of each."""

    count: int
    position: int
    warps: list[int] = field(default_factory=list)
    stamps: list[tuple[Array, int]] = field(default_factory=list)
    clock: Array | None = None
    waiting: list[Array] = field(default_factory=list)


class _Barriers:
    def __init__(self, state: State) -> None:
        self._state, self._open = state, dict[tuple[int, int], _Arrivals]()
        self._last: dict[tuple[int, int], _Arrivals] = {}
        self.has_arrived, self.may_pass, self.vote = np.zeros((3, state.batch.count), bool)
        self.ayes, self.voters = np.zeros((2, state.batch.count), np.int64)
        # The barrier and its size, of threads that wait for the rest of their warp.
        self.early = np.full((2, state.batch.count), -1)

    def arrive(self, threads: Array, numbers: Array, counts: Array, *, waits: bool) -> None:
        """With all the live threads of each warp."""
        batch, order = self._state.batch, self._state.order
        if (numbers >= _BARRIERS).any() or (counts % WARP).any():
            raise CrashedError("illegal instruction")
        for key, members in grouped(batch.block[threads] * _BARRIERS + numbers):
            count = uniform(counts[members], "the size of a barrier")
            coming = threads[members]
            starts = np.flatnonzero(np.diff(coming - batch.lane[coming], prepend=-1))
            while starts.size:
                arrivals = self._open.setdefault(
                    barrier := divmod(key, _BARRIERS), _Arrivals(count, self._state.position)
                )
                room = max(1, count // WARP - len(arrivals.warps)) if count else starts.size
                part = coming[starts[0] : starts[room] if room < starts.size else None]
                self._check_turn(barrier, part)
                arrivals.warps += (coming - batch.lane[coming])[starts[:room]].tolist()
                arrivals.stamps.append((order.columns(PLAIN)[part], order.now))
                arrivals.clock = order.release(part, arrivals.clock)
                arrivals.waiting += [part] if waits else []
                starts = starts[room:]
                if count and len(arrivals.warps) * WARP >= count:
                    self._open_up(barrier)

    def _check_turn(self, barrier: tuple[int, int], threads: Array) -> None:
        """Threads that need not come after the last ones could have been counted with them."""
        state, last = self._state, self._last.get(barrier)
        if last and last.count and (early := state.order.first_unaware(threads, last.stamps)) is not None:
            raise HazardError(
                "raced",
                f"more threads can meet at barrier {barrier[1]} than the {last.count} that it counts",
                state.memory.who(last.warps[0], "arrives", last.position),
                state.who(early, "arrives"),
            )

    def settle(self) -> None:
        """A thread that has ended counts as having arrived."""
        batch, is_early = self._state.batch, self.early[0] >= 0
        threads = np.flatnonzero(is_early & (batch.lanes_among(batch.all, is_early) == batch.live_lanes))
        numbers, counts = self.early[:, threads]
        self.early[:, threads] = -1
        self.arrive(threads, numbers, counts, waits=True)
        for key, arrivals in list(self._open.items()):
            threads = batch.of_block(key[0])
            absent = list(set(threads[::WARP].tolist()) - set(arrivals.warps))
            fills = (len(arrivals.warps) + len(absent)) * WARP >= arrivals.count
            if arrivals.waiting and fills and not batch.live_lanes[absent].any():
                arrivals.clock = self._state.order.release(threads[~batch.is_live[threads]], arrivals.clock)
                self._open_up(key)

    def _open_up(self, key: tuple[int, int]) -> None:
        arrivals = self._last[key] = self._open.pop(key)
        if arrivals.waiting:
            threads = np.concatenate(arrivals.waiting)
            self._state.order.acquire(threads, arrivals.clock)
            self.may_pass[threads] = True
            self.ayes[threads], self.voters[threads] = self.vote[threads].sum(), threads.size


def _whole_warps(state: State, op: Opcode, *operands: Any) -> Array:
    return np.asarray(state.batch.lanes_among(state.active) == state.batch.live_lanes[state.active])


def _has_opened(state: State, op: Opcode, *operands: Any) -> Array:
    """Without `.aligned`, the lanes of a warp may come by different instructions."""
    barriers, active, registers = state.part(_Barriers), state.active, state.registers
    number, *count = operands[1:-1] if "red" in op else operands
    if len(count) > 1:
        raise malformed(op.text)
    if "red" in op:
        barriers.vote[active] = registers.each(operands[-1], "pred")
    is_new = ~barriers.has_arrived[active]
    for row, operand in enumerate([number, *(count or [Number(0)])]):
        barriers.early[row, active[is_new]] = registers.each(operand, "u32")[is_new]
    barriers.has_arrived[active] = True
    barriers.settle()
    return np.asarray(barriers.may_pass[active])


@operation("bar.sync barrier.sync", "cta|aligned", gate=_has_opened)
def _pass(state: State, op: Opcode, number: Any, count: Any = None) -> None:
    barriers = state.part(_Barriers)
    barriers.has_arrived[state.active] = barriers.may_pass[state.active] = False


@operation("bar.red.popc barrier.red.popc", "cta|aligned", "u32", gate=_has_opened)
@operation("bar.red.and bar.red.or barrier.red.and barrier.red.or", "cta|aligned", "pred", gate=_has_opened)
def _pass_and_count(state: State, op: Opcode, target: Any, number: Any, first: Any, second: Any = None) -> None:
    _pass(state, op, number)
    ayes, voters = state.part(_Barriers).ayes[state.active], state.part(_Barriers).voters[state.active]
    state.registers.write(target, ayes if "popc" in op else ayes == voters if "and" in op else ayes > 0)


@operation("bar.arrive barrier.arrive", "cta|aligned", gate=_whole_warps)
def _arrive(state: State, op: Opcode, number: Any, count: Any) -> None:
    numbers, counts = (state.registers.each(each, "u32") for each in (number, count))
    state.part(_Barriers).arrive(state.active, numbers, counts, waits=False)


class _ClusterBarriers:
    def __init__(self, state: State) -> None:
        self.arrivals = np.zeros(state.batch.count, np.int64)
        self.clocks: dict[tuple[int, int], Array] = {}

    def by_phase(self, state: State) -> list[tuple[tuple[int, int], Array]]:
        keys = self.arrivals[state.active] * state.batch.count + state.active // state.batch.grid.cluster_threads
        return [(divmod(key, state.batch.count), state.active[members]) for key, members in grouped(keys)]


@operation("barrier.cluster.arrive", "aligned|release|relaxed")
def _arrive_in_cluster(state: State, op: Opcode) -> None:
    """A relaxed arrival orders accesses too: kernels rely on that, after a fence of their own."""
    barriers = state.part(_ClusterBarriers)
    barriers.arrivals[state.active] += 1
    for (phase, cluster), threads in barriers.by_phase(state):
        barriers.clocks[phase, cluster] = state.order.release(threads, barriers.clocks.get((phase, cluster)))
        barriers.clocks.pop((phase - 2, cluster), None)


def _all_have_arrived(state: State, op: Opcode) -> Array:
    arrivals, size = state.part(_ClusterBarriers).arrivals, state.batch.grid.cluster_threads
    least = np.where(state.batch.is_live, arrivals, arrivals.max()).reshape(-1, size).min(1)
    return np.asarray((least[state.active // size] >= arrivals[state.active]) & (arrivals[state.active] > 0))


@operation("barrier.cluster.wait", "aligned|acquire", gate=_all_have_arrived)
def _wait_in_cluster(state: State, op: Opcode) -> None:
    barriers = state.part(_ClusterBarriers)
    for key, threads in barriers.by_phase(state):
        state.order.acquire(threads, barriers.clocks.get(key))
