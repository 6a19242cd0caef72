"""Catches Triton's launches where a compiled kernel meets its launcher. Importing this module imports Triton and torch.

All before that is Triton's own work, with or without a GPU, so that both ways come to the same code and plan.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import wrapt
from triton.compiler import CompiledKernel
from triton.runtime import JITFunction, TensorWrapper

from harness.backends.cubin import Module
from harness.backends.patches import watch
from harness.backends.triton_plan import Driver, launch_of, scalar_argument
from harness.core import Buffer, Plan, Program, Target
from harness.core.errors import NoPlanError
from harness.core.records import Argument, Pointer
from harness.intercept import stand_in_card, triton_tuning
from harness.intercept.calls import Call, current, launch, needs_gpu

# A launcher takes the grid, the stream, the function, two kinds of metadata, two hooks, and the kernel's arguments.
_GRID, _HOOKS, _ARGUMENTS = slice(3), slice(7, 9), slice(9, None)


class _Launcher(wrapt.ObjectProxy):  # type: ignore[misc,type-arg,unused-ignore]
    """In place of the launcher of one compiled kernel."""

    def __init__(self, launcher: Any, kernel: Any) -> None:
        super().__init__(launcher)
        self._self_kernel = _Kernel(kernel)

    def __call__(self, *given: Any) -> Any:
        return self._self_kernel.launch(self.__wrapped__, given)


class _Kernel:
    def __init__(self, compiled: Any) -> None:
        # Triton unloads a kernel when the last reference to it goes.
        self._compiled = weakref.proxy(compiled)

    def launch(self, launcher: Callable[..., Any], given: tuple[Any, ...]) -> Any:
        compiled, grid, run = self._compiled, given[_GRID], functools.partial(launcher, *given)
        kinds, values = compiled.src.signature.values(), given[_ARGUMENTS]
        if len(values) != len(kinds) or not all(hasattr(each, "__index__") for each in grid):
            return run()
        grid = tuple(map(int, grid))
        if 0 in grid:
            return None if current().stands_in else run()
        # What is declared constant is part of the code. What Triton has made a constant is still an input.
        parameters = zip(compiled.src.fn.params, values, kinds, strict=True)
        passed = [pair for each, value, kind in parameters if not each.is_constexpr for pair in _flat(value, kind)]

        def program() -> Program:
            if any(getattr(each, "calls", each) for each in given[_HOOKS]):
                raise NoPlanError("Triton's launcher calls a hook")
            return self._program(grid, passed)

        return launch(Call("triton", compiled.name, (compiled.hash, grid), [each for each, _ in passed], run, program))

    def _program(self, grid: tuple[int, ...], passed: Sequence[tuple[Any, Any]]) -> Program:
        metadata, buffers, arguments = self._compiled.metadata, list[Buffer](), list[Argument]()
        if metadata.arch != current().arch.replace("_", ""):
            raise NoPlanError(f"it was compiled for {metadata.arch}")
        for position, (value, kind) in enumerate(passed):
            if kind == "constexpr":
                continue
            if isinstance(value, torch.Tensor) and kind.startswith("*"):
                arguments.append(Pointer(len(buffers)))
                buffers.append(Buffer("inout", str(value.dtype).removeprefix("torch."), tuple(value.shape), position))
            else:
                arguments.append(scalar_argument(value, kind))
        plan = Plan(tuple(buffers), (launch_of(grid, arguments, metadata),))
        self._module.check(plan, [self._compiled.name])
        return Program(self._module.code([self._compiled.name]), plan)

    @functools.cached_property
    def _module(self) -> Module:
        return Module(self._compiled.asm["cubin"], self._compiled.asm["ptx"], current().blobs)


def _flat(value: Any, kind: Any) -> Iterator[tuple[Any, str]]:
    """The tensors and numbers of an argument, each with Triton's name for its type."""
    if isinstance(kind, tuple):
        for pair in zip(value, kind, strict=True):
            yield from _flat(*pair)
    elif kind.startswith("tensordesc"):
        yield from ((each, kind) for each in (value.base, *value.shape, *value.strides))
    elif kind != "constexpr" or isinstance(value, int | float | None):
        yield value.base if isinstance(value, TensorWrapper) else value, kind


def _catching(load: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(load)
    def init_handles(kernel: Any) -> None:
        was_loaded = kernel.module is not None
        load(kernel)
        function = getattr(kernel.src, "fn", None)
        # torch's own kernels, such as those of torch.compile, are no more captured than its others.
        if not was_loaded and isinstance(function, JITFunction) and not str(function.module).startswith("torch."):
            name = "_run" if "_run" in vars(kernel) else "run"
            setattr(kernel, name, _Launcher(vars(kernel)[name], kernel))

    return init_handles


def _unless_rehearsing(run: Callable[..., Any]) -> Callable[..., Any]:
    """Triton has no batches to fill."""

    @functools.wraps(run)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        return None if current().is_rehearsal else run(*args, **kwargs)

    return guarded


def _lacking(reason: str) -> Callable[..., NoReturn]:
    return lambda *_, **__: needs_gpu(reason)


class _StandInDriver(Driver):
    """It loads any kernel, and launches none."""

    def __init__(self) -> None:
        super().__init__(Target("triton", current().arch), needs_gpu)
        card = stand_in_card.properties()
        answers = defaultdict[str, int](_lacking("it asks Triton's driver about the GPU"))
        answers.update(max_shared_mem=card.shared_memory_per_block_optin, max_num_regs=card.regs_per_multiprocessor)
        answers.update(multiprocessor_count=card.multi_processor_count, warpSize=card.warp_size)
        loaded = 0, 0, None, None, card.max_threads_per_block
        self.utils = SimpleNamespace(get_device_properties=lambda _: answers, load_binary=lambda *_: loaded)

    def get_current_device(self) -> int:
        return 0

    def get_benchmarker(self) -> Callable[..., NoReturn]:
        return _lacking("it times a GPU")

    def launcher_cls(self, *_: Any) -> Callable[..., NoReturn]:
        return _lacking("only Triton's launcher knows how to make this call")


def install() -> None:
    with watch.trusting():
        CompiledKernel._init_handles = _catching(CompiledKernel._init_handles)
        JITFunction.run = _unless_rehearsing(JITFunction.run)
        triton_tuning.install()
        if current().stands_in:
            _StandInDriver().in_use().__enter__()
            unknown = property(_lacking("it asks the driver for a kernel's registers"), lambda *_: None)
            CompiledKernel.n_regs = CompiledKernel.n_spills = unknown
