"""Catches the launches that other people's host code makes, and stands in for a GPU where there is none."""

import importlib
import os
import sys
from functools import partial

import wrapt

from harness.build import outside_files
from harness.intercept import failures
from harness.intercept.calls import Call, Interception, current, launch, needs_gpu

__all__ = ["Call", "Interception", "current", "install", "launch", "needs_gpu"]

# By the module whose import ends, ours that then has its `install()` called.
_ADAPTERS = {"torch": "torch", "tilelang": "tilelang", "triton": "triton", "cutlass": "cute"}


class _AsTileLangLoads:
    """It finds nothing. Any earlier, a conftest.py could still put another TileLang on the path."""

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name.startswith("tilelang."):
            outside_files.follow("tilelang-cuda")


def install(interception: Interception) -> None:
    """For the rest of this process. It imports no compiler, and takes hold of each as it is loaded."""
    Interception.active = interception
    os.environ["TILELANG_CACHE_DIR"] = interception.tilelang_cache
    if interception.stands_in:
        failures.install()
    sys.meta_path.insert(0, _AsTileLangLoads())
    for module, adapter in _ADAPTERS.items():
        wrapt.register_post_import_hook(partial(_adapt, adapter), module)


def _adapt(adapter: str, _module: object) -> None:
    importlib.import_module(f"harness.intercept.{adapter}").install()
