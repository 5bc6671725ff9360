"""Requests to one remote, on pooled connections.

This goes straight to a `requests` adapter. A Session would read the environment on every request,
follow redirects, keep cookies and send credentials from ~/.netrc.
"""

import errno
import functools
import http.client
import os
import socket
import ssl
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol

import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.structures import CaseInsensitiveDict
from requests.utils import get_environ_proxies, select_proxy

from outbox.core.text import storable
from outbox.transport import signing, sockets, urls
from outbox.transport.endpoint import Endpoint
from outbox.transport.exchange import RawResponse, exchange
from outbox.transport.guard import BlockedAddress, is_allowed
from outbox.transport.reply import MAX_EXCERPT_BYTES, MAX_JSON_BYTES, Cause, Reply

POOL_SIZE = 256
# Seconds after which an unused client is dropped: a firewall may have forgotten its connections.
MAX_IDLE = 60.0

# Every exception that a network failure or a malformed reply can raise.
NETWORK_ERRORS = (OSError, ValueError, http.client.HTTPException, urllib3.exceptions.HTTPError, BlockedAddress)
_NO_ROUTE = {errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH, errno.ENETDOWN}
_EXHAUSTED = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EAGAIN}


class NotSent(OSError):
    """A transfer failed before any of it was sent, so the remote cannot act on it."""


class Stream(Protocol):
    """A file-like object with a length."""

    def read(self, count: int, /) -> bytes: ...
    def seek(self, at: int, /) -> int: ...
    def tell(self) -> int: ...


class Client:
    """Safe to share between threads."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._proxy = select_proxy(endpoint.url, get_environ_proxies(endpoint.url))
        self._adapter = _Adapter(endpoint.url, self._proxy)
        self._headers = {"User-Agent": "Waybill"}
        if endpoint.authorization:
            self._headers["Authorization"] = endpoint.authorization

    def post(self, path: str, body: bytes, *, webhook_id: str, repeatable: bool = True) -> Reply:
        """Send a signed JSON body. Only an excerpt of the answer is read."""
        return self._post(path, body, webhook_id, limit=0, repeatable=repeatable)

    def call(self, path: str, body: bytes | None = None) -> Reply:
        """GET a JSON answer, or POST a signed JSON body for one."""
        if body is None:
            return self.request("GET", path, repeatable=True)
        return self._post(path, body, f"call_{uuid.uuid4().hex}", limit=MAX_JSON_BYTES)

    def _post(self, path: str, body: bytes, webhook_id: str, *, limit: int, repeatable: bool = True) -> Reply:
        headers = signing.webhook_headers(webhook_id, body, self.endpoint.signing_secrets)
        headers["Content-Type"] = "application/json"
        return self.request("POST", path, body=body, headers=headers, limit=limit, repeatable=repeatable)

    def request(
        self,
        method: str,
        path: str,
        *,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        limit: int = MAX_JSON_BYTES,
        repeatable: bool = False,
    ) -> Reply:
        """Make a request within the timeout, and read up to `limit` bytes. A failure is a Reply too.

        A `repeatable` request is sent once more, on a new connection, if the server had closed a pooled one.
        """
        url = urls.join(self.endpoint.url, path)
        wanted = max(limit, MAX_EXCERPT_BYTES)
        answer, problem, cause = RawResponse(), "", None
        started = time.monotonic()
        try:
            with sockets.limited(self._limits(started + self.endpoint.timeout)):
                self._guard_proxy(url)
                fields = {**self._headers, **(headers or {})}
                exchange(self._adapter.pool, method, url, fields, body, answer, limit=wanted + 1, repeatable=repeatable)
            if len(answer.body) > wanted:
                problem = f"The reply is longer than {wanted:,} bytes"
        except NETWORK_ERRORS as error:
            problem, cause = self.describe(error), cause_of(error)
        text = answer.body[:MAX_EXCERPT_BYTES].decode(errors="replace")
        return Reply(
            url=urls.public(self.endpoint.url, path),
            seconds=time.monotonic() - started,
            status=answer.status,
            headers=answer.headers,
            body=answer.body[:limit],
            excerpt=text and storable(self.endpoint.redact(text)),
            problem=problem,
            cause=cause,
        )

    @contextmanager
    def transfer(
        self,
        method: str,
        path: str,
        *,
        body: bytes | Stream | None = None,
        headers: Mapping[str, str] | None = None,
        repeatable: bool = False,
        deadline: float | None = None,
    ) -> Iterator[requests.Response]:
        """Stream an upload or a download of any size. The timeout applies to each read and write.

        Failures raise NETWORK_ERRORS. A `repeatable` request is sent once more if the server closes a pooled
        connection just as we use it. A `deadline`, by the monotonic clock, bounds the whole transfer instead.
        """
        url = urls.join(self.endpoint.url, path)
        stream = None if isinstance(body, bytes) else body
        start = 0 if stream is None else stream.tell()
        with ExitStack() as stack:
            for first in (True, False):
                limits = self._limits(deadline)
                try:
                    response = stack.enter_context(self._send(method, url, body, headers, limits))
                    break
                except NETWORK_ERRORS as error:
                    if first and not limits.progress.sent:
                        raise NotSent from error
                    closed = isinstance(_root_of(error), ConnectionResetError | ssl.SSLEOFError)
                    if not (first and repeatable and closed and limits.progress.reused):
                        raise
                if stream is not None:
                    stream.seek(start)
            yield response

    def describe(self, error: BaseException) -> str:
        """Describe a network error in one line, from its root cause."""
        error = _root_of(error)
        if isinstance(error, TimeoutError):
            return f"Timed out after {self.endpoint.timeout:g} s"
        if isinstance(error, socket.gaierror):
            return f"The name does not resolve: {error.strerror}"
        if isinstance(error, ssl.SSLError):
            return f"TLS failed: {getattr(error, 'verify_message', None) or error.strerror or error}"
        text = getattr(error, "strerror", None) or str(error)
        if not isinstance(error, OSError | BlockedAddress):
            text = f"Malformed reply: {type(error).__name__}: {text}"
        return storable(" ".join(self.endpoint.redact(text).split()), 300)

    def _limits(self, deadline: float | None) -> sockets.Limits:
        guard = None if self._proxy else self.endpoint.guard
        return sockets.Limits(timeout=self.endpoint.timeout, deadline=deadline, guard=guard)

    @contextmanager
    def _send(
        self, method: str, url: str, body: Any, headers: Mapping[str, str] | None, limits: sockets.Limits
    ) -> Iterator[requests.Response]:
        request = requests.PreparedRequest()
        request.method, request.url = method, url
        request.headers = CaseInsensitiveDict({**self._headers, **(headers or {})})
        request.body = body
        request.prepare_content_length(body)
        if body is not None:
            # requests would send an empty body in chunks, which many servers refuse.
            request.headers.setdefault("Content-Length", "0")
        with sockets.limited(limits):
            self._guard_proxy(url)
            response = self._adapter.send(request, stream=True, timeout=limits.timeout, proxies=self._adapter.proxies)
        with response:
            yield response

    def _guard_proxy(self, url: str) -> None:
        if self._proxy and (guard := self.endpoint.guard) is not None:
            # The operator's proxy is trusted, but it may connect to any address of the name, so check them all.
            _, host, port = urls.origin(url)
            for address in sockets.resolve(host or "", port):
                if not is_allowed(address, guard):
                    raise BlockedAddress(address)


def _root_of(error: BaseException) -> BaseException:
    while not isinstance(error, TimeoutError | ssl.SSLError | ConnectionResetError | ConnectionRefusedError):
        if not (cause := error.__cause__ if error.__suppress_context__ else error.__context__):
            break
        error = cause
    return error


def cause_of(error: BaseException) -> Cause:
    error = _root_of(error)
    if isinstance(error, socket.gaierror):
        return Cause.UNRESOLVED
    if getattr(error, "errno", None) in _EXHAUSTED and not isinstance(error, ssl.SSLError):
        return Cause.LOCAL
    if isinstance(error, TimeoutError | ConnectionError) or getattr(error, "errno", None) in _NO_ROUTE:
        return Cause.UNREACHABLE
    return Cause.OTHER


class _Adapter(HTTPAdapter):
    """Finds the pool, the proxy and the CA bundle once, and not on each request."""

    def __init__(self, url: str, proxy: str | None) -> None:
        super().__init__(pool_connections=1, pool_maxsize=POOL_SIZE)
        self.poolmanager.pool_classes_by_scheme = sockets.POOL_CLASSES
        self.proxies = {"all": proxy} if proxy else {}
        self._url = url
        self._pool: Any = None
        self._lock = threading.Lock()

    @property
    def pool(self) -> Any:
        # The threads of a run all ask at once. Without the lock, each would load the CA bundle.
        with self._lock:
            self._pool = self._pool or self._find_pool()
            return self._pool

    def _find_pool(self) -> Any:
        request = requests.PreparedRequest()
        request.url = self._url
        try:
            self.request_url(request, self.proxies)
            return super().get_connection_with_tls_context(request, True, self.proxies)
        except ValueError:
            # Its text would quote the proxy's password. The remote's own URL has been checked.
            raise OSError("The proxy's URL is malformed; percent-encode its password") from None

    def get_connection_with_tls_context(self, request: Any, verify: Any, proxies: Any = None, cert: Any = None) -> Any:
        return self.pool

    def proxy_manager_for(self, proxy: str, **proxy_kwargs: Any) -> Any:
        if not urls.is_http(proxy):
            raise OSError("Only http:// and https:// proxies are supported")
        if proxy.startswith("https"):
            proxy_kwargs["proxy_ssl_context"] = _tls_context()
        manager = super().proxy_manager_for(proxy, **proxy_kwargs)
        manager.pool_classes_by_scheme = sockets.POOL_CLASSES
        return manager

    def build_connection_pool_key_attributes(self, request: Any, verify: Any, cert: Any = None) -> Any:
        host, options = super().build_connection_pool_key_attributes(request, verify, cert)
        return host, ({**options, "ssl_context": _tls_context()} if host["scheme"] == "https" else options)

    def request_url(self, request: Any, proxies: Any) -> str:
        return str(super().request_url(request, proxies) if proxies else request.path_url)

    def cert_verify(self, conn: Any, url: str, verify: Any, cert: Any) -> None:
        """Do nothing: the SSL context verifies. The stock method reloads the CA bundle for each new connection."""

    def build_response(self, req: Any, resp: Any) -> requests.Response:
        # The stock method also parses cookies and a charset, which we never use.
        response = requests.Response()
        response.status_code, response.headers, response.raw = resp.status, resp.headers, resp
        return response


def _tls_context() -> ssl.SSLContext:
    bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    return _trusting(bundle or os.environ.get("SSL_CERT_FILE") or requests.utils.DEFAULT_CA_BUNDLE_PATH)


@functools.cache
def _trusting(bundle: str) -> ssl.SSLContext:
    if not Path(bundle).exists():
        raise OSError(f"The CA bundle {bundle} does not exist")
    context = urllib3.util.create_urllib3_context()
    context.load_verify_locations(**{"capath" if Path(bundle).is_dir() else "cafile": bundle})
    return context


_clients: dict[Endpoint, tuple[Client, float]] = {}
# A child must not write to its parent's connections.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_clients.clear)


def client_for(endpoint: Endpoint) -> Client:
    """This process's client for an endpoint."""
    now = time.monotonic()
    client, used_at = _clients.get(endpoint) or (None, now)
    if client is None or now - used_at > MAX_IDLE:
        for other, (_, other_used_at) in list(_clients.items()):
            if now - other_used_at > MAX_IDLE:
                _clients.pop(other, None)
        client = Client(endpoint)
    _clients[endpoint] = (client, now)
    return client
