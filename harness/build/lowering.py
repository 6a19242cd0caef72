"""The jobs of a build worker."""

import re
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from harness import backends
from harness.backends.base import Compiled, Lowered, Source, Toolchain
from harness.blobs import Blobs
from harness.build import cache as build_cache
from harness.build.fingerprint import fingerprint
from harness.declare.given import Inputs
from harness.declare.project import Address
from harness.errors import CrashedError, GoldenError, NoPlanError, RefusedError
from harness.records import Native, Outcome, Plan, Program, digest
from harness.targets import Target
from harness.workers import attempt, outcome_of, started, time_limit
from harness.workspace import Workspace, request_for


@dataclass(frozen=True)
class Pending:
    """A plan whose source, known as `key`, is still to be compiled."""

    plan: Plan
    key: str
    source: Source


@dataclass(frozen=True)
class Prepared:
    inputs: str
    toolchain: dict[str, str]
    value: Program | Pending | Native | Outcome
    was_cached: bool = True


def prepare(workspace: Workspace, address: Address, variant: str) -> Prepared | Outcome:
    """Trace one variant, and lower it unless the cache has it."""
    toolchain = started(address[3])
    if not isinstance(toolchain, Toolchain):
        return toolchain
    cell, blobs = workspace.cell(address), workspace.blobs
    inputs = _put(cell.inputs, blobs)
    backend, identity = backends.get(cell.target.backend), _identity(cell.target)
    was_cached = True

    def build() -> Program | Pending | Native | Outcome:
        nonlocal was_cached
        try:
            traced = backend.trace(request_for(cell, variant))
            key = traced.key and digest(identity, traced.key)
            lowered = build_cache.load(key, blobs) if key else None
            if lowered is None:
                was_cached = False
                try:
                    lowered = traced.lower(blobs)
                except RefusedError as refusal:
                    lowered = outcome_of(refusal)
                if key:
                    build_cache.save(key, lowered, blobs)
        except NoPlanError as reason:
            return Native(str(reason))
        return _with_code(lowered, identity, blobs) if isinstance(lowered, Lowered) else lowered  # type: ignore[return-value]

    with time_limit(workspace.compile_timeout):
        value = attempt(build)
    return Prepared(inputs, toolchain.versions, value, was_cached)


def _with_code(lowered: Lowered, identity: str, blobs: Blobs) -> Program | Pending | Outcome:
    if isinstance(lowered.unit, Compiled):
        return Program(lowered.unit.code, lowered.plan)
    # A user's own headers may be named relative to the working folder.
    key = digest(identity, lowered.unit, _reads_toolchain_only(lowered.unit) or str(Path.cwd()))
    found = build_cache.load(key, blobs) if lowered.unit.cacheable else None
    if isinstance(found, Compiled):
        return Program(found.code, lowered.plan)
    return found if isinstance(found, Outcome) else Pending(lowered.plan, key, lowered.unit)


@lru_cache(4)
def _put(inputs: Inputs, blobs: Blobs) -> str:
    return blobs.put_tensors(inputs.tensors)


@cache
def _identity(target: Target) -> str:
    toolchain = started(target)
    assert isinstance(toolchain, Toolchain)
    return digest(str(target), fingerprint(toolchain.paths, toolchain.versions))


def compile_batch(
    workspace: Workspace, target: Target, sources: dict[str, Source]
) -> dict[str, Compiled | Outcome | None]:
    """None marks a kernel to compile alone. One that is left out is not at fault, as far as is known."""
    started(target)
    blobs = workspace.blobs
    try:
        with time_limit(workspace.compile_timeout):
            compiled = backends.get(target.backend).compile(sources, target, blobs)
    except (RefusedError, CrashedError, GoldenError) as error:
        if len(sources) > 1:
            return dict.fromkeys(_blamed(str(error), sources))
        ((key, source),) = sources.items()
        if isinstance(error, RefusedError) and source.cacheable and _reads_toolchain_only(source):
            build_cache.save(key, outcome_of(error), blobs)
        return {key: outcome_of(error)}
    for key in (key for key in compiled if sources[key].cacheable):
        build_cache.save(key, compiled[key], blobs)
    return {key: compiled.get(key) for key in sources}


def _blamed(message: str, sources: dict[str, Source]) -> list[str]:
    without_warnings = re.sub(r"(?ms)^[^\n]*\bwarning\b.*?(?=^\S|\Z)", "", message)
    return [key for key in sources if key in without_warnings]


def _reads_toolchain_only(source: Source) -> bool:
    """A failed compile lists no headers, so a refusal that a user's own header may have caused is not kept."""
    text = source.preamble + source.body
    return "-I" not in source.options and "-include" not in source.options and not re.search(r'include\s*("|</)', text)
