"""Builds cells under one release, in a process that has the release in front of its path."""

import os
import pickle
import subprocess
import sys
from collections.abc import Sequence

import msgspec

from harness import backends, engine
from harness.backends.base import locate
from harness.backends.refusals import gist
from harness.build.builder import unbuilt
from harness.declare.cell import Cell
from harness.declare.project import Address, address
from harness.errors import GoldenError
from harness.history.overlays import search_path
from harness.history.releases import Release
from harness.records import Native, Outcome, Result, Task
from harness.run import runner
from harness.workers import attempt
from harness.workspace import Workspace

# Programs are left for the caller to run, once for all the releases that share them. Native kernels cannot be.
Built = Task | Result
_START = "import sys; sys.path[:0] = sys.argv[1:]; from harness.history.trial import serve; serve()"


def build_under(release: Release, cells: Sequence[Cell], workspace: Workspace, jobs: int) -> list[Built]:
    try:
        front = search_path(
            release, with_cute=any(len(backends.get(cell.target.backend).packages) > 1 for cell in cells)
        )
        path = [*map(str, front), *filter(None, sys.path)]
        done = subprocess.run(
            [sys.executable, "-c", _START, *path],
            input=pickle.dumps((workspace, release.package, front, [address(cell) for cell in cells])),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(path), "GOLDEN_JOBS": str(jobs)},
            capture_output=True,
            check=False,
        )
        if done.returncode:
            raise GoldenError(
                f"it does not start: {gist(done.stderr.decode(errors='replace').strip().rpartition(chr(10))[2])}"
            )
    except GoldenError as error:
        return [unbuilt(cell, Outcome("error", str(error)), workspace) for cell in cells]
    tasks, results, failures = msgspec.json.decode(
        done.stdout, type=tuple[list[Task], list[Result], dict[int, Outcome]]
    )
    by_id: dict[str, Built] = {each.id: each for each in tasks}
    by_id |= {each.id: each for each in results}
    return [
        unbuilt(cell, failures[index], workspace) if index in failures else by_id[cell.id]
        for index, cell in enumerate(cells)
    ]


def serve() -> None:
    answer = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    workspace: Workspace
    addresses: list[Address]
    workspace, package, front, addresses = pickle.load(sys.stdin.buffer)
    found = locate(package)
    if found is None or not any(found[1].is_relative_to(folder) for folder in front):
        raise SystemExit(f"Python finds {package} at {found and found[1]}, and not in {front[0]}")
    loaded = [attempt(workspace.cell, each) for each in addresses]
    cells = [each for each in loaded if isinstance(each, Cell)]
    tasks = engine.tasks_for(cells, workspace, native=False, wants_built=lambda _: True)
    native = [
        (task, runner.way_to_run(cell.target))
        for cell, task in zip(cells, tasks, strict=True)
        if any(isinstance(value, Native) for value in task.variants.values())
    ]
    results = runner.run(native, workspace.blobs, workspace, {cell.id: address(cell) for cell in cells})
    failures = {index: each for index, each in enumerate(loaded) if isinstance(each, Outcome)}
    with answer:
        answer.write(msgspec.json.encode((tasks, results, failures)))
