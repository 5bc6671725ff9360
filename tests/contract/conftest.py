import pkgutil
import time
from importlib import import_module

import pytest
import time_machine

from outbox.remotes.lookup import get_remote
from tests.capabilities.conftest import _own_catalogue, identity, listener  # noqa: F401
from tests.contract import cases
from tests.documents.conftest import paris  # noqa: F401
from tests.escrow.conftest import casino  # noqa: F401
from tests.files.conftest import staging, stores  # noqa: F401

for module in pkgutil.iter_modules(cases.__path__):
    import_module(f"{cases.__name__}.{module.name}")


@pytest.fixture
def clock():
    """Stands still, so that a slow machine cannot let a one-second wait slip by."""
    with time_machine.travel(time.time(), tick=False) as traveller:
        yield traveller


@pytest.fixture(params=sorted(cases.CASES))
def work(request, transactional_db, clock):
    """A kind of work with one row due, and a healthy server that has had no request for it."""
    case = cases.CASES[request.param](request.getfixturevalue)
    get_remote(case.remote_name)
    case.owe()
    case.healthy, case.before = case.server.default, len(case.server.requests)
    return case
