"""What is known of a compiled CuTe DSL launcher, and the program of a call. It imports CuTe DSL and torch."""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
import torch
from cutlass._mlir import ir

from harness.backends.cubin import Module
from harness.backends.cute_host import Addresses, HostCode
from harness.core import Plan, Program
from harness.core.errors import NoPlanError
from harness.core.records import Code
from harness.intercept.calls import Call, current, flagged, launch
from harness.intercept.cute_arguments import Arguments

_compiling = threading.local()
# The stand-in runtime is shared by all calls of a launcher.
_lock = threading.RLock()


class Parts(msgspec.Struct, frozen=True):
    """`host` is the compiled module as text, and `function` the launcher's name in it."""

    name: str
    function: str
    host: str
    ptx: str
    cubin: bytes


@dataclass(frozen=True)
class Loaded:
    host: HostCode
    function: str
    module: Module
    code: Code


@dataclass(frozen=True)
class Convention:
    """A way to call host code. `prepare` gives its text as it is to be loaded, and the functions that it may call.

    `run` calls it with the arguments at other addresses.
    """

    run: Callable[[Loaded, Arguments, Addresses], None]
    prepare: Callable[[Parts], tuple[str, Mapping[str, int]]] = lambda parts: (parts.host, {})


@dataclass(eq=False)
class Kernel:
    """With no `parts`, only its own launcher serves it."""

    name: str
    parts: Parts | None = None
    launches_nothing: bool = False
    _loaded: Loaded | None = field(default=None, repr=False)

    def note(self, compiled: Any) -> None:
        self.launches_nothing = not compiled.has_gpu_module
        ptx, cubin = compiled.__ptx__, compiled.__cubin__
        # In place of the cubin there may be the path at which none was written.
        if isinstance(cubin, bytes) and ptx and "\n" in ptx:
            self.parts = Parts(self.name, compiled.function_name, str(compiled.ir_module), ptx, cubin)
        compiled.execution_args._golden_kernel = self

    def call(self, given: Any, run: Callable[[], Any], convention: Convention, returned: Any) -> Any:
        """`returned` is what the launcher gives when all is well."""
        if self.launches_nothing:
            return run()
        arguments = Arguments(given)

        def program() -> Program:
            try:
                with _lock, torch._C.DisableTorchFunction():
                    return self._program(arguments, convention)
            except Exception as error:
                # With no GPU these are the launcher's own objections. With one, it has already taken the arguments.
                if current().stands_in or isinstance(error, NoPlanError):
                    raise
                raise NoPlanError(f"its launcher fails with no GPU: {error}") from None

        return launch(Call("cute", self.name, self, arguments.flat, run, program, lambda _: (returned, [])))

    def _program(self, arguments: Arguments, convention: Convention) -> Program:
        buffers, loaded = arguments.buffers(), self._load(convention)
        launches = loaded.host.launches(lambda at: convention.run(loaded, arguments, at), arguments.skews())
        loaded.module.check(plan := Plan(buffers, launches), loaded.host.entries)
        return Program(loaded.code, plan)

    def _load(self, convention: Convention) -> Loaded:
        if self.parts is None:
            raise NoPlanError("it was compiled elsewhere, or in a way that only CuTe DSL's launcher serves")
        if self._loaded is None:
            if (arch := re.findall(r"(?m)^\.target (sm_\d+)", self.parts.ptx)[0]) != current().arch:
                raise NoPlanError(f"it was compiled for {arch}")
            module = Module(self.parts.cubin, self.parts.ptx, current().blobs)
            text, provided = convention.prepare(self.parts)
            with ir.Context() as context, ir.Location.unknown():
                context.enable_multithreading(False)
                host = HostCode(ir.Module.parse(text), module.ptx.parameter_sizes, provided)
            if not set(host.entries) <= set(module.ptx.entries):
                raise NoPlanError("its kernels lie in several modules")
            self._loaded = Loaded(host, self.parts.function, module, module.code(host.entries))
        return self._loaded


def kernel_of(execution_args: Any) -> Kernel:
    """A launcher shares that object with the executors that are made from it."""
    if not hasattr(execution_args, "_golden_kernel"):
        execution_args._golden_kernel = Kernel(execution_args.function_name)
    kernel: Kernel = execution_args._golden_kernel
    return kernel


@contextlib.contextmanager
def compiling(name: str) -> Iterator[Kernel]:
    with flagged(_compiling, "kernel", kernel := Kernel(name)):
        yield kernel


def being_compiled() -> Kernel | None:
    return getattr(_compiling, "kernel", None)
