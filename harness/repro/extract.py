"""Writes a live function back out as source, with just the definitions and values that it reaches."""

import ast
import builtins
import functools
import inspect
import math
import re
import sys
import textwrap
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from harness.backends import DSL_MODULES
from harness.core.errors import GoldenError

_LIBRARIES = {*DSL_MODULES, "cuda", "tvm_ffi", "numpy", "ml_dtypes", *sys.stdlib_module_names}
# Where the DSLs' decorators keep the function that they were given.
_ORIGINALS = ("jit_impl", "orig_func", "func", "fn", "__wrapped__")


class Extractor:
    """`imports` and `definitions` grow as `expression` is asked for values."""

    def __init__(self, reserved: set[str]) -> None:
        self.imports: dict[str, None] = {}
        self.definitions: list[str] = []
        self._owners: dict[str, Any] = dict.fromkeys(reserved, object())

    def expression(self, value: Any, name: str = "value") -> str:
        if (literal := self._literal(value)) is not None:
            return literal
        for known, owner in self._owners.items():
            if owner is value:
                return known
        while name in self._owners:
            name += "_"
        self._owners[name] = value
        if statement := _import_of(value, name):
            self.imports[statement] = None
        else:
            self.definitions.append(self._definition(value, name))
        return name

    def _literal(self, value: Any) -> str | None:
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        if value is None or type(value) in (bool, int, float, str, bytes, slice):
            return repr(value)
        if isinstance(value, np.generic):
            return self._literal(value.item())
        if isinstance(value, functools.partial):
            keywords = [f"{key}={self.expression(each, key)}" for key, each in value.keywords.items()]
            function = self.expression(value.func, getattr(value.func, "__name__", "").strip("<>_") + "_function")
            parts = [function, *map(self.expression, value.args), *keywords]
            return f"{self.expression(functools, 'functools')}.partial({', '.join(parts)})"
        if type(value) is dict:
            return f"{{{', '.join(f'{self.expression(key)}: {self.expression(each)}' for key, each in value.items())}}}"
        if type(value) in (list, tuple):
            items = ", ".join(map(self.expression, value))
            return f"[{items}]" if type(value) is list else f"({items}{',' * (len(value) == 1)})"
        return None

    def _definition(self, value: Any, name: str) -> str:
        source = value
        while not inspect.isclass(source) and (inner := _original_of(source)):
            source = inner
        if isinstance(source, FunctionType):
            node, scope = _function_node(source), source.__globals__ | inspect.getclosurevars(source).nonlocals  # type: ignore[operator]
        elif inspect.isclass(source):
            node = ast.parse(textwrap.dedent(inspect.getsource(source))).body[0]
            scope = vars(sys.modules[source.__module__])
        else:
            raise GoldenError(f"the kernel uses `{name}`, a {type(value).__name__}, which cannot be written as source")
        if isinstance(node, ast.FunctionDef):
            self._restate_signature(node, value, source)
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node) and len(node.body) > 1:
            del node.body[0]
        self._rename(node, scope)
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            node.name = name
            return ast.unparse(node)
        return f"{name} = {ast.unparse(node)}"

    def _restate_signature(self, node: ast.FunctionDef, value: Any, function: FunctionType) -> None:
        """Decorators and annotations were evaluated outside the function, where its closure does not reach."""
        if value is function:
            node.decorator_list = []
        elif hasattr(value, "buffer_map"):
            node.decorator_list = [_parsed("T.prim_func")]
            self.expression(sys.modules["tilelang.language"], "T")
            for argument, parameter in zip(node.args.args, value.params, strict=True):
                argument.annotation = _parsed(_annotation(value.buffer_map.get(parameter, parameter)))
        for each in (part for root in (*node.decorator_list, node.args) for part in ast.walk(root)):
            name = each.id if isinstance(each, ast.Name) else ""
            if _USUAL.get(name) in sys.modules and name not in function.__globals__:
                self.expression(sys.modules[_USUAL[name]], name)
        for argument in node.args.args if not hasattr(value, "buffer_map") else ():
            if inspect.isclass(annotation := function.__annotations__.get(argument.arg)) and isinstance(
                argument.annotation, ast.Name
            ):
                argument.annotation = _parsed(self.expression(annotation, annotation.__name__))

    def _rename(self, node: ast.AST, scope: dict[str, Any]) -> None:
        own = {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)}
        own |= {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Load)}
        own |= {each.asname or each.name for each in ast.walk(node) if isinstance(each, ast.alias)}
        outer = self

        class Renamer(ast.NodeTransformer):
            def visit_Name(self, name: ast.Name) -> ast.AST:
                if name.id in own or name.id not in scope or scope[name.id] is getattr(builtins, name.id, name):
                    return name
                return _parsed(outer.expression(scope[name.id], name.id))

        Renamer().visit(node)


_USUAL = {"T": "tilelang.language", "tilelang": "tilelang", "cute": "cutlass.cute", "cutlass": "cutlass"}


def _original_of(value: Any) -> Any:
    return next(filter(None, map(getattr(value, "__dict__", {}).get, _ORIGINALS)), None)


def _parsed(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _annotation(parameter: Any) -> str:
    if not hasattr(parameter, "shape"):
        return f"T.{parameter.dtype}"

    parts = parameter.shape, parameter.strides
    shape, strides = ([getattr(each, "value", str(each)) for each in part] for part in parts)

    def extents(values: list[Any]) -> str:
        return f"({''.join(f'T.dynamic({each!r}), ' if isinstance(each, str) else f'{each}, ' for each in values)})"

    is_static = all(isinstance(each, int) for each in shape)
    if is_static and strides and strides != [math.prod(map(int, shape[axis + 1 :])) for axis in range(len(shape))]:
        return f"T.StridedTensor({extents(shape)}, {extents(strides)}, {str(parameter.dtype)!r})"
    return f"T.Tensor({extents(shape)}, {str(parameter.dtype)!r})"


def _is_library(module: str) -> bool:
    """The reader of a report can install it."""
    top = module.partition(".")[0]
    is_installed = re.search("(site|dist)-packages", str(getattr(sys.modules.get(top), "__file__", "")))
    return top.lstrip("_") in _LIBRARIES or (top != "harness" and bool(is_installed))


def _import_of(value: Any, name: str) -> str | None:
    if isinstance(value, ModuleType):
        if not _is_library(value.__name__):
            raise GoldenError(f"the kernel uses the module {value.__name__}: import the names that it needs from it")
        if value.__name__ == "tvm":
            return f"from tilelang import tvm{'' if name == 'tvm' else f' as {name}'}"
        return f"import {value.__name__}{'' if name == value.__name__ else f' as {name}'}"
    module, own_name = getattr(value, "__module__", None) or "", getattr(value, "__name__", "")
    if _is_library(module) and getattr(sys.modules.get(module), own_name, None) is value:
        public = module.lstrip("_") if module in sys.stdlib_module_names else module
        return f"from {public} import {own_name}{'' if name == own_name else f' as {name}'}"
    return None


def _function_node(function: FunctionType) -> ast.AST:
    """The innermost definition that starts on the code's first line and spans all of its instructions."""
    code = function.__code__
    positions = code.co_positions()
    spans = [(line, column) for line, _, column, end in positions if line and column is not None and (column or end)]
    found = [
        node
        for node in ast.walk(ast.parse("".join(inspect.findsource(code)[0])))
        if isinstance(node, ast.Lambda | ast.FunctionDef)
        and getattr(node, "name", "<lambda>") == code.co_name
        and min(each.lineno for each in (node, *getattr(node, "decorator_list", ()))) == code.co_firstlineno
    ]
    for node in reversed(found):
        if isinstance(node, ast.FunctionDef) or all(
            (node.lineno, node.col_offset) <= each <= (node.end_lineno, node.end_col_offset) for each in spans
        ):
            return node
    raise GoldenError(f"the source of {function.__qualname__} cannot be found")
