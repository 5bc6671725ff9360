"""What a turn claims and the dispatcher starts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from outbox.core import tracing
from outbox.core.leases import from_now
from outbox.core.text import internal_error
from outbox.engine.judging import Judge
from outbox.engine.kinds import Kind, Turn
from outbox.engine.results import Result
from outbox.transport.base import BaseClient


@dataclass(eq=False, slots=True)
class Item:
    kind: Kind[Any]
    # The turn that claimed it.
    turn: Turn
    # Or why the remote cannot be used.
    client: BaseClient | str
    # One row, or several of a batched kind, or none for a kind's own probe.
    rows: Sequence[Any] = ()
    task: Any = None
    # When its result first had to wait for a locked row, by the monotonic clock.
    postponed_at: float | None = None

    def report(self, judge: Judge, result: Result) -> None:
        row = self.rows[0] if self.rows and not self.kind.is_batched else None
        judge.observe(result, row, self.turn.now, is_probe=self.turn.is_probe)

    def begin_span(self) -> Any:
        attributes: dict[str, str | int] = {"waybill.kind": self.kind.name, "waybill.remote": self.turn.remote.name}
        row = self.rows[0] if len(self.rows) == 1 else None
        if row:
            attributes |= {"waybill.id": row.pk, "waybill.attempt": getattr(row, "attempts", 1)}
        return tracing.begin(f"waybill {self.kind.name}", getattr(row, "traceparent", ""), attributes)

    @property
    def is_stalled(self) -> bool:
        """Whether its lease would end before its request did, so that another worker would send it too."""
        return not isinstance(self.client, str) and self.rows[0].due_at < from_now(self.client.endpoint.timeout)


def end_span(span: Any, result: Result | Exception, then: Callable[[Any], object] = lambda result: None) -> None:
    try:
        if isinstance(result, Exception):
            tracing.end(span, None, internal_error(result))
        else:
            tracing.end(span, result.reply.status if result.reply else None, result.error)
    finally:
        then(result)
