"""The verdict on a cell, and what an update may record."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from harness import code_digests, sweeps
from harness.blobs import Blobs
from harness.build.builder import NOT_REPEATABLE
from harness.declare.cell import Cell
from harness.errors import DamagedError, GoldenError, UncheckedError, explain
from harness.judge import matching, suggest, wording
from harness.judge.change import Account, account_of, layout_change, other_refusals
from harness.judge.examine import Examiner, Findings, Problem
from harness.judge.matching import Match
from harness.judge.narrow import Fetch, narrow
from harness.judge.patterns import UNWRITTEN
from harness.judge.row import Row, Verdict
from harness.records import Result
from harness.store.ledger import Entry, Proof, Recorded
from harness.store.shelf import Golden, Shelf
from harness.tensors import Tensors

_MOST_ACCOUNTS = 3


@dataclass(frozen=True)
class Judgement:
    """`entry` is None where there is nothing to compare, and else is held to `golden`. An update stores `kept`."""

    row: Row
    entry: Entry | None = None
    golden: Golden | None = None
    kept: Entry | None = None
    proof: Proof | None = None
    is_damaged: bool = False
    # Why an update must leave the record alone.
    obstacle: str | None = None


class Hearing:
    """One result before the judge."""

    def __init__(
        self, cell: Cell, result: Result, blobs: Blobs, shelf: Shelf, fetch: Fetch, command: str = "pytest"
    ) -> None:
        """`command` runs this cell again."""
        self.command = command
        self.cell, self.result, self.blobs, self.shelf, self.fetch = cell, result, blobs, shelf, fetch
        self.point, self.target = cell.point.name, str(cell.target)
        self._fresh = {bits for each in result.outcomes.values() for bits in (each.bits, each.other_bits) if bits}

    def load(self, name: str) -> Tensors:
        if name == self.cell.inputs.digest:
            return self.cell.inputs.tensors
        if name in self._fresh and self.result.evidence != "same-code":
            return self.blobs.get_tensors(name)
        return self.shelf.outputs(self.point, name)

    def judge(self) -> Judgement:
        try:
            return self._judge()
        except UncheckedError as reason:
            return self._stopped("unchecked", str(reason))
        except Exception as error:
            return self._stopped("error", explain(error, self.cell.case.place))

    def _stopped(self, verdict: Verdict, text: str, place: str = "") -> Judgement:
        summary, *details = text.splitlines() or [""]
        return Judgement(Row(self.cell.id, self.target, verdict, None, place + summary, details, cause=summary))

    @cached_property
    def own(self) -> Golden | None:
        return self.shelf.golden(self.target, self.point)

    @cached_property
    def _goldens(self) -> list[Golden]:
        return self.shelf.goldens(self.point)

    def _judge(self) -> Judgement:
        outcomes = self.result.outcomes
        for outcome in outcomes.values():
            if outcome.kind == "error":
                is_placed = re.match(r"/.*?:\d+: ", outcome.detail)
                return self._stopped("error", outcome.detail, "" if is_placed else f"{self.cell.case.place}: ")
        reasons = [each.detail for each in outcomes.values() if each.kind == "unchecked"]
        unchecked = next(iter(reasons), None)
        if len(reasons) == len(outcomes) and not self.result.inputs:
            raise UncheckedError(unchecked)
        if self.result.inputs not in ("", self.cell.inputs.digest):
            raise GoldenError(f"{self.cell.case.place}: {NOT_REPEATABLE}")
        own = self.own
        damage = self.shelf.damage(self.point, own.entry) if own else None
        findings, entry, found = self._examine(is_readable=not damage)
        if matching.foreign_variants(self.result) and self.cell.case.reference is None:
            unchecked = unchecked or "only a reference can judge what another arch's tensor cores give, and it has none"
        if unchecked is not None and not findings.problems:
            return self._without_values(unchecked, None if damage else found.seen)

        golden = own or self._borrowed(entry)
        obstacle = self._obstacle(findings, found, damage)
        verdict, account = self._decide(findings, found, golden, damage)
        if verdict in ("changed", "new"):
            account.lines.append(obstacle or f"accept: {self.command} --snapshot-update")
        row = Row(
            id=self.cell.id,
            target=self.target,
            verdict=verdict,
            evidence=self.result.evidence,
            summary=account.headline + self._evidence_note(),
            details=account.lines,
            cause=account.cause,
            plot=account.plot,
            boundless=[each.place for each in findings.faults if each.outcome == "unstable" and not each.where],
            faults={fault.place: occurred for fault, occurred in findings.faults.items()},
            excused={fault.place: (findings.wrong[fault], count) for fault, count in findings.excused.items()},
        )
        if unchecked is not None or (golden is None and self.result.evidence == "model"):
            return Judgement(row)
        seen = golden.entry if golden and golden is not own else found.seen
        return Judgement(row, seen, golden, found.kept, self._proof(found.kept), damage is not None, obstacle)

    def _examine(self, *, is_readable: bool) -> tuple[Findings, Entry, Match]:
        """Is it right, how would a ledger hold it, and is it what this target's record holds?"""
        own, result = self.own, self.result
        old = {name: bits for name, (_, bits) in own.entry.outcomes.items()} if own else {}
        usable = own.entry.files if own and is_readable and own.entry.inputs == self.cell.inputs.digest else set()
        self.examiner = Examiner(self.cell, result.toolchain, self.load, self._fresh | usable)
        findings = self.examiner.examine(result.outcomes, old, foreign=matching.foreign_variants(result))
        entry = matching.entry_of(result, self.examiner, findings)
        found = matching.match(entry, own, result, self.examiner) if own and is_readable else Match(entry, entry, [])
        for name, seen in found.seen.outcomes.items() if self.cell.case.reference is None else ():
            # With no reference, a race shows as bits other than those of a run in which it did not.
            if seen[0] == "bits" and seen != entry.outcomes[name]:
                findings.faults |= dict.fromkeys(self.examiner.races(name), True)
        return findings, entry, found

    def _without_values(self, reason: str, seen: Entry | None) -> Judgement:
        """Some variants got none. It is a skip only if nothing that is known of the cell differs from its record."""
        own = self.own
        if own is None:
            raise UncheckedError(reason)
        if seen and seen.inputs == own.entry.inputs and (accounts := self._explain_moves(seen, own.entry)):
            account = _joined(accounts[:_MOST_ACCOUNTS], len(accounts))
        elif change := matching.code_change(self.result, own):
            account = Account(f"{change}, and it got no values: {reason}", f"{change}, and it got no values")
        else:
            is_old = any(
                code_digests.same(own.code.get(name), each.code) is None for name, each in self.result.outcomes.items()
            )
            raise UncheckedError(
                reason + "; its record does not cover static shared memory: update it on a GPU" * is_old
            )
        lines = [*account.lines, f"run it on {self.cell.target.arch}: {self.command}"]
        return Judgement(Row(self.cell.id, self.target, "changed", None, account.headline, lines, account.cause))

    def _decide(
        self, findings: Findings, found: Match, golden: Golden | None, damage: str | None
    ) -> tuple[Verdict, Account]:
        entry, has_reference = found.seen, self.cell.case.reference is not None
        if findings.problems:
            return "wrong", self._explain_wrong(findings, entry)
        if damage:
            return "changed", Account(f"the golden cannot be read: {damage}", "a golden cannot be read")
        if golden is None and self.result.evidence != "model":
            return "new", Account("no golden yet" + self._refusal_note(), "no golden yet", self._company(entry))
        if golden is None and not has_reference:
            raise UncheckedError("it was evaluated on the CPU, but has neither a golden nor a reference")
        if golden and golden is self.own and not entry.equals(golden.entry):
            verdict, account = self._explain_change(entry, golden.entry)
            account.lines += self._company(entry)
            return verdict, account
        if found.unbound and not has_reference:
            return "unchecked", Account("it has no reference, and its record is of another arch's tensor cores", "")
        if golden is None or found.unbound:
            basis = "right by the reference"
        else:
            basis = "as recorded" if golden is self.own else f"as recorded on {golden.target}"
        if known := [fault for fault, occurred in findings.faults.items() if occurred]:
            reasons = "; ".join(
                dict.fromkeys(fault.reason + (f" ({fault.link})" if fault.link else "") for fault in known)
            )
            return "known", Account(reasons if basis == "as recorded" else f"{reasons}; {basis}", known[0].reason)
        if self.result.is_refused:
            return "refused", Account(reason := next(iter(self.result.outcomes.values())).detail, reason)
        return "pass", Account(basis + self._refusal_note(), "")

    def _refusal_note(self) -> str:
        refused = {name: each.detail for name, each in self.result.outcomes.items() if each.kind == "refused"}
        return f"; refused{self._where(list(refused))}: {next(iter(refused.values()))}" if refused else ""

    def _borrowed(self, entry: Entry) -> Golden | None:
        """Equal bits that the same backend gave on another arch."""
        if self.result.evidence == "model":
            return None
        for each in self._goldens:
            is_sibling = each.target.startswith(f"{self.cell.target.backend}:") and entry.same_as(each.entry)
            if is_sibling and not self.shelf.damage(self.point, each.entry):
                # Samples of a result that varies must agree in shape and dtype.
                examiner = Examiner(self.cell, self.result.toolchain, self.load, self._fresh | each.entry.files)
                if matching.match(entry, each, self.result, examiner).seen.equals(each.entry):
                    return each
        return None

    def _proof(self, kept: Entry) -> Proof | None:
        """What an update writes as evidence. Weaker evidence for the same record never replaces stronger."""
        evidence, own = self.result.evidence, self.own
        if evidence not in ("ran", "jit", "build"):
            return None
        if own and own.proof and kept.lines == own.entry.lines:
            is_weaker = evidence != "ran" and own.proof.evidence == "ran"
            if is_weaker or (self.result.is_native and any(own.proof.code)):
                return None
        return Proof.of(kept, evidence, self.result.toolchain, self.result.outcomes)

    def _obstacle(self, findings: Findings, found: Match, damage: str | None) -> str | None:
        evidence, own, arch = self.result.evidence, self.own, self.cell.target.arch
        if findings.problems:
            return "a wrong result is not recorded"
        if own and not damage and own.entry.inputs == found.seen.inputs and self._swaps(found.seen, own.entry):
            return "one wrong result does not replace another, unless a fault states its values with gives="
        if evidence in ("model", "same-code"):
            return f"`{evidence}` evidence is not recorded: run it on {arch}"
        is_of_hardware = own is not None and (own.proof is None or own.proof.evidence == "ran")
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

    def _explain_wrong(self, findings: Findings, entry: Entry) -> Account:
        account = _joined(
            [self._account(problem) for problem in findings.problems[:_MOST_ACCOUNTS]], len(findings.problems)
        )
        is_about_values = all(each.found and not each.held_to for each in findings.problems)
        if settings := is_about_values and suggest.fitting_policy(self.examiner, self.result.outcomes):
            account.cause = f"another policy: {', '.join(f'{key}={value}' for key, value in settings.items())}"
            advice = suggest.policy_line(self.examiner, settings)
        else:
            advice = suggest.fault_line(self.examiner, findings.problems[0])
        rerun = f"rerun: {self.command}"
        account.lines += [*self._company(entry), advice, rerun]
        return account

    def _account(self, problem: Problem) -> Account:
        where = self._where(problem.variants)
        if problem.found is None:
            what, _, detail = problem.text.partition(": ")
            account = Account(f"{what}{where}{': ' if detail else ''}{detail}", problem.text)
            if problem.held_to:
                ours, theirs = (self.result.outcomes[name].bits for name in (problem.variants[0], problem.held_to))
                account.lines = self._narrow(
                    problem.variants[0], str(ours), str(theirs), [(self.target, problem.held_to)]
                )
            return account
        if not problem.held_to:
            return account_of(problem.found, where, pattern=UNWRITTEN if problem.outcome == "unwritten" else None)
        account = account_of(problem.found, f"{where} disagree with {problem.held_to}", problem.held_to)
        account.cause = f"variants disagree: {account.cause}"
        return account

    def _narrow(self, variant: str, ours: str, theirs: str, witnesses: list[tuple[str, str | None]]) -> list[str]:
        a, b = (self.examiner.load(bits).get(sweeps.DIGESTS) for bits in (ours, theirs))
        return [] if a is None or b is None else narrow(self.examiner, variant, a, b, witnesses, self.fetch)

    def _explain_change(self, entry: Entry, golden: Entry) -> tuple[Verdict, Account]:
        if entry.inputs != golden.inputs:
            return "changed", Account("the inputs changed, so the outputs cannot be compared", "the inputs changed")
        accounts = self._explain_moves(entry, golden)
        if gone := sorted(golden.outcomes.keys() - entry.outcomes.keys()):
            accounts.append(Account(f"variants are gone: {wording.listing(gone)}", "variants are gone"))
        added = sorted(entry.outcomes.keys() - golden.outcomes.keys())
        if not accounts:
            return "new", Account(f"no golden yet for {wording.listing(added)}", "no golden yet")
        account = _joined(accounts[:_MOST_ACCOUNTS], len(accounts))
        still = [
            name
            for name, (kind, bits) in entry.outcomes.items()
            if kind == "bits" and self.examiner.is_right(bits) is False
        ]
        if account.cause.startswith("a fix") and still:
            account.headline += f"; still wrong{self._where(still)}"
            account.cause += ", in some variants only" if len(still) < len(entry.outcomes) else ""
        return "changed", account

    def _explain_moves(self, entry: Entry, golden: Entry) -> list[Account]:
        moves: dict[tuple[Recorded, Recorded], list[str]] = defaultdict(list)
        for variant in (name for name in entry.outcomes if name in golden.outcomes):
            if entry.outcomes[variant] != golden.outcomes[variant]:
                moves[golden.outcomes[variant], entry.outcomes[variant]].append(variant)
        accounts = [each for (old, new), variants in moves.items() for each in self._explain_move(old, new, variants)]
        return accounts + other_refusals(entry, golden, len(self.result.outcomes))

    def _explain_move(self, old: Recorded, new: Recorded, variants: list[str]) -> Iterator[Account]:
        where, (old_kind, old_bits), (new_kind, new_bits) = self._where(variants), old, new
        kinds = Account(f"{old_kind} before, {new_kind} now{where}", f"{old_kind} before, {new_kind} now")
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
                account = account_of(found, where)
                if was and now and (was[index] & ~now[index]).any() and not (now[index] & ~was[index]).any():
                    account.headline, account.cause = f"a fix: {account.headline}", f"a fix: {account.cause}"
                elif now:
                    account.headline += "; still wrong" if now[index].any() else "; the reference accepts it"
                yield account
        others: list[tuple[str, str | None]] = [(each, None) for each in self.shelf.targets() if each != self.target]
        if lines := self._narrow(variants[0], new_bits, old_bits, others):
            yield Account(lines[0] + where, "digests differ", lines[1:])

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


def _joined(accounts: list[Account], total: int) -> Account:
    first, *rest = accounts
    lines = first.lines + [line for each in rest for line in (f"also {each.headline}", *each.lines)]
    return Account(
        first.headline, first.cause, lines + [f"and {total - len(accounts)} more"] * (total > len(accounts)), first.plot
    )
