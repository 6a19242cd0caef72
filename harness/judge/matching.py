"""Is it unchanged? Mostly bit for bit, and else as far as the evidence and the declared rules let bits say."""

from dataclasses import dataclass, replace

from harness.core import Entry, Golden, Outcome, Recorded, Result, code_digests
from harness.core.golden import plans_digest
from harness.core.records import HAZARDS, NO_PLAN
from harness.core.rows import GRAVE
from harness.core.tolerance import differs
from harness.judge.examine import Examiner, Findings
from harness.numerics import codes, is_nan

_WITH_VALUES = ("bits", "varies")


def foreign_variants(result: Result) -> set[str]:
    """Those whose bits need not be the target's: they are inexact, or came from the tensor cores of another arch."""
    on_tensor_cores = {name for name, each in result.outcomes.items() if _uses_tensor_cores(each)}
    return on_tensor_cores if result.evidence == "jit" else set(result.inexact)


def _uses_tensor_cores(outcome: Outcome) -> bool:
    return code_digests.has_mark(outcome.code, code_digests.TENSOR_CORES)


def entry_of(result: Result, examiner: Examiner, findings: Findings) -> Entry:
    """The variants that have an outcome, as a ledger would hold them."""
    samples = foreign_variants(result) | findings.raced
    outcomes: dict[str, Recorded] = {}
    for name, each in result.outcomes.items():
        if each.bits and each.kind != "unwritten" and (name in samples or not examiner.is_bitwise):
            outcomes[name] = "varies", each.bits
        elif each.kind != "unchecked":
            outcomes[name] = each.kind, None if each.kind == "unstable" else each.bits
    # A launcher words a refusal in its own way.
    refused = () if result.is_native else [name for name, (kind, _) in outcomes.items() if kind == "refused"]
    reasons = {name: " ".join(result.outcomes[name].detail.split()) for name in refused}
    return Entry(examiner.cell.inputs.digest, outcomes, reasons, is_modelled=result.is_modelled)


@dataclass(frozen=True)
class Match:
    """`seen` is the new entry, with the golden's own outcome wherever that holds. `kept` is what an update stores.

    `unbound` are the variants that hold only because the bits of one side need not be the target's.
    """

    seen: Entry
    kept: Entry
    unbound: list[str]


def match(entry: Entry, golden: Golden, result: Result, examiner: Examiner) -> Match:
    """The golden must be readable."""
    old, seen, kept, unbound = golden.entry, dict(entry.outcomes), dict(entry.outcomes), []
    for name in entry.outcomes.keys() & old.outcomes.keys() if entry.inputs == old.inputs else ():
        was, now = old.outcomes[name], entry.outcomes[name]
        if was == now:
            continue
        is_unbound = _is_unbound(name, golden, result)
        if _holds(name, was, now, is_unbound, golden, result, examiner):
            seen[name] = was
            unbound += [name] if is_unbound and was[1] != now[1] else []
            if golden.evidence == "model" and not result.is_modelled:
                continue
            # A race that did not show this time is still there, unless the code is new.
            # Nor does a hang or a crash that comes and goes take the place of bits.
            is_luck = (now[0] == "bits" and not is_unbound) or (was[0] == "bits" and now[0] in GRAVE)
            is_luck &= golden.code.get(name) == result.outcomes[name].code
            if (was[0] == now[0] and not (is_unbound and result.evidence == "ran")) or is_luck:
                kept[name] = was
    reasons = {name: each for name, each in old.reasons.items() if kept.get(name) == old.outcomes[name]}
    reasons |= entry.reasons
    return Match(replace(entry, outcomes=seen), replace(entry, outcomes=kept, reasons=reasons), unbound)


def _is_unbound(name: str, golden: Golden, result: Result) -> bool:
    """Whether the result or the record has bits that need not be this arch's."""
    outcome, code = result.outcomes[name], golden.code.get(name)
    if name in foreign_variants(result):
        return True
    if golden.evidence != "jit" or not (result.evidence == "ran" or result.is_modelled):
        return False
    if code_digests.is_whole(code):
        return code_digests.has_mark(code, code_digests.TENSOR_CORES)
    # The record does not say. The code does, unless a launcher ran it.
    return outcome.code is None or _uses_tensor_cores(outcome)


def _holds(
    name: str, was: Recorded, now: Recorded, is_unbound: bool, golden: Golden, result: Result, examiner: Examiner
) -> bool:
    kinds, may_race = {was[0], now[0]}, examiner.may_race(name)
    faults, is_simulated_record = examiner.cell.faults(name, examiner.toolchain), golden.evidence == "model"
    if hazard := min(kinds & HAZARDS.keys(), default=None):
        # Hardware may do anything with a hazard, but the simulator finds it every time.
        is_against_hardware = result.is_modelled != is_simulated_record
        return is_against_hardware and "refused" not in kinds and any(each.covers(hazard) for each in faults)
    signs = {kind for each in faults for kind in HAZARDS.get(each.outcome, ())}
    if kinds & signs and kinds <= {*signs, *_WITH_VALUES}:
        return True
    if "unstable" in kinds:
        return may_race and kinds <= {"unstable", *_WITH_VALUES}
    if not (was[1] and now[1]) or (len(kinds) > 1 and not ((is_unbound or may_race) and kinds <= {*_WITH_VALUES})):
        return False
    if examiner.layouts(now[1]) != examiner.layouts(was[1]):
        return False
    if name in result.inexact:
        return True
    if kinds <= {*_WITH_VALUES} and (is_unbound or not examiner.is_bitwise):
        return True
    ours = examiner.outputs(now[1])
    # Where NaN payloads or a race may be all that differs, an abridged golden cannot tell, and the cell is unchecked.
    is_modelled = result.is_modelled or is_simulated_record
    if not (may_race or (is_modelled and any(is_nan(each).any() for each in ours))):
        return False
    # But an unchecked cell is never recorded, and a real run must be able to replace the simulator's record.
    if is_simulated_record and not examiner.if_whole(was[1]):
        return False
    theirs = examiner.outputs(was[1])
    if is_modelled:  # The simulator does not model NaN payloads.
        moved = list(map(differs, ours, theirs))
    else:
        moved = [codes(a) != codes(b) for a, b in zip(ours, theirs, strict=True)]
    return not any((a & b).any() for a, b in zip(moved, examiner.steady(name, ours), strict=True))


def code_change(result: Result, golden: Golden) -> str | None:
    """What is known to differ from the record in the variants that got no values, or none that can be judged."""
    if not result.inputs:  # It was not built.
        return None
    if result.inputs != golden.entry.inputs:
        return "its inputs changed"
    if result.outcomes.keys() != golden.entry.outcomes.keys():
        return "its variants changed"
    for name, each in result.outcomes.items():
        recorded, kind = golden.code.get(name), golden.entry.outcomes[name][0]
        if each.kind != "unchecked" and name not in foreign_variants(result):
            continue
        if each.code and kind == "refused":
            return "it compiles now"
        # nvcc does not always make the same code of one source, so other code is a change only if that changed too.
        is_rebuilt = each.source == golden.source(name)
        if each.code and recorded and code_digests.same(recorded, each.code) is False and not is_rebuilt:
            return "its code changed"
        if each.plan == NO_PLAN and code_digests.is_whole(recorded):
            return "it has no launch plan any more"
    planned = {name for name, each in result.outcomes.items() if each.code}
    if golden.provenance and planned and planned == {name for name, code in golden.code.items() if code}:
        return "its launch plan changed" if plans_digest(result.outcomes) != golden.provenance.plans else None
    return None
