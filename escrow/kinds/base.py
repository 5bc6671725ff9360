"""What crossings and orders share as kinds of work."""

from collections.abc import Sequence
from typing import Any, TypeVar

from django.db import transaction
from django.utils.translation import gettext as _

from escrow import locks
from escrow.models import Crossing, Order
from outbox.core import clock, log, sql
from outbox.core.backoff import Backoff
from outbox.core.english import translated
from outbox.core.leases import copy_of_row, write
from outbox.core.outcomes import Done, Refused, Retry, Wait
from outbox.core.text import internal_error
from outbox.engine import reasons
from outbox.engine.judging import FREE_RETRY
from outbox.engine.kinds import Kind, Reason, Try, Turn

Row = TypeVar("Row", Crossing, Order)


class OfferedWork(Kind[Row]):
    counted_as = {Done: "", Retry: "failed", Wait: "deferred", Refused: "failed"}
    lingers = False
    # As often as polls, so that money moves within seconds of the remote's return.
    probes = Backoff(base=1, cap=3)

    def record_success(self, row: Row, data: Any) -> str:
        """Act on a reply, with the row locked. Returns the name to count it under, if any."""
        raise NotImplementedError

    def record_failure(self, row: Row, each: Try[Row]) -> None:
        """Write the locked row's own state, and change the outcome where the kind's rules differ."""
        raise NotImplementedError

    def apply(self, turn: Turn, tries: Sequence[Try[Row]]) -> None:
        for each in tries:
            if each.is_leased:
                self._record(turn, each)
            elif each.result.reply is None:
                each.entries = []

    def _record(self, turn: Turn, each: Try[Row]) -> None:
        # It is read again, since `perform` or staff may have changed it.
        [row] = sql.select(self.model, "WHERE id = %s", [each.row.pk])
        row.remote, before = turn.remote, (row.state, row.last_error)
        if isinstance(each.outcome, Done):
            try:
                with transaction.atomic():
                    changed = copy_of_row(row)
                    each.counted_as = self.record_success(changed, each.result.data)
                row = changed
            except Exception as error:
                if transaction.get_rollback():
                    # Even the savepoint could not be rolled back, so the connection is lost.
                    raise
                if locks.is_busy(error):
                    each.outcome = Wait(error=locks.BUSY, delay=FREE_RETRY)
                else:
                    log.exception("escrow.row_failed", remote=turn.remote.name, guid=row.guid)
                    each.outcome = Retry(error=internal_error(error), delay=self.retry.delay(row.attempts))
        changes = row.outcome_changes(each.outcome, clock.now())
        if isinstance(each.outcome, Done):
            write(row, **changes, attempts=0)
        else:
            write(row, **changes)
            self.record_failure(row, each)
        # A row that is offered every three seconds is logged only when its state or error changes.
        if before == (row.state, row.last_error):
            each.entries = []

    def blocked_by(self, row: Row) -> Reason | None:
        if row.due_at or row.decided_at or row.state != "offered":
            return None
        error = translated(row.last_error.rstrip("."))
        text = _("Waiting to be offered again after: %(error)s.") if error else _("Waiting to be offered again.")
        return reasons.of_remote(row.remote) or text % {"error": error}, row.remote


def is_interrupted(each: Try[Any]) -> bool:
    """Whether a failure is not blamed on the row: it spent no attempt, or it goes again at once after a lost worker."""
    return isinstance(each.outcome, Wait) or (isinstance(each.outcome, Retry) and not each.outcome.delay)


def wait_for_offer(row: Crossing | Order, each: Try[Any]) -> None:
    """Give a failed row no due time. The remote offers it again for as long as it wants an answer."""
    each.outcome = Retry(error=each.outcome.error, delay=0)
    write(row, due_at=None)
