"""What `golden init` writes. It only adds: no file and no setting is replaced."""

import re
from collections.abc import Iterator
from pathlib import Path

from harness.core.files import write_atomically

_ATTRIBUTES = ["*.safetensors binary", "*.ledger text eol=lf", "*.evidence text eol=lf linguist-generated"]
# In the order in which pytest looks for them.
_CONFIGURATIONS = dict.fromkeys(["pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini"], "pytest")
_CONFIGURATIONS |= {"pyproject.toml": r"tool\.pytest(\.ini_options)?", "tox.ini": "pytest", "setup.cfg": "tool:pytest"}
_FIRST_CASE = '''"""A first case. `pytest --snapshot-update` records it, and `pytest` checks it."""

import numpy as np

from harness import case, inputs


@case(inputs=lambda: [inputs.every("uint8")], reference=lambda a: a.astype(np.int32))
def widen_u8():
    """An unsigned source is zero-extended."""
    import tilelang.language as T

    @T.prim_func
    def main(A: T.Tensor((256,), "uint8"), C: T.Tensor((256,), "int32")):
        with T.Kernel(256, threads=1) as i:
            C[i] = T.cast(A[i], "int32")

    return main


@widen_u8.kernel("torch")
def _():
    import torch

    return lambda a: a.to(torch.int32)
'''


def _text(path: Path) -> str:
    """With its line endings and any odd bytes as they are."""
    return path.read_bytes().decode(errors="surrogateescape") if path.exists() else ""


def _save(path: Path, text: str) -> None:
    write_atomically(path.resolve(), text.encode(errors="surrogateescape"))


def _appended(text: str, lines: list[str]) -> str:
    newline = "\r\n" if "\r\n" in text else "\n"
    return text + newline * bool(text and not text.endswith("\n")) + newline.join([*lines, ""])


def scaffold(root: Path) -> Iterator[str]:
    if any(re.search(r"^\s*golden_cases\s*[=:]", _text(root / name), re.M) for name in _CONFIGURATIONS):
        yield "golden_cases is set already"
    else:
        yield from _configure(root)
        if not (first := root / "cases" / "first.py").exists():
            _save(first, _FIRST_CASE)
            yield "wrote cases/first.py"
    attributes = _text(root / ".gitattributes")
    if missing := [line for line in _ATTRIBUTES if line not in attributes.splitlines()]:
        _save(root / ".gitattributes", _appended(attributes, missing))
        yield "added lines to .gitattributes"


def _configure(root: Path) -> Iterator[str]:
    for name, section in _CONFIGURATIONS.items():
        text = _text(root / name)
        if header := re.search(rf"^\ufeff?\[{section}\][^\r\n]*", text, re.M):
            setting = 'golden_cases = ["cases"]' if name.endswith(".toml") else "golden_cases = cases"
            newline = "\r\n" if "\r\n" in text else "\n"
            _save(root / name, text[: header.end()] + newline + setting + text[header.end() :])
            yield f"set golden_cases in {name}"
            if "testpaths" in text:
                yield f"add cases to testpaths in {name}, or run `pytest cases`"
            return
    if (root / "pyproject.toml").exists() and not (root / "pytest.ini").exists():
        name, lines = "pyproject.toml", ["", "[tool.pytest.ini_options]", 'golden_cases = ["cases"]']
    else:
        name, lines = "pytest.ini", ["[pytest]", "golden_cases = cases"]
    _save(root / name, _appended(_text(root / name), lines))
    yield f"set golden_cases in {name}"
