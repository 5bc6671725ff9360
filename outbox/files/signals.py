"""Sent after the commit, in the worker. A receiver that raises breaks nothing."""

from django.dispatch import Signal

__all__ = ["conflict_found", "operation_done"]

# sender=PendingOp, operation=
operation_done = Signal()
# sender=Conflict, conflict=
conflict_found = Signal()
