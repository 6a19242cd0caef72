"""The local cache's folder, and its size limit."""

import contextlib
import os
from pathlib import Path

import platformdirs

from harness.core.settings import positive

# This process trims after its first write.
_untrimmed = float("inf")


def cache_folder() -> Path:
    return Path(os.environ.get("GOLDEN_CACHE") or platformdirs.user_cache_dir("kernel-golden")).absolute()


def cache_limit() -> int:
    return int(positive("GOLDEN_CACHE_MB", os.environ.get("GOLDEN_CACHE_MB", "4096")) * 2**20)


def trim_after(written: int) -> None:
    """Looking at every file takes longer than writing one, so it waits until they add up."""
    global _untrimmed
    _untrimmed += written
    if _untrimmed > cache_limit() / 64:
        _untrimmed = 0
        trim()


def trim() -> None:
    """Drop what was used longest ago, down to the size limit."""
    files = []
    for folder in cache_folder().glob("*"):
        for each in os.scandir(folder) if folder.name in ("entries", "blobs", "trees", "whole") else ():
            with contextlib.suppress(FileNotFoundError):
                files.append((each.stat().st_mtime, each.stat().st_blocks * 512, each.path))
    excess = sum(size for _, size, _ in files) - cache_limit()
    for _, size, path in sorted(files):
        if excess <= 0:
            break
        excess -= size
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)  # noqa: PTH108
