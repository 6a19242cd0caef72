"""Is it right? Holds a cell's outcomes to its reference, its policies and its faults."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
from msgspec.structs import replace

from harness.core import Cell, Fault, Outcome, Tensors, digest, sweeps
from harness.core.abridged import Abridged
from harness.core.buffers import poisoned
from harness.core.errors import GoldenError, blamed_on
from harness.core.golden import AS_RECORDED
from harness.core.inputs import output_name
from harness.core.points import call
from harness.core.records import HAZARDS
from harness.core.tensors import as_array, content_digest
from harness.core.tolerance import Tolerance, differs
from harness.explain.difference import Difference, difference
from harness.explain.outputs import Frame, Outputs, sweep_frame
from harness.numerics import Array, codes, convert, format_of, is_nan, widen

_MAY_RACE = ("bits", "unstable", "varies")
# In the words of the driver, and of torch.
_BAD_ADDRESS = re.compile(r"illegal[_ ](address|memory access)", re.I)


@dataclass
class Problem:
    """Something wrong that no fault covers. `outcome` is what a fault for it would say.

    session/diagnosis.py has the words for each thing that it `lies_in`. `held_to` is a variant that it disagrees with.
    """

    outcome: str
    lies_in: Literal["outcome", "lost bits", "no refusal", "other refusal", "unsteady", "values", "layouts", "digests"]
    variants: list[str]
    detail: str = ""
    found: Difference | None = None
    held_to: str = ""


@dataclass
class Findings:
    problems: list[Problem] = field(default_factory=list)
    # Each fault in force, and whether it occurred.
    faults: dict[Fault, bool] = field(default_factory=dict)
    # For a fault that states no value: how many elements of its region are wrong, and how many it has.
    wrong: Counter[Fault] = field(default_factory=Counter)
    excused: Counter[Fault] = field(default_factory=Counter)
    # The variants in which a race showed.
    raced: set[str] = field(default_factory=set)


class Examiner(Outputs):
    def __init__(
        self, cell: Cell, toolchain: Mapping[str, str], load: Callable[[str], Tensors], stored: Iterable[str]
    ) -> None:
        super().__init__(load, "", stored)
        self.cell, self.toolchain = cell, toolchain
        self.policy = cell.policy(toolchain)
        self.is_bitwise = cell.deterministic and self.policy.get("bitwise", True)
        self._right: dict[object, list[Array] | None] = {}
        if not (self.is_bitwise or cell.has_reference):
            raise GoldenError(f"{cell.place}: a policy lets its bits vary, so it needs a reference")

    @cached_property
    def frame(self) -> Frame:
        values = self.cell.inputs.values
        if not self.cell.exhaustive:
            return Frame(values)
        dtypes = [each.dtype.name for each in values]
        return sweep_frame(dtypes, map(self.load, self._stored), lambda each: self.cell.expected(self.policy, each))

    def right(self, like: list[Array], policy: Mapping[str, Any] | None = None) -> list[Array] | None:
        """The reference's outputs, in the dtypes of the kernel's."""
        key = repr(policy), *((each.dtype, each.shape) for each in like)
        if key not in self._right:
            expected = self.cell.expected(policy or self.policy, self.frame.values)
            self._right[key] = None if expected is None else self.fitted(expected, like)
        return self._right[key]

    def fitted(self, expected: list[Array], like: list[Array]) -> list[Array]:
        place = self.cell.place
        shapes = [[list(each.shape) for each in arrays] for arrays in (expected, like)]
        if shapes[0] != shapes[1]:
            raise GoldenError(f"{place}: the reference returns the shapes {shapes[0]}, not {shapes[1]}")
        if all(is_nan(each).all() for each in expected):
            raise GoldenError(f"{place}: the reference is all NaN, which would check nothing: choose tamer inputs")
        fitted = [a if a.dtype == b.dtype else convert(a, format_of(b)) for a, b in zip(expected, like, strict=True)]
        for given, made in zip(expected, fitted, strict=True):
            if given is not made and not format_of(made).is_float and not np.array_equal(widen(given), widen(made)):
                raise GoldenError(f"{place}: the reference returns values that the {made.dtype} output cannot hold")
        return fitted

    def rejected(self, bits: str, policy: Mapping[str, Any] | None = None) -> list[Array] | None:
        outputs = self.outputs(bits)
        right = self.right(outputs, policy)
        return None if right is None else list(map(self.cell.rejects, outputs, right, self._tolerances(outputs)))

    def _tolerances(self, outputs: list[Array]) -> list[Tolerance | None]:
        return self.cell.tolerances(len(outputs))

    def reference_digest(self, bits: str) -> str | None:
        """Of all by which these outputs are judged. None with no reference, or where a function has a say."""
        outputs = self.outputs(bits)
        right, allowed = self.right(outputs), self._tolerances(outputs)
        if right is None or any(each and each.accepts for each in allowed):
            return None
        return digest(content_digest({str(index): each for index, each in enumerate(right)}), allowed)

    def stand_in(self, abridged: Abridged) -> Tensors:
        """The reference's outputs, or zeros, with the sample in its places."""
        names = list(map(output_name, range(len(abridged.layouts))))
        like = [abridged.layouts[name].zeros() for name in names]
        made = {name: np.array(each, order="C") for name, each in zip(names, self.right(like) or like, strict=True)}
        for name, allowed in zip(names, self._tolerances(like), strict=True):
            if not (allowed and allowed.accepts):
                made[name].reshape(-1)[abridged.positions(name)] = abridged.sample(name)
        return made

    def is_right(self, bits: str | None) -> bool | None:
        """By the reference alone, with no fault to excuse it."""
        masks = self.rejected(bits) if bits else None
        return None if masks is None else not any(mask.any() for mask in masks)

    def _ask(self, fault: Fault, function: Any, variant: str, outputs: list[Array], policy: Any) -> list[Array]:
        """A fault's `where` or `gives`, in the shape of each output."""
        right = self.right(outputs, policy)
        grid = self.cell.grid(variant)
        with np.errstate(all="ignore"), blamed_on(fault.place):
            answers = call(function, self.frame.values, grid, right=right[0] if right and len(right) == 1 else right)
        answers = answers if isinstance(answers, tuple | list) else [answers] * len(outputs)
        try:
            return [np.broadcast_to(as_array(a), b.shape) for a, b in zip(answers, outputs, strict=True)]
        except ValueError:
            name = "`where` must return a mask" if function is fault.where else "`gives` must return values"
            raise GoldenError(f"{fault.place}: {name} in the shape of each output") from None

    def _area(self, fault: Fault, variant: str, outputs: list[Array], policy: Any = None) -> list[Array]:
        if fault.where is None:
            return [np.ones(each.shape, bool) for each in outputs]
        return [each.astype(bool) for each in self._ask(fault, fault.where, variant, outputs, policy)]

    def _region(self, fault: Fault, variant: str, outputs: list[Array], policy: Any = None) -> list[Array]:
        """The output elements that a fault excuses: those of its area that hold what it says."""
        area = self._area(fault, variant, outputs, policy)
        if fault.outcome == "unwritten":
            return [mask & poisoned(each) for mask, each in zip(area, outputs, strict=True)]
        if fault.gives is None:
            return area
        stated = self._ask(fault, fault.gives, variant, outputs, policy)
        return [
            mask & ~differs(got, value if value.dtype == got.dtype else convert(value, format_of(got)), allowed)
            for mask, got, value, allowed in zip(area, outputs, stated, self._tolerances(outputs), strict=True)
        ]

    def races(self, variant: str) -> list[Fault]:
        return [fault for fault in self.cell.faults(variant, self.toolchain) if fault.is_race]

    def may_race(self, variant: str) -> bool:
        return bool(self.races(variant))

    def steady(self, variant: str, outputs: list[Array]) -> list[Array]:
        """For each output, where no race is declared."""
        areas = [self._area(fault, variant, outputs) for fault in self.races(variant)]
        return [~_union([area[index] for area in areas], each) for index, each in enumerate(outputs)]

    def swaps_wrong_values(self, variant: str, old_bits: str, new_bits: str, sound_bits: str | None) -> bool:
        """Whether a wrong result gives way to one with other wrong values, which no fault states.

        With no reference, wrong is what differs from `sound_bits`, those of a variant that has no fault.
        """
        # Of an abridged result nothing is known, so it may have been wrong anywhere, and in any way.
        is_known = bool(self.if_whole(old_bits))
        if is_known and not any(mask.any() for mask in self._wrong(old_bits, sound_bits)):
            return False
        new, now = self.outputs(new_bits), self._wrong(new_bits, sound_bits)
        is_comparable = is_known and self.layouts(new_bits) == self.layouts(old_bits)
        moved = list(map(differs, new, self.outputs(old_bits))) if is_comparable else now
        faults = self.cell.faults(variant, self.toolchain)
        stated = [self._region(each, variant, new) for each in faults if each.gives or each.outcome == "unwritten"]
        return any(
            (now[index] & moved[index] & steady & ~_union([each[index] for each in stated], steady)).any()
            for index, steady in enumerate(self.steady(variant, new) if now else ())
        )

    def _wrong(self, bits: str, sound_bits: str | None) -> list[Array]:
        if self.cell.reference is None:
            if sound_bits is None or self.layouts(bits) != self.layouts(sound_bits):
                return []
            return list(map(differs, self.outputs(bits), self.outputs(sound_bits)))
        try:
            return self.rejected(bits) or []
        except GoldenError:  # An old result whose shape the reference no longer has.
            return []

    def examine(
        self,
        outcomes: Mapping[str, Outcome],
        old: Mapping[str, str | None],
        policy: Mapping[str, Any] | None = None,
        foreign: Container[str] = (),
    ) -> Findings:
        """`old` names the golden bits of the variants that have some, and `policy` replaces the declared one.

        The variants in `foreign` have bits that need not be this arch's, nor agree with each other.
        """
        findings = Findings()
        alike: dict[tuple[Any, ...], list[str]] = defaultdict(list)
        for variant, outcome in outcomes.items():
            if self.cell.must_refuse is not None and self._settles_refusal(variant, outcome, findings):
                continue
            if outcome.kind != "unchecked":
                faults = tuple(self.cell.faults(variant, self.toolchain))
                findings.faults = dict.fromkeys(faults, False) | findings.faults
                # A region may depend on the variant, so variants under such a fault are examined one by one.
                own = variant if any(fault.where or fault.gives for fault in faults) else None
                plain = replace(outcome, code=None, plan=None, source=None)
                alike[plain, faults, own, old.get(variant)].append(variant)
        excused: dict[str, list[list[Array]]] = {}
        for (outcome, faults, _, old_bits), variants in alike.items():
            kind, bits, is_recorded = outcome.kind, outcome.bits, outcome.detail == AS_RECORDED
            races = [fault for fault in faults if fault.is_race and kind in _MAY_RACE]
            if races and is_recorded and kind != "bits":
                # The record is all there is to go by, and it says that the race showed.
                findings.faults |= dict.fromkeys(races, True)
                findings.raced |= set(variants)
            if bits and (kind != "unstable" or races or not self.is_bitwise):
                covering = [fault for fault in faults if fault.outcome in ("bits", kind) or fault in races]
                for each in filter(None, (outcome.other_bits, bits)):
                    regions = {one: self._region(one, variants[0], self.outputs(each), policy) for one in covering}
                    self._hold(each, kind, regions, variants, old_bits, policy, findings)
                if races and outcome.other_bits and self.is_bitwise:
                    self._hold_steady(outcome, {fault: regions[fault] for fault in races}, variants, findings)
                compared = [name for name in variants if name not in foreign and kind != "varies"]
                excused |= {name: list(regions.values()) for name in compared}
            elif covering := [each for each in faults if _covers(each, outcome)]:
                findings.faults |= dict.fromkeys(covering, True)
            elif not (kind == "refused" and self.cell.allow_refusal and old_bits is None):
                is_lost = kind == "refused" and old_bits
                _add(findings, Problem(kind, "lost bits" if is_lost else "outcome", variants, outcome.detail))
        if self.is_bitwise and not findings.problems:
            self._compare_variants({name: str(outcomes[name].bits) for name in excused}, excused, findings)
        return findings

    def _settles_refusal(self, variant: str, outcome: Outcome, findings: Findings) -> bool:
        """Of a kernel that must be refused. One that compiles under a fault, or crashes, is examined as any other."""
        faults = self.cell.faults(variant, self.toolchain)
        if outcome.kind == "refused":
            is_apt = outcome.detail == AS_RECORDED or re.search(str(self.cell.must_refuse), outcome.detail)
            problem = None if is_apt else Problem("refused", "other refusal", [variant], outcome.detail)
        elif outcome.code or outcome.bits:
            problem = Problem("bits", "no refusal", [variant])
        else:
            return False
        covering = [fault for fault in faults if problem and fault.outcome == problem.outcome]
        findings.faults = dict.fromkeys(faults, False) | findings.faults | dict.fromkeys(covering, True)
        if problem and not covering:
            _add(findings, problem)
        return not covering

    def _hold_steady(
        self, outcome: Outcome, regions: dict[Fault, list[Array]], variants: list[str], findings: Findings
    ) -> None:
        """Two runs may differ only where a race is declared."""
        runs = zip(self.outputs(str(outcome.bits)), self.outputs(str(outcome.other_bits)), strict=True)
        outside = 0
        for index, (first, second) in enumerate(runs):
            varied = codes(first) != codes(second)
            findings.faults |= {fault: True for fault, masks in regions.items() if (varied & masks[index]).any()}
            outside += int((varied & ~_union([masks[index] for masks in regions.values()], first)).sum())
        findings.raced |= set(variants)
        if outside:
            _add(findings, Problem("unstable", "unsteady", variants, f"{outside:,}"))

    def _hold(
        self,
        bits: str,
        kind: str,
        regions: dict[Fault, list[Array]],
        variants: list[str],
        old_bits: str | None,
        policy: Mapping[str, Any] | None,
        findings: Findings,
    ) -> None:
        outputs, rejected = self.outputs(bits), self.rejected(bits, policy)
        if rejected is None and kind != "unwritten":
            return
        areas = {
            fault: self._area(fault, variants[0], outputs, policy) if fault.outcome == "unwritten" else masks
            for fault, masks in regions.items()
            # How often a race shows is luck, so it is not measured.
            if not (fault.gives or fault.is_race)
        }
        for index, got in enumerate(outputs):
            blank = poisoned(got) if kind == "unwritten" else None
            wrong = rejected[index] if rejected else np.zeros(got.shape, bool)
            wrong = wrong if blank is None else wrong | blank
            covered = np.zeros(got.shape, bool)
            for fault, masks in regions.items():
                region = masks[index] if blank is None or fault.outcome == "unwritten" else masks[index] & ~blank
                if (wrong & region).any():
                    findings.faults[fault] = True
                    findings.raced |= set(variants if fault.is_race else ())
                if fault in areas:
                    findings.wrong[fault] += len(variants) * self._count(wrong & region)
                    findings.excused[fault] += len(variants) * self._count(areas[fault][index])
                covered |= region
            mask, allowed = wrong & ~covered, self._tolerances(outputs)[index]
            # What a fault excuses does not use up the share that may miss.
            if allowed and blank is None and (right := self.right(outputs, policy)) and covered.any():
                mask &= not allowed.forgives(mask, got, right[index])
            if mask.any():
                found = None
                # A policy on trial needs only a yes or a no, and there are dozens to try.
                if policy is None:
                    expected = right[index] if (right := self.right(outputs)) else got
                    old = self._old(old_bits, index)
                    found = self.difference(
                        index, got, expected, bits=bits, old=old, mask=mask, ignored=covered, allowed=allowed
                    )
                outcome = "unwritten" if blank is not None and (mask & blank).any() else "bits"
                _add(findings, Problem(outcome, "values", variants, f"{bits} {index}", found))

    def _count(self, mask: Array) -> int:
        return int(mask.sum() if self.frame.weights is None else self.frame.weights[mask].sum())

    def _old(self, bits: str | None, index: int) -> Array | None:
        return self.named(bits).get(index) if bits and bits in self._stored and self.if_whole(bits) else None

    def difference(
        self, output: int | str, got: Array, expected: Array, *, bits: str, old: Array | None, **masks: Any
    ) -> Difference | None:
        right = self.right(self.outputs(bits))
        known = {"right": right[int(output)] if right else None, "old": old, "weights": self.frame.weights, **masks}

        def reference(operands: list[Array]) -> Array:
            return (self.cell.expected(self.policy, operands) or [])[int(output)]

        return difference(output, got, expected, self.frame.values, reference=reference, **known)

    def _compare_variants(
        self, bits: dict[str, str], excused: dict[str, list[list[Array]]], findings: Findings
    ) -> None:
        """Against the variant with the fewest faults and the most company. NaNs count as equal here."""
        counts = defaultdict(list)
        for variant, name in bits.items():
            counts[name].append(variant)
        if len(counts) < 2:
            return
        seen: list[str] = []
        for variant in sorted(bits, key=lambda each: (len(excused[each]), -len(counts[bits[each]]))):
            for other in seen:
                is_other = bits[other] != bits[variant]
                if is_other and (problem := self._disagreement(variant, other, bits, excused, findings)):
                    _add(findings, problem)
                    break
            else:
                seen += [variant] if all(bits[each] != bits[variant] for each in seen) else []

    def _disagreement(
        self, variant: str, other: str, bits: dict[str, str], excused: dict[str, list[list[Array]]], findings: Findings
    ) -> Problem | None:
        ours, theirs = self.outputs(bits[variant]), self.outputs(bits[other])
        if self.layouts(bits[variant]) != self.layouts(bits[other]):
            return Problem("bits", "layouts", [variant], held_to=other)
        regions = excused[variant] + excused[other]
        for index, (got, expected) in enumerate(zip(ours, theirs, strict=True)):
            apart = differs(got, expected)
            mask = np.logical_and.reduce([apart, *(~each[index] for each in regions)])
            if mask.any():
                found = self.difference(index, got, expected, bits=bits[variant], old=None, mask=mask)
                return Problem("bits", "values", [variant], bits[variant], found, other)
            if apart.any() and (self.cell.reference is None or self.cell.tolerance is not None):
                faults = [fault for name in (variant, other) for fault in self.cell.faults(name, self.toolchain)]
                findings.faults |= {fault: True for fault in faults if fault.outcome == "bits"}
        if sweeps.DIGESTS in self.load(bits[variant]) and not regions:
            return Problem("bits", "digests", [variant], held_to=other)
        return None


def _covers(fault: Fault, outcome: Outcome) -> bool:
    """For an outcome that has no values to examine."""
    if not fault.covers(outcome.kind):
        return False
    if outcome.detail == AS_RECORDED or outcome.kind in HAZARDS:
        return True
    if fault.outcome == "out-of-bounds":
        return outcome.kind != "crashed" or bool(_BAD_ADDRESS.search(outcome.detail))
    return fault.where is None


def _union(masks: list[Array], like: Array) -> Array:
    return np.asarray(np.logical_or.reduce([np.zeros(like.shape, bool), *masks]))


def _add(findings: Findings, problem: Problem) -> None:
    for each in findings.problems:
        if _likeness(each) == _likeness(problem):
            each.variants = [*each.variants, *(name for name in problem.variants if name not in each.variants)]
            return
    findings.problems.append(problem)


def _likeness(problem: Problem) -> object:
    return problem.outcome, problem.lies_in, problem.detail, problem.held_to
