"""Tracing, lowering and the native launcher, for any TileLang target."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import msgspec
import numpy as np

from harness.backends.base import (
    Backend,
    Launcher,
    Lowered,
    Quote,
    Recipe,
    Request,
    Slot,
    Toolchain,
    Traced,
    calling,
    installed,
)
from harness.backends.base import untyped_arguments as wrapper_arguments
from harness.backends.refusals import compiling
from harness.backends.tilelang_shared import signature
from harness.backends.tilelang_shared.host_plan import read_plan
from harness.blobs import Blobs
from harness.errors import GoldenError, NoPlanError, UncheckedError
from harness.records import Plan, digest
from harness.targets import Target

DEVICE_FLAGS = "tl.device_compile_flags"


@dataclass(frozen=True)
class Kernel:
    """A PrimFunc with the options that `tilelang.compile` would use, bound to a cell's inputs."""

    function: Any
    pass_configs: dict[str, Any]
    flags: list[str]
    signature: signature.Signature

    @property
    def configs(self) -> dict[str, Any]:
        flags = [*_listed(self.pass_configs.get(DEVICE_FLAGS)), *self.flags]
        return self.pass_configs | ({DEVICE_FLAGS: flags} if flags else {})


class TileLangBackend(Backend):
    dsl = "tilelang"
    packages: ClassVar[tuple[str, ...]] = ("tilelang",)
    execution_backend: ClassVar[str]
    # Its own cache misses header edits. Spans would put line numbers into our cache keys.
    environment: ClassVar[dict[str, str]] = {"TILELANG_DISABLE_CACHE": "1", "TILELANG_ENABLE_IR_SPAN": "0"}
    # Its import exports most of these, and takes them on trust.
    locators = ("TVM_IMPORT_PYTHON_PATH", "TVM_LIBRARY_PATH", "TL_TEMPLATE_PATH", "TL_CUTLASS_PATH")

    def target_config(self, target: Target) -> dict[str, Any]:
        raise NotImplementedError

    def finish(
        self, kernel: Kernel, artifact: Any, plan: Plan, names: tuple[str, ...], target: Target, blobs: Blobs
    ) -> Lowered:
        """Turn lowered code into a source for `compile`, or compile it."""
        raise NotImplementedError

    def start(self, target: Target) -> Toolchain:
        import tilelang
        import tvm_ffi
        from tilelang.env import CUTLASS_INCLUDE_DIR, TILELANG_TEMPLATE_PATH

        found = installed(*self.packages)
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
        if not isinstance(kernel, Kernel):
            raise NoPlanError("it is a host wrapper")
        # A hook that rewrites the generated code is Python that the traced program does not show.
        hooked = any(
            tvm.get_global_func(f"tilelang_callback_{kind}_postproc", True) for kind in ("cuda", "c", "cutedsl")
        )
        key = (
            None
            if hooked
            else digest(tvm.ir.save_json(kernel.function).encode(), repr(kernel.configs), kernel.signature.key)
        )
        return Traced(key, lambda blobs: self._lower(kernel, request.target, blobs))

    def _lower(self, kernel: Kernel, target: Target, blobs: Blobs) -> Lowered:
        import tilelang

        tvm_target = self.tvm_target(target)
        with compiling(), tilelang.tvm.transform.PassContext(opt_level=3, config=kernel.configs), tvm_target:
            artifact = tilelang.lower(kernel.function, target=tvm_target)
        plan, names = read_plan(artifact.host_mod, artifact.device_mod, kernel.signature)
        return self.finish(kernel, artifact, plan, names, target, blobs)

    def _build(self, request: Request) -> Any:
        """A Kernel, or the builder's own callable."""
        from harness.declare.case import Bound

        with compiling(self._folders), self.tvm_target(request.target):
            built, jit = request.kernel(), None
            if isinstance(built, Bound):
                jit = getattr(built.kernel, "jit_impl", built.kernel)
                built = _trace_jit(jit, built, request)
        if not isinstance(built, signature.tir().PrimFunc):
            if not callable(built):
                raise GoldenError(
                    f"the builder returned {type(built).__name__}: return a PrimFunc, bind(...) or a callable"
                )
            return built
        attributes = built.attrs or {}
        out_idx = (
            attributes.get("tilelang_out_idx") if "tilelang_out_idx" in attributes else getattr(jit, "out_idx", None)
        )
        configs = dict(attributes.get("tilelang_pass_configs", None) or {}) | (getattr(jit, "pass_configs", None) or {})
        flags = _listed(attributes.get("tilelang_compile_flags", None)) + _listed(getattr(jit, "compile_flags", None))
        for name in ("tilelang_out_idx", "tilelang_pass_configs", "tilelang_compile_flags"):
            built = built.without_attr(name) if name in attributes else built
        return Kernel(
            function=built,
            pass_configs={
                getattr(key, "value", str(key)): value for key, value in (configs | request.pass_configs).items()
            },
            flags=flags,
            signature=signature.bind(
                built, request.inputs, None if out_idx is None else np.atleast_1d(out_idx).tolist()
            ),
        )

    def launcher(self, request: Request) -> Launcher:
        import tilelang

        from harness.backends import torch_bridge

        os.environ.update(self._defaults(request.target))
        kernel = self._build(request)
        if not isinstance(kernel, Kernel):
            buffers, arguments = wrapper_arguments(request, with_outputs=False)
            return torch_bridge.launcher(kernel, buffers, arguments, request.target, self._folders)
        # No out_idx: the outputs must be ours, to be poisoned and guarded.
        with compiling():
            compiled = tilelang.compile(
                kernel.function,
                target=self.tvm_target(request.target),
                execution_backend=self.execution_backend,
                pass_configs=kernel.pass_configs,
                compile_flags=kernel.flags or None,
            )

        def call(*arguments: Any) -> None:
            slots = zip(arguments, kernel.signature.arguments, compiled.params, strict=True)
            compiled(
                *(each.view(param.torch_dtype()) if isinstance(slot, Slot) else each for each, slot, param in slots)
            )

        return torch_bridge.launcher(call, kernel.signature.buffers, kernel.signature.arguments, request.target, None)

    def recipe(self, request: Request, quote: Quote) -> Recipe:
        import tilelang

        from harness.declare.case import Bound

        kernel, config = self._build(request), self.target_config(request.target)
        if not isinstance(kernel, Kernel):
            setup = f"{quote(os, 'os')}.environ.update({self._defaults(request.target)})\n"
            return calling(request, quote(kernel, "wrapper"), with_outputs=False, setup=setup)
        with self.tvm_target(request.target):
            built = request.kernel()
        if isinstance(built, Bound):
            keywords = [f"{name}={quote(value, name)}" for name, value in built.kwargs.items()]
            tensors = _unbound_tensors(built)
            parts = [
                *(quote(each, "value") for each in built.args),
                *keywords,
                *(f"{name}=arguments[{index}]" for index, name in enumerate(tensors)),
            ]
            function = f"{quote(built.kernel, 'kernel')}.get_tir({', '.join(parts)}).without_attr('tilelang_out_idx')"
        else:
            function = quote(built, "main")
        options = f", pass_configs={quote(kernel.pass_configs, 'configs')}" * bool(kernel.pass_configs)
        options += f", compile_flags={kernel.flags}" * bool(kernel.flags)
        run = (
            f"{quote(tilelang, 'tilelang')}.disable_cache()\n"
            f"tilelang.compile({function}, target=target, execution_backend={self.execution_backend!r}{options})"
            "(*arguments)"
        )
        # The kernel is traced as its definition runs, and may ask for the current target.
        imports = ("import tilelang", f"target = tilelang.tvm.target.Target({config}).__enter__()")
        return Recipe(kernel.signature.buffers, kernel.signature.arguments, run, imports)

    def _defaults(self, target: Target) -> dict[str, str]:
        """Kernels inside a host wrapper name no target, and take it from the environment."""
        config = self.target_config(target)
        return {
            "TILELANG_DEFAULT_TARGET": msgspec.json.encode(config).decode(),
            "TILELANG_TARGET": "cutedsl" if self.execution_backend == "cutedsl" else config["kind"],
            "TILELANG_EXECUTION_BACKEND": self.execution_backend,
        }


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
    return jit.get_tir(*map(passed, bound.args), **{name: passed(value) for name, value in kwargs.items()})


def _listed(flags: Any) -> list[str]:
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
