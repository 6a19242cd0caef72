"""What plain pytest would compile in a project is what gets tested, and one file's patch stays its own."""

import gc

import pytest

from harness.backends.writes import note_writes, written
from harness.session import inert_code

KEPT = []

PLUS = "@case(inputs=counting, reference=lambda a: a + 7)\ndef {name}():\n    {first}\n    return mapped(lambda x: x + 7)\n"
OFF_BY_ONE = """
import tilelang
from tilelang import tvm

stock = tilelang.transform.Simplify

def broken(*args, **kwargs):
    tir = tvm.tirx
    edit = lambda s: tir.BufferStore(s.buffer, s.value + 1, s.indices) if isinstance(s, tir.BufferStore) else None
    rewrite = lambda f, *_: f.with_body(tir.stmt_functor.ir_transform(f.body, None, edit))
    return tvm.transform.Sequential([tir.transform.prim_func_pass(rewrite, opt_level=0), stock(*args, **kwargs)])

def apply():
    tilelang.transform.Simplify = broken
"""
APPLY = "import _off; _off.apply()"


def plus(name, first="pass"):
    return PLUS.format(name=name, first=first)


@pytest.fixture
def recorded(project):
    """One worker serves every file, in the order of their names."""
    project.env["GOLDEN_JOBS"] = "1"
    project.write("_off.py", OFF_BY_ONE)
    project.write("pytest.ini", "[pytest]\ngolden_cases = cases\npythonpath = .\n")
    for name in ("a", "b/b", "c"):
        project.cases(plus(name[0]), name)
    assert project.update().status == 0
    return project


def wrong(run):
    assert run.verdicts.keys() >= {"a", "b", "c"} and set(run.verdicts.values()) <= {"pass", "new", "wrong"}, run
    return {name for name, verdict in run.verdicts.items() if verdict == "wrong"}


@pytest.mark.slow
def test_a_patch_reaches_its_own_file_folder_or_kernel_and_no_cache(recorded):
    recorded.cases(f"{APPLY}\n{plus('b')}", "b/b")
    assert wrong(recorded.pytest()) == {"b"}
    recorded.cases(plus("b", APPLY) + plus("after"), "b/b")
    assert wrong(recorded.pytest()) == {"b"}
    recorded.cases(plus("b"), "b/b")
    conftest = recorded.write("cases/b/conftest.py", APPLY)
    assert wrong(recorded.pytest()) == {"b"}
    conftest.unlink()
    assert wrong(recorded.pytest()) == set()


@pytest.mark.parametrize(
    "conftest",
    [
        f"def pytest_addoption(parser): parser.addoption('--off', action='store_true')\ndef pytest_configure(config):\n    if config.getoption('off'): {APPLY}",
        "import pytest\ndef pytest_addoption(parser): parser.addoption('--off', action='store_true')\n@pytest.fixture(autouse=True)\ndef off(monkeypatch):\n    import _off\n    monkeypatch.setattr('tilelang.transform.Simplify', _off.broken)",
        f"import pytest\ndef pytest_addoption(parser): parser.addoption('--off', action='store_true')\ndef pytest_collection_modifyitems(items):\n    for item in items: item.add_marker(pytest.mark.skipif(False, reason=''))\n@pytest.hookimpl(wrapper=True)\ndef pytest_runtest_call(item):\n    if item.get_closest_marker('skipif'): {APPLY}\n    return (yield)",
        f"def pytest_addoption(parser): parser.addoption('--off', action='store_true')\ndef pytest_runtest_logstart():\n    {APPLY}",
    ],
    ids=["hook", "fixture", "around-the-call", "as-it-starts"],
)
@pytest.mark.slow
def test_the_projects_pytest_setup_reaches_every_command(recorded, conftest):
    recorded.write("conftest.py", conftest)
    recorded.edit("pytest.ini", "pythonpath", "addopts = --off\npythonpath")
    assert wrong(recorded.pytest()) == {"a", "b", "c"}
    run = recorded.golden("probe", "--pin", "--arch=cpu", "-k", "a.py", "--baseline=pinned.json")
    assert run.text.splitlines()[0].endswith(": wrong"), run


def test_commands_take_cases_from_another_checkout_whose_conftest_lists_plugins(project):
    project.cases(plus("a"))
    project.write("conftest.py", "pytest_plugins = ['pytest_kernel_golden']")
    project.root = project.root.with_name("elsewhere")
    project.write("pytest.ini", "[pytest]\ngolden_cases = '../my projét/cases'\n")
    run = project.golden("list", "--arch=cpu")
    assert run.status == 0 and "demo.py::a[tilelang-c" in run.text, run


@pytest.mark.slow
def test_an_installed_plugin_that_patches_through_a_helper_reaches_builders(project):
    project.write("site/plug.py", "def pytest_runtest_setup():\n    import _off; _off.apply()")
    project.write("site/_off.py", OFF_BY_ONE)
    project.write("site/plug-1.dist-info/METADATA", "Name: plug\nVersion: 1\n")
    project.write("site/plug-1.dist-info/RECORD", "plug.py,,\n_off.py,,\n")
    project.write("site/plug-1.dist-info/entry_points.txt", "[pytest11]\nplug = plug\n")
    project.cases(plus("a"))
    assert project.update(PYTHONPATH=project.root / "site").verdicts == {"a": "wrong"}


@pytest.mark.slow
def test_a_plugin_is_loaded_and_a_sessions_fixture_is_torn_down(recorded):
    recorded.write(
        "mine.py",
        f"""
        import os, pathlib, pytest

        @pytest.fixture(autouse=True, scope="session")
        def server():
            {APPLY}
            (running := pathlib.Path(f"{{os.getpid()}}.running")).touch()
            yield
            running.unlink()
        """,
    )
    assert wrong(recorded.pytest("-p", "mine")) == {"a", "b", "c"}
    assert not list(recorded.root.glob("*.running"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "patch",
    [
        "import _off, tilelang\nstock = tilelang.compile\ntilelang.compile = lambda *a, **k: (_off.apply(), stock(*a, **k))[1]",
        "import _kernels\nstock = _kernels.mapped\n_kernels.mapped = mapped = lambda f: stock(lambda x: f(x) + 1)",
    ],
    ids=["entry-point", "shared-helper"],
)
def test_other_kinds_of_patch(recorded, patch):
    recorded.cases(f"{patch}\n{plus('b')}", "b/b")
    assert wrong(recorded.pytest()) == {"b"}


@pytest.mark.parametrize(
    ("space", "write"),
    [
        ("it.__dict__", "it.x = 2"),
        ("it.__dict__", "it.y = 2"),
        ("it.__dict__", "del it.x"),
        ("it.__dict__", "vars(it).update(x=2)"),
        ("it.__dict__", "vars(it).clear()"),
        ("gc.get_referents(vars(type(it)))[0]", "type(it).x = it"),
        ("globals()", "global z; z = it"),
    ],
)
def test_a_write_is_noted_though_python_has_specialised_it(space, write):
    exec(
        f"class Thing:\n    def __init__(self): self.x = 1\ndef write(it): {write}\nspace = lambda it: {space}",
        names := {"gc": gc},
    )
    for _ in range(200):
        names["write"](names["Thing"]())
    KEPT.append(watched := names["space"](it := names["Thing"]()))
    note_writes(watched)
    assert id(watched) not in written
    names["write"](it)
    assert id(watched) in written


@pytest.mark.slow
def test_a_registered_callback_is_a_patch(project):
    options = ["--golden-backend=tilelang-cuda"]
    for name in "ac":
        project.cases(plus(name), name)
    project.cases(plus("b"), "b")
    assert set(project.pytest(*options, arch="sm_90").verdicts.values()) == {"pass"}
    hook = "import tilelang\ntilelang.register_cuda_postproc(lambda code, _: code.replace('+ 7', '+ 8'))\n"
    project.cases(hook + plus("b"), "b")
    assert list(project.pytest(*options, arch="sm_90", GOLDEN_JOBS="1").verdicts.values()) == ["pass", "wrong", "pass"]


@pytest.mark.slow
def test_a_function_that_is_added_to_a_compiler_is_a_patch(project):
    project.cases("""
    @case(inputs=counting, reference=lambda a: a + 7, backends="tilelang-cutedsl")
    def plus():
        import tilelang.language as T
        return mapped(lambda x: T.call_extern("int32", "tl.plus_seven", x))
    """)
    assert list(project.pytest(arch="sm_90").verdicts.values()) == ["wrong"]
    project.write("conftest.py", "import tilelang.contrib.cutedsl as tl\ntl.plus_seven = lambda x: x + 7")
    assert list(project.pytest(arch="sm_90").verdicts.values()) == ["pass"]


@pytest.mark.slow
def test_a_patch_reaches_a_kernel_that_a_library_has_compiled_before(recorded):
    recorded.write(
        "library.py",
        """
        import tilelang
        from _kernels import mapped

        @tilelang.jit(out_idx=[1])
        def plus():
            return mapped(lambda x: x + 7)
        """,
    )
    wrapper = "@case(inputs=counting, reference=lambda a: a + 7)\ndef {}():\n    import library; {}\n    return lambda a: library.plus()(a)\n"
    recorded.cases(wrapper.format("a", ""), "a")
    recorded.cases(wrapper.format("b", APPLY), "b/b")
    assert wrong(recorded.pytest()) == {"b"}


@pytest.mark.slow
def test_builders_that_import_the_same_patch_share_a_worker(recorded):
    recorded.write("patching.py", f"{APPLY}\nopen('imports', 'a').write('x')")
    recorded.cases("".join(plus(name, "import patching") for name in ("a", "x", "y")) + plus("z"), "a")
    assert wrong(recorded.pytest()) == {"a", "x", "y"} and (recorded.root / "imports").read_text() == "x"


@pytest.mark.slow
def test_a_packages_patch_is_shared_by_its_modules_and_a_modules_is_not(recorded):
    for name, first in {"lib/__init__": APPLY, "other/__init__": "", "other/patching": APPLY}.items():
        recorded.write(f"{name}.py", f"{first}\nopen('imports', 'a').write('{name[0]}')")
    for name in ("lib/one", "lib/two", "other/plain"):
        recorded.write(f"{name}.py", "thing = 1")
    firsts = {"a": "import lib.one", "v": "from lib.two import thing", "w": "from lib import one"}
    firsts |= {"x": "import other.patching", "y": "import other.plain", "z": "from other import plain"}
    recorded.cases("".join(plus(*each) for each in firsts.items()), "a")
    assert wrong(recorded.pytest()) == {"a", "v", "w", "x"} and (recorded.root / "imports").read_text().count("l") == 1


@pytest.mark.slow
def test_an_ordinary_conftest_is_not_disturbed(project):
    project.cases(plus("a"))
    project.write(
        "conftest.py",
        """
        import pathlib, pytest, torch

        KEY = pytest.StashKey()

        def pytest_sessionstart(session):
            if not hasattr(session.config, "workerinput"):
                pathlib.Path("artifacts").mkdir()

        def pytest_sessionfinish():
            pathlib.Path("artifacts").rmdir()

        def pytest_collection_modifyitems(items):
            for item in items:
                item.stash[KEY] = item.cell.id

        @pytest.fixture(autouse=True, scope="module")
        def wide(): ...

        @pytest.fixture(autouse=True)
        def each(request, snapshot, tmp_path):
            assert request.node.stash[KEY] and request.node in request.session.items and pathlib.Path("artifacts").exists()
        """,
    )
    assert project.update().status == 0


@pytest.mark.slow
def test_a_switch_of_torch_stays_in_its_file(project):
    case = '@case(dsl="torch", inputs=counting, reference=lambda a: a * 0 + {size})\ndef {name}():\n    import torch\n    {first}\n    return lambda a: a * 0 + torch.ones(1).itemsize\n'
    switch = "torch.set_default_dtype(torch.float64)"
    project.cases(f"import torch\n{switch}\n" + case.format(name="a", size=8, first=""), "a")
    project.cases(case.format(name="b", size=8, first=switch) + case.format(name="c", size=4, first=""), "b")
    run = project.update(GOLDEN_JOBS="1")
    assert run.status == 0 and len(run.rows) == 3, run


def test_what_a_builder_exports_reaches_its_own_compile_alone(project, tmp_path):
    for step in (1, 2):
        project.write(f"{step}/step.h", f'extern "C" inline int amount() {{ return {step}; }}')
    project.cases("""
    import os

    @case(inputs=counting, params={"folder": ["2", "none"]}, reference=lambda a, folder: a + 1 + (folder == "2"))
    def plus(folder):
        import tilelang.language as T
        if folder != "none":
            os.environ["CPATH"] = folder
        return mapped(lambda x: x + T.call_extern("int32", "amount")).with_attr("tilelang_compile_flags", ["-include step.h"])
    """)
    run = project.update(GOLDEN_JOBS="1", CPATH="1")
    assert run.status == 0 and len(run.rows) == 2, run


@pytest.mark.parametrize(
    ("flags", "environment", "added"),
    [
        ("-Ilater/on -Ibase", {}, "later/on/sub/op.h"),
        ("-isystem first -isystem base", {}, "first/sub/op.h"),
        ("", {"CPATH": "first:base"}, "first/sub/op.h"),
        ("-Ibase", {}, "base/sub/extra.h"),
    ],
    ids=["new-folder", "isystem", "cpath", "has-include"],
)
@pytest.mark.slow
def test_a_new_header_that_is_found_first_is_seen(project, flags, environment, added):
    bump = 'extern "C" inline int bump(int x) { return x + %d; }\n'
    project.write("first/other.h", "")
    project.write("base/sub/op.h", f'#if __has_include("extra.h")\n#include "extra.h"\n#else\n{bump % 1}#endif\n')
    project.cases(f"""
    @case(inputs=counting)
    def plus():
        import tilelang.language as T
        return mapped(lambda x: T.call_extern("int32", "bump", x)).with_attr("tilelang_compile_flags", ["{flags} -include sub/op.h"])
    """)
    assert project.update(**environment).status == 0
    project.write(added, bump % 2)
    assert project.pytest(**environment).verdicts == {"plus": "changed"}


@pytest.mark.parametrize(("text", "is_inert"), [
    ("import os, sys\nsys.path.insert(0, os.path.dirname(__file__))", True),
    ("import pytest\ndef pytest_collection_modifyitems(items): items[0].add_marker(pytest.mark.skip())", True),
    ("from pathlib import Path\nfrom pytest import fixture\n@fixture\ndef data(): return Path('a')", True),
    ("import pytest\ndef pytest_configure(config): pytest.n = config.getoption('--n')", False),
    ("import builtins\nbuiltins.FAST = 1", False),
    ("import math\nsetattr(math, 'pi', 3)", False),
    ("import os as system\nsystem.chdir('a')", False),
    ("from os import chdir\nchdir('a')", False),
    ("from os import *\nchdir('a')", False),
    ("import os\nos.environ['A'] = '1'", False),
    ("import random\nrandom.seed(0)", False),
    ("import pytest\n@pytest.fixture(autouse=True)\ndef each(): open('step', 'w').write('1')", False),
    ("import pytest\npytest.importorskip('knobs').N = 1", False),
    ("import sys\ndef pytest_runtest_setup(): sys.path.insert(0, 'a')", False),
    ("import pytest\n@pytest.fixture\ndef fast(mocker): mocker.patch('knobs.N', 2)", False),
    ("try:\n    import helper as json\nexcept ImportError:\n    import json", False),
    ("def pytest_runtest_setup(item): item.path.with_name('step').write_text('1')", False),
    ("def pytest_runtest_call(item): print(1, file=open('step', 'w'))", False),
    ("import pytest\ndef pytest_runtest_setup(item): 'slow' in item.keywords and pytest.skip()", True),
    ("from . import helper", False),
    ("import helper", False),
])  # fmt: skip
def test_only_a_conftest_that_is_known_to_be_inert_is_kept_from_builders(text, is_inert):
    assert inert_code.is_inert(text) == is_inert


@pytest.mark.slow
def test_what_a_conftest_keeps_for_a_builder_reaches_it(project):
    project.write("conftest.py", "STEPS = []\ndef pytest_configure(): STEPS.append(1)")
    project.cases("""
    @case(inputs=counting, reference=lambda a: a + 1)
    def plus():
        from conftest import STEPS
        return mapped(lambda x: x + sum(STEPS))
    """)
    assert project.update().verdicts == {"plus": "new"}
