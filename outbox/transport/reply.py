"""The result of a request: a status, or the reason why there is none."""

import json
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from typing import Any

from urllib3 import HTTPHeaderDict

from outbox.core.english import gettext_noop

MAX_EXCERPT_BYTES = 4096
MAX_JSON_BYTES = 1024 * 1024
MAX_RETRY_AFTER = 3600.0
# These ask us to slow down, and never say that a request is at fault. 420 and 509 are older forms of 429.
SLOW_DOWN_STATUSES = frozenset({420, 429, 509})
# How servers and gateways say "down" or "slow down". These say more about the remote than about one request.
OUTAGE_STATUSES = frozenset(
    {
        *(401, 407, 511),  # the credentials are refused, by the server, a proxy or a captive portal
        *(408, 502, 503, 504),
        *SLOW_DOWN_STATUSES,
        *range(520, 531),  # Cloudflare cannot reach the origin; 529 is also "overloaded"
        *(598, 599),  # a proxy's own timeouts
    }
)


class BadReply(Exception):
    """The body is not the JSON that was asked for."""


class Cause(Enum):
    """What kind of network error cut a request short."""

    # Nobody answered: no connection, a broken one, or a timeout.
    UNREACHABLE = auto()
    # The name has no address.
    UNRESOLVED = auto()
    # This machine has run out of file descriptors, ports, memory or threads.
    LOCAL = auto()
    OTHER = auto()


def retry_after(status: int | None, headers: Mapping[str, str]) -> float | None:
    """The seconds that a reply asks us to wait, limited to between one second and one hour."""
    # GitHub, among others, reports a rate limit as a 403 with this header.
    if (status not in OUTAGE_STATUSES and status != 403) or not (value := headers.get("Retry-After", "").strip()):
        return None
    try:
        if value.isascii() and value.replace(".", "", 1).isdigit():
            seconds = float(value)
        else:
            moment = parsedate_to_datetime(value)
            seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time()
    except (ValueError, OverflowError):
        return None
    return min(max(seconds, 1.0), MAX_RETRY_AFTER)


def headers_of(pairs: Iterable[tuple[str, str]]) -> Mapping[str, str]:
    """Headers that are looked up in any letter case. The values of a repeated one are joined with commas."""
    return HTTPHeaderDict([(name, value) for name, value in pairs])


@dataclass(kw_only=True, slots=True)
class Reply:
    # The URL without its secret parts.
    url: str
    seconds: float = 0.0
    # None where no reply came.
    status: int | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    body: bytes = field(default=b"", repr=False)
    # The start of the body as text that any database takes, with our secrets removed.
    excerpt: str = ""
    # Why there is no reply, or why its body is not whole.
    problem: str = ""
    # Set where the problem is a network error.
    cause: Cause | None = None
    # Whether the guard saw that it came from a public address. Through a proxy, it cannot.
    is_public: bool = False

    @property
    def ok(self) -> bool:
        return self.status is not None and 200 <= self.status < 300

    @property
    def error(self) -> str:
        """One line on why this is not a success; empty if it is one."""
        if self.status is None:
            return self.problem
        if 300 <= self.status < 400:
            return gettext_noop("HTTP {status}: redirects are not followed", status=self.status)
        return "" if self.ok else f"HTTP {self.status}"

    @property
    def is_outage(self) -> bool:
        return self.status is None or self.status in OUTAGE_STATUSES

    @property
    def retry_after(self) -> float | None:
        return retry_after(self.status, self.headers)

    def json(self, **options: Any) -> Any:
        if self.problem:
            raise BadReply(self.problem)
        try:
            # An invalid byte then affects only the string that contains it, and not the whole reply.
            return json.loads(self.body.decode("utf-8-sig", "surrogateescape"), **options)
        except (ValueError, RecursionError) as error:
            raise BadReply(gettext_noop("The reply is not JSON: {error}", error=error)) from None
