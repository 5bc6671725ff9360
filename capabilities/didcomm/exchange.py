"""One request to the registry and its reply, directly or through a mediator."""

import contextlib
import json
import time
from functools import partial
from typing import Any

from capabilities import wire
from capabilities.didcomm import envelopes, identity, resolver
from capabilities.didcomm.dids import Party, did_of
from capabilities.didcomm.envelopes import ENVELOPE, Message, Unusable
from capabilities.didcomm.mediator import Mediator
from capabilities.didcomm.progress import Failed, Progress, refusal, reported
from capabilities.registry import short
from capabilities.transport import Exchange
from outbox.core import log
from outbox.core.english import gettext_noop
from outbox.core.leases import LEASE_MARGIN
from outbox.models import Remote
from outbox.transport import urls
from outbox.transport.endpoint import Endpoint
from outbox.transport.reply import BadReply, Cause, Reply

# Seconds between two requests for the reply. The pause doubles each time, up to the longest.
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 1.0


class Request:
    def __init__(self, remote: Remote, document: dict[str, Any]) -> None:
        self._remote, self._document, self._ours = remote, document, identity.party()
        self._progress = Progress(remote.config.timeout)

    def send(self) -> Exchange:
        progress = self._progress
        try:
            return self._send()
        except Unusable as error:
            failure = Failed(gettext_noop("It cannot be encrypted, because {error}", error=error), permanent=True)
        except Failed as error:
            failure = error
        # The cause may be a key or an address that has changed.
        resolver.forget()
        return Exchange(
            problem=gettext_noop("{step} failed: {error}", step=progress.steps[-1], error=failure),
            permanent=failure.permanent,
            reply=progress.log_entry(failure.reply),
            is_outage=failure.reply is not None and failure.reply.is_outage,
            unsure=progress.is_sent,
        )

    def _send(self) -> Exchange:
        progress = self._progress
        progress.begin(gettext_noop("Resolving the registry's DID {did}", did=short(self._document["recipient"])))
        registry = resolver.resolve(self._document["recipient"], progress)
        if not registry.mediators:
            return self._send_directly(registry)
        progress.begin(gettext_noop("Resolving the mediator's DID {did}", did=short(registry.mediators[0])))
        party = resolver.resolve(registry.mediators[0], progress)
        if len({*registry.mediators, *party.mediators}) > 1:
            raise Failed(
                gettext_noop("The registry is behind more than one mediator, which is not supported"), permanent=True
            )
        # The registry's document must not choose where the mediator's token is sent.
        naming = [party] if party.login else [registry, party]
        url = next((each.endpoint for each in naming if each.endpoint.lower().startswith("http")), "")
        mediator_for = partial(Mediator, party, progress.named(url) if url else self._own_endpoint(), self._ours)
        mediator = mediator_for(progress)
        if mediator.needs_login:
            progress.begin(gettext_noop("Logging in to the mediator"))
            mediator.log_in()
        progress.begin(gettext_noop("Forwarding the request through the mediator"))
        try:
            mediator.forward(self._pack(registry), registry.did)
        except Failed as failure:
            progress.is_sent = _may_have_arrived(failure.reply)
            raise
        progress.is_sent = True
        progress.begin(gettext_noop("Collecting the registry's reply from the mediator"))
        message, ids = self._wait(mediator, registry)

        def acknowledge() -> None:
            # If this fails, a later request deletes the reply.
            with contextlib.suppress(Failed):
                mediator_for(Progress(progress.timeout)).acknowledge(ids)

        return self._answer(message, acknowledge=acknowledge)

    def _send_directly(self, registry: Party) -> Exchange:
        progress = self._progress
        progress.begin(gettext_noop("Posting the request to the registry"))
        body = json.dumps(self._pack(registry, return_route="all")).encode()
        reply = progress.request(self._own_endpoint(), "", body, envelopes.MEDIA_TYPE)
        progress.is_sent = _may_have_arrived(reply)
        if not reply.ok or reply.problem:
            raise refusal(reply)
        progress.begin(gettext_noop("Reading the registry's reply"))
        try:
            message = envelopes.unpack(reply.json(), self._ours, registry)
        except BadReply:
            raise Failed(
                gettext_noop("It answered HTTP {status} with no DIDComm message", status=reply.status)
            ) from None
        except Unusable as error:
            raise Failed(gettext_noop("The reply was ignored, because {error}", error=error)) from None
        if _thread_of(message) != self._document["id"]:
            raise Failed(gettext_noop("The reply was ignored, because it is not in the request's thread"))
        return self._answer(message)

    def _pack(self, registry: Party, **headers: Any) -> dict[str, Any]:
        return envelopes.pack(ENVELOPE, self._document, self._ours, registry, thid=self._document["id"], **headers)

    def _own_endpoint(self) -> Endpoint:
        endpoint = self._remote.get_endpoint()
        if not urls.is_http(endpoint.url):
            raise Failed(
                gettext_noop("The URL of the remote {name} is not http(s)", name=repr(self._remote.name)),
                permanent=True,
            )
        return endpoint

    def _wait(self, mediator: Mediator, registry: Party) -> tuple[Message, list[str]]:
        """Ask the mediator until it has the reply. Returns the reply, and the ids of its copies."""
        inbox, pause = _Inbox(self._ours, registry, self._progress.timeout), FIRST_PAUSE
        failure: Failed | None = None
        has_answered = False
        while self._progress.remaining > 0:
            try:
                inbox.read(mediator.collect())
                failure, has_answered = None, True
                if unwanted := inbox.unwanted(is_full=len(inbox.messages) >= mediator.limit):
                    with contextlib.suppress(Failed):
                        mediator.acknowledge(unwanted)
                found = inbox.in_thread(self._document["id"])
                if answers := [message for message in found.values() if not _is_warning(message)]:
                    # If the request arrived twice, a problem report may be about the second copy.
                    return min(answers, key=lambda message: message["type"] != ENVELOPE), list(found)
            except Failed as error:
                if error.permanent or (error.reply and (error.reply.retry_after or error.reply.cause is Cause.LOCAL)):
                    raise
                # A request that our own deadline cut short says nothing of the mediator.
                if self._progress.remaining > 0 or not has_answered:
                    failure = error
            time.sleep(max(min(pause, self._progress.remaining), 0))
            pause = min(2 * pause, LONGEST_PAUSE)
        ignored = (
            ". " + gettext_noop("A message was ignored, because {error}", error=inbox.ignored) if inbox.ignored else ""
        )
        said = gettext_noop(
            "None came in {seconds} s. The registry may be down, or unable to send to our DID",
            seconds=f"{self._progress.timeout:g}",
        )
        raise failure or Failed(said + ignored, reply=Reply(url=self._progress.last_reply.url))

    def _answer(self, message: Message, **more: Any) -> Exchange:
        reply = self._progress.log_entry()
        if message["type"] == ENVELOPE:
            return Exchange(document=message["body"], reply=reply, **more)
        failure = reported(message["body"])
        problem = gettext_noop("The registry reported a problem: {error}", error=failure)
        return Exchange(problem=problem, permanent=failure.permanent, reply=reply, is_outage=False, unsure=True, **more)


class _Inbox:
    """Our DID's messages at the mediator. Every worker sees them all, so each must leave the others' replies."""

    def __init__(self, ours: Party, registry: Party, timeout: float) -> None:
        self._ours, self._registry, self._timeout = ours, registry, timeout
        # By their ids. One that is not from the registry is empty.
        self.messages: dict[str, Message] = {}
        # Why the last of those was not trusted.
        self.ignored = ""

    def read(self, attachments: dict[str, Any]) -> None:
        known = self.messages
        self.messages = {name: known[name] if name in known else self._open(each) for name, each in attachments.items()}

    def _open(self, attachment: Any) -> Message:
        try:
            return envelopes.unpack(envelopes.attached(attachment), self._ours, self._registry)
        except Unusable as error:
            self.ignored = str(error)
            return {}

    def in_thread(self, thread: str) -> dict[str, Message]:
        return {name: message for name, message in self.messages.items() if _thread_of(message) == thread}

    def unwanted(self, *, is_full: bool) -> list[str]:
        """Replies that nobody waits for any more.

        Other messages may be for another program with our DID. They are given up only when they fill a delivery,
        because a mediator delivers the oldest first, and no reply could get past them.
        """
        ages = {name: wire.age_of(_thread_of(message)) for name, message in self.messages.items()}
        # A lease covers two requests at most. An age is negative if the clock has been set back since.
        late = [name for name, age in ages.items() if age is not None and abs(age) > 2 * self._timeout + LEASE_MARGIN]
        if late or not is_full:
            return late
        if foreign := [name for name, age in ages.items() if age is None]:
            log.warning("capabilities.inbox_cleared", count=len(foreign))
        return foreign


def _thread_of(message: Message) -> str:
    """The id of the request that a message of the registry's answers, or an empty string."""
    if message.get("type") == envelopes.PROBLEM_REPORT:
        return str(message.get("pthid") or message.get("thid") or "")
    if message.get("type") != ENVELOPE or message["body"].get("issuer") not in (None, did_of(message["from"])):
        return ""
    # Either may be missing, and the binding requires that they agree.
    threads = {str(each) for each in (message.get("thid"), message["body"].get("threadId")) if each}
    return threads.pop() if len(threads) == 1 else ""


def _is_warning(message: Message) -> bool:
    """After a problem report of this sort, the registry may still carry out the request and reply."""
    return message["type"] == envelopes.PROBLEM_REPORT and str(message["body"].get("code")).startswith("w.")


def _may_have_arrived(reply: Reply | None) -> bool:
    return not (reply and reply.status and 400 <= reply.status < 500)
