"""Sorts failures by cause, and shrinks one of each."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from harness.generate import traits
from harness.generate.edits import applied, deletion, edits_of
from harness.generate.kernel import GeneratedKernel
from harness.generate.shrinking import Shrinker
from harness.generate.trials import Answers, Trials

# Their candidates share calls of the compiler.
_SHRUNK_AT_ONCE = 3


@dataclass(eq=False)
class Failure:
    """`kernel` starts as the program `number`, and gets smaller. The causes in `cleared` are not its own."""

    number: int
    kernel: GeneratedKernel
    answers: Answers
    cleared: set["Cause"] = field(default_factory=set)
    seconds: float = 0

    @property
    def traits(self) -> frozenset[str]:
        return traits.telling(traits.traits_of(self.kernel), self.answers.symptom)


@dataclass(eq=False)
class Cause:
    """One that this run has found has an `example`, and one that is declared has the `place` of its fault."""

    traits: frozenset[str]
    symptom: tuple[str, ...]
    example: Failure | None = None
    place: str = ""
    numbers: list[int] = field(default_factory=list)

    def may_explain(self, failure: Failure) -> bool:
        is_alike = tuple(map(_kind, self.symptom)) == tuple(map(_kind, failure.answers.symptom))
        return is_alike and self.traits <= failure.traits

    def is_all_of(self, failure: Failure) -> bool:
        return self.may_explain(failure) and self.traits == failure.traits

    def covers(self, shrunk: Failure) -> bool:
        """Shrinking may leave a trait or two that the fault does not need. A single one says too little for that."""
        return self.is_all_of(shrunk) or (self.may_explain(shrunk) and len(self.traits) > 1)


def _kind(status: str) -> str:
    """One fault may leave wrong values in one kernel, and junk in the next."""
    return "bits" if status in ("uninitialised", "unstable", "unwritten") else status


class Causes:
    """`open` are the failures that have none yet. `usage` counts the programs that have each trait."""

    def __init__(self, trials: Trials, declared: list[Cause]) -> None:
        self._trials, self.all = trials, list(declared)
        self.open: list[Failure] = []
        self.usage: Counter[str] = Counter()

    def settle(self, on_progress: Callable[[], None], deadline: float) -> None:
        while self.open and time.monotonic() < deadline:
            if not self._recognise():
                self._shrink(self._unlike(), on_progress, deadline)
            on_progress()

    def _recognise(self) -> bool:
        """A failure is one of a cause if it has all its traits, and passes without the rarest. False if none may be."""
        suspects = {}
        for failure in self.open:
            if fitting := [each for each in self.all if each not in failure.cleared and each.may_explain(failure)]:
                cause = max(fitting, key=lambda each: len(each.traits))
                suspects[failure] = cause, None if cause.is_all_of(failure) else self._without(failure.kernel, cause)
        rests = [rest for _, rest in suspects.values() if rest]
        answers = dict(zip(rests, self._trials.run(rests), strict=True))
        for failure, (cause, rest) in suspects.items():
            if cause.is_all_of(failure) or (rest and answers[rest].is_judged and not answers[rest].is_failure):
                cause.numbers.append(failure.number)
                self.open.remove(failure)
                continue
            failure.cleared.add(cause)
            if rest and answers[rest].is_failure:
                failure.kernel, failure.answers = rest, answers[rest]
        return bool(suspects)

    def _without(self, kernel: GeneratedKernel, cause: Cause) -> GeneratedKernel | None:
        """As much of it as can be kept, so that another fault would still show."""
        if not cause.traits:
            return None
        rarest = min(cause.traits, key=lambda each: (self.usage[each], each))
        did = traits.by_statement(kernel.tree(), kernel.arguments)
        lines = {each.lineno for each in did if did[each] & cause.traits}
        edits = [each for each in edits_of(kernel) if not each.places or each.places[0][1] in lines]
        edits.append(deletion(each for each in did if rarest in did[each]))
        rests = (rest for each in edits if (rest := applied(kernel, [each])) and rarest not in traits.traits_of(rest))
        return max(rests, key=lambda each: each.size, default=None)

    def _unlike(self) -> list[Failure]:
        """The smallest failures that are least likely to share a cause."""
        chosen: list[Failure] = []
        for failure in sorted(self.open, key=lambda each: each.kernel.size):
            is_unlike = all(2 * len(each.traits & failure.traits) <= len(each.traits) for each in chosen)
            if is_unlike and len(chosen) < _SHRUNK_AT_ONCE:
                chosen.append(failure)
        return chosen

    def _shrink(self, failures: list[Failure], on_progress: Callable[[], None], deadline: float) -> None:
        shrinkers = {each: Shrinker(each.kernel) for each in failures}
        while time.monotonic() < deadline:
            for failure in [each for each in shrinkers if not shrinkers[each].candidates or self._is_known(each)]:
                del shrinkers[failure]
                self._conclude(failure)
            if not shrinkers:
                return
            kernels, start = [each for shrinker in shrinkers.values() for each in shrinker.candidates], time.monotonic()
            answers = dict(zip(kernels, self._trials.run(kernels), strict=True))
            for failure, shrinker in shrinkers.items():
                symptom, own = failure.answers.symptom, [answers[each] for each in shrinker.candidates]
                shrinker.tell([each.is_failure and each.symptom == symptom for each in own])
                failure.kernel, failure.answers = shrinker.best, answers.get(shrinker.best, failure.answers)
            for failure in shrinkers:
                failure.seconds += (time.monotonic() - start) / len(shrinkers)
            on_progress()

    def _is_known(self, failure: Failure) -> bool:
        return any(each.is_all_of(failure) for each in self.all)

    def _conclude(self, failure: Failure) -> None:
        """Shrinking has taken all else away, so here traits alone decide."""
        self.open.remove(failure)
        if not (cause := next((each for each in self.all if each.covers(failure)), None)):
            cause = Cause(failure.traits, failure.answers.symptom, failure)
            # An earlier one may have shrunk less well.
            for each in [each for each in self.all if each.example and cause.covers(each.example)]:
                self.all.remove(each)
                cause.numbers += each.numbers
            self.all.append(cause)
        cause.numbers.append(failure.number)
