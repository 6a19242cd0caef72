"""A suite of cast kernels, written the stock way and as cases."""

import itertools
import os

from scratch import Scratch, report

from harness.targets import machine

DTYPES = ["float32", "float16", "float64", "int8", "uint8", "int16", "int32", "int64"]
# TileLang cannot compile these casts for CUDA, and a failing stock test would not be a fair one.
REFUSED = {("int64", "float16")}
KERNEL = """
def cast(src, dst, lanes, size, on_cpu):
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((size,), src), C: T.Tensor((size,), dst)):
        with T.Kernel(size // (128 * lanes), threads=1 if on_cpu else 128) as block:
            for i in T.Parallel(128 * lanes):
                C[block * 128 * lanes + i] = T.cast(A[block * 128 * lanes + i], dst)

    return main


def values(src, size):
    import numpy as np

    return (np.arange(size) % 100).astype(src)
"""
CASES = """
from harness import case
from _kernel import cast, values

@case(params=[dict(zip(("src", "dst", "lanes", "size"), ([each] for each in point))) for point in {points}],
      inputs=lambda src, size: [values(src, size)], reference=lambda a, dst: a.astype(dst),
      pass_configs={{"*": {configs}}}, allow_refusal=True)
def casts(src, dst, lanes, size):
    return cast(src, dst, lanes, size, {on_cpu})
"""
STOCK = """
import pytest, tilelang, torch
from syrupy.extensions.single_file import SingleFileSnapshotExtension
from _kernel import cast, values

@pytest.mark.parametrize("src, dst, lanes, size", {points})
def test_cast(snapshot, src, dst, lanes, size):
    kernel = tilelang.compile(cast(src, dst, lanes, size, {on_cpu}), out_idx=[1], pass_configs={configs}, **{options})
    if {device!r}:
        result = kernel(torch.from_numpy(values(src, size)).to({device!r}))
        assert result.cpu().numpy().tobytes() == snapshot(extension_class=SingleFileSnapshotExtension)
"""


def suites(folder, backend, count, sample):
    """Both projects. The stock one holds every n-th kernel, `sample` in all."""
    grid = itertools.product([65536 + 1024 * step for step in range(20)], [1, 4, 2, 8], DTYPES, DTYPES)
    points = [(src, dst, lanes, size) for size, lanes, src, dst in grid if (src, dst) not in REFUSED][:count]
    on_cpu, gpu = backend == "tilelang-c", machine().gpu
    arch = {"kind": "cuda", "arch": f"{gpu or 'sm_90'}{'a' * (int((gpu or 'sm_90')[3:]) >= 90)}"}
    options = {
        "tilelang-cuda": {"target": arch},
        "tilelang-cutedsl": {"target": "cutedsl"},
        "tilelang-c": {"target": "c", "execution_backend": "cython"},
    }[backend]
    shared = {"on_cpu": on_cpu, "configs": {"tirx.disable_vectorize": True} if on_cpu else {}}
    stock_points = [points[index * count // sample] for index in range(sample)]
    stock_test = STOCK.format(
        points=stock_points, options=options, device="cpu" if on_cpu else gpu and "cuda", **shared
    )
    ours = {
        "pytest.ini": "[pytest]\ngolden_cases = cases\n",
        "cases/_kernel.py": KERNEL,
        "cases/casts.py": CASES.format(points=points, **shared),
    }
    return Scratch(folder / "ours", ours), Scratch(
        folder / "stock", {"_kernel.py": KERNEL, "test_casts.py": stock_test}
    )


def run(folder, backend, count, sample):
    """End to end where the machine can execute the backend, and otherwise the compile step."""
    executes = backend == "tilelang-c" or machine().gpu is not None
    if backend == "tilelang-cutedsl" and not executes:
        print(f"{backend}: left out, since the stock way cannot compile it with no GPU")
        return
    sample, cores = min(sample or count, count), len(os.sched_getaffinity(0))
    ours, stock = suites(folder, backend, count, sample)

    def run_ours(*arguments, update=False):
        if executes:
            return ours.pytest(f"--golden-backend={backend}", *["--snapshot-update"] * update, *arguments).seconds
        return ours.run("harness", "build", f"--backend={backend}", "--arch=sm_90", "-o", "bundle", *arguments).seconds

    title = f"{count} {backend} kernels on {cores} cores, {'end to end' if executes else 'compile step'}"
    cold = stock.stock("-n", cores, "--snapshot-update").seconds
    if sample < count:
        # Start-up is paid once, so only the rest is scaled.
        start_up = stock.stock("-n", cores, "-k", "nothing", status=5).seconds
        report(
            f"cold, {title}",
            run_ours(update=True),
            start_up + (cold - start_up) * count / sample,
            f"stock scaled from {sample}",
        )
        report(f"warm, {title}", run_ours())
        return
    report(f"cold, {title}", run_ours(update=True), cold)
    report(
        f"warm, {title}",
        run_ours(),
        min(stock.stock("-n", workers).seconds for workers in (0, cores)),
        "stock: the better of -n 0 and all cores",
    )
    for project, name in ((ours, "cases/_kernel.py"), (stock, "_kernel.py")):
        project.write(name, KERNEL.replace("* 128 * lanes + i]", "* 128 * lanes + (i ^ 1)]"))
    keyword = ["-k", "float32-float16-1-65536"]
    report(f"one {backend} cell after an edit", run_ours(*keyword), stock.stock(*keyword).seconds)
