"""Where files go. A remote's URL picks the back end."""

from outbox.files.backends.base import Backend
from outbox.transport.endpoint import Endpoint


def backend_for(endpoint: Endpoint) -> Backend:
    """Cheap, and uses no network. Raises UnusableRemote for a URL that no back end can serve."""
    raise NotImplementedError
