"""The threads of one block, or the iterations of a Parallel loop, in lockstep. Races are refused, so that is the
same as one after the other.

TileLang promises a barrier for shared memory between two statements that all threads reach, and none for global memory.
"""

import ast
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from harness.numerics import Array
from harness.sequential.memory import OUTSIDE, PAST_THE_END, READ, WRITE, Buffer, Region
from harness.sequential.values import Value, cast, check_sum, grain, require

# Owners above any thread's number, for work whose thread the compiler chooses.
_STRANGERS = 2**32


def _inside(addresses: Array, values: Array) -> tuple[Array, Array]:
    is_inside = addresses != OUTSIDE
    return addresses[is_inside], values[is_inside]


class Lanes:
    """`team` are the threads at work: the block, or some warp groups. `traits` gathers what the `statement` does."""

    def __init__(self, block: int, threads: int, buffers: list[Buffer]) -> None:
        self.block, self.threads, self.buffers = block, threads, buffers
        self.active = self.team = np.ones(threads, bool)
        self.owners, self.depth = np.arange(threads), 0
        self.statement: ast.stmt = ast.Pass()
        self.traits: set[str] = set()
        # In a turn of a pipelined loop, what has been done to each buffer so far.
        self.turn: set[tuple[Buffer, str]] | None = None
        self._rounds = itertools.count(1)

    @contextmanager
    def changed(self, **values: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)

    def strangers(self, count: int) -> Array:
        return np.arange(count) + _STRANGERS * next(self._rounds)

    @property
    def are_together(self) -> bool:
        return not self.depth and np.array_equal(self.active, self.team)

    def barrier(self, *scopes: str) -> None:
        for buffer in self.buffers:
            if buffer.scope in scopes or self.threads == 1:
                buffer.by_threads.clear()

    def each(self, value: Value) -> Array:
        """For the active lanes."""
        return np.asarray(np.broadcast_to(value.data, self.active.shape)[self.active])

    def uniform(self, value: Value) -> float:
        numbers = self.each(value) if value.data.ndim else value.data[None]
        require(numbers == numbers[:1], "a value differs between threads where it must not")
        return float(numbers[0]) if numbers.size else 0.0

    def load(self, region: Region) -> Array:
        """Of a region that is `by_lane`, with the lanes first."""
        buffer, addresses = region.buffer, self._touch(READ, region)
        found = np.where(addresses == OUTSIDE, 0, buffer.data[addresses])
        require(~np.isnan(found), "it reads what nothing has written")
        if not region.by_lane:
            return found
        spread = np.zeros(region.shape)
        spread[self.active] = found
        return spread

    def store(self, region: Region, data: Array, dtype: str) -> None:
        buffer, addresses = region.buffer, self._touch(WRITE, region)
        data = np.broadcast_to(data, region.shape)
        addresses, data = _inside(addresses, cast(data[self.active] if region.by_lane else data, dtype, buffer.dtype))
        buffer.data[addresses], buffer.magnitudes[addresses] = data, 0
        if region.by_lane and self._is_seen_by_others(buffer) and len(np.unique(addresses)) < addresses.size:
            is_benign = not self.depth and buffer.scope != "shared" and np.array_equal(buffer.data[addresses], data)
            require(is_benign, "two lanes write one element")

    def update(self, region: Region, operation: Any, data: Array) -> None:
        """Atomically, with a NumPy ufunc."""
        buffer, addresses = region.buffer, self._touch(f"atomic {operation.__name__}", region)
        data = np.broadcast_to(data, region.shape)
        addresses, data = _inside(addresses, data[self.active] if region.by_lane else data)
        before = buffer.data[addresses]
        require(~np.isnan(before), "it updates what nothing has written")
        if operation is np.add:
            buffer.step = min(buffer.step, grain(data), grain(before))
            buffer.magnitudes[addresses] = np.maximum(buffer.magnitudes[addresses], np.abs(before))
            np.add.at(buffer.magnitudes, addresses, np.abs(data))
            check_sum(buffer.magnitudes[addresses], buffer.step, buffer.dtype)
        operation.at(buffer.data, addresses, data)

    def _is_seen_by_others(self, buffer: Buffer) -> bool:
        return not buffer.is_private or (self.threads == 1 and buffer.depth < self.depth)

    def _touch(self, kind: str, region: Region) -> Array:
        """Checks an access, and gives its places in the buffer's data."""
        buffer, did = region.buffer, kind.partition(" ")[0]
        (buffer.readers if kind == READ else buffer.writers).add(self.statement)
        if buffer.scope == "global" and kind == READ and buffer.writers - {self.statement}:
            self.traits.add("read global back")
        if self.turn is not None and not buffer.is_private:
            earlier = (each for other, each in self.turn if other is buffer and (each, did) != (READ, READ))
            self.traits.update(f"pipelined {buffer.scope}: {each} then {did}" for each in earlier)
            self.turn.add((buffer, did))
        if not region.by_lane:
            require(self.are_together, "only some threads reach an operation on tiles")
            require(not buffer.is_private or self.threads == 1, "an operation on tiles gets one thread's memory")
            addresses, owners = region.addresses, self.strangers(region.addresses.size).reshape(region.shape)
        else:
            addresses = region.addresses[self.active]
            owners = np.broadcast_to(self.owners[self.active], addresses.T.shape).T
            if buffer.scope not in ("global", "var"):
                self.traits.add(f"{did} {buffer.scope} {'in Parallel' if self.depth else 'by thread'}")
            if not self._is_seen_by_others(buffer):
                return self._private(kind, buffer, addresses)
        if buffer.scope in ("fragment", "reducer"):
            buffer.holders = self.team if buffer.holders is None else buffer.holders
            require(np.array_equal(buffer.holders, self.team), "other threads hold this fragment")
            if region.by_lane and not self.depth:
                is_shared_by_all = self.are_together and np.all(addresses == addresses[:1])
                require(is_shared_by_all, "threads use a fragment each in its own way")
                return addresses
        touched, owners = _inside(addresses, owners)
        buffer.by_threads.note(kind, touched, owners)
        if buffer.scope == "global":
            buffer.by_blocks.note(kind, touched, np.full(touched.size, self.block))
        if touched.size < addresses.size:
            self.traits.add(f"{did} {PAST_THE_END}")
        return addresses

    def _private(self, kind: str, buffer: Buffer, addresses: Array) -> Array:
        if buffer.depth == self.depth:
            return np.asarray((addresses.T + buffer.size * np.flatnonzero(self.active)).T)
        # Which thread has an iteration is the compiler's choice.
        require(kind == READ and not buffer.depth, "a Parallel loop writes one thread's memory")
        copies = buffer.data.reshape(buffer.lanes, -1)[self.team][:, addresses]
        require(copies == copies[0], "a Parallel loop reads what differs between threads")
        return np.asarray(addresses + buffer.size * np.argmax(self.team))
