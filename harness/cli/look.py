"""Commands that look at things and change nothing."""

import os
from functools import cache

import click

from harness import backends
from harness.cli.choice import Choice, choosing
from harness.cli.common import NONE_SELECTED, only_cell, session_for
from harness.core import Native, Outcome
from harness.core.errors import GoldenError, amount
from harness.core.targets import GPU_ARCHS, HOST, hardware
from harness.report.code import machine_code_of, ptx_of
from harness.report.show import Shown, describe
from harness.session import jobs
from harness.session.router import way_to_run
from harness.store.folder import CaseStore, target_of


@click.command()
def targets_command() -> None:
    """What this machine can build and execute, and what is missing for the rest."""
    archs = list(dict.fromkeys([HOST, *GPU_ARCHS, hardware().gpu or HOST]))
    every = backends.targets(backends.names(), archs)
    states = {each: Outcome("unchecked", reason) for each in every if (reason := backends.get(each.backend).missing())}
    pool = session_for(None).workers.pool("starting backends", 1)
    for target in (each for each in every if each not in states):
        pool.submit(target, jobs.started, target)
    states |= pool.replies.finished()
    click.echo(f"GPU: {hardware().gpu or hardware().problem or 'none'}")
    for target in every:
        state, builds, way = states[target], backends.get(target.backend).builds, way_to_run(target)
        if isinstance(state, Outcome):
            text = f"unavailable: {state.detail}"
        else:
            versions = ", ".join(f"{package} {version}" for package, version in state.versions.items())
            lack = f"executing needs an {target.arch} GPU and its driver"
            ability = {"ran": "executes", "jit": "builds, and executes as PTX (jit)" if builds else lack}.get(str(way))
            text = f"{ability or (f'builds; {lack}' if builds else f'unavailable: {lack}')} ({versions})"
        click.echo(f"{target!s:25}{text}")


@click.command()
@choosing
@click.option("--captured", is_flag=True, help="Only print the test files that have goldens of launches.")
def list_command(choice: Choice, captured: bool) -> None:
    """The selected cells, and what is recorded for each. Of ordinary tests, only those that have a record."""
    if captured:
        paths = {choice.settings.root / each.file for each in choice.records() if ":" in each.target}
        click.echo("".join(f"{os.path.relpath(each)}\n" for each in sorted(paths) if each.exists()), nl=False)
        return
    entries, lines, store = cache(CaseStore.entries), [], choice.selection.store
    for each in _chosen(choice):
        entry = entries(store.case(each.folder), each.target).get(each.point)
        kinds = dict.fromkeys(kind for kind, _ in entry.outcomes.values()) if entry else ["no golden"]
        marks = " (model)" * entry.is_modelled + " (optional)" * entry.is_optional if entry else ""
        lines.append(f"{each.id}  {', '.join(kinds)}{marks}")
    click.echo("\n".join(lines))
    recorded = " ".join(sorted(choice.selection.recorded.union(map(target_of, store.test_ledgers())))) or "none"
    click.echo(f"{amount(len(lines), 'cell')}; recorded targets: {recorded}", err=True)


@click.command()
@choosing
@click.option(
    "-n", "--rows", type=click.IntRange(0), default=8, show_default=True, help="Elements to print; 0 for all."
)
def show_command(choice: Choice, rows: int) -> None:
    """The recorded outcomes of the selected cells, with evidence and values."""
    for each in _chosen(choice):
        click.echo("\n".join(describe(each, choice.selection.store.case(each.folder), rows)))


def _chosen(choice: Choice) -> list[Shown]:
    chosen = [Shown(each.id, each.folder, str(each.target), each.point.name, each.doc) for each in choice.cells()]
    chosen += [Shown(name, each.folder, each.target, each.point) for each, name in choice.records().items()]
    if not chosen:
        choice.check_in_use()
        raise GoldenError(NONE_SELECTED)
    return chosen


@click.command()
@choosing
@click.option("--form", type=click.Choice(["source", "ptx", "machine"]), default="source", show_default=True)
@click.option("--variant", help="By default, the first.")
def code_command(choice: Choice, form: str, variant: str | None) -> None:
    """One cell's generated source, PTX or machine code. Needs no GPU."""
    selection = choice.selection
    cell, session = only_cell(choice.cells(), variant), session_for(selection)
    name = variant or next(iter(cell.variants))
    made = session.sources([(cell, name)])[cell, name] if form == "source" else session.build([cell])[0].variants[name]
    if isinstance(made, Outcome):
        raise GoldenError(f"{cell.id} has no code: {made.kind}: {made.detail}")
    if isinstance(made, Native):
        raise GoldenError(f"{cell.id} is compiled only by its own launcher, on its hardware: {made.reason}")
    click.echo(f"{cell.id} {name}", err=True)
    click.echo(made if isinstance(made, str) else (ptx_of if form == "ptx" else machine_code_of)(made, session.blobs))
