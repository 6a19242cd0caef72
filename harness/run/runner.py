"""Turns tasks into results, each variant in a worker that may die."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from harness import backends
from harness.backends.base import Toolchain
from harness.core.blobs import Blobs
from harness.core.cell import Address, Cell
from harness.core.errors import UncheckedError
from harness.core.evidence import Evidence
from harness.core.records import NO_PLAN, Native, Outcome, Program, Result, Task, digest
from harness.core.targets import Target, hardware
from harness.pool.pool import attempt, retire, started, time_limit
from harness.run import arena, host
from harness.session import isolation
from harness.session.workspace import Workspace, request_for

# A worker pays for a CUDA context or an import before its first job.
_PROGRAMS_PER_WORKER = 300
_MOST_GPU_WORKERS = 6
_NATIVE_PER_WORKER = {"torch": 300}
_TITLE = "running"


@dataclass(frozen=True)
class _NativeReply:
    inputs: str
    toolchain: dict[str, str]
    outcome: Outcome


def way_to_run(target: Target) -> Evidence | None:
    """The evidence that this machine's hardware can give."""
    return "ran" if hardware().executes(target.arch) else "jit" if hardware().can_jit(target.arch) else None


def get_ready(cells: Sequence[Cell], workspace: Workspace) -> AbstractContextManager[None]:
    """Have a worker start, and make its CUDA context, while the cells still build."""
    targets = [each for each in {cell.target for cell in cells} if backends.get(each.backend).builds]
    on_gpu = [target.is_gpu for target in targets if way_to_run(target)]
    return workspace.head_start(_TITLE, _warm_up, any(on_gpu)) if on_gpu else nullcontext()


def _warm_up(on_gpu: bool) -> None:
    if on_gpu:
        from harness.run import cuda

        cuda.start()


def run(
    routed: Sequence[tuple[Task, Evidence | None]],
    source: Blobs,
    workspace: Workspace,
    addresses: Mapping[str, Address],
    known: dict[object, Any] | None = None,
) -> list[Result]:
    """`source` holds the programs and inputs. Native kernels run only where `addresses` can find their case.

    The very same program on the same inputs runs once, also over several calls that share `known`.
    """
    done = {} if known is None else known
    keys: dict[tuple[str, str], object] = {}
    # A @tilelang.jit kernel remembers its first target, so each backend's native kernels get workers of their own.
    pools: dict[str | None, dict[object, tuple[Any, ...]]] = defaultdict(dict)
    for task, evidence in routed:
        target = Target.parse(task.target)
        for name, value in task.variants.items():
            key: object = (value, task.inputs, evidence) if isinstance(value, Program) and evidence else (task.id, name)
            keys[task.id, name] = key
            if key in done:
                continue
            if isinstance(value, Outcome):
                done[key] = value
            elif isinstance(value, Program) and evidence:
                pools[None][key] = (_run_program, workspace, source, value, task.inputs, target, evidence)
            elif isinstance(value, Native) and task.id not in addresses:
                done[key] = Outcome("unchecked", f"it cannot travel in a bundle: {value.reason}")
            elif isinstance(value, Native) and evidence == "ran":
                pools[target.backend][key] = (_run_native, workspace, addresses[task.id], name)
            else:
                done[key] = cannot_run(
                    target, "it compiles, but " if isinstance(value, Program) else f"{value.reason}, and "
                )
    sizes = {
        backend: len(jobs) / _NATIVE_PER_WORKER.get(backend, 3) if backend else _program_workers(list(jobs.values()))
        for backend, jobs in pools.items()
    }
    # Side by side, since each pool starts with seconds of imports. Where they want more than all cores, they share.
    share = min(1, 1.25 * workspace.cores / (sum(min(size, workspace.cores) for size in sizes.values()) or 1))
    with ExitStack() as stack:
        running = [
            stack.enter_context(workspace.pool(f"{_TITLE} {backend or ''}".strip(), min(size, workspace.cores) * share))
            for backend, size in sizes.items()
        ]
        for pool, jobs in zip(running, pools.values(), strict=True):
            for key, job in jobs.items():
                pool.submit(key, *job)
        for pool in running:
            done |= pool.finished()
    return [
        _result(task, evidence, {name: done[keys[task.id, name]] for name in task.variants})
        for task, evidence in routed
    ]


def cannot_run(target: Target, lead: str = "") -> Outcome:
    if target.is_gpu and (problem := hardware().problem):
        return Outcome("error", problem)
    return Outcome("unchecked", lead + hardware().why_not(target.arch))


def _program_workers(jobs: list[tuple[Any, ...]]) -> float:
    # The driver's compiler and the evaluator work on the CPU, while plain launches queue for one GPU.
    on_cpu = sum(job[-1] != "ran" for job in jobs)
    return max(on_cpu / 30, min(len(jobs) / _PROGRAMS_PER_WORKER, _MOST_GPU_WORKERS))


def _result(task: Task, evidence: Evidence | None, replies: dict[str, Outcome | _NativeReply]) -> Result:
    inputs, toolchain, outcomes = {task.inputs}, dict(task.toolchain), {}
    for name, reply in replies.items():
        if isinstance(reply, _NativeReply):
            inputs.add(reply.inputs)
            toolchain |= reply.toolchain
        # A launcher that could not run it says nothing of its plan.
        outcomes[name] = with_code(reply, task.variants[name]) if isinstance(reply, Outcome) else reply.outcome
    if all(isinstance(value, Outcome) for value in task.variants.values()):
        evidence = evidence if evidence == "ran" else "build"
    if any(outcome.kind in ("error", "unchecked") for outcome in outcomes.values()):
        evidence = None
    # Where workers saw different inputs, the joined names equal no digest, and the judge says why.
    return Result(task.id, task.target, task.stamp, "+".join(sorted(inputs - {""})), toolchain, outcomes, evidence)


def with_code(outcome: Outcome, built: Program | Native | Outcome) -> Outcome:
    if isinstance(built, Program):
        return replace(outcome, code=built.code.digest, plan=digest(built.plan), source=built.code.source)
    if isinstance(built, Native) and outcome.kind == "unchecked":
        return replace(outcome, plan=NO_PLAN)
    return outcome


@lru_cache(2)
def _inputs(name: str, source: Blobs) -> Any:
    return source.get_tensors(name)


def _run_program(
    workspace: Workspace, source: Blobs, program: Program, inputs: str, target: Target, evidence: Evidence
) -> Outcome:
    if evidence == "model":
        from harness.run import model

        return model.observe(program, _inputs(inputs, source), source, workspace.blobs)
    if not target.is_gpu:
        launch = host.launcher(program, source)
    else:
        from harness.run import cuda, sweep

        if any(buffer.role == "sweep" for buffer in program.plan.buffers):
            functions = cuda.functions_of(program, source, jit=evidence == "jit")
            return _guarded(
                workspace.timeout, lambda: sweep.observe(program.plan, functions, workspace.blobs, workspace.block)
            )
        launch = cuda.launcher(program, source, jit=evidence == "jit")
    tensors = _inputs(inputs, source)
    return _guarded(workspace.timeout, lambda: arena.observe(program.plan.buffers, tensors, launch, workspace.blobs))


def _run_native(workspace: Workspace, address: Address, variant: str) -> _NativeReply | Outcome:
    toolchain = started(address[1])
    if not isinstance(toolchain, Toolchain):
        return toolchain

    def observe(cell: Cell) -> Outcome:
        if cell.inputs.is_sweep:
            raise UncheckedError("an exhaustive case needs a launch plan")
        with time_limit(workspace.compile_timeout):
            launcher = backends.get(cell.target.backend).launcher(request_for(cell, variant))
        return _guarded(
            workspace.timeout,
            lambda: arena.observe(launcher.buffers, cell.inputs.tensors, launcher.launch, workspace.blobs),
        )

    def work(job: isolation.Job) -> _NativeReply:
        return _NativeReply(job.cell.inputs.digest, toolchain.versions, attempt(observe, job.cell))

    return isolation.run(workspace, address, work)


def _guarded(seconds: float, observe: Callable[[], Outcome]) -> Outcome:
    with time_limit(seconds):
        outcome = observe()
    if outcome.kind == "overran":
        retire()
    return outcome
