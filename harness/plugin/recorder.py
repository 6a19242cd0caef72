"""Writes goldens once their test has passed whole: its subtests and its tear-down too."""

from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import ExitStack
from dataclasses import dataclass

import pytest

from harness.core import Blobs, Entry, Provenance, Tensors
from harness.core.errors import GoldenError
from harness.core.files import locked
from harness.core.settings import positive
from harness.store.folder import CaseStore, Limits

_NAME = "kernel-golden-recorder"
# A ledger is written whole. So that the time stays linear, records wait until they make up this part of it.
_BATCH = 1 / 8


@dataclass
class Update:
    """`load` gives the tensors that the entry names, and `made` may have their files.

    `disown` tells syrupy that nothing was written after all.
    """

    store: CaseStore
    target: str
    point: str
    entry: Entry
    provenance: Provenance | None
    load: Callable[[str], Tensors] | None
    disown: Callable[[], None] = lambda: None
    limits: Limits | None = None
    made: Blobs | None = None


def recorder_of(config: pytest.Config) -> "Recorder":
    if not config.pluginmanager.has_plugin(_NAME):
        config.pluginmanager.register(
            Recorder(int(1024 * positive("golden_max_kb", config.getini("golden_max_kb")))), _NAME
        )
    return config.pluginmanager.get_plugin(_NAME)  # type: ignore[return-value]


class Recorder:
    """A tear-down's report gets `golden_recorded`, the ids of the tests whose goldens were written at that point."""

    def __init__(self, most_bytes: int) -> None:
        self._limits = Limits(most_bytes, most_bytes)
        # Of the test that is running.
        self.updates: list[Update] = []
        self.after_call: list[Callable[[], None]] = []
        self.was_called = self.has_failed = self.has_skipped = False
        self._ended_early = self._is_last = False
        self._waiting: list[tuple[str, Update]] = []
        self._lock = ExitStack()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        yield
        while self.after_call:
            self.after_call.pop()()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None, None, None]:
        self._is_last = nextitem is None or _family(item) != _family(nextitem)
        yield

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.has_failed |= report.failed and report.when == "call" and bool(self.updates)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        is_skip = call.excinfo is not None and report.skipped and not hasattr(report, "wasxfail")
        self.has_failed |= report.failed or (call.excinfo is not None and not is_skip)
        self.has_skipped |= is_skip
        if report.when != "teardown":
            # A subtest's report comes before that of its test.
            self._ended_early, self.was_called = is_skip, report.when == "call"
            return report
        updates, has_passed = self.updates, not (self.has_failed or self._ended_early)
        self.updates, self.after_call, self.has_failed, self.has_skipped = [], [], False, False
        for update in () if has_passed else updates:
            update.disown()
        self._record(item, updates if has_passed else [], report, is_due=self._is_last or not has_passed)
        return report

    def _record(self, item: pytest.Item, updates: list[Update], report: pytest.TestReport, *, is_due: bool) -> None:
        problems = []
        try:
            for update in updates:
                self._keep_files(update)
        except (OSError, GoldenError) as error:
            problems.append(f"nothing was recorded for {item.name}: {error}")
            for update in updates:
                update.disown()
        else:
            self._waiting += [(item.nodeid, update) for update in updates]
            is_due |= any(len(self._waiting) > _BATCH * len(each.store.entries(each.target)) for each in updates)
        if is_due or not self._waiting:
            with self._lock:
                problems += self._write_ledgers(report)
        if problems:
            report.outcome, report.longrepr = "failed", "\n".join([*filter(None, [report.longreprtext]), *problems])

    def _keep_files(self, update: Update) -> None:
        if not self._waiting:
            # A prune waits for this, so it cannot take the files that no ledger names yet.
            self._lock.enter_context(locked(update.store.root, shared=True))
        if update.load:
            update.store.keep_files(update.point, update.entry, update.load, update.limits or self._limits, update.made)
            update.load = None

    def _write_ledgers(self, report: pytest.TestReport) -> list[str]:
        ledgers, problems, recorded = defaultdict(list), [], []
        for nodeid, update in self._waiting:
            ledgers[update.store, update.target].append((nodeid, update))
        self._waiting = []
        for (store, target), batch in ledgers.items():
            updates = [update for _, update in batch]
            try:
                provenances = {each.point: each.provenance for each in updates if each.provenance}
                store.record(target, {each.point: each.entry for each in updates}, provenances)
                recorded += [nodeid for nodeid, _ in batch]
            except (OSError, GoldenError) as error:
                points = " ".join(each.point for each in updates)
                problems.append(f"nothing was recorded for {points} in {store.ledger_path(target)}: {error}")
                for update in updates:
                    update.disown()
        if recorded:
            report.golden_recorded = recorded  # type: ignore[attr-defined]
        return problems

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        """Records still wait only after Ctrl-C."""
        for _, update in self._waiting:
            update.disown()

    def pytest_unconfigure(self) -> None:
        self._lock.close()


def _family(item: pytest.Item) -> tuple[object, str]:
    """Tests of one family share their ledgers."""
    return item.parent, item.name.partition("[")[0]
