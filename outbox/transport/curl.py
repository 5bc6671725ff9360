"""The client for messages: libcurl, which needs no thread for each request."""

import errno
import functools
import math
import os
import queue
import socket
import ssl
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import pycurl
from django.utils.functional import cached_property
from urllib3.util import parse_url

from outbox.core.english import gettext_noop
from outbox.transport import multi, sockets, urls
from outbox.transport.base import BaseClient, Received, Request, ca_bundle
from outbox.transport.client import Client
from outbox.transport.endpoint import Endpoint
from outbox.transport.guard import BlockedAddress, is_allowed
from outbox.transport.network_errors import NETWORK_ERRORS
from outbox.transport.reply import Reply, headers_of

RESOLVED_FOR = 60
# The DNS cache. For each host and port, it has the expiry by the monotonic clock and the entry for CURLOPT_RESOLVE.
_resolved: dict[tuple[str, int | None], tuple[float, str]] = {}
_ALWAYS: dict[int, Any] = {
    pycurl.PROTOCOLS: pycurl.PROTO_HTTP | pycurl.PROTO_HTTPS,
    pycurl.HTTP_VERSION: pycurl.CURL_HTTP_VERSION_1_1,
    pycurl.NOSIGNAL: 1,
    pycurl.PATH_AS_IS: 1,
    pycurl.MAXAGE_CONN: multi.MAX_IDLE,
    # With this option libcurl also decodes a reply that is compressed although we did not ask for that.
    pycurl.ACCEPT_ENCODING: "identity",
    # The environment has been read already.
    pycurl.NOPROXY: "",
}
# libcurl adds these headers by default. Giving a name with no value removes that header.
_UNWANTED = ["Accept:", "Expect:", "Content-Type:"]
_TLS_ERRORS = {
    pycurl.E_SSL_CONNECT_ERROR,
    pycurl.E_PEER_FAILED_VERIFICATION,
    pycurl.E_SSL_CERTPROBLEM,
    pycurl.E_SSL_CACERT_BADFILE,
}
_BROKEN = {pycurl.E_COULDNT_CONNECT, pycurl.E_SEND_ERROR, pycurl.E_RECV_ERROR, pycurl.E_GOT_NOTHING}


class CurlClient(BaseClient):
    """It holds no connection of its own, so it is cheap to make."""

    @property
    def can_start(self) -> bool:
        """Whether `start` can be used: nothing that blocks must be done before a request."""
        if self.endpoint.oauth2:
            return False
        return self.endpoint.guard is None if self._proxy else self._is_resolved

    @cached_property
    def _name(self) -> tuple[str, int | None] | None:
        """The host and the port, if we must look the host up."""
        _, host, port = urls.origin(self.endpoint.url)
        return None if self._proxy or not host or ":" in host or host.replace(".", "").isdigit() else (host, port)

    @property
    def _is_resolved(self) -> bool:
        return self._name is None or time.monotonic() < _resolved.get(self._name, (0.0, ""))[0]

    def _resolve(self, deadline: float) -> None:
        """libcurl has only a few threads for look-ups, so a few dead name servers would hold up every remote."""
        if self._name and not self._is_resolved:
            found = sockets.resolve(
                *self._name, sockets.Limits(timeout=self.endpoint.timeout, deadline=deadline, guard=None)
            )
            addresses = ",".join(f"[{each}]" if ":" in each else each for each in found)
            _resolved[self._name] = time.monotonic() + RESOLVED_FOR, f"{self._name[0]}:{self._name[1]}:{addresses}"

    def start(self, request: Request, then: Callable[[Reply | Exception], object]) -> None:
        """Begin a request, and return at once. `then` is called on libcurl's thread, and must not block."""
        started = time.monotonic()

        def ended(received: Received | Exception) -> None:
            then(received if isinstance(received, Exception) else self._reply(request, started, received))

        url = urls.join(self.endpoint.url, request.path)
        _Transfer(self, request, url, started + self.endpoint.timeout, Received(), ended).start()

    def _client_for_tokens(self, endpoint: Endpoint) -> BaseClient:
        return Client(endpoint, also_trusts_machine=True)

    def _exchange(self, request: Request, url: str, deadline: float, received: Received) -> None:
        self._guard_proxy(url, deadline)
        self._resolve(deadline)
        ended: queue.SimpleQueue[Received | Exception] = queue.SimpleQueue()
        _Transfer(self, request, url, deadline, received, ended.put).start()
        if isinstance(error := ended.get(), Exception):
            raise error

    @cached_property
    def _options(self) -> dict[int, Any]:
        """The libcurl options that are the same for every request."""
        options = _ALWAYS | {pycurl.PROXY: (proxy := self._proxy_url())}
        if proxy or self.endpoint.url.startswith("https"):
            is_folder = Path(bundle := ca_bundle()).is_dir()
            for file, folder in ((pycurl.CAINFO, pycurl.CAPATH), (pycurl.PROXY_CAINFO, pycurl.PROXY_CAPATH)):
                options |= {file: None, folder: bundle} if is_folder else {file: bundle, folder: None}
        if trusted := self.endpoint.ca_bundle:
            options |= {pycurl.CAINFO: None, pycurl.CAPATH: None, pycurl.CAINFO_BLOB: trusted.encode()}
        if certificate := self.endpoint.client_cert:
            options |= {
                pycurl.SSLCERT_BLOB: certificate.encode(),
                pycurl.SSLKEY_BLOB: self.endpoint.client_key.encode(),
            }
        return options


@functools.lru_cache(maxsize=urls.CACHED)
def _normalised(url: str) -> str:
    """Percent-encoded as the other client sends it."""
    return parse_url(url).url


class _Socket(socket.socket):
    """pycurl takes a duplicate, and leaves this one to be closed."""

    def __del__(self) -> None:
        self.close()


def _is_whole(head: list[bytes]) -> bool:
    """Whether an empty line has followed the last status line. Trailers may come after it."""
    for line in reversed(head):
        if line in {b"\r\n", b"\n"} or line.startswith(b"HTTP/"):
            return not line.strip()
    return False


def _of(handle: multi.Handle) -> "_Transfer":
    return cast("_Transfer", handle.transfer)


class _Transfer:
    __slots__ = ("chunks", "client", "deadline", "ended", "head", "received", "refusal", "request", "size", "url")

    def __init__(
        self,
        client: CurlClient,
        request: Request,
        url: str,
        deadline: float,
        received: Received,
        ended: Callable[[Received | Exception], object],
    ) -> None:
        self.client, self.request, self.url, self.deadline = client, request, url, deadline
        self.received, self.ended = received, ended
        self.head: list[bytes] = []
        self.chunks: list[bytes] = []
        self.size = 0
        # Why a callback has refused to connect.
        self.refusal: Exception | None = None

    def start(self) -> None:
        try:
            multi.add(self)
        except (OSError, RuntimeError, pycurl.error) as error:
            self.end(
                None,
                error
                if isinstance(error, OSError)
                else OSError(errno.EAGAIN, gettext_noop("No thread can be started")),
            )

    def begin(self, handle: multi.Handle) -> None:
        client, request, setopt = self.client, self.request, handle.setopt
        headers = client._all_headers(request.headers)
        has_body = request.body is not None or request.method not in {"GET", "HEAD", "DELETE", "OPTIONS"}
        is_guarded = client.endpoint.guard is not None and not client._proxy
        addresses = [_resolved[client._name][1]] if client._name else []
        if handle.configured_for != (wanted := (client._options, request.method, has_body, is_guarded, addresses)):
            handle.reset()
            for option, value in client._options.items():
                setopt(option, value)
            setopt(pycurl.RESOLVE, addresses)
            setopt(pycurl.CUSTOMREQUEST, request.method)
            setopt(pycurl.NOBODY, request.method == "HEAD")
            setopt(pycurl.WRITEFUNCTION, lambda chunk: _of(handle).write(chunk))
            setopt(pycurl.OPENSOCKETFUNCTION, lambda purpose, address: _of(handle).open(address, is_guarded))
            if is_guarded:
                # The pool may hold a connection that was opened for a remote that has no guard.
                setopt(pycurl.PREREQFUNCTION, lambda address, *ports: _of(handle).check(address))
        handle.configured_for = wanted
        setopt(pycurl.URL, _normalised(self.url))
        setopt(pycurl.TIMEOUT_MS, max(math.ceil((self.deadline - time.monotonic()) * 1000), 1))
        setopt(pycurl.HTTPHEADER, [*map(": ".join, headers.items()), *_UNWANTED])
        setopt(pycurl.HEADERFUNCTION, self.head.append)
        if has_body:
            setopt(pycurl.POSTFIELDS, request.body or b"")

    def open(self, address: Any, is_guarded: bool) -> socket.socket | int:
        if is_guarded and self.check(address.addr[0]) != pycurl.PREREQFUNC_OK:
            return pycurl.SOCKET_BAD
        try:
            opened = _Socket(address.family, address.socktype, address.protocol)
            # pycurl duplicates the descriptor, and does not say why if that fails.
            os.close(os.dup(opened.fileno()))
            return opened
        except OSError as error:
            self.refusal = error
            return pycurl.SOCKET_BAD

    def check(self, address: str) -> int:
        # The last call is for the connection that carries the request.
        self.received.is_public = is_allowed(address)
        if self.received.is_public or is_allowed(address, self.client.endpoint.guard or ()):
            self.refusal = None
            return pycurl.PREREQFUNC_OK
        self.refusal = BlockedAddress(address)
        return pycurl.PREREQFUNC_ABORT

    def write(self, chunk: bytes) -> int | None:
        self.chunks.append(chunk)
        self.size += len(chunk)
        # Any other count than the chunk's length ends the transfer.
        return 0 if self.size > self.request.most_read else None

    def end(self, handle: multi.Handle | None, error: Exception | None) -> None:
        try:
            if handle:
                self._read(handle)
                if self.received.status is None and error is None:
                    # libcurl takes the end of the connection for the end of the headers.
                    error = ConnectionError(sockets.CUT_IN_HEADERS)
                if len(self.request.body or b"") > 65_536:
                    # The idle handle would keep the body in memory.
                    handle.setopt(pycurl.POSTFIELDS, b"")
            if isinstance(error, pycurl.error):
                error = None if self.size > self.request.most_read else self._translated(handle, *error.args)
            if isinstance(error, NETWORK_ERRORS):
                self.client._note(error, self.received)
                error = None
        except Exception as unexpected:
            error = unexpected
        self.ended(error or self.received)

    def _read(self, handle: multi.Handle) -> None:
        status, head, received = handle.getinfo(pycurl.RESPONSE_CODE), self.head, self.received
        # A status counts only once all of its headers have come.
        if status < 200 or not (self.chunks or _is_whole(head)):
            return
        received.status, received.body = status, b"".join(self.chunks)
        if self.request.limit or status >= 300:
            pairs: list[tuple[str, str]] = []
            for line in head:
                name, colon, value = line.decode("latin-1").partition(":")
                if name.startswith("HTTP/"):
                    # The headers so far were those of an interim reply or a proxy.
                    pairs.clear()
                elif colon:
                    pairs.append((name, value.strip()))
            received.headers = headers_of(pairs)

    def _translated(self, handle: multi.Handle | None, code: int, message: str = "") -> Exception:
        """Convert a libcurl error to the exception that the `requests` client would raise."""
        number = handle.getinfo(pycurl.OS_ERRNO) if handle else 0
        if self.refusal and code in {pycurl.E_COULDNT_CONNECT, pycurl.E_ABORTED_BY_CALLBACK}:
            return self.refusal
        if code == pycurl.E_OPERATION_TIMEDOUT:
            return TimeoutError()
        if code in {pycurl.E_COULDNT_RESOLVE_HOST, pycurl.E_COULDNT_RESOLVE_PROXY}:
            return socket.gaierror(socket.EAI_NONAME, message)
        if code in _TLS_ERRORS:
            return ssl.SSLError(0, message)
        if code == pycurl.E_OUT_OF_MEMORY:
            return OSError(errno.ENOMEM, message)
        if code == pycurl.E_COULDNT_CONNECT and number:
            return OSError(number, os.strerror(number))
        return (
            ConnectionError(message)
            if code in _BROKEN
            else OSError(gettext_noop("Malformed reply: {error}", error=message))
        )
