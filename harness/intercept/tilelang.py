"""Catches the calls of TileLang's compiled kernels. Importing this module imports TileLang and torch."""

import functools
import re
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tilelang import env, tvm
from tilelang.jit.adapter import nvrtc
from tilelang.jit.kernel import JITKernel

from harness import backends
from harness.backends import torch_bridge
from harness.backends.cute import check_cute_environment
from harness.backends.patches import watch
from harness.backends.tilelang_shared import signature
from harness.backends.tilelang_shared.backend import BoundFunction, Lowering
from harness.backends.tilelang_shared.host_plan import read_host_code
from harness.core import Input, Inputs, Plan, Program, Target
from harness.core.buffers import POISONS
from harness.core.errors import CrashedError, GoldenError, NoPlanError, RefusedError
from harness.core.messages import gist
from harness.core.records import Code
from harness.intercept import (
    stand_in,
    tilelang_build,
    tilelang_cutedsl,
    tilelang_cython,
    tilelang_host,
    tilelang_tuning,
)
from harness.intercept.calls import Call, current, flagged, launch, needs_gpu
from harness.numerics import format_of

_compiling = threading.local()


@dataclass
class _Parts:
    """What the compile of one kernel has shown. `programs` are by the layouts and scalars of a call."""

    host_module: Any = None
    code: Code | str = "it comes from TileLang's own cache"
    programs: dict[object, Program] = field(default_factory=dict)


def is_compiling() -> bool:
    """Whether this thread is making a kernel that can be called."""
    return bool(getattr(_compiling, "parts", None))


def _backend_of(kernel: Any) -> str | None:
    kind = kernel.target.kind.name
    if kind == "cuda":
        return "tilelang-cutedsl" if "cutedsl" in kernel.target.keys else "tilelang-cuda"
    return "tilelang-c" if kind == "c" else None


def _intercept(kernel: Any, parts: _Parts) -> None:
    if (backend := _backend_of(kernel)) is None:
        return
    launcher, name = kernel.adapter.func, str(kernel.prim_func.attrs["global_symbol"])
    if current().is_rehearsal:
        tilelang_host.note(kernel)

    @functools.wraps(launcher)
    def call(*args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            tilelang_host.link(kernel)
            with torch_bridge.poisoned_allocations(POISONS[0], is_needed=bool(kernel.out_idx)):
                return launcher(*args, **kwargs)

        def program() -> Program:
            if kwargs:
                raise NoPlanError(f"its launcher is given {min(kwargs)}")
            if (key := tuple(map(_layout, args))) not in parts.programs:
                parts.programs[key] = _program(kernel, backend, parts, args)
            return parts.programs[key]

        if current().is_rehearsal and backend == "tilelang-cutedsl":
            return launcher(*args, **kwargs)
        if current().is_rehearsal:
            return _allocated(kernel, Plan(_signature(kernel, args).buffers, ()))[0]
        allocate = functools.partial(_allocated, kernel)
        return launch(Call(backend, name, launcher, args, run, program, allocate, on_gpu=backend != "tilelang-c"))

    kernel.adapter.func = kernel.torch_function = call


def _layout(value: Any) -> object:
    return (value.dtype, tuple(value.shape), value.stride()) if isinstance(value, torch.Tensor) else repr(value)


def _program(kernel: Any, name: str, parts: _Parts, args: tuple[Any, ...]) -> Program:
    backend: Any = backends.get(name)
    if name == "tilelang-c" or kernel.execution_backend != backend.execution_backends[0]:
        raise NoPlanError(f"it asks for the execution backend {kernel.execution_backend}")
    if kernel.target.attrs["arch"].rstrip("a") != current().arch:
        raise NoPlanError(f"it was compiled for {kernel.target.attrs['arch']}")
    if name == "tilelang-cutedsl" and current().stands_in and kernel.artifact:
        return _through_cute(kernel, backend, _signature(kernel, args))
    if isinstance(parts.code, str):
        raise NoPlanError(parts.code)
    return Program(
        parts.code, read_host_code(parts.host_module, kernel.artifact.device_mod, _signature(kernel, args)).plan
    )


def _through_cute(kernel: Any, backend: Any, bound: signature.Signature) -> Program:
    """TileLang compiles such a kernel only as it is first launched."""
    check_cute_environment()
    artifact, context = kernel.artifact, tvm.transform.PassContext(config=kernel.pass_configs)
    function = BoundFunction(kernel.prim_func, {"compile_flags": kernel.compile_flags}, bound, kernel.out_idx)
    lowering = Lowering(kernel.prim_func, context, kernel.target, artifact)
    host = read_host_code(artifact.host_mod, artifact.device_mod, bound)
    with watch.trusting():
        import cutlass.cute  # noqa: F401
    try:
        target = Target(backend.name, current().arch)
        lowered = backend.finish(function, lowering, host, target, current().blobs).compile()
    except (RefusedError, CrashedError) as error:
        raise NoPlanError(f"CuTe DSL refuses it, in words that only its launcher has: {gist(str(error))}") from None
    return Program(lowered.unit.code, lowered.plan)


def _signature(kernel: Any, args: tuple[Any, ...]) -> signature.Signature:
    """What the launcher rejects is left to it, so that the error is its own."""
    function, returned = kernel.prim_func, kernel.out_idx
    taken = [function.buffer_map.get(each) for at, each in enumerate(function.params) if at not in returned]
    if len(taken) != len(args):
        raise NoPlanError("TileLang's launcher may reject the number of its arguments")
    try:
        given = Inputs(tuple(map(_input, taken, args)))
        bound = signature.bind(function, given, returned)
    except (GoldenError, ValueError) as error:
        reason = re.split("; choose|: mark", str(error))[0]
        raise NoPlanError(f"only TileLang's launcher knows what to make of its arguments: {reason}") from None
    for buffer in (each for each in bound.buffers if each.source is not None):
        array = given.arguments[buffer.source or 0].value
        dense = np.cumprod([1, *buffer.shape[:0:-1]])[::-1]
        steps = zip(buffer.shape, buffer.strides or dense, array.strides, strict=False)
        if any(extent > 1 and declared * array.itemsize != actual for extent, declared, actual in steps):
            raise NoPlanError("TileLang's launcher may reject the strides of its arguments")
    if None in bound.arguments:
        raise NoPlanError("only TileLang's launcher knows whether a tensor may be None")
    return bound


def _input(declared: Any, value: Any) -> Input:
    """A tensor comes as an array of its layout, whose elements must never be read."""
    if not isinstance(value, torch.Tensor):
        if not isinstance(value, int | float | None):
            raise GoldenError(f"one is a {type(value).__name__}")
        return Input("scalar", value)
    shape, strides = list(value.shape), list(value.stride())
    if declared is not None and (form := format_of(str(declared.dtype))).bits < 8 and shape and strides[-1] == 1:
        packed = 8 * value.itemsize // form.bits
        shape[-1], strides[:-1] = shape[-1] * packed, [each * packed for each in strides[:-1]]
    else:
        form = format_of(str(value.dtype).removeprefix("torch."))
    steps = [each * form.dtype.itemsize for each in strides]
    array = np.lib.stride_tricks.as_strided(np.zeros(1, f"u{form.dtype.itemsize}"), shape, steps, writeable=False)
    return Input("inout", array.view(form.dtype))


def _allocated(kernel: Any, plan: Plan) -> tuple[Any, list[Any]]:
    made = {}
    for index, buffer in zip(
        sorted(kernel.out_idx), (each for each in plan.buffers if each.role == "out"), strict=True
    ):
        dtype, bits = kernel.params[index].torch_dtype(), format_of(buffer.dtype).bits
        if buffer.strides or not buffer.shape:
            raise NoPlanError("its launcher allocates an output that is strided, or has no shape")
        last = buffer.shape[-1] * bits // (8 * dtype.itemsize) if bits < 8 else buffer.shape[-1]
        made[index] = torch.empty((*buffer.shape[:-1], last), dtype=dtype, device="cuda")
    returned = [made[index] for index in kernel.out_idx]
    return returned[0] if len(returned) == 1 else returned, list(made.values())


def _noting_parts(construct: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(construct)
    def init(kernel: Any, *args: Any, **kwargs: Any) -> None:
        if current().is_rehearsal and kwargs.get("execution_backend") == "nvrtc":
            needs_gpu("the kernel would be loaded as it is compiled")
        with flagged(_compiling, "parts", parts := _Parts()):
            construct(kernel, *args, **kwargs)
        if kernel.adapter is not None:
            _intercept(kernel, parts)

    return init


def _loaded(load: Callable[..., Any]) -> Any:
    @functools.wraps(load)
    def from_database(*args: Any, **kwargs: Any) -> Any:
        _intercept(kernel := load(*args, **kwargs), _Parts())
        return kernel

    return classmethod(from_database)


def _noting_host(generate: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(generate)
    def host_codegen(module: Any, *args: Any, **kwargs: Any) -> Any:
        if parts := getattr(_compiling, "parts", None):
            parts.host_module = module.clone()
        return generate(module, *args, **kwargs)

    return host_codegen


def _note_code(code: Code | str) -> None:
    if parts := getattr(_compiling, "parts", None):
        parts.code = code


def _needing_headers(compile: Callable[..., None]) -> Callable[..., None]:
    """nvcc finds its headers by itself, so a machine with no GPU may well lack those that TileLang names to NVRTC."""

    @functools.wraps(compile)
    def compile_lib(*args: Any, **kwargs: Any) -> None:
        try:
            compile(*args, **kwargs)
        except RuntimeError:
            home = Path(env.CUDA_HOME or "/usr/local/cuda")
            if not any([*home.glob("include/vector_types.h"), *home.glob("targets/*/include/vector_types.h")]):
                needs_gpu("it asks for NVRTC, and CUDA_HOME has no headers")
            raise

    return compile_lib


def install() -> None:
    engine: Any = sys.modules["tilelang.engine.lower"]
    with watch.trusting():
        JITKernel.__init__ = _noting_parts(JITKernel.__init__)
        JITKernel.from_database = _loaded(JITKernel.from_database.__func__)
        engine.host_codegen = _noting_host(engine.host_codegen)
        tilelang_build.install(_note_code, is_compiling)
        tilelang_tuning.install()
        tilelang_cutedsl.install()
        tilelang_cython.install()
        if current().stands_in and nvrtc.is_nvrtc_available:
            nvrtc.NVRTCLibraryGenerator.compile_lib = _needing_headers(nvrtc.NVRTCLibraryGenerator.compile_lib)
        if current().stands_in:
            stand_in.install()
