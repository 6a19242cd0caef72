"""One run of the fuzzer: rounds of new programs, each followed by the sorting and shrinking of its failures."""

import math
import re
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from tqdm import tqdm

from harness.core import Outcome
from harness.core.errors import GoldenError
from harness.core.messages import gist
from harness.generate import findings
from harness.generate.causes import Cause, Causes, Failure
from harness.generate.findings import Finding, Folder, Report
from harness.generate.generator import generate
from harness.generate.kernel import GeneratedKernel
from harness.generate.traits import traits_of
from harness.generate.trials import REFUSED, Answer, Answers, Trials

# In programs for each core. The first round is short so that trouble shows early, and a long one shares more compiles.
_FIRST_ROUND, _LONGEST_ROUND = 24, 500
UNSHRUNK = "_unshrunk"


def _generate(seed: int, number: int, is_for_cpu: bool) -> tuple[GeneratedKernel, frozenset[str]]:
    kernel = generate(seed, number, is_for_cpu=is_for_cpu)
    return kernel, traits_of(kernel)


class Campaign:
    """`releases` name the compilers of the `trials`. `on_report` is told whenever the files have changed."""

    def __init__(
        self,
        seed: int,
        trials: Trials,
        releases: Sequence[str],
        declared: list[Cause],
        folder: Path,
        on_report: Callable[[Report], None],
    ) -> None:
        self._trials, self._releases, self._folder, self._on_report = trials, releases, Folder(folder), on_report
        self.causes, self.report = Causes(trials, declared), Report(seed=seed, target=str(trials.target))
        self._refused, self._unjudged = Counter[str](), Counter[str]()
        # By cause, its answers under further releases.
        self.histories: dict[Cause, Mapping[str, Answer]] = {}

    def run(self, count: float, seconds: float) -> None:
        report, cores, deadline = self.report, self._trials.sessions[0].cores, time.monotonic() + seconds
        size, total = _FIRST_ROUND * cores, None if math.isinf(count) else count
        with tqdm(total=total, desc="fuzzing", unit="program", leave=False, disable=None) as bar:

            def save() -> None:
                self.save()
                bar.set_postfix(findings=len(report.findings) - len(self.causes.open), open=len(self.causes.open))

            while size := int(min(size, count - report.programs)):
                self._try(range(report.programs, report.programs + size))
                bar.update(size)
                save()
                if not report.judged and self._unjudged:
                    raise GoldenError(f"no program could be judged: {self._unjudged.most_common(1)[0][0]}")
                self.causes.settle(save, deadline)
                # Half of the time that is left, since its failures need some too.
                fitting = max(0, deadline - time.monotonic()) * report.programs / report.seconds / 2
                size = int(min(4 * size, _LONGEST_ROUND * cores, fitting)) if fitting > cores else 0

    def _try(self, numbers: range) -> None:
        start, report, target = time.monotonic(), self.report, self._trials.target
        workers = self._trials.sessions[0].workers
        workers.expect([target])
        pool = workers.pool("building", len(numbers))
        for number in numbers:
            pool.submit(number, _generate, report.seed, number, not target.is_gpu)
        kernels = {}
        for number, made in sorted(pool.replies.finished(), key=lambda pair: pair[0]):
            if isinstance(made, Outcome):
                raise GoldenError(f"program {number} could not be generated: {made.detail}")
            kernels[number] = made[0]
            self.causes.usage.update(made[1])
        # Between two releases, a refusal can be a finding.
        tried = self._trials.run(list(kernels.values()), is_draft=len(self._releases) == 1)
        for (number, kernel), answers in zip(kernels.items(), tried, strict=True):
            self._count(answers)
            if answers.is_failure:
                self.causes.open.append(Failure(number, kernel, answers))
        report.seconds += time.monotonic() - start

    def _count(self, answers: Answers) -> None:
        self.report.programs += 1
        self.report.judged += answers.is_judged
        if not answers.is_judged:
            answer = min(answers.each, key=lambda each: (not each.words or each.is_wrong, each.status == REFUSED))
            reason = re.sub(r"\b[a-zA-Z]*\d\w*", "N", gist(answer.words).removeprefix(": "))[:120]
            (self._refused if answer.status == REFUSED else self._unjudged)[reason] += 1

    def save(self) -> None:
        report, files = self.report, dict[Path, str]()

        def finding(failure: Failure, cause: Cause | None) -> Finding:
            name = findings.name_of(failure, self._trials.target)
            path = self._folder.path / ("" if cause else UNSHRUNK) / f"{name}.py"
            answers = (cause and self.histories.get(cause)) or dict(
                zip(self._releases, failure.answers.each, strict=True)
            )
            files[path] = findings.case_file(failure, name, report.seed, self._trials.target, answers)
            return Finding(
                file=str(path),
                summary=findings.summary_of(failure),
                details=failure.answers.worst.words,
                evidence=failure.answers.worst.evidence,
                releases={release: each.status for release, each in answers.items()},
                programs=sorted(cause.numbers) if cause else [failure.number],
                lines=failure.kernel.lines,
                is_shrunk=cause is not None,
                seconds=round(failure.seconds, 1),
            )

        report.findings = [finding(each.example, each) for each in self.causes.all if each.example]
        report.findings += [finding(each, None) for each in self.causes.open]
        report.known = {each.place: sorted(each.numbers) for each in self.causes.all if each.place and each.numbers}
        report.refused, report.unjudged = dict(self._refused.most_common()), dict(self._unjudged.most_common())
        self._folder.hold(files)
        self._on_report(report)
