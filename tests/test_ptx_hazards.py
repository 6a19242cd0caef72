"""Each kernel is sound as it stands. Without any one of its parts in <<...>>, it has the hazard named there."""

import re

import pytest
from msgspec.structs import replace
from ptx_programs import FILLED, program_of, tensors_of, text_of, wgmma

from harness.core import Blobs
from harness.run import model

OTHER = "xor.b32 t0, tid, 33; mad.lo.u32 t0, t0, 4, base;"
INIT = "setp.eq.u32 p0, tid, 0; @p0 mbarrier.init.shared.b64 [signal], 1; @p0 mbarrier.init.shared.b64 [signal+8], 128;"


def wait(label, address, parity):
    return f"{label}: mbarrier.try_wait.parity.shared.b64 p1, [{address}], {parity}; @!p1 bra {label};"


def load(offset):
    return (
        f"@p0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [base], [in+{offset}], 512, [signal];"
    )


EXPECT = "@p0 mbarrier.arrive.expect_tx.shared.b64 _, [signal], 512;"
SPIN = "SPIN: ld.volatile.global.b32 t1, [extra]; setp.ne.u32 p1, t1, 77; @p1 bra SPIN;"
KERNELS = {
    "barrier": f"{OTHER} st.shared.b32 [own], r0; <<raced bar.sync 0;>> ld.shared.b32 o0, [t0]; <<raced bar.sync 0;>> st.shared.b32 [own], r1;",
    "warp": "st.shared.b32 [own], r0; <<raced bar.warp.sync -1;>> xor.b32 t0, own, 4; ld.shared.b32 o0, [t0];",
    "bytes": "add.u32 t0, base, tid; st.shared.b8 [t0], r0; <<raced bar.sync 0;>> ld.shared.b32 o0, [base+64];",
    "global": "mad.wide.u32 d0, tid, 4, extra; st.global.b32 [d0], r0; <<raced bar.sync 0;>> ld.global.b32 o0, [extra];",
    "named": f"""{OTHER} setp.lt.u32 p0, tid, 32; setp.ge.u32 p1, tid, 64; @p1 bra END; @p0 st.shared.b32 [own], r0;
        <<deadlocked @p0 bar.arrive 1, 64;>> @p0 bra END; <<raced bar.sync 1, 64;>> ld.shared.b32 o0, [t0]; END: bar.sync 2;""",
    "ended threads": f"{OTHER} st.shared.b32 [own], r0; setp.ge.u32 p0, tid, 80; @p0 bra END; <<raced bar.sync 0;>> ld.shared.b32 o0, [t0]; END:",
    "atomics": "st.shared.b32 [own], 0; <<raced bar.sync 0;>> red.shared.add.u32 [base], 1; <<raced bar.sync 0;>> ld.shared.b32 o0, [base];",
    "cp.async": f"""{OTHER} cp.async.ca.shared.global [own], [in], 4; <<raced cp.async.commit_group;>> cp.async.ca.shared.global [own+512], [in], 4;
        <<raced cp.async.commit_group;>> <<raced cp.async.wait_group 1;>> <<raced bar.sync 0;>> ld.shared.b32 o0, [t0];""",
    "cp.async to an mbarrier": f"""{OTHER} {INIT} bar.sync 0; cp.async.ca.shared.global [own], [in], 4;
        <<deadlocked cp.async.mbarrier.arrive.noinc.shared.b64 [signal+8];>> <<raced {wait("A", "signal+8", 0)}>> ld.shared.b32 o0, [t0];""",
    "pipeline": f"""{INIT} <<raced bar.sync 0;>> <<deadlocked {EXPECT}>> {load(0)} <<raced {wait("A", "signal", 0)}>> ld.shared.b32 o0, [own];
        <<deadlocked mbarrier.arrive.shared.b64 _, [signal+8];>> <<raced {wait("B", "signal+8", 0)}>> {EXPECT} <<deadlocked {load(512)}>>
        <<raced {wait("C", "signal", 1)}>> ld.shared.b32 o1, [own];""",
    "bulk store": """setp.eq.u32 p0, tid, 0; st.shared.b32 [own], r0; <<raced fence.proxy.async;>> <<raced bar.sync 0;>>
        @p0 cp.async.bulk.global.shared::cta.bulk_group [extra], [base], 512; cp.async.bulk.commit_group;
        <<raced cp.async.bulk.wait_group.read 0;>> <<raced bar.sync 0;>> st.shared.b32 [own], r1;
        <<raced cp.async.bulk.wait_group 0;>> @p0 ld.global.b32 o0, [extra];""",
    "wgmma operands": wgmma("k32.s32.s8").replace(FILLED, FILLED.replace("fence.proxy.async; bar.sync 0;", "<<raced bar.sync 0;>> <<raced fence.proxy.async;>>")),
    "wgmma results": wgmma("k32.s32.s8").replace("wgmma.wait_group.sync.aligned 0;", "<<raced wgmma.wait_group.sync.aligned 0;>>"),
    "wgmma refill": wgmma("k32.s32.s8").replace("wgmma.wait_group", "<<raced wgmma.wait_group") + ">> st.shared.b32 [own+16384], r9; wgmma.wait_group.sync.aligned 0;",
    "unwritten": "<<uninitialised st.shared.b32 [own], 9;>> ld.shared.b32 t0, [own]; setp.ne.u32 p0, t0, 0; selp.b32 o0, 1, 2, p0;",
    "bounds": "add.u32 t0, own, 32260; <<out-of-bounds sub.u32 t0, t0, 4;>> st.shared.b32 [t0], r0;",
    "unused read": f"{OTHER} st.shared.b32 [own], r0; bar.sync 0; ld.shared.b32 t1, [t0]; add.u32 o0, t1, 1; <<raced mov.b32 o0, 5;>> st.shared.b32 [own], r1;",
    "unused read after a used one": f"{OTHER} st.shared.b32 [own], r0; bar.sync 0; ld.shared.b32 o0, [t0]; <<raced bar.sync 0;>> ld.shared.b32 t1, [t0]; st.shared.b32 [own], r1;",
    "one value": "mov.b32 t0, tid; <<raced mov.b32 t0, 7;>> st.shared.b32 [base], t0; ld.shared.b32 o0, [base];",
    "blocks": f"""mad.wide.u32 d0, tid, 4, extra; setp.eq.u32 p0, block, 0; @p0 bra READER; st.global.b32 [d0+4], r0; <<raced bar.sync 0;>>
        setp.ne.u32 p1, tid, 0; @p1 bra END; <<raced membar.gl;>> <<deadlocked st.volatile.global.b32 [extra], 77;>> bra END;
        READER: <<raced {SPIN}>> ld.global.b32 o0, [d0+4]; END:""",
    "another thread's fence": f"""setp.eq.u32 p0, block, 0; @p0 bra READER; setp.eq.u32 p2, tid, 64; @p2 st.global.b32 [extra+4], r0; <<raced @p2 membar.gl;>>
        bar.sync 0; setp.eq.u32 p1, tid, 0; @p1 st.volatile.global.b32 [extra], 77; bra END; READER: {SPIN} ld.global.b32 o0, [extra+4]; END:""",
    "cluster": """st.shared.b32 [own], r0; <<deadlocked barrier.cluster.arrive;>> <<raced barrier.cluster.wait;>>
        xor.b32 t1, block, 1; mapa.shared::cluster.u32 t2, own, t1; ld.shared::cluster.b32 o0, [t2];
        barrier.cluster.arrive; <<raced barrier.cluster.wait;>>""",
    "arrival and end": f"{OTHER} setp.lt.u32 p0, tid, 32; setp.ge.u32 p1, tid, 64; @p1 bra END; @p0 st.shared.b32 [own], r0; @p0 bar.arrive 1, 64; @p0 bra END; <<raced bar.sync 1, 64;>> ld.shared.b32 o0, [t0]; END:",
    "one barrier for two teams": "mov.b32 t0, 1; <<raced shr.u32 t0, tid, 6;>> bar.sync t0, 64;",
    "too large a barrier": "mov.b32 t0, 256; <<deadlocked mov.b32 t0, 128;>> bar.sync 1, t0;",
    "too many arrivals": "mov.b32 t0, 96; <<raced mov.b32 t0, 128;>> setp.eq.u32 p0, tid, 0; @p0 mbarrier.init.shared.b64 [signal], t0; bar.sync 0; mbarrier.arrive.shared.b64 _, [signal];",
    "a single look": f"{INIT} bar.sync 0; {EXPECT} {load(0)} A: mbarrier.test_wait.parity.shared.b64 p1, [signal], 0; <<raced @!p1 bra A;>> ld.shared.b32 o0, [own];",
    "overwritten mbarrier": f"{INIT} bar.sync 0; mov.u32 t0, signal; <<uninitialised mov.u32 t0, base;>> @p0 st.shared.b32 [t0], 0; bar.sync 0; {EXPECT}",
    "one value after a read": "setp.eq.u32 p0, tid, 0; @p0 st.shared.b32 [base], 5; @p0 ld.shared.b32 o0, [base]; <<raced bar.sync 0;>> st.shared.b32 [base], 0;",
    "unused after a shuffle": """and.b32 t0, tid, 31; mad.wide.u32 d0, t0, 4, extra; ld.global.b32 t1, [d0]; shfl.sync.bfly.b32 t2, t1, 1, 31, -1;
        bar.warp.sync -1; mov.b32 o0, t2; <<raced mov.b32 o0, 0;>> setp.lt.u32 p0, tid, 32; @p0 st.global.b32 [d0], t2;""",
    "last ticket": """setp.eq.u32 p0, tid, 0; @p0 st.shared.b32 [base+512], 0; bar.sync 0; st.shared.b32 [own], r0; atom.acq_rel.cta.shared.add.u32 t0, [base+512], 1;
        mov.b32 t1, 5; <<raced mov.b32 t1, 127;>> setp.eq.u32 p1, t0, t1; @p1 ld.shared.b32 o0, [base+400];""",
}  # fmt: skip
PLANS = {
    "blocks": {"blocks": 2},
    "another thread's fence": {"blocks": 2},
    "cluster": {"blocks": 2, "cluster": (2, 1, 1)},
}
PART = re.compile(r"<<(\S+) (.*?)>>", re.S)


def simulated(folder, body, **plan):
    blobs = Blobs(folder)
    return model.observe(program_of(text_of(PART.sub(r"\2", body)), blobs, **plan), tensors_of(), blobs, blobs, "sm_90")


@pytest.mark.parametrize("name", KERNELS)
def test_each_missing_part_is_found(tmp_path, name):
    body, plan = KERNELS[name], PLANS.get(name, {})
    sound = simulated(tmp_path, body, **plan)
    assert sound.kind == "bits" and (sound.inexact is None or name == "last ticket"), sound
    parts = list(PART.finditer(body))
    found = [(part[2], simulated(tmp_path, body[: part.start()] + body[part.end() :], **plan).kind) for part in parts]
    assert parts and found == [(part[2], part[1]) for part in parts]


@pytest.mark.parametrize(("used", "kind"), [("t2", "bits"), ("t3", "uninitialised")])
def test_a_load_may_run_past_its_array_with_a_part_that_is_never_used(tmp_path, used, kind):
    body = f"st.shared.b32 [three+8], 5; bar.sync 0; ld.shared.v4.b32 {{t0, t1, t2, t3}}, [three]; mov.b32 o0, {used};"
    text, blobs = text_of(body, ".shared .align 16 .b8 three[12];"), Blobs(tmp_path)
    outcome = model.observe(program_of(text, blobs), tensors_of(), blobs, blobs, "sm_90")
    assert outcome.kind == kind, outcome


def test_a_race_names_the_buffer_both_threads_and_both_lines(tmp_path):
    body = f"{OTHER}\n//@ line 7: tile[i] = a;\nst.shared.b32 [own], r0;\n//@ line 8: c = tile[i ^ 33];\nld.shared.b32 o0, [t0];"
    assert simulated(tmp_path, body).detail.splitlines() == [
        "nothing orders two accesses to byte 132 of tile in shared memory",
        "thread 33 of block 0 writes it at line 7: tile[i] = a;",
        "thread 0 of block 0 reads it at line 8: c = tile[i ^ 33];",
    ]


def test_blocks_race_also_if_they_do_not_run_side_by_side(tmp_path, monkeypatch):
    monkeypatch.setattr("harness.ptx.machine._BATCH_THREADS", 128)
    outcome = simulated(tmp_path, "mad.wide.u32 d0, tid, 4, extra; st.global.b32 [d0], r0;", blocks=2)
    assert outcome.kind == "raced" and "byte 0 of buffer 2" in outcome.detail and "of block 1" in outcome.detail


@pytest.mark.parametrize(("waits", "is_dependent", "kind"), [(1, True, "bits"), (0, True, "raced"), (0, False, "bits")])
def test_a_launch_that_may_start_early_must_wait(tmp_path, waits, is_dependent, kind):
    blobs, wait = Blobs(tmp_path), "setp.eq.u32 p0, tid, 0; @p0 griddepcontrol.wait; bar.sync 0;"
    program = program_of(text_of(wait if waits else ""), blobs)
    (launch,) = program.plan.launches
    twice = replace(program.plan, launches=(launch, replace(launch, is_dependent=is_dependent)))
    assert model.observe(replace(program, plan=twice), tensors_of(), blobs, blobs, "sm_90").kind == kind
