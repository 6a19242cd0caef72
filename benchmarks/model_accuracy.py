"""Evaluates the corpus on the CPU and compares it with the goldens from hardware, bit for bit apart from NaNs."""

import itertools
import os
from collections import Counter, defaultdict

import click

from harness.cli.common import selecting, session_for
from harness.core.records import Program
from harness.core.targets import hardware
from harness.core.tolerance import differs
from harness.run import model
from harness.store.folder import store_at


def agrees(outcome, recorded, cell, store, blobs):
    kind, bits = recorded
    if not (outcome.bits and bits):
        return outcome.kind == kind
    ours, theirs = blobs.get_tensors(outcome.bits), store.outputs(cell.point.name, bits)
    return not any(differs(ours[name], theirs[name]).any() for name in theirs)


@click.command()
@selecting
@click.option("--confirm", is_flag=True, help="Add the opcodes of agreeing kernels to harness/ptx/confirmed.txt.")
def main(selection, cells, confirm):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    hardware.cache_clear()
    settings = selection.project.settings
    cells = [
        cell
        for cell in cells
        if cell.target.is_gpu
        and store_at(settings.snapshots).case(cell.folder).golden(str(cell.target), cell.point.name)
    ]
    counts, opcodes, different = defaultdict(Counter), set(), []
    # With no GPU and no records to go by, the evaluator gives the values.
    with session_for(selection) as session:
        tasks = session.build(cells)
        results = session.run(tasks, cells)
        for cell, task, result in zip(cells, tasks, results, strict=True):
            store = store_at(settings.snapshots).case(cell.folder)
            recorded = store.golden(str(cell.target), cell.point.name).entry.outcomes
            programs = {name: each for name, each in task.variants.items() if isinstance(each, Program)}
            evaluated = [name for name in programs if result.outcomes[name].kind not in ("unchecked", "error")]
            # A result that may vary has no bits to agree with.
            compared = [name for name in evaluated if recorded[name][0] not in ("varies", "unstable")]
            wrong = [
                name
                for name in compared
                if not agrees(result.outcomes[name], recorded[name], cell, store, session.blobs)
            ]
            different += [f"{cell.id} {name}" for name in wrong]
            if any(kind != "refused" for kind, _ in recorded.values()):
                counts[cell.folder.rpartition("/")[0], cell.target.backend].update(
                    cells=1, evaluated=result.evidence == "model"
                )
                counts["all", cell.target.backend].update(cells=1, evaluated=result.evidence == "model")
            if confirm and not wrong:
                kernels = itertools.chain.from_iterable(
                    model.kernels_of(programs[name], session.blobs) for name in compared
                )
                opcodes |= {each.opcode for kernel in kernels for each in kernel.instructions}
    for (family, backend), count in sorted(counts.items()):
        print(
            f"{family:16}{backend:18}{count['evaluated']:6,} of {count['cells']:6,} cells that compile  "
            f"{count['evaluated'] / count['cells']:4.0%}"
        )
    print(*different, f"{len(different)} variants differ", sep="\n")
    if confirm:
        model.CONFIRMED.write_text(
            "".join(f"{each}\n" for each in sorted(opcodes | set(model.CONFIRMED.read_text().split())))
        )
    raise SystemExit(bool(different))


if __name__ == "__main__":
    main()
