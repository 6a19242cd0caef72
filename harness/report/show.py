"""A cell's record in words and numbers."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from harness.core import sweeps
from harness.core.abridged import Abridged
from harness.explain.outputs import Outputs, label_of
from harness.explain.wording import output_label, with_bits
from harness.numerics import FORMATS, Array
from harness.store.folder import CaseStore


@dataclass(frozen=True)
class Shown:
    """A cell of a case or of a test, and where its record would be."""

    id: str
    folder: str
    target: str
    point: str
    doc: str = ""


def describe(cell: Shown, store: CaseStore, rows: int) -> Iterator[str]:
    yield cell.id
    yield from (f"  {line}" for line in cell.doc.splitlines()[:1])
    golden = store.golden(cell.target, cell.point)
    if golden is None:
        yield "  no golden"
        return
    source = golden.provenance
    lost = "model, as its ledger says" if golden.entry.is_modelled else "none"
    yield f"  evidence: {source.evidence}, {source.toolchain}" if source else f"  evidence: {lost}"
    groups = defaultdict(list)
    for variant, recorded in golden.entry.outcomes.items():
        groups[recorded].append(variant)
    for (kind, bits), variants in groups.items():
        yield f"  {kind}: {' '.join(variants)}"
        if bits is None:
            reasons = golden.entry.reasons
            yield from dict.fromkeys(f"    {reasons[name]}" for name in variants if name in reasons)
            continue
        outputs = Outputs(partial(store.load, cell.point, golden.entry), golden.entry.inputs, [bits])
        yield f"    {store.output_path(cell.point, bits)}"
        if not (stored := outputs.if_whole(bits)):
            yield from _sample(outputs.abridged(bits), rows)
            continue
        yield from (f"    {stored[name].size:,} {name}" for name in (sweeps.STARTS, sweeps.DIGESTS) if name in stored)
        for label, output in outputs.named(bits).items():
            yield f"    {output_label(label)}: {output.dtype.name}{list(output.shape)}"
            operands = [each.reshape(-1) for each in outputs.frame.values if each.shape == output.shape]
            for position in _spread(output.size, rows):
                given = ", ".join(_element(each, position) for each in operands)
                yield f"      [{position}] {given}{' -> ' if given else ''}{_element(output.reshape(-1), position)}"


def _element(array: Array, position: int) -> str:
    """A test's tensors may have any dtype."""
    return with_bits(array, position) if array.dtype.name in FORMATS else str(array[position])


def _spread(size: int, rows: int) -> list[int]:
    return list(np.unique(np.linspace(0, size - 1, min(rows or size, size)).astype(int)).tolist())


def _sample(abridged: Abridged, rows: int) -> Iterator[str]:
    for name in sorted(abridged.layouts, key=lambda name: (len(name), name)):
        layout, sample, positions = abridged.layouts[name], abridged.sample(name), abridged.positions(name)
        label = output_label(label_of(name))
        yield f"    {label}: {layout.dtype}{list(layout.shape)}, as digests and a sample of {sample.size:,}"
        yield from (f"      [{positions[each]}] {_element(sample, each)}" for each in _spread(sample.size, rows))
