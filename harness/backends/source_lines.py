"""Turns the line directives of PTX into notes that quote the source, for the simulator's messages."""

import linecache
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from harness.core.ptx_text import NOTE

_FILE = re.compile(r'^[ \t]*\.file\s+(\d+)\s+"([^"]*)"', re.M)
# A `.loc`, or the brace that opens a function.
_STEP = re.compile(r"^[ \t]*\.loc\s+(\d+)\s+(\d+)\s+(\d+)(?:.*inlined_at\s+(\d+)\s+(\d+)\s+(\d+))?.*\n|^\{\n", re.M)
_MOST_CHARACTERS = 200
_MOST_CALLERS = 3

# A file's number, a line and a column.
Place = tuple[str, ...]


@dataclass(frozen=True)
class Generated:
    """The text of a file that the compiler was given, and what to add to a line's number to get `golden code`'s."""

    lines: list[str]
    offset: int = 0


def with_notes(ptx: str, generated: Mapping[str, Generated]) -> str:
    """`generated` is by the file's name. Other files are read from disk, and named in the note."""
    paths = {number: _unescaped(path) for number, path in _FILE.findall(ptx)}
    callers, quotes, last = _Callers(), dict[Place, str](), ""
    for path in paths.values():
        linecache.checkcache(str(path))

    def quote(place: Place) -> str:
        if place not in quotes:
            quotes[place] = _quote(paths.get(place[0], Path()), int(place[1]), generated)
        return quotes[place]

    def note(step: re.Match[str]) -> str:
        nonlocal callers, last
        if step[1] is None:
            callers, last = _Callers(), ""
            return step[0]
        outermost = callers.outermost(step.group(1, 2, 3), step.group(4, 5, 6) if step[4] else None)
        options = list(dict.fromkeys(filter(None, map(quote, outermost))))
        words = " or ".join(options) if len(options) <= _MOST_CALLERS else ""
        is_new, last = words != last, words
        return f"{NOTE} {words}\n" if is_new else ""

    return _STEP.sub(note, ptx)


class _Callers:
    """nvcc spells out a chain of inlined calls once. Later it names only the last link, which others may share."""

    def __init__(self) -> None:
        self._known: dict[Place, dict[Place, None]] = {}
        self._chain: set[Place] = set()
        self._current: list[Place] = []

    def outermost(self, place: Place, inlined_at: Place | None) -> list[Place]:
        """Several where the directives do not tell which."""
        if inlined_at is None:
            self._chain, self._current = set(), [place]
        elif inlined_at not in self._chain:
            self._chain, self._current = {inlined_at}, list(self._known.get(inlined_at, [inlined_at]))
        self._chain.add(place)
        self._known.setdefault(place, {}).update(dict.fromkeys(self._current))
        return self._current


def _unescaped(path: str) -> Path:
    """LLVM writes the bytes beyond ASCII in octal."""
    return Path(os.fsdecode(re.sub(rb"\\([0-3][0-7]{2})", lambda found: bytes([int(found[1], 8)]), os.fsencode(path))))


def _quote(path: Path, number: int, generated: Mapping[str, Generated]) -> str:
    """Empty for line 0, which marks code of the compiler's own."""
    if (source := generated.get(path.name)) and 0 < number <= len(source.lines):
        where, text = f"line {number + source.offset}", source.lines[number - 1]
    elif text := linecache.getline(str(path), number):
        where = f"{path.name} line {number}"
    else:
        return ""
    text = " ".join(text.split())
    text = text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."
    return f"{where}: {text}"
