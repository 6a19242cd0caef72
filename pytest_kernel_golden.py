"""How pytest enters kernel-golden: options and a fixture.

pytest loads this module in every project, and some have a `harness` of their own. So ours is imported only once a
project sets `golden_cases` or a test asks for `tensor_snapshot`.
"""

import importlib
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from types import ModuleType

import pytest

REQUIREMENTS = ("ran", "same-code", "jit", "model")
_PASSED = pytest.StashKey[bool]()
_PATH_OPTIONS = ("--golden-results", "--golden-emit", "--golden-json")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("golden_cases", "folders of kernel-golden case files", type="paths")
    parser.addini("golden_snapshots", "the folder of goldens and ledgers", default="snapshots")
    parser.addini("golden_timeout", "seconds that one kernel may run", default="60")
    add = parser.getgroup("kernel-golden").addoption
    add("--golden-backend", action="append", default=[], metavar="NAMES", help="backends, comma-separated, or all")
    add("--golden-arch", action="append", default=[], metavar="ARCHS", help="archs, comma-separated, or all")
    add("--golden-require", choices=REQUIREMENTS, help="fail cells that are unchecked or have weaker evidence")
    add("--golden-native", action="store_true", help="run everything through its toolchain's own launcher")
    add("--golden-results", action="append", default=[], type=Path, metavar="DIR", help="judge these results")
    add("--golden-emit", type=Path, metavar="DIR", help="also write the results, for --golden-results")
    add("--golden-shard", metavar="I/N", help="run the I-th of N parts of the cells")
    add("--golden-json", type=Path, metavar="FILE", help="write each cell's verdict as JSON")


def _ours(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"harness.plugin.{name}")
    except ModuleNotFoundError as error:
        if not str(error.name).startswith("harness."):
            raise
        raise pytest.UsageError(f"{sys.modules['harness']} hides kernel-golden's `harness`: rename it") from None


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    """pytest seeks its ini file before it knows our options, and takes a path after one for a test to run."""
    given, joined = list(map(str, config.invocation_params.args)), list[str]()
    for argument in given:
        joined += [f"{joined.pop()}={argument}" if joined and joined[-1] in _PATH_OPTIONS else argument]
    if joined == given or config.getini("golden_cases"):
        return None
    quiet = "ignore:Module already imported:pytest.PytestAssertRewriteWarning"
    return pytest.main([*joined, "-W", quiet], list(config.invocation_params.plugins or ()))


def pytest_configure(config: pytest.Config) -> None:
    if config.getini("golden_cases"):
        _ours("hooks").install(config)
        return
    for name, value in vars(config.option).items():
        if name.startswith("golden_") and value:
            raise pytest.UsageError(f"--{name.replace('_', '-')} needs the ini option golden_cases; see `golden init`")


@pytest.fixture
def tensor_snapshot(request: pytest.FixtureRequest, snapshot: object) -> Iterator[object]:
    """`assert result == tensor_snapshot` for a tensor, an array, or a dict or tuple of them."""
    yield (made := _ours("tensor_snapshot").TensorSnapshot(request, snapshot))
    if request.node.stash.get(_PASSED, False):
        for record in made.pending:
            record()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    yield
    item.stash[_PASSED] = True


def pytest_assertrepr_compare(op: str, left: object, right: object) -> list[str] | None:
    sides = [side for side in (left, right) if type(side).__name__ == "TensorSnapshot"]
    return getattr(sides[0], "explanation", None) if sides and op == "==" else None
