"""Serves the launcher and the cubin of TileLang's CuTeDSL kernels from the build cache. It imports TileLang."""

import ast
import contextlib
import functools
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import tilelang
import torch
import tvm_ffi.libinfo
from tilelang.contrib.nvcc import get_nvcc_compiler
from tilelang.jit.adapter.cutedsl.adapter import CuTeDSLKernelAdapter
from tilelang.jit.adapter.cutedsl.libgen import CuTeDSLLibraryGenerator

from harness import backends
from harness.backends.tilelang_cutedsl import without_memory
from harness.core import Target, digest
from harness.core.errors import NoPlanError
from harness.core.files import write_atomically
from harness.intercept import tilelang_build
from harness.intercept.calls import claimed, current

_INCLUDES = re.compile(r"\A(?:(?://.*|#include <[\w./]+>|)\n)+")
_TOOLCHAIN = {"cuda", "cutlass", "tilelang", "torch", "tvm", "tvm_ffi", *sys.stdlib_module_names}
_REACHES_FURTHER = {"__import__", "importlib", "exec", "eval", "open", "runpy"}
_write_and_link = CuTeDSLLibraryGenerator.compile_lib


@dataclass(frozen=True)
class _Layout:
    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class FirstCall:
    """All that TileLang compiles from: the Python `module` of a kernel, its C++ `launcher` and its first arguments."""

    module: str
    launcher: str
    arguments: tuple[object, ...]


def _layouts(arguments: Sequence[Any]) -> tuple[object, ...]:
    return tuple(
        _Layout(each.dtype, tuple(each.shape), each.stride()) if isinstance(each, torch.Tensor) else each
        for each in arguments
    )


def _tvm_target(backend: str) -> Any:
    return backends.get(backend).tvm_target(Target(backend, current().arch))  # type: ignore[attr-defined]


def _identity() -> str:
    return tilelang_build.identity_for(_tvm_target("tilelang-cuda"), allows=tilelang_build.NO_PATCHES)


def _link(generator: Any, *args: Any, **kwargs: Any) -> None:
    """Many kernels have the same launcher, which knows nothing of dtypes."""
    launcher = generator.launcher_cpp_code
    try:
        key = digest(_identity(), tilelang_build.toolkit_headers(), launcher) if launcher else None
    except NoPlanError:
        key = None
    if key is None:
        _write_and_link(generator, *args, **kwargs)
        return

    def write(source: str | None) -> Path:
        with mock.patch.object(generator, "launcher_cpp_code", source):
            _write_and_link(generator, *args, **kwargs)
        return Path(generator.libpath).with_name(generator.launcher_lib_name)

    def serve(library: bytes) -> None:
        (path := write(None)).write_bytes(library)
        generator.launcher_libpath, generator.launcher_libname = str(path), path.name

    tilelang_build.through_cache(key, lambda: write(_with_precompiled(launcher)), serve)


def _with_precompiled(launcher: str) -> str:
    """Most of its compile is its includes. GCC ignores a precompiled header that does not fit."""
    if not (found := _INCLUDES.match(launcher)):
        return launcher
    with claimed(digest(found[0])) as folder:
        if not (header := folder / "includes.h").exists():
            header.write_text(found[0])
            _precompile(header)
    return f'#include "{header}"\n{launcher}'


def _precompile(header: Path) -> None:
    """With the command that nvcc would give its host compiler."""
    folders = [f"-I{each}" for each in tvm_ffi.libinfo.include_paths()]
    command = [get_nvcc_compiler(), "--dryrun", "-c", "-Xcompiler=-fPIC", *folders, "-o", "OUTPUT", "SOURCE.cpp"]
    said = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    places = {"c++": "c++-header", "SOURCE.cpp": str(header), "OUTPUT": f"{header}.gch"}
    for line in re.findall(r"(?m)^#\$ (.* -x c\+\+ .*)", said):
        compiler, *words = shlex.split(line)
        subprocess.run([compiler, *(places.get(each, each) for each in words)], capture_output=True, check=False)


def warm_up() -> None:
    """What each worker would do, or wait for."""
    import cutlass.cute  # noqa: F401
    from tilelang.jit.adapter.cutedsl.wrapper import CPP_LAUNCHER_TEMPLATE

    _with_precompiled(CPP_LAUNCHER_TEMPLATE)


def _reads_toolchain_only(text: str) -> bool:
    imported, named = set[str](), set[str]()
    for node in ast.walk(ast.parse(text)):
        match node:
            case ast.Import(names):
                imported |= {each.name.partition(".")[0] for each in names}
            case ast.ImportFrom(module):
                imported.add(str(module).partition(".")[0])
            case ast.Name(name):
                named.add(name)
    return imported <= _TOOLCHAIN and _REACHES_FURTHER.isdisjoint(imported | named)


def _cubin_key(module: Any, arguments: Sequence[Any]) -> str | None:
    """Only where TileLang's own cache would be free to skip the trace too."""
    if not (getattr(module, "_cubin_needs_generation", False) and tilelang_build.may_skip_steps()):
        return None
    # An old TileLang leaves the arch to CuTe DSL, which guesses where it finds no GPU.
    if "--gpu-arch=" not in (text := Path(module.__file__).read_text()) or not _reads_toolchain_only(text):
        return None
    import cutlass  # noqa: F401

    from harness.intercept import cute_build

    try:
        cute_build.check_settings_stand()
        return digest(_identity(), cute_build.identity(barred=""), text, repr(_layouts(arguments)))
    except NoPlanError:
        return None


def _with_cubin(module: Any, key: str, call: Callable[[], Any]) -> Any:
    """`call` makes the module generate its cubin, unless it has one."""
    returned = []

    def make() -> Path:
        returned.append(call())
        return Path(module._cubin_path)

    def serve(cubin: bytes) -> None:
        write_atomically(module._cubin_path, cubin)
        module._cubin_needs_generation = False

    # These are imported only as a kernel is traced.
    libraries = [Path(tilelang.__path__[0], "contrib", "cutedsl"), Path(sys.modules["cutlass"].__path__[0])]
    tilelang_build.through_cache(key, make, serve, libraries)
    return returned[0] if returned else call()


def compile_for(call: FirstCall) -> None:
    """In a worker that cannot reach the GPU."""
    from cutlass import cute

    generator = CuTeDSLLibraryGenerator(_tvm_target("tilelang-cutedsl"))
    generator.host_func, generator.launcher_cpp_code, generator.launcher_lib_name = call.module, call.launcher, "l.so"
    _link(generator)
    generator.load_lib()
    module, compile = generator.pymodule, cute.compile
    module._check_dynamic_smem, module._load_cpp_launcher = lambda _: None, lambda: lambda *_: 0
    arguments = [
        without_memory(each.shape, each.dtype, each.strides) if isinstance(each, _Layout) else each
        for each in call.arguments
    ]

    def compile_only(*args: Any, **kwargs: Any) -> None:
        """Given the result, TileLang would load it onto the GPU."""
        compile(*args, **kwargs)

    def generate() -> None:
        # The cubin comes first, and what follows may need real tensors.
        with mock.patch.object(cute, "compile", compile_only), contextlib.suppress(Exception):
            module.call(*arguments, stream=0)

    if key := _cubin_key(module, arguments):
        _with_cubin(module, key, generate)


def _forwarding(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def forwarded(adapter: Any, *args: Any, **kwargs: Any) -> Any:
        if current().is_rehearsal:
            is_plain = all(isinstance(each, torch.Tensor | int | float | None) for each in args)
            if is_plain and not vars(adapter).get("_golden_is_noted"):
                adapter._golden_is_noted = True
                call = FirstCall(adapter.host_func, adapter.launcher_cpp_code, _layouts(args))
                tilelang_build.lone_jobs.append((compile_for, call))
            return None
        run, key = functools.partial(forward, adapter, *args, **kwargs), _cubin_key(adapter.pymodule, args)
        return _with_cubin(adapter.pymodule, key, run) if key else run()

    return forwarded


@functools.wraps(_write_and_link)
def _compile_lib(generator: Any, *args: Any, **kwargs: Any) -> None:
    if current().stands_in:
        # The launcher would be linked to the driver.
        generator.launcher_cpp_code, generator.load_lib = None, lambda: None
    _link(generator, *args, **kwargs)


def install() -> None:
    CuTeDSLLibraryGenerator.compile_lib = _compile_lib
    CuTeDSLKernelAdapter._forward_from_prebuild_lib = _forwarding(CuTeDSLKernelAdapter._forward_from_prebuild_lib)
