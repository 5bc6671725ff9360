"""The stores as fixtures. `store` needs `stores`, so import both."""

import contextlib
import dataclasses

import pytest

from outbox.files.backends import backend_for
from tests.files.gateway import Gateway
from tests.files.servers import FOLDING, SERVERS


@pytest.fixture(scope="session")
def stores():
    """`stores("wsgidav")` is that store, running and empty. Each is started when it is first asked for."""
    started = {}
    with contextlib.ExitStack() as stack:

        def fresh(name):
            kind = (SERVERS | FOLDING)[name]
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


@pytest.fixture(
    params=[name if name == "folder" else pytest.param(name, marks=[ONCE, pytest.mark.slow]) for name in SERVERS]
)
def store(request, stores):
    """Each store in turn. For fewer: `@pytest.mark.parametrize("store", ["folder"], indirect=True)`."""
    return stores(request.param)


@pytest.fixture
def gateway(store):
    """A gateway in front of a store that is a server. Its `backend` goes through it."""
    with contextlib.closing(Gateway(store.port)) as gateway:
        url = store.endpoint.url.replace(f":{store.port}", f":{gateway.port}")
        gateway.endpoint = dataclasses.replace(store.endpoint, url=url)
        gateway.backend = backend_for(gateway.endpoint)
        yield gateway
