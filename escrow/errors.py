"""What the API raises. When it does, nothing has moved."""

from outbox.errors import OutboxError


class EscrowError(OutboxError):
    pass


class InvalidTransfer(EscrowError, ValueError):
    pass


class InvalidRecord(InvalidTransfer):
    """A remote's record of its crossings cannot be used as it is."""


class InsufficientFunds(EscrowError):
    pass


class UnknownAccount(EscrowError):
    """The wallet has no such account."""


class HoldClosed(EscrowError):
    """The hold has expired, or was ended in the other way."""


class TransferConflict(EscrowError):
    """The external id has been used before, on other terms."""


class InvalidHandler(EscrowError, ValueError):
    pass
