"""What the two HTTP clients share: headers, the proxy, the CA bundle, signing, and how a `Reply` is made."""

import os
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from requests.utils import DEFAULT_CA_BUNDLE_PATH, get_environ_proxies, prepend_scheme_if_needed, select_proxy

from outbox.core.english import gettext_noop
from outbox.core.text import storable
from outbox.transport import oauth, signing, sockets, urls
from outbox.transport.endpoint import Endpoint
from outbox.transport.guard import BlockedAddress, is_allowed
from outbox.transport.network_errors import NETWORK_ERRORS, cause_of, describe
from outbox.transport.reply import MAX_EXCERPT_BYTES, MAX_JSON_BYTES, Cause, Reply

UNAUTHORISED = 401
_PROXY_VARIABLES = ("http_proxy", "HTTP_PROXY", "https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY")


@dataclass(slots=True)
class Request:
    method: str
    path: str
    body: bytes | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    # The most bytes of the reply's body to keep. With 0, only an excerpt is read.
    limit: int = MAX_JSON_BYTES
    # Whether it may be sent once more if the server had closed a pooled connection. libcurl always does that.
    repeatable: bool = False

    @property
    def most_read(self) -> int:
        return max(self.limit, MAX_EXCERPT_BYTES)


@dataclass(slots=True)
class Received:
    """Filled in as it arrives, so that the status is kept if reading the body fails."""

    status: int | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    # This is longer than the request's limit if the reply was too long.
    body: bytes = b""
    problem: str = ""
    cause: Cause | None = None
    is_public: bool = False


class BaseClient:
    """Requests to one remote. It is safe to share between threads."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._proxy = None
        # Only the variables count. The system's own settings are slow to read, and on macOS unsafe after a fork.
        if any(map(os.environ.get, _PROXY_VARIABLES)):
            self._proxy = select_proxy(endpoint.url, get_environ_proxies(endpoint.url))
        headers = [("User-Agent", "Waybill"), ("Accept-Encoding", "identity"), *endpoint.headers]
        if endpoint.authorization:
            headers.append(("Authorization", endpoint.authorization))
        by_name = {header[0].lower(): header for header in headers}
        self._headers, self._header_names = dict(by_name.values()), frozenset(by_name)

    def post(self, path: str, body: bytes, *, webhook_id: str, repeatable: bool = True) -> Reply:
        """Send a signed JSON body. Only an excerpt of the answer is read."""
        return self.send(Request("POST", path, body, self._json_headers(webhook_id, body), 0, repeatable))

    def call(self, path: str, body: bytes | None = None) -> Reply:
        """GET a JSON answer, or POST a signed JSON body for one."""
        if body is None:
            return self.send(Request("GET", path, repeatable=True))
        headers = self._json_headers(f"call_{uuid.uuid4().hex}", body)
        return self.send(Request("POST", path, body, headers, repeatable=True))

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
        return self.send(Request(method, path, body, headers or {}, limit, repeatable))

    def send(self, request: Request) -> Reply:
        """Make a request within the timeout. A failure is a Reply too."""
        url, started, received = urls.join(self.endpoint.url, request.path), time.monotonic(), Received()
        deadline = started + self.endpoint.timeout
        try:
            for headers in self._authorised(request.headers, deadline):
                received = Received()
                self._exchange(replace(request, headers=headers), url, deadline, received)
                if received.status != UNAUTHORISED:
                    break
        except NETWORK_ERRORS as error:
            self._note(error, received)
        return self._reply(request, started, received)

    def describe(self, error: BaseException) -> str:
        """Describe a network error in one line, from its root cause."""
        return storable(" ".join(self.redact(describe(error, self.endpoint.timeout)).split()), 300)

    def redact(self, text: str) -> str:
        if self.endpoint.oauth2 and (token := oauth.tokens_for(self.endpoint).current):
            return replace(self.endpoint, token=token).redact(text)
        return self.endpoint.redact(text)

    def _authorised(self, headers: Mapping[str, str], deadline: float) -> Iterator[Mapping[str, str]]:
        """Yield the request's headers. With OAuth2, yield them again with a new token if a cached one is refused."""
        if not self.endpoint.oauth2:
            yield headers
            return
        tokens = oauth.tokens_for(self.endpoint)
        token, is_new = tokens.get(self.endpoint, self._post_form, deadline)
        yield {**headers, "Authorization": f"Bearer {token}"}
        if not is_new:
            token, _ = tokens.get(self.endpoint, self._post_form, deadline, refused=token)
            yield {**headers, "Authorization": f"Bearer {token}"}

    def _post_form(self, endpoint: Endpoint, form: bytes) -> Reply:
        headers = {"Content-Type": "application/x-www-form-urlencoded", "Accept": "application/json"}
        return self._client_for_tokens(endpoint).request("POST", "", body=form, headers=headers)

    def _client_for_tokens(self, endpoint: Endpoint) -> "BaseClient":
        """The token's server may have a public certificate where the remote has a private one, so it trusts both."""
        raise NotImplementedError

    def _exchange(self, request: Request, url: str, deadline: float, received: Received) -> None:
        raise NotImplementedError

    def _note(self, error: BaseException, received: Received) -> None:
        received.problem, received.cause = self.describe(error), cause_of(error)

    def _reply(self, request: Request, started: float, received: Received) -> Reply:
        body = received.body
        return Reply(
            url=urls.public(self.endpoint.url, request.path),
            seconds=time.monotonic() - started,
            status=received.status,
            headers=received.headers,
            body=body[: request.limit],
            excerpt=storable(self.redact(body[:MAX_EXCERPT_BYTES].decode(errors="replace"))) if body else "",
            problem=received.problem
            or (
                gettext_noop("The reply is longer than {limit} bytes", limit=f"{request.most_read:,}")
                if len(body) > request.most_read
                else ""
            ),
            cause=received.cause,
            is_public=received.is_public,
        )

    def _json_headers(self, webhook_id: str, body: bytes) -> dict[str, str]:
        headers = signing.webhook_headers(webhook_id, body, self.endpoint.signing_secrets)
        headers["Content-Type"] = "application/json"
        return headers

    def _all_headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        """A request's header replaces the remote's of the same name."""
        merged = self._headers
        if not self._header_names.isdisjoint(names := set(map(str.lower, headers))):
            merged = {name: value for name, value in merged.items() if name.lower() not in names}
        merged = {**merged, **headers}
        text = "".join(merged) + "".join(merged.values())
        if "\n" in text or "\r" in text or "\0" in text:
            raise OSError(gettext_noop("A header of the request contains a line break or a NUL"))
        return merged

    def _proxy_url(self) -> str:
        """Empty for no proxy."""
        if not self._proxy:
            return ""
        try:
            url = prepend_scheme_if_needed(self._proxy, "http")
            urls.origin(url)
        except ValueError:
            # Its text would quote the proxy's password.
            raise OSError(gettext_noop("The proxy's URL is malformed; percent-encode its password")) from None
        if not urls.is_http(url):
            raise OSError(gettext_noop("Only http:// and https:// proxies are supported"))
        return str(url)

    def _guard_proxy(self, url: str, deadline: float | None) -> None:
        if self._proxy and (guard := self.endpoint.guard) is not None:
            # The operator's proxy is trusted, but it may connect to any address of the name, so check them all.
            _, host, port = urls.origin(url)
            limits = sockets.Limits(timeout=self.endpoint.timeout, deadline=deadline, guard=guard)
            for address in sockets.resolve(host or "", port, limits):
                if not is_allowed(address, guard):
                    raise BlockedAddress(address)


def ca_bundle() -> str:
    """The path of the file or folder of certificates that the machine's environment tells us to trust."""
    bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE") or os.environ.get("SSL_CERT_FILE")
    if bundle and not Path(bundle).exists():
        raise OSError(gettext_noop("The CA bundle {bundle} does not exist", bundle=bundle))
    return bundle or DEFAULT_CA_BUNDLE_PATH
