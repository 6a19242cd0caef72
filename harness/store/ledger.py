"""The two text files of a case and target: the ledger of outcomes, and the evidence behind it."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import msgspec

from harness.core import Entry, Provenance, Recorded
from harness.core.errors import GoldenError
from harness.core.records import HAZARDS
from harness.core.tensors import FORMAT_VERSION, check_version

_HEADER = re.compile(r"kernel-golden (?:ledger|evidence) (\d+)")
_WITHOUT_BITS = ("refused", "crashed", "timed-out", "unstable", "overran", *HAZARDS)
_OUTCOME = re.compile(rf"(bits|varies|unwritten):([0-9a-f]{{16}})|({'|'.join(_WITHOUT_BITS)})")
_INPUTS = re.compile(r"inputs:([0-9a-f]{16})")
# A test's empty parameter id leaves only the dot and the digest.
_POINT = re.compile(r"([\w+-]|\.[0-9a-f]{16})[\w.+-]*")
_REASON = re.compile(r"#reason\s+(\S+)\s+([^:]+):\s*(.*)")
_OPTIONAL = re.compile(r"#optional\s+(\S+)")
_MODEL = re.compile(r"#model\s+(\S+)")
_CONFLICT = ("<<<<<<<", "=======", ">>>>>>>", "|||||||")


def _body(data: bytes, path: Path | str, mend: str) -> list[tuple[int, str]]:
    """The numbered lines after the header."""
    lines = [(number, line.strip()) for number, line in enumerate(data.decode("utf-8-sig", "replace").splitlines(), 1)]
    lines = [(number, line) for number, line in lines if line and not line.startswith("#")]
    for number, line in lines:
        if line.startswith(_CONFLICT):
            raise GoldenError(f"{path}:{number}: merge conflict: {mend}")
    header = _HEADER.fullmatch(" ".join(lines[0][1].split())) if lines else None
    if header is None:
        raise GoldenError(f"{path}:1: the header line is missing: restore the file from version control")
    check_version(int(header[1]), path)
    return lines[1:]


def parse_ledger(data: bytes, path: Path | str) -> dict[str, Entry]:
    points = defaultdict(list)
    for number, line in _body(data, path, "keep either side's lines, then run pytest to see whether they hold"):
        point, *rest = line.split(maxsplit=1)
        points[point].append((number, "".join(rest)))
    entries = {}
    for point, lines in points.items():
        try:
            if not _POINT.fullmatch(point):
                raise ValueError("it does not start with a params point")
            entries[point] = _entry(tuple(text for _, text in lines))
        except ValueError as error:
            text = f"bad record of {point}: {error}; restore it from version control"
            raise GoldenError(f"{path}:{lines[0][0]}: {text}") from None
    for line in map(str.strip, data.decode(errors="replace").splitlines() if b"#" in data else ()):
        if (note := _REASON.fullmatch(line)) and (entry := entries.get(note[1])):
            refused = [name for name in note[2].split() if entry.outcomes.get(name) == ("refused", None)]
            reasons = dict.fromkeys(refused, " ".join(note[3].split()))
            entries[note[1]] = replace(entry, reasons={**entry.reasons, **reasons})
        elif (note := _OPTIONAL.fullmatch(line)) and note[1] in entries:
            entries[note[1]] = replace(entries[note[1]], is_optional=True)
        elif (note := _MODEL.fullmatch(line)) and note[1] in entries:
            entries[note[1]] = replace(entries[note[1]], is_modelled=True)
    return entries


@lru_cache(4096)
def _entry(lines: tuple[str, ...]) -> Entry:
    inputs: set[str] = set()
    outcomes: dict[str, Recorded] = {}
    for fields in map(str.split, lines):
        given, outcome = (_INPUTS.fullmatch(fields[0]), _OUTCOME.fullmatch(fields[1])) if fields[2:] else (None, None)
        if given is None or outcome is None:
            raise ValueError("expected `POINT inputs:DIGEST OUTCOME VARIANT...`")
        inputs.add(given[1])
        recorded: Recorded = (outcome[1] or outcome[3], outcome[2])  # type: ignore[assignment]
        if len(inputs) > 1 or any(outcomes.setdefault(variant, recorded) != recorded for variant in fields[2:]):
            raise ValueError("its lines contradict each other")
    return Entry(inputs.pop(), outcomes)


def format_ledger(entries: Mapping[str, Entry]) -> bytes:
    lines = []
    for point, entry in sorted(entries.items()):
        lines += [*(f"{point} {line}" for line in entry.lines), *entry.notes(point)]
    return "\n".join([f"kernel-golden ledger {FORMAT_VERSION}", *lines, ""]).encode()


_PROVENANCE = msgspec.json.Decoder(tuple[str, Provenance])
_EVIDENCE_MEND = "it is generated, so take either side whole; the next --snapshot-update refreshes it"


def parse_evidence(data: bytes, path: Path | str) -> dict[str, Provenance]:
    provenances = {}
    for number, line in _body(data, path, _EVIDENCE_MEND):
        try:
            point, provenance = _PROVENANCE.decode(line)
        except msgspec.DecodeError:
            raise GoldenError(f"{path}:{number}: bad line: restore the file, or delete it and update") from None
        provenances[point] = provenance
    return provenances


def format_evidence(provenances: Mapping[str, Provenance]) -> bytes:
    header = f"kernel-golden evidence {FORMAT_VERSION}\n".encode()
    return header + msgspec.json.Encoder().encode_lines(sorted(provenances.items()))
