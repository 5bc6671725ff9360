"""What the API raises. Each message is one line that names the cause."""


class OutboxError(Exception):
    pass


class UnknownRemote(OutboxError, LookupError):
    pass


class InvalidMessage(OutboxError, ValueError):
    """A message or a snapshot that cannot be sent as given. Nothing was written."""


class InvalidArgument(OutboxError, ValueError):
    pass


class InvalidRemote(OutboxError, ValueError):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field} {self.problem}."


class UnusableRemote(OutboxError):
    """The remote's row exists, but its settings or its secrets cannot be read."""
