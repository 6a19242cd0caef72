"""The cast kernel in Triton."""

import triton
import triton.language as tl

THREADS = 32


@triton.jit
def cast_block(source, target, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + offsets, tl.load(source + offsets).to(target.dtype.element_ty))


def cast(size, lanes):
    def launch(a, c):
        cast_block[(size // (THREADS * lanes),)](a, c, BLOCK=THREADS * lanes, num_warps=1)

    return launch
