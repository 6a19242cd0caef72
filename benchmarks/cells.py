"""The steady cost of an exhaustive cell, timed in this process."""

import statistics
import time

from scratch import REPOSITORY, Scratch, report

from harness.cli.common import current_project
from harness.core.records import Result
from harness.core.targets import hardware
from harness.session.checking import check
from harness.session.context import Context
from harness.session.selection import Selection
from harness.session.session import Session

WITH_TORCH = """
import time, torch, tilelang, tilelang.language as T

@T.prim_func
def main(A: T.Tensor((2**28,), "float32"), C: T.Tensor((2**28,), "bfloat16")):
    with T.Kernel(2**20, threads=64) as block:
        for i in T.Parallel(256):
            C[block * 256 + i] = T.cast(A[block * 256 + i], "bfloat16")

kernel = tilelang.compile(main, out_idx=[1])
for _ in range(2):
    torch.cuda.synchronize()
    start, wrong = time.perf_counter(), 0
    for first in range(-2**31, 2**31, 2**28):
        a = (torch.arange(2**28, dtype=torch.int32, device="cuda") + first).view(torch.float32)
        wrong += ((kernel(a).view(torch.int16) != a.bfloat16().view(torch.int16)) & ~a.isnan()).sum()
    assert int(wrong) == 0
print(time.perf_counter() - start)
"""


def built(folder, keyword, arch, exhaustive=False):
    project = current_project(REPOSITORY)
    cells = Selection.parse(project, ["tilelang-cuda"], [arch]).cells(keyword, exhaustive=exhaustive)
    with Session(Context(folder, 60, project.settings)) as session:
        return session.context, zip(cells, session.build(cells), strict=True)


def exhaustive(folder):
    if hardware().gpu is None:
        print("exhaustive: left out, since it needs a GPU")
        return
    from harness.run import cuda, sweep

    stock = float(Scratch(folder / "stock", {"sweep.py": WITH_TORCH}).run("sweep").output.split()[-1])
    context, tasks = built(folder, "every_float32_cast", hardware().gpu, exhaustive=True)
    for cell, task in tasks:
        ((variant, program),) = task.variants.items()
        times = []
        for _ in range(5):
            start = time.perf_counter()
            outcome = sweep.observe(
                program.plan, cuda.functions_of(program, context.blobs, jit=False), context.blobs, None
            )
            result = Result(task.id, task.target, task.stamp, task.inputs, task.toolchain, {variant: outcome}, "ran")
            row = check(cell, result, context.store.case(cell.folder), context.blobs.get_tensors).row
            times.append(time.perf_counter() - start)
        report(
            f"2^32 casts to {cell.point.name}, judged {row.verdict}",
            statistics.median(times[1:]),
            stock,
            "stock: bfloat16 against torch on the device",
        )
