"""Buffers, and who has touched each element since the last barrier."""

import ast
import math
from dataclasses import dataclass, field

import numpy as np

from harness.numerics import FORMATS, Array
from harness.sequential.values import require

_NOBODY, _SEVERAL = -1, -2
_WIDEST_ACCESS = 16
MOST_ELEMENTS = 2**20
READ, WRITE = "read", "write"
# The address of what lies past the end of a global tensor. TileLang reads it as zero, and drops writes to it.
OUTSIDE = -1
# The trait of such an access ends with this.
PAST_THE_END = "past the end"


class Accesses:
    """Two owners may both read an element, or both apply the same atomic operation. Anything else is a race."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._owners: dict[str, Array] = {}

    def note(self, kind: str, addresses: Array, owners: Array) -> None:
        for other, table in self._owners.items():
            if other != kind or kind == WRITE:
                require((table[addresses] == _NOBODY) | (table[addresses] == owners), f"a {kind} races with a {other}")
        if kind not in self._owners:
            self._owners[kind] = np.full(self._size, _NOBODY)
        table = self._owners[kind]
        before, table[addresses] = table[addresses], owners
        table[addresses[(table[addresses] != owners) | ((before != _NOBODY) & (before != owners))]] = _SEVERAL

    def clear(self) -> None:
        self._owners.clear()


@dataclass(eq=False)
class Buffer:
    """NaN stands for what nothing has written. A `local` or a `var` has a copy for each of its `lanes`."""

    scope: str
    dtype: str
    shape: tuple[int, ...]
    lanes: int = 1
    # The depth in Parallel loops at which it was made, and the threads that hold a fragment.
    depth: int = 0
    holders: Array | None = None
    allocation: ast.stmt | None = None
    # That of a reducer.
    operation: str = ""
    # The statements that have read it, and those that have changed it.
    readers: set[ast.stmt] = field(default_factory=set)
    writers: set[ast.stmt] = field(default_factory=set)
    data: Array = field(init=False)
    # What atomic additions may have brought each element up to.
    magnitudes: Array = field(init=False)
    step: float = 1.0

    def __post_init__(self) -> None:
        require(0 < self.size <= MOST_ELEMENTS, "a buffer is empty or too large")
        self.data, self.magnitudes = np.full(self.lanes * self.size, np.nan), np.zeros(self.lanes * self.size)
        self.by_threads, self.by_blocks = Accesses(self.size), Accesses(self.size)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_private(self) -> bool:
        return self.scope in ("local", "var")

    def whole(self) -> "Region":
        return Region(self, np.arange(self.size).reshape(self.shape))


@dataclass(frozen=True)
class Region:
    """Elements of a buffer, in the shape in which an operation sees them. With `by_lane`, that is each lane's own."""

    buffer: Buffer
    addresses: Array
    by_lane: bool = False
    has_lost_axes: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.addresses.shape

    @property
    def kind(self) -> str:
        scope, start = self.buffer.scope, int(self.addresses.flat[0]) * FORMATS[self.dtype].bits // 8
        if self.by_lane or (self.addresses.size == self.buffer.size and not start):
            return scope
        if scope == "global":
            return "global-unaligned" if start % _WIDEST_ACCESS else scope
        return f"{scope}-part"

    @property
    def dtype(self) -> str:
        return self.buffer.dtype
