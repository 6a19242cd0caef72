"""The jobs of a build worker."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from unittest import mock

from harness import backends
from harness.backends.base import Compiled, HandedOn, Lowered, Request, Source, Toolchain
from harness.backends.patches import watch
from harness.build import cache as build_cache
from harness.build import outside_files
from harness.build.development import outside_modules, settings_of_passes
from harness.build.fingerprint import compiler_settings, fingerprint
from harness.core import Blobs, Cell, Inputs, Native, Outcome, Plan, Program, Target, digest
from harness.core.errors import CrashedError, GoldenError, NoPlanError, RefusedError
from harness.pool.worker import attempt, outcome_of

# They choose the tools, which a backend finds once, as it starts.
_TOOL_SETTINGS = ("CC", "CXX", "CUDA_HOME", "CUDA_PATH", "PATH", "TL_CUTLASS_PATH", "TL_TEMPLATE_PATH")
_HEADER_SETTINGS = ("CPATH", "CPLUS_INCLUDE_PATH", "INCLUDES", "SYSTEM_INCLUDES")
_identities: dict[Target, tuple[str, dict[str, str | None]]] = {}


@dataclass(frozen=True)
class Pending:
    """A plan whose source, known as `key`, is still to be compiled, under the environment variables in `settings`.

    `compiler` is equal for sources whose options come to the same command.
    """

    plan: Plan
    key: str
    source: Source
    settings: tuple[tuple[str, str], ...]
    compiler: str

    @classmethod
    def of(cls, plan: Plan, source: Source, target: Target) -> "Pending":
        """Its key leaves out the passes, so that an edit to them compiles only the sources that it changes."""
        settings = tuple(sorted(compiler_settings().items()))
        compiler = _compiler(target, source.options, settings)
        # A user's own headers may be named relative to the working folder.
        key = digest(compiler, source, reads_toolchain_only(source) or str(Path.cwd()))
        return cls(plan, key, source, settings, compiler)


@dataclass(frozen=True)
class Prepared:
    """`keys` are those of the cache's entries that give the value, once it is compiled."""

    inputs: str
    toolchain: dict[str, str]
    value: Program | Pending | Native | Outcome
    was_cached: bool = True
    keys: tuple[str, ...] = ()


@dataclass(frozen=True)
class Batch:
    """Sources, by key, for one call of the compiler."""

    target: Target
    settings: tuple[tuple[str, str], ...]
    sources: dict[str, Source]

    @property
    def size(self) -> int:
        return sum(len(each.body) for each in self.sources.values())


@dataclass(frozen=True)
class Attempt:
    """What a batch has settled, and the `suspects` to compile alone. The rest are not known to be at fault."""

    settled: dict[str, Compiled | Outcome]
    suspects: list[str]


def prepare(
    cell: Cell, toolchain: Toolchain, look: Callable[[], Iterable[str]], variant: str, blobs: Blobs
) -> Prepared:
    """Trace one variant, and lower it unless the cache has it. `look` gives the paths of the patches in force."""
    inputs = _put(cell.inputs, blobs)
    built: Prepared | Native | Outcome = attempt(_build, cell, toolchain, look, variant, inputs, blobs)
    return built if isinstance(built, Prepared) else Prepared(inputs, toolchain.versions, built)


def _build(
    cell: Cell, toolchain: Toolchain, look: Callable[[], Iterable[str]], variant: str, inputs: str, blobs: Blobs
) -> Prepared | Native:
    backend, (identity, tools) = backends.get(cell.target.backend), identify(cell.target, toolchain)
    try:
        traced = backend.trace(Request.of(cell, variant))
    except NoPlanError as reason:
        return Native(str(reason))
    patches = [path for path in look() if path.partition(".")[0] in backend.modules]
    if unknown := [path for path in patches if not re.match(backend.traced_patches, path)]:
        return Native(f"the project patches {min(unknown)}")
    if moved := [name for name, value in tools.items() if os.environ.get(name) != value]:
        return Native(f"its builder or a fixture sets {moved[0]}")

    identity = digest(identity, settings_of_passes(backend.name))
    # What a patch does may rest on anything. Only the compile of the source that comes of it can be found again.
    is_keyed = traced.key is not None and all(re.match(backend.keyed_patches, path) for path in patches)
    key = digest(identity, traced.key) if is_keyed else None
    found = build_cache.load(outside_files.key_to_load(key), blobs) if key else None
    if (lowered := found) is None:
        made = _unless_refused(traced.lower, blobs)
        if isinstance(made, HandedOn):
            made = _unless_refused(made.compile) if patches else _handed_on(made, cell.target, toolchain, blobs)
        lowered = made
        if not patches:
            watch.accept(backend.modules, {})
        if key:
            build_cache.save(outside_files.key_to_save(key, toolchain), lowered, blobs)
    assert not isinstance(lowered, Compiled)
    pending, code_keys = None, list[str]()
    if isinstance(lowered, Lowered) and isinstance(source := lowered.unit, Source):
        pending = Pending.of(lowered.plan, source, cell.target)
        code_keys += [pending.key, refusal_key(cell.target, pending.key)] if source.cacheable else []
    value = _with_code(lowered, code_keys, blobs) or pending
    assert value is not None
    keys = (key, *code_keys) if key else ()
    return Prepared(inputs, toolchain.versions, value, was_cached=found is not None, keys=keys)


def from_cache(keys: Sequence[str], blobs: Blobs) -> Program | Native | Outcome | None:
    """The value of a Prepared with these keys."""
    lowered = build_cache.load(outside_files.key_to_load(keys[0]), blobs)
    return None if lowered is None or isinstance(lowered, Compiled) else _with_code(lowered, keys[1:], blobs)


def _handed_on(step: HandedOn, target: Target, toolchain: Toolchain, blobs: Blobs) -> Lowered | Native | Outcome:
    """Many kernels come to the same code, and an edit to the first compiler's passes leaves most of it as it was."""
    reads = step.reads or toolchain
    compiler = _second_compiler(target, tuple(reads.paths), tuple(reads.versions.items()))
    key = digest(compiler, settings_of_passes(target.backend), step.key)
    if isinstance(found := build_cache.load(outside_files.key_to_load(key), blobs), Lowered | Native | Outcome):
        outside_files.count_as_opened(key)
        return found
    made = _unless_refused(step.compile)
    build_cache.save(outside_files.key_to_save(key, toolchain), made, blobs)
    return made


@cache
def _second_compiler(target: Target, paths: tuple[Path, ...], versions: tuple[tuple[str, str], ...]) -> str:
    return digest(str(target), fingerprint([*paths, *outside_modules(target.backend)], dict(versions)))


def _unless_refused[T](step: Callable[..., T], *arguments: object) -> T | Native | Outcome:
    try:
        return step(*arguments)
    except RefusedError as refusal:
        return outcome_of(refusal)
    except NoPlanError as reason:
        return Native(str(reason))


def _with_code(
    lowered: Lowered | Native | Outcome, code_keys: Sequence[str], blobs: Blobs
) -> Program | Native | Outcome | None:
    """None for a source that none of these keys finds."""
    if not isinstance(lowered, Lowered):
        return lowered
    found = (build_cache.load(key, blobs) for key in code_keys)
    unit = lowered.unit if isinstance(lowered.unit, Compiled) else next(filter(None, found), None)
    if isinstance(unit, Compiled):
        return Program(unit.code, lowered.plan)
    return unit if isinstance(unit, Outcome) else None


def refusal_key(target: Target, key: str) -> str:
    """A failed compile lists no headers, so its key has the whole toolchain."""
    return digest(key, _identities[target][0])


@cache
def _compiler(target: Target, options: str, settings: tuple[tuple[str, str], ...]) -> str:
    found = backends.get(target.backend).compiler(options, target)
    reads = fingerprint(found.paths, found.versions) if found else digest(_identities[target][0], options)
    return digest(str(target), reads, settings)


@lru_cache(4)
def _put(inputs: Inputs, blobs: Blobs) -> str:
    return blobs.put_tensors(inputs.tensors)


def identify(target: Target, toolchain: Toolchain) -> tuple[str, dict[str, str | None]]:
    """A digest of the toolchain, and the settings under which it was found. Call it first as the toolchain starts."""
    if target not in _identities:
        tools = {name: os.environ.get(name) for name in _TOOL_SETTINGS if name in os.environ or name[:3] != "TL_"}
        content = fingerprint([*toolchain.paths, *outside_modules(target.backend)], toolchain.versions)
        _identities[target] = digest(str(target), content), tools
    return _identities[target]


def compile_batch(batch: Batch, blobs: Blobs) -> Attempt:
    with mock.patch.dict(os.environ):
        for name in compiler_settings():
            del os.environ[name]
        os.environ.update(batch.settings)
        return compile_sources(batch, blobs)


def compile_sources(batch: Batch, blobs: Blobs) -> Attempt:
    """Under the environment as it is."""
    target, sources = batch.target, batch.sources
    try:
        compiled = backends.get(target.backend).compile(sources, target, blobs)
    except (RefusedError, CrashedError, GoldenError) as error:
        if len(sources) > 1:
            return Attempt({}, _blamed(str(error), sources))
        ((key, source),) = sources.items()
        if isinstance(error, RefusedError) and source.cacheable and reads_toolchain_only(source):
            build_cache.save(refusal_key(target, key), outcome_of(error), blobs)
        return Attempt({key: outcome_of(error)}, [])
    for key in (key for key in compiled if sources[key].cacheable):
        build_cache.save(key, compiled[key], blobs)
    return Attempt(dict(compiled), [key for key in sources if key not in compiled])


def _blamed(message: str, sources: dict[str, Source]) -> list[str]:
    without_warnings = re.sub(r"(?ms)^[^\n]*\bwarning\b.*?(?=^\S|\Z)", "", message)
    return [key for key in sources if key in without_warnings]


def reads_toolchain_only(source: Source) -> bool:
    """Only then can a compile that lists no headers, such as a failed one, be kept."""
    flags = " ".join([source.options, *(os.environ.get(f"NVCC_{end}_FLAGS", "") for end in ("PREPEND", "APPEND"))])
    names_files = re.search(r"-I|-i[a-z]|-include|/", flags) or any(map(os.environ.get, _HEADER_SETTINGS))
    return not names_files and not re.search(r'include\s*\(?\s*("|</)', source.preamble + source.body)
