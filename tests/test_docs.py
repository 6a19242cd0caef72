"""The examples in the docs run, and the docs keep up with the product.

In a `console` block, a command exits with 0 unless it says `# fails`. The lines under it are lines of its output, in
their order, where `...` stands for anything. A `python` block that starts with a file's name is that file.
"""

import re

import pytest

from conftest import REPOSITORY, Project
from harness.cli import COMMANDS, main

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
WALKTHROUGH = (REPOSITORY / "docs/walkthrough.md").read_text()
# From there on it downloads releases.
QUICK_PART, _, SLOW_PART = WALKTHROUGH.partition("## Bisect releases")
IDENTITY = {f"GIT_{who}_{what}": "test" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}


def blocks(text, *kinds):
    return [(kind, body) for kind, body in re.findall(r"^```(\w+)\n(.*?)^```", text, re.S | re.M) if kind in kinds]


def file_name(body):
    return (found := re.match(r"# (\S+\.py)\n", body)) and found[1]


def exchanges(body):
    return [(command, lines.splitlines()) for command, lines in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", body, re.M)]


def shows(output, lines):
    left = iter(output.splitlines())
    patterns = [".*".join(map(re.escape, line.split("..."))) for line in lines]
    return all(any(re.fullmatch(pattern, each.rstrip()) for each in left) for pattern in patterns)


def play(project, text):
    """Gives each command with its output."""
    transcript = []
    for kind, body in blocks(text, "python", "console"):
        if kind == "python" and file_name(body):
            project.write(file_name(body), body)
        for command, lines in exchanges(body) if kind == "console" else ():
            run = project.run("bash", "-c", command, **IDENTITY)
            assert run.status == command.endswith("# fails") and shows(run.text, lines), f"$ {command}\n{run.text}"
            transcript.append((command, run.text))
    return transcript


@pytest.fixture(scope="module")
def walked(tmp_path_factory, cache):
    project = Project(tmp_path_factory.mktemp("walk") / "kernels", cache)
    return project, play(project, QUICK_PART)


def test_the_walkthrough_plays_and_other_pages_quote_it_truly(walked):
    for page in (REPOSITORY / "README.md", REPOSITORY / "docs/capture.md"):
        quoted = blocks(page.read_text(), "console")
        assert quoted
        for command, lines in (each for _, body in quoted for each in exchanges(body)):
            assert any(command == given and shows(output, lines) for given, output in walked[1]), (page, command)
        assert all(body in WALKTHROUGH for _, body in blocks(page.read_text(), "python"))


@pytest.mark.slow
def test_the_commands_of_every_page_run(walked):
    project, failures = walked[0], []
    play(project, SLOW_PART)
    assert project.update("cases", arch="sm_90").status == 0
    for page in PAGES:
        if page.stem not in ("README", "capture", "walkthrough"):
            play(project, page.read_text())
        for _, body in blocks(page.read_text(), "sh"):
            # The CPU stands for the machine that a bundle travels to.
            body = body.replace("sm_90", "cpu").replace("-cuda", "-c") if "golden run" in body else body
            for line in re.findall(r"^(?:pytest|golden) .*|^pytest$", body, re.M):
                if re.search("EXPR|on an H100", line):
                    continue
                line = re.sub(r"--(count|minutes) \d+", "--count 4", line)
                more = "--golden-arch=sm_90" if "--golden-capture" in line else "cases"
                run = project.run(
                    "bash",
                    "-c",
                    line,
                    PYTEST_ADDOPTS=more * line.startswith("pytest"),
                    GITHUB_STEP_SUMMARY="summary.md",
                )
                if run.status and not (line.startswith("golden fuzz") and "findings" in run.text):
                    failures.append(f"{page.name}: {line}\n{run.text[-1500:]}")
    assert not failures, "\n".join(failures)


@pytest.mark.slow
def test_the_examples_of_cases_run(project):
    for page in PAGES:
        bodies = [body for _, body in blocks(page.read_text(), "python") if not file_name(body)]
        project.write(f"cases/{page.stem.lower()}.py", "\n".join(each for each in bodies if "def test_" not in each))
        project.write(f"test_{page.stem.lower()}.py", "\n".join(each for each in bodies if "def test_" in each))
    assert project.update().status == 0
    run = project.pytest()
    assert run.status == 0 and "7 snapshots passed" in run.text
    run = project.golden("build", "--exhaustive", "--arch=sm_90", "--backend=tilelang-cuda", "-o", "bundle")
    assert "1 cell, 1 program" in run.text


def test_commands_options_and_links_exist(empty):
    reference, text = (REPOSITORY / "docs/reference.md").read_text(), "\n".join(page.read_text() for page in PAGES)
    options = set(re.findall(r"--golden-\w+", empty.run("pytest", "--help").text))
    assert options == set(re.findall(r"--golden-\w+", reference)) == set(re.findall(r"--golden-\w+", text))
    assert set(re.findall(r"`golden ([a-z]+)`", reference)) == COMMANDS.keys()
    for name, rest in re.findall(r"(?:^|`|run |[$&] )golden ([a-z]+)([^`#&\n]*)", text, re.M):
        assert set(re.findall(r" (--?[a-z-]+)", rest)) <= {
            each for option in main.get_command(None, name).params for each in option.opts
        }
    for page in PAGES:
        for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", re.sub(r"`[^`\n]+`", "", page.read_text())):
            path = page.parent / link if link else page
            assert path.exists(), (page, link)
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (
                page,
                anchor,
            )


def test_every_fault_is_a_finding():
    from harness.cli.common import current_project
    from harness.core.rules import Fault

    findings = (REPOSITORY / "docs/findings.md").read_text().replace("`", "")
    reasons = {
        rule.reason for file in current_project(REPOSITORY).files for rule in file.rules if isinstance(rule, Fault)
    }
    assert len(reasons) > 30 and not [each for each in reasons if each not in findings]


@pytest.mark.slow
def test_a_wheel_serves_a_new_repository(empty, tmp_path):
    """Installed apart from this checkout, as the README says."""
    assert empty.run("pip", "install", "-q", "--no-deps", "--target", tmp_path / "site", REPOSITORY).status == 0
    empty.env["PYTHONPATH"] = str(tmp_path / "site")
    assert str(tmp_path / "site") in empty.run("python", "-c", "import harness; print(harness.__file__)").text
    assert empty.golden("init").status == 0 and empty.run("pytest").status == 1
    assert "2 snapshots generated" in empty.run("pytest", "--snapshot-update").text and empty.run("pytest").status == 0
    assert "2 pass" in empty.golden("report", "-o", "report.html", "--markdown", "/dev/stdout").text
