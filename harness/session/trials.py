"""Runs a case's own code for cells that this machine cannot check, so that a mistake in it shows all the same.

A cell that has passed is not tried again until its files, its compiler or the environment change. What that misses
leaves a cell `unchecked`, as it would be with no trial.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from harness import backends
from harness.backends.base import Request
from harness.build.fingerprint import steady_environment
from harness.core import Cell, Origin, Outcome, Target, digest
from harness.core.cache import cache_folder
from harness.core.errors import NoPlanError, own_frames
from harness.core.files import write_atomically
from harness.core.points import keywords
from harness.pool.worker import attempt, time_limit
from harness.session import isolation, jobs

_NAMES_A_GPU = re.compile(r"\b(CUDA\w*|NVIDIA|libcuda|accelerator|active drivers?)\b|torch\.cuda|\._cuda_")
_USES_A_GPU = re.compile(r"""\.cuda\b|["']cuda(:\d+)?["']|pin_memory""")


class Trials:
    """Which cells have passed."""

    def __init__(self) -> None:
        self._environment = ascii(steady_environment())
        self._paths: dict[tuple[Path, str], Path] = {}
        self._passed: dict[Path, set[str]] = {}

    def _memo(self, cell: Cell) -> Path:
        if (key := (cell.origin.path, cell.target.backend)) not in self._paths:
            name = digest(cell.origin.revision, backends.versions(cell.target.backend), self._environment)
            self._paths[key] = path = cache_folder() / "entries" / f"tried-{name}"
            with contextlib.suppress(FileNotFoundError):
                self._passed[path] = set(path.read_text(errors="replace").splitlines())
        return self._paths[key]

    def is_due(self, cell: Cell) -> bool:
        return cell.id not in self._passed.get(self._memo(cell), ())

    def remember(self, cells: Iterable[Cell]) -> None:
        groups = defaultdict(set)
        for cell in cells:
            groups[self._memo(cell)].add(cell.id)
        for path, ids in groups.items():
            write_atomically(path, "\n".join(ids | self._passed.get(path, set())).encode(errors="replace"))


def try_reference(cell: Cell) -> None:
    with _unless_it_lacks_something():
        values = [each[:1] for each in cell.inputs.values] if cell.exhaustive else cell.inputs.values
        if (expected := cell.expected(cell.policy(backends.versions(cell.target.backend)), values)) is not None:
            cell.tolerances(len(expected))


def try_builder(origin: Origin, target: Target, variant: str) -> Outcome | None:
    backend = backends.get(target.backend)

    def run(cell: Cell) -> None:
        with _unless_it_lacks_something():
            backend.try_builder(Request.of(cell, variant))

    if backend.builds and isinstance(failure := jobs.started(target), Outcome):
        return failure
    with time_limit(jobs.context.compile_timeout):
        outcome: Outcome | None = isolation.run(jobs.context, origin, target, lambda each: attempt(run, each.cell))
    return outcome


def builder_call(cell: Cell, variant: str) -> object:
    """Equal for cells that would call a builder with the same arguments."""
    named = keywords(cell.builder)[0]
    return cell.point, cell.builder, variant, *(value for name, value in cell.target.keywords.items() if name in named)


@contextlib.contextmanager
def _unless_it_lacks_something() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name in backends.DSL_MODULES
        if not (isinstance(error, NoPlanError) or is_absent or _may_need_gpu(error)):
            raise


def _may_need_gpu(error: BaseException) -> bool:
    """By its words, or by the lines of the project's own code that it came through."""
    lines = [each.line or "" for each in own_frames(error)]
    return bool(_NAMES_A_GPU.search(str(error)) or any(map(_USES_A_GPU.search, lines)))
