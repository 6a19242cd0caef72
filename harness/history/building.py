"""Builds cells under releases, each in workers that have it in front of their path."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from pathlib import Path

from tqdm import tqdm

from harness import backends
from harness.backends.base import is_within
from harness.build.builder import unbuilt
from harness.core.cell import Cell
from harness.core.errors import GoldenError
from harness.core.records import Native, Outcome, Result, Task
from harness.history.overlays import search_path
from harness.history.releases import Release
from harness.run import runner
from harness.session import engine
from harness.session.workspace import Workspace

# Programs are left for the caller to run, once for all the releases that share them. Native kernels cannot be.
Built = Task | Result
Wanted = Mapping[Release, Sequence[Cell]]


def build_under(wanted: Wanted, workspace: Workspace) -> dict[Release, list[Built]]:
    """Releases side by side, since each spends seconds on one core importing its compiler.

    More than there are cores, or the last of an odd number would leave a core idle.
    """
    at_once = min(len(wanted), 3 * workspace.cores)
    share = replace(workspace, cores=-(-workspace.cores // at_once))

    def install(release: Release) -> Workspace | GoldenError:
        try:
            return replace(share, front=_installed(release, wanted[release]), label=release.name)
        except GoldenError as error:
            return error

    def build(cells: Sequence[Cell], under: Workspace | GoldenError) -> list[Built]:
        if isinstance(under, GoldenError):
            return [unbuilt(cell, Outcome("error", str(under)), workspace) for cell in cells]
        return _build(cells, under)

    # Its threads are daemons, so Ctrl-C does not wait for them.
    with ThreadPool(at_once) as threads:
        # All installs first: uv links the files that releases share, which a worker would take for an edit.
        installs = threads.imap(install, wanted)
        workspaces = list(tqdm(installs, total=len(wanted), desc="installing", leave=False, disable=None))
        built = threads.starmap(build, zip(wanted.values(), workspaces, strict=True), chunksize=1)
    return dict(zip(wanted, built, strict=True))


def _installed(release: Release, cells: Sequence[Cell]) -> tuple[Path, ...]:
    front = search_path(release, with_cute=any(len(backends.get(cell.target.backend).packages) > 1 for cell in cells))
    if not is_within(release.package, front):
        raise GoldenError(f"there is no {release.package} in {front[0]}")
    return tuple(front)


def _build(cells: Sequence[Cell], workspace: Workspace) -> list[Built]:
    tasks = engine.tasks_for(cells, workspace)
    native = [
        (task, runner.way_to_run(cell.target))
        for cell, task in zip(cells, tasks, strict=True)
        if any(isinstance(value, Native) for value in task.variants.values())
    ]
    results = runner.run(native, workspace.blobs, workspace, {cell.id: (cell.origin, cell.target) for cell in cells})
    ran = {each.id: each for each in results}
    return [ran.get(task.id, task) for task in tasks]
