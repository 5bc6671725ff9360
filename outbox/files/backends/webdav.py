"""A WebDAV server: https://host/path.

A file goes up under a temporary name, and is then moved. No server that we know makes a PUT to the real name safe:
it destroys the old file if it is cut off, or its condition is ignored, or is checked only before the body is read.
"""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Generator, Iterator
from contextvars import ContextVar
from datetime import datetime
from typing import IO

from outbox.core.english import gettext_noop
from outbox.core.text import one_line
from outbox.files.backends import dav, multistatus, nextcloud, properties, spellings
from outbox.files.backends.base import PRIVATE, UPLOADS, Entry, Failed, Offline, Ready, TooLarge, Versions
from outbox.files.backends.common import (
    BLOCK_SIZE,
    Source,
    abandoned_uploads,
    cannot_keep,
    delete_uploads,
    half_done,
    name_of,
    not_replaceable,
    parent_of,
    temporary_path,
)
from outbox.files.backends.dav import REDIRECTS, expect, failure, quoted
from outbox.files.backends.moving import Mover
from outbox.transport import urls
from outbox.transport.endpoint import Endpoint
from outbox.transport.reply import OUTAGE_STATUSES

# Keeps a request's line within 8 KiB, and the server's own path within 4 KiB.
MAX_URL_LENGTH = 4000

# Apache hides, guards or obeys the first three, and SabreDAV keeps properties in the last. Trying them out is not safe.
_RESERVED = re.compile(r"\.davfs\.tmp.*|\.DAV|\.htaccess|\.sabredav")

# Set between an upload and its final move. The upload has shown that the root exists, so a 404 needs no check of it.
_uploaded: ContextVar[bool] = ContextVar("uploaded", default=False)


class WebDAV:
    # WsgiDAV's ETag, and our stand-in for a missing one, count whole seconds.
    coarse_versions = True

    def __init__(self, endpoint: Endpoint) -> None:
        self.server = dav.Server(endpoint)
        self.mover = Mover(self, self.server, lambda: self._upload(b""))

    def check(self, path: str) -> None:
        if objection := self._nextclouds_objection(path):
            raise ValueError(f"must not contain {objection}, which Nextcloud refuses")
        if name := next(filter(_RESERVED.fullmatch, path.split("/")), None):
            raise ValueError(f"must not contain the name {name!r}, which WebDAV servers use for themselves")
        if len(self.server.endpoint.url.rstrip("/") + quoted(path)) > MAX_URL_LENGTH:
            raise ValueError(f"must not be longer than {MAX_URL_LENGTH:,} characters as a URL")
        urls.clean_path(quoted(path), limit=urls.MAX_SENT_LENGTH)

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
        destination, content = self._destination(path), Source(source, size)
        replacing = functools.partial(_file_to_replace, path, ready)
        in_chunks = nextcloud.has_its_url(self.server) and (size > nextcloud.CHUNK_SIZE or self.stat(path))
        if in_chunks and (entry := nextcloud.upload(self.server, path, content, replacing)):
            return entry
        try:
            return self._put_whole(path, destination, content, replacing)
        except TooLarge:
            if not in_chunks and (entry := nextcloud.upload(self.server, path, content, replacing)):
                return entry
            raise

    def _put_whole(self, path: str, destination: str, content: Source, replacing: Callable[[], Entry | None]) -> Entry:
        with self._upload(content, path) as upload:
            entry = self._check_upload(upload, len(content))
            if old := replacing():
                entry = self._keep_properties(upload, entry, path, old)
                status = self._replace(upload, entry, path, destination, old)
            else:
                status = self.mover.move(upload, destination).status
            if status in REDIRECTS:
                raise Failed(one_line(gettext_noop("A folder has the name {path}", path=repr(path))))
            expect(status, {201, 204}, "MOVE to", path, changes=True)
        return dataclasses.replace(entry, name=name_of(path))

    def cancel_uploads(self, path: str, ready: Ready) -> None:
        delete_uploads(self, path, ready)

    def mkdir(self, path: str) -> None:
        self._check_names(path)
        answer = self.server.send("MKCOL", f"{path}/", changes=True)
        if answer.refuses_name:
            raise cannot_keep(name_of(path))
        self._confirm(answer.status, {201}, "MKCOL", path)

    def move(self, source: str, target: str, *, resume: bool = False, ready: Ready = bool) -> Versions:
        return spellings.move(self, self._plain_move, source, target, resume=resume, ready=ready)

    def _plain_move(self, source: str, target: str, *, resume: bool, ready: Ready) -> Versions:
        destination = self._destination(target)
        ready()
        status = self.mover.move(source, destination).status
        if self._wants_slash(status, source):
            ready()
            status = self.mover.move(f"{source}/", f"{destination.removesuffix('/')}/").status
        self._confirm(status, {201, 204}, f"MOVE of {source!r} to", target)
        return {}

    def delete(self, path: str) -> None:
        status = self.server.send("DELETE", path, changes=True).status
        if self._wants_slash(status, path):
            status = self.server.send("DELETE", f"{path}/", changes=True).status
        if status == 204:
            return
        refusal = failure(status, "DELETE", path, changes=True)
        # Servers answer differently for a missing path, and a 200 may come from a proxy, so check.
        with _after(refusal):
            if status in OUTAGE_STATUSES or self.stat(path):
                raise refusal

    def sweep(self, before: datetime) -> None:
        for path in abandoned_uploads(self, before):
            self.delete(path)

    def _wants_slash(self, status: int, path: str) -> bool:
        """For a folder's path with no slash at its end, Apache redirects, and nginx refuses."""
        return status in REDIRECTS or (status in {400, 409} and bool((entry := self.stat(path)) and entry.is_folder))

    def _propfind(self, path: str, *, inside: bool, slash: bool = False) -> tuple[Entry, list[Entry]] | None:
        asked = f"{path}/" if path and (inside or slash) else path
        headers = {"Depth": "1" if inside else "0", **dav.XML}
        with self.server.request("PROPFIND", asked, multistatus.PROPFIND_BODY, headers) as response:
            status = response.status_code
            if status == 207:
                found = list(multistatus.entries(dav.reader(response), self.server.url(asked)))
                children = [entry for is_child, entry in found if is_child]
                itself = next((entry for is_child, entry in found if not is_child), None)
                if itself or children:
                    return itself or Entry(name="", is_folder=True), children
                status = 404
        if status in REDIRECTS and path and asked == path:
            # Where it points is ignored: our credentials go nowhere else, and WsgiDAV leaves out its own prefix.
            return self._propfind(path, inside=inside, slash=True)
        refusal = failure(status, "PROPFIND", path)
        if not path:
            raise Offline(gettext_noop("The drive's folder cannot be read: {error}", error=refusal))
        if status == 404:
            if not _uploaded.get():
                self.stat("")
            return None
        if not isinstance(refusal, Offline):
            # Some servers refuse a path that leads through a file, or a file's name with a slash after it.
            nearer = self.stat(path if inside else parent_of(path))
            if nearer is None or not nearer.is_folder:
                return None
        raise refusal

    def _download(self, path: str, size: int) -> Generator[bytes]:
        with self.server.download(path) as response:
            length = response.headers.get("Content-Length")
            # Apache can label a stored .gz as encoded, and a proxy can compress unasked. The size tells which.
            read, received = dav.reader(response, decode=length != str(size)), 0
            while (block := read(BLOCK_SIZE)) and (received := received + len(block)) <= size:
                yield block
        if received != size:
            raise Failed(
                one_line(
                    gettext_noop(
                        "The download of {path} is not the {size} bytes that were listed",
                        path=repr(path),
                        size=f"{size:,}",
                    )
                )
            )

    @contextlib.contextmanager
    def _upload(self, source: Source | bytes, target: str = "") -> Iterator[str]:
        """A temporary file, removed if what follows fails."""
        # A large body is not worth sending only to be refused.
        if len(source) > 4 * BLOCK_SIZE and not self.stat(UPLOADS):
            self._make_uploads()
        with self.server.discarding(temporary_path(target)) as path:
            status = self.server.send("PUT", path, source).status
            if status in {403, 404, 409, 500}:
                self._make_uploads()
                if isinstance(source, Source):
                    source.seek(0)
                status = self.server.send("PUT", path, source).status
            expect(status, {200, 201, 204}, "PUT in", UPLOADS)
            yield path

    def _check_upload(self, upload: str, size: int) -> Entry:
        entry = self.stat(upload)
        if entry is None or entry.is_folder or entry.size != size:
            raise Failed(
                gettext_noop(
                    "The server kept {kept} of the upload's {size} bytes",
                    kept=f"{entry.size if entry else 0:,}",
                    size=f"{size:,}",
                )
            )
        return entry

    def _make_uploads(self) -> None:
        # Some servers would make a missing root too.
        self.stat("")
        for folder in (PRIVATE, UPLOADS):
            status = self.server.send("MKCOL", f"{folder}/").status
            if status != 201 and not self.stat(folder):
                raise failure(status, "MKCOL", folder)

    def _keep_properties(self, upload: str, entry: Entry, path: str, old: Entry) -> Entry:
        """Give the upload the old file's properties, and return its entry. The last request checks the old file."""
        there, wanted = properties.read(self.server, path)
        if wanted:
            properties.write(self.server, upload, wanted, path)
            # On some servers a property changes the ETag.
            entry = self._check_upload(upload, entry.size)
        # nginx ignores conditions, so there only this check protects someone else's change.
        if wanted or not _is_same(there, old):
            self._check_unchanged(path, old)
        return entry

    def _check_unchanged(self, path: str, old: Entry) -> None:
        if not _is_same(self.stat(path), old):
            raise not_replaceable(path)

    def _replace(self, upload: str, entry: Entry, path: str, destination: str, old: Entry) -> int:
        """Overwriting destroys whatever has the name, even a folder, so the server is told which file we mean."""
        tag = self.server.tag
        unchanged = f'{tag(path)} (["{old.version}"])'

        def move_if(condition: str) -> dav.DavReply:
            return self.mover.move(upload, destination, {"Overwrite": "T", "If": f"{unchanged} {condition}"})

        # WsgiDAV passes any ETag for a folder, which it knows by its slash. The "no-lock" condition always fails.
        answer = move_if(f"{tag(f'{path}/')} (<DAV:no-lock>)")
        if answer.status == 412 and b"sabredav.org/ns" in answer.excerpt:
            # SabreDAV wants every list to hold. It also deletes the target before it finds that the source is gone,
            # so the condition names the upload too, which may have been cancelled by the time this arrives.
            answer = move_if(f'{tag(upload)} (["{entry.version}"])')
        if answer.status not in {400, 412, 501}:
            return answer.status
        # rclone fails every condition that names no lock. And there a MOVE of a missing file deletes its target,
        # so first give the upload a name that `cancel_uploads` does not delete.
        with self.server.discarding(temporary_path()) as kept:
            self.mover.move_upload(upload, kept)
            self._check_unchanged(path, old)
            status = self.mover.move(kept, destination, {"Overwrite": "T"}).status
            expect(status, {201, 204}, "MOVE to", path, changes=True)
        return status

    def _destination(self, path: str) -> str:
        self._check_names(path)
        return self.mover.destination(path)

    def _check_names(self, path: str) -> None:
        if objection := self._nextclouds_objection(path):
            raise cannot_keep(path, gettext_noop("Nextcloud refuses {what}", what=objection))
        self.mover.check_names(path)

    def _nextclouds_objection(self, path: str) -> str:
        names = path.split("/") if nextcloud.has_its_url(self.server) else []
        return next(filter(None, map(nextcloud.objection, names)), "")

    def _confirm(self, status: int, good: set[int], what: str, path: str) -> None:
        if status in good:
            return
        refusal = failure(status, what, path, changes=True)
        with _after(refusal):
            if status in {403, 404, 405, 409, 500}:
                # If the whole drive is gone, it is an outage.
                self.stat("")
        raise refusal


def _file_to_replace(path: str, ready: Callable[[], Entry | None]) -> Entry | None:
    token = _uploaded.set(True)
    try:
        old = ready()
    finally:
        _uploaded.reset(token)
    if old and old.is_folder:
        raise not_replaceable(path)
    return old


def _is_same(there: Entry | None, old: Entry) -> bool:
    return there is not None and not there.is_folder and there.version == old.version


def _after(refusal: Failed) -> contextlib.AbstractContextManager[None]:
    """A check that fails must not hide that the change before it is in doubt."""
    return half_done() if refusal.in_doubt else contextlib.nullcontext()
