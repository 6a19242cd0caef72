"""Moves bytes to and from a memory, and remembers who touched each of them, so that unordered accesses show."""

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from harness.numerics import Array
from harness.ptx.errors import UnmodelledError
from harness.ptx.order import FENCED, PLAIN, Knowledge

# Strong accesses are the atomic and volatile ones, which do not race with each other.
READ, WRITE, STRONG_READ, STRONG_WRITE = range(4)
# The fields of a record. Those of one kind and one granule make a list, the newest first.
NEXT, TIME, COLUMN, THREAD, POSITION, STREAM, REDUCTION = range(7)
# What `access` reports. Of a race: which access, at which offset, and the record and kind that it met.
RACER, OFFSET, RECORD, KIND, BLANK, CHANGED, ORDER_MATTERS, COMMUTED = range(8)
_FREE, _USED = range(2)
_MAX_RECORDS = 1 << 27


class Access(NamedTuple):
    """`position` is the instruction's. Strong writes of one `reduction` commute, unless that is 0.

    With `needs_fence` it goes through the async proxy, which sees a plain write only after a proxy fence.
    """

    kind: int
    position: int
    stream: int = PLAIN
    reduction: int = 0
    needs_fence: bool = False


class Shadow:
    """A granule is as wide as the narrowest write so far."""

    def __init__(self, data: Array) -> None:
        self.data, self._grain = data, 16
        self._heads = np.zeros((data.size // self._grain + 1, 4), np.int32)
        self.records, self._pool = np.zeros((1024, 7), np.int32), np.array([0, 1])

    def access(
        self, access: Access, offsets: Array, values: Array, threads: Array, columns: Array, knowledge: Knowledge
    ) -> Array:
        """Reads into or writes from the rows of `values`. `columns` are those whose time stamps each access."""
        size = values.shape[1]
        if access.kind in (WRITE, STRONG_WRITE) and size < self._grain:
            factor, self._grain = self._grain // size, size
            self._reserve(int(self._pool[_USED]) * (factor - 1))
            finer = np.zeros((len(self._heads) * factor, 4), np.int32)
            _split(self._heads, finer, self.records, self._pool)
            self._heads = finer
        self._reserve(offsets.size * -(-size // self._grain))
        report, state = np.array([-1, 0, 0, 0, -1, 0, 0, 0]), (self.data, self._heads, self.records, self._pool)
        _access(state, self._grain, access, offsets, values, threads, columns, knowledge, report)
        return report

    def is_written(self, start: int, stop: int) -> bool:
        heads = self._heads[start // self._grain : -(-stop // self._grain)]
        return bool((heads[:, WRITE] | heads[:, STRONG_WRITE]).all())

    def _reserve(self, count: int) -> None:
        used = int(self._pool[_USED])
        if used + count > _MAX_RECORDS:
            raise UnmodelledError("it makes more accesses than the simulator can keep apart")
        if used + count > len(self.records):
            records = np.zeros((2 * (used + count), 7), np.int32)
            records[:used] = self.records[:used]
            self.records = records


def _compiled(function: Any) -> Any:
    # They allocate nothing, and counting references to their arrays would take most of their time.
    return njit(cache=True, _nrt=False, error_model="numpy")(function)


@_compiled
def _take(records: Array, pool: Array) -> Any:
    record = pool[_FREE]
    if record:
        pool[_FREE] = records[record, NEXT]
        return record
    pool[_USED] += 1
    return pool[_USED] - 1


@_compiled
def _drop_head(heads: Array, granule: int, kind: int, records: Array, pool: Array) -> None:
    record = heads[granule, kind]
    heads[granule, kind], records[record, NEXT] = records[record, NEXT], pool[_FREE]
    pool[_FREE] = record


@_compiled
def _split(heads: Array, finer: Array, records: Array, pool: Array) -> None:
    factor = len(finer) // len(heads)
    for granule in range(len(heads)):
        for kind in range(4):
            for part in range(granule * factor, (granule + 1) * factor if heads[granule, kind] else 0):
                record = heads[granule, kind]
                if part == granule * factor:
                    finer[part, kind], record = record, 0
                while record:
                    copy = _take(records, pool)
                    for field in range(records.shape[1]):
                        records[copy, field] = records[record, field]
                    records[copy, NEXT], finer[part, kind] = finer[part, kind], copy
                    record = records[record, NEXT]


@_compiled
def _knows(known: Knowledge, thread: int, records: Array, record: int, needs_fence: bool) -> Any:
    """Whether the recorded access happens before what the thread does now."""
    start = known.first + known.domain_starts[thread]
    if not start <= records[record, THREAD] < start + known.domain:
        return False
    stream, column, time = records[record, STREAM], records[record, COLUMN], records[record, TIME]
    if needs_fence and stream == PLAIN:
        stream, column = FENCED, column + known.columns[FENCED, thread] - known.columns[PLAIN, thread]
    is_own = column == known.columns[stream, thread] and known.done[stream, thread] > time
    return is_own or known.rows[known.views[thread], column] > time


@_compiled
def _first_unknown(known: Knowledge, thread: int, records: Array, record: int) -> Any:
    while record and _knows(known, thread, records, record, False):
        record = records[record, NEXT]
    return record


@_compiled
def _conflict(heads: Array, granule: int, records: Array, access: Access, known: Knowledge, thread: int) -> Any:
    """The record and the kind of an access that this one races with, or zeros."""
    record = heads[granule, WRITE]
    if access.kind == READ or access.kind == STRONG_READ:
        # These all stored one value, so it is enough to come after any of them.
        while record and not _knows(known, thread, records, record, access.needs_fence):
            record = records[record, NEXT]
        record = 0 if record else heads[granule, WRITE]
    else:
        record = _first_unknown(known, thread, records, record)
    if record:
        return record, WRITE
    for kind in (READ, STRONG_READ, STRONG_WRITE):
        if access.kind == WRITE or (kind, access.kind) in ((READ, STRONG_WRITE), (STRONG_WRITE, READ)):
            record = _first_unknown(known, thread, records, heads[granule, kind])
            if record:
                return record, kind
    return 0, 0


@_compiled
def _access(
    state: Any,
    grain: int,
    access: Access,
    offsets: Array,
    values: Array,
    threads: Array,
    columns: Array,
    known: Knowledge,
    report: Array,
) -> None:
    data, heads, records, pool = state
    kind, size = access.kind, values.shape[1]
    is_write, width = kind == WRITE or kind == STRONG_WRITE, min(size, grain)
    for index in range(offsets.size):
        thread = threads[index]
        for start in range(0, size, width):
            offset, is_same = offsets[index] + start, True
            granule = offset // grain
            for byte in range(width):
                if is_write:
                    is_same &= data[offset + byte] == values[index, start + byte]
                    data[offset + byte] = values[index, start + byte]
                else:
                    values[index, start + byte] = data[offset + byte]
            report[CHANGED] |= not is_same
            is_blank = not (heads[granule, WRITE] or heads[granule, STRONG_WRITE])
            if is_blank and kind != WRITE and report[BLANK] < 0:
                report[BLANK] = index

            # A store of the value that is there already cannot be told from no store.
            if not (kind == WRITE and is_same and heads[granule, WRITE] and not heads[granule, STRONG_WRITE]):
                record, other = _conflict(heads, granule, records, access, known, thread)
                if record:
                    report[RACER], report[OFFSET], report[RECORD], report[KIND] = index, offset, record, other
                    return
                for each in range(4 if kind == WRITE else 0):
                    while heads[granule, each]:
                        _drop_head(heads, granule, each, records, pool)
            if kind >= STRONG_READ:
                record = _first_unknown(known, thread, records, heads[granule, STRONG_WRITE])
                if record and access.reduction and records[record, REDUCTION] == access.reduction:
                    report[COMMUTED] = 1
                elif record or (is_write and _first_unknown(known, thread, records, heads[granule, STRONG_READ])):
                    report[ORDER_MATTERS] = 1

            # Whatever races with an access that came before this one races with this one, or comes after both.
            while kind != WRITE and heads[granule, kind] and _knows(known, thread, records, heads[granule, kind], False):
                _drop_head(heads, granule, kind, records, pool)
            record = _take(records, pool)
            records[record, NEXT], heads[granule, kind] = heads[granule, kind], record
            records[record, TIME], records[record, COLUMN] = known.now, columns[index]
            records[record, THREAD], records[record, POSITION] = known.first + thread, access.position
            records[record, STREAM], records[record, REDUCTION] = access.stream, access.reduction
