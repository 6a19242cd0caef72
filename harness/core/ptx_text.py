"""Cuts a PTX module into kernels, so that a batch of hundreds need not be parsed for one."""

import re
from collections.abc import Sequence

# Starts a line that quotes the source of the instructions up to the next such line. With no words, they have none.
NOTE = "//@"

_NOTE = re.compile(rf"^{NOTE} .*\n", re.M)
_DEBUG = re.compile(rf"({_NOTE.pattern})|^[ \t]*\.(?:loc|file)\b.*\n|^[ \t]*\.section\s+\.debug[^}}]*\}}|//.*", re.M)
_TOP_LEVEL = re.compile(r"^(?=(?:\.(?:visible|weak|extern|common)\s+)*\.(?:entry|func|global|const|shared)\b)", re.M)
_ENTRY = re.compile(r"(?:\.\w+\s+)*\.entry\s+([\w$]+)")
_VARIABLE = re.compile(r"(?:\.(?:visible|weak|common)\s+)*\.(?:global|const|shared)\b[^;=]*?([\w$]+)\s*[\[=;]")
_FUNCTION = re.compile(r"(?:\.\w+\s+)*\.func\s+(?:\([^)]*\)\s*)?([\w$]+)")
_DYNAMIC_SHARED = re.compile(r"^\.extern\s+\.shared\s+\.align\s+(\d+)[^;]*?([\w$]+)\s*\[", re.M)
_PARAMETER = re.compile(r"\.param\b[^,)]*?\.[bsuf](\d+)\b[^,)\[]*(?:\[(\d+)\])?")


class PtxText:
    """Only `noted` and `standalone` have the notes, whose words could be taken for code."""

    def __init__(self, text: str) -> None:
        self.noted = _DEBUG.sub(r"\1", text).rstrip("\0")
        self.text = _NOTE.sub("", self.noted)
        parts = _TOP_LEVEL.split(self.text)
        self.entries = {found[1]: part for part in parts if (found := _ENTRY.match(part))}
        self.variables = {found[1]: part for part in parts if (found := _VARIABLE.match(part))}
        self._noted_parts = dict(zip(parts, _TOP_LEVEL.split(self.noted), strict=True))
        self._functions = {found[1]: part for part in parts if (found := _FUNCTION.match(part))}
        self._dynamic = {found[2]: part for part in parts if (found := _DYNAMIC_SHARED.match(part))}
        self._alignments = {name: int(alignment) for alignment, name in _DYNAMIC_SHARED.findall(self.text)}

    def variables_of(self, entry: str) -> list[str]:
        """The declarations of the module's variables that a kernel names."""
        return [text for name, text in self.variables.items() if name in self.entries[entry]]

    def standalone(self, entry: str) -> str:
        """A kernel, after all the variables and functions that it reaches."""
        return "".join(self._reached(entry))

    def module_of(self, entries: Sequence[str]) -> str:
        """Some kernels, as ptxas takes them."""
        parts = dict.fromkeys(part for entry in entries for part in self._reached(entry))
        return "".join([next(iter(self._noted_parts)), *parts])

    def _reached(self, entry: str) -> list[str]:
        parts = self.variables | self._dynamic | self._functions
        reached, texts = set[str](), [self.entries[entry]]
        for text in texts if parts else ():
            names = (parts.keys() & re.findall(r"[\w$]+", text)) - reached
            reached |= names
            texts += map(parts.__getitem__, names)
        kept = [*(part for name, part in parts.items() if name in reached), texts[0]]
        return list(map(self._noted_parts.__getitem__, kept))

    def reaches_module(self, entry: str) -> bool:
        """Whether a kernel uses variables or functions, whose addresses depend on its neighbours."""
        return bool(self.variables_of(entry) or re.search(r"\bcall\b", self.entries[entry]))

    def is_padded_by_others(self, entry: str) -> bool:
        """ptxas pads each kernel's static shared memory to the alignment of all dynamic shared memory in the module."""
        own = [alignment for name, alignment in self._alignments.items() if name in self.entries[entry]]
        return max(own, default=0) != max(self._alignments.values(), default=0)

    def parameter_sizes(self, entry: str) -> list[int]:
        signature = self.entries[entry].partition(")")[0]
        return [int(bits) // 8 * int(count or 1) for bits, count in _PARAMETER.findall(signature)]
