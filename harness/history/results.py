"""Tries cells under releases and remembers what they gave. Equal programs are run once."""

import difflib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from msgspec.structs import replace

from harness.core import Cell, Outcome, Program, Result, Task, digest
from harness.core.errors import GoldenError
from harness.core.files import write_atomically
from harness.history.building import Built, Wanted, build, torch_server, under_each
from harness.history.observation import Observation, difference, observe_all
from harness.history.releases import Release
from harness.session.handed_in import HandedIn
from harness.session.session import Session


def _label(release: Release, cell: Cell) -> str:
    return f"{cell.id} under {release.package} {release.name}"


class ReleaseResults(AbstractContextManager["ReleaseResults"]):
    """With `given`, a folder of results stands in for building and running."""

    def __init__(self, session: Session, package: str, given: Path | None = None) -> None:
        self.session = session
        self.seen: dict[tuple[Release, Cell], Observation] = {}
        self._results: dict[tuple[Release, Cell], Result] = {}
        self._programs: dict[str, Program] = {}
        self._handed_in = HandedIn([given]) if given else None
        self._with_torch = torch_server(session) if package == "tilelang" and not given else None

    def __exit__(self, *_: object) -> None:
        if self._with_torch:
            self._with_torch.close()

    def build(self, wanted: Wanted) -> dict[tuple[Release, Cell], Built]:
        return {
            (release, cell): replace(self._shared(each) if isinstance(each, Task) else each, id=_label(release, cell))
            for release, some in under_each(wanted, self.session, self._with_torch, build).items()
            for cell, each in zip(wanted[release], some, strict=True)
        }

    def _shared(self, task: Task) -> Task:
        """The first program with a code digest and a plan stands for all."""
        variants = dict(task.variants)
        for name, each in task.variants.items():
            if isinstance(each, Program):
                variants[name] = self._programs.setdefault(digest(task.target, each.code.digest, each.plan), each)
        return replace(task, variants=variants)

    def try_out(self, wanted: Wanted) -> None:
        new = {release: [each for each in wanted[release] if (release, each) not in self.seen] for release in wanted}
        wanted = {release: cells for release, cells in new.items() if cells}
        if not wanted:
            return
        every = [cell for cells in wanted.values() for cell in cells]
        self.session.workers.judges(every[0], len(every))
        if self._handed_in:
            pairs = [(release, cell) for release, cells in wanted.items() for cell in cells]
            results = {pair: self._take(self._handed_in, *pair) for pair in pairs}
        else:
            built = self.build(wanted)
            tasks = {key: each for key, each in built.items() if isinstance(each, Task)}
            results = {key: each for key, each in built.items() if isinstance(each, Result)}
            results |= zip(tasks, self.session.run(list(tasks.values()), [cell for _, cell in tasks]), strict=True)
        self._results |= results
        keys = sorted(results, key=lambda pair: pair[1].id)
        self.seen |= zip(keys, observe_all([(key[1], results[key]) for key in keys], self.session), strict=True)

    def _take(self, handed_in: HandedIn, release: Release, cell: Cell) -> Result:
        if not (given := handed_in.strongest(cell, label := _label(release, cell))):
            raise GoldenError(f"the results hold nothing for {label}")
        result, blobs = given[0]
        for name in result.files:
            write_atomically(self.session.blobs.path(name), blobs.path(name).read_bytes())
        return result

    def difference(self, cell: Cell, old: Release, new: Release) -> list[str]:
        call = cell, self._results[old, cell], self._results[new, cell], self.session.blobs
        (lines,) = self.session.workers.with_references(difference, [call])
        return [lines.detail] if isinstance(lines, Outcome) else list(lines)

    def source_diffs(self, steps: Mapping[Cell, tuple[Release, Release]]) -> dict[Cell, list[str]]:
        """Of the generated source, in the first variant whose code differs. Results that were handed in have none."""
        wanted, variants = defaultdict(list), {}
        for cell, pair in steps.items() if not self._handed_in else ():
            old, new = (self.seen[release, cell].code for release in pair)
            variants[cell] = next((name for name in new if old.get(name) != new[name]), next(iter(cell.variants)))
            for release in pair:
                wanted[release].append(cell)

        def generate(cells: Sequence[Cell], session: Session | GoldenError) -> dict[Cell, str]:
            made = session.sources([(cell, variants[cell]) for cell in cells]) if isinstance(session, Session) else {}
            return {cell: text for (cell, _), text in made.items() if isinstance(text, str)}

        texts, diffs = under_each(wanted, self.session, self._with_torch, generate) if wanted else {}, {}
        for cell in (each for each in variants if all(each in texts[release] for release in steps[each])):
            before, after = (texts[release][cell].splitlines() for release in steps[cell])
            labels = [f"{release.name} {variants[cell]}" for release in steps[cell]]
            lines = list(difflib.unified_diff(before, after, labels[0], labels[1], lineterm="", n=2))
            diffs[cell] = lines or ["the generated source is the same: the change lies in a header, a flag or a launch"]
        return diffs
