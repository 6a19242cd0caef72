"""Finds what the snapshot folder no longer needs. Nothing else in the package deletes a snapshot."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from harness.core.cell import cell_id
from harness.core.errors import GoldenError
from harness.core.files import PARTIAL
from harness.declare.project import Project
from harness.store.folder import EVIDENCE, INPUTS, TENSORS, CaseStore, store_at, target_of


@dataclass
class Pruning:
    """`records` lists a store, a target, params points and the reason."""

    records: list[tuple[CaseStore, str, list[str], str]] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)

    def carry_out(self) -> None:
        """Ledgers first, so that a kill leaves none naming a deleted file."""
        for store, target, points, _ in self.records:
            store.forget(target, points)
        for path in self.files:
            path.unlink(missing_ok=True)
        for folder in {each.folder for each, *_ in self.records} | {path.parent for path in self.files}:
            for empty in (folder, folder.parent):
                with contextlib.suppress(OSError):
                    empty.rmdir()


def plan(project: Project, forgotten: list[str], cells: set[str], selects: Callable[[str], bool]) -> Pruning:
    """The `forgotten` targets and the `cells` go though their cases live. `selects` takes a cell's id.

    A file goes only if no record that stays names it.
    """
    project.check_test_modules()
    for path, error in project.failures.items():
        raise GoldenError(f"nothing is pruned while {path} does not load: {error}")
    if not any(file.cases for file in project.files):
        raise GoldenError("nothing is pruned while the project has no cases: check golden_cases")
    root = project.settings.snapshots
    cases = {root / file.name / name: (file, case) for file in project.files for name, case in file.cases.items()}
    ledgers = store_at(root).case_ledgers()
    if unknown := set(forgotten) - set(map(target_of, ledgers)):
        raise GoldenError(f"no ledger is for {', '.join(sorted(unknown))}; `golden list` shows the recorded targets")
    unseen = set(cells)
    pruning, needed = Pruning(), set()
    for ledger in ledgers:
        store, target = store_at(root).case_of(ledger), target_of(ledger)
        entries, _ = store.entries(target), store.provenances(target)
        file, case = cases.get(store.folder, (None, None))
        if target in forgotten:
            live, reason = set[str](), "named"
        elif file is None or case is None:
            live, reason = set(), "the case is gone"
        else:
            # Narrowing by `when`, backends or archs may depend on the machine, so only the grid counts.
            live, reason = {point.name for point in case.params}, "the params are gone"
        where = project.nodeid_of(store.folder.parent.relative_to(root).as_posix())
        ids = {point: cell_id(where, store.folder.name, point, target) for point in entries}
        unseen -= set(ids.values())
        if cells:
            gone, reason = [point for point, name in ids.items() if name in cells], "named"
        else:
            gone = [point for point, name in ids.items() if point not in live and selects(name)]
        if gone:
            pruning.records.append((store, target, gone, reason))
        for point in entries.keys() - set(gone):
            needed |= {store.output_path(point, bits) for bits in entries[point].files}
            needed |= {store.inputs_path(entries[point].inputs), ledger.with_suffix(EVIDENCE)}
    for ledger in store_at(root).test_ledgers():
        store = store_at(root).case_of(ledger)
        needed |= {store.inputs_path(each.inputs) for each in store.entries(target_of(ledger)).values()}
    if unseen:
        raise GoldenError(f"nothing is pruned, since {min(unseen)!r} has no record")
    ours = ("*" + "[0-9a-f]" * 16 + TENSORS, "*" + EVIDENCE, ".*" + PARTIAL)
    found = [path for top in (*root.glob("[!_]*/"), root / INPUTS) for pattern in ours for path in top.rglob(pattern)]
    pruning.files = sorted(set(found) - needed)
    return pruning
