"""The jobs of a worker that runs kernels, and the result that their replies make."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from msgspec.structs import replace

from harness import backends
from harness.backends.base import Request, Toolchain
from harness.core import Blobs, Cell, Evidence, Outcome, Program, Result, Target, Task, Tensors
from harness.core.errors import UncheckedError
from harness.core.inputs import NOT_REPEATABLE
from harness.core.records import with_code
from harness.pool.worker import attempt, retire, time_limit
from harness.run import arena, host


@dataclass(frozen=True)
class Run:
    """A program on the inputs with this digest, both in `source`. With a `block`, a sweep runs only that one."""

    program: Program
    inputs: str
    source: Blobs
    target: Target
    evidence: Evidence
    block: int | None = None


@dataclass(frozen=True)
class Launched:
    """What a toolchain's own launcher gave."""

    inputs: str
    toolchain: dict[str, str]
    outcome: Outcome


def start_cuda() -> None:
    from harness.run import cuda

    cuda.start()


def run_program(run: Run, results: Blobs, timeout: float) -> Outcome:
    # The simulator and the driver's bindings are slow to import.
    program, source = run.program, run.source
    if run.evidence == "model":
        from harness.run import model

        return model.observe(program, _inputs(run.inputs, source), source, results, run.target.arch)
    if not run.target.is_gpu:
        launch = host.launcher(program, source)
    else:
        from harness.run import cuda, sweep

        if any(buffer.role == "sweep" for buffer in program.plan.buffers):
            functions = cuda.functions_of(program, source, jit=run.evidence == "jit")
            return _guarded(timeout, lambda: sweep.observe(program.plan, functions, results, run.block))
        launch = cuda.launcher(program, source, jit=run.evidence == "jit")
    tensors = _inputs(run.inputs, source)
    return _guarded(timeout, lambda: arena.observe(program.plan.buffers, tensors, launch, results))


def run_launcher(
    cell: Cell,
    toolchain: Toolchain,
    variant: str,
    results: Blobs,
    timeout: float,
    within: Callable[[Callable[[], Outcome]], Outcome] = attempt,
) -> Launched:
    """`within` makes the run, and gives an outcome for whatever that raises."""

    def observe() -> Outcome:
        if cell.inputs.is_sweep:
            raise UncheckedError("an exhaustive case needs a launch plan")
        launcher = backends.get(cell.target.backend).launcher(Request.of(cell, variant))
        return _guarded(timeout, lambda: arena.observe(launcher.buffers, cell.inputs.tensors, launcher.launch, results))

    return Launched(cell.inputs.digest, toolchain.versions, within(observe))


def result_of(task: Task, evidence: Evidence | None, replies: dict[str, Outcome | Launched]) -> Result:
    launched = [each for each in replies.values() if isinstance(each, Launched)]
    inputs = {task.inputs, *(each.inputs for each in launched)} - {""}
    toolchain = task.toolchain | {name: version for each in launched for name, version in each.toolchain.items()}
    # A launcher that could not run it says nothing of its plan.
    outcomes = {
        name: reply.outcome if isinstance(reply, Launched) else with_code(reply, task.variants[name])
        for name, reply in replies.items()
    }
    if len(inputs) > 1:
        outcomes = dict.fromkeys(outcomes, Outcome("error", NOT_REPEATABLE))
    ran = [each for name, each in outcomes.items() if name not in task.settled]
    if evidence != "ran" and all(each.kind == "refused" for each in ran):
        evidence = "build"
    result = Result(task.id, task.target, task.stamp, min(inputs, default=""), toolchain, outcomes, evidence)
    if result.kinds & {"error", "unchecked"}:
        return replace(result, evidence=None, is_partly_modelled=evidence == "model" and bool(result.files))
    return result


@lru_cache(2)
def _inputs(name: str, source: Blobs) -> Tensors:
    return source.get_tensors(name)


def _guarded(seconds: float, observe: Callable[[], Outcome]) -> Outcome:
    with time_limit(seconds):
        outcome = observe()
    if outcome.kind == "overran":
        retire()
    return outcome
