"""What stands in for tensors that are too large to commit: a digest of each block, and a sample."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import xxhash

from harness.core.records import Record
from harness.numerics import Array
from harness.numerics.formats import dtype_named

# Tensors of no more bytes than this are always stored whole.
ALWAYS_WHOLE = 512 << 10
# For all the tensors of a file together. They are part of the format.
_BLOCKS, _SAMPLES = 1024, 4096


class Layout(Record, frozen=True):
    dtype: str
    shape: tuple[int, ...]
    packed: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def zeros(self) -> Array:
        """They take no memory."""
        return np.broadcast_to(np.zeros((), dtype_named(self.dtype)), self.shape)


@dataclass(frozen=True)
class Abridged:
    """`stored` has `NAME.digests` and `NAME.sample` for each of the `layouts`. For inputs it is empty."""

    layouts: dict[str, Layout]
    stored: dict[str, Array]

    @classmethod
    def of(cls, tensors: Mapping[str, Array], *, with_values: bool = True) -> "Abridged":
        made = cls({name: Layout(each.dtype.name, each.shape) for name, each in tensors.items()}, {})
        for name, array in tensors.items() if with_values else ():
            flat, size = np.ascontiguousarray(array).reshape(-1), made.block_size(name)
            blocks = (flat[start : start + size].view(np.uint8) for start in range(0, flat.size, size))
            made.stored[f"{name}.digests"] = np.array(
                [xxhash.xxh3_64_intdigest(each.data) for each in blocks], np.uint64
            )
            made.stored[f"{name}.sample"] = flat[made.positions(name)]
        return made

    def digests(self, name: str) -> Array:
        return self.stored[f"{name}.digests"]

    def sample(self, name: str) -> Array:
        return self.stored[f"{name}.sample"]

    def _share(self, count: int) -> int:
        return max(1, -(-sum(each.size for each in self.layouts.values()) // count))

    def block_size(self, name: str) -> int:
        """In elements: whole rows, where a row is no longer."""
        size, row = self._share(_BLOCKS), max((1, *self.layouts[name].shape[-1:]))
        return size if row > size else -(-size // row) * row

    def positions(self, name: str) -> Array:
        """One in each of some equal stretches, at a place of its own, or a few columns would be all that is seen."""
        step, size = self._share(_SAMPLES), self.layouts[name].size
        index = np.arange(-(-size // step), dtype=np.int64)
        return np.asarray(index * step + index * 1000003 % np.minimum(step, size - index * step))
