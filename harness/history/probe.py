"""One step of `git bisect run`: does this checkout give the pinned result?"""

import subprocess
from collections.abc import Sequence
from pathlib import Path

import msgspec

from harness.core import Cell, Record
from harness.core.errors import GoldenError
from harness.history.observation import Observation, observe_all
from harness.session.pytest_runs import TestChoice
from harness.session.session import Session


class Baseline(Record, frozen=True):
    """`project` is the folder whose pytest configuration names the cases.

    `owners` has the test of each cell that is no case's, and `tests` is how those were chosen.
    """

    project: str
    backends: list[str]
    archs: list[str]
    exhaustive: bool
    cells: dict[str, Observation]
    simulates: bool = False
    tests: TestChoice | None = None
    owners: dict[str, str] = {}  # noqa: RUF012  (msgspec copies it)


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
        remedy = "check out a commit with the old result, and run `golden probe --pin`"
        raise GoldenError(f"no baseline at {path}: {remedy}") from None


def observe_here(cells: Sequence[Cell], session: Session) -> dict[str, Observation]:
    """No ledger is read, since a checkout may change them."""
    results = list(zip(cells, session.run(session.build(cells), cells), strict=True))
    return {cell.id: each for cell, each in zip(cells, observe_all(results, session), strict=True)}
