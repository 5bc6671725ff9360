"""Helpers for the tests of an application that uses modules. `outbox.testing.drain()` projects and checks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.conf import settings
from django.test import override_settings

from capabilities.fakes import DID, Registry
from capabilities.models import ModuleDecision
from capabilities.options import options
from capabilities.proofs import new_secret_key
from outbox.testing import receiving

__all__ = ["Registry", "assert_converged", "practising"]


@contextmanager
def practising(remote: str = "registry", **values: Any) -> Iterator[Registry]:
    """Serve a Registry on loopback as `remote`, and project to it. `values` are keys of CAPABILITIES.

    A signing key is generated if the settings have none.
    """
    given = {**getattr(settings, "CAPABILITIES", {}), "REGISTRY": remote, "TRANSPORT": None, **values}
    defaults = {"SIGNING_KEY": new_secret_key(), "REGISTRY_DID": DID}
    with override_settings(CAPABILITIES=defaults | {name: value for name, value in given.items() if value}):
        ours = options()
        registry = Registry(ours.registry_did, keys={ours.key_id: ours.signing_key.public} if ours.signing_key else {})
        with receiving(remote, registry):
            yield registry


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
