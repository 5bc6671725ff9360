"""The stores as fixtures. `store` needs `stores`, so import both."""

import contextlib
import dataclasses

import pytest

from outbox.files.backends import backend_for
from tests.files.gateway import Gateway
from tests.files.servers import ALL


@pytest.fixture(scope="session")
def stores():
    """`stores("wsgidav")` is that store, running and empty. Each is started when it is first asked for."""
    started = {}
    with contextlib.ExitStack() as stack:

        def fresh(name):
            kind = ALL[name]
            if kind.missing:
                pytest.skip(kind.missing)
            if name not in started:
                started[name] = stack.enter_context(kind())
            started[name].start()
            started[name].clear()
            return started[name]

        yield fresh


# What a server does is the same on either database.
ONCE = pytest.mark.only_on("sqlite")


def store_fixture(names):
    marked = [name if name == "folder" else pytest.param(name, marks=[ONCE, pytest.mark.slow]) for name in names]

    @pytest.fixture(params=marked)
    def store(request, stores):
        """Each store in turn. For others: `@pytest.mark.parametrize("store", ["folder"], indirect=True)`."""
        return stores(request.param)

    return store


# The back ends' contract is tested on all of SERVERS, and the app above it on these.
store = store_fixture(["folder", "wsgidav", "rclone", "apache", "nginx", "s3"])


@pytest.fixture
def gateway(store):
    """A gateway in front of a store that is a server. Its `backend` goes through it."""
    with contextlib.closing(Gateway(store.port)) as gateway:
        url = store.endpoint.url.replace(f":{store.port}", f":{gateway.port}")
        gateway.endpoint = dataclasses.replace(store.endpoint, url=url)
        gateway.backend = backend_for(gateway.endpoint)
        if gateway.endpoint.url.startswith("http:"):
            # A client's first request asks how to authenticate, and most tests do not want to see it.
            gateway.backend.stat("")
            gateway.heads.clear()
        yield gateway
