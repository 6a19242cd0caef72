"""Takes generated kernels down the road of every cell, under one compiler or two."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.core import Cell, Result, Row, Target
from harness.core.records import HAZARDS
from harness.generate.kernel import GeneratedKernel, GeneratedOrigin
from harness.session.session import Session

RIGHT, REFUSED, UNJUDGED = "right", "refused", "unjudged"


@dataclass(frozen=True)
class Answer:
    """One compiler's. A `status` other than the three above is the outcome of a fault, such as `bits` or `raced`."""

    status: str
    words: str = ""
    bits: str | None = None
    evidence: str | None = None

    @property
    def is_wrong(self) -> bool:
        return self.status not in (RIGHT, REFUSED, UNJUDGED)

    def explained_by(self, simulated: "Answer") -> "Answer":
        """A GPU shows only what a hazard leads to, while faults are declared by the hazard itself."""
        is_race = simulated.status in ("raced", "uninitialised") and self.status in ("bits", "unwritten")
        if is_race or self.status in HAZARDS.get(simulated.status, ()):
            return Answer(simulated.status, f"{self.words}\n{simulated.words}", self.bits, self.evidence)
        return self


@dataclass(frozen=True)
class Answers:
    """That of the one compiler, or those of the old and the new."""

    each: tuple[Answer, ...]

    @property
    def symptom(self) -> tuple[str, ...]:
        return tuple(each.status for each in self.each)

    @property
    def is_judged(self) -> bool:
        return UNJUDGED not in self.symptom and set(self.symptom) != {REFUSED}

    @property
    def is_failure(self) -> bool:
        """Of two compilers, a difference. That the new one takes what the old one refused is none."""
        if len(self.each) == 1:
            return self.each[0].is_wrong
        old, new = self.each
        is_other = old.status != new.status or (old.status == "bits" and old.bits != new.bits)
        return self.is_judged and is_other and self.symptom != (REFUSED, RIGHT)

    @property
    def worst(self) -> Answer:
        return max(reversed(self.each), key=lambda each: (each.is_wrong, each.status != RIGHT))


def answers(
    session: Session, target: Target, kernels: Sequence[GeneratedKernel], *, is_draft: bool = False
) -> list[Answer]:
    cells = [GeneratedOrigin(each).cell(target) for each in kernels]
    session.workers.judges(cells[0], len(cells))
    tasks = dict(zip(cells, session.build(cells, is_draft=is_draft), strict=True))

    def tried(some: list[Cell], *, simulates: bool) -> dict[Cell, Answer]:
        results = session.run([tasks[cell] for cell in some], some, simulates=simulates)
        checked = session.check([(cell, result, session.blobs) for cell, result in zip(some, results, strict=True)])
        return {cell: _answer(result, each.row) for cell, result, each in zip(some, results, checked, strict=True)}

    found = tried(cells, simulates=False)
    failed = [cell for cell in cells if target.is_gpu and found[cell].is_wrong and found[cell].evidence != "model"]
    for cell, simulated in tried(failed, simulates=True).items():
        found[cell] = found[cell].explained_by(simulated)
    return [found[cell] for cell in cells]


def _answer(result: Result, row: Row) -> Answer:
    (outcome,) = result.outcomes.values()
    if outcome.kind == "refused":
        return Answer(REFUSED, outcome.detail)
    if outcome.kind == "timed-out" and not outcome.code:
        # Slow is not wrong, and each candidate of a shrink would take as long.
        return Answer(UNJUDGED, "its compile takes too long")
    if row.verdict == "wrong":
        # Its case file will have the fault.
        told = [each for each in row.details if "fault(" not in each]
        return Answer(outcome.kind, "\n".join([row.summary, *told[:3]]), outcome.bits, result.evidence)
    return Answer(RIGHT, evidence=result.evidence) if row.verdict in ("new", "pass") else Answer(UNJUDGED, row.summary)


class Trials:
    def __init__(self, sessions: Sequence[Session], target: Target) -> None:
        self.sessions, self.target = sessions, target

    def run(self, kernels: Sequence[GeneratedKernel], *, is_draft: bool = False) -> list[Answers]:
        if not (distinct := list(dict.fromkeys(kernels))):
            return []
        by_compiler = [answers(each, self.target, distinct, is_draft=is_draft) for each in self.sessions]
        found = dict(zip(distinct, map(Answers, zip(*by_compiler, strict=True)), strict=True))
        return [found[each] for each in kernels]
