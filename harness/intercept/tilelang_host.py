"""Compiles the host code of TileLang's kernels many at a time. Importing this module imports TileLang.

TileLang would run the C++ compiler at each kernel's first call, on the same code with the same options.
"""

import contextlib
import re
import tempfile
from pathlib import Path
from typing import Any

from tilelang import tvm
from tvm.contrib.cc import create_shared
from tvm.libinfo import find_include_path

from harness.build import cache as build_cache
from harness.core import digest
from harness.core.errors import NoPlanError
from harness.intercept import tilelang_build
from harness.intercept.calls import flagged

_CONTEXT = "void* __tvm_ffi__library_ctx = NULL;\n"
_EXPORTED = re.compile(r"\b__tvm_ffi_(?!_library_ctx)\w+(?=\()")
# Outside a function there may only be these, or kernels could not share a library.
_TOP_LEVEL = re.compile(
    r'static void\* \w+ = NULL;|#ifdef __cplusplus|#endif|extern "C"|//.*|\}|\w+\*? \w+\(.*\);'
    r"|int32_t __tvm_ffi_\w+\(.*"
)
# By key, the opening and the body of each that a rehearsal has met, and not found in the cache.
Sources = dict[str, tuple[str, str]]
pending: Sources = {}


class _Linked(tvm.runtime.Executable):  # type: ignore[misc]
    def __init__(self, module: Any, library: Any, name: str) -> None:
        super().__init__(module)
        self._library, self._function = library, library.get_function(name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


def _source(kernel: Any) -> Sources:
    """Empty where TileLang must do it, or has done it."""
    adapter = kernel.adapter
    if getattr(adapter, "executable", True) is not None or not hasattr(adapter, "_get_executable"):
        return {}
    if (
        not isinstance(host := kernel.target_host, tvm.target.Target)
        or host.kind.name != "c"
        or len(adapter.rt_mod.imports) != 1
    ):
        return {}
    opening, _, body = adapter.rt_mod.inspect_source().partition(_CONTEXT)
    if "__tvm_ffi_main(" not in body or not all(map(_TOP_LEVEL.fullmatch, re.findall(r"(?m)^\S.*", body))):
        return {}
    try:
        return {digest(tilelang_build.identity_for(kernel.target), opening, body): (opening, body)}
    except NoPlanError:
        return {}


def note(kernel: Any) -> None:
    pending.update({key: each for key, each in _source(kernel).items() if build_cache.load_bytes(key) is None})


def compile_all(sources: Sources) -> None:
    """Those that fail are left to TileLang, which then says why."""
    for opening in {each for each, _ in sources.values()}:
        bodies = {key: body for key, (each, body) in sources.items() if each == opening}
        renamed = {key: _EXPORTED.sub(rf"\g<0>_{key}", body) for key, body in bodies.items()}
        parts = [f"namespace k{key} {{\n{body}}}\n" for key, body in renamed.items()]
        with tempfile.TemporaryDirectory() as folder, flagged(tilelang_build.ours, "work"):
            (source := Path(folder, "host.cc")).write_text("".join([opening, _CONTEXT, *parts]))
            with contextlib.suppress(RuntimeError):
                create_shared(f"{folder}/host.so", [str(source)], [f"-I{each}" for each in find_include_path()])
                build_cache.save_bytes(name := digest(library := Path(folder, "host.so").read_bytes()), library)
                for key in bodies:
                    build_cache.save_bytes(key, name.encode())


def _library(key: str) -> bytes | None:
    name = build_cache.load_bytes(key)
    return name and build_cache.load_bytes(name.decode())


def link(kernel: Any) -> None:
    """Ahead of its first call."""
    for key, source in _source(kernel).items():
        if (library := _library(key)) is None:
            compile_all({key: source})
        if library := library or _library(key):
            # A copy for each kernel, since a library remembers the device code that it has found.
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "host.so").write_bytes(library)
                module = tvm.runtime.load_module(f"{folder}/host.so")
            module.import_module(kernel.adapter.rt_mod.imports[0])
            kernel.adapter.executable = _Linked(kernel.adapter.rt_mod, module, f"main_{key}")
