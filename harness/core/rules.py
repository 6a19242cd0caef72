"""Policies and faults: what a backend does on purpose, and what it gets wrong."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from harness.core.points import Point, call
from harness.core.records import HAZARDS
from harness.core.targets import CHECKOUT, Target

Choices = Mapping[str, Any]


@dataclass(frozen=True)
class Scope:
    """`cases` holds patterns of names, and the name and place of each case that was given as such."""

    cases: list[str | tuple[str, str]]
    backends: list[str] | None
    archs: list[str] | None
    params: Choices
    variants: Choices
    when: Callable[..., Any] | None
    versions: dict[str | None, SpecifierSet]

    def has_case(self, name: str, place: str) -> bool:
        return any(fnmatchcase(name, each) if isinstance(each, str) else each == (name, place) for each in self.cases)

    def among(self, names: Collection[str]) -> list[str]:
        """Those that may be of its cases. Most rules name theirs, and thousands need not each look at every one."""
        given = dict.fromkeys(each if isinstance(each, str) else each[0] for each in self.cases)
        return [each for each in given if each in names] if all(map(str.isidentifier, given)) else list(names)

    def has_point(self, point: Point) -> bool:
        return _chosen(point, self.params)

    def has_variant(self, point: Point, target: Target, variant: Point) -> bool:
        if not (target.among(self.backends, self.archs) and _chosen(variant, self.variants)):
            return False
        grid = point.values | variant.values
        return self.when is None or bool(call(self.when, (), grid, **target.keywords))

    def has_toolchain(self, compiler: str, toolchain: Mapping[str, str]) -> bool:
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


@dataclass(frozen=True, eq=False)
class Rule:
    scope: Scope
    reason: str
    link: str | None
    place: str


@dataclass(frozen=True, eq=False)
class Policy(Rule):
    settings: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Fault(Rule):
    outcome: str
    where: Callable[..., Any] | None
    gives: Callable[..., Any] | None

    def covers(self, kind: str) -> bool:
        """A hazard and the way in which it shows on hardware stand for each other."""
        return kind == self.outcome or kind in HAZARDS.get(self.outcome, ()) or self.outcome in HAZARDS.get(kind, ())

    @property
    def is_race(self) -> bool:
        """Whether hardware may give any values in its region, and other ones in each run."""
        return self.covers("unstable") or (self.outcome == "out-of-bounds" and self.where is not None)
