"""Is it right? Holds a cell's outcomes to its reference, its policies and its faults."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import numpy as np

from harness import sweeps
from harness.declare.cell import Cell
from harness.declare.grid import call
from harness.declare.module import blamed_on
from harness.declare.reference import differs
from harness.declare.rules import Fault
from harness.errors import GoldenError
from harness.judge.difference import Difference, difference
from harness.judge.frame import Frame, sweep_frame
from harness.numerics import Array, convert, format_of, is_nan, widen
from harness.records import Outcome
from harness.run.arena import poisoned
from harness.tensors import Tensors

_WORDS = {
    "refused": "refused",
    "crashed": "crashed",
    "timed-out": "timed out",
    "unstable": "unstable",
    "overran": "overran",
}


@dataclass
class Problem:
    """Something wrong that no fault covers. `outcome` is what a fault for it would say."""

    outcome: str
    text: str
    variants: list[str]
    found: Difference | None = None
    held_to: str = ""


@dataclass
class Findings:
    problems: list[Problem] = field(default_factory=list)
    # Each fault in force, and whether it occurred.
    faults: dict[Fault, bool] = field(default_factory=dict)


class Examiner:
    def __init__(
        self, cell: Cell, toolchain: Mapping[str, str], load: Callable[[str], Tensors], stored: Iterable[str]
    ) -> None:
        """`stored` names all outputs that will be looked at."""
        self.cell, self.toolchain, self.load = cell, toolchain, cache(load)
        self.policy = cell.policy(toolchain)
        self.is_bitwise = cell.case.deterministic and self.policy.get("bitwise", True)
        self._stored = sorted(set(stored))
        self._right: dict[object, list[Array] | None] = {}
        if not self.is_bitwise and cell.case.reference is None:
            raise GoldenError(f"{cell.case.place}: a policy lets its bits vary, so it needs a reference")

    @cached_property
    def frame(self) -> Frame:
        values = self.cell.inputs.values
        if not self.cell.case.exhaustive:
            return Frame(values)
        dtypes = [each.dtype.name for each in values]
        return sweep_frame(dtypes, map(self.load, self._stored), lambda each: self.cell.reference(self.policy, each))

    def outputs(self, bits: str) -> list[Array]:
        return self.frame.outputs(self.load(bits))

    def right(self, like: list[Array], policy: Mapping[str, Any] | None = None) -> list[Array] | None:
        """The reference's outputs, in the dtypes of the kernel's."""
        key = repr(policy), *((each.dtype, each.shape) for each in like)
        if key not in self._right:
            expected = self.cell.reference(policy or self.policy, self.frame.values)
            self._right[key] = None if expected is None else self.fitted(expected, like)
        return self._right[key]

    def fitted(self, expected: list[Array], like: list[Array]) -> list[Array]:
        place = self.cell.case.place
        shapes = [[list(each.shape) for each in arrays] for arrays in (expected, like)]
        if shapes[0] != shapes[1]:
            raise GoldenError(
                f"{place}: the reference returns the shapes {shapes[0]}, but the outputs have {shapes[1]}"
            )
        if all(is_nan(each).all() for each in expected):
            raise GoldenError(f"{place}: the reference is all NaN, which would check nothing: choose tamer inputs")
        fitted = [a if a.dtype == b.dtype else convert(a, format_of(b)) for a, b in zip(expected, like, strict=True)]
        for given, made in zip(expected, fitted, strict=True):
            if given is not made and not format_of(made).is_float and not np.array_equal(widen(given), widen(made)):
                raise GoldenError(
                    f"{place}: the reference returns values that the {made.dtype.name} output cannot hold"
                )
        return fitted

    def rejected(self, bits: str, policy: Mapping[str, Any] | None = None) -> list[Array] | None:
        """For each output, where the reference rejects it."""
        outputs = self.outputs(bits)
        right = self.right(outputs, policy)
        return None if right is None else list(map(differs, outputs, right, self.cell.tolerances(len(outputs))))

    def is_right(self, bits: str | None) -> bool | None:
        """By the reference alone, with no fault to excuse it."""
        masks = self.rejected(bits) if bits else None
        return None if masks is None else not any(mask.any() for mask in masks)

    def _regions(
        self, fault: Fault, variant: str, outputs: list[Array], policy: Mapping[str, Any] | None
    ) -> list[Array]:
        """The output elements that a fault excuses."""
        masks: Any = True
        if fault.where is not None:
            right = self.right(outputs, policy)
            grid = self.cell.point.values | self.cell.variants[variant].values
            with np.errstate(all="ignore"), blamed_on(fault.place):
                masks = call(
                    fault.where, self.frame.values, grid, right=right[0] if right and len(right) == 1 else right
                )
        masks = masks if isinstance(masks, tuple | list) else [masks] * len(outputs)
        try:
            regions = [
                np.broadcast_to(np.asarray(mask, bool), each.shape) for mask, each in zip(masks, outputs, strict=True)
            ]
        except ValueError:
            raise GoldenError(f"{fault.place}: `where` must return a mask in the shape of each output") from None
        return (
            [region & poisoned(each) for region, each in zip(regions, outputs, strict=True)]
            if fault.outcome == "unwritten"
            else regions
        )

    def examine(
        self, outcomes: Mapping[str, Outcome], old: Mapping[str, str | None], policy: Mapping[str, Any] | None = None
    ) -> Findings:
        """`old` names the golden bits of the variants that have some, and `policy` replaces the declared one."""
        findings = Findings()
        alike: dict[tuple[Any, ...], list[str]] = defaultdict(list)
        for variant, outcome in outcomes.items():
            if outcome.kind != "unchecked":
                faults = tuple(self.cell.faults(variant, self.toolchain))
                findings.faults |= dict.fromkeys(faults, False)
                # A region may depend on the variant, so variants under such a fault are examined one by one.
                own = variant if any(fault.where for fault in faults) else None
                alike[
                    outcome.kind, outcome.bits, outcome.other_bits, outcome.detail, faults, own, old.get(variant)
                ].append(variant)
        excused: dict[str, list[list[Array]]] = {}
        for (kind, bits, other_bits, detail, faults, _, old_bits), variants in alike.items():
            if flaky := [fault for fault in faults if fault.outcome == "unstable" and kind in ("bits", "unstable")]:
                findings.faults |= dict.fromkeys(flaky, True)
            elif bits and (kind != "unstable" or not self.is_bitwise):
                covering = [fault for fault in faults if fault.outcome in ("bits", kind)]
                regions = [self._regions(fault, variants[0], self.outputs(bits), policy) for fault in covering]
                for each in filter(None, (bits, other_bits)):
                    self._hold(
                        each, kind, dict(zip(covering, regions, strict=True)), variants, old_bits, policy, findings
                    )
                excused |= dict.fromkeys(variants, regions)
            elif covering := [fault for fault in faults if fault.outcome == kind]:
                findings.faults |= dict.fromkeys(covering, True)
            elif not (kind == "refused" and self.cell.case.allow_refusal and old_bits is None):
                lost = " what the golden has bits for" if kind == "refused" and old_bits else ""
                _add(findings, Problem(kind, f"{_WORDS[kind]}{lost}: {detail}", variants))
        if self.is_bitwise and not findings.problems:
            self._compare_variants({name: str(outcomes[name].bits) for name in excused}, excused, findings)
        return findings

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
        for index, got in enumerate(outputs):
            blank = poisoned(got) if kind == "unwritten" else None
            wrong = rejected[index] if rejected else np.zeros(got.shape, bool)
            wrong = wrong if blank is None else wrong | blank
            covered = np.zeros(got.shape, bool)
            for fault, masks in regions.items():
                region = masks[index] if blank is None or fault.outcome == "unwritten" else masks[index] & ~blank
                findings.faults[fault] |= bool((wrong & region).any())
                covered |= region
            if (mask := wrong & ~covered).any():
                found = None
                # A policy on trial needs only a yes or a no, and there are dozens to try.
                if policy is None:
                    expected = right[index] if (right := self.right(outputs)) else got
                    masks_of = {"mask": mask, "ignored": covered}
                    found = self.differences(index, got, expected, bits=bits, old_bits=old_bits, **masks_of)
                outcome = "unwritten" if blank is not None and (mask & blank).any() else "bits"
                _add(findings, Problem(outcome, f"{bits} {index}", variants, found))

    def differences(
        self, index: int, got: Array, expected: Array, *, bits: str, old_bits: str | None, **masks: Any
    ) -> Difference | None:
        right, old = (
            self.right(self.outputs(bits)),
            self.outputs(old_bits) if old_bits in self._stored and old_bits else [],
        )
        return difference(
            index,
            got,
            expected,
            self.frame.values,
            right=right[index] if right else None,
            old=old[index] if index < len(old) else None,
            weights=self.frame.weights,
            reference=lambda operands: (self.cell.reference(self.policy, operands) or [])[index],
            **masks,
        )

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
                if bits[other] != bits[variant] and (
                    problem := self._disagreement(variant, other, bits, excused, findings)
                ):
                    _add(findings, problem)
                    break
            else:
                seen += [variant] if all(bits[each] != bits[variant] for each in seen) else []

    def _disagreement(
        self, variant: str, other: str, bits: dict[str, str], excused: dict[str, list[list[Array]]], findings: Findings
    ) -> Problem | None:
        ours, theirs = self.outputs(bits[variant]), self.outputs(bits[other])
        if [(each.shape, each.dtype) for each in ours] != [(each.shape, each.dtype) for each in theirs]:
            return Problem("bits", f"its outputs have other shapes or dtypes than those of {other}", [variant])
        regions = excused[variant] + excused[other]
        for index, (got, expected) in enumerate(zip(ours, theirs, strict=True)):
            apart = differs(got, expected)
            mask = np.logical_and.reduce([apart, *(~each[index] for each in regions)])
            if mask.any():
                found = self.differences(index, got, expected, mask=mask, bits=bits[variant], old_bits=None)
                return Problem("bits", f"{bits[variant]} {other}", [variant], found, other)
            if apart.any() and (self.cell.case.reference is None or self.cell.case.tolerance is not None):
                faults = [fault for name in (variant, other) for fault in self.cell.faults(name, self.toolchain)]
                findings.faults |= {fault: True for fault in faults if fault.outcome == "bits"}
        if sweeps.DIGESTS in self.load(bits[variant]) and not regions:
            return Problem("bits", f"its digests differ from those of {other}", [variant], held_to=other)
        return None


def _add(findings: Findings, problem: Problem) -> None:
    for each in findings.problems:
        if (each.outcome, each.text) == (problem.outcome, problem.text):
            each.variants = [*each.variants, *(name for name in problem.variants if name not in each.variants)]
            return
    findings.problems.append(problem)
