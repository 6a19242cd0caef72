"""golden diff, report, list, show and targets."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

HOSTILE = "</script><img src=x onerror=\"document.title='hit'\"> `| @all"


@pytest.mark.slow
def test_diff_list_and_show(project):
    project.cases("""
    @case(inputs=lambda: [inputs.every("uint8")], params={"out": ["int32", "int64"]})
    def widen(out):
        import tilelang.language as T
        return mapped(lambda x: T.cast(x, out), out, "uint8", 256)

    @widen.kernel("torch")
    def _(out):
        import torch
        return lambda a: a.to(getattr(torch, out))
    """)
    assert "no golden" in project.golden("list").text
    project.update()
    project.commit()
    assert project.golden("diff").text == "no differences\n"
    project.edit("cases/demo.py", "T.cast(x, out)", 'T.cast(T.cast(x, "int8"), out)')
    project.update()
    text = project.golden("diff").text
    assert (
        text.startswith("sign extension (unsigned read as signed): 2 cells on tilelang-c:")
        and len(text.splitlines()) == 3
    ), text
    assert "input 128 (0x80) gives -128 (0xffffff80), old 128 (0x00000080)" in text

    host = os.uname().machine
    assert project.golden("diff", "--targets", f"torch:{host}", f"tilelang-c:{host}").text == text
    assert "[255] 255 (0xff) -> -1 (0xffffffff)" in project.golden("show", "-k", "int32 and tilelang-c:").text
    project.commit()
    # A release archive may leave the goldens out.
    project.write(".git/info/attributes", "snapshots export-ignore\n")
    shutil.rmtree(project.root / "snapshots")
    staged = project.git("ls-files", "--stage")
    assert project.golden("diff", "HEAD~", "HEAD").text == text
    assert project.git("ls-files", "--stage") == staged
    assert project.golden("diff", "no-such-revision").status == 1

    project.git("checkout", "--", "snapshots")
    project.run("sh", "-c", "mkdir 'in side' && mv cases snapshots pytest.ini 'in side'")
    project.commit()
    assert project.run("sh", "-c", "cd 'in side' && golden diff").text == "no differences\n"


@pytest.mark.slow
def test_targets_says_what_is_missing(empty):
    empty.write("site/sitecustomize.py", "import sys\nsys.modules['cutlass'] = None\n")
    text = empty.golden("targets", PYTHONPATH=str(empty.root / "site")).text
    assert re.search(r"tilelang-c:\w+ +executes", text) and re.search(
        r"tilelang-cuda:sm_90 +builds; executing needs an sm_90 GPU", text
    ), text
    assert re.search(r"cute:sm_90 +unavailable: not installed: pip install nvidia-cutlass-dsl", text)


@pytest.fixture
def many_cells(empty):
    cells = [
        {
            "id": f"cases/f.py::case{index % 400}[p{index}-{target}]",
            "target": target,
            "verdict": "pass",
            "evidence": "ran",
            "summary": "as recorded",
        }
        for index in range(10_000)
        for target in ("cute:sm_80", "cute:sm_90", "torch:sm_90", "torch:x86_64", "tilelang-cuda:sm_90")
    ]
    plot = {"axis": "input 0", "starts": ["0", "1"], "counts": [0, 4]}
    cells[77] |= {
        "id": f"{HOSTILE}::a[b-torch:sm_90]",
        "verdict": "wrong",
        "summary": HOSTILE,
        "details": [HOSTILE],
        "plot": plot,
    }
    empty.write("cells.json", json.dumps({"cells": cells}))
    assert empty.golden("report", "cells.json", "-o", "report.html", "--markdown", "summary.md").status == 0
    return empty


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_filters_and_keeps_text_as_text(many_cells, tmp_path):
    def shown(fragment):
        flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"
        command = [
            "chromium",
            *flags.split(),
            *["--no-sandbox"] * (os.geteuid() == 0),
            f"--user-data-dir={tmp_path / 'profile'}",
            "--dump-dom",
        ]
        page = subprocess.run(
            [*command, (many_cells.root / "report.html").as_uri() + fragment],
            capture_output=True,
            text=True,
            timeout=120,
        ).stdout
        return page.partition('<script id="data"')[0]

    page = shown("")
    assert "50,000 of 50,000 cells" in page and page.count("<tr") <= 301 and 'title="4 from 1"' in page
    assert (
        f"<pre>{html.escape(HOSTILE, quote=False)}</pre>" in page
        and "<img" not in page
        and "<title>kernel-golden" in page
    )
    assert "125 of 50,000 cells" in shown("#case399[")


def test_markdown_keeps_text_as_text(many_cells):
    text = (many_cells.root / "summary.md").read_text()
    assert "49,999 pass, 1 wrong" in text and f"`` {HOSTILE} ``" in text and "<img" not in re.sub(r"``.*?``", "", text)
