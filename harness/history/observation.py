"""What a cell gave under one release or commit, in a form that can be compared with another."""

import re
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from harness.core import Blobs, Cell, Entry, Evidence, Outcome, Record, Result, Target, Tensors, digest
from harness.core.inputs import NOT_REPEATABLE
from harness.core.points import UNNAMED
from harness.core.tensors import content_digest
from harness.explain.change import explain_change, joined
from harness.judge.examine import Examiner
from harness.numerics import FORMATS, Array, codes, is_nan
from harness.session.session import Session

Status = Literal["right", "wrong", "refused", "unjudged", "untestable"]


class Observation(Record, frozen=True):
    """By variant: `exact` names each outcome, `loose` does so with all NaNs alike, and `code` names its program.

    `coarse` names only its layouts and what the reference says, which is all that counts of those that are `inexact`.
    A launch that `follows_noise` comes after one whose bits may vary, and its inputs may vary with them.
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
    follows_noise: bool = False

    def same_as(self, other: "Observation") -> bool | None:
        """None where it cannot be told."""
        is_comparable = not self.has_other_inputs(other) and self.exact.keys() == other.exact.keys()
        if not is_comparable or "untestable" in (self.status, other.status):
            return None
        is_modelled = "model" in (self.evidence, other.evidence)

        def same(name: str) -> bool | None:
            is_inexact = name in self.inexact + other.inexact or self.inputs != other.inputs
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

    def has_other_inputs(self, other: "Observation") -> bool:
        is_tested = "untestable" not in (self.status, other.status)
        return is_tested and self.inputs != other.inputs and not (self.follows_noise and other.follows_noise)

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


def of_test(ending: Literal["passed", "failed", "crashed"], note: str = "") -> Observation:
    """An ordinary test itself. Two failures are the same result, whatever their words."""
    same: dict[str, str | None] = {UNNAMED: ending}
    return Observation("right" if ending == "passed" else "wrong", note, exact=same, loose=same, coarse=same)


def of_values(result: Result, load: Callable[[str], Tensors], test: Status, *, varies: bool) -> Observation:
    """A launch or a `tensor_snapshot`, whose reference is a test with this status."""
    origin: Any = None  # It is judged where it was made.
    cell = Cell(
        origin=origin, target=Target("", result.target), file="", case="", builder=dict, generator=tuple,
        deterministic=not varies, is_judged_by_test=True,
    )  # fmt: skip
    examiner = _ByTest(cell, result.toolchain, load, result.files)
    examiner.has_passed = {"right": True, "wrong": False}.get(test)
    return _untestable(result) or _observation(examiner, result, result.inputs)


class _ByTest(Examiner):
    has_passed: bool | None = None

    def is_right(self, bits: str | None) -> bool | None:
        return self.has_passed


def _observe(cell: Cell, result: Result, blobs: Blobs) -> Observation:
    if untestable := _untestable(result):
        return untestable
    if result.inputs not in ("", cell.inputs.digest):
        return Observation("untestable", NOT_REPEATABLE)
    return _observation(_examiner(cell, blobs, result), result, cell.inputs.digest)


def _untestable(result: Result) -> Observation | None:
    for outcome in result.outcomes.values():
        if outcome.kind == "error" or (outcome.kind == "unchecked" and outcome.code is None):
            return Observation("untestable", outcome.detail)
    return None


def _observation(examiner: Examiner, result: Result, inputs: str) -> Observation:
    """Faults excuse nothing here, and goldens play no part."""
    judged = {name: _judge(examiner, outcome) for name, outcome in result.outcomes.items()}
    order: list[Status] = ["wrong", "refused", "unjudged", "right"]
    worst = min(judged, key=lambda name: order.index(judged[name].status))
    return Observation(
        status=judged[worst].status,
        note=result.outcomes[worst].detail if result.outcomes[worst].kind != "bits" else "",
        evidence="model" if result.is_modelled else result.evidence,
        inputs=inputs,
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
    alike = {name: _nans_alike(each) for name, each in examiner.load(outcome.bits).items()}
    return _Judged(status, outcome.bits, content_digest(alike), coarse)


def _nans_alike(array: Array) -> Array:
    """A test's tensors may have any dtype."""
    if array.dtype.name not in FORMATS:
        return array
    return np.where(is_nan(array), ~codes(array).dtype.type(0), codes(array))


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
