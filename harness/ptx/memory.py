"""Loads and stores of one batch of threads: what an address may reach, and the words for a hazard."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import NoReturn

import numpy as np

from harness.core.errors import CrashedError
from harness.numerics import Array
from harness.ptx import shadow
from harness.ptx.doubts import Doubts
from harness.ptx.errors import HazardError, UnmodelledError
from harness.ptx.grid import Batch, grouped
from harness.ptx.layout import (
    CONSTANT,
    GLOBAL,
    LOCAL,
    RANK_SHIFT,
    SHARED,
    WORKSPACE,
    Layout,
    Region,
    outside,
    place_among,
    region_at,
)
from harness.ptx.order import COPY, FENCED, PLAIN, SIGNALLED, WGMMA, Order
from harness.ptx.parser import Kernel
from harness.ptx.shadow import READ, STRONG_READ, WRITE, Access, Shadow

_WIDEST_LOAD = 16
_WINDOWS = np.array([LOCAL, CONSTANT, WORKSPACE, SHARED, 2 * SHARED, GLOBAL])
EARLIER_LAUNCHES = "earlier launches"
_IN_FLIGHT = {COPY: "cp.async", WGMMA: "wgmma", SIGNALLED: "an async copy"}
# A kind of access that leaves no record.
_PEEK = -1


class Memory:
    """As one batch sees it. Addresses are generic, and come with the thread that uses each."""

    def __init__(self, kernel: Kernel, layout: Layout, batch: Batch, order: Order, doubts: Doubts) -> None:
        self._kernel, self.layout, self._batch, self._order, self._doubts = kernel, layout, batch, order, doubts
        blocks = batch.count // batch.grid.block_threads
        self._shared = Shadow(np.full(blocks * layout.shared_bytes, doubts.shared_fill, np.uint8))
        self._local = np.full(batch.count * layout.frame_bytes, doubts.poison, np.uint8)
        # How often memory has changed, and whether reductions met in an open order since the flag was cleared.
        self.changes, self.has_commuted = 0, False
        self._visits: dict[tuple[int, int], tuple[int, int, int]] = {}

    def symbol(self, name: str) -> Array | None:
        """A variable's address in its own space."""
        for base, regions in ((LOCAL, self.layout.local), (CONSTANT, self.layout.constant)):
            if name in regions:
                return np.array([base + regions[name].start])
        if name not in self.layout.shared:
            return None
        ranks = self._batch.rank if self._batch.grid.cluster_blocks > 1 else np.zeros(1, np.int64)
        return self.layout.shared[name].start + (ranks << RANK_SHIFT)

    def load(self, access: Access, addresses: Array, size: int, threads: Array, columns: Array | None = None) -> Array:
        """A row of `size` bytes for each address."""
        values = np.empty((addresses.size, size), np.uint8)
        self._move(access, addresses, values, threads, columns)
        return values

    def store(
        self, access: Access, addresses: Array, values: Array, threads: Array, columns: Array | None = None
    ) -> None:
        if addresses.size:
            rows = np.ascontiguousarray(values).view(np.uint8).reshape(addresses.size, -1)
            self._move(access, addresses, rows, threads, columns)

    def peek(self, position: int, addresses: Array, size: int, threads: Array) -> Array:
        """Leaves no record, for an access that a store will stand for."""
        return self.load(Access(_PEEK, position), addresses, size, threads)

    def identities(self, addresses: Array, threads: Array) -> Array:
        """Equal where they are the same place, in any batch."""
        cluster = (self._batch.first + threads) // self._batch.grid.cluster_threads
        return np.where(addresses >> 32 == SHARED >> 32, -(cluster << 32) - (addresses - SHARED), addresses)

    def _move(self, access: Access, addresses: Array, values: Array, threads: Array, columns: Array | None) -> None:
        if not addresses.size:
            return
        low, high, size = int(addresses.min()), int(addresses.max()), values.shape[1]
        first, last = np.maximum(np.searchsorted(_WINDOWS, [low, high], "right") - 1, 0)
        if first != last:
            for _, places in grouped(np.maximum(np.searchsorted(_WINDOWS, addresses, "right"), 1)):
                part = values[places]
                self._move(
                    access, addresses[places], part, threads[places], None if columns is None else columns[places]
                )
                values[places] = part
            return
        base = int(_WINDOWS[first])
        offsets, is_aligned = addresses - base, not int(np.bitwise_or.reduce(addresses)) % size
        if base == SHARED:
            # NVVM widens an aligned load past the end of its array. To use that part is to use unwritten memory.
            reach = 1 if access.kind == READ and is_aligned and size <= _WIDEST_LOAD else size
            memory, offsets = self._shared, self.shared_offsets(access.position, addresses, reach, threads)
        elif base in (LOCAL, CONSTANT):
            self._move_private(access, base, offsets, values, threads, is_aligned)
            return
        else:
            memory = self.layout.block if base == GLOBAL else self.layout.workspace
            if base == 2 * SHARED or high - base + size > memory.data.size or not is_aligned:
                raise CrashedError("illegal address" if is_aligned else "misaligned address")
        start, stop = low - GLOBAL, high - GLOBAL + size
        around = [each for each in self.layout.buffers if each.start <= start and stop <= each.stop]
        is_given = base == WORKSPACE or any(each.is_given for each in around)
        if access.kind == _PEEK or (
            access.kind in (READ, STRONG_READ) and is_given and any(x.is_input for x in around)
        ):
            values[:] = _rows(memory.data, size)[offsets // size].view(np.uint8).reshape(values.shape)
            return
        if base == GLOBAL and self.layout.unfinished:
            self._check_has_waited(access, offsets, size, threads)
        if access.needs_fence:
            self._order.columns(FENCED)
        access = access._replace(may_be_unused=access.position in self.layout.followed)
        columns = self._order.columns(access.stream)[threads] if columns is None else columns
        report, races = memory.access(access, offsets, values, threads, columns, self._order.knowledge)
        if base == SHARED and self._batch.grid.cluster_blocks > 1:
            self._note_visits(access, offsets // self.layout.shared_bytes, threads, columns)
        self.changes += int(report[shadow.CHANGED])
        self.has_commuted |= bool(report[shadow.COMMUTED])
        if len(races):
            self._note_races(access, memory, races, threads[races[:, shadow.RACER]])
        if report[shadow.ORDER_MATTERS]:
            self._doubts.doubt("its result may depend on the order of its atomic operations")
        if (blank := report[shadow.BLANK]) >= 0 and not is_given:
            self._doubts.met_junk = True
            self._doubts.met_blank_buffer |= base == GLOBAL
            if base == SHARED and not self._doubts.blank_read:
                who = self.who(int(threads[blank]), "reads it", access.position)
                place = self._place(memory, int(offsets[blank]))
                self._doubts.blank_read = HazardError("uninitialised", f"nothing has written {place}", who)

    def _check_has_waited(self, access: Access, offsets: Array, size: int, threads: Array) -> None:
        is_early = ~self._order.has_heard(threads, EARLIER_LAUNCHES)
        for earlier in self.layout.unfinished:
            is_write = access.kind not in (READ, STRONG_READ)
            if (races := np.flatnonzero(is_early & earlier.conflicts(offsets, size, is_write=is_write))).size:
                place = place_among(self.layout.buffers, int(offsets[races[0]]))
                who = self.who(int(threads[races[0]]), _does(access.kind, access.stream), access.position)
                raise HazardError("raced", f"nothing waits for an earlier launch to be done with {place}", who)

    def _note_visits(self, access: Access, blocks: Array, threads: Array, columns: Array) -> None:
        """The latest access of each agent to another block's shared memory."""
        is_away = blocks != self._batch.block[threads]
        _, rows = np.unique((blocks << 32 | columns)[is_away], return_index=True)
        for block, column, thread in zip(
            *(each[is_away][rows].tolist() for each in (blocks, columns, threads)), strict=True
        ):
            self._visits[block, column] = self._order.now, thread, access.position

    def check_visits(self) -> None:
        """A block's shared memory goes when the block ends."""
        size, last_clock = (
            self._batch.grid.block_threads,
            cache(lambda block: self._order.release(self._batch.of_block(block))),
        )
        for (block, column), (time, thread, position) in self._visits.items():
            if last_clock(block)[column] <= time:
                owner = self._batch.grid.describe(self._batch.first + block * size).partition(" of ")[2]
                cause = f"nothing keeps {owner} from ending before another is done with its shared memory"
                raise HazardError("raced", cause, self.who(thread, "reaches it", position))

    def shared_word(self, offset: int) -> int:
        return int.from_bytes(self._shared.data[offset : offset + 8].tobytes(), "little")

    def _move_private(
        self, access: Access, base: int, offsets: Array, values: Array, threads: Array, is_aligned: bool
    ) -> None:
        size, regions = values.shape[1], self.layout.local if base == LOCAL else self.layout.constant
        if (stray := outside(regions.values(), offsets, size)).size:
            if 0 <= offsets[stray[0]] < 1 << 16:
                raise UnmodelledError(
                    f"it reaches {place_among(regions.values(), int(offsets[stray[0]]))}, past its bounds"
                )
            raise CrashedError("illegal address")
        if not is_aligned:
            _raise_misaligned(regions.values(), offsets, size)
        data = self._local if base == LOCAL else self.layout.constants
        places = (offsets + threads * self.layout.frame_bytes if base == LOCAL else offsets) // size
        if access.kind in (_PEEK, READ, STRONG_READ):
            values[:] = _rows(data, size)[places].view(np.uint8).reshape(values.shape)
            self._doubts.met_junk |= base == LOCAL and bool((values == self._doubts.poison).any())
        elif base == LOCAL:
            _rows(data, size)[places] = _rows(values.reshape(-1), size)
            self.changes += 1
        else:
            raise UnmodelledError("it writes to a variable of the module")

    def shared_offsets(self, position: int, addresses: Array, size: int, threads: Array) -> Array:
        """In the shared memory of the whole batch."""
        regions, batch = self.layout.shared.values(), self._batch
        ranks, offsets = np.divmod(addresses - SHARED, 1 << RANK_SHIFT)
        is_in_cluster = (ranks >= 0) & (ranks < batch.grid.cluster_blocks)
        if (stray := outside(regions, np.where(is_in_cluster, offsets, -1), size)).size:
            offset = int(offsets[stray[0]] if is_in_cluster[stray[0]] else np.int32(addresses[stray[0]]))
            extent = f", which has {region.size:,}" if (region := region_at(regions, offset)) else ""
            who = self.who(int(threads[stray[0]]), "reaches it", position)
            raise HazardError("out-of-bounds", f"{place_among(regions, offset)} in shared memory{extent}", who)
        if int(np.bitwise_or.reduce(offsets)) % size:
            _raise_misaligned(regions, offsets, size)
        return np.asarray((batch.block[threads] - batch.rank[threads] + ranks) * self.layout.shared_bytes + offsets)

    def who(self, thread: int, does: str, position: int) -> str:
        return f"{self._batch.grid.describe(self._batch.first + thread)} {does} at {self._kernel.quote(position)}"

    def shared_place(self, offset: int) -> str:
        return f"{place_among(self.layout.shared.values(), offset % self.layout.shared_bytes)} in shared memory"

    def _place(self, memory: Shadow, offset: int) -> str:
        return self.shared_place(offset) if memory is self._shared else place_among(self.layout.buffers, offset)

    def _note_races(self, access: Access, memory: Shadow, races: Array, threads: Array) -> None:
        """Raises, unless each has a plain read in it, whose value may turn out to be unused."""
        records, first = races[:, shadow.RECORD :], self._batch.first
        if (access.kind, access.stream) == (READ, PLAIN):
            readers = np.stack([np.full(len(races), access.position), first + threads], 1)
        elif (records[-1, shadow.KIND], records[-1, shadow.STREAM]) == (READ, PLAIN) and len(races) < shadow.MAX_RACES:
            readers = records[:, [shadow.POSITION, shadow.THREAD]]
        else:
            raise self._race(access, memory, races[-1], int(threads[-1]))()
        distinct, rows = np.unique(readers, axis=0, return_index=True)
        for (position, thread), row in zip(distinct.tolist(), rows, strict=True):
            if thread not in (noted := self.layout.racy_reads.setdefault(position, {})):
                noted[thread] = self._race(access, memory, races[row], int(threads[row]))

    def _race(self, access: Access, memory: Shadow, race: Array, thread: int) -> Callable[[], Exception]:
        """The words are put together only if they are needed."""
        offset, *record = race[shadow.OFFSET :].tolist()
        other, domain = record[shadow.THREAD] - self._batch.first, self._order.knowledge.domain
        is_near = other // domain == thread // domain
        is_unfenced = access.needs_fence and is_near and record[shadow.STREAM] == PLAIN
        is_unfenced = is_unfenced and bool(self._order.knows(np.array([thread]), other, record[shadow.TIME]))

        def error() -> Exception:
            if not is_near and self._batch.is_cut_off:
                return UnmodelledError("its blocks synchronise with each other, and are too many to follow")
            missing = "no proxy fence" if is_unfenced else "nothing"
            return HazardError(
                "raced",
                f"{missing} orders two accesses to {self._place(memory, offset)}",
                self.who(other, _does(record[shadow.KIND], record[shadow.STREAM]), record[shadow.POSITION]),
                self.who(thread, _does(access.kind, access.stream), access.position),
            )

        return error


def _does(kind: int, stream: int) -> str:
    verb = {READ: "reads it", WRITE: "writes it", STRONG_READ: "reads it atomically"}.get(kind, "changes it atomically")
    return verb if stream < COPY else f"{verb} by {_IN_FLIGHT.get(stream, 'a bulk copy')}"


def _rows(data: Array, size: int) -> Array:
    return data[: data.size // size * size].view(f"u{size}" if size <= 8 else f"V{size}")


def _raise_misaligned(regions: Iterable[Region], offsets: Array, size: int) -> NoReturn:
    region = region_at(regions, int(offsets[np.argmax(offsets % size)]))
    if region and region.alignment < size:
        raise UnmodelledError(f"it needs {region.name} aligned to {size} bytes, which the assembler may or may not do")
    raise CrashedError("misaligned address")
