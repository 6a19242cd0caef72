"""Sets a process up as pytest would: with the project's conftest.py files, its plugins and its autouse fixtures.

Any of them may patch a compiler or set its environment, so workers and the `golden` command need them too.
"""

import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest
from _pytest.config import ConftestImportFailure, _prepareconfig

from harness import backends
from harness.core import Cell, Settings
from harness.core.errors import GoldenError, UncheckedError, explain
from harness.pool import spare
from harness.pool.worker import at_close
from harness.session.inert_code import COMPILERS, is_inert

_ENTRY = "pytest_kernel_golden"
_TEST_HOOKS = (
    *("pytest_itemcollected", "pytest_collection_modifyitems", "pytest_collection_finish"),
    *("pytest_runtest_protocol", "pytest_runtest_setup", "pytest_runtest_call", "pytest_pyfunc_call"),
    *("pytest_runtest_logstart", "pytest_runtest_teardown"),
)
_KERNEL_IMPORTS = [f"{word} {name}" for word in ("import", "from") for name in backends.DSL_MODULES if name != "torch"]
_IMPORTS_CONFTEST = re.compile(rb"import.*conftest|conftest import")


def _source(plugin: object) -> str:
    path = getattr(plugin, "__file__", None) or ""
    return Path(path).read_text(errors="replace") if path.endswith(".py") else ""


def _is_installed(plugin: object, distribution: Any) -> bool:
    """Also by `pip install --target`, but not as an editable checkout."""
    path = getattr(plugin, "__file__", None) or "site-packages"
    is_copied = Path(path).is_relative_to(distribution.locate_file("")) and distribution.read_text("RECORD")
    return bool(is_copied or re.search("(site|dist)-packages", path))


def _imports_a_compiler(distribution: Any) -> bool:
    """In any of its modules. Too many import torch for that to tell."""
    paths = [Path(each.locate()) for each in distribution.files or () if each.suffix == ".py"]
    texts = (path.read_bytes() for path in paths if path.is_file())
    return any(name.encode() in text for text in texts for name in _KERNEL_IMPORTS)


def has_fixtures(item: pytest.Function) -> bool:
    """Other than the one that syrupy gives every test."""
    return any(name != "request" and not name.startswith("_syrupy") for name in item.fixturenames)


def _of_others(config: pytest.Config) -> list[object]:
    """Installed plugins that have nothing to do with a compiler. Their hooks would start reports and servers."""
    return [
        plugin
        for plugin, distribution in config.pluginmanager.list_plugin_distinfo()
        if _is_installed(plugin, distribution)
        and not _imports_a_compiler(distribution)
        and not COMPILERS.search(
            " ".join([_source(plugin), *(each for each in distribution.requires or () if "extra" not in each)])
        )
    ] + [config.pluginmanager.get_plugin(name) for name in (_ENTRY, "harness.plugin")]


def to_share(config: pytest.Config, settings: Settings, arguments: list[str]) -> dict[str, Any]:
    """Fields of a Context. Where the project's set-up cannot reach a kernel, builders are spared running it again."""
    others = _of_others(config)
    modules = [each for each in config.pluginmanager.get_plugins() if isinstance(each, ModuleType)]
    texts = [_source(each) for each in modules if not (_is_builtin(each) or each in others)]
    for folder in settings.case_folders:
        texts += [path.read_text(errors="replace") for path in folder.rglob("conftest.py") if path.is_file()]
    sources = (path for folder in settings.case_folders for path in folder.rglob("*.py") if texts and path.is_file())
    is_used = config.getini("usefixtures") or any(_IMPORTS_CONFTEST.search(path.read_bytes()) for path in sources)
    return {
        "pytest_arguments": arguments if texts else None,
        "reaches_kernels": bool(is_used) or not all(map(is_inert, texts)),
        "warning_filters": (config.getini("filterwarnings"), config.getoption("pythonwarnings", None) or []),
    }


def arguments_of(config: pytest.Config) -> list[str]:
    """Those that give a worker the same configuration."""
    given = list(map(str, config.invocation_params.args))
    return [f"--rootdir={config.rootpath}", *([f"-c{config.inipath}"] if config.inipath else []), *given]


def load_conftests(config: pytest.Config, folder: Path) -> None:
    """Those of this folder and above."""
    with _as_golden_error():
        mode, namespaces = config.getoption("importmode"), config.getini("consider_namespace_packages")
        config.pluginmanager._loadconftestmodules(folder, mode, config.rootpath, consider_namespace_packages=namespaces)


class _Folder(pytest.Directory):
    def collect(self) -> list[pytest.Item]:
        return []


class CaseModule(pytest.Module):
    """A module to pytest, for fixtures of that scope, but one that it does not import."""

    def _getobj(self) -> ModuleType:
        module = ModuleType(self.path.stem)
        module.__file__ = str(self.path)
        return module

    def collect(self) -> Iterable[pytest.Item]:
        return []


class Setup:
    """A pytest session that runs no tests, and writes none of the files that its arguments name."""

    def __init__(self, arguments: Sequence[str], *, run_id: str | None = None) -> None:
        """A worker gives the `run_id` that it shares with the others."""
        self._nodes: dict[Path, pytest.Collector] = {}
        self._acts: dict[Path, bool] = {}
        self._scratch = tempfile.TemporaryDirectory()
        quiet = ["-qq", "--no-header", "-s", "--assert=plain", "-p", _ENTRY, f"--golden-json={os.devnull}"]
        quiet += [f"--golden-emit={os.devnull}", "--no-golden-capture", f"-pno:{spare.PLUGIN}"]
        end = [*arguments, "--"].index("--")
        with _as_golden_error():
            self.config = config = _prepareconfig([*arguments[:end], *quiet, *arguments[end:]])
            vars(config.option).update(
                basetemp=self._scratch.name, log_file=os.devnull, cacheclear=False, xmlpath=None, verbose=-2
            )
            # The snapshot fixture needs syrupy's session.
            self._others = [each for each in _of_others(config) if each is not sys.modules.get("syrupy")]
            config.pluginmanager.register(self)
            if run_id:
                # By this, code that is written for xdist knows to leave out what must happen once.
                identity = {"workerid": f"golden{os.getpid()}", "workercount": 1, "testrunuid": run_id}
                vars(config).update(workerinput=identity, workeroutput={})
            self._hook("pytest_configure").call_historic(kwargs={"config": config})
            # Any conftest.py may list plugins: it can be among the first when pytest is given its folder.
            config.pluginmanager._configured = False
            self._session = pytest.Session.from_config(config)
            self._hook("pytest_sessionstart")(session=self._session)

    def _hook(self, name: str, node: pytest.Item | None = None, *, without: Sequence[object] = ()) -> Any:
        """For a node, without the conftest.py files of other folders."""
        manager = self.config.pluginmanager
        plugins = {each.plugin for each in getattr(node.ihook if node else manager.hook, name).get_hookimpls()}
        elsewhere = manager.get_plugins() - plugins if node else ()
        return manager.subset_hook_caller(name, [*self._others, *elsewhere, *without])

    def node(self, path: Path) -> pytest.Collector:
        """Loads the conftest.py files of this folder or file, and those above it."""
        if not self.config.pluginmanager._is_in_confcutdir(path) or path == path.parent:
            return self._session
        if path not in self._nodes:
            node = (_Folder if path.is_dir() else CaseModule).from_parent(self.node(path.parent), path=path)
            with _as_golden_error():
                report = node.ihook.pytest_make_collect_report(collector=node)
            if not report.passed:
                raise (UncheckedError if report.skipped else GoldenError)(f"{path}: {report.longreprtext[-500:]}")
            self._nodes[path] = node
        return self._nodes[path]

    def _own_hook(self, name: str, node: pytest.Item | None = None) -> Any:
        builtin = filter(_is_builtin, self.config.pluginmanager.get_plugins())
        return self._hook(name, node, without=[*builtin, sys.modules.get("syrupy")])

    def acts_on(self, cell: Cell) -> bool:
        """Whether any fixture or hook of the project takes part in the tests of this cell's file."""
        if (path := cell.origin.path) not in self._acts:
            item = pytest.Function.from_parent(self.node(path), name=cell.name, callobj=lambda: None)
            plugins = {each.plugin for name in _TEST_HOOKS for each in self._own_hook(name, item).get_hookimpls()}
            self._acts[path] = bool(item.fixturenames or plugins - {self})
        return self._acts[path]

    def as_test[T](self, cell: Cell, body: Callable[[], T]) -> T:
        """Collects the cell's test alone, and runs `body` in its place. Fixtures of wider scopes stay for the next."""
        values: list[T] = []
        at_close(self.close)
        parent = self.node(cell.origin.path)
        item = pytest.Function.from_parent(parent, name=cell.name, callobj=lambda: values.append(body()))
        vars(item).update(cell=cell)
        self._session.items = [item]
        self._own_hook("pytest_itemcollected", item)(item=item)
        self._own_hook("pytest_collection_modifyitems")(session=self._session, config=self.config, items=[item])
        self._own_hook("pytest_collection_finish")(session=self._session)
        self._own_hook("pytest_runtest_protocol")(item=item, nextitem=None)
        if not values:
            raise GoldenError("a plugin runs tests in a way of its own, so its set-up cannot be given to the build")
        return values[0]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        """pytest's own, without the reports."""
        self._session._setupstate.teardown_exact(item)
        self._own_hook("pytest_runtest_logstart", item)(nodeid=item.nodeid, location=item.location)
        try:
            self._hook("pytest_runtest_setup", item)(item=item)
            self._hook("pytest_runtest_call", item)(item=item)
        finally:
            # The cell's own test reports a tear-down that fails.
            with suppress(Exception):
                self._hook("pytest_runtest_teardown", item)(item=item, nextitem=item.parent)
        return True

    def close(self) -> None:
        """Lets the project's fixtures stop what they have started."""
        self._session._setupstate.teardown_exact(None)
        # In a worker, these would take away what pytest's own process still needs.
        if not hasattr(self.config, "workerinput"):
            with self._scratch:
                self._own_hook("pytest_sessionfinish")(session=self._session, exitstatus=0)
                self._own_hook("pytest_unconfigure")(config=self.config)


def _is_builtin(plugin: object) -> bool:
    return (plugin.__name__ if isinstance(plugin, ModuleType) else type(plugin).__module__).startswith("_pytest.")


@contextmanager
def _as_golden_error() -> Iterator[None]:
    try:
        yield
    except ConftestImportFailure as error:
        raise GoldenError(explain(error.cause, str(error.path))) from None
    except GoldenError:
        raise
    except (pytest.UsageError, pytest.exit.Exception) as error:
        raise GoldenError(str(error)) from None
    except Exception as error:
        raise GoldenError(explain(error)) from None
