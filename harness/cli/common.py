"""Options and set-up that several commands share."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from harness.errors import GoldenError

if TYPE_CHECKING:
    from harness.declare.cell import Cell
    from harness.declare.project import Project
    from harness.selection import Selection
    from harness.workspace import Workspace

keyword_option = click.option("-k", "keyword", metavar="EXPR", help="Select cells as pytest -k does.")
FILE, FOLDER = click.Path(dir_okay=False, path_type=Path), click.Path(file_okay=False, path_type=Path)


def current_project(folder: Path | None = None) -> "Project":
    """The project that `pytest` would see from here, or from that folder."""
    import pytest

    from harness.declare.project import project_of
    from harness.settings import Settings

    try:
        config = pytest.Config.fromdictargs(
            {}, ["--disable-plugin-autoload", "--noconftest", "--assert=plain", "-s", *_NO_ADDOPTS, str(folder or ".")]
        )
    except pytest.UsageError as error:
        raise GoldenError(str(error)) from None
    settings = Settings.of(config)
    if not settings.case_folders:
        raise GoldenError(
            f"no pytest configuration at or above {folder or Path.cwd()} sets golden_cases; `golden init` starts one"
        )
    return project_of(settings)


# A project's addopts may belong to plugins that are not loaded here.
_NO_ADDOPTS = [
    "-p",
    "pytest_kernel_golden",
    "-o",
    "addopts=",
    "-o",
    "required_plugins=",
    "-o",
    "strict=false",
    "-o",
    "strict_config=false",
]


def selection_options(command: Callable[..., Any]) -> Callable[..., Any]:
    command = click.option("--exhaustive", is_flag=True, help="The exhaustive cases, and not the ordinary ones.")(
        command
    )
    command = click.option("--arch", "archs", multiple=True, metavar="ARCHS", help="Archs, comma-separated, or all.")(
        command
    )
    command = click.option(
        "--backend", "backends", multiple=True, metavar="NAMES", help="Backends, comma-separated, or all."
    )(command)
    return keyword_option(command)


def selecting(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add -k, --backend and --arch, and pass `selection` and `cells` in their place."""

    @selection_options
    @functools.wraps(command)
    def with_cells(keyword: str | None, backends: list[str], archs: list[str], exhaustive: bool, **rest: Any) -> Any:
        from harness.selection import Selection

        selection = Selection.parse(current_project(), backends, archs)
        cells = selection.cells(keyword, exhaustive=exhaustive)
        for path, reason in selection.project.failures.items():
            click.echo(f"left out {path}: {reason}", err=True)
        if not cells:
            raise GoldenError("no cell is selected; `golden list` shows them all")
        return command(selection=selection, cells=cells, **rest)

    return with_cells


def workspace_for(selection: "Selection | None", timeout: float = 60) -> "Workspace":
    """Its folder lasts as long as the command."""
    from harness.workspace import Workspace

    scratch = tempfile.TemporaryDirectory(prefix="golden-", ignore_cleanup_errors=True)
    folder = Path(click.get_current_context().with_resource(scratch))
    settings = selection.project.settings if selection else None
    return Workspace(folder, settings.timeout if settings else timeout, settings)


def only_cell(cells: "list[Cell]") -> "Cell":
    if len(cells) > 1:
        listed = "".join(f"\n  {cell.id}" for cell in cells[:10])
        raise GoldenError(f"{len(cells):,} cells are selected; narrow -k, --backend or --arch to one:{listed}")
    return cells[0]
