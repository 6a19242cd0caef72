"""The verdict on a cell, and what an update may record."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from harness.core import code_digests, sweeps
from harness.core.blobs import Blobs
from harness.core.cell import Cell
from harness.core.errors import DamagedError, GoldenError, UncheckedError, explain
from harness.core.golden import Entry, Golden, Provenance, Recorded
from harness.core.inputs import NOT_REPEATABLE
from harness.core.records import Result
from harness.core.rows import Row, Verdict
from harness.core.tensors import Tensors
from harness.explain import wording
from harness.explain.change import Explanation, explanation_of, layout_change, other_refusals
from harness.explain.narrow import Fetch, narrow
from harness.explain.patterns import UNWRITTEN
from harness.judge import matching, suggest
from harness.judge.examine import Examiner, Findings, Problem
from harness.judge.matching import Match
from harness.store.folder import CaseStore

_MOST_EXPLANATIONS = 3


@dataclass(frozen=True)
class Judgement:
    """`entry` is None where there is nothing to compare, and else is held to `golden`. An update stores `kept`."""

    row: Row
    entry: Entry | None = None
    golden: Golden | None = None
    kept: Entry | None = None
    provenance: Provenance | None = None
    is_damaged: bool = False
    # Why an update must leave the record alone.
    obstacle: str | None = None


class Hearing:
    """One result before the judge."""

    def __init__(
        self, cell: Cell, result: Result, blobs: Blobs, store: CaseStore, fetch: Fetch, command: str = "pytest"
    ) -> None:
        """`command` runs this cell again."""
        self.command = command
        self.cell, self.result, self.blobs, self.store, self.fetch = cell, result, blobs, store, fetch
        self.point, self.target = cell.point.name, str(cell.target)
        self._fresh = {bits for each in result.outcomes.values() for bits in (each.bits, each.other_bits) if bits}

    def load(self, name: str) -> Tensors:
        if name == self.cell.inputs.digest:
            return self.cell.inputs.tensors
        if name in self._fresh and self.result.evidence != "same-code":
            return self.blobs.get_tensors(name)
        return self.store.outputs(self.point, name)

    def judge(self) -> Judgement:
        try:
            return self._judge()
        except UncheckedError as reason:
            return self._stopped("unchecked", str(reason))
        except Exception as error:
            return self._stopped("error", explain(error, self.cell.place))

    def _stopped(self, verdict: Verdict, text: str, place: str = "") -> Judgement:
        summary, *details = text.splitlines() or [""]
        return Judgement(Row(self.cell.id, self.target, verdict, None, place + summary, details, cause=summary))

    @cached_property
    def own(self) -> Golden | None:
        return self.store.golden(self.target, self.point)

    @cached_property
    def _goldens(self) -> list[Golden]:
        return self.store.goldens(self.point)

    def _judge(self) -> Judgement:
        outcomes = self.result.outcomes
        for outcome in outcomes.values():
            if outcome.kind == "error":
                is_placed = re.match(r"/.*?:\d+: ", outcome.detail)
                return self._stopped("error", outcome.detail, "" if is_placed else f"{self.cell.place}: ")
        reasons = [each.detail for each in outcomes.values() if each.kind == "unchecked"]
        unchecked = next(iter(reasons), None)
        if len(reasons) == len(outcomes) and not self.result.inputs:
            raise UncheckedError(unchecked)
        if self.result.inputs not in ("", self.cell.inputs.digest):
            raise GoldenError(f"{self.cell.place}: {NOT_REPEATABLE}")
        own = self.own
        damage = self.store.damage(self.point, own.entry) if own else None
        findings, entry, found = self._examine(is_readable=not damage)
        if matching.foreign_variants(self.result) and self.cell.reference is None:
            unchecked = unchecked or "only a reference can judge what another arch's tensor cores give, and it has none"
        if unchecked is not None and not findings.problems:
            return self._without_values(unchecked, None if damage else found.seen)

        golden = own or self._borrowed(entry)
        obstacle = self._obstacle(findings, found, damage)
        verdict, explanation = self._decide(findings, found, golden, damage)
        if verdict in ("changed", "new"):
            explanation.lines.append(obstacle or f"accept: {self.command} --snapshot-update")
        row = Row(
            id=self.cell.id,
            target=self.target,
            verdict=verdict,
            evidence=self.result.evidence,
            summary=explanation.headline + self._evidence_note(),
            details=explanation.lines,
            cause=explanation.cause,
            plot=explanation.plot,
            boundless=[each.place for each in findings.faults if each.outcome == "unstable" and not each.where],
            faults={fault.place: occurred for fault, occurred in findings.faults.items()},
            excused={fault.place: (findings.wrong[fault], count) for fault, count in findings.excused.items()},
        )
        if unchecked is not None or (golden is None and self.result.evidence == "model"):
            return Judgement(row)
        seen = golden.entry if golden and golden is not own else found.seen
        return Judgement(row, seen, golden, found.kept, self._provenance(found.kept), damage is not None, obstacle)

    def _examine(self, *, is_readable: bool) -> tuple[Findings, Entry, Match]:
        """Is it right, how would a ledger hold it, and is it what this target's record holds?"""
        own, result = self.own, self.result
        old = {name: bits for name, (_, bits) in own.entry.outcomes.items()} if own else {}
        usable = own.entry.files if own and is_readable and own.entry.inputs == self.cell.inputs.digest else set()
        self.examiner = Examiner(self.cell, result.toolchain, self.load, self._fresh | usable)
        findings = self.examiner.examine(result.outcomes, old, foreign=matching.foreign_variants(result))
        entry = matching.entry_of(result, self.examiner, findings)
        found = matching.match(entry, own, result, self.examiner) if own and is_readable else Match(entry, entry, [])
        for name, seen in found.seen.outcomes.items() if self.cell.reference is None else ():
            # With no reference, a race shows as bits other than those of a run in which it did not.
            if seen[0] == "bits" and seen != entry.outcomes[name]:
                findings.faults |= dict.fromkeys(self.examiner.races(name), True)
        return findings, entry, found

    def _without_values(self, reason: str, seen: Entry | None) -> Judgement:
        """Some variants got none. It is a skip only if nothing that is known of the cell differs from its record."""
        own = self.own
        if own is None:
            raise UncheckedError(reason)
        if seen and seen.inputs == own.entry.inputs and (explanations := self._explain_moves(seen, own.entry)):
            explanation = _joined(explanations[:_MOST_EXPLANATIONS], len(explanations))
        elif change := matching.code_change(self.result, own):
            explanation = Explanation(f"{change}, and it got no values: {reason}", f"{change}, and it got no values")
        else:
            is_old = any(
                code_digests.same(own.code.get(name), each.code) is None for name, each in self.result.outcomes.items()
            )
            raise UncheckedError(
                reason + "; its record does not cover static shared memory: update it on a GPU" * is_old
            )
        lines = [*explanation.lines, f"run it on {self.cell.target.arch}: {self.command}"]
        return Judgement(
            Row(self.cell.id, self.target, "changed", None, explanation.headline, lines, explanation.cause)
        )

    def _decide(
        self, findings: Findings, found: Match, golden: Golden | None, damage: str | None
    ) -> tuple[Verdict, Explanation]:
        entry, has_reference = found.seen, self.cell.reference is not None
        if findings.problems:
            return "wrong", self._explain_wrong(findings, entry)
        if damage:
            return "changed", Explanation(f"the golden cannot be read: {damage}", "a golden cannot be read")
        if golden is None and self.result.evidence != "model":
            return "new", Explanation("no golden yet" + self._refusal_note(), "no golden yet", self._company(entry))
        if golden is None and not has_reference:
            raise UncheckedError("it was evaluated on the CPU, but has neither a golden nor a reference")
        if golden and golden is self.own and not entry.equals(golden.entry):
            verdict, explanation = self._explain_change(entry, golden.entry)
            explanation.lines += self._company(entry)
            return verdict, explanation
        if found.unbound and not has_reference:
            return "unchecked", Explanation("it has no reference, and its record is of another arch's tensor cores", "")
        if golden is None or found.unbound:
            basis = "right by the reference"
        else:
            basis = "as recorded" if golden is self.own else f"as recorded on {golden.target}"
        if known := [fault for fault, occurred in findings.faults.items() if occurred]:
            reasons = "; ".join(
                dict.fromkeys(fault.reason + (f" ({fault.link})" if fault.link else "") for fault in known)
            )
            return "known", Explanation(reasons if basis == "as recorded" else f"{reasons}; {basis}", known[0].reason)
        if self.result.is_refused:
            return "refused", Explanation(reason := next(iter(self.result.outcomes.values())).detail, reason)
        return "pass", Explanation(basis + self._refusal_note(), "")

    def _refusal_note(self) -> str:
        refused = {name: each.detail for name, each in self.result.outcomes.items() if each.kind == "refused"}
        return f"; refused{self._where(list(refused))}: {next(iter(refused.values()))}" if refused else ""

    def _borrowed(self, entry: Entry) -> Golden | None:
        """Equal bits that the same backend gave on another arch."""
        if self.result.evidence == "model":
            return None
        for each in self._goldens:
            is_sibling = each.target.startswith(f"{self.cell.target.backend}:") and entry.same_as(each.entry)
            if is_sibling and not self.store.damage(self.point, each.entry):
                # Samples of a result that varies must agree in shape and dtype.
                examiner = Examiner(self.cell, self.result.toolchain, self.load, self._fresh | each.entry.files)
                if matching.match(entry, each, self.result, examiner).seen.equals(each.entry):
                    return each
        return None

    def _provenance(self, kept: Entry) -> Provenance | None:
        """What an update writes as evidence. Weaker evidence for the same record never replaces stronger."""
        evidence, own = self.result.evidence, self.own
        if evidence not in ("ran", "jit", "build"):
            return None
        if own and own.provenance and kept.lines == own.entry.lines:
            is_weaker = evidence != "ran" and own.provenance.evidence == "ran"
            if is_weaker or (self.result.is_native and any(own.provenance.code)):
                return None
        return Provenance.of(kept, evidence, self.result.toolchain, self.result.outcomes)

    def _obstacle(self, findings: Findings, found: Match, damage: str | None) -> str | None:
        evidence, own, arch = self.result.evidence, self.own, self.cell.target.arch
        if findings.problems:
            return "a wrong result is not recorded"
        if own and not damage and own.entry.inputs == found.seen.inputs and self._swaps(found.seen, own.entry):
            return "one wrong result does not replace another, unless a fault states its values with gives="
        if evidence in ("model", "same-code"):
            return f"`{evidence}` evidence is not recorded: run it on {arch}"
        is_of_hardware = own is not None and (own.provenance is None or own.provenance.evidence == "ran")
        if evidence == "jit" and own and is_of_hardware and not found.kept.equals(own.entry):
            return f"`jit` evidence does not replace a record from real hardware: run it on {arch}"
        return None

    def _swaps(self, new: Entry, old: Entry) -> bool:
        if not self.examiner.is_bitwise or new.outcomes == old.outcomes:
            return False
        faulty = [name for name in new.outcomes if self.cell.faults(name, self.result.toolchain)]
        sound = next((bits for name, (_, bits) in new.outcomes.items() if bits and name not in faulty), None)
        # A variant with a new name takes the place of those that are gone.
        gone = old.outcomes.keys() - new.outcomes.keys()
        for name in faulty:
            bits = new.outcomes[name][1]
            before = {old.outcomes[each][1] for each in ([name] if name in old.outcomes else gone)}
            if (
                bits
                and bits not in before
                and any(self.examiner.swaps_wrong_values(name, each, bits, sound) for each in before if each)
            ):
                return True
        return False

    def _evidence_note(self) -> str:
        if self.result.evidence != "model":
            return ""
        notes = dict.fromkeys(
            each.detail for each in self.result.outcomes.values() if each.kind == "bits" and each.detail
        )
        return f" [{'; '.join(['modelled on the CPU', *notes])}]"

    def _where(self, variants: list[str]) -> str:
        return wording.in_variants(variants, len(self.result.outcomes))

    def _explain_wrong(self, findings: Findings, entry: Entry) -> Explanation:
        explanation = _joined(
            [self._explanation(problem) for problem in findings.problems[:_MOST_EXPLANATIONS]], len(findings.problems)
        )
        is_about_values = all(each.found and not each.held_to for each in findings.problems)
        if settings := is_about_values and suggest.fitting_policy(self.examiner, self.result.outcomes):
            explanation.cause = f"another policy: {', '.join(f'{key}={value}' for key, value in settings.items())}"
            advice = suggest.policy_line(self.examiner, settings)
        else:
            advice = suggest.fault_line(self.examiner, findings.problems[0])
        rerun = f"rerun: {self.command}"
        explanation.lines += [*self._company(entry), advice, rerun]
        return explanation

    def _explanation(self, problem: Problem) -> Explanation:
        where = self._where(problem.variants)
        if problem.found is None:
            what, _, detail = problem.text.partition(": ")
            explanation = Explanation(f"{what}{where}{': ' if detail else ''}{detail}", problem.text)
            if problem.held_to:
                ours, theirs = (self.result.outcomes[name].bits for name in (problem.variants[0], problem.held_to))
                explanation.lines = self._narrow(
                    problem.variants[0], str(ours), str(theirs), [(self.target, problem.held_to)]
                )
            return explanation
        if not problem.held_to:
            return explanation_of(problem.found, where, pattern=UNWRITTEN if problem.outcome == "unwritten" else None)
        explanation = explanation_of(problem.found, f"{where} disagree with {problem.held_to}", problem.held_to)
        explanation.cause = f"variants disagree: {explanation.cause}"
        return explanation

    def _narrow(self, variant: str, ours: str, theirs: str, witnesses: list[tuple[str, str | None]]) -> list[str]:
        a, b = (self.examiner.load(bits).get(sweeps.DIGESTS) for bits in (ours, theirs))
        return [] if a is None or b is None else narrow(self.examiner, variant, a, b, witnesses, self.fetch)

    def _explain_change(self, entry: Entry, golden: Entry) -> tuple[Verdict, Explanation]:
        if entry.inputs != golden.inputs:
            return "changed", Explanation("the inputs changed, so the outputs cannot be compared", "the inputs changed")
        explanations = self._explain_moves(entry, golden)
        if gone := sorted(golden.outcomes.keys() - entry.outcomes.keys()):
            explanations.append(Explanation(f"variants are gone: {wording.listing(gone)}", "variants are gone"))
        added = sorted(entry.outcomes.keys() - golden.outcomes.keys())
        if not explanations:
            return "new", Explanation(f"no golden yet for {wording.listing(added)}", "no golden yet")
        explanation = _joined(explanations[:_MOST_EXPLANATIONS], len(explanations))
        still = [
            name
            for name, (kind, bits) in entry.outcomes.items()
            if kind == "bits" and self.examiner.is_right(bits) is False
        ]
        if explanation.cause.startswith("a fix") and still:
            explanation.headline += f"; still wrong{self._where(still)}"
            explanation.cause += ", in some variants only" if len(still) < len(entry.outcomes) else ""
        return "changed", explanation

    def _explain_moves(self, entry: Entry, golden: Entry) -> list[Explanation]:
        moves: dict[tuple[Recorded, Recorded], list[str]] = defaultdict(list)
        for variant in (name for name in entry.outcomes if name in golden.outcomes):
            if entry.outcomes[variant] != golden.outcomes[variant]:
                moves[golden.outcomes[variant], entry.outcomes[variant]].append(variant)
        explanations = [
            each for (old, new), variants in moves.items() for each in self._explain_move(old, new, variants)
        ]
        return explanations + other_refusals(entry, golden, len(self.result.outcomes))

    def _explain_move(self, old: Recorded, new: Recorded, variants: list[str]) -> Iterator[Explanation]:
        where, (old_kind, old_bits), (new_kind, new_bits) = self._where(variants), old, new
        kinds = Explanation(f"{old_kind} before, {new_kind} now{where}", f"{old_kind} before, {new_kind} now")
        if not (old_bits and new_bits):
            yield kinds
            return
        ours, theirs = self.examiner.outputs(new_bits), self.examiner.outputs(old_bits)
        if layouts := layout_change(ours, theirs):
            yield layouts
            return
        if (old_kind == "varies") != (new_kind == "varies") and not self.examiner.races(variants[0]):
            yield kinds
            return
        was, now = self.examiner.rejected(old_bits), self.examiner.rejected(new_bits)
        for index, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            if found := self.examiner.differences(index, a, b, bits=new_bits, old_bits=old_bits):
                explanation = explanation_of(found, where)
                if was and now and (was[index] & ~now[index]).any() and not (now[index] & ~was[index]).any():
                    explanation.headline, explanation.cause = (
                        f"a fix: {explanation.headline}",
                        f"a fix: {explanation.cause}",
                    )
                elif now:
                    explanation.headline += "; still wrong" if now[index].any() else "; the reference accepts it"
                yield explanation
        others: list[tuple[str, str | None]] = [(each, None) for each in self.store.targets if each != self.target]
        if lines := self._narrow(variants[0], new_bits, old_bits, others):
            yield Explanation(lines[0] + where, "digests differ", lines[1:])

    def _company(self, entry: Entry) -> list[str]:
        """Which other targets' records hold these bits, and which hold others."""
        try:
            others = [each for each in self._goldens if each.target != self.target]
        except (DamagedError, GoldenError):
            return []
        others = [each for each in others if each.entry.inputs == entry.inputs and each.entry.files and entry.files]
        agree = [each.target for each in others if entry.files <= each.entry.files]
        differ = [each.target for each in others if each.target not in agree]
        parts = [
            f"{label} {wording.listing(names)}"
            for label, names in (("same bits as", agree), ("other bits than", differ))
            if names
        ]
        return ["; ".join(parts)] if parts else []


def _joined(explanations: list[Explanation], total: int) -> Explanation:
    first, *rest = explanations
    lines = first.lines + [line for each in rest for line in (f"also {each.headline}", *each.lines)]
    return Explanation(
        first.headline,
        first.cause,
        lines + [f"and {total - len(explanations)} more"] * (total > len(explanations)),
        first.plot,
    )
