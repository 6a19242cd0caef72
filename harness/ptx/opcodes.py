"""PTX's types, and the table that gives each opcode its meaning."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from harness.numerics import FORMATS, Array
from harness.ptx.errors import UnmodelledError


@dataclass(frozen=True)
class Type:
    """`bits` is the width of the whole operand, of which each lane has an equal share."""

    name: str
    format: str
    bits: int
    lanes: int = 1

    @property
    def dtype(self) -> np.dtype[Any]:
        return FORMATS[self.format].dtype

    @property
    def is_float(self) -> bool:
        return FORMATS[self.format].is_float


_PAIRS = {
    "f16": ("float16", 32),
    "bf16": ("bfloat16", 32),
    "s16": ("int16", 32),
    "u16": ("uint16", 32),
    "e4m3": ("float8_e4m3fn", 16),
    "e5m2": ("float8_e5m2", 16),
    "ue8m0": ("float8_e8m0fnu", 16),
    "ue5m3": ("float8_e5m3fnu", 16),
    "e2m3": ("float6_e2m3fn", 16),
    "e3m2": ("float6_e3m2fn", 16),
    "e2m1": ("float4_e2m1fn", 8),
}
TYPES = {
    each.name: each
    for each in [
        Type("pred", "bool", 1),
        Type("bf16", "bfloat16", 16),
        *(Type(f"f{bits}", f"float{bits}", bits) for bits in (16, 32, 64)),
        *(Type(f"{k}{bits}", f"{'' if k == 's' else 'u'}int{bits}", bits) for k in "bsu" for bits in (8, 16, 32, 64)),
        *(Type(f"{name}x2", form, bits, 2) for name, (form, bits) in _PAIRS.items()),
    ]
}
ROUNDINGS = {"rn": "nearest-even", "rz": "toward-zero", "rm": "down", "rp": "up"}


@dataclass(frozen=True)
class Opcode:
    text: str
    name: str
    modifiers: frozenset[str]
    types: tuple[Type, ...]

    @property
    def type(self) -> Type:
        return self.types[-1]

    def __hash__(self) -> int:
        return hash(self.text)

    @property
    def rounding(self) -> str:
        return next((ROUNDINGS[each] for each in self.modifiers if each in ROUNDINGS), "nearest-even")

    def __contains__(self, modifier: str) -> bool:
        return modifier in self.modifiers

    def unknown(self) -> UnmodelledError:
        return UnmodelledError(f"the instruction {self.text} is not modelled")


@cache
def split(text: str) -> Opcode:
    name, *parts = text.split(".")
    return Opcode(text, name, frozenset(parts) - TYPES.keys(), tuple(TYPES[each] for each in parts if each in TYPES))


@dataclass(frozen=True)
class Inexact:
    """A result whose bits need not be the hardware's where `mask` holds."""

    values: Array
    mask: Array


@dataclass(frozen=True)
class Semantics:
    """`function` takes the opcode and one array for each source, of shape (threads, lanes) for a packed type.

    It may return a masked array where the ISA leaves the result open. Each letter of `sources` is an operand:
    `t` has the opcode's last type, `w` twice its width if the opcode is `.wide`, `u` is u32 and `p` a predicate.
    Those after a `?` are optional.
    """

    function: Callable[..., Any]
    sources: str
    modifiers: frozenset[str]
    types: frozenset[str]
    arity: int


TABLE: dict[str, list[Semantics]] = {}


def instruction(names: str, sources: str, types: str, modifiers: str = "", *, arity: int = 1) -> Callable[[Any], Any]:
    """Add a row to the table. `arity` is how many types the opcode names."""

    def add(function: Any) -> Any:
        for name in names.split():
            row = Semantics(function, sources, frozenset(modifiers.split()), frozenset(types.split()), arity)
            TABLE.setdefault(name, []).append(row)
        return function

    return add


@cache
def semantics_of(opcode: Opcode) -> Semantics:
    for row in TABLE.get(opcode.name, ()):
        has_types = len(opcode.types) == row.arity and {each.name for each in opcode.types} <= row.types
        if has_types and opcode.modifiers <= row.modifiers:
            return row
    raise opcode.unknown()
