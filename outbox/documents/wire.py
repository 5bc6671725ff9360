"""Requests and answers as JSON. docs/documents.md defines it."""

import base64
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any
from uuid import UUID

from outbox.documents import protocol
from outbox.documents.errors import InvalidDocument
from outbox.documents.protocol import (
    MAX_CHARACTERS,
    MAX_PAGE,
    MAX_UPDATE_BYTES,
    Admit,
    Answer,
    Found,
    Later,
    Query,
    Refusal,
    Reject,
    Request,
)
from outbox.errors import InvalidRemote
from outbox.remotes.config import check_name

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
    protocol.Compare: "compare",
    protocol.Fetch: "fetch",
}
_ANSWERS: dict[type, str] = {Admit: "admitted", Reject: "rejected", Later: "later"}
_UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_HASH = r"[0-9a-f]{64}"


def path_of(request: Request | Query) -> str:
    return f"/v1/{TYPES[type(request)]}"


def dump(request: Request | Query, *, sender: str, recipient: str) -> bytes:
    return json.dumps({"type": TYPES[type(request)], "from": sender, "to": recipient, **plain(request)}).encode()


def plain(value: Any) -> Any:
    """A value of the protocol, for JSON. An answer's fields join those of its owner. Empty options are left out."""
    if isinstance(value, tuple | list):
        return [plain(each) for each in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if not is_dataclass(value):
        return str(value) if isinstance(value, UUID) else value
    fields = {name: plain(each) for name, each in vars(value).items() if each or name not in {"id", "proof", "newest"}}
    if isinstance(value, Answer):
        return {"answer": _ANSWERS[type(value)], **fields}
    answer = fields.pop("answer", {})
    return fields | answer


def dump_reply(request: Request, answers: Sequence[Answer]) -> dict[str, Any]:
    if isinstance(request, protocol.Parcel):
        return {"answers": plain(list(answers))}
    return dict(plain(answers[0])) if answers else {}


def load_found(query: Query, fields: Mapping[str, Any]) -> Found:
    if isinstance(query, protocol.Compare):
        summaries = tuple(map(_summary, _objects(fields, "documents", MAX_PAGE, least=0)))
        return protocol.Listing(documents=summaries, next=_number(fields, "next"))
    copies = tuple(
        protocol.Copy(envelope=_envelope(_object(each, "envelope")), answer=_answer(each))
        for each in _objects(fields, "copies", MAX_PAGE, least=0)
    )
    return protocol.Page(copies=copies, more=fields.get("more") is True, closed=fields.get("closed") is True)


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


def load(kind: str, fields: Mapping[str, Any]) -> Request | Query:
    """A request whose sender has been verified. Fields that we do not know are ignored."""
    if fields.get("type") != kind:
        raise _malformed("type", f"{kind!r}, as in the path")
    if kind == "hello":
        return protocol.Hello()
    if kind == "compare":
        newest = _summary(_object(fields, "newest")) if "newest" in fields else None
        return protocol.Compare(after=_number(fields, "after"), newest=newest)
    if kind == "fetch":
        sender, after = _node(fields, "sender"), _number(fields, "after")
        return protocol.Fetch(document=_uuid(fields, "document"), sender=sender, after=after)
    session = _uuid(fields, "session")
    if kind == "seal":
        return protocol.Seal(session=session)
    document = _uuid(fields, "document")
    if kind == "proposal":
        return protocol.Proposal(session=session, document=document, title=_title(fields), proof=_proof(fields))
    if kind == "envelopes":
        envelopes = tuple(map(_envelope, _objects(fields, "envelopes", protocol.MAX_PARCEL)))
        return protocol.Parcel(session=session, document=document, envelopes=envelopes)
    if isinstance(answer := _answer(fields), Later):
        raise _malformed("answer", "'admitted' or 'rejected'")
    if isinstance(answer, Reject) and len(fields.get("reason") or "") > MAX_CHARACTERS:
        raise _malformed("reason", f"up to {MAX_CHARACTERS} characters")
    return protocol.LateAnswer(session=session, document=document, answer=answer, **_position_and_hash(fields))


def _summary(fields: Mapping[str, Any]) -> protocol.Summary:
    values: dict[str, Any] = {name: _number(fields, name) for name in ("sent", "received", "awaiting", "undecided")}
    values |= {name: _node(fields, name) for name in ("node", "peer_node")}
    values |= {name: _proof(fields, name) for name in ("proof", "peer_proof")}
    values |= {"hash": _hash_or_empty(fields, "hash"), "id": _id(fields)}
    return protocol.Summary(document=_uuid(fields, "document"), title=_title(fields), **values)


def _envelope(fields: Mapping[str, Any]) -> protocol.Update:
    values = {"previous": _hash_or_empty(fields, "previous"), "id": _id(fields), "proof": _proof(fields)}
    return protocol.Update(update=_update(fields.get("update")), **values | _position_and_hash(fields))


def _position_and_hash(fields: Mapping[str, Any]) -> dict[str, Any]:
    position = _number(fields, "position", least=1)
    return {"position": position, "hash": _text(fields, "hash", _HASH, "64 hex digits in lower case")}


def _hash_or_empty(fields: Mapping[str, Any], name: str) -> str:
    return _text(fields, name, f"({_HASH})?", "64 hex digits in lower case, or empty")


def _uuid(fields: Mapping[str, Any], name: str) -> UUID:
    return UUID(_text(fields, name, _UUID, "a UUID in lower case"))


def _id(fields: Mapping[str, Any]) -> str:
    return _text(fields, "id", "[0-9a-f]{32}", "32 hex digits in lower case") if "id" in fields else ""


def _proof(fields: Mapping[str, Any], name: str = "proof") -> str:
    return _text(fields, name, "[!-~]{0,200}", "up to 200 visible ASCII characters") if name in fields else ""


def _number(fields: Mapping[str, Any], name: str, least: int = 0) -> int:
    number = fields.get(name)
    if type(number) is not int or not least <= number <= MAX_POSITION:
        raise _malformed(name, f"a whole number from {least}")
    return number


def _node(fields: Mapping[str, Any], name: str) -> str:
    try:
        check_name(node := _text(fields, name, ".+", "a node's name"))
    except InvalidRemote:
        raise _malformed(name, "a node's name") from None
    return node


def _title(fields: Mapping[str, Any]) -> str:
    try:
        return protocol.clean_title(fields.get("title"))
    except InvalidDocument as error:
        raise Refusal("malformed", str(error)) from None


def _answer(fields: Mapping[str, Any]) -> Answer:
    answer, reason = fields.get("answer"), fields.get("reason")
    if answer not in _ANSWERS.values():
        raise _malformed("answer", "'admitted', 'rejected' or 'later'")
    if answer != "rejected":
        return Admit(proof=_proof(fields)) if answer == "admitted" else Later()
    if not isinstance(reason, str | None):
        raise _malformed("reason", "text")
    return Reject(reason or "", proof=_proof(fields))


def _object(fields: Mapping[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(value := fields.get(name), dict):
        raise _malformed(name, "an object")
    return value


def _objects(fields: Mapping[str, Any], name: str, most: int, least: int = 1) -> list[dict[str, Any]]:
    value = fields.get(name)
    if not (isinstance(value, list) and least <= len(value) <= most and all(isinstance(each, dict) for each in value)):
        raise _malformed(name, f"a list of {least} to {most} objects")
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
