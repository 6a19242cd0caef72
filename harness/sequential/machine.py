"""Runs a kernel's statements, one block after the other."""

import ast
import itertools
import math
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.numerics import Array, format_of, widen
from harness.sequential.expressions import Evaluator, Names, name_of
from harness.sequential.grids import as_grid, blocks_of, targets_of
from harness.sequential.lanes import Lanes
from harness.sequential.memory import Buffer, Region
from harness.sequential.operations import ANNOTATIONS, HINTS
from harness.sequential.values import UndefinedError, Value, exact, literal, require

_MOST_STATEMENTS = 5_000
_MOST_LANES = 2**16
_WARP_GROUP = 128
_RANGES = ("range", "T.serial", "T.Serial", "T.unroll", "T.vectorized", "T.Pipelined")

Traits = dict[ast.stmt, set[str]]


@dataclass(frozen=True)
class Meaning:
    """The parameters that the kernel has written, and for each statement that ran, what it did.

    `unread` are the statements that fill a tile which no other reads.
    """

    outputs: dict[str, Array]
    traits: Traits
    unread: set[ast.stmt]


def meaning_of(kernel: ast.FunctionDef, arguments: Sequence[Any]) -> Meaning:
    """Raises UndefinedError unless every order of threads and of arithmetic gives this result."""
    require(len(arguments) == len(kernel.args.args), "the inputs are not one for each parameter")
    names = {each.arg: _given(value) for each, value in zip(kernel.args.args, arguments, strict=True)}
    buffers = {name: each.buffer for name, each in names.items() if isinstance(each, Region)}
    traits: Traits = defaultdict(set)
    writers, readers = defaultdict[object, set[ast.stmt]](set), defaultdict[object, set[ast.stmt]](set)
    with np.errstate(all="ignore"):
        for launch in map(as_grid, kernel.body):
            for buffer in buffers.values():
                buffer.by_blocks.clear()
            for number, (threads, place) in enumerate(blocks_of(launch)):
                lanes = Lanes(number, threads, list(buffers.values()))
                indices: dict[str, Value | Region] = {
                    name: Value(np.array(float(at)), "int32") for name, at in place.items()
                }
                lanes.barrier("global")
                _Block(lanes, ChainMap(indices, names), traits).run(launch.body)
                for buffer in lanes.buffers[len(buffers) :]:
                    writers[buffer.allocation] |= buffer.writers
                    readers[buffer.allocation] |= buffer.readers
    unread = {each for tile in writers if readers[tile] <= writers[tile] for each in writers[tile]}
    written = {name: each for name, each in buffers.items() if each.writers}
    return Meaning({name: each.data.reshape(each.shape) for name, each in written.items()}, traits, unread)


def _given(value: Any) -> Value | Region:
    if not isinstance(value, np.ndarray):
        return Value(literal(value).data, literal(value).dtype)
    buffer = Buffer("global", format_of(value).name, value.shape)
    buffer.data[:] = exact(widen(value).astype(float), buffer.dtype).ravel()
    return buffer.whole()


def _is_indexed_by(counters: list[str], statement: ast.stmt) -> bool:
    """Whether each turn has an element of its own, and reads no other of that buffer."""
    match statement:
        case ast.Assign([ast.Subscript() as target]) | ast.AugAssign(ast.Subscript() as target):
            buffer, parts = target.value, getattr(target.slice, "elts", [target.slice])
            terms = [each.right if isinstance(getattr(each, "op", None), ast.Add) else each for each in parts]
            loads = [each for each in ast.walk(statement) if isinstance(each, ast.Subscript)]
            elements = {ast.unparse(each) for each in loads if ast.unparse(each.value) == ast.unparse(buffer)}
            return counters[0] in map(ast.unparse, terms) and elements == {ast.unparse(target)}
    return isinstance(statement, ast.Pass)


class _Block(Evaluator):
    def __init__(self, lanes: Lanes, names: Names, traits: Traits) -> None:
        super().__init__(lanes, names)
        self._traits, self._count = traits, 0
        # The lanes that the innermost loop has lost, for good or for this turn, and how many scopes lie outside it.
        self._broken = self._continued = np.zeros(lanes.threads, bool)
        self._outside_loop = 0

    def run(self, statements: list[ast.stmt]) -> None:
        lanes, entered = self.lanes, self.lanes.active
        self.names = self.names.new_child()
        for statement in statements:
            if not (active := entered & ~(self._broken | self._continued)).any():
                break
            with lanes.changed(active=active, statement=statement, traits=self._traits[statement]):
                self._checked(statement)
        self.names = self.names.parents

    def _checked(self, statement: ast.stmt) -> None:
        self._count += 1
        try:
            require(self._count < _MOST_STATEMENTS, "it runs too long")
            self._implied_barrier()
            self._execute(statement)
        except UndefinedError as error:
            error.statement = error.statement or statement
            raise
        except (TypeError, ValueError, AttributeError, IndexError, KeyError) as cause:
            # An operation has been given arguments of another kind or shape than it takes.
            misuse = UndefinedError(f"{type(cause).__name__}: {cause}")
            misuse.statement = statement
            raise misuse from None

    def _implied_barrier(self) -> None:
        if self.lanes.are_together:
            self.lanes.barrier("shared", "fragment", "reducer")

    def _execute(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Pass():
                pass
            case ast.Expr(ast.Call() as call):
                if name_of(call) not in ANNOTATIONS:
                    self.evaluate(call)
            case ast.Assign([target], value):
                self._assign(target, self.evaluate(value))
            case ast.AugAssign(target, operator, value):
                self._assign(target, self.apply(type(operator).__name__, [self.number(target), self.number(value)]))
            case ast.If(test, chosen, other):
                holds = self.condition(test)
                for body, active in ((chosen, holds), (other, self.lanes.active & ~holds)):
                    with self.lanes.changed(active=active):
                        self.run(body)
            case ast.For(target, ast.Call() as call, body, []):
                self._for(targets_of(target), call, body)
            case ast.While(test, body, []):
                self._loop(self._while(test), body)
            case ast.Break():
                require(self._outside_loop, "it leaves a Parallel loop")
                self._broken = self._broken | self.lanes.active
            case ast.Continue():
                require(self._outside_loop, "it leaves a Parallel loop")
                self._continued = self._continued | self.lanes.active
            case ast.With([ast.withitem(ast.Call(ast.Attribute(_, "ws"), groups))], body):
                self._warp_groups(list(map(self.whole_number, groups)), body)
            case _:
                raise UndefinedError("this kind of statement is not known")

    def _assign(self, target: ast.expr, value: Any) -> None:
        old = self.names.get(target.id) if isinstance(target, ast.Name) else None
        if not isinstance(target, ast.Name) or (isinstance(old, Region) and isinstance(value, Value)):
            place = self.place(target)
            require(place.by_lane and len(place.shape) == 1, "a number is assigned to a tile")
            require(place.buffer.scope != "reducer", "a reducer is assigned to")
            if value.is_literal:
                exact(value.data, place.dtype)
            self.lanes.store(place, value.data, value.dtype)
        elif old is None or target.id in self.names.maps[0]:
            require(isinstance(value, Value | Region), "a name is bound to no number or buffer")
            self.names[target.id] = value
        else:
            self._rebind(target.id, old, value)

    def _rebind(self, name: str, old: Any, value: Value) -> None:
        """Of a name from an outer scope, as Python does. TileLang says that a loop carries only a `T.alloc_var`."""
        depth = next(number for number, scope in enumerate(self.names.maps) if name in scope)
        outside = max(self._outside_loop, self.lanes.depth)
        require(len(self.names.maps) - depth > outside, "a loop carries a name")
        require(isinstance(old, Value) and isinstance(value, Value), "a buffer's name is bound again")
        require(value.is_literal or value.dtype == old.dtype, "a name changes its type")
        data = np.where(self.lanes.active, exact(value.data, old.dtype, self.lanes.active), old.data)
        self.names.maps[depth][name] = Value(data, old.dtype)

    def _for(self, targets: list[str], call: ast.Call, body: list[ast.stmt]) -> None:
        name = name_of(call)
        require(all(each.arg in HINTS for each in call.keywords), "an option of the loop is not known")
        if name == "T.Parallel":
            self._parallel(targets, list(map(self.whole_number, call.args)), body)
        elif name == "T.grid":
            places = np.ndindex(*map(self.whole_number, call.args))
            self._loop(self._turns(targets, ((self.lanes.active, each) for each in places)), body)
        else:
            require(name in _RANGES, f"{name} is not known")
            require(name != "T.vectorized" or all(_is_indexed_by(targets, each) for each in body), "turns may collide")
            steps = self._steps(*map(self.number, call.args[: 2 if name == "T.Pipelined" else 3]))
            self._loop(self._turns(targets, steps), body, name)

    def _steps(self, first: Value, second: Value | None = None, by: Value | None = None) -> Iterator[Any]:
        start, stop = (literal(0), first) if second is None else (first, second)
        step, active = 1 if by is None else self.lanes.uniform(by), self.lanes.active
        require(step and not (start.is_float or stop.is_float), "a loop has no whole steps")
        for turn in itertools.count():
            at = start.data + turn * step
            yield active & ((at < stop.data) if step > 0 else (at > stop.data)), [at]

    def _turns(self, targets: list[str], turns: Iterator[Any]) -> Iterator[tuple[Array, dict[str, Value | Region]]]:
        for active, place in turns:
            yield active, {name: Value(np.asarray(at, float), "int32") for name, at in zip(targets, place, strict=True)}

    def _while(self, test: ast.expr) -> Iterator[tuple[Array, dict[str, Value | Region]]]:
        active = self.lanes.active
        while (active := active & ~self._broken).any():
            with self.lanes.changed(active=active):
                self._implied_barrier()
                active = self.condition(test)
            yield active, {}

    def _loop(self, turns: Iterator[Any], body: list[ast.stmt], kind: str = "") -> None:
        with self._inside_loop(len(self.names.maps)):
            for active, indices in turns:
                if not (active & ~self._broken).any():
                    break
                self._continued, self.names = np.zeros_like(active), self.names.new_child(indices)
                # The turns of a vectorized loop are done at once, so they must be as independent as threads are.
                owners = self.lanes.strangers(active.size) if kind == "T.vectorized" else self.lanes.owners
                turn = set() if kind == "T.Pipelined" else self.lanes.turn
                with self.lanes.changed(active=active, owners=owners, turn=turn):
                    self.run(body)
                self.names = self.names.parents

    @contextmanager
    def _inside_loop(self, outside: int) -> Iterator[None]:
        before = self._broken, self._continued, self._outside_loop
        self._broken = self._continued = np.zeros_like(self.lanes.active)
        self._outside_loop = outside
        yield
        self._broken, self._continued, self._outside_loop = before

    def _parallel(self, targets: list[str], extents: list[int], body: list[ast.stmt]) -> None:
        lanes, count, outer = self.lanes, math.prod(extents), self.names
        require(lanes.are_together, "only some threads reach a Parallel loop")
        require(min(extents) > 0 and count <= _MOST_LANES, "a Parallel loop is empty or too large")
        used = {each.id for statement in body for each in ast.walk(statement) if isinstance(each, ast.Name)}
        seen = {name: outer[name] for name in used if name in outer}
        seen |= {
            name: Value(np.array(lanes.uniform(each)), each.dtype, each.is_literal)
            for name, each in seen.items()
            if isinstance(each, Value)
        }
        has_layout = any(isinstance(each, Region) and each.buffer.scope == "fragment" for each in seen.values())
        # With one iteration for each thread and no fragment to say otherwise, thread i has iteration i.
        owners = np.flatnonzero(lanes.team) if extents == [lanes.team.sum()] and not has_layout else None
        places = np.indices(extents, float).reshape(len(extents), -1)
        self.names = ChainMap({name: Value(at, "int32") for name, at in zip(targets, places, strict=True)}, seen)
        owners = lanes.strangers(count) if owners is None else owners
        with lanes.changed(active=np.ones(count, bool), owners=owners, depth=1), self._inside_loop(0):
            self.run(body)
        self.names = outer

    def _warp_groups(self, groups: list[int], body: list[ast.stmt]) -> None:
        lanes = self.lanes
        team = np.isin(np.arange(lanes.threads) // _WARP_GROUP, groups)
        require(lanes.are_together and lanes.team.all(), "only some threads reach a choice of warp groups")
        require(team.sum() == _WARP_GROUP * len(groups), "it names a warp group that is not there")
        with lanes.changed(active=team, team=team):
            self.run(body)
