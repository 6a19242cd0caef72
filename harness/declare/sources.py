"""The source files behind a case: imported afresh after any edit, and stamped for results that travel."""

import ast
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from importlib import machinery
from pathlib import Path
from typing import Any

from harness import backends
from harness.core import Settings, digest
from harness.declare.kernel_source import without_references


class _ExactLoader(machinery.SourceFileLoader):
    """Python trusts a .pyc while size and whole seconds match, which a quick edit or checkout can leave alone."""

    def path_stats(self, path: str) -> Mapping[str, Any]:
        status = Path(path).stat()
        return {"mtime": status.st_ctime_ns, "size": status.st_size}


def prepare_imports(settings: Settings) -> None:
    """Let case files import their neighbours, and modules at the project's root."""
    folders = (*settings.case_folders, settings.root)
    finder_for = machinery.FileFinder.path_hook(
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_ExactLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )

    def is_ours(entry: str) -> bool:
        path = Path(entry).absolute()
        return "site-packages" not in path.parts and any(path.is_relative_to(folder) for folder in folders)

    def hook(entry: str) -> Any:
        if not is_ours(entry) or Path(entry).is_relative_to(Path(__file__).parents[1]):
            raise ImportError
        return finder_for(entry)

    sys.path_hooks.insert(0, hook)
    for entry in [entry for entry in sys.path_importer_cache if is_ours(entry)]:
        del sys.path_importer_cache[entry]
    # Last, so that a case file named math.py hides nothing.
    sys.path.extend(str(folder) for folder in folders if str(folder) not in sys.path)


@cache
def stamp(path: Path, settings: Settings, *, with_references: bool = False) -> str:
    """A digest of a case file and the project files that it imports, without comments, policies or faults.

    It needs no compiler, so results can be judged anywhere. What only judges them does not outdate them.
    """
    roots = [*settings.case_folders, settings.root, settings.root / "src"]
    roots += [Path(entry) for entry in sys.path if Path(entry).is_relative_to(settings.root)]
    roots = [root for root in roots if "site-packages" not in root.parts]
    seen, waiting = set(), [path]
    while waiting:
        if (current := waiting.pop()) not in seen:
            seen.add(current)
            waiting += _imported(current, roots)
    bodies = [_without_rules(each).body for each in seen]
    return digest(sorted(map(_meaning, filter(None, bodies if with_references else without_references(bodies)))))


def first_declaration(path: Path) -> int | None:
    """The line of the first use of `case` as a decorator, found without importing the file."""
    if b"harness" in path.read_bytes():
        for node in ast.walk(_without_rules(path)):
            for each in getattr(node, "decorator_list", ()):
                if isinstance(each, ast.Call) and ast.unparse(each.func) in ("case", "harness.case"):
                    return each.lineno
    return None


@cache
def _without_rules(path: Path) -> ast.Module:
    def is_rule(node: ast.stmt) -> bool:
        called = node.value.func if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) else None
        return getattr(called, "id", getattr(called, "attr", None)) in ("fault", "policy")

    def is_api_import(node: ast.stmt) -> bool:
        return isinstance(node, ast.ImportFrom) and node.module == "harness"

    try:
        body = ast.parse(path.read_bytes()).body
    except (SyntaxError, ValueError):  # The import of it reports that, in the cells that it concerns.
        body = [ast.Expr(ast.Constant(path.read_bytes()))]
    return ast.Module([node for node in body if not is_rule(node) and not is_api_import(node)], [])


def _meaning(node: Any) -> str:
    """Like ast.dump, but the same in every Python version: those add fields, which are empty where unused."""
    if isinstance(node, list):
        return f"[{','.join(map(_meaning, node))}]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = [f"{name}={_meaning(value)}" for name, value in ast.iter_fields(node) if value is not None and value != []]
    return f"{type(node).__name__}({','.join(fields)})"


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """Like ast.walk, but many times quicker, since it enters no expression."""
    yield node
    for name in ("body", "orelse", "handlers", "finalbody", "cases"):
        for each in getattr(node, name, ()):
            yield from _statements(each)


def _imported(path: Path, roots: list[Path]) -> Iterator[Path]:
    for node in _statements(_without_rules(path)):
        if isinstance(node, ast.Import):
            names, bases = [alias.name for alias in node.names], roots
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
            bases = [path.parents[node.level - 1]] if node.level else roots
        else:
            continue
        for parts in (name.split(".") for name in names):
            if bases is roots and parts[0] in {"harness", *backends.DSL_MODULES, *sys.stdlib_module_names}:
                continue
            stems = [base.joinpath(*parts[:depth]) for base in bases for depth in range(1, len(parts) + 1)]
            yield from (each for stem in stems for each in (Path(f"{stem}.py"), stem / "__init__.py") if each.is_file())
