"""Finds the kernels that tests will compile.

A fork of the pytest process runs each test on tensors with no values, and stops it before it can touch anything
outside. It is only a guess: a kernel that it misses is compiled when its test asks for it.
"""

import ast
import contextlib
import functools
import inspect
import io
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NoReturn

import pytest
from _pytest.skipping import evaluate_skip_marks, evaluate_xfail_marks

from harness.backends.patches import watch
from harness.build import lowering
from harness.core import Target
from harness.core.cache import cache_folder
from harness.intercept import current, failures
from harness.pool import worker
from harness.pool.process import Job

_SECONDS = 30
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# Audit events, and the positions of the paths that they change.
_CHANGES_FILES: dict[str, tuple[int, ...]] = {
    "os.rename": (0, 1),
    "os.link": (1,),
    "os.symlink": (1,),
    "shutil.rmtree": (0,),
}
_CHANGES_FILES |= {f"os.{name}": (0,) for name in ("mkdir", "remove", "rmdir", "truncate", "chmod", "chown", "utime")}
_REACHES_OUT = ("socket.", "sqlite3.", "subprocess.", "os.exec", "os.fork", "os.kill", "os.posix_spawn", "os.system")
# Set before the fork.
items: Sequence[pytest.Item] = ()
_is_in_test = False


@dataclass(frozen=True)
class Found:
    """What one test would have compiled: device code, host code by key, and jobs for other backends."""

    sources: list[tuple[Target, lowering.Pending]] = field(default_factory=list)
    hosts: dict[str, Any] = field(default_factory=dict)
    lone_jobs: list[Job] = field(default_factory=list)


class _EndedError(BaseException):
    """The test would do what must be done only once."""


def enter() -> None:
    import torch
    from torch.fx.experimental import _config

    from harness.intercept import stand_in

    current().is_rehearsal = current().stands_in = True
    current().handle = _end
    torch.set_num_threads(1)
    engine: Any = sys.modules["tilelang.engine.lower"]
    with watch.trusting():
        stand_in.install()
        if hasattr(engine, "lower_with_context"):
            engine.lower_with_context = _only_for_a_compiler(engine.lower_with_context)
    torch.save = _end
    # So that a mask can select.
    _config.meta_nonzero_assume_all_nonzero = True
    torch.testing.assert_close = lambda *_, **__: None
    # Importing these is most of what the first such operation costs.
    torch.empty(1, device="meta").add(1)
    items[0].config._tmp_path_factory._given_basetemp = None  # type: ignore[attr-defined]
    sys.stdout, sys.stderr = (io.TextIOWrapper(io.FileIO(each, "w", closefd=False)) for each in (1, 2))
    sys.dont_write_bytecode = True
    sys.addaudithook(_guard)


def _only_for_a_compiler(lower: Callable[..., Any]) -> Callable[..., Any]:
    """A test that calls `tilelang.lower` itself mostly goes on to read the source, and its passes are never cached."""
    from harness.intercept.tilelang import is_compiling

    @functools.wraps(lower)
    def lowered(*args: Any, **kwargs: Any) -> Any:
        return lower(*args, **kwargs) if is_compiling() or kwargs.get("enable_device_compile", True) else _end()

    return lowered


def _end(*_: Any, **__: Any) -> NoReturn:
    raise _EndedError


@functools.cache
def _is_guarded(event: str) -> bool:
    return event == "open" or event in _CHANGES_FILES or event.startswith(_REACHES_OUT)


def _guard(event: str, arguments: tuple[Any, ...]) -> None:
    # Even id() is an event, so most must end here.
    if not (_is_in_test and _is_guarded(event)):
        return
    if getattr(sys.modules["harness.intercept.tilelang_build"].ours, "work", False):
        return
    if event.startswith(_REACHES_OUT):
        # TileLang asks its compilers for their versions.
        if not (event == "subprocess.Popen" and list(arguments[1])[1:] in (["--version"], ["-dumpmachine"])):
            _end()
        return
    positions = (0,) if event == "open" and arguments[2] & _WRITES else _CHANGES_FILES.get(event, ())
    if not positions:
        return
    own = tempfile.gettempdir(), str(cache_folder()), str(current().blobs.folder.parent), os.devnull
    for path in (arguments[each] for each in positions if not isinstance(arguments[each], int)):
        is_below = event in ("os.remove", "os.rmdir") and arguments[1] not in (None, -1)
        real = Path(f"/proc/self/fd/{arguments[1]}" if is_below else "", os.fsdecode(path)).resolve()
        if not any(real.is_relative_to(Path(each).resolve()) for each in own) and not (
            event == "os.mkdir" and real.is_dir()
        ):
            _end()


@functools.cache
def _soften_asserts(module: ModuleType) -> None:
    """One that reads a made-up value holds, or it would hide the kernels after it. The others may guard something."""
    from harness.intercept.stand_in import trail

    tree, found = ast.parse(inspect.getsource(module)), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert):
            before = ast.Call(ast.Name("_golden_assumed", ast.Load()), [], [])
            node.test = ast.Call(ast.Name("_golden_holds", ast.Load()), [before, node.test], [])
    vars(module)["_golden_assumed"] = lambda: trail.assumed
    vars(module)["_golden_holds"] = lambda before, value: bool(value) or trail.assumed != before
    waiting = [compile(ast.fix_missing_locations(tree), str(module.__file__), "exec", dont_inherit=True)]
    for code in waiting:
        found[code.co_filename, code.co_qualname, code.co_firstlineno, code.co_freevars] = code
        waiting += filter(inspect.iscode, code.co_consts)
    owners = [module, *(each for each in vars(module).values() if type(each) is type)]
    for each in (value for owner in owners for value in vars(owner).values() if type(value) is FunctionType):
        code = each.__code__
        each.__code__ = found.get((code.co_filename, code.co_qualname, code.co_firstlineno, code.co_freevars), code)


def rehearse(index: int) -> Found:
    global _is_in_test
    from harness.intercept import tilelang_build, tilelang_host

    item, state = items[index], items[index].session._setupstate
    if evaluate_skip_marks(item) or ((xfail := evaluate_xfail_marks(item)) and not xfail.run):
        return Found()
    found = Found()
    tilelang_build.pending, tilelang_host.pending = found.sources, found.hosts
    tilelang_build.lone_jobs = found.lone_jobs
    failures.forget()
    with worker.time_limit(_SECONDS):
        _is_in_test = True
        with contextlib.suppress(BaseException):
            item.config._tmp_path_factory._basetemp = Path(tempfile.mkdtemp())  # type: ignore[attr-defined]
            _soften_asserts(item.module)  # type: ignore[attr-defined]
            state.setup(item)
            item.runtest()
        with contextlib.suppress(BaseException):
            state.teardown_exact(None)
        _is_in_test = False
    return found
