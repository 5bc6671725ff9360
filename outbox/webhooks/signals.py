"""Sent after the commit, in the process that made the change. A receiver that raises breaks nothing."""

from django.dispatch import Signal

__all__ = ["endpoint_disabled"]

# sender=Endpoint, endpoint=
endpoint_disabled = Signal()
