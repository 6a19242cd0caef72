"""Moves bytes to and from a memory, and remembers who touched each of them, so that unordered accesses show."""

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from harness.numerics import Array
from harness.ptx.errors import UnmodelledError
from harness.ptx.order import FENCED, PLAIN, Knowledge

# Strong accesses are the atomic and volatile ones, which do not race with each other.
READ, WRITE, STRONG_READ, STRONG_WRITE = range(4)
# A granule has a list of records for each kind, the newest first, and one of those that the latest write replaced.
_PAST = 4
NEXT, TIME, COLUMN, THREAD, POSITION, STREAM, KIND, REDUCTION, _FIELDS = range(9)
# In place of a reduction: an atomic that does not commute, a strong store, and a strong load that only waits.
FETCH, STORE, SPIN = 0, -1, -2
# What `access` reports: the first access to bytes that nothing wrote, three flags, and how many races it met.
BLANK, CHANGED, ORDER_MATTERS, COMMUTED, RACES = range(5)
# Of a race: which access it was, its offset, and then the record of the earlier one.
RACER, OFFSET, RECORD = range(3)
_FREE, _USED = range(2)
_MAX_RECORDS, MAX_RACES = 1 << 27, 1 << 20

_RACES = np.empty((MAX_RACES, RECORD + _FIELDS), np.int64)


class Access(NamedTuple):
    """`position` is the instruction's. Strong writes of one `reduction` commute, if that is positive.

    With `needs_fence` it goes through the async proxy, which sees a plain write only after a proxy fence.
    A read that `may_be_unused` cannot stand for earlier ones.
    """

    kind: int
    position: int
    stream: int = PLAIN
    reduction: int = FETCH
    needs_fence: bool = False
    may_be_unused: bool = False


class Shadow:
    """A granule is as wide as the narrowest access so far."""

    def __init__(self, data: Array) -> None:
        self.data, self._grain = data, 16
        self._heads = np.zeros((data.size // self._grain + 1, _PAST + 1), np.int32)
        self._records, self._pool = np.zeros((1024, _FIELDS), np.int32), np.array([0, 1])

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
            finer = np.zeros((len(self._heads) * factor, _PAST + 1), np.int32)
            _split(self._heads, finer, self._records, self._pool)
            self._heads = finer
        self._reserve(offsets.size * size // self._grain)
        report, races = np.array([-1, 0, 0, 0, 0]), _RACES
        state = self.data, self._heads, self._records, self._pool
        _access(state, self._grain, access, offsets, values, threads, columns, knowledge, report, races)
        return report, races[: report[RACES]]

    def conflicts(self, offsets: Array, size: int, *, is_write: bool) -> Array:
        """Which of these accesses would race with all that is recorded, if nothing ordered them."""
        heads = self._heads[(offsets[:, None] + np.arange(0, size, self._grain)) // self._grain]
        return np.asarray((heads if is_write else heads[..., [WRITE, STRONG_WRITE]]).any((1, 2)))

    def is_written(self, start: int, stop: int) -> bool:
        heads = self._heads[start // self._grain : -(-stop // self._grain)]
        return bool((heads[:, WRITE] | heads[:, STRONG_WRITE]).all())

    def _reserve(self, count: int) -> None:
        used = int(self._pool[_USED])
        if used + count > _MAX_RECORDS:
            raise UnmodelledError("it makes more accesses than the simulator can keep apart")
        if used + count > len(self._records):
            records = np.zeros((2 * (used + count), _FIELDS), np.int32)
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
def _pop(heads: Array, kind: int, records: Array, onto: Array, place: int) -> None:
    """From one list to the front of another, which starts at `onto[place]`."""
    record = heads[kind]
    heads[kind], records[record, NEXT] = records[record, NEXT], onto[place]
    onto[place] = record


@_compiled
def _split(heads: Array, finer: Array, records: Array, pool: Array) -> None:
    factor = len(finer) // len(heads)
    for granule in range(len(heads)):
        for kind in range(heads.shape[1]):
            for part in range(factor if heads[granule, kind] else 0):
                record, last = heads[granule, kind], 0
                while record:
                    copy = _take(records, pool) if part else record
                    for field in range(_FIELDS):
                        records[copy, field] = records[record, field]
                    if last:
                        records[last, NEXT] = copy
                    else:
                        finer[granule * factor + part, kind] = copy
                    record, last = records[record, NEXT], copy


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
def _note(races: Array, report: Array, index: int, offset: int, records: Array, record: int) -> None:
    race, report[RACES] = races[min(report[RACES], len(races) - 1)], min(report[RACES] + 1, len(races))
    race[RACER], race[OFFSET] = index, offset
    for field in range(_FIELDS):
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
def _retire(heads: Array, records: Array, pool: Array, first_kind: int, known: Knowledge, thread: int) -> None:
    """What the thread knows of, from this kind on, becomes the past."""
    while heads[_PAST]:
        _pop(heads, _PAST, records, pool, _FREE)
    for kind in range(first_kind, _PAST):
        while heads[kind] and (first_kind == READ or _knows(known, thread, records, heads[kind], False)):
            _pop(heads, kind, records, heads, _PAST)


@_compiled
def _weigh_order(
    heads: Array,
    records: Array,
    pool: Array,
    access: Access,
    is_same: bool,
    known: Knowledge,
    thread: int,
    report: Array,
) -> None:
    """Of a strong access: whether it could have come before an earlier one, and to another effect."""
    latest, is_write = heads[STRONG_WRITE], access.kind == STRONG_WRITE
    commutes = access.reduction > 0 or (access.reduction == STORE and is_same)
    if is_write and latest and commutes and records[latest, REDUCTION] == access.reduction:
        report[COMMUTED] |= _first_unknown(known, thread, records, latest) != 0
        report[ORDER_MATTERS] |= _first_unknown(known, thread, records, heads[_PAST]) != 0
    else:
        report[ORDER_MATTERS] |= _first_unknown(known, thread, records, latest) != 0
        if is_write:
            _retire(heads, records, pool, STRONG_WRITE, known, thread)
    if is_write:
        report[ORDER_MATTERS] |= _first_unknown(known, thread, records, heads[STRONG_READ]) != 0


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
    data, all_heads, records, pool = state
    kind, size = access.kind, values.shape[1]
    is_write = kind in (WRITE, STRONG_WRITE)
    supersedes = kind != WRITE and not access.may_be_unused
    for index in range(offsets.size):
        thread = threads[index]
        for start in range(0, size, grain):
            offset, is_same = offsets[index] + start, True
            heads = all_heads[offset // grain]
            for byte in range(grain):
                if is_write:
                    is_same &= data[offset + byte] == values[index, start + byte]
                    data[offset + byte] = values[index, start + byte]
                else:
                    values[index, start + byte] = data[offset + byte]
            report[CHANGED] |= not is_same
            is_blank = not (heads[WRITE] or heads[STRONG_WRITE])
            if is_blank and kind != WRITE and access.reduction != STORE and report[BLANK] < 0:
                report[BLANK] = index

            # A store of the value that is there already must only come after what the first such store came after.
            is_repeat = kind == WRITE and is_same and heads[WRITE] != 0 and heads[STRONG_WRITE] == 0
            for other in range(_PAST if is_repeat else 0, _PAST + is_repeat):
                record = heads[other] and _unordered(heads, other, records, access, known, thread)
                while record:
                    _note(races, report, index, offset, records, record)
                    if kind == READ and access.stream == PLAIN:
                        break
                    if records[record, KIND] != READ or records[record, STREAM] != PLAIN:
                        return
                    record = _first_unknown(known, thread, records, records[record, NEXT])
            if kind == WRITE and not is_repeat:
                _retire(heads, records, pool, READ, known, thread)
            if access.reduction == SPIN:
                continue
            if kind >= STRONG_READ:
                _weigh_order(heads, records, pool, access, is_same, known, thread, report)

            # Whatever races with an access that came before this one races with this one, or comes after both.
            while supersedes and heads[kind] and _knows(known, thread, records, heads[kind], False):
                _pop(heads, kind, records, pool, _FREE)
            record = _take(records, pool)
            records[record, NEXT], heads[kind] = heads[kind], record
            records[record, TIME], records[record, COLUMN] = known.now, columns[index]
            records[record, THREAD], records[record, POSITION] = known.first + thread, access.position
            records[record, STREAM], records[record, REDUCTION] = access.stream, access.reduction
            records[record, KIND] = kind
