"""The HTTP requests of one exchange with the registry: their shared deadline, and how far they have got."""

import math
import re
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from capabilities.didcomm import envelopes
from outbox.core import clock
from outbox.core.english import gettext_noop
from outbox.core.text import one_line
from outbox.options import options
from outbox.transport import urls
from outbox.transport.client import client_for
from outbox.transport.endpoint import Endpoint
from outbox.transport.reply import Reply

# What staff can do about a problem report, by the start of its descriptor. The first four are Affinidi's.
_ADVICE = {
    "authentication.blocked": gettext_noop("Ask the mediator's operator to admit our DID"),
    "authorization.access_list": gettext_noop(
        "Ask the registry's operator to put our DID on its access list at the mediator"
    ),
    "authorization": gettext_noop(
        "Ask the mediator's operator to let our DID and the registry's send and receive forwards"
    ),
    "limits.queue": gettext_noop(
        "The registry has not been collecting its messages. Ask its operator whether it is running"
    ),
    "message.expired": gettext_noop("Check this machine's clock"),
    "req.time": gettext_noop("Check this machine's clock"),
    "message.unpack": gettext_noop("Check that our published DID document has our keys"),
    "trust": gettext_noop("Check that our published DID document has our keys, and that our DID is admitted"),
    "did": gettext_noop("Check that our DID document is published"),
}
# The descriptors of transient problems.
_TRANSIENT = ("me.", "xfer.", "limits.", "req.time.", "message.expired.")


class Failed(Exception):
    """The current step has failed. The text says why."""

    def __init__(self, why: str, *, permanent: bool = False, reply: Reply | None = None) -> None:
        super().__init__(why)
        self.permanent, self.reply = permanent, reply


def refusal(reply: Reply) -> Failed:
    return Failed(reply.error or reply.problem, permanent=reply.status in {401, 403, 404, 410}, reply=reply)


def reported(report: Mapping[str, Any], reply: Reply | None = None) -> Failed:
    """The failure that the body of a DIDComm problem report describes."""
    code, arguments = one_line(str(report.get("code")), 80), report.get("args")
    values = {str(at): value for at, value in enumerate(arguments, 1)} if isinstance(arguments, list) else {}
    comment = one_line(str(report.get("comment") or gettext_noop("It reported a problem")))
    comment = one_line(re.sub(r"\{(\d+)\}", lambda found: str(values.get(found[1], "?"))[:80], comment), 160)
    # A code is a sorter, a scope and then the descriptor, as in e.p.xfer.cant-use-endpoint.
    descriptor = code.split(".", 2)[-1] + "."
    advice = [text for start, text in _ADVICE.items() if descriptor.startswith(f"{start}.")][:1]
    said = ". ".join([f"{comment.rstrip('.')} ({code})", *advice])
    is_server_error = reply is not None and (reply.status or 0) >= 500
    return Failed(said, permanent=not (is_server_error or descriptor.startswith(_TRANSIENT)), reply=reply)


class Progress:
    def __init__(self, timeout: float) -> None:
        self.timeout, self._started_at = timeout, clock.now()
        self._started = time.monotonic()
        # The steps that have begun, each as a phrase such as "Logging in to the mediator". The last is the current one.
        self.steps: list[str] = []
        # Whether the request may have left for the registry.
        self.is_sent = False
        self.last_reply = Reply(url="")

    @property
    def elapsed(self) -> float:
        # Leases follow `clock`, so it must be able to end the wait. The monotonic clock covers its being set back.
        return max((clock.now() - self._started_at).total_seconds(), time.monotonic() - self._started)

    @property
    def remaining(self) -> float:
        return self.timeout - self.elapsed

    def begin(self, step: str) -> None:
        # It may quote a DID from another party's document.
        self.steps.append(one_line(step))

    def named(self, url: str) -> Endpoint:
        """The endpoint for a URL that a DID or its document names. It is guarded, and has none of our credentials."""
        try:
            return Endpoint(url=urls.clean_url(url), guard=options().allowed_networks)
        except ValueError as error:
            raise Failed(gettext_noop("The URL that the DID names") + f" {error}", permanent=True) from None

    def request(
        self, endpoint: Endpoint, path: str = "", body: bytes | None = None, kind: str = "", limit: int = 0
    ) -> Reply:
        """GET, or POST a body of this media type, in the time that is left."""
        if (remaining := self.remaining) <= 0:
            raise Failed(
                gettext_noop("Timed out after {seconds} s", seconds=f"{self.timeout:g}"),
                reply=Reply(url=self.last_reply.url),
            )
        # Each distinct timeout has a client and connections of its own, so it is rounded.
        client = client_for(replace(endpoint, timeout=min(self.timeout, math.ceil(remaining))))
        method, headers = ("GET", {}) if body is None else ("POST", {"Content-Type": kind})
        limit = limit or envelopes.MAX_BYTES
        self.last_reply = client.request(method, path, body=body, headers=headers, limit=limit, repeatable=body is None)
        return self.last_reply

    def log_entry(self, reply: Reply | None = None) -> Reply:
        """A reply for the attempt log. The steps replace its body, which is encrypted or holds a token."""
        trail = "\n".join(f"{number}. {step}" for number, step in enumerate(self.steps, 1))
        return replace(reply or self.last_reply, seconds=self.elapsed, body=b"", excerpt=trail)
