"""The header and the closing summary of a run, the JSON file, and the rule that a run must check something."""

import contextlib
import os
import shlex
import sys
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator
from typing import Any

import msgspec
import pytest

from harness import backends
from harness.backends.base import locate
from harness.core import Row, Run
from harness.core.errors import GoldenError, amount
from harness.core.rows import write_run
from harness.core.settings import left_out, project_root, snapshot_folder
from harness.core.targets import hardware
from harness.plugin.failures import examples_only, write_causes
from harness.report.paths import relative, relative_run
from harness.report.tally import by_target, counted, legend, without_goldens
from harness.session.selection import Selection, chosen_backends
from harness.store.folder import store_at, target_of

_MOST_LINES = 5
# A fault is named if its region holds more than this many times the elements that are wrong.
_MOST_EXCUSED = 4
_IN_OTHER_SHARDS = pytest.StashKey[int]()


def note_other_shards(config: pytest.Config, count: int) -> None:
    config.stash[_IN_OTHER_SHARDS] = config.stash.get(_IN_OTHER_SHARDS, 0) + count


class Summary:
    def __init__(self, config: pytest.Config, selection: Selection | None) -> None:
        """A project that only captures has no `selection`."""
        self._config, self._selection = config, selection
        self._store = store_at(snapshot_folder(config))
        self._captures = config.pluginmanager.has_plugin("kernel-golden-capture")
        # By test, the rows of its launches. Tests that pass with none have still checked something.
        self._launches: dict[str, list[Row]] = {}
        self._repeats = self._passed = 0
        self._by_nodeid: dict[str, Row] = {}
        # The tests whose goldens are not yet known to be written, and what failed other than a cell.
        self._unconfirmed: set[str] = set()
        self._errors: list[str] = []
        # The tests that have failed only for what their rows say, and those with a failure of their own.
        self._told: set[str] = set()
        self._untold: set[str] = set()
        self._rows: list[Row] = []
        self._replaced: list[tuple[Row, list[Any]]] = []
        self._skipped_files: list[str] = []
        self._checked_nothing = self._is_empty_shard = self._has_skipped = False

    def pytest_report_header(self) -> list[str]:
        recorded = self._store.recorded_versions()
        names = chosen_backends(self._config.option.golden_backend) or backends.names()
        packages = dict.fromkeys(each for name in names for each in backends.get(name).packages)
        lines = [f"kernel-golden: GPU {hardware().gpu or hardware().problem or 'none'}"]
        for package in packages:
            version, path = locate(package) or ("not installed", None)
            others = sorted(recorded.get(package, set()) - {version})
            if not (path or others):
                continue
            is_usual = path is None or (path.is_relative_to(sys.prefix) and self._config.option.verbose < 1)
            note = f" (records made with {', '.join(others)})" if others else ""
            lines.append(f"  {package} {version}{'' if is_usual else f' {path}'}{note}")
        for folder in left_out(self._config, self._config.getini("golden_cases")):
            lines.append(f"  NOTE: testpaths leaves out {os.path.relpath(folder)}; `golden init` adds it")
        return lines

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._errors.append(f"{report.nodeid or 'collection'}: error: {last_words(report)}")
        is_ours = self._selection and self._config.rootpath / report.nodeid in self._selection.project.paths
        if report.skipped and (is_ours or (self._captures and "unchecked: " in str(report.longrepr))):
            self._skipped_files.append(f"{report.nodeid}: {report.longrepr[2].removeprefix('Skipped: ')}")  # type: ignore[index]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        row = self._by_nodeid.get(report.nodeid)
        if said := vars(report).pop("golden", None):
            if row is None or not row.failed:
                self._by_nodeid[report.nodeid] = row = msgspec.convert(said["row"], Row)
            if "replaced" in said:
                self._replaced.append((row, said["replaced"]))
            self._unconfirmed |= {report.nodeid} if row.recorded else set()
        if launches := vars(report).pop("golden_launches", None):
            self._launches[report.nodeid] = rows = msgspec.convert(launches[0], list[Row])
            self._repeats += launches[1]
            self._unconfirmed |= {report.nodeid} if any(each.recorded for each in rows) else set()
            said = any(each.failed for each in rows)
        self._has_skipped |= report.skipped
        self._passed += self._captures and report.when == "call" and report.passed
        self._unconfirmed.difference_update(vars(report).pop("golden_recorded", ()))
        if report.failed and row:
            row.failed = True
        if report.failed:
            (self._told if vars(report).pop("golden_told", False) else self._untold).add(report.nodeid)
        if report.failed and not said:
            self._errors.append(f"{report.nodeid}: failed: {last_words(report)}")

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        option = self._config.option
        if option.collectonly:
            return
        by_test = self._by_test()
        for row in (row for nodeid in self._unconfirmed for row in by_test[nodeid]):
            if row.recorded:
                row.verdict, row.recorded, row.failed = "error", False, True
                row.summary = row.cause = "nothing was recorded for it"
        self._rows = [row for rows in by_test.values() for row in rows]
        is_asked = option.golden_require or option.golden_arch or option.golden_backend or option.golden_results
        is_idle = all(row.verdict == "unchecked" and row.evidence != "build" for row in self._rows)
        # The tests that ask for a GPU have been skipped, and those that passed say nothing of any kernel.
        lacks_gpu = option.golden_capture and self._has_skipped and not (hardware().gpu or option.golden_arch)
        is_idle &= not self._passed or bool(option.golden_require or lacks_gpu)
        # More shards than cells is no failure. A -k that matches nothing still is.
        is_dealt_none = self._config.stash.get(_IN_OTHER_SHARDS, 0) and not (option.keyword or option.markexpr)
        if is_dealt_none and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and not option.deselect:
            session.exitstatus, self._is_empty_shard = pytest.ExitCode.OK, True
        elif (self._rows or self._skipped_files or is_asked or lacks_gpu) and is_idle:
            self._checked_nothing = True
            self._errors.append("this run checked nothing")
        if session.exitstatus == pytest.ExitCode.OK and (self._checked_nothing or self._unconfirmed):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if path := option.golden_json:
            was_stopped = session.shouldfail or session.shouldstop
            is_told = session.exitstatus == pytest.ExitCode.TESTS_FAILED and not was_stopped
            if session.exitstatus and not (is_told and (self._errors or any(row.failed for row in self._rows))):
                self._errors.append(f"pytest stopped with status {int(session.exitstatus)}, so cells may be missing")
            rows = sorted(self._rows, key=lambda row: row.id)
            run = Run(failed=bool(session.exitstatus), errors=list(dict.fromkeys(self._errors)), cells=rows)
            write_run(path, relative_run(run, project_root(self._config)))

    def _by_test(self) -> dict[str, list[Row]]:
        return {nodeid: [row] for nodeid, row in self._by_nodeid.items()} | self._launches

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> Generator[None, object, object]:
        write_causes(terminalreporter, self._rows)
        with examples_only(terminalreporter, self._by_test(), self._told - self._untold) as left_out:
            result = yield
        if left_out:
            terminalreporter.write_line(f"and {amount(left_out, 'more failure')} with the causes above (-v shows all)")
        if self._is_empty_shard:
            terminalreporter.write_line(f"kernel-golden: shard {self._config.option.golden_shard} has nothing to check")
        elif self._rows or self._skipped_files or self._captures:
            terminalreporter.write_sep("-", "kernel-golden")
            parts = self._targets, self._unchecked, self._idle_faults, self._wide_faults, self._stale
            for line in (line for part in parts for line in part()):
                terminalreporter.write_line(relative(line, self._config.invocation_params.dir))
        if self._checked_nothing:
            terminalreporter.write_line("FAILED: this run checked nothing", red=True, bold=True)
        return result

    def _targets(self) -> Iterator[str]:
        groups = by_target(self._rows)
        if self._captures and not self._launches:
            hint = "" if hardware().gpu or self._config.option.golden_arch else ": with no GPU, add --golden-arch sm_90"
            yield f"no test launched a kernel{hint}"
        for target, rows in groups.items():
            recorded = sum(row.recorded for row in rows)
            evidence = counted(row.evidence for row in rows if row.evidence)
            notes = (f" (evidence: {evidence})" if evidence else "") + (f"; {recorded:,} recorded" if recorded else "")
            yield f"{target:{max(map(len, groups))}}  {counted(row.verdict for row in rows)}{notes}"
        yield from filter(None, [legend(self._rows), without_goldens(self._rows)])
        if self._repeats:
            yield f"repeats of a launch that has a cell: {self._repeats:,}"
        recorded_targets = set(map(target_of, self._store.test_ledgers() if self._captures else ()))
        recorded_targets = {each for each in recorded_targets if ":" in each}
        if absent := sorted(
            recorded_targets.union(self._selection.recorded if self._selection else ()) - groups.keys()
        ):
            yield f"recorded, but not part of this run: {' '.join(absent)}"

    def _unchecked(self) -> Iterator[str]:
        reasons = defaultdict(list)
        for row in self._rows:
            if row.verdict == "unchecked":
                reasons[row.summary].append(row.target)
        ordered = sorted(reasons.items(), key=lambda pair: -len(pair[1]))
        cells = {reason: f"{amount(len(each), 'cell')} of {' '.join(sorted(set(each)))}" for reason, each in ordered}
        yield from self._capped([f"NOT CHECKED: {which}: {reason}" for reason, which in cells.items()])
        yield from (f"NOT CHECKED: {each}" for each in self._skipped_files)
        if not (hardware().gpu or self._config.option.golden_arch or self._config.option.golden_backend):
            idle = [row.target for row in self._rows if row.summary == hardware().why_not(row.target.partition(":")[2])]
            if archs := {each.partition(":")[2] for each in idle if backends.get(each.partition(":")[0]).builds}:
                yield f"to simulate cells that have no golden yet, add --golden-arch cpu,{','.join(sorted(archs))}"
        unproven = [row.id for row in self._rows if row.evidence == "model" or row.verdict == "unchecked"]
        if unproven and not self._launches and any(row.evidence == "same-code" for row in self._rows):
            is_listed = len(unproven) <= _MOST_LINES or self._config.option.verbose > 0
            lead = f"a GPU must run {amount(len(unproven), 'cell')} whose code has no record (golden build --changed)"
            yield f"{lead}:" if is_listed else f"{lead}; -v lists them"
            yield from (f"  {each}" for each in unproven if is_listed)

    def _capped(self, lines: list[str]) -> list[str]:
        if len(lines) <= _MOST_LINES + 1 or self._config.option.verbose > 0:
            return lines
        return [*lines[:_MOST_LINES], f"  and {len(lines) - _MOST_LINES:,} more (-v lists them)"]

    def _idle_faults(self) -> Iterator[str]:
        covered = Counter(place for row in self._rows for place in row.faults)
        occurred = {place for row in self._rows for place, did in row.faults.items() if did}
        for place, count in covered.items():
            if place not in occurred:
                remedy = "if it is fixed, bound its versions or delete it"
                yield f"{place}: this fault occurred in none of its {count:,} cells here: {remedy}"

    def _wide_faults(self) -> Iterator[str]:
        for place in dict.fromkeys(place for row in self._rows for place in row.boundless):
            yield f"{place}: this fault excuses any value of any element: give the race's region with where="
        wrong, excused = Counter[str](), Counter[str]()
        for place, counts in (pair for row in self._rows for pair in row.excused.items()):
            wrong[place] += counts[0]
            excused[place] += counts[1]
        for place, count in excused.items():
            if 0 < _MOST_EXCUSED * wrong[place] < count:
                yield (
                    f"{place}: this fault excuses {count:,} elements here, {count / wrong[place]:,.0f} times the "
                    f"{wrong[place]:,} that are wrong: narrow it with where= or gives="
                )

    def _stale(self) -> Iterator[str]:
        """After an update, the targets outside this run whose records still hold the replaced bits."""
        behind: dict[str, dict[str, None]] = defaultdict(dict)
        settled = {row.id for row in self._rows if row.verdict in ("pass", "known", "refused")}
        for row, (folder, point, bits) in (pair for pair in self._replaced if pair[0].recorded):
            with contextlib.suppress(GoldenError):
                for golden in self._store.case(folder).goldens(point):
                    other = f"{row.id.removesuffix(f'{row.target}]')}{golden.target}]"
                    if other != row.id and other not in settled and golden.entry.files & set(bits):
                        behind[golden.target][other] = None
        for target, ids in sorted(behind.items()):
            arguments = self._as_arguments(target, list(ids))
            yield f"{target} still holds the old bits of {amount(len(ids), 'cell')}"
            yield f"  re-record: pytest --snapshot-update --golden-arch {target.partition(':')[2]} {arguments}"
            yield f"  or forget: golden prune --yes {arguments}"

    def _as_arguments(self, target: str, ids: list[str]) -> str:
        """Exact ids, since a -k expression could reach other goldens. Many go into a file."""
        if len(ids) <= 3 or not hasattr(self._config, "cache"):
            return shlex.join(ids)
        path = self._config.cache.mkdir("kernel-golden") / target.replace(":", ".")
        path.write_text("".join(f"{each}\n" for each in ids))
        return shlex.quote(f"@{os.path.relpath(path)}")


def last_words(report: pytest.TestReport | pytest.CollectReport) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    lines = (crash.message if crash else report.longreprtext).strip().splitlines() or [""]
    return lines[0 if crash else -1][:400]
