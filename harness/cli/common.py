"""Options and set-up that several commands share."""

import contextlib
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import pytest

from harness.core import Cell, Settings
from harness.core.errors import GoldenError
from harness.declare.project import Project, project_of
from harness.pool import spare
from harness.run import bundle
from harness.session import pytest_setup
from harness.session.context import Context
from harness.session.selection import Selection
from harness.session.session import Session

keyword_option = click.option("-k", "keyword", metavar="EXPR", help="Select cells as pytest -k does.")
model_option = click.option("--model", "--golden-model", "model", is_flag=True, help="Simulate even with a GPU.")
FILE, FOLDER = click.Path(dir_okay=False, path_type=Path), click.Path(file_okay=False, path_type=Path)
NONE_SELECTED = "no cell is selected; `golden list` shows them all"
_SETUP = "golden.pytest_arguments"
_BARE = "--disable-plugin-autoload --noconftest --assert=plain -s -p pytest_kernel_golden --no-golden-capture"
# A project's addopts may belong to plugins that are not loaded here.
_NO_ADDOPTS = "-o addopts= -o required_plugins= -o strict=false -o strict_config=false"


def configuration(*places: object) -> pytest.Config:
    """The one that `pytest` would find if it were given these paths."""
    try:
        return pytest.Config.fromdictargs(
            {}, [*_BARE.split(), f"-pno:{spare.PLUGIN}", *_NO_ADDOPTS.split(), *map(str, places)]
        )
    except pytest.UsageError as error:
        raise GoldenError(str(error)) from None


def current_project(folder: Path | None = None, *, with_setup: bool = True) -> Project:
    """The project that `pytest` would see from here, or from that folder, and with the same set-up."""
    settings = Settings.of(configuration(folder or "."))
    if not settings.case_folders:
        raise GoldenError(
            f"no pytest configuration at or above {folder or Path.cwd()} sets golden_cases; `golden init` starts one"
        )
    if with_setup and (context := click.get_current_context(silent=True)):
        # pytest takes `testpaths` only in its root, and the first conftest.py files from those.
        here = (folder or Path.cwd()).absolute()
        paths = [] if Path.cwd() == settings.root == here else [str(here)]
        with contextlib.redirect_stdout(sys.stderr):
            setup = pytest_setup.Setup(paths)
        context.call_on_close(setup.close)
        project_of(settings).before_import = lambda path: pytest_setup.load_conftests(setup.config, path.parent)
        context.meta[_SETUP] = pytest_setup.to_share(setup.config, settings, paths)
    return project_of(settings)


def selection_options(command: Callable[..., Any]) -> Callable[..., Any]:
    backends = click.option("--backend", "backends", multiple=True, metavar="NAMES", help="Comma-separated, or all.")
    archs = click.option("--arch", "archs", multiple=True, metavar="ARCHS", help="Comma-separated, or all.")
    exhaustive = click.option("--exhaustive", is_flag=True, help="The exhaustive cases, and not the ordinary ones.")
    return keyword_option(backends(archs(exhaustive(command))))


def cells_of(selection: Selection, keyword: str | None, *, exhaustive: bool) -> list[Cell]:
    cells = selection.cells(keyword, exhaustive=exhaustive)
    for path, reason in selection.project.failures.items():
        click.echo(f"left out {path}: {reason}", err=True)
    return cells


def scratch_folder() -> Path:
    """It lasts as long as the command."""
    scratch = tempfile.TemporaryDirectory(prefix="golden-", ignore_cleanup_errors=True)
    return Path(click.get_current_context().with_resource(scratch))


def session_for(selection: Selection | None, timeout: float = 60, *, simulates: bool = False) -> Session:
    """It lasts as long as the command."""
    command, settings = click.get_current_context(), selection.project.settings if selection else None
    seconds, setup = settings.timeout if settings else timeout, command.meta.get(_SETUP, {})
    return command.with_resource(Session(Context(scratch_folder(), seconds, settings, simulates=simulates, **setup)))


def withdrawn(manifest: str | None = None) -> Callable[[click.Context, click.Parameter, Path | None], Path | None]:
    """The callback of an output's option. What an earlier run wrote must not pass for that of one which fails."""

    def withdraw(_context: click.Context, _parameter: click.Parameter, path: Path | None) -> Path | None:
        if path and manifest:
            bundle.withdraw(path, manifest)
        elif path and path.is_file():
            path.unlink()
        return path

    return withdraw


def only_cell(cells: list[Cell], variant: str | None) -> Cell:
    if not cells:
        raise GoldenError(NONE_SELECTED)
    if len(cells) > 1:
        listed = "".join(f"\n  {cell.id}" for cell in cells[:10])
        raise GoldenError(
            f"{len(cells):,} cells are selected; name one by its id, or narrow -k, --backend or --arch:{listed}"
        )
    if variant is not None and variant not in cells[0].variants:
        raise GoldenError(f"{cells[0].id} has the variants {' '.join(cells[0].variants)}")
    return cells[0]
