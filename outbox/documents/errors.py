"""What the API raises. When it does, nothing was written."""

from outbox.errors import OutboxError


class DocumentError(OutboxError):
    pass


class InvalidDocument(DocumentError, ValueError):
    """A peer, title, update, session, answer or hook that cannot be used as given."""


class DocumentStalled(DocumentError):
    pass


class DocumentClosed(DocumentError):
    """It was closed, or its proposal was declined."""


class AlreadyAnswered(DocumentError):
    """The first answer is final, and this one contradicts it."""
