"""Runs a case's own code for cells that this machine cannot check, so that a mistake in it shows all the same.

A cell that has passed is not tried again until its files, its compiler or the environment change. What that misses
leaves a cell `unchecked`, as it would be with no trial.
"""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from harness import backends
from harness.backends.base import Toolchain, installed
from harness.core.cell import Address, Cell
from harness.core.errors import NoPlanError, explain, is_skip, own_frames
from harness.core.files import write_atomically
from harness.core.records import Outcome, digest
from harness.core.settings import cache_folder
from harness.pool.pool import attempt, started, time_limit
from harness.session import isolation
from harness.session.workspace import Workspace, request_for

_NAMES_A_GPU = re.compile(r"\b(CUDA\w*|NVIDIA|libcuda|accelerator|active drivers?)\b|torch\.cuda|\._cuda_")
_USES_A_GPU = re.compile(r"""\.cuda\b|["']cuda(:\d+)?["']|pin_memory""")
_VOLATILE = ("_", "OLDPWD", "SHLVL", "COLUMNS", "LINES", "PYTEST_")


class Trials:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._environment = {
            key: value for key, value in os.environb.items() if not os.fsdecode(key).startswith(_VOLATILE)
        }
        self._versions: dict[str, dict[str, str]] = {}
        self._paths: dict[tuple[Path, str], Path] = {}
        self._passed: dict[Path, set[str]] = {}

    def versions(self, cell: Cell) -> dict[str, str]:
        if (name := cell.target.backend) not in self._versions:
            self._versions[name] = installed(*backends.get(name).packages).versions
        return self._versions[name]

    def _memo(self, cell: Cell) -> Path:
        assert self._workspace.settings is not None
        if (key := (cell.origin.path, cell.target.backend)) not in self._paths:
            source = cell.origin.stamp
            name = digest(source, self.versions(cell), repr(sorted(self._environment.items())))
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

    def try_reference(self, cell: Cell) -> dict[str, Outcome]:
        """An error for each variant, or none."""
        try:
            values = [each[:1] for each in cell.inputs.values] if cell.exhaustive else cell.inputs.values
            if (expected := cell.expected(cell.policy(self.versions(cell)), values)) is not None:
                cell.tolerances(len(expected))
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            is_absent = isinstance(error, ModuleNotFoundError) and error.name in backends.DSL_MODULES
            if not (is_skip(error) or is_absent or _may_need_gpu(error)):
                return dict.fromkeys(cell.variants, Outcome("error", explain(error, cell.place)))
        return {}


def try_builder(workspace: Workspace, address: Address, variant: str) -> Outcome | None:
    """For workers."""
    backend = backends.get(address[1].backend)
    if backend.builds and not isinstance(toolchain := started(address[1]), Toolchain):
        return toolchain

    def run(cell: Cell) -> None:
        try:
            backend.try_builder(request_for(cell, variant))
        except Exception as error:
            if not (isinstance(error, NoPlanError) or _may_need_gpu(error)):
                raise

    with time_limit(workspace.compile_timeout):
        outcome: Outcome | None = isolation.run(workspace, address, lambda job: attempt(run, job.cell))
    return outcome


def _may_need_gpu(error: BaseException) -> bool:
    """By its words, or by the lines of the project's own code that it came through."""
    lines = [each.line or "" for each in own_frames(error)]
    return bool(_NAMES_A_GPU.search(str(error)) or any(map(_USES_A_GPU.search, lines)))
