"""How pytest enters kernel-golden: options and a fixture.

pytest loads this module in every project, and some have a `harness` of their own. So ours is imported only once a
project sets `golden_cases`, a run captures, or a test asks for `tensor_snapshot`.
"""

import contextlib
import importlib
import json
import os
import sys
from collections.abc import Generator
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

_PATH_OPTIONS = ("--golden-results", "--golden-emit", "--golden-json")
_UNFINISHED = {"failed": True, "errors": ["the run did not finish: see pytest's output"], "cells": []}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("golden_cases", "folders of kernel-golden case files", type="paths")
    parser.addini("golden_snapshots", "the folder of goldens and ledgers", default="snapshots")
    parser.addini("golden_max_kb", "a larger golden is stored as digests and a sample", default="512")
    parser.addini("golden_timeout", "seconds that one kernel may run", default="60")
    parser.addini("golden_capture", "make a cell of each kernel launch in ordinary tests", type="bool", default=False)
    parser.addini("golden_capture_max_kb", "golden_max_kb for captured launches", default="16")
    add, evidence = parser.getgroup("kernel-golden").addoption, ("ran", "same-code", "jit", "model", "build")
    add("--golden-capture", action="store_true", default=None, help="make a cell of each kernel launch in tests")
    add("--no-golden-capture", action="store_true", default=None, help="do not, whatever else says so")
    add("--golden-backend", action="append", default=[], metavar="NAMES", help="backends, comma-separated, or all")
    add("--golden-arch", action="append", default=[], metavar="ARCHS", help="archs, comma-separated, or all")
    add("--golden-require", choices=evidence, help="fail cells with weaker evidence; build: that do not compile")
    add("--golden-native", action="store_true", help="run everything through its toolchain's own launcher")
    add("--golden-model", action="store_true", help="simulate even where a GPU or a record would answer")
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


def _forget_earlier_run(option: Any, *, is_worker: bool) -> None:
    """A run can stop anywhere, and what an earlier one wrote must not pass for its output."""
    # xdist starts a worker anew after a crash, when this run's own output may be there already.
    if option.help or option.version or option.collectonly or is_worker:
        return
    with contextlib.suppress(OSError):  # It shows again when the real output is written.
        if option.golden_json and (option.golden_json.is_file() or not option.golden_json.exists()):
            option.golden_json.write_text(json.dumps(_UNFINISHED))
    with contextlib.suppress(OSError):
        results = option.golden_emit and not option.golden_results and option.golden_emit / "results.json"
        if results and results.read_bytes().startswith(b'{"format":'):
            results.unlink()


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    _forget_earlier_run(early_config.known_args_namespace, is_worker="PYTEST_XDIST_WORKER" in os.environ)
    option = early_config.known_args_namespace
    if _captures(early_config, option) and not (option.help or option.version):
        _ours("capture").install(early_config, option)
    elif early_config.getini("golden_cases") and "PYTEST_XDIST_WORKER" not in os.environ:
        _ours("head_start").follow_torch(early_config, option)


def _captures(config: pytest.Config, option: Any) -> bool:
    return bool(option.golden_capture or config.getini("golden_capture")) and not option.no_golden_capture


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    """pytest seeks its ini file before it knows our options, and takes a path after one for a test to run."""
    _forget_earlier_run(config.option, is_worker=hasattr(config, "workerinput"))
    given, joined = list(map(str, config.invocation_params.args)), list[str]()
    for argument in given:
        joined += [f"{joined.pop()}={argument}" if joined and joined[-1] in _PATH_OPTIONS else argument]
    if joined == given or config.getini("golden_cases") or config.pluginmanager.has_plugin("kernel-golden-capture"):
        return None
    quiet = "ignore:Module already imported:pytest.PytestAssertRewriteWarning"
    return pytest.main([*joined, "-W", quiet], list(config.invocation_params.plugins or ()))


def pytest_configure(config: pytest.Config) -> None:
    captures = _captures(config, config.option) and not config.option.help
    if captures and not config.pluginmanager.has_plugin("kernel-golden-capture"):
        # A conftest.py has listed this plugin.
        _ours("capture").install(config, config.option)
    if config.getini("golden_cases") and not captures:
        _ours("head_start").begin(config)
    if config.getini("golden_cases") or captures:
        _ours("hooks").install(config)
        return
    for name, value in vars(config.option).items():
        if name.startswith("golden_") and value and not config.option.no_golden_capture:
            remedy = "needs --golden-capture, or the ini option golden_cases; see `golden init`"
            raise pytest.UsageError(f"--{name.replace('_', '-')} {remedy}")


@pytest.fixture
def tensor_snapshot(request: pytest.FixtureRequest) -> object:
    """`assert result == tensor_snapshot` for a tensor, an array, or a dict or tuple of them."""
    return _ours("tensor_snapshot").TensorSnapshot(request)


def _fail_on_lost_declarations(config: pytest.Config, report: Any) -> Any:
    if "harness.declare.module" in sys.modules and (lost := _ours("hooks").lost_declarations(config)):
        report.outcome, report.longrepr = "failed", lost
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    return _fail_on_lost_declarations(collector.config, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, Any]:
    return _fail_on_lost_declarations(item.config, (yield))


def pytest_assertrepr_compare(op: str, left: object, right: object) -> list[str] | None:
    sides = [side for side in (left, right) if type(side).__name__ == "TensorSnapshot"]
    return getattr(sides[0], "explanation", None) if sides and op == "==" else None
