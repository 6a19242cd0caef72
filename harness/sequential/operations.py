"""TileLang's functions, by name. Each gets the lanes and then its evaluated arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from harness.numerics import FORMATS, Array
from harness.sequential.lanes import Lanes
from harness.sequential.memory import PAST_THE_END, Buffer, Region
from harness.sequential.values import Value, cast, check_sum, exact, grain, literal, on_bits, require

_WARP = 32
_COMBINE: dict[str, Any] = {"sum": np.add, "add": np.add, "max": np.maximum, "min": np.minimum}
_COMBINE |= {"bitand": np.bitwise_and, "bitor": np.bitwise_or, "bitxor": np.bitwise_xor}
# They choose how a thing is done, and not what it gives.
HINTS = {"coalesced_width", "disable_tma", "eviction_policy", "batch", "policy", "use_tma", "memory_order", "scope"}
HINTS |= {"num_stages", "explicit", "unroll_factor", "replication", "loop_layout"}
ANNOTATIONS = {"T.annotate_layout", "T.use_swizzle", "T.annotate_min_blocks_per_sm", "T.sync_warp"}


def whole_number(lanes: Lanes, value: Value) -> int:
    require(FORMATS[value.dtype].kind != "float", "a float stands for a whole number")
    return int(lanes.uniform(value))


def _allocate(scope: str, lanes: Lanes, shape: list[Value], dtype: str, op: str = "sum") -> Region:
    require(scope in ("local", "var") or not lanes.depth, "a tile is allocated in a Parallel loop")
    copies = lanes.active.size if scope in ("local", "var") else 1
    buffer = Buffer(scope, dtype, tuple(whole_number(lanes, each) for each in shape), copies, lanes.depth, operation=op)
    buffer.allocation = lanes.statement
    lanes.buffers.append(buffer)
    return buffer.whole()


def _alloc_var(lanes: Lanes, dtype: str, init: Value | None = None) -> Region:
    made = _allocate("var", lanes, [literal(1)], dtype)
    if init is not None:
        lanes.store(every_lane(lanes, made), init.data[..., None], init.dtype)
    return made


def every_lane(lanes: Lanes, region: Region) -> Region:
    return Region(region.buffer, np.broadcast_to(region.addresses, (lanes.active.size, *region.shape)), by_lane=True)


def _fill(lanes: Lanes, region: Region, value: Value) -> None:
    require(region.shape and not region.by_lane, "it fills one element")
    exact(value.data, region.dtype, lanes.active)
    if region.buffer.is_private and lanes.threads > 1:
        require(region.addresses.size == region.buffer.size and len(region.shape) == 1, "it fills a part of a local")
        lanes.store(every_lane(lanes, region), value.data[..., None], region.dtype)
    else:
        lanes.store(region, np.array(lanes.uniform(value)), region.dtype)


def _tile(lanes: Lanes, region: Region, like: Region | None = None) -> Array:
    require(not region.by_lane, "an element stands for a tile")
    if like is None:
        return lanes.load(region)
    require(not like.by_lane and like.addresses.squeeze().shape == region.addresses.squeeze().shape, "shapes differ")
    return lanes.load(region).reshape(like.shape)


def _copy(lanes: Lanes, source: Region, target: Region) -> None:
    lanes.store(target, _tile(lanes, source, target), source.dtype)


def _transpose(lanes: Lanes, source: Region, target: Region) -> None:
    require(source.shape[::-1] == target.shape and len(target.shape) == 2, "shapes differ")
    lanes.store(target, _tile(lanes, source).T, source.dtype)


def _reshape(lanes: Lanes, source: Region, shape: list[Value]) -> Region:
    return Region(source.buffer, source.addresses.reshape([whole_number(lanes, each) for each in shape]))


def _combined(name: str, method: str, data: Array, axis: int, dtype: str) -> Array:
    function = getattr(_COMBINE[name], method)
    if name == "sum":
        check_sum(np.abs(data).sum(axis), grain(data), dtype)
    if name.startswith("bit"):
        require(not FORMATS[dtype].is_float, "it takes the bits of a float")
        function = on_bits(function)
    return np.asarray(function(data, axis=axis), float)


def _reduce(name: str, lanes: Lanes, source: Region, target: Region, dim: Value, clear: Value | None = None) -> None:
    data, axis = _tile(lanes, source), whole_number(lanes, dim)
    data = exact(exact(np.abs(data), source.dtype) if name.startswith("abs") else data, target.dtype)
    require(target.shape == (tuple(np.delete(data.shape, axis)) or (1,)), "shapes differ")
    data = np.moveaxis(data, axis, 0).reshape(-1, *target.shape)
    if clear is not None and not clear.data:
        data = np.concatenate([data, _tile(lanes, target)[None]])
        target.buffer.by_threads.clear()
    lanes.store(target, _combined(name.removeprefix("abs"), "reduce", data, 0, target.dtype), target.dtype)


def _scan(
    name: str, lanes: Lanes, source: Region, target: Region | None = None, *, dim: Value, reverse: Value | None = None
) -> None:
    axis, target = whole_number(lanes, dim), target or source
    require((target.dtype, target.shape) == (source.dtype, source.shape), "a scan changes its type or shape")
    # TileLang may count an axis that one index has taken away.
    require(not (source.has_lost_axes or target.has_lost_axes), "the axis of a scan is open to doubt")
    turned = partial(np.flip, axis=axis) if reverse is not None and reverse.data else np.asarray
    scanned = turned(_combined(name, "accumulate", turned(_tile(lanes, source)), axis, source.dtype))
    if np.array_equal(source.addresses, target.addresses) and source.buffer.scope != "global":
        source.buffer.by_threads.clear()
    lanes.store(target, scanned, source.dtype)


def _gemm(lanes: Lanes, a: Region, b: Region, c: Region, **flags: Value) -> None:
    chosen = {name for name, each in flags.items() if each.data}
    require(flags.keys() <= {"transpose_A", "transpose_B", "clear_accum"}, "an option is not known")
    require(c.buffer not in (a.buffer, b.buffer), "it accumulates into an operand")
    left, right = _tile(lanes, a), _tile(lanes, b)
    left, right = left.T if "transpose_A" in chosen else left, right.T if "transpose_B" in chosen else right
    require((left.shape[0], right.shape[1]) == c.shape, "shapes differ")
    for data, dtype in ((left, a.dtype), (right, b.dtype)):
        # Tensor cores take float32 as TF32, which has the digits of float16.
        exact(data, "float16" if dtype == "float32" else dtype)
    start = np.zeros(c.shape) if "clear_accum" in chosen else _tile(lanes, c)
    # They also add fp8 products with few digits.
    summed_in = "float16" if a.dtype.startswith("float8") else c.dtype
    check_sum(np.abs(left) @ np.abs(right) + np.abs(start), min(grain(left) * grain(right), grain(start)), summed_in)
    c.buffer.by_threads.clear()
    lanes.store(c, left @ right + start, c.dtype)


def _atomic(name: str, lanes: Lanes, target: Region, operand: Region | Value) -> None:
    require(target.buffer.scope in ("global", "shared"), "an atomic is not on memory")
    require(isinstance(operand, Region) != target.by_lane, "an atomic mixes a tile and an element")
    data = _tile(lanes, operand, target) if isinstance(operand, Region) else operand.data
    # TileLang then leaves the whole atomic out, which no document says.
    require(f"read {PAST_THE_END}" not in lanes.traits, "an atomic's operand lies past the end of its tensor")
    lanes.update(target, _COMBINE[name], exact(data, target.dtype, lanes.active if target.by_lane else True))


def _reducer_init(lanes: Lanes, reducer: Region) -> None:
    start = {"sum": 0, "max": -np.inf, "min": np.inf}[reducer.buffer.operation]
    lanes.store(reducer, np.array(start), reducer.dtype)


def _reducer_update(lanes: Lanes, element: Region, operand: Value) -> None:
    require(lanes.depth and element.buffer.scope == "reducer", "it is no update of a reducer in a Parallel loop")
    lanes.update(element, _COMBINE[element.buffer.operation], exact(operand.data, element.dtype, lanes.active))


def _finalize_reducer(lanes: Lanes, reducer: Region, target: Region) -> None:
    lanes.store(target, exact(_tile(lanes, reducer, target), target.dtype), target.dtype)
    reducer.buffer.data[:] = np.nan


def _vote(combine: Callable[..., Any], lanes: Lanes, region: Region) -> Value:
    require(region.buffer.scope != "fragment", "one thread votes on a fragment")
    data = lanes.load(region if region.by_lane else every_lane(lanes, region))
    return Value(combine(data.reshape(len(data), -1) != 0, axis=1).astype(float), "bool")


def _by_warp(lanes: Lanes, value: Value) -> Array:
    require(not lanes.depth and lanes.threads % _WARP == 0, "a warp's operation has no whole warps")
    active = lanes.active.reshape(-1, _WARP)
    require(active == active[:, :1], "only some lanes of a warp reach its operation")
    return np.where(lanes.active, value.data, 0).reshape(-1, _WARP)


def _warp_reduce(name: str, lanes: Lanes, value: Value) -> Value:
    return Value(_combined(name, "reduce", _by_warp(lanes, value), 1, value.dtype).repeat(_WARP), value.dtype)


def _warp_vote(combine: Callable[..., Any], lanes: Lanes, value: Value) -> Value:
    return Value(combine(_by_warp(lanes, value) != 0, axis=1).repeat(_WARP).astype(float), "int32")


def _ballot(lanes: Lanes, value: Value) -> Value:
    return Value(((_by_warp(lanes, value) != 0) @ 2.0 ** np.arange(_WARP)).repeat(_WARP), "uint64")


def _shuffle(source_of: Callable[[Array, int], Array], lanes: Lanes, value: Value, by: Value) -> Value:
    own, distance = np.arange(_WARP), whole_number(lanes, by)
    require(0 <= distance < _WARP, "a shuffle leaves its warp")
    source = source_of(own, distance)
    return Value(
        _by_warp(lanes, value)[:, np.where((source >= 0) & (source < _WARP), source, own)].ravel(), value.dtype
    )


def _sync_threads(lanes: Lanes) -> None:
    require(not lanes.depth and lanes.active.all(), "only some threads reach a barrier")
    lanes.barrier("global", "shared")


def _block_vote(combine: Callable[..., Any], lanes: Lanes, value: Value) -> Value:
    _sync_threads(lanes)
    return Value(np.array(float(combine(lanes.each(value) != 0))), "int32")


def _cast(lanes: Lanes, value: Value, dtype: str) -> Value:
    # A literal may be rounded in one step or two.
    data = exact(value.data, dtype) if value.is_literal else value.data
    return Value(cast(data, value.dtype, dtype, lanes.active), dtype)


def _thread(lanes: Lanes) -> Value:
    require(not lanes.depth, "a Parallel loop asks for its thread")
    return Value(np.arange(lanes.threads, dtype=float), "int32")


_SHUFFLES: dict[str, Any] = {"xor": np.bitwise_xor, "down": np.add, "up": np.subtract, "sync": np.full_like}
_REDUCTIONS = "sum", "max", "min", "bitand", "bitor", "bitxor", "abssum", "absmax"
# These take their first argument as a place, even where it names one element.
TAKES_A_PLACE = ("T.atomic_", "T.reducer_update", "T.fill", "T.clear")
# TileLang keeps only these within the end of a tensor.
IS_GUARDED = ("T.copy", "T.atomic_", "T.fill", "T.clear")
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{f"T.alloc_{each}": partial(_allocate, each) for each in ("shared", "fragment", "local", "reducer")},
    **{f"T.reduce_{each}": partial(_reduce, each) for each in _REDUCTIONS},
    **{f"T.warp_reduce_{each}": partial(_warp_reduce, each) for each in _REDUCTIONS[:5]},
    **{f"T.cum{each}": partial(_scan, each) for each in ("sum", "max")},
    **{f"T.atomic_{each}": partial(_atomic, each) for each in ("add", "max", "min")},
    **{f"T.shfl_{name}": partial(_shuffle, each) for name, each in _SHUFFLES.items()},
    **{f"T.{each}_of": partial(_vote, getattr(np, each)) for each in ("any", "all")},
    **{f"T.{each}_sync": partial(_warp_vote, getattr(np, each)) for each in ("any", "all")},
    **{f"T.{each}": partial(_cast, dtype=each) for each in FORMATS},
    "T.syncthreads_count": partial(_block_vote, np.sum),
    "T.syncthreads_or": partial(_block_vote, np.any),
    "T.syncthreads_and": partial(_block_vote, np.all),
    "T.ballot_sync": _ballot,
    "T.alloc_var": _alloc_var,
    "T.fill": _fill,
    "T.clear": lambda lanes, region: _fill(lanes, region, literal(0)),
    "T.copy": _copy,
    "T.transpose": _transpose,
    "T.reshape": _reshape,
    "T.view": _reshape,
    "T.gemm": _gemm,
    "T.reducer_init": _reducer_init,
    "T.reducer_update": _reducer_update,
    "T.finalize_reducer": _finalize_reducer,
    "T.sync_threads": _sync_threads,
    "T.cast": _cast,
    "T.get_thread_binding": _thread,
}
