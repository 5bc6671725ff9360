"""Testing a drive. It makes each kind of request that operations need, on a small file among the temporary uploads."""

import contextlib
import io
import time
from collections.abc import Iterator

from outbox.core.english import gettext_noop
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
    started, if_failed = time.monotonic(), gettext_noop("The drive {name} could not read its folder: {error}.")
    try:
        backend = backend_for(remote.get_endpoint())
        if not ((root := backend.stat("")) and root.is_folder):
            raise Failed(gettext_noop("There is no folder at the drive's URL"))
        is_drive = True
        with _folder(backend) as folder:
            for if_failed in _steps(backend, folder):  # noqa: B007
                pass
    except (Failed, UnusableRemote) as error:
        text = if_failed.format(name=remote.name, error=str(error).rstrip("."))
        return RemoteCheck(ok=False, status=None, text=text) if is_drive else None
    text = gettext_noop(
        "The drive {name} stored, replaced, moved, listed, returned and deleted a test file in {ms} ms."
    )
    text = text.format(name=remote.name, ms=int((time.monotonic() - started) * 1000))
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
    """Carry out the steps, yielding before each what to say if it fails."""
    first, second, content = f"{folder}/first", f"{folder}/second", bytearray()

    def put(data: bytes, old: Entry | None) -> Entry:
        return backend.put(first, io.BytesIO(data), len(data), lambda: old)

    yield gettext_noop("The drive {name} could not make a folder: {error}.")
    for path in (PRIVATE, UPLOADS, folder):
        try:
            backend.mkdir(path)
        except Failed:
            if not backend.stat(path):
                raise
    yield gettext_noop("The drive {name} could not store a file: {error}.")
    entry = put(b"test", None)
    yield gettext_noop("The drive {name} could not replace a file: {error}.")
    put(b"tested", entry)
    yield gettext_noop("The drive {name} could not move a file: {error}.")
    backend.move(first, second)
    yield gettext_noop("The drive {name} could not list a folder: {error}.")
    if [each.name for each in backend.listdir(folder) or []] != ["second"]:
        raise Failed(gettext_noop("The listing does not show the test file under its new name"))
    yield gettext_noop("The drive {name} could not return a file: {error}.")
    backend.read(second, content.extend)
    if content != b"tested":
        raise Failed(gettext_noop("The download differs from the upload"))
    yield gettext_noop("The drive {name} could not delete a file: {error}.")
    backend.delete(folder)
