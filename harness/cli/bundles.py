"""`golden build` and `golden run`: compile here, execute there."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from harness import backends
from harness.cli.choice import Choice, choosing
from harness.cli.common import FOLDER, NONE_SELECTED, session_for, withdrawn
from harness.core import Native, Outcome, Program
from harness.core.errors import GoldenError, amount
from harness.report.tally import counted
from harness.run import bundle
from harness.session.checking import not_allowed
from harness.session.router import is_settled
from harness.session.selection import Shard


def _output(manifest: str, metavar: str, text: str) -> Callable[..., Any]:
    callback = withdrawn(manifest)
    return click.option("-o", "--output", type=FOLDER, required=True, callback=callback, metavar=metavar, help=text)


@click.command()
@choosing
@_output(bundle.BUNDLE, "BUNDLE", "The folder to write.")
@click.option("--changed", is_flag=True, help="Leave out cells whose code, plan and inputs have a recorded run.")
@click.option("--shard", metavar="I/N", help="Build the I-th of N parts of the cells.")
@click.option("-v", "--verbose", is_flag=True, help="Name every refused cell, and those that each run must trace.")
def build_command(choice: Choice, output: Path, changed: bool, shard: str | None, verbose: bool) -> None:
    """Compile the cells of cases into a bundle. Needs no GPU."""
    selection, cells = choice.selection, choice.cells()
    if not cells:
        raise GoldenError(NONE_SELECTED)
    cells = list(filter(Shard.parse(shard).holds, cells)) if shard else cells
    session = session_for(selection)
    tasks = session.build(cells)
    kept, stuck, refusals, wrong = [], [], defaultdict(list), []
    for cell, task in zip(cells, tasks, strict=True):
        for reason in {each.detail for each in task.settled.values() if each.kind == "refused"}:
            refusals[reason].append(task.id)
        wrong += [f"{task.id}: {each}" for each in not_allowed(cell, task, selection.store.golden(cell))]
        if changed and is_settled(task, selection.store.golden(cell)):
            continue
        kept.append(task)
        for value in task.variants.values():
            if isinstance(value, Native) or (isinstance(value, Outcome) and value.kind in ("error", "unchecked")):
                is_whole_backend = not backends.get(cell.target.backend).builds
                reason = value.reason if isinstance(value, Native) else f"{value.kind}: {value.detail}"
                stuck.append((task.target, "it has no compiled form") if is_whole_backend else (task.id, reason))
                break
    bundle.write_bundle(output, kept, session.blobs)
    for (name, reason), count in Counter(stuck).items():
        click.echo(f"cannot travel: {name}{f' ({count:,} cells)' * (count > 1)}: {reason}")
    if stuck:
        click.echo("To check those, run pytest on a GPU host that has the compilers.")
    for reason, ids in sorted(refusals.items(), key=lambda pair: -len(pair[1])):
        rest = f" and {len(ids) - 1:,} more (-v lists them)" if len(ids) > 1 else ""
        click.echo(f"refused: {' '.join(ids) if verbose else ids[0] + rest}: {reason}")
    traced = {reason: cell.id for (cell, _), reason in session.unaccountable.items()} if verbose else {}
    for reason, name in traced.items():
        click.echo(f"traced in every run: {reason}, as in {name}")
    refused = len({each for ids in refusals.values() for each in ids})
    programs = sum(isinstance(value, Program) for task in kept for value in task.variants.values())
    with_refusals = f"; refusals in {amount(refused, 'cell')}" if refused else ""
    unchanged = f"; {len(tasks) - len(kept):,} unchanged cells left out" if changed else ""
    click.echo(f"{output}: {amount(len(kept), 'cell')}, {amount(programs, 'program')}{with_refusals}{unchanged}")
    _fail_on_errors(each for task in kept for each in task.settled.values())
    if wrong:
        raise GoldenError("\n".join(["no allow_refusal or fault covers these:", *wrong]))


@click.command()
@click.argument("folder", type=FOLDER, metavar="BUNDLE")
@_output(bundle.RESULTS, "DIR", "The folder to write results to.")
@click.option("--timeout", type=click.FloatRange(0, min_open=True), default=60.0, help="Seconds that a kernel may run.")
def run_command(folder: Path, output: Path, timeout: float) -> None:
    """Execute a bundle. Needs no compiler and no case files.

    `pytest --golden-results DIR` then judges or records the results, on any machine.
    """
    tasks = bundle.read_bundle(folder)
    session = session_for(None, timeout)
    results = session.run(tasks, source=bundle.blobs_in(folder))
    bundle.write_results(output, results, session.blobs)
    for target in sorted({result.target for result in results}):
        own = [each for each in results if each.target == target]
        click.echo(f"{target}: {counted('refused' if each.is_refused else each.evidence or 'not run' for each in own)}")
    outcomes = [outcome for result in results for outcome in result.outcomes.values()]
    for detail, count in Counter(each.detail for each in outcomes if each.kind == "unchecked").items():
        click.echo(f"not run ({amount(count, 'variant')}): {detail}")
    click.echo(f"{output}: {amount(len(results), 'result')}")
    # The build has reported its own errors.
    pairs = zip(tasks, results, strict=True)
    _fail_on_errors(each for task, ran in pairs for name, each in ran.outcomes.items() if each != task.variants[name])
    if results and not any(each.evidence in ("ran", "jit") for each in results) and any(each.code for each in outcomes):
        raise GoldenError("nothing in the bundle could run on this machine")


def _fail_on_errors(outcomes: Iterable[Outcome]) -> None:
    if errors := Counter(each.detail for each in outcomes if each.kind == "error"):
        raise GoldenError("\n".join(f"{amount(count, 'variant')}: {text}" for text, count in errors.most_common()))
