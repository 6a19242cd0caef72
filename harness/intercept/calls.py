"""A launch as an adapter hands it over, and the settings that all adapters share."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from _pytest.outcomes import Skipped

from harness.core import Blobs, Plan, Program, Target
from harness.core.files import locked
from harness.core.targets import HOST


@dataclass(frozen=True)
class Call:
    """One call of a compiled kernel. `arguments` are torch tensors, numbers and None, with nothing nested.

    `run` goes through the toolchain's own launcher. `program` gives the same as a plan, or raises NoPlanError. There,
    a buffer's `source` is a position in `arguments`, and the launcher allocates each buffer with the role `out`.
    `allocate` does that for a plan, and gives what the launcher would return and the tensors of those buffers.
    """

    backend: str
    name: str
    # Equal for the calls of one compiled kernel.
    kernel: Hashable
    arguments: Sequence[Any]
    run: Callable[[], Any]
    program: Callable[[], Program]
    allocate: Callable[[Plan], tuple[Any, list[Any]]] = lambda _: (None, [])
    on_gpu: bool = True
    # Why its arguments are not known, so that it can only be counted.
    obstacle: str | None = None

    @property
    def target(self) -> Target:
        return Target(self.backend, current().arch if self.on_gpu else HOST)


@dataclass
class Interception:
    """`handle` carries a call out, and returns what the launcher would. With `stands_in` there is no GPU to do it.

    `blobs` holds the code of the programs. With `builds` off, every compiler does its own work.
    """

    active: ClassVar["Interception"]

    arch: str
    stands_in: bool
    blobs: Blobs
    handle: Callable[[Call], Any]
    timeout: float
    builds: bool = True
    # Off where the runs on a GPU are not intercepted, and so have torch's own random numbers and real autotuning.
    is_repeatable: bool = True
    # TileLang's own cache is then off by our choice, and not by that of a test.
    runs_cases: bool = False
    # Tensors hold no values, and kernels are only noted for a batch.
    is_rehearsal: bool = False
    # The first thing that the stand-in could not do, kept because host code may catch the exception.
    lack: str | None = None
    # Why a value that the stand-in has computed need not be a GPU's.
    doubt: str | None = None
    # Whether a Python has been started, which knows nothing of all this.
    has_child: bool = False
    _inside: threading.local = field(default_factory=threading.local)

    @property
    def tilelang_cache(self) -> str:
        """TileLang's own cache misses edits to headers, so it gets a folder that starts empty."""
        return str(self.blobs.folder.parent / "tilelang")


def current() -> Interception:
    return Interception.active


def launch(call: Call) -> Any:
    """A launcher that is built on another makes one call, not two."""
    if getattr(current()._inside, "launch", False):
        return call.run()
    with flagged(current()._inside, "launch"):
        return (getattr(current()._inside, "handle", None) or current().handle)(call)


def diverted(handle: Callable[[Call], Any]) -> AbstractContextManager[None]:
    """This thread's launches go to `handle`, and make no cells."""
    return flagged(current()._inside, "handle", handle)


def needs_gpu(reason: str) -> NoReturn:
    """pytest's skip, which `except Exception` lets through, and which also serves a module's import."""
    current().lack = current().lack or reason
    raise Skipped(f"unchecked: {reason}", allow_module_level=True)


@contextmanager
def claimed(key: str) -> Iterator[Path]:
    """Waits while another process of this run builds the same thing. It gives a folder that lasts for the run."""
    with locked(folder := current().blobs.folder.parent / "claims" / key):
        yield folder


@contextmanager
def flagged(flags: threading.local, name: str, value: Any = True) -> Iterator[None]:
    before = getattr(flags, name, None)
    setattr(flags, name, value)
    try:
        yield
    finally:
        setattr(flags, name, before)
