"""`policy` and `fault`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from harness import backends as registry
from harness.core import Fault, Policy
from harness.core.errors import GoldenError
from harness.core.records import HAZARDS
from harness.core.rules import Choices, Scope
from harness.core.targets import check_arch_pattern
from harness.declare import module
from harness.declare.case import Case, patterns

Cases = Case | str | Sequence[Case | str]
Names = str | Sequence[str] | None
Versions = str | Mapping[str, str]

FAULT_OUTCOMES = ("bits", "unwritten", "refused", "crashed", "timed-out", "unstable", "overran", *HAZARDS)
_WITH_REGION = ("bits", "unwritten", "unstable", "raced", "uninitialised", "out-of-bounds")


def policy(
    cases: Cases = "*",
    reason: str = "",
    *,
    link: str | None = None,
    backends: Names = None,
    archs: Names = None,
    params: Choices | None = None,
    when: Callable[..., Any] | None = None,
    versions: Versions | None = None,
    **settings: Any,
) -> Policy:
    """A rule that backends follow on purpose. Each setting goes to the references that name it as a keyword.

    The setting `bitwise=False` is the harness's own: the bits may vary, and only the reference judges them.
    """
    if not settings:
        raise GoldenError('a policy needs a setting, as in overflow="saturate"')
    scope = _scope(cases, backends, archs, versions, when, params, None)
    return module.register(Policy(scope, reason, link, module.place(), settings))


def fault(
    cases: Cases,
    reason: str,
    *,
    link: str | None = None,
    backends: Names = None,
    archs: Names = None,
    params: Choices | None = None,
    variants: Choices | None = None,
    when: Callable[..., Any] | None = None,
    versions: Versions | None = None,
    where: Callable[..., Any] | None = None,
    gives: Callable[..., Any] | None = None,
    outcome: str = "bits",
) -> Fault:
    """An upstream bug. `where` takes the inputs and returns a mask of the output elements that may be wrong.

    `gives` takes the same, and returns the wrong values. An element that holds any other is not excused.
    """
    if outcome not in FAULT_OUTCOMES:
        raise GoldenError(f"unknown outcome {outcome!r}; choose from {', '.join(FAULT_OUTCOMES)}")
    if where is not None and outcome not in _WITH_REGION:
        raise GoldenError(f"`where` picks elements, and the outcome {outcome!r} has none: narrow by params or variants")
    if gives is not None and outcome != "bits":
        raise GoldenError(f"`gives` states values, and the outcome {outcome!r} has none that could be stated")
    if not all(each is None or callable(each) for each in (where, gives)):
        raise GoldenError("`where` and `gives` are functions of the inputs, as in gives=lambda a: 0")
    scope = _scope(cases, backends, archs, versions, when, params, variants)
    return module.register(Fault(scope, reason, link, module.place(), outcome, where, gives))


def _scope(
    cases: Cases, backends: Names, archs: Names, versions: Versions | None, when: Any, params: Any, variants: Any
) -> Scope:
    ranges: Mapping[Any, str] = {None: versions} if isinstance(versions, str) else versions or {}
    try:
        specifiers = {package: SpecifierSet(text) for package, text in ranges.items()}
    except InvalidSpecifier:
        raise GoldenError(f'versions={versions!r} is no version range; write it as "<0.1.16" or ">=4.7,<5"') from None
    listed = [cases] if isinstance(cases, Case | str) else cases
    return Scope(
        cases=[(each.name, each.place) if isinstance(each, Case) else each for each in listed],
        backends=patterns(backends, registry.matching),
        archs=patterns(archs, check_arch_pattern),
        params=params or {},
        variants=variants or {},
        when=when,
        versions=specifiers,
    )
