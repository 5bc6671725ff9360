import pytest

from capabilities import api, catalogue
from capabilities.options import options
from capabilities.proofs import new_secret_key
from capabilities.testing import Registry
from outbox.testing import Receiver
from tests.capabilities.helpers import DID, POLLS, QUORUM


@pytest.fixture(autouse=True)
def _own_catalogue(monkeypatch):
    monkeypatch.setattr(catalogue, "modules", {("git-trust", "0.1"): catalogue.find("git-trust", "0.1")})


@pytest.fixture
def polls():
    """Two versions of a module with a setting."""
    for version in ("1.0", "2.0"):
        api.register_module(POLLS | {"version": version}, config_schema=QUORUM)


@pytest.fixture
def identity(transactional_db, settings):
    """A DID and a key, and no registry."""
    settings.CAPABILITIES = {"DID": DID, "SIGNING_KEY": new_secret_key()}


@pytest.fixture
def listener(identity, settings, declare):
    """The receiver of the remote `registry`. Its default answer is a fake registry."""
    registry = Registry(token="a-registry-token", keys={f"{DID}#key-1": options().signing_key.public})
    with Receiver(registry) as receiver:
        declare("registry", URL=receiver.url, TOKEN=registry.token)
        settings.CAPABILITIES = settings.CAPABILITIES | {"REGISTRY": "registry", "REGISTRY_DID": registry.did}
        yield receiver


@pytest.fixture
def registry(listener):
    return listener.default
