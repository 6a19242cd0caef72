"""A cell: one params point of a case on one target."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from harness import backends
from harness.core.errors import GoldenError, blamed_on
from harness.core.inputs import Inputs
from harness.core.points import UNNAMED, Point, call
from harness.core.targets import Target
from harness.core.tensors import as_array
from harness.core.tolerance import Tolerance
from harness.declare.case import Case
from harness.declare.rules import Fault, Policy, Rule
from harness.numerics import Array


@dataclass(frozen=True, eq=False)
class CaseFile:
    """`nodeid` is its path as pytest prints it, and `name` its folder in the store."""

    path: Path
    nodeid: str
    name: str
    cases: dict[str, Case]
    rules: list[Rule]


@dataclass(frozen=True, eq=False)
class Cell:
    file: CaseFile
    case: Case
    point: Point
    target: Target
    rules: list[Rule]

    @property
    def name(self) -> str:
        return self.id.rpartition("::")[2]

    @cached_property
    def id(self) -> str:
        return cell_id(self.file.nodeid, self.case.name, self.point.name, str(self.target))

    @property
    def dsl(self) -> str:
        return backends.get(self.target.backend).dsl

    @cached_property
    def variants(self) -> dict[str, Point]:
        return {variant.name: variant for variant in self.each_variant()}

    def each_variant(self) -> Iterator[Point]:
        for variant in self.case.variants_in(self.dsl):
            # A builder that lacks an axis stands for that axis's first value.
            grid = self.point.values | self.case.variants[0].values | variant.values
            if self.case.when is None or call(self.case.when, (), grid, **self._where):
                yield variant

    @property
    def _where(self) -> dict[str, str]:
        return {"backend": self.target.backend, "arch": self.target.arch}

    @property
    def inputs(self) -> Inputs:
        return _generate(self.case, self.point)

    @property
    def pass_configs(self) -> dict[str, Any]:
        chosen = [each for name, each in self.case.pass_configs.items() if fnmatchcase(self.target.backend, name)]
        return {key: value for configs in chosen for key, value in configs.items()}

    def kernel(self, variant: str) -> Any:
        """Run the builder."""
        grid = self.point.values | self.variants[variant].values
        return call(self.case.builders[self.dsl], (), grid, inputs=self.inputs.values, **self._where)

    def faults(self, variant: str, toolchain: Mapping[str, str]) -> list[Fault]:
        return [rule for rule in self._rules(self.variants[variant], toolchain) if isinstance(rule, Fault)]

    def policies(self, toolchain: Mapping[str, str]) -> list[Policy]:
        return [rule for rule in self._rules(self.case.variants[0], toolchain) if isinstance(rule, Policy)]

    def policy(self, toolchain: Mapping[str, str]) -> dict[str, Any]:
        """The settings of the policies in force."""
        owners: dict[str, Policy] = {}
        for rule in self.policies(toolchain):
            for key, value in rule.settings.items():
                if owners.setdefault(key, rule).settings[key] != value:
                    raise GoldenError(f"the policies at {owners[key].place} and {rule.place} disagree on {key}")
        return {key: rule.settings[key] for key, rule in owners.items()}

    def _rules(self, variant: Point, toolchain: Mapping[str, str]) -> Iterator[Rule]:
        whole = Point(variant.name, variant.labels, self.case.variants[0].values | variant.values)
        for rule in self.rules:
            scope = rule.scope
            if (
                scope.has_point(self.point)
                and scope.has_variant(self.point, self.target, whole)
                and scope.has_toolchain(self.target, toolchain)
            ):
                yield rule

    def reference(self, policy: Mapping[str, Any], values: list[Any] | None = None) -> list[Array] | None:
        """What the reference gives for the cell's inputs, or for other `values`."""
        if self.case.reference is None:
            return None
        with np.errstate(all="ignore"):
            returned = call(self.case.reference, values or self.inputs.values, self.point.values, **policy)
        return [as_array(each) for each in (returned if isinstance(returned, tuple | list) else [returned])]

    def tolerances(self, count: int) -> list[Tolerance | None]:
        given: Any = self.case.tolerance
        if callable(given):
            given = call(given, (), self.point.values, **self._where)
        listed = list(given) if isinstance(given, list | tuple) else [given] * count
        if len(listed) != count or not all(each is None or isinstance(each, Tolerance) for each in listed):
            raise GoldenError(
                f"{self.case.place}: give one tolerance(...), or a list with one for each of {count} outputs"
            )
        return listed


def cell_id(file: str, case: str, point: str, target: str) -> str:
    return f"{file}::{case}[{'' if point == UNNAMED else f'{point}-'}{target}]"


@lru_cache(4)
def _generate(case: Case, point: Point) -> Inputs:
    returned = call(case.inputs, (), point.values)
    with blamed_on(case.place):
        inputs = Inputs.of(returned)
        if inputs.is_sweep != case.exhaustive:
            raise GoldenError("inputs.sweep() and exhaustive=True go together")
    return inputs
