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
# What `access` reports: the first access to bytes that nothing wrote, three flags, and how many races it met.
BLANK, CHANGED, ORDER_MATTERS, COMMUTED, RACES = range(5)
# Of a race: which access it was, its offset, the kind of the earlier one, and then that one's record.
RACER, OFFSET, KIND, RECORD = range(4)
_FREE, _USED = range(2)
_MAX_RECORDS, MAX_RACES = 1 << 27, 1 << 20

_RACES = np.empty((MAX_RACES, RECORD + 7), np.int64)


class Access(NamedTuple):
    """`position` is the instruction's. Strong writes of one `reduction` commute, unless that is 0.

    With `needs_fence` it goes through the async proxy, which sees a plain write only after a proxy fence.
    A read that `may_be_unused` cannot stand for earlier ones.
    """

    kind: int
    position: int
    stream: int = PLAIN
    reduction: int = 0
    needs_fence: bool = False
    may_be_unused: bool = False


class Shadow:
    """A granule is as wide as the narrowest access so far."""

    def __init__(self, data: Array) -> None:
        self.data, self._grain = data, 16
        self._heads = np.zeros((data.size // self._grain + 1, 4), np.int32)
        self._records, self._pool = np.zeros((1024, 7), np.int32), np.array([0, 1])

    def access(
        self, access: Access, offsets: Array, values: Array, threads: Array, columns: Array, knowledge: Knowledge
    ) -> tuple[Array, Array]:
        """Reads into or writes from the rows of `values`. `columns` are those whose time stamps each access.

        Gives the report and the races. It goes on after one only if a plain read is part of it.
        """
        size = values.shape[1]
        if size < self._grain:
            factor, self._grain = self._grain // size, size
            self._reserve(int(self._pool[_USED]) * (factor - 1))
            finer = np.zeros((len(self._heads) * factor, 4), np.int32)
            _split(self._heads, finer, self._records, self._pool)
            self._heads = finer
        self._reserve(offsets.size * size // self._grain)
        report, races = np.array([-1, 0, 0, 0, 0]), _RACES
        state = self.data, self._heads, self._records, self._pool
        _access(state, self._grain, access, offsets, values, threads, columns, knowledge, report, races)
        return report, races[: report[RACES]]

    def is_written(self, start: int, stop: int) -> bool:
        heads = self._heads[start // self._grain : -(-stop // self._grain)]
        return bool((heads[:, WRITE] | heads[:, STRONG_WRITE]).all())

    def _reserve(self, count: int) -> None:
        used = int(self._pool[_USED])
        if used + count > _MAX_RECORDS:
            raise UnmodelledError("it makes more accesses than the simulator can keep apart")
        if used + count > len(self._records):
            records = np.zeros((2 * (used + count), 7), np.int32)
            records[:used] = self._records[:used]
            self._records = records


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
def _note(races: Array, report: Array, index: int, offset: int, kind: int, records: Array, record: int) -> None:
    race, report[RACES] = races[min(report[RACES], len(races) - 1)], min(report[RACES] + 1, len(races))
    race[RACER], race[OFFSET], race[KIND] = index, offset, kind
    for field in range(records.shape[1]):
        race[RECORD + field] = records[record, field]


@_compiled
def _unordered(heads: Array, kind: int, records: Array, access: Access, known: Knowledge, thread: int) -> Any:
    """The first record of this kind that the access races with."""
    record = heads[kind]
    if kind == WRITE and access.kind in (READ, STRONG_READ):
        # These all stored one value, so it is enough to come after any of them.
        while record and not _knows(known, thread, records, record, access.needs_fence):
            record = records[record, NEXT]
        return 0 if record else heads[kind]
    conflicts = WRITE in (kind, access.kind) or (kind, access.kind) in ((READ, STRONG_WRITE), (STRONG_WRITE, READ))
    return _first_unknown(known, thread, records, record) if conflicts else 0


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
    races: Array,
) -> None:
    data, heads, records, pool = state
    kind, size = access.kind, values.shape[1]
    is_write = kind in (WRITE, STRONG_WRITE)
    supersedes = kind != WRITE and not access.may_be_unused
    for index in range(offsets.size):
        thread = threads[index]
        for start in range(0, size, grain):
            offset, is_same = offsets[index] + start, True
            granule = offset // grain
            for byte in range(grain):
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
                for other in range(4):
                    record = heads[granule, other] and _unordered(heads[granule], other, records, access, known, thread)
                    while record:
                        _note(races, report, index, offset, other, records, record)
                        if kind == READ and access.stream == PLAIN:
                            break
                        if other != READ or records[record, STREAM] != PLAIN:
                            return
                        record = _first_unknown(known, thread, records, records[record, NEXT])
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
            while supersedes and heads[granule, kind] and _knows(known, thread, records, heads[granule, kind], False):
                _drop_head(heads, granule, kind, records, pool)
            record = _take(records, pool)
            records[record, NEXT], heads[granule, kind] = heads[granule, kind], record
            records[record, TIME], records[record, COLUMN] = known.now, columns[index]
            records[record, THREAD], records[record, POSITION] = known.first + thread, access.position
            records[record, STREAM], records[record, REDUCTION] = access.stream, access.reduction
