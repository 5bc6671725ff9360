"""Access tokens from the OAuth 2 client credentials grant. A process fetches one, and all of its requests share it."""

import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import quote_plus

from oauthlib.oauth2 import BackendApplicationClient, OAuth2Error

from outbox.core.english import gettext_noop
from outbox.transport.endpoint import Endpoint, OAuth2
from outbox.transport.reply import Reply

# A token is renewed when this share of its life is left, or this many seconds if that is less.
RENEW_SHARE = 0.2
RENEW_BEFORE = 60
# Seconds for which a failure to get a token is cached, so that the following requests do not ask again.
REMEMBER_FAILURE = 0.5

# POSTs a form to an endpoint.
Poster = Callable[[Endpoint, bytes], Reply]


class NoToken(OSError):
    """The token's server could not be reached, or gave none. It counts as an outage of the remote."""


@dataclass
class Tokens:
    """The cached access token of one set of credentials."""

    current: str = field(default="", repr=False)
    # By the wall clock, which also runs while the machine sleeps.
    renew_at: float = 0.0
    problem: str = ""
    failed_at: float = 0.0
    lock: threading.Lock = field(default_factory=threading.Lock)

    def get(self, endpoint: Endpoint, post: Poster, deadline: float, *, refused: str = "") -> tuple[str, bool]:
        """A token other than the `refused` one, and whether it has just been fetched."""
        if not self.lock.acquire(timeout=max(deadline - time.monotonic(), 0)):
            raise TimeoutError
        try:
            if self.current and self.current != refused and time.time() < self.renew_at:
                return self.current, False
            if not 0 <= time.time() - self.failed_at < REMEMBER_FAILURE:
                self._fetch(endpoint, post, deadline)
            if self.problem:
                raise NoToken(f"No OAuth2 token: {self.problem}")
            return self.current, True
        finally:
            self.lock.release()

    def _fetch(self, remote: Endpoint, post: Poster, deadline: float) -> None:
        assert remote.oauth2
        client, asked_at = BackendApplicationClient(remote.oauth2.client_id), time.time()
        form = client.prepare_request_body(scope=remote.oauth2.scope or None)
        reply = post(_token_endpoint(remote, remote.oauth2, deadline), form.encode())
        self.current, self.problem = "", reply.problem or reply.error
        try:
            # The library refuses a token whose scope differs only if it is told which scope was asked for.
            token = BackendApplicationClient("").parse_request_body_response(reply.body.decode("utf-8-sig"))
            lifetime = float(token.get("expires_in") or "inf")
            if not self.problem and str(token["access_token"]).isascii():
                self.current = str(token["access_token"])
                self.renew_at = asked_at + lifetime - min(lifetime * RENEW_SHARE, RENEW_BEFORE)
                return
        except OAuth2Error as error:
            if self.problem and error.error != "missing_token":
                self.problem += f" ({error.error})"
        except (ValueError, TypeError, AttributeError):
            pass
        self.problem, self.failed_at = self.problem or gettext_noop("the reply holds no access token"), time.time()


def _token_endpoint(remote: Endpoint, credentials: OAuth2, deadline: float) -> Endpoint:
    return Endpoint(
        url=credentials.token_url,
        timeout=max(round(deadline - time.monotonic(), 2), 0.01),
        # RFC 6749, section 2.3.1, has both form-encoded before they go into the header.
        username=quote_plus(credentials.client_id),
        password=quote_plus(credentials.client_secret),
        client_cert=remote.client_cert,
        client_key=remote.client_key,
        ca_bundle=remote.ca_bundle,
        guard=remote.guard,
    )


_tokens: dict[object, Tokens] = {}
os.register_at_fork(after_in_child=_tokens.clear)


def tokens_for(endpoint: Endpoint) -> Tokens:
    return _tokens.setdefault((endpoint.oauth2, endpoint.client_cert, endpoint.guard), Tokens())
