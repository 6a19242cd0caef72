"""Ties each declaration to the case file and line that made it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, ModuleType
from typing import Any

from harness.errors import GoldenError, explain

_DECLARED = "__golden_declarations__"
_places: list[str] = []


def importing_frame() -> FrameType:
    """The top level of the module that is being imported, also from within a helper function."""
    frame = sys._getframe(1)
    while frame.f_code.co_name != "<module>" and frame.f_back:
        frame = frame.f_back
    return frame


def register(declaration: Any) -> str:
    """Add it to the module that is being imported, and return its place."""
    frame = importing_frame()
    frame.f_globals.setdefault(_DECLARED, []).append(declaration)
    _places.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
    return _places[-1]


def new_places() -> list[str]:
    """Where declarations were made since the last call."""
    places, _places[:] = _places[:], []
    return places


def declared_in(module: ModuleType) -> list[Any]:
    return list(getattr(module, _DECLARED, ()))


@contextmanager
def blamed_on(place: str) -> Iterator[None]:
    try:
        yield
    except GoldenError as error:
        raise type(error)(f"{place}: {error}") from None
    except TypeError as error:
        raise GoldenError(explain(error, place)) from None
