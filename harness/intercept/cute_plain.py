"""Catches CuTe DSL's calls that do not go through TVM FFI. Importing this module imports CuTe DSL and torch."""

import ctypes
import functools
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from cutlass.base_dsl.jit_executor import JitCompiledFunction, JitExecutor
from cutlass.cutlass_dsl.cuda_jit_executor import CudaDialectJitCompiledFunction

from harness.backends.cute_host import Addresses
from harness.core.errors import NoPlanError
from harness.intercept.calls import current, needs_gpu
from harness.intercept.cute_arguments import Arguments
from harness.intercept.cute_kernels import Convention, Kernel, Loaded, kernel_of

# A pointer, or a tensor's descriptor, which starts with one.
_POINTER = re.compile(r"!llvm\.(struct<\()*ptr")
_SUCCESS = 0


def _run(marshalled: Sequence[Any], loaded: Loaded, arguments: Arguments, addresses: Addresses) -> None:
    """`marshalled` points at the arguments as CuTe DSL has laid them out. Their addresses are moved in place."""
    places: list[Any] = [each.value if isinstance(each, ctypes.c_void_p) else each for each in marshalled]
    kinds = loaded.host.parameter_kinds(loaded.function)
    if len(kinds) != len(places) or not all(isinstance(each, int) for each in places):
        raise NoPlanError("it is given other arguments than it was compiled for")
    moves = []
    for kind, place in zip(kinds, places, strict=True):
        if _POINTER.match(kind) or kind == "i64":
            word = ctypes.c_uint64.from_address(place)
            if (moved := arguments.moved(word.value, addresses)) is not None:
                moves.append((word, word.value, moved))
            elif kind != "i64":
                raise NoPlanError("it is given a stream, or the address of memory that belongs to no tensor")
    try:
        for word, _, moved in moves:
            word.value = moved
        loaded.host.call(loaded.function, places)
    finally:
        for word, real, _ in moves:
            word.value = real


def _call(kernel: Kernel, given: Any, run: Callable[[], Any], marshal: Callable[[], tuple[Any, Any]]) -> Any:
    def run_moved(loaded: Loaded, arguments: Arguments, addresses: Addresses) -> None:
        marshalled, _owners = marshal()
        _run(marshalled, loaded, arguments, addresses)

    return kernel.call(given, run, Convention(run_moved), _SUCCESS)


def _caught(launcher: Callable[..., Any], execution_args_of: Callable[[Any], Any]) -> Callable[..., Any]:
    @functools.wraps(launcher)
    def call(compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        execution_args, run = execution_args_of(compiled), functools.partial(launcher, compiled, *args, **kwargs)
        marshal = functools.partial(execution_args.generate_execution_args, args, kwargs)
        return _call(kernel_of(execution_args), [args, [kwargs[name] for name in sorted(kwargs)]], run, marshal)

    return call


def _caught_if_direct(launcher: Callable[..., Any]) -> Callable[..., Any]:
    """A `@cute.jit` function that is called with no `cute.compile` gets here with its arguments marshalled."""

    @functools.wraps(launcher)
    def run_compiled_program(compiled: Any, marshalled: list[Any]) -> Any:
        run = functools.partial(launcher, compiled, marshalled)
        # To wrap that function would make this file the place that CuTe DSL blames for a user's mistakes.
        if (caller := sys._getframe(1)).f_code.co_name != "generate_mlir":
            return run()
        given = caller.f_locals["dynamic_args"], caller.f_locals["dynamic_kwargs"]
        return _call(kernel_of(compiled.execution_args), given, run, lambda: (marshalled, None))

    return run_compiled_program


class _Unloaded:
    """In place of an executor, which would load its kernels onto a GPU."""

    def __init__(self, compiled: Any) -> None:
        self._compiled = compiled

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)

    def __getattr__(self, name: str) -> NoReturn:
        needs_gpu("it drives CuTe DSL's executor by hand")


def _without_loading(bind: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(bind)
    def to(compiled: Any, device: Any = None) -> Any:
        return _Unloaded(compiled) if compiled.has_gpu_module else bind(compiled, device)

    return to


def install() -> None:
    compiled = JitCompiledFunction
    compiled.__call__ = _caught(compiled.__call__, lambda each: each.execution_args)
    JitExecutor.__call__ = _caught(JitExecutor.__call__, lambda each: each.jit_module.execution_args)
    compiled.run_compiled_program = _caught_if_direct(compiled.run_compiled_program)
    if current().stands_in:
        CudaDialectJitCompiledFunction.to = _without_loading(CudaDialectJitCompiledFunction.to)
