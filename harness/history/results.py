"""Tries cells under releases and remembers what they gave. Equal programs are run once."""

from pathlib import Path

from msgspec.structs import replace

from harness.core.cell import Cell
from harness.core.errors import GoldenError
from harness.core.files import write_atomically
from harness.core.records import Outcome, Program, Result, Task, digest
from harness.history.building import Built, Wanted, build_under
from harness.history.observation import Observation, observe
from harness.history.releases import Release
from harness.run import bundle, runner
from harness.session import engine
from harness.session.workspace import Workspace


def _label(release: Release, cell: Cell) -> str:
    return f"{cell.id} under {release.package} {release.name}"


class ReleaseResults:
    """With `given`, a folder of results stands in for building and running."""

    def __init__(self, workspace: Workspace, given: Path | None = None) -> None:
        self.workspace = workspace
        self.results: dict[tuple[Release, Cell], Result] = {}
        self.seen: dict[tuple[Release, Cell], Observation] = {}
        self._programs: dict[str, Program] = {}
        self._outcomes: dict[object, Outcome] = {}
        self._given = {pair[0].id: pair for pair in bundle.read_results(given)} if given else None

    def build(self, wanted: Wanted) -> dict[tuple[Release, Cell], Built]:
        return {
            (release, cell): replace(self._shared(each) if isinstance(each, Task) else each, id=_label(release, cell))
            for release, some in build_under(wanted, self.workspace).items()
            for cell, each in zip(wanted[release], some, strict=True)
        }

    def _shared(self, task: Task) -> Task:
        """The first program with a code digest and a plan stands for all."""
        variants = {
            name: self._programs.setdefault(digest(task.target, each.code.digest, each.plan), each)
            if isinstance(each, Program)
            else each
            for name, each in task.variants.items()
        }
        return replace(task, variants=variants)

    def try_out(self, wanted: Wanted) -> None:
        wanted = {
            release: new
            for release, cells in wanted.items()
            if (new := [cell for cell in cells if (release, cell) not in self.seen])
        }
        if not wanted:
            return
        if self._given is not None:
            results = {
                (release, cell): self._take(release, cell) for release, cells in wanted.items() for cell in cells
            }
        else:
            built = self.build(wanted)
            tasks = {key: each for key, each in built.items() if isinstance(each, Task)}
            routed = [(task, engine.way_to_values(cell)) for (_, cell), task in tasks.items()]
            results = {key: each for key, each in built.items() if isinstance(each, Result)}
            results |= zip(
                tasks, runner.run(routed, self.workspace.blobs, self.workspace, {}, self._outcomes), strict=True
            )
        self.results |= results
        for key in sorted(results, key=lambda pair: pair[1].id):
            self.seen[key] = observe(key[1], results[key], self.workspace.blobs)

    def _take(self, release: Release, cell: Cell) -> Result:
        assert self._given is not None and self.workspace.settings is not None
        if (label := _label(release, cell)) not in self._given:
            raise GoldenError(f"the results hold nothing for {label}")
        result, blobs = self._given[label]
        if result.stamp != cell.origin.stamp:
            raise GoldenError(f"the result of {label} is refused: its case changed since the build")
        for name in filter(None, (each.bits for each in result.outcomes.values())):
            write_atomically(self.workspace.blobs.path(name), blobs.path(name).read_bytes())
        return result
