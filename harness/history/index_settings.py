"""The package indexes that uv's and pip's settings name. Credentials are split off here, once."""

import configparser
import netrc
import os
import re
import sys
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

import msgspec
import platformdirs
from packaging.markers import InvalidMarker, Marker
from packaging.utils import canonicalize_name

from harness.core.errors import GoldenError

Strategy = Literal["first-index", "unsafe-first-match", "unsafe-best-match"]


@dataclass(frozen=True)
class Index:
    """`url` holds no user name or password. `origin` is the variable or file that names the index."""

    url: str = field(repr=False)
    origin: str
    credentials: tuple[str, str] | None = field(repr=False)
    is_pip_extra: bool = False

    def __str__(self) -> str:
        return f"{without_secrets(self.url)} (from {self.origin})"


@dataclass(frozen=True)
class IndexSettings:
    """`indexes` are in the order in which they are asked, and `strategy` is uv's word for when to stop."""

    indexes: list[Index]
    strategy: str


def without_secrets(text: str) -> str:
    """Hides the user name, password and query of every URL in `text`."""
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", re.sub(r"://\S*@", "://***@", text))


def index_settings(package: str) -> IndexSettings:
    """uv's extra indexes, then the default one, then pip's extra ones."""
    files, pip = _uv_files(), _pip_options()
    tables = [(path, file.pip) for path, file in files if file.pip] + files
    declared = [
        _Entry(each.url, str(path), each.name, path.parent, each.default, each.explicit)
        for path, table in tables
        for each in table.indexes()
    ]
    by_name = {each.name: each for each in reversed(declared) if each.name}

    def from_variables(*variables: str) -> list[_Entry]:
        return [by_name.get(value) or _Entry.parse(value, name) for name in variables for value in _values(name)]

    extras = [
        *(by_name[name] for name in _pinned_indexes(package, files) if name in by_name),
        *from_variables("UV_INDEX", "UV_EXTRA_INDEX_URL"),
        *(each for each in declared if not each.is_default and not each.is_explicit),
    ]
    defaults = [
        *from_variables("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL"),
        *(each for each in declared if each.is_default and not each.is_explicit),
        *pip.get("index-url", []),
        _Entry("https://pypi.org/simple", "the default settings"),
    ]
    pip_extras = from_variables("PIP_EXTRA_INDEX_URL") or pip.get("extra-index-url", [])
    strategies = [
        *_values("UV_INDEX_STRATEGY"),
        *(table.index_strategy for _, table in tables if table.index_strategy),
        # uv keeps to the first index that has a package, so that a private name cannot be taken over. pip pools them.
        "unsafe-best-match" if pip_extras and not extras else "first-index",
    ]
    indexes = [each.resolve() for each in (*extras, defaults[0])]
    indexes += [each.resolve(is_pip_extra=True) for each in pip_extras]
    return IndexSettings(list(dict.fromkeys(indexes)), strategies[0])


def _values(variable: str) -> list[str]:
    text = os.environ.get(variable, "").strip()
    is_list = variable == "UV_INDEX" or "EXTRA" in variable
    return text.split() if is_list or not text else [text]


def uv_environment(settings: IndexSettings) -> dict[str, str]:
    """This environment, with just these indexes. Unlike a command line, it is hidden from other users."""
    replaced = {"UV_INDEX", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL"}
    environment = {key: value for key, value in os.environ.items() if key not in replaced}
    named = []
    for number, index in enumerate(settings.indexes):
        named.append(f"golden{number}={index.url}")
        if index.credentials:
            prefix = f"UV_INDEX_GOLDEN{number}"
            environment[f"{prefix}_USERNAME"], environment[f"{prefix}_PASSWORD"] = index.credentials
    if named:
        environment |= {"UV_INDEX": " ".join(named), "UV_DEFAULT_INDEX": named[-1]}
    return environment | {"UV_INDEX_STRATEGY": settings.strategy}


@dataclass(frozen=True)
class _Entry:
    """An index as it is written: `location` is a URL with its secrets, or a path from `folder`."""

    location: str = field(repr=False)
    origin: str
    name: str | None = None
    folder: Path = Path()
    is_default: bool = False
    is_explicit: bool = False

    @classmethod
    def parse(cls, text: str, origin: str) -> "_Entry":
        named = re.fullmatch(r"([\w.-]+)=(.+)", text)
        return cls(named[2], origin, named[1]) if named else cls(text, origin)

    def resolve(self, *, is_pip_extra: bool = False) -> Index:
        # It cannot quote the value: where a URL does not parse, nobody knows which part is the secret.
        invalid = GoldenError(
            f"{self.origin} names an index that is neither a folder nor an http, https or file URL; "
            "in a password, percent-encode spaces and any of / ? # [ ]"
        )
        try:
            url = urlsplit(self.location)
            host, _port = url.hostname, url.port
        except ValueError:
            raise invalid from None
        if url.scheme == "file":
            return Index(Path(unquote(url.path)).absolute().as_uri(), self.origin, None, is_pip_extra)
        folder = self.folder / self.location
        if not url.scheme and (self.location.startswith(("/", ".")) or folder.is_dir()):
            return Index(folder.resolve().as_uri(), self.origin, None, is_pip_extra)
        if url.scheme not in ("http", "https") or not host or "@" in url.query + url.fragment:
            raise invalid
        user, password = unquote(url.username or ""), unquote(url.password or "")
        if self.name:
            prefix = f"UV_INDEX_{re.sub(r'[^A-Z0-9]', '_', self.name.upper())}"
            user = os.environ.get(f"{prefix}_USERNAME", user)
            password = os.environ.get(f"{prefix}_PASSWORD", password)
        if not password and (login := _netrc_login(host)) and user in ("", login[0]):
            user, password = login
        public = url._replace(netloc=url.netloc.rpartition("@")[2], path=url.path.rstrip("/")).geturl()
        return Index(public, self.origin, (user, password) if user or password else None, is_pip_extra)


def _netrc_login(host: str) -> tuple[str, str] | None:
    try:
        entry = netrc.netrc(os.environ.get("NETRC") or Path.home() / ".netrc").authenticators(host)
    except (OSError, UnicodeError, netrc.NetrcParseError):
        # As with pip and uv, a broken file does not bar the indexes that need no password.
        return None
    return (entry[0], entry[2]) if entry else None


class _UvIndex(msgspec.Struct):
    url: str
    name: str | None = None
    default: bool = False
    explicit: bool = False
    format: str = "simple"


class _UvSource(msgspec.Struct):
    index: str | None = None
    marker: str | None = None


class _UvTable(msgspec.Struct, rename="kebab"):
    index: list[_UvIndex] = []
    index_url: str | None = None
    extra_index_url: list[str] = []
    index_strategy: Strategy | None = None
    sources: dict[str, _UvSource | list[_UvSource]] = {}
    workspace: dict[str, Any] | None = None
    pip: "_UvTable | None" = None

    def indexes(self) -> Iterator[_UvIndex]:
        yield from (each for each in self.index if each.format == "simple")
        yield from map(_UvIndex, self.extra_index_url)
        if self.index_url:
            yield _UvIndex(self.index_url, default=True)


def _uv_files() -> list[tuple[Path, _UvTable]]:
    """The project's, its workspace's, the user's and the system's, in falling priority."""
    if chosen := os.environ.get("UV_CONFIG_FILE"):
        if not Path(chosen).is_file():
            raise GoldenError(f"UV_CONFIG_FILE names {chosen}, which is not a file")
        return _read_uv(Path(chosen))
    if os.environ.get("UV_NO_CONFIG", "").lower() in ("1", "true", "yes", "on"):
        return []
    files: list[tuple[Path, _UvTable]] = []
    for folder in (Path.cwd(), *Path.cwd().parents):
        own, project = _read_uv(folder / "uv.toml"), _read_uv(folder / "pyproject.toml")
        if not files or any(table.workspace is not None for _, table in project):
            # A uv.toml hides all of the [tool.uv] beside it but the sources.
            files += own + [(path, _UvTable(sources=table.sources) if own else table) for path, table in project]
    system = [file for folder in (*_system_folders("uv"), Path("/etc/uv")) for file in _read_uv(folder / "uv.toml")]
    return files + _read_uv(platformdirs.user_config_path("uv") / "uv.toml") + system[:1]


def _read_uv(path: Path) -> list[tuple[Path, _UvTable]]:
    """Empty where the file or its table is absent."""
    if not path.is_file():
        return []
    try:
        content = tomllib.loads(path.read_text("utf-8"))
        table = content.get("tool", {}).get("uv") if path.name == "pyproject.toml" else content
        return [] if table is None else [(path, msgspec.convert(table, _UvTable))]
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise GoldenError(f"cannot read {path}: {error}") from None


def _pinned_indexes(package: str, files: list[tuple[Path, _UvTable]]) -> Iterator[str]:
    """The names that [tool.uv.sources] gives for the package on this platform."""
    for path, table in files:
        sources = {canonicalize_name(name): each for name, each in table.sources.items()}
        given = sources.get(canonicalize_name(package), [])
        for source in given if isinstance(given, list) else [given]:
            try:
                if source.index and (source.marker is None or Marker(source.marker).evaluate()):
                    yield source.index
            except InvalidMarker as error:
                raise GoldenError(f"cannot read {path}: {error}") from None


def _pip_options() -> dict[str, list[_Entry]]:
    """The indexes under each key of pip.conf. Later files win, and [install] wins over [global]."""
    chosen = os.environ.get("PIP_CONFIG_FILE")
    if chosen == os.devnull:
        return {}
    folders = [*_system_folders("pip"), Path("/etc")]
    if not (chosen and Path(chosen).exists()):
        folders += [Path.home() / ".pip", platformdirs.user_config_path("pip")]
    paths = [folder / "pip.conf" for folder in (*folders, Path(sys.prefix))] + ([Path(chosen)] if chosen else [])
    parsers = {path: configparser.RawConfigParser() for path in paths}
    for path, parser in parsers.items():
        try:
            parser.read(path)
        except (configparser.Error, UnicodeError):
            # The parser's own message quotes the line, password and all.
            raise GoldenError(f"cannot read {path}: `pip config list` shows where it is broken") from None
    return {
        key.replace("_", "-"): [_Entry(location, str(path)) for location in value.split()]
        for section in ("global", "install")
        for path, parser in parsers.items()
        if parser.has_section(section)
        for key, value in parser.items(section)
    }


def _system_folders(tool: str) -> list[Path]:
    return [Path(each) for each in platformdirs.site_config_dir(tool, multipath=True).split(os.pathsep)]
