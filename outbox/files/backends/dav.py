"""Requests to a WebDAV server, and what their answers mean."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

from outbox.core.english import gettext_noop
from outbox.core.text import one_line
from outbox.files.backends.base import Failed, Full, Offline, Throttled, TooLarge
from outbox.files.backends.common import TOO_LARGE, Source, error_class, is_in_doubt, local_or, may_clean_up, name_of
from outbox.options import options
from outbox.transport import urls
from outbox.transport.client import REDIRECTS as REDIRECTS
from outbox.transport.client import NotSent, client_for
from outbox.transport.endpoint import Endpoint
from outbox.transport.network_errors import NETWORK_ERRORS
from outbox.transport.reply import MAX_EXCERPT_BYTES, retry_after

XML = {"Content-Type": "application/xml; charset=utf-8"}

Body = Source | bytes | None
Headers = Mapping[str, str] | None


class DavReply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    # The start of the body. It may repeat our URL, so it never goes into an error.
    excerpt: bytes

    @property
    def refuses_name(self) -> bool:
        """Nextcloud's answer for a name that its administrator has forbidden."""
        return self.status == 400 and b"InvalidPath" in self.excerpt


class Server:
    """Sends requests. `changes` marks one whose effect others can see, which is in doubt if it gets no answer."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint

    def url(self, path: str) -> str:
        """For headers and for comparing. It leaves out the remote's query, which Apache refuses in a Destination."""
        return urls.join(self.endpoint.url.partition("?")[0], quoted(path))

    def tag(self, path: str) -> str:
        """How an If header names a path. WsgiDAV ignores a whole URL there."""
        return f"<{urlsplit(self.url(path)).path}>"

    def move(self, source: str, destination: str, headers: Headers = None, *, changes: bool = True) -> DavReply:
        """It does not overwrite unless the headers say so."""
        headers = {"Destination": destination, "Overwrite": "F", **(headers or {})}
        return self.send("MOVE", source, None, headers, changes=changes)

    def discard(self, path: str) -> None:
        with contextlib.suppress(Failed):
            self.send("DELETE", path)

    @contextlib.contextmanager
    def discarding(self, path: str) -> Iterator[str]:
        """Remove a temporary upload if what follows fails, unless a request may still be using it."""
        try:
            yield path
        except Exception as error:
            if may_clean_up(error):
                self.discard(path)
            raise

    def send(
        self, method: str, path: str, body: Body = None, headers: Headers = None, *, changes: bool = False
    ) -> DavReply:
        with self.request(method, path, body, headers, changes=changes) as response:
            return DavReply(response.status_code, response.headers, _finish(response))

    @contextlib.contextmanager
    def request(
        self, method: str, path: str, body: Body = None, headers: Headers = None, *, changes: bool = False
    ) -> Iterator[Any]:
        client = client_for(self.endpoint)
        try:
            target = urls.clean_path(quoted(path), limit=urls.MAX_SENT_LENGTH)
        except ValueError as error:
            raise Failed(one_line(f"The path {error}: {path!r}")) from None
        # The refusal of a repeat would hide that the first request may have been carried out.
        repeatable = not changes and method != "MOVE"
        try:
            if (outage := client.probe("PROPFIND", target, {"Depth": "0"})) is not None:
                _check_retry_after(outage, method, path, changes=False)
                raise failure(outage.status_code, method, path)
            with client.transfer(method, target, body=body, headers=headers, repeatable=repeatable) as response:
                _check_retry_after(response, method, path, changes=changes)
                yield response
                _finish(response)
        except NETWORK_ERRORS as error:
            in_doubt = changes and not isinstance(error, NotSent)
            raise local_or(Offline, error)(client.describe(error), in_doubt=in_doubt) from None

    @contextlib.contextmanager
    def download(self, path: str) -> Iterator[Any]:
        """The 200 response to a GET. Many servers redirect a download to their storage, so this follows redirects."""
        headers = {"Accept-Encoding": "identity"}
        with self.request("GET", path, None, headers) as response:
            if response.status_code not in REDIRECTS:
                expect(response.status_code, {200}, "GET", path)
                yield response
                return
        client, location = client_for(self.endpoint), response.headers.get("Location", "")
        try:
            with client.follow(quoted(path), location, headers, options().allowed_networks) as response:
                if response.status_code == 200:
                    yield response
                    return
                kind, cause = Failed, f"HTTP {response.status_code}"
        except NETWORK_ERRORS as error:
            kind, cause = local_or(Failed, error), client.describe(error)
        # The drive itself has answered, so this is no outage.
        raise kind(
            one_line(
                gettext_noop(
                    "The download was redirected, and failed: {error} (GET {path})", error=cause, path=repr(path)
                )
            )
        )


def _check_retry_after(response: Any, method: str, path: str, *, changes: bool) -> None:
    if (seconds := retry_after(response.status_code, response.headers)) is not None:
        refusal = failure(response.status_code, method, path, changes=changes)
        raise Throttled(str(refusal), in_doubt=refusal.in_doubt, retry_after=seconds)


def _finish(response: Any) -> bytes:
    """Read the rest of a short body, so that the connection can be reused."""
    with contextlib.suppress(*NETWORK_ERRORS):
        return bytes(response.raw.read(MAX_EXCERPT_BYTES, decode_content=True))
    return b""


def quoted(path: str) -> str:
    return "/" + quote(path)


def last_name(url: str) -> str:
    return unquote(name_of(url.rstrip("/")))


def reader(response: Any, *, decode: bool = True) -> Callable[[int], bytes]:
    return lambda count: response.raw.read(count, decode_content=decode)


def expect(status: int, good: set[int], what: str, path: str, *, changes: bool = False) -> None:
    if status not in good:
        raise failure(status, what, path, changes=changes)


def failure(status: int, what: str, path: str, *, changes: bool = False) -> Failed:
    kind, note = error_class(status), ""
    if status == 507:
        kind = Full
    elif status == 401:
        note = gettext_noop("the credentials were refused")
    elif status == 207:
        note = gettext_noop("some or all of it failed")
    elif status < 300:
        kind, note = Offline, gettext_noop("not a WebDAV server's answer")
    elif status < 400:
        kind, note = Offline, gettext_noop("redirects are not followed")
    elif status == 413:
        kind, note = TooLarge, TOO_LARGE
    elif status == 502 and what.startswith("MOVE"):
        note = gettext_noop(
            "the server is down, or a proxy changes the Host header so that it differs from Destination"
        )
    elif status in {412, 423}:
        note = {412: gettext_noop("the name is taken"), 423: gettext_noop("it is locked")}[status]
    text = gettext_noop("HTTP {status}: {why} ({request})") if note else "HTTP {status} ({request})"
    text = text.format(status=status, why=note, request=f"{what} {path or '/'!r}")
    return kind(one_line(text), in_doubt=changes and is_in_doubt(status))
