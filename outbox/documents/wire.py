"""Requests and answers as JSON. docs/documents.md defines it."""

import base64
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any
from uuid import UUID

from outbox.documents import protocol
from outbox.documents.errors import InvalidDocument
from outbox.documents.protocol import MAX_CHARACTERS, MAX_UPDATE_BYTES, Admit, Answer, Later, Refusal, Reject, Request

# The largest update in base64, with room for an encoder that escapes its slashes.
MAX_BODY_BYTES = 2 * 1024 * 1024
MAX_POSITION = 2**53 - 1
FROM, TO = "Waybill-From", "Waybill-To"
# What a signature's id starts with. Messages to the same remote, and replies, are signed with the same secret.
REQUEST_ID, REPLY_ID = "doc_", "re_"

TYPES: dict[type, str] = {
    protocol.Hello: "hello",
    protocol.Proposal: "proposal",
    protocol.Parcel: "envelopes",
    protocol.LateAnswer: "answer",
    protocol.Seal: "seal",
}
_ANSWERS: dict[type, str] = {Admit: "admitted", Reject: "rejected", Later: "later"}
_UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_HASH = r"[0-9a-f]{64}"


def path_of(request: Request) -> str:
    return f"/v1/{TYPES[type(request)]}"


def dump(request: Request, *, sender: str, recipient: str) -> bytes:
    fields: dict[str, Any] = {"type": TYPES[type(request)], "from": sender, "to": recipient}
    for name, value in vars(request).items():
        if name == "answer":
            fields |= dump_answer(value)
        elif name == "envelopes":
            fields[name] = [vars(each) | {"update": base64.b64encode(each.update).decode()} for each in value]
        else:
            fields[name] = str(value) if isinstance(value, UUID) else value
    return json.dumps(fields).encode()


def dump_answer(answer: Answer) -> dict[str, str]:
    return {"answer": _ANSWERS[type(answer)], **vars(answer)}


def dump_reply(request: Request, answers: Sequence[Answer]) -> dict[str, Any]:
    if isinstance(request, protocol.Parcel):
        return {"answers": [dump_answer(each) for each in answers]}
    return dump_answer(answers[0]) if answers else {}


def load_reply(request: Request, fields: Mapping[str, Any]) -> list[Answer]:
    """A reason that is too long is cut: the rejection still counts, and the envelope is not sent again."""
    if isinstance(request, protocol.Parcel):
        return [_answer(each) for each in _objects(fields, "answers", len(request.envelopes))]
    return [_answer(fields)] if isinstance(request, protocol.Proposal) else []


def load_object(body: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(body.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise Refusal("malformed", "The body must be a JSON object, in UTF-8.")
    return fields


def load(kind: str, fields: Mapping[str, Any]) -> Request:
    """A request whose sender has been verified. Fields that we do not know are ignored."""
    if fields.get("type") != kind:
        raise _malformed("type", f"{kind!r}, as in the path")
    if kind == "hello":
        return protocol.Hello()
    session = UUID(_text(fields, "session", _UUID, "a UUID in lower case"))
    if kind == "seal":
        return protocol.Seal(session=session)
    document = UUID(_text(fields, "document", _UUID, "a UUID in lower case"))
    if kind == "proposal":
        try:
            return protocol.Proposal(
                session=session, document=document, title=protocol.clean_title(fields.get("title"))
            )
        except InvalidDocument as error:
            raise Refusal("malformed", str(error)) from None
    if kind == "envelopes":
        envelopes = tuple(map(_envelope, _objects(fields, "envelopes", protocol.MAX_PARCEL)))
        return protocol.Parcel(session=session, document=document, envelopes=envelopes)
    if isinstance(answer := _answer(fields), Later):
        raise _malformed("answer", "'admitted' or 'rejected'")
    if isinstance(answer, Reject) and len(fields.get("reason") or "") > MAX_CHARACTERS:
        raise _malformed("reason", f"up to {MAX_CHARACTERS} characters")
    return protocol.LateAnswer(session=session, document=document, answer=answer, **_position_and_hash(fields))


def _envelope(fields: Mapping[str, Any]) -> protocol.Update:
    previous = _text(fields, "previous", f"({_HASH})?", "64 hex digits in lower case, or empty")
    return protocol.Update(previous=previous, update=_update(fields.get("update")), **_position_and_hash(fields))


def _position_and_hash(fields: Mapping[str, Any]) -> dict[str, Any]:
    position = fields.get("position")
    if type(position) is not int or not 1 <= position <= MAX_POSITION:
        raise _malformed("position", "a whole number from 1")
    return {"position": position, "hash": _text(fields, "hash", _HASH, "64 hex digits in lower case")}


def _answer(fields: Mapping[str, Any]) -> Answer:
    answer, reason = fields.get("answer"), fields.get("reason")
    if answer not in _ANSWERS.values():
        raise _malformed("answer", "'admitted', 'rejected' or 'later'")
    if answer != "rejected":
        return Admit() if answer == "admitted" else Later()
    if not isinstance(reason, str | None):
        raise _malformed("reason", "text")
    return Reject(reason or "")


def _objects(fields: Mapping[str, Any], name: str, most: int) -> list[dict[str, Any]]:
    value = fields.get(name)
    if not (isinstance(value, list) and 0 < len(value) <= most and all(isinstance(each, dict) for each in value)):
        raise _malformed(name, f"a list of 1 to {most} objects")
    return value


def _text(fields: Mapping[str, Any], name: str, pattern: str, wanted: str) -> str:
    value = fields.get(name)
    if not (isinstance(value, str) and re.fullmatch(pattern, value)):
        raise _malformed(name, wanted)
    return value


def _update(value: Any) -> bytes:
    try:
        update = base64.b64decode(value, validate=True)
    except (TypeError, ValueError):
        raise _malformed("update", "base64") from None
    if len(update) > MAX_UPDATE_BYTES:
        raise Refusal("too_large", f"An update may have up to {MAX_UPDATE_BYTES:,} bytes.")
    return update


def _malformed(name: str, wanted: str) -> Refusal:
    return Refusal("malformed", f"{name!r} must be {wanted}.")
