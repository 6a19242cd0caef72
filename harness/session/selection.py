"""Which targets and cells a command is about."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from _pytest.mark.expression import Expression

from harness import backends
from harness.core import Cell, Target, digest
from harness.core.errors import GoldenError
from harness.core.targets import GPU_ARCHS, HOST, USUAL_GPU, check_arch, hardware, sm_number
from harness.declare.case import Case
from harness.declare.project import CaseFile, Project
from harness.store.folder import Store, store_at, target_of
from harness.store.places import Place

_GPU_ARCH = re.compile(r"sm_\d+")


class CaseFileError(GoldenError):
    """One does not load."""


def _listed(values: Sequence[str]) -> list[str]:
    return [each.strip() for value in values for each in value.split(",") if each.strip()]


def chosen_backends(names: Sequence[str]) -> list[str]:
    patterns = ("*" if each == "all" else each for each in _listed(names))
    return list(dict.fromkeys(name for each in patterns for name in backends.matching(each)))


def chosen_archs(archs: Sequence[str]) -> list[str]:
    aliases = {"all": [HOST, *GPU_ARCHS], "cpu": [HOST]}
    return list(dict.fromkeys(arch for each in _listed(archs) for arch in aliases.get(each) or [check_arch(each)]))


@dataclass(frozen=True)
class Selection:
    """`backends` and `archs` are None where the user chose none. `given` are the targets of results handed in.

    `owed` are those that must have results too, so that a lost job's cells are there to fail.
    """

    project: Project
    backends: list[str] | None = None
    archs: list[str] | None = None
    all_archs: bool = False
    given: frozenset[Target] = frozenset()
    owed: frozenset[Target] = frozenset()

    @classmethod
    def parse(
        cls, project: Project, names: Sequence[str], archs: Sequence[str], given: frozenset[Target] = frozenset()
    ) -> "Selection":
        chosen, named = chosen_backends(names), chosen_archs(archs)
        selection = cls(project, chosen or None, named or None, "all" in _listed(archs), given)
        if chosen and named and not backends.targets(chosen, named):
            raise GoldenError(f"none of {', '.join(chosen)} runs on {', '.join(named)}")
        return selection

    @property
    def store(self) -> Store:
        return store_at(self.project.settings.snapshots)

    @cached_property
    def _ledgers(self) -> list[str]:
        """The target of each."""
        return list(map(target_of, self.store.case_ledgers()))

    @cached_property
    def recorded(self) -> set[str]:
        return set(self._ledgers)

    def owing_all_recorded(self) -> "Selection":
        recorded = [each for each in self.recorded if self.backends is None or each.partition(":")[0] in self.backends]
        if unknown := sorted(each for each in recorded if each.partition(":")[0] not in backends.names()):
            raise GoldenError(f"--golden-require is not met: the backend of {' '.join(unknown)} is not installed here")
        return replace(self, owed=frozenset(map(Target.parse, recorded)))

    @cached_property
    def _gpu(self) -> str:
        """With no GPU, the arch with the most ledgers stands in, or the newest of several."""
        if gpu := hardware().gpu:
            return gpu
        archs = Counter(arch for each in self._ledgers if _GPU_ARCH.fullmatch(arch := each.partition(":")[2]))
        return max(archs, key=lambda arch: (archs[arch], sm_number(arch)), default=USUAL_GPU)

    def targets(self, case: Case) -> list[Target]:
        names = self.backends or backends.names()
        if self.given and self.archs is None:
            return sorted(target for target in self.given | self.owed if target.backend in names)
        own = case.named_archs if self.archs is None or self.all_archs else []
        chosen = backends.targets(names, list(dict.fromkeys([*(self.archs or [HOST, self._gpu]), *own])))
        return chosen + sorted(target for target in self.given if target.backend in names and target not in chosen)

    def asks_for(self, target: Target) -> bool:
        """Whether the user has chosen or recorded it. Its cells are then built even where they cannot run."""
        return self.archs is not None or self.backends is not None or str(target) in self.recorded

    def cells_of(self, file: CaseFile) -> Iterator[Cell]:
        self.project.check_declarations(file)
        for case in file.cases.values():
            yield from self.project.cells(file, case, self.targets(case))

    def cells(self, keyword: str | None = None, *, exhaustive: bool = False) -> list[Cell]:
        """For commands other than pytest, which have no way to report one file and go on."""
        self.project.check_test_modules()
        for error in self.project.failures.values():
            if isinstance(error, GoldenError):
                raise CaseFileError(str(error))
        selects = keyword_matcher(keyword)
        cells = (cell for file in self.project.files for cell in self.cells_of(file))
        return [cell for cell in cells if cell.exhaustive == exhaustive and selects(cell.id)]


def keyword_matcher(keyword: str | None) -> Callable[[str], bool]:
    """pytest's -k, on a cell's id."""
    if not keyword:
        return lambda _: True
    try:
        expression = Expression.compile(keyword)
    except Exception as error:
        raise GoldenError(f"bad -k expression {keyword!r}: {error}") from None

    def matches(cell_id: str) -> bool:
        parts = cell_id.lower().replace("::", "/").split("/")
        return expression.evaluate(lambda word, /, **_: any(word.lower() in part for part in parts))

    return matches


@dataclass(frozen=True)
class Shard:
    number: int
    count: int

    @classmethod
    def parse(cls, text: str) -> "Shard":
        number, _, count = text.partition("/")
        if not (number.isdecimal() and count.isdecimal() and 1 <= int(number) <= int(count)):
            raise GoldenError(f"a shard is I/N with I from 1 to N, not {text!r}")
        return cls(int(number), int(count))

    def holds(self, cell: Cell) -> bool:
        """Each case's points are dealt in turn, from a seat of its own: no other case can move them."""
        return (int(digest(*cell.folder.rsplit("/", 1)), 16) + cell.point.position) % self.count == self.number - 1

    def holds_test(self, place: Place) -> bool:
        return int(digest(place.folder, place.point), 16) % self.count == self.number - 1
