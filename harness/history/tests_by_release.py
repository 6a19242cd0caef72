"""Tries ordinary tests under releases, and remembers what they and their launches gave."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool

from tqdm import tqdm

from harness.core import Blobs
from harness.core.errors import GoldenError
from harness.core.settings import cores
from harness.explain.change import explain_change, joined
from harness.explain.outputs import Outputs
from harness.history.building import installed
from harness.history.observation import Observation
from harness.history.observed_tests import ObservedTests, Request, observe_tests
from harness.history.releases import Release
from harness.session.pytest_runs import TestChoice

# Each holds torch, a compiler and maybe some of the GPU's memory.
_MOST_AT_ONCE = 4


@dataclass(frozen=True)
class TestCell:
    """A launch or a `tensor_snapshot` of the `test`, or with that same `id`, whether it passes."""

    id: str
    test: str


class TestsByRelease:
    """`options` are pytest's. With `with_cute`, a release of TileLang gets the CuTe DSL that it accepts."""

    def __init__(self, choice: TestChoice, options: Sequence[str], blobs: Blobs, *, with_cute: bool) -> None:
        self._choice, self._options, self._blobs, self._with_cute = choice, options, blobs, with_cute
        self.seen: dict[tuple[Release, TestCell], Observation] = {}
        self.gaps: dict[Release, list[str]] = {}
        self._runs: dict[tuple[Release, str | None], ObservedTests] = {}

    def cells(self, releases: Sequence[Release], selects: Callable[[str], bool]) -> list[TestCell]:
        """Which there are is known only from a run, so all chosen tests are run under these releases."""
        found: dict[str, str] = {}
        for release, observed in self._observe(dict.fromkeys(releases)).items():
            self._runs[release, None], self.gaps[release] = observed, observed.gaps
            found |= observed.owners
        return sorted((TestCell(*each) for each in found.items() if selects(each[0])), key=lambda each: each.test)

    def _run_of(self, release: Release, cell: TestCell) -> ObservedTests | None:
        return self._runs.get((release, None)) or self._runs.get((release, cell.test))

    def try_out(self, wanted: Mapping[Release, Sequence[TestCell]]) -> None:
        tests = {at: sorted({each.test for each in wanted[at] if not self._run_of(at, each)}) for at in wanted}
        for release, observed in self._observe({at: each for at, each in tests.items() if each}).items():
            self._runs |= {(release, test): observed for test in tests[release]}
        for release, cells in wanted.items():
            for cell in cells:
                self.seen[release, cell] = (self._run_of(release, cell) or ObservedTests()).of(cell.test, cell.id)

    def _observe(self, wanted: Mapping[Release, list[str] | None]) -> dict[Release, ObservedTests]:
        observed, requests = {}, {}
        for release in tqdm(wanted, desc="installing", leave=False, disable=None):
            try:
                overlay = tuple(map(str, installed(release, with_cute=self._with_cute)))
                requests[release] = Request(wanted[release], str(self._blobs.folder), release.package, overlay)
            except GoldenError as error:
                observed[release] = ObservedTests(problem=str(error))
        with ThreadPool(min(_MOST_AT_ONCE, cores())) as threads:
            runs = threads.imap(lambda each: observe_tests(self._choice, self._options, each), requests.values())
            shown = tqdm(runs, total=len(requests), desc="running tests", leave=False, disable=None)
            observed |= zip(requests, shown, strict=True)
        return {release: observed[release] for release in wanted}

    def difference(self, cell: TestCell, old: Release, new: Release) -> list[str]:
        if cell.id == cell.test:
            return [f"in {at.name}: {note}" for at in (old, new) if (note := self.seen[at, cell].note)]
        runs = (self._run_of(each, cell) or ObservedTests() for each in (old, new))
        before, after = (each.answers[cell.test].entries[cell.id] for each in runs)
        outputs = Outputs(self._blobs.get_tensors, after.inputs, before.files | after.files)
        if not (parts := explain_change(before, after, outputs)):
            return []
        explanation = joined(parts)
        return [explanation.headline, *explanation.lines]
