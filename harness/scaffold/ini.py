"""Adds options to the file that pytest takes its configuration from."""

import re
import shlex
from typing import Any

import tomlkit

from harness.scaffold.text import TextFile


def add(file: TextFile, option: str, value: str, *, is_list: bool = True) -> None:
    """Sets the option, or adds the value to the list that it has."""
    if file.path.suffix == ".toml":
        _add_to_toml(file, option, value, is_list=is_list)
    else:
        _add_to_ini(file, option, shlex.quote(value))


def _add_to_toml(file: TextFile, option: str, value: str, *, is_list: bool) -> None:
    document: Any = tomlkit.parse(file.text)
    if file.path.name != "pyproject.toml":
        table = document.setdefault("pytest", tomlkit.table())
    elif table := document.get("tool", {}).get("pytest"):
        table = table.get("ini_options", table)
    else:
        file.append(["", "[tool.pytest.ini_options]"])
        return _add_to_toml(file, option, value, is_list=is_list)
    if option not in table:
        table[option] = [value] if is_list else value
    elif isinstance(table[option], str):
        table[option] = f"{table[option]} {shlex.quote(value)}"
    else:
        table[option].append(value)
    file.text = tomlkit.dumps(document)


def _add_to_ini(file: TextFile, option: str, word: str) -> None:
    name = "tool:pytest" if file.path.suffix == ".cfg" else "pytest"
    if not (section := re.search(rf"^\ufeff?\[{name}\].*((?:\n(?!\[).*)*)", file.text, re.M)):
        file.append([f"[{name}]", f"{option} = {word}"])
        return
    # A value goes on over indented lines.
    if setting := re.search(rf"\n{option}\s*?[=:].*(?:\n([ \t]+)\S.*)*", section[1]):
        end, addition = section.start(1) + setting.end(), f"\n{setting[1]}{word}" if setting[1] else f" {word}"
    else:
        end, addition = section.start(1), f"\n{option} = {word}"
    file.text = file.text[:end] + addition + file.text[end:]
