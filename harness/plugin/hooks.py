"""Collects cells as pytest items and runs them."""

import copy
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import pytest

from harness import backends
from harness.core import Cell, Row, Settings
from harness.core.errors import GoldenError, UncheckedError, explain
from harness.declare import module
from harness.declare.project import project_of
from harness.plugin.before_tests import SHARED_FOLDER, Verdicts
from harness.plugin.check import command_for, compare, shortfall
from harness.plugin.early_tests import EarlyTests
from harness.plugin.extension import check_apart
from harness.plugin.recorder import recorder_of
from harness.plugin.summary import Summary, last_words, note_other_shards
from harness.pool import garbage
from harness.report.paths import relative
from harness.run import bundle
from harness.session import pytest_setup
from harness.session.checking import stopped
from harness.session.handed_in import HandedIn
from harness.session.selection import Selection, Shard

_MOST_DETAILS = 24
_REFUSED = "the compiler refuses it: "


@contextmanager
def as_usage_error() -> Iterator[None]:
    try:
        yield
    except (GoldenError, OSError) as error:
        raise pytest.UsageError(str(error)) from None


class _QuickCollection:
    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        with garbage.making_lasting_objects():
            return (yield)


def install(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "exhaustive: a cell that sweeps 2^32 inputs; only -m exhaustive runs it")
    config.pluginmanager.register(_QuickCollection())
    with as_usage_error():
        _check_options(config.option)
        hooks = Hooks(config) if config.getini("golden_cases") else None
        if hooks:
            config.pluginmanager.register(hooks, "kernel-golden")
        elif config.option.golden_results or config.option.golden_emit:
            raise GoldenError("captured launches cannot travel: --golden-emit and --golden-results need golden_cases")
        recorder_of(config)
        if not hasattr(config, "workerinput"):
            config.pluginmanager.register(Summary(config, hooks.selection if hooks else None), "kernel-golden-summary")


def _check_options(option: Any) -> None:
    backends.names()  # One that does not load is a usage error.
    if (
        option.golden_shard
        and Shard.parse(option.golden_shard)
        and (option.update_snapshots or option.update_new_snapshots_only)
    ):
        raise GoldenError("a shard never records: give it --golden-emit DIR, then update with --golden-results")
    if option.golden_model and (option.golden_native or option.golden_results):
        raise GoldenError("--golden-model simulates, so it cannot go with --golden-native or --golden-results")
    if option.golden_json and option.golden_json.is_dir():
        raise GoldenError(f"--golden-json names the folder {option.golden_json}: name a file")


def lost_declarations(config: pytest.Config) -> str:
    """Those that a test module, a conftest.py or a test has made since the last call."""
    hooks = config.pluginmanager.get_plugin("kernel-golden")
    return "\n".join(module.strays(hooks.selection.project.real_paths if hooks else ()))


def _check_cell(item: "CellItem") -> None:
    hooks = item.config.pluginmanager.get_plugin("kernel-golden")
    assert hooks is not None
    cell, config, store = item.cell, item.config, hooks.selection.store.case(item.cell.folder)
    checked, load = hooks.verdicts.of(cell)
    # A plugin may run the test a second time.
    checked = replace(checked, row=copy.copy(checked.row))
    missed, made = shortfall(config, checked), hooks.verdicts.blobs
    try:
        holds = compare(item, checked, store, cell.point.name, load, may_write=missed is None, made=made)
    except Exception as error:
        checked, holds = stopped(cell, "error", explain(error)), False
    row, comparison = checked.row, checked.comparison
    if checked.next_step and not row.recorded:
        row.details = [*row.details, checked.next_step.format(command_for(config, cell, checked))]
    if holds and missed:
        row.cause = missed
    item.said = {"row": msgspec.to_builtins(row), "refused": checked.is_refused}
    if row.recorded and comparison and comparison.own:
        # For the summary, which seeks those bits on other targets.
        replaced = sorted(comparison.own.entry.files - comparison.recording.entry.files)
        item.said["replaced"] = [cell.folder, cell.point.name, replaced]
    if not holds or missed:
        lines = [missed] if holds and missed else row.details
        if len(lines) > _MOST_DETAILS and config.option.verbose < 1:
            lines = [*lines[: _MOST_DETAILS - 4], f"({len(lines) - _MOST_DETAILS + 1} more lines with -v)", *lines[-3:]]
        text = "\n  ".join([f"{row.verdict}: {row.summary}", *lines])
        pytest.fail(relative(text, config.invocation_params.dir), pytrace=False)
    if row.verdict == "unchecked":
        pytest.skip(f"unchecked: {row.summary}")


def _keep(config: pytest.Config, items: list[pytest.Item], is_kept: Callable[[pytest.Item], bool]) -> int:
    """Gives how many it deselects."""
    if others := [item for item in items if not is_kept(item)]:
        config.hook.pytest_deselected(items=others)
        items[:] = filter(is_kept, items)
    return len(others)


class CellItem(pytest.Function):
    cell: Cell
    said: dict[str, Any] | None = None

    def __init__(self, **options: Any) -> None:
        super().__init__(callobj=self.check_cell, **options)
        if not pytest_setup.has_fixtures(self):
            # syrupy's own serves only `assert`, and would take an eighth of each test.
            self.fixturenames.clear()

    def check_cell(self) -> None:
        _check_cell(self)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, int(self.cell.place.rpartition(":")[2]) - 1, self.name

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException]) -> Any:  # type: ignore[override]
        # pytest's own would read and parse the source of every frame, for each of maybe thousands of cells.
        return excinfo.value.msg if isinstance(excinfo.value, pytest.fail.Exception) else super().repr_failure(excinfo)


class CaseFileCollector(pytest_setup.CaseModule):
    hooks: "Hooks"

    def collect(self) -> Iterator[CellItem]:
        try:
            cells = list(self.hooks.selection.cells_of(self.hooks.selection.project.load(self.path)))
        except UncheckedError as reason:
            if self.config.option.golden_require:
                raise self.CollectError(f"--golden-require is not met: {reason}") from None
            pytest.skip(f"unchecked: {reason}", allow_module_level=True)
        except GoldenError as error:
            raise self.CollectError(str(error)) from None
        fixtures = None
        for cell in cells:
            item = CellItem.from_parent(self, name=cell.name, fixtureinfo=fixtures)
            item.cell, fixtures = cell, item._fixtureinfo
            if cell.exhaustive:
                item.add_marker("exhaustive")
            yield item


class Hooks:
    def __init__(self, config: pytest.Config) -> None:
        option = config.option
        self.settings = Settings.of(config)
        self.shard = Shard.parse(option.golden_shard) if option.golden_shard else None
        if option.golden_emit:
            bundle.check_destination(option.golden_emit, bundle.RESULTS)
        emit = option.golden_emit and option.golden_emit.resolve()
        if emit and any(
            emit.is_relative_to(each.resolve()) or each.resolve().is_relative_to(emit) for each in option.golden_results
        ):
            raise GoldenError("--golden-emit would replace results that --golden-results reads: name another folder")
        if option.golden_emit and not option.collectonly and not hasattr(config, "workerinput"):
            bundle.withdraw(option.golden_emit, bundle.RESULTS)
        self.handed_in = HandedIn(option.golden_results)
        targets = self.handed_in.targets
        self.selection = Selection.parse(project_of(self.settings), option.golden_backend, option.golden_arch, targets)
        if option.golden_require and option.golden_results and self.selection.archs is None:
            self.selection = self.selection.owing_all_recorded()
        self.verdicts = Verdicts(config, self.selection, self.handed_in)
        self._early_tests = EarlyTests(self)
        config.pluginmanager.register(self._early_tests)

    @pytest.hookimpl(wrapper=True)
    def pytest_ignore_collect(self, collection_path: Path, config: pytest.Config) -> Generator[None, Any, Any]:
        """A folder of cases may have a name that pytest passes over, such as `build`."""
        is_ignored = yield
        if is_ignored and any(map(collection_path.match, config.getini("norecursedirs"))):
            return not any(path.is_relative_to(collection_path) for path in self.selection.project.paths)
        return is_ignored

    @pytest.hookimpl(wrapper=True)
    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> Generator[None, list[Any], list[Any]]:
        others = yield
        if file_path not in self.selection.project.paths:
            return others
        collector = CaseFileCollector.from_parent(parent, path=file_path)
        collector.hooks = self
        # pytest takes any file named on the command line for a test module, and would import it a second time.
        has_tests = any(map(file_path.match, parent.config.getini("python_files")))
        return [collector, *(each for each in others if has_tests or type(each) is not pytest.Module)]

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        with as_usage_error():
            check_apart(config, self.settings.snapshots, {path.parent for path in {item.path for item in items}})
            self.handed_in.check_claimed(self.selection.project)

        def is_wanted(item: pytest.Item) -> bool:
            if not isinstance(item, CellItem):
                return True
            is_ordinary = not item.cell.exhaustive or "exhaustive" in config.option.markexpr
            return is_ordinary or any(each.endswith(f"::{item.name}") for each in config.args)

        def is_dealt(item: pytest.Item) -> bool:
            return not (isinstance(item, CellItem) and self.shard) or self.shard.holds(item.cell)

        _keep(config, items, is_wanted)
        note_other_shards(config, _keep(config, items, is_dealt))

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[SHARED_FOLDER] = str(self.verdicts.folder)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        items = [item for item in session.items if isinstance(item, CellItem)]
        goes_on = session.config.option.continue_on_collection_errors or hasattr(session.config, "workerinput")
        will_run = not session.config.option.collectonly and (goes_on or not session.testsfailed)
        if not (will_run and items):
            return (yield)
        cells, has_fixtures = [item.cell for item in items], any(map(pytest_setup.has_fixtures, items))
        is_alone = len(items) == len(session.items) and not has_fixtures
        then = self._early_tests.follower(session, [cell.id for cell in cells]) if is_alone else None
        with as_usage_error():
            self.verdicts.reach(cells, has_fixtures=has_fixtures, is_alone=is_alone, then=then)
        garbage.keep_all()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not isinstance(item, CellItem):
            return report
        is_told = item.said is not None or report.skipped
        vars(report).update(golden_cell=True, golden_told=is_told)
        if report.skipped and item.said is None:
            # A marker, a fixture or the case's own code skipped it.
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "it is marked to fail"
            row = Row(item.cell.id, str(item.cell.target), "unchecked", None, reason.removeprefix("Skipped: "))
            report.golden = {"row": msgspec.to_builtins(row)}  # type: ignore[attr-defined]
            if item.config.option.golden_require:
                report.outcome, report.longrepr = "failed", f"unchecked: {row.summary}\n  --golden-require is not met"
        if report.failed and item.said is None and not hasattr(report, "golden"):
            # A fixture or a hook failed.
            text = f"its {report.when} failed: {last_words(report)}"
            row = Row(item.cell.id, str(item.cell.target), "error", None, text, cause=text)
            report.golden = {"row": msgspec.to_builtins(row)}  # type: ignore[attr-defined]
        if report.when == "call" and item.said:
            said = item.said["row"]
            report.golden, item.said = item.said, None  # type: ignore[attr-defined]
            if report.skipped:
                report.longrepr = (str(item.path), item.reportinfo()[1] + 1, f"unchecked: {said['summary']}")
            # Not pytest.xfail, for which pytest renders a traceback.
            if report.passed and any(said.get("faults", {}).values()):
                report.outcome, report.wasxfail = "skipped", said["summary"]
            elif report.passed and report.golden["refused"]:
                report.outcome, report.wasxfail = "skipped", _REFUSED + said["summary"]
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> Generator[None, Any, Any]:
        """A cell prints no dot: the work is done ahead of the tests, so dots would show no progress."""
        status = yield
        if getattr(report, "wasxfail", "").startswith(_REFUSED):
            return "refused", "", "REFUSED"
        return (status[0], "", status[2]) if hasattr(report, "golden_cell") else status
