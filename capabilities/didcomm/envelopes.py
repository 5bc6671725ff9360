"""DIDComm messages and their encryption. joserfc does the cryptography.

DIDComm writes a JWE as JSON, with `epk` in the protected header. joserfc puts it there only in the compact form, and
only in that form does it authenticate the header's bytes as they were sent. So each JWE is converted to that form.
"""

import base64
import hashlib
import json
import time
import uuid
from collections.abc import Mapping
from typing import Any

from joserfc import jwe
from joserfc.drafts.jwe_ecdh_1pu import register_ecdh_1pu
from joserfc.errors import JoseError

from capabilities.didcomm.dids import Key, Party, did_of
from capabilities.registry import short
from capabilities.wire import LIFETIME
from outbox.core.english import gettext_noop

MEDIA_TYPE = "application/didcomm-encrypted+json"
ENVELOPE = "https://trusttasks.org/binding/didcomm/0.1/envelope"
FORWARD = "https://didcomm.org/routing/2.0/forward"
PICKUP = "https://didcomm.org/messagepickup/3.0/"
PROBLEM_REPORT = "https://didcomm.org/report-problem/2.0/problem-report"
LOGIN = "https://affinidi.com/atm/1.0/authenticate"

AUTHCRYPT, ANONCRYPT = "ECDH-1PU+A256KW", "ECDH-ES+A256KW"
MAX_BYTES = 8 * 1024 * 1024

Message = dict[str, Any]

register_ecdh_1pu()
_ALGORITHMS = jwe.JWERegistry(algorithms=[AUTHCRYPT, ANONCRYPT, "A256CBC-HS512", "A256GCM"], strict_check_header=False)
# The header has the sender's DID twice, and a did:peer is long.
_ALGORITHMS.max_protected_header_length = 32 * 1024
_ALGORITHMS.max_ciphertext_length = MAX_BYTES


class Unusable(Exception):
    """A message cannot be packed or trusted. The text says why, as a clause."""


def b64(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def from_b64(text: str) -> bytes:
    return base64.urlsafe_b64decode(text + "==")


def pack(kind: str, body: Mapping[str, Any], sender: Party, recipient: Party, **headers: Any) -> dict[str, Any]:
    """A new message under authcrypt."""
    now = int(time.time())
    message = {
        "id": str(uuid.uuid4()),
        "typ": "application/didcomm-plain+json",
        "type": kind,
        "from": sender.did,
        "to": [recipient.did],
        "created_time": now,
        "expires_time": now + int(LIFETIME.total_seconds()),
        "body": body,
        **headers,
    }
    ours, theirs = _shared_curve(sender, recipient)
    protected = {
        "typ": MEDIA_TYPE,
        "alg": AUTHCRYPT,
        "enc": "A256CBC-HS512",
        "skid": ours,
        "apu": b64(ours.encode()),
        "apv": b64(hashlib.sha256(theirs.encode()).digest()),
    }
    try:
        compact = jwe.encrypt_compact(
            protected, json.dumps(message), recipient.keys[theirs], registry=_ALGORITHMS, sender_key=sender.keys[ours]
        )
    except (JoseError, ValueError):
        raise Unusable(gettext_noop("the key of {did} is not valid", did=short(recipient.did))) from None
    header, key, iv, ciphertext, tag = compact.split(".")
    recipients = [{"header": {"kid": theirs}, "encrypted_key": key}]
    return {"protected": header, "recipients": recipients, "iv": iv, "ciphertext": ciphertext, "tag": tag}


def _shared_curve(sender: Party, recipient: Party) -> tuple[str, str]:
    for ours, our_key in sender.keys.items():
        for theirs, their_key in recipient.keys.items():
            if our_key.curve_name == their_key.curve_name:
                return ours, theirs
    offered, own = (
        " and ".join(sorted({key.curve_name for key in each.keys.values()})) for each in (recipient, sender)
    )
    if not offered:
        raise Unusable(
            gettext_noop("{did} has no key-agreement key of a type that we can use", did=short(recipient.did))
        )
    raise Unusable(
        gettext_noop(
            "our key is {own}, and {did} has only {offered}. See `capabilities keygen --agreement`",
            own=own,
            did=short(recipient.did),
            offered=offered,
        )
    )


def unpack(envelope: Any, recipient: Party, sender: Party) -> Message:
    """The message in an envelope, if `sender` encrypted it for `recipient` under authcrypt."""
    message, is_authentic = decrypt(envelope, recipient.keys, sender.keys)
    if not is_authentic and "ciphertext" in message:
        # A sender may hide its name by wrapping the envelope in an anonymous one.
        message, is_authentic = decrypt(message, recipient.keys, sender.keys)
    if not is_authentic:
        raise Unusable(gettext_noop("it is anonymous"))
    if "payload" in message and "type" not in message:
        # It is signed too. The envelope has already proved who sent it, so nothing depends on the signature.
        message = _parse(message["payload"])
    addressees = message.get("to") or [recipient.did]
    if did_of(str(message.get("from"))) != sender.did:
        raise Unusable(gettext_noop("it names another sender than the one that encrypted it"))
    if not (isinstance(addressees, list) and recipient.did in (did_of(str(each)) for each in addressees)):
        raise Unusable(gettext_noop("it is addressed to another DID"))
    if not isinstance(message.setdefault("body", {}), dict):
        raise Unusable(gettext_noop("its body is not an object"))
    return message


def decrypt(envelope: Any, ours: Mapping[str, Key], theirs: Mapping[str, Key]) -> tuple[Message, bool]:
    """Remove one layer of encryption. Returns what is inside, and whether one of `theirs` authenticated it."""
    try:
        header = header_of(envelope)
        entry = next((each for each in envelope["recipients"] if each["header"]["kid"] in ours), None)
        if entry is None:
            raise Unusable(gettext_noop("it is not encrypted for our key"))
        sender_key = None
        if header["alg"] == AUTHCRYPT and (sender_key := theirs.get(sender_of(envelope))) is None:
            raise Unusable(gettext_noop("it is from another DID, or from a key that the DID's document does not have"))
        parts = [envelope["protected"], entry["encrypted_key"], envelope["iv"], envelope["ciphertext"], envelope["tag"]]
        key = ours[entry["header"]["kid"]]
        opened = jwe.decrypt_compact(".".join(parts), key, registry=_ALGORITHMS, sender_key=sender_key)
    except JoseError as error:
        raise Unusable(gettext_noop("it cannot be decrypted ({error})", error=error.error)) from None
    except (AssertionError, AttributeError, KeyError, TypeError, ValueError):
        raise Unusable(gettext_noop("it is not a valid encrypted DIDComm message")) from None
    return _parse(opened.plaintext), sender_key is not None


def header_of(envelope: Mapping[str, Any]) -> Message:
    return _parse(envelope["protected"])


def sender_of(envelope: Mapping[str, Any]) -> str:
    """The id of the key that an envelope claims to be from."""
    header = header_of(envelope)
    return str(header.get("skid") or from_b64(header.get("apu", "")).decode())


def attached(attachment: Any) -> Message:
    """The envelope in an attachment of a `forward` or a `delivery`."""
    match attachment:
        case {"data": {"json": dict(envelope)}}:
            return envelope
        case {"data": {"base64": str(text)}}:
            return _parse(text)
    raise Unusable(gettext_noop("it is not an encrypted DIDComm message"))


def _parse(data: Any) -> Message:
    """A JSON object from bytes, or from text in base64url."""
    try:
        value = json.loads(from_b64(data) if isinstance(data, str) else data)
    except (RecursionError, TypeError, ValueError):
        value = None
    if not isinstance(value, dict):
        raise Unusable(gettext_noop("it is not a JSON object"))
    return value
