"""The top of a red run's output: its causes, and then pytest's own sections with one example of each."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import pytest

from harness.core import Row
from harness.core.errors import amount
from harness.explain.wording import listing
from harness.report.paths import relative
from harness.report.tally import by_cause

# Up to so many failures are all shown. Of more, so many causes get an example.
_MOST_SHOWN = 8
_MOST_CAUSES = 20


def write_causes(reporter: pytest.TerminalReporter, rows: Sequence[Row]) -> None:
    groups = list(by_cause(row for row in rows if row.failed).items())
    count = sum(len(group) for _, group in groups)
    if not count or (count == 1 and reporter.config.option.tbstyle != "no"):
        return
    reporter.write_sep("=", f"{amount(count, 'cell')} failed, with {amount(len(groups), 'cause')}", red=True, bold=True)
    shown = groups if reporter.verbosity > 0 else groups[:_MOST_CAUSES]
    for (verdict, cause), group in shown:
        targets = listing(sorted({row.target for row in group}))
        words = relative(cause, reporter.startpath)
        reporter.write_line(f"{len(group):,} {verdict}: {words} [{targets}], as in {group[0].id}")
    if rest := len(groups) - len(shown):
        reporter.write_line(f"and {rest:,} more (-v lists them)")


@contextmanager
def examples_only(
    reporter: pytest.TerminalReporter, rows: Mapping[str, list[Row]], told: Collection[str]
) -> Iterator[int]:
    """Gives how many failures it leaves out. `rows` is by test, and `told` are the tests whose rows say all."""
    reports = reporter.stats.get("failed", [])
    failed = {each.nodeid for each in reports if each.nodeid in told}
    if len(failed) <= _MOST_SHOWN or reporter.verbosity > 0:
        yield 0
        return
    tests = {row.id: nodeid for nodeid in failed for row in rows[nodeid]}
    groups = by_cause(row for nodeid, own in rows.items() if nodeid in failed for row in own if row.failed)
    examples = dict.fromkeys(tests[group[0].id] for group in list(groups.values())[:_MOST_SHOWN])
    kept = [each for nodeid in examples for each in reports if each.nodeid == nodeid]
    reporter.stats["failed"] = kept + [each for each in reports if each.nodeid not in failed]
    try:
        yield len(failed) - len(examples)
    finally:
        reporter.stats["failed"] = reports
