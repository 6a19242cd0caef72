"""A suite of cast kernels, no two with the same code, written the stock way and as cases."""

import itertools
import os

from scratch import Scratch, report

from harness.core.targets import hardware

DTYPES = ["float32", "float16", "float64", "int8", "uint8", "int16", "int32", "int64"]
# TileLang cannot compile these casts for CUDA, and a failing stock test would not be a fair one.
REFUSED = {("int64", "float16")}
KERNEL = """
def size_of(lanes, threads):
    return 65536 + threads * lanes**2


def cast(src, dst, lanes, threads, on_cpu):
    import tilelang.language as T

    size, tile = size_of(lanes, threads), threads * lanes

    @T.prim_func
    def main(A: T.Tensor((size,), src), C: T.Tensor((size,), dst)):
        with T.Kernel(size // tile, threads=1 if on_cpu else threads) as block:
            for i in T.Parallel(tile):
                C[block * tile + i] = T.cast(A[block * tile + i], dst)

    return main


def values(src, lanes, threads):
    import numpy as np

    return (np.arange(size_of(lanes, threads)) % 100).astype(src)
"""
CASES = """
from harness import case
from _kernel import cast, values

@case(params=[dict(zip(("src", "dst", "lanes", "threads"), ([each] for each in point))) for point in {points}],
      inputs=lambda src, lanes, threads: [values(src, lanes, threads)], reference=lambda a, dst: a.astype(dst),
      pass_configs={{"*": {configs}}}, allow_refusal=True)
def casts(src, dst, lanes, threads):
    return cast(src, dst, lanes, threads, {on_cpu})
"""
STOCK = """
import pytest, tilelang, torch
from syrupy.extensions.single_file import SingleFileSnapshotExtension
from _kernel import cast, values

@pytest.mark.parametrize("src, dst, lanes, threads", {points})
def test_cast(snapshot, src, dst, lanes, threads):
    function = cast(src, dst, lanes, threads, {on_cpu})
    kernel = tilelang.compile(function, out_idx=[1], pass_configs={configs}, **{options})
    if {device!r}:
        result = kernel(torch.from_numpy(values(src, lanes, threads)).to({device!r}))
        assert result.cpu().numpy().tobytes() == snapshot(extension_class=SingleFileSnapshotExtension)
"""
# No harness can do with less: one import, and TileLang's tracing and passes on every core. Nothing is compiled or run.
FLOOR = """
import gc, multiprocessing, sys
gc.disable()
import tilelang
from tilelang import tvm
from _kernel import cast

def lower(point):
    with tvm.transform.PassContext(opt_level=3, config={configs}), tvm.target.Target({target!r}) as target:
        tilelang.lower(cast(*point, {on_cpu}), target=target)

with multiprocessing.get_context("fork").Pool({cores}) as pool:
    pool.map(lower, {points}[: int(sys.argv[1])], chunksize=1)
"""


def suites(folder, backend, count, sample):
    """Both projects. The stock one holds every n-th kernel, `sample` in all."""
    grid = itertools.product([128, 32, 64, 256, 512], [1, 4, 2, 8], DTYPES, DTYPES)
    points = [(src, dst, lanes, threads) for threads, lanes, src, dst in grid if (src, dst) not in REFUSED][:count]
    on_cpu, gpu = backend == "tilelang-c", hardware().gpu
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
    target, cores = {"tilelang-cuda": arch, "tilelang-c": "c"}.get(backend), len(os.sched_getaffinity(0))
    floor = FLOOR.format(
        points=points, target=target or arch | {"keys": ["cuda", "gpu", "cutedsl"]}, cores=cores, **shared
    )
    ours = {
        "pytest.ini": "[pytest]\ngolden_cases = cases\n",
        "cases/_kernel.py": KERNEL,
        "cases/casts.py": CASES.format(points=points, **shared),
    }
    return Scratch(folder / "ours", ours), Scratch(
        folder / "stock", {"_kernel.py": KERNEL, "test_casts.py": stock_test, "floor.py": floor}
    )


def run(folder, backend, count, sample):
    """End to end where the machine can execute the backend, and otherwise the compile step."""
    executes = backend == "tilelang-c" or hardware().gpu is not None
    if backend == "tilelang-cutedsl" and not executes:
        print(f"{backend}: left out, since the stock way cannot compile it with no GPU")
        return
    cores = len(os.sched_getaffinity(0))
    sample = min(max(sample or count, 2 * cores), count)
    ours, stock = suites(folder, backend, count, sample)

    def run_ours(*arguments, update=False):
        if executes:
            return ours.pytest(f"--golden-backend={backend}", *["--snapshot-update"] * update, *arguments).seconds
        return ours.run("harness", "build", f"--backend={backend}", "--arch=sm_90", "-o", "bundle", *arguments).seconds

    def floor(kernels, against):
        report("  the floor", stock.run("floor", kernels).seconds, against)

    title = f"{count} {backend} kernels on {cores} cores, {'end to end' if executes else 'compile step'}"
    cold = stock.stock("-n", cores, "--snapshot-update").seconds
    if sample < count:
        # Start-up, a CUDA context included, is paid once by each worker. So only the growth beyond that is scaled.
        base = suites(folder / "base", backend, count, cores)[1].stock("-n", cores, "--snapshot-update").seconds
        scaled = base + (cold - base) * (count - cores) / (sample - cores)
        note = f"stock scaled from {base:.3g} s for {cores} and {cold:.3g} s for {sample}"
        report(f"cold, {title}", run_ours(update=True), scaled, note)
        floor(count, scaled)
        report(f"warm, {title}", run_ours())
        return
    report(f"cold, {title}", run_ours(update=True), cold)
    floor(count, cold)
    warm = min(stock.stock("-n", workers).seconds for workers in (0, cores))
    report(f"warm, {title}", run_ours(), warm, "stock: the better of -n 0 and all cores")
    for project, name in ((ours, "cases/_kernel.py"), (stock, "_kernel.py")):
        project.write(name, KERNEL.replace("A[block * tile + i]", "T.min(A[block * tile + i], 99)"))
    keyword = ["-k", "float32-float16-1-128"]
    report(f"one {backend} cell after an edit", run_ours(*keyword), edited := stock.stock(*keyword).seconds)
    floor(1, edited)
