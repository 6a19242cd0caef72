"""Gives the evidence `model` to a case whose launcher is a host function, by running that under the stand-in."""

import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import replace

from harness import intercept
from harness.backends.patches import watch
from harness.build import limits
from harness.core import Blobs, Outcome, Target
from harness.core.errors import CrashedError, NoPlanError, UncheckedError, explain
from harness.core.records import NO_PLAN
from harness.intercept import failures
from harness.intercept.calls import Call, Interception, current, needs_gpu
from harness.pool.worker import outcome_of, retire


class _StoppedError(BaseException):
    """Carries the outcome of a launch that has no values past the function's own handlers."""


class _Launches:
    """Those of one variant, which share `seconds` of simulation. `notes` are what the simulator said of them."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self.notes = seconds, list[str]()

    def handle(self, call: Call) -> Any:
        from harness.intercept import simulation

        if not call.on_gpu:
            return call.run()
        try:
            if reason := limits.breach(call.program(), current().arch):
                raise CrashedError(reason)
            program = simulation.program_of(call)
            returned, allocated = call.allocate(program.plan)
            current().timeout, started = self._seconds, time.monotonic()
            outcome = simulation.simulate(call, program, allocated)
        except NoPlanError as reason:
            needs_gpu(f"its kernel {call.name} needs a GPU: {reason}")
        self._seconds -= time.monotonic() - started
        if outcome.kind != "bits":
            # Two runs of the simulator differ only by what it does not know.
            kind = "unchecked" if outcome.bits else outcome.kind
            raise _StoppedError(Outcome(kind, outcome.detail))
        self.notes.append(outcome.detail)
        return returned


def enter(target: Target, blobs: Blobs) -> None:
    """For good, so the worker must serve only such jobs, and only for this target. Call it ahead of any case file."""
    if hasattr(Interception, "active"):
        return
    try:
        with watch.trusting():
            intercept.install(Interception(target.arch, True, blobs, _Launches(0).handle, 0, is_repeatable=False))
            # It was imported before there seemed to be a GPU.
            if device := sys.modules.get("tilelang.utils.device"):
                vars(device)["IS_CUDA"] = True
    except Exception as error:
        retire()
        raise UncheckedError(f"the stand-in for a GPU does not fit this toolchain: {explain(error)}") from None


def observe(seconds: float, patches: Callable[[], Iterable[str]], run: Callable[[], Outcome]) -> Outcome:
    """`run` calls the function on guarded memory, as it would with a GPU."""
    launches = _Launches(seconds)
    current().handle, current().timeout = launches.handle, seconds
    failures.forget()
    outcome = _sorted(run)
    # TileLang's adapter knows which of its patches a plan can bear.
    if patched := [each for each in patches() if each.startswith("triton.")]:
        outcome = Outcome("unchecked", f"the project patches {min(patched)}, which needs a GPU")
    elif outcome.bits and not launches.notes:
        outcome = Outcome("unchecked", "it launches no kernel that could be simulated")
    elif outcome.bits:
        notes = "; ".join(dict.fromkeys(filter(None, launches.notes)))
        outcome = replace(outcome, detail=outcome.detail or notes, inexact=current().doubt)
    if current().doubt or current().lack:
        # The function may have kept what came of it, for a job that would not know.
        retire()
    return replace(outcome, plan=NO_PLAN) if outcome.kind == "unchecked" or outcome.inexact else outcome


def _sorted(run: Callable[[], Outcome]) -> Outcome:
    try:
        outcome = run()
    except _StoppedError as stopped:
        (outcome,) = stopped.args
    except BaseException as error:
        excuse = failures.excuse(error)
        outcome = Outcome("unchecked", excuse) if excuse else outcome_of(error)
    return Outcome("unchecked", lack) if (lack := current().lack) else outcome
