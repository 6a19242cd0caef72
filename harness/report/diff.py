"""Compares two states of the snapshot folder, or two targets in one, by value. It needs no cases."""

import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.core import Entry, Row, Tensors
from harness.core.errors import DamagedError, GoldenError, amount
from harness.explain import wording
from harness.explain.change import Explanation, explain_change
from harness.explain.outputs import Outputs
from harness.report.tally import by_cause
from harness.store.folder import LEDGER, CaseStore, store_at, target_of


@dataclass(frozen=True)
class Side:
    store: CaseStore
    target: str
    entries: dict[str, Entry]


def checked_out(snapshots: Path, revision: str, folder: Path) -> Path:
    """Put the snapshot folder as it was at a revision into `folder`, as a checkout would."""
    folder.mkdir()
    # The user's own index stays as it is.
    environment = os.environ | {"GIT_INDEX_FILE": str(folder / "index")}

    def git(*arguments: str, given: bytes = b"") -> bytes:
        command = ["git", "--literal-pathspecs", *arguments]
        done = subprocess.run(
            command, input=given, cwd=snapshots.parent, env=environment, capture_output=True, check=False
        )
        if done.returncode:
            raise GoldenError(f"git cannot read {revision!r}: {done.stderr.decode(errors='replace').strip()}")
        return done.stdout

    git("read-tree", git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{tree}}").decode().strip())
    names = git("ls-files", "-z", "--", snapshots.name)
    git("checkout-index", "-z", "--stdin", f"--prefix={folder}/tree/", given=names)
    return folder / "tree" / os.fsdecode(git("rev-parse", "--show-prefix").removesuffix(b"\n")) / snapshots.name


def is_revision(name: str, folder: Path) -> bool:
    command = ["git", "rev-parse", "--verify", "--end-of-options", f"{name}^{{tree}}"]
    return subprocess.run(command, cwd=folder, capture_output=True, check=False).returncode == 0


def _ledgers(root: Path) -> set[Path]:
    return {path.relative_to(root) for path in root.rglob("*" + LEDGER)}


def between_states(old: Path, new: Path) -> Iterator[tuple[str, Side, Side]]:
    for ledger in sorted(_ledgers(old) | _ledgers(new)):
        folder, target = ledger.parent.as_posix(), target_of(ledger)
        before, after = (store_at(root).case(folder) for root in (old, new))
        yield folder, Side(before, target, before.entries(target)), Side(after, target, after.entries(target))


def between_targets(root: Path, first: str, second: str) -> Iterator[tuple[str, Side, Side]]:
    """Only the points that both have."""
    ledgers = _ledgers(root)
    if missing := {first, second} - set(map(target_of, ledgers)):
        raise GoldenError(f"nothing is recorded for {' or '.join(sorted(missing))}")
    for folder in sorted({ledger.parent for ledger in ledgers}):
        store = store_at(root).case(folder.as_posix())
        a, b = store.entries(first), store.entries(second)
        shared = a.keys() & b.keys()
        old, new = ({key: each[key] for key in shared} for each in (a, b))
        yield folder.as_posix(), Side(store, first, old), Side(store, second, new)


def explanations(point: str, old: Side, new: Side) -> list[Explanation]:
    before, after = old.entries.get(point), new.entries.get(point)
    if before is None or after is None:
        cause = "added" if before is None else "removed"
        return [Explanation(cause, cause)]
    if old.target != new.target:
        # Another backend words its refusals in its own way. It may lack an axis, and is then held to the first variant.
        first = next(iter(before.outcomes.values()))
        before = Entry(before.inputs, {name: before.outcomes.get(name, first) for name in after.outcomes})

    def load(name: str) -> Tensors:
        is_old = name in before.files - after.files
        return old.store.outputs(point, name) if is_old else new.store.load(point, after, name)

    moved = [bits for pair in after.moves_from(before) for _, bits in pair if bits]
    try:
        return explain_change(before, after, Outputs(load, after.inputs, moved))
    except DamagedError as error:
        return [Explanation(str(error), "a file cannot be read")]


def lines(rows: list[Row], *, every_cell: bool) -> Iterator[str]:
    """Each cause with one example, or with all of its cells."""
    for (_, cause), group in by_cause(rows).items():
        yield f"{cause}: {amount(len(group), 'cell')} on {wording.listing(sorted({row.target for row in group}), 6)}"
        for row in group if every_cell else group[:1]:
            yield f"  {row.id}" + (f": {row.summary}" if row.summary != cause else "")
            yield from (f"    {line}" for line in row.details)
