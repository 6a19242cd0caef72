"""Takes one machine's folders out of a message, so that it reads the same wherever it was made."""

import os
import re
import sysconfig
from functools import cache
from pathlib import Path

import msgspec

from harness.core import Row, Run

# Results that were made elsewhere name that machine's environment.
_ANY_SITE = r"/[^\s'\"]*/(?:site|dist)-packages"


@cache
def _prefixes(root: Path) -> re.Pattern[str]:
    folders = [sysconfig.get_path("purelib"), *(str(each) for each in (root, root.resolve()) if each != each.parent)]
    site, *roots = map(re.escape, folders)
    return re.compile(rf"(?<![\w./~-])(?:{'|'.join([site, _ANY_SITE, *roots])}){os.sep}")


def relative(text: str, root: Path) -> str:
    """A file under `root` is named from there, and one of an installed package from that package."""
    return _prefixes(root).sub("", text) if os.sep in text else text


def relative_run(run: Run, root: Path) -> Run:
    def of_row(row: Row) -> Row:
        return msgspec.structs.replace(
            row,
            summary=relative(row.summary, root),
            cause=relative(row.cause, root),
            details=[relative(line, root) for line in row.details],
            faults={relative(place, root): value for place, value in row.faults.items()},
            excused={relative(place, root): value for place, value in row.excused.items()},
            boundless=[relative(place, root) for place in row.boundless],
        )

    errors = [relative(line, root) for line in run.errors]
    return Run(failed=run.failed, errors=errors, cells=list(map(of_row, run.cells)))
