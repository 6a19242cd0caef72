"""What all the jobs of a session share. A server gets it once, for all of its workers."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from harness.core import Blobs, Settings
from harness.declare.project import project_of
from harness.store.folder import Store, store_at

if TYPE_CHECKING:
    from harness.session.pytest_setup import Setup


@dataclass(frozen=True)
class Context:
    """`folder` is temporary. With `echo`, workers print to the terminal. `simulates` is --golden-model.

    `settings` are None only for a bundle. With `pytest_arguments`, judges are set up as pytest would be by them,
    and so are other workers if that set-up `reaches_kernels`.
    """

    folder: Path
    timeout: float
    settings: Settings | None = None
    pytest_arguments: list[str] | None = None
    reaches_kernels: bool = True
    warning_filters: tuple[list[str], list[str]] = ([], [])
    echo: bool = False
    simulates: bool = False
    # For tracing and lowering one kernel, where that must end sooner than a compile.
    lowering_timeout: float | None = None
    # False for cells that no later run will ask for.
    takes_shortcuts: bool = True
    # False where the cells are known to have none.
    has_fixtures: bool = True

    @cached_property
    def blobs(self) -> Blobs:
        return Blobs(self.folder / "blobs")

    @property
    def store(self) -> Store:
        assert self.settings is not None
        return store_at(self.settings.snapshots)

    @property
    def sets_builders_up(self) -> bool:
        return self.pytest_arguments is not None and self.reaches_kernels

    @property
    def overlaps(self) -> bool:
        """Stages run side by side, unless one's fixtures could hold a lock or a port that the next one's need."""
        return not (self.has_fixtures and self.sets_builders_up)

    @property
    def compile_timeout(self) -> float:
        return max(600, 10 * self.timeout)

    @cached_property
    def pytest_setup(self) -> "Setup | None":
        """For workers. It also lets the project's modules be imported."""
        if self.settings:
            project_of(self.settings)
        if self.pytest_arguments is None:
            return None
        from harness.session.pytest_setup import Setup  # pytest is slow to import.

        return Setup(self.pytest_arguments, run_id=self.folder.name)
