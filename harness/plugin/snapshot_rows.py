"""Gives `tensor_snapshot` comparisons rows in --golden-json, in a run that captures or that `golden report` starts.

That command loads this module with -p, since a project that only has such tests takes no --golden-json.
"""

from collections.abc import Generator
from pathlib import Path

import msgspec
import pytest

from harness.core import Row

_NAME = "kernel-golden-snapshot-rows"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--report-in", type=Path, help="as --golden-json")


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    from harness.plugin import hooks

    config.option.golden_json = config.option.report_in
    if not (config.getini("golden_cases") or config.pluginmanager.has_plugin("kernel-golden-capture")):
        hooks.install(config)


def add_row(config: pytest.Config, row: Row) -> None:
    manager = config.pluginmanager
    if config.option.golden_json and (manager.has_plugin("kernel-golden-capture") or manager.has_plugin(__name__)):
        if not manager.has_plugin(_NAME):
            manager.register(_Rows(), _NAME)
        manager.get_plugin(_NAME).rows.append(row)  # type: ignore[union-attr]


class _Rows:
    def __init__(self) -> None:
        self.rows: list[Row] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """They join the rows of the test's launches. What a tear-down compares gets none."""
        report = yield
        if report.when == "call" and self.rows:
            if report.skipped and not hasattr(report, "wasxfail"):
                self.rows = [
                    Row(each.id, each.target, "unchecked", None, "its test did not finish") for each in self.rows
                ]
            for row in self.rows:
                row.failed, row.recorded = row.failed and report.failed, row.recorded and report.passed
            launches, repeats = vars(report).get("golden_launches", ([], 0))
            vars(report)["golden_launches"] = [*launches, *msgspec.to_builtins(self.rows)], repeats
        if report.when == "teardown":
            self.rows = []
        return report
