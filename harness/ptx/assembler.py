"""What ptxas does to a kernel that changes its bits: it fuses products into sums, and folds constants.

Where its choice is known, the instructions are rewritten to say so. The other places are listed, to be watched.
"""

import struct
from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from typing import Any

from harness.ptx.flow import Flow
from harness.ptx.opcodes import ROUNDINGS, Opcode
from harness.ptx.parser import Instruction, Kernel, Number, Register

_CARRIERS = ("mov", "neg", "abs", "selp", "prmt", "xor", "and", "or", "shl", "shr", "ld", "st")
# One of these needs the rounded product, which is then kept for its sums too.
_KEEPS_PRODUCT = ("max", "min", "shfl", "fma", "div", "ex2", "lg2", "rcp", "sqrt", "rsqrt")
_ONES = (0x3F800000, 0x3FF0 << 48)
_EXTREMES = ("min.s32", "max.s32", "min.u32", "max.u32", "min.relu.s32", "max.relu.s32")


def _is_fusable(op: Opcode, *names: str) -> bool:
    return op.name in names and bool(op.types) and op.type.is_float and not op.modifiers & ROUNDINGS.keys()


def is_approximate(op: Opcode) -> bool:
    return bool(op.modifiers & {"approx", "full"})


def _negated(operand: Any) -> Any:
    if isinstance(operand, Number):
        return Number(operand.value ^ 1 << operand.bits - 1, operand.bits)
    return replace(operand, negated=True)


class _Products(Flow):
    @cached_property
    def _stores_before(self) -> dict[int, list[int]]:
        """For each load, the stores whose value the assembler might hand to it."""
        stores: dict[str, list[int]] = defaultdict(list)
        found = {}
        for position, op in enumerate(self.ops):
            space = next((each for each in ("local", "param", "shared", "global") if f".{each}" in op.text), "")
            if op.name in ("bar", "barrier"):
                stores = defaultdict(list, {each: stores[each] for each in ("local", "param")})
            elif op.name == "st":
                stores[space].append(position)
            elif op.name == "ld" and "nc" not in op:
                found[position] = stores[space] if space in ("local", "param") else stores[space][-64:]
        return found

    def products_behind(self, names: list[str]) -> set[int]:
        """The positions of the products that can reach these registers, also through moves and memory.

        An approximate division ends in a multiplication.
        """
        wanted, seen, products = [each for name in names for each in self.writers[name]], set(), set()
        while wanted:
            if (position := wanted.pop()) not in seen:
                seen.add(position)
                op, reads = self.ops[position], self.instructions[position].reads
                if op.name == "ld":
                    wanted += self._stores_before.get(position, ())
                elif op.name in _CARRIERS or self._is_copy(position):
                    wanted += [each for name in reads for each in self.writers[name]]
                elif _is_fusable(op, "mul", "div") and not self._is_kept(position):
                    products.add(position)
        return products

    def _is_kept(self, position: int) -> bool:
        keepers = [each for each in self.later_readers(position) if self.ops[each].name in _KEEPS_PRODUCT]
        return self.ops[position].name == "mul" and any(self.stays(x) and not self._is_copy(x) for x in keepers)

    def _is_copy(self, position: int) -> bool:
        """The assembler leaves these out."""
        op, sources = self.ops[position], self.instructions[position].operands[1:]
        if op.name == "mul":
            factors = [self.literal(each, position) for each in sources]
            return any(each and each.value & ~(1 << max(each.bits, 1) - 1) in _ONES for each in factors)
        return len(set(op.types)) == 1 if op.name == "cvt" else op.name in ("min", "max") and len(set(sources)) == 1

    def _lone_product(self, operand: Any, position: int) -> Instruction | None:
        """The multiplication, in the same stretch, that nothing but this sum uses."""
        writer = self.only_writer(operand)
        if writer is None or writer > position or self.readers[operand.name] != [position]:
            return None
        product = self.instructions[writer]
        factors = product.operands[1:]
        is_plain = len(factors) == 2 and all(map(_is_number, factors)) and not self.is_constant(factors, writer)
        is_alike = (
            product.opcode == f"mul{self.ops[position].text[3:]}" and self.stretches[writer] == self.stretches[position]
        )
        stands = not any(writer <= each < position for name in product.reads for each in self.writers[name])
        return product if is_plain and is_alike and stands and not self._is_copy(writer) else None

    def fused(self, position: int) -> Instruction:
        """A sum takes in its first operand that is a lone product."""
        each, op = self.instructions[position], self.ops[position]
        is_sum = _is_fusable(op, "add", "sub") and op.type.name in ("f16", "f32", "f64") and op.modifiers <= {"ftz"}
        if not is_sum or each.guard or len(each.operands) != 3 or not all(map(_is_number, each.operands)):
            return each
        target, first, second = each.operands
        if product := self._lone_product(first, position):
            sources = *product.operands[1:], _negated(second) if op.name == "sub" else second
        elif (product := self._lone_product(second, position)) and self._stands_back(first, position):
            a, b = product.operands[1:]
            sources = _negated(a) if op.name == "sub" else a, b, first
        else:
            return each
        return replace(each, opcode=f"fma.rn{op.text[3:]}", operands=(target, *sources))

    def _stands_back(self, operand: Any, position: int) -> bool:
        """Whether it is sure to be no lone product."""
        if isinstance(operand, Number) or not self.products_behind([operand.name]):
            return True
        writer = self.only_writer(operand)
        if writer is None or self.ops[writer].name != "mul" or self._is_copy(writer):
            return False
        return any(self.stays(each) for each in self.later_readers(writer) if each != position)

    def by_reciprocal(self, position: int) -> Instruction:
        """An approximate division by a literal is a multiplication by its rounded reciprocal."""
        each, op = self.instructions[position], self.ops[position]
        divisor = self.literal(each.operands[-1], position) if len(each.operands) == 3 and is_approximate(op) else None
        if (
            divisor is None
            or divisor.bits == 64
            or not 1 < divisor.value >> 23 & 0xFF < 253
            or self.is_constant(each.operands[1], position)
        ):
            return each
        (value,) = struct.unpack("<f", struct.pack("<I", divisor.value % 2**32))
        factor = Number(int.from_bytes(struct.pack("<f", 1 / value), "little"), 32)
        return replace(each, opcode="mul.ftz.f32" if "ftz" in op else "mul.f32", operands=(*each.operands[:2], factor))


def _is_number(operand: Any) -> bool:
    return isinstance(operand, Register) or (isinstance(operand, Number) and operand.bits > 0)


def as_assembled(kernel: Kernel) -> Kernel:
    flow = _Products(kernel)
    rewritten = [flow.by_reciprocal(at) if op.name == "div" else flow.fused(at) for at, op in enumerate(flow.ops)]
    return replace(kernel, instructions=rewritten, facts={})


def loose_products(kernel: Kernel) -> set[int]:
    """The positions of those that may or may not be fused."""
    flow = _Products(kernel)
    sums = [each for each, op in zip(flow.instructions, flow.ops, strict=True) if _is_fusable(op, "add", "sub")]
    return flow.products_behind([name for each in sums for name in each.reads])


def folded(kernel: Kernel) -> set[int]:
    """The positions of approximate instructions that the assembler may work out itself, and more exactly."""
    flow = kernel.fact(Flow)
    places = [position for position, op in enumerate(flow.ops) if is_approximate(op)]
    return {each for each in places if flow.is_constant(flow.instructions[each].operands[-1:], each)}


def drops_a_negation(kernel: Kernel) -> bool:
    """From sm_90 on, ptxas 13.0 joins two integer extremes into one instruction, and loses the sign of an operand."""
    flow = kernel.fact(Flow)

    def extremes_after(position: int) -> list[int]:
        readers = (each for name in flow.instructions[position].writes for each in flow.readers[name])
        return [each for each in readers if flow.ops[each].text in _EXTREMES]

    joined = {(a, b) for a, op in enumerate(flow.ops) if op.text in _EXTREMES for b in extremes_after(a)}
    chained = {each for pair in joined if flow.ops[pair[0]].name == flow.ops[pair[1]].name for each in pair}
    return any(chained.intersection(extremes_after(at)) for at, op in enumerate(flow.ops) if op.text == "neg.s32")
