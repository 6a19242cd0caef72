"""The simulator gives the hardware's bits, and never guesses."""

import json
import os
import random
import re

import pytest
from ptx_programs import PROGRAMS, RECORD, fingerprint, program_of, tensors_of, text_of

from harness.core import Blobs
from harness.core.records import TensorMap
from harness.run import model

ONE = "0f3F800000"


@pytest.fixture
def blobs(tmp_path):
    return Blobs(tmp_path)


def simulated(blobs, text, given=(), arch="sm_90", **plan):
    return model.observe(program_of(text, blobs, **plan), tensors_of(*given), blobs, blobs, arch)


def first_output(blobs, body, *given, **plan):
    outcome = simulated(blobs, text_of(body), given, **plan)
    assert (outcome.kind, outcome.inexact) == ("bits", None), outcome
    return next(iter(blobs.get_tensors(outcome.bits).values()))[:, 0]


def test_what_is_exact_has_the_bits_of_an_h100(blobs):
    recorded, outcomes = json.loads(RECORD.read_text()), {}
    for name, (text, given, plan) in PROGRAMS.items():
        outcomes[name] = simulated(blobs, text, given, **plan)
    assert {name: each for name, each in outcomes.items() if each.kind != "bits"} == {}
    exact = {name: fingerprint(blobs.get_tensors(each.bits)) for name, each in outcomes.items() if not each.inexact}
    assert exact == {name: recorded[name] for name in exact}
    assert all(name.startswith("contraction") for name in PROGRAMS.keys() - exact)
    assert sum(name.startswith("contraction") for name in exact) >= 15


def test_each_arch_has_its_own_tensor_cores(blobs):
    """1 + 3 * 2^-25 + 2^-25 reaches the next float32 only if 25 bits of each term are kept."""
    body = """
    and.b32 t0, lane, 3; setp.eq.u32 p0, t0, 0; selp.b32 t1, 0x08000e00, 0, p0; selp.b32 t2, 0x0c000c00, 0, p0; mov.b32 t3, 0x3f800000;
    mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {o0, o1, o2, o3}, {t1, t1}, {t2}, {t3, t3, t3, t3};
    """
    results = {
        arch: set(first_output(blobs, body, arch=arch).tolist()) for arch in ("sm_80", "sm_89", "sm_90", "sm_120")
    }
    assert results == {"sm_80": {0x3F800000}, "sm_89": {0x3F800000}, "sm_90": {0x3F800001}, "sm_120": {0x3F800001}}
    assert "sm_107 are not known" in simulated(blobs, text_of(body), arch="sm_107").detail


LOOP = """
    and.b32 t1, tid, 7;
AGAIN:
    setp.eq.u32 p0, t1, 0;
    @p0 bra DONE;
    { .reg .b32 o0; mov.u32 o0, 99; }
    add.u32 o0, o0, t1;
    sub.u32 t1, t1, 1;
    bra AGAIN;
DONE:
"""
MEMORY = """{ .const .align 4 .b8 table[8] = {7, 0, 0, 0, 9}; .local .align 4 .b8 depot[16];
and.b32 t3, tid, 1; mov.u64 d2, table; mad.wide.u32 d2, t3, 4, d2; ld.const.u32 t3, [d2]; st.local.u32 [depot+4], t3; ld.local.s8 o0, [depot+4]; }"""


def test_divergent_loops_scopes_and_memory_spaces(blobs):
    assert first_output(blobs, LOOP)[:9].tolist() == [0, 1, 3, 6, 10, 15, 21, 28, 0]
    assert first_output(blobs, MEMORY)[:3].tolist() == [7, 9, 7]


def test_fma_rounds_once(blobs):
    """The product lies exactly on a tie, and only the tiny addend breaks it."""
    results = [
        first_output(blobs, f"fma.rn.f32 o0, 0f3F800800, 0f3F800800, {each};")[0]
        for each in ("0f00000000", "0f0D800000", "0f8D800000")
    ]
    assert results == [0x3F801000, 0x3F801001, 0x3F801000]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("cvt.rs.f16x2.f32 o0, r1, r1, r1;", "cvt.rs.f16x2.f32 is not modelled"),
        ("tcgen05.fence::before_thread_sync;", "does not parse|not modelled"),
        ("mov.u32 o0, %clock;", "reads %clock"),
        ("FOREVER: bra FOREVER;", "step limit"),
        ("div.u32 o0, r0, 0;", "undefined"),
        ("shfl.sync.idx.b32 o0, r0, 0, 31, 1;", "a mask that leaves it out"),
        ("{ .local .align 4 .b8 depot[32]; st.local.v2.b32 [depot], {r0, r1}; }", "aligned to 8 bytes"),
        ("neg.s32 t0, r0; max.s32 t1, r0, t0; max.s32 o0, t1, r1;", "ptxas is known to miscompile"),
    ],
)
def test_what_it_cannot_know_is_unchecked(blobs, monkeypatch, body, reason):
    monkeypatch.setattr("harness.ptx.machine.MAX_STEPS", 1000)
    outcome = simulated(blobs, text_of(body))
    assert outcome.kind == "unchecked" and re.search(reason, outcome.detail), outcome


def test_a_symmetric_clamp_keeps_the_sign(blobs):
    given = tensors_of("float32", 1)["in0"].view("float32")[: 128 * 32 : 32]
    clamped = first_output(blobs, "min.NaN.xorsign.abs.f32 o0, r0, 0f3F000000;", "float32", 1, result="float32")
    assert clamped.tolist() == given.clip(-0.5, 0.5).tolist()


def test_variables_are_aligned_as_they_ask(blobs):
    body = "{ .local .align 1 .b8 a[3]; .local .align 64 .b8 b[4]; mov.u32 o0, b; and.b32 o0, o0, 63; }"
    assert not first_output(blobs, body).any()


@pytest.mark.parametrize(
    ("name", "offset"), [("a", 0), ("b", 0x70), ("c", 0x270), ("wide", 0x280), ("outer", 0x2A8), ("tile", 0)]
)
def test_shared_variables_have_the_low_address_bits_that_ptxas_gives_them(blobs, name, offset):
    """The offsets are read from the machine code of ptxas 13.0."""
    own = {"a": (100, 16), "unused": (8, 4), "b": (512, 16), "c": (8, 8), "wide": (40, 128)}
    body = "".join(f" .shared .align {step} .b8 {each}[{size}];" for each, (size, step) in own.items())
    body += "".join(f"mov.u32 t0, {each};" for each in ("outer", "wide", "c", "b", "a"))
    text = text_of(f"{body} mov.u32 o0, {name}; and.b32 o0, o0, 1023;", ".shared .align 8 .b8 outer[24];")
    (output, *_) = blobs.get_tensors(simulated(blobs, text).bits).values()
    assert output[0, 0] == offset


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("mul.f32 t0, r0, r1; neg.f32 t1, t0; add.f32 o0, t1, r2;", "contract"),
        ("div.full.f32 t0, r0, r1; add.f32 o0, t0, r2;", "contract"),
        ("mul.f32 t0, r0, 0f40000000; neg.f32 t1, t0; add.f32 o0, t1, r2;", None),
        ("mov.f32 t0, 0f40400000; rcp.approx.ftz.f32 o0, t0;", "of a constant"),
        (f"neg.f32 t0, 0f7FFFFFFF; copysign.f32 o0, t0, {ONE};", "sign or the payload of a NaN"),
        (f"mov.b16 h0, 0xffc1; cvt.f32.bf16 t0, h0; copysign.f32 o0, t0, {ONE};", "sign or the payload of a NaN"),
        ("neg.f32 o0, 0f7FFFFFFF;", None),
        ("atom.global.add.u32 t0, [extra], 1; cvt.rn.f32.u32 o0, t0;", "order of its atomic"),
        ("atom.acq_rel.gpu.global.add.u32 t0, [extra], 1; cvt.rn.f32.u32 o0, t0;", "order of its atomic"),
        (
            "setp.eq.u32 p0, tid, 0; @p0 st.volatile.global.b32 [extra], 0; red.global.add.u32 [extra], 1;",
            "order of its",
        ),
        ("st.volatile.global.b32 [extra], 1;", None),
        ("atom.global.exch.b32 t0, [extra], tid;", "order of its atomic"),
        ("red.global.add.u32 [extra], 1; red.global.max.u32 [extra], tid;", "order of its atomic"),
        ("atom.global.add.u32 t0, [extra], tid;", None),
        ("red.global.add.f32 [extra], r0;", "order of its floating-point atomics"),
        ("st.shared.b32 [base], 0; bar.sync 0; cvt.rn.f32.u32 t0, tid; red.shared.add.f32 [base], t0;", None),
        ("st.shared.b32 [base], 0; bar.sync 0; setp.lt.u32 p0, tid, 2; @p0 red.shared.add.f32 [base], r0;", None),
        (
            "st.shared.b32 [base], 0f3F9D70A4; bar.sync 0; setp.lt.u32 p0, tid, 2; @p0 red.shared.add.f32 [base], r0;",
            "order",
        ),
    ],
)
def test_a_result_is_inexact_only_where_the_hardware_has_a_choice(blobs, body, reason):
    outcome = simulated(blobs, text_of(body), ("float32", 1), result="float32")
    assert outcome.kind == "bits" and (reason in outcome.inexact if reason else outcome.inexact is None), outcome


@pytest.mark.parametrize(
    "body",
    [
        "ld.global.b32 o0, [in+1];",
        "ld.global.b32 o0, [in+-999996];",
        "trap;",
        "cvt.u64.u32 d0, own; cvta.shared.u64 d0, d0; st.global.b32 [d0], 1;",
    ],
)
def test_what_would_stop_a_gpu_crashes(blobs, body):
    assert simulated(blobs, text_of(body)).kind == "crashed"


@pytest.mark.parametrize(("pitch", "rows", "kind"), [(128, 256, "bits"), (136, 8, "crashed"), (128, 257, "crashed")])
def test_a_tensor_map_that_the_driver_refuses_crashes(blobs, pitch, rows, kind):
    maps = [TensorMap(0, 1, (61, 30), (pitch,), (8, rows), (1, 1), 0, 0, 0, 0)]
    assert simulated(blobs, text_of("", maps=1), maps=maps).kind == kind


def test_mutated_ptx_gives_outcomes_only(blobs, monkeypatch):
    monkeypatch.setattr("harness.ptx.machine.MAX_STEPS", 400)
    generator, kinds = random.Random(7), set()
    chosen = "integers warps matrix_moves integer_atomics call mma-m16n8k8.f32.f16-1 wgmma-swizzle2-turns01 tensor_copies-swizzle1 cluster short_copies contraction-2"
    for name in chosen.split() * int(os.environ.get("FUZZ_ROUNDS", 25)):
        text, given, plan = PROGRAMS[name]
        # Most of a kernel is its frame, which every one has.
        text = re.sub(
            r"(?m)^(ld\.global.*o([4-9]|\d\d), 0;|st\.global.*o([4-9]|\d\d);|st\.shared\.b32 \[own\+\d{4,}.*)\n",
            "",
            text,
        )
        words = re.findall(r"\.?[%\w]+|\s+|.", text)
        for _ in range(generator.randint(1, 2)):
            place = generator.randrange(len(words))
            others = [
                each
                for each in words
                if each[0].isalnum() == words[place][0].isalnum() and (each[0] == ".") == (words[place][0] == ".")
            ]
            words[place] = generator.choice([*generator.choices(others, k=8), "0x", "{", "é", "9" * 20, " "])
        kinds.add(simulated(blobs, "".join(words), given, **plan).kind)
    assert kinds >= {"unwritten", "unchecked", "crashed", "out-of-bounds"} and "error" not in kinds
