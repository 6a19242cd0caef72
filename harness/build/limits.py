"""What each GPU arch can launch. A GPU of another arch, or the simulator, would let more pass."""

import math

from harness.core import Program
from harness.core.records import TensorMap
from harness.core.targets import sm_number

_MOST_THREADS = 1024
_BLOCK, _GRID = (1024, 1024, 64), (2**31 - 1, 65535, 65535)
_SHARED_KIB = {70: 96, 72: 96, 75: 64, 80: 163, 86: 99, 87: 163, 88: 99, 89: 99, 107: 327, 120: 99, 121: 99}
_SHARED_KIB |= dict.fromkeys((90, 100, 101, 103, 110), 227)


def most_shared_bytes(arch: str) -> int:
    return 1024 * _SHARED_KIB.get(sm_number(arch), 48)


def breach(program: Program, arch: str) -> str | None:
    """Why the driver would not launch it on this arch."""
    for launch in program.plan.launches:
        static_shared, most_threads = 0, _MOST_THREADS
        if program.code.resources:
            resources = program.code.resources[launch.entry]
            static_shared, most_threads = resources.static_shared_bytes, min(resources.most_threads, _MOST_THREADS)
        shared_limit = most_shared_bytes(arch) if sm_number(arch) in _SHARED_KIB else math.inf
        needs: list[tuple[str, int, float]] = [
            ("threads in a block", math.prod(launch.block), most_threads),
            ("bytes of shared memory", launch.shared_bytes + static_shared, shared_limit),
            *((f"threads along {axis}", n, most) for axis, n, most in zip("xyz", launch.block, _BLOCK, strict=True)),
            *((f"blocks along {axis}", n, most) for axis, n, most in zip("xyz", launch.grid, _GRID, strict=True)),
        ]
        needs.append(("blocks in a cluster", math.prod(launch.cluster or ()), _most_in_cluster(sm_number(arch))))
        if any(blocks % size for blocks, size in zip(launch.grid, launch.cluster or (), strict=False)):
            return f"it cannot be launched: its grid {launch.grid} is no multiple of its cluster {launch.cluster}"
        for what, asked, limit in needs:
            if asked > limit:
                return f"it cannot be launched: it asks for {asked:,} {what}, and {arch} allows it {limit:,}"
        if sm_number(arch) < 90 and any(isinstance(each, TensorMap) for each in launch.arguments):
            return f"it cannot be launched: {arch} has no tensor maps"
    return None


def _most_in_cluster(sm: int) -> int:
    return 1 if sm < 90 else 8 if sm in (120, 121) else 16
