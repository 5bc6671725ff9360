"""The errors of the API. When one is raised, nothing has been written."""

from typing import ClassVar

from outbox import errors


class CapabilityError(errors.OutboxError):
    code: ClassVar[str]


class UnknownModule(CapabilityError, LookupError):
    code = "unknownCapability"


class AlreadyEnabled(CapabilityError):
    code = "alreadyEnabled"


class NotEnabled(CapabilityError):
    code = "notEnabled"


class StalePlan(CapabilityError):
    """Another decision has been made since the plan."""

    code = "stalePlan"


class InvalidConfig(CapabilityError, ValueError):
    code = "configInvalid"


class InvalidArgument(CapabilityError, errors.InvalidArgument):
    """An actor, a reason or a status that cannot be used."""

    code = "invalidArgument"


class InvalidModule(CapabilityError, ValueError):
    """A manifest or a schema that cannot join the catalogue."""

    code = "invalidModule"
