"""Reading WebDAV's answer to PROPFIND, an entry at a time."""

import contextlib
import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from urllib.parse import unquote
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse

from outbox.files.backends.base import Entry, Failed, Offline
from outbox.files.backends.common import is_name, version_of
from outbox.files.backends.spellings import fold

MAX_BYTES = 256 * 1024 * 1024
MAX_ENTRY_BYTES = 1024 * 1024

QUESTION = (
    b'<?xml version="1.0" encoding="utf-8"?><propfind xmlns="DAV:"><prop>'
    b"<resourcetype/><getcontentlength/><getetag/><getlastmodified/></prop></propfind>"
)
_ORIGIN = re.compile(r"https?://[^/]*", re.IGNORECASE)


def entries(read: Callable[[int], bytes], url: str) -> Iterator[tuple[bool, Entry]]:
    """What is at the URL and what is in it, each with whether it is in it."""
    here = _names(url, url)
    folded = _fold(here)
    for response in _responses(_Metered(read)):
        names = _names(response.findtext("{DAV:}href") or "", url)
        inside = len(names) == len(here) + 1
        outer = names[:-1] if inside else names
        if outer != here and _fold(outer) != folded:
            raise Failed("The server answers about another path than was asked. Does a proxy rewrite the path?")
        if _says(response, "404") or (inside and not is_name(names[-1])):
            continue
        yield inside, _entry(names[-1] if inside else "", response)


class _Metered:
    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read
        self._total = 0
        self.in_entry = 0

    def read(self, count: int = -1, /) -> bytes:
        block = self._read(count)
        self._total += len(block)
        self.in_entry += len(block)
        if self._total > MAX_BYTES:
            raise Failed(f"The listing is longer than {MAX_BYTES:,} bytes")
        if self.in_entry > MAX_ENTRY_BYTES:
            raise Failed(f"An entry of the listing is longer than {MAX_ENTRY_BYTES:,} bytes")
        return block


def _responses(body: _Metered) -> Iterator[Element]:
    try:
        events = iterparse(body, events=("start", "end"), forbid_dtd=True)
        root = next(events)[1]
        if root.tag != "{DAV:}multistatus":
            raise Offline("The reply is not a WebDAV listing")
        for event, element in events:
            if event == "end" and element.tag == "{DAV:}response":
                yield element
                root.clear()
                body.in_entry = 0
    except (ParseError, DefusedXmlException, LookupError) as error:
        cause = error if isinstance(error, ParseError) else "it declares a DTD or an unknown encoding"
        raise Failed(f"The listing is not well-formed XML: {cause}") from None


def _names(href: str, url: str) -> list[str]:
    """Not by urlsplit: some servers leave '#' and '?' as they are, and a name may end in a space."""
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


def _says(element: Element, status: str) -> bool:
    return (element.findtext("{DAV:}status") or "").split()[1:2] == [status]


def _entry(name: str, response: Element) -> Entry:
    given = [part for part in response.findall("{DAV:}propstat") if _says(part, "200")]
    groups = [group for part in given for group in part.findall("{DAV:}prop")]
    found = {prop.tag.removeprefix("{DAV:}"): prop for group in groups for prop in group}
    if not found and not name:
        raise Failed("The server will not say what is there")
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
