"""What can be seen in a kernel before it runs: instructions that are not modelled, and fusable arithmetic."""

from collections.abc import Iterator
from typing import Any

from harness.ptx import floats, integers  # noqa: F401  (they fill the table)
from harness.ptx.opcodes import ROUNDINGS, Opcode, semantics_of, split
from harness.ptx.parser import Instruction, Kernel, Register, UnmodelledError

CONTROL = {"bra", "bra.uni", "ret", "exit", "trap"}
_ACCESS = {"global", "local", "const", "param", "nc", "volatile", "v2", "v4", "v8", "ca", "cg", "cs", "wb", "wt"}
_READ_ONLY = {"nc", "param", "const"}
_CARRIERS = ("mov", "neg", "abs", "selp", "prmt", "xor", "and", "or", "shl", "shr", "ld", "st")
_FAMILIES = {
    "shuffles or votes across threads": ("shfl", "vote", "redux", "match", "activemask", "elect"),
    "uses atomics": ("atom", "red"),
    "uses tensor cores": ("mma", "wmma", "wgmma", "tcgen05", "ldmatrix", "stmatrix"),
    "synchronises threads": ("bar", "barrier", "mbarrier", "fence", "membar"),
    "calls a function": ("call",),
}


def check(kernel: Kernel) -> None:
    opcodes = [split(text) for text in dict.fromkeys(each.opcode for each in kernel.instructions)]
    for reason, names in _FAMILIES.items():
        if any(each.name in names for each in opcodes):
            raise UnmodelledError(f"it {reason}")
    for opcode in opcodes:
        if opcode.name in ("ld", "st", "mov"):
            allowed = set() if opcode.name == "mov" else _ACCESS
            if len(opcode.types) != 1 or not opcode.modifiers <= allowed or (allowed and opcode.type.bits < 8):
                raise opcode.unknown()
        elif opcode.text not in CONTROL:
            semantics_of(opcode)
    _check_contraction(kernel.instructions)


def _is_fusable(opcode: Opcode, names: tuple[str, ...]) -> bool:
    return opcode.name in names and opcode.type.is_float and not opcode.modifiers & ROUNDINGS.keys()


def _registers(operand: Any) -> Iterator[str]:
    if isinstance(operand, Register):
        yield operand.name
    elif isinstance(operand, tuple):
        yield from (name for each in operand for name in _registers(each))


def _check_contraction(instructions: list[Instruction]) -> None:
    """The assembler may fuse a `mul` and an `add` that name no rounding, also across moves and memory."""
    products: set[str] = set()
    size = -1
    while size != len(products):
        size = len(products)
        for each in instructions:
            opcode = split(each.opcode)
            is_load = opcode.name == "ld" and not opcode.modifiers & _READ_ONLY
            reads = {"memory"} if is_load else set(_registers(each.operands[1:]))
            if not products.isdisjoint(reads) and _is_fusable(opcode, ("add", "sub")):
                raise UnmodelledError("the assembler is free to contract a multiplication and an addition")
            if _is_fusable(opcode, ("mul",)) or (opcode.name in _CARRIERS and not products.isdisjoint(reads)):
                products |= {"memory"} if opcode.name == "st" else set(_registers(each.operands[:1]))
