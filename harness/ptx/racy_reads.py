"""A read that races does no harm if its value is never used, and compilers emit many such reads.

So a first run only notes them. The next one follows their values from register to register.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from harness.numerics import Array
from harness.ptx.parser import registers_in

# For each position of a load, the threads whose read raced, each with a way to say so.
RacyReads = dict[int, dict[int, Callable[[], Exception]]]


def with_more(known: RacyReads, noted: RacyReads) -> RacyReads | None:
    """None if there is nothing new."""
    if all(threads.keys() <= known.get(position, {}).keys() for position, threads in noted.items()):
        return None
    return {position: noted.get(position, {}) | known.get(position, {}) for position in known.keys() | noted.keys()}


class Taint:
    """Of one batch: for each register and thread, the number of the racy read that it comes from, or -1."""

    def __init__(self, reads: RacyReads, first: int, count: int) -> None:
        self._count, self._errors = count, list[Callable[[], Exception]]()
        self._numbers: dict[int, Array] = {}
        self._sources: dict[str, Array] = {}
        for position, threads in reads.items():
            self._numbers[position] = np.full(count, -1)
            for thread in filter(range(first, first + count).__contains__, threads):
                self._numbers[position][thread - first] = len(self._errors)
                self._errors.append(threads[thread])

    def of(self, operand: Any, threads: Array) -> Array:
        sources = [self._sources[name][threads] for name in registers_in(operand) if name in self._sources]
        return np.max(sources, 0) if sources else np.full(threads.size, -1)

    def forbid(self, sources: Array) -> None:
        if (used := sources[sources >= 0]).size:
            raise self._errors[used[0]]()

    def write(self, names: list[str], threads: Array, sources: Array, position: int) -> None:
        if position in self._numbers:
            sources = self._numbers[position][threads]
        for name in names:
            if name not in self._sources and sources.max() >= 0:
                self._sources[name] = np.full(self._count, -1, np.int32)
            if name in self._sources:
                self._sources[name][threads] = sources
