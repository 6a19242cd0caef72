"""One case for each kind of line in a ledger."""

import numpy as np

from harness import case, fault, inputs, tolerance


def counting():
    return [np.arange(16, dtype=np.int32)]


def mapped(expression, count=16):
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((16,), "int32"), C: T.Tensor((16,), "int32")):
        with T.Kernel(count, threads=1) as i:
            C[i] = expression(T, A[i])

    return main


HOST = {"inputs": counting, "backends": ["tilelang-c"]}
TORCH = {"dsl": "torch", "archs": ["cpu"]}


@case(**HOST, params={"step": [1, 2]}, variants={"sign": [1, -1]}, reference=lambda a, step: a + step)
def plain(step, sign):
    return mapped(lambda T, x: x + sign * sign * step)


@case(**HOST, allow_refusal=True)
def refused():
    return mapped(lambda T, x: T.call_extern("int32", "no_such_function", x))


@case(**HOST, reference=lambda a: a, params={"how": ["bits", "unwritten", "crashed"]})
def faulty(how):
    return mapped(
        lambda T, x: x if how == "unwritten" else T.min(x, 9) if how == "bits" else T.truncdiv(7, x),
        16 - (how == "unwritten"),
    )


@case(
    **TORCH, inputs=lambda: [inputs.normal(600)], reference=lambda a: a, tolerance=tolerance(abs=1), deterministic=False
)
def varies():
    import torch

    return lambda a: a + torch.rand(600) / 2


@case(**TORCH, inputs=counting, reference=lambda a: a)
def racy():
    import torch

    return lambda a: torch.randint(2**30, (16,), dtype=torch.int32)


fault(faulty, "large values are lost", params={"how": "bits"}, where=lambda a: a > 9)
fault(faulty, "the last is left out", params={"how": "unwritten"}, outcome="unwritten")
fault(faulty, "it divides by zero", params={"how": "crashed"}, outcome="crashed")
fault(racy, "it races", outcome="unstable")
