"""A kernel as it is being written. Whatever is added stays only if the whole still has one result."""

import copy
import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from msgspec.structs import replace

from harness.generate.kernel import GeneratedKernel, Parameter
from harness.numerics import FORMATS
from harness.sequential import UndefinedError

Shape = tuple[int, ...]
_MOST_VISITS = 12


class UnfitError(Exception):
    """A feature has no place here."""


def need(holds: object) -> None:
    if not holds:
        raise UnfitError


@dataclass(frozen=True)
class Index:
    """An expression whose values lie in `range(extent)`."""

    text: str
    extent: int

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Tile:
    """A buffer or a part of one. Each of its `axes` is one index, or the start and length of a slice."""

    name: str
    scope: str
    dtype: str
    axes: tuple[str | tuple[str, int], ...]
    is_whole: bool = False

    @property
    def shape(self) -> Shape:
        return tuple(each[1] for each in self.axes if isinstance(each, tuple))

    def __str__(self) -> str:
        if self.is_whole:
            return self.name
        parts = (each if isinstance(each, str) else f"{each[0]}:{plus(*each)}" for each in self.axes)
        return f"{self.name}[{', '.join(parts)}]"

    def beside(self, other: "Tile") -> str:
        """As a side of a copy, by its corner alone where the `other` side gives its shape."""
        if self.is_whole or not other.is_whole or (self.scope, self.shape) != ("global", other.shape):
            return str(self)
        is_last = all(isinstance(each, tuple) for each in self.axes[-len(self.shape) :])
        return self.at([0] * len(self.shape)) if is_last and other.scope != "global" else str(self)

    def at(self, indices: Sequence[object]) -> str:
        """One element."""
        return str(self.within([str(each) for each in indices]))

    def within(self, axes: Sequence[str | tuple[str, int]]) -> "Tile":
        given, made = iter(axes), list[str | tuple[str, int]]()
        for own in self.axes:
            if isinstance(own, str):
                made.append(own)
            else:
                part = next(given)
                made.append(plus(own[0], part) if isinstance(part, str) else (plus(own[0], part[0]), part[1]))
        return Tile(self.name, self.scope, self.dtype, tuple(made))


def plus(a: str, b: object) -> str:
    b = str(b)
    if a.isdecimal() and b.isdecimal():
        return str(int(a) + int(b))
    return b if a == "0" else a if b == "0" else f"{a} + ({b})"


def whole(name: str, scope: str, dtype: str, shape: Shape) -> Tile:
    return Tile(name, scope, dtype, tuple(("0", each) for each in shape), is_whole=True)


@dataclass
class Style:
    """What one kernel draws once, so that its features meet on like tiles."""

    is_for_cpu: bool
    threads: int
    grid: Shape
    # With any, so many blocks take the grid's places in turns, in groups of that size.
    persistent: tuple[int, int] | None
    rows: int
    columns: int
    dtypes: list[str]
    scopes: list[str]
    # The largest input, and whether floats have fractions.
    reach: int
    divisor: int
    # The chance that a tensor ends inside its last tile, that an extent is hidden, and that its rows have gaps.
    ragged: float
    dynamic: float
    strided: float
    # The chance of each table's entries, most of which is 0.
    weights: dict[object, float] = field(default_factory=dict)


@dataclass
class _Text:
    parameters: list[Parameter] = field(default_factory=list)
    allocations: list[str] = field(default_factory=list)
    loads: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    switches: list[str] = field(default_factory=list)
    tiles: list[Tile] = field(default_factory=list)


@dataclass
class Scope:
    """`counters` together tell one visit of a place from another. `names` are numbers, each with its dtype."""

    depth: int = 1
    counters: tuple[Index, ...] = ()
    indices: tuple[Index, ...] = ()
    names: tuple[tuple[str, str], ...] = ()
    # Those of a Parallel loop or the thread's number, where code runs for each.
    lanes: tuple[Index, ...] = ()
    is_parallel: bool = False
    is_in_group: bool = False
    is_pipelined: bool = False


class Draft:
    def __init__(self, chance: random.Random, style: Style) -> None:
        self.random, self.style, self.text, self._names = chance, style, _Text(), 0
        self._block = tuple(map(Index, ("bx", "by", "bz"), style.grid)) if style.grid != (1,) else ()
        self.scope = Scope(counters=self._block, indices=self._block)

    def maybe(self, chance: float) -> bool:
        return self.random.random() < chance

    def pick[T](self, choices: Sequence[T]) -> T:
        need(choices)
        return self.random.choice(choices)

    def favoured[T](self, table: dict[T, float], share: float) -> T:
        """By weight, among that `share` of the table which this kernel has drawn."""
        weights = self.style.weights
        for entry, weight in table.items():
            if entry not in weights:
                weights[entry] = weight * (self.random.uniform(0.3, 1) if self.maybe(share) else 1e-4)
        return self.random.choices(list(table), [weights[each] for each in table])[0]

    def name(self, stem: str) -> str:
        self._names += 1
        return f"{stem}{self._names}"

    def line(self, text: str) -> None:
        self.text.lines.append("    " * self.scope.depth + text)

    @contextmanager
    def block(self, head: str, *, counters: Sequence[Index] = (), **changes: object) -> Iterator[None]:
        outer, known = self.scope, len(self.text.tiles)
        self.line(head)
        self.scope = copy.copy(outer)
        vars(self.scope).update(changes, depth=outer.depth + 1)
        self.scope.counters += tuple(counters)
        self.scope.indices += tuple(counters)
        need(math.prod(each.extent for each in self.scope.counters) <= _MOST_VISITS)
        # So that it parses while it is empty.
        self.line("pass")
        at = len(self.text.lines)
        yield
        need(len(self.text.lines) > at)
        del self.text.lines[at - 1]
        # A workspace is indexed by the counters, and a fragment stays with its warp groups.
        ending = ("global", "fragment") if "is_in_group" in changes else ("global",)
        self.text.tiles[known:] = [each for each in self.text.tiles[known:] if each.scope not in ending]
        self.scope = outer

    def kernel(self) -> GeneratedKernel:
        style, text = self.style, self.text
        declarations = [f"    {each}" for each in text.allocations]
        work = [*(f"    {each}" for each in text.loads), *text.lines]
        grid, names = ", ".join(map(str, style.grid)), ", ".join(map(str, self._block))
        if style.persistent:
            blocks, group = style.persistent
            head = f"with T.Kernel({blocks}, threads={style.threads}) as block:"
            loop = f"for {names} in T.Persistent([{grid}], {blocks}, block, {group}):"
            work = [f"    {each}" for each in (loop, *work)]
        else:
            head = f"with T.Kernel({grid}, threads={style.threads}){f' as ({names})' if names else ''}:"
        switches = tuple(sorted(set(text.switches)))
        return GeneratedKernel(tuple(text.parameters), "\n".join([head, *declarations, *work]), switches)

    def attempt(self, add: Callable[["Draft"], None]) -> bool:
        before = _Text(**{name: list(each) for name, each in vars(self.text).items()}), copy.copy(self.scope)
        try:
            add(self)
            self.kernel().meaning()
        except (UnfitError, UndefinedError):
            self.text, self.scope = before
            return False
        return True

    def parameter(self, stem: str, shape: Shape, dtype: str, reach: int | None = None) -> Tile:
        form, reach = FORMATS[dtype], self.style.reach if reach is None else reach
        high = int(min(reach, form.max, 2 ** (min(form.mantissa, 20) + 1) if form.is_float else reach))
        divisor = self.style.divisor if form.is_float and form.bits > 8 else 1
        low = -high if form.signed and self.maybe(0.7) else 0
        name = self.name(stem)
        self.text.parameters.append(Parameter(name, shape, dtype, low, high, self._names, divisor))
        return whole(name, "global", dtype, shape)

    def scalar(self, low: int, high: int) -> str:
        """An argument, which the compiler cannot know."""
        value = self.random.randint(low, high)
        self.text.parameters.append(Parameter(name := self.name("n"), (), "int32", value, value))
        return name

    def window(self, stem: str, shape: Shape, dtype: str, counters: Sequence[Index], reach: int | None = None) -> Tile:
        """A part of a new tensor for each value of the counters: stacked, side by side, or inside a margin."""
        stacked, axes, extents = list(counters), [("0", each) for each in shape], list(shape)
        if stacked and shape and self.maybe(0.4):
            counter, axis = stacked.pop(), self.random.randrange(len(shape))
            axes[axis], extents[axis] = (f"({counter}) * {shape[axis]}", shape[axis]), shape[axis] * counter.extent
        elif shape and self.maybe(0.15):
            axis, margin = self.random.randrange(len(shape)), self.pick([1, 3, 4, 8, 16])
            axes[axis], extents[axis] = (self.pick(["0", str(margin)]), shape[axis]), shape[axis] + margin
        tensor = self.parameter(stem, (*(each.extent for each in stacked), *extents) or (1,), dtype, reach)
        # What a workspace lost past its end would be missed later.
        made = self.text.parameters[-1] = self._varied(self.text.parameters[-1], () if stem == "G" else shape)
        if tensor.shape == shape and made.dynamic_axis is None and not made.uncut_shape:
            return tensor
        return Tile(tensor.name, "global", dtype, (*map(str, stacked), *axes) or ("0",))

    def _varied(self, tensor: Parameter, last_tile: Shape) -> Parameter:
        style, shape = self.style, list(tensor.shape)
        if last_tile and self.maybe(style.ragged):
            axis = -self.random.randint(1, len(last_tile))
            length = last_tile[axis]
            shape[axis] -= self.pick([1, 8, length // 2, self.random.randrange(length)]) % length
            tensor = tensor.cut_to(tuple(shape), tensor.shape)
        if self.maybe(style.dynamic):
            hidden = replace(tensor, dynamic_axis=self.random.randrange(len(shape)))
            return tensor if hidden.hides_an_odd_pitch else hidden
        if len(shape) > 1 and self.maybe(style.strided):
            return replace(tensor, gap=self.pick([1, 4, 8, 16, 64]))
        return tensor

    def source(self, shape: Shape, dtype: str, reach: int | None = None) -> Tile:
        counters = [each for each in self.scope.counters if each not in self.scope.lanes and self.maybe(0.8)]
        return self.window("A", shape, dtype, counters, reach)

    def output(self, shape: Shape, dtype: str) -> Tile:
        """No other visit writes it."""
        return self.window("C", shape, dtype, self.scope.counters, reach=3)
