"""A generated kernel as data, as source, and as a cell."""

import ast
import linecache
import math
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from harness import inputs
from harness.core import Cell, Record, Target, digest
from harness.core.tolerance import Tolerance
from harness.numerics import FORMATS, Array, convert, widen
from harness.sequential import Meaning, SequentialReference, meaning_of

_WIDTH = 120
# Fields of a Parameter, with their values in a plain one.
ODDITIES: dict[str, object] = {"dynamic_axis": None, "gap": 0, "uncut_shape": ()}


class Parameter(Record, frozen=True):
    """Whole numbers from `low` to `high`, over `divisor`. With no shape it is the scalar `low`.

    The extent of its `dynamic_axis` is hidden from the compiler. With a `gap`, so many elements lie between its rows.
    One that ends inside a tile has the `uncut_shape` that would hold it.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    low: int
    high: int
    seed: int = 0
    divisor: int = 1
    is_output: bool = False
    dynamic_axis: int | None = None
    gap: int = 0
    uncut_shape: tuple[int, ...] = ()

    @property
    def oddities(self) -> list[str]:
        return [name for name, plain in ODDITIES.items() if getattr(self, name) != plain]

    @property
    def hides_an_odd_pitch(self) -> bool:
        """TileLang takes a hidden pitch to suit TMA, and its launcher refuses any other."""
        is_hidden = self.dynamic_axis is not None and len(self.shape) > 1
        return is_hidden and self.shape[-1] * FORMATS[self.dtype].bits % 128 != 0

    def cut_to(self, shape: tuple[int, ...], uncut: tuple[int, ...]) -> "Parameter":
        uncut = tuple(map(max, shape, uncut))
        return replace(self, shape=shape, uncut_shape=() if uncut == shape else uncut)

    def without(self, oddity: str) -> "Parameter":
        shape = self.uncut_shape if oddity == "uncut_shape" else self.shape
        return replace(self, shape=shape, **{oddity: ODDITIES[oddity]})

    @property
    def declaration(self) -> str:
        if not self.shape:
            return f"{self.name}: T.int32"
        if self.gap:
            pitched = *self.shape[:-1], self.shape[-1] + self.gap
            strides = tuple(math.prod(pitched[axis + 1 :]) for axis in range(len(pitched)))
            return f'{self.name}: T.StridedTensor({self.shape}, {strides}, "{self.dtype}")'
        extents = list(map(str, self.shape))
        if self.dynamic_axis is not None:
            extents[self.dynamic_axis] = f'T.dynamic("of_{self.name}")'
        return f'{self.name}: T.Tensor(({", ".join(extents)}{"," * (len(extents) == 1)}), "{self.dtype}")'

    @property
    def source(self) -> str:
        if not self.shape:
            return str(self.low)
        seed = f", seed={self.seed}" if self.seed else ""
        text = f'inputs.integers({self.shape}, "{self.dtype}", {self.low}, {self.high}{seed})'
        if self.divisor != 1:
            text = f'({text} / {self.divisor}).astype("{self.dtype}")'
        return f"inputs.inout({text})" if self.is_output else text


@lru_cache(256)
def _values(given: Parameter) -> Array | int:
    """What its `source` gives."""
    if not given.shape:
        return given.low
    drawn = inputs.integers(given.shape, given.dtype, given.low, given.high, seed=given.seed)
    return drawn if given.divisor == 1 else convert(widen(drawn) / given.divisor, given.dtype)


class GeneratedKernel(Record, frozen=True):
    """`body` is its `with T.Kernel` statement, and `switches` are the pass configs that it turns on."""

    parameters: tuple[Parameter, ...]
    body: str
    switches: tuple[str, ...] = ()

    @property
    def lines(self) -> int:
        """Of the kernel, with its first."""
        return 1 + len(self.body.splitlines())

    @property
    def size(self) -> tuple[int, ...]:
        """What shrinking lowers."""
        nodes = list(ast.walk(ast.parse(self.body)))
        numbers = [each.value for each in nodes if isinstance(each, ast.Constant) and isinstance(each.value, int)]
        oddities = sum(len(each.oddities) for each in self.parameters)
        return self.lines, len(nodes) + len(self.switches) + oddities, sum(numbers)

    def tree(self) -> ast.FunctionDef:
        heads = (each.declaration if each.oddities else each.name for each in self.parameters)
        (function,) = ast.parse(f"def main({', '.join(heads)}): pass").body
        assert isinstance(function, ast.FunctionDef)
        function.body = ast.parse(self.body).body
        return function

    @property
    def arguments(self) -> list[Array | int]:
        return list(map(_values, self.parameters))

    def meaning(self) -> Meaning:
        return meaning_of(self.tree(), self.arguments)

    def builder_source(self, name: str) -> str:
        declarations = [each.declaration for each in self.parameters]
        head = wrapped("def main(", declarations, "):", indent=4)
        imports = "    from tilelang import layout\n" if "layout." in self.body else ""
        configs = f'.with_attr("tilelang_pass_configs", {dict.fromkeys(self.switches, True)})' if self.switches else ""
        body = textwrap.indent(self.body, " " * 8)
        text = f"def {name}():\n    import tilelang.language as T\n{imports}\n    @T.prim_func\n{head}\n{body}\n\n"
        return f"{text}    return main{configs}\n".replace("'", '"')


def wrapped(opening: str, items: list[str], closing: str, *, indent: int) -> str:
    """As a formatter would."""
    margin, joined = " " * indent, ", ".join(items)
    if len(line := f"{margin}{opening}{joined}{closing}") <= _WIDTH:
        return line
    inner = [joined] if indent + 4 + len(joined) <= _WIDTH else [f"{each}," for each in items]
    return "\n".join([margin + opening, *(f"{margin}    {each}" for each in inner), margin + closing])


@dataclass(frozen=True)
class GeneratedOrigin:
    kernel: GeneratedKernel

    @property
    def path(self) -> Path:
        return Path(__file__)

    @property
    def stamp(self) -> str:
        return digest(self.kernel)

    @property
    def revision(self) -> str:
        return self.stamp

    def cell(self, target: Target) -> Cell:
        return _cell(self, target)


@lru_cache(8)
def _cell(origin: GeneratedOrigin, target: Target) -> Cell:
    kernel, builder = origin.kernel, _builder(origin)

    def generator() -> list[Any]:
        return [inputs.inout(_values(each)) if each.is_output else _values(each) for each in kernel.parameters]

    return Cell(
        origin=origin,
        target=target,
        file="generated",
        case=origin.stamp,
        folder=f"generated/{origin.stamp}",
        place=origin.stamp,
        builder=builder,
        generator=generator,
        reference=SequentialReference(builder),
        # Either zero will do.
        tolerance=Tolerance(ulps=0),
        allow_refusal=True,
    )


def _builder(origin: GeneratedOrigin) -> Callable[[], Any]:
    """TileLang reads a kernel's source."""
    text, name, made = origin.kernel.builder_source("builder"), f"<generated {origin.stamp}>", dict[str, Any]()
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    exec(compile(text, name, "exec"), made)
    return made["builder"]  # type: ignore[no-any-return]
