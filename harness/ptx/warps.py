"""What the lanes of a warp do together."""

from typing import Any

import numpy as np

from harness.numerics import Array
from harness.ptx.errors import UnmodelledError
from harness.ptx.grid import WARP
from harness.ptx.opcodes import Opcode
from harness.ptx.state import State, operation, vector

_REDUCTIONS: dict[str, Any] = {"add": np.add, "min": np.minimum, "max": np.maximum}
_REDUCTIONS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def _members(state: State, mask: Any) -> Array:
    """Lanes that have ended, or never were, are not waited for."""
    return np.asarray(state.registers.each(mask, "u32") & state.batch.live_lanes[state.active])


def members_are_here(state: State, op: Opcode, *operands: Any) -> Array:
    members = _members(state, operands[-1])
    if not (members >> state.batch.lane[state.active] & 1).all():
        raise UnmodelledError(f"a thread takes part in {op.text} with a mask that leaves it out")
    return np.asarray(members & ~state.batch.lanes_among(state.active) == 0)


def _teams(state: State, mask: Any) -> Array:
    """A number for each set of threads that take part together."""
    members = _members(state, mask)
    return np.asarray(state.active - state.batch.lane[state.active] + np.bitwise_count((members & -members) - 1))


def _write_pair(state: State, target: Any, values: Array, predicate: Array) -> None:
    for register, each in zip(
        vector(target, 2) if isinstance(target, tuple) else [target], [values, predicate], strict=False
    ):
        state.registers.write(register, each)


def _partners(state: State, op: Opcode, offset: Any, bounds: Any) -> tuple[Array, Array]:
    """The lane that each thread of a shuffle reads, and whether that is the one it asked for."""
    registers, lane = state.registers, state.batch.lane[state.active]
    step, packed = registers.each(offset, "u32") & 31, registers.each(bounds, "u32")
    segment = packed >> 8 & 31
    limit = lane & segment | packed & 31 & ~segment
    if "up" in op:
        other = lane - step
    else:
        other = lane + step if "down" in op else lane ^ step if "bfly" in op else lane & segment | step & ~segment
    is_inside = other >= limit if "up" in op else other <= limit
    return np.where(is_inside, other, lane), is_inside


def _from_lanes(state: State, values: Array, lanes: Array) -> Array:
    everyone = np.zeros(state.batch.count + WARP, values.dtype)
    everyone[state.active] = values
    return np.asarray(everyone[state.active - state.batch.lane[state.active] + lanes])


def reach(state: State, op: Opcode, operands: tuple[Any, ...], marks: Array) -> Array:
    """For each thread of a shuffle or a reduction, the highest mark among the threads whose value it gets."""
    if op.name == "shfl":
        return _from_lanes(state, marks + 1, _partners(state, op, *operands[2:4])[0]) - 1
    teams, highest = _teams(state, operands[-1]), np.full(state.batch.count, -1)
    np.maximum.at(highest, teams, marks)
    return np.asarray(highest[teams])


@operation("shfl.sync.up shfl.sync.down shfl.sync.bfly shfl.sync.idx", types="b32", gate=members_are_here)
def _shuffle(state: State, op: Opcode, target: Any, source: Any, offset: Any, bounds: Any, mask: Any) -> None:
    other, is_inside = _partners(state, op, offset, bounds)
    values = _from_lanes(state, state.registers.bits(source, op.type), other)
    if (is_absent := _members(state, mask) >> other & 1 == 0).any():
        values[is_absent], state.doubts.computed_junk = state.doubts.junk(np.uint32), True
    _write_pair(state, target, values, is_inside)


@operation("vote.sync.all vote.sync.any vote.sync.uni", types="pred", gate=members_are_here)
@operation("vote.sync.ballot", types="b32", gate=members_are_here)
def _vote(state: State, op: Opcode, target: Any, source: Any, mask: Any) -> None:
    members = _members(state, mask)
    ayes = state.batch.lanes_among(state.active, state.registers.each(source, "pred")) & members
    results = {"ballot": ayes, "all": ayes == members, "any": ayes != 0, "uni": (ayes == members) | (ayes == 0)}
    state.registers.write(target, next(value for name, value in results.items() if name in op))


@operation("redux.sync.add redux.sync.min redux.sync.max", types="[su]32", gate=members_are_here)
@operation("redux.sync.and redux.sync.or redux.sync.xor", types="b32", gate=members_are_here)
def _reduce(state: State, op: Opcode, target: Any, source: Any, mask: Any) -> None:
    teams = _teams(state, mask)
    order = np.argsort(teams, kind="stable")
    present, starts = np.unique(teams[order], return_index=True)
    function = next(each for name, each in _REDUCTIONS.items() if name in op)
    totals = function.reduceat(state.registers.each(source, op.type.name)[order], starts)
    state.registers.write(target, totals[np.searchsorted(present, teams)])


@operation("match.sync.any match.sync.all", types="b32|b64", gate=members_are_here)
def _match(state: State, op: Opcode, target: Any, source: Any, mask: Any) -> None:
    pairs = np.stack([_teams(state, mask), state.registers.each(source, op.type.name)], 1)
    kinds = np.unique(pairs, axis=0, return_inverse=True)[1].reshape(-1)
    alike = np.bincount(kinds, 1 << state.batch.lane[state.active])[kinds].astype(np.int64)
    are_all_alike = alike == _members(state, mask)
    _write_pair(state, target, alike if "any" in op else alike * are_all_alike, are_all_alike)


@operation("elect.sync", gate=members_are_here)
def _elect(state: State, op: Opcode, target: Any, mask: Any) -> None:
    leaders = _teams(state, mask)
    _write_pair(state, vector(target, 2), state.batch.lane[leaders], leaders == state.active)


@operation("bar.warp.sync", gate=members_are_here)
def _synchronise(state: State, op: Opcode, mask: Any) -> None:
    teams = _teams(state, mask)
    order = np.argsort(teams, kind="stable")
    state.order.meet(state.active[order], teams[order])


@operation("activemask", types="b32")
def _active_lanes(state: State, op: Opcode, target: Any) -> None:
    here = state.batch.lanes_among(state.active)
    if (here != state.batch.live_lanes[state.active]).any():
        state.doubts.doubt("it asks which lanes are active, where they have diverged")
    state.registers.write(target, here)
