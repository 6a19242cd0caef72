"""Groups and counts rows, for every kind of report."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from harness.core import Row, Verdict
from harness.core.errors import amount
from harness.core.rows import GRAVE, VERDICTS

_MEANINGS = {
    "same-code": "not run, but its code is that of a recorded run",
    "jit": "its PTX ran on a newer GPU",
    "model": "simulated on the CPU",
    "build": "only compiled",
}


def legend(rows: Iterable[Row]) -> str:
    """What their kinds of evidence mean, where they did not simply run."""
    kinds = {row.evidence for row in rows}
    return "; ".join(f"{kind}: {meaning}" for kind, meaning in _MEANINGS.items() if kind in kinds)


def without_goldens(rows: Iterable[Row]) -> str:
    ids = [row.id for row in rows if row.no_golden]
    words = "passed on a reference or a test's own assertions alone; --snapshot-update records"
    return f"NO GOLDEN: {amount(len(ids), 'cell')}, such as {ids[0]}, {words}" if ids else ""


def counted(words: Iterable[str]) -> str:
    return ", ".join(f"{count:,} {word}" for word, count in Counter(words).most_common())


def by_target(rows: Iterable[Row]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row.target].append(row)
    return dict(sorted(groups.items()))


def by_cause(rows: Iterable[Row]) -> dict[tuple[Verdict, str], list[Row]]:
    """Failures and the gravest verdicts first, and among them crashes and then the largest groups."""
    groups = defaultdict(list)
    for row in rows:
        groups[row.verdict, row.cause or row.summary].append(row)

    def rank(key: tuple[Verdict, str]) -> tuple[int, ...]:
        is_grave = key[1].replace(" ", "-").startswith(GRAVE)
        return not any(row.failed for row in groups[key]), VERDICTS.index(key[0]), not is_grave, -len(groups[key])

    return {key: groups[key] for key in sorted(groups, key=rank)}
