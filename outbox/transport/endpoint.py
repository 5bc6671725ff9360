"""A remote's URL and credentials."""

import base64
import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import quote, quote_plus, unquote, urlsplit

from outbox.transport import signing, urls
from outbox.transport.guard import Network

# Shorter fragments of a secret reveal nothing, and would match other text by chance.
_SHORTEST_SECRET = 4
# A shorter part of a URL, such as "webhooks", is more likely a word than a secret.
_SHORTEST_URL_SECRET = 10
# The values of these headers are common words, and never secret.
_PUBLIC_HEADERS = {"accept", "accept-encoding", "accept-language", "user-agent"}


def _secret_parts(url: str) -> set[str]:
    """The path and the query of an http(s) URL, and their longer segments and values."""
    if not urls.is_http(url):
        return set()
    path, query = urlsplit(url)[2:4]
    # "/api" and "/v1" are too common to remove from every reply.
    parts = {part for part in (path.rstrip("/"), query) if len(part) > _SHORTEST_SECRET}
    parts |= {part for part in re.split("[/&=]", f"{path}/{query}") if len(part) >= _SHORTEST_URL_SECRET}
    return parts | set(map(unquote, parts))


@dataclass(frozen=True, kw_only=True)
class OAuth2:
    """What the client credentials grant needs."""

    token_url: str = field(repr=False)
    client_id: str
    client_secret: str = field(repr=False)
    # Several scopes have spaces between them.
    scope: str = ""


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    # Empty if there is a handler.
    url: str = field(repr=False)
    timeout: float = 15.0
    username: str = ""
    token: str = field(default="", repr=False)
    password: str = field(default="", repr=False)
    signing_secrets: tuple[str, ...] = field(default=(), repr=False)
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    oauth2: OAuth2 | None = None
    # PEM text. The certificate and its key are both set, or both empty.
    client_cert: str = field(default="", repr=False)
    client_key: str = field(default="", repr=False)
    ca_bundle: str = field(default="", repr=False)
    # The dotted path of a function that takes the messages in place of a URL.
    handler: str = ""
    # None: any address. Otherwise public addresses, and these networks.
    guard: tuple[Network, ...] | None = None

    @cached_property
    def authorization(self) -> str:
        if self.token:
            return f"Bearer {self.token}"
        if self.username:
            return "Basic " + base64.b64encode(f"{self.username}:{self.password}".encode()).decode()
        return ""

    @cached_property
    def secret_spellings(self) -> list[str]:
        """Each secret as a remote might echo it, longest first."""
        plain = {self.authorization.partition(" ")[2], self.password, *_secret_parts(self.url)}
        plain |= {secret.removeprefix(signing.PREFIX) for secret in self.signing_secrets}
        # Of a value such as "Token abc", a remote may echo only the last word.
        values = [value for name, value in self.headers if name.lower() not in _PUBLIC_HEADERS]
        plain |= {
            part for value in values for part in (value, value.rpartition(" ")[2]) if len(part) >= _SHORTEST_SECRET
        }
        if client := self.oauth2:
            pairs = [(client.client_id, client.client_secret)]
            pairs.append((quote_plus(client.client_id), quote_plus(client.client_secret)))
            plain |= {part for pair in pairs for part in (pair[1], base64.b64encode(":".join(pair).encode()).decode())}
        escaped = {json.dumps(secret)[1:-1] for secret in plain}
        spellings = plain | escaped | {s.replace("/", "\\/") for s in escaped} | {quote(s, safe="") for s in plain}
        return sorted(filter(None, spellings), key=len, reverse=True)

    def redact(self, text: str) -> str:
        """Remove our secrets from a remote's text, including a partial one at the end of truncated text."""
        for spelling in self.secret_spellings:
            text = text.replace(spelling, "[secret]")
        for spelling in self.secret_spellings:
            at = text.find(spelling[:_SHORTEST_SECRET], -len(spelling))
            if at >= 0 and spelling.startswith(text[at:]):
                return text[:at] + "[secret]"
        return text
