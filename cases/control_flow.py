"""Control flow. Each block works through a row of its own, so every case also runs on the C target."""

import itertools
import operator

import numpy as np
from _trace import trace_of

from harness import case, inputs

RANGES = [(0, 10, 1), (3, 10, 1), (0, 10, 3), (2, 11, 4), (9, -1, -1), (10, 1, -4), (5, 5, 1), (7, 3, 1), (-4, 4, 2)]


@case(
    params={"bounds": RANGES},
    variants=[
        {"loop": ["serial", "unroll"], "known": ["all"]},
        {"loop": ["serial", "while"], "known": ["step"]},
        {"loop": ["serial"], "known": ["none"]},
    ],
    inputs=lambda bounds: [np.int32(bounds)],
    reference=lambda given: np.int32([trace_of(range(*given))]),
    allow_refusal=True,
)
def loop_range(bounds, loop, known):
    """Starts, steps and empty ranges mean what they mean in Python, as literals and at run time."""
    import tilelang.language as T

    def limits(B):
        return (
            [bounds[0], bounds[1], bounds[2]]
            if known == "all"
            else [B[0], B[1], bounds[2] if known == "step" else B[2]]
        )

    @T.prim_func
    def main(B: T.Tensor((3,), "int32"), C: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=1):
            C[0] = 1
            if loop == "while":
                index = T.alloc_var("int32")
                index = B[0]
                while (operator.lt if bounds[2] > 0 else operator.gt)(index, B[1]):
                    C[0] = (C[0] * 31 + index + 5) % 65521
                    index = index + bounds[2]
            else:
                for i in getattr(T, loop)(*limits(B)):
                    C[0] = (C[0] * 31 + i + 5) % 65521

    return main


def until(stop, leave, inner):
    kept = [i for i in range(8) if (i < stop if leave == "break" else i != stop)]
    return trace_of(kept * 2 if inner else kept)


@case(
    params={"leave": ["break", "continue"], "inner": [False, True]},
    variants={"loop": ["serial", "unroll", "while"]},
    inputs=lambda: [np.arange(10, dtype=np.int32)],
    reference=lambda stops, leave, inner: np.int32([until(stop, leave, inner) for stop in stops]),
    allow_refusal=True,
)
def early_exit(leave, inner, loop):
    """break and continue act on the innermost loop, at each iteration in turn."""
    import tilelang.language as T

    @T.macro
    def step(S, C, row, i):
        if i == S[row]:
            if leave == "break":
                T.loop_break()
            else:
                T.continue_loop()
        C[row] = (C[row] * 31 + i + 5) % 65521

    @T.prim_func
    def main(S: T.Tensor((10,), "int32"), C: T.Tensor((10,), "int32")):
        with T.Kernel(10, threads=1) as row:
            C[row] = 1
            for _ in T.serial(2 if inner else 1):
                if loop == "while":
                    count = T.alloc_var("int32")
                    count = -1
                    while count < 7:
                        count = count + 1
                        step(S, C, row, count)
                else:
                    for i in getattr(T, loop)(8):
                        step(S, C, row, i)

    return main


STATES = np.int32(list(itertools.product([-1, 0, 1, 2], [0, 1, 7], [3])))
GUARDS = {
    "positive": lambda s: s[0] > 0,
    "not_negative": lambda s: s[0] >= 0,
    "one": lambda s: s[0] == 1,
    "other": lambda s: s[1] > 0,
    "less": lambda s: s[0] < s[1],
}


class Row:
    """One row of a kernel's buffer, indexed like a list."""

    def __init__(self, buffer, *prefix):
        self.buffer, self.prefix = buffer, prefix

    def __getitem__(self, column):
        return self.buffer[(*self.prefix, column)]


def on_each(program):
    """A reference that runs a Python program on each row."""

    def reference(states, **params):
        rows = states.tolist()
        for row in rows:
            program(row, **params)
        return np.int32(rows)

    return reference


def state_kernel(program, scope):
    """Runs a macro on each row, in place or on a copy in local memory."""
    import tilelang.language as T

    @T.prim_func
    def main(C: T.Tensor(STATES.shape, "int32")):
        with T.Kernel(len(STATES), threads=1) as row:
            if scope == "global":
                program(C, row)
            else:
                copy = T.alloc_local((1, 3), "int32")
                for i in T.serial(3):
                    copy[0, i] = C[row, i]
                program(copy, 0)
                for i in T.serial(3):
                    C[row, i] = copy[0, i]

    return main


def in_sequence(s, first, second, otherwise):
    if first(s):
        s[0] = 0
    elif otherwise:
        s[0] = 5
    if second(s):
        s[2] = 1


@case(
    params={
        "first": {name: GUARDS[name] for name in ("positive", "less")},
        "second": GUARDS,
        "otherwise": [False, True],
    },
    variants={"scope": ["global", "local"]},
    inputs=lambda: [inputs.inout(STATES)],
    reference=on_each(in_sequence),
)
def guards_in_sequence(first, second, otherwise, scope):
    """Equal or look-alike guards may not be merged, since the first body changes what they read."""
    import tilelang.language as T

    @T.macro
    def program(S, row):
        if first(Row(S, row)):
            S[row, 0] = 0
        elif otherwise:
            S[row, 0] = 5
        if second(Row(S, row)):
            S[row, 2] = 1

    return state_kernel(program, scope)


def in_one_body(s, guard, form):
    for _ in range(3 if form == "loop" else 1):
        if guard(s):
            s[0] -= 1
            if form != "nested" or guard(s):
                s[2] += 10


@case(
    params={"guard": GUARDS, "form": ["two_stores", "nested", "loop"]},
    variants={"scope": ["global", "local"]},
    inputs=lambda: [inputs.inout(STATES)],
    reference=on_each(in_one_body),
)
def guard_changed_inside(guard, form, scope):
    """A guard is tested once for its whole body, again where it is repeated, and in each iteration."""
    import tilelang.language as T

    @T.macro
    def program(S, row):
        for _ in T.serial(3 if form == "loop" else 1):
            if guard(Row(S, row)):
                S[row, 0] = S[row, 0] - 1
                if guard(Row(S, row)) if form == "nested" else True:
                    S[row, 2] = S[row, 2] + 10

    return state_kernel(program, scope)


def remembered(s, use):
    old = s[0]
    s[0] = s[1] + 4
    if use == "value":
        s[2] = old
    elif use == "guard":
        s[2] = 1 if old > 0 else s[2]
    else:
        for _ in range(old):
            s[0], s[2] = s[0] + 1, s[2] + 2


@case(
    params={"use": ["value", "guard", "bound"]},
    variants={"scope": ["global", "local"]},
    inputs=lambda: [inputs.inout(STATES)],
    reference=on_each(remembered),
)
def bound_before_store(use, scope):
    """A name keeps the value that it was given, though the memory behind it changes."""
    import tilelang.language as T

    @T.macro
    def program(S, row):
        old = S[row, 0]
        S[row, 0] = S[row, 1] + 4
        if use == "value":
            S[row, 2] = old
        elif use == "guard":
            if old > 0:
                S[row, 2] = 1
        else:
            for _ in T.serial(old):
                S[row, 0] = S[row, 0] + 1
                S[row, 2] = S[row, 2] + 2

    return state_kernel(program, scope)


@case(
    params={"tiles": [(4, 8), (3, 5), (5, 12), (1, 3)], "group": [1, 4, 8]},
    variants={"blocks": [1, 4, 7]},
    inputs=lambda tiles: [inputs.inout(np.zeros(tiles, np.int32))],
    reference=lambda visits: visits + 1,
    allow_refusal=True,
)
def persistent(tiles, group, blocks):
    """Each tile is visited once, whether or not the blocks and the groups divide the tiles."""
    import tilelang.language as T

    @T.prim_func
    def main(C: T.Tensor(tiles, "int32")):
        with T.Kernel(blocks, threads=1) as block:
            for i, j in T.Persistent(list(tiles), blocks, block, group):
                C[i, j] = C[i, j] + 1

    return main


def as_python_would(s, form):
    if form == "swap":
        s[0], s[1] = s[1], s[0]
    elif form == "chained":
        s[2] = int(0 <= s[0] < s[1])
    elif form == "logic":
        s[2] = int((s[0] > 0 and not s[1] > 1) or s[0] < 0)
    elif form == "fresh_variable":
        s[2] += 3 * (s[0] + 1)
    elif form == "guarded_division":
        s[2] = 14 // s[1] if s[1] != 0 else -1
    else:
        s[2] = 10 if s[0] > 1 else 20 if s[0] > 0 else 30 if s[1] > 0 else 40


@case(
    params={"form": ["swap", "chained", "logic", "fresh_variable", "guarded_division", "elif"]},
    variants={"scope": ["global", "local"]},
    inputs=lambda: [inputs.inout(STATES)],
    reference=on_each(as_python_would),
    allow_refusal=True,
)
def python_statement(form, scope):
    """Python's own forms keep their meaning in a kernel."""
    import tilelang.language as T

    @T.macro
    def program(S, row):
        if form == "swap":
            S[row, 0], S[row, 1] = S[row, 1], S[row, 0]
        elif form == "chained":
            S[row, 2] = T.cast(0 <= S[row, 0] < S[row, 1], "int32")
        elif form == "logic":
            S[row, 2] = T.cast((S[row, 0] > 0 and not S[row, 1] > 1) or S[row, 0] < 0, "int32")
        elif form == "fresh_variable":
            for _ in T.serial(3):
                count = T.alloc_var("int32", init=1)
                count += S[row, 0]
                S[row, 2] += count
        elif form == "guarded_division":
            S[row, 2] = 14 // S[row, 1] if S[row, 1] != 0 else -1
        elif S[row, 0] > 1:
            S[row, 2] = 10
        elif S[row, 0] > 0:
            S[row, 2] = 20
        elif S[row, 1] > 0:
            S[row, 2] = 30
        else:
            S[row, 2] = 40

    return state_kernel(program, scope)
