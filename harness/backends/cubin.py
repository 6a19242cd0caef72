"""Code digests: all that decides a kernel's result, and no names or debug sections."""

import io
import math
import re
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from elftools.elf.elffile import ELFFile

from harness.backends.source_lines import Generated, with_notes
from harness.core import Blobs, Plan, code_digests, digest
from harness.core.errors import NoPlanError
from harness.core.ptx_text import PtxText
from harness.core.records import Code, Packed, Pointer, Resources, Scalar
from harness.numerics import format_of

_OWN_SECTIONS = (".text.", ".nv.constant2.")
_MODULE_SECTIONS = re.compile(r"\.nv\.(constant\d+|global(\.init)?)$|\.text\.")
_LAUNCH_DIRECTIVE = re.compile(r"^\.(?:maxntid|reqntid|reqnctapercluster|explicitcluster|maxclusterrank).*", re.M)
_TENSOR_MAP_BYTES = 128
# Sections that cannot matter: names, debug data, the tools' notes, and Mercury's copy of the code, which only a GPU
# of another arch would read. Relocations and `.nv.info` are read with the sections that they are about.
_IGNORED = re.compile(
    r"$|\.(sh)?strtab$|\.symtab|\.(nv_)?debug_|\.note\.|\.rela?\.|\.nv\.(info$|compat$|callgraph$|rel\.action$|(cap)?merc\.)"
)
# Attributes of `.nv.info`.
_PARAMETER_BANK, _EXTERNAL_SYMBOLS, _REGISTERS = 0x0A, 0x0F, 0x2F
_TOOL_VERSIONS = (0x37, 0x5F)
_WITH_LENGTH = 4
# Integers and float64 are exact, or a chain of IEEE operations.
_INEXACT_MMA = re.compile(r"\b(?:mma|wmma\.mma|wgmma\.mma_async|tcgen05\.mma)\.(?![\w.:]*\.(?:s32|f64)\b)")
_THREAD_BOUND = re.compile(r"^\.(?:maxntid|reqntid)\s+([\d, ]+)", re.M)
_REGISTERS_OF_A_BLOCK = 65536
_RESERVED_SHARED_BYTES = 1024


class Module:
    """A cubin and the PTX that it was assembled from."""

    def __init__(self, cubin: bytes, ptx: str, blobs: Blobs, generated: Mapping[str, Generated] = {}) -> None:
        self.ptx = PtxText(with_notes(ptx, generated))
        self._binary_name, self._ptx_name = blobs.put(cubin), blobs.put(self.ptx.noted.encode())
        self._elf = ELFFile(io.BytesIO(cubin))
        self._sections = {section.name: section for section in self._elf.iter_sections()}

    def code(self, entries: Sequence[str]) -> Code:
        """For a kernel that reaches module-wide data, the digest holds only if it was compiled alone."""
        is_alone = any(map(self.ptx.reaches_module, entries))
        names = [prefix + entry for entry in entries for prefix in _OWN_SECTIONS]
        if is_alone:
            names += [name for name in self._sections if _MODULE_SECTIONS.match(name) and name not in names]
        bounds = [_LAUNCH_DIRECTIVE.findall(self.ptx.entries[entry]) for entry in entries]
        instructions = digest(bounds, *(part for name in names for part in self._content(name)))

        owners = [*entries, *[None] * is_alone]
        rest = digest(*(part for owner in owners for part in self._everything_of(owner)))
        resources = tuple(map(self._resources, entries))
        text = self.ptx.text if is_alone else "".join(self.ptx.entries[entry] for entry in entries)
        marks = {
            code_digests.SIZED: any(each.static_shared_bytes for each in resources) or "setmaxnreg" in text,
            code_digests.TENSOR_CORES: _INEXACT_MMA.search(text),
        }
        whole = code_digests.join(instructions, rest, [mark for mark, applies in marks.items() if applies])
        return Code(whole, tuple(entries), self._binary_name, self._ptx_name, resources)

    @cached_property
    def _owned(self) -> dict[str | None, list[str]]:
        """The names of the sections that can matter, by kernel. Those of the whole module are under None."""
        owned = defaultdict(list)
        for name in (each for each in self._sections if not _IGNORED.match(each)):
            last = name.rpartition(".")[2]
            owned[last if last in self.ptx.entries else None].append(name)
        return owned

    def _everything_of(self, owner: str | None) -> Iterator[Any]:
        yield sorted(self._kernel_attributes[owner].items()) if owner else None
        for name in sorted(self._owned[owner]) if owner else self._owned[owner]:
            yield _kind(name), self._sections[name]["sh_flags"]
            yield from map(self._portable, self._attributes(name)) if _kind(name) == ".nv.info" else self._content(name)

    def _attributes(self, section: str) -> Iterator[tuple[int, bytes]]:
        data, position = self._sections[section].data(), 0
        while position < len(data):
            form, attribute, length = struct.unpack_from("<BBH", data, position)
            start, position = position + 2, position + 4 + (length if form == _WITH_LENGTH else 0)
            if attribute not in _TOOL_VERSIONS:
                yield attribute, data[start + 2 * (form == _WITH_LENGTH) : position]

    def _portable(self, pair: tuple[int, bytes]) -> Any:
        """Without the numbers of symbols, which depend on a kernel's neighbours."""
        attribute, value = pair
        if attribute == _EXTERNAL_SYMBOLS:
            return attribute, [self._symbol(index) for (index,) in struct.iter_unpack("<I", value)]
        return attribute, (value[4:] if attribute == _PARAMETER_BANK else value).hex()

    @cached_property
    def _kernel_attributes(self) -> dict[str, dict[int, int]]:
        """The module's table of each kernel's registers and stack."""
        found: dict[str, dict[int, int]] = defaultdict(dict)
        symbols = self._sections[".symtab"]
        for attribute, value in self._attributes(".nv.info"):
            if len(value) == 8 and (pair := struct.unpack("<II", value))[0] < symbols.num_symbols():
                found[symbols.get_symbol(pair[0]).name][attribute] = pair[1]
        return found

    def _resources(self, entry: str) -> Resources:
        section = self._sections.get(f".nv.shared.{entry}")
        shared = 0 if section is None else section["sh_size"]
        # From sm_90 on, the section starts with the driver's own part, which no limit counts.
        if ".nv.shared.reserved.0" in self._sections:
            shared = max(0, shared - _RESERVED_SHARED_BYTES)
        # Registers are handed out in eights, to four warps at a time.
        registers = 8 * math.ceil(self._kernel_attributes[entry].get(_REGISTERS, 1) / 8)
        bounds = [math.prod(map(int, each.split(","))) for each in _THREAD_BOUND.findall(self.ptx.entries[entry])]
        return Resources(shared, min([_REGISTERS_OF_A_BLOCK // registers // 128 * 128, *bounds]))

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
        return [_kind(each.name) for each in self._elf.iter_sections()]

    def check(self, plan: Plan, entries: Sequence[str]) -> None:
        """A plan read from a compiler's host code must agree with the parameters of its kernels."""
        for launch in plan.launches:
            sizes = [
                8 if isinstance(each, Pointer)
                else format_of(each.dtype).dtype.itemsize if isinstance(each, Scalar)
                else len(each.data) if isinstance(each, Packed)
                else _TENSOR_MAP_BYTES
                for each in launch.arguments
            ]  # fmt: skip
            if sizes != self.ptx.parameter_sizes(entries[launch.entry]):
                raise NoPlanError("its kernel takes parameters that a launch plan cannot describe")


def _kind(section: str) -> str:
    """Its name without that of its kernel."""
    return re.sub(r"^(\.text|\.nv\.\w+)\.(?!init$).*", r"\1", section)
