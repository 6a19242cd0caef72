"""A point of a grid, and calls that pass a function only the keywords it names."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

UNNAMED = "default"


@dataclass(frozen=True, eq=False)
class Point:
    name: str
    labels: dict[str, str]
    values: dict[str, Any]
    position: int = 0


DEFAULT = Point(UNNAMED, {}, {})


@cache
def keywords(function: Callable[..., Any]) -> tuple[tuple[str, ...], bool]:
    """The names that a function takes, and whether it takes any other keyword as well."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return (), False
    named = tuple(each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY))
    return named, any(each.kind == each.VAR_KEYWORD for each in parameters)


def call(function: Callable[..., Any], positional: Iterable[Any], grid: Mapping[str, Any], **extra: Any) -> Any:
    """Offer `grid` to named parameters and to `**kwargs`, and `extra` to named parameters alone."""
    named, takes_any = keywords(function)
    chosen = {key: value for key, value in grid.items() if takes_any or key in named}
    return function(*positional, **chosen, **{key: value for key, value in extra.items() if key in named})
