"""Commands that change a project's files."""

import json
from pathlib import Path

import click

from harness.cli.common import current_project, keyword_option
from harness.cli.scaffold import scaffold
from harness.core.errors import amount
from harness.core.files import locked
from harness.session.prune import plan
from harness.session.selection import keyword_matcher


@click.command()
@click.argument("cells", nargs=-1, metavar="[CELL | @FILE]...")
@keyword_option
@click.option("--target", "forgotten", multiple=True, metavar="BACKEND:ARCH", help="Also forget this target's records.")
@click.option("--yes", is_flag=True, help="Delete. Without it, only say what would go.")
def prune_command(cells: list[str], keyword: str | None, forgotten: list[str], yes: bool) -> None:
    """Delete records of cases that are gone, and files that no ledger names.

    Given ids of cells, or files that list them, forget those records instead.
    """
    ids = [line for each in cells for line in (_listed_in(Path(each[1:])) if each[:1] == "@" else [each])]
    if cells and (forgotten or keyword or not ids):
        raise click.UsageError("name at least one cell, or else use --target and -k")
    project = current_project()
    with locked(project.settings.snapshots):
        pruning = plan(project, list(forgotten), set(ids), keyword_matcher(keyword))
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


def _listed_in(path: Path) -> list[str]:
    data = path.read_bytes()
    lines = map(str.strip, data.decode(json.detect_encoding(data), "replace").splitlines())
    return [line for line in lines if line and not line.startswith("#")]


@click.command()
def init_command() -> None:
    """Start a project here: a first case, the ini options and the .gitattributes lines."""
    for line in scaffold(Path.cwd()):
        click.echo(line)
    click.echo("next: `pytest --snapshot-update` records the goldens, and `pytest` checks them")
