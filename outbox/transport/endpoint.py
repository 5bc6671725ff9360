"""Where a remote is, and how to prove who we are."""

import base64
import json
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import quote

from outbox.transport import signing
from outbox.transport.guard import Network


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    url: str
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
        plain = {self.authorization.partition(" ")[2], self.password}
        plain |= {secret.removeprefix(signing.PREFIX) for secret in self.signing_secrets}
        escaped = {json.dumps(secret)[1:-1] for secret in plain}
        spellings = plain | escaped | {s.replace("/", "\\/") for s in escaped} | {quote(s, safe="") for s in plain}
        return sorted(filter(None, spellings), key=len, reverse=True)

    def redact(self, text: str) -> str:
        for spelling in self.secret_spellings:
            text = text.replace(spelling, "[secret]")
        return text
