"""A recorded outcome, and where it came from."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from harness.core.evidence import Evidence
from harness.core.records import Kind, Outcome, Record, digest

AS_RECORDED = "as recorded"
Recorded = tuple[Kind, str | None]


@dataclass(frozen=True)
class Entry:
    """What a ledger holds for one params point: the digest of its inputs, and each variant's outcome.

    `reasons` has the compiler's words for variants that it refused. A test may leave out one that `is_optional`.
    One that `is_modelled` came from the simulator.
    """

    inputs: str
    outcomes: Mapping[str, Recorded]
    reasons: Mapping[str, str] = field(default_factory=dict)
    is_optional: bool = False
    is_modelled: bool = False

    @cached_property
    def lines(self) -> list[str]:
        groups = defaultdict(list)
        for variant, (kind, bits) in sorted(self.outcomes.items()):
            groups[f"{kind}:{bits}" if bits else kind].append(variant)
        return [f"inputs:{self.inputs} {outcome} {' '.join(variants)}" for outcome, variants in groups.items()]

    @cached_property
    def compared(self) -> dict[str, Recorded]:
        """A result that may vary keeps its bits as a sample, which later runs need not repeat."""
        return {name: (kind, None if kind == "varies" else bits) for name, (kind, bits) in self.outcomes.items()}

    @property
    def bits(self) -> dict[str, str | None]:
        return {name: bits for name, (_, bits) in self.outcomes.items()}

    @property
    def files(self) -> set[str]:
        return {bits for _, bits in self.outcomes.values() if bits}

    def equals(self, other: "Entry") -> bool:
        return self.outcomes == other.outcomes and self.same_as(other)

    def same_as(self, other: "Entry") -> bool:
        """Samples aside."""
        return self.inputs == other.inputs and self.compared == other.compared and not self.other_reasons(other)

    def other_reasons(self, other: "Entry") -> list[str]:
        """The variants that both refuse, on other grounds. A record with no reason stands for any."""
        refused = (name for name in self.reasons if self.outcomes[name][0] == "refused")
        return [name for name in refused if other.reasons.get(name, self.reasons[name]) != self.reasons[name]]

    def moves_from(self, old: "Entry") -> dict[tuple[Recorded, Recorded], list[str]]:
        """The variants that both have and that differ, by the old and the new outcome."""
        moves = defaultdict(list)
        for name, now in self.outcomes.items():
            if (was := old.outcomes.get(name, now)) != now:
                moves[was, now].append(name)
        return moves

    def notes(self, point: str) -> list[str]:
        """They are comments to a reader that does not know them."""
        groups = defaultdict(list)
        for variant, reason in sorted(self.reasons.items()):
            groups[reason].append(variant)
        reasons = [f"#reason {point} {' '.join(variants)}: {reason}" for reason, variants in groups.items()]
        marks = {"optional": self.is_optional, "model": self.is_modelled}
        return [*reasons, *(f"#{mark} {point}" for mark, applies in marks.items() if applies)]

    def as_outcomes(self) -> dict[str, Outcome]:
        return {name: Outcome(kind, AS_RECORDED, bits) for name, (kind, bits) in self.outcomes.items()}


class Provenance(Record, frozen=True, array_like=True):
    """`entry` is the digest of the ledger's lines, so that a provenance cannot vouch for others after a merge.

    `code` follows the sorted variants, each with maybe `@` and the digest of its source. `plans` is one for them all.
    """

    entry: str
    evidence: Evidence
    toolchain: str
    plans: str
    code: tuple[str | None, ...]
    # For large outputs, a digest of the reference's outputs and tolerances that accepted them in every element.
    accepted_by: str | None = None

    @classmethod
    def of(
        cls, entry: Entry, evidence: Evidence, toolchain: Mapping[str, str], outcomes: Mapping[str, Outcome]
    ) -> "Provenance":
        code = [f"{each.code}@{each.source}" if each.source else each.code for _, each in sorted(outcomes.items())]
        versions = " ".join(f"{name}={version}" for name, version in sorted(toolchain.items()))
        return cls(digest(entry.lines), evidence, versions, plans_digest(outcomes), tuple(code))

    @property
    def versions(self) -> dict[str, str]:
        return dict(pair.split("=", 1) for pair in self.toolchain.split())


def plans_digest(outcomes: Mapping[str, Outcome]) -> str:
    return digest([(name, outcome.code and outcome.plan) for name, outcome in sorted(outcomes.items())])


@dataclass(frozen=True)
class Golden:
    """`provenance` is None where the evidence file is missing, or speaks of other lines."""

    target: str
    entry: Entry
    provenance: Provenance | None

    @property
    def evidence(self) -> Evidence:
        """A record that has lost its provenance is of hardware, unless its ledger says otherwise."""
        if self.provenance:
            return self.provenance.evidence
        return "model" if self.entry.is_modelled else "ran"

    @cached_property
    def code(self) -> dict[str, str | None]:
        """Each variant's code digest."""
        return {name: each and each.partition("@")[0] for name, each in self._proved.items()}

    def source(self, variant: str) -> str:
        return (self._proved.get(variant) or "").partition("@")[2]

    @property
    def _proved(self) -> dict[str, str | None]:
        return dict(zip(sorted(self.entry.outcomes), self.provenance.code if self.provenance else (), strict=False))
