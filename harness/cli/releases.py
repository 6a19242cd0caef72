"""`golden history`, `golden bisect` and `golden probe`: the same cells across releases or commits."""

import subprocess
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from harness.cli.common import FILE, FOLDER, current_project, selecting, selection_options, session_for, withdrawn
from harness.core.errors import GoldenError, amount, explain

if TYPE_CHECKING:
    from harness.core.cell import Cell
    from harness.session.selection import Selection

OLD, DIFFERENT, SKIP = 0, 1, 125


def _over_releases(command: Callable[..., Any]) -> Callable[..., Any]:
    options = [
        click.option(
            "--package",
            type=click.Choice(["tilelang", "nvidia-cutlass-dsl", "torch"]),
            default="tilelang",
            show_default=True,
        ),
        click.option(
            "--old", required=True, metavar="V", help="The first release: a version, or the path of a wheel or folder."
        ),
        click.option("--new", required=True, metavar="V", help="The last release, likewise."),
        click.option(
            "--releases",
            "folder",
            type=click.Path(exists=True, file_okay=False, path_type=Path),
            help="Wheels and folders to use in place of the index.",
        ),
        click.option(
            "--json", "json_path", type=FILE, callback=withdrawn(), help="Write the answer for each cell here."
        ),
        click.option(
            "--bundle",
            "bundle_path",
            type=FOLDER,
            callback=withdrawn("bundle.json"),
            help="Only build every release, into a bundle for `golden run`.",
        ),
        click.option("--results", type=FOLDER, help="Take the outcomes from a run of that bundle."),
    ]
    for option in reversed(options):
        command = option(command)
    return selecting(command)


@click.command()
@_over_releases
def history(**options: Any) -> None:
    """The selected cells under every release in a range."""
    _search("history", **options)


@click.command()
@_over_releases
def bisect(**options: Any) -> None:
    """The first release in which each selected cell's result differs from that under --old."""
    _search("bisect", **options)


def _search(
    kind: str,
    selection: "Selection",
    cells: "list[Cell]",
    package: str,
    old: str,
    new: str,
    folder: Path | None,
    json_path: Path | None,
    bundle_path: Path | None,
    results: Path | None,
) -> None:
    import msgspec

    from harness import backends
    from harness.core.files import write_atomically
    from harness.core.records import Task
    from harness.history import search
    from harness.history.releases import between
    from harness.history.results import ReleaseResults
    from harness.run import bundle

    cells = [cell for cell in cells if package in backends.get(cell.target.backend).packages]
    if not cells:
        raise GoldenError(f"no selected cell is compiled by {package}")
    tested = click.get_current_context().with_resource(ReleaseResults(session_for(selection), package, results))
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
    for (table, summary), group in sorted(
        groups.items(), key=lambda pair: (pair[1][0].first_changed is not None, -len(pair[1]))
    ):
        names = [each.id for each in group]
        shown = (
            names if group[0].first_changed or len(names) <= 5 else [*names[:4], f"and {len(names) - 4:,} more cells"]
        )
        click.echo("\n".join([*shown, *(f"  {stretch:24}{text}" for stretch, text in table), f"  {summary}"]))
        details = [f"in {names[0]}:"] * (len(names) > 1 and bool(group[0].details)) + group[0].details
        click.echo("".join(f"    {line}\n" for line in details))
    if json_path:
        write_atomically(
            json_path, msgspec.json.format(msgspec.json.encode({"package": package, "cells": findings}), indent=1)
        )
    if all(
        "untestable" in (each.releases[releases[0].name], each.releases[releases[-1].name]) for each in findings
    ) and (kind == "bisect" or all(set(each.releases.values()) == {"untestable"} for each in findings)):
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
@click.option("--pin", is_flag=True, help="Take this checkout's result as the old one. Do it before the search.")
@click.option("--build", "build_command", metavar="COMMAND", help="A shell command to run first.")
@click.option("--project", type=FOLDER, help="With --pin: the folder that holds the cases, if it is not this one.")
@click.option("--baseline", "path", type=FILE, help="The pinned result's file. By default it is in the git folder.")
def probe(
    keyword: str | None,
    backends: list[str],
    archs: list[str],
    exhaustive: bool,
    pin: bool,
    build_command: str | None,
    project: Path | None,
    path: Path | None,
) -> int:
    """For `git bisect run`: exit 0 on the pinned result, 1 on another, and 125 where it cannot be told."""
    import msgspec

    from harness.core.files import write_atomically
    from harness.history import probe as prober
    from harness.session.selection import Selection

    path = path or prober.default_path()
    pinned = None if pin else prober.read(path)
    if pinned:
        project, exhaustive = Path(pinned.project), pinned.exhaustive
        backends, archs = backends or pinned.backends, archs or pinned.archs
    if build_command and subprocess.run(build_command, shell=True, check=False).returncode:
        raise GoldenError("the build command failed")
    selection = Selection.parse(current_project(project), backends, archs)
    cells = [
        cell for cell in selection.cells(keyword, exhaustive=exhaustive) if pinned is None or cell.id in pinned.cells
    ]
    seen = prober.observe_here(cells, session_for(selection))
    if pinned is None:
        for name, each in seen.items():
            click.echo(f"left out {name}: {each.note}" if each.status == "untestable" else f"{name}: {each.status}")
        seen = {name: each for name, each in seen.items() if each.status != "untestable"}
    if not seen:
        raise GoldenError("no selected cell can be tested")
    if pinned is None:
        root = str(selection.project.settings.root)
        write_atomically(
            path, msgspec.json.encode(prober.Baseline(root, list(backends), list(archs), exhaustive, seen))
        )
        click.echo(f"pinned {amount(len(seen), 'cell')} in {path}")
        return OLD
    answers = {name: each.same_as(pinned.cells[name]) for name, each in seen.items()}
    for name, same in answers.items():
        reason = seen[name].note or "its inputs or variants are not the pinned ones"
        words = {
            True: "the old result",
            False: f"different, and {seen[name].status}",
            None: f"cannot be told: {reason}",
        }
        click.echo(f"{name}: {words[same]}{' [modelled on the CPU]' * (seen[name].evidence == 'model')}")
    if False in answers.values():
        return DIFFERENT
    if None in answers.values() or (
        keyword is None and (backends, archs) == (pinned.backends, pinned.archs) and len(seen) < len(pinned.cells)
    ):
        raise GoldenError("not every pinned cell could be tested")
    return OLD
