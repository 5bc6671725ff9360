from collections import namedtuple

import pytest

from capabilities.didcomm import fake_dids, fakes, identity, mediator, resolver
from capabilities.proofs import new_secret_key
from capabilities.testing import Registry
from outbox.testing import Receiver
from tests.capabilities.helpers import acknowledged

DIDCOMM = "capabilities.transport.DidcommTransport"
Route = namedtuple("Route", "registry agent mediator receiver")


@pytest.fixture(autouse=True)
def _nothing_remembered(monkeypatch):
    monkeypatch.setattr(mediator, "_tokens", {})
    resolver.forget()


@pytest.fixture
def configure(settings):
    """Change CAPABILITIES. We are a did:key that speaks DIDComm, and DIDs may name loopback."""
    settings.CAPABILITIES = {"SIGNING_KEY": new_secret_key(), "TRANSPORT": DIDCOMM}
    settings.OUTBOX = {"ALLOWED_NETWORKS": ["127.0.0.0/8"]}

    def configure(**values):
        settings.CAPABILITIES = settings.CAPABILITIES | values

    return configure


@pytest.fixture
def connect(transactional_db, configure, declare):
    """Serve a registry: `direct`, behind a `plain` mediator, or behind one like `affinidi`'s."""

    def connect(how="affinidi", curve="X25519"):
        url = f"{receiver.url}/mediator/v1" if how == "affinidi" else ""
        own = None if how == "direct" else fake_dids.mediator_party(url, curve)
        agent = fakes.Agent(Registry(), fake_dids.registry_party(own, curve), known=[identity.party()])
        receiver.default = fakes.Mediator(agent, own) if own else agent
        declare("registry", URL=f"{receiver.url}/didcomm", TOKEN="a-registry-token")
        configure(REGISTRY="registry", REGISTRY_DID=agent.party.did)
        return Route(agent.registry, agent, agent.registry.mediator, receiver)

    with Receiver() as receiver:
        yield connect
        acknowledged()
