"""Matrix instructions: which thread holds which element, and where those in shared memory lie."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from harness.numerics import FORMATS, Array, codes, from_codes
from harness.ptx.errors import HazardError, UnmodelledError, malformed
from harness.ptx.grid import WARP
from harness.ptx.layout import RANK_SHIFT, SHARED
from harness.ptx.opcodes import TYPES, Opcode
from harness.ptx.order import MATRIX_LOAD, WGMMA
from harness.ptx.parser import Instruction, registers_in
from harness.ptx.shadow import READ, WRITE, Access
from harness.ptx.state import SPACES, State, constant, operation, space_of, vector
from harness.ptx.tensor_cores import multiply
from harness.ptx.tensor_maps import CHUNK, swizzled

_FORMATS = {name: TYPES[name].format for name in ("f16", "bf16", "f32", "f64", "s8", "u8", "s32")}
_FORMATS |= {"tf32": "float32", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "s4": "int4", "u4": "uint4"}
_NARROW = "tf32|e4m3|e5m2|[su]4|satfinite"
_WARPGROUP = 4 * WARP
# By the last two bits of a descriptor.
_SPANS = (16, 128, 64, 32)


def _all_of(size: int) -> Callable[..., Array]:
    def are_here(state: State, op: Opcode, *operands: Any) -> Array:
        leaders = state.active - state.batch.in_block[state.active] % size
        return np.asarray(np.bincount(leaders)[leaders] == size)

    return are_here


whole_warps, whole_warpgroups = _all_of(WARP), _all_of(_WARPGROUP)


def _turned(pairs: Array) -> Array:
    """Transposes each 8 x 8 matrix of 16-bit values, which the last axis holds as 32 pairs."""
    squares = np.ascontiguousarray(pairs).view(np.uint16).reshape(*pairs.shape[:-1], 8, 8)
    return np.ascontiguousarray(squares.swapaxes(-1, -2)).reshape(*pairs.shape[:-1], 64).view(np.uint32)


def _rows(state: State, op: Opcode, address: Any) -> tuple[int, Array, Array]:
    """How many matrices there are, and the address of each row with the thread that gives it."""
    count = 4 if "x4" in op else 2 if "x2" in op else 1
    gives = state.batch.lane[state.active] < 8 * count
    return count, state.addresses(address, space_of(op))[gives], state.active[gives]


@operation("ldmatrix.sync.aligned.m8n8", f"{SPACES}|x[124]|trans", "b16", whole_warps)
def _load(state: State, op: Opcode, target: Any, address: Any) -> None:
    count, addresses, threads = _rows(state, op, address)
    rows = state.memory.load(Access(READ, state.position, MATRIX_LOAD), addresses, CHUNK, threads)
    pairs = rows.view(np.uint32).reshape(-1, count, WARP)
    pairs = _turned(pairs) if "trans" in op else pairs
    state.registers.write_columns(vector(target, count), pairs.swapaxes(1, 2).reshape(-1, count))


@operation("stmatrix.sync.aligned.m8n8", f"{SPACES}|x[124]|trans", "b16", whole_warps)
def _store(state: State, op: Opcode, address: Any, source: Any) -> None:
    count, addresses, threads = _rows(state, op, address)
    pairs = state.registers.columns(vector(source, count), TYPES["b32"]).reshape(-1, WARP, count).swapaxes(1, 2)
    state.memory.store(Access(WRITE, state.position), addresses, _turned(pairs) if "trans" in op else pairs, threads)


@operation("movmatrix.sync.aligned.m8n8.trans", types="b16", gate=whole_warps)
def _transpose(state: State, op: Opcode, target: Any, source: Any) -> None:
    state.registers.write(target, _turned(state.registers.columns((source,), TYPES["b32"]).reshape(-1, WARP)).ravel())


def _signature(op: Opcode, count: int) -> tuple[list[int], list[str]]:
    """The extents m, n and k, and the formats in the order of the opcode."""
    shape = re.search(r"\.m(8|16|64)n(\d+)k(\d+)", op.text)
    formats = [_FORMATS[each] for each in op.text.split(".") if each in _FORMATS]
    if shape is None or len(formats) != count:
        raise op.unknown()
    m, n, k = map(int, shape.groups())
    sums, a, b = (FORMATS[each] for each in formats[:3])
    is_paired = (
        a.bits == b.bits and a.is_float == b.is_float == sums.is_float and (a.bits == 8 or a.is_float <= (a == b))
    )
    fits = sums.name in (["float64"] if a.bits == 64 else ["float32", "int32", "float16"][: 2 + (a.name != "bfloat16")])
    if not (is_paired and fits and 0 < n <= 256 and n % 8 == 0 and 0 < k * a.bits <= 1024 and k * a.bits % 128 == 0):
        raise op.unknown()
    return [m, n, k], formats


def _held(state: State, operand: Any, dtype: str, elements: int) -> Array:
    """The elements that each thread holds of a matrix of which its warp holds so many."""
    bits = FORMATS[dtype].bits
    registers = vector(operand, max(1, elements * bits // (WARP * max(bits, 32))))
    raw = state.registers.columns(registers, TYPES[f"b{max(bits, 32)}"])
    if raw[0].nbytes * 8 * WARP != elements * bits:
        raise malformed("a matrix")
    if bits == 4:
        return from_codes(np.stack([raw.view(np.uint8) & 15, raw.view(np.uint8) >> 4], -1).reshape(len(raw), -1), dtype)
    return raw.view(FORMATS[dtype].dtype)


def _matrices(held: Array, rows: int, run: int) -> Array:
    """One for each warp. Four lanes share a row, in runs of elements, and take rows 8 apart before further columns."""
    parts = held.reshape(-1, 8, 4, held.shape[1] * 8 // (rows * run), rows // 8, run)
    return parts.transpose(0, 4, 1, 3, 2, 5).reshape(len(parts), rows, -1)


def _operand(state: State, operand: Any, dtype: str, rows: int, k: int) -> Array:
    return _matrices(_held(state, operand, dtype, rows * k), rows, max(1, 32 // FORMATS[dtype].bits))


def _write_sums(state: State, op: Opcode, target: Any, sums: Array, rows: int) -> None:
    if sums.dtype == np.int64:
        sums = (np.clip(sums, -(2**31), 2**31 - 1) if "satfinite" in op else sums).astype(np.int32)
    parts = sums.reshape(-1, rows // 8, 8, sums.shape[-1] // 8, 4, 2).transpose(0, 2, 4, 3, 1, 5)
    raw = np.ascontiguousarray(parts).reshape(state.active.size, -1).view(f"u{max(sums.itemsize, 4)}")
    state.registers.write_columns(vector(target, raw.shape[1]), raw)


@operation("mma.sync.aligned.row.col", rf"m(8|16)n8k\d+|{_NARROW}", ".*", whole_warps)
def _multiply(state: State, op: Opcode, target: Any, left: Any, right: Any, addend: Any) -> None:
    (m, n, k), (made, a_format, b_format, given) = _signature(op, 4)
    if made != given or (m == 8 and a_format == "float16"):
        raise op.unknown()
    a, b = _operand(state, left, a_format, m, k), _operand(state, right, b_format, n, k).swapaxes(1, 2)
    c = _matrices(_held(state, addend, given, m * n), m, 2)
    _write_sums(state, op, target, multiply(state.setting.sm, a, b, c, is_wgmma=False), m)


def _fetch(state: State, operand: Any, dtype: str, rows: int, *, is_turned: bool, is_divided: bool) -> Array:
    """A matrix of 32 bytes along k for each warpgroup. If it `is_divided`, each warp reads only its own rows."""
    descriptors = state.registers.each(operand, "u64").reshape(-1, _WARPGROUP)
    if (descriptors != descriptors[:, :1]).any() or (descriptors[:, 0] >> 49 & 7).any():
        raise UnmodelledError("the descriptor of a wgmma has a base offset, or differs between its threads")
    start, leading, stride = ((descriptors[:, :1, None] >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    spans = np.take(_SPANS, descriptors[:, :1, None] >> 62 & 3)
    if is_turned:
        # Chunks of 8 rows, for each of the 16 values of k.
        row, k = np.ogrid[: rows // 8, :16]
        across, along = np.where(spans == CHUNK, stride, leading), np.where(spans == CHUNK, leading, stride)
        offsets = row * CHUNK // spans * across + row * CHUNK % spans + k // 8 * along + k % 8 * spans
    else:
        row, k = np.ogrid[:rows, :2]
        offsets = row // 8 * stride + row % 8 * spans + k * np.where(spans == CHUNK, leading, CHUNK)
    warps = state.active[::WARP].reshape(-1, 4)
    addresses = SHARED + (state.batch.rank[warps[:, :1, None]] << RANK_SHIFT) + swizzled(start + offsets, spans)
    addresses, read = addresses.reshape(len(warps), -1), Access(READ, state.position, WGMMA, needs_fence=True)
    readers = np.repeat(warps if is_divided else warps[:, :1], addresses.shape[1] // (4 if is_divided else 1), 1)
    values = state.memory.load(read, addresses.ravel(), CHUNK, readers.ravel()).view(FORMATS[dtype].dtype)
    for warp in range(1, 1 if is_divided else 4):
        if (knows_otherwise := state.order.views(warps[:, warp]) != state.order.views(warps[:, 0])).any():
            others = np.repeat(warps[knows_otherwise, warp], addresses.shape[1])
            state.memory.load(read, addresses[knows_otherwise].ravel(), CHUNK, others)
    if is_turned:
        return values.reshape(len(warps), rows // 8, 16, 8).swapaxes(2, 3).reshape(len(warps), rows, 16)
    return values.reshape(len(warps), rows, -1)


@operation("wgmma.mma_async.sync.aligned", rf"m64n\d+k\d+|{_NARROW}", ".*", whole_warpgroups)
def _multiply_async(state: State, op: Opcode, target: Any, left: Any, right: Any, adds: Any, *options: Any) -> None:
    (_, n, k), (made, a_format, b_format) = _signature(op, 3)
    is_held, form = isinstance(left, tuple), FORMATS[a_format]
    signs, turns = [constant(each) for each in options[:2]], [constant(each) for each in options[2:]]
    if (
        k * form.bits != 256
        or form.bits < 8
        or (len(signs), len(turns)) != (2 * form.is_float, (2 - is_held) * (form.bits == 16))
    ):
        raise malformed(op.text)
    if is_held:
        a = _operand(state, left, a_format, 16, k).reshape(-1, 64, k)
    else:
        a = _fetch(state, left, a_format, 64, is_turned=turns[:1] == [1], is_divided=True)
    b = _fetch(state, right, b_format, n, is_turned=turns[-1:] == [1], is_divided=False).swapaxes(1, 2)
    if signs and signs[0] != signs[1]:
        a = (codes(a) ^ 1 << form.bits - 1).view(a.dtype)
    is_added = state.registers.each(adds, "pred")[::_WARPGROUP]
    c = np.zeros((len(a), 64, n), FORMATS[made].dtype)
    if is_added.any():
        c[is_added] = _matrices(_held(state, target, made, 16 * n), 16, 2).reshape(c.shape)[is_added]
    _write_sums(state, op, target, multiply(state.setting.sm, a, b, c, is_wgmma=True), 16)
    state.part(Accumulators).issue(list(registers_in(target)))


@operation("wgmma.commit_group.sync.aligned")
def _commit(state: State, op: Opcode) -> None:
    state.order.commit(WGMMA, state.active)


@operation("wgmma.wait_group.sync.aligned")
def _wait(state: State, op: Opcode, pending: Any) -> None:
    state.order.wait(WGMMA, state.active, constant(pending))
    state.part(Accumulators).forget_done()


class Accumulators:
    """The registers that a wgmma is still writing: at which step it began for each thread, and its position."""

    def __init__(self, state: State) -> None:
        self._state, self.in_flight = state, dict[str, tuple[Array, int]]()

    def issue(self, names: list[str]) -> None:
        state, earlier = self._state, self.in_flight.get(names[0])
        times = earlier[0].copy() if earlier else np.full(state.batch.count, -1, np.int32)
        times[state.active] = state.order.now
        self.in_flight |= dict.fromkeys(names, (times, state.position))

    def forget_done(self) -> None:
        done = self._state.order.done(WGMMA)
        distinct = {id(times): times for times, _ in self.in_flight.values()}
        over = {key for key, times in distinct.items() if (times < done).all()}
        self.in_flight = {name: each for name, each in self.in_flight.items() if id(each[0]) not in over}

    def check(self, each: Instruction) -> None:
        """The assembler sees through moves, which compilers put between one wgmma and the next."""
        state, active = self._state, self._state.active
        if each.opcode.startswith("wgmma"):
            return
        flights = (self.in_flight[name] for name in each.reads if name in self.in_flight)
        done = state.order.done(WGMMA)
        flight = next((flight for flight in flights if (flight[0][active] >= done[active]).any()), None)
        if flight and not each.opcode.startswith("mov"):
            thread = int(active[np.argmax(flight[0][active] >= done[active])])
            raise HazardError(
                "raced",
                "nothing waits for the accumulator of a wgmma",
                state.memory.who(thread, "writes it by wgmma", flight[1]),
                state.who(thread, "reads it"),
            )
        for name in each.writes:
            self.in_flight.pop(name, None)
            self.in_flight |= {name: flight} if flight else {}
