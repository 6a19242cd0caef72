"""From cells to results: builds them, and takes each one's strongest evidence."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from harness import backends
from harness.build.builder import build, unbuilt
from harness.build.trial import Trials
from harness.core import code_digests
from harness.core.cell import Cell
from harness.core.errors import GoldenError
from harness.core.evidence import Evidence
from harness.core.golden import Golden, plans_digest
from harness.core.records import Native, Outcome, Program, Result, Task
from harness.core.targets import hardware
from harness.run import runner
from harness.session.workspace import Workspace
from harness.store.folder import CaseStore, store_at


def tasks_for(cells: Sequence[Cell], workspace: Workspace) -> list[Task]:
    """Builds each, whether or not this machine can run it."""
    return _tasks(cells, _shortcuts(cells, workspace, native=False, wants_built=lambda _: True), workspace, [])[0]


def _shortcuts(
    cells: Sequence[Cell], workspace: Workspace, *, native: bool, wants_built: Callable[[Cell], bool]
) -> dict[Cell, Native | Outcome]:
    """For the cells that are not built."""
    missing = {name: backends.get(name).missing(workspace.front) for name in {cell.target.backend for cell in cells}}
    found: dict[Cell, Native | Outcome] = {}
    for cell in cells:
        backend, is_here = backends.get(cell.target.backend), hardware().executes(cell.target.arch)
        if reason := missing[backend.name]:
            found[cell] = Outcome("unchecked", f"{backend.name} is {reason}")
        elif not is_here and (native or not backend.builds or not wants_built(cell)):
            found[cell] = runner.cannot_run(cell.target)
        elif native:
            found[cell] = Native("--golden-native asks for it")
    return found


def _tasks(
    cells: Sequence[Cell], shortcuts: dict[Cell, Native | Outcome], workspace: Workspace, tried: Sequence[Cell]
) -> tuple[list[Task], dict[Cell, dict[str, Outcome]]]:
    tasks, failures = build([cell for cell in cells if cell not in shortcuts], workspace, tried)
    built = iter(tasks)
    return [unbuilt(cell, shortcuts[cell], workspace) if cell in shortcuts else next(built) for cell in cells], failures


def produce(
    cells: Sequence[Cell], workspace: Workspace, *, native: bool, wants_built: Callable[[Cell], bool]
) -> list[Result]:
    trials, shortcuts = Trials(workspace), _shortcuts(cells, workspace, native=native, wants_built=wants_built)
    present = {name for name in {cell.target.backend for cell in cells} if not backends.get(name).missing()}
    tried = [
        cell
        for cell, value in shortcuts.items()
        if isinstance(value, Outcome) and cell.target.backend in present and trials.is_due(cell)
    ]
    with runner.get_ready([] if native else cells, workspace):
        tasks, failures = _tasks(cells, shortcuts, workspace, tried)
        results = {each.id: each for each in _results(cells, tasks, workspace)}
    sound = []
    for cell in cells:
        result = results[cell.id]
        has_no_values = all(each.kind in ("unchecked", "refused") for each in result.outcomes.values())
        if has_no_values and cell.target.backend in present and trials.is_due(cell):
            errors = failures.get(cell) or trials.try_reference(cell)
            if errors:
                result = replace(result, outcomes=result.outcomes | errors, evidence=None)
            else:
                sound.append(cell)
        results[cell.id] = replace(result, is_native=native)
    trials.remember(sound)
    return list(results.values())


def _results(cells: Sequence[Cell], tasks: Sequence[Task], workspace: Workspace) -> list[Result]:
    assert workspace.settings is not None
    settled: list[Result] = []
    routed: list[tuple[Task, Evidence | None]] = []
    for cell, task in zip(cells, tasks, strict=True):
        way = runner.way_to_run(cell.target)
        golden = (
            None
            if way == "ran" or hardware().problem
            else same_code(cell, task, store_at(workspace.settings.snapshots).case(cell.folder))
        )
        if golden and golden.provenance and (way is None or golden.provenance.evidence == "ran"):
            recorded = golden.entry.as_outcomes()
            outcomes = {
                name: each if isinstance(each, Outcome) else recorded[name] for name, each in task.variants.items()
            }
            settled.append(Result(task.id, task.target, task.stamp, task.inputs, task.toolchain, outcomes, "same-code"))
        else:
            routed.append((task, way_to_values(cell)))
    return settled + runner.run(
        routed, workspace.blobs, workspace, {cell.id: (cell.origin, cell.target) for cell in cells}
    )


def way_to_values(cell: Cell) -> Evidence | None:
    # A GPU that is present and broken must fail the run, and not be stood in for.
    can_model = cell.target.is_gpu and not cell.exhaustive and not hardware().problem
    return runner.way_to_run(cell.target) or ("model" if can_model else None)


def same_code(cell: Cell, task: Task, store: CaseStore) -> Golden | None:
    """The record, if code digests, launch plans and inputs equal its own."""
    values = task.variants.values()
    if not any(isinstance(each, Program) for each in values) or any(isinstance(each, Native) for each in values):
        return None
    try:
        golden = store.golden(task.target, cell.point.name)
    except GoldenError:  # The judge reports it.
        return None
    if golden is None or golden.provenance is None or golden.entry.inputs != task.inputs:
        return None
    built = {name: runner.with_code(Outcome("unchecked"), each) for name, each in task.variants.items()}
    is_same = built.keys() == golden.code.keys() and all(
        code_digests.same(golden.code[name], each.code) for name, each in built.items()
    )
    return golden if is_same and plans_digest(built) == golden.provenance.plans else None


def is_settled(cell: Cell, task: Task, store: CaseStore) -> bool:
    """Whether a run could add nothing to the record."""
    golden = store.golden(task.target, cell.point.name)
    if golden is None or golden.entry.inputs != task.inputs:
        return False
    built = {name: each for name, each in task.variants.items() if isinstance(each, Outcome)}
    if any(golden.entry.outcomes.get(name) != (each.kind, None) for name, each in built.items()):
        return False
    if any(golden.entry.reasons.get(name, each.detail) != each.detail for name, each in built.items()):
        return False
    return built.keys() == golden.entry.outcomes.keys() == task.variants.keys() or bool(same_code(cell, task, store))
