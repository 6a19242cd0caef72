"""Makes TileLang's autotuner take the first config that works. Importing this module imports TileLang and torch.

The tuner still compiles, checks and reports each config. Only its clock is replaced, by the config's position.
"""

import contextlib
import functools
import inspect
import queue
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from tilelang.autotuner import AutoTuner
from tilelang.profiler import Profiler

from harness.build import limits
from harness.core.errors import NoPlanError, is_skip
from harness.intercept import simulation, stand_in
from harness.intercept.calls import Call, current, diverted, flagged, needs_gpu

# `latency` is what the clock says on this thread, during a trial.
_trial = threading.local()


class _NotLaunchedError(RuntimeError):
    """A GPU would refuse this config."""


@contextlib.contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """Trials draw inputs, and how many there are depends on the tuner's cache, and so on the tests before."""
    if torch.cuda.is_available():
        torch.cuda.init()
    on_gpu = [(each, each.get_state(), each.get_offset()) for each in torch.cuda.default_generators]
    python, numpy, host, doubt = random.getstate(), np.random.get_state(), torch.get_rng_state(), current().doubt
    try:
        yield
    finally:
        for generator, state, offset in on_gpu:
            generator.set_state(state)
            generator.set_offset(offset)
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(host)
        current().doubt = doubt if current().is_repeatable else "its autotuner may choose another config on a GPU"


def _tuned(run: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run)
    def tune(*args: Any, **kwargs: Any) -> Any:
        try:
            with _leaving_no_trace(), diverted(simulation.carry_out):
                return run(*args, **kwargs)
        finally:
            # The tuner takes it for a bad config, and may choose another than a GPU would.
            if lack := current().lack:
                needs_gpu(lack)

    return tune


def _under_stand_in(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch's modes belong to one thread, and the tuner starts its own."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with stand_in.reentered() if current().stands_in else contextlib.nullcontext():
            return function(*args, **kwargs)

    return call


def _compiling_under_stand_in(prepare: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(prepare)
    def prepared(*args: Any, **kwargs: Any) -> Any:
        kwargs |= {name: _under_stand_in(kwargs[name]) for name in kwargs.keys() & {"compile_func", "elaborate_func"}}
        return prepare(*args, **kwargs)

    return prepared


def _launch(call: Call, *, needs_values: bool = True) -> Any:
    if current().stands_in and call.on_gpu:
        try:
            reason = limits.breach(call.program(), current().arch)
        except NoPlanError as lack:
            needs_gpu(str(lack))
        if reason:
            raise _NotLaunchedError(reason)
        if not needs_values:
            return None
    return simulation.carry_out(call)


def _by_position(do_bench: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(do_bench)
    def timed(profiler: Any, *args: Any, **kwargs: Any) -> Any:
        if (latency := getattr(_trial, "latency", None)) is None:
            return do_bench(profiler, *args, **kwargs)
        is_reference = bool(args)
        if not is_reference:
            with diverted(functools.partial(_launch, needs_values=False)):
                profiler.adapter(*kwargs["input_tensors"])
            if torch.cuda.is_available():
                torch.cuda.synchronize()
        return latency

    return timed


class _Trials:
    """Those of one of the tuner's threads, which come in the order of their configs."""

    def __init__(self, benchmark: Callable[..., Any]) -> None:
        self._benchmark, self._has_winner = _under_stand_in(benchmark), False

    def run(self, latency: float, **arguments: Any) -> Any:
        # To simulate the others could change nothing.
        if current().is_rehearsal or (current().stands_in and (self._has_winner or current().lack)):
            return latency, None
        try:
            with flagged(_trial, "latency", latency), diverted(_launch):
                times = self._benchmark(**arguments)
        except BaseException as error:
            is_simulated = current().stands_in and arguments["jit_kernel"].target.kind.name == "cuda"
            if is_simulated and not isinstance(error, _NotLaunchedError):
                current().lack = current().lack or "a config fails the autotuner's check, and may pass it on a GPU"
            if is_skip(error):  # It would end the thread, for which the tuner would wait for ever.
                raise RuntimeError(str(error)) from None
            raise
        self._has_winner = True
        return times


def _in_order(loop: Callable[..., None]) -> Callable[..., None]:
    """Kernels arrive as their compiles end, each with its config and that one's position. None is the last."""

    @functools.wraps(loop)
    def ordered(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(loop).bind(*args, **kwargs).arguments
        trials = _Trials(given["benchmark_target"])
        # The simulator has a time limit of its own, which leaves the test unchecked.
        given["timeout"] = 0 if current().stands_in else given["timeout"]
        for item in sorted(iter(given["worker_queue"].get, None), key=lambda each: each[2]):
            alone = queue.Queue[Any]()
            alone.put(item)
            alone.put(None)
            loop(**given | {"worker_queue": alone, "benchmark_target": functools.partial(trials.run, 1.0 + item[2])})

    return ordered


def install() -> None:
    AutoTuner.run = _tuned(AutoTuner.run)
    # Real times must not decide here, and these must not decide elsewhere.
    AutoTuner._load_result_from_disk = AutoTuner._save_result_to_disk = lambda *_, **__: None
    if hasattr(AutoTuner, "_benchmark_worker_loop"):
        AutoTuner._benchmark_worker_loop = _in_order(AutoTuner._benchmark_worker_loop)
        AutoTuner._prepare_compile_execution = _compiling_under_stand_in(AutoTuner._prepare_compile_execution)
        Profiler.do_bench = _by_position(Profiler.do_bench)
