"""How a signed Trust Task reaches the registry. `CAPABILITIES['TRANSPORT']` names the class."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from outbox.core.english import gettext_noop
from outbox.models import Remote
from outbox.transport import urls
from outbox.transport.client import client_for
from outbox.transport.reply import BadReply, Reply

__all__ = ["DidcommTransport", "Exchange", "HttpsTransport", "Transport"]

PATH = "/trust-tasks"


@dataclass(frozen=True, kw_only=True)
class Exchange:
    """What a transport got back. An error document overrides `problem`, which overrides any other document."""

    document: Any = None
    # One line on why the transport does not count this as an answer.
    problem: str = ""
    # Whether that problem lasts until a person fixes it.
    permanent: bool = False
    # For the attempt log, from a transport that speaks HTTP.
    reply: Reply | None = field(default=None, repr=False)
    # Whether the problem is a sign of an outage. By default `reply` says so, or else any problem that is not permanent.
    is_outage: bool | None = None
    # Whether the registry may act on the request despite the problem. By default it may, unless that is permanent.
    unsure: bool | None = None
    # Called on a thread once the reply has been recorded, for a transport that must then confirm its receipt.
    acknowledge: Callable[[], None] | None = field(default=None, repr=False)


class Transport(Protocol):
    def exchange(self, remote: Remote, document: dict[str, Any]) -> Exchange:
        """Send one document and return within `remote.config.timeout` seconds. It runs on a thread."""


class HttpsTransport:
    """The HTTPS binding: one POST, and the reply in its response."""

    title = "HTTPS"

    def exchange(self, remote: Remote, document: dict[str, Any]) -> Exchange:
        if not urls.is_http(remote.config.url):
            return Exchange(
                problem=gettext_noop("The URL of the remote {name} is not http(s)", name=repr(remote.name)),
                permanent=True,
            )
        headers = {"Content-Type": "application/json", "Accept": "application/json"}
        reply = client_for(remote.get_endpoint()).request(
            "POST", PATH, body=json.dumps(document).encode(), headers=headers
        )
        answer, problem = None, reply.error or reply.problem
        if reply.status == 202:
            problem = gettext_noop("HTTP 202: the registry has not finished it")
        with contextlib.suppress(BadReply):
            answer = reply.json()
        return Exchange(document=answer, problem=problem, permanent=reply.status in {401, 403, 404}, reply=reply)


class DidcommTransport:
    """The DIDComm v2.1 binding, directly or through the mediator that the registry's DID document names."""

    title = "DIDComm"

    def exchange(self, remote: Remote, document: dict[str, Any]) -> Exchange:
        from capabilities.didcomm.exchange import Request

        return Request(remote, document).send()
