"""`golden history` and `golden bisect`: the same cells and tests across releases."""

import functools
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import msgspec

from harness import backends as registry
from harness.cli.choice import Choice, choosing
from harness.cli.common import FILE, FOLDER, NONE_SELECTED, model_option, scratch_folder, session_for, withdrawn
from harness.core import Blobs, Cell, Task
from harness.core.errors import GoldenError, amount
from harness.core.files import write_atomically
from harness.history import search
from harness.history.overlays import search_path
from harness.history.releases import REPOSITORIES, Release, between
from harness.history.results import ReleaseResults
from harness.history.tests_by_release import TestCell, TestsByRelease
from harness.run import bundle
from harness.session.jobs import LENT_PATH
from harness.session.pytest_runs import capture_options
from harness.session.selection import CaseFileError, chosen_backends

# By their table of releases and their summary.
_Groups = dict[tuple[tuple[tuple[str, str], ...], str], list[search.Finding]]
_MOST_DIFF_LINES = 40
_PACKAGE = click.Choice(list(REPOSITORIES))
_EXISTING = click.Path(exists=True, file_okay=False, path_type=Path)
_BUNDLE_HELP = "Only build every release, into a bundle for `golden run`."


def _over_releases(command: Callable[..., Any]) -> Callable[..., Any]:
    option = click.option
    options = [
        option("--package", type=_PACKAGE, default="tilelang", show_default=True),
        option("--old", required=True, metavar="V", help="The first release: a version, a wheel or a folder."),
        option("--new", required=True, metavar="V", help="The last release, likewise."),
        option("--releases", "folder", type=_EXISTING, help="Wheels and folders to use in place of the index."),
        option("--json", "json_path", type=FILE, callback=withdrawn(), help="Write the answer for each cell here."),
        option("--bundle", "bundle_path", type=FOLDER, callback=withdrawn(bundle.BUNDLE), help=_BUNDLE_HELP),
        option("--results", type=FOLDER, help="Take the outcomes from a run of that bundle."),
        model_option,
    ]
    with_cells = choosing(functools.reduce(lambda each, add: add(each), reversed(options), command))

    @functools.wraps(with_cells)
    def with_loading_cases(**given: Any) -> Any:
        try:
            return with_cells(**given)
        except CaseFileError as error:
            if LENT_PATH in os.environ:
                raise
            click.echo(f"{error}\nreading the cases under {given['old']} instead", err=True)
        # It may be the installed release that broke them, and a process imports only one.
        folders = search_path(between(*(given[key] for key in ("package", "old", "new", "folder")))[0], with_cute=False)
        lent = os.pathsep.join(map(str, folders))
        path = os.pathsep.join(filter(None, [lent, os.environ.get("PYTHONPATH")]))
        locators = {name for each in registry.names() for name in registry.get(each).locators}
        environment = {key: os.environ[key] for key in os.environ.keys() - locators}
        command = [sys.executable, "-m", "harness", *sys.argv[1:]]
        sys.exit(
            subprocess.run(command, env=environment | {"PYTHONPATH": path, LENT_PATH: lent}, check=False).returncode
        )

    return with_loading_cases


@click.command()
@_over_releases
def history_command(**options: Any) -> None:
    """The selected cells under every release in a range."""
    _search("history", **options)


@click.command()
@_over_releases
def bisect_command(**options: Any) -> None:
    """The first release in which each selected cell's result differs from that under --old."""
    _search("bisect", **options)


def _search(kind: str, choice: Choice, package: str, old: str, new: str, model: bool, **paths: Any) -> None:
    folder, json_path, bundle_path, results = (paths[key] for key in ("folder", "json_path", "bundle_path", "results"))
    selected, has_tests = choice.cells(), choice.has_tests
    cells = [cell for cell in selected if package in registry.get(cell.target.backend).packages]
    if has_tests and (bundle_path or results):
        if not cells:
            raise GoldenError("ordinary tests cannot travel: --bundle and --results are for cases")
        click.echo("left out ordinary tests, which cannot travel", err=True)
        has_tests = False
    nothing = GoldenError(f"no selected cell is compiled by {package}" if selected else NONE_SELECTED)
    if not (cells or has_tests):
        raise nothing
    if model and (bundle_path or results):
        raise GoldenError("--model simulates here, so it cannot go with --bundle or --results")
    tested = None
    if cells:
        session = session_for(choice.selection, simulates=model)
        tested = click.get_current_context().with_resource(ReleaseResults(session, package, results))
    releases = between(package, old, new, folder)
    if tested and bundle_path:
        _write_bundle(bundle_path, tested, releases, cells)
        return
    findings = _of_cases(kind, tested, releases, cells) if tested else []
    findings += _of_tests(kind, choice, releases, model) if has_tests else []
    if not findings:
        raise nothing
    if json_path:
        answer = msgspec.json.encode({"package": package, "cells": findings})
        write_atomically(json_path, msgspec.json.format(answer, indent=1))
    ends = [[each.releases[releases[end].name] for end in (0, -1)] for each in findings]
    is_any_tested = any(set(each.releases.values()) != {"untestable"} for each in findings)
    is_answered = any(each.first_changed for each in findings)
    if not is_answered and all("untestable" in each for each in ends) and (kind == "bisect" or not is_any_tested):
        raise GoldenError("no cell could be tested at both ends")


def _write_bundle(path: Path, tested: ReleaseResults, releases: list[Release], cells: list[Cell]) -> None:
    built = tested.build(dict.fromkeys(releases, cells)).values()
    if stuck := [each.id for each in built if not isinstance(each, Task)]:
        raise GoldenError(f"{len(stuck):,} cells cannot travel, such as {stuck[0]}: leave them out with -k")
    bundle.write_bundle(path, [each for each in built if isinstance(each, Task)], tested.session.blobs)
    click.echo(f"{path}: {amount(len(cells), 'cell')} under {len(releases)} releases")


def _of_cases(kind: str, tested: ReleaseResults, releases: list[Release], cells: list[Cell]) -> list[search.Finding]:
    findings, groups = _find(kind, tested, releases, cells)
    by_id = {cell.id: cell for cell in cells}
    search.add_source_diffs(tested, releases, {by_id[group[0].id]: group[0] for group in groups.values()})
    _print(groups)
    return findings


def _of_tests(kind: str, choice: Choice, releases: list[Release], model: bool) -> list[search.Finding]:
    options = capture_options(choice.backends, choice.archs, simulates=model)
    with_cute = any(len(registry.get(each).packages) > 1 for each in chosen_backends(choice.backends))
    tested = TestsByRelease(choice.tests, options, Blobs(scratch_folder()), with_cute=with_cute)
    cells = tested.cells(releases if kind == "history" else [releases[0], releases[-1]], choice.paths.keeps)
    for release, gaps in tested.gaps.items():
        for gap in gaps:
            click.echo(f"left out under {release.name}: {gap}", err=True)
    findings, groups = _find(kind, tested, releases, cells)
    _print(groups)
    return findings


def _find[C: (Cell, TestCell)](
    kind: str, tested: search.Trials[C], releases: list[Release], cells: list[C]
) -> tuple[list[search.Finding], _Groups]:
    findings, groups = getattr(search, kind)(tested, releases, cells), defaultdict(list)
    for cell, finding in zip(cells, findings, strict=True):
        table = tuple(search.folded(tested, releases, cell)) if kind == "history" else ()
        groups[table, finding.summary].append(finding)
    return findings, groups


def _print(groups: _Groups) -> None:
    for table, summary in sorted(groups, key=lambda key: (bool(groups[key][0].first_changed), -len(groups[key]))):
        first, names = groups[table, summary][0], [each.id for each in groups[table, summary]]
        shown = (
            names
            if first.first_changed or len(names) <= 5
            else [*names[:4], f"and {len(names) - 4:,} more cells; --json lists all"]
        )
        click.echo("\n".join([*shown, *(f"  {stretch:24}{text}" for stretch, text in table), f"  {summary}"]))
        details = [*first.details, *first.source_diff[:_MOST_DIFF_LINES]]
        if len(first.source_diff) > _MOST_DIFF_LINES:
            details.append(f"and {len(first.source_diff) - _MOST_DIFF_LINES:,} more lines; --json has them all")
        details = [f"in {names[0]}:", *details] if len(names) > 1 and details else details
        click.echo("".join(f"    {line}\n" for line in details))
