"""What a cell gave under one release or commit, in a form that can be compared with another."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from harness.core import Blobs, Cell, Entry, Evidence, Outcome, Record, Result, digest
from harness.core.inputs import NOT_REPEATABLE
from harness.core.tensors import content_digest
from harness.explain.change import explain_change, joined
from harness.judge.examine import Examiner
from harness.numerics import codes, is_nan
from harness.session.session import Session

Status = Literal["right", "wrong", "refused", "unjudged", "untestable"]


class Observation(Record, frozen=True):
    """By variant: `exact` names each outcome, `loose` does so with all NaNs alike, and `code` names its program.

    `coarse` names only its layouts and what the reference says, which is all that counts of those that are `inexact`.
    """

    status: Status
    note: str = ""
    evidence: Evidence | None = None
    inputs: str = ""
    exact: dict[str, str | None] = {}  # noqa: RUF012  (msgspec copies it)
    loose: dict[str, str | None] = {}  # noqa: RUF012
    code: dict[str, str | None] = {}  # noqa: RUF012
    coarse: dict[str, str | None] = {}  # noqa: RUF012
    inexact: tuple[str, ...] = ()

    def same_as(self, other: "Observation") -> bool | None:
        """None where it cannot be told."""
        is_comparable = self.inputs == other.inputs and self.exact.keys() == other.exact.keys()
        if not is_comparable or "untestable" in (self.status, other.status):
            return None
        is_modelled = "model" in (self.evidence, other.evidence)

        def same(name: str) -> bool | None:
            is_inexact = name in self.inexact + other.inexact
            ours, theirs = (
                (each.coarse if is_inexact else each.loose if is_modelled else each.exact).get(name)
                for each in (self, other)
            )
            if ours and theirs:
                return ours == theirs
            if "refused" in (ours, theirs):
                return False
            return True if self.code[name] and self.code[name] == other.code[name] else None

        answers = set(map(same, self.exact))
        return False if False in answers else None if None in answers else True

    @property
    def is_broken(self) -> bool:
        """Whether the release starts, and it is the case that does not import or trace. Such an error has its place."""
        return self.status == "untestable" and bool(re.match(r"/.*?\.py\b", self.note))

    @property
    def lacks_values(self) -> bool:
        return None in self.exact.values()


class _Judged(NamedTuple):
    """One variant's part of an Observation."""

    status: Status
    exact: str | None = None
    loose: str | None = None
    coarse: str | None = None


def observe_all(results: Sequence[tuple[Cell, Result]], session: Session) -> list[Observation]:
    replies = session.workers.with_references(_observe, [(*each, session.blobs) for each in results])
    return [Observation("untestable", each.detail) if isinstance(each, Outcome) else each for each in replies]


def _observe(cell: Cell, result: Result, blobs: Blobs) -> Observation:
    """Faults excuse nothing here, and goldens play no part."""
    for outcome in result.outcomes.values():
        if outcome.kind == "error" or (outcome.kind == "unchecked" and outcome.code is None):
            return Observation("untestable", outcome.detail)
    if result.inputs not in ("", cell.inputs.digest):
        return Observation("untestable", NOT_REPEATABLE)
    examiner = _examiner(cell, blobs, result)
    judged = {name: _judge(examiner, outcome) for name, outcome in result.outcomes.items()}
    order: list[Status] = ["wrong", "refused", "unjudged", "right"]
    worst = min(judged, key=lambda name: order.index(judged[name].status))
    return Observation(
        status=judged[worst].status,
        note=result.outcomes[worst].detail if result.outcomes[worst].kind != "bits" else "",
        evidence="model" if result.is_modelled else result.evidence,
        inputs=cell.inputs.digest,
        exact={name: each.exact for name, each in judged.items()},
        loose={name: each.loose for name, each in judged.items()},
        code={name: each.code and digest(each.code, each.plan) for name, each in result.outcomes.items()},
        coarse={name: each.coarse for name, each in judged.items()},
        inexact=tuple(result.inexact),
    )


def _examiner(cell: Cell, blobs: Blobs, *results: Result) -> Examiner:
    stored = [each.bits for result in results for each in result.outcomes.values() if each.bits]
    return Examiner(cell, results[0].toolchain, blobs.get_tensors, stored)


def _judge(examiner: Examiner, outcome: Outcome) -> _Judged:
    if outcome.kind == "unchecked":
        return _Judged("unjudged")
    if outcome.bits is None or (outcome.kind == "unstable" and examiner.is_bitwise):
        return _Judged("refused" if outcome.kind == "refused" else "wrong", outcome.kind, outcome.kind, outcome.kind)
    is_right = outcome.kind != "unwritten" and examiner.is_right(outcome.bits)
    status: Status = "unjudged" if is_right is None else "right" if is_right else "wrong"
    if outcome.inexact and is_right is None:
        return _Judged(status)
    coarse = digest(status, [(each.dtype.name, each.shape) for each in examiner.outputs(outcome.bits)])
    if outcome.inexact or not examiner.is_bitwise:
        return _Judged(status, coarse, coarse, coarse)
    stored = examiner.load(outcome.bits)
    alike = {name: np.where(is_nan(each), ~codes(each).dtype.type(0), codes(each)) for name, each in stored.items()}
    return _Judged(status, outcome.bits, content_digest(alike), coarse)


def difference(cell: Cell, old: Result, new: Result, blobs: Blobs) -> list[str]:
    entries, examiner = [], _examiner(cell, blobs, new, old)

    def is_noise(name: str) -> bool:
        before, after = (_judge(examiner, each.outcomes[name]) for each in (old, new))
        return before.coarse == after.coarse or before.status == after.status == "unjudged"

    noise = set(filter(is_noise, old.inexact | new.inexact))
    for result in (old, new):
        outcomes = {name: (each.kind, each.bits) for name, each in result.outcomes.items()}
        outcomes |= dict.fromkeys(noise, ("varies", None))
        reasons = {name: each.detail for name, each in result.outcomes.items() if not each.bits}
        entries.append(Entry(cell.inputs.digest, outcomes, reasons))
    if not (parts := explain_change(entries[0], entries[1], examiner)):
        return []
    explanation = joined(parts)
    return [explanation.headline, *explanation.lines]
