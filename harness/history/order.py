"""Which of two releases came first, as far as their names and metadata tell."""

import re
from dataclasses import dataclass
from typing import Any

from packaging.version import InvalidVersion, Version

_DATE = re.compile(
    r"(?<!\d)(20\d\d)[-_.]?(0[1-9]|1[0-2])[-_.]?([0-3]\d)(?:[-_.T]?(\d\d)[-:]?(\d\d)(?:[-:]?(\d\d))?)?(?![\da-f])"
)
# A longer number may be a commit's hash.
_LEADING_NUMBER = re.compile(r"v?(\d{1,5})(?:[-_].*)?")
_TRAILING_NUMBER = re.compile(r"(.*[-_.+])(\d{1,5})")


@dataclass(frozen=True)
class Clues:
    """`version` is that of the package's metadata, or else of its name, or else of its VERSION file.

    `rival` puts the VERSION file before the name, and `numbered` is a series and a place in it, as in `build-12`.
    """

    version: Version | None = None
    rival: Version | None = None
    in_name: Version | None = None
    day: str | None = None
    time: str | None = None
    numbered: tuple[str, int] | None = None

    def __bool__(self) -> bool:
        return any((self.version, self.day, self.numbered))

    def overlap(self, other: "Clues") -> bool:
        return bool((self.version and other.version) or (self.day and other.day) or _same_series(self, other))


def parse_version(text: str) -> Version | None:
    try:
        return Version(text)
    except InvalidVersion:
        return None


def version_in_name(package: str, name: str) -> Version | None:
    """As in `v0.1.10`, `tilelang-0.1.9` and `0.1.9-patched`. Not in `cuda-12.8`, nor in a date."""
    text = re.sub(rf"^({package.replace('-', '[-_]')}|release)[-_]?", "", name, flags=re.IGNORECASE)
    if _DATE.match(text) or not re.match(r"v?\d+\.\d", text):
        return None
    parts = text.split("-")
    return next(filter(None, (parse_version("-".join(parts[:end])) for end in range(len(parts), 0, -1))), None)


def clues_in(
    name: str,
    *,
    in_metadata: Version | None = None,
    in_name: Version | None = None,
    in_file: Version | None = None,
    upload_day: str | None = None,
) -> Clues:
    version, rival = in_metadata or in_name or in_file, in_metadata or in_file or in_name
    day, time, numbered = upload_day, None, None
    if date := _DATE.search(f"{name} {rival}"):
        day = f"{date[1]}-{date[2]}-{date[3]}"
        time = f"{date[4]}:{date[5]}:{date[6] or '00'}" if date[4] else None
    if (leading := _LEADING_NUMBER.fullmatch(name)) and not _DATE.match(name):
        numbered = "", int(leading[1])
    elif trailing := _TRAILING_NUMBER.fullmatch(name):
        numbered = trailing[1], int(trailing[2])
    return Clues(version, rival, in_name, day, time, numbered)


def compare(first: Clues, second: Clues) -> int:
    """Negative if `first` came first, positive if `second` did, and 0 if that is not settled."""
    by_version = _sign(_public(first.version), _public(second.version))
    by_rival = _sign(_public(first.rival), _public(second.rival))
    if by_version * by_rival < 0:
        return 0
    return (
        by_version
        or by_rival
        or _sign(_public(first.in_name), _public(second.in_name))
        or _sign(first.day, second.day)
        or (_sign(first.time, second.time) if first.day == second.day else 0)
        or (_sign(first.numbered, second.numbered) if _same_series(first, second) else 0)
        # A build on top of a version, such as 0.1.9+git1a2b3c4, follows the version itself.
        or (_sign(bool(first.version.local), bool(second.version.local)) if first.version and second.version else 0)
    )


def _public(version: Version | None) -> Version | None:
    """What follows the plus is a commit's hash or a flavour, and has no order."""
    return version and Version(version.public)


def _same_series(first: Clues, second: Clues) -> bool:
    return first.numbered is not None and second.numbered is not None and first.numbered[0] == second.numbered[0]


def _sign(first: Any, second: Any) -> int:
    return 0 if first is None or second is None else int(first > second) - int(first < second)
