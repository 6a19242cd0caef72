"""Where in a matrix two outputs differ: a name, if the places have a pattern, and a map."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from harness.numerics import Array

_MAP_SIDE = 48
_MOST_SHIFT = 256
# Fewer elements fall into a pattern by chance.
_FEWEST = 4

# Whether two arrays of one shape agree in every element.
Agree = Callable[[Array, Array], bool]


@dataclass(frozen=True)
class Place:
    """`cause` is `words` without the numbers."""

    cause: str
    words: str


def place_of(mask: Array, got: Array, expected: Array, agree: Agree) -> Place | None:
    """All three have two dimensions."""
    count = int(np.count_nonzero(mask))
    if count < _FEWEST:
        return None
    moved = _moved(got, expected, agree) if 4 * count >= mask.size >= _FEWEST**2 else None
    return moved or _confined(mask, count) or _every_nth(mask, count)


def _moved(got: Array, expected: Array, agree: Agree) -> Place | None:
    def holds(a: Array, b: Array) -> bool:
        # A corner first, which rules out nearly every guess. Constant data would bear out any.
        return agree(a[:8, :8], b[:8, :8]) and agree(a, b) and not agree(b, np.broadcast_to(b[:1, :1], b.shape))

    if holds(got, expected.T.reshape(got.shape)):
        return Place("transposed", "transposed")
    for shift in range(1, _MOST_SHIFT + 1):
        for name, ways, a, b in (
            ("row", ("down", "up"), got, expected),
            ("column", ("right", "left"), got.T, expected.T),
        ):
            pairs = [(a[shift:], b[:-shift]), (a[:-shift], b[shift:])] if 2 * shift <= len(a) else []
            for way, pair in zip(ways, pairs, strict=False):
                if holds(*pair):
                    return Place("shifted", f"shifted {way} by {shift} {name}{'s' if shift > 1 else ''}")
    return None


def _confined(mask: Array, count: int) -> Place | None:
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    # Some elements of a wrong region are right by chance.
    if 2 * count <= rows.size * columns.size:
        return None
    axes = [
        (name, found, size) for name, found, size in zip(("row", "column"), (rows, columns), mask.shape, strict=True)
    ]
    parts = [_along(*each) for each in axes if each[1].size < each[2]]
    if len(parts) == 1:
        return parts[0]
    if parts and not any(each.cause.startswith("some") for each in parts):
        is_tile = all(each.cause.startswith("whole") for each in parts)
        words = " and ".join(each.words.removeprefix("in ") for each in parts)
        return Place("a tile", f"in the tile of {words}") if is_tile else Place("a lattice", f"in {words}")
    return None


def _along(name: str, found: Array, size: int) -> Place:
    first, last = int(found[0]), int(found[-1])
    if last - first + 1 == found.size:
        return Place(f"whole {name}s", f"in {name} {first}" if first == last else f"in {name}s {first} to {last}")
    width = int(np.argmax(np.diff(found) > 1)) + 1
    step = int(found[width]) - first
    if np.array_equal(found, first + np.flatnonzero(np.arange(size - first) % step < width)):
        if width == 1:
            return Place(f"every n-th {name}", f"in every {_ordinal(step)} {name}, from {first}")
        return Place(f"every n-th {name}", f"in {width} of every {step} {name}s, from {first}")
    listed = " ".join(map(str, found[:8])) + (" ..." if found.size > 8 else "")
    return Place(f"some {name}s", f"in {found.size} {name}s: {listed}")


def _every_nth(mask: Array, count: int) -> Place | None:
    if 2 * count > mask.size + 1:
        return None
    found = np.flatnonzero(mask)
    step = int(found[1] - found[0])
    if step > 1 and np.array_equal(found, np.arange(found[0], mask.size, step)):
        return Place("every n-th element", f"in every {_ordinal(step)} element, from {found[0]}")
    return None


def _ordinal(number: int) -> str:
    return f"{number}{'th' if number % 100 in (11, 12, 13) else {1: 'st', 2: 'nd', 3: 'rd'}.get(number % 10, 'th')}"


def map_of(mask: Array) -> list[str]:
    """A digit for each patch of the matrix: 0 where nothing differs, up to 9 where all does."""
    edges = [np.linspace(0, size, min(size, _MAP_SIDE) + 1).astype(int) for size in mask.shape]
    bands = np.stack([part.sum(0) for part in np.split(mask, edges[0][1:-1])])
    shares = np.add.reduceat(bands, edges[1][:-1], 1) / np.outer(*map(np.diff, edges))
    return ["".join(map(str, row)) for row in np.ceil(9 * shares).astype(int)]
