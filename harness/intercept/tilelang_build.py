"""Serves the slow steps of `tilelang.compile` from the build cache. Importing this module imports TileLang.

All else runs as it does without us. So does a step itself, wherever it fails or is not known to give the same answer.
"""

import contextlib
import dataclasses
import functools
import logging
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import tilelang
import tvm_ffi
from tilelang import tvm
from tilelang.cache.kernel_cache import KernelCache

from harness import backends
from harness.backends import base, headers, units
from harness.backends.base import Compiled
from harness.backends.patches import watch
from harness.backends.tilelang_cuda import TileLangCuda
from harness.backends.tilelang_shared import allowed
from harness.backends.tilelang_shared.backend import plain
from harness.build import cache as build_cache
from harness.build import fingerprint, lowering, outside_files
from harness.build.development import settings_of_passes
from harness.build.fingerprint import compiler_settings
from harness.core import Outcome, Plan, Target, digest
from harness.core.cache import trim_after
from harness.core.errors import GoldenError, NoPlanError, UncheckedError
from harness.core.records import Code
from harness.core.targets import check_arch
from harness.intercept.calls import claimed, current, flagged
from harness.pool.process import Job
from harness.pool.worker import time_limit

NO_PATCHES = "(?!)"
_CALLBACK = "tilelang_callback_cuda_compile"
_KERNEL = re.compile(r'^extern "C" __global__ void (?:__launch_bounds__\([^)]*\) )?(\w+)\(', re.M)
# They ask the passes to print or to write.
_NOISY = re.compile(r"print|debug|dump|verbose|visualization|profile|DIFF|TRACE\b|TRACE_|PROFILE|VERBOSE|DIAGNOSTICS")
_OF_ITS_CACHE = r"tilelang\.env\.Environment\.TILELANG_DISABLE_CACHE\."
# Time in the passes is not lost to a rehearsal, so only a hang ends it.
_LOWERING_SECONDS = 120
_backend: TileLangCuda = backends.get("tilelang-cuda")  # type: ignore[assignment]
# Set while this thread is at work for us, and so may start compilers even in a rehearsal.
ours = threading.local()
_lock = threading.RLock()
# What a rehearsal has met, and not found in the cache.
pending: list[tuple[Target, lowering.Pending]] = []
# And what would build the kernels of other backends, which cannot be batched.
lone_jobs: list[Job] = []


@functools.cache
def toolchain() -> base.Toolchain:
    with _lock, flagged(ours, "work"):
        return _backend.start(Target(_backend.name, current().arch))


def _identity(tvm_target: Any, configs: dict[str, Any], *, allows: str) -> tuple[Target, str]:
    """Raises NoPlanError unless the toolchain and these settings decide all. It `allows` a pattern of patches."""
    try:
        arch = str(tvm_target.attrs.get("arch", ""))
        target = Target(_backend.name, check_arch(arch))
        is_plain = (
            tvm_target.kind.name == "cuda" and "cutedsl" not in tvm_target.keys and "code" not in tvm_target.attrs
        )
        if not (current().builds and is_plain and target.compiled_arch == arch):
            raise NoPlanError("it has another target")
        with _lock:
            identity, tools = lowering.identify(target, toolchain())
            patches = watch.look(_backend.modules, while_running=True)
    except (GoldenError, UncheckedError) as error:
        raise NoPlanError(str(error)) from None
    base.check_environment("TILELANG_|TL_|TVM_", allowed.SETTINGS)
    allowed.check("pass config", configs, allowed.PASS_CONFIGS)
    if any(os.environ.get(name) != value for name, value in tools.items()):
        raise NoPlanError("its tools have moved")
    if unknown := [path for path in patches if not re.match(f"{allows}|{_OF_ITS_CACHE}", path)]:
        raise NoPlanError(f"the project patches {min(unknown)}")
    if noisy := list(filter(_NOISY.search, [*configs, *compiler_settings()])):
        raise NoPlanError(f"it sets {noisy[0]}")
    return target, digest(identity, settings_of_passes(target.backend))


def identity_for(tvm_target: Any, configs: dict[str, Any] | None = None, *, allows: str = allowed.PATCHES) -> str:
    return _identity(tvm_target, configs or {}, allows=allows)[1]


@functools.cache
def toolkit_headers() -> str:
    """For a compile that lists none of its own."""
    return fingerprint.fingerprint([Path(tilelang.env.CUDA_HOME, "include")], {})


def through_cache(
    key: str | None, make: Callable[[], Path], serve: Callable[[bytes], None], reads: Sequence[Path] = ()
) -> None:
    """Either `make` writes a file, or `serve` gets what it once wrote. With no key, nothing is kept.

    The key was taken as the run began, so it does not hold once one of the folders that it `reads` is edited.
    """
    if key is None or not fingerprint.are_untouched(reads):
        make()
        return
    with claimed(key):
        if content := build_cache.load_bytes(key):
            serve(content)
            return
        content = make().read_bytes()
        if fingerprint.are_untouched(reads):
            build_cache.save_bytes(key, content)
            trim_after(len(content))


def _compiled(text: str, tvm_target: Any, given: Any) -> Compiled | None:
    """None in a rehearsal, where it is yet to be compiled."""
    configs = plain(given or {})
    target = _identity(tvm_target, configs, allows=allowed.PATCHES)[0]
    if configs.get("tl.cuda_compiler", "nvcc") != "nvcc":
        raise NoPlanError("it asks for another compiler than nvcc")
    entries, options = tuple(sorted(set(_KERNEL.findall(text)))), msgspec.json.encode(configs, order="deterministic")
    source = units.split(text, r'^extern "C" __global__', entries, options.decode())
    if not (entries and source.cacheable) or text.count("__global__") != len(_KERNEL.findall(text)):
        raise NoPlanError("its source has an unknown form")
    with flagged(ours, "work"):
        key = (waiting := lowering.Pending.of(Plan((), ()), source, target)).key
    if (found := _kept(key, target)) is None:
        if current().is_rehearsal:
            pending.append((target, waiting))
            return None
        found = compile_batch(lowering.Batch(target, waiting.settings, {key: source})).settled[key]
    if not isinstance(found, Compiled):
        raise NoPlanError("it does not compile")
    if found.includes and not headers.are_untouched(found.includes, current().blobs):
        raise NoPlanError("a header has changed during the run")
    return found


def _own_key(key: str) -> str:
    return digest(key, "under its own names")


def _kept(key: str, target: Target) -> Compiled | Outcome | None:
    keys = _own_key(key), _own_key(lowering.refusal_key(target, key))
    found = next(filter(None, (build_cache.load(each, current().blobs) for each in keys)), None)
    return found if isinstance(found, Compiled | Outcome) else None


def compile_batch(batch: lowering.Batch) -> lowering.Attempt:
    """Leaves out what another process has compiled meanwhile."""
    lowering.identify(batch.target, toolchain())
    with contextlib.ExitStack() as claims:
        for key in sorted(batch.sources):
            claims.enter_context(claimed(key))
        kept = {key: found for key in batch.sources if (found := _kept(key, batch.target))}
        if not (rest := {key: source for key, source in batch.sources.items() if key not in kept}):
            return lowering.Attempt(kept, [])
        attempt = _compile_each(dataclasses.replace(batch, sources=rest))
    return lowering.Attempt(kept | attempt.settled, attempt.suspects)


def _compile_each(batch: lowering.Batch) -> lowering.Attempt:
    """TileLang loads a kernel by name from a module of its own, so each is assembled again, out of the batch's PTX."""
    blobs = current().blobs
    with flagged(ours, "work"):
        # Other threads may be compiling, so the environment is left alone where it can be.
        is_as_now = dict(batch.settings) == compiler_settings()
        attempt = lowering.compile_sources(batch, blobs) if is_as_now else lowering.compile_batch(batch, blobs)
        settled, suspects = dict(attempt.settled), list(attempt.suspects)
        compiled = {key: each for key, each in settled.items() if isinstance(each, Compiled)}
        for key, alone in _backend.taken_apart(compiled, batch.sources, batch.target, blobs).items():
            if alone is None and len(batch.sources) > 1:
                suspects.append(key)
                del settled[key]
            else:
                settled[key] = alone or Outcome("unchecked", "it cannot be assembled by itself")
                kept_as = key if alone else lowering.refusal_key(batch.target, key)
                build_cache.save(_own_key(kept_as), settled[key], blobs)
    for key in (lowering.refusal_key(batch.target, key) for key in settled if key not in compiled):
        # A refusal that was kept.
        if isinstance(refusal := build_cache.load(key, blobs), Outcome):
            build_cache.save(_own_key(key), refusal, blobs)
    return lowering.Attempt(settled, suspects)


def _with_cache(original: Callable[..., Any], note: Callable[[Code | str], None]) -> Callable[..., Any]:
    def compile(text: str, tvm_target: Any, configs: Any = None) -> Any:
        found = None
        if not getattr(ours, "work", False):
            try:
                found = _compiled(str(text), tvm_target, configs)
            except NoPlanError as reason:
                note(str(reason))
            if current().is_rehearsal:
                return bytearray(b"rehearsal")
        if found is None:
            return original(text, tvm_target, configs)
        note(found.code)
        return bytearray(current().blobs.get(found.code.binary))

    return compile


@contextlib.contextmanager
def _listening() -> Iterator[list[object]]:
    """Fills the list if anything is printed, logged or warned of. Only a rehearsal's output is sure to go to files."""
    heard, handler = list[object](), logging.Handler()
    handler.emit = heard.append  # type: ignore[assignment,method-assign]
    loggers, streams = [logging.getLogger(), logging.getLogger("tilelang")], (sys.stdout, sys.stderr)

    def written() -> list[int]:
        return [*(each.flush() or each.tell() for each in streams), *(os.fstat(each).st_size for each in (1, 2))]

    before = written()
    for logger in loggers:
        logger.addHandler(handler)
    try:
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            yield heard
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
    heard += [*warned, *["output"] * (written() != before)]


def _with_passes_cached(lower: Callable[..., Any], is_compiling: Callable[[], bool]) -> Callable[..., Any]:
    """Only where TileLang's own cache would be free to skip them too."""
    engine = sys.modules[lower.__module__]

    @functools.wraps(lower)
    def lowered(function: Any, context: Any, runtime_only: bool = False) -> Any:
        passes = tvm.transform.PassContext.current()
        try:
            if not (is_compiling() and may_skip_steps()) or passes.instruments:
                raise NoPlanError("its passes must run")
            # The other launchers find the parameters in the lowered code by identity.
            if context.execution_backend.name != _backend.execution_backends[0]:
                raise NoPlanError("it asks for another execution backend")
            configs = plain(passes.config)
            identity = _identity(context.target, configs, allows=NO_PATCHES)[1]
        except NoPlanError:
            return lower(function, context, runtime_only)
        settings = configs, str(context.target), str(context.target_host), context.execution_backend.name
        key = digest(identity, tvm.ir.save_json(function).encode(), *settings)
        if (stored := build_cache.load_bytes(outside_files.key_to_load(key))) is not None:
            return (
                *tvm.ir.load_json(stored.decode()),
                engine.extrac_params(function),
                context.target,
                context.target_host,
            )
        if not current().is_rehearsal:
            return lower(function, context, runtime_only)
        # Raises FileExistsError, and so ends this test's rehearsal, if another has come to the same kernel first.
        (current().blobs.folder.parent / f"lowering-{key}").touch(exist_ok=False)
        with _listening() as heard, time_limit(_LOWERING_SECONDS):
            made = lower(function, context, runtime_only)
        watch.accept(_backend.modules, {})
        if not heard:
            build_cache.save_bytes(
                outside_files.key_to_save(key, toolchain()), tvm.ir.save_json(list(made[:2])).encode()
            )
        return made

    return lowered


def may_skip_steps() -> bool:
    return current().runs_cases or (_has_our_cache() and bool(tilelang.env.is_cache_enabled()))


def _has_our_cache() -> bool:
    """A test that names a folder for TileLang's cache is about that cache."""
    return bool(current().tilelang_cache == tilelang.env.TILELANG_CACHE_DIR)


def _without_saving(save: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(save)
    def saved(cache: Any, key: str, kernel: Any, *args: Any, **kwargs: Any) -> None:
        is_served = _has_our_cache() and kernel.execution_backend == _backend.execution_backends[0]
        if not (is_served or current().is_rehearsal):
            save(cache, key, kernel, *args, **kwargs)

    return saved


def install(note: Callable[[Code | str], None], is_compiling: Callable[[], bool]) -> None:
    """`note` is told of the code that each compile gets, or why it has none."""
    tvm_ffi.register_global_func(_CALLBACK, _with_cache(tvm.get_global_func(_CALLBACK), note), override=True)
    KernelCache._save_kernel_to_disk = _without_saving(KernelCache._save_kernel_to_disk)
    engine: Any = sys.modules["tilelang.engine.lower"]
    if hasattr(engine, "lower_with_context"):
        engine.lower_to_host_device_ir = _with_passes_cached(engine.lower_to_host_device_ir, is_compiling)
