"""Writing the Destination of a MOVE so that a WebDAV server understands it, and finding out where it cannot.

Servers differ in this, and a proxy hides which one it is. So each question is settled by moving an empty file.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from urllib.parse import urlsplit

from outbox.files.backends import dav
from outbox.files.backends.base import UPLOADS, Backend, Failed, Full, Offline
from outbox.files.backends.common import cannot_keep, name_of, temporary_path
from outbox.files.backends.spellings import fold

_MOVED = {201, 204}
# WsgiDAV cuts a destination off at a "?", and drops tabs and line breaks from it. Some servers trim white space.
# rclone turns control characters and their pictures into each other, and doubles U+201B.
_DOUBTFUL = re.compile(r"[?\x00-\x1f\x7f\u2401-\u241f\u2421\u201b]|\A\s+\Z")

Form = Callable[[str], str]
# Behind a proxy, a server may not know the scheme or the host of its own URL. Most then take a path. Apache does not.
_FORMS: list[Form] = [str, lambda url: urlsplit(url).path, lambda url: re.sub("^https:", "http:", url)]
# By the drive's URL, the form that last worked.
_forms: dict[str, Form] = {}


class Mover:
    def __init__(
        self, backend: Backend, server: dav.Server, empty_file: Callable[[], contextlib.AbstractContextManager[str]]
    ) -> None:
        self.backend, self.server, self.empty_file = backend, server, empty_file

    def move(self, source: str, destination: str, headers: dav.Headers = None, *, changes: bool = True) -> dav.DavReply:
        """As `Server.move`, but it also works behind a proxy that changes the scheme or the host."""
        drive = self.server.endpoint.url
        form = _forms.get(drive, _FORMS[0])
        answer = self.server.move(source, form(destination), headers, changes=changes)
        # A server refuses a destination that is not its own with 502, and nginx with 400. Both have other causes too.
        is_suspect = answer.status == 502 or (answer.status == 400 and _forms.get(drive) is not _FORMS[0])
        if is_suspect and (better := self._better_form(form, answer.status)):
            form = _forms[drive] = better
            answer = self.server.move(source, form(destination), headers, changes=changes)
        if answer.status in _MOVED:
            _forms[drive] = form
        if answer.refuses_name:
            raise cannot_keep(dav.last_name(destination))
        return answer

    def move_upload(self, upload: str, other: str) -> None:
        dav.expect(self.move(upload, self.server.url(other), changes=False).status, _MOVED, "MOVE in", UPLOADS)

    def _better_form(self, used: Form, refusal: int) -> Form | None:
        """Find a form that works, if the server always refuses the used one. Only then is a second MOVE safe."""
        other = temporary_path()

        def status_with(form: Form) -> int:
            return self.server.move(probe, form(self.server.url(other)), changes=False).status

        with contextlib.suppress(Failed), self.empty_file() as probe:
            try:
                if status_with(used) != refusal:
                    return None
                better = next((form for form in _FORMS if form is not used and status_with(form) in _MOVED), None)
                # A gateway that was down for a moment would look the same, so try the first form once more.
                probe, other = (other, probe) if better else (probe, other)
                return better if better and status_with(used) == refusal else None
            finally:
                self.server.discard(probe)
                self.server.discard(other)
        return None

    def check_names(self, path: str) -> None:
        """Raise if something that is moved to this path would get another name."""
        for name in filter(_DOUBTFUL.search, path.split("/")):
            if not self._keeps(name):
                raise cannot_keep(name)

    def _keeps(self, name: str) -> bool:
        with self.empty_file() as probe, self._folder() as folder:
            # Some servers keep a name for a file, and not for a folder.
            path = f"{folder}/{name}/{name}"
            try:
                dav.expect(self.server.send("MKCOL", f"{folder}/{name}/").status, {201}, "MKCOL in", UPLOADS)
                dav.expect(self.move(probe, self.destination(path), changes=False).status, _MOVED, "MOVE in", UPLOADS)
                # nginx lists no name that starts with a dot.
                is_alone = all(fold(entry.name) == fold(name) for entry in self.backend.listdir(folder) or [])
                return is_alone and self.backend.stat(path) is not None
            except (Offline, Full):
                raise
            except Failed:
                self.server.discard(probe)
                return False

    @contextlib.contextmanager
    def _folder(self) -> Iterator[str]:
        with self.server.discarding(f"{temporary_path()}/") as folder:
            dav.expect(self.server.send("MKCOL", folder).status, {201}, "MKCOL in", UPLOADS)
            yield folder.removesuffix("/")
        self.server.discard(folder)

    def destination(self, path: str) -> str:
        # WsgiDAV cuts a destination off at a ';' unless a slash follows, and Apache takes no slash after a file.
        return self.server.url(f"{path}/" if ";" in name_of(path) and self._cuts_at_semicolon() else path)

    def _cuts_at_semicolon(self) -> bool:
        other = temporary_path()
        with self.empty_file() as probe:
            self.move_upload(probe, f"{other};x")
        cuts = self.backend.stat(other) is not None
        self.server.discard(other if cuts else f"{other};x")
        return cuts
