"""What becomes of the simulator's results: hazards, inexact bits and goldens of its own.

Most are handed in, as are those of a GPU, so that each pairing of the two costs no build.
"""

import numpy as np
import pytest
from msgspec.structs import replace

from harness.core import Blobs, Outcome
from harness.run import bundle

RIGHT = np.arange(16, dtype=np.float32)
RIGHT[0] = np.nan
OTHER_NAN = (RIGHT.view(np.uint32) + (np.arange(16) == 0)).astype(np.uint32).view(np.float32)
CLOSE, WRONG = RIGHT * np.float32(1.001), RIGHT + 1
ROWS = """
def floats(): return [np.array([np.nan, *range(1, 16)], "float32")]
GRID = dict(params={"row": NAMES}, inputs=floats, backends="tilelang-cuda")

@case(**GRID, reference=lambda a: a, tolerance=tolerance(rel=0.01))
def held(row): return mapped(lambda x: x, "float32", "float32")

@case(**GRID)
def free(row): return mapped(lambda x: x, "float32", "float32")
"""
THREADS = "in `tile`\nthread 0 writes at line 23: tile[i] = A[i];\nthread 32 reads at line 24: C[i] = tile[j];"


def inexact(values):
    return Outcome("bits", bits=values, inexact="the order of atomics matters")


class Table:
    """A case with a reference and one without, which have a point for each row."""

    def __init__(self, project, names, rules=""):
        self.project = project
        project.cases(f"NAMES = {list(names)}" + ROWS + rules)
        project.pytest("--golden-emit=built", arch="sm_90")
        self._built = [each for each, _ in bundle.read_results(project.root / "built")]

    def judge(self, evidence, given, *options, case="held", code=None):
        """`given` has each row's outcome, its kind or its values. The rows of the run are keyed like it."""
        blobs, results = Blobs(self.project.root.parent / "blobs"), []
        for built in self._built:
            name, _, row = built.id.partition("::")[2].removesuffix("-tilelang-cuda:sm_90]").partition("[")
            if name != case or row not in given:
                continue
            made, old = given[row], built.outcomes["default"]
            made = Outcome(made, THREADS) if isinstance(made, str) else made
            made = made if isinstance(made, Outcome) else Outcome("bits", bits=made)
            bits = None if made.bits is None else blobs.put_tensors({"out0": made.bits})
            made = replace(made, bits=bits, code=code or old.code, plan=old.plan, source=None if code else old.source)
            results.append(replace(built, outcomes={"default": made}, evidence=evidence))
        bundle.write_results(self.project.root / "results", results, blobs)
        run = self.project.pytest("--golden-results=results", *options, *(each.id for each in results), arch=None)
        run.rows = {name.partition("[")[2].removesuffix("-tilelang-cuda:sm_90]"): row for name, row in run.rows.items()}
        assert run.rows.keys() == given.keys(), run
        return run

    def record(self, *arguments, **options):
        return self.judge(*arguments, "--snapshot-update", **options)

    def ledger(self, case="held"):
        return (self.project.root / f"snapshots/demo/{case}/tilelang-cuda.sm_90.ledger").read_text()


@pytest.mark.slow
def test_faults_cover_hazards_and_the_signs_that_hardware_gives_of_them(project):
    bad_address = Outcome("crashed", "CUDA_ERROR_ILLEGAL_ADDRESS")
    # The fault's outcome, what the simulator sees and its verdict, and what a later real run gives and its verdict.
    rows = {
        "none": (None, "raced", "wrong", RIGHT, "pass"),
        "values": ("bits", "raced", "wrong", RIGHT, "pass"),
        "race": ("raced", "raced", "known", WRONG, "known"),
        "hidden": ("raced", "raced", "known", RIGHT, "pass"),
        "other": ("raced", "uninitialised", "wrong", "timed-out", "wrong"),
        "unstable": ("unstable", "uninitialised", "known", WRONG, "known"),
        "hang": ("deadlocked", "deadlocked", "known", "timed-out", "known"),
        "hang_values": ("deadlocked", "raced", "wrong", WRONG, "wrong"),
        "timeout": ("timed-out", "deadlocked", "known", RIGHT, "pass"),
        "crash": ("crashed", "out-of-bounds", "known", RIGHT, "pass"),
        "bounds": ("out-of-bounds", "out-of-bounds", "known", bad_address, "known"),
        "bounds_trap": ("out-of-bounds", "raced", "wrong", Outcome("crashed", "CUDA_ERROR_ASSERT"), "wrong"),
        "bounds_values": ("out-of-bounds", "deadlocked", "wrong", WRONG, "wrong"),
    }
    fault = "fault(held, 'a bug', params={{'row': {!r}}}, outcome={!r})\n".format
    table = Table(project, rows, "".join(fault(name, row[0]) for name, row in rows.items() if row[0]))

    def column(index):
        return {name: row[index] for name, row in rows.items()}

    assert table.record("ran", dict.fromkeys(rows, RIGHT)).status == 0
    before, run = project.stored(), table.record("model", column(1))
    assert run.verdicts == column(2) and project.stored() == before, run
    assert run.rows["none"]["summary"] == "raced: in `tile` [simulated on the CPU]"
    assert run.rows["none"]["details"][:2] == THREADS.splitlines()[1:] == run.rows["race"]["details"][1:]
    assert 'outcome="raced")' in run.text and "4 wrong: raced [" in run.text
    assert "excuses only wrong values" in " ".join(run.rows["values"]["details"])

    run = table.record("ran", column(3))
    assert run.verdicts == column(4) and "hang inputs" in table.ledger() and "timed-out" not in table.ledger(), run
    assert not run.rows["hidden"].get("faults"), "that a hazard stays hidden is no sign of a fix"


@pytest.mark.slow
def test_the_simulator_records_until_a_gpu_does(project):
    rule = "fault(free, 'a bug', params={'row': 'race'}, outcome='raced')"
    table = Table(project, ["plain", "nan", "race", "moved"], rule)
    simulated = {"plain": RIGHT, "nan": RIGHT, "race": "raced", "moved": RIGHT}
    run = table.judge("model", simulated, case="free")
    assert run.verdicts == dict.fromkeys(simulated, "unchecked") | {"race": "known"} and not project.stored(), run
    assert table.record("model", simulated, case="free").status == 0
    assert table.ledger("free").count("#model") == 4 and " raced default" in table.ledger("free")
    run = table.judge("model", simulated | {"moved": CLOSE, "race": RIGHT}, case="free")
    assert run.verdicts == {"plain": "pass", "nan": "pass", "race": "changed", "moved": "changed"}, run

    # Its record is no proof: the cell is simulated again, and a GPU job still gets it.
    cell = ["-k", "free and plain"]
    run = project.pytest(*cell, "--golden-require=same-code", arch=None)
    assert run.status == 1 and "the evidence is model" in run.text and "as the simulator recorded" in run.text
    assert "1 cell, 1 program" in project.golden("build", *cell, "--changed", "-o", "bundle").text
    # Nor is it a sibling, even once its evidence file is lost.
    folder = project.root / "snapshots/demo/free"
    kept = project.stored()
    (folder / "tilelang-cuda.sm_90.evidence").unlink()
    (folder / "tilelang-cuda.sm_90.ledger").rename(folder / "tilelang-cuda.sm_80.ledger")
    assert table.judge("ran", {"plain": RIGHT}, case="free").verdicts == {"plain": "new"}
    (folder / "tilelang-cuda.sm_80.ledger").unlink()
    for name, data in kept.items():
        (project.root / "snapshots" / name).write_bytes(data)

    real = {"plain": RIGHT, "nan": OTHER_NAN, "race": RIGHT, "moved": CLOSE}
    run = table.record("ran", real, case="free")
    assert run.verdicts == dict.fromkeys(real, "pass") | {"moved": "changed"} and run.status == 0, run
    assert "#model" not in table.ledger("free") and "raced" not in table.ledger("free")
    assert table.judge("ran", {"nan": RIGHT}, case="free").verdicts == {"nan": "changed"}
    before, run = project.stored(), table.record("model", simulated, case="free")
    assert run.status == 1 and "does not replace a record from a GPU" in run.text and project.stored() == before


@pytest.mark.slow
def test_only_a_reference_judges_what_is_inexact_or_of_other_tensor_cores(project):
    table = Table(project, ["close", "wrong", "fresh", "sampled", "exact"])
    assert table.record("ran", {"close": RIGHT, "wrong": RIGHT}).status == 0
    assert table.record("ran", {"close": RIGHT}, case="free").status == 0
    before = project.stored()
    run = table.record("model", {"close": inexact(CLOSE), "wrong": inexact(WRONG), "fresh": inexact(CLOSE)})
    assert run.verdicts == {"close": "pass", "wrong": "wrong", "fresh": "pass"} and project.stored() == before, run
    label = "right by the reference [simulated on the CPU; inexact: the order of atomics matters]"
    assert run.rows["close"]["summary"] == run.rows["fresh"]["summary"] == label
    given = {"close": inexact(CLOSE), "fresh": inexact(CLOSE)}
    run = table.record("model", given, case="free")
    assert set(run.verdicts.values()) == {"unchecked"} and "order of atomics" in run.text, run
    run = table.record("model", given, case="free", code="other.code")
    assert run.rows["close"]["summary"].startswith("its code changed") and project.stored() == before, run

    on_tensor_cores = {"code": "some.code.mma"}
    assert table.record("jit", {"sampled": CLOSE}, **on_tensor_cores).status == 0
    assert table.record("model", {"sampled": RIGHT, "exact": RIGHT}, **on_tensor_cores).status == 0
    before = project.stored()
    assert table.record("jit", {"exact": CLOSE}, **on_tensor_cores).status == 0 and project.stored() == before
    assert "#model exact" in table.ledger() and "#model sampled" not in table.ledger()


def test_plain_pytest_checks_the_recorded_arch_and_the_option_simulates(project):
    table = Table(project, ["one"])
    assert table.record("ran", {"one": RIGHT}).status == 0

    def evidence(*options):
        run = project.pytest("-k", "held", *options, arch=None)
        assert run.status == 0, run
        return [row["evidence"] for row in run.rows.values()]

    assert evidence() == ["same-code"] and evidence("--golden-model") == ["model"]
    assert project.pytest("--golden-model", "--golden-native").status == pytest.ExitCode.USAGE_ERROR
