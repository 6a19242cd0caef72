"""Tells from its source whether a conftest.py or a plugin is sure to leave builders alone."""

import ast
import re
from collections.abc import Iterator

from harness import backends

COMPILERS = re.compile("|".join(backends.DSL_MODULES))
# They keep nothing that a builder could go by. Workers inherit sys.path.
_STATELESS = re.compile(
    r"(_?pytest|__future__|argparse|collections|contextlib|dataclasses|datetime|enum|functools|itertools|json"
    r"|math|pathlib|platform|re|string|textwrap|time|typing|warnings"
    r"|os\.(PathLike|cpu_count|getcwd|path|sep)|sys\.(path|platform|stderr|stdout|version_info))(\.|$)"
)
_CHANGES_THINGS = re.compile(
    r"environ|putenv|setenv|delenv|mock|subprocess|import_module|sys\.modules"
    r"|autouse|importorskip|(?i:monkeypatch)|__import__|__dict__|\b(setattr|delattr|eval|exec|vars)\("
)
_LEAVES_TRACES = re.compile(
    r"sys\.path|open\(|write|dump|touch|mkdir|rmdir|remove|rename|link|chmod|\.(copy|move|replace|set)"
)


def is_inert(text: str) -> bool:
    try:
        nodes = list(ast.walk(ast.parse(text.removeprefix("\ufeff"))))
    except SyntaxError:  # pytest reports it.
        return True
    if COMPILERS.search(text) or _CHANGES_THINGS.search(text):
        return False
    # Workers start before any test does.
    if _LEAVES_TRACES.search(text) and re.search("pytest_(runtest|pyfunc)_", text):
        return False
    imported = dict(imports := list(_imports(nodes)))
    used = [path for _, path in imports if path not in ("os", "sys")]
    inner = {each.value for each in nodes if isinstance(each, ast.Attribute)}
    for node in nodes:
        if isinstance(node, ast.Name | ast.Attribute) and node not in inner:
            root, dot, rest = ast.unparse(node).partition(".")
            if root in imported:
                if not isinstance(node.ctx, ast.Load):
                    return False
                used.append(imported[root] + dot + rest)
    return all(map(_STATELESS.match, used))


def _imports(nodes: list[ast.AST]) -> Iterator[tuple[str, str]]:
    """Each name, with the dotted path that it stands for."""
    for node in nodes:
        if isinstance(node, ast.Import):
            for each in node.names:
                yield (each.asname, each.name) if each.asname else (top := each.name.partition(".")[0], top)
        elif isinstance(node, ast.ImportFrom):
            for each in node.names:
                path = f"{'.' * node.level}{node.module}.{each.name}"
                yield path if each.name == "*" else each.asname or each.name, path
