"""How values flow between the instructions of a kernel, as far as its text shows."""

from collections import defaultdict
from functools import cached_property
from typing import Any

from harness.ptx.opcodes import split
from harness.ptx.parser import Kernel, Number, Register

_ACROSS_LANES = ("shfl", "vote", "elect", "redux", "match", "activemask", "bar", "barrier")
_WITH_EFFECTS = ("st", "atom", "red", "shfl", "mma", "wgmma", "stmatrix")


class Flow:
    """Which instructions write and read each register. A `stretch` has no label or branch inside."""

    def __init__(self, kernel: Kernel) -> None:
        self.instructions, self._labels = kernel.instructions, kernel.labels
        self.ops = [split(each.opcode) for each in self.instructions]
        self.writers: dict[str, list[int]] = defaultdict(list)
        self.readers: dict[str, list[int]] = defaultdict(list)
        self.stretches, stretch, labels = list[int](), 0, set(kernel.labels.values())
        for position, each in enumerate(self.instructions):
            self.stretches.append(stretch := stretch + (position in labels))
            stretch += self.ops[position].name in ("bra", "ret", "exit")
            for table, names in ((self.writers, each.writes), (self.readers, each.reads)):
                for name in names:
                    table[name].append(position)

    def only_writer(self, operand: Any) -> int | None:
        writers = self.writers[operand.name] if isinstance(operand, Register) else []
        return writers[0] if len(writers) == 1 and self.instructions[writers[0]].guard is None else None

    def _writer_before(self, operand: Any, position: int) -> int | None:
        """The one instruction whose result is read there, if that is plain to see."""
        writers = self.writers[operand.name] if isinstance(operand, Register) else []
        last = max((each for each in writers if each < position), default=None)
        if last is None or self.instructions[last].guard or self.stretches[last] != self.stretches[position]:
            return self.only_writer(operand)
        return last

    def literal(self, operand: Any, position: int) -> Number | None:
        while (writer := self._writer_before(operand, position)) is not None and writer < position:
            if self.ops[writer].name != "mov":
                break
            operand, position = self.instructions[writer].operands[-1], writer
        return operand if isinstance(operand, Number) else None

    def is_constant(self, operand: Any, position: int) -> bool:
        """Whether it is computed from literals alone."""
        wanted, seen = [(operand, position)], set()
        while wanted:
            operand, position = wanted.pop()
            if isinstance(operand, tuple):
                wanted += [(each, position) for each in operand]
            elif not isinstance(operand, Number):
                writer = self._writer_before(operand, position)
                if writer is None or self.ops[writer].name in _ACROSS_LANES:
                    return False
                wanted += [] if writer in seen else [(self.instructions[writer].operands[1:], writer)]
                seen.add(writer)
        return True

    @cached_property
    def loops(self) -> list[range]:
        branches = [(at, each) for at, each in enumerate(self.instructions) if self.ops[at].name == "bra"]
        targets = [(self._labels.get(each.operands[0], at) if each.operands else at, at) for at, each in branches]
        return [range(start, stop) for start, stop in targets if start < stop]

    def later_readers(self, position: int) -> list[int]:
        """Of its result, in its stretch."""
        readers = {each for name in self.instructions[position].writes for each in self.readers[name]}
        return [each for each in readers if each > position and self.stretches[each] == self.stretches[position]]

    def stays(self, position: int) -> bool:
        """Unrolling a loop leaves out whatever only its last turn needs."""
        if not any(position in loop for loop in self.loops):
            return self.ops[position].name in _WITH_EFFECTS or any(
                map(self.readers.get, self.instructions[position].writes)
            )
        wanted, seen = [position], set[int]()
        while wanted and self.ops[wanted[-1]].name not in _WITH_EFFECTS:
            later = set(self.later_readers(wanted.pop())) - seen
            wanted, seen = [*wanted, *later], seen | later
        return bool(wanted)
