"""Where threads lie in a launch. They are numbered cluster by cluster, and then block by block."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from harness.numerics import Array

WARP = 32


def _along(number: Array, extents: tuple[int, ...], axis: int) -> Any:
    return number // math.prod(extents[:axis]) % extents[axis]


@dataclass(frozen=True)
class Grid:
    blocks: tuple[int, ...]
    block: tuple[int, ...]
    cluster: tuple[int, ...]

    @cached_property
    def block_threads(self) -> int:
        return math.prod(self.block)

    @cached_property
    def cluster_blocks(self) -> int:
        return math.prod(self.cluster)

    @property
    def cluster_threads(self) -> int:
        return self.cluster_blocks * self.block_threads

    @property
    def threads(self) -> int:
        return math.prod(self.blocks) * self.block_threads

    def special(self, name: str, threads: Array) -> Any:
        """The values of a special register, or None."""
        block, in_block = np.divmod(threads, self.block_threads)
        cluster, rank = np.divmod(block, self.cluster_blocks)
        clusters = tuple(a // b for a, b in zip(self.blocks, self.cluster, strict=True))
        kind, _, letter = name.partition(".")
        if letter in ("x", "y", "z"):
            axis = "xyz".index(letter)
            sizes = {"%ntid": self.block, "%nctaid": self.blocks, "%cluster_nctaid": self.cluster}
            places = {"%tid": (in_block, self.block), "%clusterid": (cluster, clusters)}
            sizes["%nclusterid"], places["%cluster_ctaid"] = clusters, (rank, self.cluster)
            if kind == "%ctaid":
                return _along(cluster, clusters, axis) * self.cluster[axis] + _along(rank, self.cluster, axis)
            if kind in sizes:
                return np.array([sizes[kind][axis]])
            return _along(*places[kind], axis) if kind in places else None
        own = 1 << in_block % WARP
        masks = {"eq": own, "lt": own - 1, "le": 2 * own - 1, "gt": -2 * own, "ge": -own}
        plain = {"%laneid": in_block % WARP, "%cluster_ctarank": rank, "WARP_SZ": np.array([WARP])}
        plain["%cluster_nctarank"] = np.array([self.cluster_blocks])
        return (plain | {f"%lanemask_{test}": mask for test, mask in masks.items()}).get(name)

    def describe(self, thread: int) -> str:
        def place(register: str, extents: tuple[int, ...]) -> str:
            used = max([1, *(axis + 1 for axis, extent in enumerate(extents) if extent > 1)])
            values = [self.special(f"{register}.{letter}", np.array([thread])) for letter in "xyz"[:used]]
            text = ", ".join(str(each[0]) for each in values if each is not None)
            return f"({text})" if used > 1 else text

        return f"thread {place('%tid', self.block)} of block {place('%ctaid', self.blocks)}"


class Batch:
    """Whole clusters that run side by side. Its arrays hold a value for each of its threads, counted from `first`.

    `is_cut_off` says that clusters may synchronise with each other, and that this is not followed.
    """

    def __init__(self, grid: Grid, first: int, count: int, *, is_cut_off: bool) -> None:
        self.grid, self.first, self.count, self.is_cut_off = grid, first, count, is_cut_off
        self.all = np.arange(count)
        self.block, self.in_block = np.divmod(self.all, grid.block_threads)
        self.lane = self.in_block % WARP
        self.rank = self.block % grid.cluster_blocks
        self.is_live = np.ones(count, bool)

    def of_block(self, block: int) -> Array:
        return self.all[block * self.grid.block_threads :][: self.grid.block_threads]

    def end(self, threads: Array) -> None:
        self.is_live[threads] = False
        vars(self).pop("live_lanes", None)

    @cached_property
    def live_lanes(self) -> Array:
        """For each thread, the mask of the lanes of its warp that have not ended."""
        return self.lanes_among(self.all, self.is_live)

    def lanes_among(self, threads: Array, holds: Array | bool = True) -> Array:
        """For each of these threads, the mask of those in its warp of which it `holds`."""
        lanes = self.lane[threads]
        warps = threads - lanes
        return np.asarray(np.bincount(warps, (1 << lanes) * holds)[warps], np.int64)


def grouped(keys: Array) -> Iterator[tuple[int, Array]]:
    """Each key, with the places that hold it."""
    order = np.argsort(keys, kind="stable")
    bounds = [0, *(np.flatnonzero(np.diff(keys[order])) + 1).tolist(), keys.size]
    for start, stop in zip(bounds, bounds[1:] if keys.size else (), strict=False):
        yield int(keys[order[start]]), order[start:stop]
