"""A request whose body is in memory, sent on a pooled connection.

The layers of requests, urllib3 and http.client cost twenty times the system calls of a small POST. So the request is
written in one piece, and an answer that is plain and arrives whole is taken as it is. The libraries still connect,
tunnel and verify, and read every other answer.
"""

import functools
import re
import ssl
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import urllib3
from urllib3.util import parse_url

from outbox.transport import sockets, urls

_FIRST_READ = 8192
_CLOSED = (ConnectionError, ssl.SSLEOFError)
_PLAIN_HEAD = re.compile(rb"HTTP/1\.1 ([2-5][0-9][0-9]) [ -~]*\r\n((?:[A-Za-z0-9-]+:[ -~]*\r\n){0,50})\r\n")
_UNSENDABLE = re.compile(r"[\0\r\n]")


@dataclass
class RawResponse:
    """Filled in as it arrives, so that the status is kept if reading the body fails."""

    status: int | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes = b""


def exchange(
    pool: Any,
    method: str,
    url: str,
    headers: Mapping[str, str],
    body: bytes | None,
    answer: RawResponse,
    *,
    limit: int,
    repeatable: bool = False,
) -> None:
    """Send the request, and read up to `limit` bytes of the decoded body into `answer`."""
    # A proxy forwards an http request, and tunnels an https one.
    forwarded = pool.proxy is not None and url.startswith("http:")
    fields = {**headers, **pool.proxy_headers} if forwarded else headers
    request = _head(method, url, fields, body, forwarded=forwarded) + (body or b"")
    connection, reusable = pool.lend(), False
    try:
        for may_repeat in (repeatable and not connection.is_closed, False):
            pool.connect(connection, tunnel=pool.proxy is not None and not forwarded)
            with suppress(*_CLOSED if may_repeat else ()):
                sent_whole = connection.put(request)
                if (start := connection.get(_FIRST_READ)) or not may_repeat:
                    break
            # The server had closed this pooled connection, which is no fault of the server or of the request.
            connection.close()
        reusable = (_take_plain(start, answer, limit) or _read(connection, method, start, answer, limit)) and sent_whole
    finally:
        if not reusable:
            connection.close()
        pool.take_back(connection)


def _head(method: str, url: str, headers: Mapping[str, str], body: bytes | None, *, forwarded: bool) -> bytes:
    target, host = _target_and_host(url, forwarded)
    fields = {"Host": host, "Accept-Encoding": "identity", **headers}
    if body is not None or method not in {"GET", "HEAD"}:
        fields["Content-Length"] = str(len(body or b""))
    lines = [f"{method} {target} HTTP/1.1", *map(": ".join, fields.items())]
    if _UNSENDABLE.search("".join(lines)):
        raise OSError("A header of the request contains a line break or a NUL")
    return "\r\n".join([*lines, "", ""]).encode("latin-1")


@functools.lru_cache(maxsize=256)
def _target_and_host(url: str, forwarded: bool) -> tuple[str, str]:
    parts = parse_url(url)
    port = "" if parts.port in {None, urls.DEFAULT_PORTS.get(parts.scheme or "")} else f":{parts.port}"
    # The zone of an IPv6 address means nothing to the server.
    host = re.sub(r"%.*]", "]", (parts.host or "").rstrip(".")) + port
    return (f"{parts.scheme}://{host}" if forwarded else "") + parts.request_uri, host


def _take_plain(start: bytes, answer: RawResponse, limit: int) -> bool:
    """Fill in `answer` and return True if `start` is a whole, unencoded response that keeps the connection open."""
    if not (head := _PLAIN_HEAD.match(start)):
        return False
    status, body, headers = int(head[1]), start[head.end() :], urllib3.HTTPHeaderDict()
    for line in head[2].decode().splitlines():
        name, _, value = line.partition(":")
        headers.add(name, value.lstrip())
    if "Transfer-Encoding" in headers or "Content-Encoding" in headers or (status in {204, 304} and body):
        return False
    if "close" in headers.get("Connection", "").lower():
        return False
    if headers.get("Content-Length", "0" if status == 204 else None) != str(len(body)):
        return False
    answer.status, answer.headers, answer.body = status, headers, body[:limit]
    return True


def _read(connection: Any, method: str, start: bytes, answer: RawResponse, limit: int) -> bool:
    """Read any response, whose first bytes are `start`. Returns whether the connection can be reused."""
    with sockets.TimedResponse(connection.sock, method=method, start=start) as response:
        response.begin()
        headers = urllib3.HTTPHeaderDict(response.getheaders())
        answer.status, answer.headers = response.status, headers
        body = urllib3.HTTPResponse(response, headers, response.status, preload_content=False, request_method=method)
        answer.body = body.read(limit)
        return response.isclosed() and not response.will_close
