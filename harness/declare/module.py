"""Ties each declaration to the case file and line that made it."""

import sys
from collections.abc import Container
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

_DECLARED = "__golden_declarations__"
LOST = (
    "this declaration would be lost, since it is not made as a case file loads. Those are the files in the folders of "
    "the ini option golden_cases, other than helpers (_*), conftest.py and test modules (test_*, *_test)"
)
_places: list[str] = []


def importing_frame() -> FrameType:
    """The top level of the module that is being imported, also from within a helper function."""
    frame = sys._getframe(1)
    while frame.f_code.co_name != "<module>" and frame.f_back:
        frame = frame.f_back
    return frame


def _declaring_frame() -> FrameType:
    frame = importing_frame()
    if frame.f_globals.get("__name__") == "__main__":
        # No import is under way, so it is a test or a script that declares.
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__", "").startswith("harness."):
            frame = frame.f_back
    return frame


def place() -> str:
    """The file and line of the declaration that is being made."""
    frame = _declaring_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def register[T](declaration: T) -> T:
    """Add it to the module that is being imported."""
    _declaring_frame().f_globals.setdefault(_DECLARED, []).append(declaration)
    _places.append(place())
    return declaration


def strays(case_files: Container[Path], since: int = 0) -> list[str]:
    """Errors for the declarations that no case file made. Each is given once."""
    lost = [each for each in _places[since:] if Path(each.rpartition(":")[0]).resolve() not in case_files]
    del _places[since:]
    return [f"{each}: {LOST}" for each in dict.fromkeys(lost)]


def count() -> int:
    return len(_places)


def declared_in(module: ModuleType) -> list[Any]:
    return list(getattr(module, _DECLARED, ()))
