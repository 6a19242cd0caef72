"""Plays a GitHub workflow on a git repository: its conditions, matrices, artifacts and shell steps."""

import itertools
import json
import re
import shutil
import tempfile
from pathlib import Path

import yaml

from conftest import Project


def evaluate(expression, context):
    """The part of GitHub's language that the template uses. No run is cancelled here."""

    def look_up(path):
        value = context
        for key in path.split("."):
            value = value.get(key, "") if isinstance(value, dict) else ""
        return value

    text = re.sub(r"\b(?:vars|github|matrix|strategy|runner|needs)\.[\w.*-]+", r"look_up('\g<0>')", expression)
    text = text.replace("&&", " and ").replace("||", " or ").replace("!cancelled()", "True").replace("always()", "True")
    return eval(text.strip(), {"look_up": look_up, "fromJSON": json.loads, "contains": lambda all, one: one in all})


def filled(value, context):
    def text_of(found):
        result = evaluate(found[1], context)
        return result if isinstance(result, str) else json.dumps(result)

    return re.sub(r"\$\{\{(.*?)\}\}", text_of, value, flags=re.S)


def is_on(part, context, *, after_failure):
    condition = part.get("if", "true")
    return filled(condition, context) == "true" and (not after_failure or "()" in condition)


class Player:
    """Without `installs`, the jobs use this environment. The jobs in `lost` fail before their first step."""

    def __init__(self, project, *, variables=None, fork=False, installs=False, lost=()):
        self.project, self.installs, self.lost = project, installs, lost
        self.folder = Path(tempfile.mkdtemp(dir=project.root.parent))
        self.workflow = yaml.safe_load((project.root / ".github/workflows/golden.yml").read_text())
        head = {"repo": {"full_name": "stranger/kernels" if fork else "team/kernels"}}
        github = {"event_name": "pull_request", "repository": "team/kernels", "event": {"pull_request": {"head": head}}}
        self.context = {"vars": variables or {}, "github": github}
        self.artifacts, self.summary = self.folder / "artifacts", self.folder / "summary.md"
        self.artifacts.mkdir()

    def own_runner_jobs(self):
        jobs = {name: job for name, job in self.workflow["jobs"].items() if "self-hosted" in job["runs-on"]}
        return [name for name, job in jobs.items() if is_on(job, self.context, after_failure=False)]

    def play(self):
        """Whether each job of each matrix passed."""
        results = {}
        for name, job in self.workflow["jobs"].items():
            needs = [job["needs"]] if isinstance(job.get("needs"), str) else job.get("needs", [])
            ends = ["success" if all(results.get(each, [])) else "failure" for each in needs]
            context = self.context | {"needs": {"*": {"result": ends}}}
            context["github"] = context["github"] | {"job": name}
            if is_on(job, context, after_failure="failure" in ends):
                assert job.get("strategy", {"fail-fast": False})["fail-fast"] is False
                results[name] = [
                    (name, index) not in self.lost
                    and self._job(job, context | {"matrix": matrix, "strategy": {"job-index": index}})
                    for index, matrix in enumerate(self._matrices(job, context))
                ]
        return results

    def _matrices(self, job, context):
        axes = dict(job.get("strategy", {}).get("matrix", {}))
        extras = axes.pop("include", [])
        lists = [json.loads(filled(each, context)) if isinstance(each, str) else each for each in axes.values()]
        for values in itertools.product(*lists):
            matrix = dict(zip(axes, values, strict=True))
            for extra in extras:
                matrix |= extra if all(matrix.get(key, value) == value for key, value in extra.items()) else {}
            yield matrix

    def _job(self, job, context):
        home = Path(tempfile.mkdtemp(dir=self.folder))
        (temp := home / "temp").mkdir()
        (added := home / "path").touch()
        context["runner"] = {"temp": str(temp)}
        self.project.git("clone", "-q", ".", home / "work")
        place = self.workflow["defaults"]["run"].get("working-directory", ".")
        runner, has_failed = Project(home / "work" / place, self.project.env["GOLDEN_CACHE"]), False
        for step in job["steps"]:
            if not is_on(step, context, after_failure=has_failed):
                continue
            if "uses" in step:
                self._use(
                    step["uses"], {key: filled(str(value), context) for key, value in step.get("with", {}).items()}
                )
                continue
            env = self.workflow["env"] | job.get("env", {}) | step.get("env", {})
            env = {key: filled(value, context) for key, value in env.items()}
            env |= {"RUNNER_TEMP": str(temp), "GITHUB_PATH": str(added), "GITHUB_STEP_SUMMARY": str(self.summary)}
            env["PATH"] = ":".join([*added.read_text().splitlines(), self.project.env["PATH"]])
            script = ("" if self.installs else "python() { :; }; pip() { :; }\n") + filled(step["run"], context)
            has_failed |= runner.run("bash", "-eo", "pipefail", "-c", script, **env).status != 0
        shutil.rmtree(home)
        return not has_failed

    def _use(self, action, given):
        if "upload-artifact" in action and (path := Path(given["path"])).exists():
            copy = self.artifacts / given["name"]
            copy.mkdir()
            shutil.copytree(path, copy, dirs_exist_ok=True) if path.is_dir() else shutil.copy(path, copy)
        if "download-artifact" in action:
            for each in self.artifacts.glob(given["pattern"]):
                place = Path(given["path"], "" if "merge-multiple" in given else each.name)
                shutil.copytree(each, place, dirs_exist_ok=True)
