"""Gives a worker's job the project's set-up and its own file's patches, and those of no other file or job."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from harness import backends, workers
from harness.declare.cell import Cell
from harness.declare.project import Address, project_of
from harness.patches import Patches, watch
from harness.workspace import Workspace

if TYPE_CHECKING:
    from harness.pytest_setup import Setup

# The files that this worker has loaded, and the files and folders whose patches it carries.
_served: set[Path] = set()
_scopes: set[Path] = set()


@dataclass
class Job:
    cell: Cell
    # Those that were there before the builder ran, and those that were there at the last look.
    granted: Patches
    seen: Patches | None = None

    def look(self) -> Patches:
        self.seen = watch.look(self.packages, while_running=True)
        return self.seen

    @property
    def packages(self) -> list[str]:
        return [*backends.get(self.cell.target.backend).modules, *watch.projects]


@contextmanager
def job_at(workspace: Workspace, address: Address) -> Iterator[Job]:
    """A builder's changes to the environment are undone afterwards, and any other patch retires the worker."""
    path = address[0]
    need_scope(path)
    if path not in _served:
        _load(workspace, path)
    assert workspace.settings is not None
    job = Job(project_of(workspace.settings).cell_at(address), watch.known)
    with ExitStack() as stack:
        if setup := _setup(workspace.pytest_arguments):
            if stack.enter_context(setup.fixtures(path, job.cell.name)):
                job.granted = watch.known | watch.look(job.packages, while_running=True)
            if job.granted != watch.known:
                _scopes.add(path)
        environment = dict(os.environ)
        try:
            yield job
        finally:
            for key in {key for key, _ in os.environ.items() ^ environment.items()} - watch.exported:
                os.environ.pop(key, None)
                os.environ.update({key: environment[key]} if key in environment else {})
            if not (job.look() if job.seen is None else job.seen).items() <= job.granted.items():
                workers.retire()


def need_scope(path: Path | None) -> None:
    """Hands the job to a fresh worker if this one has patches that are not meant for the file, or with None any."""
    if any(path is None or not path.is_relative_to(scope) for scope in _scopes):
        raise workers.UnfitError


def _load(workspace: Workspace, path: Path) -> None:
    assert workspace.settings is not None
    project = project_of(workspace.settings)
    with workers.importing(f"{path} dies as it is imported"):
        if workspace.pytest_arguments.exists() and not _served:
            with _patching(None):
                _setup(workspace.pytest_arguments)
        if setup := _setup(workspace.pytest_arguments):
            for folder in (each for each in reversed(path.parents) if (each / "conftest.py").exists()):
                with _patching(folder):
                    setup.node(folder)
        with _patching(path):
            project.load(path)
    _served.add(path)


@cache
def _setup(arguments: Path) -> "Setup | None":
    if not arguments.exists():
        return None
    from harness.pytest_setup import Setup

    setup = Setup(os.fsdecode(arguments.read_bytes()).split("\0")[:-1])
    workers.at_close(setup.close)
    return setup


@contextmanager
def _patching(scope: Path | None) -> Iterator[None]:
    """Patches made inside are for the files within `scope`, or with None for all."""
    before, environment = watch.look(), dict(os.environ)
    try:
        yield
    finally:
        # pytest's process has run this code too, and a worker starts with the environment that came of it.
        os.environ.update({key: value for key, value in environment.items() if key not in watch.exported})
        watch.known = watch.look()
        if scope and watch.known != before:
            _scopes.add(scope)
    # A kernel that another file has compiled may be remembered from before the patch.
    if scope in _scopes and not all(each.is_relative_to(scope) for each in _served):
        raise workers.UnfitError
