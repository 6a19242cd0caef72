"""Tells which dicts have been written to, through CPython's dict watchers, at no cost for those that have not."""

import atexit
import ctypes
import functools
from collections import defaultdict
from typing import Any

_api = ctypes.pythonapi
# The ids of those dicts, and the small numbers that stand for kinds of write.
written: dict[int, int] = defaultdict(int)
# It gets the kind of write and the dict's address. No Python code may run in the middle of a write, so `min` is here
# only to look both up, and to return a number that is not negative.
_note = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_size_t)(functools.partial(min, key=written.__getitem__))


@functools.cache
def _watcher() -> int:
    atexit.register(_api.PyDict_ClearWatcher, number := int(_api.PyDict_AddWatcher(_note)))
    return number


def note_writes(space: dict[Any, Any]) -> None:
    """From now on. The caller keeps it alive, so that its id stays its own."""
    _api.PyDict_Watch(_watcher(), ctypes.py_object(space))
