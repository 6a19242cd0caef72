"""The backends by name: the built-in ones, and those of the entry-point group `kernel_golden.backends`."""

import itertools
import sys
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

from harness.backends.base import Backend, installed
from harness.backends.cute import Cute
from harness.backends.tilelang_c import TileLangC
from harness.backends.tilelang_cuda import TileLangCuda
from harness.backends.tilelang_cutedsl import TileLangCuteDsl
from harness.backends.torch import Torch
from harness.core import Target, blobs, errors, records
from harness.core import targets as core_targets
from harness.core.errors import GoldenError

DSL_MODULES = ("cutlass", "tilelang", "torch", "triton", "tvm")

# Backends that were written from the docs of 0.1.0 import these as `harness.targets` and so on.
for _module in (blobs, errors, records, core_targets):
    sys.modules[_module.__name__.replace(".core", "")] = _module
    setattr(sys.modules["harness"], _module.__name__.rpartition(".")[2], _module)


@cache
def _registry() -> dict[str, Backend]:
    classes = [TileLangCuda, TileLangCuteDsl, TileLangC, Cute, Torch]
    classes += [entry.load() for entry in entry_points(group="kernel_golden.backends")]
    for each, attribute in itertools.product(classes, ("name", "dsl", "packages")):
        if not getattr(each, attribute, None):
            raise GoldenError(f"the backend {each.__module__}.{each.__name__} must set `{attribute}`")
    return {each.name: each() for each in classes}


def names() -> list[str]:
    return list(_registry())


def get(name: str) -> Backend:
    return _registry()[name]


@cache
def versions(name: str, overlay: tuple[Path, ...] = ()) -> dict[str, str]:
    """Of a backend's packages, found without importing them."""
    return installed(*get(name).packages, overlay=overlay).versions


def matching(pattern: str) -> list[str]:
    found = [name for name in names() if fnmatchcase(name, pattern)]
    if not found:
        raise GoldenError(f"unknown backend {pattern!r}; choose from {', '.join(names())}")
    return found


def check_dsl(dsl: str) -> None:
    known = sorted({backend.dsl for backend in _registry().values()})
    if dsl not in known:
        raise GoldenError(f"unknown dsl {dsl!r}; choose from {', '.join(known)}")


def targets(backends: Iterable[str], archs: list[str]) -> list[Target]:
    """The pairs that exist."""
    pairs = (Target(name, arch) for name in backends for arch in archs)
    return [each for each in pairs if (get(each.backend).on_gpu if each.is_gpu else get(each.backend).on_cpu)]
