"""The ways in which work on a cell stops early, apart from bugs."""

import re
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class GoldenError(Exception):
    """A mistake that the user can mend. The message says where and how, and needs no traceback."""


class DamagedError(GoldenError):
    """A stored file does not hold what its name promises."""


class RefusedError(Exception):
    """The compiler said no."""


class CrashedError(Exception):
    """The compiler or the kernel died of its own fault."""


class UncheckedError(Exception):
    """This machine cannot do it, through no fault of the case or the compiler."""


class AbridgedError(UncheckedError):
    """Only digests and a sample of these tensors are at hand, as the `core.abridged.Abridged` that it holds."""

    def __init__(self, abridged: Any) -> None:
        super().__init__("its golden is kept as digests, and the bits themselves are not in this machine's cache")
        self.abridged = abridged


class NoPlanError(Exception):
    """A launch plan cannot describe the kernel."""


def is_skip(error: BaseException) -> bool:
    """pytest.skip and importorskip raise outside the Exception hierarchy, a class that workers need not import."""
    return isinstance(error, UncheckedError) or type(error).__name__ == "Skipped"


_NOT_THE_USERS = (str(Path(__file__).parents[1]), sysconfig.get_path("stdlib"), "<")
# Installed, or a release that a bisection has put in front.
_TOOLCHAIN = re.compile(
    r"(-packages|/overlays/[^/]+/site)/(tilelang|tvm_ffi|nvidia_cutlass_dsl|triton|torch|numpy|_?pytest|pluggy|click)/"
    r"|/pytest_kernel_golden\.py$"
)


def amount(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def own_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """Those of the project and of its libraries, installed or not."""
    frames = [each for each in traceback.extract_tb(error.__traceback__) if not _TOOLCHAIN.search(each.filename)]
    return [each for each in frames if _is_installed(each) or not each.filename.startswith(_NOT_THE_USERS)]


def _is_installed(frame: traceback.FrameSummary) -> bool:
    return bool(re.search("(site|dist)-packages", frame.filename)) and not frame.filename.startswith(_NOT_THE_USERS[0])


def explain(error: BaseException, place: str | None = None) -> str:
    """An exception in a line or so, with the last place in the project that it passed, or else `place`.

    If it came from an installed library, that one's place follows.
    """
    text = str(error) if isinstance(error, GoldenError) else f"{type(error).__name__}: {error}"
    frames = own_frames(error)
    project = [each for each in frames if not _is_installed(each)]
    if frames and _is_installed(frames[-1]):
        first, newline, rest = text.partition("\n")
        text = f"{first} (raised at {frames[-1].filename}:{frames[-1].lineno}){newline}{rest}"
    if project:
        return f"{project[-1].filename}:{project[-1].lineno}: {text}"
    return f"{place}: {text}" if place and not isinstance(error, GoldenError) else text


@contextmanager
def blamed_on(place: str) -> Iterator[None]:
    try:
        yield
    except GoldenError as error:
        raise type(error)(f"{place}: {error}") from None
    except TypeError as error:
        raise GoldenError(explain(error, place)) from None
