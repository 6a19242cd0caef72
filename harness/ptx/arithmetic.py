"""Carries out the instructions that touch nothing but a thread's own registers."""

from typing import Any

import numpy as np

from harness.core.buffers import POISONS
from harness.numerics import FORMATS, Array, codes, is_nan
from harness.ptx import approximate, floats, integers  # noqa: F401  (they fill the table)
from harness.ptx.assembler import folded, loose_products
from harness.ptx.errors import malformed
from harness.ptx.opcodes import TYPES, Inexact, Opcode, semantics_of
from harness.ptx.parser import Register
from harness.ptx.state import ANY_TYPE, SCOPES, State, operation

_CARRY = Register("carry", 1)


def compute(state: State, op: Opcode, target: Any, *sources: Any) -> None:
    semantics, own, registers, doubts = semantics_of(op), op.type, state.registers, state.doubts
    required, _, optional = semantics.sources.partition("?")
    if not len(required) <= len(sources) <= len(required + optional):
        raise malformed(op.text)
    wide = TYPES.get(f"{own.name[0]}{2 * own.bits}", own) if "wide" in op else own
    kinds = {"t": own, "w": wide, "u": TYPES["u32"], "p": TYPES["pred"]}
    values = [registers.read(each, kinds[kind]) for each, kind in zip(sources, required + optional, strict=False)]
    result = semantics.function(op, *values)
    if isinstance(result, Inexact):
        if result.mask.any():
            doubts.doubt(f"the bits of {op.text} are not known for its values")
        result = result.values
    if isinstance(result, np.ma.MaskedArray):
        doubts.computed_junk |= bool(result.mask.any())
        result = np.where(result.mask, doubts.junk(result.dtype), result.data)
    if own.is_float:
        result = _with_open_nans(state, op, result)
        if state.position in state.setting.kernel.fact(loose_products) and floats.is_rounded(op, values):
            doubts.doubt("the assembler is free to contract a multiplication and an addition")
        if state.position in state.setting.kernel.fact(folded) and not floats.are_round(
            values[1] if op.name == "div" else result.view(own.dtype)
        ):
            doubts.doubt(f"the assembler may work out {op.text} of a constant itself")
    sets_two = op.name == "setp" and isinstance(target, tuple) and len(target) == 2
    if sets_two and (result.ndim == 2 or len(sources) == 2):
        for register, value in zip(target, result.T if result.ndim == 2 else (result, ~result), strict=True):
            registers.write(register, value)
    elif result.ndim == 2:
        made = op.types[0]
        lanes = codes(result).astype(f"u{max(made.bits, 8) // 8}")
        registers.write(target, lanes[:, 0] | lanes[:, 1] << made.bits // 2)
    else:
        registers.write(target, result)


def _with_open_nans(state: State, op: Opcode, result: Array) -> Array:
    """The assembler decides whether these keep a NaN's sign and payload. Later runs therefore get other ones."""
    made, names = op.types[0], {each.name for each in op.types}
    is_open = op.name in ("neg", "abs") or "f64" in names or (op.name == "cvt" and op.type.format == "bfloat16")
    if not is_open or not made.is_float or op.name in ("setp", "set", "testp", "selp", "copysign"):
        return result
    form, bits = FORMATS[made.format], codes(result)
    if form.bits < 16 or not (nan := is_nan(bits.view(form.dtype))).any():
        return result
    state.doubts.met_open_nan = True
    if state.doubts.poison == POISONS[0]:
        return result
    exponent_and_quiet = (1 << form.bits - 1) - (1 << form.mantissa - 1)
    return np.where(nan, ~bits | exponent_and_quiet, bits)


@operation("mov", types=f"pred|{ANY_TYPE}")
def _move(state: State, op: Opcode, target: Any, source: Any) -> None:
    registers, kind = state.registers, op.type
    parts = target if isinstance(target, tuple) else source if isinstance(source, tuple) else None
    if parts is None:
        registers.write(target, registers.bits(source, kind))
        return
    width = kind.bits // max(len(parts), 1)
    if len(parts) not in (1, 2, 4) or width < 8:
        raise malformed("mov")
    if parts is target:
        whole = registers.bits(source, kind)
        for lane, register in enumerate(parts):
            registers.write(register, (whole >> lane * width).astype(f"u{width // 8}"))
    else:
        lanes = [registers.bits(each, TYPES[f"b{width}"]).astype(f"u{kind.bits // 8}") for each in parts]
        registers.write(target, sum((value << lane * width for lane, value in enumerate(lanes[1:], 1)), lanes[0]))


@operation("add.cc sub.cc mad.cc.lo mad.cc.hi", types="[su](32|64)")
@operation("addc subc madc.lo madc.hi", "cc", "[su](32|64)")
def _with_carry(state: State, op: Opcode, target: Any, first: Any, second: Any, third: Any = None) -> None:
    registers, is_product = state.registers, op.name.startswith("mad")
    if is_product != (third is not None):
        raise malformed(op.text)
    a, b = (registers.read(each, op.type) for each in (first, second))
    if is_product:
        a, b = integers.high_half(a, b) if "hi" in op else a * b, registers.read(third, op.type)
    a, b = codes(a), codes(b)
    carry = registers.read(_CARRY, TYPES["pred"]) if op.name.endswith("c") else np.zeros(1, bool)
    if op.name.startswith("sub"):
        result, carry = a - b - carry, (a < b) | (carry & (a == b))
    else:
        result = a + b + carry
        carry = (result < a) | (carry & (result == a))
    registers.write(target, result)
    if "cc" in op:
        registers.write(_CARRY, carry)


@operation("prefetch prefetchu cp.async.bulk.prefetch", r"global|local|const|param|tensormap|tensor|\dd|tile|L[12].*")
@operation("setmaxnreg nanosleep", "inc|dec|sync|aligned", "u32")
@operation("wgmma.fence griddepcontrol", "sync|aligned|launch_dependents")
@operation("fence.mbarrier_init", f"release|{SCOPES}")
def _hint(state: State, op: Opcode, *operands: Any) -> None:
    """They bear on speed, or order what is in order here anyway."""


@operation("createpolicy", r"fractional|L2::\w+", "b64")
def _cache_policy(state: State, op: Opcode, target: Any, *fractions: Any) -> None:
    state.doubts.computed_junk = True
    state.registers.write(target, np.array([state.doubts.junk(np.uint64)]))
