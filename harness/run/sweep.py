"""Runs a kernel over all 2^32 inputs, a chunk at a time, and reduces its output on the device."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from cuda.bindings import driver

from harness.core import Blobs, Buffer, Launch, Outcome, Plan, Tensors, sweeps
from harness.core.buffers import POISONS, byte_span
from harness.core.errors import GoldenError
from harness.core.inputs import output_name
from harness.core.records import Scalar
from harness.numerics import Array, format_of, from_codes
from harness.run import arena, cuda

_CHUNK = sweeps.CHUNK
_CHUNKS = sweeps.TOTAL // _CHUNK
_MOST_RUNS = 1 << 18
_ROUNDS = 16
_THREAD_BYTES, _THREADS = 16, 256


@cache
def _helpers(bits: int) -> dict[str, Any]:
    # PTX opens its vectors with "{%", so statements are whole lines instead.
    jinja = jinja2.Environment(block_start_string="<?", block_end_string="?>", line_statement_prefix="#")
    template = jinja.from_string(Path(__file__).with_suffix(".ptx").read_text())
    module = cuda.load_ptx(template.render(bits=bits, most_runs=_MOST_RUNS, rounds=_ROUNDS, block=sweeps.BLOCK))
    return {name: cuda.function(module, name) for name in ("fill", "runs", "sum", "gather")}


def observe(plan: Plan, functions: list[Any], blobs: Blobs, block: int | None) -> Outcome:
    """Each input is run once: its output starts as poison, which the reference or the golden then rejects."""
    sweep = _Sweep(plan, functions)
    if block is not None:
        stored = sweep.one_block(block)
    else:
        runs = sweep.as_runs() if sweeps.keeps_runs(sweep.sources, sweep.output.dtype) else None
        stored = runs or sweep.as_digests()
    stray = sweep.stray_write()
    return Outcome("overran", stray) if stray else Outcome("bits", bits=blobs.put_tensors(stored))


class _Sweep:
    def __init__(self, plan: Plan, functions: list[Any]) -> None:
        self._plan, self._functions = plan, functions
        self._inputs = [index for index, each in enumerate(plan.buffers) if each.role == "sweep"]
        others = [each for each in plan.buffers if each.role not in ("sweep", "scratch")]
        if [(each.role, each.shape, format_of(each.dtype).bits >= 8) for each in others] != [("out", (_CHUNK,), True)]:
            raise GoldenError("an exhaustive kernel takes the swept inputs and one output of their shape, of 8+ bits")
        self.output, self.sources = others[0], [plan.buffers[index].dtype for index in self._inputs]
        self._width = format_of(self.output.dtype).bits // 8
        self._offsets, size = arena.layout([*plan.buffers, Buffer("scratch", "uint64", (_MOST_RUNS + 1,))])
        base = cuda.reserve(size)
        *self._addresses, self._work = (base + offset for offset in self._offsets)
        self._out = self._addresses[plan.buffers.index(self.output)]
        pairs = zip(plan.buffers, self._addresses, strict=True)
        self._guards = [start for each, at in pairs for start in (at - arena.GUARD, at + byte_span(each))]
        for guard in self._guards:
            _set(guard, POISONS[0], arena.GUARD)

    def _help(self, name: str, blocks: int, *values: int, threads: int = _THREADS) -> None:
        arguments = tuple(Scalar("uint64", each) for each in values)
        cuda.launch(_helpers(8 * self._width)[name], Launch(0, arguments, (blocks, 1, 1), (threads, 1, 1)), [])

    def _compute(self, chunk: int) -> None:
        is_pair = len(self._inputs) == 2
        for index, shift in zip(self._inputs, (16, 0) if is_pair else (0,), strict=True):
            blocks = byte_span(self._plan.buffers[index]) // _THREAD_BYTES // _THREADS
            self._help("fill", blocks, self._addresses[index], chunk * _CHUNK, is_pair, shift)
        _set(self._out, POISONS[0], _CHUNK * self._width)
        for each in self._plan.launches:
            cuda.launch(self._functions[each.entry], each, self._addresses)

    def _over_chunks(self, reduce: Callable[[int], None]) -> None:
        for chunk in range(_CHUNKS):
            self._compute(chunk)
            reduce(chunk)

    @property
    def _blocks(self) -> int:
        return _CHUNK * self._width // _THREAD_BYTES // _THREADS

    def as_runs(self) -> Tensors | None:
        """None if there are too many, as when a kernel is far from a cast."""
        _set(self._work, 0, 8)
        self._over_chunks(lambda chunk: self._help("runs", self._blocks, self._out, chunk * _CHUNK, self._work))
        count = int(_fetch(self._work, 1, np.uint32)[0])
        if count > _MOST_RUNS:
            return None
        pairs = _fetch(self._work + 8, count, np.uint64)
        pairs = np.sort(pairs << np.uint64(32) | pairs >> np.uint64(32))
        starts, values = (pairs >> np.uint64(32)).astype(np.uint32), pairs.astype(f"u{self._width}")
        # Each chunk starts a run of its own, which may only go on with the last.
        new = np.concatenate([[True], values[1:] != values[:-1]])
        return {sweeps.STARTS: starts[new], output_name(0): from_codes(values[new], self.output.dtype)}

    def as_digests(self) -> Tensors:
        count, probes = sweeps.TOTAL // sweeps.BLOCK, sweeps.PROBES
        values = self._work + 8 * count
        indexes, within = values + 8 * probes.size, probes % np.uint32(_CHUNK)
        _set(self._work, 0, 8 * count)
        cuda.checked(driver.cuMemcpyHtoD(indexes, within.ctypes.data, within.nbytes))

        def reduce(chunk: int) -> None:
            self._help("sum", self._blocks // _ROUNDS, self._out, self._work + 8 * chunk * count // _CHUNKS)
            (mine,) = np.nonzero(probes // np.uint32(_CHUNK) == chunk)
            first = int(mine[0])
            self._help("gather", mine.size, self._out, indexes + 4 * first, values + self._width * first, threads=1)

        self._over_chunks(reduce)
        digests = _fetch(self._work, count, np.uint64)
        return {sweeps.DIGESTS: digests, output_name(0): self._outputs(values, probes.size)}

    def one_block(self, block: int) -> Tensors:
        chunk, within = divmod(block, _CHUNK // sweeps.BLOCK)
        start = self._out + within * sweeps.BLOCK * self._width
        self._compute(chunk)
        _set(self._work, 0, 8)
        self._help("sum", self._blocks * sweeps.BLOCK // _CHUNK // _ROUNDS, start, self._work)
        return {sweeps.DIGESTS: _fetch(self._work, 1, np.uint64), output_name(0): self._outputs(start, sweeps.BLOCK)}

    def _outputs(self, address: int, count: int) -> Array:
        return _fetch(address, count, format_of(self.output.dtype).dtype)

    def stray_write(self) -> str | None:
        for guard in self._guards:
            if (touched := _fetch(guard, arena.GUARD, np.uint8) != POISONS[0]).any():
                position = guard - self._addresses[0] + self._offsets[0] + int(np.argmax(touched))
                return arena.describe_stray_write(position, self._plan.buffers, self._offsets[:-1])
        return None


def _set(address: int, byte: int, size: int) -> None:
    cuda.checked(driver.cuMemsetD32Async(address, byte * 0x01010101, size // 4, 0))


def _fetch(address: int, count: int, dtype: Any) -> Array:
    array = np.empty(count, dtype)
    cuda.checked(driver.cuMemcpyDtoH(array.ctypes.data, address, array.nbytes))
    return array
