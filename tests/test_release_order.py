"""The order of the releases in a folder."""

import re

import pytest

from harness.core.errors import GoldenError
from harness.history.releases import between


def make_releases(folder, entries):
    """`name`, `name:version` for a VERSION file, `name=version` for metadata, or the name of a wheel."""
    for entry in entries.split():
        name, kind, version = re.fullmatch(r"([^:=]+)([:=]?)(.*)", entry).groups()
        if name.endswith(".whl"):
            (folder / name).touch()
            continue
        (folder / name / "tilelang").mkdir(parents=True)
        if kind == ":":
            (folder / name / "VERSION").write_text(f"{version}\n")
        if kind == "=":
            (info := folder / name / f"tilelang-{version}.dist-info").mkdir()
            (info / "METADATA").write_text(f"Name: tilelang\nVersion: {version}\n")
    return [re.split("[:=]", each)[0] for each in entries.split()]


def wheels(*versions):
    return " ".join(f"tilelang-{each}-py3-none-any.whl" for each in versions)


@pytest.mark.parametrize(
    "entries",
    [
        "0.1.8 tilelang-0.1.9 v0.1.10 0.1.11-rc1 tilelang_v0.1.11-patched main",
        "stable 0.1.9 0.1.10 main",
        "z:0.1.8 y=0.1.9 x:0.1.10 0.0.1=0.1.11 w:0.1.12",
        "0.1.9 0.1.10 main:0.1.10",
        "1.8=0.1.9 1.9=0.1.9 2.0=0.1.9 10.0=0.1.9",
        "v0.1.9 v0.1.9-2-gfedcba9 v0.1.9-10-gabcdef0 v0.1.10",
        "z-2025-12-31 nightly-20260102 2026.01.10 b-20260201T0900 a-20260201T1700 main",
        "0.1.8 b-2026-01-02:0.1.9 a-2026-01-10:0.1.9 0.1.10",
        "build-8 build-9 build-10 build-11",
        "8 9-fix 10 11",
        wheels(
            "0.1.9",
            "0.1.9+gfff.d20260102",
            "0.1.9+gaaa.d20260110",
            "0.1.10.dev20260111",
            "0.1.10-1",
            "0.1.10-2",
            "0.1.11",
        ),
    ],
)
def test_the_order_of_a_folder(tmp_path, entries):
    names = make_releases(tmp_path, entries)
    releases = between("tilelang", names[0], names[-1], tmp_path)
    assert [each.path.name for each in releases] == names and len({each.name for each in releases}) == len(names)


@pytest.mark.parametrize(
    ("entries", "old", "new", "words"),
    [
        ("0.1.8 0.1.9 main 0.1.10", "0.1.8", "0.1.10", "order of main and"),
        ("0.1.8 feature main", "0.1.8", "main", "order of feature and"),
        ("a b c", "a", "c", "order of b and"),
        ("0.1.8 cuda-12.8 0.1.10", "0.1.8", "0.1.10", "order of cuda-12.8 and"),
        ("0.1.8 2026.01.10 main", "0.1.8", "main", "order of 2026.01.10 and"),
        ("0.1.8 1234567 main", "0.1.8", "main", "order of 1234567 and"),
        ("0.1.8 0.1.9 v0.1.9 0.1.10", "0.1.8", "0.1.10", "order of 0.1.9 and v0.1.9"),
        ("0.1.8 0.1.9 main:0.1.9 0.1.10", "0.1.8", "0.1.10", "order of 0.1.9 and main"),
        ("0.1.8 0.1.9:0.1.10 0.1.10:0.1.9 0.1.11", "0.1.8", "0.1.11", "order of 0.1.10 and 0.1.9"),
        (wheels("0.1.8", "0.1.9+gaaa", "0.1.9+gfff", "0.1.10"), "0.1.8", "0.1.10", "order of .*gaaa.* and .*gfff"),
        ("a=0.1.9 b=0.1.9 0.1.10", "0.1.9", "0.1.10", "could be any of a, b"),
        ("0.1.9 0.1.10", "0.1.10", "0.1.9", "--old must come before --new"),
        ("0.1.9 0.1.10", "0.1.9", "0.2", "no release '0.2'.*the last are 0.1.9, 0.1.10"),
        ("0.1.9 0.1.10", "0.1.9", "./nowhere", "does not exist"),
        ("0.1.9 0.1.10 tilelang-new.whl", "0.1.9", "0.1.10", "not named as a wheel"),
    ],
)
def test_an_order_that_is_not_settled_is_refused(tmp_path, entries, old, new, words):
    make_releases(tmp_path, entries)
    with pytest.raises(GoldenError, match=words):
        between("tilelang", old, new, tmp_path)


def test_links_and_duplicates_outside_the_range_do_no_harm(tmp_path):
    make_releases(tmp_path, "0.1.7 v0.1.7 tilelang-0.1.8 0.1.9+cpu v0.1.10 0.1.11")
    (tmp_path / "latest").symlink_to("v0.1.10")
    assert [each.name for each in between("tilelang", "0.1.8", "latest", tmp_path)] == [
        "tilelang-0.1.8",
        "0.1.9+cpu",
        "v0.1.10",
    ]
    assert [each.name for each in between("tilelang", "0.1.9", "0.1.10", tmp_path)] == ["0.1.9+cpu", "v0.1.10"]


@pytest.mark.slow
def test_wheels_stand_in_for_releases(tmp_path):
    for name in (
        "tilelang-0.1.10-py3-none-any",
        "tilelang-0.1.9-py3-none-any",
        "tilelang-0.1.11.dev3-py3-none-any",
        "tilelang-0.1.12-cp27-none-win32",
        "other-0.1.9.1-py3-none-any",
    ):
        (tmp_path / f"{name}.whl").touch()
    nightly = str(tmp_path / "tilelang-0.1.11.dev3-py3-none-any.whl")
    assert [each.name for each in between("tilelang", "0.1.9", "0.1.11.dev3", tmp_path)] == [
        "0.1.9",
        "0.1.10",
        "0.1.11.dev3",
    ]
    assert [each.name for each in between("tilelang", "0.1.9", nightly, tmp_path)] == ["0.1.9", "0.1.10", "0.1.11.dev3"]
