"""A kernel gets a launch plan only for what a plan is known to do, and a plan must fit its arch."""

import itertools

import pytest
from cuda.bindings.driver import CUresult

from harness.backends.tilelang_cutedsl import without_memory
from harness.core.errors import CrashedError, GoldenError
from harness.core.records import Native, Outcome, Pointer, Program, Scalar
from harness.pool import worker
from harness.run import bundle, cuda

KERNELS = """
import tilelang
import tilelang.language as T

def kernel(threads=16, static=0, dynamic=0, blocks=(1,)):
    @T.prim_func
    def main(A: T.Tensor((16,), "int32"), C: T.Tensor((16,), "int32")):
        with T.Kernel(*blocks, threads=threads):
            i = T.get_thread_binding() % 16
            if static:
                s = T.alloc_shared((static,), "int32", scope="shared")
                s[i] = A[i]
                T.sync_threads()
                C[i] = s[15 - i]
            elif dynamic:
                d = T.alloc_shared((dynamic,), "int32")
                d[i] = A[i]
                T.sync_threads()
                C[i] = d[15 - i]
            else:
                C[i] = A[i]
    return main
"""


def built(project, *arguments, status=0, **env):
    run = project.golden("build", "-o", "bundle", *arguments, **env)
    assert run.status == status, run
    tasks = bundle.read_bundle(project.root / "bundle")
    return {task.id.partition("::")[2].replace("tilelang-", ""): next(iter(task.variants.values())) for task in tasks}


@pytest.mark.slow
def test_the_launch_family_has_plans_only_where_they_hold(corpus):
    values = built(corpus, "--arch=sm_90", "--backend=tilelang-cuda,tilelang-cutedsl", "-k", "launches.py")
    planned = {name for name, each in values.items() if isinstance(each, Program)}
    assert {name for name in planned if name.startswith("launcher_")} == {
        "launcher_host_loop[cuda:sm_90]",
        "launcher_host_branch[0-cuda:sm_90]",
        "launcher_host_branch[9-cuda:sm_90]",
        "launcher_host_branch[9-cutedsl:sm_90]",
        "launcher_cooperative[cuda:sm_90]",
        "launcher_cooperative[cutedsl:sm_90]",
        "launcher_dependent[cuda:sm_90]",
        "launcher_dependent[cutedsl:sm_90]",
        "launcher_cluster[cuda:sm_90]",
    }
    assert all(isinstance(values[name], Native) and name.startswith("launcher_") for name in values.keys() - planned)
    assert len(values["launcher_host_loop[cuda:sm_90]"].plan.launches) == 3
    cluster, cooperative = (
        cuda._config(values[f"launcher_{name}[cuda:sm_90]"].plan.launches[0]) for name in ("cluster", "cooperative")
    )
    assert [(cluster.gridDimX, cluster.blockDimX, each.value.clusterDim.x) for each in cluster.attrs] == [(4, 64, 2)]
    assert [each.value.cooperative for each in cooperative.attrs] == [1]
    first, second = map(cuda._config, values["launcher_dependent[cuda:sm_90]"].plan.launches)
    assert not first.attrs and [each.value.programmaticStreamSerializationAllowed for each in second.attrs] == [1]


@pytest.mark.slow
def test_cute_kernels_with_shared_memory_tensor_maps_and_clusters_have_plans(project, tmp_path):
    project.cases("""
    import cutlass
    import cutlass.cute as cute
    from cutlass.cute.nvgpu import cpasync

    @cute.kernel
    def turn(atom: cute.CopyAtom, c: cute.Tensor, x: cutlass.Float32):
        thread, _, _ = cute.arch.thread_idx()
        cpasync.prefetch_descriptor(atom)
        tile = cutlass.utils.SmemAllocator().allocate_tensor(cutlass.Float32, cute.make_layout(777), 16)
        tile[thread] = x
        cute.arch.sync_threads()
        c[thread] = tile[15 - thread]

    @case(dsl="cute", params={"size": [2, 3]}, inputs=lambda: [inputs.out(16, "float32"), inputs.normal((64, 64)), 1.5])
    def tiles(size):
        @cute.jit
        def launch(c: cute.Tensor, a: cute.Tensor, x: cutlass.Float32):
            layout = cute.make_layout((16, 32), stride=(32, 1))
            atom, _ = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), a, layout, (16, 32))
            turn(atom, c, 2 * x).launch(grid=(4, 1, 1), block=(16, 1, 1), cluster=(size, 1, 1))
        return launch
    """)
    values = built(project, "--arch=sm_90", status=1)
    (launch,) = values["tiles[2-cute:sm_90]"].plan.launches
    tensor_map, *rest = launch.arguments
    assert (launch.grid, launch.cluster, launch.shared_bytes) == ((4, 1, 1), (2, 1, 1), 777 * 4)
    assert [pointer for _, pointer in tensor_map.pointers] == [Pointer(1)]
    assert rest == [Pointer(0), Scalar("uint32", 0x40400000)]
    assert "no multiple of its cluster" in values["tiles[3-cute:sm_90]"].detail
    assert built(project, "--arch=sm_90", status=1, GOLDEN_CACHE=str(tmp_path / "another")) == values


@pytest.mark.slow
def test_whatever_is_unknown_goes_to_the_launcher(project):
    project.cases(
        KERNELS
        + """
@case(inputs=counting)
def plain(): return kernel()

@case(inputs=counting)
def attribute(): return kernel().with_attr("my.hint", 1)

@case(inputs=counting, pass_configs={"*": {"cuda.kernels_output_dir": "kept"}})
def config(): return kernel()

@case(inputs=counting)
def host_call():
    @T.prim_func
    def main(A: T.Tensor((16,), "int32"), C: T.Tensor((16,), "int32")):
        T.call_extern("int32", "prepare")
        with T.Kernel(16, threads=1) as i:
            C[i] = A[i]
    return main

@case(inputs=counting)
def solved():
    n = T.dynamic("n")
    @T.prim_func
    def main(A: T.Tensor((2 * n,), "int32"), C: T.Tensor((2 * n,), "int32")):
        with T.Kernel(2 * n, threads=1) as i:
            C[i] = A[i]
    return main
"""
    )
    target = ["--arch=sm_90", "--backend=tilelang-cuda"]
    reasons = {name.partition("[")[0]: getattr(each, "reason", None) for name, each in built(project, *target).items()}
    assert reasons == {
        "plain": None,
        "attribute": "it has the function attribute my.hint",
        "config": "it has the pass config cuda.kernels_output_dir",
        "host_call": "its host code calls prepare",
        "solved": "its launcher would have to solve for n",
    }
    for name, value, words in (
        ("TILELANG_CUTEDSL_HOST_LAUNCHER", "cutlass", "the environment sets TILELANG_CUTEDSL_HOST_LAUNCHER"),
        ("TILELANG_EXECUTION_BACKEND", "nvrtc", "it asks for the execution backend nvrtc"),
    ):
        assert list(built(project, *target, "-k", "plain", **{name: value}).values()) == [Native(words)]


@pytest.mark.slow
def test_tilelangs_own_defaults_reach_the_passes(project):
    project.cases("@case(inputs=counting)\ndef same(): return mapped(lambda x: x)")
    assert project.update().status == 0
    runs = [project.pytest(*way, TILELANG_EMIT_LINE_DIRECTIVES="loud") for way in ([], ["--golden-native"])]
    assert [run.verdicts for run in runs] == [{"same": "wrong"}] * 2 and "loud" in runs[0].text, runs


@pytest.mark.slow
def test_host_code_that_the_c_launcher_leaves_out_gives_one_verdict_both_ways(project):
    project.cases("""
    @case(inputs=lambda: [inputs.inout(*counting()), 3], reference=lambda a, n: a + n)
    def pitch():
        import tilelang.language as T
        step = T.dynamic("step")

        @T.prim_func
        def main(A: T.StridedTensor((16,), (step,), "int32"), n: T.int32):
            with T.Kernel(16, threads=1) as i:
                A[i] += n
        return main
    """)
    fast, native = project.pytest(), project.pytest("--golden-native")
    assert fast.verdicts == native.verdicts == {"pitch": "wrong"}, fast


def test_all_that_can_matter_is_in_the_code_digest(project):
    project.cases(KERNELS + '@case(inputs=counting, params={"n": [16, 64]})\ndef sized(n): return kernel(static=n)')
    small, large = built(project, "--arch=sm_90", "--backend=tilelang-cuda").values()
    assert small.plan == large.plan and small.code.digest != large.code.digest
    assert small.code.digest.partition(".")[0] == large.code.digest.partition(".")[0]


@pytest.mark.slow
def test_every_plan_is_held_to_its_archs_limits(project):
    project.cases(
        KERNELS
        + """
ASKS = {"threads": {"threads": 2048}, "shared": {"dynamic": 226 * 256}, "grid": {"blocks": (1, 65536)}, "fits": {"dynamic": 163 * 256}}

@case(inputs=counting, params={"asks": ASKS}, allow_refusal=True)
def big(asks): return kernel(**asks)
"""
    )
    values = built(project, "--arch=sm_80,sm_90", "--backend=tilelang-cuda", status=1)
    assert {name for name, each in values.items() if isinstance(each, Program)} == {
        "big[fits-cuda:sm_80]",
        "big[fits-cuda:sm_90]",
        "big[shared-cuda:sm_90]",
    }
    assert values["big[shared-cuda:sm_80]"] == Outcome(
        "crashed", "it cannot be launched: it asks for 231,424 bytes of shared memory, and sm_80 allows it 166,912"
    )
    run = project.update("--golden-backend=tilelang-cuda", "-k", "threads", arch="sm_90")
    assert set(run.verdicts.values()) == {"wrong"} and project.stored() == {}, run


def test_a_torch_kernel_sees_its_inputs_strides(project):
    project.cases("""
    VIEWS = {"transposed": lambda a: a.T, "sliced": lambda a: a[:, :2], "broadcast": lambda a: np.broadcast_to(a[0], (4, 4))}

    @case(dsl="torch", params={"view": VIEWS}, inputs=lambda view: [view(counting()[0].reshape(4, 4))], reference=lambda a: a)
    def only_if_strided(): return lambda a: a * (not a.is_contiguous())
    """)
    run = project.update()
    assert run.status == 0 and len(run.rows) == 3, run


@pytest.mark.parametrize(
    ("status", "kind", "words"),
    [(702, CrashedError, "TIMEOUT"), (721, CrashedError, "LEAK"), (200, GoldenError, "driver may be too old")],
)
def test_driver_errors_retire_the_worker(monkeypatch, status, kind, words):
    monkeypatch.setattr(worker, "_retired", False)
    with pytest.raises(kind, match=words) as raised:
        cuda.checked((CUresult(status),))
    worker.outcome_of(raised.value)
    assert worker._retired


def test_a_tensor_for_cute_dsls_wrapper_has_the_order_of_axes_that_torch_gives():
    import torch

    spared = 0
    for rank in range(5):
        for shape in itertools.product([1, 3], repeat=rank):
            for strides in [None, *itertools.permutations([0, 1, 1, 4, 16][-rank - 1 :], rank)]:
                tensor = without_memory(shape, torch.int8, strides)
                if "dim_order" in vars(tensor):
                    assert tensor.dim_order() == torch.Tensor.dim_order(tensor), (shape, strides)
                    spared += bool(strides)
    assert spared
