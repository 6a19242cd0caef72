"""What an update may record."""

from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from harness.core import Entry, Provenance, evidence
from harness.core.abridged import ALWAYS_WHOLE
from harness.core.rows import ACCEPTABLE, GREEN
from harness.judge.matching import foreign_variants
from harness.judge.verdict import Judgement

Obstacle = Literal[
    "wrong", "swaps wrong values", "unrecordable evidence", "inexact", "jit over hardware", "model over hardware",
    "sample over bits",
]  # fmt: skip


@dataclass(frozen=True)
class Recording:
    """`provenance` is None where the stored one should stay. With an `obstacle`, an update writes nothing."""

    entry: Entry
    provenance: Provenance | None
    obstacle: Obstacle | None


def recording_of(judgement: Judgement) -> Recording:
    return Recording(judgement.match.kept, _provenance(judgement), _obstacle(judgement))


def _provenance(judgement: Judgement) -> Provenance | None:
    """For the same record, weaker evidence never replaces stronger, nor a launcher's run one with code digests."""
    result, own, kept = judgement.result, judgement.stored.own, judgement.match.kept
    if result.evidence is None or result.evidence not in evidence.RECORDABLE:
        return None
    if own and own.provenance and own.evidence != "model" and kept.lines == own.entry.lines:
        is_weaker = evidence.rank(result.evidence) > evidence.rank(own.provenance.evidence)
        if is_weaker or (result.is_native and any(own.provenance.code)):
            return None
    made = Provenance.of(kept, result.evidence, result.toolchain, result.outcomes)
    return replace(made, accepted_by=_accepted_by(judgement))


def _accepted_by(judgement: Judgement) -> str | None:
    examiner, files = judgement.examiner, sorted(judgement.match.kept.files)
    if not files or examiner.cell.reference is None or not judgement.result.files >= set(files):
        return None
    is_large = sum(each.nbytes for each in examiner.outputs(files[0])) > ALWAYS_WHOLE and not examiner.cell.exhaustive
    # Under a fault, variants may disagree though the reference accepts each.
    is_clean = is_large and not any(judgement.findings.faults.values()) and all(map(examiner.is_right, files))
    return examiner.reference_digest(files[0]) if is_clean else None


def _obstacle(judgement: Judgement) -> Obstacle | None:
    way, own, match = judgement.result.evidence, judgement.stored.own, judgement.match
    if judgement.verdict not in GREEN + ACCEPTABLE:
        return "wrong"
    if judgement.result.inexact:
        return "inexact"
    recorded_by = own.evidence if own else None
    # A refusal that the compiler no longer makes has nothing of hardware in it.
    if way == "model" and recorded_by not in (None, "model", "build"):
        return "model over hardware"
    if own and not judgement.stored.damage and own.entry.inputs == match.seen.inputs:
        is_first_real_run = way == "ran" and recorded_by == "model"
        if not is_first_real_run and _swaps(judgement, own.entry):
            return "swaps wrong values"
    if way and way not in evidence.RECORDABLE:
        return "unrecordable evidence"
    if way == "jit" and own and recorded_by == "ran" and not match.kept.equals(own.entry):
        return "jit over hardware"
    # The simulator has the tensor cores of the target, and `jit` those of another arch.
    if recorded_by == "model" and judgement.verdict in GREEN and foreign_variants(judgement.result):
        return "sample over bits"
    return None


def _swaps(judgement: Judgement, old: Entry) -> bool:
    examiner, new = judgement.examiner, judgement.match.seen
    if not examiner.is_bitwise or new.outcomes == old.outcomes:
        return False
    faulty = [name for name in new.outcomes if examiner.cell.faults(name, examiner.toolchain)]
    sound = next((bits for name, bits in new.bits.items() if bits and name not in faulty), None)
    # A variant with a new name takes the place of those that are gone.
    gone = old.outcomes.keys() - new.outcomes.keys()
    for name in faulty:
        bits, before = new.bits[name], {old.bits[each] for each in ([name] if name in old.outcomes else gone)}
        replaced = [] if bits in before else filter(None, before)
        if bits and any(examiner.swaps_wrong_values(name, each, bits, sound) for each in replaced):
            return True
    return False
