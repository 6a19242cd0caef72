"""A suite of cast kernels, no two with the same code, written the stock way and as cases."""

import itertools
import os
from functools import partial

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
# No harness can do with less: one import, TileLang's tracing and passes on every core, as few calls of the C++
# compiler as fill the cores, and a test with a syrupy assertion for each kernel. Only C is run, compared and stored.
FLOOR = """
import atexit, collections, ctypes, gc, multiprocessing, os, re, runpy, subprocess, tempfile
gc.disable()
import numpy, pytest, tilelang, torch
from tilelang import tvm
from _kernel import cast, size_of, values

BACKEND, CORES = {backend!r}, {cores}
if BACKEND == "tilelang-cutedsl":
    from cutlass import cute
    from tilelang.jit.adapter.wrapper import TLPyWrapper
    whole_compile = cute.compile

def lower(point):
    with tvm.transform.PassContext(opt_level=3, config={configs}), tvm.target.Target({target!r}) as target:
        artifact = tilelang.lower(function := cast(*point, {on_cpu}), target=target)
    if BACKEND != "tilelang-cutedsl":
        return artifact.kernel_source
    wrapper = TLPyWrapper(target)
    wrapper.assign_optimized_module(tvm.IRModule({{"main": function}}))
    wrapper.assign_pass_configs({{}})
    wrapper.assign_host_module(artifact.host_mod)
    wrapper.assign_device_module(artifact.device_mod)

    def compile_only(function, *arguments, options, **_):
        whole_compile(function, *arguments, options="--gpu-arch {arch} --enable-tvm-ffi", no_jit_engine=True)
        raise StopIteration

    with tempfile.NamedTemporaryFile("w", suffix=".py") as file:
        print(wrapper.wrap(artifact.kernel_source)["host_func"], file=file, flush=True)
        cute.compile, size = compile_only, size_of(*point[2:])
        tensors = [torch.empty(size, dtype=getattr(torch, each), device="meta") for each in point[:2]]
        for each in tensors:
            each.dim_order = lambda: (0,)
        with pytest.raises(StopIteration):
            runpy.run_path(file.name)["_generate_cubin_if_needed"](*tensors)

def compile(text):
    if BACKEND == "tilelang-c":
        command = ["g++", "-std=c++17", "-fPIC", "-shared", "-xc++", "-", "-o", library := tempfile.mktemp(dir=".")]
        subprocess.run([*command, "-I" + tilelang.env.TILELANG_TEMPLATE_PATH], input=text.encode(), check=True)
        for index in set(re.findall(r"\\bk(\\d+)\\(", text)):
            src, dst, lanes, threads = points[int(index)]
            made = numpy.empty((given := values(src, lanes, threads)).shape, dst)
            ctypes.CDLL(library)[f"k{{index}}"](given.ctypes, made.ctypes)
            assert (made == given.astype(dst)).all()
            made.tofile(f"{{library}}.{{index}}")
    else:
        with tvm.target.Target({target!r}) as target:
            tvm.get_global_func("tilelang_callback_cuda_compile")(text, target, {{}})

points = {points}[: int(os.environ["KERNELS"])]

def setup_module():
    with multiprocessing.get_context("fork").Pool(min(CORES, len(points))) as pool:
        units = collections.defaultdict(list)
        for index, text in enumerate(filter(None, pool.map(lower, points, chunksize=1))):
            start = re.search('^(#ifdef __cplusplus|extern "C")', text, re.M).start()
            units[text[:start]].append(text[start:].replace("main_kernel", f"k{{index}}"))
        shares = {{headers: max(1, round(CORES * len(bodies) / len(points))) for headers, bodies in units.items()}}
        pool.map(compile, [each + "".join(units[each][at::n]) for each, n in shares.items() for at in range(n)], 1)

@pytest.mark.parametrize("number", range(len(points)))
def test_nothing(snapshot, number):
    assert number == snapshot

atexit.register(gc.freeze)
if __name__ == "__main__":
    setup_module()
    os._exit(0)
"""
# Nor can a warm run with less than pytest, a syrupy assertion for each kernel and, on a GPU, one CUDA context.
WARM_FLOOR = """
import pytest

if {on_gpu}:
    from cuda.bindings import driver
    driver.cuInit(0)
    assert not driver.cuDevicePrimaryCtxRetain(driver.cuDeviceGet(0)[1])[0]

@pytest.mark.parametrize("number", range({count}))
def test_nothing(snapshot, number):
    assert number == snapshot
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
        points=points,
        target=target or arch | {"keys": ["cuda", "gpu", "cutedsl"]},
        cores=cores,
        backend=backend,
        arch=arch["arch"],
        **shared,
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
        # syrupy is slow to report snapshots that are unused.
        (stock.root / "__snapshots__/floor.ambr").unlink(missing_ok=True)
        run_it = partial(stock.stock, "floor.py", "--snapshot-update") if executes else partial(stock.run, "floor")
        report("  the floor", run_it(KERNELS=str(kernels), TILELANG_DISABLE_CACHE="1").seconds, against)

    title = f"{count} {backend} kernels on {cores} cores, {'end to end' if executes else 'compile step'}"
    cold, note = stock.stock("-n", cores, "--snapshot-update").seconds, ""
    if sample < count:
        # Start-up, a CUDA context included, is paid once by each worker. So only the growth beyond that is scaled.
        base = suites(folder / "base", backend, count, cores)[1].stock("-n", cores, "--snapshot-update").seconds
        note = f"stock scaled from {base:.3g} s for {cores} and {cold:.3g} s for {sample}"
        cold = base + (cold - base) * (count - cores) / (sample - cores)
    report(f"cold, {title}", run_ours(update=True), cold, note)
    floor(count, cold)
    # Its growth is within the noise of a sample, so it is not scaled.
    warm = min(stock.stock("-n", workers).seconds for workers in (0, cores))
    note = f"stock: {sample} kernels, at the better of -n 0 and all cores"
    report(f"warm, {title}", run_ours(), warm, note)
    if executes:
        on_gpu = backend != "tilelang-c"
        idle = Scratch(folder / "idle", {"test_nothing.py": WARM_FLOOR.format(count=count, on_gpu=on_gpu)})
        idle.stock("--snapshot-update")
        report("  the floor", idle.stock().seconds, warm)
    for project, name in ((ours, "cases/_kernel.py"), (stock, "_kernel.py")):
        project.write(name, KERNEL.replace("A[block * tile + i]", "T.min(A[block * tile + i], 99)"))
    keyword = ["-k", "float32-float32-1-128"]
    report(f"one {backend} cell after an edit", run_ours(*keyword), edited := stock.stock(*keyword).seconds)
    floor(1, edited)
