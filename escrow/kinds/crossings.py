"""Claiming a crossing. The turn that records the claim's reply also decides the crossing."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from django.utils.translation import gettext as _

from escrow import crossings, queues, wire
from escrow.crossings import Claim
from escrow.kinds.base import OfferedWork, is_interrupted, wait_for_offer
from escrow.models import Crossing
from escrow.options import options
from outbox.core import sql
from outbox.core.leases import write
from outbox.core.schema import setting_name
from outbox.core.text import storable
from outbox.engine import reasons
from outbox.engine.kinds import Reason, Try, Turn, register
from outbox.engine.results import Failure, Result, result_of
from outbox.models import Remote
from outbox.transport.client import Client
from outbox.transport.reply import BadReply

State = Crossing.State


@register
class Crossings(OfferedWork[Crossing]):
    """Lock order: the ledger, the remote, its crossings, then their verdicts' messages.

    The application may keep the ledger locked for long. Waiting for it first leaves the remote free for other work.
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

    def lock(self, remote: int) -> Remote:
        crossings.lock_ledger()
        return super().lock(remote)

    def select(self, turn: Turn, limit: int) -> list[Crossing]:
        if turn.remote.name not in options().remotes:
            return []
        rows, has_more = queues.take(turn.remote.pk, limit, turn.now)
        turn.again_in = 0.0 if has_more else None
        return rows

    def perform(self, crossing: Crossing, client: Client) -> Result:
        reply = client.call(options().claim_path, wire.dumps({"guid": crossing.guid}).encode())
        result = result_of(reply)
        try:
            return result if result.failure else replace(result, data=Claim.read(crossing.guid, reply))
        except BadReply as problem:
            return replace(result, failure=Failure.REJECTED, error=storable(str(problem), 300))

    def apply(self, turn: Turn, tries: Sequence[Try[Crossing]]) -> None:
        super().apply(turn, tries)
        queues.advance(turn.remote.pk, (each.row.account_name for each in tries if each.is_leased and each.row.queued))

    def record_success(self, crossing: Crossing, claim: Claim) -> str:
        return crossings.record_claim(crossing, claim)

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


def _keeps_its_place(each: Try[Crossing]) -> bool:
    """Any other failure may be the crossing's own, so its account's later crossings go first."""
    if each.result.retry_after is not None:
        return not getattr(each.outcome, "delay", 0)
    return each.result.failure in {Failure.LOCAL, Failure.LOST}


def why_unpolled(crossing: Crossing) -> str:
    unlisted = crossing.remote.name not in options().remotes
    return reasons.of_remote(crossing.remote) or (
        _("Its remote is not in %s.") % setting_name("ESCROW", "REMOTES") if unlisted else ""
    )
