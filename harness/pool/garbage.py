"""Keeps Python's collector from walking, again and again, objects that last as long as their process."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def making_lasting_objects() -> Iterator[None]:
    """Such as modules and pytest's items. The collector rests meanwhile."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        keep_all()
        if was_enabled:
            gc.enable()


def keep_all() -> None:
    """All that exists now, and all that is left as Python ends."""
    gc.freeze()
    atexit.unregister(gc.freeze)
    atexit.register(gc.freeze)
