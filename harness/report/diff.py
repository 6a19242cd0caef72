"""Compares two states of the snapshot folder, or two targets in one, by value. It needs no cases."""

import io
import subprocess
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from harness.core import sweeps
from harness.core.errors import DamagedError, GoldenError, amount
from harness.core.golden import Entry
from harness.core.rows import Row
from harness.explain import wording
from harness.explain.change import Explanation, compare, layout_change, other_refusals
from harness.explain.frame import stored_frame
from harness.report.tally import by_cause
from harness.store.folder import LEDGER, CaseStore, store_at, target_of

# A store, a target and the points' entries.
Side = tuple[CaseStore, str, dict[str, Entry]]


def checked_out(snapshots: Path, revision: str, folder: Path) -> Path:
    """Put the snapshot folder as it was at a revision into `folder`."""

    def git(*arguments: str) -> bytes:
        done = subprocess.run(["git", *arguments], cwd=snapshots.parent, capture_output=True, check=False)
        if done.returncode:
            raise GoldenError(f"git cannot read {revision!r}: {done.stderr.decode(errors='replace').strip()}")
        return done.stdout

    tree = git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{tree}}").decode().strip()
    if git("ls-tree", tree, "--", snapshots.name):
        archive = git("--literal-pathspecs", "archive", tree, "--", snapshots.name)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
    return folder / snapshots.name


def _ledgers(root: Path) -> set[Path]:
    return {path.relative_to(root) for path in root.rglob("*" + LEDGER)}


def between_states(old: Path, new: Path) -> Iterator[tuple[str, Side, Side]]:
    for ledger in sorted(_ledgers(old) | _ledgers(new)):
        target = target_of(ledger)
        before, after = (
            (store, target, store.entries(target))
            for root in (old, new)
            for store in [store_at(root).case(ledger.parent.as_posix())]
        )
        yield ledger.parent.as_posix(), before, after


def between_targets(root: Path, first: str, second: str) -> Iterator[tuple[str, Side, Side]]:
    """Only the points that both have."""
    ledgers = _ledgers(root)
    if missing := {first, second} - set(map(target_of, ledgers)):
        raise GoldenError(f"nothing is recorded for {' or '.join(sorted(missing))}")
    for folder in sorted({ledger.parent for ledger in ledgers}):
        store = store_at(root).case(folder.as_posix())
        a, b = store.entries(first), store.entries(second)
        shared = a.keys() & b.keys()
        yield (
            folder.as_posix(),
            (store, first, {key: a[key] for key in shared}),
            (store, second, {key: b[key] for key in shared}),
        )


def explanations(point: str, old: Side, new: Side) -> Iterator[Explanation]:
    before, after = old[2].get(point), new[2].get(point)
    if before is None or after is None:
        cause = "added" if before is None else "removed"
        yield Explanation(cause, cause)
        return
    if before.inputs != after.inputs:
        yield Explanation("the inputs changed", "the inputs changed")
        return
    moves, samples = defaultdict(list), defaultdict(list)
    for variant, now in after.compared.items():
        # Another backend may lack an axis of the variants, and is then held to the first.
        was = before.compared.get(variant) or (next(iter(before.compared.values())) if old[1] != new[1] else None)
        if was != now:
            moves[was, now].append(variant)
        elif now[0] == "varies" and variant in before.outcomes and before.outcomes[variant] != after.outcomes[variant]:
            samples[before.outcomes[variant], after.outcomes[variant]].append(variant)
    yield from other_refusals(after, before, len(after.outcomes)) if old[1] == new[1] else ()
    if old[1] == new[1] and (gone := sorted(before.outcomes.keys() - after.outcomes.keys())):
        yield Explanation(f"variants are gone: {wording.listing(gone)}", "variants are gone")
    for (was, now), variants in (moves | samples).items():
        where = wording.in_variants(variants, len(after.outcomes))
        if was is None or not (was[1] and now[1]):
            cause = f"{was[0]} before, {now[0]} now" if was else "variants were added"
            yield Explanation(cause + where, cause)
            continue
        try:
            stored = [new[0].outputs(point, now[1]), old[0].outputs(point, was[1])]
            inputs = new[0].inputs(after.inputs)
        except DamagedError as error:
            yield Explanation(str(error), "a file cannot be read")
            continue
        frame = stored_frame(inputs, stored)
        if now[0] == "varies":
            yield from filter(None, [layout_change(*map(frame.outputs, stored))])
            continue
        yield from compare(frame.outputs(stored[0]), frame.outputs(stored[1]), frame.values, frame.weights, where)
        if all(sweeps.DIGESTS in each for each in stored):
            blocks = int((stored[0][sweeps.DIGESTS] != stored[1][sweeps.DIGESTS]).sum())
            yield Explanation(f"{blocks:,} blocks of {sweeps.BLOCK:,} inputs differ{where}", "digests differ")


def lines(rows: list[Row], *, every_cell: bool) -> Iterator[str]:
    """Each cause with one example, or with all of its cells."""
    for (_, cause), group in by_cause(rows).items():
        yield f"{cause}: {amount(len(group), 'cell')} on {wording.listing(sorted({row.target for row in group}), 6)}"
        for row in group if every_cell else group[:1]:
            yield f"  {row.id}" + (f": {row.summary}" if row.summary != cause else "")
            yield from (f"    {line}" for line in row.details)
