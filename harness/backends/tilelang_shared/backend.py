"""Tracing, lowering and the native launcher, for any TileLang target."""

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NoReturn
from unittest import mock

import msgspec
import numpy as np

from harness.backends import base
from harness.backends.base import (
    Backend,
    Bound,
    HandedOn,
    Launcher,
    Lowered,
    Quote,
    Recipe,
    Request,
    Slot,
    Toolchain,
    Traced,
)
from harness.backends.refusals import compiling
from harness.backends.tilelang_shared import allowed, signature
from harness.backends.tilelang_shared.host_plan import HostCode, read_host_code
from harness.core import Blobs, Target, digest
from harness.core.errors import CrashedError, GoldenError, NoPlanError, UncheckedError
from harness.numerics import format_of

_EXECUTION_BACKENDS = {"auto", "tvm_ffi", "dlpack", "cython", "nvrtc", "cutedsl"}


@dataclass(frozen=True)
class BoundFunction:
    """A PrimFunc with the options that its author gives `tilelang.compile`, bound to a cell's inputs."""

    function: Any
    options: dict[str, Any]
    signature: signature.Signature
    # The parameters that TileLang allocates and returns, in that order.
    returned: list[int]

    @property
    def flags(self) -> list[str]:
        attached = (self.function.attrs or {}).get("tilelang_compile_flags", None)
        return listed(attached) + listed(self.options["compile_flags"])


@dataclass(frozen=True)
class Lowering:
    """What `tilelang.compile` hands to its passes, after it has applied its own defaults, and what they make."""

    function: Any
    context: Any
    target: Any
    artifact: Any = None

    @cached_property
    def configs(self) -> dict[str, Any]:
        return plain(self.context.config)  # type: ignore[no-any-return]


class _InterceptedError(BaseException):
    """Carries a Lowering out of `tilelang.compile`."""


class TileLangBackend(Backend):
    dsl = "tilelang"
    packages: ClassVar[tuple[str, ...]] = ("tilelang",)
    # TileLang's launchers for this target. A plan does what the first does, which is also the default.
    execution_backends: ClassVar[tuple[str, ...]]
    # Those that this launcher passes as they are.
    scalar_dtypes: ClassVar[tuple[str, ...]] = ("int32", "uint32", "int64", "float32", "float64")
    # Its own cache misses header edits. Spans would put line numbers into our cache keys.
    environment: ClassVar[dict[str, str]] = {"TILELANG_DISABLE_CACHE": "1", "TILELANG_ENABLE_IR_SPAN": "0"}
    # Its import exports most of these, and takes them on trust.
    locators = ("TVM_IMPORT_PYTHON_PATH", "TVM_LIBRARY_PATH", "TL_TEMPLATE_PATH", "TL_CUTLASS_PATH")
    traced_patches: ClassVar[str] = allowed.PATCHES

    @property
    def modules(self) -> list[str]:
        return [*super().modules, "tvm", "tvm_ffi", "subprocess"]

    def target_config(self, target: Target) -> dict[str, Any]:
        raise NotImplementedError

    def finish(
        self, kernel: BoundFunction, lowering: Lowering, host: HostCode, target: Target, blobs: Blobs
    ) -> Lowered | HandedOn:
        """Turn lowered code into a source for `compile`, or for another compiler."""
        raise NotImplementedError

    def start(self, target: Target) -> Toolchain:
        import tilelang
        import tvm_ffi
        from tilelang.env import CUTLASS_INCLUDE_DIR, TILELANG_TEMPLATE_PATH

        found = base.installed(*self.packages)
        self._folders = [*found.paths, Path(tilelang.tvm.__file__).parent, Path(tvm_ffi.__file__).parent]
        libraries = re.findall(r" (/.*/lib(?:tilelang|tvm|z3)[^/\n]*)$", Path("/proc/self/maps").read_text(), re.M)
        headers = [Path(each) for each in (TILELANG_TEMPLATE_PATH, CUTLASS_INCLUDE_DIR) if each]
        return Toolchain(found.versions, [*self._folders, *headers, *map(Path, libraries)])

    def tvm_target(self, target: Target) -> Any:
        from tilelang import tvm

        return tvm.target.Target(self.target_config(target))

    def trace(self, request: Request) -> Traced:
        from tilelang import tvm

        kernel = self._build(request)
        if not isinstance(kernel, BoundFunction):
            raise NoPlanError("it is a host wrapper")
        if (launcher := kernel.options["execution_backend"]) != self.execution_backends[0]:
            raise NoPlanError(f"it asks for the execution backend {launcher}")
        if "target_host" in kernel.options:
            raise NoPlanError("it names a host target")
        base.check_environment("TILELANG_|TL_|TVM_", allowed.SETTINGS)
        given = self._intercept(kernel, request.target)
        allowed.check("pass config", given.configs, allowed.PASS_CONFIGS)
        self._check_arguments(kernel, given)
        function = tvm.ir.save_json(given.function).encode()
        key = digest(function, given.configs, kernel.flags, str(given.target), kernel.signature.key)
        return Traced(key, lambda blobs: self._lower(kernel, given, request.target, blobs))

    def _check_arguments(self, kernel: BoundFunction, given: Lowering) -> None:
        computes_shapes = "tilelang_callee_allocated_outputs" in given.function.attrs
        signature.check_launcher_can_bind(kernel.function, kernel.returned, computes_shapes=computes_shapes)
        for index, each in enumerate(kernel.signature.arguments):
            if each is None:
                raise NoPlanError("only TileLang's launcher knows whether a tensor may be None")
            if not isinstance(each, Slot):
                if (dtype := str(kernel.function.params[index].dtype)) not in self.scalar_dtypes:
                    raise NoPlanError(f"TileLang's launcher may refuse a scalar of {dtype}")
            elif index in kernel.returned:
                buffer = kernel.signature.buffers[each.buffer]
                if buffer.strides or format_of(buffer.dtype).bits < 8:
                    raise NoPlanError("its launcher allocates an output that is strided or packed")

    def _compile(self, kernel: BoundFunction, target: Target) -> Any:
        import tilelang

        with compiling():
            return tilelang.compile(kernel.function, target=self.tvm_target(target), **kernel.options)

    def _intercept(self, kernel: BoundFunction, target: Target) -> Lowering:
        """Goes into `tilelang.compile` as users do, and leaves it where the passes would begin."""
        import tilelang
        from tilelang import tvm

        engine = sys.modules["tilelang.engine.lower"]
        owner, name = (engine, "lower_with_context") if hasattr(engine, "lower_with_context") else (tilelang, "lower")

        def intercept(function: Any, *_: Any, **__: Any) -> NoReturn:
            context = tvm.transform.PassContext.current()
            raise _InterceptedError(Lowering(function, context, tvm.target.Target.current()))

        try:
            with mock.patch.object(owner, name, intercept):
                self._compile(kernel, target)
        except _InterceptedError as intercepted:
            return intercepted.args[0]  # type: ignore[no-any-return]
        raise NoPlanError("this TileLang compiles in an unknown way")

    def generated(self, request: Request) -> str:
        if not isinstance(kernel := self._build(request), BoundFunction):
            raise UncheckedError("it is a host wrapper: return its PrimFunc or bind(...) to see the source")
        return str(_artifact(self._intercept(kernel, request.target)).kernel_source)

    def _lower(self, kernel: BoundFunction, given: Lowering, target: Target, blobs: Blobs) -> Lowered | HandedOn:
        artifact = _artifact(given)
        host = read_host_code(artifact.host_mod, artifact.device_mod, kernel.signature)
        return self.finish(kernel, replace(given, artifact=artifact), host, target, blobs)

    def _build(self, request: Request) -> Any:
        """A BoundFunction, or the builder's own callable."""
        with compiling(self._folders), self.tvm_target(request.target):
            built, jit = request.kernel(), None
            if isinstance(built, Bound):
                jit = getattr(built.kernel, "jit_impl", built.kernel)
                built = _trace_jit(jit, built, request)
        if not isinstance(built, signature.tir().PrimFunc):
            if not callable(built):
                kind = type(built).__name__
                raise GoldenError(f"the builder returned {kind}: return a PrimFunc, bind(...) or a callable")
            return built
        configs = (getattr(jit, "pass_configs", None) or {}) | request.pass_configs
        options = {
            "out_idx": getattr(jit, "out_idx", None),
            "execution_backend": self._execution_backend(getattr(jit, "execution_backend", None)),
            "pass_configs": {getattr(key, "value", key): value for key, value in configs.items()},
            "compile_flags": listed(getattr(jit, "compile_flags", None)) or None,
        }
        if getattr(jit, "target_host", None) is not None:
            options["target_host"] = jit.target_host  # type: ignore[union-attr]
        out_idx = (built.attrs or {}).get("tilelang_out_idx", options["out_idx"])
        indices = [] if out_idx is None else [out_idx] if isinstance(out_idx, int) else out_idx
        returned = [int(index) % len(built.params) for index in indices]
        return BoundFunction(built, options, signature.bind(built, request.inputs, returned), returned)

    def _execution_backend(self, asked: str | None) -> str:
        """A case serves every target, so the choice of another target's launcher means the default here."""
        from tilelang import env

        asked = asked or env.get_default_execution_backend()
        asked = "tvm_ffi" if asked == "dlpack" else asked
        is_for_others = asked in _EXECUTION_BACKENDS and asked not in self.execution_backends
        return self.execution_backends[0] if is_for_others else asked

    def launcher(self, request: Request) -> Launcher:
        from harness.backends import torch_bridge

        os.environ.update(self._defaults(request.target))
        kernel = self._build(request)
        if not isinstance(kernel, BoundFunction):
            given = base.untyped_arguments(request, with_outputs=False)
            return torch_bridge.launcher(kernel, *given, request.target, self._folders, allocated=lambda *_: ())
        compiled, slots = self._compile(kernel, request.target), kernel.signature.arguments

        def typed(values: Sequence[Any]) -> list[Any]:
            triples = zip(values, slots, compiled.params, strict=True)
            return [each.view(param.torch_dtype()) if isinstance(slot, Slot) else each for each, slot, param in triples]

        def call(*values: Any) -> None:
            passed = typed(values)
            results = compiled(*(each for index, each in enumerate(passed) if index not in kernel.returned))
            misplaced = []
            made = [results] if len(kernel.returned) == 1 else results or ()
            for index, result in zip(kernel.returned, made, strict=True):
                ours = passed[index]
                if (result.shape, result.dtype) != (ours.shape, ours.dtype):
                    raise CrashedError(f"it returned {result.dtype}{list(result.shape)} for parameter {index}")
                # It may lie in another output's buffer.
                misplaced += [(ours, result.clone())] if result.data_ptr() != ours.data_ptr() else []
            for ours, result in misplaced:
                ours.copy_(result)

        def allocated(*values: Any) -> list[Any]:
            return [each for at, each in enumerate(typed(values)) if at in kernel.returned and each.is_contiguous()]

        return torch_bridge.launcher(call, kernel.signature.buffers, slots, request.target, None, allocated=allocated)

    def recipe(self, request: Request, quote: Quote) -> Recipe:
        import tilelang

        kernel, config = self._build(request), self.target_config(request.target)
        if not isinstance(kernel, BoundFunction):
            setup = f"{quote(os, 'os')}.environ.update({self._defaults(request.target)})\n"
            return base.calling(request, quote(kernel, "wrapper"), with_outputs=False, setup=setup)
        with self.tvm_target(request.target):
            built = request.kernel()
        if isinstance(built, Bound):
            keywords = [f"{name}={quote(value, name)}" for name, value in built.kwargs.items()]
            tensors = _unbound_tensors(built)
            parts = [*(quote(each, "value") for each in built.args), *keywords]
            parts += [f"{name}=arguments[{index}]" for index, name in enumerate(tensors)]
            function = f"{quote(built.kernel, 'kernel')}.get_tir({', '.join(parts)}).without_attr('tilelang_out_idx')"
        else:
            function = quote(built, "main")
        given = {name: value for name, value in kernel.options.items() if value and name != "out_idx"}
        options = "".join(f", {name}={quote(value, name)}" for name, value in given.items())
        run = f"{quote(tilelang, 'tilelang')}.disable_cache()\n"
        run += f"tilelang.compile({function}, target=target{options})(*arguments)"
        # The kernel is traced as its definition runs, and may ask for the current target.
        imports = ("import tilelang", f"target = tilelang.tvm.target.Target({config}).__enter__()")
        return Recipe(kernel.signature.buffers, kernel.signature.arguments, run, imports)

    def _defaults(self, target: Target) -> dict[str, str]:
        """Kernels inside a host wrapper name no target, and take it from the environment."""
        config = self.target_config(target)
        return {
            "TILELANG_DEFAULT_TARGET": msgspec.json.encode(config).decode(),
            "TILELANG_TARGET": "cutedsl" if "cutedsl" in self.execution_backends else config["kind"],
            "TILELANG_EXECUTION_BACKEND": self._execution_backend(None),
        }


def _artifact(given: Lowering) -> Any:
    import tilelang

    context = tilelang.tvm.transform.PassContext(given.context.opt_level, config=dict(given.context.config))
    with compiling(), context, given.target:
        return tilelang.lower(given.function, target=given.target)


def _unbound_tensors(bound: Any) -> list[str]:
    """The run-time parameters of an eager kernel that `bind` left to the inputs."""
    jit = getattr(bound.kernel, "jit_impl", bound.kernel)
    named = {*list(jit.signature.parameters)[: len(bound.args)], *bound.kwargs}
    return [name for name in getattr(jit.func, "tensor_args", ()) if name not in named]


def _trace_jit(jit: Any, bound: Any, request: Request) -> Any:
    from harness.backends.torch_bridge import to_torch

    if not hasattr(jit, "get_tir"):
        raise GoldenError(f"bind() takes a @tilelang.jit kernel, not {type(jit).__name__}")
    kwargs = dict(zip(_unbound_tensors(bound), request.inputs.values, strict=False)) | bound.kwargs

    def passed(value: Any) -> Any:
        return to_torch(value) if isinstance(value, np.ndarray) else value

    # The kernel remembers its traces by arguments alone, though a trace may depend on the target.
    getattr(jit.func, "p1_cache", {}).clear()
    try:
        return jit.get_tir(*map(passed, bound.args), **{name: passed(value) for name, value in kwargs.items()})
    except TypeError as error:
        if str(error).startswith("missing a required argument"):
            raise GoldenError(f"bind() is {error}. An eager kernel's tensors come first: name the others") from None
        raise


def listed(flags: Any) -> list[str]:
    return [flags] if isinstance(flags, str) else [str(flag) for flag in flags or ()]


def host_compiler() -> tuple[str, Toolchain]:
    """The C++ compiler that TileLang would pick."""
    import shutil

    from tilelang.contrib.cc import get_cplus_compiler

    path = shutil.which(get_cplus_compiler() or "")
    if path is None:
        raise UncheckedError("no C++ compiler: install g++")
    version = subprocess.run([path, "-dumpfullversion", "-dumpversion"], capture_output=True, text=True, check=True)
    return path, Toolchain({"c++": version.stdout.strip()}, [Path(path)])


def plain(value: Any) -> Any:
    """A pass config's value as Python's own types."""
    if hasattr(value, "items"):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, str):
        return str(value)
    if hasattr(value, "__len__"):
        return [plain(each) for each in value]
    from tilelang import tvm

    value = getattr(value, "value", value)
    return value if isinstance(value, bool | int | float | str | None) else str(tvm.ir.save_json(value))
