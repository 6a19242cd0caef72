"""A program's PTX and machine code, as text."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from harness.core import Blobs, Program
from harness.core.errors import GoldenError
from harness.core.ptx_text import PtxText

# Where NVIDIA's own wheel and Triton's put nvdisasm.
_IN_WHEELS = ("nvidia/cu13/bin", "triton/backends/nvidia/bin")


def ptx_of(program: Program, blobs: Blobs) -> str:
    """Without the other kernels of its batch."""
    if program.code.ptx is None:
        raise GoldenError("code for the CPU has no PTX")
    module = PtxText(blobs.get(program.code.ptx).decode())
    return "".join(
        part for entry in program.code.entries for part in (*module.variables_of(entry), module.entries[entry])
    )


def machine_code_of(program: Program, blobs: Blobs) -> str:
    binary, entries = str(blobs.path(program.code.binary)), program.code.entries
    if program.code.ptx is None:
        listings = [_output("objdump", f"--disassemble={each}", "--no-show-raw-insn", binary) for each in entries]
        return "".join(re.findall(r"(?ms)^[0-9a-f]+ <.*?\n\n", "\n".join(listings)))
    sections = re.split(r"(?m)^(?=//-+ \.text\.)", _output("nvdisasm", "--print-code", binary))
    return "".join(
        each for entry in entries for each in sections if re.match(rf"//-+ \.text\.{re.escape(entry)} ", each)
    )


def _output(tool: str, *arguments: str) -> str:
    folders = [*os.get_exec_path(), *(str(Path(site, each)) for site in sys.path for each in _IN_WHEELS)]
    if (path := shutil.which(tool, path=os.pathsep.join(folders))) is None:
        raise GoldenError(f"no {tool}: install {'binutils' if tool == 'objdump' else 'nvidia-cuda-nvdisasm with pip'}")
    done = subprocess.run([path, *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        raise GoldenError(f"{tool} failed: {done.stderr.strip()}")
    return done.stdout
