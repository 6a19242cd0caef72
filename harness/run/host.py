"""Calls programs that were compiled for the host."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from harness.core import Blobs, Program
from harness.core.errors import CrashedError
from harness.core.records import Argument, Pointer, Scalar
from harness.numerics import Array, from_codes
from harness.run import arena

_POISONED_STACK, _PYTHONS_STACK = 2**18, 2**14
_IGNORES_ARGUMENTS = ctypes.CDLL(None).getpid
_LIBM, _MOST_FENV_BYTES = ctypes.CDLL("libm.so.6"), 256


@cache
def _library(name: str, blobs: Blobs) -> tuple[ctypes.CDLL, bytes]:
    """And the modes that it sets as it loads: with -ffast-math, flush to zero. They are for its own kernels alone."""
    blobs.get(name)  # Checks the digest.
    with _in_float_modes(_float_modes()):
        return ctypes.CDLL(str(blobs.path(name).absolute())), _float_modes()


def _float_modes() -> bytes:
    _LIBM.fegetenv(modes := ctypes.create_string_buffer(_MOST_FENV_BYTES))
    return modes.raw


@contextmanager
def _in_float_modes(modes: bytes) -> Iterator[None]:
    before = _float_modes()
    _LIBM.fesetenv(modes)
    try:
        yield
    finally:
        _LIBM.fesetenv(before)


def launcher(program: Program, blobs: Blobs) -> arena.LaunchFunction:
    library, modes = _library(program.code.binary, blobs)

    def run(memory: Array, offsets: list[int]) -> list[Array]:
        addresses = [memory.ctypes.data + offset for offset in offsets]
        for launch in program.plan.launches:
            function = library[program.code.entries[launch.entry]]
            arguments = [_value(argument, addresses) for argument in launch.arguments]
            with _in_float_modes(modes):
                status = _on_poisoned_stack(function, arguments, int(memory[0]))
            if status:
                raise CrashedError(f"the kernel returned the status {status}")
        return []

    return run


def _on_poisoned_stack(function: Callable[..., int], arguments: list[Any], poison: int) -> int:
    """So that a local which nothing wrote differs between the two runs, and not only by luck.

    A struct that is passed by value is copied to the stack. The second puts the kernel below what Python uses between
    the calls. The byte is not that of the outputs, which would look unwritten.
    """
    _IGNORES_ARGUMENTS(_struct(_POISONED_STACK, poison ^ 0x33))
    return function(*arguments, _struct(_PYTHONS_STACK, 0))


@cache
def _struct(size: int, byte: int) -> ctypes.Structure:
    class Block(ctypes.Structure):
        _fields_ = (("data", ctypes.c_ubyte * size),)

    return Block.from_buffer_copy(bytes([byte]) * size)


def _value(argument: Argument, addresses: list[int]) -> Any:
    if isinstance(argument, Scalar):
        value = from_codes(argument.code, argument.dtype)
        return np.ctypeslib.as_ctypes_type(value.dtype)(value.item())
    assert isinstance(argument, Pointer)
    return ctypes.c_void_p(addresses[argument.buffer] + argument.offset)
