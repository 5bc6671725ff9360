"""Sent after the commit, in the process that made the change. An exception in a receiver is only logged."""

from django.dispatch import Signal

__all__ = ["alert_cleared", "alert_started", "breaker_closed", "breaker_opened", "message_delivered", "message_parked"]

# sender=Message, message=
message_delivered = Signal()
message_parked = Signal()

# sender=Remote, remote=
breaker_opened = Signal()
breaker_closed = Signal()

# sender=Alert, alert=
alert_started = Signal()
alert_cleared = Signal()
