"""Processes that are spawned before they are needed, so that they import what this process does while it does."""

import atexit
import os
import sys

from harness.pool.process import Process

# The name under which pytest can be told to start none with torch.
PLUGIN = "kernel-golden-follows-torch"
_JOBS = "harness.session.jobs"
_spares: list[tuple[object, Process]] = []
_with_torch: list[Process] = []


def _inherited() -> object:
    """What a server cannot be given later, since Python and native libraries read it as they start."""
    return dict(os.environ), os.getcwd(), sys.executable  # noqa: PTH109


def _spawned(*modules: str) -> Process:
    process = Process(imports=[*modules, _JOBS])
    # Python waits for its children as it ends, and only a run of pytest has a clean-up of its own.
    atexit.register(end)
    return process


def spawn() -> None:
    """For the toolchain's server and the plain one, or with few cores for whichever is needed first."""
    _spares.extend((_inherited(), _spawned()) for _ in range(2 if len(os.sched_getaffinity(0)) > 2 else 1))


def take() -> Process | None:
    """Unless one that is spawned now would differ."""
    if _spares and _spares[-1][0] == _inherited():
        return _spares.pop()[1]
    return None


def spawn_with_torch() -> None:
    """Call it as torch begins to load here, so that it gets the same path and environment there."""
    _with_torch.append(_spawned("torch"))


def take_with_torch() -> Process | None:
    return _with_torch.pop() if _with_torch else None


def end() -> None:
    while _spares:
        _spares.pop()[1].end()
    while _with_torch:
        _with_torch.pop().end()
