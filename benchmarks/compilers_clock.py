"""Runs pytest, and adds to the file `seconds` the CPU time that its workers spend inside the compilers.

Workers import this module too, since it is the main one.
"""

import functools
import os
import sys
import time

from harness.backends import cute, tilelang_cutedsl
from harness.backends.cubin import Module
from harness.backends.tilelang_shared import backend
from harness.build import lowering
from harness.core import Cell

is_main = __name__ == "__main__"
# Any other code that reads a clock would bar the shortcuts of the warm run.
__name__ = "harness.compilers_clock"


def count(owner, name, clock=time.process_time):
    function = getattr(owner, name)

    @functools.wraps(function)
    def counted(*arguments, **options):
        start = clock()
        try:
            return function(*arguments, **options)
        finally:
            with open("seconds", "a") as file:  # noqa: PTH123
                print(clock() - start, file=file)

    setattr(owner, name, counted)


def of_children():
    return sum(os.times()[2:4])


count(Cell, "kernel")
count(backend, "_artifact")
count(tilelang_cutedsl.TileLangCuteDsl, "_wrap")
count(cute, "compile_module")
count(tilelang_cutedsl, "compile_module")
# That reads the result too, which is the harness's own work.
count(Module, "__init__", lambda: -time.process_time())
count(lowering, "compile_batch", of_children)

if is_main:
    import pytest

    sys.exit(pytest.main())
