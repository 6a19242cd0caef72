"""`golden fuzz`, mostly against a C++ compiler that has been given a fault."""

import json
import math
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest
from msgspec.structs import replace

from harness import inputs
from harness.core import Target
from harness.generate.causes import Cause, Causes, Failure
from harness.generate.findings import case_file
from harness.generate.generator import generate
from harness.generate.kernel import GeneratedKernel, Parameter
from harness.generate.shrinking import Shrinker
from harness.generate.traits import traits_of
from harness.generate.trials import Answer, Answers
from harness.sequential import UndefinedError

FAULTY_COMPILER = """\
#!/bin/sh
for word; do case $word in *.cpp) sed -i 's/ ^ / | /g' "$word";; esac; done
exec g++ "$@"
"""
ON_C = "fuzz", "--backend=tilelang-c", "--json=run.json"


def shows_the_planted_fault(kernel):
    if "^" not in kernel.body:
        return False
    try:
        wrong = replace(kernel, body=kernel.body.replace(" ^ ", " | ")).meaning().outputs
    except UndefinedError:
        return True
    return not all(np.array_equal(each, wrong[name]) for name, each in kernel.meaning().outputs.items())


@pytest.fixture(scope="module")
def seed():
    """The option for one whose first programs meet the faulty compiler, whatever the generator has become."""
    for number in range(99):
        if sum(shows_the_planted_fault(generate(number, each, is_for_cpu=True)) for each in range(24)) >= 2:
            return f"--seed={number}"


@pytest.fixture
def faulty(project):
    project.write("cxx", FAULTY_COMPILER).chmod(0o755)
    project.env["CXX"] = str(project.root / "cxx")
    return project


def report(project):
    return json.loads((project.root / "run.json").read_text())


def test_a_seed_gives_the_same_programs_and_their_inputs_are_as_printed():
    for number in range(12):
        kernel = generate(5, number, is_for_cpu=number % 3 == 0)
        assert kernel == generate(5, number, is_for_cpu=number % 3 == 0) != generate(6, number, is_for_cpu=False)
        assert list(kernel.meaning().outputs) == [each.name for each in kernel.parameters if each.is_output]
        for parameter, value in zip(kernel.parameters, kernel.arguments, strict=True):
            printed = eval(parameter.source, {"inputs": inputs})
            np.testing.assert_array_equal(getattr(printed, "value", printed), value, strict=True)


def test_shrinking_keeps_what_fails_and_little_else():
    def reduces(kernel):
        """One in a branch that is never taken does not count."""
        return any(each.startswith("reduce ") for each in traits_of(kernel))

    kernels = (generate(5, number, is_for_cpu=False) for number in range(99))
    shrinker = Shrinker(next(each for each in kernels if reduces(each) and each.lines > 14))
    while shrinker.candidates:
        shrinker.tell(list(map(reduces, shrinker.candidates)))
    assert reduces(shrinker.best) and shrinker.best.lines <= 8 and shrinker.best.meaning().outputs


def test_shrinking_cuts_a_chain_of_tiles_at_both_ends():
    body = """with T.Kernel(1, threads=1):
    first = T.alloc_local((4,), 'int32')
    second = T.alloc_local((4,), 'int32')
    for i in T.serial(4):
        first[i] = A[i]
    for i in T.serial(4):
        second[i] = first[i ^ 1]
    for i in T.serial(4):
        C[i] = second[i]"""
    tensors = Parameter("A", (4,), "int32", 0, 99), Parameter("C", (4,), "int32", 0, 3, is_output=True)
    shrinker = Shrinker(GeneratedKernel(tensors, body))
    while shrinker.candidates:
        shrinker.tell(["first[i ^ 1]" in each.body for each in shrinker.candidates])
    assert shrinker.best.body.splitlines()[1:] == ["    for i in T.serial(4):", "        second[i] = first[i ^ 1]"]


def test_shrinking_leaves_a_tensor_only_the_oddity_that_its_failure_needs():
    source = Parameter("A", (2, 16), "int32", 0, 99, gap=8)
    target = Parameter("C", (2, 13), "int32", 0, 3, is_output=True, dynamic_axis=0, uncut_shape=(2, 16))
    body = "with T.Kernel(1, threads=32):\n    for i, j in T.Parallel(2, 16):\n        C[i, j] = A[i, j]"
    shrinker = Shrinker(kernel := GeneratedKernel((source, target), body))
    assert traits_of(kernel) == {"Strided", "dynamic", "write past the end"}
    while shrinker.candidates:
        shrinker.tell(["dynamic" in traits_of(each) for each in shrinker.candidates])
    assert traits_of(shrinker.best) == {"dynamic"}


@pytest.mark.parametrize(("word", "head"), [
    ("T.Persistent", "with T.Kernel(3, threads=32) as block:"),
    ("T.use_swizzle", "with T.Kernel(1, threads=32)"),
])  # fmt: skip
def test_shrinking_leaves_a_grid_only_what_its_failure_needs(word, head):
    body = """with T.Kernel(3, threads=64) as block:
    T.use_swizzle(2)
    for bx, by in T.Persistent([2, 3], 3, block, 2):
        C[bx, by] = 7"""
    shrinker = Shrinker(GeneratedKernel((Parameter("C", (2, 3), "int32", 0, 3, is_output=True),), body))
    while shrinker.candidates:
        shrinker.tell([word in each.body for each in shrinker.candidates])
    assert shrinker.best.body.startswith(head) and traits_of(shrinker.best) == {word.removeprefix("T.")}


class FailingOn:
    """Stands for a compiler that gets each kernel with this word wrong."""

    def __init__(self, word):
        self.word = word

    def run(self, kernels):
        return [Answers((Answer("bits" if self.word in each.body else "right"),)) for each in kernels]


@pytest.mark.parametrize(("word", "is_declared"), [("%", True), ("T.popcount", False)])
def test_a_declared_fault_does_not_swallow_another_on_its_line(word, is_declared):
    tensors = Parameter("A", (8,), "int32", 0, 99), Parameter("C", (8,), "int32", 0, 3, is_output=True)
    kernel = GeneratedKernel(tensors, "with T.Kernel(8, threads=1) as bx:\n    C[bx] = T.popcount(A[bx]) % 3")
    causes = Causes(trials := FailingOn(word), [declared := Cause(frozenset(["Mod"]), ("bits",), place="here")])
    causes.open.append(Failure(7, kernel, *trials.run([kernel])))
    causes.settle(list, math.inf)
    assert [each.numbers for each in causes.all] == ([[7]] if is_declared else [[], [7]]) and causes.all[0] is declared


@pytest.mark.parametrize(
    ("seen", "simulated", "status"),
    [
        ("bits", "raced", "raced"),
        ("timed-out", "deadlocked", "deadlocked"),
        ("crashed", "out-of-bounds", "out-of-bounds"),
        ("crashed", "raced", "crashed"),
        ("bits", "right", "bits"),
    ],
)
def test_a_failure_on_a_gpu_is_named_by_the_hazard_that_explains_it(seen, simulated, status):
    answer = Answer(seen, evidence="ran").explained_by(Answer(simulated, evidence="model"))
    assert (answer.status, answer.evidence) == (status, "ran")


def test_a_case_file_gives_the_releases_that_were_seen_wrong():
    statuses = {
        "0.1.9": "right",
        "0.1.10.post1": "bits",
        "0.1.11": "unjudged",
        "0.1.12": "refused",
        "0.1.13+cu128": "bits",
        "0.1.14": "right",
    }
    answers = {name: Answer(each) for name, each in statuses.items()}
    failure = Failure(0, generate(5, 0, is_for_cpu=True), Answers((Answer("bits"),)))
    text = case_file(failure, "found", 5, Target("tilelang-c", "x86_64"), answers)
    assert 'versions=">=0.1.10.post1,!=0.1.12,<=0.1.13"' in text


@pytest.mark.slow
def test_a_planted_fault_is_found_shrunk_written_and_then_known(faulty, seed):
    run = faulty.golden(*ON_C, seed, "--count=24")
    first = report(faulty)
    assert run.status == 1 and first["programs"] == 24 and first["judged"] >= 16
    finding = next(each for each in first["findings"] if "BitXor" in each["summary"])
    assert finding["is_shrunk"] and finding["lines"] <= 8 and finding["file"] in run.text
    for each in first["findings"]:
        shutil.move(faulty.root / each["file"], faulty.root / "cases")
    assert faulty.update().status == 0
    assert set(faulty.pytest().verdicts.values()) == {"known"}
    assert faulty.golden(*ON_C, seed, "--count=24").status == 0
    assert sum(map(len, report(faulty)["known"].values())) == sum(len(each["programs"]) for each in first["findings"])


def test_a_few_programs_are_judged_outside_any_project(empty):
    run = empty.golden(*ON_C, "--count=4")
    assert run.status == 0 and "4 programs" in run.text and report(empty)["judged"] >= 3


@pytest.mark.slow
def test_ctrl_c_keeps_the_failures_that_are_not_shrunk(faulty, seed):
    process = subprocess.Popen(["golden", *ON_C, seed, "--minutes=9"], cwd=faulty.root, env=faulty.env)
    while process.poll() is None and not ((faulty.root / "run.json").exists() and report(faulty)["findings"]):
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    files = {faulty.root / each["file"] for each in report(faulty)["findings"]}
    assert files and files == set((faulty.root / "findings").rglob("*.py"))


@pytest.mark.parametrize(("options", "words"), [
    (["--old=0.1.12"], "give both --old and --new"),
    (["--backend=tilelang-c", "--arch=sm_90"], "name one arch"),
    (["--count=0"], "not in the range"),
])  # fmt: skip
def test_bad_options_are_refused(empty, options, words):
    run = empty.golden("fuzz", *options)
    assert run.status and words in run.text and not (empty.root / "findings").exists()


@pytest.mark.slow
def test_a_run_that_judges_nothing_fails(project):
    project.write("cxx", "#!/bin/sh\ncase $1 in -dump*) exec g++ $1;; esac\nexit 1").chmod(0o755)
    run = project.golden(*ON_C, "--count=4", CXX=str(project.root / "cxx"))
    assert run.status == 1 and "no program could be judged" in run.text
