"""Results that were made elsewhere, and are handed in to be judged."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from harness.core import Blobs, Cell, Result, Target, evidence
from harness.core.errors import GoldenError
from harness.core.rows import ACCEPTABLE, GREEN
from harness.declare.project import Project
from harness.run import bundle
from harness.session.checking import Checked, stopped


class HandedIn:
    def __init__(self, folders: Sequence[Path]) -> None:
        self._by_id: dict[str, list[tuple[Result, Blobs]]] = defaultdict(list)
        for folder in folders:
            for result, blobs in bundle.read_results(folder):
                self._by_id[result.id].append((result, blobs))
        self.targets = frozenset(map(Target.parse, {each[0][0].target for each in self._by_id.values()}))

    def with_outcomes(self, name: str) -> list[tuple[Result, Blobs]]:
        return [pair for pair in self._by_id.get(name, ()) if pair[0].kinds - {"unchecked"}]

    def strongest(self, cell: Cell, name: str) -> list[tuple[Result, Blobs]]:
        """The cell's results under this id. Several only where they are equally strong, or errors."""
        given = self.with_outcomes(name) or self._by_id.get(name, [])[:1]
        for result, blobs in given:
            if result.stamp != cell.origin.stamp or list(result.outcomes) != list(cell.variants):
                raise GoldenError(refusal(blobs, f"{cell.file} or a helper changed"))
        best = min((result.evidence for result, _ in given), key=evidence.rank, default=None)
        return [pair for pair in given if evidence.meets(pair[0].evidence, best) or "error" in pair[0].kinds]

    def check_claimed(self, project: Project) -> None:
        """Results for cells that no longer exist would otherwise be dropped in silence."""
        if not self._by_id or project.failures:
            return
        cases = [(file, case) for file in project.files for case in file.cases.values()]
        known = {cell.id for pair in cases for cell in project.cells(*pair, sorted(self.targets))}
        if strays := sorted(self._by_id.keys() - known):
            listed = "".join(f"\n  {each}" for each in strays[:10])
            raise GoldenError(f"{len(strays)} results are refused, since their cells no longer exist:{listed}")


def refusal(source: Blobs, change: str) -> str:
    return f"its result in {source.folder.parent} is refused: {change} since the build"


def agreed(cell: Cell, judged: Sequence[tuple[Checked, Blobs]]) -> tuple[Checked, Blobs]:
    """Of several results for a cell, a failure counts. So does that they differ."""
    (first, source), *others = sorted(judged, key=lambda pair: pair[0].row.verdict in GREEN + ACCEPTABLE)
    for other, blobs in others:
        if first.comparison and other.comparison and not first.comparison.seen.same_as(other.comparison.seen):
            folders = f"{source.folder.parent} and {blobs.folder.parent}"
            return stopped(cell, "error", f"its results in {folders} are refused: they contradict each other"), source
    return first, source
