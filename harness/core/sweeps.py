"""How the 2^32 inputs of an exhaustive case are numbered, and the two forms in which its outputs are kept."""

import numpy as np

from harness.numerics import Array, format_of, from_codes

TOTAL = 1 << 32
CHUNK, BLOCK = 1 << 28, 1 << 22
# Runs hold the output at each input in STARTS. Digests hold one for each block, and the outputs at PROBES.
STARTS, DIGESTS = "starts", "digests"

# Where a 32-bit number's zero, subnormals, normals, infinity and NaNs begin, in both signs.
_CLASSES = (0, 1, 0x00800000, 0x7F800000, 0x7F800001, 0x7FC00000)
BOUNDARIES = np.array([sign + start for sign in (0, 1 << 31) for start in _CLASSES], np.uint32)
_STEPS = np.arange(2048, dtype=np.uint32)
_SCATTERED = _STEPS * np.uint32(BLOCK // 2) + _STEPS * np.uint32(1000003) % (BLOCK // 2)
PROBES = np.unique(np.concatenate([BOUNDARIES, BOUNDARIES - np.uint32(1), _SCATTERED]))


def operands(index: Array, dtypes: list[str]) -> list[Array]:
    """Input number `index` is those bits, or for two operands its high and its low half."""
    halves = [index] if len(dtypes) == 1 else [index >> 16, index & 0xFFFF]
    return [from_codes(half, dtype) for half, dtype in zip(halves, dtypes, strict=True)]


def keeps_runs(sources: list[str], output: str) -> bool:
    return len(sources) == 1 and format_of(output).is_float and format_of(output).bits <= 16
