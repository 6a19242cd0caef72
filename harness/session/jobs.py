"""What a session's workers do. Each job makes its cell again, from the cell's origin."""

import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from harness import backends
from harness.backends.base import Request, Toolchain, is_within, locate
from harness.backends.patches import watch
from harness.build import lowering, outside_files, shortcuts
from harness.build.development import outside_modules
from harness.build.reads import reader
from harness.core import Blobs, Cell, Origin, Outcome, Result, Target, Tensors
from harness.core.errors import GoldenError, UncheckedError, explain
from harness.declare.project import project_of
from harness.pool.worker import attempt, importing, outcome_of, time_limit
from harness.run import runner
from harness.session import checking, isolation
from harness.session.context import Context
from harness.session.diagnosis import Block
from harness.session.handed_in import refusal

# The folders of a release that is on the path only so that the case files load. No other release may use them.
LENT_PATH = "GOLDEN_LENT_PATH"

context: Context
_overlay: Sequence[Path] = ()


def enter_plain(given: Context) -> None:
    global context
    context = given


def enter_judges(given: Context, threads: int) -> None:
    """References run as they would in pytest's own process, but share the cores."""
    enter_plain(given)
    if "OMP_NUM_THREADS" not in os.environ:
        os.environ["OMP_NUM_THREADS"] = str(threads)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(threads)


def enter_toolchain(given: Context, overlay: Sequence[Path], trusted: Sequence[str]) -> None:
    """`trusted` are the packages that a parent server has imported, before any of the project's code."""
    global context, _overlay
    context, _overlay = given if given.reaches_kernels else replace(given, pytest_arguments=None), overlay
    if overlay:
        _put_in_front(overlay)
    for name in backends.names():
        os.environ.update(backends.get(name).environment)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # TileLang's import asks torch whether there is a GPU. By default that starts the driver, which bars any fork.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    watch.start(preloaded=trusted)


def locators_of(overlay: Sequence[Path]) -> list[str]:
    """The variables that would lead a release in these folders to the files of another."""
    every = map(backends.get, backends.names())
    return [name for each in every if each.locators and is_within(each.packages[0], overlay) for name in each.locators]


def _put_in_front(folders: Sequence[Path]) -> None:
    lent = tuple(filter(None, os.environ.get(LENT_PATH, "").split(os.pathsep)))
    sys.path[:] = [*map(str, folders), *(each for each in sys.path if not each.startswith(lent))]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    for name in locators_of(folders):
        os.environ.pop(name, None)
    # The harness has imported this environment's copy, which may be too old for the release.
    if any((folder / "typing_extensions.py").exists() for folder in folders):
        sys.modules.pop("typing_extensions", None)


@cache
def started(target: Target) -> Toolchain | Outcome:
    """Imports a backend. The server does so for the targets that it is told of, and a worker for any other."""
    try:
        backend = backends.get(target.backend)
        # The finder of an editable install can come before sys.path.
        for package in backend.packages if _overlay else ():
            if (found := locate(package)) != locate(package, _overlay):
                raise GoldenError(f"Python finds {package} at {found and found[1]}, and not in {_overlay[0]}")
        outside_files.follow(target.backend)
        with importing(f"{target.backend} is installed but dies as it starts"), watch.trusting():
            toolchain = backend.start(target)
        if backend.builds:
            lowering.identify(target, toolchain)
            return Toolchain(toolchain.versions, [*toolchain.paths, *outside_modules(target.backend)])
        return toolchain
    except (UncheckedError, GoldenError) as error:
        return outcome_of(error)
    except Exception as error:
        return Outcome("error", f"{target.backend} is installed but does not start: {explain(error)}")


def with_kernel[T](origin: Origin, target: Target, work: Callable[..., T], *arguments: Any) -> T | Outcome:
    """For `work` that runs a builder. It gets a Watcher of the cell and the toolchain, ahead of its own arguments."""
    if isinstance(toolchain := started(target), Outcome):
        return toolchain
    if "nvidia-cutlass-dsl" in toolchain.versions and (torch := sys.modules.get("torch")) and torch.version.cuda:
        # CuTe DSL starts the driver. If torch's runtime has not been first in a fork, its first call to CUDA dies.
        torch._C._cuda_getDeviceCount()
    with time_limit(context.lowering_timeout or context.compile_timeout):
        return isolation.run(context, origin, target, lambda watcher: work(watcher, toolchain, *arguments))


def prepare(origin: Origin, target: Target, variant: str, shortcut: str | None) -> lowering.Prepared | Outcome:
    """With the key of a `shortcut`, it leaves one for later runs."""

    def work(watcher: isolation.Watcher, toolchain: Toolchain) -> lowering.Prepared:
        prepared = lowering.prepare(watcher.cell, toolchain, watcher.look, variant, context.blobs)
        if shortcut:
            reader.check(watcher.cell.builder)
            reader.check(watcher.cell.generator)
            if patches := watcher.last_look():
                reader.give_up(f"the project patches {min(patches)}")
            if watch.has_moved_state:
                reader.give_up("it changes what a module keeps")
        return prepared

    if isinstance(toolchain := started(target), Outcome):
        return toolchain
    if shortcut:
        reader.begin_job(is_fresh=isolation.is_fresh())
    prepared = with_kernel(origin, target, work)
    if shortcut and isinstance(prepared, lowering.Prepared):
        shortcuts.saver.save(shortcut, prepared, toolchain, context.blobs)
    return prepared


def generated(watcher: isolation.Watcher, _toolchain: Toolchain, variant: str) -> str:
    return backends.get(watcher.cell.target.backend).generated(Request.of(watcher.cell, variant))


def compile_batch(batch: lowering.Batch) -> lowering.Attempt:
    isolation.need_scope(None)
    started(batch.target)
    with time_limit(context.compile_timeout):
        return lowering.compile_batch(batch, context.blobs)


def run_launcher(watcher: isolation.Watcher, toolchain: Toolchain, variant: str) -> runner.Launched:
    # A launcher may compile in its first call.
    return runner.run_launcher(
        watcher.cell, toolchain, variant, context.blobs, context.lowering_timeout or context.timeout
    )


def run_cached_launcher(origin: Origin, target: Target, variant: str) -> runner.Launched | Outcome:
    from harness.intercept import compiles

    if isinstance(failure := started(target), Outcome):
        return failure
    compiles.install(target, context.blobs)
    return with_kernel(origin, target, run_launcher, variant)


def model_wrapper(origin: Origin, target: Target, variant: str) -> runner.Launched | Outcome:
    """It leaves the stand-in for a GPU in this worker."""
    from harness.intercept import wrappers  # It imports pytest, which is slow.

    def launch(watcher: isolation.Watcher, toolchain: Toolchain) -> runner.Launched:
        within = partial(wrappers.observe, context.timeout, watcher.look)
        return runner.run_launcher(watcher.cell, toolchain, variant, context.blobs, context.compile_timeout, within)

    if isinstance(failure := started(target), Outcome):
        return failure
    wrappers.enter(target, context.blobs)
    return with_kernel(origin, target, launch)


def run_program(run: runner.Run) -> Outcome:
    return runner.run_program(run, context.blobs, context.timeout)


def with_references(work: Callable[..., Any], calls: Sequence[tuple[Origin, Target, tuple[Any, ...]]]) -> list[Any]:
    """For `work` that runs references. Like pytest's own process, such a worker has all the project's files."""

    def one(origin: Origin, target: Target, arguments: tuple[Any, ...]) -> Any:
        with time_limit(context.compile_timeout):
            body, setup = partial(work, cell := origin.cell(target), *arguments), context.pytest_setup
            return setup.as_test(cell, body) if setup and setup.acts_on(cell) else body()

    attempt(load_rules, *calls[0][:2])
    with warnings.catch_warnings():
        if any(context.warning_filters):
            from _pytest.config import apply_warning_filters  # It is slow to import.

            apply_warning_filters(*context.warning_filters)
        return [attempt(one, *each) for each in calls]


def load_rules(origin: Origin, target: Target) -> None:
    if (setup := context.pytest_setup) and context.settings:
        project_of(context.settings).before_import = lambda path: setup.node(path.parent)
    origin.cell(target).rules()


def check(cell: Cell, result: Result, source: Blobs, blocks: Mapping[Block, Mapping[str, str]]) -> checking.Checked:
    def load(name: str) -> Tensors:
        return (source if name in result.files else context.blobs).get_tensors(name)

    if source != context.blobs and result.inputs not in ("", cell.inputs.digest):
        return checking.stopped(cell, "error", refusal(source, "the inputs changed"))
    checked = checking.check(cell, result, context.store.case(cell.folder), load, blocks)
    if (comparison := checked.comparison) and not context.blobs.path(cell.inputs.digest).exists():
        own = None if comparison.is_damaged else comparison.own
        if own is None or own.entry.inputs != cell.inputs.digest:
            # An update may need them.
            context.blobs.put_tensors(cell.inputs.tensors)
    return checked
