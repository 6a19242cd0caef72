"""Supplies a session's cells with results: those handed in, and for the rest a build and a run, once."""

import dataclasses
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import msgspec
import pytest

from harness.build.builder import unbuilt
from harness.core.blobs import Blobs
from harness.core.cell import Cell
from harness.core.errors import GoldenError, explain
from harness.core.files import locked, write_atomically
from harness.core.records import Outcome, Result
from harness.core.targets import Target, hardware
from harness.core.tensors import Tensors
from harness.run import bundle
from harness.session import engine, pytest_setup
from harness.session.checking import Checked, Load, check, hindrance, stopped, without_judge
from harness.session.diagnosis import Block
from harness.session.selection import Selection
from harness.session.workspace import Workspace

Sourced = tuple[Result, Blobs]
_STRENGTH = {"ran": 4, "build": 4, "jit": 2}
SHARED_FOLDER = "golden_folder"


def read_given(folders: Sequence[Path]) -> dict[str, list[Sourced]]:
    given = defaultdict(list)
    for folder in folders:
        for result, blobs in bundle.read_results(folder):
            given[result.id].append((result, blobs))
    return given


class Supply:
    def __init__(self, config: pytest.Config, selection: Selection, given: dict[str, list[Sourced]]) -> None:
        self._config, self._selection, self._given = config, selection, given
        self._results: dict[str, Result] = {}

    @cached_property
    def workspace(self) -> Workspace:
        """xdist's workers share the folder of their controller."""
        shared = getattr(self._config, "workerinput", {}).get(SHARED_FOLDER)
        if shared is None:
            temporary = tempfile.TemporaryDirectory(prefix="golden-", ignore_cleanup_errors=True)
            self._config.add_cleanup(temporary.cleanup)
        settings = self._selection.project.settings
        return Workspace(
            Path(shared or temporary.name), settings.timeout, settings, self._config.option.capture == "no"
        )

    def produce(self, cells: Sequence[Cell]) -> None:
        """Under xdist the first worker to get here does it for all, on every core, so nothing is compiled twice."""
        if self._config.option.golden_results and self._selection.archs is None:
            cells = []
        cells = [cell for cell in cells if not self._checked(cell)]
        done = self.workspace.folder / "produced.json"
        with locked(self.workspace.folder):
            if done.exists():
                results = msgspec.json.decode(done.read_bytes(), type=list[Result])
            else:
                if pytest_setup.is_needed(self._config, self._selection.project.settings):
                    self.workspace.share_setup(pytest_setup.arguments_of(self._config))
                native = self._config.option.golden_native
                results = engine.produce(cells, self.workspace, native=native, wants_built=self._selection.wants_built)
                if self._config.option.golden_emit:
                    # Other evidence rests on this checkout's records or is never recorded, so it does not travel.
                    kept = [each for each in results if each.evidence not in ("same-code", "model")]
                    bundle.write_results(self._config.option.golden_emit, kept, self.workspace.blobs)
                if hasattr(self._config, "workerinput"):
                    write_atomically(done, msgspec.json.encode(results))
        self._results = {result.id: result for result in results}

    def _checked(self, cell: Cell) -> list[Sourced]:
        return [
            each
            for each in self._given.get(cell.id, ())
            if {one.kind for one in each[0].outcomes.values()} - {"unchecked"}
        ]

    def results_for(self, cell: Cell) -> list[Sourced]:
        """Several only where results of equal strength were handed in."""
        if cell.id in self._results:
            return [(self._results[cell.id], self.workspace.blobs)]
        given = self._checked(cell) or self._given.get(cell.id, [])[:1]
        if not given:
            task = unbuilt(
                cell, absent := Outcome("unchecked", f"there are no results for it on {cell.target}"), self.workspace
            )
            return [
                (
                    Result(task.id, task.target, task.stamp, "", {}, dict.fromkeys(task.variants, absent)),
                    self.workspace.blobs,
                )
            ]
        for result, blobs in given:
            if result.stamp != cell.origin.stamp or list(result.outcomes) != list(cell.variants):
                raise GoldenError(
                    f"its result in {blobs.folder.parent} is refused: {cell.file} or a helper changed since the build"
                )
            if result.inputs not in ("", cell.inputs.digest):
                raise GoldenError(f"its result in {blobs.folder.parent} is refused: the inputs changed since the build")
        best = max(_STRENGTH.get(str(result.evidence), 0) for result, _ in given)
        return [each for each in given if _STRENGTH.get(str(each[0].evidence), 0) == best or each[0].has_error]

    def check_claimed(self) -> None:
        """Results for cells that no longer exist would otherwise be dropped in silence."""
        project = self._selection.project
        if not self._given or project.failures:
            return
        targets = sorted(self._selection.given)
        known = {
            cell.id
            for file in project.files
            for case in file.cases.values()
            for cell in project.cells(file, case, targets)
        }
        if strays := sorted(self._given.keys() - known):
            listed = "".join(f"\n  {each}" for each in strays[:10])
            raise GoldenError(f"{len(strays)} results are refused, since their cells no longer exist:{listed}")

    def checked(self, cell: Cell) -> tuple[Checked, Load]:
        store = self._selection.store.case(cell.folder)
        try:
            judged = [self._check(cell, *each) for each in self.results_for(cell)]
        except Exception as error:
            return stopped(cell, "error", explain(error)), lambda _: {}
        (first, blobs), *others = sorted(judged, key=lambda pair: pair[0].row.verdict not in ("error", "wrong"))
        for other, source in others:
            if first.comparison and other.comparison and not first.comparison.seen.same_as(other.comparison.seen):
                folders = f"{blobs.folder.parent} and {source.folder.parent}"
                first = stopped(cell, "error", f"its results in {folders} are refused: they contradict each other")

        def load(name: str) -> Tensors:
            if name == cell.inputs.digest:
                return cell.inputs.tensors
            return blobs.get_tensors(name) if blobs.path(name).exists() else store.outputs(cell.point.name, name)

        return first, load

    def _check(self, cell: Cell, result: Result, blobs: Blobs) -> tuple[Checked, Blobs]:
        if outcome := hindrance(result):
            return without_judge(cell, outcome), blobs
        store, ours = self._selection.store.case(cell.folder), self.workspace.blobs

        def load(name: str) -> Tensors:
            return (blobs if name in result.files else ours).get_tensors(name)

        checked = check(cell, result, store, load)
        blocks = {block: self._run_block(cell, block) for block in checked.wanted_blocks}
        return check(cell, result, store, load, blocks) if blocks else checked, blobs

    def _run_block(self, cell: Cell, block: Block) -> dict[str, str]:
        if not hardware().executes((target := Target.parse(block.target)).arch):
            return {}
        workspace = dataclasses.replace(self.workspace, block=block.number)
        (result,) = engine.produce([cell.origin.cell(target)], workspace, native=False, wants_built=lambda _: False)
        return {name: each.bits for name, each in result.outcomes.items() if each.bits}
