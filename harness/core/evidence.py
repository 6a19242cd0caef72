"""How an outcome was got, and the one order of strength among the ways. docs/ci.md describes each."""

from typing import Literal, get_args

# Strongest first. `build` is the compiler's own answer, as when it refuses every variant.
Evidence = Literal["ran", "build", "same-code", "jit", "model"]
_ORDER: tuple[Evidence | None, ...] = (*get_args(Evidence), None)

# `same-code` only repeats a record.
RECORDABLE = ("ran", "build", "jit", "model")


def rank(evidence: Evidence | None) -> int:
    return _ORDER.index(evidence)


def meets(evidence: Evidence | None, required: Evidence | None) -> bool:
    """No hardware could add anything to `build`."""
    return evidence == "build" or rank(evidence) <= rank(required)
