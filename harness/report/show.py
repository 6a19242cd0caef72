"""A cell's record in words and numbers."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np

from harness.core import Cell, sweeps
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
    yield f"  evidence: {source.evidence}, {source.toolchain}" if source else "  evidence: none"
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
        stored = outputs.load(bits)
        yield f"    {store.output_path(cell.point.name, bits)}"
        yield from (f"    {stored[name].size:,} {name}" for name in (sweeps.STARTS, sweeps.DIGESTS) if name in stored)
        for index, output in enumerate(outputs.outputs(bits)):
            yield f"    output {index}: {output.dtype.name}{list(output.shape)}"
            operands = [each.reshape(-1) for each in outputs.frame.values if each.shape == output.shape]
            positions = np.linspace(0, output.size - 1, min(rows or output.size, output.size)).astype(int)
            for position in np.unique(positions).tolist():
                given = ", ".join(with_bits(each, position) for each in operands)
                yield f"      [{position}] {given}{' -> ' if given else ''}{with_bits(output.reshape(-1), position)}"
