"""Groups and counts rows, for every kind of report."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from harness.core import Row
from harness.core.rows import VERDICTS


def counted(words: Iterable[str]) -> str:
    return ", ".join(f"{count:,} {word}" for word, count in Counter(words).most_common())


def by_target(rows: Iterable[Row]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row.target].append(row)
    return dict(sorted(groups.items()))


def by_cause(rows: Iterable[Row]) -> dict[tuple[str, str], list[Row]]:
    """Failures and the gravest verdicts first, and among them the largest groups."""
    groups = defaultdict(list)
    for row in rows:
        groups[row.verdict, row.cause or row.summary].append(row)
    ranks = {key: (not any(row.failed for row in of), VERDICTS.index(key[0]), -len(of)) for key, of in groups.items()}
    return {key: groups[key] for key in sorted(groups, key=ranks.__getitem__)}
