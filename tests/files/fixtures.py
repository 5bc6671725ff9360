"""The stores as fixtures. `store` needs `stores`, so import both."""

import contextlib

import pytest

from tests.files.servers import SERVERS


@pytest.fixture(scope="session")
def stores():
    """`stores("wsgidav")` is that store, running and empty. Each is started when it is first asked for."""
    started = {}
    with contextlib.ExitStack() as stack:

        def fresh(name):
            if SERVERS[name].missing:
                pytest.skip(SERVERS[name].missing)
            if name not in started:
                started[name] = stack.enter_context(SERVERS[name]())
            started[name].start()
            started[name].clear()
            return started[name]

        yield fresh


@pytest.fixture(params=SERVERS)
def store(request, stores):
    """Each store in turn. For fewer: `@pytest.mark.parametrize("store", ["folder"], indirect=True)`."""
    return stores(request.param)
