"""What a kernel does, in words. A shrunk kernel does only what its fault needs, so its traits stand for the cause."""

import ast
import itertools
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from harness.generate.kernel import GeneratedKernel
from harness.numerics import FORMATS, format_of
from harness.sequential import meaning_of
from harness.sequential.values import OPERATORS

# Every kernel has these, or may have one in place of another.
_PLAIN = {"int32", "float32", "Add", "Sub", "Mult", "Eq", "NotEq", "Lt", "LtE", "Gt", "GtE", "USub"}
_PLAIN |= {"threads", "dim", "op", "init", "num_stages"}
_PLAIN |= {"copy global shared", "copy shared global", "read local by thread", "write local by thread"}
for _held, _far in itertools.product(("fragment", "local"), ("global", "global-unaligned")):
    _PLAIN |= {f"copy {_held} {_far}", f"copy {_far} {_held}"}
_NAMED = {"Pipelined", "unroll", "vectorized", "ws", "Layout", "Fragment", "make_swizzled_layout", "alloc_var"}
_NAMED |= {"sync_threads", "if_then_else", "Select", "ballot_sync", "syncthreads_count", "any_sync", "all_sync"}
_NAMED |= {"Persistent", "use_swizzle"}
_NAMED |= {name.removeprefix("T.") for name in OPERATORS}
_ALIKE = {"any": "vote", "all": "vote", "cumsum": "scan", "cummax": "scan", "view": "reshape", "clear": "fill"}
_ALIKE |= {"IfExp": "if_then_else", "float8_e4m3fn": "float8", "float8_e5m2": "float8"}
_ALIKE |= dict.fromkeys(["int4", "uint4", "float4_e2m1fn"], "half-bytes")


def _spelled(statement: ast.stmt) -> Iterator[str]:
    if isinstance(statement, ast.If | ast.While | ast.Break | ast.Continue):
        yield type(statement).__name__.lower()
    parts = [each for each in ast.iter_child_nodes(statement) if not isinstance(each, ast.stmt)]
    for node in (node for each in parts for node in ast.walk(each)):
        match node:
            case ast.Constant(str(word)) if word in FORMATS:
                yield word
            case ast.keyword(str(word)):
                yield word
            case ast.Attribute(_, word) if word in _NAMED or word.startswith(("shfl", "warp_reduce")):
                yield word if word in _NAMED else word.rpartition("_")[0]
            case ast.operator() | ast.unaryop() | ast.IfExp():
                yield type(node).__name__


def _worded(raw: set[str]) -> frozenset[str]:
    return frozenset(" ".join(_ALIKE.get(word, word) for word in each.split()) for each in raw) - _PLAIN


def by_statement(tree: ast.FunctionDef, arguments: Sequence[Any]) -> dict[ast.stmt, frozenset[str]]:
    dtypes = {
        each.arg: {format_of(value).name, *re.findall("dynamic|Strided", ast.unparse(each))}
        for each, value in zip(tree.args.args, arguments, strict=True)
        if hasattr(value, "shape")
    }
    did, rebound = meaning_of(tree, arguments).traits, _rebindings(tree)
    # Also of those that never run, which are compiled all the same.
    return {
        each: _worded({*did[each], *_spelled(each), *_types_named(each, dtypes), *["rebinding"] * (each in rebound)})
        for each in ast.walk(tree)
        if isinstance(each, ast.stmt) and each is not tree
    }


def _rebindings(tree: ast.FunctionDef) -> set[ast.stmt]:
    """The statements that bind a name again in a deeper block. A variable is stored to, and not bound."""
    firsts, found = dict[str, ast.Assign](), set[ast.stmt]()
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign) and isinstance(name := node.targets[0], ast.Name):
            first = firsts.setdefault(name.id, node)
            if first.col_offset < node.col_offset and "T.alloc_var" not in ast.unparse(first):
                found.add(node)
    return found


def _types_named(statement: ast.stmt, dtypes: dict[str, set[str]]) -> set[str]:
    names = () if hasattr(statement, "body") else ast.walk(statement)
    return {word for each in names if isinstance(each, ast.Name) for word in dtypes.get(each.id, ())}


def traits_in(tree: ast.FunctionDef, arguments: Sequence[Any]) -> frozenset[str]:
    return frozenset().union(*by_statement(tree, arguments).values())


def telling(traits: frozenset[str], symptom: Sequence[str]) -> frozenset[str]:
    """To a race or a crash, a dtype is mostly no more than a size."""
    return traits if "bits" in symptom else traits - {*FORMATS, "float8"}


@lru_cache(4096)
def traits_of(kernel: GeneratedKernel) -> frozenset[str]:
    return traits_in(kernel.tree(), kernel.arguments)
