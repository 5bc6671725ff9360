import pytest

from outbox.files import api, cleanup, kinds, reader
from outbox.files.backends import backend_for
from tests.files.fixtures import store, stores  # noqa: F401
from tests.files.support import Tap


@pytest.fixture
def staging(settings, tmp_path):
    folders = {"STAGING_DIR": tmp_path / "staging", "FILE_CACHE_DIR": tmp_path / "cache"}
    settings.OUTBOX = {**getattr(settings, "OUTBOX", {}), **folders}
    return tmp_path / "staging"


@pytest.fixture
def remote(request, stores):  # noqa: F811
    """The store behind `cloud`: a folder, or each store in turn for a test that also asks for `store`."""
    return request.getfixturevalue("store") if "store" in request.fixturenames else stores("folder")


@pytest.fixture
def cloud(db, remote, staging, declare, monkeypatch):
    """A drive. Unless the test asks for `transactional_db`, the drain performs one step at a time."""
    # On a loaded machine, a hurried read would take a healthy server for one that hangs.
    monkeypatch.setattr(reader, "BRIEF_TIMEOUT", 60)
    declare("cloud", **remote.settings)
    return api.drive("cloud")


@pytest.fixture
def tap(monkeypatch):
    """Stands between the app and its real back end."""
    tap = Tap()
    for module in (kinds, reader, cleanup):
        monkeypatch.setattr(module, "backend_for", lambda endpoint: tap.around(backend_for(endpoint)))
    return tap
