"""A cell's record in words and numbers."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np

from harness.core import Cell, sweeps
from harness.core.abridged import Abridged
from harness.core.inputs import output_name
from harness.explain.outputs import Outputs
from harness.explain.wording import with_bits
from harness.store.folder import CaseStore


def describe(cell: Cell, store: CaseStore, rows: int) -> Iterator[str]:
    yield cell.id
    yield from (f"  {line}" for line in cell.doc.splitlines()[:1])
    golden = store.golden(str(cell.target), cell.point.name)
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
        outputs = Outputs(partial(store.load, cell.point.name, golden.entry), golden.entry.inputs, [bits])
        yield f"    {store.output_path(cell.point.name, bits)}"
        if not (stored := outputs.if_whole(bits)):
            yield from _sample(outputs.abridged(bits), rows)
            continue
        yield from (f"    {stored[name].size:,} {name}" for name in (sweeps.STARTS, sweeps.DIGESTS) if name in stored)
        for index, output in enumerate(outputs.outputs(bits)):
            yield f"    output {index}: {output.dtype.name}{list(output.shape)}"
            operands = [each.reshape(-1) for each in outputs.frame.values if each.shape == output.shape]
            for position in _spread(output.size, rows):
                given = ", ".join(with_bits(each, position) for each in operands)
                yield f"      [{position}] {given}{' -> ' if given else ''}{with_bits(output.reshape(-1), position)}"


def _spread(size: int, rows: int) -> list[int]:
    return list(np.unique(np.linspace(0, size - 1, min(rows or size, size)).astype(int)).tolist())


def _sample(abridged: Abridged, rows: int) -> Iterator[str]:
    for index, name in enumerate(map(output_name, range(len(abridged.layouts)))):
        layout, sample, positions = abridged.layouts[name], abridged.sample(name), abridged.positions(name)
        yield f"    output {index}: {layout.dtype}{list(layout.shape)}, as digests and a sample of {sample.size:,}"
        yield from (f"      [{positions[each]}] {with_bits(sample, each)}" for each in _spread(sample.size, rows))
