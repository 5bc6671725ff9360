"""What the API raises. When it does, nothing has moved."""

from outbox.errors import OutboxError


class EscrowError(OutboxError):
    pass


class InvalidTransfer(EscrowError, ValueError):
    pass


class InsufficientFunds(EscrowError):
    pass


class TransferConflict(EscrowError):
    """The external id has been used before, on other terms."""


class InvalidHandler(EscrowError, ValueError):
    pass
