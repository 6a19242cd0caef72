"""A run as one HTML page, and as Markdown."""

import re
from collections import Counter
from itertools import accumulate
from typing import Any

import jinja2
import msgspec

from harness.core import Run
from harness.core.errors import amount
from harness.core.rows import VERDICTS
from harness.report.tally import by_cause, by_target, counted, legend, without_goldens

_MOST_CAUSES = 30
_LONGEST_LINE = 400


def _code(text: str) -> str:
    """A Markdown code span, inside which nothing is markup, HTML, a mention or a link."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    words = text.split()
    lengths = accumulate(len(word) + 1 for word in words)
    kept = [word for word, length in zip(words, lengths, strict=True) if length <= _LONGEST_LINE]
    shown = kept or [word[:_LONGEST_LINE] for word in words[:1]]
    return " ".join([fence, *shown, *([] if shown == words else ["…"]), fence])


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("harness.report"),
    autoescape=jinja2.select_autoescape(),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters |= {"code": _code, "counted": counted}


def _failures(run: Run) -> list[str]:
    """Empty only if the run passed."""
    count = sum(row.failed for row in run.cells)
    lines = [f"{amount(count, 'cell')} failed"] * bool(count) + run.errors
    shown = lines[:_MOST_CAUSES] + [f"and {len(lines) - _MOST_CAUSES:,} more, under `errors` in the JSON"] * (
        len(lines) > _MOST_CAUSES
    )
    return shown or ["something failed outside these cells: see the log"] * run.failed


def markdown(run: Run) -> str:
    rows = run.cells
    groups = by_target(rows)
    noteworthy = by_cause(row for row in rows if row.failed or (row.verdict != "pass" and not row.recorded))
    return _TEMPLATES.get_template("summary.md").render(
        rows=rows,
        failures=_failures(run),
        verdicts=[each for each in VERDICTS if any(row.verdict == each for row in rows)],
        targets={name.replace("|", "/"): (Counter(row.verdict for row in own), own) for name, own in groups.items()},
        causes=list(noteworthy.items()),
        legend=legend(rows),
        without_goldens=without_goldens(rows),
        most=_MOST_CAUSES,
    )


def html(run: Run) -> str:
    """Texts repeat a great deal, so cells refer to them by number."""
    numbers: dict[str, int] = {}

    def number(text: str) -> int:
        return numbers.setdefault(text, len(numbers))

    cells: list[Any] = []
    for row in run.cells:
        stem = row.id.removesuffix(f"{row.target}]")
        texts = stem, row.target, row.verdict, row.evidence or "", row.summary, row.cause
        cells.append([*map(number, texts), [number(line) for line in row.details], row.plot])
    data = {"texts": list(numbers), "cells": msgspec.to_builtins(cells), "verdicts": VERDICTS}
    return _TEMPLATES.get_template("page.html").render(data=data, failures=_failures(run))
