"""Runs pytest on a project's ordinary tests, in a process of its own and with a plugin that answers a question."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from harness.core import Record
from harness.core.targets import hardware

_MOST_LINES = 5
# The ways for a file to give tests parameters or ids, other than a test's own decorators.
SETS_PARAMS = re.compile(r"pytest_generate_tests|pytest_make_parametrize_id|pytestmark.*parametrize|\bparams\s*=")


class TestChoice(Record, frozen=True):
    """What pytest is given, in `folder`: absolute `paths`, each with maybe `::` and a test, and `-k`."""

    folder: str
    paths: tuple[str, ...] = ()
    keyword: str | None = None


@dataclass(frozen=True)
class Ended:
    """`status` is negative for a signal, and `words` are the last that pytest printed."""

    status: int
    words: str


def capture_options(backends: Sequence[str] = (), archs: Sequence[str] = (), *, simulates: bool = False) -> list[str]:
    """With no GPU and no arch named, the stand-in is asked for, or tests would skip or fail for the lack of one."""
    options = [*(f"--golden-backend={each}" for each in backends), *(f"--golden-arch={each}" for each in archs)]
    if simulates or not (archs or hardware().gpu):
        options.append("--golden-model")
    return ["--golden-capture", *options]


def run_aside(
    choice: TestChoice, options: Sequence[str], scratch: Path, environment: Mapping[str, str] = os.environ
) -> Ended:
    """With an empty store and cache under `scratch`, so that the project's own are neither read nor written."""
    # Without -P, a checkout in the working folder would hide the release in front of the path.
    command = [sys.executable, "-P", "-m", "pytest", *options, "-q", "--tb=no", "--color=no", "--maxfail=0"]
    command += ["--continue-on-collection-errors"]
    command += ["-o", f"golden_snapshots={scratch / 'store'}", "-o", f"cache_dir={scratch / 'cache'}"]
    command += [f"-k={choice.keyword}"] if choice.keyword else []
    # A file and no pipe, which a child that a test has left behind would hold open.
    with (scratch / "output").open("w+", errors="replace") as output:
        done = subprocess.run(
            [*command, *choice.paths],
            cwd=choice.folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            check=False,
        )
        output.seek(0)
        lines = [line.strip() for line in output if line.strip()]
    return Ended(done.returncode, "; ".join(lines[-_MOST_LINES:]))


class CollectedTest(Record, frozen=True):
    """`folder` and `point` are its place in the store, and `params` the names of its parameters."""

    id: str
    folder: str
    point: str
    params: list[str]


class CollectedFile(Record, frozen=True):
    """It `is_generated` if a conftest.py may give its tests parameters."""

    tests: list[CollectedTest]
    is_generated: bool


def collect(root: Path, files: Iterable[str]) -> dict[str, CollectedFile]:
    """Those of these files, named from the root, that pytest collects here with no error and no skip."""
    paths = {str(root / each): each for each in sorted(files) if (root / each).is_file()}
    if not paths:
        return {}
    with tempfile.TemporaryDirectory(prefix="golden-", ignore_cleanup_errors=True) as scratch:
        answer = Path(scratch, "tests.json")
        options = ["-p", "harness.plugin.lister", f"--list-in={answer}", f"--rootdir={root}", *capture_options()]
        run_aside(TestChoice(str(root), tuple(paths)), [*options, "--collect-only"], Path(scratch))
        found = msgspec.json.decode(answer.read_bytes(), type=dict[str, CollectedFile]) if answer.exists() else {}
    return {paths[path]: each for path, each in found.items() if path in paths}
