"""The ways in which work on a cell stops early, apart from bugs."""

import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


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


class NoPlanError(Exception):
    """A launch plan cannot describe the kernel."""


def is_skip(error: BaseException) -> bool:
    """pytest.skip and importorskip raise outside the Exception hierarchy, a class that workers need not import."""
    return isinstance(error, UncheckedError) or type(error).__name__ == "Skipped"


_NOT_THE_USERS = (str(Path(__file__).parents[1]), sysconfig.get_path("stdlib"), "<")


def amount(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def own_frames(error: BaseException) -> list[traceback.FrameSummary]:
    frames = [each for each in traceback.extract_tb(error.__traceback__) if "site-packages" not in each.filename]
    return [each for each in frames if not each.filename.startswith(_NOT_THE_USERS)]


def explain(error: BaseException, place: str | None = None) -> str:
    """An exception in a line or so, with the last place in the user's own code that it passed, or else `place`."""
    text = str(error) if isinstance(error, GoldenError) else f"{type(error).__name__}: {error}"
    frames = own_frames(error)
    if frames:
        return f"{frames[-1].filename}:{frames[-1].lineno}: {text}"
    return f"{place}: {text}" if place and not isinstance(error, GoldenError) else text


@contextmanager
def blamed_on(place: str) -> Iterator[None]:
    try:
        yield
    except GoldenError as error:
        raise type(error)(f"{place}: {error}") from None
    except TypeError as error:
        raise GoldenError(explain(error, place)) from None
