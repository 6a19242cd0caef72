"""The policy or fault line that would fit a wrong cell."""

import json
from typing import Any

import numpy as np

from harness.core.records import HAZARDS
from harness.explain.wording import classes
from harness.judge.examine import Examiner, Problem
from harness.numerics import FORMATS, format_of, ulp_distance, widen

_FEW_ULPS = 64
_REGIONS = {"inf": "np.isinf(a)", "NaN": "np.isnan(a)", "top bit set": "numerics.codes(a) >> (8 * a.itemsize - 1) == 1"}


def policy_line(examiner: Examiner, settings: dict[str, Any]) -> str:
    written = ", ".join(f"{key}={_literal(value)}" for key, value in settings.items())
    cell = examiner.cell
    owners = [rule for rule in cell.policies(examiner.toolchain) if rule.settings.keys() & settings.keys()]
    if owners:
        return f"another policy fits: set {written} at {owners[0].place}"
    return f"a policy fits: policy({_scope(examiner)}, {written})"


def fault_line(examiner: Examiner, problem: Problem) -> str:
    cell, parts = examiner.cell, []
    for key in next(iter(cell.variants.values())).labels:
        hit = list(dict.fromkeys(cell.variants[name].labels.get(key) for name in problem.variants))
        if set(hit) != {variant.labels.get(key) for variant in cell.variants.values()}:
            parts.append(f'"{key}": {_literal(hit)}')
    extras = [f"variants={{{', '.join(parts)}}}"] if parts else []
    if problem.outcome != "bits":
        extras.append(f'outcome="{problem.outcome}"')
    elif problem.found and len(problem.found.operands) == len(examiner.frame.values) == 1:
        names = [name for name, _ in classes(problem.found)]
        extras += [f"where=lambda a: {_REGIONS[names[0]]}"] if len(names) == 1 and names[0] in _REGIONS else []
    return f"if it is an upstream bug: fault({', '.join([_scope(examiner), *extras])})"


def tolerance_lines(examiner: Examiner, problem: Problem) -> list[str]:
    """For a float that is a few steps from a reference which is taken to be exact."""
    found = problem.found
    if examiner.cell.tolerance or problem.held_to or not found or found.got.dtype.name not in FORMATS:
        return []
    got, right = found.got[found.differs], found.expected[found.differs]
    if not (format_of(got).is_float and np.isfinite(widen(got)).all() and np.isfinite(widen(right)).all()):
        return []
    steps = int(ulp_distance(got, right).max(initial=0))
    return [f"if it is only rounding: give the case tolerance=harness.tolerance(ulps={steps})"] * (
        0 < steps <= _FEW_ULPS
    )


def refusal_lines(examiner: Examiner, problem: Problem) -> list[str]:
    if (
        problem.outcome != "refused"
        or problem.lies_in != "outcome"
        or not examiner.cell.target.backend.startswith("tilelang-")
    ):
        return []
    other = "tilelang-c" if examiner.cell.target.backend == "tilelang-cuda" else "tilelang-cuda"
    return [f'if it is not meant for this backend: name the others in the case, as in backends=["{other}"]']


def faults_of_values(examiner: Examiner, problem: Problem) -> list[str]:
    """A hazard leaves no values to hold to such a fault, and may be a second bug."""
    faults = examiner.cell.faults(problem.variants[0], examiner.toolchain) if problem.outcome in HAZARDS else []
    return [
        f"the fault at {each.place} excuses only wrong values: if this is their cause, declare it too"
        for each in faults
        if each.outcome in ("bits", "unwritten")
    ]


def _scope(examiner: Examiner) -> str:
    cell = examiner.cell
    params = f", params={_literal(cell.point.labels)}" if cell.point.labels else ""
    return f'"{cell.case}", "why", backends="{cell.target.backend}"{params}'


def _literal(value: Any) -> str:
    return json.dumps(value) if isinstance(value, str | list | dict) else repr(value)
