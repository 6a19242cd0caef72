"""Tells whether CuTe DSL, as it compiles a wrapper of TileLang's, reads no more of TileLang than one library."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

_KNOWN_USES = re.compile(rb"import (tvm\.runtime as runtime|tilelang\.contrib\.cutedsl as tl)$", re.M)
_REACHES_OUT = re.compile(
    rb"\bopen\(|\.read_(text|bytes)\(|import_module|__import__|sys\.modules"
    rb"|^\s*from \.\.|(^|[:;])\s*(from|import) .*\b(tilelang|tvm)\b",
    re.M,
)
_CUTE = re.compile(r"\bcutlass\b|\bcontrib\b.*\bcutedsl\b")
_LOADS = re.compile(r"(import_module|__import__|modules(\.get)?)$")


def is_self_contained(code: bytes) -> bool:
    return not _REACHES_OUT.search(_KNOWN_USES.sub(b"", code))


def if_apart(tilelang: Path) -> Path | None:
    """The library that wrappers import, unless it uses the rest of TileLang, or that could patch it or CuTe DSL."""
    library = tilelang / "contrib" / "cutedsl"
    for path in _modules_in(tilelang):
        code, place = path.read_bytes(), str(path.parent.relative_to(tilelang))
        if path.is_relative_to(library):
            if b"__file__" in code or not is_self_contained(code):
                return None
        elif _reaches_cute(code, place):
            return None
    return library if library.is_dir() else None


def _reaches_cute(code: bytes, place: str) -> bool:
    # To parse all modules would take seconds. Text alone would take the wrappers' templates for imports.
    if not (b"cutlass" in code or (b"cutedsl" in code and (b"contrib" in code or "contrib" in place))):
        return False
    try:
        nodes = list(ast.walk(ast.parse(code)))
    except SyntaxError:
        return True
    for node in nodes:
        match node:
            case ast.ImportFrom(level=level) if level:
                named = f"{place} {ast.unparse(node)}"
            case ast.Import() | ast.ImportFrom() | ast.Attribute(attr="cutedsl"):
                named = ast.unparse(node)
            case ast.Call(func=loader) | ast.Subscript(value=loader) if _LOADS.search(_last_names(loader)):
                named = ast.unparse(node)
            case _:
                continue
        if _CUTE.search(named):
            return True
    return False


def _last_names(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_last_names(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _modules_in(package: Path) -> Iterator[Path]:
    for folder, inner, names in package.walk(follow_symlinks=True):
        inner[:] = filter(str.isidentifier, inner)
        yield from filter(Path.is_file, (folder / each for each in names if each.endswith(".py")))
