"""A client of a mediator: routing 2.0, message pickup 3.0, and the login that Affinidi's mediator requires."""

import contextlib
import json
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from capabilities.didcomm import envelopes
from capabilities.didcomm.dids import Party
from capabilities.didcomm.envelopes import MEDIA_TYPE, PICKUP, Message
from capabilities.didcomm.progress import Failed, Progress, refusal, reported
from outbox.core.english import gettext_noop
from outbox.transport.endpoint import Endpoint
from outbox.transport.reply import BadReply, Reply

# The most messages that Affinidi's mediator delivers at once.
BATCH = 100

# Access tokens, by the URL that issued them and our DID. Each is used until the mediator refuses it.
_tokens: dict[tuple[str, str], str] = {}


class Mediator:
    def __init__(self, party: Party, endpoint: Endpoint, ours: Party, progress: Progress) -> None:
        self._party, self._endpoint, self._ours, self._progress = party, endpoint, ours, progress
        self._session = (party.login, ours.did)
        # How many messages each delivery is asked for.
        self.limit = BATCH

    @property
    def needs_login(self) -> bool:
        return bool(self._party.login) and self._session not in _tokens

    def log_in(self) -> None:
        endpoint = self._progress.named(self._party.login)

        def post(path: str, body: Mapping[str, Any]) -> Any:
            return _content(self._progress.request(endpoint, path, json.dumps(body).encode(), "application/json"))

        match post("/challenge", {"did": self._ours.did}):
            case {"sessionId": str(session), "data": {"challenge": str(challenge)}}:
                answer = {"challenge": challenge, "session_id": session}
            case _:
                raise Failed(gettext_noop("The mediator sent no challenge"))
        match post("", envelopes.pack(envelopes.LOGIN, answer, self._ours, self._party)):
            case {"data": {"access_token": str(token)}} if re.fullmatch(r"[!-~]{1,16000}", token):
                _tokens[self._session] = token
            case _:
                raise Failed(gettext_noop("The mediator sent no access token"))

    def forward(self, envelope: Mapping[str, Any], to: str) -> None:
        attachments = [{"id": str(uuid.uuid4()), "data": {"json": envelope}}]
        self._send(envelopes.FORWARD, {"next": to}, attachments=attachments)

    def collect(self) -> dict[str, Any]:
        """The oldest messages that wait for us, as attachments by their ids. They stay until they are acknowledged."""
        body = {"recipient_did": self._ours.did, "limit": self.limit}
        try:
            message = self._send(f"{PICKUP}delivery-request", body, return_route="all")
        except Failed as failure:
            if failure.reply and len(failure.reply.body) == envelopes.MAX_BYTES:
                self.limit = 1
            raise
        match message:
            case {"type": kind, "attachments": list(found)} if kind == f"{PICKUP}delivery":
                return {
                    each["id"]: each for each in found if isinstance(each, dict) and isinstance(each.get("id"), str)
                }
            case {"type": kind} if kind in (f"{PICKUP}status", f"{PICKUP}delivery"):
                return {}
        raise Failed(
            gettext_noop("The mediator does not answer message pickup 3.0 in its HTTP response"), permanent=True
        )

    def acknowledge(self, ids: Sequence[str]) -> None:
        """Let the mediator delete these messages."""
        self._send(f"{PICKUP}messages-received", {"message_id_list": list(ids)}, return_route="all")

    def _send(self, kind: str, body: Mapping[str, Any], **headers: Any) -> Message | None:
        """Returns the message that the mediator answers with, if any."""
        data = json.dumps(envelopes.pack(kind, body, self._ours, self._party, **headers)).encode()
        reply = self._post(data)
        if reply.status == 401 and self._party.login:
            self.log_in()
            reply = self._post(data)
        match content := _content(reply):
            case {"data": {"Ephemeral": str(text)}}:
                content = _loads(text)
        if not (isinstance(content, dict) and "ciphertext" in content):
            return None
        try:
            message = envelopes.unpack(content, self._ours, self._party)
        except envelopes.Unusable as error:
            raise Failed(gettext_noop("The mediator's answer was ignored, because {error}", error=error)) from None
        if message.get("type") == envelopes.PROBLEM_REPORT:
            raise reported(message["body"], reply)
        return message

    def _post(self, data: bytes) -> Reply:
        if not self._party.login:
            return self._progress.request(self._endpoint, "", data, MEDIA_TYPE)
        endpoint = replace(self._endpoint, token=_tokens.get(self._session, ""))
        path = "" if endpoint.url.rstrip("/").endswith("/inbound") else "/inbound"
        return self._progress.request(endpoint, path, data, MEDIA_TYPE)


def _content(reply: Reply) -> Any:
    """The JSON of a successful reply, or None if it has none."""
    content = None
    with contextlib.suppress(BadReply):
        content = reply.json()
    if reply.ok and not reply.problem:
        return content
    # Affinidi's mediator puts a problem report in the message of its error.
    report = _loads(content.get("message")) if isinstance(content, dict) else None
    raise reported(report, reply) if isinstance(report, dict) and "code" in report else refusal(reply)


def _loads(text: Any) -> Any:
    with contextlib.suppress(RecursionError, TypeError, ValueError):
        return json.loads(text)
    return None
