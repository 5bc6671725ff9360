"""Nextcloud and ownCloud 10: the names that they refuse, and their chunked upload, for revisions and large files.

There a plain MOVE onto a file deletes it with its id, shares and versions, and a PUT that is cut off can truncate it.
The MOVE that ends a chunked upload does neither: the server has all the bytes by then, and writes them into the file.
"""

import dataclasses
import re
import uuid
from collections.abc import Callable
from datetime import UTC, datetime
from urllib.parse import quote, urlsplit

from outbox.core.english import gettext_noop
from outbox.files.backends import dav, multistatus
from outbox.files.backends.base import Entry
from outbox.files.backends.common import Source, cannot_keep, name_of, not_replaceable, version_of

MAX_NAME_BYTES = 250
CHUNK_SIZE = 10 * 1024 * 1024
# After a 413 the chunks are halved, down to this size.
MIN_CHUNK_SIZE = 64 * 1024

# The server is recognised by its URL, since the Server header names only the web server or a proxy.
_DRIVE = re.compile(r"(?P<site>.*?/remote\.php)/(?:dav/files/(?P<user>[^/]+)|webdav)(?P<folder>/.*)?")
_PRINCIPAL = b'<?xml version="1.0"?><propfind xmlns="DAV:"><prop><current-user-principal/></prop></propfind>'
# Other servers use these URLs too, and have no chunked uploads.
_UNSUPPORTED = {400, 403, 404, 405, 409, 501}


def has_its_url(server: dav.Server) -> bool:
    return bool(_DRIVE.fullmatch(server.url("")))


def objection(name: str) -> str:
    """What is wrong with a name, however the server is set up, or "" if nothing is."""
    if len(name.encode()) > MAX_NAME_BYTES:
        return gettext_noop("a name of more than {limit} bytes", limit=MAX_NAME_BYTES)
    if name.lower().endswith(".part"):
        return gettext_noop("a name that ends in '.part'")
    if re.search(r"[\\\x00-\x1f]", name):
        return gettext_noop("a backslash or a control character")
    return (
        gettext_noop("a name that is empty, '.' or '..' but for spaces") if name.strip(" ") in {"", ".", ".."} else ""
    )


def upload(server: dav.Server, path: str, source: Source, ready: Callable[[], Entry | None]) -> Entry | None:
    """As `Backend.put`. Returns None, having read nothing, if the server has no chunked uploads."""
    if not (servers := _chunk_servers(server)):
        return None
    uploads, files = servers
    folder = f"waybill-{uuid.uuid4().hex}"
    status = uploads.send("MKCOL", folder).status
    if status in _UNSUPPORTED:
        return None
    dav.expect(status, {201}, "MKCOL to upload", path)
    # The server itself removes what is left, after a day.
    with uploads.discarding(folder):
        _send_chunks(uploads, folder, source, path)
        headers = {"OC-Total-Length": str(len(source))}
        if old := ready():
            headers |= {"Overwrite": "T", "If": f'{files.tag(path)} (["{old.version}"])'}
        answer = uploads.move(f"{folder}/.file", files.url(path), headers)
        if old and answer.status == 412:
            raise not_replaceable(path)
        if answer.refuses_name:
            raise cannot_keep(name_of(path))
        dav.expect(answer.status, {201, 204}, "MOVE to", path, changes=True)
    # A later PROPFIND could show someone else's write. With no ETag, a random version forces a content check.
    version = version_of(answer.headers.get("OC-ETag") or answer.headers.get("ETag") or folder)
    return Entry(name=name_of(path), size=len(source), version=version, modified_at=datetime.now(UTC))


def _send_chunks(uploads: dav.Server, folder: str, source: Source, path: str) -> None:
    """The server joins the chunks in the order of their names, so each is named by its first byte."""
    first, most = 0, CHUNK_SIZE
    while True:
        chunk = source.part(first, most)
        status = uploads.send("PUT", f"{folder}/{first:015}", chunk).status
        if status == 413 and len(chunk) > MIN_CHUNK_SIZE:
            most = len(chunk) // 2
            continue
        dav.expect(status, {200, 201, 204}, "PUT to upload", path)
        if (first := first + len(chunk)) == len(source):
            return


def _chunk_servers(server: dav.Server) -> tuple[dav.Server, dav.Server] | None:
    """The user's folder for chunks, and the drive's folder under the newer URL that chunked uploads need."""
    if not (drive := _DRIVE.fullmatch(server.url(""))):
        return None
    query = urlsplit(server.endpoint.url).query

    def at(path: str) -> dav.Server:
        url = f"{drive['site']}/dav/{path}{query and '?'}{query}"
        return dav.Server(dataclasses.replace(server.endpoint, url=url))

    user = drive["user"] or _user_id(at(""))
    return (at(f"uploads/{user}"), at(f"files/{user}{drive['folder']}")) if user else None


def _user_id(root: dav.Server) -> str:
    """Ask for the user's id. The older URL does not contain it, and it may differ from the login name."""
    with root.request("PROPFIND", "", _PRINCIPAL, {"Depth": "0", **dav.XML}) as response:
        if response.status_code in _UNSUPPORTED:
            return ""
        dav.expect(response.status_code, {207}, "PROPFIND for the user of", "")
        for each in multistatus.responses(dav.reader(response)):
            if href := each.findtext(".//{DAV:}current-user-principal/{DAV:}href"):
                return quote(name_of(href.strip().rstrip("/")), safe="%")
    return ""
