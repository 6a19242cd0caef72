"""The verdict on a cell."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from harness.core import Cell, Golden, Result, Tensors, Verdict, code_digests
from harness.core.errors import AbridgedError, GoldenError, UncheckedError
from harness.core.inputs import NOT_REPEATABLE
from harness.core.records import HAZARDS
from harness.judge import matching
from harness.judge.examine import Examiner, Findings
from harness.judge.matching import Match

# A ground is why a cell has its verdict. `_ground` picks one, and session/diagnosis.py has the words for each.
_VERDICTS: dict[str, Verdict] = {
    "partly differs": "changed",
    "code differs": "changed",
    "problems": "wrong",
    "damaged": "changed",
    "no golden": "new",
    "more variants": "new",
    "differs": "changed",
    "other tensor cores": "unchecked",
    "nothing to hold it to": "unchecked",
    "fault": "known",
    "refusal": "refused",
    "holds": "pass",
}


@dataclass(frozen=True)
class Stored:
    """What the store has for a cell: its `own` golden and any `damage` to that one's files.

    With none, `siblings` are the whole goldens of the same backend on other archs, but for the simulator's.
    """

    own: Golden | None = None
    damage: str | None = None
    siblings: Sequence[Golden] = ()


@dataclass(frozen=True)
class Judgement:
    """`golden` is the cell's own, or a sibling with equal bits. `unchecked` says why some variants got no values."""

    ground: str
    result: Result
    stored: Stored
    examiner: Examiner
    findings: Findings
    match: Match
    golden: Golden | None
    unchecked: str | None
    # Whether only the sample of an abridged golden was at hand.
    is_sampled: bool

    @property
    def verdict(self) -> Verdict:
        return _VERDICTS[self.ground]


def judge(cell: Cell, result: Result, stored: Stored, load: Callable[[str], Tensors]) -> Judgement:
    """The result must have no error. `load` gives the tensors that a digest names.

    Raises UncheckedError where nothing can be said, and GoldenError for a mistake in the case.
    """
    if result.inputs not in ("", cell.inputs.digest):
        raise GoldenError(f"{cell.place}: {NOT_REPEATABLE}")
    readable = None if stored.damage else stored.own
    comparable = readable.entry.files if readable and readable.entry.inputs == cell.inputs.digest else set()
    sampled: list[str] = []

    def load_or_stand_in(name: str) -> Tensors:
        try:
            return load(name)
        except AbridgedError as error:
            if result.evidence != "same-code":
                raise
            sampled.append(name)
            return examiner.stand_in(error.abridged)

    examiner: Examiner = Examiner(cell, result.toolchain, load_or_stand_in, result.files | comparable)
    foreign = matching.foreign_variants(result)
    findings = examiner.examine(result.outcomes, stored.own.entry.bits if stored.own else {}, foreign=foreign)
    if sampled and not findings.problems:
        _check_seen_whole(examiner, result, stored, sampled[0])
    entry = matching.entry_of(result, examiner, findings)
    match = matching.match(entry, readable, result, examiner) if readable else Match(entry, entry, [])
    for name, seen in match.seen.outcomes.items() if cell.reference is None else ():
        # With no reference, a race shows as bits other than those of a run in which it did not.
        if seen[0] == "bits" and seen != entry.outcomes[name]:
            findings.faults |= dict.fromkeys(examiner.races(name), True)

    unchecked = next((each.detail for each in result.outcomes.values() if each.kind == "unchecked"), None)
    if unchecked is None and foreign and not cell.has_reference:
        what = "an inexact result" if result.inexact else "what another arch's tensor cores give"
        unchecked = f"only a reference can judge {what}, and it has none"
        unchecked += "".join(f": {reason}" for reason in sorted(result.inexact.values())[:1])
    if unchecked is not None and not findings.problems:
        golden, ground = stored.own, _ground_without_values(result, stored, match, unchecked)
    else:
        golden = stored.own or _equal_sibling(cell, result, stored, match, examiner.load)
        ground = _ground(examiner, result, stored, findings, match, golden)
    return Judgement(ground, result, stored, examiner, findings, match, golden, unchecked, bool(sampled))


def _check_seen_whole(examiner: Examiner, result: Result, stored: Stored, bits: str) -> None:
    """A sample can show that an abridged golden is wrong, and never that it is right."""
    if examiner.cell.reference is None:
        is_settled = result.kinds <= {"bits", "refused"} and len(result.files) == 1
    else:
        accepted_by = stored.own and stored.own.provenance and stored.own.provenance.accepted_by
        is_settled = bool(accepted_by) and accepted_by == examiner.reference_digest(bits)
    if not is_settled:
        raise UncheckedError(
            "its code is as recorded, but its golden is abridged, and this reference never saw it whole"
        )


def _ground_without_values(result: Result, stored: Stored, match: Match, unchecked: str) -> str:
    """It is a skip only if nothing that is known of the cell differs from its record."""
    if (own := stored.own) is None:
        raise UncheckedError(unchecked)
    is_comparable = not stored.damage and match.seen.inputs == own.entry.inputs
    if is_comparable and (match.seen.moves_from(own.entry) or match.seen.other_reasons(own.entry)):
        return "partly differs"
    if matching.code_change(result, own):
        return "code differs"
    if any(code_digests.same(own.code.get(name), each.code) is None for name, each in result.outcomes.items()):
        unchecked += "; its record does not cover static shared memory: update it on a GPU"
    raise UncheckedError(unchecked)


def _ground(
    examiner: Examiner, result: Result, stored: Stored, findings: Findings, match: Match, golden: Golden | None
) -> str:
    if findings.problems:
        return "problems"
    if stored.damage:
        return "damaged"
    if golden is None and result.evidence != "model":
        return "no golden"
    if golden is None and not examiner.cell.has_reference and not result.kinds & HAZARDS.keys():
        return "nothing to hold it to"
    if stored.own and not match.seen.equals(old := stored.own.entry):
        keeps_all = match.seen.inputs == old.inputs and old.outcomes.items() <= match.seen.outcomes.items()
        return "more variants" if keeps_all and not match.seen.other_reasons(old) else "differs"
    if match.unbound and not examiner.cell.has_reference:
        return "other tensor cores"
    if any(findings.faults.values()):
        return "fault"
    return "refusal" if result.is_refused and examiner.cell.must_refuse is None else "holds"


def _equal_sibling(
    cell: Cell, result: Result, stored: Stored, match: Match, load: Callable[[str], Tensors]
) -> Golden | None:
    for each in stored.siblings:
        if match.seen.same_as(each.entry):
            # Samples of a result that varies must agree in shape and dtype.
            examiner = Examiner(cell, result.toolchain, load, result.files | each.entry.files)
            if matching.match(match.seen, each, result, examiner).seen.equals(each.entry):
                return each
    return None
