"""Evaluates a kernel's expressions, on all lanes at once."""

import ast
from collections import ChainMap
from typing import Any

import numpy as np

from harness.numerics import FORMATS, Array
from harness.sequential.lanes import Lanes
from harness.sequential.memory import MOST_ELEMENTS, OUTSIDE, Region
from harness.sequential.operations import HINTS, IS_GUARDED, OPERATIONS, TAKES_A_PLACE, every_lane, whole_number
from harness.sequential.values import OPERATORS, Operator, UndefinedError, Value, literal, require

Names = ChainMap[str, Value | Region]
_EITHER = Operator(lambda a, _: a, "bool int float")


def name_of(call: ast.Call) -> str:
    match call.func:
        case ast.Attribute(ast.Name("T"), name):
            return f"T.{name}"
        case ast.Name(name):
            return name
    raise UndefinedError(f"{ast.unparse(call.func)} is not known")


class Evaluator:
    def __init__(self, lanes: Lanes, names: Names) -> None:
        self.lanes, self.names = lanes, names

    def number(self, node: ast.expr) -> Value:
        found = self.evaluate(node)
        require(isinstance(found, Value), "a tile stands for a number")
        return found  # type: ignore[no-any-return]

    def whole_number(self, node: ast.expr) -> int:
        return whole_number(self.lanes, self.number(node))

    def condition(self, node: ast.expr) -> Array:
        """The active lanes for which it holds."""
        value = self.number(node)
        require(value.dtype == "bool", "a number stands for a condition")
        return np.asarray(self.lanes.active & (value.data != 0))

    def place(self, node: ast.expr) -> Region:
        """A tile, a part of one, or for each lane an element or a part."""
        whole = self.names.get(node.id) if isinstance(node, ast.Name) else None
        if isinstance(node, ast.Subscript):
            return self._part(self.place(node.value), node.slice)
        if not isinstance(whole, Region):
            raise UndefinedError(f"{ast.unparse(node)} is no buffer")
        if whole.buffer.scope == "var":
            return every_lane(self.lanes, Region(whole.buffer, np.array(0)))
        return whole

    def _part(self, whole: Region, index: ast.expr, like: tuple[int, ...] = ()) -> Region:
        """With a shape that it is `like`, the last indices are its corner."""
        parts = index.elts if isinstance(index, ast.Tuple) else [index]
        require(len(parts) == len(whole.shape) and not whole.by_lane, "it has the wrong number of indices")
        is_tensor = whole.buffer.scope == "global" and whole.shape == whole.buffer.shape
        starts, lengths, overhangs = [], [], []
        for part, extent, implied in zip(parts, whole.shape, (0,) * (len(parts) - len(like)) + like, strict=True):
            start, length = (self.number(part), implied) if implied else self._span(part, extent)
            require(FORMATS[start.dtype].kind == "int", "an index is no whole number")
            last = self._last_start(start, length, extent) if is_tensor else extent - (length or 1)
            is_allowed = (start.data >= 0) & (start.data <= last)
            require(is_allowed | ~self.lanes.active, "an index is out of range")
            starts.append(np.where(is_allowed, np.minimum(start.data, extent), 0).astype(int))
            lengths.append(length)
            overhangs.append(max(0, int(starts[-1].max()) + (length or 1) - extent) if is_tensor else 0)
        addresses = whole.addresses
        if any(overhangs):
            require(np.add(whole.shape, overhangs).prod(dtype=float) <= 4 * MOST_ELEMENTS, "a slice is too long")
            addresses = np.pad(addresses, [(0, each) for each in overhangs], constant_values=OUTSIDE)
        by_lane = self.lanes.depth > 0 or not any(lengths)
        by_lane = by_lane or any(each.ndim and np.ptp(each[self.lanes.active]) for each in starts)
        if not by_lane:
            firsts = [int(each[self.lanes.active][0] if each.ndim else each) for each in starts]
            window = tuple(slice(at, at + size) if size else at for at, size in zip(firsts, lengths, strict=True))
            return Region(whole.buffer, addresses[window], has_lost_axes=not all(lengths))
        steps = iter(np.indices([each for each in lengths if each], sparse=True))
        shape = (-1, *(1 for each in lengths if each))
        indices = [
            np.broadcast_to(start, self.lanes.active.shape).reshape(shape) + (next(steps) if length else 0)
            for start, length in zip(starts, lengths, strict=True)
        ]
        return Region(whole.buffer, addresses[tuple(indices)], by_lane=True)

    def _last_start(self, start: Value, length: int, extent: int) -> float:
        """A slice may end past the end of a tensor. An element may lie there if its index cannot be a constant."""
        varies = not length and start.data.ndim and len(np.unique(self.lanes.each(start))) > 1
        return np.inf if varies else extent - 1

    def _span(self, part: ast.expr, extent: int) -> tuple[Value, int]:
        """A start, and a length that is 0 for one index."""
        if not isinstance(part, ast.Slice):
            return self.number(part), 0
        require(part.step is None, "a slice has a step")
        start = self.number(part.lower) if part.lower else literal(0)
        stop = self.number(part.upper) if part.upper else literal(extent)
        length = whole_number(self.lanes, Value(stop.data - start.data, stop.dtype))
        require(length > 0, "a slice is empty")
        return start, length

    def evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(str(text)):
                return text
            case ast.Constant(int(number) | float(number)):
                return literal(number)
            case ast.Attribute(ast.Name("T"), name) if name in FORMATS:
                return name
            case ast.Tuple(items) | ast.List(items):
                return list(map(self.evaluate, items))
            case ast.Name(name) if isinstance(self.names.get(name), Value):
                return self.names[name]
            case ast.Name() | ast.Subscript():
                place = self.place(node)
                is_element = place.by_lane and len(place.shape) == 1
                return Value(self.lanes.load(place), place.dtype) if is_element else place
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                return self.apply(type(operator).__name__, [self.number(left), self.number(right)])
            case ast.UnaryOp(sign, operand):
                return self.apply(type(sign).__name__, [self.number(operand)])
            case ast.BoolOp(connective, operands):
                # A compiler need not stop at the first.
                combine = np.all if isinstance(connective, ast.And) else np.any
                return Value(combine(list(map(self.condition, operands)), axis=0).astype(float), "bool")
            case ast.IfExp(test, chosen, other):
                return self._choose(test, chosen, other, is_lazy=True)
            case ast.Call():
                return self._call(node)
        raise UndefinedError(f"{ast.unparse(node)} is not known")

    def apply(self, name: str, operands: list[Value]) -> Value:
        require(name in OPERATORS, f"{name} is not known")
        return OPERATORS[name].apply(operands, self.lanes.active)

    def _choose(self, test: ast.expr, chosen: ast.expr, other: ast.expr, *, is_lazy: bool) -> Value:
        holds, active, values = self.condition(test), self.lanes.active, []
        for node, mask in ((chosen, holds), (other, active & ~holds)):
            with self.lanes.changed(active=mask if is_lazy else active):
                values.append(self.number(node))
        return Value(np.where(holds, values[0].data, values[1].data), _EITHER.apply(values, active).dtype)

    def _from_a_corner(self, source: ast.expr, target: ast.expr) -> list[Region] | None:
        """The two sides of a copy between a whole tile and what looks like one element."""
        for tile, corner, order in ((source, target, 1), (target, source, -1)):
            is_corner = isinstance(corner, ast.Subscript) and ":" not in ast.unparse(corner.slice)
            if isinstance(tile, ast.Name) and isinstance(corner, ast.Subscript) and is_corner:
                whole = self.place(tile)
                return [whole, self._part(self.place(corner.value), corner.slice, whole.shape)][::order]
        return None

    def _call(self, node: ast.Call) -> Any:
        name = name_of(node)
        if name in ("T.if_then_else", "T.Select"):
            return self._choose(*node.args, is_lazy=name != "T.Select")
        if name in OPERATORS:
            return self.apply(name, list(map(self.number, node.args)))
        require(name in OPERATIONS, f"{name} is not known")
        readers = [self.place if name.startswith(TAKES_A_PLACE) else self.evaluate, *[self.evaluate] * len(node.args)]
        arguments = self._from_a_corner(*node.args) if name == "T.copy" else None
        arguments = arguments or [read(each) for read, each in zip(readers, node.args, strict=False)]
        options = {str(each.arg): self.evaluate(each.value) for each in node.keywords if each.arg not in HINTS}
        regions = [each for each in arguments if isinstance(each, Region)]
        for region in () if name.startswith(IS_GUARDED) else regions:
            require(region.addresses != OUTSIDE, f"{name} runs past the end of its tensor")
        if scopes := [each.kind for each in regions]:
            self.lanes.traits.add(f"{name[2:].partition('_')[0]} {' '.join(scopes)}")
        return OPERATIONS[name](self.lanes, *arguments, **options)
