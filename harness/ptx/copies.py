"""Asynchronous copies. The bytes move at once, but count as in flight until something has waited for them."""

import re
from typing import Any

import numpy as np

from harness.core.errors import CrashedError
from harness.numerics import Array
from harness.ptx import atomics
from harness.ptx.accesses import CACHE_HINTS
from harness.ptx.errors import UnmodelledError, malformed
from harness.ptx.layout import RANK_SHIFT
from harness.ptx.mbarriers import Mbarriers
from harness.ptx.opcodes import Opcode, split
from harness.ptx.order import BULK_READ, BULK_WRITE, COPY, SIGNALLED
from harness.ptx.parser import Address, Register
from harness.ptx.shadow import READ, WRITE, Access
from harness.ptx.state import SPACES, State, constant, operation, uniform, vector, vector_length
from harness.ptx.tensor_maps import CHUNK, Tiling, decode

_BULK = rf"{SPACES}|{CACHE_HINTS}|tile|[1-5]d"
_SIGNALS = "mbarrier::complete_tx::bytes"
_REDUCES = f"{_BULK}|add|min|max|and|or|xor|noftz"


@operation("cp.async.ca.global cp.async.cg.global", f"shared(::cta)?|{CACHE_HINTS}")
def _copy(state: State, op: Opcode, target: Any, source: Any, amount: Any, *rest: Any) -> None:
    size, threads, memory = constant(amount), state.active, state.memory
    limits = rest[: len(rest) - ("L2::cache_hint" in op)]
    if size not in (4, 8, 16) or len(limits) > 1:
        raise malformed(op.text)
    if limits and isinstance(limits[0], Register) and limits[0].bits == 1:
        given = size * ~state.registers.each(limits[0], "pred")
    else:
        given = state.registers.each((*limits, amount)[0], "u32")
    if (given > size).any():
        raise UnmodelledError("a cp.async takes more bytes from its source than it copies")
    values, sources = np.zeros((threads.size, size), np.uint8), state.addresses(source)
    read, whole = Access(READ, state.position, COPY), given == size
    values[whole] = memory.load(read, sources[whole], size, threads[whole])
    if (partial := ~whole & (given > 0)).any():
        rows, places = np.nonzero(partial[:, None] & (np.arange(size) < given[:, None]))
        values[rows, places] = memory.load(read, sources[rows] + places, 1, threads[rows])[:, 0]
    memory.store(Access(WRITE, state.position, COPY), state.addresses(target, "shared"), values, threads)


def _streams(op: Opcode) -> list[int]:
    return [COPY] if "bulk" not in op else [BULK_READ] if "read" in op else [BULK_READ, BULK_WRITE]


@operation("cp.async.commit_group", "bulk")
def _commit(state: State, op: Opcode) -> None:
    for stream in _streams(op):
        state.order.commit(stream, state.active)


@operation("cp.async.wait_group cp.async.bulk.wait_group cp.async.bulk.wait_group.read")
def _wait(state: State, op: Opcode, pending: Any) -> None:
    for stream in _streams(op):
        state.order.wait(stream, state.active, constant(pending))


@operation("cp.async.wait_all")
def _wait_for_all(state: State, op: Opcode) -> None:
    state.order.commit(COPY, state.active)
    state.order.wait(COPY, state.active, 0)


def _spaces(op: Opcode) -> list[str]:
    """Of the target, and of the source."""
    spaces = [each for each in op.text.split(".") if re.fullmatch(SPACES, each)]
    if len(spaces) != 2:
        raise op.unknown()
    return spaces


def _chunks(state: State, amount: Any, *starts: Array) -> list[Array]:
    """For each chunk of linear copies: which of the active threads moves it, and its address on each side."""
    sizes = state.registers.each(amount, "u32")
    if (sizes % CHUNK).any() or (sizes > 1 << 20).any():
        raise UnmodelledError("the size of a bulk copy is too large, or no multiple of 16")
    owners = np.repeat(np.arange(sizes.size), sizes // CHUNK)
    steps = CHUNK * np.arange(owners.size) - (np.cumsum(sizes) - sizes)[owners]
    return [owners, *(each[owners] + steps for each in starts)]


def _piece_bytes(op: Opcode, tiling: Tiling) -> int:
    """A load stops where a row of the tensor ends. A store goes on to the end of that chunk."""
    return tiling.element_bytes if tiling.is_ragged and "bulk_group" not in op else CHUNK


def _boxes(state: State, op: Opcode, tensor: Any, starts: Array) -> tuple[Tiling, Array, Array, Array, Array]:
    """The tiling, and for each piece: which active thread moves it, both addresses, and whether it is inside."""
    if not isinstance(tensor, Address) or not tensor.coordinates:
        raise malformed(op.text)
    address = np.array([uniform(state.addresses(tensor), "the tensor map of a copy")])
    halves = state.memory.peek(state.position, address + np.arange(0, 128, 64), 64, state.active[[0, 0]])
    tiling = decode(halves.tobytes())
    if f"{len(tiling.shape)}d" not in op or len(tensor.coordinates) != len(tiling.shape):
        raise UnmodelledError("a tensor copy and its map differ in their number of dimensions")
    if (starts % 128).any():
        raise CrashedError("misaligned address")
    corners = np.stack([state.registers.each(each, "s32") for each in tensor.coordinates], 1)
    if "bulk_group" in op and (corners < 0).any():
        raise CrashedError("illegal instruction")
    in_global, in_shared, is_inside = tiling.pieces(corners, starts, _piece_bytes(op, tiling))
    owners = np.repeat(np.arange(starts.size), is_inside.shape[1])
    return tiling, owners, in_global.reshape(-1), in_shared.reshape(-1), is_inside.reshape(-1)


def _deliver(
    state: State, op: Opcode, signal: Any, rest: tuple[Any, ...], owners: Array, targets: Array, size: int, fetch: Any
) -> None:
    """Into shared memory, of each block that is to get it. `fetch` gives the values, and is told the columns."""
    threads, signals = state.active, state.addresses(signal, _spaces(op)[0])
    sizes = size * np.bincount(owners, minlength=threads.size)
    deliveries = [(np.ones(threads.size, bool), -1, 0)]
    if "multicast::cluster" in op:
        masks = state.registers.each((*rest, None)[0], "u16")
        ranks = [rank for rank in range(16) if (masks >> rank & 1).any()]
        deliveries = [(masks >> rank & 1 == 1, ~(0xFF << RANK_SHIFT), rank << RANK_SHIFT) for rank in ranks]
    for chosen, kept, rank in deliveries:
        columns = np.zeros(threads.size, np.int32)
        columns[chosen] = state.part(Mbarriers).signal(signals[chosen] & kept | rank, threads[chosen], sizes[chosen])
        pieces, write = chosen[owners], Access(WRITE, state.position, SIGNALLED)
        values = fetch(pieces, columns[owners])
        state.memory.store(
            write, targets[pieces] & kept | rank, values, threads[owners[pieces]], columns[owners[pieces]]
        )


@operation(f"cp.async.bulk.{_SIGNALS}", f"{SPACES}|{CACHE_HINTS}|multicast::cluster")
def _bulk_load(state: State, op: Opcode, target: Any, source: Any, amount: Any, signal: Any, *rest: Any) -> None:
    to_space, from_space = _spaces(op)
    owners, targets, sources = _chunks(
        state, amount, state.addresses(target, to_space), state.addresses(source, from_space)
    )
    read, threads = Access(READ, state.position, SIGNALLED, needs_fence=from_space != "global"), state.active[owners]

    def fetch(pieces: Array, columns: Array) -> Array:
        return state.memory.load(read, sources[pieces], CHUNK, threads[pieces], columns[pieces])

    _deliver(state, op, signal, rest, owners, targets, CHUNK, fetch)


@operation(f"cp.async.bulk.tensor.{_SIGNALS}", f"{_BULK}|multicast::cluster")
def _tensor_load(state: State, op: Opcode, target: Any, tensor: Any, signal: Any, *rest: Any) -> None:
    tiling, owners, sources, targets, is_inside = _boxes(state, op, tensor, state.addresses(target, _spaces(op)[0]))
    if tiling.fills_with_nan and not is_inside.all():
        raise UnmodelledError("a tensor copy fills with NaN")
    read, threads, size = Access(READ, state.position, SIGNALLED), state.active[owners], _piece_bytes(op, tiling)

    def fetch(pieces: Array, columns: Array) -> Array:
        values, wanted = np.zeros((owners.size, size), np.uint8), pieces & is_inside
        values[wanted] = state.memory.load(read, sources[wanted], size, threads[wanted], columns[wanted])
        return values[pieces]

    _deliver(state, op, signal, rest, owners, targets, size, fetch)


def _send(state: State, op: Opcode, owners: Array, targets: Array, sources: Array, size: int) -> None:
    """From shared to global memory."""
    threads = state.active[owners]
    values = state.memory.load(Access(READ, state.position, BULK_READ, needs_fence=True), sources, size, threads)
    if "reduce" not in op:
        state.memory.store(Access(WRITE, state.position, BULK_WRITE), targets, values, threads)
    elif values.size:
        width = op.type.bits // 8
        places, given = (targets[:, None] + np.arange(0, size, width)).reshape(-1), values.view(f"u{width}")
        atomics.reduce(state, op, places, given.reshape(-1), np.repeat(threads, size // width), stream=BULK_WRITE)


@operation("cp.async.bulk.bulk_group.global", f"shared::cta|{CACHE_HINTS}")
@operation("cp.reduce.async.bulk.bulk_group.global", _REDUCES, "b?f16|[fbsu](32|64)")
def _bulk_store(state: State, op: Opcode, target: Any, source: Any, amount: Any, policy: Any = None) -> None:
    owners, targets, sources = _chunks(state, amount, state.addresses(target), state.addresses(source, "shared"))
    _send(state, op, owners, targets, sources, CHUNK)


@operation("cp.async.bulk.tensor.bulk_group.global", _BULK)
@operation("cp.reduce.async.bulk.tensor.bulk_group.global", _REDUCES)
def _tensor_store(state: State, op: Opcode, tensor: Any, source: Any, policy: Any = None) -> None:
    tiling, owners, targets, sources, inside = _boxes(state, op, tensor, state.addresses(source, "shared"))
    typed = split(f"{op.text}.{tiling.type}")
    _send(state, typed, owners[inside], targets[inside], sources[inside], CHUNK)


@operation(f"st.async.{_SIGNALS}", "weak|shared::cluster|v[24]", "[bsuf](32|64)")
def _store_and_signal(state: State, op: Opcode, target: Any, source: Any, signal: Any) -> None:
    values, space = (
        state.registers.columns(vector(source, vector_length(op)), op.type),
        "shared::cluster" * ("shared::cluster" in op),
    )
    sizes = np.full(state.active.size, values[0].nbytes)
    columns = state.part(Mbarriers).signal(state.addresses(signal, space), state.active, sizes)
    write = Access(WRITE, state.position, SIGNALLED)
    state.memory.store(write, state.addresses(target, space), values, state.active, columns)
