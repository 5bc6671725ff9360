"""Resolving did:key, did:peer:2, did:web and did:webvh."""

import re
from datetime import datetime, timedelta
from typing import Any
from urllib.parse import unquote

from capabilities.didcomm import dids
from capabilities.didcomm.progress import Failed, Progress, refusal
from capabilities.options import MAX_DID_LENGTH
from outbox.core import clock
from outbox.core.english import gettext_noop
from outbox.transport import urls
from outbox.transport.reply import BadReply, Reply

KEPT_FOR = timedelta(minutes=5)
MAX_DOCUMENT_BYTES = 128 * 1024
MAX_LOG_BYTES = 1024 * 1024

_cache: dict[str, tuple[dids.Party, datetime]] = {}


def forget() -> None:
    _cache.clear()


def resolve(did: str, progress: Progress) -> dids.Party:
    party, until = _cache.get(did, (None, clock.now()))
    if party is None or until <= clock.now():
        party = dids.party_of(document_of(did, progress))
        _cache[did] = (party, clock.now() + KEPT_FOR)
    return party


def document_of(did: str, progress: Progress) -> dict[str, Any]:
    if len(did) > MAX_DID_LENGTH:
        raise Failed(gettext_noop("It is longer than {limit} characters", limit=f"{MAX_DID_LENGTH:,}"), permanent=True)
    try:
        document = dids.local_document(did) or _published(did, progress)
    except (BadReply, ValueError) as error:
        raise Failed(gettext_noop("It is not valid: {error}", error=error), permanent=True) from None
    if not (isinstance(document, dict) and document.get("id") == did):
        raise Failed(gettext_noop("The document at its address is not that DID's"), permanent=True)
    return document


def _published(did: str, progress: Progress) -> Any:
    match did.split(":"):
        case ["did", "web", host, *path]:
            return _get(f"{_folder(host, path)}/did.json", MAX_DOCUMENT_BYTES, progress).json()
        case ["did", "webvh", _scid, host, *path]:
            # Its library is slow to import.
            from capabilities.didcomm import webvh

            folder = _folder(host, path)
            return webvh.resolve(did, lambda name: _get(f"{folder}/{name}", MAX_LOG_BYTES, progress).body)
    raise Failed(gettext_noop("Only did:key, did:peer:2, did:web and did:webvh can be resolved"), permanent=True)


def _folder(host: str, path: list[str]) -> str:
    if not re.fullmatch(r"[\w.-]+(:\d+)?", unquote(host), re.ASCII):
        raise ValueError(gettext_noop("its host is malformed"))
    if not all(re.fullmatch(r"[\w.%-]+", part, re.ASCII) for part in path):
        raise ValueError(gettext_noop("its path is malformed"))
    return f"https://{unquote(host)}" + urls.clean_path("/" + "/".join(path or [".well-known"]))


def _get(url: str, limit: int, progress: Progress) -> Reply:
    origin = "/".join(url.split("/")[:3])
    reply = progress.request(progress.named(origin), url.removeprefix(origin), limit=limit)
    if not reply.ok or reply.problem:
        failure = refusal(reply)
        raise Failed(f"{url}: {failure}", permanent=failure.permanent, reply=reply)
    return reply
