"""Finds what the snapshot folder no longer needs. Nothing else in the package deletes a snapshot."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from harness.core.cell import cell_id
from harness.core.errors import GoldenError
from harness.core.files import PARTIAL
from harness.declare.project import Project
from harness.session.gone_tests import sort_out
from harness.session.recorded_tests import Names, Paths, owner_of, records_in
from harness.store.folder import EVIDENCE, INPUTS, TENSORS, TESTS, CaseStore, Store, store_at, target_of


@dataclass
class Pruning:
    """`records` lists a store, a target, params points and the reason. `kept` counts doubtful ones by reason."""

    records: list[tuple[CaseStore, str, list[str], str]] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    kept: Counter[str] = field(default_factory=Counter)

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


@dataclass(frozen=True)
class Scope:
    """The `forgotten` targets and the `cells` go though their cases or tests live. `matches` is -k, on a cell's id."""

    forgotten: list[str]
    cells: set[str]
    paths: Paths
    matches: Callable[[str], bool]

    def selects(self, name: str) -> bool:
        return name in self.cells if self.cells else self.paths.holds(name) and self.matches(name)


def plan(project: Project, scope: Scope) -> Pruning:
    """A file goes only if no record that stays names it."""
    project.check_test_modules()
    for path, error in project.failures.items():
        raise GoldenError(f"nothing is pruned while {path} does not load: {error}")
    store = store_at(project.settings.snapshots)
    of_cases, of_tests = store.case_ledgers(), store.test_ledgers()
    has_cases = any(file.cases for file in project.files)
    if not has_cases and (of_cases or not (store.root / TESTS).is_dir()):
        raise GoldenError("nothing is pruned while the project has no cases: check golden_cases")
    if unknown := set(scope.forgotten) - set(map(target_of, of_cases + of_tests)):
        raise GoldenError(f"no ledger is for {', '.join(sorted(unknown))}; `golden list` shows the recorded targets")
    pruning = Pruning()
    seen = _plan_cases(pruning, project, store, scope) | _plan_tests(pruning, project.settings.root, store, scope)
    if unseen := scope.cells - seen:
        raise GoldenError(f"nothing is pruned, since {min(unseen)!r} has no record")
    for each in scope.paths.given:
        if not (project.settings.root / each).exists() and not any(map(Paths(store.root, (each,)).holds, seen)):
            raise GoldenError(f"nothing is pruned, since {each!r} has no record")
    tops = [store.root / INPUTS, store.root / TESTS, *(store.root.glob("[!_]*/") if has_cases else ())]
    ours = ("*" + "[0-9a-f]" * 16 + TENSORS, "*" + EVIDENCE, ".*" + PARTIAL)
    found = {path for top in tops for pattern in ours for path in top.rglob(pattern) if not path.is_dir()}
    pruning.files = sorted(found - _needed(pruning, store, of_cases + of_tests))
    return pruning


def _plan_cases(pruning: Pruning, project: Project, whole: Store, scope: Scope) -> set[str]:
    """Returns the ids of all their records."""
    cases = {whole.root / file.name / name: case for file in project.files for name, case in file.cases.items()}
    seen: set[str] = set()
    for ledger in whole.case_ledgers():
        store, target = whole.case_of(ledger), target_of(ledger)
        if scope.cells or target in scope.forgotten:
            live, reason = set[str](), "named"
        elif (case := cases.get(store.folder)) is None:
            live, reason = set(), "the case is gone"
        else:
            # Narrowing by `when`, backends or archs may depend on the machine, so only the grid counts.
            live, reason = {point.name for point in case.params}, "the params are gone"
        where = project.nodeid_of(store.folder.parent.relative_to(whole.root).as_posix())
        ids = {point: cell_id(where, store.folder.name, point, target) for point in store.entries(target)}
        seen.update(ids.values())
        if gone := [point for point, name in ids.items() if point not in live and scope.selects(name)]:
            pruning.records.append((store, target, gone, reason))
    return seen


def _plan_tests(pruning: Pruning, root: Path, whole: Store, scope: Scope) -> set[str]:
    """Returns the ids of the records in the files that it has looked at."""
    names, paths = Names(root), Paths(root, tuple(scope.cells)) if scope.cells else scope.paths
    ids = names.ids(records_in(whole, paths))
    selected = [record for record, name in ids.items() if scope.selects(name)]
    named = {each: "named" for each in selected if scope.cells or each.target in scope.forgotten}
    gone, doubtful = sort_out(root, [each for each in selected if each not in named], names)
    groups = defaultdict(list)
    for record, reason in (named | gone).items():
        groups[record.folder, record.target, reason].append(record.point)
    pruning.records += [(whole.case(at), target, points, why) for (at, target, why), points in groups.items()]
    pruning.kept.update(f"{owner_of(ids[each]).partition('[')[0]}: {reason}" for each, reason in doubtful.items())
    return set(ids.values())


def _needed(pruning: Pruning, whole: Store, ledgers: list[Path]) -> set[Path]:
    gone = {(store, target, point) for store, target, points, _ in pruning.records for point in points}
    needed = set()
    for ledger in ledgers:
        store, target = whole.case_of(ledger), target_of(ledger)
        store.provenances(target)  # One that does not parse stops it all.
        for point, entry in store.entries(target).items():
            if (store, target, point) not in gone:
                needed |= {store.output_path(point, bits) for bits in entry.files}
                needed |= {store.inputs_path(entry.inputs), ledger.with_suffix(EVIDENCE)}
    return needed
