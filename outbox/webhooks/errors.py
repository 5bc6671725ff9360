"""What this app raises. Nothing has been written when one of these is raised."""

from outbox.errors import InvalidRemote, OutboxError


class InvalidEvent(OutboxError, ValueError):
    pass


class UnknownEvent(InvalidEvent, LookupError):
    """No such type of event has been registered."""


class InvalidEndpoint(InvalidRemote):
    """It has the `field` that is at fault, and the `problem`."""
