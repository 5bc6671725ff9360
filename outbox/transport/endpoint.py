"""A remote's URL and credentials."""

import base64
import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import quote, unquote, urlsplit

from outbox.transport import signing, urls
from outbox.transport.guard import Network

# Shorter fragments of a secret reveal nothing, and would match other text by chance.
_SHORTEST_SECRET = 4
# A shorter part of a URL, such as "webhooks", is more likely a word than a secret.
_SHORTEST_URL_SECRET = 10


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
class Endpoint:
    url: str = field(repr=False)
    timeout: float = 15.0
    username: str = ""
    token: str = field(default="", repr=False)
    password: str = field(default="", repr=False)
    signing_secrets: tuple[str, ...] = field(default=(), repr=False)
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
