"""Small PTX kernels for what compilers seldom emit. On an sm_90 GPU, running this file records what each gives."""

import itertools
import json
import os
import random
import re
import tempfile
from pathlib import Path

import numpy as np

from harness import inputs
from harness.core import Blobs, Buffer, Launch, Plan, Program, digest
from harness.core.inputs import input_name
from harness.core.records import Code, Pointer, TensorMap
from harness.numerics import codes, convert, format_of, is_nan

RECORD = Path(__file__).with_name("ptx_programs.json")
WORDS = 8192
# A thread finds words of the input in r0 to r31, and its o0 to o31 are stored. `tile` has 32 KiB.
FRAME = """.version 8.7
.target sm_90a
.address_size 64
.extern .shared .align 1024 .b8 tile[];
FUNCTIONS
.visible .entry k(.param .u64 given, .param .u64 made, .param .u64 spare MAPS) {
.reg .b32 r<32>, o<32>, t<32>, tid, lane, block, base, own; .reg .b64 d<16>, in, out, extra; .reg .pred p<4>; .reg .b16 h<4>;
    .shared .align 8 .b64 signal[2];
mov.u32 tid, %tid.x; mov.u32 lane, %laneid; mov.u32 block, %ctaid.x; mov.u32 base, tile; mad.lo.u32 own, tid, 4, base;
ld.param.u64 in, [given]; ld.param.u64 out, [made]; ld.param.u64 extra, [spare];
mad.lo.u32 t31, block, 128, tid; mad.wide.u32 in, t31, 128, in; mad.wide.u32 out, t31, 128, out;
LOADS
BODY
STORES
ret;
}
"""


def names(letter, count, start=0):
    return "{" + ", ".join(f"{letter}{start + each}" for each in range(count)) + "}"


def text_of(body, functions="", maps=0):
    loads = "".join(f"ld.global.b32 r{each}, [in+{4 * each}]; mov.b32 o{each}, 0;\n" for each in range(32))
    stores = "".join(f"st.global.b32 [out+{4 * each}], o{each};\n" for each in range(32))
    parameters = "".join(f", .param .align 64 .b8 map{each}[128]" for each in range(maps))
    parts = {"FUNCTIONS": functions, "MAPS": parameters, "LOADS": loads, "STORES": stores, "BODY": body}
    text = FRAME
    for name, part in parts.items():
        text = text.replace(name, part)
    return text


def program_of(text, blobs, result="uint32", blocks=1, cluster=None, maps=()):
    shape = (blocks * 128, 32 * 32 // format_of(result).bits)
    buffers = Buffer("in", "uint32", (WORDS,), 0), Buffer("out", result, shape), Buffer("inout", "uint32", (WORDS,), 1)
    launch = Launch(0, (Pointer(0), Pointer(1), Pointer(2), *maps), (blocks, 1, 1), (128, 1, 1), 1 << 15, cluster)
    return Program(Code("", ("k",), "", blobs.put(text.encode())), Plan(buffers, (launch,)))


def tensors_of(dtype="uint32", scale=None):
    """Any bits, or values of about this size."""
    words = np.random.PCG64(5).random_raw(WORDS).astype(np.uint32)
    if scale is not None:
        values = inputs.uniform(WORDS * 32 // format_of(dtype).bits, "float64", -1, 1)
        words = codes(convert(values * scale * 2.0 ** (np.arange(values.size) % 3), dtype)).view(np.uint32)
    return {input_name(0): words, input_name(1): words[::-1].copy()}


def fingerprint(tensors):
    return digest(
        *(np.where(is_nan(each), 0, codes(each) | 0).tobytes() + is_nan(each).tobytes() for each in tensors.values())
    )


PROGRAMS = {}


def add(name, body, dtype="uint32", scale=None, functions="", **plan):
    PROGRAMS[name] = text_of(body, functions, len(plan.get("maps", ()))), (dtype, scale), plan


add("integers", """
shr.s32 t0, r0, lane; bfind.s32 o0, t0; bfind.shiftamt.u32 o1, t0; sad.s32 o2, r0, r1, r2; sad.u32 o3, r0, r1, r2;
add.sat.s32 o4, r0, r1; sub.sat.s32 o5, r0, r1; dp2a.lo.s32.u32 o6, r0, r1, r2; dp2a.hi.u32.s32 o7, r0, r1, r2;
min.relu.s32 o8, r0, r1; add.cc.u32 o9, r0, r1; addc.cc.u32 o10, r2, r3; addc.u32 o11, r4, r5;
sub.cc.u32 o12, r0, r1; subc.cc.u32 o13, r2, r2; subc.u32 o14, r4, r5;
mad.lo.cc.u32 o15, r0, r1, r2; madc.hi.cc.s32 o16, r3, r4, r5; madc.hi.u32 o17, r6, r7, r8;
and.b32 t1, r0, 0xbfffffff; cvt.rna.tf32.f32 o18, t1;
{ .reg .v2 .b32 both; ld.global.v2.b32 both, [in]; sub.u32 o19, both.y, both.x; }
""")  # fmt: skip
add("warps", """
and.b32 t0, r0, 3; match.any.sync.b32 o0, t0, -1; shr.u32 t1, tid, 6; match.all.sync.b32 o1|p0, t1, -1; selp.b32 o2, 1, 0, p0;
shfl.sync.up.b32 o3|p0, r0, 3, 0x1800, -1; selp.b32 o4, 1, 0, p0; shfl.sync.down.b32 o5, r0, t0, 0x101f, -1;
shfl.sync.idx.b32 o6, r0, r1, 0x1c1f, -1; shfl.sync.bfly.b32 o7, r0, 12, 0x181f, -1;
setp.lt.u32 p1, tid, 40; vote.sync.uni.pred p0, !p1, -1; selp.b32 o8, 1, 0, p0;
and.b32 t2, lane, 16; shl.b32 t3, 0xffff, t2; redux.sync.xor.b32 o9, r0, t3; redux.sync.min.s32 o10, r0, t3;
mov.u32 o11, %lanemask_gt; mov.u32 o12, %lanemask_le; movmatrix.sync.aligned.m8n8.trans.b16 o13, r0;
elect.sync o14|p0, -1; bar.red.popc.u32 o15, 1, p1; bar.red.or.pred p0, 2, 128, !p1; selp.b32 o16, 1, 0, p0; activemask.b32 o17;
""")  # fmt: skip
FILLED = "".join(f"st.shared.b32 [own+{512 * each}], r{each % 32 if each < 32 else 63 - each};\n" for each in range(64))
FILLED += "fence.proxy.async; bar.sync 0;\n"
add("matrix_moves", FILLED + """
mad.lo.u32 t0, tid, 48, base; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {o0}, [t0];
ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {o1, o2}, [t0]; bar.sync 0;
stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [t0], {r0, r1, r2, r3}; stmatrix.sync.aligned.m8n8.x2.shared.b16 [t0+16], {r4, r5};
bar.sync 0; ld.shared.v4.b32 {o4, o5, o6, o7}, [t0]; ld.shared.v4.b32 {o8, o9, o10, o11}, [t0+16];
""")  # fmt: skip
add("integer_atomics", """
st.shared.b32 [own], r0; and.b32 t0, r1, 3;
atom.shared.min.s32 o0, [own], r1; atom.shared.max.u32 o1, [own], r2; atom.shared.inc.u32 o2, [own], r3;
atom.shared.dec.u32 o3, [own], r4; atom.shared.exch.b32 o4, [own], t0; atom.shared.cas.b32 o5, [own], 1, r5;
atom.shared.dec.u32 o6, [own], 2; atom.shared.xor.b32 o7, [own], r6; red.global.add.u32 [extra], r7;
mov.b64 d0, {r8, r9}; red.global.max.s64 [extra+8], d0; red.global.min.u64 [extra+16], d0;
""")  # fmt: skip
add("tiny_float_atomics", """
st.shared.b32 [own], r0; red.shared.add.f32 [own], r1; ld.shared.b32 o0, [own];
mad.wide.u32 d0, tid, 4, extra; red.global.add.f32 [d0], r1; ld.global.b32 o1, [d0];
""", "float32", 2.0**-126, result="float32")  # fmt: skip
add("call", """
setp.lt.u32 p0, lane, 9; { .param .b32 a; .param .b32 b; st.param.b32 [a], r0; st.param.b32 [b], 7;
@!p0 bra SKIP; call (b), halve, (a); ld.param.b32 o0, [b]; SKIP: }
""", functions=""".func (.param .b32 result) halve(.param .b32 value) { .reg .b32 x; .reg .pred q; ld.param.b32 x, [value];
st.param.b32 [result], x; setp.lt.s32 q, x, 0; @q ret; shr.u32 x, x, 1; st.param.b32 [result], x; ret; }""")  # fmt: skip
add("constant_divisors", "".join(
    f"div.{kind}.f32 o{index}, r{index}, 0f{0x40400000 + 0x13579 * index:08X};\n"
    for index, kind in zip(range(32), itertools.cycle(["full", "approx", "full.ftz"]))
), "float32", 1, result="float32")  # fmt: skip

DTYPES = {"f16": "float16", "bf16": "bfloat16", "tf32": "float32", "f32": "float32", "f64": "float64"}
DTYPES |= {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "s8": "int8", "u8": "uint8", "s4": "int4", "s32": "int32"}
# Ordinary values, those whose products underflow, those whose sums overflow, and any bits.
SCALES = {"f16": (1, 2**-11, 60), "bf16": (1, 2.0**-68, 2.0**61), "tf32": (1, 2.0**-68, 2.0**61), "f64": (1,)}
SCALES |= {"e4m3": (1, 2**-7, 60), "e5m2": (1, 2**-12, 60)}
MMA = "16n8k8.f32.f16 16n8k16.f32.f16 16n8k16.f16.f16 16n8k8.f16.f16 16n8k16.f32.bf16 16n8k8.f32.bf16 16n8k4.f32.tf32"
MMA += (
    " 16n8k8.f32.tf32 16n8k32.f32.e4m3 16n8k32.f32.e5m2 16n8k32.f16.e4m3 16n8k16.f32.e4m3 8n8k16.s32.s8 16n8k32.s32.u8"
)
MMA += " 16n8k16.s32.s8 16n8k64.s32.s4 8n8k4.f64.f64 16n8k8.f64.f64"
for form in MMA.split():
    shape, sums, kind = form.split(".")
    m, k = map(int, shape.split("n8k"))
    wide, bits = kind == "f64", format_of(DTYPES[kind]).bits
    counts = [
        size // (2048 if wide else 1024) for size in (m * k * bits, 8 * k * bits, 8 * m * format_of(DTYPES[sums]).bits)
    ]
    opcode = f"mma.sync.aligned.m{shape}.row.col{'.satfinite' * (kind == 's8')}.{sums}.{kind}.{kind}.{sums}"
    if wide:
        c, body = names("d", counts[2], 8), "".join(f"mov.b64 d{i}, {{r{2 * i}, r{2 * i + 1}}};" for i in range(12))
        body += f"{opcode} {c}, {names('d', counts[0])}, {names('d', counts[1], 4)}, {c};"
        body += "".join(f"mov.b64 {{o{2 * i}, o{2 * i + 1}}}, d{8 + i};" for i in range(4))
    else:
        # Onto zeros, onto that result, and onto whatever the input holds.
        addends = [names("o", counts[2]), names("o", counts[2]), names("r", counts[2], 24)]
        body = "".join(
            f"{opcode} {names('o', counts[2], 4 * i)}, {names('r', counts[0], 8 * i)}, {names('r', counts[1], 8 * i + 4)}, {c};\n"
            for i, c in enumerate(addends)
        )
    for scale in (*SCALES.get(kind, ()), None):
        add(f"mma-m{form}-{scale}", body, DTYPES[kind], scale, result=DTYPES[sums])


def wgmma(form, swizzle=1, held=False, turns=(0, 0), sign=1):
    depth, sums, kind = form.split(".")
    span = (16, 128, 64, 32)[swizzle]
    fields = swizzle << 62 | max(8 * span, 256) >> 4 << 32 | (2048 if swizzle else 128) >> 4 << 16
    options = "" if sums == "s32" else f", {sign}, 1" + "".join(f", {each}" for each in turns[held:] if "16" in kind)
    step = f"wgmma.mma_async.sync.aligned.m64n32{depth}.{sums}.{kind}.{kind} {names('o', 8 if sums == 'f16' else 16)}, "
    step += f"{names('r', 4) if held else 'd1'}, d2, p0{options};\n"
    return (
        f"{FILLED} shr.u32 t0, base, 4; cvt.u64.u32 d0, t0; add.u64 d1, d0, {fields}; add.u64 d2, d1, 1024;\n"
        f"setp.ne.u32 p0, base, 0; wgmma.fence.sync.aligned; {step * 2}"
        "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
    )


for form in [
    "k16.f32.f16",
    "k16.f16.f16",
    "k16.f32.bf16",
    "k8.f32.tf32",
    "k32.f32.e4m3",
    "k32.f32.e5m2",
    "k32.f16.e4m3",
    "k32.s32.s8",
]:
    _, sums, kind = form.split(".")
    for scale in (*SCALES.get(kind, ()), None):
        add(f"wgmma-{form}-{scale}", wgmma(form), DTYPES[kind], scale, result=DTYPES[sums])
for swizzle, turns in itertools.product(range(4), [(0, 0), (1, 0), (0, 1)]):
    body = wgmma("k16.f32.f16", swizzle, held=swizzle == 2 and not turns[0], turns=turns, sign=1 - 2 * turns[0])
    add(f"wgmma-swizzle{swizzle}-turns{turns[0]}{turns[1]}", body, "float16", 1, result="float32")

for swizzle, width, corner in [(0, 24, "8, 3"), (1, 16, "40, 28"), (2, 32, "32, 0"), (3, 64, "0, 20")]:
    maps = [TensorMap(buffer, 1, (61, 30), (128,), (width, 8), (1, 1), 0, swizzle, 0, 0) for buffer in (0, 2)]
    add(f"tensor_copies-swizzle{swizzle}", FILLED + f"""
setp.eq.u32 p0, tid, 0; @p0 mbarrier.init.shared.b64 [signal], 1; fence.proxy.async; bar.sync 0;
mov.b64 d0, map0; cvta.param.u64 d0, d0; mov.b64 d1, map1; cvta.param.u64 d1, d1;
@p0 mbarrier.arrive.expect_tx.shared.b64 _, [signal], {16 * width};
@p0 cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [base], [d0, {{-8, -2}}], [signal];
WAIT: mbarrier.try_wait.parity.shared.b64 p1, [signal], 0; @!p1 bra WAIT;
ld.shared.b32 o0, [own]; ld.shared.b32 o1, [own+512]; bar.sync 0;
@p0 mbarrier.arrive.expect_tx.shared.b64 _, [signal], {16 * width};
@p0 cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [base], [d0, {{{corner}}}], [signal];
AGAIN: mbarrier.try_wait.parity.shared.b64 p1, [signal], 1; @!p1 bra AGAIN;
ld.shared.b32 o2, [own]; ld.shared.b32 o3, [own+512];
@p0 cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [d1, {{48, 25}}], [base+2048];
cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;
""", maps=maps)  # fmt: skip
add("cluster", """
setp.eq.u32 p0, tid, 0; @p0 mbarrier.init.shared.b64 [signal], 1; st.shared.b32 [own+1024], r0; fence.proxy.async;
barrier.cluster.arrive; barrier.cluster.wait;
xor.b32 t1, block, 1; mapa.shared::cluster.u32 t2, own, t1; ld.shared::cluster.b32 o0, [t2+1024];
@p0 mbarrier.arrive.expect_tx.shared.b64 _, [signal], 512; mad.lo.u32 t3, block, 256, base;
@p0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [t3], [in], 256, [signal], 3;
WAIT: mbarrier.try_wait.parity.shared.b64 p1, [signal], 0; @!p1 bra WAIT;
ld.shared.b32 o1, [own]; shr.u32 o2, base, 24; mov.u32 o3, %cluster_ctaid.x; barrier.cluster.arrive; barrier.cluster.wait;
""", blocks=2, cluster=(2, 1, 1))  # fmt: skip
add("short_copies", """
mad.lo.u32 t1, tid, 16, base; rem.u32 t2, tid, 17; cp.async.cg.shared.global [t1], [in], 16, t2;
setp.lt.u32 p0, lane, 5; cp.async.ca.shared.global [own+4096], [in+8], 4, p0; cp.async.wait_all;
ld.shared.v4.b32 {o0, o1, o2, o3}, [t1]; ld.shared.b32 o4, [own+4096];
""")  # fmt: skip


def products_and_sums(seed):
    """Some have a loop or a branch. Each value is used, as in a compiler's output."""
    pick, lines, values, unused = random.Random(seed), [], [f"r{each}" for each in range(8)], []
    flush = pick.choice(["", ".ftz"])
    for index in range(10):
        name = pick.choice(["mul", "mul", "mul", "add", "add", "sub", "max"])
        a, b = (unused.pop() if unused and pick.random() < 0.5 else pick.choice(values) for _ in "ab")
        b = pick.choice([b, b, b, b, "0f3F9D70A4"]) if b in values[:8] else b
        lines.append(f"{name}{flush}.f32 t{index}, {a}, {b};")
        values.append(f"t{index}")
        unused.append(f"t{index}")
    lines += [f"mov.b32 o{index}, {each};" for index, each in enumerate(unused)]
    if seed % 3 == 1:
        lines.insert(pick.randrange(9), "setp.lt.s32 p0, r9, 0; @p0 bra END; st.shared.b32 [own], r9;")
    elif seed % 3 == 2:
        lines = [
            "mov.b32 t20, 0; LOOP:",
            *lines,
            "mov.b32 r0, o0; add.u32 t20, t20, 1; setp.lt.u32 p0, t20, 3; @p0 bra LOOP;",
        ]
    return "\n".join([*lines, "END:"])


def in_halves(body):
    """The same on float16. Only the low half of each word counts."""
    body = re.sub(r"((?:mul|add|sub|max)(?:\.ftz)?)\.f32 (.*?);", _on_halves, body.replace("0f3F9D70A4", "r8"))
    body = re.sub(r"mov\.b32 (o\d+), t(\d+);", r"cvt.u32.u16 \1, ht\2;", body).replace(
        "mov.b32 r0, o0;", "cvt.u16.u32 hr0, o0;"
    )
    return ".reg .b16 hr<9>, ht<10>;" + "".join(f"cvt.u16.u32 hr{each}, r{each};" for each in range(9)) + body


def _on_halves(found):
    return f"{found[1]}.f16 {', '.join('h' + each for each in found[2].split(', '))};"


for seed in range(int(os.environ.get("CONTRACTION_SEEDS", 36))):
    add(f"contraction-{seed}", products_and_sums(seed), "float32", 0.5, result="float32")
    if seed % 4 == 0:
        add(f"contraction-{seed}-halves", in_halves(products_and_sums(seed)), "float16", 0.5, result="float16")


def record(folder):
    from harness.run import arena, cuda

    blobs, results = Blobs(Path(folder)), {}
    for name, (text, given, plan) in PROGRAMS.items():
        program = program_of(text, blobs, **plan)
        outcome = arena.observe(
            program.plan.buffers, tensors_of(*given), cuda.launcher(program, blobs, jit=True), blobs
        )
        assert outcome.kind == "bits", (name, outcome)
        results[name] = fingerprint(blobs.get_tensors(outcome.bits))
    RECORD.write_text(json.dumps(results, indent=0) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(scratch)
