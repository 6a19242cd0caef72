"""Which of TileLang's files CuTe DSL may read as it compiles a wrapper that TileLang has written."""

import re
from collections.abc import Iterator
from pathlib import Path

_KNOWN_IMPORTS = re.compile(rb"import (tvm\.runtime as runtime|tilelang\.contrib\.cutedsl as tl)$", re.M)
_REACHES_OUT = re.compile(
    rb"\bopen\(|\.read_(text|bytes)\(|import_module|__import__|sys\.modules"
    rb"|^\s*from \.\.|(^|[:;])\s*(from|import) .*\b(tilelang|tvm)\b",
    re.M,
)
_NAMES_CUTE = re.compile(rb"""(from|import) cutlass|["']cutlass["'.]|(contrib|import).*cutedsl""")


def is_self_contained(code: bytes) -> bool:
    return not _REACHES_OUT.search(_KNOWN_IMPORTS.sub(b"", code))


def files_of(tilelang: Path) -> list[Path] | None:
    """The library that wrappers import, and each module that could patch it or CuTe DSL. None if it may be any."""
    library = tilelang / "contrib" / "cutedsl"
    if not library.is_dir() or not all(is_self_contained(each.read_bytes()) for each in _modules_in(library)):
        return None
    return [library, *(each for each in _modules_in(tilelang) if _NAMES_CUTE.search(each.read_bytes()))]


def _modules_in(package: Path) -> Iterator[Path]:
    for folder, inner, names in package.walk(follow_symlinks=True):
        inner[:] = filter(str.isidentifier, inner)
        yield from filter(Path.is_file, (folder / each for each in names if each.endswith(".py")))
