"""Loads a project's case files and lays out their cells."""

import importlib
import itertools
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache, cached_property, partial
from pathlib import Path
from types import ModuleType

from harness import backends
from harness.core import Cell, Point, Policy, Rule, Settings, Target, digest
from harness.core.errors import GoldenError, UncheckedError, blamed_on, explain, is_skip
from harness.core.points import keywords
from harness.core.targets import CPU_ARCHS, KNOWN_SMS
from harness.declare import module, sources
from harness.declare.case import Case

MAX_CELLS = 2_000_000
_PYTESTS_OWN = re.compile("conftest|test_.*|.*_test")


@dataclass(frozen=True, eq=False)
class CaseFile:
    """`nodeid` is its path as pytest prints it, and `name` its folder in the store."""

    path: Path
    nodeid: str
    name: str
    cases: dict[str, Case]
    rules: list[Rule]


@dataclass(frozen=True)
class CasePoint:
    """The origin of a declared cell."""

    settings: Settings
    path: Path
    case: str
    point: str

    @property
    def stamp(self) -> str:
        return sources.stamp(self.path, self.settings)

    @property
    def revision(self) -> str:
        return sources.stamp(self.path, self.settings, with_references=True)

    def cell(self, target: Target) -> Cell:
        project = project_of(self.settings)
        file = project.load(self.path)
        case = file.cases[self.case]
        if target.backend not in backends.names() or not case.fits(target):
            raise UncheckedError(f"{case.name} is not for {target}")
        return project._cell(file, case, case.points[self.point], target)


class Project:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._loaded: dict[Path, CaseFile | Exception] = {}
        # Where pytest does not collect, a command loads the conftest.py files above a case file here.
        self.before_import: Callable[[Path], object] = lambda _: None
        sources.prepare_imports(settings)

    @cached_property
    def _modules(self) -> dict[Path, Path]:
        """Each Python file that is no helper, and the case folder that holds it. pytest follows links too."""
        found: dict[Path, Path] = {}
        for folder in self.settings.case_folders:
            paths = []
            for parent, children, names in os.walk(folder, followlinks=True):
                above = {each.resolve() for each in (Path(parent), *Path(parent).parents)}
                children[:] = [at for at in children if at[0] not in "_." and Path(parent, at).resolve() not in above]
                paths += [Path(parent, each) for each in names if each.endswith(".py") and each[0] not in "_."]
            found |= dict.fromkeys(sorted(paths), folder)
        return found

    @cached_property
    def paths(self) -> dict[Path, Path]:
        """Each case file, and the case folder that holds it."""
        return {path: folder for path, folder in self._modules.items() if not _PYTESTS_OWN.fullmatch(path.stem)}

    @cached_property
    def real_paths(self) -> set[Path]:
        return {path.resolve() for path in self.paths}

    def check_test_modules(self) -> None:
        """For commands, which import no test module, and would take its cases for gone."""
        for path in self._modules.keys() - self.paths.keys():
            if line := sources.first_declaration(path):
                raise GoldenError(f"{path}:{line}: {module.LOST}")

    def load(self, path: Path) -> CaseFile:
        if path not in self._loaded:
            try:
                self._loaded[path] = self._import(path)
            except ModuleNotFoundError as error:
                absent = (error.name or "") in backends.DSL_MODULES
                self._loaded[path] = (UncheckedError if absent else GoldenError)(explain(error))
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                self._loaded[path] = (UncheckedError if is_skip(error) else GoldenError)(explain(error))
        loaded = self._loaded[path]
        if isinstance(loaded, Exception):
            raise loaded
        return loaded

    def _import(self, path: Path) -> CaseFile:
        folder = self.paths[path]
        package = f"golden_cases_{digest(str(folder))}"
        if package not in sys.modules:
            sys.modules[package] = ModuleType(package)
            sys.modules[package].__path__ = [str(folder)]
        parts = path.relative_to(folder).with_suffix("").parts
        name = "/".join(parts)
        if twins := [other for other in self.paths if other != path and self._name(other) == name.casefold()]:
            raise GoldenError(f"{path} and {twins[0]} would share a snapshot folder: rename one")
        # So that a case file can give NumPy such names as "bfloat16".
        importlib.import_module("ml_dtypes")
        self.before_import(path)
        earlier = module.count()
        declared = module.declared_in(importlib.import_module(".".join([package, *parts])))
        for error in module.strays(self.real_paths, earlier):
            raise GoldenError(error)
        cases: dict[str, Case] = {}
        for case in (each for each in declared if isinstance(each, Case)):
            if (first := cases.setdefault(case.name.casefold(), case)) is not case:
                raise GoldenError(f"{case.place}: case {case.name} has the name of the one at {first.place}")
        rules = [each for each in declared if isinstance(each, Rule)]
        return CaseFile(path, self.nodeid_of(name), name, {case.name: case for case in cases.values()}, rules)

    def nodeid_of(self, name: str) -> str:
        """The path, as pytest prints it, of the file that has this folder in the store, even if it is gone."""
        paths = [folder / f"{name}.py" for folder in self.settings.case_folders]
        return Path(os.path.relpath(next(filter(Path.exists, paths), paths[0]), self.settings.root)).as_posix()

    def _name(self, path: Path) -> str:
        return str(path)[len(str(self.paths[path])) + 1 : -len(".py")].casefold()

    @cached_property
    def files(self) -> list[CaseFile]:
        """The files that load. `failures` has the others."""
        return [self.load(path) for path in self.paths if path not in self.failures]

    @cached_property
    def failures(self) -> dict[Path, Exception]:
        failures: dict[Path, Exception] = {}
        for path in self.paths:
            try:
                self.load(path)
            except (GoldenError, UncheckedError) as error:
                failures[path] = error
        return failures

    @cached_property
    def _cases_by_rule(self) -> dict[Rule, list[Case]]:
        named = defaultdict(list)
        for case in (case for file in self.files for case in file.cases.values()):
            named[case.name].append(case)
        return {
            rule: [
                case
                for name in rule.scope.among(named)
                for case in named[name]
                if rule.scope.has_case(name, case.place)
            ]
            for file in self.files
            for rule in file.rules
        }

    @cached_property
    def _rules_by_case(self) -> dict[Case, list[Rule]]:
        found = defaultdict(list)
        for rule, cases in self._cases_by_rule.items():
            for case in cases:
                found[case].append(rule)
        return found

    def _rules_for(self, case: Case) -> list[Rule]:
        return self._rules_by_case[case]

    def cells(self, file: CaseFile, case: Case, targets: Iterable[Target]) -> Iterator[Cell]:
        """Point by point, so that neighbours share their inputs."""
        fitting = list(filter(case.fits, targets))
        if len(fitting) * len(case.params) > MAX_CELLS:
            raise GoldenError(f"{case.place}: more than {MAX_CELLS:,} cells: choose fewer params or targets")
        cells = (self._cell(file, case, point, target) for point in case.params for target in fitting)
        return (cell for cell in cells if cell.variants)

    def _cell(self, file: CaseFile, case: Case, point: Point, target: Target) -> Cell:
        backend = backends.get(target.backend)
        configs = [each for name, each in case.pass_configs.items() if fnmatchcase(target.backend, name)]
        return Cell(
            origin=CasePoint(self.settings, file.path, case.name, point.name),
            target=target,
            file=file.nodeid,
            case=case.name,
            point=point,
            folder=f"{file.name}/{case.name}",
            place=case.place,
            builder=case.builders[backend.dsl],
            variants={each.name: each for each in case.variants_on(point, target)},
            first_variant=case.variants[0],
            pass_configs={key: value for each in configs for key, value in each.items()},
            is_always_built=target.arch in case.named_archs,
            rules=partial(self._rules_for, case),
            compiler=backend.packages[0],
            **case.options,
        )

    def check_declarations(self, file: CaseFile) -> None:
        """A case or rule that can never apply is a typo, unless a rule's cases may be in a file that did not load."""
        for case in file.cases.values():
            pairs = itertools.product(case.params, filter(case.fits, _every_target()))
            with blamed_on(case.place):
                has_cell = any(any(case.variants_on(*pair)) for pair in pairs)
            if not has_cell:
                raise GoldenError(f"{case.place}: this case has no target: check its dsl, backends, archs and when")
        for rule in [] if self.failures else file.rules:
            with blamed_on(rule.place):
                cases = [case for case in self._cases_by_rule[rule] if _reaches(rule, case)]
            if not cases:
                kind = type(rule).__name__.lower()
                raise GoldenError(f"{rule.place}: this {kind} matches no cell: check its cases, params and backends")
            taken = {key for case in cases if (each := case.options["reference"]) for key in keywords(each)[0]}
            for key in rule.settings if isinstance(rule, Policy) else ():
                if key != "bitwise" and key not in taken:
                    raise GoldenError(f"{rule.place}: no reference that this policy reaches takes the keyword {key!r}")


def _reaches(rule: Rule, case: Case) -> bool:
    scope = rule.scope
    targets = [target for target in _every_target() if case.fits(target) and target.among(scope.backends, scope.archs)]
    pairs = itertools.product(targets, filter(scope.has_point, case.params))
    return any(scope.has_variant(point, target, variant) for target, point in pairs for variant in case.variants)


@cache
def _every_target() -> list[Target]:
    return backends.targets(backends.names(), [*CPU_ARCHS, *(f"sm_{number}" for number in KNOWN_SMS)])


@cache
def project_of(settings: Settings) -> Project:
    return Project(settings)
