"""Code digests: all that decides a kernel's result, and no names or debug sections."""

import io
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from elftools.elf.elffile import ELFFile

from harness.blobs import Blobs
from harness.errors import NoPlanError
from harness.numerics import format_of
from harness.ptx.text import PtxText
from harness.records import Code, Plan, Pointer, Scalar, digest

_OWN_SECTIONS = (".text.", ".nv.constant2.")
_MODULE_SECTIONS = re.compile(r"\.nv\.(constant\d+|global(\.init)?)$|\.text\.")
_LAUNCH_DIRECTIVE = re.compile(r"^\.(?:maxntid|reqntid|reqnctapercluster|explicitcluster|maxclusterrank).*", re.M)
_TENSOR_MAP_BYTES = 128


class Module:
    """A cubin and the PTX that it was assembled from."""

    def __init__(self, cubin: bytes, ptx: str, blobs: Blobs) -> None:
        self.ptx = PtxText(ptx)
        self._binary_name, self._ptx_name = blobs.put(cubin), blobs.put(self.ptx.text.encode())
        self._elf = ELFFile(io.BytesIO(cubin))
        self._sections = {section.name: section for section in self._elf.iter_sections()}

    def code(self, entries: Sequence[str]) -> Code:
        """For a kernel that reaches module-wide data, the digest holds only if it was compiled alone."""
        names = [prefix + entry for entry in entries for prefix in _OWN_SECTIONS]
        if any(map(self.ptx.reaches_module, entries)):
            names += [name for name in self._sections if _MODULE_SECTIONS.match(name) and name not in names]
        parts = [part for name in names for part in self._content(name)]
        bounds = [_LAUNCH_DIRECTIVE.findall(self.ptx.entries[entry]) for entry in entries]
        return Code(digest(bounds, *parts), tuple(entries), self._binary_name, self._ptx_name)

    def _content(self, name: str) -> list[Any]:
        section = self._sections.get(name)
        if section is None:
            return [None]
        tables = [self._sections[each] for each in (f".rel{name}", f".rela{name}") if each in self._sections]
        relocations = [
            (each["r_offset"], each["r_info_type"], each.entry.get("r_addend", 0), self._symbol(each["r_info_sym"]))
            for table in tables
            for each in table.iter_relocations()
        ]
        return [section["sh_size"] if section["sh_type"] == "SHT_NOBITS" else section.data(), sorted(relocations)]

    def _symbol(self, index: int) -> str:
        """Its place, or its name if it lies outside the module, as vprintf does."""
        symbol = self._sections[".symtab"].get_symbol(index)
        if isinstance(symbol["st_shndx"], str):
            return str(symbol.name)
        return f"{self._section_kinds[symbol['st_shndx']]}+{symbol['st_value']}"

    @cached_property
    def _section_kinds(self) -> list[str]:
        return [re.sub(r"^(\.text|\.nv\.\w+)\.(?!init$).*", r"\1", each.name) for each in self._elf.iter_sections()]

    def check(self, plan: Plan, entries: Sequence[str]) -> None:
        """A plan read from a compiler's host code must agree with the parameters of its kernels."""
        for launch in plan.launches:
            sizes = [
                8 if isinstance(each, Pointer)
                else format_of(each.dtype).dtype.itemsize if isinstance(each, Scalar)
                else _TENSOR_MAP_BYTES
                for each in launch.arguments
            ]  # fmt: skip
            if sizes != self.ptx.parameter_sizes(entries[launch.entry]):
                raise NoPlanError("its kernel takes parameters that a launch plan cannot describe")
