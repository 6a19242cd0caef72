"""The wheels that the indexes offer this Python."""

import functools
import platform
import re
from dataclasses import dataclass, field
from datetime import UTC
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.tags import Tag, sys_tags
from packaging.utils import BuildTag, InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from harness.core.errors import GoldenError
from harness.history.index_settings import Index, IndexSettings, without_secrets

if TYPE_CHECKING:
    from unearth import Link


@dataclass(frozen=True)
class Wheel:
    """`url` may be signed. `day` is that of the upload in UTC, where the index tells it."""

    url: str = field(repr=False)
    day: str | None


@dataclass(frozen=True)
class Listing:
    """The wheel to install for each version, and why some of pip's extra indexes were passed over."""

    wheels: dict[Version, Wheel]
    skipped: dict[Index, str]


def list_wheels(package: str, settings: IndexSettings) -> Listing:
    links: list[Link] = []
    skipped = {}
    for index in settings.indexes:
        # uv may ask the later indexes for dependencies, so it must be known which of pip's are dead.
        is_settled = bool(links) and settings.strategy == "first-index"
        if is_settled and not index.is_pip_extra:
            continue
        try:
            found = _links(package, index)
        except GoldenError as error:
            # pip goes on without them, so dead ones linger in its settings.
            if not index.is_pip_extra:
                raise GoldenError(f"{error}; offline, give --releases FOLDER") from None
            skipped[index] = str(error)
        else:
            links += [] if is_settled else found
    best: dict[Version, tuple[tuple[int, BuildTag], Link]] = {}
    for link in links:
        try:
            name, version, build, tags = parse_wheel_filename(link.filename)
        except (InvalidWheelFilename, InvalidVersion):
            continue
        fit = tag_fit(tags)
        is_usable = name == canonicalize_name(package) and not link.is_yanked and _allows_this_python(link)
        if fit and is_usable and (version not in best or (fit, build) > best[version][0]):
            best[version] = (fit, build), link
    return Listing({version: _wheel(link) for version, (_, link) in best.items()}, skipped)


def tag_fit(tags: frozenset[Tag]) -> int:
    """Installers prefer the wheel for which this is highest. It is 0 for a wheel that does not run here."""
    return max(_tag_ranks().get(tag, 0) for tag in tags)


@functools.cache
def _tag_ranks() -> dict[Tag, int]:
    return {tag: rank for rank, tag in enumerate(reversed(list(sys_tags())), 1)}


def _allows_this_python(link: "Link") -> bool:
    try:
        return SpecifierSet(link.requires_python or "").contains(platform.python_version(), prereleases=True)
    except InvalidSpecifier:
        return True


def _wheel(link: "Link") -> Wheel:
    # uv checks the hash in a fragment, which a JSON page gives apart from the URL.
    sha256 = (link.hashes or {}).get("sha256")
    url = f"{link.url_without_fragment}#sha256={sha256}" if sha256 else link.url
    time = link.upload_time
    return Wheel(url, time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC).date().isoformat() if time else None)


def _links(package: str, index: Index) -> "list[Link]":
    """Empty where the index lacks the package."""
    try:
        import httpx2
        from unearth import Link, collector
        from unearth.fetchers import PyPIClient
    except ImportError as error:
        raise GoldenError(f"{error}: to read an index, run `pip install unearth`") from None

    url = urlsplit(index.url)
    path = f"{url.path}/{canonicalize_name(package)}/{'index.html' if url.scheme == 'file' else ''}"
    location = Link(url._replace(path=path).geturl())
    try:
        with PyPIClient(auth=index.credentials, follow_redirects=True, timeout=httpx2.Timeout(60, connect=15)) as web:
            page = collector.fetch_page(web, location)  # type: ignore[arg-type]
        if "json" in page.content_type:
            return list(collector.parse_json_response(page))
        # unearth overlooks the mark where it has no value.
        marked = re.sub(rb"data-yanked(?!\s*=)", b'data-yanked=""', page.content)
        return list(collector.parse_html_page(page._replace(content=marked)))
    except collector.LinkCollectError as error:
        reason = str(error)
        # PyTorch's index answers 403 for what it lacks.
        if "(404)" in reason or ("(403)" in reason and url.hostname == "download.pytorch.org"):
            return []
        if "(401)" in reason or "(403)" in reason:
            reason += "; check its credentials, in the URL, in .netrc or in UV_INDEX_<NAME>_USERNAME and _PASSWORD"
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
        reason = str(error) or type(error).__name__
    except (ValueError, TypeError, AttributeError):
        reason = "its answer is not a page of a package index"
    raise GoldenError(f"cannot list the releases of {package} at {index}: {without_secrets(reason)}")
