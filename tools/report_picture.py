"""Draws docs/report.png, from a real run of some of this repository's cases with a mistake planted in one.

Needs chromium on PATH.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
# Every block of the GEMM reads the first rows.
MISTAKE = "T.copy(A[y * tile, step * depth], a)", "T.copy(A[0, step * depth], a)"
CHOSEN = "not (torch or triton or host_wrapper or control or ue5m3 or decode)"

with tempfile.TemporaryDirectory() as scratch:
    root = Path(scratch)
    for name in ("cases", "snapshots"):
        shutil.copytree(REPOSITORY / name, root / name)
    (root / "pytest.ini").write_text("[pytest]\ngolden_cases = cases\n")
    text = (kernels := root / "cases/kernels.py").read_text()
    assert MISTAKE[0] in text
    kernels.write_text(text.replace(*MISTAKE, 1))
    pytest = [sys.executable, "-m", "pytest", "-q", "cases/founding.py", "cases/kernels.py", "-k", CHOSEN]
    subprocess.run([*pytest, "--golden-arch=cpu,sm_90", "--golden-json=cells.json"], cwd=root, check=False)
    subprocess.run([sys.executable, "-m", "harness", "report", "cells.json", "-o", "report.html"], cwd=root, check=True)
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-background-networking",
        "--hide-scrollbars",
        "--window-size=1400,760",
    ]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    flags += [f"--user-data-dir={root / 'profile'}", f"--screenshot={REPOSITORY / 'docs/report.png'}"]
    subprocess.run(["chromium", *flags, (root / "report.html").as_uri()], check=True)
