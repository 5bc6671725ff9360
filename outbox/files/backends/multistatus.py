"""Reading WebDAV's answer to PROPFIND, an entry at a time."""

import codecs
import contextlib
import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from urllib.parse import quote, unquote
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse

from outbox.core.english import gettext_noop
from outbox.files.backends.base import Entry, Failed, Offline
from outbox.files.backends.common import is_name, version_of
from outbox.files.backends.spellings import fold

MAX_BYTES = 256 * 1024 * 1024
MAX_ENTRY_BYTES = 1024 * 1024

PROPFIND_BODY = (
    b'<?xml version="1.0" encoding="utf-8"?><propfind xmlns="DAV:"><prop>'
    b"<resourcetype/><getcontentlength/><getetag/><getlastmodified/></prop></propfind>"
)
_ORIGIN = re.compile(r"https?://[^/]*", re.IGNORECASE)
_FORBIDDEN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\udc80-\udcff\ufffe\uffff]")
_OTHER_ENCODING = re.compile(rb"[\xfe\xff]|<\?xml[^>]*encoding=[\"'](?!utf-8)", re.IGNORECASE)


def entries(read: Callable[[int], bytes], url: str) -> Iterator[tuple[bool, Entry]]:
    """Yield `(is_child, entry)` for the resource at the URL, and for each of its children."""
    here = _names(url, url)
    folded = _fold(here)
    for response in responses(read):
        names = _names(response.findtext("{DAV:}href") or "", url)
        inside = len(names) == len(here) + 1
        outer = names[:-1] if inside else names
        if outer != here and _fold(outer) != folded:
            raise Failed(
                gettext_noop("The server answers about another path than was asked. Does a proxy rewrite the path?")
            )
        if _status(response) == 404 or (inside and not is_name(names[-1])):
            continue
        yield inside, entry_of(names[-1] if inside else "", response)


def _repaired(read: Callable[[int], bytes]) -> Callable[[int], bytes]:
    """Percent-encode what XML forbids. nginx and WsgiDAV put any file's name in `displayname` as it is."""
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    is_utf8: bool | None = None

    def repaired(count: int) -> bytes:
        nonlocal is_utf8
        while True:
            block = read(count)
            if is_utf8 is None:
                is_utf8 = not _OTHER_ENCODING.match(block)
            if not is_utf8:
                return block
            if (text := decoder.decode(block, final=not block)) or not block:
                return _FORBIDDEN.sub(lambda found: quote(found[0], errors="surrogateescape"), text).encode()

    return repaired


class _LimitedReader:
    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read
        self._total = 0
        self.in_entry = 0

    def read(self, count: int = -1, /) -> bytes:
        block = self._read(count)
        self._total += len(block)
        self.in_entry += len(block)
        if self._total > MAX_BYTES:
            raise Failed(gettext_noop("The listing is longer than {limit} bytes", limit=f"{MAX_BYTES:,}"))
        if self.in_entry > MAX_ENTRY_BYTES:
            raise Failed(
                gettext_noop("An entry of the listing is longer than {limit} bytes", limit=f"{MAX_ENTRY_BYTES:,}")
            )
        return block


def responses(read: Callable[[int], bytes]) -> Iterator[Element]:
    body = _LimitedReader(_repaired(read))
    try:
        events = iterparse(body, events=("start", "end"), forbid_dtd=True)
        root = next(events)[1]
        if root.tag != "{DAV:}multistatus":
            raise Offline(gettext_noop("The reply is not a WebDAV listing"))
        for event, element in events:
            if event == "end" and element.tag == "{DAV:}response":
                yield element
                root.clear()
                body.in_entry = 0
    except (ParseError, DefusedXmlException, LookupError) as error:
        cause = error if isinstance(error, ParseError) else gettext_noop("it declares a DTD or an unknown encoding")
        raise Failed(gettext_noop("The listing is not well-formed XML: {error}", error=cause)) from None


def _names(href: str, url: str) -> list[str]:
    """Split an href into names. urlsplit would not do: some servers leave '#', '?' and a final space unescaped."""
    href = href.strip() if "\n" in href else href
    if origin := _ORIGIN.match(href):
        href = href[origin.end() :]
    elif not href.startswith("/"):
        return _names(f"{url.rpartition('/')[0]}/{href}" if href else url, url)
    names: list[str] = []
    for name in href.split("/"):
        if name == "..":
            del names[-1:]
        elif name not in {"", "."}:
            names.append(unquote(name, errors="surrogateescape"))
    return names


def _fold(names: list[str]) -> list[str]:
    return [fold(name) for name in names]


def _status(element: Element) -> int:
    found = re.match(r"\s*\S+\s+([0-9]{3})\b", element.findtext("{DAV:}status") or "")
    return int(found[1]) if found else 0


def properties(response: Element) -> list[tuple[int, Element]]:
    """Each property in a response, as `(status, element)`."""
    parts = response.findall("{DAV:}propstat")
    return [(_status(part), prop) for part in parts for group in part.findall("{DAV:}prop") for prop in group]


def entry_of(name: str, response: Element) -> Entry:
    found = {prop.tag.removeprefix("{DAV:}"): prop for status, prop in properties(response) if status == 200}
    if not found and not name:
        raise Failed(gettext_noop("The server returned no properties for the path"))
    texts = {tag: (prop.text or "").strip() for tag, prop in found.items()}
    modified_at = _time(texts.get("getlastmodified", ""))
    if "resourcetype" in found and found["resourcetype"].find("{DAV:}collection") is not None:
        return Entry(name=name, is_folder=True, modified_at=modified_at)
    length = texts.get("getcontentlength", "")
    size = int(length) if re.fullmatch(r"[0-9]{1,18}", length) else 0
    version = version_of(texts.get("getetag", "")) or f"{size}@{modified_at.timestamp() if modified_at else 0:.0f}"
    return Entry(name=name, size=size, version=version, modified_at=modified_at)


def _time(text: str) -> datetime | None:
    with contextlib.suppress(ValueError, OverflowError):
        moment = parsedate_to_datetime(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)
    return None
