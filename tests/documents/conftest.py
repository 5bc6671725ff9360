import pytest

from outbox.documents import api, hooks
from outbox.documents.testing import peering
from tests.documents.support import one_pass


@pytest.fixture(autouse=True)
def own_hooks(monkeypatch):
    monkeypatch.setattr(hooks, "registry", {})


@pytest.fixture
def paris(transactional_db, settings):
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
    one_pass()
    paris.requests.clear()
    document.refresh_from_db()
    return document
