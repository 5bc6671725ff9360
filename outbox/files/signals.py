"""Sent after the commit, in the worker. An exception in a receiver is only logged."""

from django.dispatch import Signal

__all__ = ["conflict_found", "operation_done"]

# sender=PendingOp, operation=
operation_done = Signal()
# sender=Conflict, conflict=
conflict_found = Signal()
