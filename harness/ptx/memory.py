"""The memory of a launch, with bounds checks and a watch for threads that communicate."""

from collections.abc import Iterator

import numpy as np

from harness.core.errors import CrashedError
from harness.numerics import Array
from harness.ptx.parser import Kernel, UnmodelledError

GLOBAL, _LOCAL, _VARIABLES, _PARAMETERS = 1 << 40, 1 << 28, 2 << 28, 3 << 28
_MAX_LOCAL_BYTES = 1 << 30


class Memory:
    """Each space is a window of one address range. `block` is the global memory, and is changed in place."""

    def __init__(self, kernel: Kernel, block: Array, parameters: list[bytes], threads: int) -> None:
        if list(kernel.parameters.values()) != [len(each) for each in parameters]:
            raise UnmodelledError("its parameters differ from those of its launch plan")
        self.symbols: dict[str, int] = {}
        self.reads_local = False
        variables = kernel.variables.items()
        own = {name: bytes(each.size) for name, each in variables if each.content is None}
        fixed = {name: each.content.ljust(each.size, b"\0") for name, each in variables if each.content is not None}
        self._frame = self._place(_LOCAL, own).size
        if self._frame * threads > _MAX_LOCAL_BYTES:
            raise UnmodelledError("it needs too much local memory")
        self._windows = {
            GLOBAL: block,
            _LOCAL: np.full(self._frame * threads, block[0], np.uint8),
            _VARIABLES: self._place(_VARIABLES, fixed),
            _PARAMETERS: self._place(_PARAMETERS, dict(zip(kernel.parameters, parameters, strict=True))),
        }
        self._accesses: list[tuple[Array, int, Array, bool]] = []

    def _place(self, base: int, contents: dict[str, bytes]) -> Array:
        data = b""
        for name, content in contents.items():
            self.symbols[name] = base + len(data)
            data += content + bytes(-len(content) % 16)
        return np.frombuffer(data, np.uint8)

    def _locate(self, addresses: Array, size: int, threads: Array, is_store: bool) -> tuple[Array, Array]:
        low, high = int(addresses.min()), int(addresses.max())
        base = max((each for each in self._windows if each <= low), default=GLOBAL)
        window = self._windows[base]
        if low < base or high + size > base + (self._frame if base == _LOCAL else window.size):
            if base <= low < base + window.size and any(each <= high for each in self._windows if each > base):
                raise UnmodelledError("one instruction reaches into several kinds of memory")
            raise CrashedError("illegal address")
        if int(np.bitwise_or.reduce(addresses)) % size:
            raise CrashedError("misaligned address")
        offsets = (addresses - np.uint64(base)).view(np.int64)
        if base == _LOCAL:
            self.reads_local = True
            return window, offsets + threads * self._frame
        if base == GLOBAL:
            self._accesses.append((offsets, size, threads, is_store))
        elif is_store:
            raise UnmodelledError("it writes to a variable of the module")
        return window, offsets

    def load(self, addresses: Array, width: int, count: int, threads: Array) -> list[Array]:
        """`count` consecutive unsigned values of `width` bytes for each thread."""
        window, offsets = self._locate(addresses, width * count, threads, is_store=False)
        words, first = window[: window.size // width * width].view(f"u{width}"), offsets // width
        return [words[first + lane] for lane in range(count)]

    def store(self, addresses: Array, values: list[Array], threads: Array) -> None:
        width = values[0].itemsize
        addresses = np.broadcast_to(addresses, threads.shape)
        window, offsets = self._locate(addresses, width * len(values), threads, is_store=True)
        words, first = window[: window.size // width * width].view(f"u{width}"), offsets // width
        for lane, value in enumerate(values):
            words[first + lane] = value

    def check_private(self) -> None:
        """No thread may have touched what another wrote: the order of threads would then matter."""
        stores = [each for each in self._accesses if each[3]]
        if not stores:
            return
        low, high = min(int(each[0].min()) for each in stores), max(int(each[0].max()) + each[1] for each in stores)
        loads = [each for each in self._accesses if not each[3]]
        near = stores + [each for each in loads if int(each[0].max()) + each[1] > low and int(each[0].min()) < high]
        grain = min(size for _, size, _, _ in near)
        owners = np.full(self._windows[GLOBAL].size // grain + 1, -1, np.int32)

        def grains(accesses: list[tuple[Array, int, Array, bool]]) -> Iterator[tuple[Array, Array]]:
            for offsets, size, threads, _ in accesses:
                yield from ((offsets // grain + step, threads) for step in range(size // grain))

        for places, threads in grains(stores):
            owners[places] = threads
        for places, threads in grains(near):
            if ((owners[places] != threads) & (owners[places] >= 0)).any():
                raise UnmodelledError("its threads communicate through global memory")
