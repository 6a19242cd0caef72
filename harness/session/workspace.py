"""What the stages of one run share."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from harness.backends.base import Request
from harness.core.blobs import Blobs
from harness.core.cell import Cell
from harness.core.settings import Settings, cores
from harness.numerics import Array
from harness.pool.pool import Pool

# Not a field, since a workspace is sent to its workers.
_early: dict[tuple[Path, str], Pool] = {}


@dataclass(frozen=True)
class Workspace:
    """`folder` is temporary. With `echo`, workers print to the terminal. With `block`, sweeps fetch that one.

    Workers import from `front` before anywhere else, and `label` names what it holds.
    """

    folder: Path
    timeout: float
    settings: Settings | None = None
    echo: bool = False
    block: int | None = None
    front: tuple[Path, ...] = ()
    label: str = ""
    cores: int = field(default_factory=cores)

    @property
    def blobs(self) -> Blobs:
        return Blobs(self.folder / "blobs")

    @property
    def compile_timeout(self) -> float:
        return max(600, 10 * self.timeout)

    def pool(self, title: str, wanted: float) -> AbstractContextManager[Pool]:
        pool = _early.pop((self.folder, title), None) or self._new_pool()
        return pool.working(min(self.cores, round(wanted)), f"{title} {self.label}".strip())

    def _new_pool(self) -> Pool:
        return Pool(self.folder, echo=self.echo, front=self.front)

    @contextmanager
    def head_start(self, title: str, function: Callable[..., Any], *arguments: Any) -> Iterator[None]:
        """Start a worker for the next pool of this title now, so that it warms up while this process is busy."""
        _early[self.folder, title] = pool = self._new_pool()
        pool.warm_up(function, *arguments)
        try:
            yield
        finally:
            if unused := _early.pop((self.folder, title), None):
                unused.close()

    @property
    def pytest_arguments(self) -> Path:
        """A file, which exists if workers must be set up as pytest is. Thousands of ids would slow down each job."""
        return self.folder / "pytest-arguments"

    def share_setup(self, arguments: Sequence[str]) -> None:
        self.pytest_arguments.write_bytes(os.fsencode("".join(f"{each}\0" for each in arguments)))


def request_for(cell: Cell, variant: str) -> Request:
    def reference() -> list[Array] | None:
        if not cell.exhaustive:
            return cell.expected({})
        values = cell.inputs.values
        return [
            np.broadcast_to(each, values[0].shape) for each in cell.expected({}, [each[:1] for each in values]) or ()
        ] or None

    return Request(lambda: cell.kernel(variant), cell.inputs, cell.target, dict(cell.pass_configs), reference)
