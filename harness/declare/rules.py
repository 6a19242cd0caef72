"""Policies and faults: what a backend does on purpose, and what it gets wrong."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from harness import backends as registry
from harness.core.errors import GoldenError
from harness.core.points import Point, call
from harness.core.targets import CHECKOUT, Target, check_arch_pattern
from harness.declare import module
from harness.declare.case import Case, patterns

Cases = Case | str | Sequence[Case | str]
Choices = Mapping[str, Any]
Versions = str | Mapping[str, str]

FAULT_OUTCOMES = ("bits", "unwritten", "refused", "crashed", "timed-out", "unstable", "overran")


@dataclass(frozen=True)
class Scope:
    cases: list[Case | str]
    backends: list[str] | None
    archs: list[str] | None
    params: Choices
    variants: Choices
    when: Callable[..., Any] | None
    versions: dict[str | None, SpecifierSet]

    def has_case(self, case: Case) -> bool:
        return any(
            fnmatchcase(case.name, each)
            if isinstance(each, str)
            else (each.name, each.place) == (case.name, case.place)
            for each in self.cases
        )

    def has_point(self, point: Point) -> bool:
        return _chosen(point, self.params)

    def has_variant(self, point: Point, target: Target, variant: Point) -> bool:
        if not (target.among(self.backends, self.archs) and _chosen(variant, self.variants)):
            return False
        grid = point.values | variant.values
        return self.when is None or bool(call(self.when, (), grid, backend=target.backend, arch=target.arch))

    def has_toolchain(self, target: Target, toolchain: Mapping[str, str]) -> bool:
        compiler = registry.get(target.backend).packages[0]
        found = [(toolchain.get(package or compiler), wanted) for package, wanted in self.versions.items()]
        return all(version and wanted.contains(_ordered(version), prereleases=True) for version, wanted in found)


def _chosen(point: Point, choices: Choices) -> bool:
    return all(
        key in point.labels and point.labels[key] in map(str, wanted if isinstance(wanted, list) else [wanted])
        for key, wanted in choices.items()
    )


def _ordered(version: str) -> Version:
    """A checkout keeps its last release's number, so it is placed just after that release."""
    parsed = Version(version)
    return Version(f"{parsed.base_version}.0.1") if CHECKOUT in (parsed.local or "") else parsed


@dataclass(eq=False)
class Rule:
    scope: Scope
    reason: str
    link: str | None
    place: str = field(init=False)

    def __post_init__(self) -> None:
        self.place = module.register(self)


@dataclass(eq=False)
class Policy(Rule):
    settings: dict[str, Any]


@dataclass(eq=False)
class Fault(Rule):
    outcome: str
    where: Callable[..., Any] | None
    gives: Callable[..., Any] | None


def policy(
    cases: Cases = "*",
    reason: str = "",
    *,
    link: str | None = None,
    backends: str | Sequence[str] | None = None,
    archs: str | Sequence[str] | None = None,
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
    return Policy(_scope(cases, backends, archs, params, None, when, versions), reason, link, settings)


def fault(
    cases: Cases,
    reason: str,
    *,
    link: str | None = None,
    backends: str | Sequence[str] | None = None,
    archs: str | Sequence[str] | None = None,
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
    if where is not None and outcome not in ("bits", "unwritten", "unstable"):
        raise GoldenError(f"`where` picks elements, and the outcome {outcome!r} has none: narrow by params or variants")
    if gives is not None and outcome != "bits":
        raise GoldenError(f"`gives` states values, and the outcome {outcome!r} has none that could be stated")
    if not all(each is None or callable(each) for each in (where, gives)):
        raise GoldenError("`where` and `gives` are functions of the inputs, as in gives=lambda a: 0")
    scope = _scope(cases, backends, archs, params, variants, when, versions)
    return Fault(scope, reason, link, outcome, where, gives)


def _scope(
    cases: Cases,
    backends: str | Sequence[str] | None,
    archs: str | Sequence[str] | None,
    params: Choices | None,
    variants: Choices | None,
    when: Callable[..., Any] | None,
    versions: Versions | None,
) -> Scope:
    ranges: Mapping[Any, str] = {None: versions} if isinstance(versions, str) else versions or {}
    try:
        specifiers = {package: SpecifierSet(text) for package, text in ranges.items()}
    except InvalidSpecifier:
        raise GoldenError(f'versions={versions!r} is no version range; write it as "<0.1.16" or ">=4.7,<5"') from None
    return Scope(
        cases=[cases] if isinstance(cases, Case | str) else list(cases),
        backends=patterns(backends, registry.matching),
        archs=patterns(archs, check_arch_pattern),
        params=params or {},
        variants=variants or {},
        when=when,
        versions=specifiers,
    )
