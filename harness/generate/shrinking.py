"""Shrinks failing kernels.

A call of nvcc costs much the same for one kernel as for twenty, so candidates go in batches. The reducers of
Hypothesis and C-Reduce ask for one answer at a time.
"""

import itertools
from collections.abc import Generator

from harness.generate.edits import Edit, applied, edits_of, one_output_each, without_dead_code
from harness.generate.kernel import GeneratedKernel

_BATCH = 10
_MOST_ROUNDS = 25


def _promising(kernel: GeneratedKernel, useless: set[tuple[str, str]]) -> list[Edit]:
    """A deletion that was useless gets another try at the end, since what needed its statement may have gone."""
    kept = (each for each in edits_of(kernel) if each.key not in useless or not each.new)
    return sorted(kept, key=lambda each: each.key in useless)


class Shrinker:
    """`best` is the smallest kernel so far that fails as the first did."""

    def __init__(self, kernel: GeneratedKernel) -> None:
        self.best = kernel
        self._steps = self._shrink()
        self.candidates = next(self._steps, [])

    def tell(self, fails: list[bool]) -> None:
        """Of each of the `candidates`. There are none once it has finished."""
        try:
            self.candidates = self._steps.send(fails)
        except StopIteration:
            self.candidates = []

    def _shrink(self) -> Generator[list[GeneratedKernel], list[bool], None]:
        useless: set[tuple[str, str]] = set()
        leaps, seen = list(one_output_each(self.best)), {self.best}
        for number in range(_MOST_ROUNDS):
            base, tried = (
                self.best,
                dict[GeneratedKernel, Edit | None]((each, None) for each in leaps if each not in seen),
            )
            # The first leaps may take away nine lines in ten.
            for edit in _promising(base, useless) if number or not tried else ():
                if (made := applied(base, [edit])) and made not in seen:
                    tried.setdefault(made, edit)
                if len(tried) >= _BATCH:
                    break
            if not tried:
                return
            seen.update(tried)
            answers = dict(zip(tried, (yield list(tried)), strict=True))
            useless.update(edit.key for made, edit in tried.items() if edit and not answers[made])
            failing = sorted(filter(answers.get, tried), key=lambda each: (each.size, each.body))
            self.best = failing[0] if failing else base
            # Edits that keep the failure alone mostly keep it together.
            kept = list(filter(None, map(tried.get, failing)))
            together = (applied(base, kept[:count]) for count in {len(kept), len(kept) // 2} if count > 1)
            leaps = [each for each in itertools.chain(together, [without_dead_code(self.best)]) if each]
            leaps = [each for each in leaps if each.size <= self.best.size]
