"""Seeks the policy under which a wrong cell would be right."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from harness.core import Outcome, Policy
from harness.core.points import keywords
from harness.judge.examine import Examiner
from harness.numerics import OVERFLOWS, ROUNDINGS

_STANDARD: dict[str, Any] = {"overflow": OVERFLOWS, "rounding": ROUNDINGS, "via": (None, "float32", "float16")}


def fitting_policy(examiner: Examiner, outcomes: Mapping[str, Outcome]) -> dict[str, Any] | None:
    """The fewest settings that would make the cell right."""
    for settings in _candidates(examiner):
        if not examiner.examine(outcomes, {}, examiner.policy | settings).problems:
            return settings
    return None


def _candidates(examiner: Examiner) -> Iterator[dict[str, Any]]:
    cell = examiner.cell
    taken = keywords(cell.reference)[0] if cell.reference else ()
    choices = {key: list(values) for key, values in _STANDARD.items() if key in taken and key not in cell.point.values}
    for rule in cell.rules():
        for key, value in rule.settings.items() if isinstance(rule, Policy) else ():
            if key in taken and value not in choices.setdefault(key, []):
                choices[key].append(value)
    for count in (1, 2):
        for keys in itertools.combinations(choices, count):
            for values in itertools.product(*(choices[key] for key in keys)):
                yield dict(zip(keys, values, strict=True))
