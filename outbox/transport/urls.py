"""A remote's URL, and the paths that may be added to it."""

import functools
import re
from urllib.parse import unquote, urlsplit

from requests import PreparedRequest, RequestException
from requests.utils import requote_uri

from outbox.core.english import gettext_noop

MAX_LENGTH = 2000
# Servers commonly take a request line of 8 KiB. Only what is stored must keep to MAX_LENGTH.
MAX_SENT_LENGTH = 8000
DEFAULT_PORTS = {"http": 80, "https": 443}
# The size of the URL caches, which is more than a run has requests in flight.
CACHED = 2048
HIDDEN = "…"
_UNSAFE = re.compile(r"[\x00-\x1f\x7f\\\ud800-\udfff]")
_ELSEWHERE = re.compile(r"//|[a-z][a-z0-9+.-]*:/", re.IGNORECASE)


def is_http(url: str) -> bool:
    return urlsplit(url).scheme in DEFAULT_PORTS


def origin(url: str) -> tuple[str, str | None, int | None]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or DEFAULT_PORTS.get(parts.scheme)


def clean_url(url: str) -> str:
    """Check a remote's URL and return it in normal form. The errors never repeat it: it may contain a secret."""
    url = url.strip()
    if _UNSAFE.search(url):
        raise ValueError(gettext_noop("{subject} must not hold a backslash or a control character."))
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:
        raise ValueError(gettext_noop("{subject} has a malformed host or port.")) from None
    if parts.scheme not in {*DEFAULT_PORTS, "s3", "file"} or "://" not in url:
        raise ValueError(gettext_noop("{subject} must start with https:// or http://."))
    if "@" in parts.netloc:
        raise ValueError(
            gettext_noop("{subject} must not hold credentials; give them as the username and the password.")
        )
    if is_http(url):
        if "#" in url:
            raise ValueError(gettext_noop("{subject} must not have a fragment, which is never sent; write '#' as %23."))
        request = PreparedRequest()
        try:
            request.prepare_url(url, None)
        except RequestException:
            raise ValueError(gettext_noop("{subject} has no valid host.")) from None
        # requests adds a slash to a bare host.
        url = str(request.url) if parts.path or parts.query else str(request.url).removesuffix("/")
    if len(url) > MAX_LENGTH:
        raise ValueError(gettext_noop("{subject} is longer than {limit} characters.", limit=MAX_LENGTH))
    return url


@functools.lru_cache(maxsize=CACHED)
def clean_path(path: str, *, limit: int = MAX_LENGTH) -> str:
    """Check that a path stays beneath the remote's URL, and return it with its leading slash."""
    if len(path) >= limit:
        raise ValueError(gettext_noop("{subject} must be shorter than {limit} characters.", limit=limit))
    path = path.strip(" ")
    if _UNSAFE.search(path):
        raise ValueError(gettext_noop("{subject} must not hold a backslash or a control character."))
    if _ELSEWHERE.match(path):
        raise ValueError(gettext_noop("{subject} must be a path beneath the remote's URL, not a URL."))
    if "#" in path:
        raise ValueError(gettext_noop("{subject} must not hold '#', which is never sent; write %23."))
    if {".", ".."} & set(re.split(r"[/\\;]", unquote(path.partition("?")[0]))):
        raise ValueError(gettext_noop("{subject} must not hold a '.' or '..' segment."))
    return path if path[:1] in {"", "/", "?"} else f"/{path}"


@functools.lru_cache(maxsize=CACHED)
def join(url: str, path: str) -> str:
    """Add a path to a remote's URL. Where both have a query, the URL's comes first."""
    base, _, base_query = url.partition("?")
    path, mark, query = requote_uri(clean_path(path, limit=MAX_SENT_LENGTH)).partition("?")
    joined = base.rstrip("/") + path if path else base
    return f"{joined}?{base_query}{'&' if query else ''}{query}" if base_query else joined + mark + query


@functools.lru_cache(maxsize=CACHED)
def public(url: str, path: str = "") -> str:
    """A remote's URL, with a path added and its secret parts hidden.

    The path and the query of an http(s) URL are often its credential, so an ellipsis stands for them.
    """
    if not is_http(url):
        return url
    parts = urlsplit(url)
    if parts.path.strip("/") or parts.query:
        url = f"{parts.scheme}://{parts.netloc}/{HIDDEN}"
    return url.rstrip("/") + without_query(clean_path(path, limit=MAX_SENT_LENGTH)) if path else url


def without_query(path: str) -> str:
    path, _, query = path.partition("?")
    return f"{path}?{HIDDEN}" if query else path
