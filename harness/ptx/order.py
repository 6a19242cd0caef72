"""Happens-before, by vector clocks.

A clock has a column for each agent, and says up to which step that agent's accesses are known to be over. A thread is
several agents, one for each stream of accesses that completes on its own. Threads share rows of clocks, which never
change, and each keeps apart how far its own streams are done.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from harness.numerics import Array
from harness.ptx.errors import UnmodelledError
from harness.ptx.grid import WARP, Batch, grouped

# FENCED is PLAIN as the async proxy sees it. The agents of SIGNALLED are mbarriers.
PLAIN, FENCED, MATRIX_LOAD, COPY, BULK_READ, BULK_WRITE, WGMMA, SIGNALLED = range(8)
_THREADS_OF_AN_AGENT = {MATRIX_LOAD: 32, WGMMA: 128}
_MAX_CLOCK_ENTRIES = 1 << 28
_MAX_PENDING_GROUPS = 32


class Knowledge(NamedTuple):
    """For compiled code. A domain is a run of threads that can synchronise, and has its own meaning for a column."""

    rows: Array
    views: Array
    columns: Array
    done: Array
    domain_starts: Array
    domain: int
    first: int
    now: int


class Order:
    def __init__(self, batch: Batch, domain: int) -> None:
        self.now, self._batch, self._domain = 0, batch, domain
        self._rows, self._row_count, self._width = np.zeros((16, 0), np.int32), 1, 0
        self._views = np.zeros(batch.count, np.int32)
        self._starts = batch.all - batch.all % domain
        self._columns = np.full((SIGNALLED + 1, batch.count), -1, np.int32)
        self._done = np.zeros((SIGNALLED + 1, batch.count), np.int32)
        self._done[[PLAIN, MATRIX_LOAD]] = np.iinfo(np.int32).max
        self._commits: dict[int, Array] = {}
        self._named_columns: dict[object, int] = {}
        self.columns(PLAIN)

    @property
    def knowledge(self) -> Knowledge:
        arrays = self._rows, self._views, self._columns, self._done, self._starts
        return Knowledge(*arrays, self._domain, self._batch.first, self.now)

    def _widen(self, count: int) -> int:
        self._width += count
        if self._width > self._rows.shape[1]:
            self._resize(len(self._rows), self._width + 16)
        return self._width - count

    @staticmethod
    def check_room(height: int, width: int) -> None:
        if height * width > _MAX_CLOCK_ENTRIES:
            raise UnmodelledError("its threads synchronise in more ways than the simulator can keep apart")

    def _resize(self, height: int, width: int) -> None:
        self.check_room(height, width)
        rows = np.zeros((height, width), np.int32)
        rows[: self._row_count, : self._rows.shape[1]] = self._rows[: self._row_count]
        self._rows = rows

    def columns(self, stream: int) -> Array:
        """Of each thread."""
        if self._columns[stream, 0] < 0:
            leaders = self._batch.all - self._batch.in_block % _THREADS_OF_AN_AGENT.get(stream, 1)
            self._columns[stream] = self._widen(self._domain) + leaders - self._starts
        return np.asarray(self._columns[stream])

    def named_column(self, name: object) -> int:
        if name not in self._named_columns:
            self._named_columns[name] = self._widen(1)
        return self._named_columns[name]

    def _make_room(self, count: int) -> None:
        if self._row_count + count > len(self._rows):
            used, views = np.unique(self._views, return_inverse=True)
            self._rows[: used.size], self._views[:], self._row_count = self._rows[used], views, used.size
            if 2 * (used.size + count) > len(self._rows):
                self._resize(3 * (used.size + count), self._rows.shape[1])

    def widened(self, clock: Array | None) -> Array:
        """A copy, with all the columns that there are by now."""
        made = np.zeros(self._rows.shape[1], np.int32)
        if clock is not None:
            made[: clock.size] = clock
        return made

    def release(self, threads: Array, clock: Array | None = None) -> Array:
        """`clock`, joined with all that these threads of one domain know."""
        clock = self.widened(clock)
        _gather(self.knowledge, threads, clock)
        return clock

    def acquire(self, threads: Array, clock: Array | None) -> None:
        if clock is not None:
            rows = self._own_rows(threads)
            np.maximum(rows[:, : clock.size], clock, out=rows[:, : clock.size])

    def _own_rows(self, threads: Array) -> Array:
        """Gives the threads copies of their rows, for the caller to change."""
        views = self._views[threads]
        is_one = bool((views == views[0]).all())
        self._make_room(1 if is_one else np.unique(views).size)
        old, places = (self._views[threads[:1]], 0) if is_one else np.unique(self._views[threads], return_inverse=True)
        start, self._row_count = self._row_count, self._row_count + old.size
        self._rows[start : self._row_count], self._views[threads] = self._rows[old], start + places
        return self._rows[start : self._row_count]

    def meet(self, threads: Array, keys: Array) -> None:
        """Each run of threads with one key learns all that its members know."""
        bounds = np.flatnonzero(np.diff(keys, prepend=-1, append=-1))
        self._make_room(bounds.size - 1)
        _meet(self.knowledge, threads, bounds, self._row_count)
        self._row_count += bounds.size - 1

    def knows(self, threads: Array, other: int, time: int) -> Array:
        """Whether each has heard of what another thread of its domain did at that step."""
        return np.asarray((threads == other) | (self._rows[self._views[threads], self._columns[PLAIN, other]] > time))

    def hear(self, threads: Array, news: str) -> None:
        column = self.named_column(news)
        self._own_rows(threads)[:, column] = 1

    def has_heard(self, threads: Array, news: str) -> Array:
        column = self.named_column(news)
        return np.asarray(self._rows[self._views[threads], column] > 0)

    def first_unaware(self, threads: Array, stamps: list[tuple[Array, int]]) -> int | None:
        """One that has not heard of all these: the columns of some agents, and a step. A warp knows of itself."""
        columns = np.concatenate([each for each, _ in stamps])
        times = np.concatenate([np.full(each.size, time) for each, time in stamps])
        for view, members in grouped(self._views[threads]):
            if (unknown := columns[self._rows[view, columns] <= times]).size:
                starts = self._columns[PLAIN, threads[members]] - self._batch.lane[threads[members]]
                if (is_unaware := (unknown.min() < starts) | (unknown.max() >= starts + WARP)).any():
                    return int(threads[members][np.argmax(is_unaware)])
        return None

    def views(self, threads: Array) -> Array:
        """Threads of one view know the same of all others."""
        return np.asarray(self._views[threads])

    def fence_proxy(self, threads: Array) -> None:
        start = self.columns(FENCED)[0]
        rows = self._own_rows(threads)
        rows[:, start : start + self._domain] = rows[:, : self._domain]
        self._done[FENCED, threads] = self.now

    def commit(self, stream: int, threads: Array) -> None:
        if stream not in self._commits:
            self._commits[stream] = np.zeros((self._batch.count, _MAX_PENDING_GROUPS), np.int32)
        commits = self._commits[stream]
        commits[threads, 1:] = commits[threads, :-1]
        commits[threads, 0] = self.now

    def wait(self, stream: int, threads: Array, pending: int) -> None:
        """For all but the latest groups."""
        if not 0 <= pending < _MAX_PENDING_GROUPS:
            raise UnmodelledError(f"it leaves {pending} groups of operations pending")
        if stream in self._commits:
            done = self.done(stream)
            done[threads] = np.maximum(done[threads], self._commits[stream][threads, pending])

    def done(self, stream: int) -> Array:
        return np.asarray(self._done[stream])


@njit(cache=True)  # type: ignore[untyped-decorator]
def _gather(known: Any, threads: Array, clock: Array) -> None:
    view = -1
    for thread in threads:
        if known.views[thread] != view:
            view = known.views[thread]
            for column in range(clock.size):
                clock[column] = max(clock[column], known.rows[view, column])
        for stream in range(len(known.columns)):
            column = known.columns[stream, thread]
            if column >= 0:
                clock[column] = max(clock[column], min(known.done[stream, thread], known.now + 1))


@njit(cache=True)  # type: ignore[untyped-decorator]
def _meet(known: Any, threads: Array, bounds: Array, first_row: int) -> None:
    for group in range(bounds.size - 1):
        members, row = threads[bounds[group] : bounds[group + 1]], known.rows[first_row + group]
        row[:] = 0
        _gather(known, members, row)
        for thread in members:
            known.views[thread] = first_row + group
