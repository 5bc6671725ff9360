"""Where files go. A remote's URL picks the back end."""

from urllib.parse import urlsplit

from outbox.core.english import gettext_noop
from outbox.errors import UnusableRemote
from outbox.files.backends.base import Backend
from outbox.files.backends.folder import Folder
from outbox.files.backends.s3 import S3
from outbox.files.backends.webdav import WebDAV
from outbox.transport.endpoint import Endpoint


def backend_for(endpoint: Endpoint) -> Backend:
    """Cheap, and uses no network. Raises UnusableRemote for a URL that no back end can serve."""
    match urlsplit(endpoint.url).scheme:
        case "file":
            return Folder(endpoint.url)
        case "http" | "https":
            return WebDAV(endpoint)
        case "s3":
            return S3(endpoint)
    raise UnusableRemote(gettext_noop("A drive's URL must start with https://, http://, s3:// or file://."))
