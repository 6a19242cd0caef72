"""The one place that chooses how a cell gets its values."""

from harness import backends
from harness.core import Cell, Evidence, Golden, Native, Outcome, Program, Result, Target, Task, code_digests
from harness.core.errors import GoldenError
from harness.core.evidence import rank
from harness.core.golden import plans_digest
from harness.core.records import with_code
from harness.core.targets import hardware
from harness.store.folder import Store

_ASKED_FOR = Native("--golden-native asks for it")
_TILELANG_WRAPPER = Native("it is a host wrapper")


def way_to_run(target: Target) -> Evidence | None:
    """The evidence that this machine's hardware can give."""
    return "ran" if hardware().executes(target.arch) else "jit" if hardware().can_jit(target.arch) else None


def cannot_run(target: Target, lead: str = "") -> Outcome:
    if target.is_gpu and (problem := hardware().problem):
        return Outcome("error", problem)
    return Outcome("unchecked", lead + hardware().why_not(target.arch))


def instead_of_build(cell: Cell, missing: str | None, *, native: bool, is_asked_for: bool) -> Native | Outcome | None:
    """What stands for the programs of a cell that is not built. `missing` is what its backend lacks."""
    backend = backends.get(cell.target.backend)
    if missing:
        return Outcome("unchecked", f"{backend.name} is {missing}")
    is_built = backend.builds and not native
    if not hardware().executes(cell.target.arch) and not (is_built and (is_asked_for or cell.is_always_built)):
        return cannot_run(cell.target)
    if native:
        return _ASKED_FOR
    return None if is_built else Native(f"{backend.name} runs through its own launcher")


def is_wrapper(target: Target, value: Native) -> bool:
    """Whether it is a host function whose launches the stand-in for a GPU can hand to the simulator."""
    if target.backend == "triton":
        return value != _ASKED_FOR
    return target.backend == "tilelang-cuda" and value == _TILELANG_WRAPPER


def may_cache_launcher(target: Target, value: Native) -> bool:
    """With --golden-native, nothing of ours takes part in a compile."""
    return target.backend in ("tilelang-cuda", "tilelang-cutedsl") and value != _ASKED_FOR


def route(task: Task, cell: Cell | None, store: Store | None, *, simulates: bool) -> Result | Evidence | None:
    """The strongest evidence to be had, or for `same-code` the result itself, which needs a `store`.

    A task with no cell has come in a bundle, to meet hardware. With `simulates`, the simulator goes first.
    """
    target = Target.parse(task.target)
    can_simulate = target.is_gpu and cell is not None and not cell.exhaustive
    natives = [each for each in task.variants.values() if isinstance(each, Native)]
    has_only_wrappers = all(is_wrapper(target, each) for each in natives)
    if simulates and can_simulate and has_only_wrappers:
        return "model"
    way = way_to_run(target)
    # A GPU that is present and broken must fail the run, and not be stood in for.
    if way == "ran" or cell is None or hardware().problem:
        return way
    # A host function has no PTX to give to a GPU of another arch.
    if can_simulate and natives and has_only_wrappers:
        return "model"
    try:
        golden = store.golden(cell) if store else None
    except GoldenError:  # Its check reports it.
        golden = None
    if golden and has_same_code(task, golden) and rank(golden.evidence) < rank(way):
        recorded = golden.entry.as_outcomes()
        outcomes = {name: each if isinstance(each, Outcome) else recorded[name] for name, each in task.variants.items()}
        return Result(task.id, task.target, task.stamp, task.inputs, task.toolchain, outcomes, "same-code")
    return way or ("model" if can_simulate else None)


def has_same_code(task: Task, golden: Golden) -> bool:
    """Whether code digests, launch plans and inputs equal those of the record. The simulator's vouches for nothing."""
    if golden.evidence == "model":
        return False
    values = task.variants.values()
    if not any(isinstance(each, Program) for each in values) or any(isinstance(each, Native) for each in values):
        return False
    if golden.provenance is None or golden.entry.inputs != task.inputs or task.variants.keys() != golden.code.keys():
        return False
    built = {name: with_code(Outcome("unchecked"), each) for name, each in task.variants.items()}
    is_same = all(code_digests.same(golden.code[name], each.code) for name, each in built.items())
    return is_same and plans_digest(built) == golden.provenance.plans


def is_settled(task: Task, golden: Golden | None) -> bool:
    """Whether a run could add nothing to the record."""
    if golden is None or golden.entry.inputs != task.inputs:
        return False
    built = task.settled
    if any(golden.entry.outcomes.get(name) != (each.kind, None) for name, each in built.items()):
        return False
    if any(golden.entry.reasons.get(name, each.detail) != each.detail for name, each in built.items()):
        return False
    return built.keys() == golden.entry.outcomes.keys() == task.variants.keys() or has_same_code(task, golden)
