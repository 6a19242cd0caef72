"""Runs a kernel for all of its threads at once."""

import math
from typing import Any

import numpy as np

from harness.core.errors import CrashedError
from harness.numerics import FORMATS, Array, codes, convert, from_codes
from harness.ptx.checks import CONTROL
from harness.ptx.memory import Memory
from harness.ptx.opcodes import TYPES, Opcode, Type, semantics_of, split
from harness.ptx.parser import Address, Instruction, Kernel, Number, Register, UnmodelledError

MAX_THREADS = 1 << 22
MAX_STEPS = 200_000
MAX_THREAD_STEPS = 1 << 30


class Machine:
    """Threads that took different branches wait at their own instructions, and the earliest go first.

    What the ISA leaves open is filled with the block's poison. `met_junk` then asks for a second run on another.
    """

    def __init__(
        self, kernel: Kernel, block: Array, parameters: list[bytes], grid: tuple[int, ...], shape: tuple[int, ...]
    ) -> None:
        self._count = math.prod(grid) * math.prod(shape)
        if not 0 < self._count <= MAX_THREADS:
            raise UnmodelledError(f"it has {self._count:,} threads")
        self._kernel, self._grid, self._shape = kernel, grid, shape
        self._memory = Memory(kernel, block, parameters, self._count)
        self._junk = np.full(8, block[0], np.uint8).view(np.uint64)
        self._registers: dict[str, Array] = {}
        self._all = self._active = np.arange(self._count)
        self.met_junk = self.computed_junk = False

    def run(self) -> None:
        instructions, waiting = self._kernel.instructions, {0: self._all}
        steps = work = 0

        def park(position: int, threads: Array) -> None:
            if threads.size:
                there = waiting.get(position)
                waiting[position] = threads if there is None else np.sort(np.concatenate([there, threads]))

        with np.errstate(all="ignore"):
            while waiting and (position := min(waiting)) < len(instructions):
                threads, each = waiting.pop(position), instructions[position]
                steps, work = steps + 1, work + threads.size
                if steps > MAX_STEPS or work > MAX_THREAD_STEPS:
                    raise UnmodelledError("it runs past the evaluator's step limit")
                self._active, skipping = threads, threads[:0]
                if each.guard is not None:
                    holds = np.broadcast_to(self._read(each.guard, TYPES["pred"]), threads.shape)
                    if not holds.all():
                        self._active, skipping = threads[holds], threads[~holds]
                if self._active.size:
                    if each.opcode not in CONTROL:
                        self._execute(each)
                    elif each.opcode == "trap":
                        raise CrashedError("trap")
                    elif each.opcode.startswith("bra"):
                        park(self._label(each), self._active)
                park(position + 1, skipping if each.opcode in CONTROL else threads)
        self._memory.check_private()
        self.met_junk |= self.computed_junk or self._memory.reads_local

    def _label(self, each: Instruction) -> int:
        if len(each.operands) != 1 or each.operands[0] not in self._kernel.labels:
            raise UnmodelledError("its PTX branches to no label")
        return self._kernel.labels[each.operands[0]]

    def _execute(self, each: Instruction) -> None:
        opcode = split(each.opcode)
        if len(each.operands) < 2 or (opcode.name in ("ld", "st", "mov") and len(each.operands) != 2):
            raise _malformed(opcode.text)
        target, *sources = each.operands
        if opcode.name == "mov":
            self._move(opcode.type, target, sources[0])
        elif opcode.name == "ld":
            targets = _lanes(opcode, target)
            words = self._memory.load(self._address(sources[0]), opcode.type.bits // 8, len(targets), self._active)
            for register, word in zip(targets, words, strict=True):
                self._write(register, word.view(opcode.type.dtype) if opcode.type.name[0] == "s" else word)
        elif opcode.name == "st":
            values = [self._bits(source, opcode.type) for source in _lanes(opcode, sources[0])]
            self._memory.store(self._address(target), values, self._active)
        else:
            self._compute(opcode, target, sources)

    def _compute(self, opcode: Opcode, target: Any, sources: list[Any]) -> None:
        semantics, own = semantics_of(opcode), opcode.type
        required, _, optional = semantics.sources.partition("?")
        if not len(required) <= len(sources) <= len(required + optional):
            raise _malformed(opcode.text)
        wide = TYPES.get(f"{own.name[0]}{2 * own.bits}", own) if "wide" in opcode else own
        kinds = {"t": own, "w": wide, "u": TYPES["u32"], "p": TYPES["pred"]}
        result = semantics.function(
            opcode, *(self._read(each, kinds[kind]) for each, kind in zip(sources, required + optional, strict=False))
        )
        if isinstance(result, np.ma.MaskedArray):
            self.computed_junk |= bool(result.mask.any())
            result = np.where(result.mask, self._junk.astype(result.dtype), result.data)
        sets_two = opcode.name == "setp" and isinstance(target, tuple) and len(target) == 2
        if sets_two and (result.ndim == 2 or len(sources) == 2):
            for register, value in zip(target, result.T if result.ndim == 2 else (result, ~result), strict=True):
                self._write(register, value)
        elif result.ndim == 2:
            made = opcode.types[0]
            lanes = codes(result).astype(f"u{max(made.bits, 8) // 8}")
            self._write(target, lanes[:, 0] | lanes[:, 1] << made.bits // 2)
        else:
            self._write(target, result)

    def _move(self, kind: Type, target: Any, source: Any) -> None:
        parts = target if isinstance(target, tuple) else source if isinstance(source, tuple) else None
        if parts is None:
            self._write(target, self._bits(source, kind))
            return
        width = kind.bits // max(len(parts), 1)
        if len(parts) not in (1, 2, 4) or width < 8:
            raise _malformed("mov")
        if parts is target:
            whole = self._bits(source, kind)
            for lane, register in enumerate(parts):
                self._write(register, (whole >> lane * width).astype(f"u{width // 8}"))
        else:
            lanes = [self._bits(each, TYPES[f"b{width}"]).astype(f"u{kind.bits // 8}") for each in parts]
            self._write(target, sum((value << lane * width for lane, value in enumerate(lanes[1:], 1)), lanes[0]))

    def _address(self, operand: Any) -> Array:
        if not isinstance(operand, Address):
            raise _malformed("ld or st")
        return self._bits(operand.base, TYPES["b64"]) + np.uint64(operand.offset % 2**64)

    def _bits(self, operand: Any, kind: Type) -> Array:
        """One value for each active thread, or a single one for all."""
        holder = bool if kind.bits == 1 else f"u{kind.bits // 8}"
        if isinstance(operand, Register):
            values = self._registers.get(operand.name)
            if values is None:
                values, self.met_junk = self._junk & np.uint64(2**operand.bits - 1), True
            values = self._own(values).astype(holder, copy=False)
            return ~values if operand.negated else values
        if isinstance(operand, Number):
            if kind.is_float and operand.bits != kind.bits:
                if not operand.bits or kind.lanes > 1:
                    raise UnmodelledError(f"its PTX has a literal of another type than {kind.name}")
                return codes(convert(from_codes([operand.value], f"float{operand.bits}"), kind.format))
            return np.array([operand.value % 2**64], np.uint64).astype(holder)
        if isinstance(operand, str):
            return self._own(self._special(operand)).astype(holder)
        raise _malformed("an operand")

    def _own(self, values: Array) -> Array:
        return values if values.size == 1 or self._active.size == self._count else values[self._active]

    def _special(self, name: str) -> Array:
        if name in self._memory.symbols:
            return np.array([self._memory.symbols[name]], np.uint64)
        kind, _, axis = name.partition(".")
        if name == "%laneid":
            return self._all % math.prod(self._shape) % 32
        if kind not in ("%tid", "%ntid", "%ctaid", "%nctaid") or axis not in ("x", "y", "z"):
            raise UnmodelledError(f"its PTX reads {name}")
        extents, dimension = (*self._shape, *self._grid), "xyz".index(axis) + 3 * ("cta" in kind)
        if kind.startswith("%n"):
            return np.array([extents[dimension]])
        return self._all // math.prod(extents[:dimension]) % extents[dimension]

    def _read(self, operand: Any, kind: Type) -> Array:
        bits = self._bits(operand, kind)
        if kind.lanes == 1:
            return bits.view(kind.dtype)
        form = FORMATS[kind.format]
        return from_codes(np.stack([bits, bits >> kind.bits // 2], -1) & (2**form.bits - 1), form)

    def _write(self, register: Any, values: Array) -> None:
        if register == "_":
            return
        if not isinstance(register, Register) or values.ndim != 1:
            raise _malformed("a destination")
        # A signed result is sign-extended into a wider register, and any other is padded with zeros.
        values = values if values.dtype.kind in "ib" else codes(values)
        values = values.astype(bool if register.bits == 1 else f"u{register.bits // 8}", copy=False)
        if self._active.size < self._count:
            if register.name not in self._registers:
                self.met_junk = True
            old = self._registers.get(register.name, self._junk & np.uint64(2**register.bits - 1))
            merged = np.broadcast_to(old, self._count).astype(values.dtype)
            merged[self._active] = values
            values = merged
        self._registers[register.name] = values


def _lanes(opcode: Opcode, operand: Any) -> tuple[Any, ...]:
    lanes = operand if isinstance(operand, tuple) else (operand,)
    if len(lanes) != next((int(each[1]) for each in opcode.modifiers if each in ("v2", "v4", "v8")), 1):
        raise _malformed(opcode.text)
    return lanes


def _malformed(what: str) -> UnmodelledError:
    return UnmodelledError(f"its PTX has an unknown form of {what}")
