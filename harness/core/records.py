"""The frozen records that pass from stage to stage. They are JSON on disk, and name bulky data by digest."""

from collections.abc import Sequence
from typing import Literal

import msgspec
import xxhash
from msgspec.structs import replace

from harness.core.evidence import Evidence

Role = Literal["in", "inout", "out", "scratch", "sweep"]
# What only the simulator can see.
Hazard = Literal["raced", "uninitialised", "out-of-bounds", "deadlocked"]
# `error` and `unchecked` say that there is no outcome, and are never recorded.
Kind = Literal[
    "bits", "varies", "unwritten", "refused", "crashed", "timed-out", "unstable", "overran", "error", "unchecked",
    Hazard,
]  # fmt: skip
# Each hazard, and what hardware does if it shows there at all.
HAZARDS: dict[str, tuple[Kind, ...]] = {
    "raced": ("unstable",),
    "uninitialised": ("unstable",),
    "out-of-bounds": ("crashed", "overran"),
    "deadlocked": ("timed-out",),
}
# In place of a plan's digest, for a kernel that was built, has no plan and could not run.
NO_PLAN = "none"


def digest(*parts: object) -> str:
    """A short name for bytes, or for anything that has a JSON form."""
    state = xxhash.xxh3_64()
    for part in parts:
        data = part if isinstance(part, bytes | memoryview) else msgspec.json.encode(part, order="deterministic")
        state.update(len(data).to_bytes(8, "little"))
        state.update(data)
    return state.hexdigest()


class Record(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Buffer(Record, frozen=True):
    """Memory that a kernel sees. `source` is the position of the input that fills it."""

    role: Role
    dtype: str
    shape: tuple[int, ...]
    source: int | None = None
    strides: tuple[int, ...] | None = None


class Pointer(Record, frozen=True, tag=True):
    buffer: int
    # In bytes.
    offset: int = 0


class Scalar(Record, frozen=True, tag=True):
    dtype: str
    code: int


class TensorMap(Record, frozen=True, tag=True):
    """The arguments of cuTensorMapEncodeTiled, innermost dimension first and strides in bytes."""

    buffer: int
    element_type: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    element_strides: tuple[int, ...]
    interleave: int
    swizzle: int
    l2_promotion: int
    oob_fill: int
    offset: int = 0


class Packed(Record, frozen=True, tag=True):
    """A structure that is passed by value. `pointers` says at which bytes of `data` an address belongs."""

    data: bytes
    pointers: tuple[tuple[int, Pointer], ...] = ()

    def at(self, addresses: Sequence[int]) -> bytes:
        """Given those of the buffers."""
        data = bytearray(self.data)
        for position, pointer in self.pointers:
            data[position : position + 8] = (addresses[pointer.buffer] + pointer.offset).to_bytes(8, "little")
        return bytes(data)


Argument = Pointer | Scalar | TensorMap | Packed


class Launch(Record, frozen=True):
    """One kernel call. `entry` indexes `Code.entries`, so that a plan holds no names.

    One that `is_dependent` may start before the launch ahead of it has ended.
    """

    entry: int
    arguments: tuple[Argument, ...]
    grid: tuple[int, ...] = (1, 1, 1)
    block: tuple[int, ...] = (1, 1, 1)
    shared_bytes: int = 0
    cluster: tuple[int, ...] | None = None
    is_cooperative: bool = False
    is_dependent: bool = False


class Plan(Record, frozen=True):
    buffers: tuple[Buffer, ...]
    launches: tuple[Launch, ...]

    @property
    def scalar_dtypes(self) -> set[str]:
        return {each.dtype for launch in self.launches for each in launch.arguments if isinstance(each, Scalar)}


class Resources(Record, frozen=True, array_like=True):
    """What a compiled kernel brings to a launch, and the largest block that its bounds and registers allow."""

    static_shared_bytes: int
    most_threads: int


class Code(Record, frozen=True):
    """Compiled kernels. `binary` and `ptx` name blobs, which the kernels of one batch share.

    `source` is a digest of what went into a compiler that may make other code of it in another batch.
    """

    digest: str
    entries: tuple[str, ...]
    binary: str
    ptx: str | None = None
    resources: tuple[Resources, ...] = ()
    source: str | None = None


class Program(Record, frozen=True, tag=True):
    code: Code
    plan: Plan


class Native(Record, frozen=True, tag=True):
    """A kernel that only its toolchain's own launcher can run, and why."""

    reason: str


class Outcome(Record, frozen=True, tag=True):
    """What one variant did. `bits` names its outputs, and `other_bits` those of a second run that differed.

    `inexact` says why simulated bits need not be the hardware's.
    """

    kind: Kind
    detail: str = ""
    bits: str | None = None
    other_bits: str | None = None
    code: str | None = None
    plan: str | None = None
    source: str | None = None
    inexact: str | None = None


class Task(Record, frozen=True):
    """A built cell. `stamp` is the digest of the case's source, and `toolchain` maps packages to versions."""

    id: str
    target: str
    stamp: str
    inputs: str
    toolchain: dict[str, str]
    variants: dict[str, Program | Native | Outcome]

    @property
    def settled(self) -> dict[str, Outcome]:
        """The variants whose outcome the build has given."""
        return {name: each for name, each in self.variants.items() if isinstance(each, Outcome)}


class Result(Record, frozen=True):
    """`is_native` says that --golden-native made it."""

    id: str
    target: str
    stamp: str
    inputs: str
    toolchain: dict[str, str]
    outcomes: dict[str, Outcome]
    evidence: Evidence | None = None
    is_native: bool = False
    # The simulator gave values for only some variants, which leaves the whole without evidence.
    is_partly_modelled: bool = False

    @property
    def files(self) -> set[str]:
        return {bits for each in self.outcomes.values() for bits in (each.bits, each.other_bits) if bits}

    @property
    def kinds(self) -> set[Kind]:
        return {each.kind for each in self.outcomes.values()}

    @property
    def is_built(self) -> bool:
        return all(each.code or each.kind != "unchecked" for each in self.outcomes.values())

    @property
    def is_modelled(self) -> bool:
        return self.evidence == "model" or self.is_partly_modelled

    @property
    def inexact(self) -> dict[str, str]:
        """The reason of each variant that is."""
        return {name: each.inexact for name, each in self.outcomes.items() if each.inexact}

    @property
    def is_refused(self) -> bool:
        return self.kinds == {"refused"}


def with_code(outcome: Outcome, built: Program | Native | Outcome) -> Outcome:
    if isinstance(built, Program):
        return replace(outcome, code=built.code.digest, plan=digest(built.plan), source=built.code.source)
    if isinstance(built, Native) and outcome.kind == "unchecked":
        return replace(outcome, plan=NO_PLAN)
    return outcome
