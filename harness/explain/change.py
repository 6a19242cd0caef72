"""Says how stored outputs differ from newer ones. It serves cells, ordinary tests and `golden diff`."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness.core.golden import Entry
from harness.core.rows import Plot
from harness.explain import wording
from harness.explain.difference import Difference, difference
from harness.explain.patterns import pattern_of
from harness.numerics import Array, codes


@dataclass
class Explanation:
    """`cause` holds no numbers or names, so that like failures share it."""

    headline: str
    cause: str
    lines: list[str] = field(default_factory=list)
    plot: Plot | None = None


def explanation_of(found: Difference, where: str = "", held_to: str = "", pattern: str | None = None) -> Explanation:
    pattern = pattern or pattern_of(found)
    if pattern is None and found.old is not None and np.array_equal(codes(found.old), codes(found.expected)):
        # The old bits may be the faulty ones.
        reverse = dataclasses.replace(found, got=found.expected, expected=found.got)
        pattern = (name := pattern_of(reverse)) and f"no more {name}"
    kinds = [name or "other" for name, _ in wording.classes(found)]
    cause = pattern or ("values differ" if kinds == ["other"] else f"values differ on {', '.join(kinds)} inputs")
    headline = wording.extent(found) + where + (f": {pattern}" if pattern else "")
    return Explanation(headline, cause, wording.group_lines(found, held_to), wording.plot(found))


def compare(
    new: Sequence[Array], old: Sequence[Array], inputs: Sequence[Any], weights: Array | None = None, where: str = ""
) -> list[Explanation]:
    """One explanation for each output that differs."""
    if layouts := layout_change(new, old):
        return [layouts]
    pairs = enumerate(zip(new, old, strict=True))
    found = [difference(index, a, b, inputs, old=b, weights=weights) for index, (a, b) in pairs]
    return [explanation_of(each, where) for each in found if each]


def layout_change(new: Sequence[Array], old: Sequence[Array]) -> Explanation | None:
    now, before = (", ".join(f"{each.dtype.name}{list(each.shape)}" for each in arrays) for arrays in (new, old))
    return (
        None if now == before else Explanation(f"the outputs are {now}, and were {before}", "shapes or dtypes differ")
    )


def other_refusals(new: Entry, old: Entry, total: int) -> list[Explanation]:
    if not (names := new.other_reasons(old)):
        return []
    headline = f"refused for another reason{wording.in_variants(names, total)}: {new.reasons[names[0]]}"
    return [Explanation(headline, "refused for another reason", [f"before: {old.reasons[names[0]]}"])]
