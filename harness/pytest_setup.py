"""Sets a process up as pytest would: with the project's conftest.py files, its plugins and its autouse fixtures.

Any of them may patch a compiler or set its environment, so workers and the `golden` command need them too.
"""

import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest
from _pytest.config import ConftestImportFailure, _prepareconfig

from harness import backends
from harness.errors import GoldenError, UncheckedError, explain
from harness.settings import Settings

_ENTRY = "pytest_kernel_golden"


def _of_others(config: pytest.Config) -> list[object]:
    """Installed plugins that have nothing to do with a compiler. Their hooks would start reports and servers."""
    compilers = {package for name in backends.names() for package in backends.get(name).packages}
    return [
        plugin
        for plugin, distribution in config.pluginmanager.list_plugin_distinfo()
        if re.search("(site|dist)-packages", getattr(plugin, "__file__", None) or "site-packages")
        and compilers.isdisjoint(re.split(r"[^\w.-]", each)[0] for each in distribution.requires or ())
    ] + [config.pluginmanager.get_plugin(_ENTRY)]


def is_needed(config: pytest.Config, settings: Settings) -> bool:
    """Whether the project has any such code."""
    others = _of_others(config)
    modules = [each for each in config.pluginmanager.get_plugins() if isinstance(each, ModuleType)]
    return any(not (_is_builtin(each) or each in others) for each in modules) or any(
        any(folder.rglob("conftest.py")) or any((each / "conftest.py").exists() for each in folder.parents)
        for folder in settings.case_folders
    )


def arguments_of(config: pytest.Config) -> list[str]:
    """Those that give a worker the same configuration."""
    given = list(map(str, config.invocation_params.args))
    return [f"--rootdir={config.rootpath}", *([f"-c{config.inipath}"] if config.inipath else []), *given]


def load_conftests(config: pytest.Config, folder: Path) -> None:
    """Those of this folder and above."""
    with _as_golden_error():
        config.pluginmanager._loadconftestmodules(
            folder,
            config.getoption("importmode"),
            config.rootpath,
            consider_namespace_packages=config.getini("consider_namespace_packages"),
        )


class _Folder(pytest.Directory):
    def collect(self) -> list[pytest.Item]:
        return []


class _File(pytest.File):
    def collect(self) -> list[pytest.Item]:
        return []


class Setup:
    """A pytest session that runs no tests, and writes none of the files that its arguments name."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self._nodes: dict[Path, pytest.Collector] = {}
        self._plain_files: set[Path] = set()
        self._scratch = tempfile.TemporaryDirectory()
        quiet = ["-qq", "--no-header", "-s", "--assert=plain", "-p", _ENTRY, f"--golden-json={os.devnull}"]
        quiet.append(f"--golden-emit={os.devnull}")
        end = [*arguments, "--"].index("--")
        with _as_golden_error():
            self.config = config = _prepareconfig([*arguments[:end], *quiet, *arguments[end:]])
            vars(config.option).update(
                basetemp=self._scratch.name, log_file=os.devnull, cacheclear=False, xmlpath=None, verbose=-2
            )
            self._others = _of_others(config)
            self._hook("pytest_configure").call_historic(kwargs={"config": config})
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
            node = (_Folder if path.is_dir() else _File).from_parent(self.node(path.parent), path=path)
            with _as_golden_error():
                report = node.ihook.pytest_make_collect_report(collector=node)
            if not report.passed:
                raise (UncheckedError if report.skipped else GoldenError)(f"{path}: {report.longreprtext[-500:]}")
            self._nodes[path] = node
        return self._nodes[path]

    @contextmanager
    def fixtures(self, path: Path, name: str) -> Iterator[bool]:
        """The set-up and tear-down of a cell's test, if it has any. Wider scopes stay for the next one."""
        if path in self._plain_files:
            yield False
            return
        item = pytest.Function.from_parent(self.node(path), name=name, callobj=_no_test)
        set_up = self._hook("pytest_runtest_setup", item)
        if not item.fixturenames and all(_is_builtin(each.plugin) for each in set_up.get_hookimpls()):
            self._plain_files.add(path)
        self._session._setupstate.teardown_exact(item)
        try:
            set_up(item=item)
            yield True
        finally:
            # The cell's own test reports a tear-down that fails.
            with suppress(Exception):
                self._hook("pytest_runtest_teardown", item)(item=item, nextitem=item.parent)

    def close(self) -> None:
        """Lets the project's fixtures and hooks stop what they have started."""
        with self._scratch:
            self._session._setupstate.teardown_exact(None)
            builtin = list(filter(_is_builtin, self.config.pluginmanager.get_plugins()))
            self._hook("pytest_sessionfinish", without=builtin)(session=self._session, exitstatus=0)
            self._hook("pytest_unconfigure", without=builtin)(config=self.config)


def _is_builtin(plugin: object) -> bool:
    return (plugin.__name__ if isinstance(plugin, ModuleType) else type(plugin).__module__).startswith("_pytest.")


def _no_test() -> None:
    pass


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
