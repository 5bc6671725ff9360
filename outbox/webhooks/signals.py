"""Sent after the commit, in the process that made the change. An exception in a receiver is only logged."""

from django.dispatch import Signal

__all__ = ["endpoint_disabled"]

# sender=Endpoint, endpoint=
endpoint_disabled = Signal()
