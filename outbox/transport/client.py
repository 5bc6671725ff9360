"""The client for everything but messages: `requests`, on pooled connections.

This goes straight to an adapter. A Session would read the environment on every request, follow redirects, keep
cookies and send credentials from ~/.netrc.
"""

import functools
import os
import ssl
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urldefrag, urljoin, urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.structures import CaseInsensitiveDict
from requests.utils import requote_uri

from outbox.core.english import gettext_noop
from outbox.transport import sockets, urls
from outbox.transport.base import UNAUTHORISED, BaseClient, Received, Request, ca_bundle
from outbox.transport.digest import Digest
from outbox.transport.endpoint import Endpoint
from outbox.transport.guard import Network
from outbox.transport.network_errors import NETWORK_ERRORS, root_of
from outbox.transport.reply import OUTAGE_STATUSES

# The most clients that a process keeps, and the most idle connections that each keeps.
MAX_CLIENTS = 32
POOL_SIZE = 16
# Seconds after which an unused client is dropped: a firewall may have forgotten its connections.
MAX_IDLE = 60.0
REDIRECTS = {301, 302, 303, 307, 308}
MAX_REDIRECTS = 5
# These answers do not show which kind of authentication a server wants.
_UNAVAILABLE = OUTAGE_STATUSES - {UNAUTHORISED}


class NotSent(OSError):
    """A transfer failed before any of it was sent, so the remote cannot act on it."""


class Stream(Protocol):
    """A file-like object with a length."""

    def read(self, count: int, /) -> bytes: ...
    def seek(self, at: int, /) -> int: ...
    def tell(self) -> int: ...


class Client(BaseClient):
    def __init__(self, endpoint: Endpoint, *, also_trusts_machine: bool = False) -> None:
        super().__init__(endpoint)

        def tls_context() -> ssl.SSLContext:
            machine = ca_bundle() if also_trusts_machine or not endpoint.ca_bundle else ""
            return _tls_context(machine, endpoint.ca_bundle, endpoint.client_cert, endpoint.client_key)

        self._adapter = _Adapter(tls_context)
        is_basic = endpoint.authorization.startswith("Basic ") and not endpoint.oauth2
        self._digest = Digest(endpoint.username, endpoint.password) if is_basic else None
        self._must_probe = is_basic and urlsplit(endpoint.url).scheme == "http"
        # Clients for the origins that downloads are redirected to.
        self._others = functools.lru_cache(maxsize=4)(functools.partial(Client, also_trusts_machine=True))

    def _client_for_tokens(self, endpoint: Endpoint) -> BaseClient:
        return Client(endpoint, also_trusts_machine=True)

    def _exchange(self, request: Request, url: str, deadline: float, received: Received) -> None:
        digest = self._digest if self._digest and self._digest.is_wanted else None
        with self._open(
            request.method, url, request.body, request.headers, request.repeatable, deadline, digest
        ) as response:
            received.status, received.headers = response.status_code, response.headers
            received.body = response.raw.read(request.most_read + 1, decode_content=True)

    def probe(self, method: str, path: str, headers: Mapping[str, str]) -> requests.Response | None:
        """Over plain http, ask once without credentials, so that a server that wants Digest never gets the password.

        The request must change nothing. If the server is unavailable, this returns its answer, and the caller must
        send nothing more. Failures raise NotSent.
        """
        if not self._must_probe:
            return None
        url, anonymous = urls.join(self.endpoint.url, path), {**headers, "Authorization": ""}
        try:
            with self._open(method, url, None, anonymous, True, None, self._digest) as response:
                if response.status_code in _UNAVAILABLE:
                    return response
        except NotSent:
            raise
        except NETWORK_ERRORS as error:
            raise NotSent from error
        self._must_probe = False
        return None

    def transfer(
        self,
        method: str,
        path: str,
        *,
        body: bytes | Stream | None = None,
        headers: Mapping[str, str] | None = None,
        repeatable: bool = False,
        deadline: float | None = None,
    ) -> AbstractContextManager[requests.Response]:
        """Stream an upload or a download of any size. The timeout applies to each read and write.

        Failures raise NETWORK_ERRORS. A `repeatable` request is sent once more if the server closes a pooled
        connection just as we use it. A `deadline`, by the monotonic clock, bounds the whole transfer instead.
        """
        return self._transfer(method, urls.join(self.endpoint.url, path), body, headers, repeatable, deadline)

    @contextmanager
    def follow(
        self, path: str, location: str, headers: Mapping[str, str], networks: tuple[Network, ...]
    ) -> Iterator[requests.Response]:
        """Stream the download that a GET of `path` was redirected to. Failures raise NETWORK_ERRORS.

        From the first redirect to another origin on, nothing of the remote's is sent: no credentials, certificate
        or headers. Another host must have a public address, or one in `networks`.
        """
        client, url = self, urls.join(self.endpoint.url, path)
        for _ in range(MAX_REDIRECTS):
            url = _redirected(url, location)
            client = client._for_origin(url, networks)
            with client._transfer("GET", url, None, headers, True, None) as response:
                if response.status_code not in REDIRECTS:
                    yield response
                    return
                location = response.headers.get("Location", "")
        raise OSError(gettext_noop("There are more than {limit} redirects", limit=MAX_REDIRECTS))

    def _for_origin(self, url: str, networks: tuple[Network, ...]) -> "Client":
        ours, parts = self.endpoint, urlsplit(url)
        if urls.origin(url) == urls.origin(ours.url):
            return self
        # The operator chose the remote's host, but its server chose any other.
        is_chosen = ours.guard is not None or parts.hostname == urlsplit(ours.url).hostname
        guard, origin = ours.guard if is_chosen else networks, f"{parts.scheme}://{parts.netloc}"
        return self._others(Endpoint(url=origin, timeout=ours.timeout, ca_bundle=ours.ca_bundle, guard=guard))

    @contextmanager
    def _transfer(
        self,
        method: str,
        url: str,
        body: bytes | Stream | None,
        headers: Mapping[str, str] | None,
        repeatable: bool,
        deadline: float | None,
    ) -> Iterator[requests.Response]:
        stream = None if isinstance(body, bytes) else body
        start, response = 0 if stream is None else stream.tell(), None
        tries = self._authorised(headers or {}, deadline or time.monotonic() + self.endpoint.timeout)
        with ExitStack() as responses:
            while response is None or response.status_code == UNAUTHORISED:
                try:
                    authorised = next(tries, None)
                except NETWORK_ERRORS as error:
                    raise NotSent from error
                if authorised is None:
                    break
                if response is not None and stream is not None:
                    stream.seek(start)
                response = self._open(method, url, body, authorised, repeatable, deadline, self._digest)
                responses.enter_context(response)
            assert response is not None
            yield response

    def _open(
        self,
        method: str,
        url: str,
        body: bytes | Stream | None,
        headers: Mapping[str, str],
        repeatable: bool,
        deadline: float | None,
        digest: Digest | None = None,
    ) -> requests.Response:
        stream = None if isinstance(body, bytes) else body
        start = 0 if stream is None else stream.tell()
        guard, is_first = None if self._proxy else self.endpoint.guard, True
        while True:
            limits = sockets.Limits(timeout=self.endpoint.timeout, deadline=deadline, guard=guard)
            try:
                return self._send(method, url, body, headers, limits, digest)
            except NETWORK_ERRORS as error:
                if is_first and not limits.progress.sent:
                    raise NotSent from error
                closed = isinstance(root_of(error), ConnectionResetError | ssl.SSLEOFError)
                if not (is_first and repeatable and closed and limits.progress.reused):
                    raise
            is_first = False
            if stream is not None:
                stream.seek(start)

    def _send(
        self,
        method: str,
        url: str,
        body: Any,
        headers: Mapping[str, str],
        limits: sockets.Limits,
        digest: Digest | None,
    ) -> requests.Response:
        request = requests.PreparedRequest()
        request.method, request.url = method, url
        request.headers = CaseInsensitiveDict(self._all_headers(headers))
        request.body = body
        request.prepare_content_length(body)
        if body is not None:
            # requests would send an empty body in chunks, which many servers refuse.
            request.headers.setdefault("Content-Length", "0")
        proxies = {"all": self._proxy_url()} if self._proxy else {}
        self._guard_proxy(url, limits.deadline)
        send = functools.partial(digest.send, self._adapter) if digest else self._adapter.send
        with sockets.limited(limits):
            return send(request, stream=True, timeout=limits.timeout, proxies=proxies)


def _redirected(url: str, location: str) -> str:
    """The URL that a Location header names. The errors never repeat it, since it may be signed."""
    try:
        # http.client decodes headers as Latin-1.
        target = requote_uri(urldefrag(urljoin(url, location.encode("latin-1").decode())).url)
        scheme, host, _ = urls.origin(target)
    except ValueError:
        raise OSError(gettext_noop("The redirect's URL is malformed")) from None
    if not (location and host and urls.is_http(target)) or "@" in urlsplit(target).netloc:
        raise OSError(gettext_noop("The redirect does not name an http(s) URL without credentials"))
    if scheme == "http" and url.startswith("https:"):
        raise OSError(gettext_noop("A redirect from https to http is not followed"))
    return target


class _Adapter(HTTPAdapter):
    """For one origin. It finds the pool and loads the CA bundle once, and not on each request."""

    def __init__(self, tls_context: Callable[[], ssl.SSLContext]) -> None:
        super().__init__(pool_connections=1, pool_maxsize=POOL_SIZE)
        self._tls_context = tls_context
        self.poolmanager.pool_classes_by_scheme = sockets.POOL_CLASSES
        self._pool: Any = None
        self._lock = threading.Lock()

    def get_connection_with_tls_context(self, request: Any, verify: Any, proxies: Any = None, cert: Any = None) -> Any:
        # The threads of a run all ask at once. Without the lock, each would load the CA bundle.
        with self._lock:
            self._pool = self._pool or super().get_connection_with_tls_context(request, True, proxies)
            return self._pool

    def proxy_manager_for(self, proxy: str, **proxy_kwargs: Any) -> Any:
        if proxy.startswith("https"):
            proxy_kwargs["proxy_ssl_context"] = _tls_context(ca_bundle())
        manager = super().proxy_manager_for(proxy, **proxy_kwargs)
        manager.pool_classes_by_scheme = sockets.POOL_CLASSES
        return manager

    def build_connection_pool_key_attributes(self, request: Any, verify: Any, cert: Any = None) -> Any:
        host, options = super().build_connection_pool_key_attributes(request, verify, cert)
        return host, ({**options, "ssl_context": self._tls_context()} if host["scheme"] == "https" else options)

    def request_url(self, request: Any, proxies: Any) -> str:
        return str(super().request_url(request, proxies) if proxies else request.path_url)

    def cert_verify(self, conn: Any, url: str, verify: Any, cert: Any) -> None:
        """Do nothing: the SSL context verifies. The stock method reloads the CA bundle for each new connection."""

    def build_response(self, req: Any, resp: Any) -> requests.Response:
        # The stock method also parses cookies and a charset, which we never use.
        response = requests.Response()
        response.status_code, response.headers, response.raw = resp.status, resp.headers, resp
        return response


@functools.lru_cache(maxsize=MAX_CLIENTS)
def _tls_context(bundle_path: str, bundle_pem: str = "", certificate: str = "", key: str = "") -> ssl.SSLContext:
    context = urllib3.util.create_urllib3_context()
    if bundle_path:
        context.load_verify_locations(**{"capath" if Path(bundle_path).is_dir() else "cafile": bundle_path})
    if bundle_pem:
        context.load_verify_locations(cadata=bundle_pem)
    if certificate:
        # Python reads a key only from a file. This one is private, and is deleted at once.
        with tempfile.NamedTemporaryFile("w") as file:
            print(certificate, key, sep="\n", file=file, flush=True)
            context.load_cert_chain(file.name)
    return context


# Each client, and when it was last used.
_clients: dict[Endpoint, tuple[Client, float]] = {}
# A child must not write to its parent's connections.
os.register_at_fork(after_in_child=_clients.clear)


def client_for(endpoint: Endpoint) -> Client:
    """This process's client for an endpoint."""
    now = time.monotonic()
    client, used_at = _clients.get(endpoint) or (None, now)
    if client is None or now - used_at > MAX_IDLE:
        client = Client(endpoint)
        by_age = sorted(_clients.copy().items(), key=lambda entry: entry[1][1], reverse=True)
        for rank, (other, (_, other_used_at)) in enumerate(by_age, start=1):
            if rank >= MAX_CLIENTS or now - other_used_at > MAX_IDLE:
                _clients.pop(other, None)
    _clients[endpoint] = (client, now)
    return client
