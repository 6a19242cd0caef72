"""Parses one kernel into a flat list of instructions, with the names of nested scopes made unique."""

import itertools
import re
import struct
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import lark

from harness.core.errors import UncheckedError

_MAX_VARIABLE_BYTES = 1 << 20


class UnmodelledError(UncheckedError):
    """The evaluator would have to guess."""


@dataclass(frozen=True)
class Number:
    """`bits` is the width of a floating-point literal, whose `value` is its bit pattern, and 0 for an integer."""

    value: int
    bits: int = 0


@dataclass(frozen=True)
class Register:
    name: str
    bits: int
    negated: bool = False


@dataclass(frozen=True)
class Address:
    base: Any
    offset: int


@dataclass(frozen=True)
class Instruction:
    """An operand is a Number, a Register, an Address, a tuple of operands, or any other name as a string."""

    opcode: str
    operands: tuple[Any, ...]
    guard: Any = None


@dataclass(frozen=True)
class Variable:
    space: str
    size: int
    content: bytes | None


@dataclass
class Kernel:
    parameters: dict[str, int] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)


@cache
def _parser() -> lark.Lark:
    return lark.Lark.open_from_package("harness.ptx", "grammar.lark", parser="lalr", lexer="basic")


def parse(text: str) -> Kernel:
    try:
        *declarations, body = _parser().parse(text).children
        reader = _Reader()
        reader.read(declarations, body)
    except lark.UnexpectedInput as error:
        line = text.splitlines()[max(error.line, 0) - 1] if text else ""
        raise UnmodelledError(f"its PTX does not parse at `{' '.join(line.split())[:60]}`") from None
    except RecursionError:
        raise UnmodelledError("its PTX is nested too deeply") from None
    return reader.kernel


def _number(token: str) -> Number:
    try:
        if found := re.fullmatch(r"0[fF]([0-9a-fA-F]{8})|0[dD]([0-9a-fA-F]{16})", token):
            return Number(int(found[1] or found[2], 16), 32 if found[1] else 64)
        if "." in token:
            return Number(int.from_bytes(struct.pack("<d", float(token)), "little"), 64)
        digits = token.removesuffix("U")
        return Number(int(digits, 8 if re.fullmatch(r"-?0\d+", digits) else 0))
    except ValueError:
        raise UnmodelledError(f"its PTX has the bad number {token}") from None


def _bits(directives: list[str]) -> int:
    widths = [found for each in directives if (found := re.fullmatch(r"\.(?:pred|b?[bsuf](8|16|32|64)(x2)?)", each))]
    if len(widths) != 1 or {".v2", ".v4"} & set(directives):
        raise UnmodelledError(f"its PTX declares {' '.join(directives)}")
    return int(widths[0][1] or 1) * (2 if widths[0][2] else 1)


def _trees(nodes: list[Any]) -> list[Any]:
    return [each for each in nodes if isinstance(each, lark.Tree)]


class _Reader:
    def __init__(self) -> None:
        self.kernel = Kernel()
        self._serials = itertools.count()
        self._scopes: list[dict[str, Any]] = []

    def read(self, header: list[Any], body: Any) -> None:
        self._scopes.append({})
        for node in _trees(header):
            if node.data == "declaration":
                self._declare(node.children)
            for *directives, name, length in (each.children for each in node.children if node.data == "parameters"):
                self.kernel.parameters[str(name)] = _bits(directives) // 8 * (_number(length).value if length else 1)
        self._block(body)

    def _block(self, block: Any) -> None:
        serial = next(self._serials)
        self._scopes.append(
            {each.children[0]: f"{each.children[0]}#{serial}" for each in block.children if each.data == "label"}
        )
        for node in block.children:
            if node.data == "block":
                self._block(node)
            elif node.data == "declaration":
                self._declare(node.children)
            elif node.data == "label":
                self.kernel.labels[f"{node.children[0]}#{serial}"] = len(self.kernel.instructions)
            elif node.data == "instruction":
                guard, opcode, *operands = node.children
                guard = guard and self._operand(guard.children[0])
                self.kernel.instructions.append(Instruction(str(opcode), tuple(map(self._operand, operands)), guard))
        self._scopes.pop()

    def _declare(self, parts: list[Any]) -> None:
        directives = [str(each) for each in parts if isinstance(each, str)]
        if ".shared" in directives:
            raise UnmodelledError("it uses shared memory")
        if ".param" in directives:
            raise UnmodelledError("it calls a function")
        bits, serial = _bits(directives), next(self._serials)
        for name, extent, initial in (each.children for each in _trees(parts)):
            count = _number(extent.children[0]).value if extent else 1
            if ".reg" in directives:
                self._scopes[-1][f"{name}<>" if extent else name] = Register(f"{name}#{serial}", bits)
                continue
            space = next((each[1:] for each in directives if each in (".local", ".const", ".global")), None)
            if space is None or bits < 8 or not 0 <= count * bits // 8 <= _MAX_VARIABLE_BYTES:
                raise UnmodelledError(f"its PTX declares {' '.join(directives)} {name}")
            values = [_number(each).value % 2**bits for each in initial.children[:count]] if initial else []
            content = b"".join(each.to_bytes(bits // 8, "little") for each in values)
            self._scopes[-1][name] = unique = f"{name}#{serial}"
            self.kernel.variables[unique] = Variable(space, count * bits // 8, None if space == "local" else content)

    def _operand(self, node: Any) -> Any:
        if isinstance(node, lark.Token):
            return _number(node) if node.type == "NUMBER" else self._resolve(str(node))
        parts = [each and self._operand(each) for each in node.children]
        if node.data == "address":
            return Address(parts[0], parts[1].value if parts[1] else 0)
        if node.data == "negated":
            if not isinstance(parts[0], Register):
                raise UnmodelledError(f"its PTX negates {node.children[0]}")
            return Register(parts[0].name, parts[0].bits, negated=True)
        return tuple(parts)

    def _resolve(self, name: str) -> Any:
        stem = name.rstrip("0123456789")
        for scope in reversed(self._scopes):
            if name in scope:
                return scope[name]
            if family := scope.get(f"{stem}<>"):
                return Register(f"{family.name}#{name[len(stem) :]}", family.bits)
        return name
