"""The blocks of a `with T.Kernel` statement."""

import ast
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from harness.sequential.operations import ANNOTATIONS
from harness.sequential.values import UndefinedError, require

_OUTSIDE = "a statement stands outside `with T.Kernel(..., threads=N)`"
_DECLARATION = re.compile(r"\w+ = T\.(alloc_(shared|fragment|local|reducer)|get_thread_binding|view|reshape)\(")


def targets_of(node: ast.expr | None) -> list[str]:
    return [] if node is None else [ast.unparse(each) for each in getattr(node, "elts", [node])]


def as_grid(launch: ast.stmt) -> ast.With:
    """With a block for each turn of its `T.Persistent`. Which turns share a block is the compiler's choice."""
    match launch:
        case ast.With(
            [ast.withitem(ast.Call(kernel, [count], options), ast.Name() as block)],
            [*before, ast.For(counters, ast.Call(ast.Attribute(_, "Persistent"), [ast.List(grid), *rest]), body)],
        ):
            are_all = list(map(ast.unparse, rest[:2])) == [ast.unparse(count), block.id]
            require(are_all, "a Persistent loop is not shared among all blocks")
            for text in map(ast.unparse, before):
                is_inert = _DECLARATION.match(text) or text.partition("(")[0] in ANNOTATIONS
                require(is_inert, "more than allocations come before a Persistent loop")
            return ast.With([ast.withitem(ast.Call(kernel, grid, options), counters)], [*before, *body], lineno=0)
        case ast.With():
            return launch
    raise UndefinedError(_OUTSIDE)


def blocks_of(launch: ast.With) -> Iterator[tuple[int, dict[str, int]]]:
    """For each, the number of its threads, and its indices by their names."""
    match launch.items:
        case [ast.withitem(ast.Call(ast.Attribute(_, "Kernel"), grid, [ast.keyword("threads", count)]), names)]:
            sizes: list[Any] = [getattr(each, "value", None) for each in (*grid, count)]
            *extents, threads = sizes
            require(all(isinstance(each, int) for each in sizes), "the sizes of T.Kernel are not plain numbers")
            for place in np.ndindex(*extents):
                yield threads, dict(zip(targets_of(names), place, strict=False))
        case _:
            raise UndefinedError(_OUTSIDE)
