"""Helpers for the tests of an application that uses modules. `outbox.testing.drain()` projects and checks."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Literal

from django.conf import settings
from django.test import override_settings

from capabilities.fakes import DID, Registry
from capabilities.models import ModuleDecision
from capabilities.options import options
from capabilities.proofs import new_secret_key
from outbox.testing import Receiver, receiving

__all__ = ["Registry", "assert_converged", "practising"]


@contextmanager
def practising(
    remote: str = "registry", *, didcomm: Literal["direct", "mediated"] | None = None, **values: Any
) -> Iterator[Registry]:
    """Serve a Registry on loopback as `remote`, and project to it. `values` are keys of CAPABILITIES.

    A signing key is generated if the settings have none. With `didcomm`, the registry speaks DIDComm in place of HTTPS,
    and has a DID of its own.
    """
    if didcomm not in (None, "direct", "mediated"):
        raise ValueError(f"didcomm must be 'direct' or 'mediated', not {didcomm!r}.")
    transport = didcomm and "capabilities.transport.DidcommTransport"
    given = {**getattr(settings, "CAPABILITIES", {}), "REGISTRY": remote, "TRANSPORT": transport, **values}
    defaults = {"SIGNING_KEY": new_secret_key(), "REGISTRY_DID": DID}
    with override_settings(CAPABILITIES=defaults | {name: value for name, value in given.items() if value}):
        ours = options()
        registry = Registry(ours.registry_did, keys={ours.key_id: ours.signing_key.public} if ours.signing_key else {})
        with (
            receiving(remote, registry) as receiver,
            _over_didcomm(registry, receiver, is_mediated=didcomm == "mediated") if didcomm else nullcontext(),
        ):
            yield registry


def _over_didcomm(registry: Registry, receiver: Receiver, *, is_mediated: bool) -> override_settings:
    """Put the registry behind an agent, and return the settings that reach it."""
    from capabilities.didcomm import fake_dids, fakes, identity

    ours = identity.party()
    [curve] = {key.curve_name for key in ours.keys.values()}
    mediator = fake_dids.mediator_party(receiver.url, curve) if is_mediated else None
    agent = fakes.Agent(registry, fake_dids.registry_party(mediator, curve), known=[ours])
    receiver.default = fakes.Mediator(agent, mediator) if mediator else agent
    return override_settings(
        CAPABILITIES={**settings.CAPABILITIES, "REGISTRY_DID": registry.did},
        OUTBOX={**settings.OUTBOX, "ALLOWED_NETWORKS": ["127.0.0.1/32"]},
    )


def assert_converged(registry: Registry) -> None:
    """Assert that every decision is applied, and that the registry has exactly what was decided."""
    found = []
    for decision in ModuleDecision.objects.order_by("slug"):
        wanted = {"version": decision.version, "config": decision.config} if decision.enabled else None
        if decision.state != ModuleDecision.State.APPLIED:
            found.append(f"{decision} is {decision.state}. {decision.why}")
        elif (actual := registry.enabled.get(decision.slug)) != wanted:
            found.append(f"{decision} should be {wanted or 'off'}, and the registry has it {actual or 'off'}.")
    if found:
        raise AssertionError("\n".join(found))
