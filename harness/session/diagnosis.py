"""Puts a judgement into words."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.core import Golden, sweeps
from harness.core.errors import GoldenError
from harness.core.inputs import output_name
from harness.core.records import HAZARDS
from harness.core.rows import GRAVE
from harness.core.tolerance import differs
from harness.explain import wording
from harness.explain.change import Blocks, Explanation, explain_change, explain_digests, explanation_of, joined
from harness.explain.difference import difference
from harness.explain.patterns import UNWRITTEN
from harness.judge import matching
from harness.judge.examine import Problem
from harness.judge.policy_search import fitting_policy
from harness.judge.recording import Obstacle
from harness.judge.verdict import Judgement
from harness.numerics import Array
from harness.session import advice

OBSTACLES: dict[Obstacle, str] = {
    "wrong": "a wrong result is not recorded",
    "swaps wrong values": "one wrong result does not replace another, unless a fault states its values with gives=",
    "unrecordable evidence": "`{evidence}` evidence is not recorded: run it on {arch}",
    "jit over hardware": "`jit` evidence does not replace a record from real hardware: run it on {arch}",
    "model over hardware": "`model` evidence does not replace a record from a GPU: run it on {arch}, or prune it",
    "inexact": "an inexact result is not recorded: run it on {arch}, or prune its record",
    "sample over bits": "another arch's tensor cores do not replace the simulator's record: run it on {arch}",
}
_PROBLEMS = {
    "outcome": "{outcome}{where}: {detail}",
    "lost bits": "refused what the golden has bits for{where}: {detail}",
    "no refusal": "it compiles{where}, and must be refused",
    "other refusal": "refused{where}, but not in the words of must_refuse: {detail}",
    "unsteady": "unstable{where}: {detail} elements differ between two runs, outside the region of its fault",
    "layouts": "its outputs have other shapes or dtypes than those of {held_to}{where}",
    "digests": "its digests differ from those of {held_to}{where}",
}


@dataclass(frozen=True)
class Block:
    """One block of an exhaustive cell, on a target."""

    target: str
    number: int


def problem_text(problem: Problem, where: str = "") -> str:
    """For one that has no differing elements to show."""
    outcome = problem.outcome.replace("-", " ")
    return _PROBLEMS[problem.lies_in].format_map(vars(problem) | {"outcome": outcome, "where": where})


class Diagnosis:
    """`goldens` gives those of the cell's point on all targets. `blocks` has the bits of each variant, where it ran.

    `wanted` collects the blocks with which more could be said.
    """

    def __init__(
        self, judgement: Judgement, goldens: Callable[[], Sequence[Golden]], blocks: Mapping[Block, Mapping[str, str]]
    ) -> None:
        self._judgement, self._goldens, self._blocks = judgement, goldens, blocks
        self._examiner, self._result, self._seen = judgement.examiner, judgement.result, judgement.match.seen
        self.wanted: list[Block] = []

    def explain(self) -> Explanation:
        judgement, own, outcomes = self._judgement, self._judgement.stored.own, self._result.outcomes
        match judgement.ground:
            case "problems":
                return self._explain_problems()
            case "damaged":
                return Explanation(f"the golden cannot be read: {judgement.stored.damage}", "a golden cannot be read")
            case "no golden":
                return Explanation("no golden yet" + self._refusal_note(), "no golden yet", self._agreement())
            case "more variants" if own:
                added = wording.listing(sorted(outcomes.keys() - own.entry.outcomes.keys()))
                return Explanation(f"no golden yet for {added}", "no golden yet", self._agreement())
            case "differs" | "partly differs" if own:
                return self._explain_change(own)
            case "code differs" if own:
                cause = f"{matching.code_change(self._result, own)}, and it got no values"
                return Explanation(f"{cause}: {judgement.unchecked}", cause)
            case "other tensor cores":
                return Explanation("it has no reference, and its record is of another arch's tensor cores", "")
            case "nothing to hold it to":
                return Explanation("it has neither a golden nor a reference; --snapshot-update records it", "")
            case "fault":
                known = [fault for fault, occurred in judgement.findings.faults.items() if occurred]
                parts = [fault.reason + (f" ({fault.link})" if fault.link else "") for fault in known]
                hazards = self._hazards()
                parts += (
                    []
                    if hazards or (basis := self._basis()) == "as recorded"
                    else [basis.replace("right", "otherwise right")]
                )
                return Explanation("; ".join(dict.fromkeys(parts)), known[0].reason, hazards)
            case "refusal":
                return Explanation(reason := next(iter(outcomes.values())).detail, reason)
            case "holds":
                return Explanation(self._basis() + self._refusal_note(), "")
        raise NotImplementedError(f"there are no words for the ground {judgement.ground!r}")

    def evidence_note(self) -> str:
        if self._judgement.is_sampled and self._judgement.findings.problems:
            return " [counted in the sample that its golden holds]"
        if not self._result.is_modelled:
            return ""
        notes = [each.detail for each in self._result.outcomes.values() if each.kind == "bits" and each.detail]
        notes += [f"inexact: {reason}" for reason in self._result.inexact.values()]
        return f" [{'; '.join(dict.fromkeys([wording.SIMULATED, *notes]))}]"

    def _basis(self) -> str:
        if (golden := self._judgement.golden) is None or self._judgement.match.unbound or self._result.inexact:
            return "right by its test" if self._examiner.cell.is_judged_by_test else "right by the reference"
        if golden.evidence == "model":
            return "as the simulator recorded"
        return "as recorded" if golden.target == self._result.target else f"as recorded on {golden.target}"

    def _hazards(self) -> list[str]:
        """The first variant of each kind, in full."""
        lines = []
        for kind in sorted(self._result.kinds & HAZARDS.keys()):
            names = [name for name, each in self._result.outcomes.items() if each.kind == kind]
            problem = Problem(kind, "outcome", names, self._result.outcomes[names[0]].detail)
            lines += problem_text(problem, self._where(names)).splitlines()
        return lines

    def _refusal_note(self) -> str:
        refused = {name: each.detail for name, each in self._result.outcomes.items() if each.kind == "refused"}
        return f"; refused{self._where(list(refused))}: {next(iter(refused.values()))}" if refused else ""

    def _where(self, variants: list[str]) -> str:
        return wording.in_variants(variants, len(self._result.outcomes))

    def _explain_problems(self) -> Explanation:
        # A crash leads, however many variants have wrong values.
        problems = sorted(self._judgement.findings.problems, key=lambda each: each.outcome not in GRAVE)
        examiner = self._examiner
        explanation = joined(list(map(self._explain_problem, problems)))
        if examiner.cell.is_judged_by_test:  # No rule can name it.
            return explanation
        is_about_values = all(each.found and not each.held_to for each in problems)
        if settings := is_about_values and fitting_policy(examiner, self._result.outcomes):
            explanation.cause = f"another policy: {', '.join(f'{key}={value}' for key, value in settings.items())}"
            lines = [advice.policy_line(examiner, settings)]
        else:
            lines = [*advice.tolerance_lines(examiner, problems[0]), *advice.refusal_lines(examiner, problems[0])]
            lines.append(advice.fault_line(examiner, problems[0]))
        explanation.lines += [*self._agreement(), *advice.faults_of_values(examiner, problems[0]), *lines]
        return explanation

    def _explain_problem(self, problem: Problem) -> Explanation:
        where, variant, other = self._where(problem.variants), problem.variants[0], problem.held_to
        if problem.found and other:
            explanation = explanation_of(problem.found, f"{where} disagree with {other}", other)
            explanation.cause = f"variants disagree: {explanation.cause}"
            return explanation
        if problem.found:
            return explanation_of(problem.found, where, pattern=UNWRITTEN if problem.outcome == "unwritten" else None)
        if problem.outcome in HAZARDS:
            headline, *threads = problem_text(problem, where).splitlines()
            return Explanation(headline, problem.outcome.replace("-", " "), threads)
        lines = []
        if problem.lies_in == "digests":
            ours, theirs = (str(self._result.outcomes[name].bits) for name in (variant, other))
            for each in explain_digests(variant, ours, theirs, self._examiner, ""):
                lines += [each.headline, *self._narrow(each.blocks, [self._result.target])]
        return Explanation(problem_text(problem, where), problem_text(problem), lines)

    def _explain_change(self, own: Golden) -> Explanation:
        seen, is_whole = self._seen, self._judgement.unchecked is None
        hazards = {name: each.detail for name, each in self._result.outcomes.items() if each.kind in HAZARDS}
        seen = replace(seen, reasons={**seen.reasons, **hazards})
        parts = explain_change(own.entry, seen, self._examiner, None if is_whole else len(self._result.outcomes))
        for each in parts:
            each.lines += self._narrow(each.blocks, [golden.target for golden in self._others()])
        explanation = joined(parts or [Explanation("its bits differ from the golden's", "values differ")])
        if explanation.cause.startswith("a fix"):
            with_bits = {name: bits for name, (kind, bits) in seen.outcomes.items() if kind == "bits"}
            if still := [name for name, bits in with_bits.items() if self._examiner.is_right(bits) is False]:
                explanation.headline += f"; still wrong{self._where(still)}"
                explanation.cause += ", in some variants only" if len(still) < len(seen.outcomes) else ""
        explanation.lines += self._agreement()
        return explanation

    def _others(self) -> list[Golden]:
        try:
            return [each for each in self._goldens() if each.target != self._result.target]
        except GoldenError:  # A bad ledger fails the cells of its own target.
            return []

    def _agreement(self) -> list[str]:
        """Which other targets' records hold these bits, and which hold others."""
        if self._result.inexact:
            return []
        ours = self._seen
        others = [one for one in self._others() if one.entry.inputs == ours.inputs and one.entry.files and ours.files]
        files = {each.target + ("(model)" if each.evidence == "model" else ""): each.entry.files for each in others}
        agree = [label for label in files if ours.files <= files[label]]
        differ = [label for label in files if label not in agree]
        groups = {"same bits as": agree, "other bits than": differ}
        parts = [f"{label} {wording.listing(names)}" for label, names in groups.items() if names]
        return ["; ".join(parts)] if parts else []

    def _block(self, target: str, number: int, digest: int) -> tuple[str, Array] | None:
        """A variant that gives this digest on the target, and its outputs."""
        self.wanted.append(block := Block(target, number))
        for variant, bits in self._blocks.get(block, {}).items():
            if (stored := self._examiner.load(bits))[sweeps.DIGESTS][0] == digest:
                return variant, stored[output_name(0)]
        return None

    def _narrow(self, blocks: Blocks | None, witnesses: list[str]) -> list[str]:
        """Down to single inputs of the first block. The `witnesses` are targets that may still give the other bits."""
        if blocks is None:
            return []
        examiner, target = self._examiner, self._result.target
        ours = self._block(target, blocks.first, blocks.ours)
        theirs = {each: given for each in witnesses if (given := self._block(each, blocks.first, blocks.theirs))}
        if ours is None:
            return []
        index = np.arange(sweeps.BLOCK, dtype=np.uint32) + np.uint32(blocks.first * sweeps.BLOCK)
        got, operands = ours[1], sweeps.operands(index, [each.dtype.name for each in examiner.frame.values])
        expected = examiner.cell.expected(examiner.policy, operands)
        right = examiner.fitted(expected[:1], [got])[0] if expected else None
        found, held_to = None, ""
        if theirs:
            witness, (variant, values) = next(iter(theirs.items()))
            found = difference(0, got, values, operands, right=right)
            held_to = variant if witness == target else witness
        elif right is not None:
            mask = differs(got, right, examiner.cell.tolerances(1)[0])
            found = difference(0, got, right, operands, mask=mask, right=right)
        if found is None:
            accepted = "" if right is None else "; the reference accepts the first block"
            return [f"no target here gives the other bits{accepted}"]
        return [f"in the first block, {wording.extent(found)}:", *wording.group_lines(found, held_to)]
