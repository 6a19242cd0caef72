"""The text of a GPU kernel's code digest: `INSTRUCTIONS.REST`, and then its marks.

Records of kernel-golden 0.1.0 hold the first part alone.
"""

from collections.abc import Iterable

# It has static shared memory or sets its own registers, so the rest can break it while its instructions stay.
SIZED = "sized"
# It multiplies floats on tensor cores, which round in another way on each arch.
TENSOR_CORES = "mma"


def join(instructions: str, rest: str, marks: Iterable[str]) -> str:
    return ".".join([instructions, rest, *marks])


def has_mark(code: str | None, mark: str) -> bool:
    return mark in (code or "").split(".")


def is_whole(code: str | None) -> bool:
    return "." in (code or "")


def same(recorded: str | None, now: str | None) -> bool | None:
    """None where the record says too little to tell."""
    if recorded is None or now is None or is_whole(recorded) == is_whole(now):
        return recorded == now
    if recorded.partition(".")[0] != now.partition(".")[0]:
        return False
    return None if has_mark(now, SIZED) or has_mark(recorded, SIZED) else True
