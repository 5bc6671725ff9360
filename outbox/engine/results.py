"""What a try reports. The executor turns a result into an outcome for the row, and into the remote's health."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from outbox.transport.reply import Cause, Reply


class Failure(Enum):
    # The remote is up, and did not accept this row.
    REJECTED = auto()
    # The remote is down, overloaded, or refuses our credentials.
    OUTAGE = auto()
    # Our code or the host's raised an exception over this row.
    INTERNAL = auto()
    # This machine could not make the request, for a reason that has nothing to do with the row or the remote.
    LOCAL = auto()
    # The worker stopped before it recorded anything.
    LOST = auto()


@dataclass(kw_only=True, slots=True)
class Result:
    """With no `failure`, it is a success."""

    failure: Failure | None = None
    # One line that names the cause, holds no secret, and can be stored.
    error: str = ""
    # Whether the same request would fail again.
    permanent: bool = False
    # Seconds for which the remote has asked to be left alone.
    retry_after: float | None = None
    # Seconds before the row goes again, in place of the usual wait.
    delay: float | None = None
    # For the attempt log.
    reply: Reply | None = field(default=None, repr=False)
    # Whatever else the kind's `apply` needs.
    data: Any = field(default=None, repr=False)
    # What counts for the remote's health, where the application has judged the row otherwise than the reply did.
    evidence: "Result | None" = None
    # Set where the application's code has yet to decide. The other fields are then ignored.
    decision: "Decision | None" = None
    # Set once it has been recorded, in the transaction of its decision: the counts of that.
    recorded: Counter[str] | None = None


class Decision(NamedTuple):
    """The executor calls `decide` in a transaction, and records its result in the same one."""

    decide: Callable[[], Result]
    # The result if that raises, or its transaction cannot be committed.
    on_error: Callable[[Exception], Result]


def result_of(reply: Reply, *, permanent: bool = False, data: Any = None) -> Result:
    """The usual reading of an HTTP reply."""
    if reply.ok:
        return Result(reply=reply, data=data)
    failure = Failure.LOCAL if reply.cause is Cause.LOCAL else Failure.OUTAGE if reply.is_outage else Failure.REJECTED
    return Result(
        failure=failure, error=reply.error, permanent=permanent, retry_after=reply.retry_after, reply=reply, data=data
    )
