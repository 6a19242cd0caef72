"""Triton with no GPU: its launchers become plans, whose values come from the simulator."""

import pytest
from test_plans import built

from harness.core.records import Native, Pointer, Program

KERNELS = """
import torch
import triton
import triton.language as tl

@triton.jit
def add(a, c, amount, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(c + i, tl.load(a + i, mask=i < n) + amount, mask=i < n)
"""


@pytest.mark.slow
def test_launchers_as_people_write_them_get_values(project, triton_site):
    project.env["PYTHONPATH"] = str(triton_site)
    project.cases(
        KERNELS
        + """
@case(dsl="triton", inputs=counting, reference=lambda a: a + 3)
def one_line(): return lambda a, c: add[(2,)](a, c, 3, 16, BLOCK=8)

@case(dsl="triton", inputs=counting, reference=lambda a: a + np.repeat([3, 5], 8).astype("int32"))
def halves():
    def launch(a, c):
        add[(1,)](a, c, 3, 8, BLOCK=8)
        add[(1,)](a[8:], c[8:], 5, 8, BLOCK=8)
    return launch

@case(dsl="triton", inputs=counting, reference=lambda a: a.reshape(4, 4) + 8)
def wrapper():
    def launch(a):
        between, c = torch.empty_like(a), torch.empty(16, dtype=a.dtype, device=a.device)
        for source, target in ((a, between), (between, c)):
            add[lambda meta: (triton.cdiv(a.numel(), meta["BLOCK"]),)](source, target, 4, 16, BLOCK=8)
        return c.view(4, 4)
    return launch

@case(dsl="triton", inputs=counting, reference=lambda a: a + 3)
def tuned():
    configs = [triton.Config({"BLOCK": 4}, num_warps=1), triton.Config({"BLOCK": 16})]
    kernel = triton.autotune(configs, key=["n"])(add)
    return lambda a, c: kernel[lambda meta: (16 // meta["BLOCK"],)](a, c, 3, 16)

@case(dsl="triton", inputs=counting, reference=lambda a: a + 3)
def short_grid(): return lambda a, c: add[(1,)](a, c, 3, 16, BLOCK=8)

@case(dsl="triton", inputs=counting, reference=lambda a: 2 * a + 3)
def computes(): return lambda a, c: add[(2,)](a * 2, c, 3, 16, BLOCK=8)
"""
    )
    run = project.pytest(arch="sm_90")
    verdicts = {name.partition("[")[0]: verdict for name, verdict in run.verdicts.items()}
    right = dict.fromkeys(["one_line", "halves", "wrapper", "tuned", "computes"], "pass")
    assert verdicts == right | {"short_grid": "wrong"}, run

    values = {name.partition("[")[0]: each for name, each in built(project, "--arch=sm_90").items()}
    assert [name for name, each in values.items() if not isinstance(each, Program)] == ["computes"]
    assert "do that in the inputs or the reference" in values["computes"].reason
    assert values["halves"].plan.launches[1].arguments[:2] == (Pointer(0, 32), Pointer(1, 32))
    assert [(each.grid, each.block) for each in values["tuned"].plan.launches] == [((4, 1, 1), (32, 1, 1))]

    project.edit("cases/demo.py", "+ amount", "- amount")
    assert list(project.pytest("-k", "one_line", arch="sm_90").verdicts.values()) == ["wrong"]


@pytest.mark.slow
def test_what_a_trace_cannot_follow_goes_to_the_launcher(project, triton_site):
    project.cases(
        KERNELS
        + """
import contextlib, os
from unittest import mock

@triton.jit
def typed(a, c, amount: tl.int32):
    tl.store(c, tl.load(a) + amount)

def plain(a, c, **options): add[(1,)](a, c, 3, 16, BLOCK=16, **options)

def knob(a, c):
    with triton.knobs.language.scope():
        triton.knobs.language.default_fp_fusion = False
        plain(a, c)

def variable(a, c):
    with mock.patch.dict(os.environ, DISABLE_PTXAS_OPT="1"):
        plain(a, c)

def after_trying(first):
    def launch(a, c):
        with contextlib.suppress(Exception):
            return first(a, c)
        plain(a, c)
    return launch

zeroing = triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32})], key=[], reset_to_zero=["c"])(add)
WAYS = {
    "knob": knob,
    "variable": variable,
    "override": lambda a, c: plain(a, c, ir_override="kernel.ttir"),
    "copy": after_trying(lambda a, c: plain(a.clone(), c)),
    "query": after_trying(lambda a, c: torch.cuda.get_device_properties(0)),
    "float": lambda a, c: typed[(1,)](a, c, 2.0),
    "wide": lambda a, c: typed[(1,)](a, c, 2**31),
    "zeroing": lambda a, c: zeroing[(1,)](a, c, 3, 16),
}

@case(dsl="triton", params={"way": WAYS}, inputs=counting, reference=lambda a: a + 3)
def launch(way): return way
"""
    )
    values = built(project, "--arch=sm_90", PYTHONPATH=str(triton_site))
    planned = [name for name, each in values.items() if not isinstance(each, Native)]
    assert planned == ["launch[zeroing-triton:sm_90]"] and isinstance(values[planned[0]], Program)


def test_the_simulator_gives_the_bits_that_triton_gave_on_hardware(corpus, triton_site):
    # The last cell's NaNs have other payloads than the hardware's.
    cells = ["cases/founding.py", "cases/specials.py::decode[float16-float64-triton:sm_90]"]
    run = corpus.pytest(*cells, "--golden-backend=triton", "--golden-model", arch="sm_90", PYTHONPATH=str(triton_site))
    assert run.status == 0 and {row["evidence"] for row in run.rows.values()} == {"model"}, run


@pytest.mark.slow
def test_a_race_quotes_the_python_line_wherever_an_edit_moves_it(project, triton_site):
    line = "tl.store(c + i, tl.load(a + i) + tl.program_id(0))"
    source = f"""{KERNELS}
@triton.jit
def overlap(a, c):
    i = tl.arange(0, 16)
    {line}

@case(dsl="triton", inputs=counting, reference=lambda a: a)
def racy(): return lambda a, c: overlap[(2,)](a, c)
"""
    for padding in ("", "\n\n"):
        number = project.cases(f"import os{padding}{source}").read_text().splitlines().index(f"    {line}") + 1
        assert f"demo.py line {number}: {line}" in project.pytest(arch="sm_90", PYTHONPATH=str(triton_site)).text
