"""Takes hold of CuTe DSL's compiler, so that each launcher keeps its code. Importing this module imports CuTe DSL."""

import functools
import importlib.util
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

from harness.backends.patches import watch
from harness.core import Target
from harness.core.errors import NoPlanError
from harness.intercept.calls import Call, current, launch

# Before CuTe DSL had these, its launchers were of other kinds. NVIDIA's older `cutlass` package lacks them too.
_NEEDS = ("torch", "cutlass.cutlass_dsl", "cutlass.cutlass_dsl.cuda_jit_executor")
_TOO_OLD = "this CuTe DSL is too old: upgrade it"


def _keeping_code(compile: Callable[..., Any]) -> Callable[..., Any]:
    from cutlass.base_dsl.compiler import KeepCUBIN, KeepPTX

    from harness.intercept import cute_build, cute_kernels

    @functools.wraps(compile)
    def compile_and_cache(dsl: Any, module: Any, key: Any, function: str, *args: Any, **kwargs: Any) -> Any:
        options = dsl.compile_options
        arch, name = options.gpu_arch or dsl.envar.arch, getattr(kwargs.get("funcBody"), "__qualname__", function)
        # Its cache on disk keeps no PTX.
        with tempfile.TemporaryDirectory() as scratch, mock.patch.object(dsl.envar, "disable_file_caching", new=True):
            for kind, suffix in ((KeepPTX, "ptx"), (KeepCUBIN, "cubin")):
                if not (option := options.options[kind]).value:
                    option.value = True
                    options._set_artifact_dump_paths(option, scratch, "kernel", arch, suffix, f"full_{suffix}_path")
            short = name.rpartition("<locals>.")[2].removesuffix(".__call__")
            with cute_kernels.compiling(short) as kernel, cute_build.dumping_to(Path(scratch)):
                compiled = compile(dsl, module, key, function, *args, **kwargs)
        kernel.note(compiled)
        return compiled

    return compile_and_cache


def _counted(launcher: Callable[..., Any]) -> Callable[..., Any]:
    def refuse() -> NoReturn:
        raise NoPlanError(_TOO_OLD)

    def call(*args: Any, **kwargs: Any) -> Any:
        run = functools.partial(launcher, *args, **kwargs)
        return launch(Call("cute", "a kernel", object(), (), run, refuse, obstacle=_TOO_OLD))

    return call


def _count_launches() -> None:
    from cutlass.base_dsl.jit_executor import JitCompiledFunction, JitExecutor

    if importlib.util.find_spec("tvm_ffi"):
        import cutlass.cutlass_dsl.tvm_ffi_provider  # noqa: F401
    kinds = [JitExecutor, JitCompiledFunction]
    for kind in kinds:
        kinds += kind.__subclasses__()
        for name in ("__call__", "run_compiled_program"):
            setattr(kind, name, _counted(getattr(kind, name)))


def install() -> None:
    if not all(map(importlib.util.find_spec, _NEEDS)):
        return
    from cutlass.base_dsl import compiler, dsl, env_manager

    if not hasattr(compiler.CompileOptions, "_set_artifact_dump_paths"):
        with watch.trusting():
            _count_launches()
        return
    from harness.intercept import cute_arguments, cute_build, cute_plain

    # quack's own cache tells neither archs nor edits to the compiler apart, so it gets a folder that starts empty.
    os.environ.setdefault("QUACK_CACHE_DIR", str(current().blobs.folder.parent / "quack"))
    with watch.trusting():
        dsl.BaseDSL.compile_and_cache = _keeping_code(dsl.BaseDSL.compile_and_cache)
        if current().stands_in:
            env_manager.detect_gpu_arch = lambda _: Target("cute", current().arch).compiled_arch
        cute_arguments.install()
        cute_build.install()
        cute_plain.install()
        if importlib.util.find_spec("tvm_ffi"):
            from harness.intercept import cute_ffi

            cute_ffi.install()
