"""What ordinary tests give under one release or commit. plugin/observer.py writes it, in a pytest of its own."""

import os
import signal
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from harness.core import Entry, Record
from harness.history.observation import Observation, of_test
from harness.session.jobs import LENT_PATH, locators_of
from harness.session.pytest_runs import TestChoice, run_aside

PLUGIN, REQUEST, ANSWERS = "harness.plugin.observer", "request.json", "answers"
# A process that ends by another signal has been stopped from outside.
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)


class Request(Record, frozen=True):
    """Of the chosen tests, `only` those are run. Tensors are kept in `blobs`. `package` must come from `overlay`."""

    only: list[str] | None = None
    blobs: str | None = None
    package: str | None = None
    overlay: tuple[str, ...] = ()


class Answer(Record, frozen=True):
    """Of a test, or of a file that was not collected: the `cells` by id, its own among them.

    `entries` name the tensors of the others. One that `is_running` stays if the process dies.
    """

    id: str
    cells: dict[str, Observation]
    entries: dict[str, Entry] = {}  # noqa: RUF012  (msgspec copies it)
    is_running: bool = False
    is_test: bool = True


@dataclass
class ObservedTests:
    """`problem` is why pytest did not get through."""

    answers: dict[str, Answer] = field(default_factory=dict)
    problem: str = ""

    @property
    def owners(self) -> dict[str, str]:
        """The test of each cell."""
        return {name: each.id for each in self.answers.values() if each.is_test for name in each.cells}

    @property
    def gaps(self) -> list[str]:
        """Why tests may be missing."""
        files = [f"{each.id}: {each.cells[each.id].note}" for each in self.answers.values() if not each.is_test]
        return [*files, *filter(None, [self.problem])]

    def of(self, test: str, cell: str) -> Observation:
        if answer := self.answers.get(test):
            return answer.cells.get(cell, Observation("untestable", "its test does not get to it"))
        for name, each in self.answers.items():
            if not each.is_test and (not name or test.startswith((f"{name}::", f"{name}/"))):
                return each.cells[name] if cell == test else Observation("untestable", "its test is not collected")
        return Observation("untestable", self.problem or "there is no such test")


def observe_tests(choice: TestChoice, options: Sequence[str], request: Request) -> ObservedTests:
    """After a test that takes pytest down with it, another pytest goes on with the rest."""
    observed = ObservedTests()
    with tempfile.TemporaryDirectory(prefix="golden-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / REQUEST).write_bytes(msgspec.json.encode(request))
        (folder / ANSWERS).mkdir()
        options = [*options, "-p", PLUGIN, f"--observe-in={folder}"]
        while True:
            ended = run_aside(choice, options, folder, _environment(request.overlay))
            answers = [
                msgspec.json.decode(each.read_bytes(), type=Answer) for each in (folder / ANSWERS).glob("*.json")
            ]
            new = sorted((each for each in answers if each.id not in observed.answers), key=lambda each: each.id)
            for each in new:
                has_crashed = each.is_running and -ended.status in _CRASHES
                crash = {each.id: of_test("crashed", f"it dies of signal {-ended.status}")}
                observed.answers[each.id] = Answer(each.id, crash) if has_crashed else each
            if ended.status >= 0 or not any(each.is_running for each in new):
                break
    # 1 and 5 say that tests have failed, and that there are none. But Python also ends with 1 on an exception.
    if ended.status not in (0, 5) and not (ended.status == 1 and observed.answers):
        observed.problem = f"pytest ended with status {ended.status}: {ended.words}"
    return observed


def _environment(overlay: Collection[str]) -> dict[str, str]:
    environment = dict(os.environ)
    if overlay:
        lent = environment.pop(LENT_PATH, "").split(os.pathsep)
        rest = [each for each in environment.get("PYTHONPATH", "").split(os.pathsep) if each not in ("", *lent)]
        environment["PYTHONPATH"] = os.pathsep.join([*overlay, *rest])
        for name in locators_of(list(map(Path, overlay))):
            environment.pop(name, None)
    return environment
