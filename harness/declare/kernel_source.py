"""Takes out of a case's source what only its references and tolerances use. Where in doubt, a statement stays."""

import ast
import copy
from collections.abc import Iterable, Iterator

_JUDGING = ("reference", "tolerance")
_INERT_CALLS = ("tolerance", "torch_reference")


def without_references(files: list[list[ast.stmt]]) -> list[list[ast.stmt]]:
    """Names are matched over all the files, whatever their scope."""
    judging: list[ast.AST] = []
    bodies = [[part for each in body for part in _parts(_stripped(each, judging))] for body in files]
    statements = [each for body in bodies for each in body]
    for_judging = _reached(judging, statements)
    kept = _reached([each for each in statements if each not in for_judging], statements)
    return [[each for each in body if each in kept and not _is_docstring(each)] for body in bodies]


def _stripped(statement: ast.stmt, judging: list[ast.AST]) -> ast.stmt:
    """Without the arguments of `case` that judge, which go to `judging`."""
    if not any(_called(node) == "case" for node in ast.walk(statement)):
        return statement
    statement = copy.deepcopy(statement)
    for node in ast.walk(statement):
        if isinstance(node, ast.Call) and _called(node) == "case":
            judging += [each for each in node.keywords if each.arg in _JUDGING]
            node.keywords = [each for each in node.keywords if each.arg not in _JUDGING]
    return statement


def _parts(statement: ast.stmt) -> Iterator[ast.stmt]:
    if isinstance(statement, ast.Import):
        yield from (ast.Import([alias]) for alias in statement.names)
    elif isinstance(statement, ast.ImportFrom):
        yield from (ast.ImportFrom(statement.module, [alias], statement.level) for alias in statement.names)
    else:
        yield statement


def _reached(roots: Iterable[ast.AST], statements: list[ast.stmt]) -> set[ast.AST]:
    definitions: dict[str | None, list[ast.stmt]] = {}
    for each in statements:
        definitions.setdefault(_defined(each), []).append(each)
    reached, waiting = set(), list(roots)
    while waiting:
        if (current := waiting.pop()) not in reached:
            reached.add(current)
            waiting += [each for name in _names(current) for each in definitions.get(name, ())]
    return reached


def _defined(statement: ast.stmt) -> str | None:
    """The name that it binds, if it does nothing else."""
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return statement.names[0].asname or statement.names[0].name.partition(".")[0]
    if isinstance(statement, ast.FunctionDef):
        is_plain = all(ast.unparse(each).endswith("torch_reference") for each in statement.decorator_list)
        return statement.name if is_plain else None
    if isinstance(statement, ast.Assign) and len(statement.targets) == 1 and not _may_act(statement.value):
        return getattr(statement.targets[0], "id", None)
    return None


def _may_act(node: ast.AST) -> bool:
    if isinstance(node, ast.NamedExpr) or (isinstance(node, ast.Call) and _called(node) not in _INERT_CALLS):
        return True
    return not isinstance(node, ast.Lambda) and any(map(_may_act, ast.iter_child_nodes(node)))


def _names(root: ast.AST) -> set[str]:
    """Strings too, which `getattr` may take."""
    fields = (getattr(node, field, None) for node in ast.walk(root) for field in ("id", "attr", "name", "value"))
    return {each for each in fields if isinstance(each, str)}


def _called(node: ast.AST) -> str | None:
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "id", getattr(function, "attr", None))


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(getattr(statement.value, "value", None), str)
