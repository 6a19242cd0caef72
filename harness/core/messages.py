"""Reduces what a compiler says to one line that is the same on every machine."""

import re

DIAGNOSTIC = re.compile(r"(?:\berror|\bfatal)(?: #[\w-]+)?\s*: (.+)", re.IGNORECASE)
_INCIDENTAL = re.compile(
    r"""(?:"\w+"\()?"[^"]*":\d+:\d+\)?:?| \(\S+, line \d+\)|\[\d\d:\d\d:\d\d\]"""  # Places and times.
    r"""|(?<![\w.)/])/(?:[^\s/'"`:,][^/'"`:,\n]*/)+|(?<=\.cc):\d+|(?<=\.h):\d+|\bline \d+"""  # Folders and lines.
    r"|\b0x[0-9a-f]{9,}\b|k?[0-9a-f]{16}(?:_\d+)?|\btmp\w{8}\b"  # Addresses and generated names.
    r"|; did you mean .*"  # It depends on the other kernels of a batch, and on the headers.
)
# GCC's follow the locale.
_QUOTES = str.maketrans("\u2018\u2019`", "'''")


def gist(text: str) -> str:
    """The telling line of a compiler's message, without what differs between runs, machines and edits nearby."""
    found = re.search("(undefined reference.*)", text) or DIAGNOSTIC.search(text)
    line = found[1] if found else next((line for line in text.splitlines() if line.strip()), "no message")
    return " ".join(_INCIDENTAL.sub("", line).translate(_QUOTES).split())[:240].strip()
