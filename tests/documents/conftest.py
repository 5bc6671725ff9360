import time

import pytest
import time_machine

from outbox.documents import api, visits
from outbox.documents.testing import peering
from tests.documents.support import deliver


@pytest.fixture
def clock():
    """It stands still: on a loaded machine, a backoff of one second would end by itself."""
    with time_machine.travel(time.time(), tick=False) as traveller:
        yield traveller


@pytest.fixture
def paris(transactional_db, settings, clock, monkeypatch):
    monkeypatch.setattr(visits, "SEND_SECONDS", 600)
    settings.OUTBOX = getattr(settings, "OUTBOX", {}) | {"NODE": "berlin"}
    with peering("paris") as peer:
        declared = settings.OUTBOX
    # Through the fixture alone, so that a test's own changes to the setting unwind in order.
    settings.OUTBOX = declared
    with peer.receiver:
        yield peer


@pytest.fixture
def rome(paris, settings):
    with peering("rome") as peer:
        declared = settings.OUTBOX
    settings.OUTBOX = declared
    with peer.receiver:
        yield peer


@pytest.fixture
def document(paris):
    """One of ours that paris has accepted."""
    document = api.propose("paris", title="Minutes")
    deliver()
    paris.requests.clear()
    document.refresh_from_db()
    return document
