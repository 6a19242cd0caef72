"""The registers of a batch of threads, read and written for all the active ones at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from harness.numerics import FORMATS, Array, codes, convert, from_codes
from harness.ptx.doubts import Doubts
from harness.ptx.errors import UnmodelledError, malformed
from harness.ptx.opcodes import TYPES, Type
from harness.ptx.parser import Number, Register

_HOLDERS = {1: np.dtype(bool), **{bits: np.dtype(f"u{bits // 8}") for bits in (8, 16, 32, 64)}}


class Held(NamedTuple):
    """One value for each of `threads`, or a single one for all. It never changes, so it can be shared."""

    threads: Array
    values: Array
    is_unset: Array | None = None


class Registers:
    """`named` gives the value of a variable's or a special register's name, for all threads."""

    def __init__(self, threads: Array, named: Callable[[str], Array], doubts: Doubts) -> None:
        self._all = self.active = threads
        self._named, self._doubts = named, doubts
        self.held: dict[str, Held] = {}

    def _spread(self, register: Register) -> Held:
        """For all threads, with junk where nothing has set it."""
        held = self.held.get(register.name)
        if held is None or held.threads is not self._all:
            values = np.full(self._all.size, self._doubts.junk(_HOLDERS[register.bits]))
            is_unset = np.ones(self._all.size, bool)
            if held is not None:
                values[held.threads], is_unset[held.threads] = held.values, False
            held = self.held[register.name] = Held(self._all, values, is_unset)
        return held

    def _own(self, values: Array) -> Array:
        return values if values.size == 1 or self.active is self._all else values[self.active]

    def bits(self, operand: Any, kind: Type) -> Array:
        """One value for each active thread, or a single one for all."""
        holder = _HOLDERS[kind.bits]
        if isinstance(operand, Register):
            held = self.held.get(operand.name)
            if held is not None and held.threads is self.active and held.is_unset is None:
                values = held.values.astype(holder, copy=False)
            else:
                held = self._spread(operand)
                values = self._own(held.values).astype(holder, copy=False)
                if held.is_unset is not None and self._own(held.is_unset).any():
                    self._doubts.met_junk = True
            if operand.negated:
                return ~values if kind.bits == 1 else values ^ 1 << kind.bits - 1
            return values
        if isinstance(operand, Number):
            if kind.is_float and operand.bits != kind.bits:
                if not operand.bits or kind.lanes > 1:
                    raise UnmodelledError(f"its PTX has a literal of another type than {kind.name}")
                return codes(convert(from_codes([operand.value], f"float{operand.bits}"), kind.format))
            return np.array([operand.value % 2**64], np.uint64).astype(holder)
        if isinstance(operand, str):
            return self._own(self._named(operand)).astype(holder)
        raise malformed("an operand")

    def read(self, operand: Any, kind: Type) -> Array:
        """As numbers, with a column for each lane of a packed type."""
        bits = self.bits(operand, kind)
        if kind.lanes == 1:
            return bits.view(kind.dtype)
        form = FORMATS[kind.format]
        return from_codes(np.stack([bits, bits >> kind.bits // 2], -1) & (2**form.bits - 1), form)

    def each(self, operand: Any, kind: str) -> Array:
        """An integer or a predicate, for each active thread."""
        values = self.read(operand, TYPES[kind])
        values = values if kind == "pred" else values.astype(np.int64)
        return values if values.size == self.active.size else np.repeat(values, self.active.size)

    def columns(self, operands: tuple[Any, ...], kind: Type) -> Array:
        """The bits of a vector, in a row for each active thread."""
        made = np.empty((self.active.size, len(operands)), _HOLDERS[kind.bits])
        for column, operand in enumerate(operands):
            made[:, column] = self.bits(operand, kind)
        return made

    def write(self, register: Any, values: Array) -> None:
        if register == "_":
            return
        if not isinstance(register, Register) or values.ndim != 1:
            raise malformed("a destination")
        # A signed result is sign-extended into a wider register, and any other is padded with zeros.
        values = values if values.dtype.kind in "iub" else codes(values)
        values = np.ascontiguousarray(values, _HOLDERS[register.bits])
        held = self.held.get(register.name)
        if held is None or held.threads is self.active or self.active is self._all:
            self.held[register.name] = Held(self.active, values)
            return
        held = self._spread(register)
        merged, is_unset = np.broadcast_to(held.values, self._all.shape).copy(), held.is_unset
        merged[self.active] = values
        if is_unset is not None:
            is_unset = is_unset.copy()
            is_unset[self.active] = False
        self.held[register.name] = Held(self._all, merged, is_unset if np.any(is_unset) else None)

    def write_columns(self, registers: tuple[Any, ...], values: Array) -> None:
        for register, column in zip(registers, np.ascontiguousarray(values.T), strict=True):
            self.write(register, column)
