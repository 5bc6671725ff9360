"""A WebDAV server: https://host/path.

Servers differ on conditions and on a PUT that is cut off. So a file goes up under a temporary name, and is moved.
"""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Generator, Iterator
from contextvars import ContextVar
from datetime import datetime
from typing import IO, Any
from urllib.parse import quote, urlsplit

from outbox.files.backends import multistatus, spellings
from outbox.files.backends.base import PRIVATE, UPLOADS, Entry, Failed, Full, Offline, Ready, Versions
from outbox.files.backends.common import (
    BLOCK_SIZE,
    Source,
    abandoned_uploads,
    delete_uploads,
    name_of,
    parent_of,
    temporary_path,
)
from outbox.text import one_line
from outbox.transport import urls
from outbox.transport.client import NETWORK_ERRORS, NotSent, client_for
from outbox.transport.endpoint import Endpoint
from outbox.transport.reply import MAX_EXCERPT_BYTES

# Keeps a request's line within 8 KiB, and the server's own path within 4 KiB.
MAX_URL_LENGTH = 4000

# WsgiDAV decodes a destination and then parses it, so it would move the file to another name.
_MISREAD = re.compile(r"[?\t\r\n]")
# rclone turns control characters and their pictures into each other, and doubles its own escape.
_CHANGED = re.compile(r"[\x00-\x1f\x7f\u2401-\u241f\u2421\u201b]")
# Apache hides, guards or obeys the first three. WsgiDAV fails on the last.
_RESERVED = re.compile(r"\.davfs\.tmp.*|\.DAV|\.htaccess|\s+")
_REDIRECTS = {301, 302, 303, 307, 308}
_OUTAGES = {401, 407, 408, 429, 502, 503, 504, 511, *range(520, 531)}

# Set while an upload waits for its last step, which shows that the drive is there.
_uploaded: ContextVar[bool] = ContextVar("uploaded", default=False)


class WebDAV:
    # WsgiDAV's ETag, and our stand-in for a missing one, count whole seconds.
    coarse_versions = True

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint

    def check(self, path: str) -> None:
        if found := _MISREAD.search(path) or _CHANGED.search(path):
            raise ValueError(f"must not hold {found[0]!r}, which some WebDAV servers drop or change")
        if name := next(filter(_RESERVED.fullmatch, path.split("/")), None):
            raise ValueError(f"must not hold the name {name!r}, which some WebDAV servers cannot keep")
        if len(self.endpoint.url.rstrip("/") + _quoted(path)) > MAX_URL_LENGTH:
            raise ValueError(f"must not be longer than {MAX_URL_LENGTH:,} characters as a URL")
        urls.clean_path(_quoted(path), limit=urls.MAX_SENT_LENGTH)

    def stat(self, path: str) -> Entry | None:
        found = self._propfind(path, inside=False)
        return found and dataclasses.replace(found[0], name=name_of(path))

    def stored_name(self, path: str) -> str | None:
        return spellings.stored_name(self, path)

    def listdir(self, path: str) -> list[Entry] | None:
        found = self._propfind(path, inside=True)
        return found[1] if found and found[0].is_folder else None

    def read(self, path: str, write: Callable[[bytes], object]) -> Entry | None:
        # A GET alone cannot tell a file from a folder's index or a proxy's page.
        entry = self.stat(path)
        if entry is None or entry.is_folder:
            return None
        with contextlib.closing(self._download(path, entry.size)) as blocks:
            for block in blocks:
                write(block)
        return entry

    def put(self, path: str, source: IO[bytes], size: int, ready: Callable[[], Entry | None]) -> Entry:
        destination = self._destination(path)
        with self._upload(Source(source, size), path) as upload:
            entry = self.stat(upload)
            if entry is None or entry.is_folder or entry.size != size:
                raise Failed(f"The server kept {entry.size if entry else 0:,} of the upload's {size:,} bytes")
            token = _uploaded.set(True)
            try:
                replacing = ready()
            finally:
                _uploaded.reset(token)
            if replacing is None:
                status = self._move(upload, destination, {"Overwrite": "F"})
            else:
                status = self._replace(upload, path, destination, replacing)
            if status in _REDIRECTS:
                raise Failed(one_line(f"A folder has the name {path!r}"))
            _expect(status, {201, 204}, "MOVE to", path, changes=True)
        return dataclasses.replace(entry, name=name_of(path))

    def call_off(self, path: str, ready: Ready) -> None:
        delete_uploads(self, path, ready)

    def mkdir(self, path: str) -> None:
        status = self._status("MKCOL", f"{path}/", changes=True)
        self._confirm(status, {201}, "MKCOL", path)

    def move(self, source: str, target: str, *, resume: bool = False, ready: Ready = bool) -> Versions:
        return spellings.move(self, self._plain_move, source, target, resume=resume, ready=ready)

    def _plain_move(self, source: str, target: str, *, resume: bool, ready: Ready) -> Versions:
        destination = self._destination(target)
        ready()
        status = self._move(source, destination, {"Overwrite": "F"})
        if status in _REDIRECTS:
            status = self._move(f"{source}/", f"{destination.removesuffix('/')}/", {"Overwrite": "F"})
        self._confirm(status, {201, 204}, f"MOVE of {source!r} to", target)
        return {}

    def delete(self, path: str) -> None:
        status = self._status("DELETE", path, changes=True)
        if status in _REDIRECTS:
            status = self._status("DELETE", f"{path}/", changes=True)
        # Servers differ on what is not there, and a 200 may be a proxy's.
        if status != 204 and (status in _OUTAGES or self.stat(path)):
            raise _failure(status, "DELETE", path, changes=True)

    def sweep(self, before: datetime) -> None:
        for path in abandoned_uploads(self, before):
            self.delete(path)

    def _propfind(self, path: str, *, inside: bool, slash: bool = False) -> tuple[Entry, list[Entry]] | None:
        asked = f"{path}/" if path and (inside or slash) else path
        headers = {"Depth": "1" if inside else "0", "Content-Type": "application/xml; charset=utf-8"}
        with self._request("PROPFIND", asked, multistatus.QUESTION, headers) as response:
            status = response.status_code
            if status == 207:
                found = list(multistatus.entries(_reader(response, decode=True), self._url(asked)))
                children = [entry for is_child, entry in found if is_child]
                itself = next((entry for is_child, entry in found if not is_child), None)
                if itself or children:
                    return itself or Entry(name="", is_folder=True), children
                status = 404
        if status in _REDIRECTS and path and asked == path:
            # Where it points is ignored: our credentials go nowhere else, and WsgiDAV leaves out its own prefix.
            return self._propfind(path, inside=inside, slash=True)
        failure = _failure(status, "PROPFIND", path)
        if not path:
            raise Offline(f"The drive's folder is out of reach: {failure}")
        if status == 404:
            if not _uploaded.get():
                self.stat("")
            return None
        if not isinstance(failure, Offline):
            # Some servers refuse a path that leads through a file, or a file's name with a slash after it.
            nearer = self.stat(path if inside else parent_of(path))
            if nearer is None or not nearer.is_folder:
                return None
        raise failure

    def _download(self, path: str, size: int) -> Generator[bytes]:
        with self._request("GET", path, None, {"Accept-Encoding": "identity"}) as response:
            _expect(response.status_code, {200}, "GET", path)
            length = response.headers.get("Content-Length")
            # Apache can label a stored .gz as encoded, and a proxy can compress unasked. The size tells which.
            read, received = _reader(response, decode=length != str(size)), 0
            while (block := read(BLOCK_SIZE)) and (received := received + len(block)) <= size:
                yield block
        if received != size:
            raise Failed(one_line(f"The download of {path!r} is not the {size:,} bytes that were listed"))

    @contextlib.contextmanager
    def _upload(self, source: Source | bytes, target: str = "") -> Iterator[str]:
        """A temporary file, removed if what follows fails."""
        # A large body is not worth sending only to be refused.
        if len(source) > 4 * BLOCK_SIZE and not self.stat(UPLOADS):
            self._make_uploads()
        with self._discarding(temporary_path(target)) as path:
            status = self._status("PUT", path, source)
            if status in {403, 404, 409, 500}:
                self._make_uploads()
                if isinstance(source, Source):
                    source.seek(0)
                status = self._status("PUT", path, source)
            _expect(status, {200, 201, 204}, "PUT in", UPLOADS)
            yield path

    @contextlib.contextmanager
    def _discarding(self, path: str) -> Iterator[str]:
        try:
            yield path
        except Offline:
            # Asking again would only wait as long, and a MOVE may be under way. The sweep takes it.
            raise
        except Exception:
            self._discard(path)
            raise

    def _make_uploads(self) -> None:
        # Some servers would make a missing root too.
        self.stat("")
        for folder in (PRIVATE, UPLOADS):
            status = self._status("MKCOL", f"{folder}/")
            if status != 201 and not self.stat(folder):
                raise _failure(status, "MKCOL", folder)

    def _discard(self, path: str) -> None:
        with contextlib.suppress(Failed):
            self._status("DELETE", path)

    def _replace(self, upload: str, path: str, destination: str, old: Entry) -> int:
        """Overwriting destroys whatever has the name, even a folder, so the server is told which file we mean."""
        if not old.is_folder:
            # WsgiDAV heeds only a bare path, and knows a folder by its slash. Nothing ever holds "no-lock".
            tag = urlsplit(self._url(path)).path
            condition = f'<{tag}> (["{old.version}"]) <{tag}/> (<DAV:no-lock>)'
            status = self._move(upload, destination, {"Overwrite": "T", "If": condition})
            if status not in {400, 412, 501}:
                return status
            # rclone fails every condition that names no lock. And there a MOVE of nothing deletes its target, so the
            # upload first takes a name under which it is never called off.
            with self._discarding(temporary_path()) as kept:
                _expect(self._move(upload, self._url(kept), {"Overwrite": "F"}), {201, 204}, "MOVE in", UPLOADS)
                if (there := self.stat(path)) and not there.is_folder and there.version == old.version:
                    status = self._move(kept, destination, {"Overwrite": "T"})
                    _expect(status, {201, 204}, "MOVE to", path, changes=True)
                    return status
                self._discard(kept)
        raise Failed(one_line(f"{path!r} is no longer the file that was to be replaced"))

    def _move(self, source: str, destination: str, headers: dict[str, str]) -> int:
        return self._status("MOVE", source, None, {"Destination": destination, **headers}, changes=True)

    def _destination(self, path: str) -> str:
        if _MISREAD.search(path):
            raise Failed(one_line(f"{path!r} holds a character that some WebDAV servers drop"))
        # WsgiDAV cuts a destination off at a ';' unless a slash follows, and Apache takes no slash after a file.
        return self._url(f"{path}/" if ";" in name_of(path) and self._cuts_at_semicolon() else path)

    def _cuts_at_semicolon(self) -> bool:
        with self._upload(b"") as probe:
            other = temporary_path()
            try:
                status = self._move(probe, self._url(f"{other};x"), {"Overwrite": "F"})
            except Offline as error:
                raise Offline(str(error)) from None
            _expect(status, {201, 204}, "MOVE in", UPLOADS)
        cuts = self.stat(other) is not None
        self._discard(other if cuts else f"{other};x")
        return cuts

    def _confirm(self, status: int, good: set[int], what: str, path: str) -> None:
        if status in {403, 404, 405, 409, 500}:
            # If the whole drive is gone, it is an outage.
            self.stat("")
        _expect(status, good, what, path, changes=True)

    def _url(self, path: str) -> str:
        return urls.join(self.endpoint.url, _quoted(path))

    def _status(
        self,
        method: str,
        path: str,
        body: Source | bytes | None = None,
        headers: dict[str, str] | None = None,
        *,
        changes: bool = False,
    ) -> int:
        with self._request(method, path, body, headers, changes=changes) as response:
            return int(response.status_code)

    @contextlib.contextmanager
    def _request(
        self,
        method: str,
        path: str,
        body: Source | bytes | None,
        headers: dict[str, str] | None,
        *,
        changes: bool = False,
    ) -> Iterator[Any]:
        """`changes` is for a request whose effect others can see."""
        client = client_for(self.endpoint)
        try:
            target = urls.clean_path(_quoted(path), limit=urls.MAX_SENT_LENGTH)
        except ValueError as error:
            raise Failed(one_line(f"The path {error}: {path!r}")) from None
        try:
            with client.transfer(method, target, body=body, headers=headers, repeatable=method != "MOVE") as response:
                yield response
                # Only a connection that has been read to the end is used again.
                with contextlib.suppress(*NETWORK_ERRORS):
                    response.raw.read(MAX_EXCERPT_BYTES, decode_content=True)
        except NETWORK_ERRORS as error:
            raise Offline(client.describe(error), unsettled=changes and not isinstance(error, NotSent)) from None


def _quoted(path: str) -> str:
    return "/" + quote(path)


def _reader(response: Any, *, decode: bool) -> Callable[[int], bytes]:
    return lambda count: response.raw.read(count, decode_content=decode)


def _expect(status: int, good: set[int], what: str, path: str, *, changes: bool = False) -> None:
    if status not in good:
        raise _failure(status, what, path, changes=changes)


def _failure(status: int, what: str, path: str, *, changes: bool = False) -> Failed:
    kind, note = Failed, ""
    if status == 507:
        kind, note = Full, ": the server is full"
    elif status in _OUTAGES:
        kind, note = Offline, ": the credentials were refused" if status == 401 else ""
    elif status == 207:
        note = ": some or all of it failed"
    elif status < 400:
        kind, note = Offline, ": redirects are not followed" if status >= 300 else ": not a WebDAV server's answer"
    elif status in {412, 413, 423}:
        note = {412: ": the name is taken", 413: ": the file is too large", 423: ": it is locked"}[status]
    # A gateway that gave up cannot know what the server did, and a server that broke may have begun.
    unsettled = changes and (status < 300 or (status >= 500 and status not in {501, 503, 507, 511}))
    return kind(one_line(f"HTTP {status}{note} ({what} {path or '/'!r})"), unsettled=unsettled)
