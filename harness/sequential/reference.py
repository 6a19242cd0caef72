"""A kernel's own source as the reference of its case."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from harness.core.errors import GoldenError
from harness.numerics import Array
from harness.sequential.machine import meaning_of
from harness.sequential.values import UndefinedError


def sequential_reference(*_: Any) -> NoReturn:
    """As `reference=` of a case: what its kernel gives when it is read as a sequential program."""
    raise GoldenError("sequential_reference is not called: give it to a case as it is")


def kernel_in(builder: Callable[..., Any]) -> ast.FunctionDef:
    """With the line numbers of its file."""
    lines, first = inspect.getsourcelines(builder)
    tree = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first - 1)
    functions = (each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef))
    kernels = [each for each in functions if "T.prim_func" in map(ast.unparse, each.decorator_list)]
    if len(kernels) != 1:
        raise GoldenError(f"sequential_reference needs one @T.prim_func within {builder.__name__}")
    return kernels[0]


@dataclass(frozen=True)
class SequentialReference:
    builder: Callable[..., Any]

    def __call__(self, *values: Any) -> list[Array]:
        try:
            return list(meaning_of(kernel_in(self.builder), values).outputs.values())
        except UndefinedError as error:
            place = f"{self.builder.__code__.co_filename}:{error.statement.lineno if error.statement else 1}"
            raise GoldenError(f"{place}: sequential_reference finds no one result: {error}") from None
