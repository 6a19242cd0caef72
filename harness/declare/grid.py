"""Grids of params and variants, and calls that pass a function only the keywords it names."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from harness.core import Point
from harness.core.errors import GoldenError
from harness.core.points import UNNAMED

Grid = Mapping[str, Iterable[Any] | Mapping[str, Any]]

MAX_POINTS = 100_000
_LABEL = re.compile(r"[A-Za-z0-9_+-][A-Za-z0-9_.+-]*")
_MAX_NAME = 180
_SUPPLIED = {"backend", "arch", "inputs", "right"}


def points(grid: Grid | list[Grid] | None, what: str) -> list[Point]:
    """Every combination. A list of grids is their union, and an axis that is a dict maps labels to values."""
    found: dict[str, Point] = {}
    for part in grid if isinstance(grid, list) else [grid or {}]:
        axes = [_axis(key, values, what) for key, values in part.items()]
        if len(found) + math.prod(map(len, axes)) > MAX_POINTS:
            raise GoldenError(f"{what} has more than {MAX_POINTS:,} points: split the case")
        for combination in itertools.product(*axes):
            labels = {key: label for key, label, _ in combination}
            name = "-".join(labels.values()) if what == "params" else ",".join(map("=".join, labels.items()))
            name = name or UNNAMED
            if name.casefold() in found:
                raise GoldenError(f"two points of {what} are both named {name!r}, letter case aside: relabel one")
            if len(name) > _MAX_NAME:
                raise GoldenError(f"{what} point {name[:40]!r}... is over {_MAX_NAME} characters: use shorter labels")
            found[name.casefold()] = Point(name, labels, {key: value for key, _, value in combination}, len(found))
    if not found:
        raise GoldenError(f"{what} has no points")
    return list(found.values())


def _axis(key: str, values: Any, what: str) -> list[tuple[str, str, Any]]:
    if not key.isidentifier() or key in _SUPPLIED:
        raise GoldenError(f"{key!r} cannot name an axis of {what}: use an identifier other than {sorted(_SUPPLIED)}")
    if isinstance(values, str | set | frozenset) or not isinstance(values, Iterable):
        raise GoldenError(f"{what}[{key!r}] must be a list of values or a dict of labelled values")
    labelled = values.items() if isinstance(values, Mapping) else ((_label(value), value) for value in values)
    # An axis may be a huge range, or have no end.
    axis = [(key, str(label), value) for label, value in itertools.islice(labelled, MAX_POINTS + 1)]
    for _, label, _ in axis:
        if not _LABEL.fullmatch(label):
            raise GoldenError(
                f"{what}[{key!r}] has the value {label!r}, which is no safe file name: "
                f'label it, as in {{"{key}": {{"some_label": value}}}}'
            )
    if not axis:
        raise GoldenError(f"{what}[{key!r}] is empty")
    return axis


def _label(value: Any) -> str:
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)
