"""Sent after the commit, once for each change and never for a repeat."""

from django.dispatch import Signal

__all__ = ["crossing_decided", "order_decided", "transfer_posted"]

# sender=Transfer, transfer=
transfer_posted = Signal()
# sender=Crossing, crossing=
crossing_decided = Signal()
# sender=Order, order=
order_decided = Signal()
