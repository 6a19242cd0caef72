"""Where releases come from: indexes and their secrets."""

import base64
import hashlib
import http.server
import importlib.util
import io
import json
import os
import re
import socket
import sys
import threading
import zipfile
from pathlib import Path
from urllib.parse import quote

import pytest
import uv

from harness.core.errors import GoldenError
from harness.history.index_settings import index_settings
from harness.history.overlays import search_path
from harness.history.releases import Release, between

SECRET = "s3cr3t/@: wörd"
CASE = """
import numpy as np
from harness import case

@case(dsl="torch", archs=["cpu"], inputs=lambda: [np.arange(4, dtype="int32")], reference=lambda a: a + 1)
def add():
    import release_op
    return release_op.op
"""


def wheel(name, version, files, tag="py3-none-any", metadata=()):
    stem, content = f"{name.replace('-', '_')}-{version}", io.BytesIO()
    files = files | {
        f"{stem}.dist-info/METADATA": "\n".join(
            ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *metadata, ""]
        ),
        f"{stem}.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    with zipfile.ZipFile(content, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
        archive.writestr(
            f"{stem}.dist-info/RECORD", "".join(f"{path},,\n" for path in [*files, f"{stem}.dist-info/RECORD"])
        )
    return f"{stem}-{tag}.whl", content.getvalue()


def mock_torch(version, tag="py3-none-any"):
    """Its import fails at once, with words that say what was installed. The real one takes seconds to load."""
    code = f"import helper\nraise ImportError(f'<{version} {tag} with helper {{helper.VERSION}}>')"
    return wheel("torch", version, {"torch/__init__.py": code}, tag, ["Requires-Dist: helper"])


def helper(version):
    return wheel("helper", version, {"helper.py": f"VERSION = '{version}'"})


class Index(http.server.ThreadingHTTPServer):
    def __init__(self, login=None, html=False):
        super().__init__(("127.0.0.1", 0), Pages)
        self.login, self.html, self.files, self.withheld = login, html, {}, False
        self.address = f"127.0.0.1:{self.server_port}/simple"
        self.url = f"http://{self.address}"

    def add(self, file, day=None, **facts):
        name, content = file
        facts = {key.replace("_", "-"): value for key, value in facts.items()}
        self.files[name] = content, facts | ({"upload-time": f"{day}T12:00:00Z"} if day else {})
        return self

    def stocked(self):
        self.add(mock_torch("1.0"), "2025-01-10").add(mock_torch("1.1"), "2025-03-10")
        return self.add(helper("1"), "2025-01-01").add(helper("2"), "2025-02-01").add(helper("3"), "2025-04-01")

    def links(self, project, base="../../files/", query="?signature=s3cr3t"):
        return [
            {"filename": name, "url": f"{base}{name}{query}", "hashes": {"sha256": hashlib.sha256(content).hexdigest()}}
            | facts
            for name, (content, facts) in self.files.items()
            if name.startswith(f"{project.replace('-', '_')}-")
        ]


def as_html(links):
    return "".join(
        f'<a href="{each["url"]}"{" data-yanked" if each.get("yanked") else ""}>{each["filename"]}</a>'
        for each in links
    )


class Pages(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        index, (_, kind, name, *_) = self.server, self.path.partition("?")[0].split("/")
        if index.login and self.headers["Authorization"] != f"Basic {base64.b64encode(index.login.encode()).decode()}":
            self.answer(401)
        elif kind == "files":
            self.answer(404) if index.withheld else self.answer(200, index.files[name][0], "application/zip")
        elif not (links := index.links(name)):
            self.answer(404)
        elif index.html:
            self.answer(200, as_html(links).encode())
        else:
            page = {"meta": {"api-version": "1.1"}, "name": name, "files": links}
            self.answer(200, json.dumps(page).encode(), "application/vnd.pypi.simple.v1+json")

    do_HEAD = do_GET

    def answer(self, status, body=b"", kind="text/html"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def serve():
    servers = []

    def start(**options):
        servers.append(Index(**options))
        threading.Thread(target=servers[-1].serve_forever, args=[0.01], daemon=True).start()
        return servers[-1]

    yield start
    for each in servers:
        each.shutdown()
        each.server_close()


@pytest.fixture
def dead_address():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}/simple"


@pytest.fixture
def user(project, monkeypatch):
    """A project with a home and caches of its own, and none of this machine's index settings. Also in this process."""
    for key in [key for key in project.env if key.startswith(("UV_", "PIP_", "XDG_", "NETRC"))]:
        del project.env[key]
        monkeypatch.delenv(key)
    own = {
        "HOME": project.root / "home",
        "GOLDEN_CACHE": project.root / "the cache",
        "UV_CACHE_DIR": project.root / "the cache/uv",
        "XDG_CONFIG_DIRS": project.write("system/uv/uv.toml", "").parents[1],
        "PIP_CONFIG_FILE": os.devnull,
    }
    for key, value in own.items():
        project.env[key] = str(value)
        monkeypatch.setenv(key, str(value))
    monkeypatch.chdir(project.root)
    project.write("cases/add.py", CASE)
    return project


def history(user, *options, **env):
    run = user.golden("history", "--package=torch", "--old=1.0", "--new=1.1", "--json=answer.json", *options, **env)
    assert "Traceback" not in run.text and "s3cr3t" not in run.text
    return run


def installed(run):
    return list(dict.fromkeys(re.findall(r"<(\d.*?)>", run.text)))


def files_with_the_secret(user):
    outputs = [*user.root.glob("the cache/**/*"), *user.root.glob("answer.json"), *user.root.glob("bundle/**/*")]
    # uv's own cache must keep the signed links of a page, but no credentials.
    return [
        path
        for path in outputs
        if path.is_file()
        and b"s3cr3t"
        in (re.sub(b"signature=s3cr3t", b"", path.read_bytes()) if "uv" in path.parts else path.read_bytes())
    ]


AS_OF_THEIR_DAYS = ["1.0 py3-none-any with helper 1", "1.1 py3-none-any with helper 2"]
AS_OF_TODAY = ["1.0 py3-none-any with helper 3", "1.1 py3-none-any with helper 3"]
IN_URL = f"http://me:{quote(SECRET, safe='')}@ADDRESS"
NAMED = {"UV_INDEX_MY_CORP_USERNAME": "me", "UV_INDEX_MY_CORP_PASSWORD": SECRET}
WAYS_TO_LOG_IN = {
    "url": (f"me:{SECRET}", {"UV_DEFAULT_INDEX": IN_URL}, {}),
    "token": ("s3cr3t:", {"PIP_INDEX_URL": "http://s3cr3t@ADDRESS/"}, {}),
    "name=url": (f"me:{SECRET}", {"UV_INDEX": "my-corp=http://ADDRESS", "UV_INDEX_URL": "EMPTY", **NAMED}, {}),
    "netrc": (
        "me:s3cr3t",
        {"UV_INDEX_URL": "http://ADDRESS"},
        {"home/.netrc": "machine 127.0.0.1 login me password s3cr3t"},
    ),
    "pip.conf": (
        f"me:{SECRET}",
        {"PIP_CONFIG_FILE": "pip.conf"},
        {"pip.conf": f"[install]\nindex-url = {IN_URL}\nextra-index-url = EMPTY"},
    ),
    "uv.toml": (f"me:{SECRET}", {}, {"home/.config/uv/uv.toml": f"index-url = '{IN_URL}'"}),
    "pyproject.toml": (
        f"me:{SECRET}",
        NAMED,
        {
            "pyproject.toml": "[tool.uv]\nconstraint-dependencies = ['helper==3']\nindex = [{name = 'my-corp', url = 'http://ADDRESS', default = true}]"
        },
    ),
}


@pytest.mark.parametrize("way", WAYS_TO_LOG_IN)
def test_a_private_index_is_used_and_its_secret_kept(user, serve, way):
    login, env, files = WAYS_TO_LOG_IN[way]
    index, empty = serve(login=login).stocked(), serve()

    def filled(text):
        return text.replace("ADDRESS", index.address).replace("EMPTY", empty.url)

    for name, text in files.items():
        user.write(name, filled(text))
    # A stand-in for uv notes its command lines.
    user.write("spy/uv.py", f"def find_uv_bin(): return {str(user.root / 'spy/run')!r}")
    user.write("spy/run", f'#!/bin/sh\necho "$@" >> commands\nexec "{uv.find_uv_bin()}" "$@"').chmod(0o755)
    user.env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(user.root / "spy"), user.env.get("PYTHONPATH")]))
    run = history(user, **{key: filled(value) for key, value in env.items()})
    assert installed(run) == AS_OF_THEIR_DAYS and "warning" not in run.text
    assert "s3cr3t" not in (user.root / "commands").read_text() and not files_with_the_secret(user)


def test_an_index_that_is_down_is_named_without_its_password(user, dead_address):
    run = history(user, UV_DEFAULT_INDEX=f"http://me:s3cr3t@{dead_address}")
    assert run.status == 1 and f"http://{dead_address} (from UV_DEFAULT_INDEX)" in run.text


def test_a_failed_download_keeps_the_secret(user, serve):
    index = serve(login="s3cr3t:").stocked()
    index.withheld = True
    run = history(user, UV_DEFAULT_INDEX=f"http://s3cr3t@{index.address}")
    assert "it does not install" in run.text and "404" in run.text
    history(user, "--bundle=bundle", UV_DEFAULT_INDEX=f"http://s3cr3t@{index.address}")
    assert not files_with_the_secret(user)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("http://me:s3cr3t@ADDRESS", "401.*check its credentials"),
        ("http://me:s3cr3t/x@ADDRESS", "percent-encode"),
        ("http://me:1#s3cr3t@ADDRESS", "percent-encode"),
        ("http://me:[s3cr3t@ADDRESS", "percent-encode"),
        ("me:s3cr3t@ADDRESS", "neither a folder nor"),
        ("s3cr3t@ADDRESS", "neither a folder nor"),
    ],
)
def test_a_bad_index_is_not_quoted(user, serve, monkeypatch, setting, words):
    monkeypatch.setenv("UV_DEFAULT_INDEX", setting.replace("ADDRESS", serve(login="me:other").address))
    with pytest.raises(GoldenError, match=words) as caught:
        between("torch", "1.0", "1.1", None)
    assert "s3cr3t" not in str(caught.value) and "UV_DEFAULT_INDEX" in str(caught.value)


@pytest.mark.parametrize("name", ["pip.conf", "uv.toml"])
def test_a_broken_file_of_settings_is_not_quoted(user, monkeypatch, name):
    user.write(name, "index-url = http://me:s3cr3t@127.0.0.1/simple")
    monkeypatch.setenv("PIP_CONFIG_FILE", "pip.conf")
    with pytest.raises(GoldenError, match=f"cannot read .*{name}") as caught:
        index_settings("torch")
    assert "s3cr3t" not in str(caught.value)


def test_which_settings_win(user, monkeypatch):
    def order(package="tilelang"):
        settings = index_settings(package)
        return [each.url.rpartition("/")[2] for each in settings.indexes], settings.strategy

    user.write("pip.conf", "[global]\nindex_url = /pip\nextra-index-url =\n  /pip-a\n  /pip-b")
    monkeypatch.setenv("PIP_CONFIG_FILE", "pip.conf")
    assert order() == (["pip", "pip-a", "pip-b"], "unsafe-best-match")
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", "/pip-c")
    user.write("home/.config/uv/uv.toml", "index-url = '/user'\nextra-index-url = ['/user-a']")
    assert order() == (["user-a", "user", "pip-c"], "first-index")
    user.write(
        "pyproject.toml",
        """
    [tool.uv]
    workspace = {}
    index = [{url = './root', default = true}, {name = 'cpu', url = '/cpu', explicit = true}]
    """,
    )
    member = user.write("member/pyproject.toml", "[tool.uv.sources]\ntorch = {index = 'cpu'}")
    monkeypatch.chdir(member.parent)
    assert order()[0] == ["user-a", "root", "pip-c"] and order("torch")[0] == ["cpu", "user-a", "root", "pip-c"]
    assert index_settings("tilelang").indexes[1].url == (user.root / "root").as_uri()
    monkeypatch.setenv("PIP_INDEX_URL", "/pip-env")
    monkeypatch.setenv("UV_INDEX", "a=/env-a /env-b")
    assert order()[0] == ["env-a", "env-b", "user-a", "pip-env", "pip-c"]
    monkeypatch.setenv("UV_DEFAULT_INDEX", "/uv env")
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    assert order()[0] == ["env-a", "env-b", "uv%20env", "pip-c"]


def test_an_html_index_has_no_days(user, serve):
    index = serve(html=True).stocked().add(mock_torch("1.0.5"), yanked=True)
    run = history(user, UV_DEFAULT_INDEX=index.url)
    assert installed(run) == AS_OF_TODAY and "no upload time for torch 1.0, 1.1" in run.text


def test_an_index_on_disk(user, serve):
    index = serve().stocked()
    for project in ("torch", "helper"):
        user.write(f"an index/{project}/index.html", as_html(index.links(project, "../", "")))
    for name, (content, _) in index.files.items():
        (user.root / "an index" / name).write_bytes(content)
    assert installed(history(user, PIP_INDEX_URL=(user.root / "an index").as_uri())) == AS_OF_TODAY


def test_pips_extra_indexes_are_pooled_and_may_be_dead(user, serve, dead_address):
    extra = serve(html=True).add(mock_torch("1.0.5")).add(helper("4"))
    run = history(
        user, PIP_INDEX_URL=serve().stocked().url, PIP_EXTRA_INDEX_URL=f"http://s3cr3t@{dead_address} {extra.url}"
    )
    assert installed(run) == [AS_OF_THEIR_DAYS[0], "1.0.5 py3-none-any with helper 4", AS_OF_THEIR_DAYS[1]]
    assert run.text.count("going on without that index") == 1


def test_the_first_of_uvs_indexes_to_have_a_package_supplies_it(user, serve):
    """Even a dependency with no upload time, which the cutoff would exclude."""
    releases = serve().add(mock_torch("1.0"), "2025-01-10").add(mock_torch("1.1"), "2025-03-10")
    default = serve().stocked().add(mock_torch("1.0.5"), "2025-02-10")
    run = history(
        user, UV_INDEX=f"{serve(html=True).add(helper('3')).url} {releases.url}", UV_DEFAULT_INDEX=default.url
    )
    assert installed(run) == AS_OF_TODAY


def test_a_releases_day_is_that_of_the_wheel_that_is_installed(user, serve):
    here = f"py3{sys.version_info.minor}-none-any"
    index = serve().stocked()
    index.add(mock_torch("1.0", "cp27-none-win32"), "2024-12-01").add(mock_torch("1.0", here), "2025-02-10")
    index.add(mock_torch("1.1", here), "2025-03-01", yanked=True)
    index.add(mock_torch("1.0.1", "cp27-none-win32"), "2025-02-11").add(mock_torch("1.0.2"), "2025-02-12", yanked="bad")
    index.add(mock_torch("1.0.3"), "2025-02-13", requires_python="<3").add(mock_torch("1.1rc1"), "2025-02-14")
    index.add(("torch-1.0.4.tar.gz", b""), "2025-02-15").add(("torch-odd.whl", b""), "2025-02-15")
    run = history(user, UV_DEFAULT_INDEX=index.url)
    assert installed(run) == [f"1.0 {here} with helper 2", AS_OF_THEIR_DAYS[1]]
    assert list(json.loads((user.root / "answer.json").read_text())["cells"][0]["releases"]) == ["1.0", "1.1"]


def test_only_an_index_needs_unearth(user, serve):
    user.write("without/unearth.py", "raise ImportError('no unearth')")
    user.env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(user.root / "without"), user.env.get("PYTHONPATH")]))
    assert "pip install unearth" in history(user, UV_DEFAULT_INDEX=serve().url).text
    folder = user.write("wheels, local/.keep", "").parent
    for name, content in (mock_torch("1.0"), mock_torch("1.1"), helper("3")):
        (folder / name).write_bytes(content)
    assert installed(history(user, "--releases", folder, UV_DEFAULT_INDEX="me:s3cr3t@[")) == AS_OF_TODAY


@pytest.mark.parametrize("source", ["index", "folder"])
def test_cute_gets_the_cuda_13_libraries_where_the_base_has_them(user, serve, monkeypatch, source):
    cute, library = "nvidia-cutlass-dsl", "nvidia_cutlass_dsl/lib/runtime"
    needs = [
        f"Requires-Dist: {cute}-libs-base==4.5.0",
        "Provides-Extra: cu13",
        f"Requires-Dist: {cute}-libs-cu13==4.5.0; extra == 'cu13'",
    ]
    index, folder = serve(), user.write("wheels/.keep", "").parent
    for name, content in (
        wheel(cute, "4.5.0", {}, metadata=needs),
        wheel(f"{cute}-libs-base", "4.5.0", {library: "12"}),
        wheel(f"{cute}-libs-cu13", "4.5.0", {library: "13"}),
    ):
        index.add((name, content), "2025-01-01")
        (folder / name).write_bytes(content)
    monkeypatch.setenv("UV_DEFAULT_INDEX", index.url)
    release = Release(
        cute, "4.5.0", path=folder / "nvidia_cutlass_dsl-4.5.0-py3-none-any.whl" if source == "folder" else None
    )
    # The base is this environment, less its CuTe DSL libraries.
    base = user.write("base/kernel_golden-1.dist-info/METADATA", "Name: kernel-golden").parents[1]
    for needed in ("unearth", "httpcore2"):
        importlib.import_module(needed)
    monkeypatch.setattr(sys, "path", [str(base), *(each for each in sys.path if "site-packages" not in each)])
    assert (search_path(release, with_cute=False)[0] / library).read_text() == "12"
    user.write("with/nvidia_cutlass_dsl_libs_cu13-4.9.1.dist-info/METADATA", f"Name: {cute}-libs-cu13")
    sys.path.append(str(user.root / "with"))
    assert (search_path(release, with_cute=False)[0] / library).read_text() == "13"


@pytest.mark.slow
def test_a_checkout_called_main_leaves_the_versions_in_order(user):
    for name, step in {"0.1.8": 1, "0.1.9": 1, "0.1.10": 2, "main": 2}.items():
        folder = user.write(f"releases/{name}/release_op.py", f"op = lambda a: a + {step}").parent
        (folder / "torch").symlink_to(Path(importlib.util.find_spec("torch").origin).parent)
    run = user.golden("bisect", "--package=torch", "--releases=releases", "--old=0.1.8", "--new=main")
    assert run.status == 0 and "first changed in 0.1.10: a regression" in run.text


def test_a_checkout_is_placed_among_the_releases_of_an_index(user, serve, monkeypatch):
    index = serve()
    for version in ("0.1.8", "0.1.9", "0.1.10"):
        index.add(wheel("tilelang", version, {}), "2025-01-01")
    monkeypatch.setenv("UV_DEFAULT_INDEX", index.url)
    for name in ("mine", "main"):
        user.write(f"{name}/tilelang/__init__.py", "")
    user.write("mine/VERSION", "0.1.9\n")
    assert [each.name for each in between("tilelang", "0.1.8", "./mine", None)] == ["0.1.8", "0.1.9", "mine"]
    assert [each.name for each in between("tilelang", "./mine", "0.1.10", None)] == ["mine", "0.1.10"]
    assert [each.name for each in between("tilelang", "0.1.9", "./main", None)] == ["0.1.9", "0.1.10", "main"]
