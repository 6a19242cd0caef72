"""`golden history`, `golden bisect` and `golden probe`: the same cells across releases or commits."""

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
from harness.cli.common import FILE, FOLDER, current_project, selecting, selection_options, session_for, withdrawn
from harness.core import Cell, Task
from harness.core.errors import GoldenError, amount, explain
from harness.core.files import write_atomically
from harness.explain.wording import SIMULATED
from harness.history import probe as prober
from harness.history import search
from harness.history.overlays import search_path
from harness.history.releases import REPOSITORIES, between
from harness.history.results import ReleaseResults
from harness.run import bundle
from harness.session.jobs import LENT_PATH
from harness.session.selection import CaseFileError, Selection

OLD, DIFFERENT, SKIP = 0, 1, 125


_MOST_DIFF_LINES = 40
_PACKAGE = click.Choice(list(REPOSITORIES))
_EXISTING = click.Path(exists=True, file_okay=False, path_type=Path)
_BUNDLE_HELP = "Only build every release, into a bundle for `golden run`."
_model_option = click.option("--model", "--golden-model", "model", is_flag=True, help="Simulate even with a GPU.")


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
        _model_option,
    ]
    with_cells = selecting(functools.reduce(lambda each, add: add(each), reversed(options), command))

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


def _search(
    kind: str, selection: Selection, cells: list[Cell], package: str, old: str, new: str, model: bool, **paths: Any
) -> None:
    folder, json_path, bundle_path, results = (paths[key] for key in ("folder", "json_path", "bundle_path", "results"))
    cells = [cell for cell in cells if package in registry.get(cell.target.backend).packages]
    if not cells:
        raise GoldenError(f"no selected cell is compiled by {package}")
    if model and (bundle_path or results):
        raise GoldenError("--model simulates here, so it cannot go with --bundle or --results")
    session = session_for(selection, simulates=model)
    tested = click.get_current_context().with_resource(ReleaseResults(session, package, results))
    releases = between(package, old, new, folder)
    if bundle_path:
        built = tested.build(dict.fromkeys(releases, cells)).values()
        if stuck := [each.id for each in built if not isinstance(each, Task)]:
            raise GoldenError(f"{len(stuck):,} cells cannot travel, such as {stuck[0]}: leave them out with -k")
        bundle.write_bundle(bundle_path, [each for each in built if isinstance(each, Task)], tested.session.blobs)
        click.echo(f"{bundle_path}: {amount(len(cells), 'cell')} under {len(releases)} releases")
        return
    findings = getattr(search, kind)(tested, releases, cells)
    groups = defaultdict(list)
    for cell, finding in zip(cells, findings, strict=True):
        table = tuple(search.folded(tested, releases, cell)) if kind == "history" else ()
        groups[table, finding.summary].append(finding)
    by_id = {cell.id: cell for cell in cells}
    search.add_source_diffs(tested, releases, {by_id[group[0].id]: group[0] for group in groups.values()})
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
    if json_path:
        answer = msgspec.json.encode({"package": package, "cells": findings})
        write_atomically(json_path, msgspec.json.format(answer, indent=1))
    ends = [[each.releases[releases[end].name] for end in (0, -1)] for each in findings]
    is_any_tested = any(set(each.releases.values()) != {"untestable"} for each in findings)
    is_answered = any(each.first_changed for each in findings)
    if not is_answered and all("untestable" in each for each in ends) and (kind == "bisect" or not is_any_tested):
        raise GoldenError("no cell could be tested at both ends")


class _NeverBlames(click.Command):
    """git bisect takes most statuses, click's own for a usage error among them, to mean a bad commit."""

    def make_context(self, *args: Any, **kwargs: Any) -> click.Context:
        try:
            return super().make_context(*args, **kwargs)
        except click.ClickException as error:
            error.exit_code = SKIP  # type: ignore[misc]
            raise

    def invoke(self, ctx: click.Context) -> Any:
        try:
            status = super().invoke(ctx)
        except KeyboardInterrupt:
            status = 130
        except (Exception, SystemExit) as error:
            click.echo(f"skip: {explain(error)}", err=True)
            status = SKIP
        ctx.exit(status)


@click.command(cls=_NeverBlames)
@selection_options
@_model_option
@click.option("--pin", is_flag=True, help="Take this checkout's result as the old one. Do it before the search.")
@click.option("--build", "build_command", metavar="COMMAND", help="A shell command to run first.")
@click.option("--project", type=FOLDER, help="With --pin: the folder that holds the cases, if it is not this one.")
@click.option("--baseline", "path", type=FILE, help="The pinned result's file. By default it is in the git folder.")
def probe_command(
    keyword: str | None,
    backends: list[str],
    archs: list[str],
    exhaustive: bool,
    model: bool,
    pin: bool,
    build_command: str | None,
    project: Path | None,
    path: Path | None,
) -> int:
    """For `git bisect run`: exit 0 on the pinned result, 1 on another, and 125 where it cannot be told."""

    path = path or prober.default_path()
    pinned = None if pin else prober.read(path)
    if pinned:
        project, exhaustive = Path(pinned.project), pinned.exhaustive
        backends, archs = backends or pinned.backends, archs or pinned.archs
        model = model or pinned.simulates
    if build_command and subprocess.run(build_command, shell=True, check=False).returncode:
        raise GoldenError("the build command failed")
    selection = Selection.parse(current_project(project), backends, archs)
    cells = [each for each in selection.cells(keyword, exhaustive=exhaustive) if not pinned or each.id in pinned.cells]
    seen = prober.observe_here(cells, session_for(selection, simulates=model))
    if pinned is None:
        for name, each in seen.items():
            click.echo(f"left out {name}: {each.note}" if each.status == "untestable" else f"{name}: {each.status}")
        seen = {name: each for name, each in seen.items() if each.status != "untestable"}
    if not seen:
        raise GoldenError("no selected cell can be tested")
    if pinned is None:
        root = str(selection.project.settings.root)
        baseline = prober.Baseline(root, list(backends), list(archs), exhaustive, seen, model)
        write_atomically(path, msgspec.json.encode(baseline))
        click.echo(f"pinned {amount(len(seen), 'cell')} in {path}")
        return OLD
    answers = {name: each.same_as(pinned.cells[name]) for name, each in seen.items()}
    for name, same in answers.items():
        why = seen[name].note or "its inputs or variants are not the pinned ones"
        words = {True: "the old result", False: f"different, and {seen[name].status}", None: f"cannot be told: {why}"}
        click.echo(f"{name}: {words[same]}{f' [{SIMULATED}]' * (seen[name].evidence == 'model')}")
    if False in answers.values():
        return DIFFERENT
    if None in answers.values() or (
        keyword is None and (backends, archs) == (pinned.backends, pinned.archs) and len(seen) < len(pinned.cells)
    ):
        raise GoldenError("not every pinned cell could be tested")
    return OLD
