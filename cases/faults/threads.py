"""Faults of reductions, atomics, copies, loops and barriers, one block for each cause. docs/findings.md lists them."""

import numpy as np
from _trace import trace_of

from harness import fault, numerics

# Reductions.

# Which elements it misses is the assembler's choice, so no value is stated.
fault(
    ["reduce_dtype", "reduce_into"],
    "integer absmax misses a negative extremum, though its PTX is right",
    backends="tilelang-cuda",
    params={"op": "absmax", "dtype": ["int8", "int16", "int32"]},
    where=lambda a, *_: a[:, 0] < 0,
)
fault(
    "warp_reduce",
    "64-bit and and or are reduced in 32 bits",
    backends="tilelang-cutedsl",
    params={"op": ["bitand", "bitor"], "dtype": "int64"},
    gives=lambda a, right: right.astype(np.int32),
)
fault(
    "reducer",
    "a reducer with more threads than elements never combines their parts",
    params={"shape": "8x8"},
    variants={"threads": 128},
    gives=lambda a: a[:, 0],
)

# Atomics.

SHARED = {
    "reason": "an atomic on shared memory uses a global-memory instruction",
    "variants": {"place": "shared"},
    "outcome": "crashed",
}
fault("atomic", **SHARED, backends="tilelang-cuda", params={"op": "or", "dtype": ["int32", "uint32"]})
fault("atomic", **SHARED, backends="tilelang-cutedsl", params={"op": "add", "dtype": "float16"})
fault("atomic", **SHARED, backends="tilelang-cutedsl", params={"op": ["max", "min"], "dtype": "float32"})


def signed_extremum(a, c, op):
    return getattr(np, op)(np.vstack([a, c]).view(np.int32), 0)


AS_SIGNED = {
    "reason": "atomic max and min compare uint32 as signed",
    "backends": "tilelang-cutedsl",
    "params": {"op": ["max", "min"], "dtype": "uint32"},
}
fault("atomic", **AS_SIGNED, gives=signed_extremum)
fault("atomic_previous", **AS_SIGNED, gives=lambda a, c, op: (signed_extremum(a, c, op), c))


def plus_reinterpreted(a, c):
    """Each pair of operands is read as a pair of the destination's type, from its first four bytes."""
    return numerics.widen(c) + numerics.widen(a.reshape(-1, 2).view(c.dtype)[:, :2].ravel())


fault(
    "atomic_mixed",
    "a vectorised atomic add reinterprets an operand of another dtype",
    backends="tilelang-cuda",
    params={"dtype": ["float16", "bfloat16"], "source": ["float16", "bfloat16", "int32"]},
    variants={"threads": [8, 32]},
    gives=plus_reinterpreted,
)

# Copies.

UNALIGNED = {"reason": "TMA is chosen for a start that is not 16-byte aligned", "archs": "sm_90+", "outcome": "crashed"}
fault(
    "copy_out_of_range",
    **UNALIGNED,
    params={"dtype": "float16", "corner": "30x44"},
    variants={"scope": "shared", "stages": 2},
)
fault("atomic_tile", **UNALIGNED, params={"op": "add", "corner": "3x5"}, variants={"source": "tma"})
fault(
    "copy_shared_part",
    "a bulk copy ignores the pitch of a part of a shared buffer",
    backends="tilelang-cuda",
    archs="sm_90+",
    variants={"layout": "plain", "how": "tma"},
    # Two rows land in each row of the buffer, and the rest keep their fill. The store errs alike, so it restores them.
    gives=lambda a: (np.vstack([a[::2], np.full_like(a[::2], -1)]), a),
)
fault(
    "copy_shared_part",
    "TMA is chosen for a shared address that is not aligned",
    archs="sm_90+",
    params={"dtype": "float16", "corner": ["3x8", "8x32"]},
    when=lambda backend, layout, how: how == "tma" and (layout == "swizzled" or backend == "tilelang-cutedsl"),
    outcome="crashed",
)

# Loops and barriers.

fault(
    "partial_loop",
    "a loop over part of a fragment shrinks the whole fragment",
    when=lambda size, part, threads: (size, part, threads) in [(128, 32, 32), (200, 32, 32), (200, 100, 128)],
    where=lambda a, size, part: np.arange(size) >= part,
    outcome="unwritten",
)
fault(
    "early_exit",
    "after a break, a while loop stays broken when it is entered again",
    backends="tilelang-cutedsl",
    params={"leave": "break", "inner": True},
    variants={"loop": "while"},
    where=lambda stops: stops < 8,
    gives=lambda stops: np.array([trace_of(range(stop)) for stop in stops]),
)
fault(
    "exchange",
    "a while loop gets no barrier between a read of shared memory and the next round's write",
    params={"rounds": 3},
    variants={"under": "while"},
    # No GPU has given a wrong value yet, so none is excused.
    where=lambda a, _: np.zeros(a.shape, bool),
    outcome="raced",
)
fault(
    "pipeline",
    "a pipelined loop whose body is under a guard loses its barriers",
    params={"guarded": True, "steps": [3, 8]},
    # Three stages keep their barriers.
    variants={"stages": [1, 2]},
    # Only Hopper has the warp specialisation that avoids it.
    when=lambda specialised, arch: not specialised or arch != "sm_90",
    # The first step keeps its barrier, so a thread may read another step's tile, but never memory that nothing wrote.
    where=lambda a, n: (a[:n:2, ::-1] != a[0, ::-1]).any(0),
    outcome="unstable",
)
