"""Parses one kernel into a flat list of instructions, with calls inlined and the names of nested scopes made unique."""

import itertools
import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from typing import Any

import lark

from harness.ptx.errors import UnmodelledError, malformed

_MAX_VARIABLE_BYTES = 1 << 20
_MAX_INSTRUCTIONS = 1 << 20
_SPACES = {".local": "local", ".param": "local", ".const": "const", ".global": "const", ".shared": "shared"}
# What stands for a function of the CUDA runtime. Printing changes no buffer.
_EXTERNAL = {"vprintf": [], "__assertfail": ["trap"]}


@dataclass(frozen=True)
class Number:
    """`bits` is the width of a floating-point literal, whose `value` is its bit pattern, and 0 for an integer."""

    value: int
    bits: int = 0


@dataclass(frozen=True)
class Register:
    """`negated` is logical for a predicate, and else flips a float's sign."""

    name: str
    bits: int
    negated: bool = False


@dataclass(frozen=True)
class Address:
    """With `coordinates`, it is that of a tensor map."""

    base: Any
    offset: int
    coordinates: tuple[Any, ...] | None = None


def registers_in(operand: Any) -> Iterator[str]:
    if isinstance(operand, Register):
        yield operand.name
    elif isinstance(operand, Address):
        yield from registers_in((operand.base, operand.coordinates))
    elif isinstance(operand, tuple):
        yield from (name for each in operand for name in registers_in(each))


@dataclass(frozen=True)
class Instruction:
    """An operand is a Number, a Register, an Address, a tuple of operands, or any other name as a string."""

    opcode: str
    operands: tuple[Any, ...]
    guard: Any = None
    line: int = 1

    @cached_property
    def writes(self) -> list[str]:
        only_reads = re.match(r"bar(rier)?\.(?!.*red)|nanosleep", self.opcode)
        return [] if only_reads else [*registers_in(tuple(x for x in self.operands[:1] if not isinstance(x, Address)))]

    @cached_property
    def reads(self) -> list[str]:
        return list(registers_in((self.guard, self.operands[bool(self.writes) :])))


@dataclass(frozen=True)
class Variable:
    """Dynamic shared memory has no `size`. `space` is local, shared, or const for all that the module brings."""

    space: str
    size: int | None
    alignment: int
    content: bytes = b""


@dataclass
class Kernel:
    text: str
    parameters: dict[str, Variable] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    facts: dict[Any, Any] = field(default_factory=dict)

    def fact[T](self, find: Callable[["Kernel"], T]) -> T:
        """Something about its code, worked out once."""
        if find not in self.facts:
            self.facts[find] = find(self)
        return self.facts[find]  # type: ignore[no-any-return]

    def quote(self, position: int) -> str:
        """The line of source that an instruction came from, if the PTX says, or else the instruction."""
        lines = self.text.split("\n")[: self.instructions[position].line]
        places = (line.partition("//@")[2].strip() for line in reversed(lines) if "//@" in line)
        return next(places, "") or f"PTX instruction {position}: {' '.join(lines[-1].split())[:100]}"


@cache
def _parser() -> lark.Lark:
    return lark.Lark.open_from_package("harness.ptx", "grammar.lark", parser="lalr", lexer="basic")


@lru_cache(16)
def parse(text: str) -> Kernel:
    """Tests launch one kernel many times."""
    try:
        reader = _Reader(text)
        reader.read(_parser().parse(text).children)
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


def _variable(directives: list[str], space: str, extent: Any, initial: Any = None) -> Variable:
    width, (length,) = _bits(directives) // 8, extent.children if extent else ["1"]
    stated = [_number(after).value for before, after in itertools.pairwise(directives) if before == ".align"]
    size, alignment = _number(length).value * width if length else None, next(iter(stated), width)
    is_sized = space == "shared" if size is None else 0 <= size <= _MAX_VARIABLE_BYTES
    if not (width and is_sized and 0 < alignment <= _MAX_VARIABLE_BYTES and alignment.bit_count() == 1):
        raise UnmodelledError(f"its PTX declares {' '.join(directives)}")
    values = [_number(each).value % 256**width for each in initial.children] if initial else []
    return Variable(space, size, alignment, b"".join(each.to_bytes(width, "little") for each in values)[:size])


def _split(node: Any) -> tuple[list[str], list[Any]]:
    """Its tokens, and the rest."""
    tokens = [str(each) for each in node.children if isinstance(each, str)]
    return tokens, [each for each in node.children if not isinstance(each, str)]


class _Reader:
    def __init__(self, text: str) -> None:
        self.kernel = Kernel(text)
        self._serials = itertools.count()
        self._scopes: list[dict[str, Any]] = [{}]
        self._functions: dict[str, list[Any]] = {}
        # The label that `ret` goes to, in each function that is being inlined.
        self._returns: list[str] = []
        self._used: set[Any] = set()

    def read(self, module: list[Any]) -> None:
        for node in module[:-1]:
            tokens, parts = _split(node)
            if node.data == "declaration":
                self._declare(node)
            elif parts[-1] and parts[-1].data == "block":
                self._functions[tokens[-1]] = parts
        parameters, *_, body = _split(module[-1])[1]
        for (*directives, name), (length,) in map(_split, parameters.children if parameters else ()):
            # After .ptr, an alignment is that of what the parameter points to.
            own = directives[: directives.index(".ptr")] if ".ptr" in directives else directives
            self.kernel.parameters[name] = _variable(own, "const", length)
        self._block(body)
        # As ptxas lays out shared memory: the kernel's own variables, then the module's, and none that is not used.
        variables = self.kernel.variables
        self.kernel.variables = {
            name: variables[name]
            for name in sorted(variables, key=lambda name: name in self._scopes[0].values())
            if name in self._used or variables[name].space != "shared"
        }

    def _block(self, block: Any) -> None:
        serial = next(self._serials)
        self._scopes.append(
            {each.children[0]: f"{each.children[0]}#{serial}" for each in block.children if each.data == "label"}
        )
        for node in block.children:
            if node.data == "block":
                self._block(node)
            elif node.data == "declaration":
                self._declare(node)
            elif node.data == "label":
                self.kernel.labels[f"{node.children[0]}#{serial}"] = len(self.kernel.instructions)
            elif node.data == "instruction":
                self._instruction(*node.children)
        self._scopes.pop()

    def _instruction(self, guard: Any, name: Any, *rest: Any) -> None:
        suffixes = [each for each in rest if getattr(each, "type", None) == "DIRECTIVE"]
        operands = tuple(map(self._operand, rest[len(suffixes) :]))
        each = Instruction("".join([name, *suffixes]), operands, guard and self._operand(guard.children[0]), name.line)
        if len(self.kernel.instructions) > _MAX_INSTRUCTIONS:
            raise UnmodelledError("its PTX is too long")
        if each.opcode in ("call", "call.uni"):
            self._inline(each)
        elif each.opcode in ("ret", "ret.uni") and self._returns:
            self.kernel.instructions.append(replace(each, opcode="bra", operands=(self._returns[-1],)))
        else:
            self.kernel.instructions.append(each)

    def _inline(self, call: Instruction) -> None:
        name = next((each for each in call.operands if isinstance(each, str)), "")
        if name in _EXTERNAL:
            self.kernel.instructions += [replace(call, opcode=opcode, operands=()) for opcode in _EXTERNAL[name]]
            return
        end = f"return#{name}#{next(self._serials)}"
        if name not in self._functions or any(each.split("#")[1] == name for each in self._returns):
            raise UnmodelledError(f"it calls {name or 'a function'} through a pointer, from a library or recursively")
        results, parameters, *_, body = self._functions[name]
        names = [_split(each)[0][-1] for group in (results, parameters) if group for each in group.children]
        given = [each for group in call.operands if isinstance(group, tuple) for each in group]
        if len(names) != len(given) or not all(isinstance(each, str) for each in given):
            raise malformed("call")
        if isinstance(call.guard, Register):
            skip = replace(call.guard, negated=not call.guard.negated)
            self.kernel.instructions.append(Instruction("bra", (end,), skip, call.line))
        outer, self._scopes = self._scopes, [self._scopes[0], dict(zip(names, given, strict=True))]
        self._returns.append(end)
        self._block(body)
        self._scopes, self.kernel.labels[self._returns.pop()] = outer, len(self.kernel.instructions)

    def _declare(self, node: Any) -> None:
        (directives, variables), serial = _split(node), next(self._serials)
        space = next((_SPACES[each] for each in directives if each in _SPACES), None)
        for name, extent, initial in (each.children for each in variables):
            unique = f"{name}#{serial}"
            if ".reg" in directives and (size := next((each for each in directives if each in (".v2", ".v4")), "")):
                bits = _bits([each for each in directives if each != size])
                parts = {f"{name}.{letter}": Register(f"{unique}.{letter}", bits) for letter in "xyzw"[: int(size[2])]}
                self._scopes[-1] |= {**parts, name: tuple(parts.values())}
            elif ".reg" in directives:
                self._scopes[-1][f"{name}<>" if extent else name] = Register(unique, _bits(directives))
            elif space is None:
                raise UnmodelledError(f"its PTX declares {' '.join(directives)} {name}")
            else:
                self._scopes[-1][name] = unique
                self.kernel.variables[unique] = _variable(directives, space, extent, initial)

    def _operand(self, node: Any) -> Any:
        if isinstance(node, lark.Token):
            return _number(node) if node.type == "NUMBER" else self._resolve(str(node))
        parts = [each and self._operand(each) for each in node.children]
        if node.data == "address":
            return Address(parts[0], parts[1].value if parts[1] else 0, parts[2])
        if node.data == "negated":
            if not isinstance(parts[0], Register):
                raise UnmodelledError(f"its PTX negates {node.children[0]}")
            return Register(parts[0].name, parts[0].bits, negated=True)
        return tuple(parts)

    def _resolve(self, name: str) -> Any:
        stem = name.rstrip("0123456789")
        for scope in reversed(self._scopes):
            if name in scope:
                self._used.add(scope[name])
                return scope[name]
            if family := scope.get(f"{stem}<>"):
                return Register(f"{family.name}#{name[len(stem) :]}", family.bits)
        return name
