"""A cell: a kernel with its inputs, on one target. It is the unit that gets a verdict."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from harness.core.errors import GoldenError, blamed_on
from harness.core.inputs import Inputs
from harness.core.points import DEFAULT, UNNAMED, Point, call
from harness.core.rules import Fault, Policy, Rule
from harness.core.targets import Target
from harness.core.tensors import as_array, is_tensor
from harness.core.tolerance import Tolerance, Tolerances, differs
from harness.numerics import Array, format_of, widen


class Origin(Protocol):
    """Where a cell comes from, such as a case. A cell holds functions, so workers are sent this in its place."""

    @property
    def path(self) -> Path:
        """The file whose patches and fixtures reach the kernel."""

    @property
    def stamp(self) -> str:
        """A digest of the source of the kernel and its inputs. It tells whether a result that travelled is current."""

    @property
    def revision(self) -> str:
        """Likewise, of the reference's source too."""

    def cell(self, target: Target) -> "Cell":
        """Makes the cell. Raises UncheckedError for a target that it is not meant for."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Cell:
    """`builder`, `generator` and what follows them are as docs/cases.md describes them for a case."""

    origin: Origin
    target: Target
    # Its id is `FILE::CASE[POINT-TARGET]`. `folder` holds its golden, in the store, and errors name `place`.
    file: str
    case: str
    point: Point = DEFAULT
    folder: str = ""
    place: str = ""
    doc: str = ""

    builder: Callable[..., Any]
    generator: Callable[..., Any]
    reference: Callable[..., Any] | None = None
    tolerance: Tolerances = None
    variants: Mapping[str, Point] = field(default_factory=lambda: {UNNAMED: DEFAULT})
    # A variant that lacks an axis stands for this one's value on it.
    first_variant: Point = DEFAULT
    pass_configs: Mapping[str, Any] = field(default_factory=dict)
    allow_refusal: bool = False
    # A pattern that the compiler's words must hold.
    must_refuse: str | None = None
    deterministic: bool = True
    exhaustive: bool = False
    # Whether to build it even where it cannot run and the user has not asked.
    is_always_built: bool = False
    # It is a launch in an ordinary test, whose own assertions stand for a reference.
    is_judged_by_test: bool = False

    # A function, since rules may lie in any file and only the judge needs them. `versions=` speaks of `compiler`.
    rules: Callable[[], Sequence[Rule]] = tuple
    compiler: str = ""

    @cached_property
    def id(self) -> str:
        return cell_id(self.file, self.case, self.point.name, str(self.target))

    @property
    def name(self) -> str:
        return self.id.rpartition("::")[2]

    @property
    def inputs(self) -> Inputs:
        return _generate(self.generator, self.point, self.place, self.exhaustive)

    @property
    def has_reference(self) -> bool:
        return self.reference is not None or self.is_judged_by_test

    def grid(self, variant: str) -> dict[str, Any]:
        return self.point.values | self.variants[variant].values

    def kernel(self, variant: str) -> Any:
        """Run the builder."""
        return call(self.builder, (), self.grid(variant), inputs=self.inputs.values, **self.target.keywords)

    def faults(self, variant: str, toolchain: Mapping[str, str]) -> list[Fault]:
        return [rule for rule in self._in_force(self.variants[variant], toolchain) if isinstance(rule, Fault)]

    def policies(self, toolchain: Mapping[str, str]) -> list[Policy]:
        return [rule for rule in self._in_force(self.first_variant, toolchain) if isinstance(rule, Policy)]

    def policy(self, toolchain: Mapping[str, str]) -> dict[str, Any]:
        """The settings of the policies in force."""
        owners: dict[str, Policy] = {}
        for rule in self.policies(toolchain):
            for key, value in rule.settings.items():
                if owners.setdefault(key, rule).settings[key] != value:
                    raise GoldenError(f"the policies at {owners[key].place} and {rule.place} disagree on {key}")
        return {key: rule.settings[key] for key, rule in owners.items()}

    def _in_force(self, variant: Point, toolchain: Mapping[str, str]) -> Iterator[Rule]:
        whole = Point(variant.name, variant.labels, self.first_variant.values | variant.values)
        for rule in self.rules():
            scope = rule.scope
            is_chosen = scope.has_point(self.point) and scope.has_variant(self.point, self.target, whole)
            if is_chosen and scope.has_toolchain(self.compiler, toolchain):
                yield rule

    def expected(self, policy: Mapping[str, Any], values: list[Any] | None = None) -> list[Array] | None:
        """What the reference gives for the cell's inputs, or for other `values`."""
        if self.reference is None:
            return None
        with np.errstate(all="ignore"):
            returned = call(self.reference, values or self.inputs.values, self.point.values, **policy)
        return [as_array(each) for each in (returned if isinstance(returned, tuple | list) else [returned])]

    def tolerances(self, count: int) -> list[Tolerance | None]:
        given: Any = self.tolerance
        if callable(given):
            given = call(given, (), self.point.values, **self.target.keywords)
        listed = list(given) if isinstance(given, list | tuple) else [given] * count
        if len(listed) != count or not all(each is None or isinstance(each, Tolerance) for each in listed):
            wanted = f"one tolerance(...), or a list with one for each of {count} outputs"
            raise GoldenError(f"{self.place}: give {wanted}, such as harness.tolerance(rel=1e-5, abs=1e-6)")
        if self.exhaustive and any(each and (each.may_miss or each.accepts) for each in listed):
            raise GoldenError(f"{self.place}: an exhaustive case is judged input by input, with no may_miss or accepts")
        return listed

    def rejects(self, got: Array, right: Array, allowed: Tolerance | None) -> Array:
        """Where the reference rejects an output."""
        if allowed is None or allowed.accepts is None:
            missed = differs(got, right, allowed)
            return np.zeros_like(missed) if allowed and allowed.forgives(missed, got, right) else missed
        # NumPy would do sums of narrow formats in those formats.
        pair = [widen(each).astype(np.float64) if format_of(each).is_float else widen(each) for each in (got, right)]
        is_alike = ~differs(got, right)
        with np.errstate(all="ignore"):
            answer = call(allowed.accepts, pair, self.point.values, inputs=self.inputs.values)
        accepted = as_array(answer) if is_tensor(answer) else np.asarray(answer)
        if accepted.dtype != bool or accepted.shape not in ((), got.shape):
            raise GoldenError(
                f"{self.place}: accepts must return True, False or a mask of the output, not {answer!r:.60}"
            )
        if not accepted.shape and not accepted and not is_alike.all():
            accepted = is_alike
        return np.asarray(~accepted | ~(is_alike | (np.isfinite(pair[0]) & np.isfinite(pair[1]))))


def cell_id(file: str, case: str, point: str, target: str) -> str:
    return f"{file}::{case}[{'' if point == UNNAMED else f'{point}-'}{target}]"


@lru_cache(4)
def _generate(generator: Callable[..., Any], point: Point, place: str, exhaustive: bool) -> Inputs:
    returned = call(generator, (), point.values)
    with blamed_on(place):
        inputs = Inputs.of(returned)
        if inputs.is_sweep != exhaustive:
            raise GoldenError("inputs.sweep() and exhaustive=True go together")
    return inputs
