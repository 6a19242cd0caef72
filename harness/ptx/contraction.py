"""Where the assembler may fuse a multiplication and an addition that name no rounding."""

from collections import defaultdict

from harness.ptx.opcodes import ROUNDINGS, Opcode, split
from harness.ptx.parser import Kernel

_CARRIERS = ("mov", "neg", "abs", "selp", "prmt", "xor", "and", "or", "shl", "shr", "ld", "st")


def _is_fusable(op: Opcode, names: tuple[str, ...]) -> bool:
    return op.name in names and bool(op.types) and op.type.is_float and not op.modifiers & ROUNDINGS.keys()


def loose_products(kernel: Kernel) -> set[int]:
    """The positions of the products that can reach a sum, also through moves and memory.

    An approximate division ends in a multiplication.
    """
    sources: dict[str, list[int]] = defaultdict(list)
    reads: dict[int, list[str]] = {}
    barriers, wanted = 0, []
    for position, each in enumerate(kernel.instructions):
        op = split(each.opcode)
        # No value is forwarded from a store to a load across a barrier, but for a thread's own memory.
        barriers += op.name in ("bar", "barrier")
        memory = ["local"] if op.modifiers & {"local", "param"} else [f"memory {barriers}"]
        is_load = op.name == "ld"
        reads[position] = ([] if op.modifiers & {"nc", "const"} else memory) if is_load else each.reads
        if _is_fusable(op, ("add", "sub")):
            wanted += each.reads
        elif op.name in _CARRIERS or _is_fusable(op, ("mul", "div")):
            for name in memory if op.name == "st" else each.writes:
                sources[name].append(position)
    products = set()
    while wanted:
        for position in sources.pop(wanted.pop(), ()):
            if split(kernel.instructions[position].opcode).name in _CARRIERS:
                wanted += reads[position]
            else:
                products.add(position)
    return products
