"""Barriers and pipelines. Slow threads are made on purpose, so that a missing barrier shows on every run."""

import numpy as np
from _elementwise import TILELANG_GPU

from harness import case, inputs

PARTNERS = {
    "next_warp": lambda i, n: (i + 32) % n,
    "mirror": lambda i, n: n - 1 - i,
    "neighbour": lambda i, n: (i + 1) % n,
}
NO_SPECIALISATION = {"tl.disable_warp_specialized": True}


def exchanged(a, delay, partner, rounds, threads):
    for _ in range(rounds):
        a = a[partner(np.arange(threads), threads)] + 1
    return a


@case(
    params={"partner": PARTNERS, "rounds": [1, 3], "threads": [64, 256]},
    variants={"under": ["nothing", "guard", "while"]},
    inputs=lambda threads: [
        np.arange(threads, dtype=np.int32) * 10,
        np.repeat(np.int32([2000, 0] * (threads // 64)), 32),
    ],
    reference=exchanged,
    backends=TILELANG_GPU,
)
def exchange(partner, rounds, threads, under):
    """The compiler places the barriers: after each write, and before the next round overwrites."""
    import tilelang.language as T

    @T.macro
    def trade(shared, value, Delay, thread):
        for _ in T.serial(Delay[thread]):
            value[0] = value[0] ^ (Delay[thread] * 3) >> 31
        shared[thread] = value[0]
        value[0] = shared[partner(thread, threads)] + 1

    @T.prim_func
    def main(A: T.Tensor((threads,), "int32"), Delay: T.Tensor((threads,), "int32"), C: T.Tensor((threads,), "int32")):
        with T.Kernel(1, threads=threads):
            thread = T.get_thread_binding()
            shared = T.alloc_shared((threads,), "int32")
            value = T.alloc_local((1,), "int32")
            value[0] = A[thread]
            if under == "while":
                count = T.alloc_var("int32")
                count = 0
                while count < rounds:
                    trade(shared, value, Delay, thread)
                    count = count + 1
            else:
                for _ in T.serial(rounds):
                    if Delay[0] > 0 if under == "guard" else True:
                        trade(shared, value, Delay, thread)
            C[thread] = value[0]

    return main


@case(
    params={"writers": [1, 32, 48], "dtype": ["float16", "int32"]},
    variants={"threads": [64, 128]},
    inputs=lambda dtype: [inputs.integers((4, 64), dtype, -50, 50)],
    reference=lambda a, writers: a[:, np.arange(64) % writers],
    backends=TILELANG_GPU,
)
def broadcast_from_few(writers, dtype, threads):
    """Some threads write under a guard and all read: the barrier belongs outside the guard."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((4, 64), dtype), C: T.Tensor((4, 64), dtype)):
        with T.Kernel(1, threads=threads):
            thread = T.get_thread_binding()
            shared = T.alloc_shared((64,), dtype)
            for row in T.serial(4):
                if thread < writers:
                    shared[thread] = A[row, thread]
                if thread >= threads - 64:
                    C[row, thread - (threads - 64)] = shared[(thread - (threads - 64)) % writers]

    return main


def tiles(guarded):
    """The even steps, which a guard lets run, share their last columns. No race between them can show there."""
    values = inputs.integers((8, 16, 64), "float32", -9, 9)
    if guarded:
        values[::2, :, 16:] = values[0, :, 16:]
    return values


@case(
    # Not 7: nvcc 13.0 then vectorises the loads in one of two ways at random, so `same-code` would come and go.
    params={"steps": [1, 2, 3, 8], "guarded": [False, True]},
    variants=[
        {"stages": [0, 1, 2, 3], "extent": ["literal"], "specialised": [True, False]},
        {"stages": [2, 3], "extent": ["runtime"], "specialised": [True, False]},
    ],
    inputs=lambda steps, guarded: [tiles(guarded), steps],
    reference=lambda a, n, guarded: sum(a[k, ::-1] * (k + 1) for k in range(n) if not guarded or k % 2 == 0),
    backends=TILELANG_GPU,
    # With no stages there is nothing to specialise, so the two kernels are one.
    when=lambda stages, specialised: stages or specialised,
    allow_refusal=True,
)
def pipeline(steps, guarded, stages, extent, specialised):
    """Fewer steps than stages, a run-time step count and skipped steps, with and without warp specialisation."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((8, 16, 64), "float32"), n: T.int32, C: T.Tensor((16, 64), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((16, 64), "float32")
            total = T.alloc_fragment((16, 64), "float32")
            T.clear(total)
            for k in T.Pipelined(steps if extent == "literal" else n, num_stages=stages):
                if k % 2 == 0 if guarded else True:
                    T.copy(A[k, :, :], tile)
                    for i, j in T.Parallel(16, 64):
                        total[i, j] += tile[15 - i, j] * T.cast(k + 1, "float32")
            T.copy(total, C)

    return main if specialised else main.with_attr("tilelang_pass_configs", NO_SPECIALISATION)


@case(
    params={"second": ["int32", "int16", "int64"]},
    variants={"threads": [64, 128], "aggressive": [False, True]},
    inputs=lambda: [np.arange(256, dtype=np.int32)],
    reference=lambda a: np.roll(a[::-1], -37) + 1,
    backends=TILELANG_GPU,
)
def reused_shared(second, threads, aggressive):
    """Buffers whose lifetimes do not overlap may share memory, which needs a barrier between them."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((256,), "int32"), C: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=threads):
            early = T.alloc_shared((256,), "int32")
            late = T.alloc_shared((256,), second)
            held = T.alloc_fragment((256,), "int32")
            T.copy(A, early)
            for i in T.Parallel(256):
                held[i] = early[255 - i] + 1
            T.copy(held, late)
            for i in T.Parallel(256):
                C[i] = T.cast(late[(i + 37) % 256], "int32")

    return main.with_attr("tilelang_pass_configs", {"tl.enable_aggressive_shared_memory_merge": aggressive})
