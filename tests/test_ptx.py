"""The evaluator never guesses."""

import random
import re
import struct

import numpy as np
import pytest

from harness.core.errors import CrashedError
from harness.ptx.checks import check
from harness.ptx.machine import Machine
from harness.ptx.memory import GLOBAL
from harness.ptx.parser import UnmodelledError, parse

FRAME = """
.const .align 4 .b8 table[8] = {7, 0, 0, 0, 9};
.visible .entry k(.param .u64 data) .maxntid 4, 1, 1 {
    .local .align 4 .b8 depot[16];
    .reg .pred %p<3>; .reg .b16 %h<3>; .reg .b32 %r<9>; .reg .b64 %rd<5>;
    ld.param.u64 %rd0, [data];
    mov.u32 %r0, %tid.x;
    mad.wide.u32 %rd1, %r0, 4, %rd0;
    ld.global.b32 %r1, [%rd1];
    BODY
    st.global.b32 [%rd1], %r2;
    ret;
}
"""
LOOP = """
    mov.u32 %r2, 0;
AGAIN:
    setp.eq.u32 %p0, %r1, 0;
    @%p0 bra DONE;
    { .reg .b32 %r2; mov.u32 %r2, 99; }
    add.u32 %r2, %r2, %r1;
    sub.u32 %r1, %r1, 1;
    bra AGAIN;
DONE:
"""
MEMORY = "and.b32 %r3, %r1, 1; mov.u64 %rd2, table; mad.wide.u32 %rd2, %r3, 4, %rd2; ld.const.u32 %r3, [%rd2]; st.local.u32 [depot+4], %r3; ld.local.s8 %r2, [depot+4];"


def evaluate(text, values=(0, 1, 4, 10)):
    kernel = parse(text)
    check(kernel)
    memory = np.uint32(values).view(np.uint8).copy()
    Machine(kernel, memory, [GLOBAL.to_bytes(8, "little")], (1, 1, 1), (4, 1, 1)).run()
    return memory.view(np.uint32).tolist()


def bits(value):
    return struct.unpack("<I", struct.pack("<f", value))[0]


def test_divergent_loops_scopes_and_memory_spaces():
    assert evaluate(FRAME.replace("BODY", LOOP)) == [0, 1, 10, 55]
    assert evaluate(FRAME.replace("BODY", MEMORY)) == [7, 9, 7, 7]


def test_fma_rounds_once():
    """The product lies exactly on a tie, and only the tiny addend breaks it."""
    body = f"fma.rn.f32 %r2, 0f{bits(1 + 2**-12):08X}, 0f{bits(1 + 2**-12):08X}, %r1;"
    results = evaluate(FRAME.replace("BODY", body), [bits(each) for each in (0, 2**-100, -(2**-100), -1)])
    assert results == [bits(1 + 2**-11), bits(1 + 2**-11 + 2**-23), bits(1 + 2**-11), bits(2**-11 + 2**-24)]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("ex2.approx.f32 %r2, %r1;", "approximate"),
        ("div.full.f32 %r2, %r1, %r1;", "approximate"),
        ("add.sat.s32 %r2, %r1, %r1;", "add.sat.s32 is not modelled"),
        ("cvt.rs.f16x2.f32 %r2, %r1, %r1, %r1;", "is not modelled"),
        (".shared .b32 tile[4];", "shared memory"),
        ("shfl.sync.bfly.b32 %r2, %r1, 1, 31, -1;", "shuffles"),
        ("atom.global.add.u32 %r2, [%rd0], 1;", "atomics"),
        ("mul.f32 %r3, %r1, %r1; neg.f32 %r4, %r3; add.f32 %r2, %r4, %r1;", "contract"),
        ("ld.global.b32 %r2, [%rd0];", "communicate"),
        ("mov.u32 %r2, %clock;", "reads %clock"),
        ("FOREVER: bra FOREVER;", "step limit"),
    ],
)
def test_what_it_cannot_know_is_unchecked(body, reason):
    with pytest.raises(UnmodelledError, match=reason):
        evaluate(FRAME.replace("BODY", body))


@pytest.mark.parametrize("offset", [4, -4, 1])
def test_accesses_are_checked(offset):
    with pytest.raises(CrashedError):
        evaluate(FRAME.replace("BODY", f"ld.global.b32 %r2, [%rd1+{offset}];"))


def test_mutated_ptx_gives_clear_errors_only(monkeypatch):
    monkeypatch.setattr("harness.ptx.machine.MAX_STEPS", 300)
    generator, outcomes = random.Random(7), set()
    more = "cvt.rn.f16x2.f32 %r4, %r1, %r1; mov.b32 {%h0, %h1}, %r4; setp.lt.f16x2 %p1|%p2, %r4, %r4; selp.b32 %r5, 1, %r4, %p1; div.s32 %r5, %r5, %r1;"
    words = re.findall(r"\.?[%\w]+|\s+|.", FRAME.replace("BODY", LOOP + MEMORY + more))
    for _ in range(1500):
        mutated = list(words)
        for _ in range(generator.randint(1, 2)):
            place = generator.randrange(len(mutated))
            mutated[place : place + generator.randint(0, 1)] = generator.choices(
                [*words, "0x", "{", "}", "é", "99999999999999999999"], k=generator.randint(0, 1)
            )
        try:
            evaluate("".join(mutated))
            outcomes.add("ran")
        except (UnmodelledError, CrashedError) as error:
            outcomes.add(type(error))
    assert outcomes == {"ran", UnmodelledError, CrashedError}
