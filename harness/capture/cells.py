"""The cell of a captured launch, and its verdict."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from harness import backends
from harness.core import Cell, Evidence, Inputs, Outcome, Point, Result, Row, Target, Tensors
from harness.core.points import UNNAMED
from harness.session.checking import Checked, check
from harness.store.folder import CaseStore
from harness.store.places import Place

LAUNCH = "launch"


def launch_id(nodeid: str, name: str, target: object) -> str:
    """`name` is such as `launch1`."""
    return f"{nodeid}::{name}[{target}]"


@dataclass(frozen=True, eq=False, kw_only=True)
class CapturedCell(Cell):
    """`file` is its test's id, and `case` its own name."""

    given: Inputs

    @cached_property
    def id(self) -> str:
        return launch_id(self.file, self.case, self.target)

    @property
    def inputs(self) -> Inputs:
        return self.given

    @classmethod
    def of(cls, nodeid: str, place: Place, number: int, target: Target, inputs: Inputs) -> "CapturedCell":
        origin: Any = None  # It is judged where it was made.
        name = f"{LAUNCH}{number}"
        return cls(
            origin=origin, target=target, file=nodeid, case=name, point=Point(f"{place.point}+{name}", {}, {}),
            folder=place.folder, place=nodeid, builder=dict, generator=tuple, given=inputs, is_judged_by_test=True,
        )  # fmt: skip


@dataclass(frozen=True)
class Captured:
    """A launch of the kernel `name`, judged as if its test will pass. `tensors` has by digest what may be stored."""

    name: str
    point: str
    result: Result
    checked: Checked
    tensors: dict[str, Tensors]


def result_of(cell: CapturedCell, outcome: Outcome, evidence: Evidence | None) -> Result:
    versions = backends.versions(cell.target.backend)
    return Result(cell.id, str(cell.target), "", cell.inputs.digest, versions, {UNNAMED: outcome}, evidence)


def judged(
    cell: CapturedCell, name: str, result: Result, outputs: Tensors, store: CaseStore, earlier: Sequence[Captured]
) -> Captured:
    """`earlier` are the test's launches before this one."""
    tensors = dict.fromkeys(result.files, outputs) | {cell.inputs.digest: cell.inputs.tensors}
    checked = check(cell, result, store, tensors.__getitem__)
    own = checked.comparison.own if checked.comparison else None
    if checked.row.cause.startswith(("the inputs changed", "its inputs changed")):
        if any(_may_vary(each) for each in earlier):
            checked = _unchecked(cell, "its inputs differ from the record's, after a launch whose bits may vary")
        elif result.evidence != "ran" and (own is None or own.evidence != "model"):
            checked = _unchecked(cell, "its inputs are not those that the GPU had, so only its test has judged it")
    return Captured(name, cell.point.name, result, checked, tensors)


def _may_vary(launch: Captured) -> bool:
    comparison = launch.checked.comparison
    return bool(launch.result.inexact) or bool(comparison and comparison.seen.outcomes[UNNAMED][0] == "varies")


def _unchecked(cell: CapturedCell, reason: str) -> Checked:
    return Checked(Row(cell.id, str(cell.target), "unchecked", None, reason, cause=reason))
