"""A batch of threads in mid-run, and the table of the operations that act on more than their own registers."""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from harness.core.errors import CrashedError
from harness.numerics import Array
from harness.ptx.doubts import Doubts, FloatSums
from harness.ptx.errors import UnmodelledError, malformed
from harness.ptx.grid import Batch
from harness.ptx.layout import RANK_SHIFT, SHARED, WORKSPACE, Layout
from harness.ptx.memory import Memory
from harness.ptx.opcodes import TYPES, Opcode
from harness.ptx.order import Order
from harness.ptx.parser import Address, Kernel, Number
from harness.ptx.registers import Registers

SPACES = r"global|local|const|param(::\w+)?|shared(::cta|::cluster)?"
SCOPES = "cta|cluster|gpu|sys"


@dataclass(frozen=True)
class Setting:
    """What holds for a whole launch. `sm` is the arch's number, and `domain` how many threads can synchronise."""

    kernel: Kernel
    layout: Layout
    sm: int
    domain: int
    dynamic_bytes: int
    is_cooperative: bool
    doubts: Doubts
    sums: FloatSums = field(default_factory=FloatSums)


class State:
    """`position` is that of the instruction in hand. `has_polled` marks threads that may be waiting for others."""

    def __init__(self, setting: Setting, batch: Batch) -> None:
        self.setting, self.batch, self.doubts, self.position = setting, batch, setting.doubts, 0
        self.order = Order(batch, setting.domain)
        self.memory = Memory(setting.kernel, setting.layout, batch, self.order, self.doubts)
        self.registers = Registers(batch.all, cache(self._named), self.doubts)
        self.has_polled = np.zeros(batch.count, bool)
        self.parts: dict[type, Any] = {}

    @property
    def active(self) -> Array:
        return self.registers.active

    def part[T](self, kind: type[T]) -> T:
        """What one family of operations keeps, made from this state when it is first needed."""
        if kind not in self.parts:
            self.parts[kind] = kind(self)  # type: ignore[call-arg]
        return self.parts[kind]  # type: ignore[no-any-return]

    def _named(self, name: str) -> Array:
        workspace = WORKSPACE if self.setting.is_cooperative else 0
        fixed = {"%envreg1": 0, "%envreg2": workspace, "%dynamic_smem_size": self.setting.dynamic_bytes}
        values = np.array([fixed[name]]) if name in fixed else self.memory.symbol(name)
        if values is None:
            values = self.batch.grid.special(name, self.batch.first + self.batch.all)
        if values is None:
            raise UnmodelledError(f"its PTX reads {name}")
        return values

    def addresses(self, operand: Any, space: str = "") -> Array:
        """A generic one for each active thread."""
        if not isinstance(operand, Address):
            raise malformed("an address")
        addresses = self.registers.each(operand.base, "s64") + np.uint64(operand.offset % 2**64).view(np.int64)
        if space == "global" and (addresses >> 32 == SHARED >> 32).any():
            raise CrashedError("illegal address: a global access to shared memory")
        if not space.startswith("shared") and operand.base not in self.setting.layout.shared:
            return np.asarray(addresses)
        addresses &= 2**32 - 1
        if space != "shared::cluster" and self.batch.grid.cluster_blocks > 1:
            addresses |= (addresses >> RANK_SHIFT == 0) * self.batch.rank[self.active] << RANK_SHIFT
        return np.asarray(addresses + SHARED)

    def who(self, thread: int, does: str) -> str:
        return self.memory.who(thread, does, self.position)


@cache
def space_of(op: Opcode) -> str:
    return next((each for each in op.modifiers if re.fullmatch(SPACES, each)), "")


def vector(operand: Any, length: int) -> tuple[Any, ...]:
    parts = operand if isinstance(operand, tuple) else (operand,)
    if len(parts) != length:
        raise malformed("a vector")
    return parts


def vector_length(op: Opcode) -> int:
    return next((int(each[1]) for each in op.modifiers if each in ("v2", "v4", "v8")), 1)


def constant(operand: Any) -> int:
    if not isinstance(operand, Number):
        raise malformed("a constant")
    return operand.value


def uniform(values: Array, what: str) -> int:
    if (values != values[0]).any():
        raise UnmodelledError(f"its threads differ in {what}")
    return int(values[0])


@dataclass(frozen=True)
class Operation:
    """`function` and `gate` take the state, the opcode and the operands. The gate says which threads may go on."""

    function: Callable[..., None]
    gate: Callable[..., Array] | None
    required: frozenset[str]
    allowed: str
    types: str

    def takes(self, count: int) -> bool:
        return count in _operand_counts(self.function)


@cache
def _operand_counts(function: Callable[..., None]) -> range:
    parameters = list(inspect.signature(function).parameters.values())[2:]
    named = [each for each in parameters if each.kind != each.VAR_POSITIONAL]
    return range(sum(each.default is each.empty for each in named), len(named) + 1 if named == parameters else 16)


_TABLE: dict[str, list[Operation]] = defaultdict(list)
ANY_TYPE = "|".join(name for name in TYPES if name != "pred")


def operation[T](
    names: str, allowed: str = "", types: str = "", gate: Callable[..., Array] | None = None
) -> Callable[[T], T]:
    """Add a row. Each name has the modifiers that it needs, and any others must match `allowed`.

    `types` is a pattern for the opcode's types, joined by dots.
    """

    def add(function: Any) -> Any:
        for name, *required in (each.split(".") for each in names.split()):
            _TABLE[name].append(Operation(function, gate, frozenset(required), allowed, types))
        return function

    return add


@cache
def operation_of(op: Opcode) -> Operation | None:
    for row in _TABLE.get(op.name, ()):
        has_modifiers = row.required <= op.modifiers and all(
            re.fullmatch(row.allowed, each) for each in op.modifiers - row.required
        )
        if has_modifiers and re.fullmatch(row.types, ".".join(each.name for each in op.types)):
            return row
    return None
