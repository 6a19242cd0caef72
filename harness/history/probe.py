"""One step of `git bisect run`: does this checkout give the pinned result?"""

import subprocess
from collections.abc import Sequence
from pathlib import Path

import msgspec

from harness.core.cell import Cell
from harness.core.errors import GoldenError
from harness.core.records import Record
from harness.history.observation import Observation, observe
from harness.run import runner
from harness.session import engine
from harness.session.workspace import Workspace


class Baseline(Record, frozen=True):
    """`project` is the folder whose pytest configuration names the cases."""

    project: str
    backends: list[str]
    archs: list[str]
    exhaustive: bool
    cells: dict[str, Observation]


def default_path() -> Path:
    """Inside the git folder, which no checkout touches."""
    done = subprocess.run(["git", "rev-parse", "--absolute-git-dir"], capture_output=True, text=True, check=False)
    if done.returncode:
        raise GoldenError("this is no git checkout: name the baseline's file with --baseline")
    return Path(done.stdout.rstrip("\n"), "golden-probe.json")


def read(path: Path) -> Baseline:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Baseline)
    except (FileNotFoundError, msgspec.DecodeError):
        raise GoldenError(
            f"no baseline at {path}: check out a commit with the old result, and run `golden probe --pin`"
        ) from None


def observe_here(cells: Sequence[Cell], workspace: Workspace) -> dict[str, Observation]:
    """No ledger is read, since a checkout may change them."""
    tasks = engine.tasks_for(cells, workspace)
    routed = [(task, engine.way_to_values(cell)) for cell, task in zip(cells, tasks, strict=True)]
    results = runner.run(routed, workspace.blobs, workspace, {cell.id: (cell.origin, cell.target) for cell in cells})
    return {cell.id: observe(cell, result, workspace.blobs) for cell, result in zip(cells, results, strict=True)}
