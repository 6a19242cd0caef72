"""Writes down what each ordinary test gives, for `golden history`, `bisect` and `probe`, which load it with -p.

The run has an empty store and counts as an update. So launches are repeated to see whether they vary, their tensors
are kept, and only a test's own assertions fail it. Nothing is recorded.
"""

import sys
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from harness import intercept
from harness.backends.base import locate
from harness.capture.cells import Captured
from harness.core import Blobs, Entry, Outcome, Result, Tensors, digest
from harness.core.files import write_atomically
from harness.core.points import UNNAMED
from harness.history.observation import Observation, of_test, of_values
from harness.history.observed_tests import ANSWERS, REQUEST, Answer, Request
from harness.plugin import capture
from harness.plugin.extension import OBSERVER
from harness.plugin.recorder import Update, recorder_of
from harness.plugin.summary import last_words
from harness.session.checking import Load
from harness.session.recorded_tests import record_id

# The compiler or a library is not built, which says nothing of a result.
_UNLOADABLE = (ImportError, SyntaxError)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--observe-in", type=Path, help="the folder of the request and the answers")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    # Whatever the project's addopts say, this run writes nothing of the project's and is held to no evidence.
    vars(config.option).update(update_snapshots=False, update_new_snapshots_only=False)
    vars(config.option).update(golden_require=None, golden_shard=None, golden_json=None, golden_emit=None)
    config.pluginmanager.register(Observer(config), OBSERVER)


class Observer:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._folder = config, config.option.observe_in
        self._request = msgspec.json.decode((self._folder / REQUEST).read_bytes(), type=Request)
        # Of the test that is running.
        self._ending: Observation | None = None
        self._snapshots: list[Update] = []

    def _path(self, nodeid: str) -> Path:
        return Path(self._folder, ANSWERS, f"{digest(ascii(nodeid))}.json")

    def _write(self, answer: Answer) -> None:
        write_atomically(self._path(answer.id), msgspec.json.encode(answer))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            seen = self._broken(report) if report.failed else _skipped(report)
            self._write(Answer(report.nodeid, {report.nodeid: seen}, is_test=False))

    def _broken(self, report: pytest.CollectReport | pytest.TestReport) -> Observation:
        """With the test's place only if the release itself imports: see `Observation.is_broken`."""
        package, words = self._request.package, last_words(report).removeprefix("E ").strip()
        has_started = package is None or _module_of(package) in sys.modules
        return Observation("untestable", f"{self._config.rootpath / report.fspath}: {words}" if has_started else words)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        only = None if self._request.only is None else set(self._request.only)
        wanted = [each for each in items if not hasattr(each, "cell") and (only is None or each.nodeid in only)]
        # An xdist worker that replaces a dead one must collect what the others did.
        is_worker = hasattr(self._config, "workerinput")
        items[:] = [each for each in wanted if is_worker or not self._path(each.nodeid).exists()]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._ending, self._snapshots = None, []
        unfinished = Observation("untestable", "its process ended before it did")
        self._write(Answer(item.nodeid, {item.nodeid: unfinished}, is_running=True))
        result = yield
        if problem := self._other_release():
            self._write(Answer(item.nodeid, {item.nodeid: Observation("untestable", problem)}))
        else:
            self._write(self._answer(item, self._ending or unfinished))
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        try:
            return (yield)
        finally:
            recorder = recorder_of(self._config)
            self._snapshots, recorder.updates = [each for each in recorder.updates if ":" not in each.target], []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        # The first thing to go wrong counts, be it in a subtest.
        if self._ending and self._ending.status != "right":
            return report
        if report.passed or str(report.longrepr).startswith("[XPASS(strict)]"):
            self._ending = of_test("passed") if report.when == "call" else self._ending
        elif report.skipped and not (hasattr(report, "wasxfail") and report.when == "call"):
            self._ending = _skipped(report)
        elif report.when == "setup" or (call.excinfo and call.excinfo.errisinstance(_UNLOADABLE)):
            self._ending = self._broken(report)
        else:
            self._ending = of_test("failed", last_words(report))
        return report

    def _other_release(self) -> str | None:
        """A conftest.py or an editable install may put another copy ahead of the overlay."""
        package, overlay = self._request.package, list(map(Path, self._request.overlay))
        if package and (found := locate(package)) != locate(package, overlay):
            return f"Python finds {package} at {found and found[1]}, and not in {overlay[0]}"
        return None

    def _answer(self, item: pytest.Item, ending: Observation) -> Answer:
        plugin = self._config.pluginmanager.get_plugin(capture.NAME)
        launches: list[Captured] = plugin.seen if plugin else []
        if plugin and intercept.current().stands_in and any(each.result.is_modelled for each in launches):
            ending = msgspec.structs.replace(ending, evidence="model")
        cells, entries = {item.nodeid: ending}, {}
        has_varied = follows_noise = False

        def add(result: Result, load: Load, *, varies: bool) -> None:
            seen = of_values(result, load, ending.status, varies=varies)
            cells[result.id] = msgspec.structs.replace(seen, follows_noise=follows_noise and bool(result.inputs))
            outcome = result.outcomes[UNNAMED]
            kind = "varies" if outcome.bits and (varies or outcome.inexact) else outcome.kind
            entry = Entry(self._keep(load(result.inputs) if result.inputs else {}), {UNNAMED: (kind, outcome.bits)})
            entries[result.id] = entry if outcome.bits else replace(entry, reasons={UNNAMED: outcome.detail})
            for bits in result.files:
                self._keep(load(bits))

        for launch in launches:
            comparison = launch.checked.comparison
            is_varying = comparison is not None and comparison.seen.outcomes[UNNAMED][0] == "varies"
            is_varying &= not launch.result.inexact
            add(launch.result, launch.tensors.__getitem__, varies=is_varying)
            has_varied |= is_varying
            follows_noise |= is_varying or bool(launch.result.inexact)
        for each in self._snapshots:
            outcomes = {UNNAMED: Outcome("bits", bits=each.entry.bits[UNNAMED])}
            name = record_id(item.nodeid, each.point, each.target)
            if each.load:
                add(Result(name, each.target, "", "", {}, outcomes, ending.evidence), each.load, varies=has_varied)
        return Answer(item.nodeid, cells, entries)

    def _keep(self, tensors: Tensors) -> str:
        return Blobs(Path(self._request.blobs)).put_tensors(tensors) if self._request.blobs else ""


def _module_of(package: str) -> str:
    found = locate(package)
    return found[1].name if found else package


def _skipped(report: pytest.CollectReport | pytest.TestReport) -> Observation:
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "it is marked not to run"
    return Observation(
        "untestable", reason.replace("Skipped: unchecked:", "unchecked:").replace("Skipped", "skipped", 1)
    )
