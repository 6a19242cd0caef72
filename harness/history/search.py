"""History and bisection over a list of releases."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from harness.core import Cell
from harness.core.records import HAZARDS
from harness.explain.wording import SIMULATED
from harness.history.observation import Observation
from harness.history.releases import Release, compare_link
from harness.history.results import ReleaseResults
from harness.history.tests_by_release import TestCell

_MOVES = {("wrong", "right"): "a fix", ("right", "wrong"): "a regression"}


class Trials[C: (Cell, TestCell)](Protocol):
    """What cells have given under releases: those of cases, or those of ordinary tests."""

    seen: dict[tuple[Release, C], Observation]

    def try_out(self, wanted: Mapping[Release, Sequence[C]]) -> None: ...

    def difference(self, cell: C, old: Release, new: Release) -> list[str]: ...


@dataclass
class Finding:
    """One cell in the JSON. `candidates` lists the releases among which the change lies, where no one is sure."""

    id: str
    first_changed: str | None = None
    summary: str = ""
    details: list[str] = field(default_factory=list)
    candidates: list[str] = field(default_factory=list)
    evidence: str | None = None
    releases: dict[str, str] = field(default_factory=dict)
    # The release before the change, or before the first candidate.
    last_unchanged: str | None = None
    source_diff: list[str] = field(default_factory=list)


def history[C: (Cell, TestCell)](tested: Trials[C], releases: Sequence[Release], cells: Sequence[C]) -> list[Finding]:
    tested.try_out(dict.fromkeys(releases, cells))
    return [_conclude(tested, releases, cell) for cell in cells]


def bisect[C: (Cell, TestCell)](tested: Trials[C], releases: Sequence[Release], cells: Sequence[C]) -> list[Finding]:
    tested.try_out(dict.fromkeys((releases[0], releases[-1]), cells))
    while True:
        open_ranges = {cell: between for cell in cells if (between := _untried(tested, releases, cell))}
        if not open_ranges:
            return [_conclude(tested, releases, cell) for cell in cells]
        wanted = defaultdict(list)
        for cell, between in open_ranges.items():
            # Code digests go up and down with no order to search, so without values every release is built.
            needs_all = any(tested.seen[end, cell].lacks_values for end in (releases[0], releases[-1]))
            needs_all &= not _ends_broken(tested, releases, cell)
            for release in between if needs_all else [between[len(between) // 2]]:
                wanted[release].append(cell)
        tested.try_out(wanted)


def _answers[C: (Cell, TestCell)](tested: Trials[C], releases: Sequence[Release], cell: C) -> dict[int, bool | None]:
    """For each release that was tried: whether it gives the old result, or if the new end breaks the case, any."""
    old, seen = tested.seen[releases[0], cell], [tested.seen.get((each, cell)) for each in releases]

    def works(each: Observation) -> bool | None:
        return None if each.status == "untestable" and not each.is_broken else not each.is_broken

    is_break = _ends_broken(tested, releases, cell)
    return {index: works(each) if is_break else each.same_as(old) for index, each in enumerate(seen) if each}


def _ends_broken[C: (Cell, TestCell)](tested: Trials[C], releases: Sequence[Release], cell: C) -> bool:
    """A break that heals before the new end is not what the user is after."""
    return tested.seen[releases[-1], cell].is_broken and tested.seen[releases[0], cell].status != "untestable"


def _bracket(answers: dict[int, bool | None]) -> tuple[int, int] | None:
    """The first release known to differ, and the last before it that is known not to."""
    high = min((index for index, same in answers.items() if same is False), default=None)
    if high is None:
        return None
    return max((index for index, same in answers.items() if same and index < high), default=0), high


def _untried[C: (Cell, TestCell)](tested: Trials[C], releases: Sequence[Release], cell: C) -> list[Release]:
    answers, last = _answers(tested, releases, cell), len(releases) - 1
    has_both_ends = all(tested.seen[end, cell].status != "untestable" for end in (releases[0], releases[-1]))
    if answers[last] or not (has_both_ends or _ends_broken(tested, releases, cell)):
        return []
    if tested.seen[releases[-1], cell].has_other_inputs(tested.seen[releases[0], cell]):
        return []
    low, high = _bracket(answers) or (0, last)
    return [releases[index] for index in range(low + 1, high) if index not in answers]


def _conclude[C: (Cell, TestCell)](tested: Trials[C], releases: Sequence[Release], cell: C) -> Finding:
    seen = {each: tested.seen[each, cell] for each in releases if (each, cell) in tested.seen}
    evidence = sorted({each.evidence for each in seen.values() if each.evidence and each.evidence != "build"})
    statuses: dict[str, str] = {release.name: each.status for release, each in seen.items()}
    finding = Finding(cell.id, evidence=" ".join(evidence) or None, releases=statuses)
    untestable = [f"{at.name} is untestable: {each.note}" for at, each in seen.items() if each.status == "untestable"]
    answers = _answers(tested, releases, cell)
    if len(untestable) == len(releases):
        finding.summary = "no release could be tested"
    elif seen[releases[0]].status == "untestable":
        finding.summary = "the old end is untestable, so there is nothing to compare with: choose a later --old"
    elif bracket := _bracket(answers):
        old, new = (releases[index] for index in bracket)
        finding.first_changed, finding.last_unchanged = new.name, old.name
        move = _MOVES.get((seen[old].status, seen[new].status))
        finding.summary = f"first changed in {new.name}: {move or f'{seen[old].status} before, {seen[new].status} now'}"
        if seen[new].is_broken:
            finding.summary = f"first broken in {new.name}: {seen[new].note}"
            untestable = [
                f"{at.name} is untestable: {seen[at].note}" for at in seen if answers[releases.index(at)] is None
            ]
        if bracket[1] - bracket[0] > 1:
            finding.candidates = [each.name for each in releases[bracket[0] + 1 : bracket[1] + 1]]
            finding.summary += (
                f"; the change may lie in any of {', '.join(finding.candidates)}, since only the last could be judged"
            )
        finding.details = [] if seen[new].is_broken else tested.difference(cell, old, new)
        finding.details += filter(None, [compare_link(old, new)])
    elif moved := [at.name for at, each in seen.items() if each.has_other_inputs(seen[releases[0]])]:
        finding.summary = f"cannot be told: its inputs in {moved[0]} are not those in {releases[0].name}"
    elif any(each.lacks_values and answers[releases.index(release)] is None for release, each in seen.items()):
        built = [(release, each.code) for release, each in seen.items() if each.status != "untestable"]
        steps = [(old.name, new.name) for (old, before), (new, after) in itertools.pairwise(built) if before != after]
        finding.candidates, finding.last_unchanged = [new for _, new in steps], steps[0][0] if steps else None
        names = ", ".join(finding.candidates)
        finding.summary = f"no values without a GPU; candidates, where its machine code changed: {names}"
    elif seen[releases[-1]].status == "untestable":
        finding.summary = "the new end is untestable: choose an earlier --new"
    elif len(seen) < len(releases):
        ends = f"{seen[releases[0]].status} in {releases[0].name} and {releases[-1].name}"
        finding.summary = f"both ends agree ({ends}); `golden history` shows whether it changed and changed back"
    else:
        finding.summary = "the same in every release that could be tested"
    if "model" in evidence:
        is_inexact = any(each.inexact for each in seen.values())
        finding.summary += f" [{SIMULATED}{'; inexact bits were not compared' * is_inexact}]"
    finding.details += untestable
    return finding


def folded[C: (Cell, TestCell)](tested: Trials[C], releases: Sequence[Release], cell: C) -> Iterator[tuple[str, str]]:
    """Stretches of releases with one result, which has a letter, so that one that comes back shows."""
    kinds: list[Observation] = []

    def described(release: Release) -> str:
        seen = tested.seen[release, cell]
        if seen.status == "untestable":
            return "   untestable"
        index = next((index for index, each in enumerate(kinds) if each.same_as(seen)), len(kinds))
        if index == len(kinds):
            kinds.append(seen)
        notes = sorted(HAZARDS.keys() & seen.exact.values()) + ["by machine code"] * seen.lacks_values
        notes += ["other inputs"] * seen.has_other_inputs(kinds[0])
        return f"{chr(ord('A') + index % 26)}  {seen.status}{''.join(f' ({each})' for each in notes)}"

    for text, group in itertools.groupby(releases, described):
        first, *rest = group
        yield f"{first.name} to {rest[-1].name}" if rest else first.name, text


def add_source_diffs(tested: ReleaseResults, releases: Sequence[Release], findings: Mapping[Cell, Finding]) -> None:
    named, steps = {each.name: each for each in releases}, {}
    for cell, finding in findings.items():
        if finding.last_unchanged:
            steps[cell] = named[finding.last_unchanged], named[finding.first_changed or finding.candidates[0]]
    working = {cell: pair for cell, pair in steps.items() if not tested.seen[pair[1], cell].is_broken}
    for cell, lines in tested.source_diffs(working).items():
        findings[cell].source_diff = lines
