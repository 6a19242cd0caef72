"""Calls programs that were compiled for the host."""

import ctypes
from functools import cache
from typing import Any

import numpy as np

from harness.core import Blobs, Program
from harness.core.errors import CrashedError
from harness.core.records import Argument, Pointer, Scalar
from harness.numerics import Array, from_codes
from harness.run import arena


@cache
def _library(name: str, blobs: Blobs) -> ctypes.CDLL:
    blobs.get(name)  # Checks the digest.
    return ctypes.CDLL(str(blobs.path(name).absolute()))


def launcher(program: Program, blobs: Blobs) -> arena.LaunchFunction:
    library = _library(program.code.binary, blobs)

    def run(memory: Array, offsets: list[int]) -> list[Array]:
        addresses = [memory.ctypes.data + offset for offset in offsets]
        for launch in program.plan.launches:
            function = library[program.code.entries[launch.entry]]
            if status := function(*(_value(argument, addresses) for argument in launch.arguments)):
                raise CrashedError(f"the kernel returned the status {status}")
        return []

    return run


def _value(argument: Argument, addresses: list[int]) -> Any:
    if isinstance(argument, Scalar):
        value = from_codes(argument.code, argument.dtype)
        return np.ctypeslib.as_ctypes_type(value.dtype)(value.item())
    assert isinstance(argument, Pointer)
    return ctypes.c_void_p(addresses[argument.buffer] + argument.offset)
