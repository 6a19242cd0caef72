"""A process that is spawned before it is needed, so that it loads the harness while this process does."""

import os
import sys

from harness.pool.process import Process

_spares: list[tuple[object, Process]] = []


def _inherited() -> object:
    """What a server cannot be given later, since Python and native libraries read it as they start."""
    return dict(os.environ), os.getcwd(), sys.executable  # noqa: PTH109


def spawn(module: str) -> None:
    _spares.append((_inherited(), Process(imports=module)))


def take() -> Process | None:
    """Unless one that is spawned now would differ."""
    if _spares and _spares[-1][0] == _inherited():
        return _spares.pop()[1]
    return None


def end() -> None:
    while _spares:
        _spares.pop()[1].end()
