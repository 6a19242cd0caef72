"""Simulates each cell that has a golden from hardware, and compares the two bit for bit, NaN payloads aside."""

from collections import Counter, defaultdict

import click

from harness.cli.common import selecting, session_for
from harness.core.errors import AbridgedError
from harness.core.records import HAZARDS, Native, Program
from harness.core.tolerance import differs
from harness.run import model


def comparison(built, outcome, recorded, outputs, blobs):
    """`outputs` loads a golden's."""
    kind, bits = recorded
    if isinstance(built, Native) or outcome.kind in ("unchecked", "error"):
        return "not simulated"
    if outcome.kind in HAZARDS:
        return "hazard"
    if outcome.inexact or kind in ("varies", "unstable"):
        return "inexact"
    if not (outcome.bits and bits) or outcome.bits == bits:
        return "exact" if outcome.kind == kind else "DIFFERS"
    try:
        ours, theirs = blobs.get_tensors(outcome.bits), outputs(bits)
    except AbridgedError:
        return "DIFFERS"
    return "DIFFERS" if any(differs(ours[name], theirs[name]).any() for name in theirs) else "exact"


@click.command()
@selecting
@click.option("--confirm", is_flag=True, help="Add the opcodes of agreeing kernels to harness/ptx/confirmed.txt.")
def main(selection, cells, confirm):
    stores = {cell.id: selection.store.case(cell.folder) for cell in cells if cell.target.is_gpu}
    goldens = {
        cell.id: stores[cell.id].golden(str(cell.target), cell.point.name) for cell in cells if cell.id in stores
    }
    cells = [cell for cell in cells if (golden := goldens.get(cell.id)) and golden.evidence == "ran"]
    cells = [cell for cell in cells if any(kind != "refused" for kind, _ in goldens[cell.id].entry.outcomes.values())]
    counts, opcodes, session = defaultdict(Counter), set(), session_for(selection, simulates=True)
    tasks = session.build(cells)
    for cell, task, result in zip(cells, tasks, session.run(tasks, cells), strict=True):
        found = {
            name: comparison(
                task.variants[name],
                outcome,
                goldens[cell.id].entry.outcomes[name],
                lambda bits, cell=cell: stores[cell.id].outputs(cell.point.name, bits),
                session.blobs,
            )
            for name, outcome in result.outcomes.items()
        }
        worst = min(found.values(), key=["DIFFERS", "not simulated", "hazard", "inexact", "exact"].index)
        for group in (cell.folder.rpartition("/")[0], cell.target.backend):
            counts[group].update([worst])
        for name, each in found.items():
            outcome, program = result.outcomes[name], task.variants[name]
            if each != "exact":
                print(f"{each}: {cell.id} {name}: {outcome.inexact or outcome.detail.partition(chr(10))[0]}")
            elif confirm and isinstance(program, Program) and outcome.detail.startswith("no hardware run"):
                kernels = model.kernels_of(program, session.blobs)
                opcodes |= {instruction.opcode for kernel in kernels for instruction in kernel.instructions}
    for group, count in sorted(counts.items()):
        share = 1 - count["not simulated"] / count.total()
        print(
            f"{group:18}{share:7.1%} of {count.total():5,} compiling cells are simulated: {dict(count.most_common())}"
        )
    if confirm:
        opcodes |= set(model.CONFIRMED.read_text().split())
        model.CONFIRMED.write_text("".join(f"{each}\n" for each in sorted(opcodes)))
    raise SystemExit(any(count["DIFFERS"] for count in counts.values()))


if __name__ == "__main__":
    main()
