"""Runs pytest, and adds to the file `seconds` the CPU time of the work that any harness would have to do.

Workers import this module too, since it is the main one.
"""

import functools
import os
import runpy
import sys
import time
from dataclasses import replace

from harness.backends import cute, tilelang_cutedsl
from harness.backends.cubin import Module
from harness.backends.tilelang_shared import backend
from harness.backends.triton import Triton
from harness.build import lowering
from harness.core import Cell
from harness.run import arena

is_main = __name__ == "__main__"
# Any other code that reads a clock would bar the shortcuts of the warm run.
__name__ = "harness.work_clock"
# The part that is being timed. What it calls is not counted a second time.
_open_part = None


def of_children():
    return sum(os.times()[2:4])


def with_children():
    return time.process_time() + of_children()


def note(part, seconds):
    with open("seconds", "a") as file:  # noqa: PTH123
        print(part, seconds, file=file)


def timed(function, part, clock=with_children):
    @functools.wraps(function)
    def call(*arguments, **options):
        global _open_part
        if _open_part:
            return function(*arguments, **options)
        _open_part, start = part, clock()
        try:
            return function(*arguments, **options)
        finally:
            _open_part = None
            note(part, clock() - start)

    return call


def count(owner, name, *how):
    setattr(owner, name, timed(getattr(owner, name), *how))


def read_module(*arguments, read=Module.__init__):
    """The harness's own work, inside a part that is timed."""
    start = time.process_time()
    read(*arguments)
    if _open_part in ("CuTe", "Triton"):
        note(_open_part, start - time.process_time())


def trace_triton(*arguments, trace=Triton.trace):
    traced = trace(*arguments)
    return replace(traced, lower=timed(traced.lower, "Triton"))


def run_on_poison(buffers, inputs, launch, poison, run=arena._run):
    """The second launch is a check of the harness's own."""
    return run(buffers, inputs, timed(launch, "launches") if poison == arena.POISONS[0] else launch, poison)


count(Cell, "kernel", "builders")
count(backend.TileLangBackend, "_compile", "TileLang")
count(backend, "_artifact", "TileLang")
# TileLang writes a wrapper in CuTe DSL, and then imports it.
count(tilelang_cutedsl.TileLangCuteDsl, "_wrap", "TileLang")
count(runpy, "run_path", "TileLang")
count(cute, "compile_module", "CuTe")
count(tilelang_cutedsl, "compile_module", "CuTe")
count(lowering, "compile_batch", "C++", of_children)
count(Cell, "expected", "references")
Module.__init__, Triton.trace, arena._run = read_module, trace_triton, run_on_poison

if is_main:
    import pytest

    sys.exit(pytest.main())
