"""Serves the passes and the assembler of CuTe DSL from the build cache. Importing this module imports CuTe DSL.

Kernels are still traced, so the key holds all that Python has decided.
"""

import contextlib
import functools
import inspect
import io
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import msgspec
from cutlass._mlir import ir, passmanager
from cutlass.base_dsl.compiler import Compiler
from cutlass.base_dsl.env_manager import EnvironmentVarManager

from harness import backends
from harness.backends import base
from harness.backends.cute import check_cute_environment, loaded_compiler
from harness.backends.patches import watch
from harness.build import cache as build_cache
from harness.build import lowering
from harness.build.development import settings_of_passes
from harness.build.fingerprint import compiler_settings
from harness.core import Target, digest
from harness.core.cache import trim_after
from harness.core.errors import NoPlanError
from harness.intercept.calls import current, flagged

_backend = backends.get("cute")
_compiling = threading.local()
_lock = threading.Lock()
_settings_read = set[str]()
_THE_PASSES = r"cutlass\.(_mlir\.(passmanager|_mlir_libs)|base_dsl\.compiler)\b"
_NAMES_A_FILE = re.compile(r"/|@|link-libraries|options-file|-optf")
_WITHOUT_LINES = ("preserve-line-info=false", "enable-assertions=false")
_DIAGNOSTICS = ("remark_output", "collect_compiler_diagnostics")


class _Compiled(msgspec.Struct, frozen=True):
    """The module as bytecode, and by name the files that were written beside it."""

    module: bytes
    files: dict[str, bytes]


@contextlib.contextmanager
def dumping_to(scratch: Path) -> Iterator[None]:
    """Only a compile in here is cached, and only if it writes nowhere else."""
    with flagged(_compiling, "scratch", scratch):
        yield


@functools.cache
def _installed() -> str:
    return lowering.identify(Target(_backend.name, current().arch), base.installed(*_backend.packages))[0]


def identity(*, barred: str) -> str:
    """Of the compiler and its settings. Raises NoPlanError if a patch's path starts with the pattern `barred`."""
    check_cute_environment()
    with _lock:
        if patches := [path for path in watch.look(_backend.modules, while_running=True) if re.match(barred, path)]:
            raise NoPlanError(f"the project patches {min(patches)}")
        return digest(_installed(), loaded_compiler(), settings_of_passes(_backend.name))


def _own_settings() -> str:
    return digest({name: value for name, value in compiler_settings().items() if name.startswith("CUTE_")})


def check_settings_stand() -> None:
    """CuTe DSL reads its environment once. A key with no traced module holds only while that is as it was then."""
    if _settings_read != {_own_settings()}:
        raise NoPlanError("CuTe DSL has read other settings")


def _noting_settings(construct: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(construct)
    def init(*args: Any, **kwargs: Any) -> None:
        _settings_read.add(_own_settings())
        construct(*args, **kwargs)

    return init


def _key(given: dict[str, Any], scratch: Path) -> str:
    pipeline = given["pipeline"].replace(f"{scratch}/", "")
    # TileLang writes each kernel to a new folder, so source locations count only where the code keeps them.
    has_lines = bool(given.get("enable_debug_info")) or not all(each in pipeline for each in _WITHOUT_LINES)
    module = given["module"].operation.get_asm(print_generic_op_form=True, enable_debug_info=has_lines)
    if _NAMES_A_FILE.search(pipeline) or "link-libraries" in module or any(map(given.get, _DIAGNOSTICS)):
        raise NoPlanError("its compile reads or writes more than its module")
    if given["self"].passmanager is not passmanager:
        raise NoPlanError("the project has passes of its own")
    settings = {name: str(each) for name, each in given.items() if name not in ("self", "module", "pipeline")}
    return digest(identity(barred=_THE_PASSES), pipeline, settings, module)


def _bytecode(module: Any) -> bytes:
    module.operation.write_bytecode(stream := io.BytesIO())
    return stream.getvalue()


def _overwrite(module: Any, compiled: Any) -> None:
    """The passes work in place, and callers count on that."""
    for each in reversed(list(module.body.operations)):
        each.erase()
    for each in list(compiled.body.operations):
        module.body.append(each)
    for name in list(module.operation.attributes):
        del module.operation.attributes[name]
    for name in compiled.operation.attributes:
        module.operation.attributes[name] = compiled.operation.attributes[name]


def _with_cache(compile: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(compile)

    @functools.wraps(compile)
    def cached(compiler: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        scratch, key = getattr(_compiling, "scratch", None), None
        if scratch and current().builds:
            with contextlib.suppress(NoPlanError):
                key = _key(signature.bind(compiler, module, *args, **kwargs).arguments, scratch)
        if not (scratch and key):
            return compile(compiler, module, *args, **kwargs)
        if stored := build_cache.load_bytes(key):
            found = msgspec.msgpack.decode(stored, type=_Compiled)
            _overwrite(module, ir.Module.parse(found.module, module.context))
            for name, content in found.files.items():
                (scratch / name).write_bytes(content)
        else:
            with mock.patch.object(compiler, "_post_compile_hook", None):
                compile(compiler, module, *args, **kwargs)
            files = {each.name: each.read_bytes() for each in scratch.iterdir()}
            build_cache.save_bytes(key, stored := msgspec.msgpack.encode(_Compiled(_bytecode(module), files)))
            trim_after(len(stored))
        # It adds the entry for TVM FFI, from arguments that the key does not hold.
        if compiler._post_compile_hook:
            compiler._post_compile_hook(module)
        return module

    return cached


def install() -> None:
    _settings_read.add(_own_settings())
    EnvironmentVarManager.__init__ = _noting_settings(EnvironmentVarManager.__init__)
    Compiler.compile = _with_cache(Compiler.compile)
