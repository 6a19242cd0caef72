"""`golden diff`, `golden report` and `golden repro`: results for a reviewer, a team and an upstream tracker."""

import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import click

from harness.cli.choice import Choice, choosing
from harness.cli.common import FILE, keyword_option, only_cell, scratch_folder, session_for
from harness.core import Row, Run
from harness.core.cell import cell_id
from harness.core.errors import GoldenError
from harness.core.files import write_atomically
from harness.core.rows import VERDICTS, read_run
from harness.core.targets import hardware, is_gpu
from harness.declare.project import project_of
from harness.report import diff as differ
from harness.report import pages
from harness.repro.script import script_for
from harness.session.recorded_tests import TestRecord, records_in
from harness.session.selection import keyword_matcher
from harness.store.folder import TESTS, store_at


@click.command()
@click.argument("arguments", nargs=-1, metavar="[REV [REV]] [PATH | ID]...")
@keyword_option
@click.option("--targets", nargs=2, metavar="A B", help="Compare two targets' records, as of REV if one is given.")
@click.option("-v", "--verbose", is_flag=True, help="Every cell, and not one example for each cause.")
def diff_command(
    arguments: tuple[str, ...], keyword: str | None, targets: tuple[str, str] | None, verbose: bool
) -> None:
    """What changed in the goldens, by value and grouped by cause.

    As with git diff: HEAD against the working tree, REV against the working tree, or one REV against another.
    """
    paths = [each for each in arguments if _is_test_path(each) and not differ.is_revision(each, Path.cwd())]
    revisions = tuple(each for each in arguments if each not in paths)
    if len(revisions) > (1 if targets else 2):
        raise click.UsageError("too many revisions")
    choice, scratch = Choice.of(paths, keyword=keyword), scratch_folder()
    snapshots = choice.settings.snapshots
    named = revisions or (() if targets else ("HEAD",))
    states = [differ.checked_out(snapshots, each, scratch / str(index)) for index, each in enumerate(named)]
    states.append(snapshots)
    if not any((each / TESTS).is_dir() for each in states):
        choice.check_in_use()
    rows, of_tests = [], {}
    nodeid_of = cache(project_of(choice.settings).nodeid_of if choice.settings.case_folders else str)
    pairs = differ.between_targets(states[0], *targets) if targets else differ.between_states(*states[:2])
    for folder, old, new in pairs:
        file, _, case = folder.rpartition("/")
        for point in sorted(old.entries.keys() | new.entries.keys()):
            if old.entries.get(point) == new.entries.get(point):
                continue
            if folder.startswith(f"{TESTS}/"):
                of_tests[TestRecord(folder, new.target, point)] = old, new
            elif choice.selects(name := cell_id(nodeid_of(file), case, point, new.target)):
                rows += _changes(name, point, old, new)
    for record, name in choice.named(list(of_tests)).items():
        rows += _changes(name, record.point, *of_tests[record])
    click.echo("\n".join(differ.lines(rows, every_cell=verbose)) or "no differences")


def _is_test_path(argument: str) -> bool:
    return "::" in argument or argument.endswith(".py") or Path(argument).is_dir()


def _changes(name: str, point: str, old: differ.Side, new: differ.Side) -> list[Row]:
    found = differ.explanations(point, old, new)
    return [Row(name, new.target, "changed", None, each.headline, each.lines, each.cause) for each in found]


def _run(choice: Choice, path: Path) -> None:
    """The cases, and the tests that are named or recorded, with capture if they have been run with it."""
    choice.check_in_use()
    root, paths = choice.settings.root, list(choice.paths.for_pytest)
    records = records_in(store_at(choice.settings.snapshots), choice.paths)
    if not paths and not choice.captures:
        files = sorted({str(root / each.file) for each in records if (root / each.file).exists()})
        if not (paths := [*map(str, choice.settings.case_folders), *files]):
            raise GoldenError("there are no cells to report")
    options = ["-q", "--tb=no", "-k", choice.keyword or ""]
    options += ["-p", "harness.plugin.snapshot_rows", f"--report-in={path}"] if records else [f"--golden-json={path}"]
    launched = Counter(each.target.partition(":")[2] for each in records if ":" in each.target)
    if launched or not (records or choice.settings.case_folders):
        options.append("--golden-capture")
    archs, recorded = list(choice.archs), [arch for arch, _ in launched.most_common() if is_gpu(arch)]
    if recorded and not (archs or hardware().gpu):
        archs = ["cpu", recorded[0]]
    if launched or choice.captures or choice.settings.case_folders or not records:
        options += [f"--golden-arch={each}" for each in archs]
    subprocess.run([sys.executable, "-m", "pytest", *options, *paths], stdout=sys.stderr, check=False)


@click.command()
@click.argument("arguments", nargs=-1, metavar="[JSON]... [PATH | ID]...")
@keyword_option
@click.option("--arch", "archs", multiple=True, metavar="ARCHS", help="With no JSON, the archs to run on.")
@click.option("-o", "--output", type=FILE, help="Write an HTML page here, or Markdown if the name ends in .md.")
@click.option("--markdown", type=FILE, help="Append Markdown here, as to $GITHUB_STEP_SUMMARY.")
def report_command(
    arguments: tuple[str, ...], keyword: str | None, archs: list[str], output: Path | None, markdown: Path | None
) -> None:
    """A page or a summary of files from --golden-json. With none, it runs the selected cells first.

    Without -o or --markdown, the Markdown is printed.
    """
    paths = list(filter(_is_test_path, arguments))
    files, selects = [Path(each) for each in arguments if each not in paths], keyword_matcher(keyword)
    if not files:
        files = [scratch_folder() / "cells.json"]
        _run(choice := Choice.of(paths, keyword=keyword, archs=archs), files[0])
        selects = choice.paths.keeps
    elif paths:
        selects = Choice.of(paths, keyword=keyword).selects
    run, unreadable = Run(cells=[]), []
    for path in files:
        try:
            part = read_run(path)
        except (GoldenError, OSError) as error:
            # The page must still be written, or an earlier run's would stay.
            unreadable.append(str(error))
            part = Run(failed=True, errors=[str(error)], cells=[])
        run = Run(failed=run.failed or part.failed, errors=run.errors + part.errors, cells=run.cells + part.cells)
    # Where jobs overlap, a failure outranks a pass, and a pass outranks a job that could not check the cell.
    ranked = sorted(run.cells, key=lambda row: (row.failed, row.verdict != "unchecked", -VERDICTS.index(row.verdict)))
    run.cells = sorted({row.id: row for row in ranked if selects(row.id)}.values(), key=lambda row: row.id)
    if output:
        write_atomically(output, (pages.markdown if output.suffix == ".md" else pages.html)(run).encode())
        click.echo(f"wrote {output}", err=True)
    if markdown:
        with markdown.open("a", encoding="utf-8") as summary:
            summary.write(pages.markdown(run))
    if not (output or markdown):
        click.echo(pages.markdown(run), nl=False)
    if unreadable or not (run.cells or run.failed):
        raise GoldenError("\n".join(unreadable) or "there are no cells to report")


@click.command()
@choosing
@click.option("--variant", help="The variant to reproduce. By default, the first that is wrong.")
@click.option("-o", "--output", type=FILE, help="Write the script here, and not to standard output.")
def repro_command(choice: Choice, variant: str | None, output: Path | None) -> None:
    """A standalone script that shows one cell's fault on a few inputs, for an upstream report."""
    selection = choice.selection
    script = script_for(only_cell(choice.cells(), variant), variant, session_for(selection))
    if output:
        write_atomically(output, script.encode())
    else:
        click.echo(script, nl=False)
