"""`golden diff`, `golden report` and `golden repro`: results for a reviewer, a team and an upstream tracker."""

import subprocess
import sys
from functools import cache
from pathlib import Path

import click

from harness.cli.common import FILE, current_project, keyword_option, only_cell, scratch_folder, selecting, session_for
from harness.core import Cell, Row, Run
from harness.core.cell import cell_id
from harness.core.errors import GoldenError
from harness.core.files import write_atomically
from harness.core.rows import VERDICTS, read_run
from harness.report import diff as differ
from harness.report import pages
from harness.repro.script import script_for
from harness.session.selection import Selection, keyword_matcher


@click.command()
@click.argument("revisions", nargs=-1, metavar="[REV [REV]]")
@keyword_option
@click.option("--targets", nargs=2, metavar="A B", help="Compare two targets' records, as of REV if one is given.")
@click.option("-v", "--verbose", is_flag=True, help="Every cell, and not one example for each cause.")
def diff_command(
    revisions: tuple[str, ...], keyword: str | None, targets: tuple[str, str] | None, verbose: bool
) -> None:
    """What changed in the goldens, by value and grouped by cause.

    As with git diff: HEAD against the working tree, REV against the working tree, or one REV against another.
    """
    if len(revisions) > (1 if targets else 2):
        raise click.UsageError("too many revisions")
    project, selects, scratch = current_project(with_setup=False), keyword_matcher(keyword), scratch_folder()
    snapshots = project.settings.snapshots
    named = revisions or (() if targets else ("HEAD",))
    states = [differ.checked_out(snapshots, each, scratch / str(index)) for index, each in enumerate(named)]
    states.append(snapshots)
    rows = []
    nodeid_of = cache(project.nodeid_of)
    pairs = differ.between_targets(states[0], *targets) if targets else differ.between_states(*states[:2])
    for folder, old, new in pairs:
        file, _, case = folder.rpartition("/")
        for point in sorted(old.entries.keys() | new.entries.keys()):
            if selects(name := cell_id(nodeid_of(file), case, point, new.target)):
                for each in differ.explanations(point, old, new):
                    rows.append(Row(name, new.target, "changed", None, each.headline, each.lines, each.cause))
    click.echo("\n".join(differ.lines(rows, every_cell=verbose)) or "no differences")


@click.command()
@click.argument("files", nargs=-1, type=FILE, metavar="[JSON]...")
@keyword_option
@click.option("-o", "--output", type=FILE, help="Write an HTML page here, or Markdown if the name ends in .md.")
@click.option("--markdown", type=FILE, help="Append Markdown here, as to $GITHUB_STEP_SUMMARY.")
def report_command(files: tuple[Path, ...], keyword: str | None, output: Path | None, markdown: Path | None) -> None:
    """A page or a summary of files from --golden-json. With none, it runs the selected cells first.

    Without -o or --markdown, the Markdown is printed.
    """

    if not files:
        files = (scratch_folder() / "cells.json",)
        folders = map(str, current_project(with_setup=False).settings.case_folders)
        options = ["-q", "--tb=no", f"--golden-json={files[0]}", "-k", keyword or ""]
        subprocess.run([sys.executable, "-m", "pytest", *options, *folders], stdout=sys.stderr, check=False)
    selects = keyword_matcher(keyword)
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
    if markdown:
        with markdown.open("a", encoding="utf-8") as summary:
            summary.write(pages.markdown(run))
    if not (output or markdown):
        click.echo(pages.markdown(run), nl=False)
    if unreadable or not (run.cells or run.failed):
        raise GoldenError("\n".join(unreadable) or "there are no cells to report")


@click.command()
@selecting
@click.option("--variant", help="The variant to reproduce. By default, the first that is wrong.")
@click.option("-o", "--output", type=FILE, help="Write the script here, and not to standard output.")
def repro_command(selection: Selection, cells: list[Cell], variant: str | None, output: Path | None) -> None:
    """A standalone script that shows one cell's fault on a few inputs, for an upstream report."""
    script = script_for(only_cell(cells, variant), variant, session_for(selection))
    if output:
        write_atomically(output, script.encode())
    else:
        click.echo(script, nl=False)
