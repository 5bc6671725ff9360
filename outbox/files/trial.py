"""Testing a drive. It makes each kind of request that operations need, on a small file among the temporary uploads."""

import contextlib
import io
import time
from collections.abc import Iterator

from django.utils.translation import gettext as _

from outbox.errors import UnusableRemote
from outbox.files.backends import backend_for
from outbox.files.backends.base import PRIVATE, UPLOADS, Backend, Entry, Failed
from outbox.files.backends.common import may_clean_up, temporary_path
from outbox.files.models import Node
from outbox.models import Message, Remote
from outbox.remotes.actions import RemoteCheck
from outbox.transport import urls


def check_drive(remote: Remote) -> RemoteCheck | None:
    """None for a remote that is not a drive. One that has had no work yet is a drive if it answers as WebDAV."""
    is_http = urls.is_http(remote.config.url)
    is_drive = not is_http or Node.objects.filter(remote=remote).exists()
    if not is_drive and (remote.is_customers or Message.objects.filter(remote=remote).exists()):
        return None
    started, doing = time.monotonic(), _("read its folder")
    try:
        backend = backend_for(remote.get_endpoint())
        if not ((root := backend.stat("")) and root.is_folder):
            raise Failed(_("There is no folder at the drive's URL"))
        is_drive = True
        with _folder(backend) as folder:
            for doing in _steps(backend, folder):  # noqa: B007
                pass
    except (Failed, UnusableRemote) as error:
        said = {"name": remote.name, "doing": doing, "error": str(error).rstrip(".")}
        text = _("The drive %(name)s could not %(doing)s: %(error)s.") % said
        return RemoteCheck(ok=False, status=None, text=text) if is_drive else None
    text = _("The drive %(name)s stored, replaced, moved, listed, returned and deleted a test file in %(ms)d ms.")
    text %= {"name": remote.name, "ms": (time.monotonic() - started) * 1000}
    return RemoteCheck(ok=True, status=207 if is_http else None, text=text)


@contextlib.contextmanager
def _folder(backend: Backend) -> Iterator[str]:
    """A path for the test's folder, which is removed if a step fails."""
    folder = temporary_path()
    try:
        yield folder
    except Failed as error:
        if may_clean_up(error):
            with contextlib.suppress(Failed):
                backend.delete(folder)
        raise


def _steps(backend: Backend, folder: str) -> Iterator[str]:
    """Carry out the steps, yielding what each is before it starts."""
    first, second, content = f"{folder}/first", f"{folder}/second", bytearray()

    def put(data: bytes, old: Entry | None) -> Entry:
        return backend.put(first, io.BytesIO(data), len(data), lambda: old)

    yield _("make a folder")
    for path in (PRIVATE, UPLOADS, folder):
        try:
            backend.mkdir(path)
        except Failed:
            if not backend.stat(path):
                raise
    yield _("store a file")
    entry = put(b"test", None)
    yield _("replace a file")
    put(b"tested", entry)
    yield _("move a file")
    backend.move(first, second)
    yield _("list a folder")
    if [each.name for each in backend.listdir(folder) or []] != ["second"]:
        raise Failed(_("The listing does not show the test file under its new name"))
    yield _("return a file")
    backend.read(second, content.extend)
    if content != b"tested":
        raise Failed(_("The download differs from the upload"))
    yield _("delete a file")
    backend.delete(folder)
