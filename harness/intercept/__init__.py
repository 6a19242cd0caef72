"""Catches the launches that other people's host code makes, and stands in for a GPU where there is none."""

import importlib
import os
from functools import partial

import wrapt

from harness.intercept import failures
from harness.intercept.calls import Call, Interception, current, launch, needs_gpu

__all__ = ["Call", "Interception", "current", "install", "launch", "needs_gpu"]

# By the module whose import ends, ours that then has its `install()` called.
_ADAPTERS = {"torch": "torch", "tilelang": "tilelang", "triton": "triton", "cutlass": "cute"}


def install(interception: Interception) -> None:
    """For the rest of this process. It imports no compiler, and takes hold of each as it is loaded."""
    Interception.active = interception
    os.environ["TILELANG_CACHE_DIR"] = interception.tilelang_cache
    if interception.stands_in:
        failures.install()
    for module, adapter in _ADAPTERS.items():
        wrapt.register_post_import_hook(partial(_adapt, adapter), module)


def _adapt(adapter: str, _module: object) -> None:
    importlib.import_module(f"harness.intercept.{adapter}").install()
