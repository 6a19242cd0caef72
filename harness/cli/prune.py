"""`golden prune`."""

import json
import re
from pathlib import Path

import click

from harness.cli.choice import Choice
from harness.cli.common import keyword_option
from harness.core.errors import amount
from harness.core.files import locked
from harness.session.prune import Scope, plan
from harness.session.recorded_tests import Paths, owner_of
from harness.session.selection import keyword_matcher


@click.command()
@click.argument("cells", nargs=-1, metavar="[PATH | TEST | CELL | @FILE]...")
@keyword_option
@click.option("--target", "forgotten", multiple=True, metavar="BACKEND:ARCH", help="Also forget this target's records.")
@click.option("--yes", is_flag=True, help="Delete. Without it, only say what would go.")
def prune_command(cells: list[str], keyword: str | None, forgotten: list[str], yes: bool) -> None:
    """Delete records of cases and tests that are gone, and files that no ledger names.

    Paths and ids of tests say where to look. Given ids of cells, or files that list them, forget those records instead.
    """
    ids = [line for each in cells for line in (_listed_in(Path(each[1:])) if each[:1] == "@" else [each])]
    choice = Choice.of(ids)
    named = {each for each in choice.paths.given if _is_cell(each, choice)}
    if (cells and not ids) or (named and (forgotten or keyword or named != set(choice.paths.given))):
        raise click.UsageError("name at least one cell, or else use paths, --target and -k")
    project, paths = choice.project, Paths(choice.settings.root) if named else choice.paths
    with locked(project.settings.snapshots):
        pruning = plan(project, Scope(list(forgotten), named, paths, keyword_matcher(keyword)))
        for reason, count in pruning.kept.items():
            click.echo(f"kept {amount(count, 'record')} of {reason}")
        for store, target, points, reason in pruning.records:
            click.echo(f"{store.ledger_path(target)}: {amount(len(points), 'record')}: {reason}")
        for path in pruning.files:
            click.echo(f"{path}: no ledger names it")
        if yes:
            pruning.carry_out()
    records = sum(len(each[2]) for each in pruning.records)
    doomed = f"{amount(records, 'record')} and {amount(len(pruning.files), 'file')}"
    outcome = f"deleted {doomed}" if yes else f"would delete {doomed}; --yes does it"
    click.echo(outcome if pruning.records or pruning.files else "nothing to prune")


def _is_cell(name: str, choice: Choice) -> bool:
    """A case's id ends with its target, where that of a test may end with its params."""
    return owner_of(name) != name or bool(re.search(r"[\w-]+:\w+\]$", name) and choice.is_among_cases(name))


def _listed_in(path: Path) -> list[str]:
    data = path.read_bytes()
    lines = map(str.strip, data.decode(json.detect_encoding(data), "replace").splitlines())
    return [line for line in lines if line and not line.startswith("#")]
