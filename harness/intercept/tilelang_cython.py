"""Serves the CUDA libraries of TileLang's cython backend from the build cache. It imports TileLang."""

import functools
import re
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import msgspec
from tilelang import env, tvm
from tilelang.jit.adapter.libgen import LibraryGenerator

from harness.backends.base import Source
from harness.backends.tilelang_shared.backend import plain
from harness.build import lowering
from harness.core import digest
from harness.core.errors import NoPlanError
from harness.intercept import tilelang_build
from harness.intercept.calls import current, needs_gpu

_FOREIGN_INCLUDE = re.compile(
    r"#\s*include\b(?! <(atomic|((tl_templates|cutlass)/[\w/]+|cuda|math_constants|curand_kernel)\.\w+)>)"
)
_write_and_link = LibraryGenerator.compile_lib


def _key(generator: Any) -> str | None:
    """It lists no headers, so it must read only the toolchain's."""
    configs = plain(generator.pass_configs or {})
    source = Source("", generator.lib_code, (), msgspec.json.encode(configs, order="deterministic").decode())
    if generator.compile_flags or generator.verbose or not tilelang_build.may_skip_steps():
        return None
    if _FOREIGN_INCLUDE.search(source.body) or not lowering.reads_toolchain_only(source):
        return None
    try:
        identity = tilelang_build.identity_for(generator.target, configs, allows=tilelang_build.NO_PATCHES)
    except NoPlanError:
        return None
    return digest(identity, tilelang_build.toolkit_headers(), str(generator.target), source)


def _link(generator: Any, *args: Any, **kwargs: Any) -> None:
    def make() -> Path:
        _write_and_link(generator, *args, **kwargs)
        return Path(generator.libpath)

    def serve(library: bytes) -> None:
        source = Path(tempfile.mkdtemp(dir=current().blobs.folder.parent), "kernel.cu")
        source.write_text(generator.lib_code)
        source.with_suffix(".so").write_bytes(library)
        generator.srcpath, generator.libpath = str(source), str(source.with_suffix(".so"))

    templates = [Path(env.TILELANG_TEMPLATE_PATH), Path(env.CUTLASS_INCLUDE_DIR)]
    tilelang_build.through_cache(_key(generator), make, serve, templates)


def compile_for(target: str, code: str, configs: bytes) -> None:
    generator = LibraryGenerator(tvm.target.Target(msgspec.json.decode(target)))
    generator.lib_code, generator.pass_configs = code, msgspec.json.decode(configs)
    _link(generator)


@functools.wraps(_write_and_link)
def _compile_lib(generator: Any, *args: Any, **kwargs: Any) -> None:
    if generator.target.kind.name != "cuda":
        _write_and_link(generator, *args, **kwargs)
    elif current().is_rehearsal:
        if _key(generator):
            configs = msgspec.json.encode(plain(generator.pass_configs or {}))
            tilelang_build.lone_jobs.append((compile_for, str(generator.target), generator.lib_code, configs))
        generator.load_lib = lambda: mock.Mock(init=lambda: 0)
    elif current().stands_in:
        # Its launcher is linked to the driver.
        needs_gpu("it asks for the execution backend cython")
    else:
        _link(generator, *args, **kwargs)


def install() -> None:
    LibraryGenerator.compile_lib = _compile_lib
