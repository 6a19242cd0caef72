"""`--golden-capture`: seeds each test, holds its launches to their goldens, and runs it with no GPU if need be."""

import os
import shlex
import tempfile
import unittest
from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import pytest
from _pytest.skipping import xfailed_key

from harness import backends, intercept
from harness.backends.patches import watch
from harness.capture import early_build, seeds
from harness.capture.cells import LAUNCH, Captured, launch_id
from harness.core import Blobs, Row, Settings, Target
from harness.core.errors import GoldenError
from harness.core.files import locked
from harness.core.rows import GREEN
from harness.core.settings import positive, project_root
from harness.core.targets import USUAL_GPU, hardware, is_gpu
from harness.intercept import Call, Interception, failures
from harness.plugin.check import compare, shortfall
from harness.plugin.extension import check_apart, is_updating
from harness.plugin.recorder import Update, recorder_of
from harness.plugin.summary import note_other_shards
from harness.pool import garbage
from harness.report.paths import relative
from harness.session.checking import Checked
from harness.session.selection import Shard, chosen_archs, chosen_backends
from harness.store.folder import CaseStore, Limits, store_at
from harness.store.places import Place

if TYPE_CHECKING:
    from harness.capture.launches import Launches

NAME = "kernel-golden-capture"
_SHARED_FOLDER = "GOLDEN_CAPTURE_FOLDER"
_ENDINGS = (Exception, pytest.fail.Exception, pytest.skip.Exception)
_DIST_OPTIONS = ("dist", "distload", "maxschedchunk")


def install(config: pytest.Config, option: Any) -> None:
    """Ahead of any conftest.py, which may import a compiler or ask for a GPU. `option` is what is parsed so far."""
    try:
        config.pluginmanager.register(Capture(config, option), NAME)
    except GoldenError as error:
        raise pytest.UsageError(str(error)) from None


def _arch(option: Any) -> tuple[str, bool]:
    """And whether the stand-in takes the place of a GPU."""
    gpu, named = hardware().gpu, list(filter(is_gpu, chosen_archs(option.golden_arch)))
    if hardware().problem:
        raise GoldenError(str(hardware().problem))
    if gpu and (gpu in named or not named):
        return gpu, bool(option.golden_model)
    if len(named) > 1:
        raise GoldenError("a captured test runs on one arch at a time: name one, or pass --no-golden-capture")
    return named[0] if named else USUAL_GPU, bool(named or option.golden_model)


class Capture:
    """`seen` has the launches of the test that has just been called, for plugins that wrap that call."""

    def __init__(self, config: pytest.Config, option: Any) -> None:
        self._config, self._backends = config, chosen_backends(option.golden_backend)
        self.seen: list[Captured] = []
        self._item: pytest.Item | None = None
        self._launches: Launches | None = None
        self._rows: list[Row] = []
        self._is_shared_fixture, self._repeats = False, 0
        # Whether the test ends as its launches say, and not by a failure of its own.
        self._is_told = False
        # By file or shared fixture, why the values that it has computed need not be a GPU's.
        self._doubts: dict[object, str | None] = {}
        self._has_chosen_dist = any(vars(option).get(each) not in (None, False, "no") for each in _DIST_OPTIONS)
        (arch, stands_in), self._folder = _arch(option), self._shared_folder()
        if stands_in and option.golden_native:
            raise GoldenError("--golden-native needs the arch's own GPU")
        timeout = positive("golden_timeout", config.getini("golden_timeout"))
        most = int(1024 * positive("golden_capture_max_kb", config.getini("golden_capture_max_kb")))
        self._limits = Limits(outputs=most, inputs=most // 16, always_whole=0)
        self._has_gpu = stands_in or hardware().gpu is not None
        watch.start()
        blobs = Blobs(self._folder / "blobs")
        intercept.install(Interception(arch, stands_in, blobs, self._handle, timeout, not option.golden_native))
        seeds.follow_torch()

    def _shared_folder(self) -> Path:
        """xdist's workers share that of their controller, unless they run on another machine."""
        if "PYTEST_XDIST_WORKER" in os.environ and Path(shared := os.environ.pop(_SHARED_FOLDER, os.devnull)).is_dir():
            return Path(shared)
        temporary = tempfile.TemporaryDirectory(prefix="golden-", ignore_cleanup_errors=True)
        self._config.add_cleanup(temporary.cleanup)
        return Path(temporary.name)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self) -> None:
        os.environ[_SHARED_FOLDER] = str(self._folder)

    def pytest_configure(self, config: pytest.Config) -> None:
        self._store = store_at(Settings.of(config).snapshots)
        # pytest-randomly would seed each run in another way.
        vars(config.option).update(randomly_reset_seed=False)
        # xdist would deal out long runs of tests for good, and one worker would be left with all of a slow file.
        if getattr(config.option, "dist", None) == "load" and not self._has_chosen_dist:
            config.option.dist = "worksteal"

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.Module):
            seeds.seed(ascii(os.path.relpath(collector.path, project_root(self._config))))

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        """A file whose import needs what the stand-in lacks is unchecked, as a test would be."""
        failures.forget()
        report = yield
        if isinstance(collector, pytest.Module):
            self._doubts[collector.path] = intercept.current().doubt
        raised = getattr(getattr(report, "call", None), "excinfo", None)
        if report.failed and raised and (reason := _lack(raised.value)):
            report.outcome, report.longrepr = "skipped", (str(collector.path), 1, f"Skipped: unchecked: {reason}")
            del report.call
        return report

    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        try:
            check_apart(config, self._store.root, {path.parent for path in {item.path for item in items}})
        except GoldenError as error:
            raise pytest.UsageError(str(error)) from None
        if config.option.golden_shard:
            shard = Shard.parse(config.option.golden_shard)
            others = {each: None for each in filter(_is_test, items) if not shard.holds_test(Place.of(each))}
            config.hook.pytest_deselected(items=list(others))
            items[:] = [each for each in items if each not in others]
            note_other_shards(config, len(others))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        will_run = not (self._config.option.collectonly or session.testsfailed)
        if will_run and self._has_gpu and intercept.current().builds and getattr(session, "items", None):
            # Under xdist the first worker to get here does it for all, on every core.
            with ExitStack() as lock:
                lock.enter_context(locked(first := self._folder / "rehearsal"))
                if not any(first.iterdir()):
                    (first / "begun").touch()
                    early_build.build_for(list(filter(_is_test, session.items)), first, lock.close)
            garbage.keep_all()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        self._item, self._launches, self._rows, self.seen = item if _is_test(item) else None, None, [], []
        self._repeats, self._is_told = 0, False
        failures.forget()
        sources = item.path, *getattr(item, "fixturenames", ())
        intercept.current().doubt = next(filter(None, map(self._doubts.get, sources)), None)
        if self._item:
            seeds.seed(*vars(Place.of(item)).values())
        try:
            return (yield)
        except _ENDINGS as error:
            if reason := _lack(error):
                self._rows = [self._unchecked(item, reason)]
                raise _skip(reason) from None
            raise

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        try:
            return (yield)
        except Exception as error:
            if reason := _excuse(error):
                raise _skip(reason) from None
            raise

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Generator[None, object, object]:
        """One that tests share must be the same whichever of them is first, and belongs to none."""
        if fixturedef.scope == "function":
            return (yield)
        was_shared, self._is_shared_fixture, now = self._is_shared_fixture, True, intercept.current()
        doubt, now.doubt = now.doubt, None
        try:
            with seeds.apart(fixturedef.argname, request.param_index):
                return (yield)
        finally:
            self._is_shared_fixture, self._doubts[fixturedef.argname] = was_shared, now.doubt
            now.doubt = doubt or now.doubt

    def _handle(self, call: Call) -> Any:
        from harness.capture.launches import Launches
        from harness.intercept.simulation import carry_out

        if (item := self._item) is None or call.backend not in (self._backends or backends.names()):
            return carry_out(call)
        if self._launches is None:
            place, option = Place.of(item), self._config.option
            updates, store = is_updating(self._config, has_golden=False), self._store.case(place.folder)
            self._launches = Launches(item.nodeid, place, store, updates=updates, simulates=option.golden_model)
        if reason := self._why_not(item):
            self._launches.uncaptured[str(call.target), reason] += 1
            return carry_out(call)
        return self._launches.handle(call)

    def _why_not(self, item: Any) -> str | None:
        if self._is_shared_fixture:
            return "it is launched by a fixture that tests share"
        if item.stash.get(xfailed_key, None):
            return "its test is marked to fail"
        return "Hypothesis draws its inputs" if getattr(item.obj, "is_hypothesis_test", False) else None

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        try:
            yield
        except _ENDINGS as error:
            self._conclude(item, error)
            raise
        self._conclude(item, None)

    def _conclude(self, item: pytest.Item, error: BaseException | None) -> None:
        """Raises where the test must end in another way than it has."""
        if self._item is None:
            return
        launches, self._item = self._launches, None
        self.seen, self._repeats = (launches.captured, launches.repeats) if launches else ([], 0)
        # unittest keeps a failure for later.
        error = error or next((each.value for each in getattr(item, "_excinfo", None) or ()), None)
        lack, has_passed = _lack(error), error is None and not recorder_of(self._config).has_failed
        store = self._store.case(Place.of(item).folder)
        if has_passed and not lack:
            self._compare(item, store)
        else:
            has_failed = not lack and (error is None or _is_failure(error))
            self._rows = [_of_unfinished(each, has_failed=has_failed) for each in self.seen]
        uncaptured = launches.uncaptured.items() if launches else ()
        for number, ((target, reason), count) in enumerate(uncaptured, 1):
            details = [f"{count:,} launches"] * (count > 1)
            name = launch_id(item.nodeid, f"uncaptured{number}", target)
            self._rows.append(Row(name, target, "unchecked", None, f"not captured: {reason}", details))
        if lack and all(each.result.files for each in self.seen):
            self._rows.append(self._unchecked(item, lack))
        self._end(item, error, lack)

    def _end(self, item: pytest.Item, error: BaseException | None, lack: str | None) -> None:
        names = {each.checked.row.id: f" of {each.name}" for each in self.seen}
        for row in self._rows:
            if row.verdict == "unchecked" and (missed := shortfall(self._config, Checked(row))):
                row.failed, row.cause, row.details = True, missed, [missed]
        lines = [
            "\n  ".join(
                [f"{row.id.rpartition('::')[2]}{names.get(row.id, '')}: {row.verdict}: {row.summary}", *row.details]
            )
            for row in self._rows
            if row.failed
        ]
        if _is_failure(error) and not lack:
            item.add_report_section("call", "launches", "\n".join(lines))
        elif lines or lack:
            vars(item).pop("_excinfo", None)
            self._is_told, text = True, relative("\n".join(lines), self._config.invocation_params.dir)
            raise (pytest.fail.Exception(text, pytrace=False) if lines else _skip(str(lack))) from None

    def _unchecked(self, item: pytest.Item, reason: str) -> Row:
        arch = intercept.current().arch
        return Row(launch_id(item.nodeid, "test", arch), arch, "unchecked", None, reason)

    def _compare(self, item: pytest.Item, store: CaseStore) -> None:
        config, recorder = self._config, recorder_of(self._config)
        for each in self.seen:
            row, missed = each.checked.row, shortfall(config, each.checked)
            if self._owes_golden(item, each.checked):
                row.verdict, row.no_golden, row.cause = "new", False, "no golden yet"
                row.summary = "no golden yet, though its file has others"
                row.details = [f"accept: {self._command(item)} --snapshot-update"]
            load = each.tensors.__getitem__
            holds = compare(item, each.checked, store, each.point, load, may_write=missed is None)
            if missed and holds:
                row.cause, row.details = missed, [missed]
            elif each.checked.next_step and not holds:
                row.details = [*row.details, each.checked.next_step.format(self._command(item))]
            row.failed = bool(missed) or not holds
            self._rows.append(row)
        for update in recorder.updates:
            if ":" in update.target:
                update.limits = self._limits
        if not self._why_not(item):
            self._find_missing(item, store)

    def _owes_golden(self, item: pytest.Item, checked: Checked) -> bool:
        """A suite may be simulated with no goldens. But in a file that has some, a renamed test must not slip by."""
        if not (checked.row.no_golden and checked.comparison) or checked.comparison.recording.obstacle:
            return False
        ledger = self._store.case(Place.of(item).folder).ledger_path(checked.row.target)
        return any(ledger.parents[1].glob(f"*/*.{intercept.current().arch}{ledger.suffix}"))

    def _find_missing(self, item: pytest.Item, store: CaseStore) -> None:
        """A test that has passed must have launched all that it has goldens for."""
        arch, seen = intercept.current().arch, {(each.result.target, each.point) for each in self.seen}
        for name in (each for each in store.targets if ":" in each):
            target, first = Target.parse(name), f"{Place.of(item).point}+{LAUNCH}"
            is_here = target.arch == arch and self._has_gpu if target.is_gpu else hardware().executes(target.arch)
            if not is_here or target.backend not in (self._backends or backends.names()):
                continue
            for point, entry in store.entries(name).items():
                if not point.startswith(first) or (name, point) in seen or entry.is_optional:
                    continue
                if is_updating(self._config, has_golden=True):
                    optional = replace(entry, is_optional=True)
                    recorder_of(self._config).updates.append(Update(store, name, point, optional, None, None))
                    continue
                cause, name_of_cell = (
                    "its test no longer launches it",
                    launch_id(item.nodeid, point.rpartition("+")[2], name),
                )
                step = f"accept, and keep the golden as optional: {self._command(item)} --snapshot-update"
                self._rows.append(Row(name_of_cell, name, "changed", None, cause, [step], cause, failed=True))

    def _command(self, item: pytest.Item) -> str:
        path = os.path.relpath(item.path, self._config.invocation_params.dir)
        words = ["pytest", f"{path}::{item.nodeid.partition('::')[2]}"]
        words += [] if self._config.getini("golden_capture") else ["--golden-capture"]
        words += [f"--golden-arch={intercept.current().arch}"] if intercept.current().stands_in else []
        return shlex.join([*words, *["--golden-model"] * self._config.option.golden_model])

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        is_subtest = call.when == "call" and self._item is item
        if is_subtest and call.excinfo and (reason := _excuse(call.excinfo.value)):
            call.excinfo = pytest.ExceptionInfo.from_exception(_skip(reason).with_traceback(call.excinfo.tb))
        report = yield
        if report.when == "call" or not report.passed:
            if self._rows or self._repeats:
                vars(report)["golden_launches"] = msgspec.to_builtins(self._rows), self._repeats
                vars(report)["golden_told"] = self._is_told
            if report.skipped and intercept.current().lack and isinstance(report.longrepr, tuple):
                report.longrepr = (str(item.path), (item.location[1] or 0) + 1, report.longrepr[2])
            self._rows, self._repeats = [], 0
        if report.when == "setup" and not report.passed:
            self._item = None
        return report


def _is_test(item: pytest.Item) -> bool:
    """An ordinary one, and no cell of a case."""
    return isinstance(item, pytest.Function) and not hasattr(item, "cell")


def _is_failure(error: BaseException | None) -> bool:
    return not isinstance(error, pytest.skip.Exception | pytest.xfail.Exception | unittest.SkipTest | None)


def _lack(error: BaseException | None) -> str | None:
    """Why the test has no result with no GPU."""
    return intercept.current().lack or _excuse(error) if intercept.current().stands_in else None


def _excuse(error: BaseException | None) -> str | None:
    return failures.excuse(error) if intercept.current().stands_in and error and _is_failure(error) else None


def _skip(reason: str) -> BaseException:
    intercept.current().lack = reason
    return pytest.skip.Exception(f"unchecked: {reason}")


def _of_unfinished(launch: Captured, *, has_failed: bool) -> Row:
    """Bits that have moved are told in any case. No others count, with no test to vouch for them."""
    row = launch.checked.row
    if row.verdict not in (*GREEN, "new"):
        row.failed = True
        return row
    if has_failed:
        return Row(row.id, row.target, "wrong", row.evidence, "its test fails", failed=True)
    return row if row.verdict == "unchecked" else Row(row.id, row.target, "unchecked", None, "its test did not finish")
