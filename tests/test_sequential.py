"""The sequential meaning of TileLang kernels, against values that NumPy gives in other ways."""

import ast
import textwrap

import numpy as np
import pytest

from harness.sequential import UndefinedError, meaning_of

A = np.arange(-32, 32, dtype=np.int32).reshape(2, 32)
TILES = """
tx = T.get_thread_binding()
s = T.alloc_shared((2, 32), "int32")
f = T.alloc_fragment((2, 32), "int32")
"""


def run(body, blocks=1, threads=32, dtype="int32"):
    lines = textwrap.indent(TILES + body.replace(" ; ", "\n"), "  ")
    (kernel,) = ast.parse(f"def main(A, C):\n with T.Kernel({blocks}, threads={threads}) as bx:{lines}").body
    return meaning_of(kernel, [A, np.zeros(A.shape, dtype)]).outputs["C"]


def first_row(values):
    return np.stack([np.broadcast_to(values, 32), np.zeros(32)])


@pytest.mark.parametrize(("body", "right"), [
    ("for i, j in T.Parallel(2, 32): C[i, j] = A[i, 31 - j] // -3", A[:, ::-1] // -3),
    ("for i, j in T.Parallel(2, 32): C[i, j] = T.truncmod(A[i, j], 5) + (A[i, j] >> 1)", np.fmod(A, 5) + (A >> 1)),
    ("for i, j in T.Parallel(2, 32): C[i, j] = T.if_then_else(j > 0, A[i, j - 1], 7)", np.c_[[7, 7], A[:, :-1]]),
    ("T.copy(A, s) ; T.fill(s[1, 4:8], 9) ; T.copy(s, C)", np.where((A >= 4) & (A < 8), 9, A)),
    ("T.copy(A, s) ; T.cumsum(s, dim=1, reverse=True) ; T.copy(s, C)", A[:, ::-1].cumsum(1)[:, ::-1]),
    ("T.copy(A, f) ; r = T.alloc_fragment((32,), 'int32') ; T.reduce_absmax(f, r, dim=0) ; T.copy(r, C[0, :])", first_row(abs(A).max(0))),
    ("for i, j in T.Parallel(2, 32): T.atomic_add(C[0, j], A[i, j])", first_row(A.sum(0))),
    ("x = A[0, tx] ; if x > -5: x = -5 ; C[0, tx] = x", first_row(np.minimum(A[0], -5))),
    ("v = T.alloc_var('int32', init=0) ; for k in T.serial(tx): ;   if k == 9: break ;   v += k ; C[0, tx] = v", first_row([sum(range(min(n, 9))) for n in range(32)])),
    ("v = T.alloc_var('int32', init=1) ; while v < tx: v *= 2 ; C[0, tx] = v", first_row([1 << max(n - 1, 0).bit_length() for n in range(32)])),
    ("C[0, tx] = T.shfl_down(tx, 2) + T.warp_reduce_max(tx)", first_row(np.r_[2:32, 30, 31] + 31)),
    ("T.copy(A, s) ; for i in T.Parallel(2): C[i, 0] = T.if_then_else(T.all_of(s[i, :]), 3, 4)", np.c_[[3, 4], np.zeros((2, 31))]),
    ("T.fill(s, 1) ; for k in T.Pipelined(2, num_stages=2): ;   T.copy(s[0, :], C[k, :]) ;   T.copy(A[k, :], s[0, :])", [np.ones(32), A[0]]),
    ("T.copy(A, s) ; c = T.alloc_fragment((2, 2), 'int32') ; T.gemm(s, s, c, transpose_B=True, clear_accum=True) ; T.copy(c, C[:, 0:2])", np.c_[A @ A.T, np.zeros((2, 30))]),
    ("C[0, tx] = A[0, tx + 1] + 1", first_row(np.r_[A[0, 1:], 0] + 1)),
    ("T.copy(A[1, 8], s) ; T.copy(s, C)", first_row(np.r_[A[1, 8:], np.zeros(8)])),
    ("T.copy(A, s) ; T.copy(s, C[1, 30])", first_row(np.r_[np.zeros(30), A[0, :2]])[::-1]),
    ("T.copy(A, s) ; T.atomic_add(C[0:2, 16:48], s)", np.c_[np.zeros((2, 16)), A[:, :16]]),
    ("for k in T.Pipelined(0, 2, 2): C[k, tx] = 1", np.ones((2, 32))),
    ("for i, j in T.Persistent([2, 4], 1, bx): ;   T.copy(A[i, j * 8:j * 8 + 8], s[0, 0:8]) ;   T.copy(s[0, 0:8], C[1 - i, j * 8:j * 8 + 8])", A[::-1]),
    ("C[0, tx] = tx ; T.sync_threads() ; C[1, tx] = C[0, 31 - tx]", [np.arange(32), np.arange(32)[::-1]]),
])  # fmt: skip
def test_a_kernel_means_what_numpy_gives(body, right):
    np.testing.assert_array_equal(run(body), right)


@pytest.mark.parametrize(("body", "options", "reason"), [
    ("C[0, tx] = tx ; C[1, tx] = C[0, 31 - tx]", {}, "races"),
    ("C[0, 0] += 1", {}, "races"),
    ("C[0, 0] = tx", {}, "two lanes write"),
    ("C[0, tx] = bx", {"blocks": 2}, "races"),
    ("T.copy(A, s) ; for i in T.Parallel(32): s[0, i] = s[0, 31 - i] ; T.copy(s, C)", {}, "races"),
    ("T.copy(A, s) ; if tx < 16: ;   s[0, tx] = 1 ;   C[0, tx] = s[0, 15 - tx]", {}, "races"),
    ("for i in T.Parallel(32): ;   T.atomic_add(C[0, 0], i) ;   T.atomic_max(C[0, 0], i)", {}, "races"),
    ("T.copy(s, C)", {}, "nothing has written"),
    ("T.copy(A, s) ; C[0, tx] = s[0, tx + 1]", {}, "out of range"),
    ("T.atomic_max(C[0, tx], A[0, tx + 1])", {}, "past the end"),
    ("C[0, tx] = A[5, tx]", {}, "out of range"),
    ("v = A[0, 0:8] ; C[0, tx] = v[tx]", {}, "out of range"),
    ("T.atomic_add(C[0, 0:32], A[0, 16:48])", {}, "past the end"),
    ("T.cumsum(A[0:2, 16:48], C, dim=1)", {}, "past the end"),
    ("T.copy(A[0:65536, 0:65536], s)", {}, "too long"),
    ("T.copy(A[0:2, 32:64], s)", {}, "out of range"),
    ("C[0, tx] = T.if_then_else(T.any_of(A[0, 30:34]), 1, 2)", {}, "past the end"),
    ("C[0, tx] = T.Select(tx > 0, A[0, tx - 1], 0)", {}, "out of range"),
    ("C[0, tx] = 7 // tx", {}, "domain"),
    ("C[0, tx] = tx * 2147483647", {}, "not exact in int32"),
    ("C[0, tx] = T.cast(tx, 'float16') * 99", {"dtype": "float16"}, "not exact in float16"),
    ("for i in T.Parallel(32): T.atomic_add(C[0, 0], 101)", {"dtype": "float16"}, "in every order"),
    ("if tx < 8: T.copy(A, C)", {}, "only some threads"),
    ("if tx < 8: C[0, tx] = T.shfl_xor(tx, 1)", {}, "only some lanes"),
    ("x = 0 ; for k in T.serial(2): x = x + 1 ; C[0, tx] = x", {}, "carries a name"),
    ("v = T.alloc_var('int32', init=tx) ; for i in T.Parallel(32): C[0, i] = v", {}, "differs between threads"),
    ("l = T.alloc_local((5,), 'int32') ; T.clear(l) ; for k in T.vectorized(4): l[1 + k] = l[k]", {}, "turns may collide"),
    ("if T.float32(1) < 1.00000001: C[0, tx] = 1", {}, "not exact in float32"),
    ("if tx >= 0: s = T.alloc_shared((4,), 'int32')", {}, "bound again"),
    ("pass", {"threads": (32, 2)}, "not plain numbers"),
    ("T.copy(A, s) ; T.cumsum(s[1, :], dim=0)", {}, "open to doubt"),
    ("for i, j in T.Persistent([2, 1], 2, bx): C[i, tx] = 1", {}, "not shared among all"),
    ("for i, j in T.Persistent([2, 1], 1, bx): C[0, tx] = i", {}, "races"),
    ("v = T.alloc_var('int32', init=0) ; for i, j in T.Persistent([2, 1], 1, bx): v += 1", {}, "more than allocations"),
    ("for i, j in T.Persistent([2, 1], 1, bx): ;   if i == 0: T.clear(s) ;   C[i, tx] = s[0, tx]", {}, "nothing has written"),
    ("C[0, tx] = T.exp(1.0)", {}, "T.exp is not known"),
])  # fmt: skip
def test_a_kernel_with_no_one_result_is_refused(body, options, reason):
    with pytest.raises(UndefinedError, match=reason):
        run(body, **options)


def test_a_case_takes_it_as_its_reference(project):
    project.cases("""
    from harness import sequential_reference

    @case(params={"sign": [1, 2]}, inputs=lambda sign: [np.arange(4, dtype="int32") * 20000 * sign, inputs.inout(np.zeros(4, "int32"))], reference=sequential_reference)
    def squares():
        import tilelang.language as T

        @T.prim_func
        def main(A: T.Tensor((4,), "int32"), C: T.Tensor((4,), "int32")):
            with T.Kernel(4, threads=1) as i:
                C[i] = A[i] * 20000

        return main
    """)  # fmt: skip
    run = project.update()
    assert run.verdicts == {"squares[1]": "new", "squares[2]": "error"}
    assert "demo.py:" in run.text and "finds no one result: a value is not exact in int32" in run.text
