"""Keeping the properties that people and programs have set on a WebDAV file.

A MOVE onto a file deletes its properties with it, so they are first set on the upload that will replace it.
"""

from urllib.parse import unquote
from xml.etree.ElementTree import Element, SubElement, tostring

from outbox.core.english import gettext_noop
from outbox.core.text import one_line
from outbox.files.backends import dav, multistatus
from outbox.files.backends.base import Entry, Failed
from outbox.files.backends.common import name_of
from outbox.files.backends.spellings import fold

_ALL = b'<?xml version="1.0" encoding="utf-8"?><propfind xmlns="DAV:"><allprop/></propfind>'
# How a server says that it has no such request, or that a property is its own to compute.
_UNSUPPORTED = {400, 403, 405, 409, 501}
# Windows keeps the times of the content in these.
_TIMES = "{urn:schemas-microsoft-com:}Win32Last"


def read(server: dav.Server, path: str) -> tuple[Entry | None, list[Element]]:
    """What is at a path, if the server says, and those of its properties that a new revision should have too."""
    with server.request("PROPFIND", path, _ALL, {"Depth": "0", **dav.XML}) as response:
        if response.status_code in {404, *_UNSUPPORTED, *dav.REDIRECTS}:
            return None, []
        dav.expect(response.status_code, {207}, "PROPFIND", path)
        for found in multistatus.responses(dav.reader(response)):
            if given := [element for status, element in multistatus.properties(found) if status == 200]:
                return multistatus.entry_of("", found), [each for each in given if _was_set(each, name_of(path))]
    return None, []


def _was_set(element: Element, name: str) -> bool:
    if element.tag == "{DAV:}displayname":
        return fold(unquote(element.text or name)) != fold(unquote(name))
    if element.tag == "{DAV:}getcontentlanguage":
        return bool(element.text)
    if element.tag == "{http://apache.org/dav/props/}executable":
        return element.text == "T"
    return not element.tag.startswith(("{DAV:}", _TIMES))


def write(server: dav.Server, upload: str, wanted: list[Element], path: str) -> None:
    """Set them on the upload for `path`, except those that the server does not let clients set."""
    what = "PROPPATCH to keep the properties of"
    while wanted:
        with server.request("PROPPATCH", upload, _update(wanted, path), dav.XML) as response:
            if response.status_code in {200, 204, *_UNSUPPORTED}:
                return
            dav.expect(response.status_code, {207}, what, path)
            statuses = {
                element.tag: status
                for each in multistatus.responses(dav.reader(response))
                for status, element in multistatus.properties(each)
                if status != 200
            }
        if not statuses:
            return
        # A PROPPATCH is all or nothing: 424 marks those that failed only because another did.
        rest = [element for element in wanted if statuses.get(element.tag) not in _UNSUPPORTED]
        if len(rest) == len(wanted):
            raise dav.failure(max(statuses.values(), key=lambda status: status != 424), what, path)
        wanted = rest


def _update(wanted: list[Element], path: str) -> bytes:
    update = Element("{DAV:}propertyupdate")
    SubElement(SubElement(update, "{DAV:}set"), "{DAV:}prop").extend(wanted)
    try:
        return b'<?xml version="1.0" encoding="utf-8"?>' + tostring(update, encoding="unicode").encode()
    except RecursionError:
        raise Failed(
            one_line(gettext_noop("A property of {path} is nested too deeply to be kept", path=repr(path)))
        ) from None
