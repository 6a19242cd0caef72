"""A read that races does no harm if its thread never uses the value, and compilers emit many such reads.

So a first run only notes them. The next one follows their values from register to register.
"""

from collections.abc import Callable

import numpy as np

from harness.numerics import Array

# For each position of a load, the threads whose read raced, each with a way to say so.
RacyReads = dict[int, dict[int, Callable[[], Exception]]]


def with_more(known: RacyReads, noted: RacyReads) -> RacyReads | None:
    """None if there is nothing new."""
    if all(threads.keys() <= known.get(position, {}).keys() for position, threads in noted.items()):
        return None
    return {position: noted.get(position, {}) | known.get(position, {}) for position in known.keys() | noted.keys()}


class Taint:
    """Of one batch: for each register and thread, the position of the racy read that it comes from, or -1."""

    def __init__(self, reads: RacyReads, first: int, count: int) -> None:
        self._reads, self._first, self._count = reads, first, count
        self._threads = {position: np.array(list(each)) - first for position, each in reads.items()}
        self._sources: dict[str, Array] = {}

    def of(self, names: list[str], threads: Array) -> Array:
        sources = [self._sources[name][threads] for name in names if name in self._sources]
        return np.max(sources, 0) if sources else np.full(threads.size, -1)

    def forbid(self, sources: Array, threads: Array) -> None:
        if sources[worst := int(np.argmax(sources >= 0))] >= 0:
            raise self._reads[int(sources[worst])][self._first + int(threads[worst])]()

    def write(self, names: list[str], threads: Array, sources: Array, position: int) -> None:
        if position in self._threads:
            sources = np.where(np.isin(threads, self._threads[position]), position, sources)
        for name in names:
            if name not in self._sources and sources.max() >= 0:
                self._sources[name] = np.full(self._count, -1, np.int32)
            if name in self._sources:
                self._sources[name][threads] = sources
