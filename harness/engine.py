"""From cells to results: builds them, and takes each one's strongest evidence."""

from collections.abc import Callable, Sequence

from harness import backends
from harness.build.builder import build, unbuilt
from harness.declare.cell import Cell
from harness.declare.project import address
from harness.errors import GoldenError
from harness.records import Evidence, Native, Outcome, Program, Result, Task
from harness.run import runner
from harness.store.ledger import Proof
from harness.store.shelf import Golden, Shelf
from harness.targets import machine
from harness.workspace import Workspace


def tasks_for(
    cells: Sequence[Cell], workspace: Workspace, *, native: bool, wants_built: Callable[[Cell], bool]
) -> list[Task]:
    missing = {name: backends.get(name).missing(workspace.front) for name in {cell.target.backend for cell in cells}}

    def shortcut(cell: Cell) -> Native | Outcome | None:
        backend, is_here = backends.get(cell.target.backend), machine().executes(cell.target.arch)
        if reason := missing[backend.name]:
            return Outcome("unchecked", f"{backend.name} is {reason}")
        if not is_here and (native or not backend.builds or not wants_built(cell)):
            return runner.cannot_run(cell.target)
        return Native("--golden-native asks for it") if native else None

    shortcuts = {cell: shortcut(cell) for cell in cells}
    built = iter(build([cell for cell in cells if shortcuts[cell] is None], workspace))
    return [unbuilt(cell, value, workspace) if (value := shortcuts[cell]) else next(built) for cell in cells]


def produce(
    cells: Sequence[Cell], workspace: Workspace, *, native: bool, wants_built: Callable[[Cell], bool]
) -> list[Result]:
    with runner.get_ready([] if native else cells, workspace):
        tasks = tasks_for(cells, workspace, native=native, wants_built=wants_built)
        return _results(cells, tasks, workspace)


def _results(cells: Sequence[Cell], tasks: Sequence[Task], workspace: Workspace) -> list[Result]:
    assert workspace.settings is not None
    settled: list[Result] = []
    routed: list[tuple[Task, Evidence | None]] = []
    for cell, task in zip(cells, tasks, strict=True):
        hardware = runner.way_to_run(cell.target)
        golden = (
            None
            if hardware == "ran" or machine().problem
            else same_code(cell, task, Shelf.of(workspace.settings.snapshots, cell))
        )
        if golden and golden.proof and (hardware is None or golden.proof.evidence == "ran"):
            recorded = golden.entry.as_outcomes()
            outcomes = {
                name: each if isinstance(each, Outcome) else recorded[name] for name, each in task.variants.items()
            }
            settled.append(Result(task.id, task.target, task.stamp, task.inputs, task.toolchain, outcomes, "same-code"))
        else:
            routed.append((task, way_to_values(cell)))
    return settled + runner.run(routed, workspace.blobs, workspace, {cell.id: address(cell) for cell in cells})


def way_to_values(cell: Cell) -> Evidence | None:
    # A GPU that is present and broken must fail the run, and not be stood in for.
    can_model = cell.target.is_gpu and not cell.case.exhaustive and not machine().problem
    return runner.way_to_run(cell.target) or ("model" if can_model else None)


def same_code(cell: Cell, task: Task, shelf: Shelf) -> Golden | None:
    """The record, if code digests, launch plans and inputs equal its own."""
    values = task.variants.values()
    if not any(isinstance(each, Program) for each in values) or any(isinstance(each, Native) for each in values):
        return None
    try:
        golden = shelf.golden(task.target, cell.point.name)
    except GoldenError:  # The judge reports it.
        return None
    if golden is None or golden.proof is None or golden.entry.inputs != task.inputs:
        return None
    built = {name: runner.with_code(Outcome("unchecked"), each) for name, each in task.variants.items()}
    now = Proof.of(golden.entry, golden.proof.evidence, task.toolchain, built)
    return golden if (now.code, now.plans) == (golden.proof.code, golden.proof.plans) else None


def is_settled(cell: Cell, task: Task, shelf: Shelf) -> bool:
    """Whether a run could add nothing to the record."""
    if same_code(cell, task, shelf):
        return True
    golden = shelf.golden(task.target, cell.point.name)
    built = {name: (each.kind, None) if isinstance(each, Outcome) else None for name, each in task.variants.items()}
    return golden is not None and golden.entry.inputs == task.inputs and golden.entry.outcomes == built
