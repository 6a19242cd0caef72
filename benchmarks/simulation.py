"""The time and memory that one core takes to simulate a kernel, once the simulator is loaded."""

import statistics
import time
from multiprocessing import get_context
from resource import RUSAGE_SELF, getrusage

from real_kernels import fetched
from scratch import REPOSITORY, Scratch, report

from harness.cli.common import current_project
from harness.core import Program
from harness.run import model
from harness.session.context import Context
from harness.session.selection import Selection
from harness.session.session import Session

CASES = """
import sys
from harness import bind, case, inputs

sys.path += ["SOURCES/tilelang/examples/gemm", "SOURCES/tilelang/examples/flash_attention"]

@case(params={"size": [512, 1024]}, inputs=lambda size: [inputs.normal((size, size), "float16", seed=each) for each in (0, 1)])
def gemm():
    from example_gemm import matmul
    return bind(matmul, block_M=128, block_N=128, block_K=32)

@case(params={"heads": [2, 16]}, inputs=lambda heads: [inputs.normal((1, 256, heads, 64), "float16", seed=each) for each in (0, 1, 2)])
def attention(heads):
    from example_mha_fwd_bshd import flashattn
    return bind(flashattn, 1, heads, 256, 64, False)
"""  # noqa: E501


def seconds(cell, task, blobs):
    """For all variants that differ."""
    programs = {each.code.digest: each for each in task.variants.values() if isinstance(each, Program)}
    start = time.perf_counter()
    for program in programs.values():
        model.observe(program, cell.inputs.tensors, blobs, blobs, "sm_90")
    return time.perf_counter() - start


def built(root, folder, every=1):
    project = current_project(root)
    cells = Selection.parse(project, ["tilelang-cuda"], ["sm_90"]).cells()[::every]
    with Session(Context(folder, 60, project.settings)) as session:
        return [(*pair, session.blobs) for pair in zip(cells, session.build(cells), strict=True)]


def alone(sending, *work):
    before = getrusage(RUSAGE_SELF).ru_maxrss
    sending.put((seconds(*work), (getrusage(RUSAGE_SELF).ru_maxrss - before) / 1024))


def run(folder):
    times = [seconds(*each) for each in built(REPOSITORY, folder, every=10)]
    report(f"median of every tenth cell of the corpus, {len(times)} in all", statistics.median(filter(None, times)))
    cases = CASES.replace("SOURCES", str(fetched()))
    project = Scratch(folder / "real", {"pytest.ini": "[pytest]\ngolden_cases = cases\n", "cases/real.py": cases})
    forking = get_context("fork")
    for work in built(project.root, folder):
        queue = forking.SimpleQueue()
        forking.Process(target=alone, args=(queue, *work)).start()
        taken, megabytes = queue.get()
        report(work[0].id, taken, note=f"{megabytes:.0f} MB more")
