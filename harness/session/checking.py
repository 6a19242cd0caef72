"""Brings one result before the judge: reads its golden, and gives back only what can travel between processes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from harness.core import Cell, Entry, Golden, Outcome, Point, Result, Row, Target, Task, Tensors, Verdict
from harness.core.errors import UncheckedError, explain
from harness.core.points import UNNAMED
from harness.core.records import HAZARDS, with_code
from harness.core.rows import ACCEPTABLE, GREEN
from harness.core.tensors import content_digest
from harness.judge.examine import Examiner
from harness.judge.recording import Recording, recording_of
from harness.judge.verdict import Judgement, Stored, judge
from harness.session.diagnosis import OBSTACLES, Block, Diagnosis, problem_text
from harness.store.folder import NO_INPUTS, CaseStore

Load = Callable[[str], Tensors]


@dataclass(frozen=True)
class Comparison:
    """The two sides of the syrupy assertion, and what an update may put in the place of the cell's `own` golden."""

    seen: Entry
    golden: Entry | None
    own: Golden | None
    is_damaged: bool
    recording: Recording


@dataclass(frozen=True)
class Checked:
    """In `next_step`, `{}` stands for the command that runs the cell again."""

    row: Row
    comparison: Comparison | None = None
    next_step: str | None = None
    is_refused: bool = False
    wanted_blocks: list[Block] = field(default_factory=list)


def stopped(cell: Cell, verdict: Verdict, text: str, place: str = "") -> Checked:
    summary, *details = text.splitlines() or [""]
    return Checked(Row(cell.id, str(cell.target), verdict, None, place + summary, details, cause=summary))


def without_judge(cell: Cell, outcome: Outcome) -> Checked:
    """For an error, a skip, or the death of the process that was to judge it."""
    if outcome.kind == "unchecked":
        return stopped(cell, "unchecked", outcome.detail)
    is_placed = re.match(r"/.*?:\d+: ", outcome.detail)
    return stopped(cell, "error", outcome.detail, "" if is_placed else f"{cell.place}: ")


def nothing_to_judge(result: Result) -> Outcome | None:
    """What leaves nothing to judge: an error, or that nothing was built or run."""
    outcomes = list(result.outcomes.values())
    if not result.inputs and all(each.kind == "unchecked" for each in outcomes):
        return outcomes[0]
    return next((each for each in outcomes if each.kind == "error"), None)


def judgement_of(cell: Cell, result: Result, store: CaseStore, load_fresh: Load) -> Judgement:
    """`load_fresh` gives what the run made. There must be something to judge."""
    point = cell.point.name

    def load(name: str) -> Tensors:
        is_recorded = result.evidence == "same-code" or name in recorded - result.files
        return store.outputs(point, name) if is_recorded else load_fresh(name)

    if own := store.golden(result.target, point):
        stored, recorded = Stored(own, store.damage(point, own.entry)), own.entry.files
    else:
        goldens = store.goldens(point, f"{cell.target.backend}:") if result.evidence not in (None, "model") else []
        stored = Stored(
            siblings=[each for each in goldens if each.evidence != "model" and not store.damage(point, each.entry)]
        )
        recorded = {name for each in goldens for name in each.entry.files}
    return judge(cell, result, stored, load)


def check(
    cell: Cell, result: Result, store: CaseStore, load_fresh: Load, blocks: Mapping[Block, Mapping[str, str]] = {}
) -> Checked:
    try:
        judgement = judgement_of(cell, result, store, load_fresh)
        if (own := judgement.stored.own) and result.evidence != "same-code":
            for bits in own.entry.files & result.files:
                store.cache_whole(cell.point.name, bits, judgement.examiner.load)
        diagnosis = Diagnosis(judgement, lambda: store.goldens(cell.point.name), blocks)
        return _checked(cell, judgement, diagnosis)
    except UncheckedError as reason:
        return stopped(cell, "unchecked", str(reason))
    except Exception as error:
        return stopped(cell, "error", explain(error, cell.place))


def _checked(cell: Cell, judgement: Judgement, diagnosis: Diagnosis) -> Checked:
    explanation, findings, result = diagnosis.explain(), judgement.findings, judgement.result
    # That a hazard did not show on hardware is no sign that it is fixed.
    told = [each for each, did in findings.faults.items() if did or result.is_modelled or each.outcome not in HAZARDS]
    row = Row(
        id=cell.id,
        target=result.target,
        verdict=judgement.verdict,
        evidence=result.evidence if judgement.unchecked is None or findings.problems else None,
        summary=explanation.headline + diagnosis.evidence_note(),
        details=explanation.lines,
        cause=explanation.cause,
        plot=explanation.plot,
        boundless=[each.place for each in findings.faults if each.is_race and not each.where],
        faults={fault.place: findings.faults[fault] for fault in told},
        excused={fault.place: (findings.wrong[fault], count) for fault, count in findings.excused.items()},
    )
    row.no_golden = result.is_modelled and judgement.golden is None and row.verdict in ("pass", "known")
    next_step = None if row.verdict in GREEN + ACCEPTABLE else "rerun: {}"
    if judgement.unchecked is not None:
        return Checked(row, next_step=next_step or f"run it on {cell.target.arch}: {{}}")
    recording, own, golden = recording_of(judgement), judgement.stored.own, judgement.golden
    if row.verdict in ACCEPTABLE and recording.obstacle:
        row.details.append(OBSTACLES[recording.obstacle].format(evidence=result.evidence, arch=cell.target.arch))
    elif row.verdict in ACCEPTABLE:
        next_step = "accept: {} --snapshot-update"
    seen = golden.entry if golden and not own else judgement.match.seen
    comparison = Comparison(seen, golden.entry if golden else None, own, bool(judgement.stored.damage), recording)
    return Checked(row, comparison, next_step, result.is_refused and cell.must_refuse is None, diagnosis.wanted)


def check_tensors(arrays: Tensors, store: CaseStore, point: str, arch: str) -> Checked:
    """What a test has computed for itself is a cell with no inputs, which has run already."""
    origin: Any = None  # It is judged where it was made.
    target, where = Target("", arch), Point(point, {}, {})
    cell = Cell(origin=origin, target=target, file="", case="", point=where, builder=dict, generator=tuple)
    result = Result(cell.id, arch, "", NO_INPUTS, {}, {UNNAMED: Outcome("bits", bits=content_digest(arrays))})
    return check(cell, result, store, lambda _: arrays)


def not_allowed(cell: Cell, task: Task, golden: Golden | None) -> list[str]:
    """The refusals and crashes of a build that the judge would call wrong."""
    built = {name: each for name, each in task.settled.items() if each.kind != "error"}
    if cell.must_refuse is not None:
        built |= {
            name: with_code(Outcome("unchecked"), each) for name, each in task.variants.items() if name not in built
        }
    if not built:
        return []
    findings = Examiner(cell, task.toolchain, lambda _: {}, ()).examine(built, golden.entry.bits if golden else {})
    return list(map(problem_text, findings.problems))
