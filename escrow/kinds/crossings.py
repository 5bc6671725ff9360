"""Claiming a crossing. The turn that records the claim's reply also decides the crossing."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from django.db import OperationalError
from django.utils.translation import gettext as _

from escrow import accounts, crossings, locks, queues, wire
from escrow.crossings import Claim
from escrow.kinds.base import OfferedWork, is_interrupted, wait_for_offer
from escrow.models import Crossing
from escrow.options import options
from outbox.core import db, sql
from outbox.core.connections import borrow
from outbox.core.leases import write
from outbox.core.schema import setting_name
from outbox.core.text import storable
from outbox.engine import reasons
from outbox.engine.kinds import Reason, Try, Turn, register
from outbox.engine.results import Failure, Result, result_of
from outbox.remotes import lookup
from outbox.transport.client import Client
from outbox.transport.reply import BadReply

State = Crossing.State
# Seconds that a decision waits for a lock: in a turn, which has the remote's lock, and on a thread, which has none.
BRIEF_WAIT, LONG_WAIT = 0.005, 2.0
# Only one thread waits at a time, so that locked accounts cannot take all of the worker's connections.
_waiter = threading.Lock()
# What a buy-in is counted as if it was claimed only to learn whether the remote is up.
_HELD_BACK = "deferred"


@register
class Crossings(OfferedWork[Crossing]):
    """A turn locks the remote, its crossings, and then for each decision the guid, the account and the wallet's rows.

    The application may keep an account locked for long. Its crossing then keeps its place, and is claimed again.
    """

    name, model, job = "crossings", Crossing, crossings.POLL
    retry = crossings.REPEATS

    def due_times(self) -> dict[int, datetime]:
        if not (names := options().remotes):
            return {}
        # One index look-up for each remote, where GROUP BY would read every crossing that is due.
        rows = sql.run(
            f"""SELECT id, (SELECT min(due_at) FROM escrow_crossing WHERE remote_id = r.id AND due_at IS NOT NULL)
            FROM outbox_remote AS r WHERE name IN {sql.marks(len(names))}""",
            names,
        )
        return {pk: at for pk, stored in rows if (at := sql.moment(stored))}

    def select(self, turn: Turn, limit: int) -> list[Crossing]:
        if turn.remote.name not in options().remotes:
            return []
        rows, has_more = queues.take(turn.remote.pk, limit, turn.now)
        turn.again_in = 0.0 if has_more else None
        return rows

    def perform(self, crossing: Crossing, client: Client) -> Result:
        reply = client.call(options().claim_path, wire.dumps({"guid": crossing.guid}).encode())
        result = result_of(reply)
        if result.failure:
            return result
        try:
            claim = Claim.read(crossing.guid, reply)
        except BadReply as problem:
            return replace(result, failure=Failure.REJECTED, error=storable(str(problem), 300))
        may_wait = crossing.last_error == locks.BUSY and crossing.remote.config.concurrency > 1
        return replace(result, data=_record_when_free(crossing, claim) if may_wait else claim)

    def apply(self, turn: Turn, tries: Sequence[Try[Crossing]]) -> None:
        with locks.timeout(BRIEF_WAIT):
            super().apply(turn, tries)
        leased = [each for each in tries if each.is_leased]
        queues.rejoin(each.row.pk for each in leased if each.counted_as == _HELD_BACK)
        queues.advance(turn.remote.pk, (each.row.account_name for each in leased))

    def record_success(self, crossing: Crossing, claim: Claim | str) -> str:
        return claim if isinstance(claim, str) else _record(crossing, claim)

    def record_failure(self, crossing: Crossing, each: Try[Crossing]) -> None:
        if crossing.state == State.CLOSED:
            write(crossing, state=State.APPROVED if crossing.approved else State.OFFERED, flag="")
        if not is_interrupted(each):
            if crossing.state != State.APPROVED:
                wait_for_offer(crossing, each)
        elif each.row.queued and crossing.state == State.OFFERED and _keeps_its_place(each):
            write(crossing, queued=True)

    def end_backoffs(self, turn: Turn) -> None:
        queues.restore_order(turn.remote.pk)

    def blocked_by(self, crossing: Crossing) -> Reason | None:
        if crossing.state in {State.OFFERED, State.APPROVED} and (unpolled := why_unpolled(crossing)):
            return unpolled, crossing.remote
        if earlier := queues.ahead_of(crossing):
            return _("Behind an earlier crossing of its account."), earlier
        return super().blocked_by(crossing)


def _record(crossing: Crossing, claim: Claim) -> str:
    if claim.terms and queues.awaits_cash_out(crossing):
        return _HELD_BACK
    return crossings.record_claim(crossing, claim)


def _record_when_free(crossing: Crossing, claim: Claim) -> Claim | str:
    """Wait longer for the account's lock, and then record the claim. Brief waits never get a lock that is always busy.

    Returns the name to count it under, or the claim if that is still for the turn to record.
    """
    if claim.terms is None or not _waiter.acquire(blocking=False):
        return claim
    try:
        with borrow(), db.write_transaction():
            with locks.timeout(LONG_WAIT):
                accounts.lock_existing(claim.terms.account_name)
                remote = lookup.lock(crossing.remote_id)
            with locks.timeout(BRIEF_WAIT):
                for row in sql.take(Crossing, "WHERE id = %s AND lease = %s", [crossing.pk, crossing.lease]):
                    row.remote = remote
                    return _record(row, claim)
    except OperationalError as error:
        if not locks.is_busy(error):
            raise
    finally:
        _waiter.release()
    return claim


def _keeps_its_place(each: Try[Crossing]) -> bool:
    """Whether a failed crossing stays first for its account. It does not if the failure may be its own fault."""
    if each.result.retry_after is not None:
        return not getattr(each.outcome, "delay", 0)
    return each.result.failure in {Failure.LOCAL, Failure.LOST} or each.outcome.error == locks.BUSY


def why_unpolled(crossing: Crossing) -> str:
    unlisted = crossing.remote.name not in options().remotes
    return reasons.of_remote(crossing.remote) or (
        _("Its remote is not in %(setting)s.") % {"setting": setting_name("ESCROW", "REMOTES")} if unlisted else ""
    )
