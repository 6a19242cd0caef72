"""The verdict on a cell, and what an update may record."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from harness import sweeps
from harness.blobs import Blobs
from harness.build.builder import NOT_REPEATABLE
from harness.declare.cell import Cell
from harness.declare.reference import differs
from harness.errors import DamagedError, GoldenError, UncheckedError, explain
from harness.judge import suggest, wording
from harness.judge.change import Account, account_of, layout_change
from harness.judge.examine import Examiner, Findings, Problem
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
    """`entry` is None where there is nothing to compare. `golden` is what it is held to, if that is whole."""

    row: Row
    entry: Entry | None = None
    golden: Golden | None = None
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
        unchecked = next((each.detail for each in outcomes.values() if each.kind == "unchecked"), None)
        if unchecked is not None and all(each.kind == "unchecked" for each in outcomes.values()):
            raise UncheckedError(unchecked)
        if self.result.inputs not in ("", self.cell.inputs.digest):
            raise GoldenError(f"{self.cell.case.place}: {NOT_REPEATABLE}")
        own = self.own
        damage = self.shelf.damage(self.point, own.entry) if own else None
        old = {name: bits for name, (_, bits) in own.entry.outcomes.items()} if own else {}
        usable = own.entry.files if own and not damage and own.entry.inputs == self.cell.inputs.digest else set()
        self.examiner = Examiner(self.cell, self.result.toolchain, self.load, self._fresh | usable)
        findings = self.examiner.examine(outcomes, old)
        if unchecked is not None and not findings.problems:
            raise UncheckedError(unchecked)

        entry = None if unchecked is not None else self._entry(findings)
        golden = own or (self._borrowed(entry) if entry else None)
        if entry and self.result.evidence == "model" and golden and not damage:
            entry = self._with_golden_nans(entry, golden.entry)
        verdict, account = self._decide(findings, entry, golden, damage)
        row = Row(
            id=self.cell.id,
            target=self.target,
            verdict=verdict,
            evidence=self.result.evidence,
            summary=account.headline + self._evidence_note(),
            details=account.lines,
            cause=account.cause,
            plot=account.plot,
            faults={fault.place: occurred for fault, occurred in findings.faults.items()},
        )
        if entry is None or (golden is None and self.result.evidence == "model"):
            return Judgement(row)
        return Judgement(
            row, entry, golden, self._proof(entry, damage), damage is not None, self._obstacle(verdict, entry)
        )

    def _decide(
        self, findings: Findings, entry: Entry | None, golden: Golden | None, damage: str | None
    ) -> tuple[Verdict, Account]:
        accept = f"accept: {self.command} --snapshot-update"
        if findings.problems or entry is None:
            return "wrong", self._explain_wrong(findings)
        if damage:
            return "changed", Account(f"the golden cannot be read: {damage}", "a golden cannot be read", [accept])
        if golden is None and self.result.evidence != "model":
            return "new", Account(
                "no golden yet" + self._refusal_note(), "no golden yet", [*self._company(entry), accept]
            )
        if golden is None and self.cell.case.reference is None:
            raise UncheckedError("it was evaluated on the CPU, but has neither a golden nor a reference")
        if golden and not entry.same_as(golden.entry):
            verdict, account = self._explain_change(entry, golden.entry)
            account.lines += [*self._company(entry), accept]
            return verdict, account
        basis = (
            "right by the reference"
            if golden is None
            else "as recorded"
            if golden is self.own
            else f"as recorded on {golden.target}"
        )
        if known := [fault for fault, occurred in findings.faults.items() if occurred]:
            reasons = "; ".join(
                dict.fromkeys(fault.reason + (f" ({fault.link})" if fault.link else "") for fault in known)
            )
            return "known", Account(reasons if golden is self.own else f"{reasons}; {basis}", known[0].reason)
        return "pass", Account(basis + self._refusal_note(), "")

    def _refusal_note(self) -> str:
        refused = {name: each.detail for name, each in self.result.outcomes.items() if each.kind == "refused"}
        return f"; refused{self._where(list(refused))}: {next(iter(refused.values()))}" if refused else ""

    def _entry(self, findings: Findings) -> Entry:
        flaky = {fault for fault, occurred in findings.faults.items() if occurred and fault.outcome == "unstable"}

        def recorded(variant: str) -> Recorded:
            outcome = self.result.outcomes[variant]
            if (
                outcome.kind in ("bits", "unstable")
                and flaky
                and flaky & {*self.cell.faults(variant, self.result.toolchain)}
            ):
                return "unstable", None
            if outcome.bits and outcome.kind != "unwritten":
                kind = outcome.kind if self.examiner.is_bitwise else "varies"
                return kind, None if kind == "unstable" else outcome.bits
            return outcome.kind, outcome.bits

        return Entry(self.cell.inputs.digest, {variant: recorded(variant) for variant in self.result.outcomes})

    def _borrowed(self, entry: Entry) -> Golden | None:
        """Equal bits that the same backend gave on another arch."""
        if self.result.evidence == "model":
            return None
        siblings = [each for each in self._goldens if each.target.startswith(f"{self.cell.target.backend}:")]
        return next(
            (each for each in siblings if entry.same_as(each.entry) and not self.shelf.damage(self.point, each.entry)),
            None,
        )

    def _with_golden_nans(self, entry: Entry, golden: Entry) -> Entry:
        """The evaluator does not model NaN payloads, so outputs that differ in nothing else take the golden's name."""

        def renamed(variant: str, recorded: Recorded) -> Recorded:
            kind, old = golden.outcomes.get(variant, (None, None))
            if not (old and recorded[1]) or kind != recorded[0] or old == recorded[1] or entry.inputs != golden.inputs:
                return recorded
            ours, theirs = self.examiner.outputs(recorded[1]), self.examiner.outputs(old)
            same = layout_change(ours, theirs) is None and not any(
                differs(a, b).any() for a, b in zip(ours, theirs, strict=True)
            )
            return (recorded[0], old) if same else recorded

        return Entry(entry.inputs, {variant: renamed(variant, each) for variant, each in entry.outcomes.items()})

    def _proof(self, entry: Entry, damage: str | None) -> Proof | None:
        """What an update writes as evidence. Weaker evidence for the same record never replaces stronger."""
        evidence, own = self.result.evidence, self.own
        if evidence not in ("ran", "jit", "build"):
            return None
        if own and entry.same_as(own.entry) and (not damage or entry == own.entry):
            entry = own.entry
            is_native = all(each.code is None for each in self.result.outcomes.values())
            if own.proof and (
                (evidence != "ran" and own.proof.evidence == "ran") or (is_native and any(own.proof.code))
            ):
                return None
        return Proof.of(entry, evidence, self.result.toolchain, self.result.outcomes)

    def _obstacle(self, verdict: Verdict, entry: Entry) -> str | None:
        evidence, own = self.result.evidence, self.own
        if verdict == "wrong":
            return "a wrong result is not recorded"
        if evidence in ("model", "same-code"):
            return f"`{evidence}` evidence is not recorded: run it on {self.cell.target.arch}"
        if (
            evidence == "jit"
            and own
            and not entry.same_as(own.entry)
            and (own.proof is None or own.proof.evidence == "ran")
        ):
            return f"`jit` evidence does not replace a record from real hardware: run it on {self.cell.target.arch}"
        return None

    def _evidence_note(self) -> str:
        if self.result.evidence != "model":
            return ""
        notes = dict.fromkeys(
            each.detail for each in self.result.outcomes.values() if each.kind == "bits" and each.detail
        )
        return f" [{'; '.join(['modelled on the CPU', *notes])}]"

    def _where(self, variants: list[str]) -> str:
        return wording.in_variants(variants, len(self.result.outcomes))

    def _explain_wrong(self, findings: Findings) -> Account:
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
        account.lines += [*self._company(self._entry(findings)), advice, rerun]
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
        moves: dict[tuple[Recorded, Recorded], list[str]] = defaultdict(list)
        for variant in (name for name in entry.outcomes if name in golden.outcomes):
            if entry.compared[variant] != golden.compared[variant]:
                moves[golden.outcomes[variant], entry.outcomes[variant]].append(variant)
        accounts = [each for (old, new), variants in moves.items() for each in self._explain_move(old, new, variants)]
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

    def _explain_move(self, old: Recorded, new: Recorded, variants: list[str]) -> Iterator[Account]:
        where, (old_kind, old_bits), (new_kind, new_bits) = self._where(variants), old, new
        if not (old_bits and new_bits) or "varies" in (old_kind, new_kind):
            yield Account(f"{old_kind} before, {new_kind} now{where}", f"{old_kind} before, {new_kind} now")
            return
        ours, theirs = self.examiner.outputs(new_bits), self.examiner.outputs(old_bits)
        if layouts := layout_change(ours, theirs):
            yield layouts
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
