"""Says how a newer entry differs from an older one."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from harness.core import Entry, Plot, Recorded, sweeps
from harness.explain import wording
from harness.explain.difference import Difference
from harness.explain.outputs import Outputs, label_of
from harness.explain.patterns import pattern_of
from harness.numerics import FORMATS, Array, codes

_MOST_JOINED = 3


@dataclass(frozen=True)
class Blocks:
    """The first block whose digest differs, with the variant's digest of it and the one that it is held to."""

    variant: str
    first: int
    ours: int
    theirs: int


@dataclass
class Explanation:
    """`cause` holds no numbers or names, so that like failures share it."""

    headline: str
    cause: str
    lines: list[str] = field(default_factory=list)
    plot: Plot | None = None
    # Where only digests tell the difference, which a run of one block can narrow down.
    blocks: Blocks | None = None


def explanation_of(found: Difference, where: str = "", held_to: str = "", pattern: str | None = None) -> Explanation:
    pattern = pattern or pattern_of(found)
    if pattern is None and found.old is not None and np.array_equal(codes(found.old), codes(found.expected)):
        # The old bits may be the faulty ones.
        reverse = dataclasses.replace(found, got=found.expected, expected=found.got)
        pattern = (name := pattern_of(reverse)) and f"no more {name}"
    kinds = [name or "other" for name, _ in wording.classes(found)]
    cause = pattern or ("values differ" if kinds == ["other"] else f"values differ on {', '.join(kinds)} inputs")
    names = ", ".join(filter(None, [pattern, found.place.words if found.place else None]))
    headline = wording.extent(found) + where + (f": {names}" if names else "")
    cause = found.place.cause if found.place and not pattern else cause
    return Explanation(headline, cause, wording.group_lines(found, held_to), wording.plot(found))


def joined(explanations: Sequence[Explanation]) -> Explanation:
    """The first few whole, and the headlines of the rest."""
    first, lines = explanations[0], list(explanations[0].lines)
    for index, each in enumerate(explanations[1:], 1):
        lines += [f"also {each.headline}", *(each.lines if index < _MOST_JOINED else ())]
    return dataclasses.replace(first, lines=lines)


def explain_change(old: Entry, new: Entry, outputs: Outputs, total: int | None = None) -> list[Explanation]:
    """Give the `total` of variants where `new` has only some of them."""
    if new.inputs != old.inputs:
        return [Explanation("the inputs changed, so the outputs cannot be compared", "the inputs changed")]
    found, count = [], total or len(new.outcomes)
    for (was, now), variants in new.moves_from(old).items():
        where, cause = wording.in_variants(variants, count), f"{was[0]} before, {now[0]} now"
        parts = _explain_move(was, now, variants[0], outputs, where)
        if not parts and was[0] != now[0]:
            reason = new.reasons.get(variants[0]) or old.reasons.get(variants[0])
            headline, *lines = (cause + where + (f": {reason}" if reason else "")).splitlines()
            parts = [Explanation(headline, cause, lines)]
        found += parts
    if names := [name for name in new.other_reasons(old) if old.outcomes[name][0] == "refused"]:
        headline = f"refused for another reason{wording.in_variants(names, count)}: {new.reasons[names[0]]}"
        found.append(Explanation(headline, "refused for another reason", [f"before: {old.reasons[names[0]]}"]))
    for cause, names in (("variants are gone", _only_in(old, new)), ("variants were added", _only_in(new, old))):
        if names and total is None:
            found.append(Explanation(f"{cause}: {wording.listing(names)}", cause))
    return found


def _only_in(entry: Entry, other: Entry) -> list[str]:
    return sorted(entry.outcomes.keys() - other.outcomes.keys())


def _explain_move(was: Recorded, now: Recorded, variant: str, outputs: Outputs, where: str) -> list[Explanation]:
    (old_kind, old_bits), (new_kind, new_bits) = was, now
    if not (old_bits and new_bits):
        return []
    before, after = outputs.layouts(old_bits), outputs.layouts(new_bits)
    found = []
    for name in (each for each in after | before if before.get(each) != after.get(each)):
        text = f"{wording.output_label(name)} is {after.get(name, 'gone')}, and was {before.get(name, 'not there')}"
        found.append(Explanation(text, "shapes or dtypes differ"))
    # A result that may vary keeps its bits only as a sample.
    if "varies" in (old_kind, new_kind) and not outputs.may_race(variant):
        return found
    if not (outputs.if_whole(old_bits) and outputs.if_whole(new_bits)):
        return found or _explain_blocks(old_bits, new_bits, outputs, where)
    # A reference fits one layout only.
    rejected = (None, None) if found else (outputs.rejected(old_bits), outputs.rejected(new_bits))
    theirs = outputs.named(old_bits)
    for index, (name, got) in enumerate(outputs.named(new_bits).items()):
        if before.get(name) != after[name]:
            continue
        expected = _comparable(theirs[name])
        if differing := outputs.difference(name, _comparable(got), expected, bits=new_bits, old=expected):
            found.append(explanation := explanation_of(differing, where))
            if rejected[0] and rejected[1]:
                _say_which_is_right(explanation, rejected[0][index], rejected[1][index])
    return found + explain_digests(variant, new_bits, old_bits, outputs, where)


def _explain_blocks(old_bits: str, new_bits: str, outputs: Outputs, where: str) -> list[Explanation]:
    """For large outputs with equal layouts, of which one side or both are abridged."""
    old, new, found = outputs.abridged(old_bits), outputs.abridged(new_bits), []
    rejected = outputs.rejected(new_bits) if outputs.if_whole(new_bits) else None
    for name, layout in new.layouts.items():
        if not (blocks := np.flatnonzero(new.digests(name) != old.digests(name))).size:
            continue
        size, label, row = new.block_size(name), label_of(name), max((1, *layout.shape[-1:]))
        unit, scale = ("rows", row) if len(layout.shape) > 1 and size % row == 0 else ("elements", 1)
        runs = np.split(blocks, np.flatnonzero(np.diff(blocks) > 1) + 1)
        spans = [f"{run[0] * size // scale} to {min((run[-1] + 1) * size, layout.size) // scale - 1};" for run in runs]
        headline = (
            f"{blocks.size:,} of {new.digests(name).size:,} blocks of {wording.output_label(label)} differ{where}"
        )
        headline += f": {unit} {wording.listing(spans).rstrip(';')}"
        if rejected:
            headline += "; the reference rejects it" if rejected[int(label)].any() else "; the reference accepts it"
        ours, theirs, lines = _comparable(new.sample(name)), _comparable(old.sample(name)), []
        moved = np.flatnonzero((codes(ours) != codes(theirs)).reshape(len(ours), -1).any(1))
        for index in moved[:1]:
            element = [int(each) for each in np.unravel_index(new.positions(name)[index], layout.shape)]
            now, was = (wording.with_bits(each[index].reshape(-1), 0) for each in (ours, theirs))
            lines.append(f"{moved.size:,} of {len(ours):,} sampled elements differ: {element} gives {now}, old {was}")
        lines.append("the golden holds only digests: a run of the old code on this machine would cache its bits")
        found.append(Explanation(headline, "blocks differ", lines))
    return found


def _say_which_is_right(explanation: Explanation, was_wrong: Array, is_wrong: Array) -> None:
    if (was_wrong & ~is_wrong).any() and not (is_wrong & ~was_wrong).any():
        explanation.headline, explanation.cause = f"a fix: {explanation.headline}", f"a fix: {explanation.cause}"
    elif not is_wrong.any():
        explanation.headline += "; the reference accepts it"
    else:
        explanation.headline += "; still wrong" if was_wrong.any() else "; now wrong"


def _comparable(array: Array) -> Array:
    """Complex numbers as pairs, and formats that the numerics do not know as their bytes."""
    if array.dtype.name in FORMATS:
        return array
    parts = np.ascontiguousarray(array)[..., None]
    return parts.view(array.real.dtype if array.dtype.kind == "c" and array.itemsize <= 16 else np.uint8)


def explain_digests(variant: str, bits: str, other_bits: str, outputs: Outputs, where: str) -> list[Explanation]:
    """The ranges of inputs in which two results of an exhaustive case differ, if they are kept as digests."""
    ours, theirs = (outputs.load(each).get(sweeps.DIGESTS) for each in (bits, other_bits))
    if ours is None or theirs is None or not (blocks := np.flatnonzero(ours != theirs)).size:
        return []
    dtypes, ranges = [each.dtype.name for each in outputs.frame.values], []
    for part in np.split(blocks, np.flatnonzero(np.diff(blocks) > 1) + 1):
        ends = np.array([part[0] * sweeps.BLOCK, (part[-1] + 1) * sweeps.BLOCK - 1], np.uint32)
        operand = sweeps.operands(ends, dtypes)[0]
        ranges.append(f"{wording.with_bits(operand, 0)} to {wording.with_bits(operand, 1)};")
    headline = f"{blocks.size} of {ours.size} blocks differ: {wording.listing(ranges, 3).rstrip(';')}{where}"
    first = int(blocks[0])
    narrowed = Blocks(variant, first, int(ours[first]), int(theirs[first]))
    return [Explanation(headline, "digests differ", blocks=narrowed)]
