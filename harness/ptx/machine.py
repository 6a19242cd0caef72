"""Runs a launch: batch after batch of blocks, and in each all the threads that are at one instruction together."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from harness.core import Launch
from harness.core.errors import CrashedError
from harness.numerics import Array
from harness.ptx import accesses, arithmetic, assembler, atomics, barriers, copies, matrices, warps  # noqa: F401  (they fill the table)
from harness.ptx.doubts import Doubts
from harness.ptx.errors import TOO_SLOW, HazardError, UnmodelledError, malformed
from harness.ptx.grid import Batch, Grid
from harness.ptx.layout import Layout, Region
from harness.ptx.opcodes import TYPES, Opcode, semantics_of, split
from harness.ptx.parser import Instruction, Kernel
from harness.ptx.racy_reads import RacyReads, Taint, with_more
from harness.ptx.shadow import Shadow
from harness.ptx.state import Setting, State, operation_of

MAX_THREADS = 1 << 26
MAX_STEPS = 2_000_000
MAX_THREAD_STEPS = 1 << 34
# Blocks that synchronise with each other run as one batch, and each clock then has a column for every thread.
_MAX_SYNCHRONISING_THREADS = 1 << 15
_BATCH_THREADS, _BATCH_REGISTERS, _BATCH_BYTES = 1 << 16, 1 << 25, 1 << 24
_ENDS, _BRANCHES = ("ret", "exit"), ("bra", "bra.uni")
_WARP_GATES = (warps.members_are_here, matrices.whole_warps, matrices.whole_warpgroups)


class Step(NamedTuple):
    """An instruction that is ready to run. One that steers threads has no `function`."""

    instruction: Instruction
    op: Opcode
    function: Callable[..., None] | None
    gate: Callable[..., Array] | None = None


def steps_of(kernel: Kernel) -> list[Step]:
    """Raises for any instruction that is not modelled, also if no thread would reach it."""

    def step(each: Instruction) -> Step:
        row = operation_of(op := split(each.opcode))
        if each.opcode in _BRANCHES and (len(each.operands) != 1 or each.operands[0] not in kernel.labels):
            raise UnmodelledError("its PTX branches to no label")
        if each.opcode in (*_ENDS, *_BRANCHES, "trap"):
            return Step(each, op, None)
        if not (row.takes(len(each.operands)) if row else semantics_of(op) and each.operands):
            raise malformed(op.text)
        return Step(each, op, row.function, row.gate) if row else Step(each, op, arithmetic.compute)

    return list(map(step, kernel.instructions))


def simulate(
    kernel: Kernel,
    launch: Launch,
    parameters: Sequence[bytes],
    block: Array,
    buffers: Sequence[Region],
    sm: int,
    doubts: Doubts,
    unfinished: Sequence[Shadow] = (),
) -> Layout:
    """`block` is the global memory. Raises HazardError, CrashedError or UnmodelledError if there is no result."""
    kernel, before = kernel.fact(assembler.as_assembled), block.copy()
    followed: RacyReads = {}
    while True:
        layout = Layout(kernel, block, buffers, parameters, launch.shared_bytes)
        layout.followed, layout.unfinished = followed, unfinished
        try:
            _run(kernel, launch, layout, sm, doubts)
        except (HazardError, CrashedError, UnmodelledError):
            # It may have come of a race that this run was the first to meet.
            if (more := with_more(followed, layout.racy_reads)) is None:
                raise
        else:
            if (more := with_more(followed, layout.racy_reads)) is None:
                return layout
        block[:], followed = before, more


def _run(kernel: Kernel, launch: Launch, layout: Layout, sm: int, doubts: Doubts) -> None:
    if sm >= 90 and kernel.fact(assembler.drops_a_negation):
        raise UnmodelledError("ptxas is known to miscompile a chain of integer extremes with a negated operand")
    steps, grid = kernel.fact(steps_of), Grid(launch.grid, launch.block, launch.cluster or (1, 1, 1))
    if not 0 < grid.threads <= MAX_THREADS:
        raise UnmodelledError(f"it has {grid.threads:,} threads")
    is_joined = kernel.fact(accesses.releases_to_other_blocks)
    is_one_domain = is_joined and grid.threads <= _MAX_SYNCHRONISING_THREADS
    domain = grid.threads if is_one_domain else grid.cluster_threads
    setting = Setting(kernel, layout, sm, domain, launch.shared_bytes, launch.is_cooperative, doubts)
    bytes_each = 1 + layout.frame_bytes + layout.shared_bytes // grid.block_threads
    if bytes_each * domain > 1 << 30:
        raise UnmodelledError("it needs too much local memory")
    most = min(_BATCH_THREADS, _BATCH_REGISTERS // (1 + len(steps)), _BATCH_BYTES // bytes_each)
    size, work = max(1, most // domain) * domain, 0
    with np.errstate(all="ignore"):
        for first in range(0, grid.threads, size):
            batch = Batch(grid, first, min(size, grid.threads - first), is_cut_off=is_joined and not is_one_domain)
            taint = Taint(layout.followed, first, batch.count) if layout.followed else None
            work = _Scheduler(State(setting, batch), steps, taint).run(work)
        if setting.sums.depend_on_order():
            doubts.doubt("its result depends on the order of its floating-point atomics")


class _Scheduler:
    """Of the threads that are ready, those at the earliest instruction go first, so that branches join again.

    Threads are held at a gate that does not let them pass. Those that poll in a loop stand aside after each turn.
    """

    def __init__(self, state: State, steps: list[Step], taint: Taint | None) -> None:
        self._state, self._steps, self._taint = state, steps, taint
        self._ready: dict[int, Array] = {0: state.batch.all}
        self._held: dict[int, Array] = {}
        self._polling: dict[int, Array] = {}
        self._changes, self._idle_turns, self._earlier = -1, 0, list[dict[Any, Any]]()

    def _park(self, queue: dict[int, Array], position: int, threads: Array) -> None:
        if threads.size:
            if (there := queue.get(position)) is not None:
                threads = np.sort(np.concatenate([there, threads]), kind="stable")
            queue[position] = self._state.batch.all if threads.size == self._state.batch.count else threads

    def run(self, work: int) -> int:
        """Gives the steps of all threads, added to `work`."""
        state, has_moved = self._state, False
        while self._ready or self._held or self._polling:
            if not self._ready:
                if self._held and has_moved:
                    self._ready, self._held, has_moved = self._held, {}, False
                else:
                    self._resume_polling()
            state.position = position = min(self._ready)
            if position in self._held:
                self._park(self._ready, position, self._held.pop(position))
            threads = self._ready.pop(position)
            state.order.now, work = state.order.now + 1, work + threads.size
            if state.order.now > MAX_STEPS or work > MAX_THREAD_STEPS:
                raise UnmodelledError("it runs past the simulator's step limit")
            if time.monotonic() > state.setting.doubts.deadline:
                raise UnmodelledError(TOO_SLOW)
            if position == len(self._steps):
                state.batch.end(threads)
                has_moved = True
            else:
                has_moved |= self._step(position, threads)
        state.memory.check_visits()
        return work

    def _step(self, position: int, threads: Array) -> bool:
        """Whether any thread has moved on."""
        state, registers = self._state, self._state.registers
        each, op, function, gate = self._steps[position]
        registers.active, skipping, held = threads, threads[:0], threads[:0]
        if each.guard is not None and not (holds := registers.bits(each.guard, TYPES["pred"])).all():
            holds = np.broadcast_to(holds, threads.shape)
            registers.active, skipping = threads[holds], threads[~holds] if holds.any() else threads
        if self._taint:
            self._taint.forbid(self._taint.of(each.guard, threads))
        if gate and state.active.size and not (passes := gate(state, op, *each.operands)).all():
            registers.active, held = state.active[passes], state.active[~passes] if passes.any() else state.active
            self._park(self._held, position, held)
        if state.active.size and function:
            if self._taint:
                self._follow(self._taint, each, op)
            if (accumulators := state.parts.get(matrices.Accumulators)) and accumulators.in_flight:
                accumulators.check(each)
            function(state, op, *each.operands)
        elif state.active.size:
            self._steer(position, each)
        if function and not held.size:
            self._park(self._ready, position + 1, threads)
        else:
            self._park(self._ready, position + 1, skipping)
            self._park(self._ready, position + 1, state.active if function else threads[:0])
        return held.size < threads.size

    def _follow(self, taint: Taint, each: Instruction, op: Opcode) -> None:
        """A value is used once it steers a thread, or leaves the registers."""
        state, active, given = self._state, self._state.active, each.operands[bool(each.writes) :]
        sources = taint.of(given, active)
        if op.name == "selp" and len(given) == 3:
            first, second, chooser = (taint.of(part, active) for part in given)
            sources = np.maximum(chooser, np.where(state.registers.each(given[2], "pred"), first, second))
        elif op.name in ("shfl", "redux", "vote") and given:
            sources = np.maximum(taint.of(given[1:], active), warps.reach(state, op, each.operands, sources))
        elif op.name != "mov" and operation_of(op):
            taint.forbid(sources)
        taint.write(each.writes, active, sources, state.position)

    def _steer(self, position: int, each: Instruction) -> None:
        state, threads = self._state, self._state.active
        if each.opcode == "trap":
            raise CrashedError("trap")
        if each.opcode in _ENDS:
            state.batch.end(threads)
            return
        target = state.setting.kernel.labels[each.operands[0]]
        is_polling = target <= position and state.has_polled[threads].any()
        if is_polling:
            state.has_polled[threads] = False
        self._park(self._polling if is_polling else self._ready, target, threads)

    def _resume_polling(self) -> None:
        """If all is as it was some turns ago, it will be so for ever."""
        state = self._state
        self._idle_turns = self._idle_turns + 1 if state.memory.changes == self._changes else 0
        self._changes = state.memory.changes
        if self._idle_turns or not self._polling:
            values = {name: each.values for name, each in state.registers.held.items()}
            now: list[dict[Any, Any]] = [dict(self._polling), dict(self._held), values]
            if not self._polling or (self._idle_turns > 1 and all(map(_are_equal, now, self._earlier))):
                raise self._deadlock()
            if self._idle_turns.bit_count() == 1:
                self._earlier = now
        self._ready, self._polling = self._polling, {}

    def _deadlock(self) -> Exception:
        state, grid = self._state, self._state.batch.grid
        stuck = [self._steps[each].op.text for each in self._held if self._steps[each].gate in _WARP_GATES]
        if stuck and not self._polling:
            return UnmodelledError(f"only some of the threads that must take part reach {stuck[0]}")
        if self._polling and accesses.Flags in state.parts and state.batch.count < grid.threads:
            return UnmodelledError("its blocks wait for each other, and are too many to run side by side")
        waiting = sorted((self._held | self._polling).items())
        lines = [state.memory.who(int(threads[0]), "waits", position) for position, threads in waiting[:4]]
        return HazardError("deadlocked", "no thread can go on", *lines)


def _are_equal(a: dict[Any, Array], b: dict[Any, Array]) -> bool:
    return a.keys() == b.keys() and all(a[key] is b[key] or np.array_equal(a[key], b[key]) for key in a)
