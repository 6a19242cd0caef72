"""A case: kernel builders, an input generator and a reference."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from harness import backends as registry
from harness.backends.base import Bound
from harness.core import Point, Target
from harness.core.errors import GoldenError
from harness.core.points import UNNAMED, call, keywords
from harness.core.targets import check_arch, check_arch_pattern
from harness.core.tolerance import Tolerances
from harness.declare import module
from harness.declare.grid import Grid, points
from harness.sequential import SequentialReference, sequential_reference

Function = Callable[..., Any]


def bind(kernel: Any, /, *args: Any, **kwargs: Any) -> Bound:
    """A `@tilelang.jit` kernel with its compile-time arguments. An eager kernel's tensors default to the inputs."""
    return Bound(kernel, args, kwargs)


@dataclass(eq=False)
class Case:
    """`options` are those that its cells take as they are."""

    name: str
    params: list[Point]
    variants: list[Point]
    backends: list[str] | None
    archs: list[str] | None
    when: Function | None
    pass_configs: Mapping[str, Mapping[str, Any]]
    options: dict[str, Any]
    place: str = ""
    builders: dict[str, Function] = field(default_factory=dict)
    _variants: dict[str, list[Point]] = field(default_factory=dict)

    def kernel(self, dsl: str) -> Callable[[Function], Function]:
        """Add a builder in another DSL. It has the variants whose names it takes."""

        def add(builder: Function) -> Function:
            registry.check_dsl(dsl)
            if self.place and self.place.rpartition(":")[0] != module.importing_frame().f_code.co_filename:
                raise GoldenError(f"a builder must be added in the file of its case, {self.place}")
            if dsl in self.builders:
                raise GoldenError(f"case {self.name} already has a {dsl} builder")
            self.builders[dsl] = builder
            named, takes_any = keywords(builder)
            distinct = {}
            for variant in self.variants:
                labels = {key: label for key, label in variant.labels.items() if takes_any or key in named}
                name = ",".join(map("=".join, labels.items())) or UNNAMED
                distinct[name] = Point(name, labels, {key: variant.values[key] for key in labels})
            self._variants[dsl] = list(distinct.values())
            return builder

        return add

    def variants_on(self, point: Point, target: Target) -> Iterator[Point]:
        """Of a target that fits, those that `when` lets through."""
        for variant in self._variants[registry.get(target.backend).dsl]:
            grid = point.values | self.variants[0].values | variant.values
            if self.when is None or call(self.when, (), grid, **target.keywords):
                yield variant

    def fits(self, target: Target) -> bool:
        return registry.get(target.backend).dsl in self.builders and target.among(self.backends, self.archs)

    @cached_property
    def named_archs(self) -> list[str]:
        """Those that it names one by one."""
        return [check_arch(each) for each in self.archs or () if each not in ("gpu", "cpu") and not each.endswith("+")]

    @cached_property
    def points(self) -> dict[str, Point]:
        return {each.name: each for each in self.params}


def case(
    *,
    inputs: Function,
    reference: Function | None = None,
    tolerance: Tolerances = None,
    params: Grid | list[Grid] | None = None,
    variants: Grid | list[Grid] | None = None,
    dsl: str = "tilelang",
    backends: Sequence[str] | None = None,
    archs: Sequence[str] | None = None,
    when: Function | None = None,
    pass_configs: Mapping[str, Mapping[str, Any]] | None = None,
    allow_refusal: bool = False,
    must_refuse: bool | str = False,
    deterministic: bool = True,
    exhaustive: bool = False,
    name: str | None = None,
) -> Callable[[Function], Case]:
    """Declare the decorated kernel builder as a case. docs/cases.md describes each argument."""
    if not callable(inputs):
        raise GoldenError("inputs must be a function, as in inputs=lambda: [array]")
    if reference is None and (tolerance is not None or not deterministic):
        raise GoldenError("a tolerance or deterministic=False needs a reference to hold the result to")
    if name is not None and not (name.isidentifier() and name.isascii()):
        raise GoldenError(f"a case's name must be an ASCII identifier, not {name!r}")
    options: dict[str, Any] = {
        "generator": inputs,
        "reference": reference,
        "tolerance": tolerance,
        "exhaustive": exhaustive,
    }
    options |= {"allow_refusal": allow_refusal, "deterministic": deterministic}
    if must_refuse is not False:
        options["must_refuse"] = "" if must_refuse is True else re.compile(must_refuse).pattern

    def declare(builder: Function) -> Case:
        declared = Case(
            name=name or builder.__name__,
            params=points(params, "params"),
            variants=points(variants, "variants"),
            backends=patterns(backends, registry.matching),
            archs=patterns(archs, check_arch_pattern),
            when=when,
            pass_configs=pass_configs or {},
            options=options | {"doc": inspect.getdoc(builder) or ""},
        )
        if reference is sequential_reference:
            declared.options["reference"] = SequentialReference(builder)
        patterns(list(declared.pass_configs), registry.matching)
        _check_variants(declared, builder)
        declared.kernel(dsl)(builder)
        declared.place = module.place()
        return module.register(declared)

    return declare


def patterns(given: str | Sequence[str] | None, check: Callable[[str], object]) -> list[str] | None:
    if given is None:
        return None
    listed = [given] if isinstance(given, str) else list(given)
    for each in listed:
        check(each)
    return listed


def _check_variants(declared: Case, builder: Function) -> None:
    named, takes_any = keywords(builder)
    keys = {key for variant in declared.variants for key in variant.labels}
    if shared := keys & {key for point in declared.params for key in point.labels}:
        raise GoldenError(f"{sorted(shared)} cannot be in both params and variants")
    if not takes_any and (ignored := keys - set(named)):
        raise GoldenError(f"the builder of {declared.name} must take its variants {sorted(ignored)} as arguments")
