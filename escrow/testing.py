"""Helpers for the tests of an application that uses escrow. `outbox.testing.drain()` polls and answers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.conf import settings
from django.test import override_settings

from escrow.fakes import Casino
from escrow.reconcile import mismatches
from escrow.wallet_contract import assert_wallet_contract
from outbox.testing import receiving

__all__ = ["Casino", "assert_reconciles", "assert_wallet_contract", "practising"]


@contextmanager
def practising(remote: str, **values: Any) -> Iterator[Casino]:
    """Serve a Casino on loopback as `remote`, and poll no other. `values` are keys of ESCROW."""
    casino = Casino()
    escrow = {**getattr(settings, "ESCROW", {}), "REMOTES": [remote], **values}
    with receiving(remote, casino), override_settings(ESCROW=escrow):
        yield casino


def assert_reconciles() -> None:
    if found := list(mismatches()):
        raise AssertionError("\n".join(found))
