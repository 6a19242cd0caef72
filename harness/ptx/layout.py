"""Where each variable of a launch lies."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from harness.numerics import Array
from harness.ptx.errors import UnmodelledError
from harness.ptx.parser import Kernel, Variable
from harness.ptx.racy_reads import RacyReads
from harness.ptx.shadow import Shadow

# Each space is a window of the generic addresses. A cooperative launch gets a workspace from the driver.
LOCAL, CONSTANT, WORKSPACE, SHARED, GLOBAL = 1 << 28, 2 << 28, 3 << 28, 1 << 32, 1 << 40
# A shared address holds the rank of its block in the cluster. The driver keeps the first bytes for itself.
RANK_SHIFT, _FIRST_SHARED = 24, 1024
_LONGEST_SWIZZLE = 1024


@dataclass(frozen=True)
class Region:
    """`is_given` says that all its bytes hold values from the start, and `is_input` that nothing may change them."""

    name: str
    start: int
    size: int
    alignment: int = 1024
    is_given: bool = False
    is_input: bool = False

    @property
    def stop(self) -> int:
        return self.start + self.size


def _plain_name(symbol: str) -> str:
    name = symbol.partition("#")[0]
    return re.sub(r"^_ZZ.*E\d+(?=[A-Za-z_])|_[0-9a-f]{16}$", "", name)


def _placed(variables: Mapping[str, Variable]) -> dict[str, Region]:
    """Each has just the alignment that it asks for and a gap behind it, so that no luck hides a stray access."""
    regions, start = {}, 0
    for name, each in variables.items():
        step = each.alignment
        start += (step - start) % (2 * step)
        regions[name] = Region(_plain_name(name), start, each.size or 0, step)
        start = regions[name].stop + 16
    return regions


def _end(regions: Mapping[str, Region]) -> int:
    return max((-(-each.stop // 16) * 16 for each in regions.values()), default=0)


class Layout:
    """What all batches of a launch have in common. `block` is the global memory, and is changed in place."""

    def __init__(
        self, kernel: Kernel, block: Array, buffers: Sequence[Region], parameters: Sequence[bytes], dynamic_bytes: int
    ) -> None:
        if [each.size for each in kernel.parameters.values()] != [len(each) for each in parameters]:
            raise UnmodelledError("its parameters differ from those of its launch plan")
        spaces = {
            space: {name: each for name, each in kernel.variables.items() if each.space == space}
            for space in ("local", "const", "shared")
        }
        self.local = _placed(spaces["local"])
        self.constant = _placed(spaces["const"] | kernel.parameters)
        self.shared = _shared_regions(spaces["shared"], dynamic_bytes)
        self.frame_bytes, self.shared_bytes = _end(self.local), _end(self.shared)
        self.constants = np.zeros(_end(self.constant), np.uint8)
        contents = {name: each.content for name, each in spaces["const"].items()}
        for name, content in (contents | dict(zip(kernel.parameters, parameters, strict=True))).items():
            self.constants[self.constant[name].start :][: len(content)] = np.frombuffer(content, np.uint8)
        # What this run notes, and what earlier ones have.
        self.racy_reads: RacyReads = {}
        self.followed: RacyReads = {}
        # The global memory of the launches that may still be running when this one starts.
        self.unfinished: Sequence[Shadow] = ()
        self.buffers, self.block, self.workspace = buffers, Shadow(block), Shadow(np.zeros(16, np.uint8))


def _shared_regions(variables: dict[str, Variable], dynamic_bytes: int) -> dict[str, Region]:
    """Packed in order as ptxas does it, since TMA and swizzles rest on the low bits of an address.

    Each is then moved on by a multiple of the longest swizzle, to leave a gap in which a stray access is seen.
    """
    parts = {name: (each.size, each.alignment) for name, each in variables.items() if each.size is not None}
    dynamic = [name for name in variables if name not in parts]
    if dynamic:
        parts[dynamic[0]] = dynamic_bytes, max(16, *(variables[name].alignment for name in dynamic))
    regions, packed, free = {}, _FIRST_SHARED, _FIRST_SHARED
    for name, (size, alignment) in parts.items():
        packed += -packed % alignment
        regions[name] = Region(_plain_name(name), free + (packed - free) % max(_LONGEST_SWIZZLE, alignment), size)
        packed, free = packed + size, regions[name].stop + 16
    return regions | dict.fromkeys(dynamic, regions[dynamic[0]]) if dynamic else regions


def region_at(regions: Iterable[Region], offset: int) -> Region | None:
    """The nearest one."""
    return min(regions, key=lambda each: max(each.start - offset, offset + 1 - each.stop), default=None)


def place_among(regions: Iterable[Region], offset: int) -> str:
    region = region_at(regions, offset)
    return f"byte {offset - region.start:,} of {region.name}" if region else f"address {offset:#x}"


def outside(regions: Iterable[Region], offsets: Array, size: int) -> Array:
    inside = np.zeros(offsets.shape, bool)
    for each in regions:
        inside |= (each.start <= offsets) & (offsets <= each.stop - size)
    return np.flatnonzero(~inside)
